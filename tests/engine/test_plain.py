"""A matrix whose plan would be slower comes from JAX's own products, with the same answers."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from jax import lax
from platforms import needs_cpu

import simjac as sj
from simjac._engine.backends.llvm import host
from simjac._engine.passes.sweep import plain, stacks

pytestmark = needs_cpu
X = np.linspace(0.5, 2, 12)


@pytest.fixture
def used(monkeypatch):
    """Every plan is taken to be slow. Lists whether each was replaced."""
    found, products = [], plain.products

    def eager(*args):
        found.append(result := products(*args[:-1], np.inf))
        return result

    monkeypatch.setattr(plain, "products", eager)
    monkeypatch.setattr(plain, "_chunk", lambda *_: 5)
    return found


def spectrum(x):
    return jnp.abs(jnp.fft.fft(jnp.sin(x))) ** 2


@pytest.mark.parametrize("rows", [3, 12])
def test_trees_in_both_directions(used, rows):
    f = lambda p: {"a": spectrum(p[0].ravel() * p[1])[:rows].reshape(3, -1), "b": p[0][:1] * p[1]}
    p = X.reshape(4, 3), np.float64(0.7)
    found, expected = sj.value_and_jacobian(f)(p), (f(p), jax.jit(jax.jacfwd(f))(p))
    assert any(used)
    jax.tree.map(assert_close, found, expected)


@pytest.mark.parametrize("rows, is_full", [(3, False), (12, False), (3, True), (12, True)])
def test_a_sparse_result_keeps_its_pattern(used, rows, is_full):
    def f(p):
        more = [p[0].sum() * p[1][:2] + p[1].prod()] if is_full else [p[1][:2] ** 2]
        return [spectrum(jnp.concatenate([*p, p[0][:1]]))[:rows], *more]

    flat, p = lambda x: jnp.concatenate(f([x[:8], x[8:]])), [X[:8], X[8:11]]
    found = sj.jacobian(f, sparse=True)(p)
    assert any(used) and found.nse == 11 * rows + (22 if is_full else 2)
    assert_close(summed(found), jax.jit(jax.jacfwd(flat))(X[:11]))


@pytest.mark.parametrize("rows", [2, 8])
def test_blocks_share_their_products(used, rows):
    f = lambda x: jax.vmap(lambda own: jnp.tile(spectrum(own), 2)[:rows])(x.reshape(3, 4)).ravel()
    with mock.patch.object(stacks, "by_colours", wraps=stacks.by_colours) as stacked:
        found = sj.jacobian(f, sparse=True)(X)
    assert any(used) and stacked.call_args.args[4].max() + 1 == min(rows, 4)
    assert_close(summed(found), jax.jit(jax.jacfwd(f))(X))


@pytest.mark.parametrize("sparse", [False, True])
def test_chunks_of_columns_are_written_where_they_belong(used, monkeypatch, sparse):
    monkeypatch.setattr(plain, "_chunk", lambda *_: 16)
    x = np.linspace(0.5, 2, 200)
    f = lambda x: jnp.append(spectrum(x), x[:3] ** 2)
    derivative = sj.jacobian(f, sparse=sparse)
    compiled = jax.jit(derivative).lower(x).compile()
    assert any(used)
    assert_close(summed(compiled(x)) if sparse else compiled(x), jax.jit(jax.jacfwd(f))(x))
    assert sparse or compiled.memory_analysis().temp_size_in_bytes < x.size * x.nbytes * 2 / 3


def test_other_values_pass_through(used):
    aux = lambda x: (np.arange(3), 1.5, x > 1, jax.random.key(0), x.reshape(3, 4) * 1j)
    found, passed = sj.jacobian(lambda x: (jnp.tile(spectrum(x), 2), aux(x)), has_aux=True)(X)
    assert any(used) and all(np.all(a == b) for a, b in zip(passed, aux(X)))
    assert_close(found[12:], jax.jit(jax.jacfwd(spectrum))(X))


def test_a_hessian_follows_a_clamped_read(used):
    f = lambda at: lambda p: jnp.sum(jnp.log(spectrum(p[0] * p[1]))) * p[0][np.array([at])][0]
    found = sj.hessian(f(99))((X, X[::-1]))
    assert any(used)
    jax.tree.map(assert_close, found, jax.jit(jax.hessian(f(11)))((X, X[::-1])))


def test_the_plan_runs_where_an_unread_entry_is_nan(used):
    f = lambda shift: lambda x: spectrum(jnp.sqrt(x - shift * (np.arange(12) == 0))[1:])[:2]
    found = sj.jacobian(f(9))(X)
    assert any(used)
    assert_close(found, jax.jit(jax.jacfwd(f(0)))(X))


def test_a_quotient_keeps_its_range_in_float32(used):
    f = lambda x, unit: spectrum(x * unit / (x[::-1] * unit))
    found = sj.jacobian(f)(np.float32(X), np.float32(1e25))
    assert any(used)
    assert_close(found, jax.jit(jax.jacfwd(f))(X, 1.0), 1e-5)


def test_a_value_that_is_compared_meets_itself(used):
    """Eager JAX computes each array once."""

    def f(x):
        y = jnp.sin(x) * x * 1.1 + x * 0.3
        above = y - y[jnp.argmin(y)] > 0
        upper = lax.cond(x[0] > 0, lambda: jnp.where(y >= jnp.median(y), y, 0), lambda: y)
        return upper + jnp.where(above, y * y, 7 * y)

    jacobian = sj.jacobian(f)
    for x in np.random.default_rng(0).normal(size=(20, 21)).astype(np.float32):
        assert_close(jacobian(x), jax.jacfwd(f)(x), 1e-5)
    assert any(used)


def test_the_kernels_of_the_plan_are_compiled_only_if_it_runs(used):
    f = lambda x: jnp.where(x > 0, jnp.sqrt(x * 1.25), 0).reshape(3, 4).prod(1)
    jacobian, broken = sj.jacobian(f), np.r_[-1, X[1:]]
    sj.grad(jnp.sum)(X)  # what all kernels share is compiled by now
    with mock.patch.object(host, "load", wraps=host.load) as load:
        jacobian(X).block_until_ready()
        assert any(used) and not load.called
        assert_close(jacobian(broken), jax.jit(jax.jacfwd(f))(broken))
        assert load.called


def test_a_tiny_float32_result_comes_from_the_plan(used):
    x = 1e10 * X
    found = sj.hessian(lambda x: 1 / jnp.linalg.norm(x))(np.float32(x))
    assert any(used)
    assert_close(found, (3 * np.outer(x, x) - x @ x * np.eye(12)) / (x @ x) ** 2.5, 1e-5)
