import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.spatial.transform import Rotation
from simulate.systems import IDENTITY, TETRAHEDRON, difference, jiggled

import simjac as sj
from simjac.energies import lennard_jones, morse
from simjac.rigid import RigidBody
from simjac.simulate import nve

RNG = np.random.default_rng(0)
MASSES = np.array([1.0, 2, 3])
BENT = 0.3 * RNG.normal(size=(3, 3)) + 0.2
STRAIGHT = np.outer([0, 1, 3], [2, 3, 6]) / 28 + 0.1
POINT = np.full((3, 3), 0.2)
PAIR = RigidBody(
    np.array([[0.0, 0, 0], [2.2, 0, 0]]), sj.quaternion.normalize(RNG.normal(size=(2, 4)))
)
MOMENTUM, SPIN = 0.3 * RNG.normal(size=(2, 2, 3))


def simulate(points, dt, body=PAIR, momentum=MOMENTUM, spin=SPIN, masses=MASSES):
    points = jnp.asarray(points)
    energy = lambda body: morse(body, 0.2, 1.5, 1.5, points=points)
    return nve(energy, body, points, masses, momentum, spin, dt, 203, record_every=10)


def sites(run, points):
    return sj.rigid.transform(run.body, points)


def reference(points, time):
    """Newton's and Euler's equations, on rotation matrices about the centres of mass."""
    centre = np.average(points, axis=0, weights=MASSES)
    arms = points - centre
    tensor = np.eye(3) * (MASSES @ np.sum(arms**2, axis=1)) - arms.T * MASSES @ arms

    def rates(_, y):
        y = y.reshape(2, 6, 3)
        com, p, spin, r = y[:, 0], y[:, 1], y[:, 2], y[:, 3:]
        offsets = arms @ r.mT
        d = (com[0] + offsets[0])[:, None] - (com[1] + offsets[1])
        distance = np.linalg.norm(d, axis=-1, keepdims=True)
        decay = np.exp(-1.5 * (distance - 1.5))
        pair = 0.6 * decay * (decay - 1) * d / distance
        force = np.array([pair.sum(1), -pair.sum(0)])
        omega = (r @ np.linalg.pinv(tensor, 1e-10) @ r.mT @ spin[..., None])[..., 0]
        linear = np.stack([p / MASSES.sum(), force.sum(1), np.cross(offsets, force).sum(1)], 1)
        return np.concatenate([linear, np.cross(omega[:, None], r.mT).mT], axis=1).ravel()

    r = Rotation.from_quat(np.array(PAIR.orientation), scalar_first=True).as_matrix()
    start = np.concatenate([np.stack([PAIR.center + r @ centre, MOMENTUM, SPIN], 1), r], axis=1)
    y = solve_ivp(rates, (0, time), start.ravel(), "DOP853", rtol=1e-11, atol=1e-11).y[:, -1]
    y = y.reshape(2, 6, 3)
    return y[:, :1] + arms @ y[:, 3:].mT


@pytest.mark.parametrize("points", [BENT, STRAIGHT])
def test_it_follows_the_equations_of_motion(points):
    """At time 0.5, extrapolation for a second-order error leaves next to none."""
    coarse, fine = (
        sj.rigid.transform(simulate(points, dt).trajectory.body, points)[frame]
        for dt, frame in ((0.005, 10), (0.0025, 20))
    )
    assert_allclose((4 * fine - coarse) / 3, reference(points, 0.5), rtol=0, atol=1e-8)


@pytest.mark.parametrize("points", [BENT, STRAIGHT, POINT])
def test_it_is_reversible_and_conserves_momenta(points):
    run = simulate(points, 0.05)
    back = simulate(points, 0.05, run.body, -run.momentum, -run.angular_momentum)
    assert_allclose(sites(back, points), sj.rigid.transform(PAIR, points), atol=1e-10)
    assert_allclose(back.angular_momentum, -SPIN, atol=1e-10)

    path = run.trajectory
    com = np.average(sj.rigid.transform(path.body, points), axis=2, weights=MASSES)
    total = np.sum(np.cross(com, path.momentum) + path.angular_momentum, axis=1)
    assert np.ptp(total, axis=0).max() < 1e-12
    assert np.ptp(path.momentum.sum(1), axis=0).max() < 1e-12
    errors = [np.ptp(simulate(points, dt).trajectory.energy) for dt in (0.02, 0.002)]
    assert errors[0] < 1e-2 * path.kinetic.max() and errors[1] < errors[0] / 50


def test_the_body_frame_does_not_matter():
    turn = sj.quaternion.exp(np.array([0.3, -1.0, 0.7]))
    turned = sj.quaternion.apply(sj.quaternion.conjugate(turn), BENT)
    body = PAIR._replace(orientation=sj.quaternion.multiply(PAIR.orientation, turn))
    expected = sites(simulate(BENT, 0.02), BENT)
    assert_allclose(sites(simulate(turned, 0.02, body), turned), expected, atol=1e-11)


def test_the_trajectory_holds_the_start_and_each_tenth_step():
    run = simulate(BENT, 0.001)
    path = run.trajectory
    assert_allclose(path.time, 0.01 * np.arange(21))
    assert_allclose(path.body.center[0], PAIR.center, atol=1e-15)
    assert_allclose(sj.rigid.transform(path.body, BENT)[-1], reference(BENT, 0.2), atol=1e-5)
    assert_allclose(sites(run, BENT), reference(BENT, 0.203), atol=1e-5)


