"""Mends operations that read one triangle of a matrix, while JAX's derivatives of them read both.

Each is given that triangle mirrored. Its value is the same, and the other triangle gets no slope.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine.jaxpr import jaxprs, shards, walk
from simjac._engine.jaxpr.forms import Makers, Operands, body, given_to, name_of, restated


def mirrored(a: Any, lower: bool = True) -> Any:
    rows, columns = (lax.broadcasted_iota(np.int32, a.shape, a.ndim - k) for k in (2, 1))
    whole = jnp.where(rows >= columns if lower else rows <= columns, a, a.mT.conj())
    is_complex = a.dtype.kind == "c"
    return jnp.where(rows == columns, a.real.astype(a.dtype), whole) if is_complex else whole


@functools.cache
def _cholesky_reads_both() -> bool:
    """Its derivative does, up to some version of JAX."""
    factor = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
    a, upper = np.array([[[2, 1], [1, 2]], [[0, 1], [0, 0]]], np.float32)
    with jax.core.eval_context():
        return bool(np.any(jax.jit(lambda a: jax.jvp(factor, (a,), (upper,))[1])(a)))


def _is_symmetrised(var: Any, jaxpr: Any) -> bool:
    """Whether it is a multiple of x + xᵀ, as JAX makes by default."""
    makers = Makers()
    for eqn in jaxpr.eqns:
        makers.add(eqn)
    half = makers.of(var)
    is_scaled = half and name_of(half) == "div" and np.isfinite(makers.number(half.invars[1]))
    total: Any = is_scaled and makers.of(half.invars[0])
    turned = total and name_of(total) == "add" and makers.of(total.invars[1])
    if not (turned and name_of(turned) == "transpose" and turned.invars[0] is total.invars[0]):
        return False
    *batch, row, column = range(var.aval.ndim)
    is_turned = tuple(turned.params["permutation"]) == (*batch, column, row)
    return is_turned and var.aval.dtype.kind == "f"


def in_cholesky(eqn: Any, jaxpr: Any) -> Any:
    """The same equation of `jaxpr`, with each `cholesky` in it mended."""
    holds_one = any(own.primitive.name == "cholesky" for own in jaxprs.nested_equations(eqn))
    if not (holds_one and _cholesky_reads_both()):
        return eqn
    if eqn.primitive.name != "cholesky":
        mended = lambda code: jaxprs.map_equations(code, lambda own: in_cholesky(own, code))
        return shards.with_axes_of(eqn, lambda: jaxprs.map_code(eqn, mended))
    if _is_symmetrised(eqn.invars[0], jaxpr):
        return eqn
    return jaxprs.replaced(eqn, lambda a: jaxprs.bind(eqn, mirrored(a)))


def _by_its_factors(eqn: Any, args: Sequence[Any]) -> Sequence[Any]:
    if name_of(eqn) == "custom_linear_solve":
        counts, solve = eqn.params["const_lengths"], eqn.params["jaxprs"].solve
        factors = args[counts.matvec + counts.vecmat :][: counts.solve]
        return jaxprs.closed(solve).typed(*factors, *args[sum(counts) :])
    return args if name_of(eqn) == "stop_gradient" else jaxprs.bind(eqn, *args)


def definite_solve(eqn: Any) -> Any:
    """Of `jax.scipy.linalg.solve`; or None unless it has `assume_a="pos"`."""
    if not any(name_of(own) == "_cholesky" for own in body(eqn).jaxpr.eqns):
        return None
    avals = [var.aval for var in eqn.invars]
    if avals[0].dtype.kind == "c":  # JAX's rule takes a Hermitian matrix for its own transpose
        return restated(eqn, [], lambda of: walk.propagate(body(eqn), of(eqn), _by_its_factors))
    factorised = lambda *args: given_to("cholesky", eqn, args, "_solve", "_cholesky")[0]
    whole = jax.make_jaxpr(factorised)(*avals)
    move = jaxprs.pruned(jaxprs.closed(whole)).typed

    def mended(of: Operands) -> Any:
        a, b = of(eqn)
        moved, back = jax.vjp(lambda a: move(a, b)[0], a)
        return jaxprs.bind(eqn, *back(mirrored(moved)), b)

    is_moved = whole.out_avals[0].size == avals[0].size and jaxprs.is_inexact(avals[0])
    return restated(eqn, [], mended) if is_moved else None
