"""Smooth functions have their true derivatives where JAX's pieces of them meet."""

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import mpmath as mp
import numpy as np
import pytest
from engine.checks import assert_close
from jax import lax
from jax.scipy import stats
from jax.sharding import PartitionSpec

import simjac as sj

SQUARE = lambda a, b: a * a + b * b
BOX_COX = lambda x, power: mp.log(x) * mp.hyp1f1(1, 2, power * mp.log(x))
# The function, the same in mpmath, and the point.
SEAMS = {
    "hypot": (jnp.hypot, mp.hypot, (1.5, -1.5)),
    "hypot_squared": (lambda a, b: jnp.hypot(a, b) ** 2, SQUARE, (0, 0)),
    "modulus_squared": (lambda a, b: abs(a + 1j * b) ** 2.0, SQUARE, (0, 0)),
    "modulus_twice": (lambda a, b: abs(z := a + 1j * b) * abs(z), SQUARE, (0, 0)),
    "weighted_modulus": (
        lambda a, b: jnp.square(3 * abs(a + 1j * b) / (2 + a)),
        lambda a, b: 9 * SQUARE(a, b) / (2 + a) ** 2,
        (0, 0),
    ),
    "betaln": (special.betaln, lambda a, b: mp.log(mp.beta(a, b)), (2, 2)),
    "bessel": (
        lambda a, b: jnp.i0(a) + special.i0(b) + special.i1(a + 2 * b),
        lambda a, b: mp.besseli(0, a) + mp.besseli(0, b) + mp.besseli(1, a + 2 * b),
        (0, 0),
    ),
    "ldexp": (lambda a, b: jnp.ldexp(a, 3) * b, lambda a, b: 8 * a * b, (0, 2)),
    "fresnel": (
        lambda a, b: special.fresnel(a)[0] + special.fresnel(b)[1],
        lambda a, b: mp.fresnels(a) + mp.fresnelc(b),
        (1, -3),
    ),
    "spence": (lambda a, b: special.spence(a * b), lambda a, b: mp.polylog(2, 1 - a * b), (1, 1)),
    "sign": (lambda a, b: jnp.sign(a + 1j * b).imag, lambda a, b: b / mp.hypot(a, b), (1, 2)),
    "acosh": (
        lambda a, b: jnp.arccosh(a + 1j * b).real,
        lambda a, b: mp.acosh(a + 1j * b).real,
        (-2, 1),
    ),
    "boxcox": (special.boxcox, BOX_COX, (3, 0)),
    "boxcox1p": (special.boxcox1p, lambda x, power: BOX_COX(1 + x, power), (3, 0)),
    "logsumexp": (
        lambda a, b: special.logsumexp(jnp.stack([a, 0]), b=jnp.stack([b, 2])),
        lambda a, b: mp.log(b * mp.exp(a) + 2),
        (0.5, 0),
    ),
}


def true_derivatives(exact, point):
    with mp.workdps(30):
        at = lambda *orders: float(mp.diff(exact, point, orders).real)
        return at(0, 0), [at(1, 0), at(0, 1)], [[at(2, 0), at(1, 1)], [at(1, 1), at(0, 2)]]


def derivatives(f, x):
    return *sj.value_and_grad(f)(x), sj.hessian(f)(x)


def check(found, expected):
    for own, wanted in zip(found, expected):
        assert_close(own, np.array(wanted), floor=1)


@pytest.mark.parametrize("name", SEAMS)
def test_on_a_seam_and_beside_it(name):
    f, exact, point = SEAMS[name]
    # Each operand is broadcast along an axis of the other's.
    table = lambda x: jax.vmap(jax.vmap(f, (0, None)), (None, 0))(jnp.tile(x[0], 3), x[1:]).mean()
    ours = jax.jit(lambda x: derivatives(lambda x: f(*x) + table(x), x))
    for x in np.array(point, float), np.add(point, [0.25, 0.125]):
        check(ours(x), true_derivatives(lambda *own: 2 * exact(*own), tuple(x)))


