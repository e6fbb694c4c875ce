"""Reading single entries and rows of a sparse matrix, at traced indices."""

import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.sparse import BCOO

from simjac._common.refusal import report
from simjac.sparse._entries import Sparse, as_sparse, coordinates, over_batch, with_buffers, wrapped
from simjac.sparse._search import first_copies, is_sorted, locate, row_bounds


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _prepare(a: Any, *indices: Any) -> tuple[Any, ...]:
    matrix, queries = as_sparse(a), jnp.broadcast_arrays(*map(jnp.asarray, indices))
    for query in queries:
        if query.size and not jnp.issubdtype(query.dtype, jnp.integer):
            raise TypeError(f"Row and column indices must be integers, but found {query.dtype}.")
    pattern = jax.tree.leaves(matrix)[1:]
    if not matrix.indices_sorted and matrix.nse and _is_traced(queries) and not _is_traced(pattern):
        # The pattern is a constant of the traced program: check it now, not in every call.
        with jax.ensure_compile_time_eval():
            blank = with_buffers(matrix, jnp.zeros(matrix.data.shape, bool))
            matrix = with_buffers(matrix, indices_sorted=bool(over_batch(is_sorted, blank).all()))
    return matrix, *queries


def _locate(a: Sparse, row: jax.Array, col: jax.Array) -> tuple[jax.Array, jax.Array]:
    return locate(a, wrapped(row, a.shape[0]), wrapped(col, a.shape[1]))


def _take(data: jax.Array, position: jax.Array) -> jax.Array:
    if data.size == 0:
        return jnp.zeros(position.shape, data.dtype)
    return data.at[position].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@jax.jit
def _contains(a: Sparse, row: jax.Array, col: jax.Array) -> jax.Array:
    return over_batch(lambda one: _locate(one, row, col)[0] < one.nse, a)


@jax.jit
def _lookup(a: Sparse, row: jax.Array, col: jax.Array) -> jax.Array:
    def values(one: Sparse) -> jax.Array:
        first, repeated = _locate(one, row, col)
        alone = lambda data: _take(data, first)
        if one.unique_indices or one.nse < 2:
            return alone(one.data)
        summed = lambda data: alone(jnp.zeros_like(data).at[first_copies(one)].add(data))
        return lax.cond(repeated, summed, alone, one.data)

    return over_batch(values, a)


def contains(a: Any, row: Any, col: Any) -> jax.Array:
    """Whether the entry (row, col) is stored. A stored zero is.

    Args:
        a: a BCOO, a BCSR or a SciPy sparse matrix. A query costs O(log row length) if the rows
            are sorted; `from_scipy` sorts them and says so, which saves a pass that checks it.
        row, col: integers, or integer arrays that broadcast; they may be traced. Negative ones
            count from the end, and one out of range finds nothing.

    Returns:
        Booleans shaped like the indices, after any batch axes of `a`.
    """
    return _contains(*_prepare(a, row, col))


def lookup(a: Any, row: Any, col: Any) -> jax.Array:
    """The value at (row, col): the sum of what is stored there, or 0.

    It is differentiable in the stored values. The arguments are those of `contains`.
    """
    return _lookup(*_prepare(a, row, col))


def _columns(a: Sparse, position: jax.Array) -> jax.Array:
    stored = a.indices.at[position].get(mode="clip")
    return wrapped(stored[..., 1] if isinstance(a, BCOO) else stored, a.shape[1])


def _first_entries(a: Sparse, start: jax.Array, stop: jax.Array, count: int) -> jax.Array:
    """Where the first `count` entries of each span are stored, passing over padding within it."""
    is_padding = lambda at: (at < stop[..., None]) & (_columns(a, at) == a.shape[1])
    return jax.lax.while_loop(
        lambda at: is_padding(at).any(),
        lambda at: at + (jnp.cumsum(is_padding(at), axis=-1) > 0),
        start[..., None] + jnp.arange(count, dtype=start.dtype),
    )


@partial(jax.jit, static_argnums=2)
def _rows(a: Sparse, i: jax.Array, size: int) -> tuple[jax.Array, ...]:
    def read(one: Sparse) -> tuple[jax.Array, ...]:
        n = one.shape[1]
        if one.nse == 0:
            blank = jnp.zeros((*i.shape, size), one.dtype)
            return jnp.full(blank.shape, n, jnp.int32), blank, blank != 0, jnp.zeros(i.shape, bool)
        if isinstance(one, BCOO) and not one.indices_sorted:
            rows, cols = coordinates(one)
            order = jnp.argsort(rows)
            one = with_buffers(one, one.data[order], jnp.stack([rows, cols], axis=1)[order])
        bounds = row_bounds(one, wrapped(i, one.shape[0]).ravel())
        start, stop = (bound.reshape(i.shape) for bound in bounds)
        position = _first_entries(one, start, stop, size + 1)
        columns, valid = _columns(one, position), position < stop[..., None]
        too_long = valid[..., size]
        position, columns, valid = position[..., :size], columns[..., :size], valid[..., :size]
        values = _take(one.data, jnp.where(valid, position, one.nse))
        return jnp.where(valid, columns, n), values, valid, too_long

    return over_batch(read, a)


def row(a: Any, i: Any, size: int, *, truncate: bool = False) -> tuple[jax.Array, ...]:
    """The stored entries of row `i`, in their stored order, padded to a static size.

    Args:
        a: a BCOO, a BCSR or a SciPy sparse matrix.
        i: an integer or an integer array, which may be traced. A row out of range is empty.
        size: the length of the results.
        truncate: keep the first `size` entries of a longer row, where otherwise that is an error.

    Returns:
        `(columns, values, valid)`. Padding has the column `a.shape[-1]`, which is out of range,
        and the value 0. Duplicates are listed as they are stored.
    """
    if _is_traced(size) or operator.index(size) < 0:
        raise ValueError(f"size must be a static integer, 0 or more, but found {size!r}.")
    *results, too_long = _rows(*_prepare(a, i), operator.index(size))
    if truncate:
        return tuple(results)
    message = (
        f"A row has more entries than size={size}. Raise size to the length of the longest row, "
        "or pass truncate=True."
    )
    # Under jit the check runs only if the results depend on it.
    refused = report(too_long, message, "raise")[..., None]
    return tuple(jnp.where(refused, jnp.zeros_like(x), x) for x in results)
