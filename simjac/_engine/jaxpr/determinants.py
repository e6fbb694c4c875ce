"""A determinant whose derivatives are right at every matrix. JAX's are not at a singular one."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from simjac._engine.jaxpr import batch_axes, jaxprs, shards

# The size of the last block, and so the highest order that is exact at any rank.
EXPANDED = 4
_KINDS = {
    **dict.fromkeys(("_det", "_det_2x2", "_det_3x3"), "det"),
    **dict.fromkeys(("_slogdet_lu", "_slogdet_small"), "slogdet"),
}


def recognised(eqn: Any) -> tuple[str, int, Callable[[Any], Any]] | None:
    """Of JAX's "det" or "slogdet": which, the side, and what puts the axes of a matrix last."""
    if eqn.primitive.name != "custom_jvp_call" or len(eqn.invars) != 1:
        return None
    origin = jaxprs.name_in_jax(jaxprs.closed(eqn.params["call_jaxpr"]).jaxpr)
    kind = _KINDS.get(origin.removeprefix("numpy/linalg.py:"))
    given, out = eqn.invars[0].aval, eqn.outvars[-1].aval
    if kind is None or given.size <= out.size:
        return None
    size = math.isqrt(given.size // out.size)
    # Under vmap the axes of the batch may lie anywhere.
    found = batch_axes.independent_axes(eqn, [0], False)
    batch = [operands[0] for operands, _ in sorted(found, key=lambda pair: pair[1][-1] or 0)]
    order = [*batch, *(axis for axis in range(given.ndim) if axis not in batch)]
    if [given.shape[axis] for axis in order[len(batch) :] if given.shape[axis] > 1] != [size] * 2:
        return None
    stacked = lambda a: a.transpose(order).reshape(*out.shape, size, size)
    return kind, size, stacked


def mended(eqn: Any) -> Any:
    """The same equation, with `det` in place of JAX's."""
    kind, _, stacked = recognised(eqn) or (None, 0, None)
    if stacked and kind == "det":
        return jaxprs.replaced(eqn, lambda a: [det(stacked(a))])
    inner = functools.partial(jaxprs.map_inner, eqn, mended)
    return shards.with_axes_of(eqn, inner) if jaxprs.holds_code(eqn) else eqn


def expanded(rows: Any, apply: Callable[[str, Any, Any], Any]) -> Any:
    """The determinant as a polynomial, by minors. `apply` does the named arithmetic."""

    @functools.cache
    def minor(columns: tuple[int, ...]) -> Any:
        row = rows[len(rows) - len(columns)]
        if len(columns) == 1:
            return row[columns[0]]
        total = None
        for k, column in enumerate(columns):
            term = apply("mul", row[column], minor(columns[:k] + columns[k + 1 :]))
            total = apply("sub" if k % 2 else "add", total, term) if k else term
        return total

    return minor(tuple(range(len(rows))))


def _of_small(a: jax.Array) -> jax.Array:
    """Takes its value from JAX, which pivots, and its derivatives from minors."""
    rows = [jnp.unstack(row, axis=-1) for row in jnp.unstack(a, axis=-2)]
    polynomial = expanded(rows, lambda op, x, y: getattr(lax, op)(x, y))
    return jnp.linalg.det(lax.stop_gradient(a)) + (polynomial - lax.stop_gradient(polynomial))


def _pivots(a: jax.Array) -> jax.Array:
    """Their product is the determinant. They carry no derivative."""
    factors, swaps, _ = lax.linalg.lu(lax.stop_gradient(a))
    diagonal = jnp.diagonal(factors, axis1=-2, axis2=-1)
    stays = swaps == lax.broadcasted_iota(swaps.dtype, swaps.shape, a.ndim - 2)
    return jnp.where(stays, diagonal, -diagonal)


def _of_regular(a: jax.Array) -> jax.Array:
    sign, size = jnp.linalg.slogdet(a)
    growth = jnp.exp(size - lax.stop_gradient(size)).astype(a.dtype)
    return _pivots(a).prod(-1) * growth * (sign / lax.stop_gradient(sign))


def _completely_pivoted(a: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Orders of rows and columns in which a pivot is zero only if all the rest is; their sign."""
    place = jnp.arange(len(a), dtype=jnp.int32)

    def step(state: Any, k: Any) -> Any:
        rest, orders, sign = state
        is_left = (place >= k)[:, None] & (place >= k)[None]
        largest = jnp.argmax(jnp.where(is_left, abs(rest), -1)).astype(place.dtype)
        at = jnp.stack(jnp.divmod(largest, len(a)))[:, None]
        swaps = jnp.where(place[None] == k, at, jnp.where(place[None] == at, k, place[None]))
        rest = rest[swaps[0]][:, swaps[1]]
        rest -= jnp.outer(rest[:, k] / jnp.where(rest[k, k] == 0, 1, rest[k, k]), rest[k])
        sign = jnp.where((at == k).sum() == 1, -sign, sign)
        return (rest, jnp.take_along_axis(orders, swaps, 1), sign), None

    orders = jnp.zeros_like(a[:2], place.dtype) + place[None]
    start = lax.stop_gradient(a), orders, jnp.ones_like(a[0, 0])
    _, orders, sign = lax.scan(step, start, place[: len(a) - EXPANDED])[0]
    return orders[0], orders[1], sign


@functools.partial(jnp.vectorize, signature="(n,n)->()")
def _of_any(a: jax.Array) -> jax.Array:
    """If the leading block is singular, so is every minor that four derivatives can reach."""
    (rows, columns, sign), k = _completely_pivoted(a), len(a) - EXPANDED
    a = a[rows][:, columns]
    # JAX may take a small determinant from a formula, which rounds in another way.
    block = lax.stop_gradient(a[:k, :k])
    is_flat = (_pivots(block) == 0).any() | (jnp.linalg.slogdet(block)[0] == 0)
    leading = jnp.where(is_flat, jnp.eye(k, dtype=a.dtype), a[:k, :k])
    solved = jnp.linalg.solve(leading, a[:k, k:])
    last = a[k:, k:] - jnp.matmul(a[k:, :k], solved, precision="highest")
    return jnp.where(is_flat, 0, sign * _of_regular(leading) * _of_small(last))


def det(a: jax.Array) -> jax.Array:
    if a.shape[-1] <= EXPANDED:
        return _of_small(a)
    sizes = abs(_pivots(a))
    is_regular = sizes.min(-1) > float(jnp.finfo(a.dtype).eps) ** 0.25 * sizes.max(-1)
    return lax.cond(is_regular.all(), _of_regular, _of_any, a)
