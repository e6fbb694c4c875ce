"""Files as other programs write them: each reads rightly, or says what is in doubt."""

import lzma
import subprocess
import sys

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from numpy.testing import assert_allclose

import simjac as sj


@pytest.fixture
def read(tmp_path):
    def read(name, text, *index, **options):
        (tmp_path / name).write_text(text)
        return sj.io.read(tmp_path / name, *index, **options)

    return read


def atom(name, residue, location="", number=1, x=1.0, element=""):
    head = f"HETATM    1 {name:<4}{location:1}{residue:>3} A{number:4}    "
    return f"{head}{x:8.3f}   2.000   3.000  1.00  0.00{element:>12}\n"


def residues(text):
    """Records from "RES:name,name RES:name", with _ for a space."""
    groups = (group.split(":") for group in text.split())
    return "".join(atom(x.replace("_", " "), r) for r, names in groups for x in names.split(","))


def xyz(labels, comment="", spacing=1.1):
    rows = [f"{label} {i * spacing} 0 0\n" for i, label in enumerate(labels.split())]
    return f"{len(rows)}\n{comment}\n{''.join(rows)}"


def cell(side):
    return f"CRYST1{side:9.3f}{side:9.3f}{side:9.3f}  90.00  90.00  90.00 P 1\n"


@pytest.mark.parametrize(
    "names, symbols",
    [
        ("MSE:SE,_CA,_CE ION:NA MOL:Cu CPT:PT1,CL1,_N1", "Se C C Na Cu Pt Cl N"),
        ("VAL:_CA,HG11,1HG2,_HG GLN:HE21,_NE2,_CD SER:_OG CYS:_SG,_DG", "C H H H H N C O S H"),
        ("HEM:FE,_NA,_NB,_ND,_CHA ATP:_PB,HO2' LIG:HG11,_CD,BR1,_F1A", "Fe N N N C P H H C Br F"),
        ("MMC:HG,_C XYZ:CA LIG:CLAB,_CA", "Hg C Ca C C"),
        ("UNK:CA,_CA,_HO", "Ca C H"),
        # GROMACS and VMD start every short name in column 14.
        ("CA:_CA NA:_NA CL:_CL ZN:_ZN SOL:_OW,_HW1,_MW MSE:_SE", "Ca Na Cl Zn O H X Se"),
        ("SOD:_SOD CLA:_CLA POT:_POT CAL:_CAL ION:_CS", "Na Cl K Ca Cs"),
        ("MOL:_C1,_CA,_HO,_NA,_CU", "C C H N Cu"),
        # Others start every name in column 13.
        ("ALA:N,CA,CB TPO:N,CA,C MOL:CA,CB,HG,CL1 NA:NA", "N C C N C C C C H Cl Na"),
        ("PA:Ca13,Hn58 MOL:Ca,Ow", "C H Ca O"),
        ("ABC:CA,CA", "C C"),
        ("MOL:PD,CD", "Pd Cd"),
    ],
)
def test_pdb_elements_from_names(read, names, symbols):
    assert list(read("a.pdb", residues(names)).symbols) == symbols.split()


@pytest.mark.parametrize("names", ["MOL:CA,C,O", "MOL:_CA,_O"])
def test_a_pdb_name_in_doubt_is_left_to_the_caller(read, names):
    with pytest.raises(ValueError, match=r"symbols=\{'CA': \.\.\.\}"):
        read("a.pdb", residues(names))
    assert read("a.pdb", residues(names), symbols={"CA": "Ca"}).symbols[0] == "Ca"


def test_the_element_column_decides_wherever_it_sits(read):
    row = atom(" X1", "MOL")[:66]
    tails = [f"{'CL':>11}", f"{'CL':>12}", f"{'CL':>13}", "      PROACL1-", f"{'C':>12}"]
    atoms = read("a.pdb", "".join(f"{row}{tail}\n" for tail in tails))
    assert list(atoms.symbols) == ["Cl"] * 4 + ["C"]
    mixed = atom("CA", "MOL", element="C") + atom("CA", "CA") + atom(" N", "GLY")
    assert list(read("a.pdb", mixed).symbols) == ["C", "Ca", "N"]


