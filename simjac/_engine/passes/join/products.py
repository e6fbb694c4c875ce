"""The product of two edges.

Sparse entries multiply by joining lanes, so a product is again a loop for the kernels. A factor
with one entry for each inner index only relabels the other, which is then inlined, never stored.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.nodes import DROP, INDEX, Node
from simjac._engine.passes.eliminate.labels import Label
from simjac._engine.passes.join import dense
from simjac._engine.passes.join.buckets import Buckets, summed_by_index
from simjac._engine.passes.join.matrix import Entry, Group, Matrix, collect
from simjac._engine.passes.join.storage import Storage, Stored, count

_JOIN_BYTES = 64  # of tables, for each pair of joined lanes


def _relabels(a: Matrix) -> bool:
    """Whether each column has at most one entry."""
    return a.is_static and a.T.row_counts.max() <= 1


def _moved(storage: Storage, index: Node, lane: Node, valid: Node | None) -> tuple[Node, int]:
    nodes = storage.nodes
    base, offset = nodes.split_offset(nodes.remap(index, lane))
    if valid is not None:
        base = nodes.apply("select", valid, base, nodes.const(DROP, INDEX))
    base, more = nodes.split_offset(base)
    return base, offset + more


def _products(
    storage: Storage,
    lanes: int,
    a: Group,
    a_lane: Node,
    b: Group,
    b_lane: Node,
    shift: int,
    valid: Node | None = None,
) -> Iterator[Entry]:
    """In each lane, column offset k of `a` meets row offset k + `shift` of `b`."""
    algebra = storage.algebra
    rows, row = _moved(storage, a.rows, a_lane, valid)
    columns, column = _moved(storage, b.columns, b_lane, None)
    right: dict[int, list[tuple[int, Label | None]]] = {}
    needed = {k + shift for _, k in a.cells}
    for (k, c), label in b.cells.items():
        if k in needed:
            right.setdefault(k, []).append((c, algebra.remap(label, b_lane)))
    for (r, k), label in a.cells.items():
        outer = algebra.remap(label, a_lane)
        for c, inner in right.get(k + shift, ()):
            if outer and inner and (product := algebra.multiply(outer, inner)):
                yield Entry(lanes, rows, row + r, columns, column + c, product)


def _sorted_by(keys: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The lanes in order of key, and for each key where its lanes start and how many they are."""
    counts = np.bincount(keys, minlength=size)
    return np.argsort(keys, kind="stable"), np.cumsum(counts) - counts, counts


def _inner_keys(group: Group) -> tuple[np.ndarray, int]:
    """Of a stored group: the column of each lane's corner, and the offset of that corner."""
    corner = min(k for _, k in group.cells)
    return np.broadcast_to(group.columns.data, group.lanes) + corner, corner


