"""Matrix products restated as gathers and scatters, so that their derivatives are sparse."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._engine import tuning
from simjac._engine.jaxpr import differentials, jaxprs
from simjac._engine.jaxpr.rewrites import Rewrite


def sizes(eqn: Any) -> tuple[int, int, int, int]:
    """Of a `dot_general`: its batch, its rows, the length of its sums, and its columns."""
    (contracted, _), (batch, _) = eqn.params["dimension_numbers"]
    left, right = (var.aval for var in eqn.invars)
    count, length = (math.prod(left.shape[axis] for axis in own) for own in (batch, contracted))
    each = max(count * length, 1)
    return count, left.size // each, length, right.size // each


def _stacked(eqn: Any, side: int, x: Any) -> Any:
    """An operand as (batch, summed, free)."""
    contracted, batch = (own[side] for own in eqn.params["dimension_numbers"])
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *contracted)]
    count, _, length, _ = sizes(eqn)
    return x.transpose(*batch, *contracted, *free).reshape(count * length, -1)


def without_zeros(eqn: Any, supports: Sequence[np.ndarray | None]) -> Rewrite:
    """A product with a factor that is mostly zeros. A support marks what may be nonzero."""
    (count, rows, length, columns), out = sizes(eqn), eqn.outvars[0].aval
    found = {
        side: np.nonzero(_stacked(eqn, side, support))
        for side, support in enumerate(supports)
        if support is not None and np.count_nonzero(support) <= tuning.MAX_DENSITY * support.size
    }
    if not found or out.dtype == bool:
        return None
    narrow = lambda index: index.astype(np.int32)

    def of_one(*operands: jax.Array) -> jax.Array:
        ((side, (inner, free)),) = found.items()
        thin, full = (_stacked(eqn, i, operands[i]).astype(out.dtype) for i in (side, 1 - side))
        terms = thin[narrow(inner), narrow(free)][:, None] * full[narrow(inner)]
        total = jnp.zeros((count * thin.shape[1], full.shape[1]), out.dtype)
        total = total.at[narrow(inner // length * thin.shape[1] + free)].add(terms)
        total = total.reshape(count, thin.shape[1], full.shape[1])
        return (total.mT if side else total).reshape(out.shape)

    def of_both(*operands: jax.Array) -> jax.Array:
        left, right = (_stacked(eqn, i, x).astype(out.dtype) for i, x in enumerate(operands))
        (inner, row), (keys, column) = found[0], found[1]
        first, last = (np.searchsorted(keys, inner, side) for side in ("left", "right"))
        mine = np.repeat(np.arange(len(inner)), last - first)
        partner = np.arange(len(mine)) + (last - np.cumsum(last - first))[mine]
        inner, row, column = narrow(inner[mine]), narrow(row[mine]), narrow(column[partner])
        at = (inner // length * rows + row) * columns + column
        terms = left[inner, row] * right[inner, column]
        return jnp.zeros(out.size, out.dtype).at[at].add(terms).reshape(out.shape)

    return of_one if len(found) == 1 else of_both


def by_parts(eqn: Any) -> Rewrite:
    """A complex product as four real ones."""
    real = np.finfo(eqn.outvars[0].aval.dtype).dtype
    dot = functools.partial(eqn.primitive.bind, **eqn.params | {"preferred_element_type": real})

    def product(*factors: jax.Array) -> jax.Array:
        (a, b), (c, d) = ((x.real.astype(real), x.imag.astype(real)) for x in factors)
        return jax.lax.complex(dot(a, c) - dot(b, d), dot(a, d) + dot(b, c))

    return product


def _bcoo_product(eqn: Any, data: jax.Array, indices: jax.Array, dense: jax.Array) -> jax.Array:
    """As in JAX, repeated entries add up, and those out of range count for nothing."""
    (summed, dense_summed), (batch, dense_batch) = eqn.params["dimension_numbers"]
    shape, out = eqn.params["lhs_spinfo"].shape, eqn.outvars[0].aval
    *stacked, stored, sparse = indices.shape
    entries = (*shape[: len(stacked)], stored)
    coordinates = [*np.indices(entries, np.int32, sparse=True)[:-1], *jnp.unstack(indices, axis=-1)]
    at = lambda axes: tuple(jnp.broadcast_to(coordinates[axis], entries) for axis in axes)
    free = [axis for axis in range(dense.ndim) if axis not in (*dense_batch, *dense_summed)]
    dense = dense.transpose(*dense_batch, *dense_summed, *free).astype(out.dtype)
    taken = dense.at[at([*batch, *summed])].get(mode="fill", fill_value=0)
    block, across = shape[len(stacked) + sparse :], dense.shape[dense.ndim - len(free) :]
    taken = jnp.broadcast_to(taken, entries + across).reshape(*entries, *[1] * len(block), *across)
    terms = data.astype(out.dtype).reshape(*data.shape, *[1] * len(across)) * taken
    kept = [*batch, *(axis for axis in range(len(coordinates)) if axis not in (*batch, *summed))]
    if not kept:
        return terms.sum(tuple(range(len(entries))), out.dtype)
    return jnp.zeros(out.shape, out.dtype).at[at(kept)].add(terms, mode="drop")


def _bcsr_product(eqn: Any, data: Any, columns: Any, starts: Any, dense: Any) -> jax.Array:
    @functools.partial(jnp.vectorize, signature="(n),(m)->(n,2)")
    def coordinates(columns: jax.Array, starts: jax.Array) -> jax.Array:
        rows = jnp.zeros_like(columns).at[starts].add(1, mode="drop").cumsum(dtype=columns.dtype)
        return jnp.stack([rows - 1, columns], axis=1)

    return _bcoo_product(eqn, data, coordinates(columns, starts), dense)


_PRODUCTS: dict[str, Callable[..., jax.Array]] = {
    "bcoo_dot_general": _bcoo_product,
    "bcsr_dot_general": _bcsr_product,
}
_PARAMETERS = {"dimension_numbers", "preferred_element_type", "lhs_spinfo"}


def of_sparse_arrays(eqn: Any) -> Rewrite:
    """A primitive of `jax.experimental.sparse`. Most are implemented by plain indexing."""
    if product := _PRODUCTS.get(eqn.primitive.name):
        return functools.partial(product, eqn) if eqn.params.keys() == _PARAMETERS else None
    plain = functools.partial(eqn.primitive.impl, **eqn.params)
    try:
        jaxpr = differentials.attempt(plain, [var.aval for var in eqn.invars]).jaxpr
    except differentials.NoRule:
        return None
    return None if jaxprs.contains(jaxpr, {eqn.primitive.name}) else plain


def aligned(dimensions: Any, side: int, x: Any, ranks: Sequence[int]) -> Any:
    """A factor with the axes of the result, some of length one, and then those that are summed."""
    summed, batch = dimensions
    free = [[d for d in range(n) if d not in (*b, *s)] for n, b, s in zip(ranks, batch, summed)]
    start = len(batch[0]) + (0 if side else len(free[0]))
    turned = jnp.transpose(x, (*batch[side], *free[side], *summed[side]))
    return jnp.expand_dims(turned, range(start, start + len(free[1 - side])))
