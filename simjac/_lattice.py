"""Searches in a periodic lattice, on the host in float64. Bad input is a ValueError."""

import itertools
import math

import numpy as np
from scipy.spatial import cKDTree

MOST_PAIRS = 30_000_000
_FLAT_BELOW = 1e-9  # volume over the product of the sides
_OVERLAP_BELOW = 1e-3  # of the cutoff, or of the mean spacing if that is less
_AROUND = np.array(list(itertools.product((0, -1, 1), repeat=3)))
MOST_TIES = 8  # no point is equally near to more points of a lattice


def checked_cell(cell: np.ndarray) -> np.ndarray:
    given = np.asarray(cell)
    cell = given.astype(float)
    if not np.isfinite(cell).all():
        raise ValueError("The cell holds NaN or infinity.")
    sides = np.linalg.norm(cell, axis=1, keepdims=True)
    rounding = 4 * np.finfo(given.dtype).eps if given.dtype.kind == "f" else 0
    if not sides.all() or abs(np.linalg.det(cell / sides)) < max(_FLAT_BELOW, rounding):
        raise ValueError(
            "The cell is flat: its three rows span no volume. Give three independent lattice "
            "vectors; for a sheet or a wire, make the others longer than the cutoff."
        )
    return cell


def spacing(cell: np.ndarray, n: int) -> float:
    """The side of the cube that each of n particles has."""
    size = np.abs(cell).max()
    return float(size * (abs(np.linalg.det(cell / size)) / n) ** (1 / 3))


def reduction(cell: np.ndarray) -> np.ndarray:
    """Integers u for which `u @ cell` is the shortest basis of the same lattice (Minkowski's)."""
    u, cell = np.eye(3), cell / np.abs(cell).max()
    while True:
        u = u[np.argsort(np.linalg.norm(u @ cell, axis=1), kind="stable")]
        a, b, c = basis = u @ cell
        if abs(along := a @ b / (a @ a)) > 0.5 + 1e-9:
            u[1] -= np.round(along) * u[0]
            continue
        plane = basis[:2]
        tries = np.round(np.linalg.solve(plane @ plane.T, plane @ c)) + _AROUND[:9, 1:]
        squares = np.sum((c - tries @ plane) ** 2, axis=1)
        if squares.min() >= (1 - 1e-9) * (c @ c):
            return u.astype(np.int64)
        u[2] -= tries[squares.argmin()] @ u[:2]


def _too_many(count: float, most: float) -> ValueError:
    return ValueError(
        f"The cutoff takes in about {count:.3g} pairs or images, past the memory limit of "
        f"{most:.3g}. Check that it is in the unit of the cell, or lower it."
    )


