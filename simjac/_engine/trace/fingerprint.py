"""A key that is equal only for jaxprs that compute the same thing."""

import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from simjac._engine.trace import jaxprs


def _array(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()


def _parameter(value: Any) -> Any:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return fingerprint(jaxprs.closed(value))
    if isinstance(value, tuple | list):
        return tuple(map(_parameter, value))
    # Rules and callbacks are compared by identity, so a new one is never taken for an old one.
    hash(value)
    return type(value), repr(value) if isinstance(value, float) else value


def fingerprint(function: jaxprs.Closed) -> Hashable:
    """Raises TypeError if some parameter cannot be hashed."""
    jaxpr = function.jaxpr
    numbers: dict[Any, int] = {}

    def name(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, _array(var.val)
        return numbers.setdefault(var, len(numbers))

    inputs = tuple((name(var), var.aval) for var in (*jaxpr.constvars, *jaxpr.invars))
    equations = tuple(
        (
            eqn.primitive,
            tuple(map(name, (*eqn.invars, *eqn.outvars))),
            tuple((key, _parameter(value)) for key, value in eqn.params.items()),
        )
        for eqn in jaxpr.eqns
    )
    return inputs, tuple(map(_array, function.consts)), equations, tuple(map(name, jaxpr.outvars))