def test_each_atom_keeps_one_location(read):
    rows = [
        *[(" P", "A", location, 1, x) for location, x in [("A", 1), ("B", -1)]],
        *[(" P", "DG", location, 2, x) for location, x in [("C", -1), ("B", 2)]],
        (" OP3", "DG", "C", 2, 3),
        (" O", "HOH", "B", 3, 4),
        *[(" CA", "SER", "A", 4, 5), (" CA", "THR", "B", 4, -1), (" CG2", "THR", "B", 4, -1)],
        *[(" O", "HOH", "", 5, x) for x in (6, 7)],
    ]
    atoms = read("a.pdb", "".join(atom(*row) for row in rows))
    assert_allclose(atoms.positions[:, 0], np.arange(1, 8))


@pytest.mark.parametrize(
    "layout, sides",
    [
        ("5 M A E 6 M A E", [5, 6]),
        ("M 5 A E M 6 A E", [5, 6]),
        ("M A 5 E M A 6 E", [5, 6]),
        ("M A E 5 M A E 6", [5, 6]),
        ("5 M A 6 M A", [5, 6]),
        ("M A 5 M A 6", [5, 6]),
        ("5 M A E M A 6 E", [5, 6]),
        ("M A E M A E 5", [5, 5]),
        ("M A E 6 M A E", [0, 6]),
    ],
)
def test_each_frame_gets_its_own_cell(read, layout, sides):
    parts = {"M": "MODEL\n", "A": atom(" O", "HOH"), "E": "ENDMDL\n", "5": cell(5), "6": cell(6)}
    frames = read("a.pdb", "".join(parts[x] for x in layout.split()), slice(None))
    assert [frame.cell[0, 0] for frame in frames] == sides


def test_pdb_keeps_further_decimals_and_its_own_origin(read):
    head = "CRYST1  20.1234  21.0000  22.0000  90.00  90.00  90.00 P 1\n"
    head += "ORIGX1      2.000000  0.000000  0.000000        9.00000\n"
    atoms = read("a.pdb", head + atom(" O", "HOH") + "ATOM 2 O HOH 2 1.23456 -2.5 3.0\n")
    assert_allclose(atoms.cell.lengths(), [20.1234, 21, 22])
    assert_allclose(atoms.positions, [[1, 2, 3], [1.23456, -2.5, 3]])
    assert_allclose(read("a.pdb", cell(12345.678) + atom(" O", "HOH")).cell.lengths(), 12345.678)


@pytest.mark.parametrize(
    "comment",
    ["fcc Al, lattice = 4.05 A", 'Lattice="fcc" properties: none', "properties=good", "i = 3, E ="],
)
def test_a_comment_is_free_text(read, comment):
    atoms = read("a.xyz", xyz("Al", comment))
    assert len(atoms) == 1 and not atoms.cell.any()


def test_cell_vectors_and_other_lines_after_the_atoms(read):
    vectors = "VEC1 4 0 0\nVEC2 0 5.0D0 0\n"
    for atoms in read("a.xyz", 2 * (xyz("C C") + vectors), slice(None)):
        assert_allclose(atoms.cell.lengths(), [4, 5, 0])
        assert (len(atoms), *atoms.pbc) == (2, True, True, False)
    qm9 = "2\ngdb 7\t1.5\nC\t0.\t2.1*^-6\t0.\t-0.5\nO\t1.1\t0.\t0.\t0.5\n"
    qm9 += "1341.3\t1341.4\t1562.6\n[C-]#[O+]\t[C-]#[O+]\nInChI=1S/CO/c1-2\tInChI=1S/CO/c1-2\n"
    frames = read("a.xyz", 2 * qm9, slice(None))
    assert_allclose([frame.positions[0] for frame in frames], [[0, 2.1e-6, 0]] * 2)


