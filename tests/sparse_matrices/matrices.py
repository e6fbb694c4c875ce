"""Small matrices for the solves, and awkward ways to store them."""

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCOO


def laplacian(*sides):
    line = lambda n: sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))
    total = line(sides[0])
    for side in sides[1:]:
        total = sp.kronsum(total, line(side))
    return sp.csr_array(total)


def springs(*sides, width=1, seed=0):
    """Positive definite, with `width` unknowns at each node of a grid."""
    a = sp.kron(laplacian(*sides), np.ones((width, width)), format="csr")
    a.data = np.random.default_rng(seed).uniform(-1, 1, a.nnz)
    a = a + a.T
    return sp.csr_array(a + sp.diags_array(abs(a).sum(axis=1) + 0.1))


def saddle_point(side=7):
    k = springs(side, side)
    b = sp.eye_array(10, side**2) - sp.eye_array(10, side**2, k=13)
    return sp.block_array([[None, b], [b.T, k]], format="csr")


def scrambled(a, dtype=float, padding=np.nan):
    """A BCOO in random order, with repeats, negative indices and padding."""
    a, rng = sp.coo_array(a), np.random.default_rng(1)
    n, indices = a.shape[0], np.stack(a.coords, axis=1)
    data = np.concatenate([a.data[:5] / 4, a.data[:5] * 0.75, a.data[5:], [padding] * 3])
    indices = np.concatenate([indices[:5] - n, indices, [[n, n], [0, n], [n + 3, 1]]])
    order = rng.permutation(len(data))
    return BCOO((jnp.asarray(data[order], dtype), jnp.asarray(indices[order])), shape=a.shape)


def refilled(a, data):
    return BCOO((data, a.indices), shape=a.shape)


def dense(a):
    return jnp.zeros(a.shape, a.dtype).at[tuple(a.indices.T)].add(a.data, mode="drop")
