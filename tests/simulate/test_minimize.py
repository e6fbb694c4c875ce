import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from simulate.systems import BOND, TETRAHEDRON, cluster, difference, distances, jiggled, parameters

import simjac as sj
from simjac._engine import cache
from simjac.energies import lennard_jones, soft_spheres
from simjac.simulate import ConvergenceError, _potential, minimize

START = jiggled(TETRAHEDRON)


def test_the_minimum_is_exact_and_is_the_copy_nearest_the_start():
    x = minimize(cluster, START, parameters())
    assert_allclose(distances(x), BOND, atol=1e-14)
    assert_allclose(x.mean(0), START.mean(0), atol=1e-13)
    assert_allclose(np.cross(x, START).sum(0), 0, atol=1e-12)


@pytest.mark.parametrize(
    "start",
    [
        np.outer(np.arange(4) * BOND, [1, 0, 0]),  # forces keep a line straight, on a saddle
        np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]]),  # integers, and a flat saddle
        np.vstack([TETRAHEDRON[:3], TETRAHEDRON[2] + 1e-3]),  # all but overlapping
        4 * START,  # barely attracting
    ],
)
def test_hard_starts(start):
    assert_allclose(distances(minimize(cluster, start, parameters())), BOND, atol=1e-12)


def test_a_very_weak_trap_still_centres_the_cluster():
    p = parameters(trap=(1e-7, 2e-7, 3e-7), centre=(1, 2, 3))
    assert_allclose(minimize(cluster, START, p).mean(0), [1, 2, 3], atol=1e-6)


def test_coordinates_have_the_derivatives_that_differences_give():
    """The trap's centre moves the axis of the free rotations, and the start picks the copy."""
    p = parameters(trap=(1, 1, 1), centre=(0.1, 0.2, 0.3))
    along = jnp.array([0.3, 1, 1, 1, 0.5, -0.2, 0.7])
    weights, shift = np.random.default_rng(1).normal(size=(2, 4, 3))
    invariant = lambda t: distances(minimize(cluster, START, p + t * along)) @ np.arange(6.0)
    whole = lambda t: jnp.sum(weights * minimize(cluster, START + t * shift, p.at[:4].add(t)))
    for f in (whole, invariant):
        assert_allclose(jax.grad(f)(0.0), difference(f, 0.0, 1.0), rtol=1e-7)
        assert_allclose(jax.hessian(f)(0.0), difference(jax.grad(f), 0.0, 1.0), rtol=1e-6)


def test_a_parameter_that_breaks_a_symmetry_has_no_derivative():
    pulled = lambda x, sigma, force: lennard_jones(x, 1.0, sigma) + force * x[0, 0]
    bond = lambda *p: distances(minimize(pulled, START[:2], *p))[0]
    by_sigma, by_force = jax.grad(bond, (0, 1))(1.0, 0.0)
    assert_allclose(by_sigma, BOND)
    assert np.isnan(by_force)


def log_of(p):
    return minimize(lambda x: jnp.exp(x) - p * x, 0.0)


def test_third_derivative_inside_a_loop():
    f = lambda p: jax.lax.map(log_of, p * jnp.array([1.0, 2.0])).sum()
    assert_allclose(jax.jit(jax.jacfwd(jax.jacfwd(jax.grad(f))))(2.0), 2 * 2 / 2.0**3)


def test_derivatives_of_a_batch_and_through_the_engine():
    p = jnp.array([0.5, 3.0])
    total = lambda p: jax.vmap(log_of)(p).sum()
    assert_allclose(jax.grad(total)(p), 1 / p)
    assert_allclose(sj.hessian(total)(p), np.diag(-1 / p**2), atol=1e-12)


def test_pytrees_and_static_parameters():
    def rosenbrock(x, power, p):
        assert isinstance(power, int)
        return (p["a"] - x["u"]) ** power + 100 * jnp.sum((x["v"] - x["u"] ** 2) ** 2)

    found = minimize(rosenbrock, {"u": -1.2, "v": jnp.ones(2)}, 2, {"a": 30.0})
    assert_allclose([found["u"], *found["v"]], [30, 900, 900], rtol=1e-10)


def test_a_batch_in_float32():
    starts = np.stack([START, jiggled(TETRAHEDRON, seed=1)]).astype(np.float32)
    found = minimize(lennard_jones, starts, 1.0, 1.1)
    assert found.dtype == np.float32 and found.shape == starts.shape
    assert_allclose(jax.vmap(distances)(found), 1.1 * BOND, atol=1e-6)


