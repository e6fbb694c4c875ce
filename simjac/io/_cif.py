"""CIF, with what ASE would guess: the setting of a space group, and sites that were rounded."""

import io
import re
import warnings
from collections.abc import Mapping
from fractions import Fraction
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from simjac._common.extras import optional
from simjac.io._ase import Frames, blaming
from simjac.io._atom_names import Name, elements_of, two_letter_element
from simjac.io._names import Given

_OPERATIONS = "_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz"
_HALL = "_space_group_name_hall", "_symmetry_space_group_name_hall"
_SYMBOL = "_space_group_name_h-m_alt", "_symmetry_space_group_name_h-m"
_NUMBER = "_space_group_it_number", "_symmetry_int_tables_number"
_CHOICE = "_space_group_it_coordinate_system_code", "_symmetry_space_group_setting"
_SYMMETRY = re.compile("_space_group|_symmetry")
_NOTHING: Any = None, "?", ".", "unknown", []
_SETTINGS, _FIRST_CUBIC = 530, 195
_MOST_MISFIT = 0.05  # of a cell's metric, under its group's rotations
_SAME_SITE = 0.1  # Å


def _first(tags: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    dotted = {tag.replace(".", "_"): value for tag, value in tags.items()}
    return next((x for name in names if (x := dotted.get(name)) not in _NOTHING), None)


def _plain(name: Any) -> str:
    """Without spaces or remarks, and with a full symbol's axes of order two left out."""
    text = re.sub(r"[\s_]", "", str(name)).lower()
    text = re.sub("originat(cent|-)", "origin2", text)
    text = re.sub(r"[({,]*origin(choice)?([12]).*", r":\2", text)
    text = re.sub(r"\([^)]{2,}\)|[()]", "", text)
    return re.sub("(?<=[a-z])21?/", "", text) if text.count("/") > 1 else text


def _hall(name: Any) -> str:
    """Its spaces matter, as between "P 3 2" and "P 32"."""
    return " ".join(re.findall(r"[^\s_;]+", str(name).lower()))


class _Setting(NamedTuple):
    """Of a space group."""

    number: int
    hall: str
    symbols: re.Pattern[str]
    origin: str  # "1" or "2" if there is a choice
    rotations: np.ndarray
    shifts: np.ndarray

    def misfit(self, cell: np.ndarray) -> float:
        metric, lengths = cell @ cell.T, np.linalg.norm(cell, axis=1)
        turned = self.rotations.transpose(0, 2, 1) @ metric @ self.rotations
        return round(np.max(np.abs(turned - metric) / np.outer(lengths, lengths)), 3)


def _symbols(group: Any) -> re.Pattern[str]:
    """The ways to write it. What follows, as in "F d -3 m Z", may choose the origin or the axes."""
    names = [group.international_full, group.international.split("=")[-1]]
    names += [re.sub(" 1(?= |$)", "", group.international_full)] * (3 <= group.number <= 15)
    names += [name.replace("-3", "3") for name in names if group.number >= _FIRST_CUBIC]
    # A double glide was once named by either half. In two groups, that chose the origin.
    glide = "[abce]" if group.number not in (67, 68) else "[ae]" if names[0][0] == "C" else "e"
    either = "|".join(re.escape(_plain(name)) for name in names)
    either = re.sub(r"(^|\|)r", r"\1[rh]", either.replace("e", glide))
    return re.compile(f"(?:{either})(?::|o(?=[12])|(?=[szhr]|$))(\\w*)")


@cache
def _settings() -> list[_Setting]:
    spglib, found = optional("spglib", "files"), []
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        for number in range(1, _SETTINGS + 1):
            own = spglib.get_spacegroup_type(number)
            moves = spglib.get_symmetry_from_database(number)
            names = _hall(own.hall_symbol), _symbols(own), own.choice[:1] * own.choice[:1].isdigit()
            found.append(_Setting(own.number, *names, moves["rotations"], moves["translations"]))
    return found


def _as_text(rotation: np.ndarray, shift: np.ndarray) -> str:
    terms = lambda row: "".join("+-"[int(k < 0)] + axis for k, axis in zip(row, "xyz") if k)
    fractions = (Fraction(x).limit_denominator(24) for x in shift)
    return ",".join(f"{terms(row)}+{own}" for row, own in zip(rotation, fractions))


def _symmetry(tags: Mapping[str, Any], cell: np.ndarray) -> dict[str, Any]:
    """Tags that list the operations of the group that the file names. Its cell has a say too."""
    hall, symbol, number, choice = (_first(tags, x) for x in (_HALL, _SYMBOL, _NUMBER, _CHOICE))
    if not (hall or symbol or number):
        return {}
    fitting = [own for own in _settings() if float(number or own.number) == own.number]
    fitting = [own for own in fitting if own.misfit(cell) < _MOST_MISFIT]

    def is_named(own: _Setting) -> bool:
        found = own.symbols.fullmatch(_plain(symbol))
        if symbol and not found:
            return False
        origin = (found and found[1] or _plain(choice))[:1].replace("s", "1").replace("z", "2")
        return not (own.origin and origin in ("1", "2")) or origin == own.origin

    named = [own for own in fitting if own.hall == _hall(hall)]
    named = named or (list(filter(is_named, fitting)) if symbol or not hall else [])
    # A name that is not known does no harm if the number leaves no choice.
    if not (named := named or fitting * (bool(number) and len(fitting) == 1)):
        raise ValueError(
            f"it lists no symmetry operations, and no one space group fits its cell and its name, "
            f"{str(symbol or hall or number)[:30]!r}. Correct those, or list the operations"
        )
    best = min(named, key=lambda own: own.misfit(cell))
    operations = list(map(_as_text, best.rotations, best.shifts))
    return {_NUMBER[0]: best.number, _OPERATIONS[0]: operations}


def _merged(atoms: Any) -> Any:
    """A special position that was rounded, as 1/3 is to 0.333, has a cluster of images for each."""
    i, j, apart = optional("ase.neighborlist", "files").neighbor_list("ijD", atoms, _SAME_SITE)
    kinds, n = atoms.arrays["spacegroup_kinds"], len(atoms)
    i, j, apart = (x[kinds[i] == kinds[j]] for x in (i, j, apart))
    if not len(i):
        return atoms
    np.add.at(atoms.positions, i, apart / (1 + np.bincount(i)[i, None]))
    clusters = connected_components(coo_array((np.ones(len(i)), (i, j)), (n, n)))[1]
    return atoms[np.sort(np.unique(clusters, return_index=True)[1])]


def _element_in(label: str) -> str:
    """In a label such as CaA or NaM1, the capital after the symbol names the site."""
    return re.match("[A-Z][a-z][A-Z]", label) and two_letter_element(label[:2]) or label


def _atoms(block: Any, given: Given) -> Any:
    tags = {
        tag: x if isinstance(x, list) or "_atom_site_" not in tag else [x]
        for tag, x in block.items()
    }
    if "_atom_site_fract_x" in tags and block.get_cellpar() is None:
        raise ValueError("it has fractional coordinates, but not all six of the cell's numbers")
    labels = [str(x) for x in tags.get("_atom_site_label", [])]
    for site, share in enumerate(tags.get("_atom_site_occupancy", []), start=1):
        if not isinstance(share, str) and share < 0.999:
            raise ValueError(
                f"site {site} has the occupancy {share}, so this is no single structure. Order the "
                "sites first, or use ase.io.read, which keeps the occupancies in `info`"
            )
    # ASE would read CL as carbon.
    types = [str(x).rstrip("0123456789+-.") for x in tags.get("_atom_site_type_symbol", [])]
    names = [Name(x.capitalize()) for x in types] or [Name(_element_in(x)) for x in labels]
    found = elements_of(
        names, {x.capitalize(): meaning for x, meaning in given.items()} | {**given}
    )
    tags["_atom_site_type_symbol"] = [
        given.get(label) or ("D" if name.atom == "D" else found[name])
        for name, label in zip(names, labels or [""] * len(names))
    ]
    if block.get_cellpar() is not None and not _first(tags, _OPERATIONS):
        with blaming("ASE cannot build its cell"):
            cell = block.get_cell().array
        if listed := _symmetry(tags, cell):
            tags = {tag: x for tag, x in tags.items() if not _SYMMETRY.match(tag)} | listed
    with blaming("ASE cannot build its structure"):
        atoms = type(block)(block.name, tags).get_atoms()
    return _merged(atoms) if len(atoms) > len(names) else atoms


def cif_frames(text: str, given: Given) -> Frames:
    if re.search(r"(?im)^\s*_atom_site\.Cartn_x", text):
        raise ValueError("it is mmCIF, which ASE does not read. Get or convert it in PDB format")
    with blaming("ASE cannot follow it in the format 'cif'"), warnings.catch_warnings():
        warnings.filterwarnings("error", "Wrong number")  # ASE would drop the row.
        tidy = "\n".join(line for line in text.split("\n") if line.strip())
        blocks = list(optional("ase.io.cif", "files").parse_cif(io.StringIO(tidy)))
    sites = {"_atom_site_fract_x", "_atom_site_cartn_x"}
    return [partial(_atoms, block, given) for block in blocks if sites & set(block)]
