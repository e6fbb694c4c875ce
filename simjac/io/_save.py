"""Saves frames through ASE, but only if they read back as they are."""

import contextlib
import copy
import gzip
import io
import json
import numbers
import re
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from simjac._common.extras import optional
from simjac.io._ase import blaming
from simjac.io._formats import format_to_write
from simjac.io._read import OWN_FRAMES

_STEP = {"xyz": 1e-8, "pdb": 1e-3}  # of the decimals that a coordinate gets
_LEAST_EXTENT = {"xyz": 1e-5, "pdb": 0.05}
_NO_CELL = "CRYST1    1.000    1.000    1.000  90.00  90.00  90.00 P 1\n"


def _by_ase(atoms: Any, format: str) -> str:
    text = io.StringIO()
    optional("ase.io", "files").write(text, atoms, format=format, parallel=False)
    return text.getvalue()


def _as_numbers(value: Any) -> Any:
    if not hasattr(value, "__array__"):
        raise ValueError(f"its `info` holds {type(value)}, which XYZ cannot. Remove that")
    return np.asarray(value).tolist()


def _as_written(key: str, value: Any) -> Any:
    """A value of `info`, as JSON if ASE's plain form of it would be read as something else."""
    extxyz = optional("ase.io.extxyz", "files")
    value = np.asarray(value) if isinstance(value, jax.Array) else value
    is_plain = isinstance(value, np.ndarray | numbers.Real) and np.asarray(value).size
    if is_plain and np.asarray(value).dtype.kind in "biuf":
        return value
    with warnings.catch_warnings(action="error"), contextlib.suppress(ValueError, UserWarning):
        line = extxyz.key_val_dict_to_str({key: value, "_": 1})
        again = extxyz.key_val_dict_to_str(extxyz.key_val_str_to_dict(line))
        if again == line and line.isprintable():
            return value
    return "_JSON " + json.dumps(value, default=_as_numbers).replace("\\", "\\\\")


def _xyz_frame(atoms: Any) -> str:
    """Without per-atom text that is all blank, as residue names may be: a column cannot be."""
    blank = [name for name, x in atoms.arrays.items() if x.dtype.kind == "U" and not any(x.flat)]
    atoms = copy.copy(atoms)
    atoms.arrays = {name: x for name, x in atoms.arrays.items() if name not in blank}
    atoms.info = {key: _as_written(key, value) for key, value in atoms.info.items()}
    # Results that were read from a file are the user's data, even if the atoms have been moved.
    is_live = atoms.calc and not type(atoms.calc).__name__.startswith("SinglePoint")
    if is_live and getattr(atoms.calc, "results", None) and atoms.calc.check_state(atoms):
        atoms.calc = None  # its results are those of other positions
    return _by_ase(atoms, "extxyz")


def _only_moved(atoms: Any, before: Any) -> bool:
    """Whether a frame has nothing new but positions, so that it needs no reading back."""
    bare = not (atoms.info or atoms.calc or atoms.constraints) and len(atoms.arrays) == 2
    parts = [(atoms.numbers, before.numbers), (atoms.cell, before.cell), (atoms.pbc, before.pbc)]
    return bare and all(np.array_equal(*pair) for pair in parts)


def _pdb_model(atoms: Any, number: int, any_periodic: bool) -> str:
    """One frame by itself, since ASE gives all frames the symbols of the first."""
    if np.any((atoms.positions <= -999.9995) | (atoms.positions >= 9999.9995)):
        raise ValueError("a coordinate is too large for PDB's columns. Write XYZ")
    if atoms.pbc.any() and not (atoms.pbc.all() and np.linalg.det(atoms.cell) > 0):
        raise ValueError("PDB holds only right-handed cells, periodic on every axis. Write XYZ")
    if atoms.has("residuenumbers"):  # They start again after 9999, as other programs have them.
        atoms = atoms.copy()
        atoms.arrays["residuenumbers"] = np.fmod(atoms.arrays["residuenumbers"], 10_000)
    text = _by_ase(atoms, "proteindatabank")
    if [len(line) for line in re.findall(r"(?m)^ATOM.*", text)] != [80] * len(atoms):
        raise ValueError("a name, occupancy or B-factor does not fit PDB's columns. Write XYZ")
    text = re.sub(r"(?m)^MODEL.*", f"MODEL     {number:4}", text)
    # Without a record of its own, it would get the cell of the frame before.
    return _NO_CELL + text if any_periodic and not atoms.pbc.any() else text


def _require_same(atoms: Any, text: str, format: str) -> None:
    remedy = "Write XYZ" if format == "pdb" else "Look at its `info` and `arrays`"
    with blaming(f"it would not read back. {remedy}"), warnings.catch_warnings(action="ignore"):
        (back,) = (parse() for parse in OWN_FRAMES[format](text, {}))
    positions, cell, step = atoms.positions, atoms.cell, _STEP[format]
    if format == "pdb" and atoms.pbc.any():  # PDB fixes the cell's orientation, and rounds angles.
        positions = positions @ cell.standard_form()[1].T
    same = {
        "elements": np.array_equal(back.numbers, atoms.numbers),
        "positions": len(back) == len(atoms)
        and np.allclose(back.positions, positions, 1e-12, step),
        "cell": np.array_equal(back.pbc, atoms.pbc)
        and (not atoms.pbc.any() or np.allclose(back.cell.cellpar(), cell.cellpar(), 1e-3, 0)),
    }
    if format == "xyz":
        same["info"] = text.count("\n") == len(atoms) + 2 and "\r" not in text
        same["masses"] = np.allclose(back.get_masses(), atoms.get_masses(), 1e-3, 0)
        words = {name: x for name, x in atoms.arrays.items() if x.dtype.kind in "OSU"}
        same |= {
            name: len(" ".join(map(str, x.flat)).split()) in (0, x.size)
            for name, x in words.items()
        }
    if lost := [what for what, kept in same.items() if not kept]:
        raise ValueError(
            f"its {' and '.join(lost)} would not read back. Use Å and atomic mass units, names "
            "without spaces, and text without line ends"
        )


def save(path: Path, frames: list[Any], format: str | None) -> None:
    zipped = path.suffix.lower() == ".gz"
    format = format_to_write(path.stem if zipped else path.name, format)
    if not frames:
        raise ValueError("There are no frames to write.")
    any_periodic, texts = any(atoms.pbc.any() for atoms in frames), []
    everywhere = np.concatenate([atoms.positions for atoms in frames])
    for i, atoms in enumerate(frames):
        with blaming(f"{path} was not written. Frame {i}"):
            if not (np.isfinite(atoms.positions).all() and np.isfinite(atoms.cell).all()):
                raise ValueError("it holds NaN or inf")
            # A lone atom's extent is that of its path.
            spread = everywhere if len(atoms) == 1 and i == 0 else atoms.positions
            if len(spread) and 0 < np.ptp(spread, axis=0).max() < _LEAST_EXTENT[format]:
                raise ValueError(
                    f"its atoms are so close that rounding to {_STEP[format]:g} would blur them. "
                    "Convert the positions to Å"
                )
            pdb = format == "pdb"
            texts.append(_pdb_model(atoms, i + 1, any_periodic) if pdb else _xyz_frame(atoms))
            if i == 0 or not _only_moved(atoms, frames[i - 1]):
                _require_same(atoms, texts[-1], format)
    data = "".join(texts).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if zipped else data)
