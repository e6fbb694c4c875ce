"""One vector of lanes inside a loop: its values so far, and its way to tables and outputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

import numpy as np

from simjac._engine.backends.cpu.tables import BLOCKS_AHEAD, Records, stride_of
from simjac._engine.backends.llvm.ir import BYTES, Function, Value, stored
from simjac._engine.backends.llvm.memory import Words, from_memory, plus, to_memory, words
from simjac._engine.ir.nodes import Buffer, Node

_ALIGNMENT = 32


class View(NamedTuple):
    """An output or a private copy of it."""

    pointer: Value
    size: int

    def overhangs(self, start: Value, length: int) -> Value:
        """Whether a row is not wholly inside. One unsigned comparison tests both ends."""
        return start.compare("uge", max(self.size - length + 1, 0))

    def put(self, start: Value, offset: int, row: Value, exclusive: bool) -> None:
        pointer = self.pointer.at(start, row.scalar).at(offset, row.scalar)
        pointer.store(row if exclusive else plus(pointer.load(row.scalar, row.width), row))


class Block:
    """Lanes `first` to `first + width`, of which the first `skip` belong to the block before."""

    first: Value
    skip: Value
    _record: Value
    _own: Value

    def __init__(self, code: Function, lanes: int, width: int, tables: Words, base: Value) -> None:
        self.code = code
        self.lanes, self.width = lanes, width
        self.values: dict[Node, Value] = {}
        self.never = base.compare("eq", 0)
        self._tables = tables
        self._base = base
        self._strides: dict[int, int | None] = {}
        self._spills: dict[str, Value] = {}
        self._reserved = 0
        self._records = Records(lanes, width)
        # The offset of the records and the size of one, which are known only at the end.
        self._header = np.zeros(2, np.int32)
        self._offset, self._step = words(self.constants(self._header), 2)

    def reserve(self, scalar: str, count: int) -> Callable[[], Value]:
        """Memory that each block of a batch has to itself. Call the result for a pointer to it."""
        offset = self._reserved
        self._reserved += -(-count * BYTES[scalar] // _ALIGNMENT) * _ALIGNMENT
        return lambda: self._own.at(offset)

    def make_room(self, blocks: int) -> None:
        self._batch, self._room = blocks, self.code.allocate("i8", blocks * self._reserved)

    @contextmanager
    def each_of_batch(self, first: Value, end: Value) -> Iterator[None]:
        self._own = self._room
        if self._batch == 1:
            self._move_to(first.opaque())
            yield
            return
        stop = end.intrinsic("smin", first + self._batch * self.width)
        starts = [at.cast("ptrtoint", "i64") for at in (self._record_of(first), self._room)]
        with self.code.carrying(first, stop, starts, self.width) as (lane, addresses):
            self._move_to(lane.opaque())
            self._record, self._own = (at.opaque().cast("inttoptr", "ptr") for at in addresses)
            yield
            addresses[:] = addresses[0] + self._step, addresses[1] + self._reserved

    def _record_of(self, lane: Value) -> Value:
        number = lane >> self.width.bit_length() - 1
        return self._base.at(self._offset, "i32").at(number * self._step).opaque()

    def _move_to(self, lane: Value) -> None:
        """`lane` is a multiple of the width."""
        overlaps = self.lanes % self.width
        self.first = lane.intrinsic("smin", self.lanes - self.width) if overlaps else lane
        self.skip = lane - self.first
        self._record = self._record_of(lane)

    def finish(self) -> None:
        rows = self._records.pack()
        self._header[:] = self._tables.add(rows), rows.shape[1]

    @property
    def iota(self) -> Value:
        return self.code.integers(range(self.width))

    def total(self, terms: Sequence[Node]) -> Value:
        """The sum of these nodes' values, as it is stored."""
        return reduce(plus, [to_memory(self.values[node].settled()) for node in terms])

    def constants(self, array: np.ndarray) -> Value:
        """A pointer to `array`."""
        return self._base.at(self._tables.add(array), "i32")

    def stride(self, table: np.ndarray) -> int | None:
        if id(table) not in self._strides:
            self._strides[id(table)] = stride_of(table) if table.dtype == np.int32 else None
        return self._strides[id(table)]

    def _entries(self, table: np.ndarray) -> Value:
        return self._record.at(self._records.offset(table))

    def vector(self, table: np.ndarray) -> Value:
        """The entries of `table` in these lanes, as they are stored."""
        stride = self.stride(table)
        if stride is None:
            return self._entries(table).load(stored(table.dtype), self.width)
        start = self.entry(table, 0).cast("trunc", "i32")
        return start.splat(self.width) + self.iota * stride

    def entry(self, index: np.ndarray | Value, lane: Value | int) -> Value:
        """One lane of an index table or vector, as i64."""
        if isinstance(index, Value):
            pointer = self.spill(index)
        elif (stride := self.stride(index)) is not None:
            if isinstance(lane, int):
                return self.first * stride + (int(index[0]) + lane * stride)
            return (self.first + lane) * stride + int(index[0])
        else:
            pointer = self._entries(index)
        return pointer.at(lane, "i32").load("i32").long()

    def entry_ahead(self, table: np.ndarray, lane: Value | int) -> Value:
        """As `entry`, in a later block. It has no meaning past the last lane."""
        if (stride := self.stride(table)) is not None:
            return self.entry(table, lane) + BLOCKS_AHEAD * self.width * stride
        later = self._record.at(self._step * BLOCKS_AHEAD).at(self._records.offset(table))
        return later.at(lane, "i32").load("i32").long()

    def spill(self, vector: Value) -> Value:
        """A pointer to a copy of `vector`. The first call for it must not be in a branch."""
        if vector.name not in self._spills:
            self._spills[vector.name] = self.copy(vector)
        return self._spills[vector.name]

    def copy(self, vector: Value) -> Value:
        pointer = self.code.allocate(vector.scalar, vector.width)
        pointer.store(vector)
        return pointer

    def put_each(
        self, view: View, indices: Value, offset: Value | int, values: Value, first: Value | int,
        exclusive: bool,
    ) -> None:  # fmt: skip
        """Slowly, from lane `first` on, dropping what is out of range."""
        places = (self.copy(indices), offset, self.copy(values), first, values.width)
        self.code.call(f"put_column_{values.scalar}", *view, exclusive, *places)

    def put_pieces(self, view: View, start: Value, row: dict[int, Value], exclusive: bool) -> None:
        """One row, from pieces by their offsets."""

        def inside() -> None:
            for first, piece in row.items():
                view.put(start, first, piece, exclusive)

        def at_edge() -> None:
            for first, piece in row.items():
                places = self.code.integers(range(piece.width))
                self.put_each(view, places, start + first, piece, 0, exclusive)

        length = sum(piece.width for piece in row.values())
        self.code.rarely(view.overhangs(start, length), at_edge, inside)

    def strays(self, *steps: tuple[np.ndarray, int]) -> Value:
        """Whether in any of these tables an index is not so much more than the one before it."""
        flags = [
            (np.diff(self._records.by_block(table).astype(np.int64)) != step).any(axis=1)
            for table, step in steps
            if self.stride(table) != step
        ]
        if not flags:
            return self.code.constant(0, "i1")
        offset = self._records.offset_of_flags(reduce(np.logical_or, flags))
        return from_memory(self._record.at(offset).load("i8"))


def row_bounds(buffer: Buffer, offset: int, length: int) -> tuple[int, int]:
    """The least and the greatest int32 index at which a row is wholly inside its buffer."""
    return max(-offset, -(2**31)), min(buffer.size - length - offset, 2**31 - 1)


def any_outside(indices: Value, least: int, most: int) -> Value:
    return ((indices < least) | (indices > most)).any()
