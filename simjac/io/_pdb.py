"""PDB: gives each frame its cell, each atom its element and one location, for ASE to parse.

By itself ASE gives a cell to one frame only, keeps every alternate location, reads an alpha carbon
as calcium, moves the atoms by ORIGX, and needs every field in its columns.
"""

import io
import re
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

from simjac._common.extras import optional
from simjac.io._ase import Frames, Line, blaming, parse
from simjac.io._atom_names import STANDARD_RESIDUES, Name, elements_of
from simjac.io._names import Given, symbol, undecided

_IN_COLUMNS = re.compile(r" *-?\d*\.\d{3}|[ -] *-?\d*\.\d+")
_OUT_OF_COLUMNS = re.compile(
    r"(?i)[A-Z]+\s*\S+\s+(\S+)\s+(?:(\S+)\s+)??([A-Z]?)\s*(?:(-?\d+)([A-Z]?)\s+)?"
    + r"([-+]?\d*\.\d+)(?:\s+|(?=-))" * 2
    + r"([-+]?\d*\.\d+)(?:\s+[\d.]+)*(?:\s+\S{3,4})??(?:\s+([A-Z]{1,2})(?:\d?[-+])?)?"
)


class _Record(NamedTuple):
    name: Name
    location: str
    sequence: str
    site: str  # the chain, the residue's number and the insertion code
    stated: str  # the element
    numbers: str  # columns 31 to 66
    position: list[float] | None = None  # if those columns cannot hold it


def _record(line: Line) -> _Record:
    number, text = line
    if "\t" not in text and all(_IN_COLUMNS.fullmatch(text[i : i + 8]) for i in (30, 38, 46)):
        atom = text[12:16].strip()
        column = text.index(atom, 12) + 1 if len(atom) < 4 and atom[:1].isalpha() else None
        # Some programs put the element a column early or late.
        shifted = re.fullmatch(r" (  )?[A-Za-z]{2}\s*", text[74:80])
        stated = shifted[0] if shifted else text[76:78]
        name = Name(atom, text[17:21].strip().upper(), column)
        location, stated = text[16].strip().upper(), stated.strip("0123456789+- ")
        return _Record(name, location, text[22:26], text[21:27], stated, text[30:66])
    if not (match := _OUT_OF_COLUMNS.fullmatch(text if len(text) < 200 else "")):  # slow if huge
        raise ValueError(f"line {number}: cannot find a name and x y z in {text[:80]!r}")
    atom, residue, chain, sequence, insertion, x, y, z, stated = match.groups("")
    location, residue = "", residue.upper()
    if len(residue) == 4 and residue[1:] in STANDARD_RESIDUES:
        location, residue = residue[0], residue[1:]
    site, position = chain + sequence + insertion, [float(x), float(y), float(z)]
    return _Record(Name(atom, residue), location, sequence, site, stated, "   0.000" * 3, position)


def _one_location_each(records: list[_Record]) -> list[_Record]:
    """Keeps each atom's first location by label, and the first residue where they differ."""
    first: dict[tuple[str, str, str], str] = {}
    rivals = defaultdict(set)
    for name, location, _, site, *_ in records:
        key = site, name.residue, name.atom
        first[key] = min(first.get(key, location), location)
        if location:
            rivals[site, name.atom].add((location, name.residue))
    replaced = set()
    for (site, _), versions in rivals.items():
        winners = {residue for location, residue in versions if location == min(versions)[0]}
        replaced |= {(site, residue) for _, residue in versions if residue not in winners}
    return [
        record
        for record in records
        if record.location == first[record.site, record.name.residue, record.name.atom]
        and not (record.location and (record.site, record.name.residue) in replaced)
    ]


def _cell(text: str) -> Any:
    """None for a cell of 1 Å or less, which is the format's way of saying that there is none."""
    # Fields that fill their columns run together; a length has three decimals then.
    numbers = re.findall(r"\d+\.\d{3}(?=\d{5}\.)|\d+(?:\.\d*)?", text[6:])[:6]
    if len(numbers) < 6:
        raise ValueError("CRYST1 needs three lengths and three angles")
    a, b, c, *angles = map(float, numbers)
    if max(a, b, c) <= 1:
        return None
    if not 2 * max(angles) < sum(angles) < 360:
        raise ValueError(f"no cell has the angles {angles} that CRYST1 gives")
    return optional("ase.cell", "files").Cell.new([a, b, c, *angles])


def _atoms(lines: list[Line], cell: Line | None, given: Given) -> Any:
    records = _one_location_each([_record(line) for line in lines])
    symbols = {(x.name, x.stated): given.get(x.name.atom) or symbol(x.stated) for x in records}
    if unknown := [
        (name.atom, stated) for (name, stated), x in symbols.items() if stated and not x
    ]:
        cause = f"{unknown[0][1]!r} in columns 77 and 78 is not a chemical symbol"
        raise undecided(cause, [atom for atom, _ in unknown])
    unstated = [name for (name, _), x in symbols.items() if not x]
    named = elements_of(unstated, given, [name for name, _ in symbols])
    tidy = []
    for name, _, sequence, _, stated, numbers, _ in records:
        sequence = sequence[-4:] if re.fullmatch(r" *-?\d+ *", sequence) else "1"
        numbers = numbers if numbers[24:].strip() else numbers[:24] + "  1.00  0.00"
        head = f"ATOM{'':8}{name.atom[:4].upper():<4} {name.residue[:4]:<4} {sequence:>4}"
        tidy.append(f"{head:<30}{numbers:<46}{symbols[name, stated] or named[name]:>2}\n")
    (atoms,) = parse(io.StringIO("".join(tidy)), "proteindatabank")
    atoms.positions = [record.position or x for record, x in zip(records, atoms.positions)]
    if cell:
        with blaming(f"line {cell[0]}"):
            if (box := _cell(cell[1])) is not None:
                atoms.cell, atoms.pbc = box, True
    return atoms


def pdb_frames(text: str, given: Given) -> Frames:
    frames: list[list[Line]] = [[]]
    before: dict[int, Line] = {}  # the CRYST1 that comes before each frame's atoms
    within: dict[int, Line] = {}  # or after them, but before the frame ends
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        record, i = line[:7].upper(), len(frames) - 1
        if re.match(r"ATOM(?![A-Z])|HETATM", record):
            frames[i].append((number, line))
        elif record.startswith("CRYST1"):
            (within if frames[i] else before)[i] = number, line
        elif frames[i] and re.match(r"END(MDL)?\b|MODEL", record):
            if record.startswith("MODEL") and i in before and i in within:  # with no ENDMDL
                before[i + 1] = within.pop(i)
            frames.append([])
    frames, cell = [frame for frame in frames if frame], None
    if 0 not in before and len(frames) in before:  # Each comes after the frames that it is for.
        before = {i - 1: line for i, line in before.items()}
        cell = before[min(before)]
    parsers: Frames = []
    for i, frame in enumerate(frames):
        cell = within.get(i) or before.get(i) or cell
        parsers.append(partial(_atoms, frame, cell, given))
    return parsers
