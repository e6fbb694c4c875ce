"""ASE's other formats. Some get a check or a mend, where ASE would guess and not say so."""

import io
import itertools
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from simjac._common.extras import optional
from simjac.io._ase import Frames, parse
from simjac.io._atom_names import Name, elements_of
from simjac.io._cif import cif_frames
from simjac.io._names import Given, symbol, undecided


def _parsed(frames: list[Any]) -> Frames:
    return [partial(lambda atoms: atoms, atoms) for atoms in frames if len(atoms)]


def _renamed(atoms: Any, names: list[Name], given: Given) -> Any:
    found = elements_of(names, given)
    atoms.symbols = [found[name] for name in names]
    return atoms


def _poscar(text: str, given: Given) -> Frames:
    lines = text.split("\n")
    counts = [re.findall(r"\d+", re.split(r"[^\d\s]", line)[0]) for line in lines[5:7]]
    if len(counts) < 2:
        return []
    if sum(map(int, counts[0] or counts[1])) > len(lines):
        raise ValueError("it announces more atoms than it has lines, and so is cut short")
    if counts[0]:  # VASP 4 names no species, and ASE would pick them out of the title.
        ordinals = range(1, len(counts[0]) + 1)
        words = re.sub(r"\b\d+\s+(K|Pa)\b", "", lines[0]).split()  # less any units
        title = [word for word in words if symbol(word) == word]
        listed = len(title) == len(ordinals) and (len(title) == 1 or title == lines[0].split())
        species = [given.get(str(i)) or (title[i - 1] if listed else "") for i in ordinals]
        if not all(species):
            raise undecided("it has no line that names its species", ordinals)
        lines.insert(5, " ".join(species))
    else:
        species, count = re.split("[!#]", lines[5])[0].split(), len(counts[1])
        species = species[:count] + list(itertools.takewhile(symbol, species[count:]))
        if len(species) != count:
            raise ValueError(f"it names {len(species)} species, but counts {count}")
        lines[5] = " ".join(given.get(re.split("[_/]", x)[0], given.get(x, x)) for x in species)
    return _parsed(parse(io.StringIO("\n".join(lines)), "vasp"))


def _gro_atoms(lines: list[str], given: Given) -> Any:
    (atoms,) = parse(io.StringIO("\n".join(lines)), "gromacs")
    names = zip(atoms.arrays["atomtypes"].tolist(), atoms.arrays["residuenames"].tolist())
    return _renamed(atoms, [Name(*pair) for pair in names], given)


def _gro(text: str, given: Given) -> Frames:
    lines, start = text.split("\n"), 0
    frames: Frames = []
    while any(line.strip() for line in lines[start : start + 3]):
        count = "".join(lines[start + 1 : start + 2]).strip()
        if not count.isdecimal() or (end := start + int(count) + 3) > len(lines):
            raise ValueError(f"line {start + 2} must count the atoms, which a box must follow")
        frames.append(partial(_gro_atoms, [*lines[start:end], ""], given))
        start = end
    return frames


def _g96(text: str, given: Given) -> Frames:
    blocks = re.findall(r"(?ms)^POSITION\s*$(.*?)^END", text)
    if len(blocks) != 1:
        raise ValueError(f"it must have one POSITION block, not {len(blocks)}. Convert it to .gro")
    (atoms,) = parse(io.StringIO(text), "gromos")
    rows = map(str.split, blocks[0].strip().split("\n"))
    return _parsed([_renamed(atoms, [Name(row[2], row[1]) for row in rows], given)])


def _sdf(text: str, given: Given) -> Frames:
    """ASE would read the first molecule only, however much of it there is."""

    def molecule(record: str) -> Any:
        (atoms,) = parse(io.StringIO(record), "sdf")
        if not len(atoms) or "M  END" not in record:
            raise ValueError("a molecule is cut short, or is V3000. Save it as V2000")
        return atoms

    return [partial(molecule, x) for x in re.split(r"(?m)^\$\$\$\$.*\n?", text) if x.strip()]


def _typed(atoms: Any, types: np.ndarray, known: np.ndarray, given: Given) -> Any:
    if unknown := sorted({int(t) for t in types[~known] if str(t) not in given}):
        raise undecided("it has numbered types, and no elements", unknown)
    atoms.symbols = [given.get(str(t), found) for t, found in zip(types, atoms.symbols)]
    return atoms


def _lammps_dump(text: str, given: Given) -> Frames:
    def frame(record: str) -> Any:
        count = re.search(r"ITEM: NUMBER OF ATOMS\s+(\d+)", record)
        columns = re.search(r"ITEM: ATOMS(.*)\n", record)
        if not (count and columns) or int(count[1]) > len(record[columns.end() :].splitlines()):
            raise ValueError("a frame is cut short")
        if "element" in columns[1].split():
            return parse(io.StringIO(record), "lammps-dump-text")[0]
        # With no masses to guess from, ASE gives the types as atomic numbers.
        (atoms,) = parse(io.StringIO(re.sub(r" mass\b", " v_mass", record)), "lammps-dump-text")
        return _typed(atoms, atoms.numbers.copy(), np.zeros(len(atoms), bool), given)

    return [partial(frame, x) for x in re.split("(?=ITEM: TIMESTEP)", text)[1:]]


def _lammps_data(text: str, given: Given) -> Frames:
    if (count := re.search(r"(?m)^\s*(\d+)\s+atoms\b", text)) and int(count[1]) > text.count("\n"):
        raise ValueError("it announces more atoms than it has lines, and so is cut short")
    (atoms,) = parse(io.StringIO(text), "lammps-data")
    # ASE takes the element of the nearest mass, however far that is.
    standard = optional("ase.data", "files").atomic_masses[atoms.numbers]
    close = np.isclose(atoms.get_masses(), standard, rtol=2e-4, atol=2e-3)
    known = atoms.has("masses") & close & (atoms.numbers > 0)
    return _parsed([_typed(atoms, atoms.arrays["type"], known, given)])


_MENDED: dict[str, Callable[[str, Given], Frames]] = {
    "cif": cif_frames,
    "gromacs": _gro,
    "gromos": _g96,
    "lammps-data": _lammps_data,
    "lammps-dump-text": _lammps_dump,
    "mol": _sdf,
    "sdf": _sdf,
    "vasp": _poscar,
}


def binary_frames(data: bytes, given: Given, copy: Path) -> Frames:
    """The suffix of `copy`, a path where ASE may be given the file, is the format."""
    if given:
        raise ValueError("its format states the elements, so symbols has no use")
    copy.write_bytes(data)
    return _parsed(parse(str(copy), copy.suffix[1:]) if data.strip() else [])


def text_frames(text: str, given: Given, copy: Path) -> Frames:
    if mended := _MENDED.get(copy.suffix[1:]):
        return mended(text, given)
    return binary_frames(text.encode(), given, copy)
