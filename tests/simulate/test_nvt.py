import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from simulate.systems import IDENTITY, difference

from simjac.rigid import RigidBody
from simjac.simulate import nve, nvt

KEY, START = jax.random.key(1), np.ones((2, 3))
trap = lambda x, k=1.0: k * jnp.sum(x**4)


def run(kT=0.3, friction=0.5, k=1.0, key=KEY, start=START, **options):
    options |= dict(kT=kT, friction=friction, key=key, params=(k,))
    return nvt(trap, start, None, [1.0, 2], 0.2, None, 0.05, 11, **options)


def test_without_friction_it_is_nve_and_without_forces_momenta_decay():
    expected = nve(trap, START, None, [1.0, 2], 0.2, None, 0.05, 11)
    assert_allclose(run(friction=0.0).body, expected.body, rtol=1e-14)
    assert_allclose(run(kT=0.0, k=0.0).momentum, 0.2 * np.exp(-0.5 * 0.55), rtol=1e-14)


def test_the_noise_follows_the_key_alone():
    assert_allclose(run(record_every=4, key=jax.random.PRNGKey(1)).body, run().body, rtol=1e-14)
    assert np.abs(run(key=jax.random.key(2)).body - run().body).max() > 0.01
    first, second = run(start=np.stack([START, START])).body
    assert np.abs(first - second).max() > 0.01


def test_derivatives_for_a_fixed_key():
    end, at = lambda p: jnp.sum(run(*p).body), jnp.array([0.3, 0.5, 1.0])
    expected = [difference(end, at, direction) for direction in np.eye(3)]
    assert_allclose(jax.grad(end)(at), expected, rtol=1e-8)


def test_a_particle_without_friction_spoils_no_derivative():
    def end(p):
        options = dict(kT=0.3, friction=p[1] * np.array([1, 0]), key=KEY)
        return jnp.sum(nvt(trap, START, None, [1.0, 2], 0.2, None, p[0], 11, **options).body)

    at = jnp.array([0.05, 0.5])
    assert_allclose(jax.grad(end)(at), [difference(end, at, own) for own in np.eye(2)], rtol=1e-7)


def test_a_linear_body_heats_up_about_two_axes():
    n, points = 4000, np.array([[0, 0, 0.5], [0, 0, -0.5]])
    body = RigidBody(np.zeros((n, 3)), np.tile(IDENTITY, (n, 1)))
    free = lambda body: 0 * jnp.sum(body.center)
    options = dict(kT=0.5, friction=100.0, key=KEY, record_every=4)
    hot = nvt(free, body, points, 1.0, 0.0, 0.0, 0.02, 4, **options)
    assert_allclose(hot.trajectory.kinetic[-1] / n, 5 * 0.5 / 2, rtol=0.04)  # four standard errors


def test_bad_input():
    with pytest.raises(ValueError, match="not negative"):
        run(kT=-1.0)
    with pytest.raises(ValueError, match="one for each particle"):
        run(friction=np.ones(3))
    with pytest.raises(TypeError, match="random key"):
        run(key=0)
