"""What is traced and planned again, and what is not."""

import dataclasses
import gc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close
from jax import lax

import simjac as sj
from simjac._engine import collector
from simjac._engine.derivative import Derivative

X = jnp.linspace(0.3, 1.4, 4)


def forward_rule(slope):
    f = jax.custom_jvp(lambda x: x)
    f.defjvps(lambda t, _, x: slope() * t)
    return f


def backward_rule(slope):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (f(x), None), lambda _, g: (slope() * g,))
    return f


def rule_with_zeros(slope):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda p, t: (f(*p), slope() * t[0]), symbolic_zeros=True)
    return f


def mapped_rule(slope):
    """Its function closes over an array, which `vmap` makes an operand like any other."""
    f = jax.custom_vjp(lambda x: x * np.ones(2))
    f.defvjp(lambda x: (f(x), None), lambda _, g: (slope() * g,))
    return lambda x: jax.vmap(jax.jit(partial(f)))(x.reshape(2, 2))


def rule_for_two_of_three(slope):
    f = jax.custom_jvp(lambda x, y, z: x)

    @partial(f.defjvp, symbolic_zeros=True)
    def rule(primals, tangents):
        moves = [not isinstance(t, jax.custom_derivatives.SymbolicZero) for t in tangents]
        return f(*primals), slope() * tangents[0] if moves == [True, True, False] else 0 * X

    return lambda x: f(x, x, X)


def sharded_rule(slope):
    f, split = jax.custom_vjp(lambda x: x), jax.P("i")
    f.defvjp(lambda x: (f(x), None), lambda _, g: (slope() * lax.psum(g, "i"),))
    mesh = jax.sharding.Mesh(jax.devices()[:1], "i")
    return lambda x: jax.shard_map(f, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)(
        x
    )


RULES = [forward_rule, backward_rule, rule_with_zeros]
RULES += [mapped_rule, rule_for_two_of_three, sharded_rule]


def plan(f):
    return Derivative(lambda x: jnp.sum(f(x)), "grad", 0).compiled(X).planned


@pytest.mark.parametrize("ruled", RULES)
def test_equal_rules_share_a_plan(ruled):
    assert plan(ruled(lambda: 2.0)) is plan(ruled(lambda: 2.0))


@pytest.mark.parametrize("ruled", RULES)
def test_a_value_that_only_the_rule_reads_is_not_stale(ruled):
    slopes = [2.0]
    f = ruled(lambda: slopes[-1])
    energy = lambda x: jnp.sum(f(x))
    for slope in (2.0, 3.0):
        slopes.append(slope)
        assert sj.grad(energy)(X).tolist() == [slope] * 4


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_a_rule_that_only_a_higher_derivative_reads(depth):
    def exp(level, scale):
        """Each rule calls a new function with the same body and source, and one is scaled."""
        f = jax.custom_jvp(lambda x: jnp.exp(x))
        factor = scale if level == depth else 1.0
        f.defjvps(lambda t, _, x: factor * exp(level + 1, scale)(x) * t)
        return f

    for scale in (2.0, 3.0):
        derivative = sj.grad(exp(0, scale))
        for _ in range(depth):
            derivative = jax.jacfwd(derivative)
        assert_close(derivative(0.0), scale)
        if depth == 1:
            assert_close(sj.hessian(exp(0, scale))(0.0), scale)


def test_a_rule_that_raises_is_harmless_until_it_is_needed():
    f = forward_rule(lambda: 1 / 0)
    assert_close(sj.grad(lambda x, y: jnp.sum(x * f(y)))(X, X), X)


def test_a_hessian_of_several_outputs_is_not_traced_again():
    traces = []
    hessian = sj.hessian(jax.jit(lambda x: traces.append(x) or x**3))
    hessian(X)
    traces.clear()
    assert_close(hessian(2 * X), jax.hessian(lambda x: x**3)(2 * X))
    assert not traces


class Spring:
    stiffness = 1.0

    def energy(self, x):
        return self.stiffness * x**2


@dataclasses.dataclass(frozen=True)
class Holder:
    spring: Spring

    def __call__(self, x):
        return self.spring.energy(x)


@pytest.mark.parametrize("wrap", [Holder, lambda s: s.energy, lambda s: partial(Spring.energy, s)])
def test_an_object_is_read_again(wrap):
    spring, force = Spring(), sj.grad(lambda x, energy: energy(x))
    energy = wrap(spring)
    assert force(1.0, energy) == 2
    spring.stiffness = 5.0
    assert force(1.0, energy) == 10


def test_the_random_settings_are_part_of_a_plan():
    noise = lambda: jax.random.normal(jax.random.key(0), (4,))
    for is_on in (True, False):
        with jax.threefry_partitionable(is_on):
            assert_close(sj.grad(lambda x: x @ noise())(X), noise())
        own = jax.threefry_partitionable(is_on)(noise)
        assert_close(sj.grad(lambda x, own=own: x @ own())(X), own())


@pytest.mark.parametrize(
    ("factor", "n"),
    [
        (lambda n: 2**-n, 3),
        (lambda n: n * 1000 * 1000 * 1000 / 1e9, 2**40),
        (lambda n: lax.cond(True, lambda: 1 / n**6, lambda: 0.0), 10**4),
        (lambda n: 1 / n**6, 10**4),
        (lambda n: 1 / (n * n), 2**32),
    ],
)
def test_python_integers_do_not_overflow(factor, n):
    assert_close(sj.grad(lambda x, n: x * factor(n))(1.0, n), factor(n))


def test_python_floats_do_not_underflow_in_single_precision():
    slope = sj.grad(lambda x, hbar, mass: x * (hbar**2 / mass * 1e38))
    with jax.enable_x64(False):
        slope(1.0, 1.0, 1e3)
        assert_close(slope(1.0, 1.05e-34, 9.1e-31), 1.05e-34**2 / 9.1e-31 * 1e38, 1e-6)


def test_the_collector_is_left_as_it_was():
    before, f = gc.get_threshold(), lambda x: jnp.cumsum(jnp.tan(x))
    sj.jacobian(f)(np.ones(5))
    with pytest.raises(sj.TooLargeError):
        sj.jacobian(f, memory_limit=1000)(np.ones(500))
    assert gc.get_threshold() == before and before[2] != collector._NEVER
