"""A key that is equal only for jaxprs that compute the same thing."""

import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from simjac._engine.trace import differentials, jaxprs


def _array(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()


def _parameter(value: Any, depth: int | None) -> Any:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return fingerprint(value, depth)
    if isinstance(value, tuple | list):
        return tuple(_parameter(item, depth) for item in value)
    if isinstance(value, np.ndarray):
        return _array(value)
    # Callbacks are compared by identity, so a new one is never taken for an old one.
    hash(value)
    return type(value), repr(value) if isinstance(value, float) else value


def _traced_rule(eqn: Any) -> jaxprs.Closed:
    avals = [var.aval for var in eqn.invars]
    own = range(eqn.params["num_consts"], len(avals))
    moving = [i for i in own if jaxprs.is_inexact(avals[i])]
    kept = [i for i, var in enumerate(eqn.outvars) if jaxprs.is_inexact(var.aval)]
    is_forward = eqn.primitive.name == "custom_jvp_call"

    def apply(*args: Any) -> Any:
        fun = differentials.restricted(jaxprs.as_function(eqn), args[: len(avals)], moving, kept)
        primals, vectors = [args[i] for i in moving], list(args[len(avals) :])
        if is_forward:
            return jax.jvp(fun, primals, vectors)
        results, pullback = jax.vjp(fun, *primals)
        return results, pullback(vectors)

    seeds = [avals[i] for i in moving] if is_forward else [eqn.outvars[i].aval for i in kept]
    return jaxprs.trace(apply, avals + seeds)


def _custom_call(eqn: Any, depth: int) -> Hashable | None:
    """None if the rule's code cannot stand for it."""
    body = _parameter(eqn.params["call_jaxpr"], depth)
    if not depth:
        return body
    # With symbolic zeros a rule has other code for each choice of moving operands.
    if eqn.params["symbolic_zeros"]:
        return None
    try:
        return body, fingerprint(_traced_rule(eqn), depth - 1)
    except Exception:  # a rule may raise anything, and may never be needed
        return None


def fingerprint(traced: Any, depth: int | None = None) -> Hashable:
    """Of a jaxpr, open or closed. Raises TypeError if some parameter cannot be hashed.

    A custom rule is compared by identity, and outside a `jit` is a new object in each trace. Given
    `depth` it is compared by its code, and the key holds only for that many differentiations.
    """
    function = jaxprs.closed(traced)
    jaxpr = function.jaxpr
    numbers: dict[Any, int] = {}

    def name(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, _array(var.val)
        return numbers.setdefault(var, len(numbers))

    def parameters(eqn: Any) -> Hashable:
        if depth is not None and eqn.primitive.name in jaxprs.CUSTOM_CALLS:
            if code := _custom_call(eqn, depth):
                return code
        return tuple((key, _parameter(value, depth)) for key, value in eqn.params.items())

    inputs = tuple((name(var), var.aval) for var in (*jaxpr.constvars, *jaxpr.invars))
    equations = tuple(
        (eqn.primitive, tuple(map(name, (*eqn.invars, *eqn.outvars))), parameters(eqn))
        for eqn in jaxpr.eqns
    )
    return inputs, tuple(map(_array, function.consts)), equations, tuple(map(name, jaxpr.outvars))
