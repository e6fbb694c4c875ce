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
from platforms import FUSED, needs_cpu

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


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "auto") for name in POTENTIALS), ("norm", "xla")]
)
def test_gravity_in_si_units(name, backend):
    energy = lambda x: POTENTIALS[name](jnp.sum(x * x, axis=1))
    hessian = jax.jit(sj.hessian(energy, sparse=True, backend=backend))
    force = sj.grad(energy, backend=backend)
    product = jax.jit(lambda x: jax.jvp(force, (x,), (jnp.ones_like(x),))[1])
    for x in (metres * PLACES for metres in (1e15, 1e3, 1e12, 1e9)):
        assert_close(hessian(np.float32(x)).data, tides(x).ravel(), 1e-5)
        assert_close(product(np.float32(x)), tides(x).sum(axis=2), 1e-5)


WEIGHTS = np.random.default_rng(1).random((80, 40), np.float32)
# Each has the centre and spread of its 40 inputs. Its divisor is stored between two kernels.
STORED = {
    "a length": (lambda x: 1 / jnp.linalg.norm(x), 0, 1e9),
    "a partition function": (lambda x: jnp.log(jnp.exp(x).sum() * (x @ x)), 55, 1),
    "partial sums": (lambda x: jnp.log(jnp.cumsum(jnp.exp(x))).sum(), 55, 1),
    "a matrix product": (lambda x: jnp.sqrt(WEIGHTS @ (x * x)).sum(), 0, 1e14),
    "molecules": (lambda x: (((6e23 * jnp.exp(x)).reshape(2, 20).sum(1) / 6e23) ** 2).sum(), 0, 1),
    "a loop": (lambda x: jnp.log(lax.scan(lambda c, y: (c * y, None), x[0], x)[0]), 4, 0.1),
}


@pytest.mark.parametrize("name", STORED)
def test_a_large_divisor_that_is_stored(name):
    f, centre, spread = STORED[name]
    x, v = np.float32(np.random.default_rng(2).normal([[centre], [0]], [[spread], [1]], (2, 40)))
    expected = jax.jit(jax.hessian(f))(np.float64(x))
    backend = "xla" if name == "a length" else "auto"
    with jax.enable_x64(False):
        gradient = sj.grad(f, backend=backend)
        assert_close(sj.hessian(f, sparse=True, backend=backend)(x).todense(), expected, 1e-5)
        assert_close(sj.jacobian(gradient, backend=backend)(x), expected, 1e-5)
        assert_close(jax.jvp(gradient, (x,), (v,))[1], np.dot(expected, v), 1e-5)


def test_a_long_kernel_on_xla_holds_small_and_large_lengths():
    def energy(x):
        a, b, c = jnp.moveaxis(x, 1, 0)
        return sum((1 / jnp.linalg.norm(d, axis=1)).sum() for d in (a - b, b - c, c - a))

    places, expected = PLACES[:36].reshape(12, 3, 3), jax.jit(jax.hessian(energy))
    with jax.enable_x64(False):
        hessian = jax.jit(sj.hessian(energy, backend="xla"))
        found = {metres: np.asarray(hessian(np.float32(metres * places))) for metres in (1, 1e10)}
    for metres, matrix in found.items():
        assert_close(matrix, expected(metres * places), 1e-5)


@pytest.mark.parametrize("reduced", [lambda n, k: n * k, lambda n, k: n / (1 / k)], ids=["*", "/"])
def test_a_stored_count_and_a_tiny_argument(reduced):
    f = lambda x, k: (reduced((1e24 * x * x).reshape(2, 20).sum(axis=1), k) ** 2).sum()
    expected = 80 * np.eye(40) + 8 * np.kron(np.eye(2), np.ones((20, 20)))
    assert_close(sj.hessian(f)(np.ones(40, np.float32), np.float32(1e-24)), expected, 1e-5)


TINY = np.linspace(1e-23, 2e-23, 40, dtype=np.float32)
# Each has numbers of about 10²³ between two kernels, or within one, and makes them small again.
REDUCED = {
    "by an array": lambda x: jnp.cumsum(jnp.exp(50 + x)) * TINY,
    "by what moves": lambda x: jnp.exp(50 + x).sum() * jnp.exp(-54 - x),
    "step by step": lambda x: jnp.exp(50 + x).sum() * 1e-6 * 1e-6 * 1e-6 * 1e-6,
    "after a maximum": lambda x: (lambda y: (y + y.max()) * 1e-23)(1e23 * jnp.sin(x / 4)),
    "from 10³⁰": lambda x: jnp.fft.fft(1e30 * x * x).real * 1e-8 * TINY,
    "in one kernel": lambda x: sum((1e11 * jnp.roll(x, k)) ** 2 for k in range(4)) * TINY,
    "by an argument": lambda x, w: sum((1e11 * jnp.roll(x, k)) ** 2 for k in range(4)) * w,
}


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, FUSED) for name in REDUCED), ("by an argument", "xla")]
)
def test_a_huge_value_that_is_made_small_again(name, backend):
    f = lambda *args: jnp.cos(REDUCED[name](*args)).sum()
    x, rest = np.float32(PLACES[:, 0]), [jnp.asarray(TINY)] * (name == "by an argument")
    expected = jax.jit(jax.hessian(f))(np.float64(x), *rest)
    with jax.enable_x64(False):
        assert_close(sj.hessian(f, backend=backend)(x, *rest), expected, 1e-4)


