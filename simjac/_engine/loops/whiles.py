"""Turns a `while` whose number of steps is known into a scan, and frees any other of its gauges."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from jax import lax

from simjac._engine import tuning
from simjac._engine.jaxpr import jaxprs, shards, walk
from simjac._engine.loops import constants, fission

_MAX_STEPS = 2**20


def _code(eqn: Any) -> tuple[jaxprs.Closed, jaxprs.Closed]:
    return jaxprs.closed(eqn.params["cond_jaxpr"]), jaxprs.closed(eqn.params["body_jaxpr"])


def _needed(body: jaxprs.Closed, wanted: Sequence[bool]) -> list[bool]:
    """The carries that those `wanted` depend on, over any number of steps."""
    read = constants.read(body, wanted)[-len(wanted) :]
    found = list(map(any, zip(wanted, read)))
    return found if found == wanted else _needed(body, found)


def _length(eqn: Any, known: Sequence[Any]) -> int | None:
    """None unless its test reads only constants, and carries that are made from constants."""
    (test, body), (fixed, consts, starts) = _code(eqn), jaxprs.while_parts(eqn, known)
    counts = _needed(body, constants.read(test)[len(fixed) :])
    step = jaxprs.pruned(body, counts)
    pairs = (test, fixed + starts), (step, consts + starts)
    if test.jaxpr.outvars[0].aval.shape or not all(constants.suffice(*own, 1) for own in pairs):
        return None

    def count(*args: Any) -> Any:
        fixed, consts, starts = jaxprs.while_parts(eqn, args)

        def whole(own: Sequence[Any]) -> list[Any]:
            pending = iter(own)
            return [next(pending) if is_own else x for x, is_own in zip(starts, counts)]

        goes_on = lambda state: test(*fixed, *whole(state[1]))[0] & (state[0] < _MAX_STEPS)
        advance = lambda state: (state[0] + 1, step(*consts, *whole(state[1])))
        return lax.while_loop(goes_on, advance, (0, [x for x, y in zip(starts, counts) if y]))[0]

    length = int(constants.run(count, eqn, known))
    return length if length < _MAX_STEPS else None


def as_scan(eqn: Any, known: Sequence[Any]) -> jaxprs.Closed | None:
    if eqn.effects or not shards.is_local(eqn) or not (length := _length(eqn, known)):
        return None

    def scan(*args: Any) -> list[Any]:
        body, (_, consts, carry) = _code(eqn)[1], jaxprs.while_parts(eqn, args)
        return lax.scan(lambda carry, _: (body(*consts, *carry), None), carry, length=length)[0]

    found = jaxprs.trace(scan, [var.aval for var in eqn.invars])
    # Reverse mode would keep each step's carry, where a `while` goes forwards and keeps none.
    history = length * fission.state_size(found.jaxpr.eqns[-1])
    return found if history <= tuning.MAX_MAPPED_SIZE else None


def _stopped(carry: Sequence[Any], gauges: Collection[int]) -> list[Any]:
    return [lax.stop_gradient(x) if k in gauges else x for k, x in enumerate(carry)]


def without_gauges(eqn: Any, jaxpr: Any) -> Callable[..., list[Any]] | None:
    """A gauge, such as the largest error, is read only by the test, but mixes the whole batch."""
    read = walk.read_in(jaxpr)
    (test, body), is_used = _code(eqn), [var in read for var in eqn.outvars]
    stops = (own for own in body.jaxpr.eqns if own.primitive.name == "stop_gradient")
    stopped = {id(own.outvars[0]) for own in stops}
    gauges = [
        k
        for k, (var, is_needed) in enumerate(zip(body.jaxpr.outvars, _needed(body, is_used)))
        if jaxprs.is_inexact(var.aval) and not (is_needed or id(var) in stopped)
    ]
    if not gauges or eqn.effects or shards.types_of(eqn) or test.jaxpr.outvars[0].aval.shape:
        return None

    def loop(*args: Any) -> list[Any]:
        fixed, consts, carry = jaxprs.while_parts(eqn, args)
        step = lambda carry: _stopped(body(*consts, *carry), gauges)
        return lax.while_loop(lambda carry: test(*fixed, *carry)[0], step, _stopped(carry, gauges))

    return loop
