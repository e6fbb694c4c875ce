"""A gradient computes a dear value once, however many kernels and shifts read it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close
from platforms import needs_cpu

import simjac as sj
from simjac._engine.backends.cpu import call, shifts

X = np.random.default_rng(0).normal(size=600)


@pytest.fixture
def loops(monkeypatch):
    """Those that are compiled."""
    found = []
    moved = lambda *args: found.append(shifts.with_whole_stores(*args)) or found[-1]
    monkeypatch.setattr(call, "with_whole_stores", moved)
    return found


def count(loops, op):
    return sum(node.lanes for loop in loops for node in loop.nodes if node.op == op) // X.size


@needs_cpu
def test_a_backward_kernel_loads_the_exponentials_of_the_forward_one(loops):
    found = sj.grad(lambda x: jnp.log(jnp.exp(-x * x).sum()))(X)
    assert_close(found, -2 * X * np.exp(-X * X) / np.exp(-X * X).sum())
    assert count(loops, "exp") == 1


@needs_cpu
def test_a_function_that_is_read_at_several_shifts_is_computed_once(loops):
    def f(u):
        for _ in range(3):
            u = u + jnp.tanh(jnp.roll(u, 1) - jnp.roll(u, -1))
        return (u * u).sum()

    assert_close(sj.grad(f)(X), jax.jit(jax.grad(f))(X))
    assert count(loops, "tanh") == 3


@needs_cpu
def test_the_taps_of_a_padded_stencil_share_an_index(loops):
    def f(u):
        v = jnp.pad(u, 1)
        return jnp.cos(v[1:-1, 2:] - 2 * v[1:-1, :-2] + v[2:, 1:-1] * v[:-2, 1:-1] + u).sum()

    u = X.reshape(10, 60)
    assert_close(sj.grad(f)(u), jax.jit(jax.grad(f))(u))
    assert len({store.index for store in loops[-1].stores}) == 1


def test_a_float32_kernel_still_sees_the_large_divisor_of_an_earlier_one():
    """The backward kernel needs only the reciprocal, whose square is below the range."""
    f = lambda x: jnp.log(jnp.sum(1 / sum(jnp.roll(x, k) for k in range(6))))
    x = 1e25 * np.exp(X)
    assert_close(sj.grad(f)(np.float32(x)), jax.jit(jax.grad(f))(x), 1e-5)
