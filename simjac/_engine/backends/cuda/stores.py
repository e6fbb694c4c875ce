"""Decides where each lane's values go, so that no two threads write one place.

An output is cut into rows, as long as its stores allow. A *piece* is one row from each lane of a
loop. If no other row meets any of them, it is written straight to the output. Otherwise its rows
are staged, sorted by their place in the output, and `sums` adds them up.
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
from simjac._engine.ir.kernel import Kernel, Loop
from simjac._engine.ir.nodes import DROP, INDEX, Buffer, Node

# If a larger share of an output is never written, it is filled whole and not by a list of rows.
_MOST_LISTED = 1 / 4

Terms = tuple[Node, ...]


class Run(NamedTuple):
    """Each lane puts the sum of `values[k]` at `index + offset + k` of its target.

    A run that `is_summed` is first added up over each warp, and its index has an entry for each.
    """

    loop: Loop
    target: Buffer | Scatter
    index: np.ndarray | Node  # type: ignore[assignment]
    offset: int
    values: Sequence[Terms]
    is_summed: bool = False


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


def arrange(kernel: Kernel) -> Stores:
    stores, runs = Stores(), defaultdict(list)
    for loop in kernel.loops:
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
    zeros = np.zeros(-(-loop.lanes // WARP), INDEX)
    for (buffer, node), group in groups.items():
        where = zeros if node is None else node.data if node.op == "table" else node
        for _, own in itertools.groupby(enumerate(sorted(group)), lambda pair: pair[1] - pair[0]):
            offsets = [offset for _, offset in own]
            values = [group[offset] for offset in offsets]
            yield Run(loop, buffer, where, offsets[0], values, node is None and loop.lanes > 1)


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


def _sorted_rows(pieces: Sequence[Run], unit: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the output that the pieces write, rising, and which of all their lanes does."""
    parts, first = [], 0
    for piece in pieces:
        starts = _starts(piece)
        lanes = np.flatnonzero((starts >= 0) & (starts < size))
        parts.append(starts[lanes] // unit << 32 | lanes + first)
        first += len(starts)
    keys = np.concatenate(parts)
    del parts
    keys.sort()
    return (keys >> 32).astype(INDEX), keys.astype(INDEX)


def _place(stores: Stores, buffer: Buffer, zero: float | None, runs: Sequence[Run]) -> None:
    unit = _unit(buffer.size, runs)
    pieces = [
        run._replace(offset=run.offset + k, values=run.values[k : k + unit])
        for run in runs
        for k in range(0, len(run.values), unit)
    ]
    lengths = np.array([np.size(piece.index) for piece in pieces])  # type: ignore[arg-type]
    check_size(int(lengths.sum()))
    firsts = np.cumsum(lengths) - lengths
    rows, writers = _sorted_rows(pieces, unit, buffer.size)

    repeats = rows[1:] == rows[:-1]
    meets = np.zeros(lengths.sum(), bool)
    meets[writers[1:][repeats]] = meets[writers[:-1][repeats]] = True
    is_staged = np.logical_or.reduceat(meets, firsts)
    staged = np.repeat(is_staged, lengths)[writers]
    count = int(np.count_nonzero(staged))
    check_size(count * unit)
    staging = Buffer(count * unit, buffer.dtype)
    slots = np.full(len(meets) if count else 0, DROP, INDEX)
    slots[writers[staged]] = np.arange(0, staging.size, unit, dtype=INDEX)
    for piece, first, length, is_own_staged in zip(pieces, firsts, lengths, is_staged):
        if is_own_staged:
            piece = piece._replace(target=staging, index=slots[first : first + length], offset=0)
        stores.runs[piece.loop].append(piece)
    if count:
        targets, counts = np.unique(rows[staged], return_counts=True)
        for level, tasks in enumerate(sums.levels(staging, counts, buffer, targets, unit)):
            stores.after[level] += tasks

    height = buffer.size // unit
    missing = height - (len(rows) - np.count_nonzero(repeats))
    if zero is not None and missing > _MOST_LISTED * height:
        stores.before.append(sums.fill(buffer, zero))
    elif zero is not None and missing:
        is_missing = np.ones(height, bool)
        is_missing[rows] = False
        listed = np.flatnonzero(is_missing).astype(INDEX)
        stores.after[0].append(sums.fill(buffer, zero, unit, listed))
