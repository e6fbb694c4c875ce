"""The linear solves in the derivative of an equilibrium, on the host."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg

from simjac.simulate._conjugate import FLAT, Scaled, Solver
from simjac.simulate._faults import Failure
from simjac.simulate._jacobian import Jacobian
from simjac.simulate._solves import DENSE_UP_TO, Curvature, assemble

Map = Callable[[np.ndarray], np.ndarray]

_NEARBY = 0.03  # in units of the scale
_DISTANCES = np.array([0, 0, _NEARBY, _NEARBY, _NEARBY])


class Linearised(NamedTuple):
    """`compliance H scale + Z C`, in the terms of `_implicit`. H is a Hessian or a Jacobian."""

    data: Any
    indices: Any
    scale: Any  # (n, width)
    compliance: Any
    fixed: Any
    motions: Any  # Z, (n, width, m) and padded with zeros, or None
    gauge: Any  # C, likewise
    unstable: Any  # at a saddle, a step of negative curvature
    suspect: Any

    @property
    def eps(self) -> float:
        return float(np.finfo(self.data.dtype).eps)

    def columns(self, array: Any) -> np.ndarray:
        size = self.scale.size
        return np.zeros((size, 0)) if array is None else array.reshape(size, -1).astype(float)


def _not_a_number(b: np.ndarray) -> np.ndarray:
    return np.full_like(b, np.nan)


def _iteration(system: Scaled, eps: float) -> Map:
    """A generalised inverse of a large matrix without negative curvature."""
    solver = Solver(eps, stay_still=True)

    def iterate(b: np.ndarray, tolerance: float) -> Any:
        return solver.solve(system, b, tolerance * np.linalg.norm(b), FLAT * eps)

    def solve(b: np.ndarray) -> np.ndarray:
        found = iterate(b, max(1e-12, eps))
        if not found.converged:  # b has a part along some other zero mode: remove it
            inside = iterate(system.times(system.project(b)), max(1e-13, eps))
            found = iterate(inside.solution, max(1e-10, 10 * eps)) if inside.converged else inside
        return found.solution if found.converged else _not_a_number(b)

    return solve


def _at_saddle(system: Scaled, unstable: np.ndarray, eps: float) -> Map:
    """Among the steps that the unstable one's force does no work on, no curvature is negative."""
    v = system.project(unstable)
    force = system.times(v)
    across = np.column_stack([system.set_aside, force / np.linalg.norm(force)])
    inner = _iteration(system._replace(across=across), eps)
    return lambda b: inner(b) + v * (v @ b / (v @ force))


def _of_hessian(at: Linearised) -> tuple[Map, Map]:
    """`compliance H scale`, and a symmetric generalised inverse of it."""
    matrix = assemble(at.data, at.indices, at.scale.size)
    curvature, z = Curvature(matrix, at.scale.shape, at.fixed), at.columns(at.motions)
    scale, compliance = (a.ravel().astype(float) for a in (at.scale, at.compliance))
    if not (curvature.is_finite and np.isfinite(z).all() and scale.all()):
        return _not_a_number, _not_a_number
    # With no free motion, the columns need not be directions in space, nor share a unit.
    weights = np.where(curvature.own > 0, curvature.shared if z.any() else curvature.own, 0)
    system, inward = curvature.scaled(weights), scale * np.sqrt(weights.ravel())
    # Known zero modes are set aside, so that no threshold has to find them.
    known = scipy.linalg.orth(z * inward[:, None], np.sqrt(at.eps)) if z.any() else z[:, :0]
    system = system._replace(across=known)
    inverse: Map
    if len(scale) <= DENSE_UP_TO:
        inverse = scipy.linalg.pinvh(system.dense(), atol=FLAT * at.eps, rtol=0).__matmul__
    elif at.unstable is None:
        inverse = _iteration(system, at.eps)
    else:
        inverse = _at_saddle(system, inward * at.unstable.ravel(), at.eps)
    return (
        lambda step: compliance * (matrix @ (scale * step)),
        lambda b: system.root * inverse(system.root * b / compliance) / scale,
    )