# The size of each stored value says nothing, or is so small that its inverse square overflows.
UNSIZED = {
    "zero, in a kernel": lambda x: (1e23 * jnp.sin(x - PLACES[:, 0])).reshape(2, 20).sum(1) / 1e23,
    "zero, after a call": lambda x: jnp.cumsum(1e23 * jnp.sin(x - PLACES[:, 0])) * TINY,
    "tiny": lambda x: (1e-25 * jnp.sin(x)).reshape(2, 20).sum(axis=1) / 4e-25,
    "tiny, at its minimum": lambda x: 1 + (1e-21 * (x - PLACES[:, 0]) ** 2).sum() / 4e-21,
    "a tiny divisor": lambda x: jnp.log(jnp.exp(x - 55).sum()),
}


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, FUSED) for name in UNSIZED), ("tiny", "xla")]
)
def test_a_stored_value_that_is_zero_or_tiny(name, backend):
    f = lambda x: jnp.cos(UNSIZED[name](x)).sum()
    expected = jax.jit(jax.hessian(f))(PLACES[:, 0])
    with jax.enable_x64(False):
        assert_close(sj.hessian(f, backend=backend)(np.float32(PLACES[:, 0])), expected, 1e-4)


def test_a_zero_whose_slope_is_unknown_is_not_taken_for_tiny():
    """No probe goes through a loop with a rule. This one gives zeros, and has a slope of 1/2."""
    step = lambda total, y: (total + (jax.nn.softplus(y) - jax.nn.softplus(0 * y)),) * 2
    halved = lambda x: lax.scan(step, 0 * x[0], x)[1]
    arguments = np.zeros(40, np.float32), jnp.float32(1e-25)
    found = sj.hessian(lambda x, k: k * jnp.cos(halved(x) * jnp.exp(x)).sum())(*arguments)
    assert_close(found, -1e-25 / 4 * np.tri(40).T @ np.tri(40), 1e-5)


def test_the_derivative_of_a_jacobian_at_a_flat_zero():
    f = lambda x: 1e-30 * jnp.sin((x * x).reshape(2, 20).sum(axis=1) * jnp.exp(x[:2]))
    x = np.zeros(40, np.float32)
    found = jax.jvp(sj.jacobian(f), (x,), (x + 1,))[1]
    assert_close(found, 2e-30 * np.kron(np.eye(2), np.ones(20)), 1e-5)


def test_atoms_in_si_units():
    """The second derivative by r² is about 10⁴⁰ times the energy."""

    def energy(x):
        sixth = (1e-19 / jnp.sum(x * x, axis=1)) ** 3
        return jnp.sum(sixth**2 - sixth)

    x = 3e-10 * PLACES / np.linalg.norm(PLACES, axis=1, keepdims=True)
    expected = jax.jit(jax.hessian(energy))(x)
    assert_close(sj.hessian(energy)(np.float32(x)), expected, 1e-4)


def test_an_empty_sum_stays_masked_beside_large_ones():
    def f(x):
        totals = jnp.zeros(3, x.dtype).at[np.arange(40) % 2].add(jnp.exp(x))
        return jnp.where(totals > 0, jnp.log(totals), 0).sum()

    same = np.add.outer(np.arange(40), np.arange(40)) % 2 == 0
    assert_close(sj.hessian(f)(np.full(40, 55, np.float32)), np.eye(40) / 20 - same / 400, 1e-5)


@pytest.mark.parametrize("backend", [FUSED, "xla"])
def test_a_large_number_times_a_tiny_constant(backend):
    x = np.linspace(1, 2, 40)
    found = sj.hessian(lambda x: jnp.sin(1e-22 * (1e22 * x * x)).sum(), backend=backend)(
        np.float32(x)
    )
    assert_close(found, np.diag(2 * np.cos(x * x) - 4 * x * x * np.sin(x * x)), 1e-5)


