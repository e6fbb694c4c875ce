"""Cuts outputs into bins, numbered so that a lane writes only to bins with nearby numbers.

A bin is a set of cells, which are short stretches of an output. It need not be contiguous: where
fields lie one after another, a lane writes to the same part of each.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from simjac._engine.backends.cpu.runs import Layout
from simjac._engine.ir.nodes import Buffer

BINS = 64
_CELLS = 1024  # in each output
_SAMPLED_LANES = 2**15


class Bins:
    """Every run into `buffers` must be static."""

    def __init__(self, layouts: Sequence[Layout], buffers: Sequence[Buffer]) -> None:
        # A row then lies in at most two cells.
        reach = max((own.reach(run) for own in layouts for run in own.runs), default=1)
        self._lengths = {buffer: max(-(-buffer.size // _CELLS), reach) for buffer in buffers}
        self._firsts = {buffer: k * _CELLS for k, buffer in enumerate(buffers)}
        self._nowhere = len(buffers) * _CELLS
        used = np.concatenate([np.arange(_CELLS) * n < b.size for b, n in self._lengths.items()])
        ranked = np.flatnonzero(used)[np.argsort(self._ranks(layouts)[used], kind="stable")]
        self._bits = np.zeros(self._nowhere + 1, np.uint64)
        self._bits[ranked] = 1 << (np.arange(len(ranked)) * BINS // len(ranked)).astype(np.uint64)

    def _cells(self, buffer: Buffer, positions: np.ndarray) -> np.ndarray:
        cells = positions // self._lengths[buffer] + self._firsts[buffer]
        return np.where((positions >= 0) & (positions < buffer.size), cells, self._nowhere)

    def _ranks(self, layouts: Sequence[Layout]) -> np.ndarray:
        """A lane ranks as its first cell, and a cell as the last lane that writes to it."""
        ranks = np.full(self._nowhere + 1, -1)
        for layout in layouts:
            step = 1 + layout.loop.lanes // _SAMPLED_LANES
            runs = [run for run in layout.runs if run.buffer in self._firsts]
            if cells := [self._cells(run.buffer, run.starts()[::step]) for run in runs]:
                firsts = np.min(cells, axis=0)
                for own in cells:
                    np.maximum.at(ranks, own, firsts)
        # A cell in which no row starts goes with the one before it.
        return ranks[np.maximum.accumulate(np.where(ranks < 0, 0, np.arange(len(ranks))))][:-1]

    def touched(self, layout: Layout) -> np.ndarray:
        """For each block of lanes, a bit for each bin that it may write to."""
        lanes = np.zeros(layout.loop.lanes, np.uint64)
        for run in layout.runs:
            if (buffer := run.buffer) in self._firsts:
                starts, last = run.starts(), layout.reach(run) - 1
                lanes |= self._bits[self._cells(buffer, starts)]
                # A row that hangs over the end still writes to the last cell.
                ends = np.minimum(starts + last, np.maximum(starts, buffer.size - 1))
                lanes |= self._bits[self._cells(buffer, ends)]
                if run.exceptions is not None:
                    singles = self._bits[self._cells(buffer, run.exceptions)]
                    lanes[starts < 0] |= np.bitwise_or.reduce(singles, axis=1)
        for buffer, sums in layout.sums.items():
            if buffer in self._firsts:
                lanes |= np.bitwise_or.reduce(self._bits[self._cells(buffer, np.array(list(sums)))])
        return np.bitwise_or.reduceat(lanes, np.arange(0, len(lanes), layout.width))

    def spans(self, bits: int) -> Iterator[tuple[Buffer, np.ndarray]]:
        """The (begin, end) spans of each output that make up these bins."""
        for buffer, first in self._firsts.items():
            chosen = self._bits[first : first + _CELLS] & np.uint64(bits) != 0
            edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
            yield buffer, np.minimum(edges * self._lengths[buffer], buffer.size).reshape(-1, 2)
