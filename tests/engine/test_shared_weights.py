"""A Jacobian by a network's weights takes one backward pass, where each row has its own example."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, check_exact_pattern, summed
from jax import lax
from platforms import needs_cpu

import simjac as sj
from simjac._engine import tuning
from simjac._engine.passes.sweep import examples, plain

RNG = np.random.default_rng(0)
POINTS, WEIGHTS = RNG.normal(size=(40, 3)), RNG.normal(size=160) / 3


def network(w, x):
    first, second, bias = w[:24].reshape(3, 8), w[24:152].reshape(8, 16), w[152:]
    return jnp.tanh(jnp.sin(x @ first + bias) @ second).sum(-1)


def slopes(w, x=POINTS):
    return jax.vmap(jax.grad(network, 1), (None, 0))(w, x)


def images(w, x=POINTS):
    filters, stack = w[:36].reshape(2, 2, 3, 3), x.repeat(6, 1).reshape(40, 2, 3, 3)
    return jnp.tanh(lax.conv(stack, filters, (1, 1), "SAME")).sum((2, 3)) * w[36]


PROGRAMS = {
    "forces, flat": lambda w: [slopes(w).ravel()],
    "forces, turned and reversed": lambda w: [slopes(w).T[:, ::-1]],
    "two sets": lambda w: [3 * jnp.append(slopes(w)[:, 0], network(w, POINTS[:9]))],
    "two results, and a penalty": lambda w: [network(w, POINTS), w[:3] ** 2],
    "two axes of examples": lambda w: [network(w, POINTS.reshape(5, 8, 3))],
    "every other": lambda w: [jax.checkpoint(network)(w, POINTS)[::2]],
    "a convolution": lambda w: [images(w)],
}
MIXED = {
    "a mean": lambda y: y - y.mean(),
    "a loop": lambda y: lax.scan(lambda c, x: (c * x, c), 1.0, y)[1],
}


@pytest.fixture
def ways():
    with mock.patch.object(plain, "_Way", wraps=plain._Way) as made:
        yield made


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_rows(name):
    found, _ = jax.jit(lambda w: examples.rows(lambda w: (PROGRAMS[name](w), ()), [w]))(WEIGHTS)
    expected = jax.jit(jax.jacfwd(PROGRAMS[name]))(WEIGHTS)
    assert_close(*found, np.vstack([own.reshape(-1, WEIGHTS.size) for own in expected]))


@pytest.mark.parametrize("name", MIXED)
def test_examples_that_meet_are_left_to_other_ways(name, ways):
    plan = sj.explain(lambda w: MIXED[name](images(w).sum(1)), WEIGHTS[:37])
    assert plan.nnz >= 39 * 37 and not ways.called


@needs_cpu
def test_a_sparse_result_with_a_mask_and_a_further_derivative(monkeypatch, ways):
    def f(p, x):
        y = images(p["w"], x).sum(1) * p["scale"]
        return jnp.where(x[:, 0] < 9, y, 0)

    monkeypatch.setattr(tuning, "LEAST_REPLACED_NS", 0)
    monkeypatch.setattr(tuning, "EQUATION_TIME", 0)
    p, broken = {"scale": np.float64(2), "w": WEIGHTS[:37]}, np.vstack([POINTS[:-1], [np.nan] * 3])
    flat = lambda blocks: jnp.column_stack(jax.tree.leaves(blocks))
    expected, jacobian = (
        jax.jit(lambda p: flat(jax.jacfwd(f)(p, POINTS))),
        sj.jacobian(f, sparse=True),
    )
    assert_close(summed(jacobian(p, POINTS)), expected(p))
    assert ways.call_count == 2  # to choose a plan, and to run
    assert_close(summed(jacobian(p, broken)), expected(p).at[-1].set(0))
    loss = lambda matrix: jax.jit(jax.grad(lambda p: jnp.sum(matrix(p) ** 2)))(p)
    jax.tree.map(assert_close, loss(lambda p: jacobian(p, POINTS).data), loss(expected))


@needs_cpu
def test_weights_that_few_rows_read_stay_sparse(ways):
    stack = RNG.normal(size=(40, 2, 6, 6))
    f = lambda w: jnp.tanh(lax.conv(stack, w, (1, 1), "VALID")).sum((2, 3))
    check_exact_pattern(f, RNG.normal(size=(3, 2, 3, 3)))
    assert ways.called


def test_the_order_of_a_spare_plan_can_be_given_back():
    f, w = lambda w: jnp.tanh(slopes(w, POINTS)[:, 0] * images(w).sum(1)), WEIGHTS
    order = sj.explain(f, w).order[::-1]
    assert sj.explain(f, w, order=order).vertices == tuple(sorted(order))
