"""Elementwise primitives with slopes like the engine's, for code that JAX will differentiate.

JAX squares the divisor of a quotient, so in float32 its slope is zero past 1e19, and its second
slope past 1e13. In jax 0.10.2 a complex `sign` has no slope, and a complex `acosh` may have the
opposite one. Each stand-in has the name of JAX's primitive, so the engine reads the two alike.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive
from jax.interpreters import ad, batching

from simjac._common.primitives import define
from simjac._engine.jaxpr import jaxprs, parameters


def _sum(y: Any, *terms: tuple[Any, Callable[[Any], Any]]) -> Any:
    """Of each tangent that is not zero, through its function. It has the shape of y."""
    total = functools.reduce(lax.add, [fun(t) for t, fun in terms if type(t) is not ad.Zero])
    return total if total.shape == y.shape else total * jnp.ones_like(y)


def _over(a: Any, b: Any) -> Any:
    return _STAND_INS[lax.div_p].bind(a, b)


def _div(y: Any, a: Any, b: Any, da: Any, db: Any) -> Any:
    change = _sum(y, (da, lambda t: t), (db, lambda t: -y * t))
    # A complex quotient is slow, and one reciprocal serves every column.
    return _relative(b, change) if jnp.iscomplexobj(y) else _over(change, b)


def _relative(x: Any, dx: Any) -> Any:
    """Taken first, it spares the slope of a negative power a still lower power."""
    return dx * _over(jnp.ones_like(x), x)


def _pow(y: Any, a: Any, b: Any, da: Any, db: Any) -> Any:
    def by_base(t: Any) -> Any:
        if not isinstance(b, jax.core.Tracer) and np.all(np.asarray(b) < 0):
            return _relative(a, t) * (b * y)
        # At 0⁰ the exponent stays, so that every further slope is zero too.
        if isinstance(b, jax.core.Tracer):
            lower = b - ((a != 0) | (b != 0)).astype(b.dtype)
        else:
            lower = np.asarray(b, y.dtype) - (np.asarray(b) != 0)
        return t * (b * _STAND_INS[lax.pow_p].bind(a, lower))

    return _sum(y, (da, by_base), (db, lambda t: t * (jnp.log(a + (a == 0)) * y)))


def _atan2(y: Any, a: Any, b: Any, da: Any, db: Any) -> Any:
    size = lax.max(*(abs(lax.stop_gradient(x)) for x in (a, b)))
    p, q = a / size, b / size
    return _over(_sum(y, (da, lambda t: q * t), (db, lambda t: -p * t)), (p * p + q * q) * size)


def _turned(y: Any, z: Any, dz: Any) -> Any:
    """Of z / |z|, which is zero at zero."""
    return 1j * y * _relative(jnp.where(z == 0, 1, z), dz).imag.astype(y.dtype)


# From the result, the operands, and their tangents.
_TANGENTS: dict[Primitive, Callable[..., Any]] = {
    lax.div_p: _div,
    lax.pow_p: _pow,
    lax.atan2_p: _atan2,
    lax.integer_pow_p: lambda y, x, dx, n: _relative(x, dx) * (n * y),
    lax.rsqrt_p: lambda y, x, dx: _relative(x, dx) * (-0.5 * y),
    lax.sqrt_p: lambda y, x, dx: _relative(y, dx) * 0.5,
    lax.log_p: lambda y, x, dx: _relative(x, dx),
    lax.expm1_p: lambda y, x, dx: dx * lax.exp(x),
    lax.asinh_p: lambda y, x, dx: _over(dx, lax.cosh(y)),
    lax.acosh_p: lambda y, x, dx: dx * (lax.rsqrt(x - 1) * lax.rsqrt(x + 1)),
    lax.sign_p: _turned,
}
# JAX's own rules for these hold over any range that float64 is used for.
_NARROW = lax.integer_pow_p, lax.rsqrt_p, lax.sqrt_p, lax.log_p
# The types that get a stand-in, if not the real floats.
_KINDS: dict[Primitive, Any] = {
    **dict.fromkeys(_NARROW, np.float32),
    **dict.fromkeys((lax.div_p, lax.acosh_p), jnp.inexact),
    lax.sign_p: jnp.complexfloating,
}


def _stand_in(theirs: Primitive) -> Primitive:
    def jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
        y = ours.bind(*primals, **params)
        exponent = [params["y"]] if theirs is lax.integer_pow_p else []
        return y, _TANGENTS[theirs](y, *primals, *tangents, *exponent)

    def transpose(cotangent: Any, a: Any, b: Any) -> list[Any]:
        return [None if type(cotangent) is ad.Zero else _over(cotangent, b), None]

    ours = define(
        theirs.name,
        theirs.bind,
        lambda *avals, **params: theirs.abstract_eval(*avals, **params)[0],
        batch=None,
        jvp=jvp,
        transpose=transpose if theirs is lax.div_p else None,
        multiple_results=False,
    )
    is_binary = theirs in (lax.div_p, lax.pow_p, lax.atan2_p)
    (batching.defbroadcasting if is_binary else batching.defvectorized)(ours)
    return ours


_STAND_INS = {theirs: _stand_in(theirs) for theirs in _TANGENTS}


def _replaced(eqn: Any) -> Any:
    is_div = eqn.primitive is lax.div_p
    if eqn.primitive not in _STAND_INS or is_div and isinstance(eqn.invars[1], Literal):
        return eqn
    if eqn.primitive is lax.integer_pow_p and eqn.params["y"] >= 0:
        return eqn
    dtype, *others = {var.aval.dtype for var in eqn.invars}
    is_covered = not others and jnp.issubdtype(dtype, _KINDS.get(eqn.primitive, jnp.floating))
    if not (is_covered and parameters.are_understood(eqn)):
        return eqn
    return eqn.replace(primitive=_STAND_INS[eqn.primitive])


def mended(eqn: Any) -> Any:
    """The same equation, with stand-ins throughout."""
    return jaxprs.throughout(_replaced, eqn)
