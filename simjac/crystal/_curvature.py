"""The leading rows of a Hessian, as a dense matrix."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from simjac._engine.extend import TooLargeError, grad, hessian

_FEW_ROWS = 48  # these cost about as much one by one, and compile sooner


def gradient_and_rows(
    energy: Callable[[jax.Array], jax.Array],
    zero: jax.Array,
    rows: int,
    is_dense: bool,
    probe: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """At the flat `zero`. `is_dense` says that every coordinate acts on every other.

    The Hessian's product with any `probe` comes as one more row.
    """
    gradient = grad(energy)
    if rows > _FEW_ROWS and not is_dense:
        try:
            matrix = hessian(energy, sparse=True)(zero)
        except TooLargeError:  # one row at a time needs only the memory of a gradient
            pass
        else:
            row, column = jax.lax.optimization_barrier(matrix.indices).T
            found = jnp.zeros((rows + (probe is not None), zero.size), zero.dtype)
            found = found.at[row, column].add(jnp.where(row < rows, matrix.data, 0), mode="drop")
            if probe is not None:
                found = found.at[rows, row].add(matrix.data * probe[column], mode="drop")
            return gradient(zero), found

    @jax.checkpoint
    def one(_: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        direction = (jnp.arange(zero.size) == k).astype(zero.dtype)
        if probe is not None:
            direction = jnp.where(k == rows, probe, direction)
        return jax.jvp(gradient, (zero,), (direction,))

    return jax.lax.scan(one, zero, jnp.arange(rows + (probe is not None)))
