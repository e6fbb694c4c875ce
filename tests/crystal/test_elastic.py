import jax
import numpy as np
import pytest
from ase import Atoms
from crystal.solids import FCC, ONE, REACH, SHEAR, argon, by_strain, plain_argon, voigt
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar

import simjac as sj
from simjac.crystal import elastic_constants, relax, stress
from simjac.rigid import RigidBody
from validation.cases.crystals import linked_tops

TRICLINIC = FCC + np.random.default_rng(0).normal(0, 0.02, (3, 3))


def test_stress_and_its_derivative_under_load():
    slopes = by_strain(lambda f: plain_argon(ONE, TRICLINIC @ f)) / abs(np.linalg.det(TRICLINIC))
    at = lambda f: voigt(stress(argon, ONE + 5, SHEAR @ TRICLINIC @ f, cutoff=REACH))
    assert_allclose(at(np.eye(3)), slopes, atol=1e-6)
    found = elastic_constants(argon, ONE, TRICLINIC, cutoff=REACH)
    assert_allclose(found, by_strain(at), atol=1e-4)


def side_at(pressure):
    enthalpy = lambda s: plain_argon(ONE, s * FCC) + pressure * s**3 * np.linalg.det(FCC)
    return minimize_scalar(enthalpy, bounds=(0.6, 1.1), options=dict(xatol=1e-12)).x


def test_relax_follows_the_list_and_its_derivative_is_the_compressibility():
    cell_at = lambda p: relax(argon, ONE, 1.1 * FCC, pressure=p, cutoff=REACH)[1]
    assert_allclose(cell_at(3000.0), side_at(3000) * FCC, atol=1e-7)  # with thrice the neighbours
    cell, change = jax.jvp(cell_at, (1.0,), (1.0,))
    assert_allclose(cell, side_at(1) * FCC, atol=1e-7)
    assert_allclose(change, (side_at(1.02) - side_at(0.98)) / 0.04 * FCC, atol=3e-6)
    with pytest.raises(sj.simulate.ConvergenceError, match="tension"):
        relax(argon, ONE, 1.1 * FCC, pressure=-30.0, cutoff=REACH, capacity=48)


@pytest.mark.filterwarnings("error")
def test_relax_enlarges_a_list_that_the_energy_makes_itself():
    own = lambda x, cell: argon(x, cell, neighbor=None)
    assert_allclose(relax(own, ONE, 1.5 * FCC, pressure=300.0)[1], side_at(300) * FCC, atol=1e-7)


def test_a_list_that_relax_may_not_enlarge_is_named():
    with pytest.raises(sj.simulate.ConvergenceError, match="larger capacity="):
        relax(argon, ONE, 1.1 * FCC, pressure=3000.0, cutoff=REACH, capacity=48)


def test_an_energy_may_read_its_pairs_with_numpy():
    energy = lambda x, cell, neighbor: np.ones(1)[neighbor.j][0] * argon(x, cell, neighbor=neighbor)
    assert_allclose(relax(energy, ONE, FCC, cutoff=REACH)[1], side_at(0) * FCC, atol=1e-7)


def test_bodies_turn_as_the_strain_is_applied():
    """A linear body, whose spin about its axis is a zero mode."""
    points = np.array([[0.3, 0.0, 0.1], [-0.1, 0.2, 0.0]])
    energy = lambda body, cell: linked_tops(body, cell, points)
    start, cell = RigidBody(ONE, np.array([[1.0, 0.2, -0.3, 0.1]])), np.diag([2.0, 3, 3])
    body, _ = relax(energy, start, cell, fixed_cell=True)
    assert_allclose(body.center, 0, atol=1e-12)
    # The bond lies along the chain, so the energy is (3 (L² + b²) - 2 L b) / 2, which is a tension.
    bond = np.linalg.norm(points[0] - points[1])
    tension = lambda a: (3 - bond / np.linalg.norm(a)) * np.outer(a, a)
    expected = by_strain(lambda f: voigt(tension(cell[0] @ f)) / np.linalg.det(cell @ f))
    assert_allclose(elastic_constants(energy, body, cell), expected, atol=1e-9)
    with pytest.raises(ValueError, match="not stationary"):
        elastic_constants(energy, start, cell)


def test_traced_geometry_is_right_or_nan():
    batch = jax.vmap(lambda cell: stress(argon, ONE, cell, cutoff=REACH))
    with pytest.warns(RuntimeWarning, match="capacity= of at least"):
        right, crowded = np.asarray(batch(np.array([TRICLINIC, FCC / 3])))
    assert_allclose(right, stress(argon, ONE, TRICLINIC, cutoff=REACH), rtol=1e-12)
    assert np.isnan(crowded).all()


def test_an_energy_that_makes_its_own_list_gets_room_for_it():
    cell = 0.44 * FCC  # with over 256 neighbours, which is the room where nothing is known
    own = lambda x, cell: argon(x, cell, neighbor=None)
    assert_allclose(stress(own, ONE, cell), stress(argon, ONE, cell, cutoff=REACH), atol=1e-4)


def test_a_mask_is_not_taken_for_a_fixed_cell():
    with pytest.raises(ValueError, match="whole cell or none"):
        relax(argon, ONE, FCC, cutoff=REACH, fixed_cell=[False, False, True])


def test_a_nearly_flat_cell_is_refused():
    with pytest.raises(ValueError, match="flat"):
        stress(argon, ONE, np.array([[1, 0, 0], [1, 1e-7, 0], [0, 0, 1]]), cutoff=REACH)


def test_a_list_shorter_than_the_energy_is_refused():
    with pytest.raises(ValueError, match="does not reach"):
        stress(argon, ONE, TRICLINIC, cutoff=0.98 * REACH)


def test_ase_calculator():
    x, cell = np.array([[0.0, 0, 0], [0.1, 0.8, 0.75]]), FCC * [[2], [1], [1]]
    atoms = Atoms("Ar2", x, cell=cell, pbc=True, calculator=sj.io.calculator(argon, cutoff=REACH))
    assert_allclose(atoms.get_potential_energy(), plain_argon(x, cell), rtol=1e-12)
    slopes = by_strain(lambda f: plain_argon(x @ f, cell @ f))
    assert_allclose(atoms.get_stress() * atoms.get_volume(), slopes, atol=1e-6)
    step, hessian = 1e-6 * np.random.default_rng(0).normal(size=(2, 3)), atoms.calc.get_hessian()
    work = plain_argon(x - step, cell) - plain_argon(x + step, cell)
    assert_allclose(2 * np.vdot(atoms.get_forces(), step), work, rtol=1e-7)
    ahead, behind = (
        atoms.calc.get_forces(Atoms("Ar2", x + s, cell=cell, pbc=True)) for s in (step, -step)
    )
    assert_allclose(2 * hessian @ step.ravel(), (behind - ahead).ravel(), rtol=1e-6)
    atoms.pbc = False
    assert_allclose(atoms.get_potential_energy(), plain_argon(x, 9 * np.eye(3)), rtol=1e-12)
