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
_FLAT = 32  # curvatures below this many ε, on the equilibrated matrix, are rounding noise


def _assemble(data: np.ndarray, indices: np.ndarray, scale: np.ndarray) -> Any:
    """The matrix in the units `scale`, without its padding."""
    n = scale.size
    stored = np.all(indices < n, axis=1)
    rows, columns = indices[stored].T
    entries = data[stored] * scale[rows] * scale[columns]
    return scipy.sparse.csr_array((entries, (rows, columns)), shape=(n, n))


def _largest_in_particle(values: np.ndarray, width: int) -> np.ndarray:
    return np.repeat(values.reshape(-1, width).max(axis=1), width)


def _equilibrate(matrix: Any, weights: np.ndarray) -> tuple[Any, np.ndarray]:
    root = 1 / np.sqrt(np.where(weights > 0, weights, 1))
    diagonal = scipy.sparse.diags_array(root)
    return (diagonal @ matrix @ diagonal).tocsr(), root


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


class NewtonStep(NamedTuple):
    step: Any  # in the units given
    exact: Any  # the gradient is rounding noise, and the point is no saddle
    near: Any  # likewise, to half the digits


def _newton_step(
    data: Any, indices: Any, gradient: Any, scale: Any, reach: Any, radius: Any
) -> Any:
    shape, dtype, eps = gradient.shape, gradient.dtype, float(np.finfo(gradient.dtype).eps)
    scale = np.broadcast_to(np.asarray(scale, float), shape).ravel()
    g = np.asarray(gradient, float).ravel() * scale
    matrix = _assemble(np.asarray(data, float), np.asarray(indices), scale)
    if not (np.isfinite(matrix.data).all() and np.isfinite(g).all()):
        return np.full(shape, np.nan, dtype), np.False_, np.False_
    weights = _largest_in_particle(abs(matrix).sum(axis=1) + np.abs(g), shape[1])
    matrix, root = _equilibrate(matrix, weights)
    distance = np.abs(g) * root**2  # about how far each coordinate is from where it would rest
    noise = 4 * eps * float(reach)
    exact, near = distance.max() <= noise, distance.max() <= max(noise, np.sqrt(eps))
    # Damping in proportion to the gradient keeps convergence quadratic among zero modes.
    damping = max(distance.max() - noise, 0) / float(radius) + _FLAT * eps
    saddle = 10 * distance.max() + 4 * _FLAT * eps
    b, floor = -g * root, 0.25 * eps * np.linalg.norm(np.sqrt(weights))

    downhill = None
    if len(g) <= _DENSE_UP_TO:
        w, v = scipy.linalg.eigh(matrix.toarray())
        parts = b @ v
        parts[(np.abs(w) < _FLAT * eps) & (np.abs(parts) < eps * (np.sqrt(weights) @ abs(v)))] = 0
        step = v @ (parts / (np.abs(w) + damping))
        if near and w[0] < -saddle:
            downhill = v[:, 0]
    else:
        budget = 1000 + 2 * len(g)
        tolerance = max(1e-6 * np.linalg.norm(b), min(floor, 0.1 * np.linalg.norm(b)))
        found = _conjugate_gradients(lambda p: matrix @ p + damping * p, b, tolerance, 0, budget)
        step = found.solution if found.solution.any() else b
        if near:
            probe = np.random.default_rng(0).normal(size=len(g))
            shifted = lambda p: matrix @ p + saddle * p
            downhill = _conjugate_gradients(shifted, shifted(probe), 1e-9, 0, budget).downhill
    if downhill is not None:
        step = np.copysign(0.1, b @ downhill) * downhill / np.abs(downhill * root).max()
    stable = downhill is None
    return (step * root).reshape(shape).astype(dtype), exact & stable, near & stable


def newton_step(
    hessian: BCOO, gradient: jax.Array, scale: jax.Array, reach: jax.Array, radius: jax.Array
) -> NewtonStep:
    """A damped Newton step downhill, or at a saddle a step off it.

    Args:
        hessian, gradient: in the chart.
        scale: the unit of each column of a step.
        reach: the size of the coordinates in those units, which sets their rounding noise.
        radius: about the longest step wanted.
    """
    flag = jax.ShapeDtypeStruct((), bool)
    shapes = jax.ShapeDtypeStruct(gradient.shape, gradient.dtype), flag, flag
    operands = hessian.data, hessian.indices, gradient, scale, reach, radius
    return NewtonStep(*jax.pure_callback(_newton_step, shapes, *operands, vmap_method="sequential"))


def _inverse(
    data: np.ndarray, indices: np.ndarray, scale: np.ndarray, motions: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    eps, (n, width, _) = float(np.finfo(data.dtype).eps), motions.shape
    scale = np.tile(scale.astype(float), n)
    matrix = _assemble(data.astype(float), indices, scale)
    if not (np.isfinite(matrix.data).all() and np.isfinite(motions).all()):
        return lambda b: np.full_like(b, np.nan)
    sums = abs(matrix).sum(axis=1)
    matrix, root = _equilibrate(matrix, _largest_in_particle(sums, width))
    outer = np.where(sums > 0, root * scale, 0)
    # Known zero modes get a curvature of one, so that no threshold has to find them.
    known = motions.reshape(n * width, -1) * ((sums > 0) / (root * scale))[:, None]
    known = scipy.linalg.orth(known, np.sqrt(eps))
    if n * width <= _DENSE_UP_TO:
        dense = matrix.toarray() + known @ known.T
        inverse = scipy.linalg.pinvh(dense, atol=_FLAT * eps, rtol=0)
        return lambda b: outer * (inverse @ (outer * b))

    def product(p: np.ndarray) -> np.ndarray:
        return matrix @ p + known @ (p @ known)

    def iterate(b: np.ndarray, tolerance: float) -> _Iterate:
        tolerance *= float(np.linalg.norm(b))
        return _conjugate_gradients(product, b, tolerance, _FLAT * eps, 1000 + 20 * len(b))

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


def pseudo_solve(hessian: BCOO, scale: jax.Array, motions: jax.Array, b: jax.Array) -> jax.Array:
    """Applies a symmetric generalised inverse of a Hessian at a minimum; NaN if that fails.

    `motions`, `(n, width, m)`, are zero modes that are known, or zeros. There may be others.
    """
    shape = jax.ShapeDtypeStruct(b.shape, b.dtype)
    operands = hessian.data, hessian.indices, scale, motions, b
    return jax.pure_callback(_solve_each, shape, *operands, vmap_method="expand_dims")
