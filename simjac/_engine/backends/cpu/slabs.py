"""Shares out blocks of lanes that add into large outputs, with no copies and no repeated work.

Consecutive `bins` are joined into slabs with equal work. A task runs the blocks that write only to
its slab and the next, so all the even tasks can run together, and then all the odd ones. The
blocks that reach further run last, on one thread.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simjac._engine.backends.cpu.bins import BINS, Bins
from simjac._engine.backends.cpu.runs import Layout
from simjac._engine.ir.nodes import Buffer

_COUNTS = (4, 8, 16, 32)
# Finer slabs help only with many cores, and the blocks that they leave over hurt with any.
_SERIAL_WEIGHT = 3
_FIRST_QUARTER, _LAST_QUARTER = np.uint64(0xFFFF), np.uint64(0xFFFF << 48)


class Blocks(NamedTuple):
    """Consecutive blocks of lanes, of the loop with this number."""

    loop: int
    begin: int
    end: int


class Fill(NamedTuple):
    buffer: Buffer
    spans: np.ndarray


Task = list[Blocks | Fill]


class Slabs:
    """The best division for `buffers`, in at most `most` slabs. `costs` are those of a block.

    `time` is the cost along the critical path.
    """

    def __init__(
        self,
        layouts: Sequence[Layout],
        costs: Sequence[float],
        buffers: Sequence[Buffer],
        most: int,
    ) -> None:
        self._starts = np.cumsum([0, *(layout.blocks for layout in layouts)])
        self._costs = np.repeat(costs, np.diff(self._starts))
        self._bins = Bins(layouts, buffers)
        self._touched = np.concatenate([self._bins.touched(layout) for layout in layouts])
        times = {count: self._times(count) for count in _COUNTS if count <= most}
        self._count = min(times, key=lambda count: np.dot(times[count], (1, _SERIAL_WEIGHT)))
        self.time = sum(times[self._count])

    def _tasks(self, count: int) -> np.ndarray:
        """The task of each block, or `count` if it fits none."""
        touched = self._touched
        lowest = np.log2(np.maximum(touched & -touched, 1)).astype(int)
        # On a periodic domain, a block that writes to both ends starts at the far one.
        wraps = (touched & _FIRST_QUARTER != 0) & (touched & _LAST_QUARTER != 0)
        work = np.cumsum(np.bincount(np.where(wraps, BINS - 1, lowest), self._costs, BINS))
        shares = np.arange(1, count) * work[-1] / count
        cuts = [0, *(np.abs(work - shares[:, None]).argmin(axis=1) + 1).tolist(), BINS]
        slabs = list(map(_bits, cuts, cuts[1:]))
        tasks = np.full(len(touched), count)
        for task, (own, following) in enumerate(zip(slabs, slabs[1:] + slabs[:1])):
            fits = touched & ~np.uint64(own | following) == 0
            tasks[fits & (touched & np.uint64(own) != 0)] = task
        # Blocks that write to none of the buffers may go anywhere.
        free = np.flatnonzero(touched == 0)
        tasks[free] = np.arange(len(free)) * count // max(len(free), 1)
        return tasks

    def _times(self, count: int) -> tuple[float, float]:
        """Of the two phases whose tasks run together, and of the last."""
        work = np.bincount(self._tasks(count), self._costs, count + 1)
        return work[:count:2].max() + work[1:count:2].max(), work[count]

    def phases(self) -> list[list[Task]]:
        tasks, count, filled = self._tasks(self._count), self._count, 0
        phases: list[list[Task]] = []
        # The odd tasks go backwards, to start with what is still in the cache.
        for phase in (range(0, count, 2), range(count - 1, 0, -2), [count]):
            phases.append([])
            for task in phase:
                blocks = np.flatnonzero(tasks == task)
                phases[-1].append(list(self._steps(blocks, filled)))
                filled |= int(np.bitwise_or.reduce(self._touched[blocks]))
        share = BINS // len(phases[0])
        for number, steps in enumerate(phases[0]):
            steps += self._fills(_bits(number * share, (number + 1) * share) & ~filled)
        return phases

    def _fills(self, bins: int) -> list[Fill]:
        return [Fill(*pair) for pair in self._bins.spans(bins) if len(pair[1])] if bins else []

    def _steps(self, blocks: np.ndarray, filled: int) -> Iterator[Blocks | Fill]:
        """Each bin is filled just before its first use, so that it is still in the cache."""
        reached = np.bitwise_or.accumulate(self._touched[blocks])
        begins = np.flatnonzero(
            (np.diff(blocks, prepend=-2) != 1)
            | (reached != np.append(np.uint64(0), reached[:-1]))
            | np.isin(blocks, self._starts)
        )
        loops = np.searchsorted(self._starts, blocks[begins], side="right") - 1
        firsts, lengths = blocks[begins] - self._starts[loops], np.diff(begins, append=len(blocks))
        for loop, first, length, bins in zip(
            *(column.tolist() for column in (loops, firsts, lengths, reached[begins]))
        ):
            yield from self._fills(bins & ~filled)
            filled |= bins
            yield Blocks(loop, first, first + length)


def _bits(begin: int, end: int) -> int:
    return (1 << end) - (1 << begin)
