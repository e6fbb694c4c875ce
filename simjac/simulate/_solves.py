"""Linear algebra on a sparse Hessian that may be singular or indefinite, in float64 on the host.

Small matrices are diagonalised. Large ones go through conjugate gradients, since a factorisation
of a three-dimensional solid fills in, and since they reveal negative curvature on the way.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg
import scipy.sparse
from jax.experimental.sparse import BCOO

_DENSE_UP_TO = 400
FLAT = 32  # curvatures below this many ε, on the equilibrated matrix, are rounding noise


def assemble(data: np.ndarray, indices: np.ndarray, n: int) -> scipy.sparse.csr_array:
    """The matrix without its padding."""
    stored = np.all(indices < n, axis=1)
    return scipy.sparse.csr_array((data[stored].astype(float), indices[stored].T), shape=(n, n))


def hold(matrix: Any, fixed: np.ndarray) -> Any:
    """Zeroes the fixed rows and columns in place, and returns how those columns pull the rest."""
    fixed = fixed.ravel()
    matrix.data[np.repeat(fixed, np.diff(matrix.indptr))] = 0
    places = np.flatnonzero(fixed[matrix.indices])
    rows = np.searchsorted(matrix.indptr, places, side="right") - 1
    pulls = np.nan_to_num(matrix.data[places], posinf=0, neginf=0)
    matrix.data[places] = 0
    return scipy.sparse.csr_array((pulls, (rows, matrix.indices[places])), matrix.shape)


def _inverse_root(weights: np.ndarray) -> np.ndarray:
    return np.where(weights > 0, 1 / np.sqrt(np.where(weights > 0, weights, 1)), 0)


def _equilibrated(matrix: Any, root: np.ndarray) -> Any:
    diagonal = scipy.sparse.diags_array(root)
    return (diagonal @ matrix @ diagonal).tocsr()


def largest_in_particle(values: np.ndarray) -> np.ndarray:
    """For an `(n, width)` array. A body's shifts and turns have different units, and stay apart."""
    group = min(values.shape[1], 3)
    return np.repeat(values.reshape(-1, group).max(axis=1), group).reshape(values.shape)


class Curvature:
    """A Hessian, with a stiffness for each coordinate that follows that coordinate's unit.

    Attributes:
        own: `(n, width)`. Dividing rows and columns by its root makes each row sum to about one.
        shared: the largest of those in each particle. Rounding is relative to this one: across a
            relaxed bond, a coordinate's own stiffness is nothing but noise.
        is_loose: which coordinates the others hardly pull.
        is_list: whether the coordinates are plain numbers, each perhaps in a unit of its own.
    """

    def __init__(
        self, matrix: Any, shape: tuple[int, ...], fixed: Any = None, *, is_spatial: bool = True
    ) -> None:
        # The rounding of fixed coordinates still blurs the forces on the others.
        self.pulls = None if fixed is None else abs(hold(matrix, fixed))
        self.is_finite = bool(np.isfinite(matrix.data).all())
        if not self.is_finite:
            matrix.data[~np.isfinite(matrix.data)] = 0
        self.matrix, self.absolute, self.shape = matrix, abs(matrix), shape
        diagonal = self.absolute.diagonal()
        own = np.where(diagonal > 0, diagonal, self.absolute.sum(axis=1))
        for _ in range(4):  # Ruiz's iteration
            own = np.sqrt(own) * (self.absolute @ _inverse_root(own))
        self.own, self.diagonal = own.reshape(shape), diagonal.reshape(shape)
        self.shared, self.is_loose = largest_in_particle(self.own), self.own <= 1.5 * self.diagonal
        self.is_list = shape[1] == 1 or (not is_spatial and self._has_unlike_columns())
        if self.is_list:
            self.shared = self.own

    def _has_unlike_columns(self) -> bool:
        """As a table of parameters has, and particles that can all shift freely have not."""
        shift = np.ones(self.shape)
        is_held = np.any(np.abs(self.times(shift)) > 1e-3 * self.bound(shift))
        return bool(is_held and np.any((self.own > 0) & (self.own < 1e-4 * self.shared)))

    def times(self, step: np.ndarray) -> np.ndarray:
        return (self.matrix @ step.ravel()).reshape(self.shape)

    def bound(self, step: np.ndarray) -> np.ndarray:
        """The largest change of force that steps of this size could make."""
        sizes = np.abs(step).ravel()
        pulled = 0 if self.pulls is None else self.pulls @ sizes
        return (self.absolute @ sizes + pulled).reshape(self.shape)


class _Iterate(NamedTuple):
    solution: np.ndarray
    converged: bool
    downhill: np.ndarray | None = None  # a direction with too little curvature to go on


def _conjugate_gradients(
    product: Callable[[np.ndarray], np.ndarray],
    b: np.ndarray,
    tolerance: float,
    least_curvature: float,
    iterations: int,
) -> _Iterate:
    x, residual, direction, square = np.zeros_like(b), b.copy(), b.copy(), b @ b
    for _ in range(iterations):
        if square <= tolerance**2:
            return _Iterate(x, True)
        image = product(direction)
        curvature = direction @ image
        if not curvature > least_curvature * (direction @ direction):
            return _Iterate(x, False, direction)
        x += square / curvature * direction
        residual -= square / curvature * image
        square, previous = residual @ residual, square
        direction = residual + square / previous * direction
    return _Iterate(x, False)


