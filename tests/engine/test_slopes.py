"""In a long loop, which JAX differentiates, slopes have the range that they have outside one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close
from jax import lax

import simjac as sj

STEPS = 20


def looped(fun):
    """The sum of `fun(x, *args)`."""

    def total(x, *args):
        step = lambda carry, _: ((carry[0] + fun(carry[1], *args).sum() / STEPS, carry[1]), None)
        return lax.scan(step, (jnp.zeros((), x.dtype), x), length=STEPS)[0][0]

    return total


def several(x, a):
    """Each reads its own row of x."""
    rows = a / x[0], jnp.arctan2(a, x[1]), jnp.arcsinh(x[2]), jnp.arccosh(x[3])
    return jnp.stack([*rows, (a / (x[4] * (1 + 1j))).real, jnp.expm1(-25 * (x[5] / a))])


def test_first_and_second_slopes_in_float32():
    a = np.float32([1e15, 1e25])
    x, f = np.tile(a, (6, 1)), looped(several)
    first = np.array([-1, -0.5, 1, 1, -0.5, -25 * np.exp(-25)])
    np.testing.assert_allclose(sj.grad(f)(x, a)[:5] * a, np.outer(first[:5], [1, 1]), 2e-5)
    np.testing.assert_allclose(sj.grad(f)(x, a)[5, 0] * a[0], first[5], 2e-5)
    second = sj.hessian(f)(x[:, :1], a[:1]).reshape(6, 6)[:5, :5] * a[0] * a[0]
    assert_close(second, np.diag([2, 0.5, -1, -1, 1]), 2e-5)


def test_an_orbit_in_si_units():
    def apogee(speed):
        def step(state, _):
            q, v = state
            v = v - 86400 * 1.327e20 * (q / jnp.linalg.norm(q) ** 3)
            return (q + 86400 * v, v), None

        start = jnp.array([1.5e11, 0], speed.dtype), jnp.array([0, 1], speed.dtype) * speed
        return lax.scan(step, start, length=100)[0][0]

    with jax.enable_x64(False):
        found = sj.jacobian(apogee)(jnp.float32(3e4))
    assert_close(found, jax.jacfwd(apogee)(jnp.float64(3e4)), 1e-4)


@pytest.mark.parametrize("is_constant", [True, False])
def test_whole_powers_of_zero(is_constant):
    def f(x, b):
        return sum(x[i] ** (float(i) if is_constant else b[i]) for i in range(3))

    x, b = np.zeros(3), np.arange(3.0)
    assert_close(sj.grad(looped(f))(x, b), [0, 1, 0])
    assert_close(sj.hessian(looped(f))(x, b), np.diag([0, 0, 2]))


def test_both_operands_move_and_are_broadcast():
    def f(x):
        pairs = (x[0], x), (x, x[1]), (x[:, None], x[None])
        ops = lax.div, lax.pow, lax.atan2
        return sum(jnp.sin(op(*pair)).sum() for op in ops for pair in pairs)

    x = np.array([[0.5, 1.2, 2.0], [1.1, 0.3, 0.9]])
    assert_close(jax.vmap(sj.hessian(looped(f)))(x), jax.jit(jax.vmap(jax.hessian(f)))(x))


def test_negative_powers_in_float32():
    def f(x):
        squares = x * x
        return 1e20 * (lax.rsqrt(squares[0]) + squares[1] ** -0.5 + 1e8 * squares[2] ** -1)

    found = sj.hessian(looped(f))(np.full(3, 1e8, np.float32))
    assert_close(found, np.diag([2e-4, 2e-4, 6e-4]), 1e-5)


def test_an_infinite_complex_divisor_gives_no_slope():
    def f(x):
        z = x[0] + 1j * x[1]
        return (1 / (z + np.array([0, np.inf]))).real.sum()

    assert_close(sj.grad(f)(np.array([3.0, 4.0])), np.array([7, -24]) / 625)
