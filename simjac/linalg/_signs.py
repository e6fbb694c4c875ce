"""The sign and phase of an eigenvector: its product with a fixed vector is real and positive."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from simjac.linalg._matrices import column_norms

# Of 400,000 offsets into the hash, this one keeps furthest from orthogonal to small integer
# vectors, such as (1, -2, 1), and to the modes of chains of up to 16 sites.
_OFFSET = 100668


def sign_vector(n: int) -> np.ndarray:
    """The fixed vector: hashed entries in [0.5, 1.5), each independent of `n`."""
    x = (np.arange(n, dtype=np.uint64) + np.uint64(_OFFSET)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> np.uint64(31))) / 2.0**64 + 0.5


def generic_matrix(rows: int, columns: int, dtype: DTypeLike) -> Array:
    """A fixed matrix with no structure, whose entries have parts of magnitude in [0.5, 1)."""

    def part(salt: int) -> Array:
        i, j = jnp.indices((rows, columns), dtype=jnp.uint32)
        x = i * np.uint32(0x9E3779B1) + j * np.uint32(0x7FEB352D) + np.uint32(salt)
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        centred = (x >> 8).astype(jnp.finfo(dtype).dtype) / 2**24 - 0.5
        return jnp.where(centred < 0, centred - 0.5, centred + 0.5).astype(dtype)

    return part(1) + 1j * part(2) if jnp.issubdtype(dtype, jnp.complexfloating) else part(1)


def anchors(v: Array, reference: Array | None = None) -> Array:
    """What each column of `v` is aligned with: the reference's, unless the two are orthogonal."""
    fixed = jnp.asarray(sign_vector(v.shape[-2])[:, None], v.dtype)
    if reference is None:
        return fixed
    overlap = jnp.abs(jnp.sum(jnp.conj(reference) * v, axis=-2, keepdims=True))
    least = float(jnp.finfo(v.dtype).eps) ** 0.5 * column_norms(reference) * column_norms(v)
    return jnp.where(overlap > least, reference, fixed)


def align(v: Array, anchor: Array) -> Array:
    """Makes the product of each column with its anchor real and positive. Differentiable."""
    overlap = jnp.sum(jnp.conj(anchor) * v, axis=-2, keepdims=True)
    if not jnp.iscomplexobj(v):
        return jnp.where(overlap < 0, -v, v)
    overlap = jnp.where(overlap == 0, 1, overlap)
    return v * (jnp.conj(overlap) / jnp.abs(overlap).astype(v.dtype))


def fix_signs(v: Array, reference: Array | None = None) -> Array:
    """Puts the columns of `v`, of shape (..., n, k), in the package's convention."""
    return align(v, anchors(v, reference))
