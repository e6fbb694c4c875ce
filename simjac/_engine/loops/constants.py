"""Runs code while planning, on those of its operands that are `known`. The others are None."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from simjac._engine.jaxpr import jaxprs, walk
from simjac._engine.passes.lanes import folding


def suffice(function: jaxprs.Closed, known: Sequence[Any]) -> bool:
    """It must also be in whole numbers, which come out the same however they are compiled."""
    jaxpr = jaxprs.pruned(function).jaxpr
    for eqn in jaxprs.all_equations(jaxpr):
        is_rounded = any(jaxprs.is_inexact(var.aval) for var in eqn.outvars)
        if is_rounded or eqn.primitive.name == "while" or not folding.is_foldable(eqn, []):
            return False
    used = set(walk.variables([*jaxpr.outvars, *(var for eqn in jaxpr.eqns for var in eqn.invars)]))
    return all(value is not None for var, value in zip(jaxpr.invars, known) if var in used)


def run(fun: Callable[..., Any], like: jaxprs.Closed, known: Sequence[Any]) -> Any:
    """`fun` takes the operands of `like`."""
    stand_in = lambda var, x: jnp.zeros(var.aval.shape, var.aval.dtype) if x is None else x
    whole = jax.jit(lambda *known: fun(*map(stand_in, like.jaxpr.invars, known)))
    with jax.core.eval_context():
        return jax.device_get(whole(*known))
