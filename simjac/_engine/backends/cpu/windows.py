"""Finds the stretch of an output that each part of the lanes adds to.

A private copy need hold no more than that. Where the lanes are sorted, as pairs mostly are, all the
copies together are then little larger than the output.
"""

from collections.abc import Sequence

import numpy as np

from simjac._engine.backends.cpu.runs import Layout
from simjac._engine.ir.nodes import Buffer


def cuts(size: int, parts: int) -> np.ndarray:
    return np.arange(parts + 1) * size // parts


class Windows:
    """For loops whose blocks are cut into `most` parts, a power of 2, or into fewer."""

    def __init__(self, buffer: Buffer, layouts: Sequence[Layout], most: int) -> None:
        self._size = buffer.size
        self._begins, self._ends = np.full(most, buffer.size), np.zeros(most, np.int64)
        for layout in layouts:
            if buffer in layout.sums:
                self._widen(slice(None), min(layout.sums[buffer]), max(layout.sums[buffer]) + 1)
            firsts = cuts(layout.blocks, most) * layout.width
            busy = np.flatnonzero(np.diff(firsts))
            for run in (run for run in layout.runs if run.buffer is buffer):
                if run.table is None or run.exceptions is not None:
                    self._widen(slice(None), 0, buffer.size)
                    continue
                starts, reach = run.starts(), layout.reach(run)
                ends = np.maximum.reduceat(starts, firsts[busy]) + reach
                starts[starts <= -reach] = buffer.size
                self._widen(busy, np.minimum.reduceat(starts, firsts[busy]), ends)

    def _widen(self, parts: slice | np.ndarray, begins: object, ends: object) -> None:
        self._begins[parts] = np.minimum(self._begins[parts], np.asarray(begins))
        self._ends[parts] = np.maximum(self._ends[parts], np.asarray(ends))

    def spans(self, parts: int) -> np.ndarray:
        """(begin, end) for each part but the first, which adds into the output itself."""
        begins = self._begins.reshape(parts, -1).min(axis=1).clip(0, self._size)
        ends = self._ends.reshape(parts, -1).max(axis=1).clip(begins, self._size)
        return np.stack([begins, ends], axis=1)[1:]
