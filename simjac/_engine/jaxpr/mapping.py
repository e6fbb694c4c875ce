"""Whether `vmap` may stand for a loop over some code, without changing what its rules see.

Mapped, a result that is the same in every step is computed once, and gets the sum of the steps'
cotangents. A rule may clip each of those, or weigh it by an operand that differs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from simjac._engine.jaxpr import differentials, jaxprs


def _custom_calls(jaxpr: Any) -> list[Any]:
    names = {*jaxprs.CUSTOM_CALLS, jaxprs.HIGH}
    return [eqn for eqn in jaxprs.all_equations(jaxpr) if eqn.primitive.name in names]


def _is_kept(eqn: Any, longer: Any) -> bool:
    """The same call in two maps. What is mapped has another shape in the longer one."""
    differ = lambda a, b: a.aval.shape != b.aval.shape
    results = zip(eqn.outvars, longer.outvars)
    if all(differ(a, b) for a, b in results if jaxprs.is_inexact(a.aval)):
        return True
    is_shared = not any(map(differ, eqn.invars, longer.invars))
    is_known = eqn.primitive.name != jaxprs.HIGH
    return is_shared and is_known and not differentials.needs_cotangents(eqn)


def keeps_rules(
    step: jaxprs.Closed, axes: Sequence[int | None], mapped: Callable[..., Any]
) -> bool:
    """`mapped` is `step` along `axes`. Raises `NoRule` if it cannot be traced."""

    def calls(size: int) -> list[Any]:
        stacked = lambda aval: jax.ShapeDtypeStruct((size, *aval.shape), aval.dtype)
        avals = [var.aval for var in step.jaxpr.invars]
        avals = [aval if axis is None else stacked(aval) for aval, axis in zip(avals, axes)]
        return _custom_calls(differentials.attempt(mapped, avals).jaxpr)

    return not _custom_calls(step.jaxpr) or all(map(_is_kept, calls(2), calls(3)))
