"""Writes loads. Those at consecutive offsets from one index read a short row in each lane."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from simjac._engine.backends.cpu import gaps
from simjac._engine.backends.cpu.block import Block, any_outside, row_bounds
from simjac._engine.backends.cpu.tables import is_contiguous, share_in_segments
from simjac._engine.backends.llvm.ir import Value, stored
from simjac._engine.backends.llvm.memory import clamp, from_memory
from simjac._engine.backends.llvm.shuffles import pieces, transpose
from simjac._engine.ir.kernel import Loop
from simjac._engine.ir.nodes import Buffer, Node

_SHORT_ROW = 4

Key = tuple[Buffer, Node]  # of the loads that differ only in their offsets


class _Table:
    def __init__(self, data: np.ndarray, width: int) -> None:
        self.data, self.is_contiguous = data, is_contiguous(data, width)
        self.least, self.most = int(data.min()), int(data.max())


def _tables(
    loop: Loop, groups: Mapping[Key, Mapping[int, Node]], width: int
) -> Iterator[tuple[Key, _Table]]:
    """Equal tables are one object, so that they are stored once."""
    read, distinct = gaps.read_lanes(loop), dict[bytes, _Table]()
    given = functools.cache(lambda index: _Table(index.data, width))
    for (buffer, index), group in groups.items():
        if index.op != "table":
            continue
        table = given(index)
        if all(load in read for load in group.values()):
            is_read = np.logical_or.reduce([read[load] for load in group.values()])
            bounds = row_bounds(buffer, min(group), max(group) - min(group) + 1)
            new = _Table(gaps.filled(index.data, is_read, width, *bounds), width)
            if new.is_contiguous and not np.array_equal(new.data, index.data):
                table = distinct.setdefault(new.data.tobytes(), new)
        yield (buffer, index), table


class Loads:
    def __init__(self, block: Block, loop: Loop, buffers: Mapping[Buffer, Value]):
        self._block = block
        self._buffers = buffers
        self._rows: dict[Node, list[list[Node]]] = {}
        groups: dict[Key, dict[int, Node]] = defaultdict(dict)
        for node in loop.nodes:
            if node.op == "load" and node.lanes:
                groups[node.data[0], node.args[0]][node.data[1]] = node
        self._tables = dict(_tables(loop, groups, block.width))
        for key, group in groups.items():
            longest = 1 if key in self._tables and self._tables[key].is_contiguous else block.width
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
            return [start.at(block.entry(source, 0), scalar).load(scalar, block.width)]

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

        source: np.ndarray | Value
        if table := self._tables.get((buffer, index)):
            source = table.data
            if least <= table.least and table.most <= most:
                if count == 1 and block.stride(source) == 1:
                    return contiguous()
                if block.width > 1 and share_in_segments(source, block.width, 1) > 2 / 3:
                    return block.code.either(block.strays((source, 0)), by_lane, repeated)
                if count > 1 or not table.is_contiguous:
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
