"""Finds where entries of a sparse matrix are stored, for many traced queries at once.

All queries advance in step, a block at a time, so that their cache misses overlap and the rows of
a block stay in cache. The functions here take one matrix and flat queries from `wrapped`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.sparse import BCOO, BCSR

from simjac.sparse._entries import Sparse, coordinates

_BLOCK = 8192
_ROWS_PER_SAMPLE = 32
_COST_OF_SORTING = 64  # in passes over the entries

# The position of the first copy of each entry (nse if it has none), and whether there is another.
Found = tuple[jax.Array, jax.Array]


def _at(array: jax.Array, *index: Any) -> jax.Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def _column_at(a: Sparse, position: jax.Array) -> jax.Array:
    if isinstance(a, BCSR):
        return _at(a.indices, position)
    return _at(a.indices, position)[..., 1]


def _in_blocks(fun: Callable[..., Any], *queries: jax.Array) -> Any:
    size = len(queries[0])
    if size <= _BLOCK:
        return fun(*queries)
    blocks = [jnp.pad(q, (0, -size % _BLOCK)).reshape(-1, _BLOCK) for q in queries]
    return jax.tree.map(lambda out: out.ravel()[:size], lax.map(lambda q: fun(*q), blocks))


def _bisect(is_before: Callable[..., jax.Array], start: jax.Array, stop: jax.Array) -> jax.Array:
    """The first position of each range at which `is_before` fails, or its end."""

    def advance(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        position, step = state
        passes = (step <= stop - position) & is_before(position + step - 1)
        return jnp.where(passes, position + step, position), step >> 1

    longest = jnp.max(stop - start, initial=1)
    first_step = jnp.ones_like(longest) << (longest.dtype.itemsize * 8 - 1 - lax.clz(longest))
    return lax.while_loop(lambda state: state[1] > 0, advance, (start, first_step))[0]


def _row_starts(a: BCOO, rows: jax.Array, start: Any, stop: Any) -> jax.Array:
    def block(row: jax.Array, start: jax.Array, stop: jax.Array) -> jax.Array:
        return _bisect(lambda position: _at(a.indices, position)[..., 0] < row, start, stop)

    return _in_blocks(block, rows, *(jnp.full(rows.shape, s, jnp.int32) for s in (start, stop)))


def row_bounds(a: Sparse, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Where each row starts and stops, in a BCSR or a sorted BCOO."""
    m = a.shape[0]
    following = jnp.minimum(rows, m - 1) + 1
    if isinstance(a, BCSR):
        pointers = a.indptr
    elif 8 * len(rows) < m:
        return _row_starts(a, rows, 0, a.nse), _row_starts(a, following, 0, a.nse)
    else:  # With this many queries it pays to find every row once, coarsely and then finely.
        every = jnp.arange(m + 1, dtype=rows.dtype)
        sample = every // _ROWS_PER_SAMPLE
        sampled = jnp.arange(m // _ROWS_PER_SAMPLE + 2, dtype=rows.dtype) * _ROWS_PER_SAMPLE
        coarse = _row_starts(a, sampled, 0, a.nse)
        pointers = _row_starts(a, every, _at(coarse, sample), _at(coarse, sample + 1))
    return _at(pointers, rows).astype(jnp.int32), _at(pointers, following).astype(jnp.int32)


def _search_sorted(a: Sparse, rows: jax.Array, cols: jax.Array) -> Found:
    def block(start: jax.Array, stop: jax.Array, col: jax.Array) -> Found:
        first = _bisect(lambda position: _column_at(a, position) < col, start, stop)
        holds = lambda position: (position < stop) & (_column_at(a, position) == col)
        return jnp.where(holds(first), first, a.nse), holds(first + 1)

    return _in_blocks(block, *row_bounds(a, rows), cols)


def _scan_rows(a: BCSR, rows: jax.Array, cols: jax.Array) -> Found:
    start, stop = row_bounds(a, rows)

    def visit(offset: jax.Array, found: Found) -> Found:
        position = start + offset
        column = _column_at(a, position)
        hit = (position < stop) & ((column == cols) | (column == cols - a.shape[1]))
        seen = found[0] < a.nse
        return jnp.where(hit & ~seen, position, found[0]), found[1] | (hit & seen)

    nothing = jnp.full_like(start, a.nse), jnp.zeros(start.shape, bool)
    return lax.fori_loop(jnp.int32(0), jnp.max(stop - start), visit, nothing)


def _sorted_coordinates(a: Sparse) -> tuple[jax.Array, ...]:
    """Rows, columns and original positions, with equal entries in their original order."""
    return tuple(lax.sort((*coordinates(a), jnp.arange(a.nse, dtype=jnp.int32)), num_keys=2))


def _sort_and_search(a: Sparse, rows: jax.Array, cols: jax.Array) -> Found:
    *index, order = _sorted_coordinates(a)
    ordered = BCOO((order, jnp.stack(index, axis=1)), shape=a.shape)
    first, repeated = _search_sorted(ordered, rows, cols)
    return order.at[first].get(mode="fill", fill_value=a.nse), repeated


def first_copies(a: Sparse) -> jax.Array:
    """For each entry, the position of the first one at the same place."""
    rows, cols, order = _sorted_coordinates(a)
    fresh = (rows != jnp.roll(rows, 1)) | (cols != jnp.roll(cols, 1))
    run_start = lax.cummax(jnp.where(fresh, jnp.arange(a.nse), 0))
    return jnp.zeros_like(order).at[order].set(order[run_start])


@jax.jit
def is_sorted(a: Sparse) -> jax.Array:
    """Whether the indices ascend, none being negative; a BCSR's only within each row."""
    if isinstance(a, BCOO):
        (row, col), (next_row, next_col) = a.indices[:-1].T, a.indices[1:].T
        ascends = (row < next_row) | ((row == next_row) & (col <= next_col))
        return jnp.all(ascends) & (jnp.min(a.indices) >= 0)
    starts = a.indptr[1:]
    opens_row = (starts > a.indptr[:-1]) & (starts < a.nse)
    between_rows = opens_row & (_at(a.indices, starts) < _at(a.indices, starts - 1))
    descents = jnp.sum(a.indices[1:] < a.indices[:-1], dtype=jnp.int32)
    return (descents == jnp.sum(between_rows, dtype=jnp.int32)) & (jnp.min(a.indices) >= 0)


def _search(a: Sparse, rows: jax.Array, cols: jax.Array) -> Found:
    if a.indices_sorted:
        return _search_sorted(a, rows, cols)
    if isinstance(a, BCOO):
        return lax.cond(is_sorted(a), _search_sorted, _sort_and_search, a, rows, cols)
    # Reading the queried rows whole can be cheaper than learning whether all rows are sorted.
    start, stop = row_bounds(a, rows)
    passes = jnp.max(stop - start).astype(jnp.float32) * (len(rows) / a.nse)
    method = lax.cond(
        passes < 0.25,
        lambda: 0,
        lambda: jnp.where(is_sorted(a), 1, jnp.where(passes < _COST_OF_SORTING, 0, 2)),
    )
    return lax.switch(method, (_scan_rows, _search_sorted, _sort_and_search), a, rows, cols)


def locate(a: Sparse, rows: jax.Array, cols: jax.Array) -> Found:
    """The position of each query's first copy (nse if none), and one flag: has any a second?

    Queries have any one shape. Under `vmap` they join into a single search, and the flag stays
    unbatched, so that a `cond` on it stays a branch.
    """
    (_, *index), layout = jax.tree.flatten(a)

    def search(index: list[jax.Array], rows: jax.Array, cols: jax.Array) -> Found:
        if rows.size == 0 or a.nse == 0:
            return jnp.zeros(rows.shape, jnp.int32), jnp.array(False)
        pattern = jax.tree.unflatten(layout, [jnp.zeros(a.nse, bool), *index])
        first, repeated = _search(pattern, rows.ravel(), cols.ravel())
        inside = (rows < a.shape[0]) & (cols < a.shape[1])
        return jnp.where(inside, first.reshape(rows.shape), a.nse), jnp.any(repeated)

    joined = jax.custom_batching.custom_vmap(search)

    @joined.def_vmap
    def join(size: int, batched: list[Any], index: list[jax.Array], *queries: jax.Array) -> Any:
        spread = lambda x, has_axis: x if has_axis else jnp.broadcast_to(x, (size, *x.shape))
        rows, cols = map(spread, queries, batched[1:])
        if not any(batched[0]):
            return joined(index, rows, cols), (True, False)
        each = list(map(spread, index, batched[0])), rows, cols
        first, repeated = lax.map(lambda args: joined(*args), each)
        return (first, jnp.any(repeated)), (True, False)

    return joined(index, rows, cols)