def test_second_derivative_by_the_shape_of_a_spherical_top():
    direction = RNG.normal(size=(4, 3))

    def f(h):
        points = TETRAHEDRON + h * direction
        energy = lambda body: sj.rigid.transform(body, points)[0, 2]
        run = nve(energy, RigidBody(np.zeros(3), IDENTITY), points, 1.0, 0.0, SPIN[0], 0.05, 20)
        return run.body.orientation[1]

    slopes = jax.jit(lambda h: jax.jvp(jax.value_and_grad(f), (h,), (1.0,)))
    (_, first), (_, second) = slopes(0.0)
    assert_allclose(first, difference(lambda h: slopes(h)[0][0], 0.0, 1.0), rtol=1e-7)
    assert_allclose(second, difference(lambda h: slopes(h)[0][1], 0.0, 1.0), rtol=1e-7)


def test_a_free_spherical_top_turns_exactly():
    start = RigidBody(np.zeros((1, 3)), IDENTITY[None])
    run = nve(lambda body: 0, start, TETRAHEDRON, 1.0, 0.0, SPIN[:1], 0.5, 9)
    turn = 4.5 * SPIN[:1] / (2 / 3 * np.sum(TETRAHEDRON**2))
    expected = Rotation.from_rotvec(turn).as_quat(scalar_first=True)
    assert_allclose(run.body.orientation, expected, atol=1e-13)


def oscillators(stiffness, x, steps, **options):
    energy = lambda x: stiffness * jnp.sum(x**2) / 2
    return nve(energy, x, None, 1.0, 0.0, None, 1e-4, steps, **options)


@pytest.mark.parametrize("record_every", [None, 50_000])
def test_a_gradient_through_1e5_steps_needs_little_memory(record_every):
    x = np.ones((20, 3))
    f = jax.grad(lambda k: oscillators(k, x, 100_000, record_every=record_every).body[0, 0])
    compiled = jax.jit(f).lower(1.0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000 * x.nbytes / 20
    assert_allclose(compiled(1.0), -5 * np.sin(10), rtol=1e-6)


def test_a_batch_in_float32_without_checkpoints():
    x = np.float32([1, 2])[:, None, None] * np.ones((2, 1, 3), np.float32)
    run = oscillators(1e6, x, 10, record_every=5, checkpoint=False)
    assert run.body.dtype == np.float32 and run.trajectory.energy.shape == (2, 3)
    assert_allclose(run.body, x * np.cos(10 * np.arccos(1 - 0.005)), rtol=1e-5)


def test_no_steps():
    assert_allclose(oscillators(1.0, TETRAHEDRON, 0).body, TETRAHEDRON)


def test_progress(capsys):
    jax.grad(lambda k: oscillators(k, np.ones((1, 3)), 50, progress=True).body[0, 0])(1.0)
    jax.effects_barrier()
    assert "50/50" in capsys.readouterr().err


def test_a_run_that_blows_up_is_refused_while_it_is_finite():
    """Verlet's method is stable up to ω dt = 2. A push that is not conservative is no blow-up."""

    def energy(x, push):
        return jnp.sum(x**2 / 2 - push * (x - jax.lax.stop_gradient(x)))

    run = lambda x, push, dt: nve(energy, x, None, 1.0, 0.0, None, dt, 101, params=(push,)).body
    assert np.abs(run(np.ones((1, 3)), 0.0, 1.99)).max() <= 1
    assert_allclose(run(np.zeros((1, 3)), 1.0, 0.02), 1 - np.cos(2.02), rtol=1e-4)
    with pytest.raises(ValueError, match="blew up.*Lower dt"):
        run(np.ones((1, 3)), 0.0, 2.01)


def test_bad_input():
    atoms = lambda x, dt: nve(lennard_jones, x, None, 1.0, 0.0, None, dt, 10)
    with pytest.raises(ValueError, match="atoms 0 and 3 overlap"):
        atoms(TETRAHEDRON[[0, 1, 2, 0]], 0.01)
    with pytest.raises(ValueError, match="blew up.*Lower dt"):
        atoms(jiggled(TETRAHEDRON), 1e200)
    with pytest.raises(ValueError, match="turned too far.*Lower dt"):
        simulate(BENT, 5.0)
    with pytest.raises(ValueError, match="no inertia"):
        simulate(BENT, 0.005, masses=np.array([1.0, 1, 0]))
    with pytest.raises(ValueError, match=r"masses of shape \(4,\) for 3 points"):
        simulate(BENT, 0.005, masses=np.ones(4))
    with pytest.raises(ValueError, match=r"angular_momentum of shape \(2, 3\)"):
        simulate(BENT, 0.005, spin=np.ones((2, 4)))
    with pytest.raises(TypeError, match="make it static"):
        jax.jit(lambda n: oscillators(1.0, TETRAHEDRON, n))(3)


def test_a_value_that_only_a_custom_rule_reads_is_not_stale():
    slopes = []
    ramp = jax.custom_jvp(lambda x: 0 * x)
    ramp.defjvps(lambda t, _, x: slopes[-1] * t)
    energy, x = lambda x: jnp.sum(ramp(x)), np.eye(3)
    for slope in (1.0, 2.0):
        slopes.append(slope)
        run = nve(energy, x, None, MASSES, 0 * x, None, 1e-3, 2)
        assert_allclose(run.momentum, np.full((3, 3), -2e-3 * slope), rtol=1e-12)
