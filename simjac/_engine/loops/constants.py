"""Runs code while planning, on those of its operands that are `known`. The others are None."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from simjac._engine.jaxpr import jaxprs, shards, walk
from simjac._engine.passes.lanes import folding

# On floats, those that do not round; and those that round alike everywhere, if nothing fuses them.
_EXACT = shards.CASTS | frozenset("abs convert_element_type jit max min neg select_n".split())
_ROUNDED = frozenset({"add", "mul", "sub"})


def read(function: jaxprs.Closed, wanted: Sequence[bool] | None = None) -> list[bool]:
    """Which operands its results, or those `wanted`, depend on."""
    jaxpr = jaxprs.pruned(function, wanted).jaxpr
    used = walk.read_in(jaxpr)
    return [var in used for var in jaxpr.invars]


def suffice(function: jaxprs.Closed, known: Sequence[Any], roundings: int = 0) -> bool:
    """It must also come out the same however it is compiled, as it does with one rounding."""
    jaxpr = jaxprs.pruned(function).jaxpr
    for eqn in jaxprs.all_equations(jaxpr):
        name = eqn.primitive.name
        if name == "while" or not folding.is_foldable(eqn, []):
            return False
        if name not in _EXACT and any(jaxprs.is_inexact(var.aval) for var in eqn.outvars):
            roundings -= 1
            if name not in _ROUNDED or roundings < 0:
                return False
    used = walk.read_in(jaxpr)
    return all(value is not None for var, value in zip(jaxpr.invars, known) if var in used)


def run(fun: Callable[..., Any], eqn: Any, known: Sequence[Any]) -> Any:
    """`fun` takes the operands of the equation."""
    stand_in = lambda var, x: jnp.zeros(var.aval.shape, var.aval.dtype) if x is None else x
    whole = jax.jit(lambda *known: fun(*map(stand_in, eqn.invars, known)))
    with jax.core.eval_context():
        return jax.device_get(whole(*known))
