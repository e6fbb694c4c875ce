"""The part of a dense cotangent that lies on a sparse pattern."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from simjac.sparse._entries import (
    Sparse,
    as_sparse,
    coordinates,
    over_batch,
    to_scipy,
    with_buffers,
)


def _sample_dense(like: Sparse, dense: jax.Array) -> jax.Array:
    return dense.at[coordinates(like)].get(mode="fill", fill_value=0)


def _sample_factors(like: Sparse, u: jax.Array, v: jax.Array) -> jax.Array:
    left, right = (
        factor.at[index].get(mode="fill", fill_value=0)
        for factor, index in zip((u, v), coordinates(like))
    )
    return jnp.sum(left * right, axis=-1)


def _factors(pair: Any, shape: tuple[int, ...]) -> list[jax.Array]:
    factors = [jnp.asarray(factor) for factor in pair]
    found = [factor.shape for factor in factors]
    factors = [f[..., None] if f.ndim == len(shape) - 1 else f for f in factors]
    rank = factors[0].shape[-1:] if factors else ()
    if [f.shape for f in factors] != [(*shape[:-2], size, *rank) for size in shape[-2:]]:
        raise ValueError(
            f"Factors of a cotangent of shape {shape} must be a pair (u, v) of shapes "
            f"({shape[-2]}, k) and ({shape[-1]}, k), or two vectors, but found {found}."
        )
    return factors


def restrict(cotangent: Any, like: Any) -> Any:
    """The entries of `cotangent` on the pattern of `like`, in the format of `like`.

    This is what the backward pass of a `jax.custom_vjp` must return for a sparse argument.
    Every copy of a duplicate entry gets the whole value, as its derivative does; padding gets 0.

    Args:
        cotangent: a dense array shaped like `like`, or factors `(u, v)` that mean u vᵀ (with no
            conjugate), which is never formed. Factors are vectors, or have k columns each.
        like: a BCOO, a BCSR or a SciPy sparse matrix. The result has its precision.
    """
    pattern = as_sparse(like)
    if not scipy.sparse.issparse(like) and pattern is not like:
        raise ValueError(
            f"restrict needs two sparse axes and no dense ones, but `like` has {like.n_sparse} "
            f"and {like.n_dense}. Convert it with BCOO.update_layout."
        )
    if isinstance(cotangent, tuple):
        data = over_batch(_sample_factors, pattern, *_factors(cotangent, pattern.shape))
    else:
        dense = jnp.asarray(cotangent)
        if dense.shape != pattern.shape:
            raise ValueError(
                f"The cotangent has shape {dense.shape}, but the matrix has shape "
                f"{pattern.shape}. Pass factors as a tuple (u, v)."
            )
        data = over_batch(_sample_dense, pattern, dense)
    if jnp.issubdtype(pattern.dtype, jnp.inexact):
        data = data.astype(jnp.result_type(pattern.dtype, 1j if jnp.iscomplexobj(data) else 1.0))
    shared = np.flatnonzero(np.not_equal(data.shape, pattern.data.shape))
    if shared.size:  # Entries that a batch shares collect the cotangents of all its members.
        data = data.sum(tuple(shared), keepdims=True)
    result = with_buffers(pattern, data)
    return type(like)(to_scipy(result)) if scipy.sparse.issparse(like) else result