def test_a_long_chain_with_a_rattler():
    """Too large to diagonalise, badly conditioned, and singular beyond its free translation."""
    n = 600

    def chain(x, length):
        return jnp.sum((jnp.diff(x[: n - 2]) - length) ** 2) + (x[-1] - x[-2] - 2 * length) ** 2

    start = jiggled(np.arange(n, dtype=float))
    span = lambda length: (
        np.array([-1, 1, 1]) @ minimize(chain, start, length)[np.array([0, -3, -1])]
    )
    x = minimize(chain, start, 1.01)
    assert_allclose(np.diff(x[:-2]), 1.01, atol=1e-11)
    assert np.isfinite(jax.grad(span)(1.01))
    gap = lambda length: jnp.diff(minimize(chain, start, length)[np.array([0, -3])])[0]
    assert_allclose(jax.grad(gap)(1.01), n - 3, rtol=1e-8)


def test_a_large_system_steps_off_a_saddle():
    wells = lambda x: jnp.sum((x[1:] - 1) ** 2) + (x[0] ** 2 - 1) ** 2
    assert_allclose(np.abs(minimize(wells, np.arange(500.0) / 500)), 1, atol=1e-12)


def test_spheres_that_can_all_part_reach_zero_energy():
    x = minimize(soft_spheres, np.random.default_rng(0).uniform(0, 1, (8, 2)))
    assert distances(x).min() > 1 - 1e-12


def test_a_new_lambda_with_new_values_reuses_the_program_but_not_the_values():
    from simjac.simulate._arguments import array_layout
    from simjac.simulate._energy import Energy

    def programs(p, constant):
        layout = array_layout("test", START, 0)
        return Energy("test", lambda x: cluster(x, p) * constant, layout, ()).potential.program

    assert programs(parameters(), 1.0) is programs(parameters(2.0), 1.0)
    assert programs(parameters(), 1.0) is not programs(parameters(), 1.0 + 1e-15)


def test_old_programs_are_freed_and_a_changed_array_is_seen(monkeypatch):
    made, build = [], _potential._Program

    def watched(traced):
        made.append(weakref.ref(program := build(traced)))
        return program

    monkeypatch.setattr(cache, "_MAX_HOLDERS", 2)
    monkeypatch.setattr(_potential, "_Program", watched)
    centres = np.zeros(100)
    energy = lambda x, p: jnp.sum((x - p * centres) ** 2)
    total = lambda p: minimize(energy, np.zeros(100), p).sum()
    for k, f in enumerate([lambda p: jax.jit(partial(total))(p), jax.grad(total), total], 1):
        centres[:] = k
        assert_allclose(f(1.0), 100 * k)
    gc.collect()
    assert [program() is None for program in made] == [True, True, False]


def test_overlapping_atoms_are_named():
    with pytest.raises(ValueError, match="atoms 1 and 3 overlap"):
        minimize(cluster, START[[0, 1, 2, 1]], parameters())


def test_too_few_steps():
    with pytest.raises(ConvergenceError, match="did not converge: after 2 steps.*max_steps"):
        minimize(cluster, START, parameters(), max_steps=2)


def test_under_vmap_only_the_failed_member_is_nan():
    with pytest.warns(RuntimeWarning, match="did not converge"):
        found, slopes = jax.block_until_ready(
            jax.vmap(jax.value_and_grad(log_of))(jnp.array([2.0, -1.0]))
        )
    assert_allclose(found, [np.log(2), np.nan])
    assert_allclose(slopes, [0.5, np.nan])


def test_bad_arguments():
    with pytest.raises(ValueError, match="NaN or infinity"):
        minimize(cluster, START * np.nan, parameters())
    with pytest.raises(ValueError, match="not finite.*parameter"):
        minimize(cluster, START, parameters(np.nan))
    with pytest.raises(TypeError, match="one real number"):
        minimize(lambda x: x**2, START)
    with pytest.raises(TypeError, match="inside another pytree"):
        minimize(cluster, {"body": sj.rigid.RigidBody(START, np.ones((4, 4)))})
    with pytest.raises(ValueError, match="no coordinates"):
        minimize(cluster, np.zeros((0, 3)))
    with pytest.raises(ValueError, match="max_steps"):
        minimize(cluster, START, max_steps=0)
