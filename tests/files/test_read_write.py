import copy
import gzip
import subprocess
import sys

import ase.io
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist

import simjac as sj

POSITIONS = np.array([[0.0, -0.125, 1.5], [0.757, 0.586, -10.0], [3.0, 2.0, 1.0]])
SYMBOLS = ["O", "H", "Cl"]
ROWS = "O 0.0 -0.125 1.5\nH 0.757 0.586 -10.0\nCl 3.0 2.0 1.0\n"
CLEAN = {
    "plain.xyz": '3\nan "unclosed quote, and a=\n' + ROWS,
    "box.extxyz": '3\nLattice="5 0 0 0 6 0 0 0 7" Properties=species:S:1:pos:R:3\n' + ROWS,
    "box.pdb": (
        "CRYST1    5.000    6.000    7.000  90.00  90.00  90.00 P 1\n"
        "MODEL        1\n"
        "ATOM      1  OW  HOH A   1       0.000  -0.125   1.500  1.00  0.00           O\n"
        "ATOM      2  HW1 HOH A   1       0.757   0.586 -10.000  1.00  0.00           H\n"
        "HETATM    3 CL    CL A   2       3.000   2.000   1.000  1.00  0.00          CL\n"
        "ENDMDL\nEND\n"
    ),
}
HABITS = {
    "clean": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode(),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: (
        text.replace("quote", "Å").replace("END\n", "REMARK Å\n").encode("latin-1")
    ),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: ("\n" + text + "\n \n\n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "tabs": lambda text: "\n".join("\t".join(row.split()) for row in text.split("\n")).encode(),
    "colours": lambda text: text.replace("\n", "\x1b[0m\n\x1b[1;32m").encode(),
    "lower case": lambda text: text.lower().encode(),
    "no element column": lambda text: "\n".join(row[:66] for row in text.split("\n")).encode(),
}


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return sj.io.read(tmp_path / name, **options)


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("name", CLEAN)
def test_untidy_files_read_like_clean_ones(tmp_path, name, habit):
    atoms = read(tmp_path, name, HABITS[habit](CLEAN[name]))
    assert atoms.get_chemical_symbols() == SYMBOLS
    assert_allclose(atoms.positions, POSITIONS)
    assert_allclose(atoms.cell.lengths(), [5, 6, 7] if "box" in name else 0)
    assert atoms.pbc.all() == ("box" in name)


def test_labels_numbers_and_further_columns(tmp_path):
    text = "3 atoms\n\n8 0 -1.25D-1 1.5 9 9\nhw2 .757 0.586 −10\nCL1 3 2 1 # ion\n"
    atoms = read(tmp_path, "run@2.XYZ.gz", gzip.compress(text.encode()))
    assert atoms.get_chemical_symbols() == SYMBOLS
    assert_allclose(atoms.positions, POSITIONS)
    text = "1\nProperties=q:R:1:pos:R:3:species:S:1\n0.5 1 2 3 na\n"
    atoms = read(tmp_path, "a.txt", text, format="xyz")
    assert (atoms[0].symbol, *atoms.positions[0], *atoms.arrays["q"]) == ("Na", 1, 2, 3, 0.5)


def test_pdb_habits(tmp_path):
    atom = "ATOM      1 {:4}{}{:>3} A   1    -100.000-200.000   1.500  1.00  0.00\n".format
    model = atom(" CA", "A", "ALA") + atom(" CA", "B", "ALA") + atom("CA", " ", "CA") + "ENDMDL\n"
    cell = "CRYST1{0:9.3f}{0:9.3f}{0:9.3f}  90.00  90.00  90.00 P 1\n".format
    frames = read(tmp_path, "a.pdb", cell(9) + 2 * model + "END\n", index=slice(None))
    assert [f.get_chemical_symbols() for f in frames] == [["C", "Ca"]] * 2
    assert_allclose(frames[1].cell.lengths(), 9)
    assert_allclose(frames[1].positions[0], [-100, -200, 1.5])
    assert not read(tmp_path, "a.pdb", cell(1) + model).pbc.any()


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.xyz", "", "no atoms"),
        ("a.xyz", ROWS, "line 1: expected the number of atoms"),
        ("a.xyz", "3\n" + ROWS, "announces 3 atoms, but 2"),
        ("a.xyz", "999999999999\n\n" + ROWS, "but 3 follow"),
        ("a.xyz", "2\n\n" + ROWS, "line 5: expected the number"),
        ("a.xyz", "1\n\nQq 0 0 0", "line 3: 'Qq' is not a chemical symbol"),
        ("a.xyz", "1\n\nH 0 0", "line 3: expected 4 columns"),
        ("a.xyz", "1\n\nH 0,5 0 0", "line 3: '0,5' is not a finite number"),
        ("a.xyz", "1\n\nH nan 0 0", "not a finite number"),
        ("a.xyz", '1\nLattice="1 2"\nH 0 0 0', "line 2"),
        ("a.xyz.gz", "1\n\nH 0 0 0", "gzip"),
        ("a.pdb", "ATOM      1  O   HOH A   1       0.000", "line 1: cannot find"),
        ("a.cif", "", "format"),
    ],
)
def test_broken_files_name_the_cause(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, text)


def test_a_file_past_the_limit_or_the_last_frame_is_refused(tmp_path):
    with pytest.raises(ValueError, match="max_bytes"):
        read(tmp_path, "a.xyz.gz", gzip.compress(bytes(10**6)), max_bytes=10**4)
    with pytest.raises(ValueError, match="no frame 1"):
        read(tmp_path, "a.xyz", CLEAN["plain.xyz"], index=1)


