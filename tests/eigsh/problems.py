"""Matrices with known spectra, and the kinds in which eigsh takes them."""

import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR

from simjac.sparse import Operator

KINDS = {
    "scipy": sp.csc_matrix,
    "dense": np.asarray,
    "bcoo": BCOO.fromdense,
    "bcsr": BCSR.fromdense,
    "operator": lambda a: Operator(jnp.matmul, jnp.asarray(a), a.shape),
}


def chain(n):
    return sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n)).tocsr()


def chain_values(n):
    return 4 * np.sin(np.arange(1, n + 1) * np.pi / (2 * n + 2)) ** 2


def ring(n):
    return (chain(n) - sp.eye_array(n, k=n - 1) - sp.eye_array(n, k=1 - n)).tocsr()


def ring_values(n):
    return np.sort(4 * np.sin(np.arange(n) * np.pi / n) ** 2)


def product(line, values, dimensions):
    """The Laplacian of a product of graphs, and its ascending eigenvalues."""
    total, sums = line, values
    for _ in range(dimensions - 1):
        total, sums = sp.kronsum(total, line), np.add.outer(sums, values).ravel()
    return sp.csr_array(total), np.sort(sums)


def banded(n, seed, is_complex=False):
    """Hermitian and indefinite, with distinct eigenvalues."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, n)) + (1j * rng.normal(size=(n, n)) if is_complex else 0)
    x = np.triu(np.tril(x, 2), -2)
    return (x + x.conj().T) / 2


def mass(n, seed, is_complex=False):
    x = banded(n, seed, is_complex)
    return x @ x / 4 + np.eye(n)


def expected(a, m, k, sigma, which):
    """What SciPy's documentation says that the arguments select, from LAPACK's whole spectrum."""
    w = scipy.linalg.eigvalsh(a, m)
    t = w if sigma is None else 1 / (w - sigma)
    order = np.argsort(np.abs(t) if which[1] == "M" else t)
    low = {"S": k, "L": 0, "B": k // 2}[which[0]]
    return np.sort(w[np.r_[order[:low], order[len(w) - (k - low) :]]])


def assert_pairs(a, m, found, values, tolerance=1e-11):
    w, v = map(np.asarray, found)
    scale, mv = abs(a).sum(axis=1).max() or 1, v if m is None else m @ v
    np.testing.assert_allclose(w, values, rtol=0, atol=tolerance * scale)
    np.testing.assert_allclose(v.conj().T @ mv, np.eye(len(w)), rtol=0, atol=10 * tolerance)
    assert np.abs(a @ v - mv * w).max() <= 10 * tolerance * scale
    assert np.all(np.diff(w) >= 0)
