import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import simjac as sj
from simjac.rigid import (
    RigidBody,
    fit,
    force_and_torque,
    moment_of_inertia,
    principal_frame,
    transform,
)

RNG = np.random.default_rng(0)
POINTS, MASSES = RNG.normal(size=(5, 3)), RNG.uniform(1, 3, 5)
TURNS = Rotation.random(4, rng=RNG)
BODY = RigidBody(RNG.normal(size=(4, 3)), TURNS.as_quat(scalar_first=True))
CUBE = np.array(list(itertools.product([-0.5, 0.5], repeat=3)))
SHAPES = {
    "generic": POINTS,
    "tetrahedron": np.array([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]),
    "square": CUBE[:4],
    "linear": np.outer([-1.0, 0.2, 1.3], [1, 2, 2]) / 3,
    "single": np.array([[0.1, 0.2, 0.3]]),
}


def sites_of(points):
    return BODY.center[:, None] + np.einsum("nij,sj->nsi", TURNS.as_matrix(), points)


def test_transform_places_shared_and_own_points():
    assert_allclose(transform(BODY, POINTS), sites_of(POINTS), atol=1e-14)
    own = np.stack([k * POINTS for k in range(4)])
    assert_allclose(transform(BODY, own)[2], sites_of(2 * POINTS)[2], atol=1e-14)


def test_transform_has_the_partials_of_its_formula():
    sj.check_grads(transform, (BODY, POINTS), order=2)


def test_the_engine_uses_the_registered_rules():
    def energy(body):
        turned = sj.quaternion.multiply(body.orientation, sj.quaternion.conjugate(BODY.orientation))
        arms = sj.quaternion.apply(turned, POINTS[0])
        return jnp.sum(jnp.sin(transform(body, POINTS))) + jnp.sum(moment_of_inertia(arms) ** 2)

    plan = sj.explain(energy, BODY, derivative="hessian")
    assert {"multiply", "apply", "transform", "moment_of_inertia"} <= set(plan.rules)
    assert not plan.fallbacks


@pytest.mark.parametrize("norm", [1.0, 1.3])
def test_force_and_torque_sum_the_forces_on_the_sites(norm):
    body = BODY._replace(orientation=norm * BODY.orientation)
    energy = lambda body, k: k * jnp.sum(jnp.sin(transform(body, POINTS)))
    arms = norm**2 * (sites_of(POINTS) - BODY.center[:, None])
    on_sites = -2 * np.cos(BODY.center[:, None] + arms)
    force, torque = force_and_torque(energy, body, 2.0)
    assert_allclose(force, on_sites.sum(axis=1), atol=1e-13)
    assert_allclose(torque, np.cross(arms, on_sites).sum(axis=1), atol=1e-13)


def test_force_and_torque_compiles_once_and_sees_a_changed_closure(caplog):
    stiffness = 1.0
    energy = lambda body: stiffness * jnp.sum(transform(body, POINTS) ** 2)

    def compiles(body):
        caplog.clear()
        with jax.log_compiles():
            force, _ = force_and_torque(energy, body)
        assert_allclose(force, -2 * stiffness * transform(body, POINTS).sum(axis=1))
        return "Compiling" in caplog.text

    assert compiles(BODY)
    assert not compiles(BODY._replace(center=BODY.center + 1))
    stiffness = 3.0
    compiles(BODY)


@pytest.mark.parametrize("dimension", [2, 3])
def test_moment_of_inertia_and_its_partials(dimension):
    r = POINTS[:, :dimension]
    expected = (MASSES @ (np.sum(r * r, 1) + 0.4 * 0.7**2)) * np.eye(dimension) - MASSES * r.T @ r
    assert_allclose(moment_of_inertia(r, MASSES, 0.7), expected)
    assert_allclose(moment_of_inertia(np.stack([0 * r, r]), MASSES, 0.7)[1], expected)
    sj.check_grads(moment_of_inertia, (r, MASSES, 0.7), order=2)


def test_a_thin_body_keeps_its_small_moment_in_float32():
    inertia = moment_of_inertia(np.float32([[1, 1e-5, 0], [-1, -1e-5, 0]]))
    assert inertia.dtype == np.float32
    assert_allclose(inertia[0, 0], 2e-10, rtol=1e-6)


@pytest.mark.parametrize("dimension", [2, 3])
def test_principal_frames_are_rotations_that_diagonalise(dimension):
    points = RNG.normal(size=(60, 5, dimension)) + 3
    moments, axes = jax.jit(principal_frame)(points, MASSES)
    own = (points - np.average(points, 1, MASSES)[:, None]) @ axes
    assert_allclose(np.linalg.det(axes), 1)
    assert np.all(np.diff(moments) > 0)
    diagonal = moments[:, None] * np.eye(dimension)
    assert_allclose(moment_of_inertia(own, MASSES), diagonal, atol=1e-12)


def test_a_reference_keeps_the_frame_continuous_through_a_whole_turn():
    turns = Rotation.from_rotvec(np.outer(np.linspace(0, 2 * np.pi, 40), [0.6, 0, 0.8])).as_matrix()
    start = axes = principal_frame(POINTS)[1]
    follow = jax.jit(lambda points, axes: principal_frame(points, reference=axes)[1])
    for turn in turns:
        axes = follow(POINTS @ turn.T, axes)
        assert_allclose(axes, turn @ start, atol=1e-12)
    assert_allclose(np.linalg.det(follow(POINTS, -start)), 1)


