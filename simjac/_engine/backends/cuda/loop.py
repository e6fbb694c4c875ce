"""Writes one loop of a kernel as a device function, with one thread to a lane.

A lane's values lie side by side in memory, but a store is quick only if neighbouring *threads*
write side by side. So a warp puts its values and their positions in a tile of shared memory, one
row to a lane, and its threads then write the tile out in the order in which it lies.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence, Set
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from simjac._engine.backends import precision
from simjac._engine.backends.cuda.scatter import Scatter
from simjac._engine.backends.cuda.stores import Run, Terms
from simjac._engine.backends.cuda.thread import BLOCK, WARP, Thread, blocks_for, divided
from simjac._engine.backends.llvm.ir import SCALARS, Value, stored
from simjac._engine.backends.llvm.memory import clamp, from_memory, plus, to_memory
from simjac._engine.backends.llvm.ops import Operations
from simjac._engine.backends.llvm.order import Sink, evaluation_order
from simjac._engine.ir.kernel import Kernel, Loop
from simjac._engine.ir.nodes import DROP, Node

# A thread's share of the tile: 15 float64 or 23 float32 with their positions, and 23 KiB a block.
_ROW_BYTES = 184
_SAMPLES = 7
_LONG = 3000  # nodes, which are too many for the registers


class _Column(NamedTuple):
    run: Run
    offset: int
    terms: Terms

    @property
    def nodes(self) -> Terms:
        return (*self.terms, self.run.index) if isinstance(self.run.index, Node) else self.terms

    @property
    def entry_bytes(self) -> int:
        """In the tile."""
        return np.dtype(self.run.target.dtype).itemsize + 4


def _chains(runs: Sequence[Run], lane: int) -> list[list[Run]]:
    """Runs that follow each other in memory, in this lane."""

    def start(run: Run) -> int:
        return run.offset + (0 if isinstance(run.index, Node) else int(run.index[lane]))

    chains: list[list[Run]] = []
    for run in sorted(runs, key=start):
        if not chains or start(chains[-1][-1]) + len(chains[-1][-1].values) != start(run):
            chains.append([])
        chains[-1].append(run)
    return chains


def _tiles(runs: Sequence[Run], lanes: int) -> Iterator[list[_Column]]:
    """The columns that are written together. They have one target."""
    groups = defaultdict(list)
    for run in runs:
        traced = run.index if isinstance(run.index, Node) else None
        groups[run.target, traced].append(run)
    # A lane at a boundary may have its entries in another order.
    samples = np.random.default_rng(0).integers(lanes, size=_SAMPLES).tolist()
    for own in groups.values():
        for chain in min((_chains(own, k) for k in samples), key=len):
            columns = [
                _Column(run, offset, terms)
                for run in chain
                for offset, terms in enumerate(run.values, run.offset)
            ]
            widest = min(_ROW_BYTES // columns[0].entry_bytes, WARP) - 1 | 1
            count = -(-len(columns) // widest)
            for begin, end in itertools.pairwise(
                len(columns) * k // count for k in range(count + 1)
            ):
                yield columns[begin:end]


class _Writer:
    def __init__(
        self, thread: Thread, loop: Loop, strict: Set[Node], wide: Set[Node], row_bytes: int
    ) -> None:
        self._thread, self._threads = thread, blocks_for(loop.lanes) * BLOCK
        self._operations, self._wide = Operations(loop.nodes, strict), wide
        self._is_long = len(loop.nodes) > _LONG
        self._values: dict[Node, Value] = {}
        self._done: set[Node] = set()
        self._puts = zip(itertools.repeat(loop), itertools.count())
        self._bounds: dict[Node, tuple[int, int]] = {}
        # Threads past the last lane repeat it, so that whole warps meet, and store nothing.
        self._is_live = thread.number.compare("ult", loop.lanes)
        self._lane = thread.number.intrinsic("umin", loop.lanes - 1)
        warp, self._member = divided(thread.in_block, WARP)
        if row_bytes:
            self._tile = thread.shared(row_bytes * BLOCK).at(warp * (row_bytes * WARP))

    def _evaluate(self, sinks: Sequence[Sink]) -> None:
        for item in evaluation_order(sinks, self._done):
            if isinstance(item, Sink):
                item.write()
            else:
                self._values[item] = self._value(item)

    def _value(self, node: Node) -> Value:
        if node.op == "const":
            return self._thread.constant(node.data, SCALARS[node.dtype.name])
        if node.op == "table":
            return from_memory(self._thread.entry(node.data, self._lane))
        if node.op == "load":
            return from_memory(self._load(node))
        return self._operations.write(node, [self._read(a, node in self._wide) for a in node.args])

    def _read(self, node: Node, is_wide: bool = False) -> Value:
        value = self._values[node]
        if node.dtype != np.float32 or is_wide == (node in self._wide):
            return value
        return value.cast("fpext", "double") if is_wide else value.cast("fptrunc", "float")

    def _load(self, node: Node) -> Value:
        (buffer, offset), (index,), thread = node.data, node.args, self._thread
        if index.op == "const":
            return thread.read(buffer, min(max(int(index.data) + offset, 0), buffer.size - 1))
        if index.op == "table":
            if index not in self._bounds:
                self._bounds[index] = int(index.data.min()), int(index.data.max())
            (least, most), at = self._bounds[index], thread.entry(index.data, self._lane)
            if least + offset >= 0 and most + offset < buffer.size:
                return thread.read(buffer, at, offset)
        else:
            at = self._values[index]
        clamped = clamp(at.long() + offset, buffer.size)
        return thread.read(buffer, clamped)

    def _entry(self, column: _Column) -> tuple[Value, Value]:
        """(position, value) in this lane. A sum that wraps round is negative, and is dropped."""
        value = reduce(plus, [to_memory(self._read(node)) for node in column.terms])
        index, thread = column.run.index, self._thread
        at = self._values[index] if isinstance(index, Node) else thread.entry(index, self._lane)
        at = self._is_live.select(at, DROP)
        if column.run.merged > 1:
            at, value = self._merged(at, value, column.run.merged)
        if column.offset < 0:
            at = at.intrinsic("smax", -1)
        return at + column.offset, value

    def _merged(self, at: Value, value: Value, most: int) -> tuple[Value, Value]:
        """Of neighbours with one index, `most` at most, the first gets the sum. The rest drop."""
        thread, member = self._thread, self._member
        for step in (2**k for k in range((most - 1).bit_length())):
            other = member + step
            is_same = (other < WARP) & thread.of_member(at, other).compare("eq", at)
            value = is_same.select(plus(value, thread.of_member(value, other)), value)
        follows = (member > 0) & thread.of_member(at, member - 1).compare("eq", at)
        return follows.select(DROP, at), value

    def _put(self, run: Run, position: Value, value: Value) -> None:
        if isinstance(run.target, Scatter):
            run.target.put(self._thread, self._threads, next(self._puts), position, value)
        else:
            self._thread.write(run.target, position, value)

    def shows_any(self, signs: Collection[precision.Sign]) -> Value:
        self._evaluate([Sink([sign.value], list) for sign in signs])
        return reduce(operator.or_, (sign.shows(abs(self._values[sign.value])) for sign in signs))

    def write_all(self, tiles: Sequence[Sequence[_Column]]) -> None:
        for columns in tiles:
            self._write(columns)

    def _write(self, columns: Sequence[_Column]) -> None:
        thread, member, first = self._thread, self._member, columns[0]
        run, scalar = first.run, stored(first.run.target.dtype)
        if len(columns) == 1:
            return self._evaluate([Sink(first.nodes, lambda: self._put(run, *self._entry(first)))])

        # With rows of odd length, the threads of a warp write to different banks.
        width = len(columns) | 1
        positions, values = self._tile, self._tile.at(width * WARP, "i32")
        own_positions, own_values = (
            positions.at(member * width, "i32"),
            values.at(member * width, scalar),
        )

        def keep(k: int) -> None:
            position, value = (
                self._entry(columns[k]) if k < len(columns) else (member.like(-1), None)
            )
            own_positions.at(k, "i32").store(position)
            own_values.at(k, scalar).store(value or thread.constant(0, scalar))

        self._evaluate([Sink(own.nodes, partial(keep, k)) for k, own in enumerate(columns)])
        if width > len(columns):
            keep(len(columns))
        thread.wait_for_warp()
        entry = lambda k: (positions.at(k, "i32").load("i32"), values.at(k, scalar).load(scalar))
        if isinstance(run.target, Scatter):
            for k in range(0, width * WARP, WARP):
                self._put(run, *entry(member + k))
        else:
            # Written out, these would take LLVM time in the square of their number. The driver
            # unrolls them if it knows the start, which makes a long kernel spill twice as much.
            start = member.long() if self._is_long else thread.constant(0, "i64")
            with thread.count(start, width * WARP, WARP) as at:
                self._put(run, *entry(at if self._is_long else at + member.long()))
        thread.wait_for_warp()


def write_loop(thread: Thread, kernel: Kernel, loop: Loop, runs: Sequence[Run]) -> None:
    """A warp holds its float32 partials in float64 only if one of its lanes may need that."""
    last_node = lambda columns: max(node.serial for column in columns for node in column.nodes)
    tiles = sorted(_tiles(runs, loop.lanes), key=last_node)
    sizes = [(len(own) | 1) * own[0].entry_bytes for own in tiles if len(own) > 1]
    strict = kernel.strict_in(loop)
    writer = partial(_Writer, thread, loop, strict, row_bytes=max(sizes, default=0))
    narrow, wide = writer(frozenset()), precision.wide(loop)
    if not wide:
        return narrow.write_all(tiles)
    is_needed = thread.any_in_warp(narrow.shows_any(precision.signs(loop)))
    thread.rarely(is_needed, lambda: writer(wide).write_all(tiles), lambda: narrow.write_all(tiles))
