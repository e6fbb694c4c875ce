"""One vector of lanes inside a loop: its values so far, and its way to tables and outputs."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from simjac._engine.emit.native.ir import Function, Value, stored
from simjac._engine.emit.native.runtime import plus
from simjac._engine.emit.native.tables import Words, stride_of
from simjac._engine.graph.nodes import Node

# More tables than this, with more bytes in all than this, are prefetched.
_STREAMS, _TABLE_BYTES = 8, 2**20
_BYTES_AHEAD = 256


class View(NamedTuple):
    """An output or a private copy of it, of which a task writes positions `low` to `high`."""

    pointer: Value
    low: Value
    high: Value

    def overhangs(self, start: Value, length: int) -> Value:
        """Whether a row is not wholly inside. One unsigned comparison tests both ends."""
        starts = (self.high - self.low - (length - 1)).intrinsic("smax", 0)
        return (start - self.low).compare("uge", starts)

    def put(self, start: Value, offset: int, row: Value, exclusive: bool) -> None:
        pointer = self.pointer.at(start, row.scalar).at(offset, row.scalar)
        pointer.store(row if exclusive else plus(pointer.load(row.scalar, row.width), row))


class Block:
    """Lanes `first` to `first + width`, of which the first `skip` belong to the block before."""

    first: Value
    skip: Value

    def __init__(self, code: Function, width: int, tables: Words, base: Value) -> None:
        self.code = code
        self.width = width
        self.values: dict[Node, Value] = {}
        self.never = base.compare("eq", 0)
        self._tables = tables
        self._base = base
        self._strides: dict[int, int | None] = {}
        self._streams: dict[int, np.ndarray] = {}
        self._spills: dict[str, Value] = {}

    @property
    def iota(self) -> Value:
        return self.code.integers(range(self.width))

    def constants(self, array: np.ndarray, key: Hashable = None) -> Value:
        """A pointer to `array`."""
        return self._base.at(self._tables.add(array, key), "i32")

    def stride(self, table: np.ndarray) -> int | None:
        if id(table) not in self._strides:
            self._strides[id(table)] = stride_of(table) if table.dtype == np.int32 else None
        return self._strides[id(table)]

    def _entries(self, table: np.ndarray) -> Value:
        self._streams[id(table)] = table
        return self.constants(table, id(table)).at(self.first, stored(table.dtype))

    def prefetch_tables(self) -> None:
        """Asks for later entries of the tables read so far: the processor follows only a few."""
        tables = list(self._streams.values())
        if len(tables) > _STREAMS and sum(table.nbytes for table in tables) > _TABLE_BYTES:
            for table in tables:
                self._entries(table).at(_BYTES_AHEAD).prefetch()
                self.code.split_if_long(self.never)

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

    def spill(self, vector: Value) -> Value:
        """A pointer to a copy of `vector`. The first call for it must not be in a branch."""
        if vector.name not in self._spills:
            self._spills[vector.name] = self.copy(vector)
        return self._spills[vector.name]

    def copy(self, vector: Value) -> Value:
        pointer = self.code.allocate(vector.scalar, vector.width)
        pointer.store(vector)
        return pointer

    def strays(self, indices: Value, step: int) -> Value:
        """Whether any index is not `step` more than the one before it."""
        return indices.compare("ne", indices.lane(0).splat(self.width) + self.iota * step).any()


def from_memory(vector: Value) -> Value:
    return vector.compare("ne", 0) if vector.scalar == "i8" else vector


def to_memory(vector: Value) -> Value:
    return vector.cast("zext", "i8") if vector.scalar == "i1" else vector
