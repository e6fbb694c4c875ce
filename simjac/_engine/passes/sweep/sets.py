"""Sparsity patterns, as the set of columns that each row depends on. Equal sets are held once."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from simjac._engine import tuning

Csr = Any  # a boolean scipy.sparse.csr_array, with no entry twice


class Exhausted(Exception):
    """Finding the pattern would take more time or memory than it can save."""


class Sets(NamedTuple):
    """Row i has the columns of `table[ids[i]]`."""

    ids: np.ndarray
    table: Csr

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.table.indptr)[self.ids]

    @property
    def size(self) -> int:
        return int(self.counts.sum(dtype=np.int64))

    @property
    def column_counts(self) -> np.ndarray:
        ids, table = self
        repeats = np.bincount(ids, minlength=table.shape[0]).repeat(np.diff(table.indptr))
        return np.bincount(table.indices, repeats, table.shape[1])

    def rows(self, at: Any) -> "Sets":
        return Sets(self.ids[at], self.table)

    def compact(self) -> "Sets":
        """Without the sets that no row has."""
        used, ids = np.unique(self.ids, return_inverse=True)
        return self if len(used) == self.table.shape[0] else Sets(ids, self.table[used])

    def fingerprint(self) -> bytes:
        return b"".join(_hashes(self.table, seed)[self.ids].tobytes() for seed in (0, 1))


def of_rows(starts: Any, columns: Any, width: int) -> Csr:
    parts = np.ones(len(columns), bool), columns, starts
    return scipy.sparse.csr_array(parts, shape=(len(starts) - 1, width))


def of_entries(rows: Any, columns: Any, shape: tuple[int, int]) -> Csr:
    return scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=shape)


def empty(size: int, width: int) -> Sets:
    return Sets(np.zeros(size, np.intp), of_rows([0, 0], [], width))


def singletons(columns: np.ndarray, width: int) -> Sets:
    """Each row has one column, or none where that is negative."""
    rows = np.flatnonzero(columns >= 0)
    ids = np.full(len(columns), len(rows))
    ids[rows] = np.arange(len(rows))
    starts = np.minimum(np.arange(len(rows) + 2), len(rows)).astype(np.int32)
    return Sets(ids, of_rows(starts, columns[rows].astype(np.int32), width))


def stacked(parts: Sequence[Sets], width: int) -> Sets:
    """The rows of all, end to end."""
    if len(parts) < 2:
        return parts[0] if parts else empty(0, width)
    sharing: dict[int, list[int]] = {}
    for i, part in enumerate(parts):
        sharing.setdefault(id(part.table), []).append(i)
    tables, ids, start = [], dict[int, np.ndarray](), 0
    for own in sharing.values():
        whole = Sets(np.concatenate([parts[i].ids for i in own]), parts[own[0]].table).compact()
        ends = np.cumsum([len(parts[i].ids) for i in own])
        ids.update(zip(own, np.split(start + whole.ids, ends[:-1])))
        tables.append(whole.table)
        start += whole.table.shape[0]
    table = scipy.sparse.vstack(tables, "csr") if len(tables) > 1 else tables[0]
    return Sets(np.concatenate([ids[i] for i in range(len(parts))]), table)


@functools.lru_cache(4)
def _weights(bits: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 2**64, 2**bits, np.uint64)


def _hashes(table: Csr, seed: int) -> np.ndarray:
    sums = np.zeros(len(table.indices) + 1, np.uint64)
    weights = _weights(max(table.shape[1].bit_length(), 16), seed)
    np.cumsum(weights.take(table.indices), out=sums[1:])
    return np.diff(sums[table.indptr])


def distinct(table: Csr) -> Sets:
    """Rows are taken to be equal if two 64-bit hashes agree."""
    _, first, ids = np.unique(_hashes(table, 0), return_index=True, return_inverse=True)
    if len(first) < len(ids):
        check = _hashes(table, 1)
        if (check[first][ids] == check).all():
            return Sets(ids, table[first])
    return Sets(np.arange(len(ids)), table)


class Unions:
    """Unites sets, until it has read `work` entries or would hold more than `most`."""

    def __init__(self, work: float, most: float) -> None:
        self.work_left, self._most = work, most

    def spend(self, work: float) -> None:
        self.work_left -= work
        if self.work_left < 0:
            raise Exhausted

    def hold(self, kept: Sets) -> None:
        """Counts a result that stays in memory."""
        self._most -= kept.table.nnz + len(kept.ids)
        if self._most < 0:
            raise Exhausted

    def of(self, parts: Sequence[tuple[Csr, Sets]]) -> Sets:
        """For each row of the selectors, the union of the sets that they select in it."""
        if len(parts) == 1 and (np.diff(parts[0][0].indptr) == 1).all():
            return parts[0][1].rows(parts[0][0].indices)
        width, height = parts[0][1].table.shape[1], parts[0][0].shape[0]
        ids, table = stacked([own.rows(selector.indices) for selector, own in parts], width)
        rows = np.concatenate([np.arange(height).repeat(np.diff(own.indptr)) for own, _ in parts])
        sizes = np.diff(table.indptr)
        # A set that has every column makes the others in its row needless.
        is_full = np.zeros(height, bool)
        is_full[rows[sizes[ids] == width]] = True
        if is_full.any():
            ids = np.where(is_full[rows], sizes.argmax(), ids)
        kept = sizes[ids] > 0
        chosen = distinct(of_entries(rows[kept], ids[kept], (height, len(sizes))))
        work = chosen.table @ sizes.astype(float)
        self.spend(work.sum() + tuning.SELECTOR_WORK * len(rows) + tuning.UNION_WORK)
        if np.minimum(work, width).sum() > self._most:
            raise Exhausted
        return distinct(chosen.table @ table).rows(chosen.ids)

    def either(self, parts: Sequence[Sets]) -> Sets:
        """Row by row."""
        size = len(parts[0].ids)
        same = of_rows(np.arange(size + 1), np.arange(size), size)
        return self.of([(same, part) for part in parts])
