"""Scans whose steps run as native kernels, and whose history is computed again."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, check_hessian
from jax import lax
from platforms import needs_cpu

import simjac as sj
from benchmarks import cliff_programs
from simjac._engine import masks, tuning
from simjac._engine.backends import cpu
from simjac._engine.scans import costs

normal = cliff_programs.normal
PLACES = np.random.default_rng(0).integers(-8, 8, size=(21, 2))  # some are out of range


@pytest.fixture
def compiled(monkeypatch):
    """The recurrences that are compiled meanwhile."""
    found, original = [], cpu.compile_recurrence
    monkeypatch.setattr(cpu, "compile_recurrence", lambda own: found.append(own) or original(own))
    return found


@pytest.fixture(params=["kernels", "scalars"])
def at_any_size(request, monkeypatch):
    is_scalar = request.param == "scalars"
    monkeypatch.setattr(costs, "is_worth_planning", lambda *_: True)
    monkeypatch.setattr(costs, "is_quicker", lambda *_: True)
    monkeypatch.setattr(costs, "native_time", lambda own: own.is_scalar != is_scalar)
    monkeypatch.setattr(tuning, "MAX_SCALAR_STEP", 10**5)
    return is_scalar


def passed_on(x):
    """Results that are operands, constants and each other; an odd number of steps, backwards."""

    def step(carry, y):
        a, b, c, _ = carry
        new = jnp.sin(a * y + x[:2]) * c
        return (b, new, new, jnp.ones(2)), (new, a, y, 3.0, jnp.zeros(0))

    first = x[:2], x[2:4], x[4:], x[1:3]
    return lax.scan(step, first, normal(21, 2) * x[0], reverse=True)


def indexed(x):
    def step(u, at):
        u = lax.dynamic_update_slice(u, jnp.cos(u[:2] * u[at[1]]), at[:1])
        return u.at[at[1]].set(u[0] * u[3]).at[at].add(x[::3] / 9), u[np.array([4, 1, 4])]

    return lax.scan(step, x, PLACES[:20])


def mixed_types(x):
    def step(carry, _):
        z, count, flag = carry
        z = z * (0.9 + 0.3j * x[:3]) + jnp.where(flag, z.imag, count) / 50
        return (z, count + 1, z.real > 0), z[0]

    (z, *_), path = lax.scan(step, (x[3:] + 0j, 0, x[:3] > 0), length=18)
    return z.real, path.imag


def nested(x):
    inner = lambda u: lax.fori_loop(0, 17, lambda i, u: u + jnp.sin(u[::-1] + i) / 30, u)
    return lax.fori_loop(0, 17, lambda _, u: inner(u) * jnp.cos(x[0] / 9), x)


@pytest.mark.parametrize("f", [passed_on, indexed, mixed_types, nested])
@needs_cpu
def test_steps_of_every_kind(f, at_any_size, compiled):
    f = functools.partial(lambda f, x: f(x[::-1]), f) if at_any_size else f  # not the cached plan
    x, total = jnp.asarray(normal(6)), lambda x: sum(map(jnp.sum, jax.tree.leaves(f(x))))
    both = lambda m: jax.jit(lambda x: (m.jacobian(f)(x), m.value_and_grad(total)(x)))(x)
    jax.tree.map(functools.partial(assert_close, floor=1), both(sj), both(jax))
    assert len(compiled) >= 3 and all(own.is_scalar == at_any_size for own in compiled)


@needs_cpu
def test_a_step_that_threads_share(compiled):
    def f(u):
        step = lambda u, _: (u + jnp.sin(jnp.roll(u, 1) - u) / 5 + jnp.mean(u**2) / 50, None)
        return jnp.sum(lax.scan(step, u, length=33)[0] ** 2)

    u = jnp.asarray(normal(40_001))
    assert_close(sj.grad(f)(u), jax.jit(jax.grad(f))(u))
    assert compiled


def test_a_step_that_writes_little_of_a_large_carry_stays_with_xla(compiled, monkeypatch):
    monkeypatch.setattr(masks, "selects", lambda _: False)  # the form with masks is another loop
    # With traced places, the whole array must be carried.
    step = lambda u, i: (u.at[i].add(jnp.sin(u[i - 1])), None)
    f = lambda u, places: lax.scan(step, u, places)[0][499]
    args = jnp.asarray(normal(2000)), jnp.arange(1, 500)
    assert_close(sj.grad(f)(*args), jax.jit(jax.grad(f))(*args))
    assert not compiled


@needs_cpu
def test_a_trajectory_has_constant_pairs_and_a_short_history(compiled):
    f, p, _ = cliff_programs.trajectory(200)
    ours, theirs = (jax.jit(m.grad(f)).lower(p).compile() for m in (sj, jax))
    assert_close(ours(p), theirs(p))
    held = [own.memory_analysis().temp_size_in_bytes for own in (ours, theirs)]
    assert 10 * held[0] < held[1]
    loops = [loop for own in compiled for kernel in own.kernels for loop in kernel.loops]
    assert loops and all(store.index.is_static for loop in loops for store in loop.stores)
    pushed = lambda m: jax.jit(lambda p: jax.jvp(m.grad(f), (p,), (p,))[1])(p)
    assert_close(pushed(sj), pushed(jax), 1e-8)


def test_a_short_history_keeps_a_rule_and_a_selection(monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_FORGOTTEN_ENTRIES", 0)
    monkeypatch.setattr(tuning, "FORGOTTEN_RATIO", 0)
    doubled = jax.custom_jvp(jnp.sin)
    doubled.defjvps(lambda t, y, x: 2 * t * jnp.cos(doubled(x)))
    step = jax.jit(lambda u: u + jnp.where(u == u.max(), doubled(u * u[0]), u[::-1] ** 2) / 40)
    f = lambda u: lax.scan(lambda u, _: (step(u), None), u, length=17)[0].sum()
    unrolled = lambda u: functools.reduce(lambda u, _: step(u), range(17), u).sum()
    x = jnp.asarray(normal(3))
    assert_close(sj.hessian(f)(x), jax.hessian(unrolled)(x))


def test_many_columns_go_through_a_scan_in_chunks():
    """They do not divide into equal ones."""
    tokens = np.random.default_rng(0).integers(3, size=(17, 40))

    def f(x):
        table, weights = x[:21].reshape(3, 7), x[21:].reshape(7, 7)
        step = lambda h, y: (jnp.tanh(h @ weights + table[y]), None)
        return jnp.sum(lax.scan(step, jnp.zeros((40, 7)), tokens)[0] ** 2)

    check_hessian(f, jnp.asarray(normal(70) / 3))


@pytest.mark.parametrize("size, expected", [(1, True), (60, jax.__version_info__ >= (0, 12))])
@needs_cpu
def test_xla_says_which_loops_it_compiles_whole(size, expected):
    step = lambda u, y: (jnp.sin(u * y) + y[::-1], None)
    traced = jax.make_jaxpr(functools.partial(lax.scan, step))(np.ones(size), np.ones((50, size)))
    assert costs.is_one_xla_kernel(*traced.eqns) == expected
