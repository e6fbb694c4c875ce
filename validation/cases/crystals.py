"""Crystals and the thermostat, against closed forms, published figures and phonopy."""

import jax
import jax.numpy as jnp
import numpy as np

import simjac as sj
from simjac.crystal import elastic_constants, phonons, relax
from validation import Value, case
from validation.silicon import CUTOFF, GPA, MASS, THZ, diamond, stillinger_weber

HBAR, KT = 0.06465415, 0.025852  # in eV, Å and amu; at 300 K


def within(computed, expected, tolerance):
    return Value(computed, expected, rtol=0, atol=tolerance)


@case
def silicon_constants():
    """Stillinger and Weber's silicon: the lattice constant in Å, and elastic constants in GPa."""
    x, cell = relax(stillinger_weber, *diamond(5.3), cutoff=CUTOFF)
    relaxed, unrelaxed = (
        GPA * np.asarray(elastic_constants(stillinger_weber, x, cell, cutoff=CUTOFF, relaxed=r))
        for r in (True, False)
    )
    return {
        "side": within(2 * cell[0, 1], 5.43095, 1e-5),
        "c11-c12-c44": within(relaxed[[0, 0, 3], [0, 1, 3]], [151.4, 76.4, 56.4], 0.05),
        "c44-unrelaxed": within(unrelaxed[3, 3], 109.8, 0.05),
    }


def with_phonopy(side, supercell, forces):
    from phonopy import Phonopy
    from phonopy.structure.atoms import PhonopyAtoms

    x, cell = diamond(side)
    atoms = PhonopyAtoms(["Si", "Si"], positions=x, cell=cell, masses=[MASS, MASS])
    peer = Phonopy(atoms, supercell, primitive_matrix=np.eye(3))
    peer.generate_displacements(distance=1e-4, is_plusminus=True)
    peer.forces = [
        np.asarray(forces(a.positions, a.cell, sj.crystal.neighbors(a.positions, a.cell, CUTOFF)))
        for a in peer.supercells_with_displacements
    ]
    peer.produce_force_constants()
    return peer


@case
def silicon_phonons():
    """Against phonopy's displacements, in a supercell so small that images share the forces."""
    from phonopy import PhonopyGruneisen

    side, copies, q = 5.43, [2, 2, 2], np.array([[0.5, 0, 0.5], [0.2, 0.2, 0.2], [0.1, 0.25, 0.4]])
    energy = lambda x, cell, pairs: -stillinger_weber(x, cell, neighbor=pairs)
    forces = jax.jit(jax.grad(energy))
    peer, larger, smaller = (with_phonopy(side * s, copies, forces) for s in (1, 1.0001, 0.9999))
    peer.run_qpoints(q)
    peer.run_mesh([4, 4, 4], is_gamma_center=True)
    peer.run_thermal_properties(temperatures=[300], cutoff_frequency=0.01)
    slopes = PhonopyGruneisen(peer, larger, smaller)
    slopes.set_band_structure([np.array([point, point * 0.9]) for point in q])

    def ours(scale):
        x, cell = (scale * a for a in diamond(side))
        return phonons(stillinger_weber, x, cell, masses=MASS, supercell=copies, cutoff=CUTOFF)

    omega, change = jax.jvp(lambda scale: ours(scale).frequencies(q), (1.0,), (1.0,))
    free_energy = 96.485332 * ours(1.0).free_energy(KT, 4, HBAR, quantum=True)  # kJ/mol
    return {
        "frequencies": within(THZ * omega, peer.qpoints.frequencies, 1e-4),
        "gruneisen": within(
            -change / omega / 3, [g[0] for g in slopes.get_band_structure()[4]], 1e-5
        ),
        "free-energy": within(free_energy, peer.thermal_properties.free_energy[0], 1e-4),
    }


TRICLINIC = np.array([[1.0, 0.1, 1.1], [0.05, 0.9, 1.0], [1.1, 1.0, -0.1]])  # left-handed
BONDS = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, -1, 0], [0, 1, -1], [1, 0, -1]])
STIFFNESS = np.array([1.0, 1.3, 0.8, 0.5, 0.4, 0.3])


def springs(x, cell, stiffness, relaxed=TRICLINIC):
    """Joins each atom of 2 x 2 x 2 cells to those that lie `BONDS` away."""
    target = np.indices((2, 2, 2)).reshape(3, -1).T[:, None] + BONDS
    d = x[target % 2 @ [4, 2, 1]] - x[:, None] + target // 2 @ cell
    rest = np.linalg.norm(BONDS @ relaxed, axis=1)
    return jnp.sum(stiffness * (jnp.linalg.norm(d, axis=-1) - rest) ** 2) / 2


