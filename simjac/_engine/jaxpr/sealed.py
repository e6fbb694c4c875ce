"""Keeps a custom rule inside a loop in force at second order.

When jax 0.10.2 linearises a `scan`, it replaces each `custom_jvp` in the value by the function's
body, and a second derivative then misses the rule. It spoils a `custom_vjp` too; see `backward`.
It cannot open a primitive of ours.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Var
from jax.interpreters import ad

from simjac._common.primitives import define
from simjac._engine.jaxpr import backward, differentials, jaxprs, slopes


def in_scans(eqn: Any) -> Any:
    """The same equation, sealed if there is a `scan` in it."""
    return _seal(eqn) if jaxprs.has_scan(eqn) else eqn


def _seal(eqn: Any) -> Any:
    """The same equation, with every custom call in it wrapped in the primitive."""
    if eqn.primitive is _sealed_p:
        return eqn
    if eqn.primitive.name not in jaxprs.CUSTOM_CALLS:
        return jaxprs.map_inner(eqn, _seal)
    inner = jaxprs.closed(eqn.params["call_jaxpr"]).jaxpr
    outvars = [Var(var.aval) for var in eqn.outvars]
    body = inner.replace(eqns=[eqn.replace(invars=inner.invars, outvars=outvars)], outvars=outvars)
    return eqn.replace(primitive=_sealed_p, params={"body": body})


def _run_sealed(fun: Callable[..., Any], primals: Any, tangents: Any = ()) -> Any:
    """Leaves open a call that may give a value and a tangent, which JAX must be able to part."""
    traced, shapes = jax.make_jaxpr(fun, return_shape=True)(primals, tangents)
    linear = set(traced.jaxpr.invars[len(primals) :])

    def seal(eqn: Any) -> Any:
        if any(isinstance(var, Var) and var in linear for var in eqn.invars):
            linear.update(eqn.outvars)
            if eqn.primitive.name in jaxprs.CUSTOM_CALLS and len(eqn.outvars) > 1:
                return eqn
        return _seal(eqn)

    rule = backward.mended(jaxprs.closed(traced)).mapped(slopes.mended).mapped(seal)
    results = rule.typed(*primals, *jax.tree.leaves(tangents))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _evaluate(*args: Any, body: Any) -> list[Any]:
    return jaxprs.closed(body).typed(*args)


def _abstract(*avals: Any, body: Any) -> tuple[list[Any], Any]:
    return [var.aval for var in body.outvars], body.effects


def _jvp(primals: Any, tangents: Any, *, body: Any) -> tuple[Any, Any]:
    return _run_sealed(
        functools.partial(differentials.jvp, jaxprs.closed(body).typed), primals, tangents
    )


def _transpose(cotangents: Any, *args: Any, body: Any) -> list[Any]:
    """A rule may apply a linear function, itself with a rule, to its tangents."""
    linear = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    fun = differentials.restricted(jaxprs.closed(body).typed, args, linear)
    pull = jax.linear_transpose(fun, *[args[i].aval for i in linear])
    pulled = dict(zip(linear, pull(list(map(ad.instantiate_zeros, cotangents)))))
    return [pulled.get(i) for i in range(len(args))]


def _batch(args: Any, dims: Any, *, body: Any) -> tuple[Any, Any]:
    results = _run_sealed(
        lambda args, _: jax.vmap(jaxprs.closed(body).typed, tuple(dims))(*args), args
    )
    return results, [0] * len(results)


_sealed_p = define(
    "simjac_sealed",
    _evaluate,
    _abstract,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    has_effects=True,
)
