"""Random programs full of constant zeros, whose patterns must lose no entry of JAX's Hessian.

To try new seeds for some minutes: PYTHONPATH=.:tests python -m engine.test_random_masks 20
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from fuzzing import fuzz
from jax import lax

import simjac as sj

N = 36
X = np.linspace(-1, 1, N)


def matrix(rng, x, p, depth):
    """Of all pairs. A parameter `p` shows what an outer derivative makes of it."""
    mask = rng.random((N, N)) < rng.choice([0.02, 0.08, 0.5])
    if not depth:
        return mask * jnp.sin(x[:, None] - p * x)
    a, full = matrix(rng, x, p, depth - 1), jnp.cos(jnp.outer(x, x))
    other = lambda: matrix(rng, x, p, depth - 1)
    return [
        lambda: a / (2 + full),
        lambda: a * other() + a.T,
        lambda: jnp.tanh(a) ** 2 - other(),
        lambda: jnp.exp(a + np.where(mask, 0, -np.inf)),
        lambda: jnp.where(mask, full, [a, 0.0, 2.0, p][rng.integers(4)]),
        lambda: jnp.where(full > 0.9, a, other()),
        lambda: jnp.cos(a),
        lambda: a * lax.stop_gradient(full) + other() * 0,
        lambda: a @ other(),
        lambda: a + jnp.diag(jnp.sin(a.sum(0))),
        lambda: jnp.zeros((N, N)).at[rng.integers(N, size=N)].add(a),
        lambda: jnp.diff(p * lax.cumsum(a, 1, reverse=bool(rng.integers(2))), append=0),
        lambda: lax.conv(a[None, None], 1.0 * mask[None, None, :7, :7], (1, 1), "SAME")[0, 0],
    ][rng.integers(13)]()


def check(seed):
    def energy(x, p):
        rng = np.random.default_rng(seed)
        a = matrix(rng, x, p, 2 + seed % 2)
        return jnp.sin([a.sum(1), a @ x, a.sum(), jnp.diag(a)][rng.integers(4)]).sum()

    def outer(library):
        return jax.jit(jax.value_and_grad(lambda p: X @ library.grad(energy)(X, p)))(0.7)

    found = summed(sj.hessian(energy, sparse=True)(X, jnp.asarray(0.7)))
    assert_close(found, jax.jit(jax.hessian(energy))(X, 0.7), floor=1)
    assert_close(outer(sj), np.array(outer(jax)), floor=1)


@pytest.mark.parametrize("seed", range(3))
def test_random_masks(seed):
    check(seed)


if __name__ == "__main__":
    fuzz(check)
