"""Finds the runs that need not add, and so the parts of an output that need no filling."""

from collections.abc import Sequence

import numpy as np

from simjac._engine.backends.cpu.runs import Layout, Run
from simjac._engine.ir.nodes import Buffer

# With more writes than this to each position, hardly any is written once.
_CROWDED = 3
# Filling a span costs about as much as filling this many more entries.
_SPAN_COST = 16


def mark_exclusive(buffer: Buffer, layouts: Sequence[Layout]) -> np.ndarray:
    """Marks the exclusive runs into `buffer`, and returns sorted (begin, end) spans to fill.

    It sorts one key for each lane of each run, and never visits single entries.
    """
    everything = np.array([[0, buffer.size]])
    runs = [run for layout in layouts for run in layout.runs if run.buffer is buffer]
    tables = [run.table for run in runs if run.table is not None]
    if not runs or len(tables) < len(runs):
        return everything
    if sum(len(table) * run.width for table, run in zip(tables, runs)) > _CROWDED * buffer.size:
        return everything

    sums = [at for layout in layouts for at in layout.sums.get(buffer, ())]
    begins, ends, owners = _intervals(runs, np.array(sums, np.int64), buffer.size)
    # Several columns are always added, because they are padded with zeros.
    shared = np.array([*(run.step == 0 or (run.step == 1 and run.width > 1) for run in runs), True])
    shared[owners[:-1][ends[:-1] > begins[1:]]] = True
    shared[owners[1:][np.maximum.accumulate(ends)[:-1] > begins[1:]]] = True
    for run, is_shared in zip(runs, shared):
        run.exclusive = not is_shared

    written = ~shared[owners]
    gap_begins, gap_ends = np.r_[0, ends[written]], np.r_[begins[written], buffer.size]
    gaps = gap_begins < gap_ends
    spans = np.stack([gap_begins[gaps], gap_ends[gaps]], axis=1)
    cost = (spans[:, 1] - spans[:, 0]).sum() + _SPAN_COST * len(spans)
    return spans if cost < buffer.size else everything


def _intervals(runs: list[Run], sums: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """(begin, end, run number) of every write, by begin. Sums have the number after the last."""
    # The low half of a key is twice the run's number, plus 1 if it is for a single position.
    parts = [sums << 32 | 2 * len(runs) + 1]
    for number, run in enumerate(runs):
        starts = run.starts()
        whole = (starts >= 0) & (starts <= size - run.width)
        parts.append(starts[whole] << 32 | 2 * number)
        rest = starts[~whole]
        singles = (rest[(rest > -run.width) & (rest < size), None] + np.arange(run.width)).ravel()
        if run.exceptions is not None:
            singles = np.append(singles, run.exceptions)
        parts.append(singles[(singles >= 0) & (singles < size)] << 32 | 2 * number + 1)
    keys = np.concatenate(parts)
    del parts
    keys.sort()
    kinds, begins = keys.astype(np.int32), (keys >> 32).astype(np.int32)
    widths = np.ones(2 * len(runs) + 2, np.int32)
    widths[:-2:2] = [run.width for run in runs]
    return begins, begins + widths[kinds], kinds >> 1
