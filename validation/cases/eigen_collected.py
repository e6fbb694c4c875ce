"""Eigen-derivatives that users of JAX, PyTorch and TensorFlow have reported as failing."""

import jax.numpy as jnp

import simjac as sj
from validation import case, plain
from validation.collected import collected


def check(name, loss):
    return collected(name, loss, sj.linalg, plain)


def pair_projector(linalg, a, given):
    v = linalg.eigh(a)[1][:, :2]
    return jnp.sum(given.C * (v @ v.conj().T)).real


@case
def box_energy():
    """Two boxes in their principal frame, where LAPACK flips a vector under any perturbation."""

    def energy(linalg, points, given):
        inertia = (jnp.sum(points**2) + 3.2) * jnp.eye(3) - points.T @ points
        body = points @ linalg.eigh(inertia)[1]
        sites = jnp.concatenate([body, 1.01 * body @ plain.to_matrix(given.q).T + given.c])
        i, j = jnp.triu_indices(len(sites), 1)
        return jnp.sum(jnp.maximum(0, 1 - jnp.linalg.norm(sites[i] - sites[j], axis=1)) ** 2) / 2

    return check("box-energy", energy)


@case
def path_signs():
    """A loss that depends on signs, for vectors whose largest entries tie."""
    return check("path-signs", lambda linalg, a, given: jnp.sum(given.C * linalg.eigh(a)[1]))


@case
def symmetric_convention():
    """Distinct eigenvalues and a sign-free loss: the gradient is symmetric, as JAX's is."""
    loss = lambda linalg, a, given: jnp.sum(given.C * linalg.eigh(a)[1] ** 2)
    return check("symmetric-convention", loss)


@case
def simple_beside_pair():
    """An isolated eigenvector, while the other two eigenvalues coincide."""

    def loss(linalg, a, given):
        v = linalg.eigh(a)[1][:, 2]
        return v @ given.C @ v

    return check("simple-beside-pair", loss)


@case
def cluster_projector():
    """The projector on a repeated pair, written out from the eigenvectors."""
    return check("cluster-projector", pair_projector)


@case
def projector_tiny():
    """The same at a scale of 1e-12, where an absolute threshold would merge every eigenvalue."""
    return check("projector-tiny", pair_projector)


@case
def projector_near():
    """The same with the pair split by 1e-13, so that rounding noise is divided by the gap."""
    return check("projector-near", pair_projector)


@case
def large_distinct_f32():
    """Well separated float32 eigenvalues above 2**24."""
    return check("large-distinct-f32", lambda linalg, a, _: linalg.eigh(a)[1][0, 0] ** 2)


@case
def complex_projector():
    """The projector on a repeated pair of a complex Hermitian matrix."""
    return check("complex-projector", pair_projector)


@case
def sqrtm_identity():
    """An off-diagonal entry of the square root at the identity, where masking gives zero."""
    return check("sqrtm-identity", lambda linalg, a, _: linalg.matrix_function(jnp.sqrt, a)[0, 1])


@case
def log_strain_hessian():
    """The Hessian of a logarithmic strain energy at a multiple of the identity."""
    energy = lambda linalg, a, _: linalg.spectral_sum(lambda w: jnp.log(w) ** 2, a)
    return check("log-strain-hessian", energy)


@case
def eigenvalue_in_cluster():
    """The lower eigenvalue of a repeated pair, which has no derivative."""
    return check("eigenvalue-in-cluster", lambda linalg, a, _: linalg.eigh(a)[0][0])


@case
def kabsch_tetrahedron():
    """The best rotation between two regular tetrahedra: three equal singular values."""
    loss = lambda linalg, x, given: jnp.sum(given.C * linalg.polar(x.T @ given.Y)[0])
    return check("kabsch-tetrahedron", loss)
