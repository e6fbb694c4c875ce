"""A value that feeds a comparison or an index is the same bits wherever it is computed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from platforms import FUSED

import simjac as sj
from simjac._engine.passes import strict

each_backend = pytest.mark.parametrize("backend", [FUSED, "xla"])


def arithmetic(x):
    """What compilers fuse, regroup, or turn into a product with a reciprocal."""
    return (x * 1.1 + 0.3) * x / np.linspace(3, 4, len(x), dtype=x.dtype) + 0.7 + x**3 + 0.2


def functions(x):
    y = jnp.exp(x) * jnp.sin(x) + lax.rsqrt(1 + x * x) * jnp.tanh(x) + jnp.log1p(x * x)
    y += jnp.arctan(x) + jnp.log(x * x + 3) + jnp.arccosh(x * x + 2)
    return y + jnp.arctan2(x, 1.3) * lax.erf(x) + (2 + x * x) ** 1.3 * jnp.cos(x[0])


def with_calls(x):
    return lax.lgamma(x * x + 1) * x + jnp.cumsum(x * 0.3) * x + jnp.mean(x * x)


def selections(y):
    """They only move and compare, so plain JAX gives the right masks for any stored y."""
    segments, order = np.arange(len(y)) % 3, np.random.default_rng(0).permutation(len(y))
    return jnp.stack([
        y >= jnp.median(y),
        y == y[jnp.argmax(y)],
        y >= lax.top_k(y, 2)[0][1],
        y == y.max(),
        y == jax.ops.segment_min(y, segments, 3)[segments],
        y == y[2],
        y == y[order][np.argsort(order)],
        y == jnp.sort(y)[jnp.argsort(jnp.argsort(y))],
        y - y[jnp.argmin(y)] <= 0,
        jnp.floor(y - y[1] + 0 * y[0]) == 0,
        (y[0] - y).astype(bool),
        y == lax.fori_loop(0, 40, lambda i, z: z[::-1], y),
    ])  # fmt: skip


@each_backend
@pytest.mark.parametrize(
    "make, size, dtype",
    [
        (arithmetic, 3, np.float64),
        (arithmetic, 101, np.float32),
        (functions, 7, np.float32),
        (functions, 101, np.float32),
        (functions, 20_001, np.float64),
        (with_calls, 101, np.float64),
    ],
)
def test_masks_agree_with_the_value_that_is_returned(make, size, dtype, backend):
    def f(x):
        y = make(x)
        masks = selections(y)
        return jnp.sum(jnp.where(masks, y, 0)), (y, masks)

    ours = sj.grad(f, has_aux=True, backend=backend)
    pull = jax.jit(lambda x, masks: jax.vjp(make, x)[1](masks.sum(0, dtype))[0])
    for x in np.random.default_rng(0).normal(size=(1 + 2000 // (size + 100), size)).astype(dtype):
        slopes, (y, masks) = ours(x)
        assert_array_equal(masks, jax.jit(selections)(y))
        assert_close(slopes, pull(x, masks), 1000 * np.finfo(dtype).eps)


def upper_half(x):
    y = jnp.exp(x) * jnp.sin(x) + x * 0.3
    return jnp.where(y >= jnp.median(y), y, 0) + jnp.where(y == y[jnp.argmin(y)], y * y, 0)


@each_backend
def test_each_kind_of_derivative(backend):
    """Eager JAX computes each array once."""
    total = lambda x: jnp.sum(upper_half(x))
    grad = sj.grad(total, backend=backend)
    jacobian = sj.jacobian(upper_half, sparse=True, backend=backend)
    hessian = sj.hessian(total, backend=backend)
    for x in np.random.default_rng(0).normal(size=(20, 101)).astype(np.float32):
        slopes, curvatures = jax.jvp(jax.grad(total), (x,), (np.ones_like(x),))
        assert_allclose(grad(x), slopes, 1e-3, 1e-5)
        assert_allclose(summed(jacobian(x)), np.diag(slopes), 1e-3, 1e-5)
        assert_allclose(hessian(x), np.diag(curvatures), 1e-3, 1e-5)


@each_backend
def test_an_argument_that_an_outer_jit_computes_or_knows(backend):
    total = lambda x: jnp.sum(upper_half(x))
    count = lambda x: jnp.count_nonzero(sj.grad(total, backend=backend)(x * 1.1 + 0.1))
    points = np.random.default_rng(0).normal(size=(8, 21))
    assert_array_equal(list(map(jax.jit(count), points)), 12)
    assert_array_equal(jax.jit(lambda: [count(jnp.asarray(x)) for x in points[:3]])(), 12)


@each_backend
def test_a_cell_and_the_place_within_it(backend):
    """On the edge of a cell, a fused 10 x - floor(10 x) is negative."""

    def f(x, table):
        place = 10 * x - jnp.floor(10 * x)
        return jnp.sum(table[jnp.floor(10 * x).astype(int)] * jnp.where(place >= 0, place, 0))

    x, table = np.arange(40) / 10, np.arange(1.0, 41)
    expected = 10 * table[np.floor(10 * x).astype(int)]
    assert_array_equal(sj.grad(f, backend=backend)(x, table), expected)


@pytest.mark.parametrize(
    "f, expected",
    [
        (lambda x: abs(x * x + 1) * jnp.arctan2(x + 1, x), set()),
        (lambda x: jnp.where(x * x > 1, jnp.exp(x * x), jnp.sin(x)), {"load", "mul", "const"}),
    ],
)
def test_only_what_decides_is_strict(f, expected, monkeypatch):
    found, find = [], strict.find
    monkeypatch.setattr(strict, "find", lambda *args: found.append(find(*args)) or found[-1])
    sj.explain(f, np.ones(5))
    assert {node.op for node in found[0]} == expected
