"""Gives one colour to columns that share no row, so that one sweep finds them all."""

import numpy as np

from simjac._engine import tuning
from simjac._engine.passes.sweep.sets import Csr


def colours(table: Csr) -> np.ndarray:
    """The colour of each column, or -1 for one with no entry."""
    used = np.flatnonzero(np.bincount(table.indices, minlength=table.shape[1]))
    least = int(np.diff(table.indptr).max(initial=0))
    found = np.full(table.shape[1], -1, np.int32)
    found[used] = np.arange(len(used))
    if least >= tuning.UNCOLOURED_DENSITY * len(used):
        return found
    # Round a periodic band, the greedy method can need twice the colours that equal runs do.
    runs = len(used) // least
    starts = np.arange(runs + 1) * len(used) // runs
    found[used] -= starts[:-1].repeat(np.diff(starts))
    if _is_proper(table, found):
        return found
    found[used] = _greedy(table[:, used].tocsc(), least)
    return found


def _is_proper(table: Csr, found: np.ndarray) -> bool:
    parts = table.data.copy(), found[table.indices], table.indptr.copy()
    merged = type(table)(parts, shape=(table.shape[0], int(found.max()) + 1))
    merged.sum_duplicates()
    return merged.nnz == table.nnz


def _greedy(by_columns: Csr, least: int) -> np.ndarray:
    """Each column in turn takes the first colour that none of its rows has."""
    taken = np.zeros((by_columns.shape[0], least // 64 + 1), "<u8")  # a bit for each colour
    found, starts = [], by_columns.indptr.tolist()
    for start, end in zip(starts, starts[1:]):
        rows = by_columns.indices[start:end]
        near = int.from_bytes(np.bitwise_or.reduce(taken.take(rows, 0)).tobytes(), "little")
        colour = (~near & (near + 1)).bit_length() - 1
        if colour == 64 * taken.shape[1]:
            taken = np.pad(taken, ((0, 0), (0, taken.shape[1] // 2 + 1)))
        taken[rows, colour // 64] |= np.uint64(1 << colour % 64)
        found.append(colour)
    return np.array(found)
