"""What is known of an array while planning: where it is zero, and how many inputs it reads."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from simjac._engine.ir.nodes import Buffer, Node, reachable
from simjac._engine.ir.program import Call, Sum
from simjac._engine.passes.lanes.grid import Grid
from simjac._engine.passes.lanes.scalariser import Scalariser
from simjac._engine.passes.lanes.values import Value

_MAX_DEPTH = 24  # of the operations that are looked through
_MAX_STAGES, _MAX_SHIFTS = 6, 4


def _is_shut_out(node: Node, depth: int = _MAX_SHIFTS) -> np.ndarray | np.bool_:
    """Where it is a constant -∞, shifted by anything, as a masked score is in a softmax."""
    if node.is_static:
        return node.data == -np.inf
    below = lambda slot: _is_shut_out(node.args[slot], depth - 1)
    if depth and node.op in ("add", "sub"):
        return below(0) | below(1) if node.op == "add" else below(0)
    if depth and node.op == "select" and node.args[0].is_static:
        return np.where(node.args[0].data, below(1), below(2))
    return np.False_


def support(s: Scalariser, grid: Value, summed: Sequence[int]) -> np.ndarray | None:
    """Which elements of a factor may be other than a constant zero, or None if all may."""
    if not isinstance(grid, Grid):
        return grid != 0 if isinstance(grid, np.ndarray) else None
    anywhere, shut_out = np.True_, list[Any]()

    @functools.cache
    def of_buffer(buffer: Buffer, depth: int) -> np.ndarray | None:
        stage = s.program.producer.get(buffer)
        if not isinstance(stage, Sum) or not all(term.index.is_static for term in stage.terms):
            return None
        written = np.zeros(buffer.size, bool)
        for index, offset, value, lanes, _ in stage.terms:
            at = np.broadcast_to(index.data, lanes)
            written[at[(at >= 0) & of_node(value, depth)] + offset] = True
        return None if written.all() else written

    @functools.cache
    def of_node(node: Node, depth: int) -> np.ndarray | np.bool_:
        if node.is_static:
            return node.data != 0
        if not depth:
            return anywhere
        below = lambda slot: of_node(node.args[slot], depth - 1)
        if node.op == "load":
            (buffer, offset), index = node.data, node.args[0]
            written = of_buffer(buffer, depth - 1) if index.is_static else None
            return anywhere if written is None else written.take(index.data + offset, mode="clip")
        if node.op in ("neg", "convert", "stop", "div"):
            return below(0)
        if node.op == "exp":
            shut_out.append(_is_shut_out(node.args[0]))
            return ~shut_out[-1]
        if node.op in ("mul", "and"):
            return below(0) & below(1)
        if node.op in ("add", "sub", "or"):
            return anywhere if (first := below(0)).all() else first | below(1)
        if node.op == "select":
            otherwise = ~node.args[0].data if node.args[0].is_static else anywhere
            return below(0) & below(1) | otherwise & below(2)
        return anywhere

    found = {node: own for node in s.distinct(grid) if not (own := of_node(node, _MAX_DEPTH)).all()}
    if not found:
        return None
    marks = np.ones(grid.shape, bool)
    for node, own in found.items():
        marks &= (grid.serials != node.serial) | np.take(own, grid.lanes, mode="clip")
    # A softmax with every score shut out is NaN, and must stay so.
    is_broken = any(own.any() for own in shut_out) and not marks.any(tuple(summed)).all()
    return None if is_broken else marks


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
