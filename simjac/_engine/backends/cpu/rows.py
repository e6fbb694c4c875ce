"""Writes runs lane by lane.

Values arrive as columns, one entry to a lane, and leave as rows, so each piece of a run is
transposed. A row that nothing else touches is stored piece by piece, as its values come to exist.
Of the others, a few wait in registers until the end of the block. Many go through a tile on the
stack, and a loop over the lanes then copies or adds them.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from simjac._engine.backends.cpu.block import Block, View, any_outside, row_bounds
from simjac._engine.backends.cpu.runs import Run, Terms
from simjac._engine.backends.cpu.runtime import row_offset
from simjac._engine.backends.cpu.tables import share_with_step
from simjac._engine.backends.llvm.ir import Value, stored
from simjac._engine.backends.llvm.order import Sink
from simjac._engine.backends.llvm.shuffles import interleave, pieces, transpose
from simjac._engine.ir.nodes import Buffer

Piece = tuple[Terms, ...]

_MOST_UNROLLED, _MOST_HELD = 160, 20  # stores in one block; pieces that wait in registers
_LONGEST_CUT = 16  # entries; a longer row outlasts the wait that cutting would save
_LONGEST_PACKED = 9  # entries; a longer row has few stores that are not whole vectors
_LINE_BYTES = 64
# The processor does not foresee rows further apart than the first, or keep up with rows longer
# than the second, so they are asked for in advance.
_FAR_BYTES, _LONG_BYTES = 1024, 128
_STREAM_BYTES = 2048  # written between jumps, before the processor follows by itself


class Rows:
    """Made before the loop. All its methods go inside it, `write` last."""

    def __init__(self, block: Block, runs: Sequence[Run], views: Mapping[Buffer, View]) -> None:
        self._block, self._views = block, views
        self._pieces = {run: dict(_pieces(run, block.width)) for run in runs}
        self._scattered = set(filter(_is_scattered, runs))
        self._unsafe = {run for run in runs if not _is_inside(run)}
        are_few = self._are_few(runs)
        self._packed = [run for run in runs if are_few and _is_packed(run, block.width)]
        # Each has a spare row for each lane, which takes what cannot go to the output as it is.
        self._direct = {
            run: block.code.allocate(stored(run.buffer.dtype), run.width * block.width)
            for run in runs
            if run.exclusive and (are_few or run.width >= block.width) and run not in self._packed
        }
        self._runs = runs = [run for run in runs if run not in self._direct]
        self._is_unrolled = self._are_few(runs)

        # The offset of each distinct piece in the tile of its type.
        self._offsets: dict[Piece, int] = {}
        sizes: dict[str, int] = {}
        for run in runs:
            scalar = stored(run.buffer.dtype)
            for piece in self._pieces[run].values():
                if piece not in self._offsets:
                    self._offsets[piece] = sizes.get(scalar, 0)
                    sizes[scalar] = self._offsets[piece] + len(piece) * block.width
        self._tiles = {scalar: block.code.allocate(scalar, size) for scalar, size in sizes.items()}

    def _are_few(self, runs: Sequence[Run]) -> bool:
        count = sum(len(self._pieces[run]) for run in runs)
        return count <= min(_MOST_UNROLLED / self._block.width, _MOST_HELD)

    def sinks(self) -> Iterator[Sink]:
        for run in self._direct:
            rows: list[Value] = []
            for first, piece in self._pieces[run].items():
                nodes = [node for terms in piece for node in terms]
                yield Sink(nodes, partial(self._store_directly, run, first, piece, rows))
        packed = {piece for run in self._packed for piece in self._pieces[run].values()}
        for piece in self._offsets:
            if piece in packed:
                continue
            write = self._transposed if self._is_unrolled else self._to_tile
            yield Sink([node for terms in piece for node in terms], partial(write, piece))

    def last_sink(self) -> Sink:
        held = self._offsets if self._is_unrolled else ()
        indices = [run.index for run in self._runs if run.table is None and run.index is not None]
        return Sink(
            [*(n for piece in held for terms in piece for n in terms), *indices], self.write
        )

    def lines_ahead(self) -> list[Value]:
        """The cache lines of a later block's long rows, where they lie end to end."""
        block, lines = self._block, []
        for run in self._pieces:
            length = run.width * run.buffer.dtype.itemsize
            if length > _LONG_BYTES and _mostly(_steps(run) == run.width):
                row = self._row_ahead(run, 0)
                lines += [row.at(byte) for byte in range(0, length * block.width, _LINE_BYTES)]
        return lines

    def write(self) -> None:
        for run in filter(self._unsafe.__contains__, self._direct):
            with self._block.code.when(any_outside(self._starts(run), *_bounds(run))):
                self._from_spare_rows(run)
            self._block.code.split_if_long(self._block.never)
        if not self._runs:
            return
        for run in self._runs:
            if run.table is None:
                self._block.spill(self._starts(run))
        if not self._is_unrolled:
            return self._from_tiles()

        def irregular() -> None:
            for piece in self._offsets:
                self._to_tile(piece)
            self._from_tiles()

        is_irregular = self._block.skip > 0
        for run in self._runs:
            if run in self._unsafe:
                is_irregular |= any_outside(self._starts(run), *_bounds(run))
        self._block.code.rarely(is_irregular, irregular, self._from_registers)

    def _index(self, run: Run) -> np.ndarray | Value:
        if run.table is not None:
            return run.table
        assert run.index is not None
        return self._block.values[run.index]

    def _starts(self, run: Run) -> Value:
        index = self._index(run)
        return index if isinstance(index, Value) else self._block.vector(index)

    def _transposed(self, piece: Piece) -> list[Value]:
        return transpose([self._block.total(terms) for terms in piece])

    def _row(self, piece: Piece, lane: int) -> Value:
        vector = lane % len(piece)
        rows, at = self._transposed(piece)[vector], lane - vector
        return rows.shuffle(rows, range(at, at + len(piece)))

    def _destination(self, run: Run, lane: int) -> Value:
        block, view, scalar = self._block, self._views[run.buffer], stored(run.buffer.dtype)
        start = block.entry(self._index(run), lane) + run.offset
        row, spare = view.pointer.at(start, scalar), self._direct[run].at(lane * run.width, scalar)
        if run in self._unsafe:
            row = view.overhangs(start, run.width).select(spare, row)
        if lane < -block.lanes % block.width:
            row = (block.skip > lane).select(spare, row)
        self._prefetch(run, lane)
        return row

    def _store_directly(self, run: Run, first: int, piece: Piece, rows: list[Value]) -> None:
        """The pieces of a run share `rows`, which the first fills."""
        rows[:] = rows or [self._destination(run, lane) for lane in range(self._block.width)]
        for lane, row in enumerate(rows):
            row.at(first, stored(run.buffer.dtype)).store(self._row(piece, lane))

    def _from_spare_rows(self, run: Run) -> None:
        block, scalar = self._block, stored(run.buffer.dtype)
        with block.code.count(block.skip, block.width) as counter:
            lane = counter.opaque()
            start = block.entry(self._index(run), lane) + run.offset
            with block.code.when(self._views[run.buffer].overhangs(start, run.width)):
                row = self._direct[run].at(lane * run.width, scalar)
                self._by_entry(run, start, row, [(k, 1) for k in range(run.width)], 0)

    def _by_entry(
        self, run: Run, start: Value, tile: Value, places: list[tuple[int, int]], lane: Value | int
    ) -> None:
        """A row that is not whole. Each entry's place is its offset and the width of its piece."""
        block = self._block
        exceptions = tile.like(0) if run.exceptions is None else block.constants(run.exceptions)
        columns = block.constants(np.append(run.width, places).astype(np.int32))
        with block.code.when((start > -run.width) | (run.exceptions is not None)):
            block.code.call(
                f"put_row_{stored(run.buffer.dtype)}", *self._views[run.buffer], run.exclusive,
                start, exceptions, tile, columns, lane, block.width,
            )  # fmt: skip

    def _to_tile(self, piece: Piece) -> None:
        for j, rows in enumerate(self._transposed(piece)):
            at = self._offsets[piece] + j * rows.width
            self._tiles[rows.scalar].at(at, rows.scalar).store(rows)

    def _from_registers(self) -> None:
        block, packed = self._block, self._packed
        self._by_lane([run for run in self._runs if run not in packed])
        if packed:
            steps = [(run.table, run.width) for run in packed if run.table is not None]
            strays = block.strays(*steps)
            block.code.either(strays, partial(self._by_lane, packed), self._end_to_end)

    def _end_to_end(self) -> None:
        block = self._block
        for run in self._packed:
            start = block.entry(self._index(run), 0) + run.offset
            for k, vector in enumerate(interleave(list(map(block.total, run.values)))):
                self._views[run.buffer].put(start, k * block.width, vector, run.exclusive)
            self._prefetch(run, 0, block.width)

    def _by_lane(self, runs: Sequence[Run]) -> None:
        for lane in range(self._block.width):
            for run in runs:
                start = self._block.entry(self._index(run), lane) + run.offset
                for first, piece in self._pieces[run].items():
                    self._views[run.buffer].put(start, first, self._row(piece, lane), run.exclusive)
                self._prefetch(run, lane)

    def _from_tiles(self) -> None:
        block = self._block
        with block.code.count(block.skip, block.width) as counter:
            lane = counter.opaque()
            for run in self._runs:
                self._row_from_tile(run, lane)
                self._prefetch(run, lane)
                block.code.split_if_long(block.never)

    def _row_from_tile(self, run: Run, lane: Value) -> None:
        block, view, scalar = self._block, self._views[run.buffer], stored(run.buffer.dtype)
        start, tile = block.entry(self._index(run), lane) + run.offset, self._tiles[scalar]
        parts = [(at, len(piece), self._offsets[piece]) for at, piece in self._pieces[run].items()]
        # Outside the branch below, so that all runs share them.
        rows = {count: row_offset(lane, count, block.width) for _, count, _ in parts}

        def whole() -> None:
            for first, count, offset in parts:
                row = tile.at(rows[count], scalar).at(offset, scalar)
                view.put(start, first, row.load(scalar, count), run.exclusive)
                block.code.split_if_long(block.never)

        def by_entry() -> None:
            places = [(at + k, count) for _, count, at in parts for k in range(count)]
            self._by_entry(run, start, tile, places, lane)

        if run in self._unsafe:
            block.code.rarely(view.overhangs(start, run.width), by_entry, whole)
        else:
            whole()

    def _row_ahead(self, run: Run, lane: Value | int) -> Value:
        assert run.table is not None
        start = self._block.entry_ahead(run.table, lane) + run.offset
        return self._views[run.buffer].pointer.at(start, stored(run.buffer.dtype))

    def _prefetch(self, run: Run, lane: Value | int, rows: int = 1) -> None:
        if run in self._scattered:
            row = self._row_ahead(run, lane)
            # From the end, since the start of a row often shares a line with the row before.
            for byte in range(rows * run.width * run.buffer.dtype.itemsize - 1, -1, -_LINE_BYTES):
                row.at(byte).prefetch()


