"""JAX's decompositions where no knob can reach them: a derivative that a gap spoils is NaN.

That is inside a call that `rewrite` cannot open, such as a linear solve, and in a function that
cannot be traced.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import set_current_trace, take_current_trace
from jax.interpreters import ad

from simjac._common.operands import batch_first
from simjac._common.primitives import define
from simjac._engine.extend import jaxprs
from simjac.linalg._limit.accuracy import Accuracy
from simjac.linalg._limit.widen import gaps_of

JAXS = lax.linalg.eigh_p, lax.linalg.svd_p


def _trust(w: Array, *, svd: bool, poles: int) -> Array:
    """For each value 1, or NaN if it is too near another to divide by that power of the gap."""
    if poles < 1:
        return jnp.ones_like(w)
    least = Accuracy(float(jnp.finfo(w.dtype).eps), poles).harmless_gap(w.shape[-1])
    close = gaps_of(w, svd) <= least * jnp.max(jnp.abs(w), axis=-1, keepdims=True)
    close = jnp.pad(close, [(0, 0)] * (w.ndim - 1) + [(1, 1)])
    close = close[..., 1:] | close[..., :-1]
    return jnp.where(close[..., :0:-1] if svd else close, jnp.nan, jnp.ones_like(w))


def _trust_jvp(primals: Any, tangents: Any, *, svd: bool, poles: int) -> tuple[Array, Array]:
    trust = partial(_trust_p.bind, *primals, svd=svd)
    return trust(poles=poles), (trust(poles=poles + 1) - 1) * tangents[0]


_trust_p: Any = define(
    "gap_trust",
    _trust,
    lambda w, **params: w,
    jvp=_trust_jvp,
    batch=lambda args, dims, **params: (_trust_p.bind(*batch_first(args, dims), **params), 0),
    multiple_results=False,
)


def _evaluate(a: Array, *, of: Any, order: int, **params: Any) -> list[Array]:
    """`order` derivatives have been taken already, by code that reads these results."""
    results, svd = of.bind(a, **params), of is lax.linalg.svd_p
    w = results[not svd]
    # The derivatives of the values divide by one gap fewer than those of the vectors.
    values, vectors = (_trust_p.bind(w, svd=svd, poles=order + k) for k in (-1, 0))

    def scaled(basis: Array) -> Array:
        spare = [(0, 0)] * (w.ndim - 1) + [(0, basis.shape[-1] - w.shape[-1])]
        return basis * jnp.pad(vectors, spare, "edge")[..., None, :].astype(basis.dtype)

    if not svd:
        return [scaled(results[0]), w * values]
    bases = [scaled(results[1]), scaled(results[2].mT).mT] if params["compute_uv"] else []
    return [w * values, *bases]


def _batch(args: Any, dims: Any, **params: Any) -> tuple[Any, list[int]]:
    results = _checked_p.bind(*batch_first(args, dims), **params)
    return results, [0] * len(results)


_checked_p: Any = define(
    "checked_decomposition",
    _evaluate,
    lambda a, *, of, order, **params: of.abstract_eval(a, **params)[0],
    jvp=lambda primals, tangents, **params: jax.jvp(
        partial(_evaluate, **params), list(primals), list(map(ad.instantiate_zeros, tangents))
    ),
    batch=_batch,
)


def differentiations(eqn: Any) -> int:
    """How many JAX has applied to the equation."""
    return str(eqn.source_info.name_stack).count("jvp(")


def _holds_any(eqn: Any) -> bool:
    return any(own.primitive in JAXS for own in jaxprs.nested_equations(eqn))


def checked(eqn: Any, order: int = 0) -> Any:
    """With a check on each decomposition in it. JAX has differentiated it `order` times."""
    if eqn.primitive in JAXS:
        params = eqn.params | dict(of=eqn.primitive, order=order)
        return eqn.replace(primitive=_checked_p, params=params)
    if not _holds_any(eqn) or eqn.primitive.name in jaxprs.CUSTOM_CALLS:
        return eqn
    return jaxprs.map_inner(eqn, lambda own: checked(own, order + differentiations(own)))


class _Call(NamedTuple):
    """As much of an equation as `checked` reads."""

    primitive: Any
    params: dict[str, Any]

    def replace(self, **changes: Any) -> "_Call":
        return self._replace(**changes)


@lru_cache(64)  # JAX compiles each new jaxpr again
def _checked_call(primitive: Any, params: tuple[tuple[str, Any], ...]) -> _Call:
    return checked(_Call(primitive, dict(params)))


class _Checking:
    """Stands for the current trace, and passes everything on to it."""

    def __init__(self, trace: Any) -> None:
        self._trace = trace

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trace, name)

    def process_primitive(self, primitive: Any, args: Any, params: dict[str, Any]) -> Any:
        if _holds_any(_Call(primitive, params)):
            primitive, params = _checked_call(primitive, tuple(params.items()))
        return self._trace.process_primitive(primitive, args, params)


def run_checked(fun: Callable[[], Any]) -> Any:
    """Calls a function that has no jaxpr, with a check on each decomposition that it makes."""
    with take_current_trace() as trace, set_current_trace(_Checking(trace)):  # type: ignore[arg-type]
        return fun()
