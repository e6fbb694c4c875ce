"""Perturbation theory in a frozen eigenbasis, as series that JAX can differentiate.

There the problem is (W + E) Z = (1 + S) Z (W + L): W holds the eigenvalues, and E and S are the
displacements of a and b. The shift L keeps a whole block for each cluster, so nothing is divided by
a gap inside one, and Z is as smooth as the clusters' subspaces are.
"""

import jax.numpy as jnp
from jax import Array

from simjac.linalg._clusters import gaps, same_cluster, tolerances
from simjac.linalg._decompose import Spectrum
from simjac.linalg._matrices import adjoint, hermitian_part, matmul
from simjac.linalg._series import displacement


def in_basis(v: Array, x: Array) -> Array:
    """The displacement of the Hermitian part of `x`, in the basis `v`."""
    return matmul(adjoint(v), hermitian_part(displacement(x)), v)


def inverse_root(s: Array, order: int) -> Array:
    """(1 + s) ** -1/2, to `order` in the matrix s."""
    total = term = jnp.eye(s.shape[-1], dtype=s.dtype)
    for k in range(1, order + 1):
        term = (s if k == 1 else matmul(term, s)) * (1 / (2 * k) - 1)
        total = total + term
    return total


def clusters_and_gaps(spectrum: Spectrum) -> tuple[Array, Array]:
    """The mask of the clusters, and the inverse gaps between them."""
    w, v, scale = spectrum
    cluster = same_cluster(w, scale, tolerances(len(w), w.dtype).cluster)
    return cluster, jnp.where(cluster, 0, 1 / gaps(w)).astype(v.dtype)


def first_order(spectrum: Spectrum, e: Array, s: Array | None) -> tuple[Array, Array]:
    """L and Z - 1, to first order."""
    cluster, inverse_gap = clusters_and_gaps(spectrum)
    if s is not None:
        half = spectrum.w.astype(e.dtype) / 2
        e = e - s * (half[:, None] + half[None, :])
    # Antisymmetrising last makes the transpose subtract before it divides by a small gap.
    turn = e * (inverse_gap / 2)
    turn = turn - adjoint(turn)
    return jnp.where(cluster, e, 0), turn if s is None else turn - s / 2


def higher_order(spectrum: Spectrum, e: Array, s: Array | None, order: int) -> tuple[Array, Array]:
    """L and Z - 1, to `order`.

    A column meets only the gaps to its own eigenvalue. So an isolated eigenvector stays exact,
    however close the other eigenvalues are to each other.
    """
    cluster, inverse_gap = clusters_and_gaps(spectrum)
    w = spectrum.w.astype(e.dtype)[None, :]
    identity = jnp.eye(e.shape[-1], dtype=e.dtype)

    residual = e if s is None else e - s * w
    shift, turn = jnp.where(cluster, residual, 0), residual * inverse_gap
    for _ in range(order - 1):  # each pass gains one order
        moved = matmul(turn, shift)
        residual = e + matmul(e, turn) - moved
        if s is not None:
            residual -= matmul(s, (identity + turn) * w + shift + moved)
        shift, turn = jnp.where(cluster, residual, 0), residual * inverse_gap

    z = identity + turn
    excess = matmul(adjoint(turn), turn)
    if s is not None:
        excess += matmul(adjoint(z), s, z)
    excess = jnp.where(cluster, excess, 0)
    root = inverse_root(excess, order)
    return matmul(identity + excess, root, shift, root), matmul(z, root) - identity
