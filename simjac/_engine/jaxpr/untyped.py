"""Restates code that was traced inside `shard_map` as the code of one device, on plain values.

The casts go, and with them the sums over devices that their transposes would be.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import float0
from jax.extend import core

from simjac._common.operands import replaced
from simjac._engine.jaxpr import differentials, jaxprs, shards

_CASTS = shards.CASTS - {"reshard"}


def untyped(function: jaxprs.Closed) -> jaxprs.Closed:
    """Its constants are unchanged, so the caller must make any varying ones plain."""
    return jaxprs.Closed(_code(function.jaxpr), function.consts)


def _plain(aval: Any) -> Any:
    return shards.varying_along(aval, frozenset()) if shards.varying([aval]) else aval


def _code(jaxpr: Any) -> Any:
    if not shards.varying(shards.types_in(jaxpr)):
        return jaxpr
    new: dict[Any, Any] = {}
    made = lambda found: [new.setdefault(var, type(var)(_plain(var.aval))) for var in found]
    read = lambda found: [var if isinstance(var, core.Literal) else new[var] for var in found]
    constvars, invars, equations = made(jaxpr.constvars), made(jaxpr.invars), []
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _CASTS:
            new.update(zip(eqn.outvars, read(eqn.invars)))
        else:
            own = eqn.replace(invars=read(eqn.invars), outvars=made(eqn.outvars))
            equations.append(_equation(eqn, own) if shards.varying(shards.types_of(eqn)) else own)
    outvars = read(jaxpr.outvars)
    return jaxpr.replace(constvars=constvars, invars=invars, eqns=equations, outvars=outvars)


def _equation(typed: Any, eqn: Any) -> Any:
    """`eqn` has the plain variables already, and still the parameters of `typed`."""
    if eqn.primitive.name in jaxprs.CUSTOM_CALLS:
        if len(jaxprs.ruled_operands(typed)) == len(_floats(typed.invars)):
            return jaxprs.replaced(eqn, _with_its_rule(typed))
    elif eqn.primitive.name not in ("shard_map", jaxprs.HIGH):
        eqn = jaxprs.map_code(eqn, _code)
        bound = jax.make_jaxpr(functools.partial(jaxprs.bind, eqn))
        if not shards.varying(bound(*[var.aval for var in eqn.invars]).out_avals):
            return eqn
    # Such as `axis_index`, or a primitive that hides typed code.
    whole = functools.partial(jaxprs.bind, typed)
    return jaxprs.replaced(eqn, shards.on_plain_values(whole, typed, shards.types_of(typed)))


def _floats(variables: Any) -> list[int]:
    return [i for i, var in enumerate(variables) if jaxprs.is_inexact(var.aval)]


def _with_its_rule(eqn: Any) -> Callable[..., list[Any]]:
    """The rule is restated only when it is called for, since it may call the function again."""
    moving, floats = _floats(eqn.invars), _floats(eqn.outvars)
    is_backward = eqn.primitive.name == "custom_vjp_call"
    body = jax.jit(untyped(jaxprs.closed(eqn.params["call_jaxpr"])).typed)
    ruled: Any = (jax.custom_vjp if is_backward else jax.custom_jvp)(lambda args: body(*args))

    @functools.cache
    def rule() -> jaxprs.Closed:
        return untyped(differentials.applied(eqn, moving, is_backward, typed=True))

    def part(is_value: bool, *args: Any) -> list[Any]:
        kept = [(i < len(floats)) == is_value for i in range(len(rule().jaxpr.outvars))]
        code = jaxprs.pruned(rule(), kept)
        if any(map(shards.exchanges_floats, code.jaxpr.eqns)):
            raise ValueError(
                "Each device has a problem of its own here, but a custom rule sums over them. Cast "
                "its operands with jax.lax.pcast(x, axis_name, to='varying'), and drop the sum."
            )
        return code.typed(*args)

    def forward(args: Any) -> Any:
        unused = [jnp.zeros(var.aval.shape, var.aval.dtype) for var in rule().jaxpr.invars]
        return replaced(body(*args), floats, part(True, *args, *unused[len(args) :])), args

    def backward(args: Any, cotangents: Any) -> Any:
        pulled = part(False, *args, *[cotangents[i] for i in floats])
        return (tuple(replaced([None] * len(args), moving, pulled)),)

    def push(primals: Any, tangents: Any) -> Any:
        results, _ = forward(*primals)
        pushed = part(False, *primals[0], *[tangents[0][i] for i in moving])
        return results, replaced([np.zeros(x.shape, float0) for x in results], floats, pushed)

    ruled.defvjp(forward, backward) if is_backward else ruled.defjvp(push)
    return lambda *args: ruled(args)