@pytest.mark.parametrize(
    "text, symbols",
    [
        (xyz("8 1 1"), "OHH"),
        (xyz("1 1", spacing=0.74), "HH"),
        (xyz("2 2").replace("\n", "\r"), "HeHe"),
        (xyz("8 1") + xyz("1"), "H"),
        (xyz("CA C O O O"), "CaCOOO"),
        (xyz("HG1 CL1 C1 OW HW1"), "HgClCOH"),
        ("2\nProperties=Z:I:1:pos:R:3\n1 0 0 0\n2 1 1 1", "HHe"),
    ],
)
def test_xyz_labels_that_are_clear(read, text, symbols):
    assert "".join(read("a.xyz", text).symbols) == symbols


@pytest.mark.parametrize(
    "text, symbols",
    [
        (xyz("1 2"), {1: "O", 2: "H"}),
        (xyz("1 1"), {1: "Ar"}),
        (xyz("0 1"), {0: "Ar", 1: "Kr"}),
        (xyz("3 6", "Atoms. Timestep: 0"), {3: "O", 6: "H"}),
        (xyz("N CA C O"), {"CA": "C"}),
        (xyz("C1 HG11 HE21"), {"HG11": "H", "HE21": "H"}),
        (xyz("CD OG"), {"CD": "C", "OG": "O"}),
        (xyz("CB CA"), {"CB": "C", "CA": "C"}),
    ],
)
def test_xyz_labels_in_doubt_are_left_to_the_caller(read, text, symbols):
    for but_last in ({}, dict(list(symbols.items())[:-1])):
        with pytest.raises(ValueError, match=f"symbols=.*{list(symbols)[-1]}"):
            read("a.xyz", text, symbols=but_last)
    assert set(symbols.values()) <= set(read("a.xyz", text, symbols=symbols).symbols)


SALT = bulk("NaCl", "rocksalt", 5.64, cubic=True)
NAMES = "a.cif POSCAR CONTCAR_1 a.vasp a.traj a.json a.db a.xsf a.gen a.gro a.g96 a.res geometry.in"


@pytest.mark.filterwarnings("ignore:FHI-aims")
@pytest.mark.parametrize("name", [*NAMES.split(), "a.cif.gz", "POSCAR.xz", "a.cube"])
def test_other_formats(tmp_path, name):
    ase.io.write(tmp_path / name, SALT)
    atoms = sj.io.read(tmp_path / name)
    assert list(atoms.symbols) == list(SALT.symbols)
    assert_allclose([*atoms.positions, *atoms.cell], [*SALT.positions, *SALT.cell], atol=1e-4)
    with pytest.raises(ValueError, match="no frame 1"):
        sj.io.read(tmp_path / name, 1)


CIF = "data_salt\n" + "".join(f"_cell_length_{x} 5.64(2)\n" for x in "abc")
CIF += "".join(f"_cell_angle_{x} 90\n" for x in ("alpha", "beta", "gamma"))
CIF += "_space_group_IT_number 225\nloop_\n"
CIF += "".join(f"_atom_site_{x}\n" for x in "type_symbol fract_x fract_y fract_z occupancy".split())
CIF += "NA1+ 0 0 0 1.0\n\nCL1- 0.5 0.5 0.5 1\n"
POSCAR = "O on Pt\n1.0\n4 0 0\n0 4 0\n0 0 4\n1 1\nDirect\n0 0 0\n0.5 0.5 0.5\n"
DUMP = "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\nITEM: BOX BOUNDS pp pp pp\n" + "0 4\n" * 3
DUMP += "ITEM: ATOMS id type x y z\n1 1 0 0 0\n2 2 2 2 2\n"
DATA = "title\n\n2 atoms\n2 atom types\n0 4 xlo xhi\n0 4 ylo yhi\n0 4 zlo zhi\n\n"
DATA += "Masses\n\n1 195.084\n2 1.0\n\nAtoms # atomic\n\n1 1 0 0 0\n2 2 2 2 2\n"


