"""Cuts a loop into stages, each of which runs over a few blocks of lanes before the next starts.

A processor looks only so far ahead, so in a long loop it waits for each quotient, root or
elementary function in turn. Here a stage ends at those, and the waits of one block overlap those of
the next.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from simjac._engine.backends.cpu import costs
from simjac._engine.backends.llvm.order import Sink, evaluation_order, operands
from simjac._engine.ir.kernel import Loop
from simjac._engine.ir.nodes import ELEMENTARY, Node

Item = Node | Sink

_BLOCKS = 8
_LEAST_LANES = 256
_LEAST_CYCLES = 24  # of the chain after a slow node, for that to end a stage
_FEW_FUNCTIONS = 4  # so few leave idle the time that their operands take, unless those come first
_MOST_KEPT = 512  # nodes, which take at most 256 KiB of the stack
# To store and load a kept node; and what an elementary function gains with the registers to itself.
_KEPT_CYCLES, _FUNCTION_CYCLES = 2, 20


class Stages(NamedTuple):
    """The nodes of each stage but the last, which has the rest and the stores."""

    heads: Sequence[Sequence[Node]] = ()
    kept: Sequence[Node] = ()  # those that a later stage reads

    @property
    def blocks(self) -> int:
        """That a stage runs over at once."""
        return _BLOCKS if self.heads else 1

    def items(self, sinks: Sequence[Sink], last: Sink) -> list[Sequence[Item]]:
        done = {node for head in self.heads for node in head}
        return [*self.heads, [*evaluation_order(sinks, done), *evaluation_order([last], done)]]


def reads(item: Item) -> Sequence[Node]:
    return item.nodes if isinstance(item, Sink) else operands(item)


def _levels(loop: Loop) -> list[list[Node]]:
    """The slow nodes that much waits for, by how many such they wait for themselves."""
    after, depth = costs.cycles_after(loop), dict[Node, int]()
    levels = defaultdict(list)
    for node in loop.nodes:
        depth[node] = max(map(depth.__getitem__, node.args), default=0)
        if costs.is_slow(node) and after[node] >= _LEAST_CYCLES:
            levels[depth[node]].append(node)
            depth[node] += 1
    return list(levels.values())


def cut(loop: Loop) -> Stages:
    """One stage, unless more are estimated to be quicker."""
    levels = _levels(loop) if loop.lanes >= _LEAST_LANES else []
    if not levels:
        return Stages()
    if len(levels[0]) <= _FEW_FUNCTIONS and any(node.op in ELEMENTARY for node in levels[0]):
        levels.insert(0, [arg for node in levels[0] for arg in node.args])
    done: set[Node] = set()
    orders = (evaluation_order([Sink([node], list) for node in own], done) for own in levels)
    heads = [[item for item in order if isinstance(item, Node)] for order in orders]
    stage = {node: k for k, head in enumerate(heads) for node in head}
    read = [a for node in loop.nodes for a in node.args if stage.get(a) != stage.get(node)]
    read += [node for store in loop.stores for node in (store.index, store.value)]
    kept = [n for n in dict.fromkeys(read) if n in stage and n.lanes and not n.is_static]

    # In a stage of their own, quotients no longer share their time with other arithmetic.
    quotients = [node for node in stage if costs.is_slow(node) and node.op not in ELEMENTARY]
    loss = _KEPT_CYCLES * len(kept) + sum(costs.cycles(node)[1] for node in quotients)
    gain = costs.latency(loop) + _FUNCTION_CYCLES * sum(node.op in ELEMENTARY for node in stage)
    return Stages(heads, kept) if gain > loss and len(kept) <= _MOST_KEPT else Stages()
