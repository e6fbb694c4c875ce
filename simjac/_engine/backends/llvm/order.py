"""Orders the nodes of a loop so that few values are live at once."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from simjac._engine.ir.nodes import Node


class Sink(NamedTuple):
    """Code to write once `nodes` have values."""

    nodes: Sequence[Node]
    write: Callable[[], object]


def evaluation_order(sinks: Sequence[Sink], done: set[Node]) -> Iterator[Node | Sink]:
    """The nodes under `sinks`, operands first, with each sink after its nodes.

    Nodes in `done` are left out, and the rest are added to it.
    """
    for sink in sorted(sinks, key=lambda sink: max((n.serial for n in sink.nodes), default=0)):
        stack = list(sink.nodes)
        while stack:
            node = stack[-1]
            waiting = [arg for arg in operands(node) if arg not in done]
            if waiting:
                stack += waiting
                continue
            if stack.pop() not in done:
                done.add(node)
                yield node
        yield sink


def operands(node: Node) -> tuple[Node, ...]:
    """A load reads a static index itself, and needs no vector of it."""
    return () if node.op == "load" and node.args[0].is_static else node.args
