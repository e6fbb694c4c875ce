"""Writes a small step out entry by entry, as one loop of one lane, with no buffers inside it."""

from collections.abc import Sequence

from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Recurrence, Store
from simjac._engine.ir.nodes import BOOL, INDEX, Buffer, Node


def size(recurrence: Recurrence) -> int:
    """The most nodes that `written_out` makes."""
    held = {*recurrence.carried, *(b for kernel in recurrence.kernels for b in kernel.outputs)}
    count = sum(buffer.size for buffer in (*held, *recurrence.stacked))
    for loop in (loop for kernel in recurrence.kernels for loop in kernel.loops):
        reads = [(node.data[0], node.args[0]) for node in loop.nodes if node.op == "load"]
        reads += [(store.buffer, store.index) for store in loop.stores]
        selects = sum(3 * b.size for b, index in reads if b in held and not index.is_static)
        count += loop.lanes * (selects + len(loop.stores))
        count += sum(max(node.lanes, 1) for node in loop.nodes if not node.is_static)
    return count


class _Step:
    def __init__(self, carried: Sequence[Buffer]) -> None:
        self.build, self.strict = Builder(), set[Node]()
        self._held, self._fills = dict[Buffer, list[Node]](), dict[Buffer, Node]()
        self._held.update({buffer: self.entries(buffer) for buffer in carried})

    def number(self, value: int) -> Node:
        return self.build.const(value, INDEX)

    def entries(self, buffer: Buffer) -> list[Node]:
        return [self._load(buffer, self.number(0), at) for at in range(buffer.size)]

    def _load(self, buffer: Buffer, index: Node, offset: int) -> Node:
        if buffer not in self._held:
            return self.build.load(buffer, index, offset)
        found, *later = held = self._held[buffer]
        if index.is_static:
            return held[min(max(int(index.data) + offset, 0), buffer.size - 1)]
        for at, entry in enumerate(later, 1):
            is_reached = self.build.apply("ge", index, self.number(at - offset))
            found = self.build.apply("select", is_reached, entry, found)
        return found

    def _add(self, buffer: Buffer, index: Node, offset: int, value: Node) -> None:
        held, apply = self._held[buffer], self.build.apply
        plus = "or" if value.dtype == BOOL else "add"
        for at in [int(index.data) + offset] if index.is_static else range(buffer.size):
            if 0 <= at < buffer.size:
                total = value if held[at] is self._fills[buffer] else apply(plus, held[at], value)
                is_there = apply("eq", index, self.number(at - offset))
                held[at] = apply("select", is_there, total, held[at])

    def _run(self, loop: Loop, lane: int, strict: frozenset[Node]) -> None:
        found: dict[Node, Node] = {}
        for node in loop.nodes:
            args = [found[arg] for arg in node.args]
            if node.is_static:
                value = node.data[lane] if node.lanes else node.data
                found[node] = self.build.const(value, node.dtype)
            elif node.op == "load":
                found[node] = self._load(node.data[0], args[0], node.data[1])
            else:
                found[node] = self.build.rebuild(node, args)
        self.strict.update(found[node] for node in loop.nodes if node in strict)
        for buffer, index, offset, value in loop.stores:
            self._add(buffer, found[index], offset, found[value])

    def run(self, kernel: Kernel) -> None:
        for buffer, fill in zip(kernel.outputs, kernel.fills):
            self._fills[buffer] = self.build.const(fill, buffer.dtype)
            self._held[buffer] = [self._fills[buffer]] * buffer.size
        for loop in kernel.loops:
            for lane in range(loop.lanes):
                self._run(loop, lane, kernel.strict)


def written_out(recurrence: Recurrence) -> Recurrence:
    """Its one kernel has a store for each entry of each result, in order."""
    step = _Step(list(recurrence.carried))
    for kernel in recurrence.kernels:
        step.run(kernel)
    ends = list(dict.fromkeys([*recurrence.carried.values(), *recurrence.stacked]))
    stores = [
        Store(buffer, step.number(0), at, entry)
        for buffer in ends
        for at, entry in enumerate(step.entries(buffer))
    ]
    kernel = Kernel(ends, [-0.0] * len(ends), [Loop(1, stores)], {}, frozenset(step.strict))
    return recurrence._replace(kernels=[kernel], is_scalar=True)
