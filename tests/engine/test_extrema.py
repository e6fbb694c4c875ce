"""A maximum finds its winner although kernels and XLA round the rivals differently."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close
from jax import lax
from platforms import FUSED

import simjac as sj

N = 96
X, W = np.random.default_rng(0).normal(size=(2, N, N)) / 4
SEGMENTS = np.random.default_rng(1).integers(10, size=N)


def with_norms(y):
    return jnp.repeat(jnp.linalg.norm(y.reshape(N, -1, 4), axis=-1), 4, 1) * 1.1 + y * 0.3


def most(y):
    return jax.ops.segment_max(y, SEGMENTS, 10)


SELECTIONS = {
    "segment_max": most,
    "segment_min": lambda y: jax.ops.segment_min(y, SEGMENTS, 10),
    "of 3": lambda y: y.reshape(-1, 3).max(1),
    "of 12": lambda y: y.reshape(-1, 12).min(1),
    "of two axes": lambda y: y.reshape(2, -1, 3).max((0, 2)),
    "of a row": lambda y: y.max(1),
    "of all": lambda y: y.max(),
}
THRESHOLDS = {
    "top five": lambda y: jnp.where(y >= jnp.sort(y)[:, -5:-4], y, 0),
    "best of a segment": lambda y: jnp.where(y == most(y)[SEGMENTS], y, 0),
    "best of a copy": lambda y: jnp.where(y == most(lax.stop_gradient(y))[SEGMENTS], y, 0),
    "equal to the most": lambda y: jnp.where(y == y.max(), y, 0),
}


def check(select, activation, backend):
    """Eager JAX computes each array once."""
    f = lambda x: jnp.sum(select(activation(x @ W)) ** 2)
    assert_close(sj.grad(f, backend=backend)(X), jax.grad(f)(X))


@pytest.mark.parametrize("backend", ["auto", FUSED, "xla"])
@pytest.mark.parametrize("activation", [jnp.tanh, with_norms])
@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_gradient(select, activation, backend):
    check(select, activation, backend)


@pytest.mark.parametrize("backend", ["auto", FUSED, "xla"])
@pytest.mark.parametrize("select", THRESHOLDS.values(), ids=THRESHOLDS)
def test_an_array_is_compared_with_its_own_entries(select, backend):
    check(select, jnp.tanh, backend)


@pytest.mark.parametrize("count", [3, 12, 200])
def test_ties_share_the_derivative(count):
    x = np.where(np.arange(count) % 2, 0.5, 2.0)
    f = lambda x: jnp.max(x**2) ** 2 + jnp.zeros(1).at[np.zeros(count, int)].max(x**3)[0]
    assert_close(sj.grad(f)(x), jax.grad(f)(x))
    assert_close(sj.hessian(f)(x), jax.hessian(f)(x))
