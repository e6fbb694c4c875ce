"""Makes one scan of a loop that does nothing but hand its carry to another."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from simjac._engine import tuning
from simjac._engine.jaxpr import differentials, jaxprs, parameters, walk
from simjac._engine.loops import counters


def _handed_on(eqn: Any) -> list[tuple[Any, Any]] | None:
    """Each carry that is no counter, in the body and after it; None if anything is stacked."""
    jaxpr, (consts, carried) = jaxprs.closed(eqn.params["jaxpr"]).jaxpr, jaxprs.scan_groups(eqn)
    pairs, counted = zip(jaxpr.invars[consts:], jaxpr.outvars), counters.strides(eqn)
    found = [pair for k, pair in enumerate(pairs) if k not in counted]
    return found if len(jaxpr.outvars) == carried else None


def _inner_loop(eqn: Any) -> Any:
    jaxpr = jaxprs.closed(eqn.params["jaxpr"]).jaxpr
    loops = [own for own in jaxpr.eqns if jaxprs.has_scan(own)]
    if len(loops) != 1 or loops[0].primitive.name != "scan":
        return None
    (inner,), outer = loops, _handed_on(eqn)
    if not (outer and parameters.are_understood(inner) and _handed_on(inner)):
        return None
    pairs = zip(inner.invars[jaxprs.scan_groups(inner)[0] :], inner.outvars)
    counted = counters.strides(inner)
    state = [pair for k, pair in enumerate(pairs) if k not in counted]
    uses = Counter(walk.variables([*jaxpr.outvars, *(v for own in jaxpr.eqns for v in own.invars)]))
    ids = lambda own: sorted(tuple(map(id, pair)) for pair in own)
    is_handed = ids(state) == ids(outer) and all(uses[var] == 1 for pair in outer for var in pair)
    # The rest of the body will run in every step, and get only that step's cotangents.
    rest = [own for own in jaxpr.eqns if own is not inner]
    is_small = all(var.aval.size <= tuning.SHORT for own in rest for var in own.outvars)
    is_sound = is_handed and is_small and not any(map(differentials.needs_cotangents, rest))
    return inner if is_sound else None


def _one_step(eqn: Any, number: Any, args: Sequence[Any], equation: Any = None) -> list[Any]:
    """The scan with only its step of this number. The counters jump to it, and on to their ends."""
    (consts, carried), length = jaxprs.scan_groups(eqn), eqn.params["length"]
    strides, carry = counters.strides(eqn), dict(enumerate(args[consts:][:carried]))
    after = lambda steps: {
        k: counters.advanced(carry[k], steps, n, eqn.outvars[k].aval) for k, n in strides.items()
    }
    row = length - 1 - number if eqn.params["reverse"] else number
    rows = [lax.dynamic_index_in_dim(x, row, keepdims=False) for x in args[consts + carried :]]
    operands = [*args[:consts], *(carry | after(number)).values(), *rows]
    results = walk.propagate(eqn.params["jaxpr"], operands, equation or _plain)
    return list((dict(enumerate(results)) | after(length)).values())


def _plain(eqn: Any, args: Sequence[Any]) -> Sequence[Any]:
    with jaxprs.as_written(eqn):
        return jaxprs.as_function(eqn)(*args)


def _as_one(eqn: Any, inner: Any, *args: Any) -> list[Any]:
    given, ends = counters.parts(eqn, args)
    consts, shape = len(given.consts), (given.length, inner.params["length"])

    def step(carry: dict[int, Any], numbers: Any) -> tuple[dict[int, Any], None]:
        def equation(own: Any, operands: list[Any]) -> Sequence[Any]:
            return _one_step(own, numbers[1], operands) if own is inner else _plain(own, operands)

        operands = [carry.get(k, x) for k, x in enumerate(args, -consts)]
        results = _one_step(eqn, numbers[0], operands, equation)
        return {k: results[k] for k in carry}, None

    carry, _ = lax.scan(step, given.carry, tuple(np.indices(shape, np.int32).reshape(2, -1)))
    return [value for _, value in sorted((carry | ends).items())]


def flattened(eqn: Any) -> jaxprs.Closed | None:
    inner = _inner_loop(eqn)
    if not inner or not 0 < eqn.params["length"] * inner.params["length"] <= tuning.MAX_MAPPED_SIZE:
        return None
    return jaxprs.trace(partial(_as_one, eqn, inner), [var.aval for var in eqn.invars])
