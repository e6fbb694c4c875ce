"""Runs code while planning, on those of its operands that are `known`. The others are None."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from simjac._engine.jaxpr import jaxprs, walk


def suffice(function: jaxprs.Closed, known: Sequence[Any]) -> bool:
    jaxpr = jaxprs.pruned(function).jaxpr
    used = set(walk.variables([*jaxpr.outvars, *(var for eqn in jaxpr.eqns for var in eqn.invars)]))
    return all(value is not None for var, value in zip(jaxpr.invars, known) if var in used)


def run(fun: Callable[..., Any], like: jaxprs.Closed, known: Sequence[Any]) -> Any:
    """`fun` takes the operands of `like`."""
    stand_in = lambda var, x: jnp.zeros(var.aval.shape, var.aval.dtype) if x is None else x
    whole = jax.jit(lambda *known: fun(*map(stand_in, like.jaxpr.invars, known)))
    with jax.core.eval_context():
        return jax.device_get(whole(*known))
