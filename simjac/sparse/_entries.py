"""One view of the stored entries of a BCOO, BCSR or SciPy matrix, and conversion between them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

from simjac.sparse._layout import Layout, layout_of, layouts

Sparse = BCOO | BCSR

_ENTRIES_AT_ONCE = 2**23


def from_scipy(a: Any) -> BCOO:
    """Converts a SciPy sparse matrix or array, of any format, to a BCOO.

    The entries come sorted and unique, and are flagged so: duplicates are summed, and stored
    zeros stay stored. `a` is not changed.
    """
    if not scipy.sparse.issparse(a):
        raise TypeError(
            f"from_scipy needs a SciPy sparse matrix, but found {type(a).__name__}. For a dense "
            "array, use jax.experimental.sparse.BCOO.fromdense."
        )
    if a.ndim != 2:
        raise ValueError(f"Expected a 2-D sparse matrix, but found the shape {a.shape}.")
    wide = max(a.shape) >= 2**31
    if wide and jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(f"The shape {a.shape} needs 64-bit indices. Turn jax_enable_x64 on.")
    # Sorting within the rows is much faster, but takes memory for every row, even empty ones.
    entries = a.tocsr(copy=True) if a.shape[0] <= 16 * a.nnz else a.tocoo(copy=True)
    entries.sum_duplicates()
    entries = entries.tocoo(copy=False)
    indices = np.stack([entries.row, entries.col], axis=1, dtype=np.int64 if wide else np.int32)
    with jax.ensure_compile_time_eval():
        buffers = jnp.asarray(entries.data), jnp.asarray(indices)
    return BCOO(buffers, shape=a.shape, indices_sorted=True, unique_indices=True)


def to_scipy(a: Sparse) -> scipy.sparse.csr_array:
    """Converts a BCOO or BCSR to a SciPy CSR array that shares no memory with it.

    Padding is dropped, duplicates are summed, and stored zeros stay stored. A recent pattern is
    recognised, and its values are then only copied.
    """
    a = as_sparse(a)
    if a.ndim != 2:
        raise ValueError(f"SciPy's CSR holds one matrix, but the shape is {a.shape}. Index it.")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(a)):
        raise TypeError("to_scipy needs concrete values. Call it outside jit, vmap and grad.")

    def lay_out(*_: Any) -> Layout:
        with jax.ensure_compile_time_eval():
            return Layout(a.shape, *map(np.asarray, coordinates(a)))

    indices = [np.asarray(leaf).ravel() for leaf in jax.tree.leaves(a)[1:]]
    return layouts.get((type(a), a.shape), indices, lay_out).matrix(np.asarray(a.data))


def assemble(data: Any, rows: Any, cols: Any, shape: tuple[int, ...]) -> scipy.sparse.csr_array:
    """The canonical CSR of concrete entries, placed as `coordinates` gives them."""
    return layout_of(shape, rows, cols).matrix(np.asarray(data))


def as_sparse(a: Any) -> Sparse:
    """A BCOO or BCSR whose last two axes are sparse, and whose others are batch axes."""
    if scipy.sparse.issparse(a):
        return from_scipy(a)
    if not isinstance(a, Sparse):
        raise TypeError(
            f"Expected a BCOO, a BCSR or a SciPy sparse matrix, but found {type(a).__name__}."
        )
    if a.ndim < 2:
        raise ValueError(f"Expected a sparse matrix, but found the shape {a.shape}.")
    if a.indices.dtype == jax.dtypes.float0:
        raise TypeError(
            "This gradient has no indices, since jax.grad(..., allow_int=True) drops them. Pair "
            "its .data with the matrix's own indices, or use sj.grad."
        )
    if a.n_sparse == 2 and a.n_dense == 0:
        return a
    general: Any = a.to_bcoo() if isinstance(a, BCSR) else a
    return general.update_layout(n_batch=a.ndim - 2, n_dense=0, on_inefficient=None)


def with_buffers(a: Sparse, *buffers: Any, **fields: Any) -> Sparse:
    """A copy of `a` with other leading buffers (the data comes first), flags or shape."""
    leaves, static = a.tree_flatten()
    return type(a).tree_unflatten({**static, **fields}, (*buffers, *leaves[len(buffers) :]))


def over_batch(fun: Callable[..., Any], a: Sparse, *arrays: jax.Array) -> Any:
    """Maps `fun(matrix, *arrays)` over the batch axes of `a`, which `arrays` share."""
    batch = a.shape[:-2]

    def one(buffers: list[jax.Array], *rest: jax.Array) -> Any:
        return fun(with_buffers(a, *buffers, shape=a.shape[-2:]), *rest)

    if not batch:
        return fun(a, *arrays)
    mapped: Callable[..., Any] = one
    for _ in batch:
        mapped = jax.vmap(mapped)
    buffers = [jnp.broadcast_to(b, batch + b.shape[len(batch) :]) for b in jax.tree.leaves(a)]
    return mapped(buffers, *arrays)


def wrapped(index: jax.Array, size: int) -> jax.Array:
    """Counts negative indices from the end, and turns any index out of range into `size`."""
    dtype = jnp.int32 if size < 2**31 else jnp.int64
    if index.dtype.itemsize < jnp.dtype(dtype).itemsize:
        index = index.astype(dtype)
    index = jnp.where(index < 0, index + size, index)
    return jnp.where((index >= 0) & (index < size), index, size).astype(dtype)


@jax.jit
def coordinates(a: Sparse) -> tuple[jax.Array, jax.Array]:
    """The row and column of each entry of one matrix. Padding is at (rows, columns)."""
    m, n = a.shape
    if isinstance(a, BCSR):
        rows = jnp.cumsum(jnp.zeros(len(a.indices), jnp.int32).at[a.indptr].add(1, mode="drop")) - 1
        cols = a.indices
    else:
        rows, cols = a.indices[:, 0], a.indices[:, 1]
    rows, cols = wrapped(rows, m), wrapped(cols, n)
    stored = (rows < m) & (cols < n)
    return jnp.where(stored, rows, m), jnp.where(stored, cols, n)


@jax.jit
def times(data: jax.Array, rows: jax.Array, cols: jax.Array, x: jax.Array) -> jax.Array:
    """A square matrix, placed as `coordinates` gives it, times the columns x."""

    @jax.checkpoint  # Saving a gathered copy of every column would take nnz · k of memory.
    def product(column: jax.Array) -> jax.Array:
        terms = stored * column.at[cols].get(mode="fill", fill_value=0)
        return jnp.zeros_like(column).at[rows].add(terms, mode="drop")

    stored = jnp.where(rows < len(x), data, 0)
    width = max(_ENTRIES_AT_ONCE // max(len(data), 1), 1)
    if x.shape[1] <= width:
        return jax.vmap(product, 1, 1)(x)
    return jax.lax.map(product, x.T, batch_size=width).T
