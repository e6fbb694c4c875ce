"""However a loop is restated, a rule in it sees each step alone. Values come from JAX's loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from jax import lax

import simjac as sj

N = 40
Z = jnp.linspace(0.3, 1.3, N + 1)


def passing(backward):
    """A function of (w, y) whose value is w."""
    ruled = jax.custom_vjp(lambda w, y: w)
    ruled.defvjp(lambda w, y: (w, y), backward)
    return ruled


clipped = passing(lambda y, g: (jnp.clip(g, -y, y), 0 * y))
weighed = passing(lambda y, g: (g * y, g * jnp.cos(y)))
decayed = passing(lambda y, g: (g + y, 0 * y))
scaled = jax.custom_jvp(lambda w, y: w)
scaled.defjvp(lambda values, changes: (scaled(*values), changes[0] * values[1]))


def nest(w, x):
    def row(i, u):
        factor, near = 0.3 * clipped(w, 0.3), lambda u, j: u[i - 1, j] + u[i, j - 1]
        return lax.fori_loop(1, N, lambda j, u: u.at[i, j].add(factor * near(u, j)), u)

    return lax.fori_loop(1, N, row, jnp.outer(x, x))[-1]


def reading(w, x):
    step = lambda total, i: (0.5 * total + 0.3 * w * clipped(x * w, 0.1).at[i // 8].get(),) * 2
    return lax.scan(step, w, np.arange(N))[1] * 9


LOOPS = {
    "the same call": lambda w, x: lax.map(lambda y: clipped(w, 0.3) * y, x),
    "the same value": lambda w, x: lax.map(lambda y: jax.jit(weighed)(w, y) * y, x),
    "by index": lambda w, x: lax.fori_loop(0, N, lambda i, r: r.at[i].set(weighed(w, x[i])), x),
    "branch": lambda w, x: lax.map(lambda y: lax.cond(y > 1, decayed, jnp.add, y, y), x),
    "nest": nest,
    "reading": reading,
}


@pytest.mark.parametrize("name", LOOPS)
def test_each_step_has_its_own_cotangent(name):
    f = lambda z: LOOPS[name](z[0], z[1:])
    loss = lambda z: jnp.sum(jnp.sin(f(z)))
    assert_close(sj.grad(loss)(Z), jax.jit(jax.grad(loss))(Z))


def test_a_forward_rule_of_the_same_value_in_each_step():
    loss = lambda z: jnp.sum(jnp.sin(lax.map(lambda y: scaled(z[0], y) * y, z[1:])))
    assert_close(sj.hessian(loss)(Z), jax.jit(jax.jacfwd(jax.jacfwd(loss)))(Z))


def test_a_map_with_such_a_rule_stays_sparse():
    found = sj.jacobian(lambda z: LOOPS["the same value"](z[0], z[1:]), sparse=True)(Z)
    w, y = Z[0], Z[1:]
    assert_close(summed(found), np.column_stack([y * y, np.diag(w + y * np.cos(y))]))
    assert found.nse == 2 * N


def test_a_rule_beside_random_numbers_gets_all_of_its_cotangent():
    def loss(x, w):
        def step(u, key):
            size = clipped(w, 0.3)
            return 0.9 * u * size + size * jax.random.uniform(key), u

        return jnp.sum(lax.scan(step, x, jax.random.split(jax.random.key(0), N))[1])

    slope = lambda library: jax.jit(jax.grad(lambda w: library.value_and_grad(loss)(Z[0], w)[0]))
    assert_close(slope(sj)(0.5), slope(jax)(0.5))


@jax.custom_vjp
def wave(x, k):
    """The array that it makes is what jax 0.10.2 takes for `x`, in a scan at second order."""
    return jnp.sin(x) * k + jnp.zeros(2)


wave.defvjp(
    lambda x, k: (wave(x, k), (x, k)),
    lambda kept, g: (g * jnp.cos(kept[0]) * kept[1], g * jnp.sin(kept[0])),
)


def relaxed(wave):
    step = lambda w: lambda u, _: (0.8 * u + 0.3 * jnp.sin(wave(u * w, w) + u[::-1]), None)
    return lambda w: jnp.sum(lax.scan(step(w), w, length=N)[0] ** 2)


RULED, PLAIN = relaxed(wave), relaxed(lambda x, k: jnp.sin(x) * k)


@pytest.mark.parametrize(
    "second", [sj.hessian(RULED), jax.jacrev(sj.grad(RULED)), sj.jacobian(jax.grad(RULED))]
)
def test_a_backward_pass_gets_its_arguments_at_second_order(second):
    assert_close(second(Z[:2]), jax.hessian(PLAIN)(Z[:2]))


def test_a_mapped_gradient_of_jaxs_own_is_right_or_refused():
    mapped = lambda grad: lambda w: jax.vmap(grad)(jnp.stack([w, 2 * w]))
    expected = jax.jacfwd(mapped(jax.grad(PLAIN)))(Z[:2])
    try:
        found = sj.jacobian(mapped(jax.grad(RULED)))(Z[:2])
    except TypeError as error:
        assert "Take that inner gradient with sj.grad" in str(error)
        found = sj.jacobian(mapped(sj.grad(RULED)))(Z[:2])
    assert_close(found, expected)
