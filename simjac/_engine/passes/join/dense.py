"""Products and sums that involve a dense block. They are plain JAX code."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine import tuning
from simjac._engine.ir.nodes import INDEX, Buffer
from simjac._engine.passes.join.masked import contracted, times, unsigned
from simjac._engine.passes.join.matrix import Dense, Matrix
from simjac._engine.passes.join.storage import Storage, Stored, count, has_masks


def _is_range(at: np.ndarray) -> bool:
    return bool((np.diff(at) == 1).all())


def take(block: Any, at: np.ndarray, axis: int = 0) -> Any:
    if _is_range(at):
        return lax.slice_in_dim(block, int(at[0]), int(at[-1]) + 1, axis=axis)
    return jnp.take(block, at, axis, mode="clip")


def spread(block: Any, at: np.ndarray, length: int, axis: int, fill: float = 0.0) -> Any:
    """Places the slices of `block` at the sorted positions `at` of a longer axis."""
    if not _is_range(at):
        source = np.full(length, len(at), INDEX)
        source[at] = np.arange(len(at))
        return jnp.take(block, source, axis, mode="fill", fill_value=fill)
    config = [(0, 0, 0), (0, 0, 0)]
    config[axis] = (int(at[0]), length - int(at[-1]) - 1, 0)
    return lax.pad(block, jnp.asarray(fill, block.dtype), config)


def _block(
    storage: Storage,
    rows: np.ndarray,
    columns: np.ndarray,
    fun: Any,
    inputs: Sequence[Buffer],
    masked: bool,
    depth: float = 0.5,
) -> Dense:
    size, dtype = len(rows) * len(columns), storage.algebra.dtype
    storage.check(size, dtype.itemsize)
    storage.spend(2 * size * depth * tuning.FLOP_TIME)
    buffer = storage.program.compute(fun, inputs, size, dtype, int(2 * size * depth))
    return Dense(rows, columns, buffer, masked)


def total(
    storage: Storage, blocks: Sequence[Dense], rows: np.ndarray, columns: np.ndarray
) -> Dense:
    """The sum of blocks, on rows and columns that include all of theirs."""
    if len(blocks) == 1 and (len(blocks[0].rows), len(blocks[0].columns)) == (
        len(rows),
        len(columns),
    ):
        return blocks[0]
    masked = storage.keeps_masks or any(block.masked for block in blocks)

    def add(*flats: Any) -> Any:
        result = None
        for block, flat in zip(blocks, flats):
            part = block.view(unsigned(flat) if masked and not block.masked else flat)
            for axis, (own, every) in enumerate([(block.rows, rows), (block.columns, columns)]):
                part = spread(
                    part, np.searchsorted(every, own), len(every), axis, -0.0 if masked else 0.0
                )
            result = part if result is None else result + part
        return result

    return _block(storage, rows, columns, add, [block.buffer for block in blocks], masked)


def merged(storage: Storage, blocks: Sequence[Dense]) -> list[Dense]:
    """Adds blocks in the same place, so that parallel paths do not multiply the work."""
    places: dict[tuple[bytes, bytes], list[Dense]] = {}
    for block in blocks:
        key = (block.rows.astype(INDEX).tobytes(), block.columns.astype(INDEX).tobytes())
        places.setdefault(key, []).append(block)
    return [total(storage, same, same[0].rows, same[0].columns) for same in places.values()]


def pairs(
    storage: Storage, lefts: Sequence[Dense], rights: Sequence[Dense]
) -> list[tuple[Dense, Dense]]:
    """The blocks to multiply. Thin ones that all meet are joined first, which gives one block."""
    found = list(itertools.product(lefts, rights))
    meet_thinly = (
        max(len(a.columns), len(b.rows)) <= tuning.SHORT and np.isin(a.columns, b.rows).any()
        for a, b in found
    )
    if len(found) < 2 or not all(meet_thinly):
        return found

    def joined(blocks: Sequence[Dense]) -> Dense:
        rows = np.unique(np.concatenate([block.rows for block in blocks]))
        columns = np.unique(np.concatenate([block.columns for block in blocks]))
        return total(storage, blocks, rows, columns)

    return [(joined(lefts), joined(rights))]


def places(stored: Stored, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Where each stored entry lies in a block of these rows and columns."""
    row, column, at = stored.tiles(1, 1)
    found = np.empty(len(at), np.int64)
    found[at] = np.searchsorted(rows, row) * len(columns) + np.searchsorted(columns, column)
    return found


def of_groups(storage: Storage, matrix: Matrix) -> list[Dense]:
    """The sparse entries of a matrix as a block, on the rows and columns that they can touch."""
    if not matrix.groups:
        return []
    sparse = Matrix(matrix.shape, matrix.groups) if matrix.dense else matrix
    rows, columns = (np.flatnonzero(m.row_counts) for m in (sparse, sparse.T))
    if not matrix.is_static:
        rows, columns = map(np.arange, matrix.shape)
        masked, algebra = has_masks(matrix.groups) or storage.keeps_masks, storage.algebra
        storage.check(len(rows) * len(columns), algebra.dtype.itemsize)
        value = algebra.encode if masked else algebra.value
        terms = storage.row_major_terms(matrix.groups, len(columns), value)
        fill = -0.0 if masked else 0.0
        buffer = storage.program.add_sum(len(rows) * len(columns), algebra.dtype, terms, fill)
        return [Dense(rows, columns, buffer, masked)]
    stored = storage.static(matrix)
    assert stored is not None
    at, size = places(stored, rows, columns), len(rows) * len(columns)
    masked = stored.masked or (storage.keeps_masks and len(at) < size)

    def scatter(data: Any) -> Any:
        data = data if masked == stored.masked else unsigned(data)
        if len(at) == size:
            return take(data, np.argsort(at).astype(INDEX))
        empty = jnp.full(size, -0.0 if masked else 0.0, data.dtype)
        return empty.at[at.astype(INDEX)].set(data, unique_indices=True)

    return [_block(storage, rows, columns, scatter, [stored.buffer], masked)]