def test_cif_in_upper_case_gets_its_symmetry(read):
    assert read("POSCAR.cif", CIF).symbols.formula.count() == {"Na": 4, "Cl": 4}


@pytest.mark.parametrize("name, text", [("POSCAR", POSCAR), ("a.dump", DUMP), ("a.data", DATA)])
def test_numbered_species_are_left_to_the_caller(read, name, text):
    with pytest.raises(ValueError, match="symbols=.*2: "):
        read(name, text)
    atoms = read(name, text, symbols={1: "Pt", 2: "O"})
    assert (*atoms.symbols, *atoms.positions[1]) == ("Pt", "O", 2, 2, 2)


def test_all_frames_of_gro_and_sdf(read, tmp_path):
    names = [("GLY", "CA"), ("NA", "NA"), ("CL", "CL"), ("SOL", "OW"), ("SOL", "MW")]
    rows = "".join(f"    1{r:<5}{name:>5}    1   0.100   0.200   0.300\n" for r, name in names)
    frames = read("a.gro", f"t=0\n5\n{rows}1 1 1\nt=1\n5\n{rows}2 2 2\n", slice(None))
    assert [("".join(f.symbols), f.cell[0, 0]) for f in frames] == [
        ("CNaClOX", x) for x in (10, 20)
    ]
    record = "\n\n\n  1  0\n 0.0 0.0 0.0 {}\nM  END\n$$$$\n".format
    assert [read("a.sdf", record("C") + record("N"), i).symbols[0] for i in (0, -1)] == ["C", "N"]


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.xyz", "2 water\n1 O 0.0 0.0 0.0 1 2\n2 H 1.0 0.0 0.0 2 1\n", "Tinker"),
        ("a.xyz", xyz("H", 'Bob\'s Lattice="1 0 0 0 1 0 0 0 1"'), "hides Lattice"),
        ("a.xyz", xyz("H", 'Lattice="nan 0 0 0 1 0 0 0 1"'), "not a finite"),
        ("a.xyz", xyz("H", "Lattice=1 0 0 0 1 0 0 0 1"), "line 2"),
        ("a.xyz", "1\nProperties=pos:R:3:species:S:1\n0. 0. 0. H\n1. 1. 1. H", "line 4: expected"),
        ("a.pdb", cell(5).replace("90.00", " 0.00") + atom(" O", "HOH"), "line 1: no cell has"),
        ("a.cif", CIF.replace("0 1.0", "0 0.5"), "occupancy 0.5"),
        ("a.cif", CIF.replace("0 1.0", "0 1.0 9"), "Wrong number"),
        ("a.cif", CIF.replace("_cell_length_a", "_other"), "cell"),
        ("a.cif", "data_1ABC\nloop_\n_atom_site.Cartn_x\n1.0\n", "mmCIF"),
        ("POSCAR", POSCAR.replace("1 1\n", "H\n99999999999\n"), "cut short"),
        ("POSCAR", POSCAR.replace("1 1\n", "H O\n1 1\n").replace("0.5", "nan"), "not a finite"),
        ("a.dump", DUMP[:-10], "cut short"),
        ("a.traj", "text", "ASE cannot follow"),
        ("a.cell", "%BLOCK LATTICE_CART", "runs no program"),
        ("a.docx", "text", "format is not known"),
    ],
)
def test_what_cannot_be_read_names_the_cause(read, name, text, message):
    with pytest.raises(ValueError, match=message):
        read(name, text)


