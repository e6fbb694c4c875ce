"""The pattern of a scan: that of its body, iterated."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.program import Call
from simjac._engine.jaxpr import jaxprs
from simjac._engine.passes.sweep import sets
from simjac._engine.passes.sweep.bodies import Body
from simjac._engine.passes.sweep.sets import Sets, Unions


class _Step(NamedTuple):
    """The pattern of (carry, outputs) in (constants, carry, inputs), and the sizes of those."""

    pattern: Sets
    consts: int
    carried: int
    inputs: int


def _seeds(sizes: Sequence[int]) -> list[Sets]:
    """The identity, cut into pieces."""
    whole, ends = sets.singletons(np.arange(sum(sizes)), sum(sizes)), np.cumsum(sizes)
    return [whole.rows(slice(end - size, end)) for size, end in zip(sizes, ends)]


def _iterated(
    unions: Unions, step: _Step, length: int, consts: Sets, carry: Sets, inputs: Sets
) -> tuple[Sets, Sets]:
    """The last carry, and the outputs of each step in turn."""
    width, block = carry.table.shape[1], math.isqrt(length)
    outputs: list[Sets] = []
    if step.inputs and block > 4 and step.pattern.table.nnz < tuning.MAX_BLOCKED_STEP:
        # A small step costs only its overhead, so many are made into one.
        sizes = step.consts, step.carried, block * step.inputs
        pattern = sets.stacked(_iterated(unions, step, block, *_seeds(sizes)), sum(sizes))
        carry, first = _one_by_one(
            unions, _Step(pattern, *sizes), length // block, consts, carry, inputs
        )
        outputs, length = [first], length % block
        inputs = inputs.rows(slice(len(inputs.ids) - length * step.inputs, None))
    carry, rest = _one_by_one(unions, step, length, consts, carry, inputs)
    return carry, sets.stacked([*outputs, rest], width)


def _one_by_one(
    unions: Unions, step: _Step, length: int, consts: Sets, carry: Sets, inputs: Sets
) -> tuple[Sets, Sets]:
    (ids, table), width = step.pattern.compact(), carry.table.shape[1]
    cuts = np.cumsum([0, *step[1:]])
    selectors = [table[:, start:end] for start, end in zip(cuts, cuts[1:])]
    outputs: list[Sets] = []
    sizes: set[int] = set()
    seen: dict[bytes, int] = {}
    while len(outputs) < length:
        done = len(outputs)
        # With no inputs, a carry that has been seen before repeats what followed it.
        if not step.inputs and carry.size in sizes:
            if period := done - seen.setdefault(carry.fingerprint(), done):
                cycle = sets.stacked(outputs[-period:], width)
                repeats, left = divmod(length - done, period)
                unions.spend(repeats * len(cycle.ids))
                cycles = Sets(np.tile(cycle.ids, repeats * bool(len(cycle.ids))), cycle.table)
                carry, rest = _one_by_one(unions, step, left, consts, carry, inputs)
                return carry, sets.stacked([*outputs, cycles, rest], width)
        sizes.add(carry.size)
        own = inputs.rows(slice(done * step.inputs, (done + 1) * step.inputs))
        results = unions.of(list(zip(selectors, (consts, carry, own)))).rows(ids)
        carry = results.rows(slice(step.carried))
        outputs.append(results.rows(slice(step.carried, None)).compact())
        unions.hold(outputs[-1])
    return carry, sets.stacked(outputs, width)


def of_scan(
    unions: Unions,
    call: Call,
    body: Body,
    of_body: Callable[[Mapping[int, Sets], int], list[Sets]],
    given: Mapping[int, Sets],
    width: int,
) -> list[Sets]:
    """The sets of each result, from those `given` for some operands."""
    assert call.equation
    eqn = call.equation.eqn
    (consts, carried), length = jaxprs.scan_groups(eqn), eqn.params["length"]
    carries = [i for i in body.sources if consts <= i < consts + carried]
    groups = [i for i in given if i < consts], carries, [i for i in given if i >= consts + carried]
    size = lambda i: body.sources[i].size
    moving = sum(groups, [])
    totals = [sum(map(size, own)) for own in groups]
    results = of_body(dict(zip(moving, _seeds(list(map(size, moving))))), sum(totals))
    stacks = [k for k in range(carried, len(results)) if results[k].size]
    rows = [results[k] for k in (*(i - consts for i in carries), *stacks)]
    step = _Step(sets.stacked(rows, sum(totals)), *totals)
    fixed, carry, inputs = (
        sets.stacked([given[i] if i in given else sets.empty(size(i), width) for i in own], width)
        for own in groups
    )
    order = slice(None, None, -1 if eqn.params["reverse"] else 1)
    if groups[2]:
        pieces = np.split(inputs.ids, length * np.cumsum(list(map(size, groups[2])))[:-1])
        by_step = np.hstack([piece.reshape(length, -1) for piece in pieces])
        inputs = Sets(by_step[order].ravel(), inputs.table)
    carry, outputs = _iterated(unions, step, length, fixed, carry, inputs)
    found = [sets.empty(var.aval.size, width) for var in eqn.outvars]
    for numbers, own, count in (
        ([i - consts for i in carries], carry, 1),
        (stacks, outputs, length),
    ):
        ends = np.cumsum([body.outputs[k].size for k in numbers])[:-1]
        for k, piece in zip(numbers, np.split(own.ids.reshape(count, -1)[order], ends, axis=1)):
            found[k] = Sets(piece.ravel(), own.table)
    return found
