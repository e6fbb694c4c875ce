"""Moves before a scan its reads of moving arrays, and the indices that it stacks."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jax import lax

from simjac._engine import tuning
from simjac._engine.jaxpr import differentials, jaxprs, mapping, walk
from simjac._engine.loops import counters
from simjac._engine.loops.drafts import is_worth_stacking
from simjac._engine.loops.writes import READS

# What a value depends on, as bits.
_ROW, _CARRY, _MOVING = 1, 2, 4
_UNMAPPABLE = frozenset({"cond", "pure_callback", "rng_bit_generator", "random_bits", "while"})

Tagged = tuple[Any, int]


def _step(
    eqn: Any, moving: Sequence[int], args: Sequence[Any], early: Callable[[Any], Any]
) -> list[Any]:
    """The body's results, with `early` applied to each value that can be found before the loop."""
    (consts, carried), length = jaxprs.scan_groups(eqn), eqn.params["length"]
    constant = lambda value, _: (value, 0)

    def equation(own: Any, operands: list[Tagged]) -> Sequence[Tagged]:
        values, tags = [x for x, _ in operands], [tag for _, tag in operands]
        body = counters.plain_body(own)
        if body is not None and _MOVING in tags and jaxprs.contains(body.jaxpr, READS):
            return walk.propagate(body, operands, equation, constant)
        with jaxprs.as_written(own):
            results = jaxprs.as_function(own)(*values)
        tag = reduce(operator.or_, tags, 0)
        if own.primitive.name in READS and tags[0] == _MOVING and tag == _MOVING | _ROW:
            if is_worth_stacking(length * results[0].size, values[0].size):
                results = [early(results[0])]
        return [(y, tag) for y in results]

    tags = [_MOVING * (i in moving) for i in range(consts)] + [_CARRY] * carried
    tags += [_ROW] * (len(args) - len(tags))
    found = walk.propagate(eqn.params["jaxpr"], list(zip(args, tags)), equation, constant)
    is_index = lambda y, tag: tag in (0, _ROW) and jax.typeof(y).dtype == np.int32
    stacked = [early(y) if is_index(y, tag) else y for y, tag in found[carried:]]
    return [y for y, _ in found[:carried]] + stacked


def _early(eqn: Any, moving: Sequence[int]) -> jaxprs.Closed:
    """Those values, from the body's operands."""

    def collect(*args: Any) -> list[Any]:
        found = []

        def keep(value: Any) -> Any:
            found.append(value)
            return value

        _step(eqn, moving, args, keep)
        return found

    avals = [var.aval for var in jaxprs.closed(eqn.params["jaxpr"]).jaxpr.invars]
    return jaxprs.pruned(jaxprs.trace(collect, avals))


def _axes(eqn: Any) -> list[int | None]:
    whole = sum(jaxprs.scan_groups(eqn))
    return [None if i < whole else 0 for i in range(len(eqn.invars))]


def _after(early: jaxprs.Closed, eqn: Any, moving: Sequence[int], *args: Any) -> list[Any]:
    consts, carried = jaxprs.scan_groups(eqn)
    fixed, carry, stacks = args[:consts], list(args[consts:][:carried]), args[consts + carried :]
    before, passed = jax.vmap(early, _axes(eqn), axis_size=eqn.params["length"])(*args), {}

    def step(carry: list[Any], rows: Any) -> tuple[list[Any], list[Any]]:
        given, wholes = iter(rows[1]), dict(zip(map(id, rows[1]), before))
        results = _step(eqn, moving, [*fixed, *carry, *rows[0]], lambda _: next(given))
        passed.update({k: wholes[id(y)] for k, y in enumerate(results) if id(y) in wholes})
        return results[:carried], results[carried:]

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(step, carry, (stacks, before), **options)
    return carry + [passed.get(k, y) for k, y in enumerate(stacked, carried)]


def hoisted(eqn: Any, moving: Sequence[int]) -> jaxprs.Closed | None:
    if not jaxprs.contains(eqn.params["jaxpr"], READS):
        return None
    early, avals = _early(eqn, moving), [var.aval for var in eqn.invars]
    if not early.jaxpr.outvars or jaxprs.contains(early.jaxpr, _UNMAPPABLE):
        return None
    try:
        if 0 in (axes := _axes(eqn)) and not mapping.keeps_rules(
            early, axes, jax.vmap(early, axes)
        ):
            return None
        found = jaxprs.pruned(differentials.attempt(partial(_after, early, eqn, moving), avals))
    except differentials.NoRule:
        return None
    made = (var for own in found.jaxpr.eqns if own.primitive.name != "scan" for var in own.outvars)
    most = max(tuning.MAX_MAPPED_SIZE, *(2 * aval.size for aval in avals))
    return found if all(var.aval.size <= most for var in made) else None
