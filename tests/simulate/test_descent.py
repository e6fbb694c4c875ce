"""`minimize` goes downhill and stays in its basin, whatever the unit of each coordinate."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from simulate.systems import LINE, bent

from simjac.simulate import ConvergenceError, minimize


def wells(x, period, centre, depth):
    return jnp.sum(depth * (1 - jnp.cos(2 * np.pi * ((x - centre) / period))))


@pytest.mark.parametrize("shape", [(4,), (2, 3)])
@pytest.mark.parametrize(("dtype", "decades", "tolerance"), [("f8", 12, 1e-7), ("f4", 6, 2e-3)])
def test_each_coordinate_stays_in_its_own_well(shape, dtype, decades, tolerance):
    rng = np.random.default_rng(0)
    for trial in range(8):
        period = 10 ** rng.uniform(-decades, decades, shape)
        centre = period * rng.integers(-50, 50, shape) * (trial % 2)
        depth = 10 ** (rng.uniform(-3, 3, shape) + rng.uniform(-decades, decades))
        # A quarter of a period out there is no curvature, and Newton's step has no bound.
        start = centre + period * (rng.uniform(-0.49, 0.49, shape) if trial else 0.25)
        found = minimize(wells, *(a.astype(dtype) for a in (start, period, centre, depth)))
        assert_allclose((found - centre) / period, 0, atol=tolerance)


def test_it_stops_on_a_washboard_though_every_next_well_is_lower():
    board, rng = lambda x, tilt: jnp.cos(x) - tilt * x, np.random.default_rng(0)
    for tilt, share in rng.uniform(0.01, 0.9, (10, 2)):
        top, bottom = -np.arcsin(tilt), np.pi + np.arcsin(tilt)
        assert_allclose(minimize(board, top + share * (bottom - top), tilt), bottom)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_a_narrow_well_beside_a_large_coordinate(dtype):
    f = lambda p: (p[0] - 1e6) ** 2 - jnp.exp(-((p[1] / 0.01) ** 2))
    for start in [1e6, 0.008], [0, 0.00707], [1e6 + 5, -0.03]:
        assert_allclose(f(minimize(f, np.array(start, dtype))), -1, rtol=1e-6)


def test_a_peak_fit_with_parameters_of_unlike_sizes():
    t, truth = np.linspace(999.9, 1000.1, 101), np.array([1e4, 1e3, 1e-2])
    peak = lambda p: p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2) / 2)
    misfit = lambda p, data: jnp.sum((peak(p) - data) ** 2)
    for error in np.random.default_rng(0).uniform(-1, 1, (6, 3)) * [3e3, 8e-3, 4e-3]:
        assert_allclose(minimize(misfit, truth + error, peak(truth)), truth, rtol=1e-9)


def test_a_loaded_bar_whose_displacements_are_rounded_into_its_nodes():
    nodes = np.linspace(0, 1e-6, 500)

    def bar(u):
        strain = jnp.diff(nodes + u) / np.diff(nodes) - 1
        return 1e-9 * jnp.sum(strain**2) + 1e6 * u[0] ** 2 - 0.01 * u[-1]

    u = minimize(bar, np.zeros(500), max_steps=1500)
    assert_allclose(u, 0.01 * (0.5e-6 + nodes * nodes[1] / 2e-9), rtol=1e-9)


def test_minima_at_zero_and_without_curvature():
    f = lambda x, centre, power: jnp.sum(((x - centre) ** 2) ** power)
    assert not minimize(f, np.array([1.0, -2]), 0.0, 1).any()
    for centre in 0.0, 1.5:
        assert_allclose(minimize(f, np.array([1.0, -2]), centre, 2), centre, atol=1e-12)


def test_a_minimum_where_the_formula_is_singular_is_returned():
    for seed in range(3):
        start = LINE + np.random.default_rng(seed).normal(0, 0.1, (3, 3))
        x = minimize(bent, start, "arccos")
        assert_allclose(np.linalg.norm(x[0] - x[2]), 2, atol=1e-6)


ENDS = [
    (lambda x: -x, "no minimum"),
    (lambda x: x**3, "no minimum"),
    (lambda x: 1 + jnp.exp(-x), "no minimum"),
    (lambda x: -1 / jnp.abs(x - 2), "no minimum"),
    (lambda x: jnp.abs(x - 3) + x * x / 20, "kink"),
    (lambda x: (x - 3) ** 2 + 5 * (x > 2), "jump"),
    (lambda x: jnp.where(x > 2, jnp.nan, 1) * (x - 3) ** 2, "not finite"),
]


@pytest.mark.parametrize(("energy", "cause"), ENDS)
def test_errors_give_the_true_cause(energy, cause):
    with pytest.raises(ConvergenceError, match=f"did not converge.*{cause}"):
        minimize(energy, np.float32(1))
