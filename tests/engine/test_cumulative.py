"""Long cumulative operations go by blocks. Values come from closed forms and NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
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


def test_a_product_with_a_zero():
    x = np.where(np.arange(71) == 30, 0, np.linspace(0.9, 1.1, 71))
    others = np.cumprod(np.where(np.eye(71), 1, x[:, None]), 0)
    assert_close(sj.jacobian(jnp.cumprod)(x), np.tril(others))


def test_a_cox_likelihood():
    x = np.random.default_rng(0).normal(size=71)
    shares = np.tril(np.exp(x - np.logaddexp.accumulate(x)[:, None]))
    found = sj.hessian(lambda x: lax.cumlogsumexp(x + 900).sum())(x)
    assert_close(found, np.diag(shares.sum(0)) - shares.T @ shares)
