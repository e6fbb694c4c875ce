"""Keeps a `custom_jvp` inside a loop in force at second order.

When jax 0.10.2 linearises a `scan`, it replaces each `custom_jvp` in the value by the function's
body, and a second derivative then misses the rule. It cannot open a primitive of ours.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from simjac._engine.trace import differentials, jaxprs

_sealed_p = Primitive("simjac_sealed")
_sealed_p.multiple_results = True


def seal(eqn: Any) -> Any:
    """The same equation, with every `custom_jvp` in it wrapped in the primitive."""
    if eqn.primitive.name != "custom_jvp_call" or eqn.effects:
        return jaxprs.map_inner(eqn, seal)
    specs = [jaxprs.spec(var.aval) for var in eqn.invars]
    body = jax.make_jaxpr(jaxprs.as_function(eqn))(*specs)
    return eqn.replace(primitive=_sealed_p, params={"body": body})


def _run_sealed(fun: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
    traced = jaxprs.trace(fun, [jax.typeof(arg) for arg in args])
    jaxpr = traced.jaxpr.replace(eqns=list(map(seal, traced.jaxpr.eqns)))
    return jaxprs.Closed(jaxpr, traced.consts)(*args)


def _evaluate(*args: Any, body: Any) -> list[Any]:
    return jaxprs.closed(body)(*args)


def _jvp(primals: Any, tangents: Any, *, body: Any) -> tuple[Any, Any]:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    count, outputs = len(primals), range(len(body.out_avals))

    def both(*args: Any) -> Any:
        fun = differentials.restricted(jaxprs.closed(body), args[:count], moving, outputs)
        return jax.jvp(fun, [args[i] for i in moving], list(args[count:]))

    found = _run_sealed(both, [*primals, *(tangents[i] for i in moving)])
    changes = [
        change if jaxprs.is_inexact(aval) else ad.Zero(aval.to_tangent_aval())
        for aval, change in zip(body.out_avals, found[len(outputs) :])
    ]
    return found[: len(outputs)], changes


def _transpose(cotangents: Any, *args: Any, body: Any) -> list[Any]:
    """A rule may apply a linear function, itself with a rule, to its tangents."""
    linear = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    fun = differentials.restricted(jaxprs.closed(body), args, linear, range(len(cotangents)))
    pull = jax.linear_transpose(fun, *[jaxprs.spec(args[i].aval) for i in linear])
    pulled = dict(zip(linear, pull(list(map(ad.instantiate_zeros, cotangents)))))
    return [pulled.get(i) for i in range(len(args))]


def _batch(args: Any, dims: Any, *, body: Any) -> tuple[Any, Any]:
    results = _run_sealed(jax.vmap(jaxprs.closed(body), tuple(dims)), args)
    return results, [0] * len(results)


_sealed_p.def_impl(_evaluate)
_sealed_p.def_abstract_eval(lambda *avals, body: body.out_avals)
mlir.register_lowering(_sealed_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_sealed_p] = _jvp
ad.primitive_transposes[_sealed_p] = _transpose
batching.primitive_batchers[_sealed_p] = _batch
