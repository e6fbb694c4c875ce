"""Loops that Python has unrolled give plans that grow only with their length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from jax import lax

import simjac as sj
from simjac._engine import tuning

RANDOM = np.random.default_rng(0)
PHASES, READINGS = RANDOM.normal(size=40), RANDOM.normal(size=(5, 2))


def unrolled(step, start, count):
    for _ in range(count):
        start = step(start)
    return start


def scanned(step, start, count):
    return lax.fori_loop(0, count, lambda _, state: step(state), start)


def mean_field(loop, count, root=jnp.sqrt):
    """Each step has a long sum, a state with lanes and one without, a mask and a custom rule."""

    def step(state):
        u, s = state
        s = s + 0.1 * jnp.mean(jnp.where(u > 0, root(u), 0)) * jnp.cos(s)
        return u + 0.1 * s * jax.nn.softplus(-u), s

    return lambda x: loop(step, (PHASES * x[0], x[1]), count)[1]


def test_a_chain_through_long_sums_is_not_computed_again():
    x = np.array([0.7, 0.3])
    flops = [sj.explain(mean_field(unrolled, n), x, derivative="grad").flops for n in (12, 36)]
    assert flops[1] < 3.3 * flops[0]


@pytest.mark.parametrize("derivative", ["grad", "hessian"])
def test_a_chain_that_is_cut_keeps_its_masks_and_rules(derivative):
    x, guarded = np.array([0.7, 0.3]), mean_field(scanned, 7, lambda u: jnp.sqrt(abs(u)))
    found = getattr(sj, derivative)(mean_field(unrolled, 7))(x)
    assert_close(found, jax.jit(getattr(jax, derivative)(guarded))(x))


def test_a_chain_that_is_cut_stays_sparse():
    def f(x):
        normalised = lambda u: jnp.sin(u) + u / jnp.sum(u * u, 1, keepdims=True)
        return unrolled(normalised, x, 7)

    x = RANDOM.normal(size=(3, 20))
    found = sj.jacobian(f, sparse=True)(x)
    assert found.nse == 3 * 20 * 20
    assert_close(summed(found), jax.jit(jax.jacfwd(f))(x).reshape(60, 60))


def likelihood(p):
    mean, spread, total = jnp.zeros(2), jnp.eye(2), 0
    for y in READINGS:
        spread = spread * p[0] + jnp.outer(p, p)
        gain = jnp.linalg.solve(spread + np.eye(2), spread)
        total += jnp.sum((y - mean) ** 2)
        mean, spread = mean + gain @ (y - mean), spread - gain @ spread
    return total


@pytest.mark.parametrize("is_too_broad", [False, True])
def test_many_single_solves_are_one_kernel(is_too_broad, monkeypatch):
    if is_too_broad:
        monkeypatch.setattr(tuning, "MAX_FINE_STAGES", 0)
        monkeypatch.setattr(tuning, "MAX_SWEPT", 10)  # the long kernel may pass this
        monkeypatch.setitem(tuning.LONG, "breadth", 10)
        monkeypatch.setitem(
            tuning.BUDGETS, "jacobian", tuning.BUDGETS["jacobian"]._replace(few_lanes_weight=10**6)
        )
    f, p = lambda p: likelihood(p), np.array([0.8, 0.4])
    assert not sj.explain(f, p, derivative="jacobian", memory_limit=1e9 + is_too_broad).fallbacks
    assert_close(sj.jacobian(f, memory_limit=1e9 + is_too_broad)(p), jax.jit(jax.grad(f))(p))


def test_steps_that_each_read_every_entry_are_not_copied_into_each_other():
    size, steps = 14, 6
    couplings = np.tanh(RANDOM.normal(size=(size, size)) / 5)

    def beliefs(fields):
        messages = jnp.zeros((size, size))
        for _ in range(steps):
            messages = couplings * jnp.tanh((fields + messages.sum(0))[:, None] - messages.T)
        return messages.sum(0)

    x = RANDOM.normal(size=size)
    # A step has four operations for each message, and forward mode three for each, in each column.
    assert sj.explain(beliefs, x, derivative="jacobian").flops < 12 * steps * size**3
    assert_close(sj.jacobian(beliefs)(x), jax.jit(jax.jacfwd(beliefs))(x))


def scanned_frames(step, start, count):
    return lax.scan(lambda u, _: (step(u),) * 2, start, length=count)[1]


def indexed_frames(step, start, count):
    frames = jnp.zeros((count + 1, len(start))).at[0].set(start)
    return lax.fori_loop(0, count, lambda i, us: us.at[i + 1].set(step(us[i])), frames)


@pytest.mark.parametrize("frames, counts", [(scanned_frames, (4, 12)), (indexed_frames, (17, 30))])
def test_a_few_frames_of_many_steps_share_one_loop(frames, counts):
    def path(count):
        steps = lambda k: lambda u: scanned(lambda u: u + 0.01 * jnp.sin(k * u[::-1]), u, 20)
        return lambda k: frames(steps(k), PHASES[:3], count)

    k = PHASES[3:6]
    lowered = [jax.jit(sj.jacobian(path(count), backend="xla")).lower(k) for count in counts]
    assert len({own.as_text().count("stablehlo.while") for own in lowered}) == 1
    assert_close(lowered[0].compile()(k), jax.jacfwd(path(counts[0]))(k))
