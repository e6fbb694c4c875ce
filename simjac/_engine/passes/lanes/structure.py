"""What is known of an array while planning: where it is zero, and how many inputs it reads."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from simjac._engine.ir.nodes import Buffer, Node, reachable
from simjac._engine.ir.program import Call
from simjac._engine.ir.zeros import Zeros
from simjac._engine.passes.lanes.grid import Grid
from simjac._engine.passes.lanes.scalariser import Scalariser
from simjac._engine.passes.lanes.values import Value

_MAX_STAGES = 6


def support(s: Scalariser, grid: Value, summed: Sequence[int] = ()) -> np.ndarray | None:
    """Which elements of a factor may be other than a constant zero, or None if all may."""
    if not isinstance(grid, Grid):
        return grid != 0 if isinstance(grid, np.ndarray) else None
    zeros = Zeros(s.nodes, s.program.producer)
    found = {node: own for node in s.distinct(grid) if not (own := zeros.nonzero(node).data).all()}
    if not found:
        return None
    marks = np.ones(grid.shape, bool)
    for node, own in found.items():
        marks &= (grid.serials != node.serial) | np.take(own, grid.lanes, mode="clip")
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