def _at_stationary_point(at: Linearised, transposed: bool) -> Map:
    """The inverse of H + Z C or of its transpose, from a generalised inverse of H."""
    inverse, z, c = _of_hessian(at)[1], at.columns(at.motions), at.columns(at.gauge)
    if not (z.any() and np.isfinite(c + z).all()):
        return inverse
    mixing = scipy.linalg.pinv(c.T @ z, atol=1e-3, rtol=0)

    def forward(b: np.ndarray) -> np.ndarray:
        y = inverse(b - z @ (b @ z))
        return y + z @ (mixing @ (b @ z - y @ c))

    def backward(b: np.ndarray) -> np.ndarray:
        amounts = b @ z @ mixing
        y = inverse(b - c @ amounts)
        return y + z @ (amounts - y @ z)

    return backward if transposed else forward


def _inverse(caller: str, transposed: bool, at: Linearised) -> Map:
    if at.suspect:
        failure = Failure.IRREGULAR if caller == "root" else Failure.DISAGREES
        message = failure.message.format(int(at.suspect) - 1)
        warnings.warn(
            f"the derivative of {caller}: {message} The result is NaN.", RuntimeWarning, 1
        )
        return _not_a_number
    if caller != "root":
        return _at_stationary_point(at, transposed)
    if not at.scale.all():  # the search failed
        return _not_a_number
    matrix = assemble(at.data, at.indices, at.scale.size)
    jacobian = Jacobian(matrix, at.scale.shape, at.fixed, at.eps)
    return _not_a_number if jacobian.is_singular else partial(jacobian.solve, transposed=transposed)


def _members(at: Linearised) -> tuple[tuple[int, ...], Callable[[tuple[int, ...]], Linearised]]:
    """The shape of a batch, which has axes of length 1 wherever it is shared, and its members."""
    at, ndim = jax.tree.map(np.asarray, at), at.suspect.ndim
    shape = np.broadcast_shapes(*(a.shape[:ndim] for a in jax.tree.leaves(at)))
    pick = lambda index, a: a[tuple(i % size for i, size in zip(index, a.shape))]
    return shape, lambda index: jax.tree.map(partial(pick, index), at)


@np.errstate(all="ignore")
def _solve_each(caller: str, transposed: bool, at: Linearised, b: Any) -> np.ndarray:
    shared, member = _members(at)
    b = np.broadcast_to(b, np.broadcast_shapes(shared, b.shape[:-2]) + b.shape[-2:])
    result = np.empty(b.shape, b.dtype)
    for index in np.ndindex(shared):
        inverse = _inverse(caller, transposed, member(index))
        group = tuple(slice(None) if n == 1 else slice(i, i + 1) for i, n in zip(index, shared))
        sides = b[group].reshape(-1, b.shape[-2] * b.shape[-1]).astype(float)
        result[group] = np.reshape([inverse(side) for side in sides], b[group].shape)
    return result


def solve(caller: str, at: Linearised, b: jax.Array, *, transposed: bool) -> jax.Array:
    """NaN if that fails. There may be zero modes besides Z, and they get no motion."""
    shape = jax.ShapeDtypeStruct(b.shape, b.dtype)
    callback = partial(_solve_each, caller, transposed)
    return jax.pure_callback(callback, shape, at, b, vmap_method="expand_dims")


@np.errstate(all="ignore")
def _probes(at: Linearised) -> tuple[np.ndarray, np.ndarray]:
    at = jax.tree.map(np.asarray, at)
    times, inverse = _of_hessian(at)
    loose = 1 if at.fixed is None else ~at.fixed.ravel()
    drawn = loose * np.random.default_rng(0).normal(size=(len(_DISTANCES), at.scale.size))
    z, flat = at.columns(at.motions), drawn[0] - inverse(times(drawn[0]))
    known = z @ (flat @ z)
    if np.abs(flat - known).max() < 1e-6:
        drawn[0] = known
    else:  # a second pass removes the error of the first
        drawn[0] = flat - inverse(times(flat))
    drawn = drawn.reshape(-1, *at.scale.shape)
    found = drawn * at.compliance, _DISTANCES[:, None, None] * drawn * at.scale
    return found[0].astype(at.scale.dtype), found[1].astype(at.scale.dtype)


def probes(at: Linearised) -> tuple[jax.Array, jax.Array]:
    """Weights for a gradient, and the steps at which to take it.

    The first is a mixture of all zero modes, at the point. The rest are random, and near it.
    """
    shape = jax.ShapeDtypeStruct((len(_DISTANCES), *at.scale.shape), at.scale.dtype)
    return jax.pure_callback(_probes, (shape, shape), at, vmap_method="sequential")