@pytest.mark.parametrize("name", ["a.xyz", "a.extxyz", "new/a.pdb", "a.xyz.gz"])
def test_trajectories_read_back_here_and_in_ase(tmp_path, name):
    path = tmp_path / name
    sj.io.write(path, np.stack([POSITIONS, POSITIONS + 1]), SYMBOLS, cell=20.0)
    sj.io.write(path, sj.io.read(path, slice(None)))
    for frames in (sj.io.read(path, slice(None)), ase.io.read(path, ":")):
        assert_allclose([f.positions for f in frames], [POSITIONS, POSITIONS + 1], atol=1e-8)
        assert frames[1].get_chemical_symbols() == SYMBOLS
        assert_allclose(frames[1].cell, 20 * np.eye(3), atol=1e-8)


def test_modes_of_atoms_swing_by_the_amplitude(tmp_path):
    modes = np.zeros((2, 3, 3))
    modes[0, 0, 0], modes[1, 2, 1] = 5, -0.1
    sj.io.write_modes(tmp_path / "m.xyz", POSITIONS, modes, "Ar", amplitude=0.2, frames=4)
    frames = ase.io.read(tmp_path / "m.xyz", ":")
    assert [f.info["mode"] for f in frames] == [0] * 4 + [1] * 4
    assert_allclose([f.positions[2, 1] for f in frames[4:]], [2, 1.8, 2, 2.2])
    assert_allclose(frames[0].arrays["displacement"], modes[0] / 25)


def test_the_normal_mode_of_a_dimer_is_a_stretch(tmp_path):
    x = np.array([[0, 0, 0], [0, 2 ** (1 / 6), 0]])
    modes = sj.simulate.normal_modes(sj.energies.lennard_jones, x, np.array([1.0, 3.0]))
    sj.io.write_modes(tmp_path / "m.xyz", x, modes, "Ar", frames=1)
    displacement = sj.io.read(tmp_path / "m.xyz").arrays["displacement"]
    assert_allclose(np.abs(displacement), [[0, 0.3, 0], [0, 0.1, 0]], atol=1e-7)


def test_modes_of_bodies_keep_them_rigid_and_leave_out_virtual_sites(tmp_path):
    points = np.array([[1.0, 0, 0], [0, 0.5, 0], [9, 9, 9]])
    body = sj.rigid.RigidBody(np.array([[0, 0, 5.0]]), np.array([[0, 0, 0, 2.0]]))
    spin = np.array([[0, 0, 0, 0, 0, 3.0]])
    sj.io.write_modes(tmp_path / "m.xyz", body, spin, ["O", "H", None], points, frames=4)
    frames = ase.io.read(tmp_path / "m.xyz", ":")
    assert_allclose([pdist(f.positions)[0] for f in frames], 1.25**0.5, atol=1e-7)
    assert_allclose(frames[1].positions[0], [-np.cos(0.3), -np.sin(0.3), 5], atol=1e-7)
    assert_allclose(frames[0].arrays["displacement"], [[0, -0.3, 0], [0.15, 0, 0]], atol=1e-7)


@pytest.mark.parametrize(
    "name, x, symbols, message",
    [
        ("a.xyz", POSITIONS, "OH", "2 symbols for 3 atoms"),
        ("a.xyz", POSITIONS, ["O", "H", "H\n1"], "not a chemical symbol"),
        ("a.xyz", POSITIONS * np.nan, "OH2", "NaN"),
        ("a.pdb", POSITIONS * 1e3, "OHH", "too large"),
        ("a.xyz", sj.rigid.RigidBody(POSITIONS, np.ones((3, 4))), "O", "points"),
    ],
)
def test_nothing_is_written_from_bad_input(tmp_path, name, x, symbols, message):
    with pytest.raises(ValueError, match=message):
        sj.io.write(tmp_path / name, x, symbols)
    assert not (tmp_path / name).exists()


def test_a_missing_package_names_its_extra():
    script = """
import sys
sys.modules.update(ase=None, matplotlib=None, jax_md=None)
import simjac as sj
for call, argument in [(sj.io.read, "a.xyz"), (sj.plot.spectrum, [1]), (sj.md.to_jax_md, 0)]:
    try:
        call(argument)
    except ImportError as error:
        print(str(error).split()[-1])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=300)
    assert printed.split() == ["'simjac[files]'", "'simjac[plot]'", "'simjac[md]'"]


def test_info_reads_back_as_it_was(tmp_path):
    info = {"note": "", "step": 5, "id": "007", "path": "C:\\run", "none": None, "two": "a\nb"}
    nested = {"sites": {"top": np.array([0.5, 0]), "name": 'a "b"'}, "work": jnp.asarray(-1.5)}
    sj.io.write(tmp_path / "a.xyz", ase.Atoms("Ar3", POSITIONS, info=info | nested))
    expected = info | {"sites": {"top": [0.5, 0], "name": 'a "b"'}, "work": -1.5}
    assert ase.io.read(tmp_path / "a.xyz").info == sj.io.read(tmp_path / "a.xyz").info == expected
    with pytest.raises(ValueError, match="which XYZ cannot"):
        sj.io.write(tmp_path / "a.xyz", ase.Atoms("Ar3", POSITIONS, info={"x": object()}))


def test_a_calculator_is_copied_and_its_stale_energy_is_not_written(tmp_path):
    atoms = ase.Atoms("Ar3", POSITIONS, calculator=sj.io.calculator(lambda x, cell: x[0, 0] ** 2))
    atoms.get_potential_energy()
    atoms.positions[0, 0] = 3
    sj.io.write(tmp_path / "a.xyz", atoms)
    assert sj.io.read(tmp_path / "a.xyz").calc is None
    assert copy.deepcopy(atoms).get_potential_energy() == 9
    with pytest.raises(TypeError, match="cell in place of a parameter"):
        sj.io.calculator(sj.energies.lennard_jones).get_potential_energy(atoms)
