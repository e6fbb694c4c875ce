import jax
import jax.numpy as jnp
import numpy as np
import pytest
from crystal.solids import FCC, ONE, REACH, SHEAR, Q, argon
from numpy.testing import assert_allclose

import simjac as sj
from simjac.crystal import phonons
from simjac.rigid import RigidBody
from validation.cases.crystals import STIFFNESS, TRICLINIC, linked_tops, spring_matrices, springs
from validation.silicon import CUTOFF, MASS, THZ, diamond, stillinger_weber


def lattice(stiffness=STIFFNESS):
    return phonons(springs, [[0.3, -2, 5]], TRICLINIC, stiffness, masses=2.0, supercell=2)


def test_second_derivatives_of_the_free_energy_are_right_where_bands_touch():
    """In an undistorted lattice with equal springs, one spring splits the transverse bands."""
    mesh = np.indices((2, 2, 2)).reshape(3, -1).T[1:] / 2
    cubic = 1 - np.eye(3)

    def ours(k):
        energy = lambda x, cell: springs(x, cell, jnp.ones(6).at[0].set(k), cubic)
        return phonons(energy, ONE, cubic, masses=1.0, supercell=2).free_energy(0.3, 2, 0.5, True)

    def plain(k):
        omega = np.sqrt(np.linalg.eigvalsh(spring_matrices(mesh, np.append(k, np.ones(5)), cubic)))
        return np.sum(0.3 * np.log(2 * np.sinh(0.25 * omega / 0.3))) / 8

    slope, curvature = jax.jit(lambda k: jax.jvp(jax.grad(ours), (k,), (1.0,)))(1.0)
    low, middle, high = map(plain, (0.9999, 1, 1.0001))
    assert_allclose(slope, (high - low) / 2e-4, rtol=1e-7)
    assert_allclose(curvature, (high - 2 * middle + low) / 1e-8, rtol=1e-4)


def test_classical_free_energy_and_its_refusals():
    mesh, kT = np.indices((3, 2, 4)).reshape(3, -1).T[1:] / [3, 2, 4], np.array([0.1, 2])
    omega = np.sqrt(np.linalg.eigvalsh(spring_matrices(mesh)) / 2)
    expected = kT * np.log(0.5 * omega.reshape(-1, 1) / kT).sum(axis=0) / 24
    assert_allclose(lattice().free_energy(kT, (3, 2, 4), 0.5), expected, rtol=1e-12)
    with pytest.raises(ValueError, match="imaginary modes"):
        lattice(STIFFNESS * [1, 1, 1, 1, -1, 1]).free_energy(kT, (3, 2, 4))
    with pytest.raises(ValueError, match="zero mode"):
        lattice(STIFFNESS * [1, 1, 1, 0, 0, 0]).free_energy(kT, (3, 2, 4))
    with pytest.raises(ValueError, match="must be positive"):
        lattice().free_energy(-kT, (3, 2, 4))


def test_group_velocities_exist_except_at_gamma():
    direction = np.ones_like(Q)
    omega, slopes = jax.jvp(lattice().frequencies, (Q,), (direction,))
    plain = lambda q: np.sqrt(np.linalg.eigvalsh(spring_matrices(q)) / 2)
    assert_allclose(slopes[0], (plain(Q + 1e-6) - plain(Q - 1e-6))[0] / 2e-6, atol=1e-7)
    assert np.all(omega[2] == 0) and np.isnan(slopes[2]).all()


def test_the_choice_of_cell_origin_unit_and_type_changes_nothing():
    expected = phonons(argon, ONE, FCC, masses=1.0, supercell=2, cutoff=REACH).frequencies(Q)
    length, depth, mass = 3.4e-10, 1.6e-21, 6.6e-26
    x, cell = (np.float32(length * a) for a in (ONE + 3.3, SHEAR @ FCC))
    rows = 2 * np.round(np.linalg.inv(SHEAR)).astype(int)
    with jax.enable_x64(False):
        options = dict(masses=mass, supercell=rows, cutoff=REACH * length)
        found = phonons(argon, x, cell, depth, length, **options).frequencies(Q @ SHEAR.T)
    assert found.dtype == np.float32
    assert_allclose(found / np.sqrt(depth / mass / length**2), expected, rtol=2e-4)


def test_a_linear_body_has_five_bands_whose_vectors_move_the_supercell():
    points, masses = np.array([[0.3, 0, 0], [-0.1, 0, 0]]), np.array([1.0, 2])
    cell, q = np.diag([2.0, 3, 3]), np.array([1 / 3, 0, 0])
    body = RigidBody(ONE, np.array([[0.0, 0, 0, 1]]))
    energy = lambda body, cell: linked_tops(body, cell, points)
    found = phonons(energy, body, cell, masses=masses, points=points, supercell=(3, 1, 1))
    w, v = np.asarray(found.eigenvalues(q)), np.asarray(found.vectors(q))
    arms = -points[:, :, None]
    swings = np.concatenate([np.tile(np.eye(3), (2, 1, 1)), np.cross(np.eye(3), arms, axis=-2)], 2)
    metric = np.einsum("s,sda,sdb->ab", masses, swings, swings)
    assert w.shape == (5,)
    assert_allclose(v.conj().T @ metric @ v, np.eye(5), atol=1e-12)
    blocks = np.asarray(found.force_constants)[0]
    forces = np.einsum("cab,c,bm->am", blocks, np.exp(2j * np.pi * q[0] * np.arange(3)), v)
    assert_allclose(forces, metric @ v * w, atol=1e-12)