def search(
    x: np.ndarray, cell: np.ndarray, cutoff: float, most: float = MOST_PAIRS
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """i, j, shift and distance of each ordered pair within the cutoff, sorted by i, then by j."""
    cell, x, n = checked_cell(cell), np.asarray(x, float), len(x)
    if not np.isfinite(x).all():
        raise ValueError("The positions hold NaN or infinity.")
    if not 0 < (cutoff := float(cutoff)) < np.inf:
        raise ValueError(f"The cutoff must be positive and finite, but is {cutoff}.")
    u = reduction(cell)
    basis = u @ cell / cutoff
    inverse = np.linalg.inv(basis)
    fractions = x / cutoff @ inverse
    homes = np.floor(fractions)
    if np.abs(homes).max() * np.abs(u).max() > 2**28:
        raise ValueError("The positions lie too many cells from the origin. Check their unit.")
    fractions -= homes
    margins = np.linalg.norm(inverse, axis=0) * (1 + 1e-9)
    expected = n * n * 4 / 3 * np.pi * abs(np.linalg.det(inverse))
    if (count := max(expected, n * np.prod(1 + 2 * margins))) > most:
        raise _too_many(count, most)

    # Every image that lies within the cutoff of the reduced cell.
    owners, images = np.arange(n), np.zeros((n, 3), np.int32)
    for axis, margin in enumerate(margins):
        steps = np.arange(-math.ceil(margin), math.ceil(margin) + 1)
        rows, columns = np.nonzero(
            np.abs(fractions[owners, axis, None] + steps - 0.5) <= 0.5 + margin
        )
        owners, images = owners[rows], images[rows]
        images[:, axis] = steps[columns]
    inside, around = cKDTree(fractions @ basis), cKDTree((fractions[owners] + images) @ basis)
    if n * len(owners) > most and (count := inside.count_neighbors(around, 1.0)) > most:
        raise _too_many(count, most)
    found = inside.sparse_distance_matrix(around, 1 + 1e-12, output_type="ndarray")
    is_moved = np.asarray(images.any(axis=1))
    is_self = (owners[found["j"]] == found["i"]) & ~is_moved[found["j"]]
    kept = np.flatnonzero(~is_self)
    kept = kept[np.argsort(found["i"][kept] * len(owners) + found["j"][kept])]
    i, ghost, distance = found["i"][kept], found["j"][kept], found["v"][kept] * cutoff
    shift = ((images - homes[owners]) @ u).astype(np.int32)[ghost] + (homes @ u).astype(np.int32)[i]
    return i.astype(np.int32), owners[ghost].astype(np.int32), shift, distance


def require_apart(x: np.ndarray, cell: np.ndarray, cutoff: float = np.inf) -> None:
    """Refuses particles that coincide. This search is quick, however many pairs they would make."""
    cell = checked_cell(cell)
    near = _OVERLAP_BELOW * min(cutoff, spacing(cell, len(x)))
    if (side := np.linalg.norm(reduction(cell) @ cell, axis=1).min()) < near:
        raise ValueError(
            f"The cell is nearly flat: each particle overlaps its own image, {side:.3g} away. "
            "Check that its rows are three independent lattice vectors."
        )
    i, j, shift, distance = search(x, cell, near)
    if len(i):
        raise ValueError(
            f"Particle {i[0]} overlaps the image {shift[0].tolist()} of particle {j[0]}: they "
            f"are {distance[0]:.3g} apart. Remove the duplicate; an atom on a face of the cell "
            "is listed once."
        )


def distinct_pairs(
    x: np.ndarray, cell: np.ndarray, cutoff: float, most: float = MOST_PAIRS
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `search`, but it refuses particles that coincide."""
    i, j, shift, distance = search(x, cell, cutoff, most)
    if len(i) and distance.min() < _OVERLAP_BELOW * cutoff:
        require_apart(x, cell, cutoff)
    return i, j, shift


def shortest(cell: np.ndarray, count: int) -> np.ndarray:
    """The integer coordinates of the `count` lattice points nearest the origin, itself first."""
    radius = np.linalg.norm(reduction(cell) @ cell, axis=1).min()
    while len((found := search(np.zeros((1, 3)), cell, radius))[0]) < count:
        radius *= 1.4
    nearest = found[2][np.argsort(found[3], kind="stable")]
    return np.vstack([np.zeros((1, 3), np.int32), nearest[: count - 1]])


def nearest_images(d: np.ndarray, cell: np.ndarray, slack: float) -> tuple[np.ndarray, np.ndarray]:
    """The shifts `(m, 8, 3)` that make each of m vectors shortest, and which of those tie."""
    u = reduction(cell)
    basis = u @ cell
    steps, shift = _AROUND @ basis, -np.round(d @ np.linalg.inv(basis))
    while True:
        now = d + shift @ basis
        squares = np.sum(now * now, 1, keepdims=True) + 2 * now @ steps.T + np.sum(steps**2, 1)
        lengths = np.sqrt(np.maximum(squares, 0))
        least = lengths.min(axis=1, keepdims=True)
        if not (is_long := lengths[:, 0] > least[:, 0] + slack).any():
            break
        shift[is_long] += _AROUND[lengths[is_long].argmin(axis=1)]
    ties = lengths <= least + slack
    order = np.argsort(~ties, axis=1, kind="stable")[:, :MOST_TIES]
    return (shift @ u)[:, None] + (_AROUND @ u)[order], np.take_along_axis(ties, order, 1)
