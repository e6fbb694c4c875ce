"""Float32 derivatives are right where a factor on the way to them is below the range of floats."""

import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close
from jax import lax

import simjac as sj
from simjac._engine.backends.cpu import dispatch

GM = 1.3e20
POTENTIALS = {
    "rsqrt": lambda squares: GM * jnp.sum(lax.rsqrt(squares)),
    "power": lambda squares: GM * jnp.sum(squares**-0.5),
    "norm": lambda squares: jnp.sum(GM / jnp.sqrt(squares)),
}
PLACES = np.random.default_rng(0).normal(size=(40, 3))


def tides(x):
    """The second derivative of GM / r at each place."""
    r = np.linalg.norm(x, axis=1)[:, None, None]
    return GM * (3 * x[:, :, None] * x[:, None] - r**2 * np.eye(3)) / r**5


@pytest.mark.parametrize("name", POTENTIALS)
def test_gravity_in_si_units(name):
    energy = lambda x: POTENTIALS[name](jnp.sum(x * x, axis=1))
    hessian = jax.jit(sj.hessian(energy, sparse=True))
    product = jax.jit(lambda x: jax.jvp(sj.grad(energy), (x,), (jnp.ones_like(x),))[1])
    for x in (metres * PLACES for metres in (1e15, 1e3, 1e12, 1e9)):
        assert_close(hessian(np.float32(x)).data, tides(x).ravel(), 1e-5)
        assert_close(product(np.float32(x)), tides(x).sum(axis=2), 1e-5)


def test_a_quotient_of_two_large_numbers():
    found = sj.hessian(lambda z: (z[0] * 1e24) / (z[1] * 1e24))(np.float32([2, 1]))
    assert_close(found, [[0, -1], [-1, 4]], 1e-6)


def test_a_tail_that_underflows_with_no_large_divisor_runs_once():
    x = np.linspace(1, 20, 100, dtype=np.float32)
    with mock.patch.object(dispatch, "at_precision", wraps=dispatch.at_precision) as form:
        found = np.asarray(sj.grad(lambda x: jnp.sum(jnp.exp(-x * x) / x))(x))
    assert_close(found, -np.exp(-(np.float64(x) ** 2)) * (2 + x**-2), 1e-6)
    assert {call.args[1] for call in form.call_args_list} == {"float"}


QUEUED_AT_EXIT = """
import jax, jax.numpy as jnp, simjac as sj
force = sj.grad(lambda x: 1e20 * jnp.sum((x * x) ** -1.5))
jax.jit(lambda x, a: force(x * (a @ a @ a).mean()))(jnp.full(100, 1e6), jnp.ones((1000, 1000)))
"""


def test_a_process_can_exit_while_a_call_that_will_underflow_is_queued():
    assert subprocess.run([sys.executable, "-c", QUEUED_AT_EXIT], timeout=120).returncode == 0
