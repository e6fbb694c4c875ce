"""Writes loads. Those at consecutive offsets from one index read a short row in each lane."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from simjac._engine.backends.cpu.block import Block, any_outside, row_bounds
from simjac._engine.backends.cpu.tables import is_contiguous, share_in_segments
from simjac._engine.backends.llvm.ir import Value, stored
from simjac._engine.backends.llvm.memory import clamp, from_memory
from simjac._engine.backends.llvm.shuffles import pieces, transpose
from simjac._engine.ir.nodes import Buffer, Node

_SHORT_ROW = 4


class Loads:
    def __init__(self, block: Block, nodes: Iterable[Node], buffers: Mapping[Buffer, Value]):
        self._block = block
        self._buffers = buffers
        self._bounds: dict[Node, tuple[int, int]] = {}
        self._contiguous: dict[Node, bool] = {}
        self._rows: dict[Node, list[list[Node]]] = {}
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
                    parts = [adjacent[at : at + n] for at, n in pieces(len(adjacent), longest)]
                    # The pieces of a short row share the work on its index.
                    is_short = longest > 1 and len(adjacent) <= _SHORT_ROW
                    for row in [parts] if is_short else [[part] for part in parts]:
                        self._rows.update((node, row) for part in row for node in part)
                    adjacent = []

    def write(self, node: Node) -> None:
        """Gives values to `node` and to the rest of its row."""
        if node.lanes:
            row = self._rows[node]
            values = map(from_memory, self._row(node.args[0], row))
            self._block.values.update(zip(sum(row, []), values))
        else:
            self._block.values[node] = from_memory(self._uniform(node))

    def _is_contiguous(self, index: Node) -> bool:
        if index not in self._contiguous:
            is_table = index.op == "table"
            self._contiguous[index] = is_table and is_contiguous(index.data, self._block.width)
        return self._contiguous[index]

    def _uniform(self, node: Node) -> Value:
        start, scalar = self._buffers[node.data[0]], stored(node.dtype)
        position = uniform_position(node, self._block.values)
        return start.at(position, scalar).load(scalar).splat(self._block.width)

    def _row(self, index: Node, row: list[list[Node]]) -> list[Value]:
        block, count, head = self._block, sum(map(len, row)), row[0][0]
        (buffer, offset), scalar = head.data, stored(head.dtype)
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
            starts, columns = [start.at(position, scalar) for position in at], list[Value]()
            for n in map(len, row):
                rows = [own.at(len(columns), scalar).load(scalar, n) for own in starts]
                columns += transpose([_concatenate(rows[j::n]) for j in range(n)])
            return columns

        def repeated() -> list[Value]:
            row = start.at(block.entry(source, 0), scalar)
            return [row.at(k, scalar).load(scalar).splat(block.width) for k in range(count)]

        if index.op == "table":
            source = index.data
            if index not in self._bounds:
                self._bounds[index] = int(source.min()), int(source.max())
            if least <= self._bounds[index][0] and self._bounds[index][1] <= most:
                if count == 1 and block.stride(source) == 1:
                    return contiguous()
                if block.width > 1 and share_in_segments(source, block.width, 1) > 2 / 3:
                    return block.code.either(block.strays((source, 0)), by_lane, repeated)
                if count > 1 or not self._is_contiguous(index):
                    return by_lane()
                return block.code.rarely(block.strays((source, 1)), by_lane, contiguous)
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


def uniform_position(load: Node, values: Mapping[Node, Value]) -> Value | int:
    """What a load with no lanes reads."""
    (buffer, offset), (index,) = load.data, load.args
    if index.op == "const":
        return min(max(int(index.data) + offset, 0), buffer.size - 1)
    return clamp(values[index].lane(0).long() + offset, buffer.size)


def _concatenate(parts: list[Value]) -> Value:
    while len(parts) > 1:
        picks = range(2 * parts[0].width)
        parts = [a.shuffle(b, picks) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]
