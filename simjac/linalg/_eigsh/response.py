"""The part of an eigenvector's derivative that lies outside the computed vectors.

For each pair (w, v) it solves (A − wM) x = b, for x and b away from all the computed vectors. Those
hold an end of the spectrum of the transform that found them, so there the system is definite.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from simjac.linalg._eigsh.massless import Massless
from simjac.linalg._eigsh.pencil import NoConvergence, Pencil, dots
from simjac.linalg._eigsh.search import Sieve, needs_dense, resolution, ties
from simjac.linalg._eigsh.transforms import Direct, Inverse, Transform, without

_ENTRIES_AT_ONCE = 2**22
_MOST_VECTORS = 1000


def _conjugate_gradients(
    transform: Transform, v: np.ndarray, w: np.ndarray, b: np.ndarray
) -> np.ndarray:
    """In the inner product of M, on all columns at once; each leaves when it has converged."""
    pencil = transform.pencil
    dual = pencil.mass(v)
    solution, active = np.zeros_like(b), np.arange(len(w))
    unit = np.abs(b).max(axis=0)
    rest = without(b / unit, dual, v)
    rest[:, np.abs(rest).max(axis=0) < 1e-13] = 0  # what rounding leaves of a b that lies along Mv
    residual = without(transform.precondition(rest), v, dual)
    direction, size = residual, dots(residual, pencil.mass(residual))
    enough = size * max(1e-13, pencil.eps) ** 2
    for _ in range(10 * pencil.n + 100):
        going = size > enough
        if not going.any():
            return solution * unit
        if not going.all():
            state = active, w, residual, direction, size, enough
            active, w, residual, direction, size, enough = (part[..., going] for part in state)
        image = transform.preconditioned(direction, w)
        step = size / dots(direction, pencil.mass(image))
        solution[:, active] += step * direction
        residual = without(residual - step * image, v, dual)
        size, previous = dots(residual, pencil.mass(residual)), size
        direction = without(residual + size / previous * direction, v, dual)
        if not np.isfinite(size).all():
            break
    raise NoConvergence("conjugate gradients failed on the derivative of an eigenvector")


def _dense(pencil: Pencil, v: np.ndarray, w: np.ndarray, b: np.ndarray) -> np.ndarray:
    rest = pencil.all_pairs(v)
    gaps = rest.w[:, None] - w
    tied = np.abs(gaps) <= resolution(pencil, rest.scale)[:, None]
    return rest.v @ ((rest.v.conj().T @ b) / np.where(tied, np.inf, gaps))


def _with_ties(transform: Transform, v: np.ndarray, w: float) -> np.ndarray:
    """v, and the rest of the cluster at w, which k has cut."""
    pencil, count, accurate = transform.pencil, 2, Sieve(transform.pencil)
    # The cluster is at the end of what remains of T's spectrum, so a random vector tells which.
    probe = without(pencil.random(1), v, pencil.mass(v))
    (side,) = dots(pencil.mass(probe), transform.preconditioned(probe, np.array([w])))
    if isinstance(transform, Inverse):
        side *= transform.shift - w
    transform.which = "SA" if side > 0 else "LA"
    while True:
        dense = needs_dense(pencil, v.shape[1], count)
        found = pencil.all_pairs(v) if dense else transform.candidates(v, count, 0.0, None)
        if not len(found.w):
            return v
        found = found if dense else accurate(found)
        tied = found.take(ties(pencil, found, np.abs(found.w - w)))
        if len(found.w) and not len(tied.w):
            return v
        v, count = np.hstack([v, tied.v]), 2 * len(tied.w) + 1
        if v.shape[1] > _MOST_VECTORS:
            raise ValueError(
                f"k cuts a cluster of over {_MOST_VECTORS} eigenvalues, which is too many for "
                "degenerate='mask' to differentiate its vectors. Choose k at a gap in the spectrum."
            )


def _solver(pencil: Pencil, shift: float) -> tuple[Transform, Callable[..., np.ndarray]]:
    if isinstance(pencil, Massless):
        return pencil.inverse, pencil.inverse.respond
    is_direct = np.isnan(shift)
    transform = Direct(pencil, "LA") if is_direct else Inverse(pencil, "LA", shift)
    return transform, partial(_conjugate_gradients, transform)


def respond(
    pencil: Pencil, w: np.ndarray, v: np.ndarray, cut: np.ndarray, shift: np.ndarray, b: np.ndarray
) -> np.ndarray:
    """Solves for each column of each b[..., :, :], which is shaped like v."""
    k, width = len(w), max(_ENTRIES_AT_ONCE // pencil.n, 8)
    sides = np.moveaxis(b, -2, 0).reshape(pencil.n, -1)
    pair = np.arange(sides.shape[1]) % k
    finite = np.isfinite(sides).all(axis=0)
    x = np.zeros_like(sides)
    x[:, ~finite] = np.nan
    wanted = finite & sides.any(axis=0)
    # The caller's precision may be lower than the solver's.
    v = v @ np.linalg.inv(np.linalg.cholesky(v.conj().T @ pencil.mass(v))).conj().T
    for value in np.unique(shift[pair[wanted]]):
        group = (shift == value) | (np.isnan(shift) & np.isnan(value))
        columns = np.flatnonzero(wanted & group[pair])
        if np.isinf(value):
            x[:, columns] = _dense(pencil, v, w[pair[columns]], sides[:, columns])
            continue
        transform, solve = _solver(pencil, value)
        # A column of a cut cluster must also keep away from the rest of that cluster.
        cluster = np.where(cut, w, np.inf)[pair[columns]]
        for at in np.unique(cluster):
            known = v if np.isinf(at) else _with_ties(transform, v, at)
            alike = columns[cluster == at]
            for part in np.split(alike, range(width, len(alike), width)):
                x[:, part] = solve(known, w[pair[part]], sides[:, part])
    return np.moveaxis(x.reshape(pencil.n, *b.shape[:-2], k), 0, -2)
