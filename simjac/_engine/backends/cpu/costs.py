"""Rough numbers of cycles for the arithmetic of a loop, on one vector of lanes."""

from simjac._engine.ir.kernel import Loop
from simjac._engine.ir.nodes import ELEMENTARY, Node

_CYCLES = {
    **dict.fromkeys(ELEMENTARY, (80, 15)),
    **dict.fromkeys(("add", "sub", "mul", "fma", "integer_pow"), (4, 0.5)),
    "div": (13, 5),
    "sqrt": (20, 9),
    "rsqrt": (33, 14),
}
_OTHERS = (1, 0.5)
_SCATTER_CYCLES = 8  # for one short row, beyond what it costs in order


def cycles(node: Node) -> tuple[float, float]:
    """Until its result is ready, and until the next such operation can start."""
    return _CYCLES.get(node.op, _OTHERS)


def work(loop: Loop) -> float:
    """If no operation had to wait for another."""
    return sum(cycles(node)[1] for node in loop.nodes)


def loads(loop: Loop, width: int) -> float:
    return sum(node.op == "load" for node in loop.nodes) * width / 2


def in_scattered_rows(loop: Loop, width: int) -> float:
    """The cost of one lane."""
    return (work(loop) + loads(loop, width)) / width / _SCATTER_CYCLES


def latency(loop: Loop) -> float:
    """Along the longest chain of operations."""
    return max(cycles_after(loop).values())


def cycles_after(loop: Loop) -> dict[Node, float]:
    """For each node, along the longest chain of operations that waits for it."""
    after = dict.fromkeys(loop.nodes, 0.0)
    for node in reversed(loop.nodes):
        for arg in node.args:
            after[arg] = max(after[arg], after[node] + cycles(node)[0])
    return after


def is_slow(node: Node) -> bool:
    return bool(node.lanes) and cycles(node)[0] > 10
