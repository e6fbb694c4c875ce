"""Small helpers on stacks of matrices, and the checks of what users pass as one."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.sparse import JAXSparse

# Up to this size, arithmetic across the batch beats a library call for each matrix.
SMALL = 3


def is_small(x: Any) -> bool:
    """Whether everything about these matrices is written out as scalar arithmetic."""
    return 1 < x.shape[-1] <= SMALL and jnp.issubdtype(x.dtype, jnp.floating)


def adjoint(x: Array) -> Array:
    return jnp.conj(jnp.swapaxes(x, -1, -2))


def hermitian_part(x: Array) -> Array:
    return x / 2 + adjoint(x) / 2  # halved first, so that nothing overflows


def matmul(*factors: Array) -> Array:
    return reduce(partial(jnp.matmul, precision="highest"), factors)


def on_diagonal(n: int) -> Array:
    return jnp.eye(n, dtype=bool)


def diagonal(x: Array) -> Array:
    return jnp.sum(jnp.where(on_diagonal(x.shape[-1]), x, 0), axis=-2)


def diagonal_matrix(x: Array) -> Array:
    return jnp.where(on_diagonal(x.shape[-1]), x[..., None, :], 0)


def largest(x: Array) -> Array:
    """The largest magnitude in each matrix, with both axes kept."""
    return jnp.max(jnp.abs(x), axis=(-2, -1), keepdims=True, initial=0)


def column_norms(x: Array) -> Array:
    """Euclidean norms, shaped as a row, whose squares need not be representable."""
    unit = largest(x)
    scaled = jnp.abs(x) / jnp.where(unit > 0, unit, 1)
    return unit * jnp.sqrt(jnp.sum(scaled**2, axis=-2, keepdims=True))


def as_matrices(caller: str, square: bool = True, **given: Any) -> list[Any]:
    """Gives the arguments one floating dtype and one batch shape. Each None stays None."""
    arrays = {}
    for position, (name, value) in enumerate(given.items()):
        if value is None and position > 0:
            continue
        if isinstance(value, JAXSparse) or hasattr(value, "toarray"):
            raise TypeError(
                f"{caller} needs a dense `{name}`, but found a sparse {type(value).__name__}. "
                "Call .todense() on it, or use sj.linalg.eigsh."
            )
        if value is None:
            raise TypeError(f"{caller} needs a matrix `{name}`, but found None.")
        array = arrays[name] = jnp.asarray(value)
        if array.ndim < 2 or (square and array.shape[-1] != array.shape[-2]):
            wanted = "square, of shape (..., n, n)" if square else "a matrix, of shape (..., m, n)"
            raise ValueError(f"{caller} needs `{name}` to be {wanted}, but found {array.shape}.")

    shapes = ", ".join(f"`{name}` has shape {x.shape}" for name, x in arrays.items())
    if len({x.shape[-2:] for x in arrays.values()}) > 1:
        raise ValueError(f"{caller} needs matrices of the same size, but {shapes}.")
    try:
        shape = jnp.broadcast_shapes(*(x.shape for x in arrays.values()))
    except ValueError:
        raise ValueError(f"{caller} needs batch shapes that broadcast, but {shapes}.") from None

    dtype = jnp.result_type(*arrays.values(), float)
    if jnp.finfo(dtype).bits < 32:
        dtype = jnp.dtype("float32")
    converted = {
        name: jnp.broadcast_to(jax.lax.convert_element_type(x, dtype), shape)
        for name, x in arrays.items()
    }
    return [converted.get(name) for name in given]
