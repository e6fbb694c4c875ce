"""Shares out blocks of lanes that add into large outputs, with no copies and no repeated work.

Each output is cut into BINS equal bins, and the bins into slabs with equal work. A task runs the
blocks that write only to its slab and the next, so all the even tasks can run together, and then
all the odd ones. The blocks that reach further run last, on one thread.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simjac._engine.emit.native.runs import Layout, Run
from simjac._engine.graph.nodes import Buffer

BINS = 64
_COUNTS = (4, 8, 16)
# Finer slabs help only with many cores, and the blocks that they leave over hurt with any.
_SERIAL_WEIGHT = 3
_ONE, _TWO = np.uint64(1), np.uint64(2)
_FIRST_QUARTER, _LAST_QUARTER = np.uint64(0xFFFF), np.uint64(0xFFFF << 48)


class Blocks(NamedTuple):
    """Consecutive blocks of lanes, of the loop with this number."""

    loop: int
    begin: int
    end: int


class Fill(NamedTuple):
    bin: int


Task = list[Blocks | Fill]


def bin_size(buffer: Buffer) -> int:
    return -(-buffer.size // BINS)


class Slabs:
    """The best division for `buffers`, in at most `most` slabs. `costs` are those of a block.

    `time` is the cost along the critical path, with a penalty for what runs on one thread.
    """

    def __init__(
        self,
        layouts: Sequence[Layout],
        costs: Sequence[float],
        buffers: Collection[Buffer],
        most: int,
    ) -> None:
        self._starts = np.cumsum([0, *(layout.blocks for layout in layouts)])
        self._costs = np.repeat(costs, np.diff(self._starts))
        self._touched = np.concatenate([_bins_touched(layout, buffers) for layout in layouts])
        self._count = min((count for count in _COUNTS if count <= most), key=self._time)
        self.time = self._time(self._count)

    def _tasks(self, count: int) -> np.ndarray:
        """The task of each block, or `count` if it fits none."""
        touched = self._touched
        lowest = np.log2(np.maximum(touched & ~touched + _ONE, _ONE)).astype(int)
        # On a periodic domain, a block that writes to both ends starts at the far one.
        wraps = (touched & _FIRST_QUARTER != 0) & (touched & _LAST_QUARTER != 0)
        work = np.cumsum(np.bincount(np.where(wraps, BINS - 1, lowest), self._costs, BINS))
        shares = np.arange(1, count) * work[-1] / count
        cuts = [0, *(np.abs(work - shares[:, None]).argmin(axis=1) + 1).tolist(), BINS]
        slabs = [(1 << end) - (1 << begin) for begin, end in zip(cuts, cuts[1:])]
        tasks = np.full(len(touched), count)
        for task, (own, following) in enumerate(zip(slabs, slabs[1:] + slabs[:1])):
            fits = touched & ~np.uint64(own | following) == 0
            tasks[fits & (touched & np.uint64(own) != 0)] = task
        # Blocks that write to none of the buffers may go anywhere.
        free = np.flatnonzero(touched == 0)
        tasks[free] = np.arange(len(free)) * count // max(len(free), 1)
        return tasks

    def _time(self, count: int) -> float:
        work = np.bincount(self._tasks(count), self._costs, count + 1)
        return float(work[:count:2].max() + work[1:count:2].max() + _SERIAL_WEIGHT * work[count])

    def phases(self) -> list[list[Task]]:
        tasks, unfilled, count = self._tasks(self._count), set(range(BINS)), self._count
        phases = [
            [list(self._steps(np.flatnonzero(tasks == task), unfilled)) for task in phase]
            for phase in (range(0, count, 2), range(1, count, 2), [count])
        ]
        for number in sorted(unfilled):
            phases[0][number * len(phases[0]) // BINS].append(Fill(number))
        return phases

    def _steps(self, blocks: np.ndarray, unfilled: set[int]) -> Iterator[Blocks | Fill]:
        """Each bin is filled just before its first use. That brings it into the cache in order,
        which is quicker than leaving it to the scattered stores."""
        reached = np.bitwise_or.accumulate(self._touched[blocks])
        begins = np.flatnonzero(
            (np.diff(blocks, prepend=-2) != 1)
            | (reached != np.append(np.uint64(0), reached[:-1]))
            | np.isin(blocks, self._starts)
        )
        loops = np.searchsorted(self._starts, blocks[begins], side="right") - 1
        firsts, lengths = blocks[begins] - self._starts[loops], np.diff(begins, append=len(blocks))
        known = 0
        for loop, first, length, bins in zip(
            *(column.tolist() for column in (loops, firsts, lengths, reached[begins]))
        ):
            if bins != known:
                needed = [number for number in sorted(unfilled) if bins >> number & 1]
                unfilled.difference_update(needed)
                yield from map(Fill, needed)
                known = bins
            yield Blocks(loop, first, first + length)


def _bins_touched(layout: Layout, buffers: Collection[Buffer]) -> np.ndarray:
    """For each block of lanes, a bit for each bin that it may write to."""
    lanes = np.zeros(layout.loop.lanes, np.uint64)
    for run in layout.runs:
        if run.buffer in buffers:
            starts = run.starts()
            lanes |= _bins(run.buffer, starts, _reach(run, layout))
            if run.exceptions is not None:
                singles = _bins(run.buffer, run.exceptions.astype(np.int64), 1)
                lanes[starts < 0] |= np.bitwise_or.reduce(singles, axis=1)
    for buffer, sums in layout.sums.items():
        if buffer in buffers:
            lanes |= np.bitwise_or.reduce(_bins(buffer, np.array(list(sums)), 1))
    return np.bitwise_or.reduceat(lanes, np.arange(0, len(lanes), layout.width))


def _reach(run: Run, layout: Layout) -> int:
    """Several columns are added as two whole vectors, padded with zeros."""
    return layout.width + 1 if run.step and run.width > 1 else run.width


def _bins(buffer: Buffer, starts: np.ndarray, length: int) -> np.ndarray:
    first, last = (
        (at.clip(0, buffer.size - 1) // bin_size(buffer)).view(np.uint64)
        for at in (starts, starts + (length - 1))
    )
    inside = (starts > -length) & (starts < buffer.size)
    return ((_TWO << last) - (_ONE << first)) * inside
