"""Turns a `while` whose number of steps is known into a scan."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine import tuning
from simjac._engine.jaxpr import jaxprs, shards
from simjac._engine.loops import constants, counters, fission

_SEARCHED = 2**10, 2**20  # steps, in turn


def _length(eqn: Any, known: Sequence[Any]) -> int | None:
    """None unless its test reads only constants, and counters that start at constants."""
    test, body = (jaxprs.closed(eqn.params[key]) for key in ("cond_jaxpr", "body_jaxpr"))
    fixed, first = eqn.params["cond_nconsts"], len(eqn.invars) - len(eqn.outvars)
    strides = counters.of_body(body, eqn.params["body_nconsts"], len(eqn.outvars))
    starts = [*known[:fixed], *(x if k in strides else None for k, x in enumerate(known[first:]))]

    def goes_on(step: Any, *args: Any) -> Any:
        moved = lambda k, x: counters.advanced(x, step, strides.get(k, 0), x)
        return test(*(moved(k, x) for k, x in enumerate(args, -fixed)))[0]

    if test.jaxpr.outvars[0].aval.shape or not constants.suffice(test, starts):
        return None
    for most in _SEARCHED:
        steps = lambda *args, most=most: jax.vmap(lambda n: goes_on(n, *args))(jnp.arange(most))
        if not (flags := constants.run(steps, test, starts)).all():
            return int(np.argmin(flags))
    return None


def as_scan(eqn: Any, known: Sequence[Any]) -> jaxprs.Closed | None:
    if eqn.effects or not shards.is_local(eqn) or not (length := _length(eqn, known)):
        return None
    body, first = jaxprs.closed(eqn.params["body_jaxpr"]), len(eqn.invars) - len(eqn.outvars)

    def scan(*args: Any) -> list[Any]:
        step = lambda carry, _: (body(*args[eqn.params["cond_nconsts"] : first], *carry), None)
        return lax.scan(step, list(args[first:]), length=length)[0]

    found = jaxprs.trace(scan, [var.aval for var in eqn.invars])
    # Reverse mode would keep each step's carry, where a `while` goes forwards and keeps none.
    history = length * fission.state_size(found.jaxpr.eqns[-1])
    return found if history <= tuning.MAX_MAPPED_SIZE else None
