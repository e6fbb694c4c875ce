"""Draws a scan's random numbers in a loop of their own, before it.

Each pass of a derivative would otherwise draw them again, and they keep a step from being a kernel.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from jax import lax

from simjac._engine import tuning
from simjac._engine.jaxpr import differentials, jaxprs, shards, walk
from simjac._engine.loops import counters

# What a value depends on, as bits.
_DRAWN, _MOVING = 1, 2

Tagged = tuple[Any, int]


def _draws(eqn: Any) -> int:
    return sum(own.primitive.name == "random_bits" for own in jaxprs.nested_equations(eqn))


def _opened(eqn: Any, tag: int) -> jaxprs.Closed | None:
    """The body of a call that both moves and draws."""
    return counters.plain_body(eqn) if tag & _MOVING and _draws(eqn) else None


def _step(body: Any, args: Sequence[Tagged], early: Callable[[Any], Any]) -> list[Any]:
    """The body's results, with `early` applied to each random number that the rest reads."""
    taken = dict[int, tuple[Any, Any]]()

    def read(value: Any, tag: int) -> Any:
        if tag == _DRAWN and id(value) not in taken:
            taken[id(value)] = value, early(value)
        return taken[id(value)][1] if tag == _DRAWN else value

    def equation(eqn: Any, operands: list[Tagged]) -> Sequence[Tagged]:
        tag = reduce(operator.or_, (own for _, own in operands), 0)
        if inner := _opened(eqn, tag):
            return walk.propagate(inner, operands, equation, lambda value, _: (value, 0))
        values = [read(*pair) if tag & _MOVING else pair[0] for pair in operands]
        with jaxprs.as_written(eqn):
            results = jaxprs.as_function(eqn)(*values)
        return [(y, tag | _DRAWN * bool(_draws(eqn))) for y in results]

    return [read(*own) for own in walk.propagate(body, args, equation, lambda x, _: (x, 0))]


def _tags(eqn: Any, moving: Sequence[int]) -> list[int]:
    """Of the body's operands, after any number of steps."""
    (consts, carried), body = jaxprs.scan_groups(eqn), jaxprs.closed(eqn.params["jaxpr"])
    tags = [_MOVING * (i in moving) for i in range(len(eqn.invars))]
    given = lambda carry: [*tags[:consts], *carry, *tags[consts + carried :]]

    def equation(own: Any, operands: list[int]) -> list[int]:
        tag = reduce(operator.or_, operands, 0)
        if inner := _opened(own, tag):
            return walk.propagate(inner, operands, equation, lambda *_: 0)
        return [tag | _DRAWN * bool(_draws(own))] * len(own.outvars)

    step = lambda carry: walk.propagate(body, given(carry), equation, lambda *_: 0)
    either = partial(reduce, operator.or_)
    return given(walk.settled(step, tags[consts:][:carried], either)[:carried])


def _in_two(eqn: Any, tags: Sequence[int], *args: Any) -> list[Any]:
    """Each loop has the whole body here. What it need not do is dead code."""
    (consts, carried), body = jaxprs.scan_groups(eqn), eqn.params["jaxpr"]
    fixed, start, stacks = args[:consts], list(args[consts:][:carried]), args[consts + carried :]
    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    scan: Any = partial(lax.scan, **options)

    def results(carry: list[Any], rows: Any, early: Callable[[Any], Any]) -> list[Any]:
        return _step(body, list(zip([*fixed, *carry, *rows], tags)), early)

    def draw(carry: list[Any], rows: Any) -> tuple[list[Any], list[Any]]:
        drawn: list[Any] = []

        def keep(value: Any) -> Any:
            drawn.append(value)
            return value

        return results(carry, rows, keep)[:carried], drawn

    def advance(carry: list[Any], rows: Any) -> tuple[list[Any], list[Any]]:
        given = iter(rows[1])
        found = results(carry, rows[0], lambda _: next(given))
        return found[:carried], found[carried:]

    if _DRAWN in tags:
        steady, drawn = scan(draw, start, stacks)
    else:
        # Only the keys wait for each other, and many draws at once are quicker.
        steady, keys = scan(lambda carry, rows: (draw(carry, rows)[0], carry), start, stacks)
        drawn = scan(lambda _, own: (None, draw(*own)[1]), None, (keys, stacks))[1]
    last, stacked = scan(advance, start, (stacks, drawn))
    return [b if tag & _MOVING else a for a, b, tag in zip(steady, last, tags[consts:])] + stacked


def drawn_first(eqn: Any, moving: Sequence[int]) -> jaxprs.Closed | None:
    """None unless the last loop is left with fewer draws."""
    if eqn.effects or not shards.is_local(eqn) or not _draws(eqn):
        return None
    if differentials.needs_cotangents(eqn):  # both loops might call it, each with a share of those
        return None
    avals = [var.aval for var in eqn.invars]
    found = jaxprs.pruned(jaxprs.trace(partial(_in_two, eqn, _tags(eqn, moving)), avals))
    *first, last = [own for own in found.jaxpr.eqns if own.primitive.name == "scan"] or [eqn]
    size = sum(var.aval.size for own in first for var in own.outvars)
    return found if _draws(last) < _draws(eqn) and size <= tuning.MAX_DRAWN else None
