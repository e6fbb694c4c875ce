"""Where stored entries, with any repeats and padding, lie in a canonical CSR matrix."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse

from simjac.sparse._memory import Recent, bytes_held

layouts = Recent()


class Layout:
    """The pattern of entries at (rows, cols). One whose row is out of range is padding.

    Attributes:
        slots: the place of each entry in the CSR data, and one past its end for padding. None if
            the entries are in that order already.
    """

    def __init__(self, shape: tuple[int, ...], rows: np.ndarray, cols: np.ndarray):
        m, n = self.shape = shape
        self.slots: np.ndarray | None = None
        index = np.int32 if max(m, n, len(rows)) < 2**31 else np.int64
        stored = (rows >= 0) & (rows < m) & (cols >= 0) & (cols < n)
        later = (rows[1:] > rows[:-1]) | ((rows[1:] == rows[:-1]) & (cols[1:] > cols[:-1]))
        if not (stored.all() and later.all()):
            order = np.flatnonzero(stored)
            order = order[_by_row_and_column(rows[order], cols[order], shape)]
            rows, cols = rows[order], cols[order]
            first = np.ones(len(order), bool)
            first[1:] = (rows[1:] != rows[:-1]) | (cols[1:] != cols[:-1])
            rows, cols = rows[first], cols[first]
            self.slots = np.full(len(stored), len(rows), np.intp)
            self.slots[order] = np.cumsum(first) - 1
        self.indices = cols.astype(index, copy=False)
        self.indptr = np.searchsorted(rows, np.arange(m + 1, dtype=rows.dtype)).astype(index)

    @property
    def nbytes(self) -> int:
        return bytes_held(*vars(self).values())

    def summed(self, data: np.ndarray) -> np.ndarray:
        """The CSR data, in new memory."""
        if self.slots is None:
            return np.array(data)
        total = np.zeros(len(self.indices) + 1, data.dtype)
        with np.errstate(all="ignore"):  # Padding may hold anything.
            np.add.at(total, self.slots, data)
        return total[:-1]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """The transpose of `summed`."""
        return values if self.slots is None else np.append(values, 0)[self.slots]

    @cached_property
    def leading(self) -> np.ndarray:
        """Which entries are the first at their place."""
        if self.slots is None:
            return np.ones(len(self.indices), bool)
        count = len(self.slots)
        earliest = np.full(len(self.indices) + 1, count)
        np.minimum.at(earliest, self.slots, np.arange(count))
        return earliest[self.slots] == np.arange(count)

    def matrix(self, data: np.ndarray) -> scipy.sparse.csr_array:
        """It shares no memory with anything."""
        parts = self.summed(data), self.indices.copy(), self.indptr.copy()
        matrix = scipy.sparse.csr_array(parts, self.shape)
        matrix.has_canonical_format = True
        return matrix


def _by_row_and_column(rows: np.ndarray, cols: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A sorting order. Counting into rows first is several times faster than one large sort."""
    count = len(rows)
    each = np.arange(count + 1, dtype=np.int32 if count < 2**31 else np.int64)
    by_row = scipy.sparse.csc_array((cols, rows, each), (shape[0], count)).tocsr()
    order = scipy.sparse.csr_array((by_row.indices, by_row.data, by_row.indptr), shape)
    order.sort_indices()
    return order.data


def layout_of(shape: tuple[int, ...], rows: Any, cols: Any) -> Layout:
    return layouts.get(shape, [np.asarray(rows), np.asarray(cols)], partial(Layout, shape))
