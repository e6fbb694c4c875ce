"""Loops that are too broad to eliminate are swept, with a lane for each direction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, check_hessian, summed
from jax import lax

import simjac as sj
from simjac._engine.passes.eliminate.linearised import LinearisedGraph

RNG = np.random.default_rng(8)
X = jnp.asarray(RNG.uniform(0.5, 1.5, (40, 4)))
PAIRS = jnp.asarray([np.arange(40), RNG.permutation(40)]).at[1, 7].set(40)


@pytest.fixture
def narrow(monkeypatch):
    """Makes small loops too broad."""
    monkeypatch.setattr(LinearisedGraph, "breadth", lambda graph: 10**6)


def mixed(x):
    for _ in range(2):
        x = jnp.sin(x * jnp.roll(x, 1, -1)) + jnp.roll(x, 2, -1)
    return x


def halves(x, pairs):
    """Two parts that share directions, and a mask over a NaN."""
    y = mixed(x)
    return jnp.where(y > 1, jnp.sqrt(y - 1), 0), mixed(jnp.roll(x, 1, 0))


def few_outputs(x, pairs):
    return mixed(x * mixed(x[pairs[1]]) + jnp.roll(x, 1, 0))[:, :3]


def scattered(x, pairs):
    flux = mixed(x[pairs[0]] * mixed(x[pairs[1]]))
    return jnp.zeros_like(x).at[pairs[0]].add(flux).at[pairs[1]].add(-flux)


@pytest.mark.parametrize("f", [halves, few_outputs, scattered])
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_sweep_gives_the_jacobian(narrow, f, is_traced):
    pairs = PAIRS if is_traced else np.asarray(PAIRS).clip(max=39)
    flat = lambda x, *own: jnp.ravel(jnp.asarray(f(x, *own or [pairs])))
    args = (X, pairs)[: 1 + is_traced]
    found = sj.jacobian(flat, sparse=True)(*args)
    expected = jax.jit(jax.jacfwd(flat))(*args).reshape(-1, X.size)
    assert_close(summed(found), expected)
    assert not sj.explain(flat, *args).vertices
    assert is_traced or found.nse == np.count_nonzero(expected) or f is halves


def test_a_swept_hessian_can_be_differentiated_and_mapped(narrow):
    f = lambda x: jnp.sum(mixed(x) ** 3)
    square = lambda hessian: lambda x: jnp.sum(hessian(x) ** 2)
    ours = jax.vmap(jax.grad(square(lambda x: sj.hessian(f, sparse=True)(x).data)))
    by_rows = jax.vmap(jax.grad(square(jax.hessian(f))))
    assert_close(jax.jit(ours)(jnp.stack([X, X / 2]))[1], jax.jit(by_rows)(X / 2))


def test_a_batch_of_long_loops_stays_in_its_lanes():
    def step(state, _):
        angle, speed, length = state
        speed = speed - 0.05 * jnp.sin(angle) / length
        return (angle + 0.05 * speed, speed, length), None

    f = lambda x: jnp.sum(lax.scan(step, tuple(x.T[:3]), length=30)[0][0] ** 2)
    check_hessian(f, X)
    plan = sj.explain(f, X, derivative="hessian")
    assert not plan.fallbacks and plan.nnz == 9 * len(X)