def test_a_quotient_of_two_large_numbers():
    found = sj.hessian(lambda z: (z[0] * 1e24) / (z[1] * 1e24))(np.float32([2, 1]))
    assert_close(found, [[0, -1], [-1, 4]], 1e-6)


@needs_cpu
def test_a_tail_that_underflows_with_no_large_divisor_runs_once():
    x = np.linspace(1, 20, 100, dtype=np.float32)
    with mock.patch.object(dispatch, "at_precision", wraps=dispatch.at_precision) as form:
        found = np.asarray(sj.grad(lambda x: jnp.sum(jnp.exp(-x * x) / x))(x))
    assert_close(found, -np.exp(-(np.float64(x) ** 2)) * (2 + x**-2), 1e-6)
    assert {call.args[1] for call in form.call_args_list} == {"float"}


@pytest.mark.parametrize("backend", [FUSED, "xla"])
def test_a_wide_partial_that_is_compared_keeps_the_bits_of_float32(backend):
    """The last lane underflows, and so has all of them computed widely."""
    force = sj.grad(lambda x, k: jnp.sum(k / x * jnp.roll(x, 1)), backend=backend)

    def f(x, k):
        pull = force(x, k)
        return jnp.where(pull > 0, pull, 0).sum(), pull

    x, k = np.float32(PLACES.ravel()), np.linspace(1, 2, 120, dtype=np.float32)
    pulls = jax.jit(lambda x: sj.grad(f, has_aux=True, backend=backend)(x, k)[1])
    far = np.float32([*x[:-1], 1e25])
    found = pulls(far)
    np.testing.assert_array_equal(found[1:-2], pulls(x)[1:-2])
    expected = -k / np.float64(x) ** 2 * np.roll(x, 1) + np.roll(k / x, -1)
    assert_close(found[1:-2], expected[1:-2], 1e-5)


def orbit(start, gm=GM, step=1e5):
    def advance(state, _):
        x, v = state
        v -= step * gm * x / jnp.linalg.norm(x) ** 3
        return (x + step * v, v), None

    return lax.scan(advance, (start[:2], start[2:]), length=100)[0][0][0]


def test_an_orbit_in_si_units():
    start = np.array([1.5e11, 1e10, 1e3, 3e4])
    expected = jax.jit(jax.hessian(orbit))(start) * np.outer(start, start)
    with jax.enable_x64(False):
        x = np.float32(start)
        assert_close(sj.hessian(orbit)(x) * np.outer(start, start), expected, 1e-4)
        product = jax.jvp(sj.grad(orbit), (x,), (x,))[1]
    assert_close(product * start, expected.sum(axis=1), 1e-4)


def test_one_compiled_loop_takes_small_and_large_arguments():
    def f(x, k):
        term = lambda total, weight: (total + weight / jnp.linalg.norm(x), None)
        go_on = lambda state: state[0] < k / jnp.linalg.norm(x)
        return lax.while_loop(go_on, lambda state: term(state[0], 0.3 * k), (0 * k, None))[0]

    with jax.enable_x64(False):
        hessian = jax.jit(sj.hessian(f))
        for x in (PLACES[:1], 1e12 * PLACES[:1]):
            assert_close(hessian(np.float32(x[0]), np.float32(1e5)), 1.2e5 * tides(x)[0] / GM, 1e-5)


def test_a_wide_loop_takes_the_steps_of_float32():
    """Steps of 0.01 add up to one side of the end in float32, and to the other in float64."""
    step, end = np.float32(0.01), np.float32(0.099999994)

    def f(x):
        advance = lambda state: (state[0] + step, state[1] + 1e9 * jnp.linalg.det(jnp.diag(x)))
        return lax.while_loop(lambda state: state[0] < end, advance, (0 * x[0], 0 * x[0]))[1]

    times = np.cumsum(np.full(20, step)), np.cumsum(np.full(20, step), dtype=float)
    narrow, wide = (1 + np.sum(np.float32(own) < end) for own in times)
    assert narrow != wide
    with jax.enable_x64(False):
        assert_close(sj.jacobian(f)(np.ones(4, np.float32)), np.full(4, 1e9 * narrow), 1e-5)


QUEUED_AT_EXIT = """
import jax, jax.numpy as jnp, simjac as sj
force = sj.grad(lambda x: 1e20 * jnp.sum((x * x) ** -1.5))
jax.jit(lambda x, a: force(x * (a @ a @ a).mean()))(jnp.full(100, 1e6), jnp.ones((1000, 1000)))
"""


def test_a_process_can_exit_while_a_call_that_will_underflow_is_queued():
    assert subprocess.run([sys.executable, "-c", QUEUED_AT_EXIT], timeout=120).returncode == 0
