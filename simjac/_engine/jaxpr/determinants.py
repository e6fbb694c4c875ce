"""A determinant with finite derivatives at every matrix. JAX's own rule divides by its pivots."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# The size of the last block, and so the highest order that is exact at any rank.
EXPANDED = 4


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


@functools.partial(jnp.vectorize, signature="(n,n)->()")
def det(a: jax.Array) -> jax.Array:
    """Eliminates with complete pivoting, so that a pivot is zero only if all the rest is too.

    The last block takes its value from LU, which is accurate, and its derivatives from minors.
    """
    product = jnp.ones((), a.dtype)
    while len(a) > EXPANDED:
        place = jnp.arange(len(a))
        row, column = jnp.divmod(jnp.argmax(abs(lax.stop_gradient(a))), len(a))
        swapped = lambda k, place=place: jnp.where(place == k, 0, jnp.where(place == 0, k, place))
        a = a[swapped(row)][:, swapped(column)]
        product *= jnp.where((row == 0) == (column == 0), a[0, 0], -a[0, 0])
        a = a[1:, 1:] - a[1:, :1] / jnp.where(a[0, 0] == 0, 1, a[0, 0]) * a[:1, 1:]
    rows = [jnp.unstack(row) for row in jnp.unstack(a)]
    polynomial = expanded(rows, lambda op, x, y: getattr(lax, op)(x, y))
    zero = polynomial - lax.stop_gradient(polynomial)
    return product * (jnp.linalg.det(lax.stop_gradient(a)) + zero)
