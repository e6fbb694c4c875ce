"""A result comes from a current neighbour list or is refused. Sums over all pairs are the truth."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_md import custom_partition, energy, partition, rigid_body, space
from numpy.testing import assert_allclose

import simjac as sj
from simjac import _neighbors
from simjac.energies import lennard_jones
from simjac.simulate import minimize, normal_modes, nve

RNG, SIDE = np.random.default_rng(0), 9.0
DISPLACEMENT = space.periodic(SIDE)[0]
# It straddles a corner of the box, and is loose enough to gain neighbours as it moves.
X = jnp.asarray(1.9 * np.indices((3, 2, 2)).reshape(3, -1).T + RNG.normal(-1, 0.15, (12, 3)))
MOMENTA = RNG.normal(size=X.shape)
FORMATS = partition.NeighborListFormat


def lists(format=FORMATS.OrderedSparse, **options):
    return partition.neighbor_list(DISPLACEMENT, SIDE, 2.5, 0.3, format=format, **options)


TIGHT = lists(capacity_multiplier=1.0).allocate(X % SIDE)


def crystal(x, neighbor=None, cutoff=2.5):
    return lennard_jones(x, box=SIDE, cutoff=cutoff, neighbor=neighbor)


def test_what_is_read_from_jax_md():
    search = _neighbors.search_of(TIGHT)
    assert_allclose([search.radius, search.skin], [2.8, 0.3], rtol=1e-6)
    assert_allclose(search.distance(jnp.zeros(3), jnp.array([8.0, 0, 0])), 1)
    codes = partition.PartitionErrorCode
    assert codes.NEIGHBOR_LIST_OVERFLOW == _neighbors.PAIRS_OVERFLOW
    assert codes.CELL_LIST_OVERFLOW == _neighbors.CELLS_OVERFLOW
    assert codes.CELL_SIZE_TOO_SMALL == _neighbors.CELLS_TOO_SMALL


def test_a_stale_list_is_made_afresh_or_gives_nan():
    assert_allclose(crystal(0.6 * X, TIGHT), crystal(0.6 * X))
    compiled = jax.jit(crystal)
    assert_allclose(compiled(X[::-1], TIGHT), crystal(X))
    assert np.isnan(compiled(0.6 * X, TIGHT))
    assert_allclose(sj.grad(crystal)(X[::-1], TIGHT), jax.grad(crystal)(X)[::-1])
    closed = jax.jit(lambda x: crystal(x, TIGHT))
    assert_allclose(closed(X + 0.08), crystal(X))
    assert np.isnan(closed(X[::-1]))


def test_a_closed_over_list_is_kept_current_and_grows():
    x = minimize(lambda x: crystal(x, TIGHT), X)
    assert_allclose(x, minimize(crystal, X), atol=1e-10)
    found = normal_modes(crystal, x, 1.0, params=(TIGHT,)).eigenvalues
    assert_allclose(found, normal_modes(crystal, x, 1.0).eigenvalues)


def run(f, *params, x=X):
    return nve(f, x, None, 1.0, MOMENTA, None, 0.005, 400, params=params).body


def test_a_new_list_among_params_is_kept_current_without_compiling(caplog):
    _, theirs = energy.lennard_jones_neighbor_list(DISPLACEMENT, SIDE)
    f, expected = lambda x, neighbor: theirs(x, neighbor=neighbor), run(crystal)
    first, second = (lists(FORMATS.Dense, capacity_multiplier=3.0) for _ in range(2))
    first, second = first.allocate(X % SIDE), second.allocate((X + 0.2) % SIDE)
    assert_allclose(run(f, first), expected, atol=1e-9)
    with jax.log_compiles():
        assert_allclose(run(f, second), expected, atol=1e-9)
    assert "Compiling" not in caplog.text
    with pytest.raises(ValueError, match="made from other coordinates"):
        run(f, first, x=X / 100)


def test_under_jit_a_list_cannot_grow():
    with pytest.warns(RuntimeWarning, match="overflowed.*capacity_multiplier"):
        assert np.isnan(jax.jit(lambda x: run(crystal, TIGHT, x=x))(0.7 * X)).all()


def test_a_list_over_the_sites_of_bodies_is_kept_current():
    shape = rigid_body.point_union_shape(np.array([[0, 0, 0.3], [0, 0, -0.3], [0.3, 0, 0]]), 1.0)
    finder, pairs = energy.soft_sphere_neighbor_list(DISPLACEMENT, SIDE, capacity_multiplier=3.0)
    finder, listed = rigid_body.point_energy_neighbor_list(pairs, finder, shape)
    whole = rigid_body.point_energy(energy.soft_sphere_pair(DISPLACEMENT), shape)
    centers = jnp.array([[1.0, 1, 1], [4, 1, 1.2]])
    body = sj.md.to_jax_md(sj.rigid.RigidBody(centers, jnp.eye(4)[:2]))
    push = np.array([[3.0, 0, 0], [-3, 0, 0]])
    collide = lambda f, *p: nve(f, body, shape, None, push, 0.0, 0.02, 100, params=p).momentum
    assert_allclose(collide(listed, finder.allocate(body)), collide(whole), atol=1e-6)


BODIES = sj.rigid.RigidBody(X[:4], jnp.eye(4))
STICK = np.array([[0, 0, 0.5], [0, 0, -0.5], [0, 0.5, 0]])
SKEWED = np.array([[6.0, 3, 0], [0, 5.2, 0], [0, 0, 6]])  # 5.2 across two faces, 6 along its edges


def skewed(cutoff, is_fractional):
    displacement = space.periodic_general(jnp.asarray(SKEWED), is_fractional)[0]
    return lennard_jones(X, displacement=displacement, cutoff=cutoff)


def with_images():
    box = jnp.eye(3) * 2
    return custom_partition.neighbor_list_multi_image(None, box, 2.5).allocate(X % 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lennard_jones(X, neighbor=with_images(), cutoff=2.5), "several images"),
        (lambda: lennard_jones(BODIES, points=STICK, neighbor=TIGHT), "not the sites"),
        (lambda: crystal(X, TIGHT.set(error=TIGHT.error.update(4, True))), "cells are too small"),
        (lambda: crystal(X, TIGHT, cutoff=3.0), "does not reach"),
        (lambda: lennard_jones(X, box=7.0, cutoff=2.5, neighbor=TIGHT), "another box"),
        (lambda: lennard_jones(X, displacement=DISPLACEMENT, cutoff=4.6), "half the box"),
        (lambda: skewed(2.62, True), "half the box"),
        (lambda: skewed(2.62, False), "half the box"),
        (lambda: sj.energies.soft_spheres(X, sigma=5.0, box=SIDE), "half the box"),
    ],
)
def test_what_would_miss_pairs_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_cutoff_of_just_half_the_box_is_allowed():
    assert np.isfinite([skewed(2.59, True), skewed(2.59, False)]).all()
    assert_allclose(lennard_jones(X, displacement=DISPLACEMENT, cutoff=4.5), crystal(X, cutoff=4.5))
