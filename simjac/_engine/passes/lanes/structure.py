"""What is known of an array while planning: where it is zero, and how many inputs it reads."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from simjac._engine.ir.nodes import Buffer, Node, reachable
from simjac._engine.ir.program import Call
from simjac._engine.ir.zeros import Zeros
from simjac._engine.passes.lanes import values
from simjac._engine.passes.lanes.grid import Grid
from simjac._engine.passes.lanes.scalariser import Scalariser
from simjac._engine.passes.lanes.values import Complex, Value

_MAX_STAGES = 6


def _marks(s: Scalariser, value: Value, find: Callable[[Node], Node]) -> np.ndarray | None:
    """The elements for which a static mask holds in either part, or None if it does for all."""
    parts = []
    for grid in values.parts(s, value):
        found = {node: own for node in s.distinct(grid) if not (own := find(node).data).all()}
        if not found:
            return None
        parts.append(np.ones(grid.shape, bool))
        for node, own in found.items():
            parts[-1] &= (grid.serials != node.serial) | np.take(own, grid.lanes, mode="clip")
    return functools.reduce(np.logical_or, parts)


def moving(s: Scalariser, value: Value) -> np.ndarray | None:
    """Which elements may have a derivative, or None if all may."""
    return _marks(s, value, Zeros(s.nodes, s.program.producer).moving)


def support(s: Scalariser, value: Value, summed: Sequence[int] = ()) -> np.ndarray | None:
    """Which elements of a factor may be other than a constant zero, or None if all may."""
    if not isinstance(value, Grid | Complex):
        return value != 0 if isinstance(value, np.ndarray) else None
    zeros = Zeros(s.nodes, s.program.producer)
    if (marks := _marks(s, value, zeros.nonzero)) is None:
        return None
    # A softmax with every score shut out is NaN, and must stay so.
    return None if zeros.has_shut_out and not marks.any(tuple(summed)).all() else marks


def fan_in(s: Scalariser, grids: list[Grid]) -> tuple[float, int]:
    """About how many inputs one element of each grid reads, in all; and how many there are."""
    inputs: set[Buffer] = set()

    @functools.cache
    def of_buffer(buffer: Buffer, depth: int) -> float:
        stage = s.program.producer.get(buffer)
        if stage is None:
            inputs.add(buffer)
            return 1
        if isinstance(stage, Call) or not depth:
            return math.inf
        return sum(t.lanes * of_node(t.value, depth - 1) for t in stage.terms) / buffer.size

    def of_node(node: Node, depth: int) -> float:
        loads = (n for n in reachable([node]) if n.op == "load" and n.active)
        return sum(of_buffer(load.data[0], depth) for load in loads)

    total = sum(max(of_node(node, _MAX_STAGES) for node in s.distinct(grid)) for grid in grids)
    return total, sum(buffer.size for buffer in inputs)