def test_a_large_cell_folds_the_bands_of_a_small_one():
    """Its rows come from the sparse Hessian, and a displaced atom is refused."""
    x = np.indices((3, 3, 2)).reshape(3, -1).T @ FCC
    cell, options = FCC * [[3], [3], [2]], dict(masses=1.0, cutoff=REACH)
    large = phonons(argon, x, cell, supercell=(2, 2, 3), **options).eigenvalues(Q[0])
    folded = (Q[0] + np.indices((3, 3, 2)).reshape(3, -1).T) / [3, 3, 2]
    small = phonons(argon, ONE, FCC, supercell=6, **options).eigenvalues(folded)
    assert_allclose(large, np.sort(np.ravel(small)), rtol=1e-11)
    x[7, 0] += 0.002
    with pytest.raises(ValueError, match="not stationary: particle 7"):
        phonons(argon, x, cell, supercell=(2, 2, 3), **options)


@pytest.mark.parametrize(
    "energy, message",
    [
        (lambda x, cell: jnp.sum(x[0] ** 2), "does not treat the copies"),
        (lambda x, cell: jnp.linalg.det(cell), "joins no two particles"),
    ],
)
def test_an_energy_that_misses_the_supercell_is_refused(energy, message):
    with pytest.raises(ValueError, match=message):
        phonons(energy, ONE, FCC, masses=1.0, supercell=2)


def test_phonopy_reads_the_force_constants(tmp_path):
    from phonopy import Phonopy
    from phonopy.file_IO import parse_FORCE_CONSTANTS
    from phonopy.structure.atoms import PhonopyAtoms

    (x, cell), copies = diamond(5.43), [3, 2, 1]
    x[1] -= cell[0]
    ours = phonons(stillinger_weber, x, cell, masses=MASS, supercell=copies, cutoff=CUTOFF)
    sj.io.write_force_constants(tmp_path / "FORCE_CONSTANTS", ours)
    atoms = PhonopyAtoms(["Si", "Si"], positions=x, cell=cell, masses=[MASS, MASS])
    peer = Phonopy(atoms, copies, primitive_matrix=np.eye(3), is_symmetry=False)
    peer.force_constants = parse_FORCE_CONSTANTS(
        tmp_path / "FORCE_CONSTANTS", peer.primitive.p2s_map
    )
    peer.run_qpoints(Q)
    assert_allclose(THZ * ours.frequencies(Q), peer.qpoints.frequencies, atol=1e-5)


def test_plots(tmp_path):
    ax = sj.plot.bands(lattice(), "GX,GY", samples=8, unit=2, path=tmp_path / "bands.png")
    assert [label.get_text() for label in ax.get_xticklabels()] == ["Γ", "X|Γ", "Y"]
    ends = [line.get_ydata()[-1] for line in ax.lines[:3]]
    corners = 2 * np.sqrt(
        np.linalg.eigvalsh(spring_matrices(np.indices((2,) * 3).reshape(3, -1).T[1:] / 2)) / 2
    )
    assert np.abs(corners - ends).max(axis=1).min() < 1e-6
    ax = sj.plot.density_of_states(lattice(), (5, 1, 1), path=tmp_path / "states.png")
    assert_allclose(np.trapezoid(*ax.lines[0].get_data()[::-1]), 3, rtol=1e-4)
    with pytest.raises(ValueError, match="this lattice's points"):
        sj.plot.bands(lattice(), "GK")


@pytest.mark.parametrize(
    "supercell, message",
    [(0, "positive"), (2.0, "integers"), (np.ones((3, 3), int), "singular"), (500, "memory limit")],
)
def test_bad_supercells(supercell, message):
    with pytest.raises(ValueError, match=message):
        phonons(argon, ONE, FCC, masses=1.0, supercell=supercell, cutoff=REACH)


def test_too_many_pairs_in_the_supercell_are_refused():
    with pytest.raises(ValueError, match="pairs in the supercell"):
        phonons(argon, ONE, FCC, masses=1.0, supercell=20, cutoff=20.0)


def test_a_weak_substrate_lifts_the_acoustic_modes():
    def energy(x, cell):
        return springs(x, cell, STIFFNESS) + 1e-10 * jnp.sum(wells(x @ np.linalg.inv(TRICLINIC)))

    wells = lambda fractions: 1 - jnp.cos(2 * np.pi * fractions)
    found = phonons(energy, ONE, TRICLINIC, masses=1.0, supercell=2).frequencies(np.zeros(3))
    expected = 2e-5 * np.pi / np.linalg.svd(TRICLINIC, compute_uv=False)
    assert_allclose(found, expected, rtol=1e-5)


def test_a_tiny_wave_vector_is_not_gamma_in_single_precision():
    """The longitudinal mode has an ω² that is greater by 4π q² / (volume × reduced mass)."""

    def salt(x, cell):
        ions = sj.energies.ewald(x, cell, jnp.resize(np.array([1.0, -1]), len(x)), tol=1e-4)
        return ions + sj.energies.soft_spheres(x, 20.0, 1.2, 3.0, cell=cell)

    x, cell = np.array([[0, 0, 0], [1, 0, 0]], "f4"), 1 - np.eye(3)
    waves = np.outer([0, 1e-8], [1, 0, 1])
    at_gamma, tiny = phonons(salt, x, cell, masses=1.0, supercell=1).frequencies(waves)[:, -1]
    assert_allclose(tiny**2 - at_gamma**2, 4 * np.pi, rtol=1e-3)
