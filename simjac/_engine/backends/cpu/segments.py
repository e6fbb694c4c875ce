"""Writes runs whose index stays the same for many lanes, as the first atom of sorted pairs does.

Added lane by lane, each sum would wait for the one before it to pass through memory. Here they are
kept as vectors, and are added up only when the index changes.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from simjac._engine.backends.cpu.block import Block, View
from simjac._engine.backends.cpu.rows import Rows
from simjac._engine.backends.cpu.runs import Run
from simjac._engine.backends.llvm.ir import Value, stored
from simjac._engine.backends.llvm.memory import plus
from simjac._engine.backends.llvm.order import Sink
from simjac._engine.backends.llvm.shuffles import pieces, transpose
from simjac._engine.ir.nodes import DROP, Buffer, Node


class Segments:
    """For runs with one index. Made before the loop; `sink` goes inside it, and `finish` after."""

    def __init__(self, block: Block, runs: Sequence[Run], views: Mapping[Buffer, View]) -> None:
        self._block, self._runs, self._views = block, runs, views
        assert runs[0].index is not None
        self._index: Node = runs[0].index
        code = block.code
        self._current = code.allocate("i32", 1)
        self._current.store(code.constant(DROP, "i32"))
        self._scalars = [stored(run.buffer.dtype) for run in runs for _ in run.values]
        self._sums = [code.allocate(scalar, block.width) for scalar in self._scalars]
        for total, scalar in zip(self._sums, self._scalars):
            total.store(code.constant(-0.0, scalar, block.width))

    def sink(self) -> Sink:
        nodes = [node for run in self._runs for terms in run.values for node in terms]
        return Sink(nodes if self._index.is_static else [*nodes, self._index], self._write)

    def finish(self) -> None:
        self._flush(self._loaded())

    def _loaded(self) -> list[Value]:
        return [at.load(scalar, self._block.width) for at, scalar in zip(self._sums, self._scalars)]

    def _write(self) -> None:
        block, index = self._block, self._index
        code, width = block.code, block.width
        indices = block.vector(index.data) if index.is_static else block.values[index]
        if not index.is_static:
            block.spill(indices)
        columns = [block.total(terms) for run in self._runs for terms in run.values]
        is_new = indices.compare("ne", self._current.load("i32").splat(width))

        def same() -> None:
            for at, total, column in zip(self._sums, self._loaded(), columns):
                at.store(plus(total, column))

        def two_segments() -> None:
            before = [is_new.select(-0.0, column) for column in columns]
            self._flush(list(map(plus, self._loaded(), before)))
            for at, column in zip(self._sums, columns):
                at.store(is_new.select(column, -0.0))
            self._current.store(indices.lane(width - 1))

        def by_lane() -> None:
            rows = Rows(block, self._runs, self._views)
            for sink in rows.sinks():
                sink.write()
            rows.write()

        def changed() -> None:
            is_third = is_new & indices.compare("ne", indices.lane(width - 1).splat(width))
            code.either(is_third.any() | (block.skip > 0), by_lane, two_segments)

        code.either(is_new.any() | (block.skip > 0), changed, same)

    def _flush(self, totals: list[Value]) -> None:
        columns, current = iter(totals), self._current.load("i32").long()
        for run in self._runs:
            rows = dict(_rows([next(columns) for _ in run.values]))
            self._block.put_pieces(self._views[run.buffer], current + run.offset, rows, False)


def _rows(columns: list[Value]) -> Iterator[tuple[int, Value]]:
    """The sum of each column's lanes, in pieces, each with its first column."""
    for first, count in pieces(len(columns), columns[0].width):
        total = reduce(plus, transpose(columns[first : first + count]))
        while (half := total.width // 2) >= count:
            total = plus(*(total.shuffle(total, range(at, at + half)) for at in (0, half)))
        yield first, total