def newton_step(
    curvature: Curvature, gradient: np.ndarray, noise: np.ndarray, damping: np.ndarray, eps: float
) -> np.ndarray:
    """A step downhill, with a stiffness `damping` added to each coordinate.

    `noise` is the gradient's rounding, which must not drive a step along a zero mode.
    """
    root = _inverse_root(curvature.own + damping).ravel()
    matrix, extra = _equilibrated(curvature.matrix, root), damping.ravel() * root**2 + FLAT * eps
    b, noise = -gradient.ravel() * root, noise.ravel() * root
    if len(b) <= _DENSE_UP_TO:
        w, v = scipy.linalg.eigh(matrix.toarray())
        parts = b @ v
        parts[(np.abs(w) < FLAT * eps) & (np.abs(parts) < noise @ np.abs(v))] = 0
        step = v @ np.linalg.solve(np.diag(np.abs(w)) + (v.T * extra) @ v, parts)
    else:
        size = np.linalg.norm(b)
        tolerance = max(1e-6 * size, min(np.linalg.norm(noise), size) / 1e4)
        product = lambda p: matrix @ p + extra * p
        step = _conjugate_gradients(product, b, tolerance, 0, 1000 + 2 * len(b)).solution
        step = step if step.any() else b
    return (step * root).reshape(gradient.shape)


def concavity(curvature: Curvature) -> float:
    """How far the least curvature is below zero, relative to the particles' own. Dense work."""
    matrix = _equilibrated(curvature.matrix, _inverse_root(curvature.shared).ravel())
    return max(-scipy.linalg.eigvalsh(matrix.toarray(), subset_by_index=(0, 0))[0], 0)


def negative_direction(curvature: Curvature, below: float) -> np.ndarray | None:
    """A step along which the curvature, relative to the particles' own, is under -`below`."""
    root = _inverse_root(curvature.shared).ravel()
    matrix = _equilibrated(curvature.matrix, root)
    if len(root) <= _DENSE_UP_TO:
        w, v = scipy.linalg.eigh(matrix.toarray(), subset_by_index=(0, 0))
        found = v[:, 0] if w[0] < -below else None
    else:
        shifted = lambda p: matrix @ p + below * p
        probe = shifted(np.random.default_rng(0).normal(size=len(root)))
        found = _conjugate_gradients(shifted, probe, 1e-9, 0, 1000 + 2 * len(root)).downhill
    return None if found is None else (found * root).reshape(curvature.shape)


def _inverse(
    data: np.ndarray, indices: np.ndarray, motions: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    eps, (n, width, _) = float(np.finfo(data.dtype).eps), motions.shape
    curvature = Curvature(assemble(data, indices, n * width), (n, width))
    if not (curvature.is_finite and np.isfinite(motions).all()):
        return lambda b: np.full_like(b, np.nan)
    # With no free motion, the columns need not be directions in space, nor share a unit.
    weights = curvature.shared if motions.any() else curvature.own
    outer = _inverse_root(np.where(curvature.own > 0, weights, 0)).ravel()
    matrix = _equilibrated(curvature.matrix, outer)
    # Known zero modes get a curvature of one, so that no threshold has to find them.
    known = motions.reshape(n * width, -1) * (outer * weights.ravel())[:, None]
    known = scipy.linalg.orth(known, np.sqrt(eps))
    if n * width <= _DENSE_UP_TO:
        dense = matrix.toarray() + known @ known.T
        inverse = scipy.linalg.pinvh(dense, atol=FLAT * eps, rtol=0)
        return lambda b: outer * (inverse @ (outer * b))

    def product(p: np.ndarray) -> np.ndarray:
        return matrix @ p + known @ (p @ known)

    def iterate(b: np.ndarray, tolerance: float) -> _Iterate:
        tolerance *= float(np.linalg.norm(b))
        return _conjugate_gradients(product, b, tolerance, FLAT * eps, 1000 + 20 * len(b))

    def solve(b: np.ndarray) -> np.ndarray:
        found = iterate(outer * b, max(1e-12, eps))
        if not found.converged:  # b has a part along some other zero mode: remove it
            inside = iterate(product(outer * b), max(1e-13, eps))
            found = iterate(inside.solution, max(1e-10, 10 * eps)) if inside.converged else inside
        return outer * found.solution if found.converged else np.full_like(b, np.nan)

    return solve


def _solve_each(*operands: Any) -> np.ndarray:
    """Solves a batch, whose matrix has axes of length 1 wherever it is shared."""
    *matrix, b = map(np.asarray, operands)
    own = [a.shape[: b.ndim - 2] for a in matrix]
    shared = np.broadcast_shapes(*own)
    b = np.broadcast_to(b, np.broadcast_shapes(shared, b.shape[:-2]) + b.shape[-2:])
    result = np.empty(b.shape, b.dtype)
    for index in np.ndindex(shared):
        solve = _inverse(*(a[tuple(np.mod(index, s).astype(int))] for a, s in zip(matrix, own)))
        group = tuple(slice(None) if n == 1 else slice(i, i + 1) for i, n in zip(index, shared))
        sides = b[group].reshape(-1, b.shape[-2] * b.shape[-1]).astype(float)
        result[group] = np.reshape([solve(side) for side in sides], b[group].shape)
    return result


def pseudo_solve(hessian: BCOO, motions: jax.Array, b: jax.Array) -> jax.Array:
    """Applies a symmetric generalised inverse of a Hessian at a minimum; NaN if that fails.

    `motions`, `(n, width, m)`, are zero modes that are known, or zeros. There may be others.
    """
    shape = jax.ShapeDtypeStruct(b.shape, b.dtype)
    operands = hessian.data, hessian.indices, motions, b
    return jax.pure_callback(_solve_each, shape, *operands, vmap_method="expand_dims")
