"""Masks hold inside loops, convolutions and other operations that are too large to write out."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine import masked_calls as programs
from engine.checks import assert_close, summed
from engine.masked_calls import X, as_written, guarded
from platforms import by_cpu

import simjac as sj

DIRECTION = np.cos(np.arange(6.0))
named = lambda program: program.__name__


def energy(program, keep):
    return lambda x: jnp.sum(jnp.sin(program(keep, x)))


@pytest.mark.parametrize("program", programs.PROGRAMS, ids=named)
def test_both_directions(program):
    f = energy(program, as_written)
    found = jax.jit(lambda x: (sj.grad(f)(x), sj.jacobian(f, order="forward")(x)))(X)
    expected = by_cpu(jax.jacfwd(energy(program, guarded)), X)
    assert_close(np.stack(found), np.stack([expected, expected]))


@pytest.mark.parametrize(
    "program, product",
    [
        (programs.in_the_next_step, lambda f, x: sj.hessian(f)(x) @ DIRECTION),
        (programs.under_a_maximum, lambda f, x: sj.hessian(f, backend="xla")(x) @ DIRECTION),
        (programs.convolution, lambda f, x: sj.hessian(f, order="reverse")(x) @ DIRECTION),
        (programs.before_the_loop, lambda f, x: jax.jvp(sj.grad(f), (x,), (DIRECTION,))[1]),
        (programs.in_the_outputs, lambda f, x: jax.vjp(sj.grad(f), x)[1](DIRECTION)[0]),
    ],
)
def test_second_derivatives(program, product):
    found = jax.jit(partial(product, energy(program, as_written)))(X)
    slope = jax.jacfwd(energy(program, guarded))
    assert_close(found, jax.jit(lambda x: jax.jvp(slope, (x,), (DIRECTION,))[1])(X))


def test_a_third_derivative():
    """The matrix's own code has barriers, through which its masks must pass."""
    loss = lambda m, keep: lambda x: jnp.sin(m.jacobian(m.grad(energy(step, keep)))(x)).sum()
    step = programs.in_the_step
    assert_close(sj.grad(loss(sj, as_written))(X), jax.jit(jax.jacfwd(loss(jax, guarded)))(X))


def test_many_members_of_a_batch():
    points = np.linspace(1, 2, 70)[:, None] * X
    found = jax.vmap(sj.grad(energy(programs.in_the_step, as_written)))(points)
    assert_close(found, jax.jit(jax.vmap(jax.grad(energy(programs.in_the_step, guarded))))(points))


def test_a_swept_loop():
    step = lambda keep, c: programs.root_of(keep, jnp.maximum(c, 0), c) + 0.1 * jnp.roll(c, 1)
    f, x = lambda keep, x: programs.loop(partial(step, keep), x), np.resize(X, 150)
    found = sj.jacobian(partial(f, as_written), sparse=True)(x)
    assert found.nse == 21 * 150
    assert_close(summed(found), jax.jit(jax.jacfwd(partial(f, guarded)))(x))


def test_a_selected_singularity_is_not_hidden():
    """The first entry meets an ordinary zero times an infinite slope, and the second is masked."""
    step = lambda c: jnp.where(c >= 0, jnp.sqrt(c) ** 2, c)
    found = sj.grad(lambda x: programs.loop(step, x).sum())(jnp.array([0.0, -1.0, 2.0]))
    np.testing.assert_allclose(found, [np.nan, 1, 1])


def test_a_product_is_spoilt_only_by_the_rows_that_are_selected():
    rows = np.array([[1.0, np.nan], [np.nan, 2.0], [3.0, 4.0]])

    def f(w, chosen):
        step = lambda total, _: (total + jnp.where(chosen, rows @ w, 0).sum(), None)
        return jax.lax.scan(step, 0.0, None, 20)[0]

    slope = jax.jit(sj.grad(f))
    np.testing.assert_allclose(slope(jnp.ones(2), np.array([False, False, True])), [60, 80])
    np.testing.assert_allclose(slope(jnp.ones(2), np.array([True, False, True])), [80, np.nan])


@pytest.mark.parametrize("steps", [2, 20])
def test_indices_out_of_range_in_a_loop(steps):
    """A read is clamped and a write is dropped. JAX's own gradient has it the other way round."""

    def f(x, at):
        step = lambda _, c: c.at[at].add(c[0], mode="promise_in_bounds") + c[at] / steps
        return jax.lax.fori_loop(0, steps, step, x)[0]

    expected = [1, 0, (1 + 1 / steps) ** steps - 1]
    np.testing.assert_allclose(sj.grad(f)(jnp.ones(3), jnp.array(7)), expected)
