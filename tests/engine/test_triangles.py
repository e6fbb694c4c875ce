"""An operation that reads one triangle has no slope by the other. Values are finite differences."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as linalg
import numpy as np
import pytest
from engine.checks import assert_close
from jax import lax

import simjac as sj

RANDOM = np.random.default_rng(0)
A = RANDOM.normal(size=(4, 4)) + np.diag([6.0, 8.0, 11.0, 15.0])
B, DIRECTION = RANDOM.normal(size=4), RANDOM.normal(size=(4, 4))
SCALES = np.linspace(1, 2, 70)[:, None, None]


def skewed(a):
    return a + 0.3j * jnp.sin(a) * (1 - np.eye(4))


def definite(a, lower=False):
    return linalg.solve(a, B, assume_a="pos", lower=lower)


READERS = {
    "cholesky": linalg.cholesky,
    "written out": lambda a: lax.linalg.cholesky(SCALES * a, symmetrize_input=False) / 70,
    "complex": lambda a: linalg.cholesky(skewed(a), lower=True).imag,
    "in a loop": lambda a: lax.fori_loop(
        0, 20, lambda _, u: linalg.cho_solve(linalg.cho_factor(a), B + 5 * u), B
    ),
    "solve": lambda a: definite(a) + 2 * definite(skewed(a), lower=True).imag,
    "mapped solve": lambda a: jax.vmap(definite, 2)(jnp.stack([a, 2 * a], 2)),
    "eigvalsh": lambda a: jnp.linalg.eigvalsh(a, symmetrize_input=False),
    "eigh": lambda a: jnp.linalg.eigh(a, UPLO="U", symmetrize_input=False)[1] ** 2,
}


@pytest.mark.parametrize("name", READERS)
def test_gradient_and_hessian(name):
    def f(a):
        y = READERS[name](a).ravel()
        return jnp.sin(y) @ np.cos(np.arange(y.size))

    along, h = jax.jit(lambda t: f(A + t * DIRECTION)), 1e-2
    values = np.array([along(k * h) for k in range(-2, 3)])
    assert_close(np.vdot(sj.grad(f)(A), DIRECTION), values @ [1, -8, 0, 8, -1] / (12 * h), 1e-6)
    curvature = np.einsum("ijkl,ij,kl", sj.hessian(f)(A), DIRECTION, DIRECTION)
    assert_close(curvature, values @ [-1, 16, -30, 16, -1] / (12 * h * h), 1e-5)