def _pieces(run: Run, width: int) -> Iterator[tuple[int, Piece]]:
    """Each piece, with its first column.

    Where the row of the next lane overlaps this one, both are cut at the overlap: a load that
    spans the edge of a recent store has to wait until that reaches the cache.
    """
    cuts = {0, run.width}
    if not run.exclusive and len(steps := np.abs(_steps(run))):
        step = int(np.median(steps))
        if 0 < step < run.width <= _LONGEST_CUT and _mostly(steps == step):
            cuts.update(range(0, run.width, step), range(run.width, 0, -step))
    for begin, end in itertools.pairwise(sorted(cuts)):
        for first, count in pieces(end - begin, width):
            yield begin + first, tuple(run.values[begin + first : begin + first + count])


def _steps(run: Run) -> np.ndarray:
    """From each row to the next, where both are known and regular."""
    starts = np.zeros(0, int) if run.table is None else run.starts()
    return np.diff(starts[starts >= 0])


def _mostly(flags: np.ndarray) -> bool:
    return 2 * int(np.count_nonzero(flags)) > len(flags)


def _is_packed(run: Run, width: int) -> bool:
    """Whether its rows are no whole vectors, and mostly lie end to end."""
    if run.table is None or width == 1 or not run.width % width or run.width > _LONGEST_PACKED:
        return False
    return share_with_step(run.table, width, run.width) > 1 / 2


def _is_scattered(run: Run) -> bool:
    """Whether its rows jump too often for the processor to foresee them.

    Rows that are added to are mostly in the cache, from the addition before.
    """
    if not run.exclusive:
        return False
    itemsize = run.buffer.dtype.itemsize
    jumps = np.abs(_steps(run)) * itemsize > _FAR_BYTES
    return _mostly(jumps) or jumps.sum() * _STREAM_BYTES > len(jumps) * run.width * itemsize


def _bounds(run: Run) -> tuple[int, int]:
    return row_bounds(run.buffer, run.offset, run.width)


def _is_inside(run: Run) -> bool:
    least, most = _bounds(run)
    return run.table is not None and least <= run.table.min() and run.table.max() <= most
