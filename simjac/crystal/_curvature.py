"""The leading rows of a Hessian, as a dense matrix."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from simjac._engine.extend import TooLargeError, grad, hessian

_FEW_ROWS = 48  # these cost about as much one by one, and compile sooner


def gradient_and_rows(
    energy: Callable[[jax.Array], jax.Array], zero: jax.Array, rows: int, is_dense: bool
) -> tuple[jax.Array, jax.Array]:
    """At the flat `zero`. `is_dense` says that every coordinate acts on every other."""
    gradient = grad(energy)
    if rows > _FEW_ROWS and not is_dense:
        try:
            matrix = hessian(energy, sparse=True)(zero)
        except TooLargeError:  # one row at a time needs only the memory of a gradient
            pass
        else:
            row, column = jax.lax.optimization_barrier(matrix.indices).T
            found = jnp.zeros((rows, zero.size), zero.dtype)
            return gradient(zero), found.at[row, column].add(matrix.data, mode="drop")

    @jax.checkpoint
    def one(_: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(gradient, (zero,), ((jnp.arange(zero.size) == k).astype(zero.dtype),))

    return jax.lax.scan(one, zero, jnp.arange(rows))
