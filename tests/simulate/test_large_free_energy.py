"""Free energies from sparse log-determinants, which these small systems are made to take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from simulate.systems import TETRAHEDRON, TETRAHEDRON_MODES, cluster, parameters, tethered

import simjac as sj
from simjac.simulate import _free_energy, _matsubara, harmonic_free_energy

N = 40
RING_MODES = 4 * np.sin(np.arange(1, N) * np.pi / N) ** 2


@pytest.fixture(autouse=True)
def sparse(monkeypatch):
    monkeypatch.setattr(_free_energy, "_DENSE_UP_TO", 0)


def exact(squares, kT, hbar=1.0, quantum=False):
    quanta = hbar * jnp.sqrt(squares)
    if quantum:
        return jnp.sum(quanta / 2 + kT * jnp.log(-jnp.expm1(-quanta / kT)))
    return kT * jnp.sum(jnp.log(quanta / kT))


def ring(x, k, wells):
    return jnp.sum(k * (x - jnp.roll(x, 1)) ** 2 + wells * x**2) / 2


def of_ring(kT, k=1.0, wells=0.0, mass=1.0, **options):
    params = k * jnp.ones(N), wells * jnp.ones(N)
    return harmonic_free_energy(ring, np.zeros(N), mass, kT, params=params, **options)


def test_two_derivatives_of_a_quantum_ring_under_jit():
    ours = lambda p: of_ring(p[0], k=p[1], mass=p[2], hbar=p[3], quantum=True)
    truth = lambda p: exact(p[1] / p[2] * RING_MODES, p[0], p[3], quantum=True)
    p, direction = jnp.array([0.05, 3.0, 2.0, 0.7]), jnp.array([0.02, 1.0, -0.5, 0.3])
    second = lambda f: jax.jit(lambda p: jax.jvp(jax.value_and_grad(f), (p,), (direction,)))(p)
    for found, expected in zip(*(jax.tree.leaves(second(f)) for f in (ours, truth))):
        assert_allclose(found, expected, rtol=1e-7)


@pytest.mark.parametrize("kT", [1e-3, 0.02, np.array([1e-3, 0.02, 0.3])], ids=str)
def test_the_heat_capacity_of_a_cold_ring(kT):
    slope = lambda f: lambda kT: jax.jvp(f, (kT,), (jnp.ones_like(kT),))[1]
    found = -kT * slope(slope(lambda kT: of_ring(kT, quantum=True)))(kT)
    ratio = np.sqrt(RING_MODES) / np.expand_dims(kT, -1)
    expected = np.sum(np.exp(-ratio) * (ratio / np.expm1(-ratio)) ** 2, axis=-1)
    assert_allclose(found, expected, rtol=0, atol=1e-8 * N)


def test_many_temperatures_at_once_down_to_zero():
    kT = np.array([0, 1e-3, 0.1, 10, 1e5])
    truth = [exact(RING_MODES, t or 1e-9, quantum=True) for t in kT]
    assert_allclose(of_ring(kT, quantum=True), truth, rtol=1e-9)


def test_a_loose_particle_is_refused():
    with pytest.raises(ValueError, match="1 or more zero mode"):
        of_ring(1.0, k=np.arange(N) > 1)


def test_free_rotations_follow_the_geometry_in_single_precision():
    def f(sigma):
        x, p = sigma * TETRAHEDRON.astype("f4"), parameters().astype("f4").at[0].set(sigma)
        return harmonic_free_energy(cluster, x, 1.0, 0.5, params=(p,))

    value, slope = jax.jvp(f, (np.float32(1),), (np.float32(1),))
    assert value.dtype == "f4"
    assert_allclose([value, slope], [exact(TETRAHEDRON_MODES, 0.5) - 6, -3], rtol=1e-4)


def test_bodies_of_each_kind_with_one_fixed():
    """With springs in proportion to the masses, every motion has ω² = 1."""
    rng, masses = np.random.default_rng(0), np.array([1.0, 2, 5])
    body = sj.rigid.RigidBody(
        3 * rng.normal(size=(4, 3)), sj.quaternion.normalize(rng.normal(size=(4, 4)))
    )
    bent, line = rng.normal(size=(3, 3)), np.outer([0, 1, 3], [2, 3, 6]) / 7 + 0.3
    points = np.array([bent, line, np.full((3, 3), 0.4), bent])
    energy = tethered(points, sj.rigid.transform(body, points), masses[:, None])
    fixed = np.arange(4) == 3
    found = harmonic_free_energy(energy, body, masses, 0.5, points, fixed=fixed)
    assert_allclose(found, exact(np.ones(6 + 5 + 3), 0.5), rtol=1e-10)


@pytest.mark.parametrize("dense_up_to", [0, N])
def test_a_saddle_leaves_out_its_one_unstable_mode(dense_up_to, monkeypatch):
    monkeypatch.setattr(_free_energy, "_DENSE_UP_TO", dense_up_to)
    wells = lambda *hills: np.where(np.isin(np.arange(N), hills), -5.0, 1.0)
    shift = np.roll(np.eye(N), 1, axis=0)
    w, v = np.linalg.eigh(np.diag(2 + wells(7)) - shift - shift.T)
    value, slope = jax.value_and_grad(lambda a: of_ring(0.3, wells=a, saddle=True))(wells(7))
    assert_allclose(value, exact(w[1:], 0.3), rtol=1e-12)
    assert_allclose(slope, 0.15 * v[:, 1:] ** 2 @ (1 / w[1:]), rtol=1e-9)
    for hills in [], [7, 30]:
        with pytest.raises(ValueError, match=f"{len(hills)} imaginary.*exactly one"):
            of_ring(0.3, wells=wells(*hills), saddle=True)
    with pytest.raises(ValueError, match="2 imaginary.*saddle=True"):
        of_ring(0.3, wells=wells(7, 30))


@pytest.mark.parametrize("least", [1e-2, 1e-9])
@pytest.mark.parametrize("largest", [1e-3, 50.0, 1e12])
def test_the_series_of_logarithms(least, largest):
    s, (least, largest) = np.geomspace(least, 1, 301), jnp.array([least, largest])
    poles, count, _ = _matsubara.choose_poles(least, largest, largest, False)
    terms = np.column_stack([np.ones_like(s), np.log(s), np.log1p(s[:, None] / poles)])
    found = terms @ jax.jit(_matsubara.weights)(least, poles, count, largest[None])
    ratio = np.sqrt(s * largest)
    error = (found[:, 0] - ratio / 2 - np.log(-np.expm1(-ratio))) / (1 + ratio)
    assert np.abs(error).max() < 1e-9
