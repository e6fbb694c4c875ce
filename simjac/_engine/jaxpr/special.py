"""Special functions, with their true slopes at the points where JAX's code takes a short cut.

`seams` finds them. Each is given the equation that calls JAX's function, and its operands.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from simjac._engine.jaxpr import batch_axes, differentials, jaxprs
from simjac._engine.jaxpr.forms import Operands, body, name_of
from simjac._engine.jaxpr.rewrites import horner

_TERMS = 250  # as in JAX's own series
_SUMMED_BELOW = {1: 100, 2: 0.85}  # where those are enough, by the number of upper parameters


def bessel(order: int, x: Any, y: Any) -> Any:
    terms = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(4)]
    return jnp.where(x == 0, (x / 2) ** order * horner(x * x / 4, terms), y)


def ldexp(eqn: Any, of: Operands) -> Any:
    """JAX gives a zero back as it is, with a slope of one."""
    x, exponent = of(eqn)
    (same,), (usual,) = (jaxprs.bind(eqn, x, n) for n in (exponent * 0, exponent))
    (slope,) = jaxprs.bind(eqn, jnp.ones_like(x), exponent)
    return jnp.where((same == 0) & jnp.isfinite(slope), same * slope, usual)


def fresnel(eqn: Any, of: Operands) -> Any:
    """JAX's rule has constants in place of a sine and cosine at some whole numbers."""
    values = jax.custom_jvp(lambda *args: jaxprs.bind(eqn, *args))

    @values.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        x, t = primals[-1], tangents[-1]
        whole = jnp.round(x / 2) * 2  # whose square adds whole turns
        angle = np.pi * (x - whole) * (x + whole) / 2
        return values(*primals), [jnp.sin(angle) * t, jnp.cos(angle) * t]

    return values(*of(eqn))


def _caller(eqn: Any, file: str) -> str | None:
    """The innermost function in such a file, on the way to where the equation was traced."""
    frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
    paths = ((own.file_name.replace("\\", "/"), own.function_name) for own in frames)
    return next((name for path, name in paths if path.endswith(f"jax/_src/scipy/{file}")), None)


def is_spence(eqn: Any) -> bool:
    """It is not a call of its own, so only the place where it was traced tells."""
    is_called = _caller(eqn, "special.py") == "_spence"
    return is_called and len(eqn.outvars) == 1 and eqn.invars[0].aval == eqn.outvars[0].aval


def is_certain_binomial(eqn: Any, tested: Any) -> bool:
    """Whether it is the test by which `binom.logpmf` gives a constant where p is zero or one."""
    return bool(tested) and name_of(tested) == "add" and _caller(eqn, "stats/binom.py") == "logpmf"


def spence(eqn: Any, of: Operands) -> Any:
    """JAX gives a constant at one."""
    x, (usual,) = of(eqn)[0], jaxprs.bind(eqn, *of(eqn))
    near = (1 - x) * horner(1 - x, [1 / k**2 for k in range(1, 7)])
    return jnp.where((x == 1) & (usual == 0), near, usual)


def _placed(eqn: Any, at: int) -> dict[int, int]:
    """The axis of the result along which each long axis of an operand lies, after any `vmap`."""
    shape, whole = eqn.invars[at].aval.shape, eqn.outvars[0].aval.shape
    places = {}
    for axis in (axis for axis, size in enumerate(shape) if size > 1):
        axes = [axis if i == at else None for i in range(len(eqn.invars))]
        place = batch_axes.through(body(eqn), axes)
        places[axis] = len(whole) - len(shape) + axis if place is None else place
    return places


def _spread(eqn: Any, at: int, x: Any) -> Any:
    """An operand of an elementwise function, with the shape and type of its result."""
    places, result = _placed(eqn, at), eqn.outvars[0].aval
    x = x.reshape([x.shape[axis] for axis in places]).transpose(np.argsort([*places.values()]))
    return lax.broadcast_in_dim(x.astype(result.dtype), result.shape, sorted(places.values()))


def _series(*args: Any) -> Any:
    *upper, lower, x = args

    def add(state: Any, k: Any) -> Any:
        term = math.prod((a + k for a in upper), start=state[1]) / (lower + k) * x / (k + 1)
        return (state[0] + term, term), None

    one = jnp.ones_like(x)
    return lax.scan(add, (one, one), np.arange(_TERMS, dtype=x.dtype))[0][0]


def hypergeometric(uppers: int, eqn: Any, of: Operands) -> Any:
    """JAX's series stops at a term that is zero, though the later ones have slopes."""
    usual, last = functools.partial(jaxprs.bind, eqn), range(len(eqn.invars))[-2 - uppers :]
    spread = lambda args: [_spread(eqn, at, args[at]) for at in last]
    values = jax.custom_jvp(lambda *args: usual(*args)[0])

    @functools.partial(values.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        moving = [i for i, own in enumerate(tangents) if type(own) is not SymbolicZero]
        point = [primals[i] for i in moving], [tangents[i] for i in moving]
        pushed = lambda fun: jax.jvp(differentials.restricted(fun, primals, moving), *point)
        y, (*upper, lower, x) = values(*primals), spread(primals)
        if moving == [last[-1]]:  # JAX's own formula, but a later derivative finds this rule in it
            raised = values(*[own + 1 if i in last[:-1] else own for i, own in enumerate(primals)])
            return y, math.prod(upper) / lower * raised * _spread(eqn, last[-1], tangents[-1])
        ends = [(a <= 0) & (a == jnp.round(a)) for a in upper]
        stops = functools.reduce(operator.or_, ends, x == 0)
        is_near = abs(x) < _SUMMED_BELOW[uppers]
        (summed,), (slope,) = pushed(lambda *args: [_series(*spread(args))])
        change = jnp.where(stops & is_near & jnp.isclose(summed, y), slope, pushed(usual)[1][0])
        lost = [own & ~is_near for at, own in zip(last, ends) if at in moving]
        return y, change * jnp.where(functools.reduce(operator.or_, lost, False), jnp.nan, 1)

    return values(*of(eqn))
