"""The three steps of eigsh that JAX must not look into: the pairs, the solve, and the cut's guard.

The first two see frozen matrices, since all derivatives come from the series that is built on them.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from simjac._common.operands import batch_first
from simjac._common.primitives import define
from simjac._common.refusal import or_nan, report
from simjac._engine.extend import defoperator
from simjac.linalg._clusters import tolerances
from simjac.linalg._eigsh.host import on_host
from simjac.linalg._eigsh.massless import Massless, with_singular_mass
from simjac.linalg._eigsh.matrices import Form
from simjac.linalg._eigsh.pencil import EPS, Pencil
from simjac.linalg._eigsh.response import respond
from simjac.linalg._eigsh.search import resolution
from simjac.linalg._eigsh.strategy import select
from simjac.linalg._primitives import define_on_batches

Forms = tuple[Form, ...]
# For each vmap, from the outermost in: its size, and which operands have its axis.
Axes = tuple[tuple[int, tuple[int, ...]], ...]


class Request(NamedTuple):
    """The static arguments of eigsh. `traced` names those that are operands, after the matrices."""

    k: int
    sigma: float | None
    which: str
    tol: float
    maxiter: int | None
    traced: tuple[str, ...]


def _pencil(forms: Forms, matrices: Any) -> Pencil:
    a, *m = matrices()
    return Pencil(a, m[0] if m else None, float(np.finfo(forms[0].dtype).eps))


def _add_axis(primitive: Primitive, args: Any, dims: Any, *, axes: Axes, **params: Any) -> Any:
    size = next(x.shape[dim] for x, dim in zip(args, dims) if dim is not None)
    mapped = tuple(i for i, dim in enumerate(dims) if dim is not None)
    args = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims)]
    results = primitive.bind(*args, axes=((size, mapped), *axes), **params)
    return results, [0] * len(results)


def _one_at_a_time(solve: Any, operands: Any, axes: Axes, traced: bool) -> list[Array]:
    if not axes:
        return solve(operands)
    (size, mapped), *inner = axes

    def member(parts: dict[int, Array]) -> list[Array]:
        return _one_at_a_time(
            solve, [parts.get(i, x) for i, x in enumerate(operands)], tuple(inner), traced
        )

    if traced:
        return jax.lax.map(member, {i: operands[i] for i in mapped})
    members = [member({i: operands[i][j] for i in mapped}) for j in range(size)]
    return [jnp.stack(parts) for parts in zip(*members)]


def _find_pairs(forms: Forms, request: Request, matrices: Any, *operands: np.ndarray) -> list[Any]:
    k, sigma, which, tol, maxiter, traced = request
    given = dict(zip(traced, operands))
    sigma, v0 = float(given["sigma"]) if "sigma" in given else sigma, given.get("v0")
    if sigma is not None and not np.isfinite(sigma):
        raise ValueError(f"sigma must be finite, but it is {sigma}.")
    if v0 is not None and not (np.isfinite(v0).all() and v0.any()):
        raise ValueError("v0 must have no NaN or infinite entry, and must not be zero.")
    pencil = _pencil(forms, matrices)
    if not pencil.mass_is_definite(EPS if sigma is None else pencil.eps):
        pencil = with_singular_mass(pencil, sigma)
    (w, v, scale), cut, shift = select(pencil, k, sigma, which, tol, maxiter, v0)
    # Equal eigenvalues get equal cotangents from any symmetric function of them.
    label = np.cumsum(np.diff(w, prepend=w[0]) > 4 * pencil.accuracy * scale)
    w = (np.bincount(label, w) / np.bincount(label))[label]
    # With this scale, what eigh's guard calls a cluster of k eigenvalues is what the solver does.
    scale = resolution(pencil, scale) / tolerances(k, forms[0].dtype).cluster
    # The shifts travel as bits, since float32 could round one onto an eigenvalue. A third column
    # says whether M is singular.
    singular = np.full(k, isinstance(pencil, Massless))
    shift = np.where(singular, sigma or 0.0, shift)
    bits = np.column_stack([shift.view(np.uint32).reshape(k, 2), singular])
    return [w, v, pencil.mass(v), np.maximum(scale, np.abs(w).max()), cut, bits]


def _pairs_shapes(
    *avals: Any, forms: Forms, request: Request, axes: Axes = ()
) -> list[ShapedArray]:
    k, dtype = request.k, forms[0].dtype
    values, vectors = ((k,), jnp.finfo(dtype).dtype), ((forms[0].n, k), dtype)
    results = [values, vectors, vectors, values, ((k,), bool), ((k, 3), np.uint32)]
    return [ShapedArray((*(size for size, _ in axes), *shape), kind) for shape, kind in results]


def _pairs(
    *operands: Array, forms: Forms, request: Request, axes: Axes, traced: bool = True
) -> list[Array]:
    results = _pairs_shapes(forms=forms, request=request)
    solve = partial(on_host, partial(_find_pairs, forms, request), forms, results, traced=traced)
    return _one_at_a_time(solve, operands, axes, traced)


# -> w, v, M v, the scale of each w, whether k cuts its cluster, and the shift that found it
pairs_p: Any = define(
    "eigsh_pairs",
    partial(_pairs, traced=False),
    _pairs_shapes,
    batch=lambda args, dims, **params: _add_axis(pairs_p, args, dims, **params),
    lowered={None: _pairs},
)
defoperator(pairs_p, lambda **params: None)


def _respond(forms: Forms, matrices: Any, w: Any, v: Any, cut: Any, bits: Any, b: Any) -> list[Any]:
    if not b.any():  # As for any loss of eigenvalues alone: no need to factorise.
        return [b]
    shift = np.ascontiguousarray(bits[:, :2]).view(float).ravel()
    pencil = _pencil(forms, matrices)
    return [respond(Massless(pencil, shift[0]) if bits[0, 2] else pencil, w, v, cut, shift, b)]


def _solve(*operands: Array, forms: Forms, axes: Axes, traced: bool = True) -> list[Array]:
    solve = lambda args: on_host(partial(_respond, forms), forms, args[-1:], args, traced)
    return _one_at_a_time(solve, operands, axes, traced)


def _solve_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    apply = lambda b: solve_p.bind(*primals[:-1], b, **params)
    return apply(primals[-1]), apply(ad.instantiate_zeros(tangents[-1]))


def _solve_transpose(cotangents: Any, *operands: Any, **params: Any) -> list[Any]:
    b = jnp.conj(ad.instantiate_zeros(cotangents[0]))
    (x,) = solve_p.bind(*operands[:-1], b, **params)
    return [*[None] * (len(operands) - 1), jnp.conj(x)]


def _solve_batch(args: Any, dims: Any, *, forms: Forms, axes: Axes) -> tuple[Any, list[int]]:
    if all(dim is None for dim in dims[:-1]):  # Many directions share one factorisation.
        b = jnp.moveaxis(args[-1], dims[-1], len(axes))
        return solve_p.bind(*args[:-1], b, forms=forms, axes=axes), [len(axes)]
    b = batch_first(args, dims)[-1]
    return _add_axis(solve_p, [*args[:-1], b], [*dims[:-1], 0], forms=forms, axes=axes)


# (*matrices, w, v, cut, shift, b) -> x; see `respond`. It is linear in b, and Hermitian.
solve_p = define(
    "eigsh_solve",
    partial(_solve, traced=False),
    lambda *avals, **params: [avals[-1]],
    jvp=_solve_jvp,
    transpose=_solve_transpose,
    batch=_solve_batch,
    lowered={None: _solve},
)


_CUT = (
    "eigsh: k cuts a cluster of repeated (degenerate) or nearly repeated eigenvalues, so those of "
    "them that were returned, and their vectors, have no derivative. Choose a k that takes the "
    "whole cluster or none of it, or leave them out of the result. degenerate='mask' turns this "
    "check off."
)


def _guard_cut(cut: Array, w: Array, v: Array, *, mode: str, direction: str) -> list[Array]:
    if direction == "value":
        return [w, v]
    if direction == "backward":  # Refused only if the loss uses them, and then as a whole.
        used = (jnp.abs(w) > 0) | jnp.any(jnp.abs(v) > 0, axis=-2)
        cut = jnp.broadcast_to(jnp.any(cut & used, axis=-1, keepdims=True), cut.shape)
    cut = report(cut, _CUT, "raise" if mode == "raise" else "warn")
    return [or_nan(cut, w), or_nan(cut[..., None, :], v)]


def _cut_jvp(primals: Any, tangents: Any, *, mode: str, direction: str) -> tuple[Any, Any]:
    linear = map(ad.instantiate_zeros, tangents[1:])
    inner = "forward" if direction == "value" else direction
    return (
        cut_p.bind(*primals, mode=mode, direction=direction),
        cut_p.bind(primals[0], *linear, mode=mode, direction=inner),
    )


def _cut_transpose(cotangents: Any, cut: Array, *args: Any, mode: str, direction: str) -> list[Any]:
    opposite = "forward" if direction == "backward" else "backward"
    pulled = cut_p.bind(cut, *map(ad.instantiate_zeros, cotangents), mode=mode, direction=opposite)
    return [None, *(c if ad.is_undefined_primal(x) else None for x, c in zip(args, pulled))]


# (cut, change of w, change of v) -> the last two, whose derivatives are NaN where they do not exist
cut_p = define_on_batches(
    "eigsh_cut_guard",
    _guard_cut,
    lambda cut, w, v, **params: [w, v],
    jvp=_cut_jvp,
    transpose=_cut_transpose,
)
