import jax
import numpy as np
import pytest
from ase import Atoms
from ase.neighborlist import neighbor_list
from crystal.solids import FCC, ONE, REACH, SHEAR, images, plain_argon
from numpy.testing import assert_allclose

import simjac as sj
from simjac import _lattice
from simjac.crystal import neighbors
from simjac.crystal._supercell import Supercell
from simjac.energies import lennard_jones

PAIR = np.array([[0.0, 0, 0], [0.1, 0.8, 0.75]])
CELL = FCC * [[2], [1], [1]]


def near(pairs, x, cell, cutoff):
    i, j, shift = map(np.asarray, (pairs.i, pairs.j, pairs.shift))
    assert np.all(np.diff(i) >= 0)
    rows = np.column_stack([i, j, shift])
    return sorted(rows[np.linalg.norm(x[j] - x[i] + shift @ cell, axis=1) < cutoff].tolist())


@pytest.mark.parametrize("seed", range(6))
def test_lists_are_ases_in_any_cell_and_unit(seed):
    rng = np.random.default_rng(seed)
    x, cell = rng.normal(0, 3, (seed + 1, 3)), np.eye(3) + rng.normal(0, 0.2, (3, 3))
    i, j, shift = neighbor_list("ijS", Atoms(positions=x, cell=cell, pbc=True), 1.6)
    expected = sorted(np.column_stack([i, j, shift @ np.round(np.linalg.inv(SHEAR))]).tolist())
    unit, cell = 10.0 ** (4 * seed - 10), SHEAR @ cell
    for capacity in (None, 200):
        pairs = neighbors(unit * x, unit * cell, unit * 1.6, capacity=capacity)
        assert near(pairs, x, cell, 1.6) == expected


def test_a_traced_list_holds_the_same_pairs_or_raises():
    traced = jax.jit(lambda x, cell: neighbors(x, cell, REACH, capacity=50))
    expected = near(neighbors(PAIR, CELL, REACH), PAIR, CELL, REACH)
    assert near(traced(PAIR, CELL), PAIR, CELL, REACH) == expected
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="capacity"):
        jax.block_until_ready(traced(PAIR / 2, CELL / 2))


@pytest.mark.parametrize("matrix", [(2, 1, 3), [[-1, 1, 1], [1, -1, 1], [1, 2, -1]]])
def test_the_list_of_a_supercell_is_copied_from_the_cell(matrix):
    copies = Supercell.read(matrix)
    x, cell = ((copies.translations @ CELL)[:, None] + PAIR).reshape(-1, 3), copies.matrix @ CELL
    copied = copies.pairs(neighbors(PAIR, CELL, REACH, capacity=50), 2)
    assert near(copied, x, cell, REACH) == near(neighbors(x, cell, REACH), x, cell, REACH)
    assert_allclose(np.exp(2j * np.pi * copies.wave_vectors @ copies.matrix.T), 1)


@pytest.mark.parametrize("cell", [np.eye(3), FCC, 1 - 2 * np.eye(3), np.diag([1, 1, 6.0]) + 0.3])
def test_every_nearest_image_is_found(cell):
    d = images(3) / 6 @ cell
    shifts, ties = _lattice.nearest_images(d, SHEAR @ cell, 1e-6)
    lengths = np.linalg.norm(d[:, None] + images(4) @ cell, axis=2)
    least = lengths.min(axis=1, keepdims=True)
    assert np.array_equal(ties.sum(axis=1), np.sum(lengths < least + 1e-6, axis=1))
    assert np.all((np.linalg.norm(d[:, None] + shifts @ SHEAR @ cell, axis=2) < least + 1e-6)[ties])


def test_ready_energies_sum_over_all_images_even_with_a_stale_list():
    pairs, moved = neighbors(PAIR, CELL, REACH + 0.1), PAIR + [[0, 0, 0], [0.2, -0.1, 0]]
    energy = jax.jit(lambda x, cell: lennard_jones(x, cell=cell, neighbor=pairs, cutoff=REACH))
    for x, cell in (PAIR, CELL), (moved, CELL), (0.9 * PAIR, 0.9 * CELL):
        assert_allclose(energy(x, cell), plain_argon(x, cell), rtol=1e-12)
    unlisted = jax.jit(lambda x: lennard_jones(x, box=SHEAR @ CELL, cutoff=REACH))
    assert_allclose(unlisted(PAIR + [9 * CELL[0], -CELL[2]]), plain_argon(PAIR, CELL), rtol=1e-11)


def test_the_sites_of_a_body_meet_those_of_its_images():
    points = np.array([[0.0, 0, 0], [0.1, 0.8, 0.75]])
    body = sj.rigid.RigidBody(ONE, np.array([[1.0, 0, 0, 0]]))
    found = jax.jit(lambda b: lennard_jones(b, points=points, cell=CELL, cutoff=REACH))(body)
    assert_allclose(found, plain_argon(PAIR, CELL) - plain_argon(PAIR, 9 * np.eye(3)), rtol=1e-12)


@pytest.mark.parametrize(
    "x, cell, cutoff, message",
    [
        (ONE, FCC * [1, 1, 0], 1, "flat"),
        (ONE, FCC[[0, 1, 0]], 1, "flat"),
        (ONE, np.ones(3), 1, r"shape \(3, 3\)"),
        (ONE + np.nan, FCC, 1, "NaN"),
        ([[0, 0, 0], FCC[1]], FCC, 1, r"Particle 0 overlaps the image \[0, -1, 0\] of particle 1"),
        (ONE, FCC, 1e4, "memory limit"),
        (ONE, FCC, -1, "positive"),
        (np.zeros((2, 1, 3)), FCC, 1, "vmap"),
    ],
)
def test_bad_input(x, cell, cutoff, message):
    with pytest.raises(ValueError, match=message):
        neighbors(x, cell, cutoff)


def test_an_energy_in_a_cell_needs_a_cutoff():
    with pytest.raises(ValueError, match="needs a cutoff"):
        lennard_jones(ONE, cell=FCC)
