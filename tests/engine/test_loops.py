"""Loops that are mapped or left whole give JAX's derivative, with the sparsity that they have."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, check_exact_pattern, summed
from jax import lax

import simjac as sj

X = jnp.array([0.3, -1.0, 0.7])


def test_a_rule_in_a_while_loop_may_mix_what_its_body_does_not():
    reverse = jax.custom_jvp(lambda y: lax.stop_gradient(y)[::-1])
    reverse.defjvps(lambda t, _, y: t[::-1])
    step = lambda c: (c[0] + 1, 2 * c[1] + reverse(c[1]))
    f = lambda x: lax.while_loop(lambda c: c[0] < 1 + (c[1][0] > 99), step, (0, x))[1]
    assert_close(sj.jacobian(f)(X), 2 * np.eye(3) + np.eye(3)[::-1])


def test_an_error_that_only_the_test_reads_mixes_nothing():
    @jax.jit
    def root(a):
        def newton(state):
            change = (state[0] ** 2 - a) / (2 * state[0])
            return state[0] - change, abs(change).max()

        return lax.while_loop(lambda state: state[1] > 1e-14, newton, (a, a.sum()))

    a = np.linspace(1, 4, 30)
    assert_close(sj.jacobian(lambda a: root(a)[0], sparse=True)(a).data, 0.5 / np.sqrt(a))


@pytest.mark.parametrize("h", [0.05, 0.1, 1 / 30])
def test_a_while_loop_that_counts_in_floats(h):
    # Ten steps of 0.1 fall short of 1, and twenty of 0.05 pass it.
    step = lambda state: (state[0] + h, state[1] + h * jnp.sin(jnp.roll(state[1], 1)))
    f = lambda u: lax.while_loop(lambda state: state[0] < 1, step, (0.0, u))[1]
    check_exact_pattern(f, np.linspace(0, 1, 50))


def test_a_complex_scan_keeps_its_pattern():
    def f(x):
        field = jnp.exp(1j * x)
        step = lambda z, t: (z + t * field * jnp.roll(z, 1) * z.conj(), z[:2] ** 2)
        z, record = lax.scan(step, x + 2j * x**2, np.full(18, 0.01 + 0.02j))
        return jnp.append(z.real, record[1:].imag)

    check_exact_pattern(f, np.linspace(0.3, 0.6, 30))


def test_a_batch_in_a_while_loop_with_a_rule_stays_sparse():
    f = lambda x: lax.while_loop(lambda y: y.sum() < 3, jax.nn.softplus, x)
    found = sj.jacobian(f, sparse=True)(X)
    assert found.nse == 3
    assert_close(summed(found), jax.jacfwd(f)(X))


def test_a_matrix_and_a_vector_of_one_length_are_carried_together():
    step = lambda carry, _: ((jnp.sin(carry[0]), jnp.cos(carry[1])), None)
    f, args = lambda *carry: lax.scan(step, carry, length=20)[0], (jnp.outer(X, X + 1), X)
    jax.tree.map(assert_close, sj.jacobian(f, (0, 1))(*args), jax.jacrev(f, (0, 1))(*args))


def doubled_if_positive(x):
    """For a negative x the loop would never end."""
    return lax.cond(x > 0, lambda: lax.while_loop(lambda y: y < 1, lambda y: 2 * y, x), lambda: x)


def test_a_map_does_not_run_an_idle_loop():
    found = sj.jacobian(lambda x: lax.map(doubled_if_positive, x), sparse=True)(X)
    assert found.data.tolist() == [4, 1, 2]


def test_a_map_with_an_idle_loop_stays_sparse_in_what_it_closes_over():
    def twice(x):
        step = lambda c: (c[0] + 1, doubled_if_positive(c[1]) - 2)
        return lax.while_loop(lambda c: (c[0] < 2) & (c[1] > -1.2), step, (0, x))[1]

    f = lambda x: lax.map(lambda i: twice(x[i] * x[i - 1]), jnp.arange(9))
    x = jnp.linspace(-1.5, 2, 9)
    found = sj.jacobian(f, sparse=True)(x)
    assert found.nse == 18
    assert_close(summed(found), jax.jacfwd(f)(x))


def test_a_map_does_not_run_an_idle_loop_under_a_rule():
    grow = lambda x: lax.while_loop(lambda y: y < 1, lambda y: 2 * y, x)
    ruled = jax.custom_jvp(grow)
    ruled.defjvps(lambda t, y, x: y / x * t)
    f = lambda x: lax.map(lambda x: lax.cond(x > 0, ruled, lambda x: x, x), x)
    assert_close(sj.jacobian(f, sparse=True)(X).data, [4, 1, 2])


def test_a_map_draws_the_same_numbers_from_rbg_keys():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
    f = lambda x: lax.map(lambda own: own[0] * jax.random.normal(own[1]), (x, keys)).sum()
    assert_close(sj.grad(f)(X), [jax.random.normal(key) for key in keys])


def test_a_map_of_a_backward_pass_that_calls_out():
    sin = jax.custom_vjp(lambda x: jnp.sin(x))
    sin.defvjp(lambda x: (sin(x), x), lambda x, g: (g * jax.pure_callback(np.cos, x, x),))
    assert_close(sj.grad(lambda x: lax.map(sin, x).sum())(X), np.cos(X))


@pytest.mark.parametrize("steps", [3, 20])
def test_a_backward_pass_that_clips_sees_the_true_cotangents(steps):
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    f = lambda x: lax.scan(lambda c, _: (clip(c), None), x, length=steps)[0] * jnp.array([5, 0.5])
    assert sj.jacobian(f)(1.0).tolist() == [1, 0.5]
