"""Writes loads. Those at consecutive offsets from one index read a short row in each lane."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from simjac._engine.backends.cpu.block import Block, any_outside, row_bounds
from simjac._engine.backends.cpu.tables import usual_step
from simjac._engine.backends.llvm.ir import Value, pieces, stored, transpose
from simjac._engine.backends.llvm.memory import from_memory
from simjac._engine.ir.nodes import Buffer, Node


class Loads:
    def __init__(self, block: Block, nodes: Iterable[Node], buffers: Mapping[Buffer, Value]):
        self._block = block
        self._buffers = buffers
        self._bounds: dict[Node, tuple[int, int]] = {}
        self._steps: dict[Node, int | None] = {}
        self._rows: dict[Node, list[Node]] = {}
        groups: dict[tuple[Buffer, Node], dict[int, Node]] = defaultdict(dict)
        for node in nodes:
            if node.op == "load" and node.lanes:
                groups[node.data[0], node.args[0]][node.data[1]] = node
        for (_, index), group in groups.items():
            longest = 1 if self._is_contiguous(index) else block.width
            adjacent: list[Node] = []
            for offset in sorted(group):
                adjacent.append(group[offset])
                if offset + 1 not in group:
                    for first, count in pieces(len(adjacent), longest):
                        row = adjacent[first : first + count]
                        self._rows.update(dict.fromkeys(row, row))
                    adjacent = []

    def write(self, node: Node) -> None:
        """Gives values to `node` and to the rest of its row."""
        if node.lanes:
            row = self._rows[node]
            self._block.values.update(zip(row, map(from_memory, self._row(node.args[0], row))))
        else:
            self._block.values[node] = from_memory(self._uniform(node))

    def _is_contiguous(self, index: Node) -> bool:
        if index not in self._steps:
            is_table = index.op == "table"
            self._steps[index] = usual_step(index.data, self._block.width) if is_table else None
        return self._steps[index] == 1

    def _uniform(self, node: Node) -> Value:
        (buffer, offset), (index,), scalar = node.data, node.args, stored(node.dtype)
        position: Value | int
        if index.op == "const":
            position = min(max(int(index.data) + offset, 0), buffer.size - 1)
        else:
            position = _clamp(self._block.values[index].lane(0).long() + offset, buffer.size)
        return self._buffers[buffer].at(position, scalar).load(scalar).splat(self._block.width)

    def _row(self, index: Node, row: list[Node]) -> list[Value]:
        block, count = self._block, len(row)
        (buffer, offset), scalar = row[0].data, stored(row[0].dtype)
        start = self._buffers[buffer].at(offset, scalar)
        least, most = row_bounds(buffer, offset, count)

        def clamped() -> list[Value]:
            columns = block.code.allocate(scalar, count * block.width)
            source = (self._buffers[buffer], buffer.size, block.copy(indices))
            block.code.call(f"gather_{scalar}", columns, *source, offset, count, block.width)
            return [
                columns.at(k * block.width, scalar).load(scalar, block.width) for k in range(count)
            ]

        def contiguous() -> list[Value]:
            return [start.at(block.entry(index.data, 0), scalar).load(scalar, block.width)]

        def by_lane() -> list[Value]:
            at = [block.entry(source, lane) for lane in range(block.width)]
            rows = [start.at(position, scalar).load(scalar, count) for position in at]
            return transpose([_concatenate(rows[j::count]) for j in range(count)])

        if index.op == "table":
            source = index.data
            if index not in self._bounds:
                self._bounds[index] = int(source.min()), int(source.max())
            if least <= self._bounds[index][0] and self._bounds[index][1] <= most:
                if count == 1 and block.stride(source) == 1:
                    return contiguous()
                if count > 1 or not self._is_contiguous(index):
                    return by_lane()
                indices = block.vector(source)
                return block.code.rarely(block.strays(indices, 1), clamped, contiguous)
            indices = block.vector(source)
        else:
            source = indices = block.values[index]
            block.spill(indices)
        if least > most:
            return clamped()
        if count == 1:
            source = indices.intrinsic("smax", least).intrinsic("smin", most)
            return by_lane()
        return block.code.rarely(any_outside(indices, least, most), clamped, by_lane)


def _clamp(position: Value, size: int) -> Value:
    return position.intrinsic("smax", 0).intrinsic("smin", size - 1)


def _concatenate(parts: list[Value]) -> Value:
    while len(parts) > 1:
        picks = range(2 * parts[0].width)
        parts = [a.shuffle(b, picks) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]
