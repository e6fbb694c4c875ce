"""simjac's energies in jax-md, jax-md's bodies in simjac, and the ways in which they differ."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax_md import energy, rigid_body, simulate, space
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import simjac as sj

RNG = np.random.default_rng(0)
POINTS, MASSES = 0.2 * RNG.normal(size=(4, 3)) + 0.1, RNG.uniform(1, 2, 4)
GRID = np.array(list(itertools.product(range(2), repeat=3)), float)
BODY = sj.rigid.RigidBody(
    jnp.asarray(0.9 * GRID + 2), jnp.asarray(Rotation.random(8, rng=0).as_quat(scalar_first=True))
)
BOX = 5.0
DISPLACEMENT, SHIFT = space.periodic(BOX)


def assert_trees_close(found, expected, atol=1e-10):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=atol, equal_nan=False), found, expected)


@pytest.fixture(scope="module")
def union():
    return sj.md.point_union(POINTS, MASSES)[0]


@pytest.fixture(scope="module")
def soft_spheres():
    # Made once: a list holds an array as metadata, so under a trace JAX cannot compare two makes.
    return energy.soft_sphere_neighbor_list(DISPLACEMENT, BOX)


def both_energies(union):
    """One energy through our transform and through jax-md's."""
    of_sites = energy.soft_sphere_pair(DISPLACEMENT, alpha=3)
    ours = lambda body: of_sites(sj.rigid.transform(body, union).reshape(-1, 3))
    return ours, rigid_body.point_energy(of_sites, union)


def test_bodies_convert_both_ways():
    theirs = sj.md.to_jax_md(BODY)
    assert isinstance(theirs.orientation, rigid_body.Quaternion)
    assert_trees_close(sj.md.from_jax_md(theirs), BODY, atol=0)


def test_a_point_union_with_its_frame_gives_the_same_sites():
    union, frame = sj.md.point_union(POINTS, MASSES, species=[0, 1, 1, 0])
    sites, species = rigid_body.union_to_points(sj.md.to_jax_md(BODY, frame), union)
    assert_allclose(sites, sj.rigid.transform(BODY, POINTS).reshape(-1, 3), atol=1e-13)
    assert species.tolist() == [0, 1, 1, 0] * 8
    assert_allclose(union.mass().orientation[0], sj.rigid.principal_frame(POINTS, MASSES)[0])


def test_our_functions_take_their_bodies_and_unions(union):
    theirs = sj.md.to_jax_md(BODY)
    sites = sj.rigid.transform(theirs, union)
    assert_allclose(sites.reshape(-1, 3), rigid_body.union_to_points(theirs, union)[0])
    assert_allclose(sj.rigid.fit(union, sites).center, BODY.center)
    assert_allclose(sj.rigid.moment_of_inertia(union), union.moment_of_inertia()[0], atol=1e-14)
    ours, their_energy = both_energies(union)
    found = sj.rigid.force_and_torque(their_energy, theirs)
    assert_trees_close(found, sj.rigid.force_and_torque(ours, BODY))
    assert np.abs(found[1]).max() > 1e-3


def test_unions_of_several_shapes_and_flat_bodies_are_refused(union):
    with pytest.raises(ValueError, match=r"2 shapes.*union\[i\]"):
        sj.rigid.transform(BODY, rigid_body.concatenate_shapes(union, union))
    with pytest.raises(ValueError, match="three-dimensional"):
        sj.md.from_jax_md(rigid_body.RigidBody(jnp.zeros((4, 2)), jnp.zeros(4)))


def test_momenta_convert_both_ways():
    momentum, angular = RNG.normal(size=(2, 8, 3))
    theirs = sj.md.momenta_to_jax_md(BODY, momentum, angular)
    in_body = rigid_body.canonicalize_momentum(sj.md.to_jax_md(BODY), theirs).orientation
    turns = Rotation.from_quat(np.array(BODY.orientation), scalar_first=True)
    assert_allclose(in_body, turns.inv().apply(angular))
    assert_trees_close(sj.md.momenta_from_jax_md(BODY, theirs), (momentum, angular))


