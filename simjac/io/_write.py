"""Writes structures, trajectories and normal modes that viewers can play."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from simjac._common.extras import optional
from simjac.io._names import VIRTUAL, Symbols, elements
from simjac.io._save import save
from simjac.quaternion import exp, multiply, normalize
from simjac.rigid import RigidBody, transform
from simjac.rigid._body import as_body, is_body


def _atoms(x: Any, symbols: Symbols | None, points: Any) -> tuple[np.ndarray, np.ndarray]:
    """The positions `(frames, atoms, 3)` and the symbols of the sites that are atoms."""
    if symbols is None:
        raise ValueError("Pass symbols: one for each atom, or for each of a body's points.")
    if is_body(x):
        if points is None:
            raise ValueError("To write rigid bodies, pass their points too.")
        center, q = as_body(x, "write")
        sites = np.asarray(transform(RigidBody(center, normalize(q)), points))
        sites = sites[None] if sites.ndim == 2 else sites
        names = elements(symbols, sites.shape[-2], "points") * sites.shape[-3]
        positions = sites.reshape(*sites.shape[:-3], len(names), 3)
    else:
        positions = np.asarray(x, float)
        if positions.ndim < 2 or positions.shape[-1] != 3:
            raise ValueError(f"Positions need the shape (atoms, 3), but found {positions.shape}.")
        names = elements(symbols, positions.shape[-2], "atoms")
    if positions.ndim > 3:
        raise ValueError(f"Only one axis of frames can be written, not {positions.shape[:-2]}.")
    real = np.array(names, str) != VIRTUAL
    frames = positions if positions.ndim == 3 else positions[None]
    return frames[:, real], np.array(names, str)[real]


def _frames(positions: np.ndarray, names: np.ndarray, cell: ArrayLike | None) -> list[Any]:
    box = None if cell is None else np.asarray(cell, float)
    if box is not None and box.shape not in ((), (3,), (3, 3)):
        raise ValueError(f"cell must be a side, three sides or three rows, but found {box.shape}.")
    box = np.full(3, box) if box is not None and box.ndim == 0 else box
    make = optional("ase", "files").Atoms
    return [make(names.tolist(), frame, cell=box, pbc=box is not None) for frame in positions]


def write(
    path: str | os.PathLike[str],
    x: Any,
    symbols: Symbols | None = None,
    points: Any = None,
    cell: ArrayLike | None = None,
    *,
    format: str | None = None,
) -> None:
    """Writes a structure or a trajectory as extended XYZ, which XYZ readers take too, or as PDB.

    Args:
        path: the file; it is replaced if it exists.
        x: positions `(atoms, 3)` or a `RigidBody`, with a leading axis for a trajectory; or
            `ase.Atoms`, or a list of them.
        symbols: of each atom, or of each of the body's points. None or "M" leaves a site out.
        points: the body's sites in its own frame.
        cell: a periodic box, as one side, three sides, or three vectors in rows.
        format: "xyz" or "pdb", where the suffix does not say.

    Raises:
        ValueError: if the file would not read back as the same structure. Nothing is written then.
    """
    frames = x if isinstance(x, list) else [x]
    if not all(isinstance(frame, optional("ase", "files").Atoms) for frame in frames):
        frames = _frames(*_atoms(x, symbols, points), cell)
    elif not (symbols is None and points is None and cell is None):
        raise ValueError("ase.Atoms carry their own symbols and cell; pass neither, nor points.")
    save(Path(path), frames, format)


def _displaced(x: Any, steps: np.ndarray) -> Any:
    if not is_body(x):
        return np.asarray(x) + steps
    center, q = as_body(x, "write_modes")
    return RigidBody(center[None] + steps[..., :3], multiply(exp(steps[..., 3:]), q))


def write_modes(
    path: str | os.PathLike[str],
    x: Any,
    modes: Any,
    symbols: Symbols,
    points: Any = None,
    cell: ArrayLike | None = None,
    *,
    amplitude: float = 0.3,
    frames: int = 20,
    format: str | None = None,
) -> None:
    """Writes one period of each mode in turn, as a trajectory. Bodies stay rigid in it.

    In XYZ, each frame also has its `mode` number, and a `displacement` in columns 5 to 7.

    Args:
        path, x, symbols, points, cell, format: as in `write`, for one structure.
        modes: the result of `sj.simulate.normal_modes`, some columns of its `vectors`, or
            displacements: `(modes, atoms, 3)`, or for bodies `(modes, n, 6)`, a shift and then a
            rotation vector in space.
        amplitude: how far the atom that moves most swings.
        frames: for each mode. With 1, the file suits viewers that animate columns 5 to 7.
    """
    _, names = _atoms(x, symbols, points)
    shape = (*x.center.shape[:-1], 6) if is_body(x) else np.shape(x)
    vectors = np.asarray(getattr(modes, "vectors", modes), float)
    if vectors.shape == shape:
        vectors = vectors[None]
    elif vectors.ndim in (1, 2) and len(vectors) == np.prod(shape):
        vectors = vectors.T.reshape(-1, *shape)
    if len(shape) != 2 or vectors.shape[1:] != shape:
        raise ValueError(
            f"For one structure, modes must have the shape (modes, {', '.join(map(str, shape))}), "
            f"but found {vectors.shape}."
        )
    if frames < 1 or not amplitude > 0:
        raise ValueError(f"frames and amplitude must be positive, not {frames} and {amplitude}.")
    motions = vectors[:, :, None, :3]
    if is_body(x):
        center, q = as_body(x, "write_modes")
        arms = np.asarray(transform(RigidBody(0 * center, normalize(q)), points))
        motions = motions + np.cross(vectors[:, :, None, 3:], arms)
    real = np.array(elements(symbols, motions.shape[2 if is_body(x) else 1], "sites")) != VIRTUAL
    motions = motions[:, :, real] if is_body(x) else motions[:, real]

    swing = np.sin(2 * np.pi * np.arange(frames) / frames)[:, None, None]
    written = []
    for number, (vector, motion) in enumerate(zip(vectors, motions)):
        scale = amplitude / (np.linalg.norm(motion, axis=-1).max() or np.inf)
        for frame in _frames(*_atoms(_displaced(x, swing * scale * vector), symbols, points), cell):
            frame.info["mode"] = number
            frame.new_array("displacement", scale * motion.reshape(len(names), 3))
            written.append(frame)
    save(Path(path), written, format)
