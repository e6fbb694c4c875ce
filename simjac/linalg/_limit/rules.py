"""Ties a decomposition that is already known to its matrix, with the usual derivatives.

They divide by every gap. `slope` is 1 and `offset` 0, except in a probe.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad

from simjac._common.primitives import identity
from simjac._engine.extend import Rule, register, shards
from simjac.linalg._clusters import gaps
from simjac.linalg._matrices import SMALL, adjoint, diagonal, diagonal_matrix, matmul, on_diagonal
from simjac.linalg._primitives import define_on_batches

_TILED = 32  # rows, from which XLA cuts a product into tiles


def _inverse(pairs: Array) -> Array:
    """Off the diagonal."""
    own = on_diagonal(pairs.shape[-1])
    return jnp.where(own, 0, 1 / jnp.where(own, 1, pairs))


def _after(change: Array, fixed: Array) -> Array:
    """change @ fixed, apart from the work round it, which XLA would repeat for every tile."""
    if max(*change.shape[-2:], fixed.shape[-1]) < _TILED:
        return matmul(change, fixed)
    return lax.optimization_barrier(matmul(*map(lax.optimization_barrier, (change, fixed))))


def _before(fixed: Array, change: Array) -> Array:
    """fixed @ change. Its transpose then sums along rows too, which XLA does twice as fast."""
    return _after(change.mT, fixed.mT).mT


def _eigh(w: Array, v: Array, da: Array, db: Array | None = None) -> list[Array]:
    pushed = _after(da + adjoint(da), v / 2)
    stretch: Any = 0
    if db is not None:
        pulled = _after(db + adjoint(db), v / 2)
        pushed -= pulled * w[..., None, :]
        stretch = diagonal_matrix(jnp.sum(jnp.conj(v) * pulled, axis=-2)) / 2
    turn = _before(adjoint(v), pushed) * _inverse(gaps(w)) - stretch
    return [jnp.sum(jnp.conj(v) * pushed, axis=-2).real, _before(v, turn)]


def _svd(s: Array, full_u: Array, full_v: Array, da: Array) -> list[Array]:
    k, row = s.shape[-1], s[..., None, :]
    u, v = full_u[..., :k], full_v[..., :k]
    pushed = _after(da, v)
    e = _before(adjoint(u), pushed)
    together = (e + adjoint(e)) * (_inverse(gaps(s)) / 2)
    apart = (e - adjoint(e)) * (_inverse(row + s[..., :, None]) / 2)
    # As in JAX, u takes all of a change of phase.
    phase = diagonal_matrix(1j * diagonal(e).imag / s) if jnp.iscomplexobj(e) else 0
    du, dv = _before(u, together + apart + phase), _before(v, together - apart)
    if u.shape[-2] > k:
        du += (pushed - _before(u, e)) / row
    if v.shape[-2] > k:
        dv += (_after(adjoint(da), u) - _before(v, adjoint(e))) / row

    def completed(thin: Array, change: Array, full: Array) -> Array:
        if full.shape[-1] == k:
            return change
        rest = _before(thin, _after(adjoint(change), full[..., k:]))
        return jnp.concatenate([change, -rest], -1)

    ds = jnp.sum(jnp.conj(u) * pushed, axis=-2).real
    return [ds, completed(u, du, full_u), completed(v, dv, full_v)]


def _values(*operands: Any, svd: bool, **params: Any) -> list[Any]:
    return list(operands[2 : 4 + svd])


def _abstract(*avals: Any, **params: Any) -> list[ShapedArray]:
    return [ShapedArray(x.shape, x.dtype) for x in _values(*avals, **params)]


def _primitive(name: str, **rule: Any) -> Any:
    def jvp(primals: Any, tangents: Any, *, svd: bool, **params: Any) -> tuple[Any, Any]:
        (slope, offset), (w, *bases) = primals[:2], primitive.bind(*primals, svd=svd, **params)
        changes = map(ad.instantiate_zeros, tangents[4 + svd :])
        dw, *turns = (_svd if svd else _eigh)(w - offset, *bases, *changes)
        return [w, *bases], [dw * slope, *turns]

    primitive = define_on_batches(name, _values, _abstract, jvp=jvp)
    shown = lambda svd, is_real: "svd" if svd else "eigh"
    # A complex vector's phase has a derivative only by convention.
    exact = lambda svd, is_real: is_real
    register(primitive, Rule(shown, f"the rule of '{name}'", exact=exact, frozen=True, **rule))
    return primitive


_small_p = _primitive("small_decomposition", expand=lambda *avals, **own: partial(_values, **own))
_large_p = _primitive("decomposition", batch_ndim=lambda w, *others, **params: w.ndim - 1)

# Shows in `Plan.rules` a function that has been written out.
named_p = identity("named", lambda x, name: x, lambda cotangent, x, name: [cotangent])
_unchanged = lambda *avals, name: lambda x: x
register(named_p, Rule(lambda name: name, "a name", expand=_unchanged, transparent=True))


def attach(
    matrices: Sequence[Array],
    w: Array,
    slope: Array,
    offset: Array,
    bases: Sequence[Array],
    fuses: bool = True,
) -> list[Array]:
    """`w` and the bases as functions of the matrices. Small ones join a kernel if it `fuses`."""
    a = matrices[0]
    primitive = _small_p if fuses and max(a.shape[-2:]) <= SMALL else _large_p
    bind = partial(primitive.bind, svd=len(bases) == 2, is_real=not jnp.iscomplexobj(a))
    return shards.on_each_device(bind, [slope, offset, w, *bases, *matrices], w.ndim - 1)