def run(force_or_energy, start, mass, **kwargs):
    init, step = simulate.nve(force_or_energy, SHIFT, 1e-2)
    state = init(jax.random.PRNGKey(0), start, 0.1, mass=mass, **kwargs)
    return jax.lax.fori_loop(0, 30, lambda _, s: step(s, **kwargs), state).position


def test_their_integrator_runs_on_our_torques(union):
    ours, theirs = both_energies(union)
    force = lambda body: sj.md.momenta_to_jax_md(body, *sj.rigid.force_and_torque(ours, body))
    start, mass = sj.md.to_jax_md(BODY), union.mass()
    expected = jax.jit(lambda: run(theirs, start, mass))()
    assert_trees_close(jax.jit(lambda: run(force, start, mass))(), expected)
    assert_trees_close(jax.jit(lambda: run(ours, start, mass))(), expected)


def test_their_integrator_and_neighbour_list_run_on_our_forces(soft_spheres):
    lists, soft = soft_spheres
    neighbor = lists.allocate(BODY.center)
    force = lambda x, neighbor: -sj.grad(soft)(x, neighbor=neighbor.update(x))
    found = jax.jit(lambda n: run(force, BODY.center, 1.0, neighbor=n))(neighbor)
    expected = jax.jit(lambda: run(energy.soft_sphere_pair(DISPLACEMENT), BODY.center, 1.0))()
    assert_allclose(found, expected, atol=1e-12)


def test_their_space_list_and_integrator_run_on_our_energy(soft_spheres):
    lists, theirs = soft_spheres
    ours = lambda x, neighbor: sj.energies.soft_spheres(
        x, neighbor=neighbor, displacement=DISPLACEMENT
    )
    start = (BODY.center + 2.5) % BOX  # across the boundary
    found, expected = (
        jax.jit(lambda n, f=f: run(f, start, 1.0, neighbor=n))(lists.allocate(start))
        for f in (ours, theirs)
    )
    assert_allclose(found, expected, atol=1e-12)


def test_hessian_of_their_rigid_energy_is_reverse_over_reverse(union):
    _, f = both_energies(union)
    body = sj.md.to_jax_md(BODY)
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jit(jax.hessian(f))(body)
    assert_trees_close(sj.hessian(f)(body), jax.jit(jax.jacrev(jax.grad(f)))(body))
    flat, unravel = ravel_pytree(body)
    expected = jax.jit(jax.jacrev(jax.grad(lambda x: f(unravel(x)))))(flat)
    assert_allclose(sj.hessian(f, sparse=True)(body).todense(), expected, atol=1e-10)
    assert np.abs(expected - expected.T).max() > 1e-3


def test_jax_md_projects_quaternion_gradients(union):
    ours, theirs = both_energies(union)
    q, true = BODY.orientation, jax.jit(jax.grad(ours))(BODY).orientation
    radial = np.sum(true * q, axis=1, keepdims=True) * q
    projected = jax.jit(jax.grad(theirs))(sj.md.to_jax_md(BODY)).orientation.vec
    assert np.abs(radial).max() > 1e-3
    assert_allclose(projected, true - radial, atol=1e-12)


def test_jax_md_adds_a_sphere_term_and_does_not_centre():
    shape = rigid_body.point_union_shape(jnp.asarray(POINTS), jnp.asarray(MASSES))
    sphere = shape.moment_of_inertia()[0] - sj.rigid.moment_of_inertia(shape)
    assert_allclose(sphere, 0.4 * 0.5**2 * MASSES.sum() * np.eye(3), atol=1e-6)
    assert_allclose(np.linalg.norm(MASSES @ shape.points), np.linalg.norm(MASSES @ POINTS))


def test_jax_md_mirrors_chiral_shapes_and_point_union_does_not():
    shapes = np.random.default_rng(1).normal(size=(4000, 4, 3))
    handedness = lambda p: np.sign(np.linalg.det(p[:, 1:] - p[:, :1]))

    def mirrored(make):
        return np.mean(handedness(jax.jit(jax.vmap(make))(shapes)) != handedness(shapes))

    assert mirrored(lambda p: rigid_body.point_union_shape(p, 1.0).points) > 1 / 3
    assert mirrored(lambda p: sj.md.point_union(p)[0].points) == 0
