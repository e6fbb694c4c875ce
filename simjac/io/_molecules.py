"""Groups a flat list of atoms, in any order, into copies of one rigid molecule."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist, pdist

from simjac.io._names import VIRTUAL, Symbols, elements
from simjac.rigid import RigidBody, fit
from simjac.rigid._body import points_and_masses
from simjac.rigid._inertia import point_masses

_TOLERANCE = 0.3  # by default, as a share of the molecule's shortest distance
_OVERLAP = 0.1  # likewise
_MAX_IMAGES = 1000  # of a periodic cell


def _template(points: Any, symbols: Symbols) -> tuple[np.ndarray, np.ndarray]:
    """The molecule's points, and their symbols."""
    points = np.asarray(points_and_masses(points)[0], float)
    if points.ndim != 2 or points.shape[1] != 3 or not np.isfinite(points).all():
        raise ValueError(f"points must be finite, of shape (sites, 3), but found {points.shape}.")
    names = np.array(elements(symbols, len(points), "points"))
    if np.all(names == VIRTUAL):
        raise ValueError("The molecule needs at least one site that is an atom.")
    return points, names


def _with_images(atoms: Any, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """The atoms wrapped into their cell, then their periodic images; and which atom each is."""
    periodic = np.asarray(atoms.pbc) & atoms.cell.any(axis=1)
    if not periodic.any():
        return atoms.positions, np.arange(len(atoms))
    cell = np.asarray(atoms.cell.complete())
    inverse = np.linalg.inv(cell)
    margin = reach * np.linalg.norm(inverse, axis=0)
    layers = np.ceil(margin) * periodic
    if np.prod(2 * layers + 1) > _MAX_IMAGES:
        raise ValueError("The periodic cell is far smaller than the molecule. Check the units.")
    scaled = atoms.positions @ inverse
    scaled -= np.floor(scaled) * periodic
    shifts = sorted(itertools.product(*(range(-int(n), int(n) + 1) for n in layers)), key=any)
    images = scaled + np.array(shifts)[:, None]
    near = np.all((np.abs(images - 0.5) <= 0.5 + margin) | ~periodic, axis=-1)
    return images[near] @ cell, np.nonzero(near)[1]


def _corners(shape: np.ndarray, names: np.ndarray) -> list[int]:
    """Up to three sites that fix the molecule: one of its rarest element, and two far from it."""
    counts = Counter(names)
    off_centre = np.linalg.norm(shape - shape.mean(axis=0), axis=1)
    first = min(range(len(shape)), key=lambda i: (counts[names[i]], off_centre[i]))
    arms = shape - shape[first]
    by_length = np.argsort(-np.linalg.norm(arms, axis=1), kind="stable")
    by_area = np.argsort(-np.linalg.norm(np.cross(arms, arms[by_length[0]]), axis=1), kind="stable")
    return list(dict.fromkeys([first, int(by_length[0]), *map(int, by_area)]))[:3]


def _laid_on(shape: np.ndarray, sites: list[int], targets: np.ndarray) -> np.ndarray:
    """The shape, moved and turned so that the given sites lie on the targets."""
    own, other = shape[sites].mean(axis=0), targets.mean(axis=0)
    u, _, vt = np.linalg.svd((shape[sites] - own).T @ (targets - other))
    u[:, -1] *= np.sign(np.linalg.det(u @ vt))
    return (shape - own) @ u @ vt + other


def _matches(
    shape: np.ndarray,
    corners: list[int],
    alike: np.ndarray,
    anchor: int,
    near: np.ndarray,
    tolerance: float,
) -> Iterator[tuple[float, np.ndarray]]:
    """Each way to lay the shape on the positions `near` with its first corner on `anchor`.

    `alike[site, atom]` says that their elements agree. Yields the misfit and each site's atom.
    """
    wanted, apart = cdist(shape[corners], shape[corners]), cdist(near, near)
    choices = [[anchor]]
    for k in range(1, len(corners)):
        choices = [
            [*chosen, int(atom)]
            for chosen in choices
            for atom in np.flatnonzero(
                alike[corners[k]] & np.all(np.abs(apart[chosen].T - wanted[k, :k]) <= tolerance, 1)
            )
        ]
    for chosen in choices:
        distances = np.where(alike, cdist(_laid_on(shape, corners, near[chosen]), near), np.inf)
        members = distances.argmin(axis=1)
        if len(set(members)) == len(shape):
            placed = _laid_on(shape, list(range(len(shape))), near[members])
            misfit = np.linalg.norm(placed - near[members], axis=1)
            if misfit.max() <= tolerance:
                yield float(np.linalg.norm(misfit)), members


def _formula(symbols: np.ndarray) -> str:
    return " ".join(f"{name}{count}" for name, count in sorted(Counter(symbols).items()))


def _molecule_count(found: np.ndarray, names: np.ndarray) -> int:
    count = len(found) // len(names)
    if count == 0 or Counter(found) != Counter(np.tile(names, count)):
        raise ValueError(
            f"The atoms ({_formula(found) or 'none'}) do not form whole molecules of "
            f"{_formula(names)}. Check the symbols, or select this molecule's atoms first, as in "
            "atoms[indices]."
        )
    return count


def _without_clashes(candidates: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Disjoint groups of atoms: any that is an atom's last chance first, else the best one."""
    chances: dict[int, set[tuple[int, ...]]] = {}
    for group in candidates:
        for atom in group:
            chances.setdefault(atom, set()).add(group)
    pending = candidates[::-1] + [g for only in chances.values() if len(only) == 1 for g in only]
    chosen = []
    while pending:
        group = pending.pop()
        if group not in chances[group[0]]:
            continue
        chosen.append(group)
        for rival in set().union(*(chances[atom] for atom in group)):
            for atom in rival:
                chances[atom].discard(rival)
                if len(chances[atom]) == 1:
                    pending += chances[atom]
    return chosen


def find_molecules(
    atoms: Any, points: Any, symbols: Symbols, *, tolerance: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Groups atoms into copies of a molecule, whatever their order; arguments as in `fit_bodies`.

    Returns:
        The index `(n, k)` of the atom on each of the molecule's k real sites, and its position
        `(n, k, 3)`, with molecules made whole across periodic boundaries. Molecules are in the
        order of their first atoms.
    """
    if not hasattr(atoms, "get_chemical_symbols"):
        raise TypeError(
            f"atoms must be ase.Atoms, as from sj.io.read, but found {type(atoms).__name__}. For "
            "sites that are already grouped, use sj.rigid.fit."
        )
    shape, names = _template(points, symbols)
    shape, names = shape[names != VIRTUAL], names[names != VIRTUAL]
    found = np.array(atoms.get_chemical_symbols(), str)
    real = found != VIRTUAL
    count = _molecule_count(found[real], names)
    if not np.isfinite(atoms.positions).all():
        raise ValueError("The atoms' positions hold NaN or inf.")
    shortest = pdist(shape).min() if len(shape) > 1 else 1e-6
    if shortest == 0:
        raise ValueError("Two of the molecule's atoms overlap in points. Give one the symbol None.")
    tolerance = _TOLERANCE * shortest if tolerance is None else tolerance
    if len(shape) > 1 and not 0 < tolerance <= shortest:
        raise ValueError(
            f"tolerance must be positive and at most the molecule's shortest distance, "
            f"{shortest:.4g}, but found {tolerance}."
        )

    corners = _corners(shape, names)
    reach = np.linalg.norm(shape - shape[corners[0]], axis=1).max() + 2 * tolerance
    positions, source = _with_images(atoms, reach)
    positions, source = positions[real[source]], source[real[source]]
    tree = KDTree(positions)
    gaps, nearest = tree.query(positions[: real.sum()], k=2)
    if gaps[:, 1].min() < _OVERLAP * shortest:
        i, j = sorted(source[nearest[gaps[:, 1].argmin()]])
        raise ValueError(
            f"Atoms {i} and {j} (counted from 0) overlap: they are {gaps[:, 1].min():.3g} apart. "
            "Remove the duplicate, or check the units."
        )

    fits = []
    for anchor in np.flatnonzero(found[source[: real.sum()]] == names[corners[0]]):
        near = np.sort(tree.query_ball_point(positions[anchor], reach))
        alike = names[:, None] == found[source[near]]
        local = positions[near] + (atoms.positions[source[anchor]] - positions[anchor])
        start = int(np.searchsorted(near, anchor))
        for misfit, members in _matches(shape, corners, alike, start, local, tolerance):
            # Rounded, so that of equally good fits the one in the file's order wins.
            rank = round(misfit / shortest, 6)
            fits.append((rank, source[near[members]].tolist(), local[members]))
    best: dict[tuple[int, ...], tuple[list[int], np.ndarray]] = {}
    for _, indices, sites in sorted(fits, key=lambda entry: entry[:2]):
        if len(set(indices)) == len(shape):
            best.setdefault(tuple(sorted(indices)), (indices, sites))
    groups = sorted(_without_clashes(list(best)))
    if len(groups) < count:
        left = sorted(set(np.flatnonzero(real).tolist()).difference(*groups))
        listed = ", ".join(f"{i} ({found[i]})" for i in left[:8]) + ", ..." * (len(left) > 8)
        raise ValueError(
            f"Atoms {listed} (counted from 0) do not form the molecule {_formula(names)} to within "
            f"{tolerance:.3g}. Check the units, the periodic cell and the molecule's handedness, "
            "or raise tolerance."
        )
    return np.array([best[g][0] for g in groups]), np.array([best[g][1] for g in groups])


def fit_bodies(
    atoms: Any,
    points: Any,
    symbols: Symbols,
    masses: ArrayLike | None = None,
    *,
    tolerance: float | None = None,
) -> RigidBody:
    """One rigid body for each copy of a molecule among the atoms, which may be in any order.

    Args:
        atoms: `ase.Atoms`, periodic or not. Dummy atoms among them are ignored.
        points: `(sites, 3)`, the molecule in its body frame, or a jax-md point union.
        symbols: of each point, with None or "M" for a site that is no atom, as in "OHHM".
        masses: of each point, as weights of the fit; equal by default.
        tolerance: how far an atom or a distance may be from the molecule's; by default 0.3 of its
            shortest distance.
    """
    shape, weights = point_masses("fit_bodies", points, masses)
    _, sites = find_molecules(atoms, points, symbols, tolerance=tolerance)
    real = _template(points, symbols)[1] != VIRTUAL
    return fit(shape[real], jnp.asarray(sites, shape.dtype), weights[real])
