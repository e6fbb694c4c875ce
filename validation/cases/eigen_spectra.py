"""Matrices built from chosen spectra: other sizes, several clusters, and every size of gap.

The true derivatives come from SciPy's Sylvester solver and the Frechet derivative of its `expm`,
neither of which has any trouble with repeated eigenvalues.
"""

import jax.numpy as jnp
import numpy as np
import scipy.linalg

import simjac as sj
from validation import Derivative, case, plain

GAPS = (1e-16, 1e-14, 1e-12, 1e-10, 1e-8, 1e-6, 1e-3)


def hermitian(x):
    return (x + x.conj().T) / 2


def problem(spectrum, dtype=float):
    """A matrix with this spectrum, its eigenvectors, and Hermitian weights for a loss."""
    n, rng = len(spectrum), np.random.default_rng(len(spectrum))
    real, imaginary = rng.normal(size=(2, 2, n, n))
    seed, weights = real + 1j * imaginary if dtype is complex else real
    q = np.linalg.qr(seed)[0]
    return hermitian((q * spectrum) @ q.conj().T), q, hermitian(weights)


def both(loss, **fields):
    return Derivative(lambda x: loss(sj.linalg, x), plain=lambda x: loss(plain, x), **fields)


def written_out_projector(spectrum, start, stop, dtype=float):
    a, q, weights = problem(spectrum, dtype)
    inside, outside = q[:, start:stop], np.delete(q, np.s_[start:stop], axis=1)
    block = lambda left, x, right: left.conj().T @ x @ right
    coupling = scipy.linalg.solve_sylvester(
        -block(outside, a, outside), block(inside, a, inside), block(outside, weights, inside)
    )
    truth = 2 * hermitian(outside @ coupling @ inside.conj().T)

    def loss(linalg, a):
        v = linalg.eigh(a)[1][:, start:stop]
        return jnp.trace(v.conj().T @ weights @ v).real

    at = a.astype(np.float32) if dtype is np.float32 else a
    return both(loss, at=at, truth=truth.conj())


def exponential(spectrum, dtype=float):
    a, _, weights = problem(spectrum, dtype)
    loss = lambda linalg, a: jnp.trace(weights @ linalg.matrix_function(jnp.exp, a)).real
    return both(loss, at=a, truth=scipy.linalg.expm_frechet(a, weights)[1].conj())


@case
def triple_cluster():
    """The projector on three equal eigenvalues of five."""
    spectrum = [-1, 2, 2, 2, 3]
    return {
        "float64": written_out_projector(spectrum, 1, 4),
        "float32": written_out_projector(spectrum, 1, 4, np.float32),
    }


@case
def several_clusters():
    """Clusters of two, three and five in a matrix of twelve."""
    spectrum = [0, 0, 0.5, 1, 1, 1, 1.5, 2, 2, 2, 2, 2]
    return {
        "projector": written_out_projector(spectrum, 0, 6),
        "isolated": written_out_projector(spectrum, 6, 7),
        "exponential": exponential(spectrum),
    }


@case
def complex_clusters():
    """Two repeated pairs of a complex Hermitian matrix."""
    spectrum = [-1, -1, 0.5, 2, 2]
    return {
        "projector": written_out_projector(spectrum, 3, 5, complex),
        "exponential": exponential(spectrum, complex),
    }


@case
def generalised_pair():
    """The sum of a repeated pair of eigenvalues of a v = w b v, differentiated in b."""
    standard, q, weights = problem([1.5, 1.5, 2, 4])
    root = scipy.linalg.expm(weights / 4)
    a, v = root @ standard @ root, np.linalg.solve(root, q[:, :2])
    loss = lambda linalg, b: jnp.sum(linalg.eigh(a, b)[0][:2])
    return both(loss, at=root @ root, truth=-1.5 * v @ v.T, value=3.0)


@case
def log_determinant_hessian():
    """The Hessian of a sum of logarithms, as in a harmonic free energy, at a triple eigenvalue."""
    a, _, direction = problem([0.5, 2, 2, 2])
    inverse = np.linalg.inv(a)
    loss = lambda linalg, a: linalg.spectral_sum(jnp.log, a)
    return both(loss, at=a, truth=-inverse @ direction @ inverse, direction=direction)


@case
def closing_gap():
    """The projector on a pair, and the matrix exponential, as the pair's gap closes."""
    checks = {}
    for gap in GAPS:
        spectrum = [1, 1 + gap, 2, 3]
        checks[f"projector-{gap:.0e}"] = written_out_projector(spectrum, 0, 2)
        checks[f"exponential-{gap:.0e}"] = exponential(spectrum)
    return checks


@case
def written_out_exponential():
    """v exp(w) v^T at a repeated pair. `jax.grad` sees only a rule for w and v, so NaN passes."""
    a, _, weights = problem([1, 1, 2, 3])

    def loss(linalg, a):
        w, v = linalg.eigh(a)
        return jnp.trace(weights @ (v * jnp.exp(w)) @ v.T)

    return both(loss, at=a, truth=scipy.linalg.expm_frechet(a, weights)[1], may_refuse=True)


@case
def vector_in_cluster():
    """One eigenvector of a repeated pair, which is not even continuous."""
    a, _, weights = problem([1, 1, 2, 3])

    def loss(linalg, a):
        v = linalg.eigh(a)[1][:, 0]
        return v @ weights @ v

    return both(loss, at=a, truth=None)