@pytest.mark.parametrize("name", ["hypot", "modulus_squared"])
def test_in_a_long_loop_on_each_device_and_under_jax(name):
    f, exact, point = SEAMS[name]
    x, expected = np.array(point, float), true_derivatives(exact, point)
    loop = lambda x: lax.fori_loop(0, 40, lambda i, total: total + f(*x + 0 * total) / 40, 0.0)
    check(derivatives(loop, x), expected)
    assert_close(jax.jacfwd(sj.grad(lambda x: f(*x)))(x), np.array(expected[2]), floor=1)
    mesh, rows = jax.make_mesh((1,), "i", (jax.sharding.AxisType.Auto,)), PartitionSpec("i")
    each = jax.shard_map(lambda x: f(x[:, 0], x[:, 1]), mesh=mesh, in_specs=rows, out_specs=rows)
    check(derivatives(lambda x: each(x[None])[0], x), expected)


def test_a_series_that_stops_has_slopes_by_its_parameters():
    f = lambda x: special.hyp1f1(x[0], 2.5, x[1:]).sum()
    ours = jax.jit(lambda x: derivatives(f, x))
    for point in (0.0, 0.7), (-2.0, 0.7), (1.5, 0.0), (1.5, 0.7):
        check(ours(np.array(point)), true_derivatives(lambda a, x: mp.hyp1f1(a, 2.5, x), point))


def test_gausss_series_has_slopes_where_it_stops():
    slope = jax.jit(sj.grad(lambda a, x: special.hyp2f1(a, 1.5, 2.0, x)))
    for a in 0.0, -1.0, 0.4:
        assert_close(slope(a, 0.3), np.float64(mp.diff(lambda a: mp.hyp2f1(a, 1.5, 2, 0.3), a)))
    assert np.isnan(slope(0.0, 0.95))


def test_a_series_that_stops_is_mended_on_a_grid_that_vmap_makes():
    """The grid is square, so that operands laid along the wrong axes would still broadcast."""
    grid = jax.vmap(jax.vmap(special.hyp1f1, (None, None, 0)), (0, None, None))
    f = lambda a, x: grid(a, 2.5, x)[:, 0].sum()
    a, x = np.array([-2.0, 1.5]), np.array([0.7, 0.2])
    found = jax.jit(lambda *own: (sj.grad(f)(*own), sj.jacobian(sj.grad(f, 1))(*own)[0]))(a, x)
    series = lambda a, x: mp.hyp1f1(a, 2.5, x)
    true = [[float(mp.diff(series, (own, x[0]), (1, k))) for own in a] for k in (0, 1)]
    assert_close(np.array(found), np.array(true))


@pytest.mark.parametrize(("k", "p", "slope"), [(0, 0.0, -5), (5, 1.0, 5)])
def test_a_certain_binomial_has_no_silent_zero(k, p, slope):
    value, found = sj.value_and_grad(lambda p: stats.binom.logpmf(k, 5, p))(p)
    assert abs(value) < 1e-14
    assert np.isnan(found) or np.isclose(found, slope)


@pytest.mark.parametrize("steps", [1, 40])
def test_a_clipped_scatter_of_extremes_has_its_slopes(steps):
    def f(x, at):
        step = lambda _, y: y.at[at].max(x[3:], mode="clip").at[at + 1].min(y[0] + 9, mode="clip")
        return lax.fori_loop(0, steps, step, x[:3]) @ np.array([1.0, 2, 4])

    found = sj.grad(f)(np.array([0.0, 7, 2, 3, 4, 5]), jnp.array([-8, 7, 1]))
    assert_close(found, np.array([0.0, 2, 0, 1, 4, 0]))


def test_a_fixed_weight_of_zero_still_hides_a_term():
    f = lambda x, weights: special.logsumexp(jnp.sqrt(x), b=weights)
    found = sj.grad(jax.jit(f))(jnp.array([0.0, 4.0]), jnp.array([0.0, 3.0]))
    assert_close(found, np.array([0, 0.25]))


def test_a_boolean_still_masks_a_modulus_in_a_long_loop():
    def f(x, readings):
        term = lambda r: (abs(x[0] * r + 1j * x[1]) * jnp.isfinite(r)) ** 2
        return lax.scan(lambda total, r: (total + term(r), None), 0.0, readings)[0]

    assert_close(sj.grad(f)(np.ones(2), jnp.ones(40).at[1].set(np.nan)), np.full(2, 78.0))


def test_kinks_are_jaxs():
    f = lambda x: jnp.hypot(*x) + jnp.maximum(*x) - 3 * jnp.minimum(*x)
    np.testing.assert_array_equal(sj.grad(f)(np.zeros(2)), jax.grad(f)(np.zeros(2)))
