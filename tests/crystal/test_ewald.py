import jax
import jax.numpy as jnp
import numpy as np
import pytest
from crystal.solids import SHEAR, images
from numpy.testing import assert_allclose
from scipy.special import erfc

import simjac as sj
from simjac.energies import TIP4P_POINTS, ewald, lennard_jones, tip4p

RNG = np.random.default_rng(0)
IONS, CHARGES, FCC = np.array([[0.0, 0, 0], [1, 0, 0]]), np.array([1.0, -1]), 1 - np.eye(3)


def textbook(x, cell, charges):
    """With a fixed splitting and far more terms than it needs, for charges in a compact cell."""
    volume = abs(np.linalg.det(cell))
    alpha, shifts = 2 / np.cbrt(volume), images(8)
    r = np.linalg.norm(x[:, None, None] - x[None, :, None] + shifts @ cell, axis=-1)
    near = charges @ np.sum(erfc(alpha * r) / np.where(r > 0, r, np.inf), axis=-1) @ charges / 2
    k = 2 * np.pi * shifts[shifts.any(axis=1)] @ np.linalg.inv(cell).T
    square = np.sum(k * k, axis=1)
    factors = np.abs(np.exp(1j * k @ x.T) @ charges) ** 2
    far = 2 * np.pi / volume * np.sum(np.exp(-square / (4 * alpha**2)) / square * factors)
    return near + far - alpha / np.sqrt(np.pi) * charges @ charges


@pytest.mark.parametrize("tol", [1e-3, 1e-8])
def test_the_error_is_as_stated_in_any_cell(tol):
    traced = jax.jit(lambda *a: ewald(*a, 2.0, tol))
    for _ in range(8):
        cell = np.diag(RNG.uniform(1, 2.5, 3)) + RNG.normal(0, 0.15, (3, 3))
        x, charges = RNG.uniform(size=(5, 3)) @ cell, RNG.normal(size=5)
        charges -= charges.mean()
        bound = tol * 2 * (charges @ charges) / np.cbrt(abs(np.linalg.det(cell)) / 5)
        found = traced(x + RNG.integers(-3, 4, (5, 3)) @ cell, SHEAR @ cell, charges)
        assert abs(found - 2 * textbook(x, cell, charges)) < bound


def test_the_stress_has_the_trace_of_an_inverse_distance():
    found = sj.crystal.stress(ewald, IONS, FCC, CHARGES)
    assert_allclose(found, np.eye(3) * 1.747564594633 / 6, atol=1e-8)
    with pytest.raises(ValueError, match="cell is charged"), pytest.warns(RuntimeWarning):
        sj.crystal.stress(ewald, IONS, FCC, CHARGES + 0.1)


def test_the_curvature_by_one_charge_is_that_of_wigners_lattice():
    energy = lambda q: ewald(IONS, 2 * np.eye(3), jnp.array([q, -1]))
    assert_allclose(jax.jit(jax.jacfwd(jax.jacfwd(energy)))(1.0), -2.837297479 / 2, rtol=1e-7)


def test_charges_that_follow_the_positions_are_refused_in_phonons():
    def flowing(x, cell):
        stretch = jnp.sum((x[1] - x[0]) ** 2) - 1
        return ewald(x, cell, CHARGES * (1 + stretch), tol=1e-3)

    with pytest.raises(ValueError, match="charges of an Ewald sum depend"):
        sj.crystal.phonons(flowing, IONS, FCC, masses=1.0, supercell=1)


def test_periodic_water_leaves_out_each_molecules_own_charges():
    cell = 4 * np.eye(3) + RNG.normal(0, 0.3, (3, 3))
    body = sj.rigid.RigidBody(
        np.array([[0, 0, 0], [2.0, 2, 2]]), np.array([[1, 1, 1, 1], [3, 0, 0, 4]]) / [[2], [5]]
    )
    placed = lambda b: (tip4p(b, cell=cell, cutoff=6.0), sj.rigid.transform(b, TIP4P_POINTS))
    found, sites = map(np.asarray, jax.jit(placed)(body))
    charges, charged = np.array([0.52, 0.52, -1.04]), sites[:, 1:]
    own = np.linalg.norm(charged[0, [0, 0, 1]] - charged[0, [1, 2, 2]], axis=1)
    electric = textbook(charged.reshape(-1, 3), cell, np.tile(charges, 2))
    electric -= 2 * np.sum(charges[[0, 0, 1]] * charges[[1, 2, 2]] / own)
    square = np.sum((sites[:, None, None, 0] - sites[None, :, None, 0] + images(3) @ cell) ** 2, -1)
    square = square[square > 0]
    t = np.clip((36 - square) / (0.36 * 36), 0, 1)
    contact = np.sum((2510400 / square**6 - 2552.24 / square**3) * t * t * (3 - 2 * t)) / 2
    assert_allclose(found, contact + 1389.354848 * electric, atol=1e-5)


def test_longitudinal_modes_split_off_and_are_exact_between_the_grid_points():
    @jax.jit
    def salt(x, cell, neighbor):
        cores = lennard_jones(x, 0.01, 1.1, cell=cell, neighbor=neighbor, cutoff=1.3)
        return cores + 3 * ewald(x, cell, jnp.resize(CHARGES, len(x)), 0.5)

    q = np.array([[0, 0, 0], [1e-5, 2e-5, 0], [1 / 3, 0, 0]])
    options = dict(masses=np.array([1.0, 2]), cutoff=1.3)
    found = sj.crystal.phonons(salt, IONS, FCC, supercell=2, **options).eigenvalues(q)
    plasma = 4 * np.pi * 1.5 / 2 * (1 / 1 + 1 / 2)
    assert_allclose(found[1] - found[0], [0, 0, 0, 0, 0, plasma], atol=1e-6)
    on_grid = sj.crystal.phonons(salt, IONS, FCC, supercell=(3, 1, 1), polar=False, **options)
    assert_allclose(found[2], on_grid.eigenvalues(q)[2], atol=1e-4)


@pytest.mark.parametrize(
    "x, charges, options, message",
    [
        (IONS, [1, -0.99], {}, "cell is charged: its charges sum to 0.01"),
        (IONS, [1, -1, 0], {}, "shape"),
        ([[0, 0, 0], FCC[0]], CHARGES, {}, "overlaps"),
        (IONS, CHARGES, dict(tol=0), "tol"),
        (IONS, CHARGES, dict(room=1e7), "memory limit"),
    ],
)
def test_bad_input(x, charges, options, message):
    with pytest.raises(ValueError, match=message):
        ewald(x, FCC, charges, **options)


def test_a_cell_a_box_and_charges_may_be_lists_that_hold_the_variable():
    salt = lambda a, q: ewald(a * IONS, [[0, a, a], [a, 0, a], [a, a, 0]], [q, -q])
    assert_allclose(jax.grad(salt, (0, 1))(1.0, 1.0), 1.747564594633 * np.array([1, -2]), rtol=1e-7)
    pair = lambda side: lennard_jones(2 * IONS, box=[side, 5, 5])  # whose nearest image is at 1
    assert_allclose(jax.grad(pair)(3.0), -24)


def test_an_array_of_constants_is_refused():
    with pytest.raises(ValueError, match="constant must be one number"):
        ewald(IONS, FCC, CHARGES, np.ones(3))