def test_a_box_frame_has_a_derivative_and_a_cube_frame_has_none():
    sj.check_grads(principal_frame, (CUBE * [1.2, 1.0, 1.1],))
    gradient = jax.jit(jax.grad(lambda p: jnp.sum(POINTS[:3] * principal_frame(p)[1])))
    assert np.isnan(gradient(CUBE)).any()


def test_fit_matches_scipy_on_noisy_and_mirrored_sites():
    sites = sites_of(POINTS) * np.array([1, 1, -1, -1])[:, None, None]
    sites += 0.1 * RNG.normal(size=sites.shape)
    centred = lambda x: x - np.average(x, 0, MASSES)
    for placed, target in zip(transform(jax.jit(fit)(POINTS, sites, MASSES), POINTS), sites):
        turn, _ = Rotation.align_vectors(centred(target), centred(POINTS), MASSES)
        assert_allclose(placed, turn.apply(centred(POINTS)) + target - centred(target), atol=1e-12)


@pytest.mark.parametrize("name", SHAPES)
def test_fit_recovers_any_shape(name):
    points = SHAPES[name]
    half_turn = points * [-1, -1, 1]
    sites = np.concatenate([sites_of(points), [points, half_turn]])
    for dtype, atol in [(np.float64, 1e-13), (np.float32, 1e-5)]:
        body = jax.jit(fit)(points.astype(dtype), sites.astype(dtype))
        assert body.center.dtype == body.orientation.dtype == dtype
        assert_allclose(transform(body, points), sites, atol=atol)


@pytest.mark.filterwarnings("error")
def test_fit_has_two_derivatives_for_symmetric_planar_linear_and_single_sites():
    points = np.stack([np.resize(shape, (4, 3)) for shape in SHAPES.values()])
    sites = np.stack([points, points * [-1, -1, 1], points @ TURNS[0].as_matrix()])
    sj.check_grads(jax.jit(lambda s: fit(points, s)), (sites,), order=2, modes=("fwd", "rev"))


def test_fit_through_the_engine():
    square, sites = SHAPES["square"], sites_of(SHAPES["square"])
    f = lambda s: fit(square, s).orientation
    assert_allclose(sj.jacobian(f)(sites), jax.jit(jax.jacrev(f))(sites), atol=1e-12)


def test_fit_turns_a_linear_molecule_end_over_end():
    rod = np.array([[0, 0, -1.0], [0, 0, 1]])
    assert_allclose(transform(fit(rod, -rod), rod), -rod, atol=1e-15)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: transform(BODY._replace(orientation=np.ones((4, 3))), POINTS), r"\(4, 3\)"),
        (lambda: transform(BODY._replace(center=np.ones((3, 3))), POINTS), "do not broadcast"),
        (lambda: transform(BODY, POINTS[0]), "single site"),
        (lambda: moment_of_inertia(POINTS, MASSES[:4]), r"\(4,\) for 5 points"),
        (lambda: moment_of_inertia(POINTS, -MASSES), "negative"),
        (lambda: moment_of_inertia(POINTS.T), r"\(3, 5\)"),
        (lambda: principal_frame(POINTS * np.nan), "NaN"),
        (lambda: principal_frame(POINTS, 0.0), "all zero"),
        (lambda: fit(POINTS, POINTS[:4]), r"\(5, 3\) and \(4, 3\)"),
        (lambda: fit(POINTS, POINTS * np.nan), "NaN"),
        (lambda: fit(POINTS, POINTS * [1, 0, 0]), "fix no orientation"),
        (lambda: fit(SHAPES["linear"], np.ones((3, 3))), "fix no orientation"),
        (lambda: fit(CUBE, -CUBE), "mirror image"),
        (lambda: force_and_torque(None, BODY._replace(orientation=np.zeros((4, 4)))), "zero"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_bad_values_give_nan_under_jit():
    assert np.isnan(jax.jit(moment_of_inertia)(POINTS, -MASSES)).all()
    assert np.isnan(jax.jit(jax.grad(lambda m: moment_of_inertia(POINTS, m)[0, 0]))(-MASSES)).all()
    assert np.isnan(jax.jit(fit)(POINTS, POINTS * [1, 0, 0]).orientation).all()


def test_bodies_that_share_an_orientation_get_a_torque_each():
    arm, centers = np.array([[0.0, 0, 1]]), np.array([[0.0, 0, 0], [2, 0, 0]])
    energy = lambda body: sj.rigid.transform(body, arm)[:, 0, 0] @ np.array([1.0, 3])
    _, torque = sj.rigid.force_and_torque(energy, RigidBody(centers, np.array([1.0, 0, 0, 0])))
    assert_allclose(torque, [[0, -1, 0], [0, -3, 0]])


def test_radii_do_not_multiply_a_single_point():
    with pytest.raises(ValueError, match="3 radii for one point"):
        sj.rigid.moment_of_inertia(np.zeros((3, 1, 3)), 1.0, np.arange(3.0))
