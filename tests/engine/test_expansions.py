"""Large solves and determinants of which few entries move. Values come from JAX's own rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from jax import lax
from jax.scipy import linalg

import simjac as sj

N = 32
RNG = np.random.default_rng(0)
M, B = RNG.normal(size=(N, N)) / N + np.eye(N), RNG.normal(size=N)
X = jnp.asarray(RNG.uniform(0.5, 1.5, N))


def matrix(x, base=M):
    """Unsymmetric, as is the pattern of what moves."""
    i = np.arange(len(x) - 1)
    return (base + jnp.diag(x**2)).at[i, i + 1].add(0.3 * jnp.sin(x[1:] * x[:-1]))


def energy(x, base=M):
    a = matrix(x, base)
    return jnp.sum(jnp.linalg.solve(a, B * x) ** 3) + jnp.linalg.slogdet(a)[1] ** 2


SOLVES = {
    "transposed": lambda x: jnp.linalg.solve(matrix(x).T, jnp.stack([B, x], 1)),
    "positive": lambda x: linalg.solve(M @ M.T + jnp.diag(x), B, assume_a="pos"),
    "complex": lambda x: abs(jnp.linalg.solve(M + jnp.diag(jnp.exp(1j * x) + 2), B + 1j * x)),
    "batch": lambda x: jax.vmap(lambda s: jnp.linalg.solve(matrix(s * x), B))(X[:2]),
    "twice": lambda x: jnp.linalg.solve(matrix(jnp.linalg.solve(matrix(x), B)), x),
    "triangular": lambda x: linalg.solve_triangular(matrix(x), B * x, trans="T"),
    "unit, on the right": lambda x: abs(
        lax.linalg.triangular_solve(
            matrix(x).T * 1j, B[None] + 0j, lower=True, conjugate_a=True, unit_diagonal=True
        )
    ),
    "pinned": lambda x: jnp.linalg.solve(matrix(x).at[3, 3].add(np.inf), B),
}


@pytest.mark.parametrize("name", SOLVES)
def test_a_solve(name):
    f = SOLVES[name]
    loss = lambda x: jnp.sum(jnp.sin(f(x)))
    assert_close(sj.jacobian(f)(X), jax.jit(jax.jacfwd(f))(X))
    assert_close(sj.hessian(loss)(X), jax.jit(jax.hessian(loss))(X))


def test_an_outer_derivative_moves_the_whole_matrix():
    def loss(library):
        return lambda x, base: jnp.sum(jnp.sin(library.hessian(energy)(x, base) / N) * M)

    found, expected = (jax.jit(jax.grad(loss(own), (0, 1)))(X, M) for own in (sj, jax))
    for pair in zip(found, expected):
        assert_close(*pair)


def test_the_value_beside_a_jacobian_keeps_its_derivatives():
    f = lambda x: (jnp.linalg.solve(matrix(x), B),) * 2
    value = lambda x: jnp.sum(sj.jacobian(f, has_aux=True)(x)[1] ** 2)
    product = lambda g: jax.jit(lambda x: jax.jvp(jax.grad(g), (x,), (X,))[1])(X)
    assert_close(product(value), product(lambda x: jnp.sum(f(x)[0] ** 2)))


def test_a_singular_matrix_counts_only_if_it_is_selected():
    def f(x, is_on):
        a = jnp.diag(x - X[0])
        found = jnp.linalg.solve(a, B).sum() + jnp.linalg.slogdet(a)[1]
        return jnp.where(is_on, found, 0) + jnp.sum(x**3)

    hessian = jax.jit(sj.hessian(f))
    assert_close(hessian(X, False), np.diag(6 * X))
    assert not np.isfinite(hessian(X, True)[0, 0])


@pytest.mark.parametrize("size", [1e-11, 1e11])
def test_a_determinant_in_any_units(size):
    f = lambda x: jnp.linalg.slogdet(jnp.diag(x * size * size))[1]
    assert_close(sj.hessian(f)(X.astype("float32")), np.diag(-1 / X**2), 1e-5)


def test_the_work_follows_the_entries_that_move():
    """Each of JAX's columns fills a whole matrix, so all of them would take 27 million entries."""
    n = 300
    f = lambda x: jnp.linalg.solve(matrix(x, np.eye(n)), np.ones(n))
    x, v = jnp.linspace(0.5, 1.5, n), np.cos(np.arange(n))
    assert sj.explain(f, x).flops < 30 * n**2
    assert_close(summed(sj.jacobian(f, sparse=True)(x)) @ v, jax.jvp(f, (x,), (v,))[1])
