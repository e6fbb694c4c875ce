"""Writes the final matrix in the form that the user gets."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.nodes import INDEX, Buffer, Node
from simjac._engine.ir.program import Term
from simjac._engine.passes.eliminate.labels import Label
from simjac._engine.passes.join import compact, dense
from simjac._engine.passes.join import pattern as patterns
from simjac._engine.passes.join.matrix import Dense, Entry, Group, Matrix, collect
from simjac._engine.passes.join.pattern import Pattern, Placement
from simjac._engine.passes.join.storage import Storage, count


class Coordinates(NamedTuple):
    """Entries with constant indices come first, sorted and unique, and traced ones after."""

    data: Buffer | None
    constant: np.ndarray
    traced: Buffer | None


def _as_groups(storage: Storage, shape: tuple[int, int], blocks: Sequence[Dense]) -> list[Group]:
    nodes, entries = storage.nodes, []
    for block in blocks:
        storage.check(block.buffer.size)
        rows, columns = np.meshgrid(
            block.rows, block.columns, indexing="xy" if block.by_columns else "ij"
        )
        if label := storage.algebra.of(storage.program.whole(block.buffer)):
            entries.append(
                Entry(rows.size, *nodes.positions(rows), *nodes.positions(columns), label)
            )
    return collect(storage.algebra, shape, entries).groups


def _by_rows(
    storage: Storage, pattern: Pattern, placements: list[Placement], value: Callable[[Label], Node]
) -> list[Term]:
    """Terms that put blocks among entries that are sorted by row."""
    terms, (starts, steps) = [], pattern.by_rows
    for placement in placements:
        start, step = starts[placement.blocks], steps[placement.blocks]
        for row in range(pattern.height):
            cells = [(row, column) for column in range(pattern.width)]
            terms += storage.placed(placement, start + row * step, cells, value)
    return terms


def by_rows(storage: Storage, groups: Sequence[Group], columns: int) -> tuple[Buffer, np.ndarray]:
    """The values of static entries, with their masks, and their indices, both sorted by row."""
    storage.check(count(groups), 4)
    pattern, placements = patterns.find(groups, columns)
    storage.check(pattern.size)
    terms = _by_rows(storage, pattern, placements, storage.algebra.encode)
    values = storage.program.add_sum(pattern.size, storage.algebra.dtype, terms, -0.0)
    return values, pattern.sorted_indices()


def _added_in_place(
    storage: Storage, matrix: Matrix, rows: np.ndarray, columns: np.ndarray, dtype: np.dtype
) -> Buffer:
    """A static matrix with dense blocks, on these rows and columns, by rows."""
    block = dense.total(storage, dense.merged(storage, matrix.dense), rows, columns)
    inputs, places = [block.buffer], None
    if stored := storage.static(Matrix(matrix.shape, matrix.groups)):
        inputs.append(stored.buffer)
        places = np.divmod(dense.places(stored, rows, columns).astype(INDEX), len(columns))

    def add(flat: Any, *entries: Any) -> Any:
        whole = block.view(flat)  # XLA would copy it to make it flat first
        return whole.at[places].add(*entries, unique_indices=True) if entries else whole

    return storage.program.compute(add, inputs, len(rows) * len(columns), dtype)


def _one_block(storage: Storage, matrix: Matrix, dtype: np.dtype) -> Coordinates | None:
    """A matrix that lies within one of its dense blocks needs no tables."""
    if not (matrix.dense and matrix.is_static):
        return None
    rows, columns = (np.flatnonzero(own.row_counts) for own in (matrix, matrix.T))
    if (size := len(rows) * len(columns)) > max(block.buffer.size for block in matrix.dense):
        return None
    storage.check(size, dtype.itemsize + 2 * INDEX.itemsize, "The result")
    indices = np.empty((len(rows), len(columns), 2), INDEX)
    indices[..., 0], indices[..., 1] = rows[:, None], columns
    return Coordinates(
        _added_in_place(storage, matrix, rows, columns, dtype), indices.reshape(-1, 2), None
    )


def sparse(storage: Storage, matrix: Matrix, dtype: np.dtype) -> Coordinates:
    def value(label: Label) -> Node:
        return storage.nodes.convert(storage.algebra.value(label), dtype)

    listed = count([group for group in matrix.groups if not group.is_static])
    if listed > tuning.MAX_REPEATS * matrix.shape[0] * matrix.shape[1]:
        matrix = Matrix(matrix.shape, dense=matrix.dense + dense.of_groups(storage, matrix))
    if (whole := _one_block(storage, matrix, dtype)) is not None:
        return whole
    groups = matrix.groups + _as_groups(storage, matrix.shape, dense.merged(storage, matrix.dense))
    static = [group for group in groups if group.is_static]
    traced = [group for group in groups if not group.is_static]
    terms: list[Term] = []
    summed: list[Term] = []
    indices = np.zeros((0, 2), INDEX)
    if static:
        storage.check(count(static), 4)
        pattern, placements = patterns.find(static, matrix.shape[1])
        storage.check(pattern.size)
        indices = pattern.sorted_indices()
        parts = compact.summed_first(storage, pattern, placements)
        terms, summed = (_by_rows(storage, pattern, part, value) for part in parts)
    size = len(indices) + count(traced)
    storage.check(size)
    terms += storage.listed_terms(traced, len(indices), value)
    base = None
    # Written ahead, these share their arithmetic with the compact sums.
    if summed and not all(term.value.is_static for term in terms):
        base, terms = storage.program.add_sum(size, dtype, terms), []
    return Coordinates(
        storage.program.add_sum(size, dtype, terms + summed, base=base) if size else None,
        indices,
        storage.listed_indices(traced, matrix.shape) if traced else None,
    )


def blocks(
    storage: Storage, matrix: Matrix, heights: Sequence[int], widths: Sequence[int]
) -> list[list[Buffer]]:
    """The dense matrix, cut at the leaves of the result and of the argument."""
    parts, algebra = dense.merged(storage, matrix.dense), storage.algebra
    size, (rows, columns) = math.prod(matrix.shape), map(np.arange, matrix.shape)
    if parts and matrix.is_static and 0 < count(matrix.groups) <= tuning.IN_PLACE_SHARE * size:
        matrix = Matrix(matrix.shape, matrix.groups, parts)
        whole = _added_in_place(storage, matrix, rows, columns, algebra.dtype)
        parts = [Dense(rows, columns, whole)]
    elif matrix.groups:
        terms = storage.row_major_terms(matrix.groups, len(columns), algebra.value)
        parts = [Dense(rows, columns, storage.program.add_sum(size, algebra.dtype, terms)), *parts]

    def cut(top: int, height: int, left: int, width: int) -> Buffer:
        spans = [
            (
                part,
                np.searchsorted(part.rows, [top, top + height]),
                np.searchsorted(part.columns, [left, left + width]),
            )
            for part in parts
        ]
        spans = [span for span in spans if span[1][0] < span[1][1] and span[2][0] < span[2][1]]

        def add(*flats: Any) -> Any:
            total = jnp.zeros((height, width), algebra.dtype)
            for i, ((part, down, across), flat) in enumerate(zip(spans, flats)):
                piece = part.view(flat)[slice(*down), slice(*across)]
                piece = dense.spread(piece, part.rows[slice(*down)] - top, height, 0)
                piece = dense.spread(piece, part.columns[slice(*across)] - left, width, 1)
                total = total + piece if i else piece
            return total

        inputs = [part.buffer for part, _, _ in spans]
        return storage.program.compute(add, inputs, height * width, algebra.dtype)

    tops, lefts = (np.cumsum([0, *sizes]).tolist() for sizes in (heights, widths))
    return [[cut(t, h, at, w) for at, w in zip(lefts, widths)] for t, h in zip(tops, heights)]