def test_reading_runs_nothing_and_a_name_means_nothing(tmp_path):
    ase.io.write(tmp_path / "salt", SALT, format="traj")
    ase.io.write(tmp_path / "text", SALT, format="cif")
    for name in ("postgresql:a@1.traj", "mysql"):
        (tmp_path / name).write_bytes((tmp_path / "salt").read_bytes())
    (tmp_path / "mariadb@0:2.cif.xz").write_bytes(lzma.compress((tmp_path / "text").read_bytes()))
    (tmp_path / "old.traj").write_bytes(b"PickleTrajectory" + b"cbuiltins\ndict\n)R.")
    script = """
import sys, pytest, ase.io, ase.io.cif, simjac as sj
seen, watched = [], ("subprocess.", "os.system", "socket.", "pickle.")
sys.addaudithook(lambda event, _: event.startswith(watched) and seen.append(event))
for name in ("postgresql:a@1.traj", "mysql", "mariadb@0:2.cif.xz"):
    assert len(sj.io.read(name)) == 8
for format in (None, "postgresql", "bundletrajectory", "castep-cell"):
    with pytest.raises(ValueError):
        sj.io.read("old.traj", format=format)
assert not seen, seen
"""
    script = f"import os, simjac; os.chdir({str(tmp_path)!r})" + script
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


@pytest.mark.parametrize("name", ["a.pdb", "a.xyz"])
def test_frames_keep_their_own_atoms_and_cells(tmp_path, name):
    frames = [Atoms("CO", np.eye(2, 3), cell=[5, 6, 7], pbc=True), Atoms("N3", np.eye(3))]
    frames[1].info["lattice"] = 4.05
    frames[1].arrays["residuenames"] = np.array([""] * 3)
    sj.io.write(tmp_path / name, frames)
    assert sj.io.read(tmp_path / name, slice(None)) == frames


def pair(scale=1.0, arrays=(), **options):
    atoms = Atoms("CO", scale * np.eye(2, 3), **options)
    atoms.arrays.update({name: np.array(x) for name, x in dict(arrays).items()})
    return atoms


@pytest.mark.parametrize(
    "name, atoms, message",
    [
        ("a.xyz", pair(1e-10), "Convert the positions"),
        ("a.xyz", [pair(1e-10)[:1], pair(1e-10)[1:]], "Convert the positions"),
        ("a.pdb", pair(1e-3), "Convert the positions"),
        ("a.xyz", pair(masses=[2e-26, 3e-26]), "masses would not"),
        ("a.xyz", pair(info={"two\nlines": 1}), "not read back"),
        ("a.xyz", pair(arrays={"kind": ["a b", "c"]}), "kind would not"),
        ("a.xyz", pair(cell=[1, 1, np.nan]), "NaN"),
        ("a.pdb", pair(cell=[1, 1, 1], pbc=True), "cell would not"),
        ("a.pdb", pair(cell=[5, 5, 5], pbc=[1, 1, 0]), "every axis"),
        ("a.pdb", pair(cell=np.diag([5, 5, -5]), pbc=True), "right-handed"),
        ("a.pdb", pair(arrays={"atomtypes": ["carbon", "O"]}), "does not fit"),
        ("a.pdb", Atoms(), "not read back"),
        ("a.cif", pair(), "ase.io.write"),
    ],
)
def test_what_a_file_would_lose_is_refused(tmp_path, name, atoms, message):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(ValueError, match=message):
        sj.io.write(tmp_path / name, atoms)
    assert (tmp_path / name).read_text() == "earlier"


def test_a_frame_of_no_atoms_reads_back(tmp_path):
    sj.io.write(tmp_path / "a.xyz", np.zeros((1, 3)), "M")
    assert len(sj.io.read(tmp_path / "a.xyz")) == 0


def test_pdb_turns_the_atoms_with_the_cell(tmp_path):
    sj.io.write(tmp_path / "a.pdb", turned := bulk("NaCl", "rocksalt", 5.64).repeat(2))
    back = sj.io.read(tmp_path / "a.pdb")
    assert_allclose(back.get_all_distances(mic=True), turned.get_all_distances(mic=True), atol=3e-3)


