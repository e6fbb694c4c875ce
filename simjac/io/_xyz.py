"""XYZ: cuts a file into frames, and decides what its comments and labels mean, for ASE to parse.

By itself ASE ends a file at a blank line, refuses what follows the atoms, takes every comment for
keys and values, and knows symbols only.
"""

import io
import math
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from simjac._common.extras import optional
from simjac.io._ase import Frames, Line, blaming, parse
from simjac.io._atom_names import ORGANIC, two_letter_element
from simjac.io._names import VIRTUAL, Given, symbol, undecided

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:(?:[eEdD]|\*\^)[-+]?\d+)?"
_COUNT = re.compile(r"\s*(\d{1,12})(\s+[^\d\s.+-].*)?\s*")
_ATOM = re.compile(rf"\s*([A-Za-z]{{1,3}}_?\d*|\d+)(\s+{_NUMBER}){{3}}")
_TINKER = re.compile(rf"\s*\d+\s+[A-Za-z]\S*(\s+{_NUMBER}){{3}}\s+\d+")
_VECTOR = re.compile(r"(?i)\s*(VEC\d|TV)\s")
# In free text, these words come without a row of numbers or a list of columns.
_ENTRY = rf"({_NUMBER}|-?nan|-?inf)"
_LATTICE = re.compile(
    rf"(?i)\blattice\s*=\s*(?=([\"'{{[]+\s*{_ENTRY}[\s,;]+|({_ENTRY}[\s,;]+){{8}}){_ENTRY})"
)
_PROPERTIES = re.compile(r"(?i)\bproperties\s*=\s*(?=[\"']?[^\s:]+:\w+:\d)")


def _is_stray_atom(text: str, previous: str) -> bool:
    fields = text.split()
    numbers = sum(bool(re.fullmatch(_NUMBER, field)) for field in fields)
    return bool(_ATOM.match(text)) or (numbers >= 3 and len(fields) == len(previous.split()))


def _cut(text: str) -> list[list[Line]]:
    """For each frame, the comment, the atoms, and any cell vectors."""
    frames: list[list[Line]] = []
    lines = enumerate(text.split("\n"), start=1)
    filled = (line for line in lines if line[1].strip())
    for number, line in filled:
        if count := _COUNT.fullmatch(line):
            frame = [next(lines, (number, ""))]
            frame += [row for _, row in zip(range(int(count[1])), filled)]
            if len(frame) <= int(count[1]):
                raise ValueError(
                    f"line {number} announces {count[1]} atoms, but {len(frame) - 1} follow the "
                    "comment line. The file is cut short, or has no comment line"
                )
            frames.append(frame)
        elif frames and _VECTOR.match(line):
            frames[-1].append((number, line))
        elif not frames or _is_stray_atom(line, frames[-1][-1][1]):
            raise ValueError(
                f"line {number}: expected the number of atoms, but found {line[:40]!r}. A frame is "
                "that number, one comment line, and then as many lines of atoms"
            )
    return frames


def _header(comment: str) -> tuple[str, list[str]]:
    """The comment if it is extended XYZ, and the names of the columns."""
    extxyz, keys = optional("ase.io.extxyz", "files"), {}
    comment, lattices = _LATTICE.subn("Lattice=", comment)
    comment, properties = _PROPERTIES.subn("Properties=", comment)
    if lattices or properties:
        comment = re.sub(r"(?i):[sril]:\d", lambda match: match[0].upper(), comment)
        comment = re.sub(r'(?i)\bpbc(="[tf ]+")', lambda match: "pbc" + match[1].upper(), comment)
        comment = re.sub("species:[IR]:1", "species:S:1", comment)
        keys = extxyz.key_val_str_to_dict(comment)
    if (lattices and "Lattice" not in keys) or (properties and "Properties" not in keys):
        raise ValueError("a quote or bracket hides Lattice or Properties. Close it, or remove it")
    layout = keys.get("Properties", "species:S:1:pos:R:3")
    if ":pos:R:3" not in f":{layout}" or not re.search(r"(^|:)(species:S|Z:I):1", layout):
        raise ValueError("Properties must name the columns species:S:1 (or Z:I:1) and pos:R:3")
    if re.search(r":\d{6}", layout):
        raise ValueError("Properties names too many columns")
    return comment if keys else "", list(extxyz.parse_properties(layout)[2].names)


def _coordinate(text: str) -> str:
    plain = text.lower().replace("d", "e").replace("*^", "e")  # Fortran's and Mathematica's
    if not (re.fullmatch(_NUMBER, text) and math.isfinite(float(plain))):
        raise ValueError(f"{text[:20]!r} is not a finite number, written as in -1.25 or 1e-3")
    return plain


def _fields(line: Line, columns: list[str]) -> list[str]:
    fields, x = line[1].split(), columns.index("pos0")
    with blaming(f"line {line[0]}"):
        if len(fields) < len(columns):
            raise ValueError(
                f"expected {len(columns)} columns parted by spaces, such as a symbol and x y z, "
                f"but found {line[1][:60]!r}"
            )
        fields[x : x + 3] = map(_coordinate, fields[x : x + 3])
    return fields[: len(columns)]


