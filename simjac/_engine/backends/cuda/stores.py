"""Decides where each lane's values go, so that no two threads write one place.

An output is cut into rows, as long as its stores allow. A *piece* is one row from each lane of a
loop. If no other row meets any of them, it is written straight to the output. Otherwise its rows
are staged in the order of the lanes, and `sums` gathers and adds them. Neighbours in a warp that
write the same row first add their values, and count as one.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from simjac._engine.backends.cuda import sums
from simjac._engine.backends.cuda.scatter import Scatter
from simjac._engine.backends.cuda.thread import WARP, Task, Unfit
from simjac._engine.backends.owners import by_owner, sorted_by_place
from simjac._engine.ir.kernel import Kernel, Loop
from simjac._engine.ir.nodes import DROP, INDEX, Buffer, Node

# If a larger share of an output is never written, it is filled whole and not by a list of rows.
_MOST_LISTED = 1 / 4
_MOST_LEADERS = 1 / 2  # of the lanes, for merging to pay
# To scatter one short row costs as much as these many operations, or loads.
_ROW_OPERATIONS, _ROW_LOADS = 300, 30

Terms = tuple[Node, ...]


class Run(NamedTuple):
    """Each lane puts the sum of `values[k]` at `index + offset + k` of its target.

    If `merged` passes 1, neighbours in a warp with the same index add their values first, and it
    is the most of those that there are.
    """

    loop: Loop
    target: Buffer | Scatter
    index: np.ndarray | Node  # type: ignore[assignment]
    offset: int
    values: Sequence[Terms]
    merged: int = 1


@dataclass
class Stores:
    """The runs of each loop, the tasks that precede the loops, and the levels that follow them."""

    runs: dict[Loop, list[Run]] = field(default_factory=lambda: defaultdict(list))
    before: list[Task] = field(default_factory=list)
    after: dict[int, list[Task]] = field(default_factory=lambda: defaultdict(list))
    scatters: list[Scatter] = field(default_factory=list)


def check_size(entries: int) -> None:
    if entries >= 2**31:
        raise Unfit(
            f"A kernel needs a working array of {entries:,} entries, and backend='cuda' can index "
            f"{2**31 - 1:,}. Differentiate the function in pieces, or use backend='xla'."
        )


def _in_order(loop: Loop) -> list[Loop]:
    loads = sum(node.op == "load" for node in loop.nodes)
    again = len(loop.nodes) / _ROW_OPERATIONS + loads / _ROW_LOADS
    return by_owner(sorted_by_place(loop), again, near=0)


def arrange(kernel: Kernel) -> Stores:
    stores, runs = Stores(), defaultdict(list)
    for loop in itertools.chain(*map(_in_order, kernel.loops)):
        for run in _runs(loop):
            runs[run.target].append(run)
    for buffer, fill in zip(kernel.outputs, kernel.fills):
        static = [run for run in runs[buffer] if not isinstance(run.index, Node)]
        traced = [run for run in runs[buffer] if isinstance(run.index, Node)]
        zero = None if buffer in kernel.bases else fill
        if static:
            _place(stores, buffer, zero, static)
        if traced:
            stores.scatters.append(scatter := Scatter(buffer, None if static else zero))
            for run in traced:
                stores.runs[run.loop].append(run._replace(target=scatter))
        if not runs[buffer] and zero is not None:
            stores.before.append(sums.fill(buffer, zero))
    return stores


def _runs(loop: Loop) -> Iterator[Run]:
    groups: dict[tuple[Buffer, Node | None], dict[int, Terms]] = defaultdict(dict)
    for buffer, index, offset, value in loop.stores:
        is_fixed = index.op == "const"
        offset += int(index.data) if is_fixed else 0
        if not is_fixed or 0 <= offset < buffer.size:
            group = groups[buffer, None if is_fixed else index]
            group[offset] = (*group.get(offset, ()), value)
    # In whole warps, so that the numbers of its leaders follow a formula.
    zeros = np.broadcast_to(INDEX.type(0), loop.lanes + -loop.lanes % WARP * (loop.lanes > WARP))
    for (buffer, node), group in groups.items():
        where = zeros if node is None else node.data if node.op == "table" else node
        merged = min(loop.lanes, WARP) if node is None else _merged(where)
        for _, own in itertools.groupby(enumerate(sorted(group)), lambda pair: pair[1] - pair[0]):
            offsets = [offset for _, offset in own]
            values = [group[offset] for offset in offsets]
            yield Run(loop, buffer, where, offsets[0], values, merged)


def _leaders(index: np.ndarray) -> np.ndarray:
    """Whether each lane is the first of those that would merge."""
    found = np.append(True, index[1:] != index[:-1])
    found[::WARP] = True
    return found


def _merged(index: np.ndarray | Node) -> int:
    if isinstance(index, Node) or (leaders := _leaders(index)).mean() > _MOST_LEADERS:
        return 1
    return int(np.diff(np.flatnonzero(leaders), append=len(index)).max())


class _Writers:
    """The lanes that write by one index table: all of them, or the leaders if they merge."""

    def __init__(self, run: Run) -> None:
        assert isinstance(run.index, np.ndarray)
        self._leaders = _leaders(run.index) if run.merged > 1 else None
        self._index = run.index if self._leaders is None else run.index[self._leaders]
        self._slots: dict[int | None, np.ndarray] = {}

    def rows(self, piece: Run, size: int) -> np.ndarray:
        """Of the output, with -1 for those outside it."""
        starts = np.add(self._index, piece.offset, dtype=np.int64)
        is_kept = (starts >= 0) & (starts < size)
        return np.where(is_kept, starts // len(piece.values), -1).astype(INDEX)

    def slots(self, piece: Run, is_kept: np.ndarray) -> np.ndarray:
        """An index for each lane, that lays the kept rows end to end."""
        if (key := None if is_kept.all() else piece.offset) not in self._slots:
            ends = np.cumsum(is_kept, dtype=INDEX)
            own = np.where(is_kept, (ends - 1) * len(piece.values), INDEX.type(DROP))
            self._slots[key] = own if self._leaders is None else own[np.cumsum(self._leaders) - 1]
        return self._slots[key]


def _starts(run: Run) -> np.ndarray:
    assert isinstance(run.index, np.ndarray)
    return np.add(run.index, run.offset, dtype=np.int64)


def _unit(size: int, runs: Sequence[Run]) -> int:
    """The longest row such that every run begins and ends between rows."""
    unit = math.gcd(size, *[len(run.values) for run in runs])
    for run in runs:
        if unit > 1:
            starts = _starts(run)
            starts = starts[(starts > -len(run.values)) & (starts < size)]
            unit = int(np.gcd.reduce(np.flatnonzero(np.bincount(starts % unit)), initial=unit))
    return unit


def _place(stores: Stores, buffer: Buffer, zero: float | None, runs: Sequence[Run]) -> None:
    unit = _unit(buffer.size, runs)
    pieces = [
        run._replace(offset=run.offset + k, values=run.values[k : k + unit])
        for run in runs
        for k in range(0, len(run.values), unit)
    ]
    distinct = {id(run.index): run for run in runs}
    by_table = {table: _Writers(run) for table, run in distinct.items()}
    rows = [by_table[id(piece.index)].rows(piece, buffer.size) for piece in pieces]
    counts = np.bincount(np.concatenate(rows) + 1, minlength=buffer.size // unit + 1)[1:]
    staging, staged = Buffer(0, buffer.dtype), []
    for piece, own in zip(pieces, rows):
        if counts[kept := own[own >= 0]].max(initial=0) > 1:
            check_size(staging.size + len(kept) * unit)
            slots = by_table[id(piece.index)].slots(piece, own >= 0)
            piece = piece._replace(target=staging, index=slots, offset=staging.size)
            staging.size += len(kept) * unit
            staged.append(kept)
        stores.runs[piece.loop].append(piece)
    if staged:
        for level, tasks in enumerate(sums.levels(staging, np.concatenate(staged), buffer, unit)):
            stores.after[level] += tasks

    missing = len(counts) - np.count_nonzero(counts)
    if zero is not None and missing > _MOST_LISTED * len(counts):
        stores.before.append(sums.fill(buffer, zero))
    elif zero is not None and missing:
        listed = np.flatnonzero(counts == 0).astype(INDEX)
        stores.after[0].append(sums.fill(buffer, zero, unit, listed))
