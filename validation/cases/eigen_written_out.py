"""Programs as people write them, with `jnp.linalg`, as a gap closes.

Each is compared with a form of the same function that decomposes nothing.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.numpy.linalg import inv

from validation import Sweep, case, plain
from validation.cases.eigen_spectra import hermitian, problem


def closing(spectrum, dtype=float):
    """From a gap to a matrix in which each repeated eigenvalue is that far above the last."""
    place = np.array([spectrum[:i].count(w) for i, w in enumerate(spectrum)])
    return lambda gap: problem(spectrum + gap * place, dtype)[0]


def weighted(x):
    return jnp.sum(np.random.default_rng(0).normal(size=x.shape) * x).real


def iterated(step, start, count):
    return jax.lax.fori_loop(0, count, lambda _, x: step(x), start)


def isometry(x):
    """The unitary polar factor, by Newton's iteration. Of a Hermitian matrix, it is the sign."""
    return iterated(lambda u: (u + inv(u).conj().T) / 2, x, 12)


def below(level, a):
    one = jnp.eye(len(a))
    return (one - isometry(hermitian(a) - level * one)) / 2


def root(a):
    return iterated(lambda x: (x + inv(x) @ hermitian(a)) / 2, jnp.eye(len(a)), 8)


def exponential(a):
    """By Taylor's series for a / 64, squared six times."""
    one = total = jnp.eye(len(a))
    for k in range(10, 0, -1):
        total = one + hermitian(a) @ total / (64 * k)
    return iterated(lambda x: x @ x, total, 6)


def both_ways(written, reference, at, order=1):
    return Sweep(lambda x: weighted(written(x)), lambda x: weighted(reference(x)), at, order)


@case
def written_projector():
    """The projector on a cluster, and on a single vector beside one."""
    cluster, beside = closing([-1, 2, 2, 2, 4]), closing([1, 1, 3], complex)
    single = lambda a: plain.projector(a, 2, 3)
    return {
        "triple": both_ways(
            lambda a: plain.projector(a, 1, 4), lambda a: below(3, a) - below(0, a), cluster
        ),
        "beside-complex": both_ways(single, lambda a: jnp.eye(3) - below(2, a), beside),
    }


@case
def written_square_root():
    """v sqrt(w) v^T, near the identity."""
    written, at = lambda a: plain.matrix_function(jnp.sqrt, a), closing([1, 1, 1])
    return {
        "gradient": both_ways(written, root, at),
        "hessian": both_ways(written, root, at, order=2),
    }


@case
def written_exponential():
    """v exp(w) v^H, for two clusters of a complex matrix."""
    written = lambda a: plain.matrix_function(jnp.exp, a)
    return both_ways(written, exponential, closing([-1, -1, 0.5, 2, 2], complex))


@case
def written_fermi():
    """A density matrix, with a repeated level inside the Fermi edge."""

    def density(h):
        w, v = jnp.linalg.eigh(h)
        return jnp.einsum("ik,k,jk->ij", v, jax.nn.sigmoid(-w / 0.05), v)

    reference = lambda h: inv(jnp.eye(4) + exponential(h / 0.05))
    return both_ways(density, reference, closing([-0.5, 0.03, 0.03, 0.2]))


@case
def written_generalised():
    """The inverse of a, from a v = w b v reduced by Cholesky's factor."""
    factor, standard = problem([0.5, 0.8, 1, 2])[0] + 0.1, closing([1.5, 1.5, 2, 4])

    def inverse(pair):
        w, v = plain.eigh(hermitian(pair[0]), pair[1])
        return v @ jnp.diag(1 / w) @ v.T

    at = lambda gap: np.stack([factor @ standard(gap) @ factor, factor @ factor])
    return both_ways(inverse, lambda pair: inv(hermitian(pair[0])), at)


@case
def written_ogden():
    """The Hessian of Ogden's energy in the principal stretches, near rest."""

    def energy(f):
        a, b, c = jnp.sqrt(jnp.linalg.eigvalsh(f.T @ f))
        return a + b + c + (a**-2 + b**-2 + c**-2) / 2 + jnp.log(a * b * c) ** 2

    def reference(f):
        volume = jnp.log(jnp.linalg.det(f)) ** 2
        return jnp.trace(root(f.T @ f)) + jnp.sum(inv(f) ** 2) / 2 + volume

    return Sweep(energy, reference, closing([1, 1, 1]), order=2)


@case
def written_rotation():
    """u @ vt, as in Kabsch's fit of a regular tetrahedron."""
    turn, stretch = problem([1, 2, 3])[1], closing([1, 1, 1])
    written, at = lambda x: plain.polar(x)[0], lambda gap: turn @ stretch(gap)
    return {
        "gradient": both_ways(written, isometry, at),
        "hessian": both_ways(written, isometry, at, order=2),
    }
