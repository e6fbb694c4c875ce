"""Cuts a loop into stages, each of which runs over a few blocks of lanes before the next starts.

A processor looks only so far ahead. With the loads, the long chain of arithmetic and the stores in
separate short loops, the waits of one block overlap those of the next.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from simjac._engine.backends.cpu import costs
from simjac._engine.backends.llvm.order import Sink, evaluation_order, operands
from simjac._engine.ir.kernel import Loop
from simjac._engine.ir.nodes import ELEMENTARY, Node

Item = Node | Sink

_BLOCKS = 8
_TAIL_CYCLES = 12  # a chain this short is left with the stores
_LEAST_LANES = 256
_MOST_NODES = 400


class Stages(NamedTuple):
    """`kept` are the nodes that a later stage reads. A stage runs over `blocks` blocks at once."""

    items: list[list[Item]]
    kept: list[Node]
    blocks: int


def pay_off(loop: Loop) -> bool:
    """They do for a short loop that mostly waits for quotients and roots.

    Elementary functions gain more from wide vectors, and traced indices cost more to check.
    """
    indices = [node.args[0] for node in loop.nodes if node.op == "load"]
    return (
        loop.lanes >= _LEAST_LANES
        and len(loop.nodes) <= _MOST_NODES
        and any(map(costs.is_slow, loop.nodes))
        and not any(node.op in ELEMENTARY for node in loop.nodes)
        and all(index.is_static for index in (*indices, *(s.index for s in loop.stores)))
        and costs.latency(loop) > costs.work(loop) / 2
    )


def reads(item: Item) -> Sequence[Node]:
    return item.nodes if isinstance(item, Sink) else operands(item)


def cut(loop: Loop, sinks: Sequence[Sink], last: Sink) -> Stages:
    done: set[Node] = set()

    def needed_for(groups: Iterable[Sequence[Node]]) -> list[Item]:
        wanted = [Sink(nodes, lambda: None) for nodes in groups]
        return [item for item in evaluation_order(wanted, done) if isinstance(item, Node)]

    stages: list[list[Item]] = []
    if pay_off(loop):
        after = costs.cycles_after(loop)
        varying = [node for node in loop.nodes if node.lanes and not node.is_static]
        stages.append(needed_for(node.args for node in varying if costs.is_slow(node)))
        stages.append(needed_for([node] for node in varying if after[node] >= _TAIL_CYCLES))
    stages.append([*evaluation_order(sinks, done), *evaluation_order([last], done)])
    stages = [stage for stage in stages if stage]
    made = {item: k for k, stage in enumerate(stages) for item in stage if isinstance(item, Node)}
    kept = [n for k, own in enumerate(stages) for item in own for n in reads(item) if made[n] < k]
    kept = [node for node in dict.fromkeys(kept) if node.lanes and not node.is_static]
    return Stages(stages, kept, _BLOCKS if len(stages) > 1 else 1)
