"""Rough numbers of cycles for the arithmetic of a loop, on one vector of lanes."""

from simjac._engine.ir.kernel import Loop
from simjac._engine.ir.nodes import FLOAT_FUNCTIONS, Node

# Until a result is ready, and until the next such operation can start.
_CYCLES = {
    **dict.fromkeys(FLOAT_FUNCTIONS, (80, 15)),
    **dict.fromkeys(("add", "sub", "mul", "fma", "integer_pow"), (4, 0.5)),
    "div": (13, 5),
    "sqrt": (20, 9),
}
_OTHERS = (1, 0.5)


def work(loop: Loop) -> float:
    """If no operation had to wait for another."""
    return sum(_CYCLES.get(node.op, _OTHERS)[1] for node in loop.nodes)


def latency(loop: Loop) -> float:
    """Along the longest chain of operations."""
    ready: dict[Node, float] = {}
    for node in loop.nodes:
        start = max((ready[arg] for arg in node.args), default=0)
        ready[node] = start + _CYCLES.get(node.op, _OTHERS)[0]
    return max(ready.values())
