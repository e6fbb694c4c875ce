"""Long cumulative operations go by blocks. Values come from closed forms and JAX's modes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, check_exact_pattern, summed
from jax import lax

import simjac as sj

# One level of blocks, and two, with a last block that is not full.
LENGTHS = 18, 71


@pytest.mark.parametrize("n", LENGTHS)
def test_a_sum_is_triangular(n):
    x = np.linspace(1, 2, 2 * n).reshape(n, 2)
    found = sj.jacobian(lambda x: lax.cumsum(x**2, 0, reverse=True), sparse=True)(x)
    assert found.nse == n * (n + 1)
    assert_close(summed(found), np.kron(np.tri(n).T, np.eye(2)) * 2 * x.ravel())


X = np.arange(80.0).reshape(2, 40) % 7 + 1  # whole numbers, so that JAX's terms cancel exactly
STARTS = np.array([0, 3, 3, 4, 9, 12, 14, 20, 21, 27, 30, 36, 40])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (lambda c: c[:, 3:] - c[:, :-3])(jnp.cumsum(x, 1)),
        lambda x: jnp.diff(jnp.append(0, jnp.cumsum(x[1]))[STARTS]),
        lambda x: jnp.diff(lax.cumsum(x.T, 0, reverse=True), axis=0, append=0),
        lambda x: jnp.diff(x[1, 0] + 3 * jnp.append(0, jnp.cumsum(x[0])) / 4),
    ],
    ids=["moving sum", "segments", "backwards", "scaled"],
)
def test_a_difference_of_sums_reads_only_what_lies_between(f):
    check_exact_pattern(lambda x: f(x**2) ** 2, X)


def test_differences_that_are_no_window():
    def f(x):
        sums = jnp.cumsum(x**2, 1)
        filled = sums[0].at[np.array([1, 99, 2])].get(mode="fill", fill_value=3)
        starts = [jnp.diff(sums[0], prepend=1), jnp.diff(sums[0] + 1, prepend=0)]
        return jnp.hstack([jnp.diff(sums.ravel()), jnp.diff(filled), *starts])

    expected = jax.jit(jax.jacfwd(lambda x: f(x) ** 2))(X).reshape(-1, X.size)
    assert_close(summed(sj.jacobian(lambda x: f(x) ** 2, sparse=True)(X)), expected)


def test_a_product_with_a_zero():
    x = np.where(np.arange(71) == 30, 0, np.linspace(0.9, 1.1, 71))
    others = np.cumprod(np.where(np.eye(71), 1, x[:, None]), 0)
    assert_close(sj.jacobian(jnp.cumprod)(x), np.tril(others))


def test_a_cox_likelihood():
    x = np.random.default_rng(0).normal(size=71)
    shares = np.tril(np.exp(x - np.logaddexp.accumulate(x)[:, None]))
    found = sj.hessian(lambda x: lax.cumlogsumexp(x + 900).sum())(x)
    assert_close(found, np.diag(shares.sum(0)) - shares.T @ shares)
