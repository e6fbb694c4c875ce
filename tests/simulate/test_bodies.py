"""Minima and modes of rigid bodies of every kind of inertia."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_md import rigid_body
from numpy.testing import assert_allclose
from simulate.systems import TETRAHEDRON, TETRAHEDRON_MODES, jiggled, tethered

import simjac as sj
from simjac.energies import lennard_jones, morse
from simjac.rigid import RigidBody
from simjac.simulate import harmonic_free_energy, minimize, normal_modes

RNG = np.random.default_rng(0)
BODIES = RigidBody(3 * RNG.normal(size=(3, 3)), sj.quaternion.normalize(RNG.normal(size=(3, 4))))
MASSES = np.array([1.0, 2, 5])
BENT = RNG.normal(size=(3, 3)) + 1
STRAIGHT = np.outer([0, 1, 3], [2, 3, 6]) / 7 + 0.3
POINT = np.full((3, 3), 0.4)


def hung(points, stiffness=MASSES):
    """With springs in proportion to the masses, every motion of a body has ω² = 1."""
    anchors = sj.rigid.transform(BODIES, points)
    return tethered(jnp.asarray(points), anchors, jnp.asarray(stiffness)[:, None])


@pytest.mark.parametrize(
    ("shapes", "n_modes"),
    [([BENT] * 3, 18), ([STRAIGHT] * 3, 15), ([POINT] * 3, 9), ([BENT, STRAIGHT, POINT], 14)],
)
def test_off_centre_bodies_of_each_kind(shapes, n_modes):
    points = np.array(shapes)
    body = minimize(
        hung(points), RigidBody(jiggled(BODIES.center), 2 * jiggled(BODIES.orientation))
    )
    assert_allclose(np.linalg.norm(body.orientation, axis=1), 1, atol=1e-15)
    modes = normal_modes(hung(points), body, MASSES, points)
    assert modes.n_zero == 0
    assert_allclose(modes.eigenvalues, np.ones(n_modes))

    shift, turn = np.split(modes.vectors.T.reshape(n_modes, 3, 1, 6), 2, axis=-1)
    motion = shift + np.cross(turn, sj.rigid.transform(body, points) - body.center[:, None])
    products = np.einsum("ansd,s,bnsd->ab", motion, MASSES, motion)
    assert_allclose(products, np.eye(n_modes), atol=1e-12)
    found = harmonic_free_energy(hung(points), body, MASSES, 0.5, points)
    assert_allclose(found, n_modes * 0.5 * np.log(2))


def test_the_energy_must_not_turn_a_body_that_has_no_inertia():
    points = np.array([BENT] * 3)
    with pytest.raises(ValueError, match="turns body 0 about an axis.*no inertia"):
        normal_modes(hung(points), BODIES, np.array([1.0, 1, 0]), points)
    w = normal_modes(hung(points), BODIES, np.array([1.0, 1, 0]), points, radius=0.5).eigenvalues
    assert len(w) == 18 and w.min() > 0


def test_single_site_bodies_are_atoms():
    energy = lambda body: lennard_jones(body, points=np.zeros((1, 3)))
    body = RigidBody(TETRAHEDRON, RNG.normal(size=(4, 4)))
    modes = normal_modes(energy, body, np.ones(1), np.zeros((1, 3)))
    assert modes.n_zero == 6
    assert_allclose(modes.eigenvalues, TETRAHEDRON_MODES)


def test_linear_molecules_dense_sparse_and_differentiated():
    dumbbell = lambda half: half * jnp.array([[0, 0, 1.0], [0, 0, -1]])
    energy = lambda body, half: morse(body, 1.0, 1.0, 3.0, points=dumbbell(half))
    start = RigidBody(
        jiggled(np.vstack([TETRAHEDRON, 2 * TETRAHEDRON[:2]])), RNG.normal(size=(6, 4))
    )

    def solve(half, k=None):
        body = minimize(energy, start, half)
        return normal_modes(lambda b: energy(b, half), body, np.array([1.0, 2]), dumbbell(half), k)

    half, h = jnp.asarray(0.4), 1e-5
    dense = solve(half)
    assert dense.n_zero == 6 and len(dense.eigenvalues) == 6 * 5 - 6
    assert_allclose(solve(half, 5).eigenvalues, dense.eigenvalues[:5])
    total = lambda half: jnp.log(solve(half).eigenvalues).sum()
    assert_allclose(jax.grad(total)(half), (total(half + h) - total(half - h)) / (2 * h), rtol=1e-6)


def test_jax_md_bodies_and_energies():
    union = rigid_body.point_union_shape(TETRAHEDRON[:3] - TETRAHEDRON[:3].mean(0), 1.0)
    theirs = lambda b: rigid_body.RigidBody(b.center, rigid_body.Quaternion(b.orientation))
    anchors = sj.rigid.transform(BODIES, union)

    def energy(body):
        sites = jax.vmap(rigid_body.transform, (0, None))(body, union)
        return jnp.sum((sites - anchors) ** 2) / 2

    start = theirs(RigidBody(*(jnp.asarray(jiggled(a)) for a in BODIES)))
    body = minimize(energy, start)
    assert isinstance(body, rigid_body.RigidBody)
    assert_allclose(body.orientation.vec, BODIES.orientation, atol=1e-12)
    assert_allclose(normal_modes(energy, body, None, union).eigenvalues, np.ones(18))
    run = sj.simulate.nve(energy, body, union, None, np.ones(3), 0.0, np.pi / 1000, 500)
    assert isinstance(run.body, rigid_body.RigidBody)
    assert_allclose(run.body.center - body.center, np.full((3, 3), 1 / 3), atol=1e-5)


def test_bad_input():
    energy = hung(BENT)
    with pytest.raises(ValueError, match="needs the `points`"):
        normal_modes(energy, BODIES, MASSES)
    with pytest.raises(ValueError, match=r"masses of shape \(2,\) for 3 points"):
        normal_modes(energy, BODIES, np.ones(2), BENT)
    with pytest.raises(ValueError, match="for a RigidBody"):
        normal_modes(energy, BODIES.center, MASSES, BENT)
    with pytest.raises(ValueError, match="body 0 has mass 0"):
        normal_modes(hung(np.array([BENT] * 3)), BODIES, np.zeros(3), BENT)
    with pytest.raises(ValueError, match="quaternion that is zero"):
        minimize(energy, RigidBody(BODIES.center, np.zeros((3, 4))))
