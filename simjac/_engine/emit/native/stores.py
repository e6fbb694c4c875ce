"""Writes stores.

Values arrive as columns, one entry to a lane, and leave as rows. Each piece of a run is transposed
into a tile on the stack as soon as its values exist, which frees their registers. At the end of
the block, a loop over its lanes copies or adds the rows into the outputs. Runs with a
regular step between lanes go to `columns` instead.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from simjac._engine.emit.native.block import Block, View, to_memory
from simjac._engine.emit.native.columns import write_columns
from simjac._engine.emit.native.ir import Value, pieces, stored, transpose
from simjac._engine.emit.native.runs import Layout, Run, Terms
from simjac._engine.emit.native.runtime import plus, row_offset, summed_as
from simjac._engine.graph.nodes import Buffer, Node

_LINE_BYTES = 64
# The processor does not foresee rows further apart than this, so they are asked for in advance.
_FAR_BYTES, _BLOCKS_AHEAD = 1024, 2


class Sink(NamedTuple):
    """Code to write once `nodes` have values."""

    nodes: Sequence[Node]
    write: Callable[[], None]


class Stores:
    """Made before the loop. `sinks` and `finish_block` go inside it, and `finish` after it."""

    def __init__(
        self, block: Block, layout: Layout, views: Mapping[Buffer, View], windowed: bool
    ) -> None:
        self._block, self._layout, self._views, self._windowed = block, layout, views, windowed
        code, width = block.code, block.width
        self._columns = [run for run in layout.runs if run.step is not None]
        self._rows = [run for run in layout.runs if run.step is None]

        # The offset of each distinct piece in the tile of its type.
        self._pieces: dict[tuple[Terms, ...], int] = {}
        sizes: dict[str, int] = {}
        for run in self._rows:
            scalar = stored(run.buffer.dtype)
            for first, count in pieces(run.width, width):
                piece = tuple(run.values[first : first + count])
                if piece not in self._pieces:
                    self._pieces[piece] = sizes.get(scalar, 0)
                    sizes[scalar] = self._pieces[piece] + count * width
        self._tiles = {scalar: code.allocate(scalar, size) for scalar, size in sizes.items()}

        self._sums: dict[Buffer, Value] = {}
        for buffer, sums in layout.sums.items():
            wide = summed_as(stored(buffer.dtype))
            self._sums[buffer] = code.allocate(wide, len(sums) * width)
            if layout.blocks > 1:
                with code.count(0, len(sums) * width, width) as at:
                    self._sums[buffer].at(at, wide).store(code.constant(-0.0, wide, width))

    def sinks(self) -> Iterator[Sink]:
        for piece, offset in self._pieces.items():
            yield Sink(
                [node for terms in piece for node in terms], partial(self._tile, piece, offset)
            )
        for run in self._rows:
            if run.table is None and run.index is not None:
                yield Sink([run.index], partial(self._keep_index, run.index))
        for run in self._columns:
            yield Sink([node for terms in run.values for node in terms], partial(self._column, run))
        for buffer, sums in self._layout.sums.items():
            for number, terms in enumerate(sums.values()):
                yield Sink(terms, partial(self._accumulate, buffer, number, terms))

    def finish_block(self) -> None:
        if self._rows:
            with self._block.code.count(self._block.skip, self._block.width) as lane:
                for run in self._rows:
                    self._row(run, lane.opaque())
                    self._block.code.split_if_long(self._block.never)

    def finish(self) -> None:
        block = self._block
        for buffer, sums in self._layout.sums.items():
            positions = block.constants(np.array(list(sums), np.int32))
            block.code.call(
                f"put_sums_{stored(buffer.dtype)}",
                *self._views[buffer], False, positions, len(sums), self._sums[buffer], block.width,
            )  # fmt: skip

    def _total(self, terms: Terms) -> Value:
        return reduce(plus, [to_memory(self._block.values[node]) for node in terms])

    def _keep_index(self, index: Node) -> None:
        self._block.spill(self._block.values[index])

    def _tile(self, piece: tuple[Terms, ...], offset: int) -> None:
        for j, rows in enumerate(transpose([self._total(terms) for terms in piece])):
            self._tiles[rows.scalar].at(offset + j * rows.width, rows.scalar).store(rows)

    def _accumulate(self, buffer: Buffer, number: int, terms: Terms) -> None:
        block, wide = self._block, summed_as(stored(buffer.dtype))
        value = self._total(terms).cast("fpext", wide)
        total = self._sums[buffer].at(number * block.width, wide)
        if self._layout.loop.lanes % block.width:
            is_new = block.iota >= block.skip.cast("trunc", "i32").splat(block.width)
            value = is_new.select(value, -0.0)
        total.store(
            plus(total.load(wide, block.width), value) if self._layout.blocks > 1 else value
        )

    def _column(self, run: Run) -> None:
        columns = [self._total(terms) for terms in run.values]
        write_columns(self._block, self._views[run.buffer], run, columns)

    def _row(self, run: Run, lane: Value) -> None:
        block, view, scalar = self._block, self._views[run.buffer], stored(run.buffer.dtype)
        index = block.values[run.index] if run.table is None and run.index else run.table
        assert index is not None
        start, tile = block.entry(index, lane) + run.offset, self._tiles[scalar]
        parts = [
            (first, count, self._pieces[tuple(run.values[first : first + count])])
            for first, count in pieces(run.width, block.width)
        ]
        # Outside the branch below, so that all runs share them.
        rows = {count: row_offset(lane, count, block.width) for _, count, _ in parts}

        def whole() -> None:
            for first, count, offset in parts:
                row = tile.at(rows[count], scalar).at(offset, scalar)
                view.put(start, first, row.load(scalar, count), run.exclusive)

        def by_entry() -> None:
            columns = [n for _, count, at in parts for k in range(count) for n in (at + k, count)]
            exceptions = tile.like(0) if run.exceptions is None else block.constants(run.exceptions)
            block.code.call(
                f"put_row_{scalar}", *view, run.exclusive, start, exceptions, tile,
                block.constants(np.array([run.width, *columns], np.int32)), lane, block.width,
            )  # fmt: skip

        if self._windowed or isinstance(index, Value) or not _is_inside(index, run):
            block.code.rarely(view.overhangs(start, run.width), by_entry, whole)
        else:
            whole()
        # An owner has just filled its range, which is then in the cache.
        if not self._windowed and _is_scattered(run):
            self._prefetch(run, lane)

    def _prefetch(self, run: Run, lane: Value) -> None:
        block, scalar = self._block, stored(run.buffer.dtype)
        assert run.table is not None
        last = lane.like(len(run.table) - 1) - block.first
        later = (lane + _BLOCKS_AHEAD * block.width).intrinsic("smin", last)
        row = self._views[run.buffer].pointer.at(block.entry(run.table, later) + run.offset, scalar)
        for byte in range(0, run.width * run.buffer.dtype.itemsize, _LINE_BYTES):
            row.at(byte).prefetch()


def _is_scattered(run: Run) -> bool:
    """Rows that are added to are mostly in the cache, from the addition before."""
    if not run.exclusive:
        return False
    jumps = np.abs(np.diff(run.starts())) * run.buffer.dtype.itemsize
    return 2 * int(np.count_nonzero(jumps > _FAR_BYTES)) > len(jumps)


def _is_inside(table: np.ndarray, run: Run) -> bool:
    return (
        -run.offset <= int(table.min())
        and int(table.max()) + run.offset + run.width <= run.buffer.size
    )