def cif(symmetry, sites, cell):
    names = "length_a length_b length_c angle_alpha angle_beta angle_gamma".split()
    columns = "".join(f"_atom_site_{x}\n" for x in "label fract_x fract_y fract_z".split())
    lattice = "".join(f"_cell_{name} {value}\n" for name, value in zip(names, cell))
    return f"data_x\n{lattice}{symmetry}\nloop_\n{columns}{sites}\n"


def named(symbol):
    return f"_symmetry_space_group_name_H-M '{symbol}'"


CUBE = 5.4, 5.4, 5.4, 90, 90, 90


@pytest.mark.parametrize(
    ("symmetry", "site", "cell", "count", "image"),
    [
        (named("P 1 21/n 1"), ".1 .2 .3", (7, 8, 9, 90, 100, 90), 4, [0.4, 0.7, 0.2]),
        (named("Pbnm") + "\n_space_group_IT_number 62", ".1 .2 .3", CUBE, 8, [0.4, 0.7, 0.3]),
        (named("F d -3 m :2"), ".125 .125 .125", CUBE, 8, [0.875] * 3),
        (named("B m a b"), ".1 .2 .3", CUBE, 16, [0.6, 0.3, 0.3]),
        (named("Fm-3m (225)") + "\n_space_group_name_Hall P", "0 0 0", CUBE, 4, [0, 0.5, 0.5]),
        (named("F 41/d -3 2/m (origin choice 2)"), ".125 .125 .125", CUBE, 8, [0.875] * 3),
        (named("Fd3m"), "0 0 0", CUBE, 8, [0.25] * 3),
        (named("R -3 m"), ".234 .234 .234", (4.75,) * 3 + (57.2,) * 3, 2, [0.766] * 3),
        ("_space_group_name_Hall '-F 4 2 3'", "0 0 0", CUBE, 4, [0, 0.5, 0.5]),
        (named("P63/mmc"), ".333 .667 .25", (3.2, 3.2, 5.2, 90, 90, 120), 2, [2 / 3, 1 / 3, 0.75]),
    ],
)
def test_a_cif_that_only_names_its_group(read, symmetry, site, cell, count, image):
    """The images are those of the International Tables."""
    found = read("a.cif", cif(symmetry, f"SiT {site}", cell))
    assert list(found.symbols) == ["Si"] * count
    assert np.abs(found.get_scaled_positions() - image).max(axis=1).min() < 1e-9


def poscar(title, species):
    return f"{title}\n1.0\n4 0 0\n0 4 0\n0 0 4\n{species}\nDirect\n0 0 0\n.5 .5 .5\n"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.cif", cif(named("P m -3 m"), "C1 0 0 0", (7, 8, 9, 90, 90, 90)), "no one space group"),
        ("POSCAR", poscar("bcc iron at 300 K", "2"), "no line that names"),
        ("POSCAR", poscar("salt", "Na Cl\n2"), "2 species, but counts 1"),
        ("a.xyz", "2\n\nO 8.0 0 0 0\nH 1.0 0 0 1\n", "nuclear charge"),
    ],
    ids=["cell", "unit", "counts", "charges"],
)
def test_a_file_that_would_be_misread_is_refused(read, name, text, message):
    with pytest.raises(ValueError, match=message):
        read(name, text)


def test_symbols_override_a_file_that_states_its_elements(read):
    assert str(read("POSCAR", poscar("t", "Na Cl\n1 1"), symbols={"Na": "K"}).symbols) == "KCl"
    text = "1\nProperties=species:S:1:pos:R:3:Z:I:1\nO 0 0 0 8\n"
    assert str(read("a.xyz", text, symbols={"O": "S"}).symbols) == "S"