def dense_times_dense(storage: Storage, a: Dense, b: Dense) -> list[Dense]:
    shared, in_a, in_b = np.intersect1d(a.columns, b.rows, True, return_indices=True)
    if not len(shared):
        return []
    masked = a.masked or b.masked

    def multiply(flat_a: Any, flat_b: Any) -> Any:
        left, right = take(a.view(flat_a), in_a, 1), take(b.view(flat_b), in_b)
        if not masked or len(shared) > tuning.MAX_MASKED_DEPTH:
            return contracted(("ik", "kj", "ij"), left, a.masked, right, b.masked)
        terms = [times(left[:, k, None], a.masked, right[k], b.masked) for k in range(len(shared))]
        return sum(terms[1:], terms[0])

    return [_block(storage, a.rows, b.columns, multiply, [a.buffer, b.buffer], masked, len(shared))]


def sparse_times_dense(storage: Storage, a: Matrix, b: Dense) -> list[Dense]:
    """The product of the sparse entries of `a` with `b`."""
    if not a.groups:
        return []
    entries, width = count(a.groups), len(b.columns)
    if a.shape[0] * a.shape[1] < entries * min(width, tuning.MATMUL_SPEEDUP) and entries > 2 * max(
        a.shape
    ):
        return dense_times_dense(storage, of_groups(storage, a)[0], b)
    source = np.full(a.shape[1] + 1, -1, INDEX)
    source[b.rows] = np.arange(len(b.rows))
    return _static_times(storage, a, b, source) + _traced_times(storage, a, b, source)


def _static_times(storage: Storage, a: Matrix, b: Dense, source: np.ndarray) -> list[Dense]:
    stored = storage.static(a)
    if stored is None:
        return []
    row, column, at = stored.tiles(1, 1)
    used = np.flatnonzero(source[column] >= 0)
    if not len(used):
        return []
    used = used[np.argsort(row[used], kind="stable")]
    rows, target = np.unique(row[used], return_inverse=True)
    masked, known = stored.masked or b.masked, stored.buffer.constant
    copies = known is not None and (known == 1).all()
    zero, turn = -0.0 if masked else 0.0, np.arange(len(used)) - np.searchsorted(target, target)
    is_short = turn.max() < min(tuning.MAX_UNROLLED_ROW, 2 * len(used) / len(rows))
    axis = int(b.by_columns and is_short)  # along which the rows lie, here and in `b`

    def terms(entries: np.ndarray, data: Any, flat: Any) -> Any:
        found = take(b.view(flat).T if axis else b.view(flat), source[column[entries]], axis)
        if copies and masked == b.masked:
            return found
        factors = jnp.expand_dims(take(data, at[entries]), 1 - axis)
        return times(factors, stored.masked, found, b.masked)

    def in_turns(*args: Any) -> Any:
        """The first entry of each row, then the second, and so on. XLA makes one loop of this."""
        chosen = (turn == k for k in range(turn.max() + 1))
        parts = [
            spread(terms(used[own], *args), target[own], len(rows), axis, zero) for own in chosen
        ]
        return sum(parts[1:], parts[0])

    def scattered(*args: Any) -> Any:
        found = terms(used, *args)
        empty = jnp.full((len(rows), len(b.columns)), zero, found.dtype)
        return empty.at[target.astype(INDEX)].add(found, indices_are_sorted=True)

    storage.check(len(used) * len(b.columns), storage.algebra.dtype.itemsize)
    fun, depth = in_turns if is_short else scattered, len(used) / len(rows) - 0.5
    block = _block(storage, rows, b.columns, fun, [stored.buffer, b.buffer], masked, depth)
    return [block._replace(by_columns=bool(axis))]


def _traced_times(storage: Storage, a: Matrix, b: Dense, source: np.ndarray) -> list[Dense]:
    groups = [group for group in a.groups if not group.is_static]
    if not groups:
        return []
    storage.check(count(groups) * len(b.columns), storage.algebra.dtype.itemsize)

    def multiply(data: Any, indices: Any, flat: Any) -> Any:
        row, column = indices.reshape(-1, 2).T
        at = jnp.asarray(source)[column]
        terms = times(data[:, None], True, b.view(flat)[at], b.masked)
        empty = jnp.full((a.shape[0], len(b.columns)), -0.0, terms.dtype)
        return empty.at[jnp.where(at < 0, a.shape[0], row)].add(terms, mode="drop")

    inputs = [storage.listed(groups, True), storage.listed_indices(groups, a.shape), b.buffer]
    depth = count(groups) / a.shape[0]
    return [_block(storage, np.arange(a.shape[0]), b.columns, multiply, inputs, True, depth)]
