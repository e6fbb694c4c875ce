"""Programs and schedules as text, for people who work on the engine."""

from collections.abc import Iterable, Iterator

import numpy as np

from simjac._engine.ir.kernel import Kernel
from simjac._engine.ir.nodes import Buffer, Node, reachable
from simjac._engine.ir.program import Call, Stage, Sum

_MAX_SHOWN = 6  # entries of a table


class _Printer:
    """Numbers nodes and buffers as it meets them, so that like programs give the same text."""

    def __init__(self) -> None:
        self._nodes: dict[Node, int] = {}
        self._buffers: dict[Buffer, int] = {}

    def buffer(self, buffer: Buffer) -> str:
        return f"b{self._buffers.setdefault(buffer, len(self._buffers))}"

    def declared(self, buffers: Iterable[Buffer]) -> str:
        return ", ".join(f"{self.buffer(b)}: {b.dtype}[{b.size}]" for b in buffers)

    def node(self, node: Node) -> str:
        if node.op == "const":
            return str(node.data)
        return f"%{self._nodes.setdefault(node, len(self._nodes))}"

    def place(self, buffer: Buffer, index: Node, offset: int) -> str:
        return f"{self.buffer(buffer)}[{self.node(index)}{f' + {offset}' if offset else ''}]"

    def definition(self, node: Node) -> str:
        if node.op == "table":
            return f"table {np.array2string(node.data, threshold=_MAX_SHOWN, edgeitems=2)}"
        if node.op == "load":
            return self.place(node.data[0], node.args[0], node.data[1])
        op = node.op if node.data is None else f"{node.op}[{node.data}]"
        return " ".join([op, *map(self.node, node.args)])

    def definitions(self, nodes: Iterable[Node], strict: frozenset[Node]) -> Iterator[str]:
        for node in nodes:
            if node.op != "const":
                typed = f"{self.node(node)}: {node.dtype}[{node.lanes or ''}]"
                yield f"  {typed} = {self.definition(node)}{'  strict' * (node in strict)}"

    def lines(self, step: Stage | Kernel) -> Iterator[str]:
        if isinstance(step, Call):
            inputs = ", ".join(map(self.buffer, step.inputs))
            yield f"call {self.declared(step.outputs)} from {inputs}  {step.origin}".rstrip()
        elif isinstance(step, Sum):
            start = self.buffer(step.base) if step.base else step.fill
            yield f"sum {self.declared([step.output])} from {start}"
            ends = (node for term in step.terms for node in (term.index, term.value))
            yield from self.definitions(reachable(ends), frozenset())
            for index, offset, value, *_ in step.terms:
                yield f"  {self.place(step.output, index, offset)} += {self.node(value)}"
        else:
            yield f"kernel {self.declared(step.outputs)}"
            for loop in step.loops:
                yield f" loop of {loop.lanes}"
                yield from self.definitions(loop.nodes, step.strict)
                for buffer, index, offset, value in loop.stores:
                    yield f"  {self.place(buffer, index, offset)} += {self.node(value)}"


def show(steps: Iterable[Stage | Kernel]) -> str:
    """The stages of a program, or the steps of a schedule."""
    printer = _Printer()
    return "\n".join(line for step in steps for line in printer.lines(step))