def _are_types(labels: set[str], comment: str, positions: np.ndarray) -> bool:
    """Whether whole numbers may be types, which count up from 0 or 1, and not atomic numbers."""
    numbers = {int(label) for label in labels if label.isdecimal()}
    if "Timestep:" in comment or numbers >= {1, 2} or numbers >= {2, 3}:  # LAMMPS writes the first.
        return True
    if numbers == {1}:  # Only the bond of H2 vouches for hydrogen.
        nearest = KDTree(positions).query(positions, k=2)[0][:, 1]
        return not np.all((nearest > 0.6) & (nearest < 0.9))
    return numbers <= {0, 1}


def _symbols(labels: list[str], rows: list[Line], given: Given) -> dict[str, str]:
    found = {label: given.get(label) or symbol(label) for label in labels}
    # Among the atom names of a protein or a force field, CA, HG and NE are no metals or gases.
    names = [x for x in found if x.isupper() and x[0] in ORGANIC and re.match("[A-Z]{2}", x)]
    telling = [x for x in names if not two_letter_element(x) and x[:2] not in ("OW", "HW", "OM")]
    telling += [x for x in names if re.fullmatch("H[EG][12][123]", x) and len(found) > len(names)]
    if (telling and len(found) > 1) or " N CA C " in f" {' '.join(labels)} ":
        doubtful = [x for x in names if len(symbol(x) or "") == 2 and x[:2] not in ("CL", "SI")]
        found |= {label: given.get(label) for label in doubtful}
    if unknown := [label for label, meaning in found.items() if not meaning]:
        cause = "may be an atom's name" if symbol(unknown[0]) else "is not a chemical symbol"
        number = rows[labels.index(unknown[0])][0]
        raise undecided(f"line {number}: {unknown[0][:20]!r} {cause}", unknown)
    return {label: str(meaning) for label, meaning in found.items()}


def _has_nuclear_charges(rows: list[list[str]], lines: list[Line]) -> bool:
    table = optional("ase.data", "files").atomic_numbers
    is_charge = all(float(row[1]) == table[row[0]] for row in rows)
    return bool(rows) and is_charge and all(len(text.split()) == 5 for _, text in lines)


def _atoms(frame: list[Line], given: Given, first_fields: Callable[[], set[str]]) -> Any:
    (first, comment), *lines = frame
    with blaming(f"line {first}"):
        header, columns = _header(comment)
    vectors = [line for line in lines if _VECTOR.match(line[1])]
    lines = [line for line in lines if not _VECTOR.match(line[1])]
    if vectors and header:
        raise ValueError(f"line {vectors[0][0]}: extended XYZ gives its cell as Lattice, not here")
    rows, labels = [_fields(line, columns) for line in lines], []
    if "species" in columns:
        column = columns.index("species")
        labels = [row[column] for row in rows]
        if "Z" in columns:  # which ASE goes by
            table = optional("ase.data", "files").atomic_numbers
            for row, label in zip(rows, labels):
                if label in given:
                    row[columns.index("Z")] = str(table[given[label]])
            labels = []
        meanings = _symbols(labels, lines, given)
        for row in rows:
            row[column] = meanings.get(row[column], VIRTUAL)
    if not header and _has_nuclear_charges(rows, lines):
        raise ValueError(
            f"line {lines[0][0]}: each x is the atom's nuclear charge, as in GAMESS's rows of a "
            "symbol, a charge and x y z. Remove that column"
        )
    for i, line in enumerate(vectors, start=1):
        rows.append([f"VEC{i}", *_fields(line, columns)[1:]])
    with blaming(f"line {first}"):
        tidy = "\n".join([str(len(lines)), header, *map(" ".join, rows), ""])
        (atoms,) = parse(io.StringIO(tidy), "extxyz")
    if numbers := sorted({int(x) for x in labels if x.isdecimal() and x not in given}):
        everywhere = {*labels, *(first_fields() if columns[0] == "species" else ())}
        if _are_types(everywhere, comment, atoms.positions):
            cause = f"line {lines[0][0]}: the labels may be types as well as atomic numbers"
            raise undecided(cause, numbers)
    return atoms


def xyz_frames(text: str, given: Given) -> Frames:
    head = text.lstrip().split("\n", 3)[1:3]
    if head and _TINKER.match(head[-1]) and not _PROPERTIES.search(head[0]):
        raise ValueError(
            "its atoms have serial numbers and types, as in Tinker's XYZ. Convert it to PDB or "
            "plain XYZ, as with Open Babel"
        )
    frames = _cut(text)
    first_fields = cache(lambda: {row.split()[0] for frame in frames for _, row in frame[1:]})
    return [partial(_atoms, frame, given, first_fields) for frame in frames]
