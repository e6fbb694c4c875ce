"""Every order, on both back ends, agrees with JAX on a table of programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from engine.programs import FORWARD_ONLY, PROGRAMS, X
from jax.flatten_util import ravel_pytree
from platforms import FUSED, by_cpu

import simjac as sj

SETTINGS = [
    (order, backend)
    for order in ("auto", "forward", "reverse", "markowitz")
    for backend in (FUSED, "xla")
]


@pytest.fixture(autouse=True)
def verified(monkeypatch):
    monkeypatch.setenv("SIMJAC_IR", "verify")


def settings_for(turn):
    """Both back ends, with the orders in turn. A Jacobian takes the two that a Hessian does not."""
    return SETTINGS[2 * (turn % 4)], SETTINGS[2 * (turn % 4) - 1]


def mode_for(name):
    return jax.jacfwd if name in FORWARD_ONLY else jax.jacrev


def test_the_table_is_large():
    assert len(PROGRAMS) >= 100


@pytest.mark.parametrize("name", PROGRAMS)
def test_jacobian(name):
    f = PROGRAMS[name]
    flat = lambda x: ravel_pytree(f(x))[0]
    expected = by_cpu(mode_for(name)(flat), X).reshape(-1, X.size)
    settings = settings_for(len(name) + 2)

    @jax.jit
    def every_way(x):
        found = [sj.jacobian(f, sparse=True, order=o, backend=b)(x) for o, b in settings]
        return found, sj.value_and_jacobian(flat)(x)

    matrices, (value, dense) = every_way(X)
    for matrix in matrices:
        assert_close(summed(matrix), expected)
    assert_close(dense.reshape(expected.shape), expected)
    assert_close(value, by_cpu(flat, X))


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradient_and_hessian(name):
    def energy(x):
        y = ravel_pytree(PROGRAMS[name](x))[0]
        return jnp.sum(np.cos(np.arange(y.size)) * y + 0.1 * y**2)

    mode = mode_for(name)
    expected = by_cpu(lambda x: (mode(energy)(x), mode(mode(energy))(x)), X)
    settings = settings_for(len(name))

    @jax.jit
    def every_way(x):
        return [
            (sj.grad(energy, **options)(x), sj.hessian(energy, sparse=True, **options)(x))
            for options in (dict(order=o, backend=b) for o, b in settings)
        ]

    for gradient, hessian in every_way(X):
        assert_close(gradient, expected[0])
        assert_close(summed(hessian), expected[1].reshape(X.size, X.size))


@pytest.mark.parametrize(("unit", "x"), [(1.66e-24, 6e23), (6.022e23, 3e-26)])
def test_constants_are_not_folded_out_of_range(unit, x):
    found = sj.grad(lambda x: (x * unit) ** 2)(np.float32(x))
    assert_close(found, 2 * x * unit**2, 1e-6)
