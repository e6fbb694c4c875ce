import itertools

import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import simjac as sj

WATER = np.array([[0, 0, -0.0656], [0, 0.757, 0.5203], [0, -0.757, 0.5203], [0, 0, 0.0844]])
NAMES = ("O", "H", "H", None)
GRID = np.array(list(itertools.product(range(3), repeat=3)), float)


def placed(points, spacing):
    turns = Rotation.random(len(GRID), rng=0).as_matrix()
    return spacing * GRID[:, None] + np.einsum("nij,sj->nsi", turns, points)


def shuffled(symbols, sites, **box):
    atoms = Atoms(list(symbols) * len(sites), sites.reshape(-1, 3), **box)
    return atoms[np.random.default_rng(0).permutation(len(atoms))]


def test_water_in_any_order_gets_its_m_site_back():
    sites = placed(WATER, 3.1)
    body = sj.io.fit_bodies(shuffled("OHH", sites[:, :3]), WATER, NAMES, [16, 1, 1, 0])
    found = sj.rigid.transform(body, WATER)
    assert cdist(sites[:, 3], found[:, 3]).min(axis=1).max() < 1e-12


def test_a_file_in_order_stays_in_order_and_its_dummy_atoms_are_ignored():
    sites = placed(WATER, 3.1)
    indices, found = sj.io.find_molecules(Atoms("OHHX" * 27, sites.reshape(-1, 3)), WATER, "OHHM")
    assert (indices == np.arange(108).reshape(27, 4)[:, :3]).all()
    assert_allclose(found, sites[:, :3])


@pytest.mark.parametrize("pbc", [True, (True, False, True)])
def test_molecules_cut_by_a_skewed_box_are_made_whole(pbc):
    cell = 9.3 * np.array([[1, 0, 0], [1 / 3, 1, 0], [0, -1 / 3, 1]])
    atoms = shuffled("OHH", placed(WATER[:3], 3.1), cell=cell, pbc=pbc)
    atoms.wrap()
    atoms.positions[::5] += 2 * cell[0]
    indices, _ = sj.io.find_molecules(atoms, WATER, NAMES)
    found = sj.rigid.transform(sj.io.fit_bodies(atoms, WATER, NAMES), WATER[:3])
    shifts = (found - atoms.positions[indices]) @ np.linalg.inv(cell)
    assert sorted(indices.ravel()) == list(range(81))
    assert_allclose(shifts, np.round(shifts), atol=1e-12)


@pytest.mark.parametrize("name", ["CH4", "C6H6", "CO2", "N2", "isobutane", "CH3CH2OH", "Na"])
def test_other_molecules_with_noise(name):
    template = molecule(name)
    symbols, points = template.get_chemical_symbols(), template.positions
    atoms = shuffled(symbols, placed(points, 7.0)[:6])
    atoms.rattle(0.02, seed=0)
    found = sj.rigid.transform(sj.io.fit_bodies(atoms, points, symbols), points).reshape(-1, 3)
    distances = cdist(atoms.positions, found)
    assert distances.min(axis=1).max() < 0.1
    assert (np.tile(symbols, 6)[distances.argmin(axis=1)] == atoms.get_chemical_symbols()).all()


def test_a_better_pair_that_would_strand_two_atoms_is_passed_over():
    atoms = Atoms("N4", np.outer([0, 1.1, 2.1, 3.2], [1, 0, 0]))
    indices, _ = sj.io.find_molecules(atoms, [[0, 0, 0], [0, 0, 1]], "NN")
    assert indices.tolist() == [[0, 1], [2, 3]]


def test_a_mirror_image_is_not_the_molecule():
    points = np.array([[0, 0, 0], [1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    with pytest.raises(ValueError, match="handedness"):
        sj.io.fit_bodies(Atoms("CHFClBr", -points), points, "CHFClBr")


def test_bad_atoms_are_named():
    atoms = Atoms("OHH" * 2, placed(WATER[:3], 3.1)[:2].reshape(-1, 3))
    with pytest.raises(ValueError, match=r"\(H3 O2\) do not form whole molecules of H2 O1"):
        sj.io.fit_bodies(atoms[:5], WATER, NAMES)
    with pytest.raises(ValueError, match="3,.* for 4 points"):
        sj.io.fit_bodies(atoms, WATER, NAMES, [16, 1, 1])
    atoms.positions[5] += 3
    with pytest.raises(ValueError, match=r"Atoms 3 \(O\), 4 \(H\), 5 \(H\) .* do not form"):
        sj.io.fit_bodies(atoms, WATER, NAMES)
    atoms.positions[5] = atoms.positions[1]
    with pytest.raises(ValueError, match="Atoms 1 and 5 .* overlap"):
        sj.io.fit_bodies(atoms, WATER, NAMES)
