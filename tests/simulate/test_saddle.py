from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from simulate.systems import TETRAHEDRON, cluster, difference, distances, jiggled, parameters

import simjac as sj
from simjac.rigid import RigidBody
from simjac.simulate import ConvergenceError, saddle

RHOMBUS = 1.12 * np.array([[0, -0.5, 0], [0, 0.5, 0], [-0.85, 0, 0.15], [0.85, 0, 0.15]])


def landscape(x, waves, bowl):
    return waves @ jnp.cos(x) + bowl @ x**2


def top(start, waves=(0, 0), bowl=(0, 0), **options):
    return saddle(landscape, np.array(start, float), *np.array([waves, bowl], float), **options)


def test_a_cluster_flattens_and_its_saddle_has_the_derivatives_that_differences_give():
    start, weights = jiggled(RHOMBUS, 0.03), np.random.default_rng(1).normal(size=(4, 3))
    x = saddle(cluster, start, parameters())
    assert_allclose(jax.grad(cluster)(x, parameters()), 0, atol=1e-12)
    assert abs(np.linalg.det(x[1:] - x[0])) < 1e-12
    curvatures = np.linalg.eigvalsh(jax.hessian(cluster)(x, parameters()).reshape(12, 12))
    assert curvatures[0] < -0.1 and curvatures[1] > -1e-10
    assert_allclose(x.mean(0), start.mean(0), atol=1e-12)
    f = lambda t: jnp.sum(weights * saddle(cluster, start, parameters().at[0].add(t)))
    assert_allclose(jax.grad(f)(0.0), difference(f, 0.0, 1.0), rtol=1e-7)
    opening = TETRAHEDRON * np.array([[1], [1], [0], [0]])
    climbed = saddle(cluster, TETRAHEDRON, parameters(), direction=opening)
    assert_allclose(np.sort(distances(climbed)), np.sort(distances(x)), atol=1e-12)


def test_the_direction_chooses_the_pass():
    for direction in np.array([[0, -1], [1, 0]]):
        assert_allclose(top([0, 0], (-1, -2), direction=direction), np.pi * direction, atol=1e-12)


def test_a_saddle_at_zero_from_afar():
    assert_allclose(top([1e3, 5], bowl=(1, -1)), 0, atol=1e-12)


def test_from_beside_a_summit():
    assert_allclose(np.sort(np.abs(top([0.01, 0.02], (1, 1)))), [0, np.pi], atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_units_and_origin(dtype):
    def energy(x, length, depth, origin):
        u, v = (x - origin) / length
        return depth * ((u * u - 1) ** 2 + 3 * (v - 0.3 * u * u) ** 2)

    rng = np.random.default_rng(0)
    for _ in range(6):
        length, origin = 10 ** rng.uniform(-6, 6, 2), rng.normal(0, 10, 2)
        p = [np.asarray(a, dtype) for a in (length, 10 ** rng.uniform(-9, 9), origin * length)]
        x = saddle(energy, (length * (origin + [0.4, 0.3])).astype(dtype), *p)
        assert x.dtype == dtype
        assert_allclose(x / length, origin, atol=200 * np.finfo(dtype).eps)


def test_a_body_in_a_field():
    """Of the three half turns from the minimum, the cheapest is a saddle of the first order."""

    def energy(body):
        axes = sj.rigid.transform(body, np.eye(3)) - body.center
        return jnp.sum(body.center**2) - jnp.sum(np.diag([3.0, 2.0, 1.0]) * axes)

    found = saddle(energy, RigidBody(np.full(3, 0.1), np.array([0.2, 1, 0.1, -0.1])))
    assert_allclose(np.abs([*found.center, *found.orientation]), np.eye(7)[4], atol=1e-12)


def test_a_long_chain_with_fixed_ends():
    """Too large to diagonalise. The springs are in series with a bump that holds one bead."""
    n, middle = 601, 300
    ends = np.isin(np.arange(n), [0, n - 1])

    def bead(p):
        energy = lambda u: jnp.sum(jnp.diff(u) ** 2) / 2 + jnp.cos(u[middle] - p)
        return saddle(energy, np.where(ends, 0, 0.3), fixed=ends)

    u, change = jax.jvp(bead, (0.0,), (1.0,))
    assert_array_equal(u[ends], 0)
    assert_allclose(u, 0, atol=1e-12)
    tent = 1 - np.abs(np.arange(n) / middle - 1)
    assert_allclose(change, tent / (1 - 2 / middle), atol=1e-9)


def test_the_wrong_order_is_refused():
    with pytest.raises(ConvergenceError, match="downwards in two or more"):
        top([0, 0], (1, 1))
    with pytest.raises(ConvergenceError, match="downwards in two or more"):
        top([1, 0.5], bowl=(-1, -1))
    with pytest.raises(ConvergenceError, match="downwards in no direction"):
        top([0, 0], (-1, -1))
    with pytest.raises(ConvergenceError, match="downwards in no direction"):
        top([1, 0.5], bowl=(1, 1))


def test_a_bad_direction():
    with pytest.raises(ValueError, match="direction shaped like the start"):
        top([0, 0], (1, 1), direction=np.ones(3))
    with pytest.raises(ValueError, match="direction is zero"):
        top([0, 0], (1, 1), direction=np.zeros(2))
    with pytest.raises(ValueError, match="only a free rigid motion"):
        saddle(cluster, RHOMBUS, parameters(), direction=np.ones((4, 3)))


def test_a_direction_is_matched_to_the_start_by_its_keys():
    wells, start = lambda p: (p["x"] ** 2 - 1) ** 2 + (p["y"] ** 2 - 1) ** 2, dict(x=1.0, y=1.0)
    found = saddle(wells, start, direction=OrderedDict(y=0.0, x=-1.0))
    assert_allclose([found["x"], found["y"]], [0, 1], atol=1e-12)
    with pytest.raises(ValueError, match="direction like the start"):
        saddle(wells, start, direction=dict(x=-1.0, Y=0.0))
