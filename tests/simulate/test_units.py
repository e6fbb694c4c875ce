"""Results do not depend on the units or the origin, and what a type cannot hold is refused.

Each is compared with a closed form, or with float64 in units of order one.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from simulate.systems import BOND, TETRAHEDRON, TETRAHEDRON_MODES, distances, jiggled

import simjac as sj
from simjac.energies import coulomb, lennard_jones, morse, soft_spheres
from simjac.rigid import RigidBody, fit, moment_of_inertia, principal_frame, transform
from simjac.simulate import harmonic_free_energy, minimize, normal_modes, nve

RNG = np.random.default_rng(0)
START, SHAPE, MASSES = jiggled(TETRAHEDRON), 0.2 * RNG.normal(size=(3, 3)), np.array([1.0, 2, 5])
PAIR = RigidBody(np.array([[0.0, 0, 0], [1.4, 0, 0]]), RNG.normal(size=(2, 4)))
ARGON = 3.4e-10, 1.65e-21, 6.63e-26  # in SI units
PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-9), ("f4", 3e-3)])


def systems_of_units(dtype, count=4):
    """(length, energy, mass, origin in lengths), with a cast to the type."""
    rng, decades = np.random.default_rng(1), 40 if dtype == "f8" else 7
    drawn = [(*10 ** rng.uniform(-decades, decades, 3), rng.uniform(-20, 20)) for _ in range(count)]
    return lambda a: jax.tree.map(lambda v: np.asarray(v, dtype), a), [(*ARGON, 0), *drawn]


def displaced(u, x, epsilon, sigma):
    return lennard_jones(x + u, epsilon, sigma)


@PRECISIONS
def test_minima_modes_and_free_energies_of_atoms(dtype, tolerance):
    cast, systems = systems_of_units(dtype)
    for length, energy, mass, origin in systems:
        start, rate = (START + origin) * length, (energy / mass) ** 0.5 / length
        u = minimize(displaced, *cast((0 * start, start, energy, length)))
        assert u.dtype == dtype
        assert_allclose(distances((start + u) / length), BOND, rtol=tolerance / 30)

        params = cast((0 * start, energy, length))
        x = minimize(displaced, cast(start), *params)
        modes = normal_modes(displaced, x, mass, params=params)
        assert modes.n_zero == 6
        assert_allclose(modes.eigenvalues / rate**2, TETRAHEDRON_MODES, rtol=tolerance)
        assert_allclose(np.sum(np.float64(modes.vectors) ** 2) * mass, 6, rtol=tolerance)
        quanta = 0.03 * np.sqrt(TETRAHEDRON_MODES)
        found = harmonic_free_energy(
            displaced, x, mass, 0.2 * energy, None, 0.03 * energy / rate, True, params=params
        )
        assert_allclose(
            found / energy, 0.2 * np.log(2 * np.sinh(quanta / 0.4)).sum() - 6, tolerance
        )
        with pytest.raises(ValueError, match="not a stationary point"):
            normal_modes(displaced, cast(0 * start), mass, params=cast((start, energy, length)))


@PRECISIONS
def test_one_atom_has_the_length_of_its_well(dtype, tolerance):
    f = lambda x, a, depth: depth * jnp.sum(np.int8([1, 2, 3]) * (1 - jnp.cos(x / a)))
    cast, systems = systems_of_units(dtype)
    for length, energy, mass, _ in systems:
        params, start = cast((length, energy)), cast(length * np.array([[1.3, 0.6, 1.9]]))
        x = minimize(f, start, *params)
        assert_allclose(x / length, 0, atol=tolerance)
        w = normal_modes(f, x, mass, params=params).eigenvalues
        assert_allclose(np.float64(w) * mass * length**2 / energy, [1, 2, 3], rtol=tolerance)
        with pytest.raises(ValueError, match="not a stationary point"):
            normal_modes(f, start / 100, mass, params=params)


def contact(body, points, energy, length):
    """The sites are placed in space, as users' energies place them, and are rounded there."""
    first, second = transform(body, points)
    r = jnp.linalg.norm((first[:, None] - second) / length, axis=-1)
    return energy * jnp.sum((1 - jnp.exp(2 - 2 * r)) ** 2)


@PRECISIONS
def test_bodies(dtype, tolerance):
    def results(cast, length, energy, mass, origin):
        time, points = length * (mass / energy) ** 0.5, cast(SHAPE * length)
        params, masses = (points, *cast((energy, length))), MASSES * mass
        start = cast(PAIR._replace(center=(PAIR.center + origin) * length))
        body = minimize(contact, start, *params)
        free = harmonic_free_energy(
            contact, body, masses, 0.1 * energy, points, 0.01 * energy * time, params=params
        )
        spin = 0.1 * mass * length**2 / time
        run = nve(contact, start, points, masses, 0.0, spin, 0.01 * time, 50, params=params)
        path = np.float64(transform(run.body, points)) / length - origin
        sites = np.float64(transform(body, points)) / length - origin
        return float(free) / energy, sites, path, np.float64(run.angular_momentum) / spin

    cast, systems = systems_of_units(dtype, 2)
    expected = results(lambda a: jax.tree.map(np.float64, a), 1.0, 1.0, 1.0, 0.0)
    for units in systems:
        for found, wanted in zip(results(cast, *units), expected):
            assert_allclose(found, wanted, atol=10 * tolerance)