def _look_up_join(storage: Storage, a: Group, b: Group, inner: int) -> Iterator[Entry]:
    """`a` is one column wide and its columns are constant; each lane of `b` looks up its partners.

    Columns are padded to one length, so the rows of `b` may be traced.
    """
    nodes, const = storage.nodes, lambda value: storage.nodes.const(value, INDEX)
    keys, corner = _inner_keys(a)
    alive = np.flatnonzero(keys >= 0)
    order, starts, counts = _sorted_by(keys[alive], inner)
    most = int(counts.max())
    storage.check(max(b.lanes, inner) * most, _JOIN_BYTES)
    slot = np.arange(most)
    found = alive[order].take(starts[:, None] + slot, mode="clip").astype(INDEX)
    partner, exists = nodes.table(found), nodes.table(slot < counts[:, None])
    lanes = b.lanes * most
    b_lane = nodes.table(np.arange(lanes, dtype=INDEX) // most) if most > 1 else nodes.iota(lanes)
    b_rows = nodes.remap(b.rows, b_lane)
    kept = storage.algebra.in_range(b_rows)
    first = nodes.apply("mul", nodes.apply("max", b_rows, const(0)), const(most))
    first = nodes.apply("add", first, nodes.table(np.arange(lanes, dtype=INDEX) % most))
    for k in sorted({k for k, _ in b.cells}):
        at = nodes.apply("add", first, const(k * most))
        valid = nodes.look_up(exists, at)
        valid = nodes.apply("and", valid, kept) if kept else valid
        yield from _products(
            storage, lanes, a, nodes.look_up(partner, at), b, b_lane, k - corner, valid
        )


def _has_traced_columns(matrix: Matrix) -> bool:
    return any(not group.columns.is_static for group in matrix.groups)


def _traced_pairs(storage: Storage, a: Matrix, b: Matrix) -> Iterator[tuple[int, int, Buckets]]:
    """The groups whose inner indices are both traced, numbered as in `Storage.traced`."""
    lefts, rights = ([group for group in m.groups if not group.is_static] for m in (a, b))
    for (i, left), (j, right) in itertools.product(enumerate(lefts), enumerate(rights)):
        if not (left.columns.is_static or right.rows.is_static):
            yield i, j, Buckets(storage, left, right, a.shape[1])


def _bucket_join(storage: Storage, a: Matrix, b: Matrix) -> Iterator[Entry]:
    for i, j, buckets in _traced_pairs(storage, a, b):
        storage.check(buckets.lanes, _JOIN_BYTES)
        left, right = storage.traced(a)[i], storage.traced(b)[j]
        for lanes, a_lane, b_lane, shift, valid in buckets.meetings():
            yield from _products(storage, lanes, left, a_lane, right, b_lane, shift, valid)


def _largest_divisor(size: int, most: int) -> int:
    return max(d for d in range(1, min(size, max(most, 1)) + 1) if size % d == 0)


def _static_join(storage: Storage, a: Stored, b: Stored, inner: int) -> Iterator[Entry]:
    depth = _largest_divisor(math.gcd(a.pattern.width, b.pattern.height), 8)
    side = math.isqrt(tuning.MAX_BLOCK_PRODUCT // depth)
    height, width = (
        _largest_divisor(a.pattern.height, side),
        _largest_divisor(b.pattern.width, side),
    )
    a_keys, b_keys = a.tiles(height, depth)[1], b.tiles(depth, width)[0]
    order, starts, counts = _sorted_by(b_keys, inner)
    partners = counts[a_keys]
    lanes = int(partners.sum())
    storage.check(lanes, _JOIN_BYTES)
    if not lanes:
        return
    a_lane = np.repeat(np.arange(len(a_keys), dtype=INDEX), partners)
    first = (starts[a_keys] - np.cumsum(partners) + partners).astype(INDEX)
    b_lane = order.astype(INDEX)[first[a_lane] + np.arange(lanes, dtype=INDEX)]
    left, right = storage.as_group(a, height, depth), storage.as_group(b, depth, width)
    shift = int(b_keys.min()) - int(a_keys.min())
    table = storage.nodes.table
    yield from _products(storage, lanes, left, table(a_lane), right, table(b_lane), shift)


def _columns(storage: Storage, matrix: Matrix, stored: Stored | None) -> list[Group]:
    """The parts of a matrix with constant columns, as groups that are one column wide."""
    groups = (
        []
        if stored is None
        else [storage.as_group(stored, _largest_divisor(stored.pattern.height, 16), 1)]
    )
    for group in storage.traced(matrix):
        if group.columns.is_static:
            for k in sorted({k for _, k in group.cells}):
                cells = {cell: label for cell, label in group.cells.items() if cell[1] == k}
                groups.append(group._replace(cells=cells))
    return [group for group in groups if group.cells]


def _flipped(entries: Iterator[Entry]) -> Iterator[Entry]:
    return (Entry(e.lanes, e.columns, e.column, e.rows, e.row, e.label) for e in entries)


def _is_thin(a: Matrix, b: Matrix) -> bool:
    """Whether both leave most of a long inner axis empty, which a table of it would not repay."""
    if not (a.is_static and b.is_static) or a.shape[1] < tuning.LEAST_THIN_EDGE:
        return False
    return max(a.T.row_counts.sum(), b.row_counts.sum()) <= tuning.THIN_SHARE * a.shape[1]


def _sparse_entries(storage: Storage, a: Matrix, b: Matrix) -> Iterator[Entry]:
    inner = a.shape[1]
    if _is_thin(a, b) and (first := storage.static(a)) and (second := storage.static(b)):
        yield from _static_join(storage, first, second, inner)
        return
    if _relabels(b.T) and (not _relabels(a) or count(b.groups) < count(a.groups)):
        yield from _flipped(_sparse_entries(storage, b.T, a.T))
        return
    stored_a = storage.static(a)
    if _relabels(a):
        for left in _columns(storage, a, stored_a):
            for right in b.groups:
                yield from _look_up_join(storage, left, right, inner)
        return
    stored_b = storage.static(b)
    if stored_a and stored_b:
        yield from _static_join(storage, stored_a, stored_b, inner)
    yield from _bucket_join(storage, a, b)
    # Every other pair has constant inner indices on at least one side, which is the one looked up.
    for right in storage.traced(b):
        for left in _columns(storage, a, stored_a):
            yield from _look_up_join(storage, left, right, inner)
    for left in storage.traced(a):
        rights = _columns(storage, b.T, stored_b and stored_b.transposed())
        for right in rights[: bool(stored_b)] if left.columns.is_static else rights:
            yield from _flipped(_look_up_join(storage, right, left.transposed(), inner))


def _padded_size(a: Matrix, b: Matrix) -> float:
    """The entries that the traced part of `b` makes, each meeting the longest column of `a`."""
    return count([group for group in b.groups if not group.is_static]) * a.T.row_counts.max()


def _fills_in(storage: Storage, a: Matrix, b: Matrix) -> bool:
    """Whether the product is as good as full, or has no bound short of that."""
    if _relabels(a) or _relabels(b.T):
        return False
    if _has_traced_columns(a) and _has_traced_columns(b.T) and not storage.program.max_degree:
        return True
    if not (a.is_static and b.is_static):
        met = sum(buckets.size for *_, buckets in _traced_pairs(storage, a, b))
        listed = max(met, _padded_size(a, b) + _padded_size(b.T, a.T))
        return listed > a.shape[0] * b.shape[1] + a.shape[1] * (a.shape[0] + b.shape[1])
    left, right = storage.static(a), storage.static(b)
    assert left and right
    down = np.bincount(left.tiles(1, 1)[1], minlength=a.shape[1]).astype(float)
    across = np.bincount(right.tiles(1, 1)[0], minlength=a.shape[1]).astype(float)
    rows, columns = np.count_nonzero(a.row_counts), np.count_nonzero(b.T.row_counts)
    work = down * across
    inner = np.count_nonzero(work)
    # A block may hold zeros, which only a sparse result must then list.
    depth = 8 if storage.is_sparse else min(max(inner / tuning.MATMUL_SPEEDUP, 0.5), 8)
    crowded = work.sum() >= max(depth * rows * columns, inner * (rows + columns))
    return bool(work.max() == rows * columns or (crowded and work.sum() > 100_000))


def multiply(storage: Storage, a: Matrix, b: Matrix) -> Matrix:
    shape = (a.shape[0], b.shape[1])
    a.dense, b.dense = dense.merged(storage, a.dense), dense.merged(storage, b.dense)
    sparse_a, sparse_b = (Matrix(m.shape, m.groups) if m.dense else m for m in (a, b))
    result = Matrix(shape)
    if storage.program.max_degree and _has_traced_columns(a) and _has_traced_columns(b.T):
        sparse_a, sparse_b = (summed_by_index(storage, m) for m in (sparse_a, sparse_b))
        for *_, buckets in _traced_pairs(storage, sparse_a, sparse_b):
            buckets.record_degree()
    if sparse_a.groups and sparse_b.groups:
        if _fills_in(storage, sparse_a, sparse_b):
            (left,), (right,) = (dense.of_groups(storage, m) for m in (sparse_a, sparse_b))
            result.dense += dense.dense_times_dense(storage, left, right)
        else:
            result = collect(storage.algebra, shape, _sparse_entries(storage, sparse_a, sparse_b))
    for right in b.dense:
        result.dense += dense.sparse_times_dense(storage, sparse_a, right)
    for left, right in dense.pairs(storage, a.dense, b.dense):
        result.dense += dense.dense_times_dense(storage, left, right)
    for left in a.dense:
        flipped = dense.sparse_times_dense(storage, sparse_b.T, left.transposed())
        result.dense += [block.transposed() for block in flipped]
    return result