def spring_matrices(q, stiffness=STIFFNESS, cell=TRICLINIC):
    along = BONDS @ cell / np.linalg.norm(BONDS @ cell, axis=1, keepdims=True)
    weights = 4 * stiffness * np.sin(np.pi * q @ BONDS.T) ** 2
    return np.einsum("qb,bi,bj->qij", weights, along, along)


@case
def spring_lattice():
    """A triclinic lattice of springs, at wave vectors off the grid of its supercell."""
    q = np.random.default_rng(0).uniform(-1, 1, (3, 3))
    found = phonons(springs, [[0.3, -2, 5]], TRICLINIC, STIFFNESS, masses=2.0, supercell=2)
    return within(found.eigenvalues(q), np.linalg.eigvalsh(spring_matrices(q)) / 2, 1e-12)


TOP = np.array([[0.3, 0.0, 0.1], [-0.1, 0.2, 0.0], [0.0, -0.15, 0.25]])
TOP_MASSES = np.array([1.0, 2.0, 3.0])


def linked_tops(body, cell, points=TOP):
    """Chains along the first lattice vector, of springs between the sites of adjacent bodies."""
    sites = sj.rigid.transform(body, points)
    following = jnp.concatenate([sites[1:], sites[:1] + cell[0]])
    d = jnp.roll(following, 1, axis=1) - sites
    return jnp.sum(np.array([1.0, 2, 4])[: len(points), None] * d * d) / 2


@case
def rigid_crystal():
    """The bands of a chain of tops on the grid of its supercell are that supercell's modes."""
    start = sj.rigid.RigidBody(np.array([[0.2, 0, 0]]), np.array([[1.0, 0.2, -0.3, 0.1]]))
    cell = np.diag([2.0, 3, 3])
    twisted = lambda body, cell: linked_tops(body, cell) + jnp.sum(body.orientation[:, 1:] ** 2)
    body, _ = relax(twisted, start, cell, fixed_cell=True)
    found = phonons(twisted, body, cell, masses=TOP_MASSES, points=TOP, supercell=(3, 1, 1))
    chain = sj.rigid.RigidBody(body.center + np.outer(range(3), cell[0]), body.orientation)
    modes = sj.simulate.normal_modes(
        lambda b: twisted(b, cell * [[3], [1], [1]]), chain, TOP_MASSES, TOP
    )
    bands = np.sort(np.ravel(found.eigenvalues(np.outer(range(3), [1 / 3, 0, 0]))))
    return within(bands, np.append(np.zeros(3), modes.eigenvalues), 1e-10)


@case
def madelung():
    """The Madelung constants of rock salt and of caesium chloride."""
    ions, charges = np.array([[0.0, 0, 0], [1, 1, 1]]), np.array([1.0, -1])
    salt = sj.energies.ewald(ions, 1 - np.eye(3), charges, tol=1e-13)
    caesium = sj.energies.ewald(ions, 2 * np.eye(3), charges, tol=1e-13)
    return {
        "NaCl": within(-salt, 1.747564594633, 1e-12),
        "CsCl": within(-caesium * np.sqrt(3), 1.762674773071, 1e-12),
    }


@case
def equipartition():
    """Asymmetric tops in a trap and a field, started cold: each mean is over kT."""
    n, kT, rotate = 400, 0.05, sj.quaternion.apply
    arms = TOP - np.average(TOP, axis=0, weights=TOP_MASSES)
    moments, axes = np.linalg.eigh(
        np.sum(TOP_MASSES * arms.T**2) * np.eye(3) - arms.T * TOP_MASSES @ arms
    )
    height = lambda body: rotate(body.orientation, jnp.array([0.0, 0, 1]))[..., 2]
    energy = lambda body: 3 * jnp.sum(body.center**2) - kT * jnp.sum(height(body))
    start = sj.rigid.RigidBody(np.zeros((n, 3)), np.tile([1.0, 0, 0, 0], (n, 1)))
    options = dict(kT=kT, friction=1.0, key=jax.random.key(0), record_every=20)
    run = sj.simulate.nvt(energy, start, TOP, TOP_MASSES, 0.0, 0.0, 0.1, 600, **options)
    body, momentum, spin = jax.tree.map(lambda a: np.asarray(a)[6:], run.trajectory[1:4])
    spin = np.asarray(rotate(body.orientation * [1, -1, -1, -1], spin)) @ axes
    mean = lambda a: np.mean(a, axis=(0, 1))
    # From 10,000 samples, each of the first three has a standard error of about 0.015.
    return {
        "translation": within(mean(momentum**2) / TOP_MASSES.sum() / kT, np.ones(3), 0.05),
        "rotation": within(mean(spin**2) / moments / kT, np.ones(3), 0.05),
        "trap": within(6 * mean(body.center**2) / kT, np.ones(3), 0.05),
        "alignment": within(mean(height(body)), 1 / np.tanh(1) - 1, 0.025),
    }