@PRECISIONS
def test_dynamics_of_atoms_and_their_derivatives(dtype, tolerance):
    @jax.jit
    @jax.value_and_grad
    def final_energy(mass, start, energy, length, dt):
        params = 0 * start, energy, length
        run = nve(displaced, start, None, mass, 0.0, None, dt, 20, record_every=20, params=params)
        return run.trajectory.kinetic[-1] / energy

    def results(cast, length, energy, mass, origin):
        dt = 0.005 * length * (mass / energy) ** 0.5
        value, slope = final_energy(*cast((mass, (START + origin) * length, energy, length, dt)))
        return value, float(slope) * mass

    cast, systems = systems_of_units(dtype)
    expected = results(lambda a: jax.tree.map(np.float64, a), 1.0, 1.0, 1.0, 0.0)
    for units in systems:
        assert_allclose(results(cast, *units), expected, rtol=tolerance)


@PRECISIONS
def test_energies_and_their_forces(dtype, tolerance):
    def terms(x, each, length, charge, constant):
        options = {"cutoff": 3 * length, "onset": length}
        return jnp.stack(
            [
                lennard_jones(x, each, length, **options),
                morse(x, each, length, 3 / length),
                soft_spheres(x, each, 1.5 * length, 2.5),
                coulomb(x, charge, constant),
            ]
        )

    both = jax.jit(lambda *a: (terms(*a), jax.hessian(terms)(*a)))

    def results(cast, length, energy, _, origin):
        x, charge = (START + origin) * length, 1e-19 if length == ARGON[0] else 1.0
        each, constant = energy * np.arange(1, 5), energy * length / charge**2
        values, hessian = both(*cast((x, each, length, charge, constant)))
        return np.float64(values) / energy, np.float64(hessian) * length**2 / energy

    cast, systems = systems_of_units(dtype)
    expected = results(lambda a: jax.tree.map(np.float64, a), 1.0, 1.0, 1.0, 0.0)
    for units in systems:
        for found, wanted in zip(results(cast, *units), expected):
            assert_allclose(found, wanted, atol=tolerance * np.abs(wanted).max() / 10)


@PRECISIONS
def test_frames_and_fits(dtype, tolerance):
    centred, turn = SHAPE - np.average(SHAPE, 0, MASSES), sj.quaternion.exp(np.ones(3))
    tensor = np.eye(3) * (MASSES @ np.sum(centred**2, 1)) - MASSES * centred.T @ centred
    cast, systems = systems_of_units(dtype)
    solve = jax.jit(lambda p, s, m: (principal_frame(p, m)[1], fit(p, s, m).orientation))
    for length, _, mass, origin in [*systems, (1e-22, 1, 1e-30, 0)]:
        points = (SHAPE + origin) * length
        axes, q = solve(*cast((points, sj.quaternion.apply(turn, points), MASSES * mass)))
        assert_allclose(axes.T @ tensor @ axes, np.diag(np.linalg.eigvalsh(tensor)), atol=tolerance)
        assert_allclose(q, turn, atol=tolerance)


def test_what_float32_cannot_hold_is_refused():
    length, energy, mass = ARGON
    points, masses = np.float32(SHAPE * length), np.float32(MASSES * mass)
    with pytest.raises(ValueError, match="float32 cannot hold this moment of inertia"):
        moment_of_inertia(points, masses)
    with pytest.warns(RuntimeWarning, match="cannot hold these moments"):
        assert np.isnan(principal_frame(points, masses)[0]).all()
    x = np.float32(TETRAHEDRON)
    with pytest.raises(ValueError, match="cannot hold the value 1e-50"):
        lennard_jones(x, 1e-50)
    with pytest.raises(ValueError, match="cannot hold energies of this size"):
        lennard_jones(x, 1e-37)
    params = lambda *a: (0 * x, *map(np.float32, a))
    with pytest.raises(ValueError, match="cannot hold the squares of these frequencies"):
        normal_modes(displaced, x, 1e-30, params=params(1e20, 1))
    with pytest.raises(ValueError, match="too small for their type"):
        minimize(displaced, np.float32(1e15 * START), *params(1e-30, 1e15))
    with pytest.raises(ValueError, match="nearer the origin"):
        normal_modes(displaced, x + np.float32(1e5), 1.0, params=params(1, 1))
    with jax.enable_x64(False), pytest.raises(ValueError, match="cannot hold these positions"):
        minimize(lennard_jones, START + 1e6)


def test_matrix_products_are_in_full_precision():
    def f(k):
        energy = lambda x: (k * x - 1) @ np.eye(2) @ (k * x - 1)
        x = minimize(energy, np.ones(2))
        path = nve(energy, x, None, 1.0, 1.0, None, 0.1, 2).body
        return harmonic_free_energy(energy, x, 1.0, 1.0) + path.sum()

    lines = jax.jit(jax.grad(f)).lower(2.0).as_text().splitlines()
    products = [s for s in lines if "dot_general" in s and "contracting_dims = []" not in s]
    assert products and all("HIGHEST" in line for line in products)
