"""A `cond` runs every branch only where the others cost little."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from jax import lax

import simjac as sj

RANDOM = np.random.default_rng(0)
WEIGHTS, X = RANDOM.normal(size=(3, 20, 20)) / 5, RANDOM.uniform(0.5, 2, (4, 20))


def experts(x):
    return lax.switch(jnp.argmax(x[0, :3]), [lambda w=w: jnp.tanh(x @ w) for w in WEIGHTS])


def solves(x):
    matrix = WEIGHTS[0] * x[0] + 3 * np.eye(20)
    return lax.cond(x[0, 0] > 9, lambda: jnp.sqrt(-x), lambda: jnp.linalg.solve(matrix, x.T).T)


def waves(x):
    return lax.cond(x[0, 0] > 1, lambda: jnp.sin(x), lambda: jnp.cos(x))


@pytest.mark.parametrize("f, is_whole", [(experts, True), (solves, True), (waves, False)])
def test_only_costly_branches_are_left_to_jax(f, is_whole):
    loss = lambda x: jnp.sum(f(x) ** 2)
    assert ("cond" in str(sj.explain(loss, X, derivative="grad").fallbacks)) == is_whole
    assert_close(sj.grad(loss)(X), jax.grad(loss)(X))
    assert_close(sj.hessian(loss)(X), jax.jit(jax.hessian(loss))(X))


def test_a_sparse_result_sees_inside_layers():
    found = sj.jacobian(experts, sparse=True)(X)
    assert found.nse == 4 * 20 * 20
    assert_close(summed(found), jax.jacfwd(experts)(X).reshape(80, 80))


def test_masks_hold_inside_a_whole_one():
    def loss(root):
        branches = [lambda x, w=w: jnp.where(x > 1, root(x - 1), 0) @ w for w in WEIGHTS]
        return lambda x: jnp.sum(lax.switch(jnp.argmax(x[0, :3]), branches, x) ** 2)

    assert_close(sj.grad(loss(jnp.sqrt))(X), jax.grad(loss(lambda x: jnp.sqrt(abs(x))))(X))
