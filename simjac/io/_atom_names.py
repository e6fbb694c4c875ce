"""Elements from atom names, for files that state none: CA is a carbon in GLY, and calcium in CA.

ASE tries a name's first two letters and then its first, which is wrong for one of those.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from simjac._common.extras import optional
from simjac.io._names import VIRTUAL, Given, symbol, undecided

ORGANIC = "HCNOPS"
STANDARD_RESIDUES = set(
    """ALA ARG ASN ASP CYS GLN GLU GLY HIS ILE LEU LYS MET PHE PRO SER THR TRP TYR VAL MSE SEC ACE
    NME HID HIE HIP HSD HSE HSP CYX ASH GLH LYN A C G U DA DC DG DT HOH WAT SOL TIP3""".split()
)
_UNNAMED_RESIDUES = {"", "MOL", "UNK", "UNL"}
_NEVER_ORGANIC = {"CL", "CU", "NI", "PT", "SE", "SI", "SN", "SR"}  # as no naming scheme uses them
_CHARMM_IONS = dict(SOD="Na", POT="K", CLA="Cl", CAL="Ca", CES="Cs", LIT="Li", RUB="Rb", BAR="Ba")
_HEAVIEST = 94  # Beyond plutonium, names such as CM, NH, OG and SG are never the element.


class Name(NamedTuple):
    """An atom's name and its residue's.

    PDB starts a two-letter element in column 13, and any other in 14. `column` is that of the first
    letter, or None if the name fills all four, or the file has no columns.
    """

    atom: str
    residue: str = ""
    column: int | None = None


@lru_cache(4096)
def _letters(name: str) -> str:
    return re.split("[^A-Z]", name.upper().lstrip("0123456789"))[0]


@lru_cache(4096)
def two_letter_element(name: str) -> str | None:
    found = _letters(name).capitalize()
    number = optional("ase.data", "files").atomic_numbers.get(found, 0)
    return found if len(found) == 2 and 0 < number <= _HEAVIEST else None


def _element(name: Name, others: set[str], aligned: bool | None, cased: bool) -> str | None:
    """None if it is in doubt.

    Args:
        others: the letters of the names in residues of this kind.
        aligned: whether the file is seen to keep PDB's columns, or to break them.
        cased: whether Ca means calcium, as it need not beside Cb or Hn.
    """
    letters, residue = _letters(name.atom), name.residue.upper()
    one, two = symbol(letters[:1]), two_letter_element(letters)
    is_ion = residue == "ION" or (letters == _letters(residue) and len(others) == 1)
    if symbol(letters) == VIRTUAL or letters in ("MCH", "MNH"):
        return "O" if letters == "OM" and "C" in others else VIRTUAL  # Only water's OM is a site.
    if letters in _CHARMM_IONS and is_ion:
        return _CHARMM_IONS[letters]
    if name.column == 13 and aligned and letters[:2] in _NEVER_ORGANIC:
        return two_letter_element(letters[:2])
    if not letters or letters[0] not in ORGANIC + "D" * (residue in STANDARD_RESIDUES):
        if name.column == 13 and aligned:
            return two_letter_element(letters[:2]) or symbol(letters)
        return two or (one if len(letters) == 1 or (name.column == 14 and aligned) else None)
    if two and (is_ion or letters in _NEVER_ORGANIC):
        return two
    if not two or residue in STANDARD_RESIDUES:
        return one
    is_trace = others == {"CA"} and residue not in ("", "MOL")  # of a chain's alpha carbons
    if two in name.atom:
        return two if cased else (None if residue in _UNNAMED_RESIDUES else one)
    if name.column == 13 and (aligned or (aligned is None and not is_trace)):
        return two
    if is_trace or (name.column == 14 and aligned) or residue not in _UNNAMED_RESIDUES:
        return one
    # Letters that tell atoms of one element apart, as in CB or HA, show how the residue is named.
    lettered = [x for x in others if len(x) > 1 and x[0] in ORGANIC and not two_letter_element(x)]
    if set(lettered) - {"OW", "HW"} or others >= {"N", "CA", "C"}:
        return one
    if re.fullmatch(r"H[EGO]\d[123']", name.atom.upper()):
        return one
    return one if name.column == 14 and (others & {"C", "H"} or others == {"CA"}) else None


def elements_of(names: Iterable[Name], given: Given, rest: Iterable[Name] = ()) -> dict[Name, str]:
    """The symbol for each of a frame's names. The `rest` of them only show how it names atoms."""
    wanted = dict.fromkeys(names)
    unique, residues = {*wanted, *rest}, defaultdict(set)
    for name in unique:
        residues[name.residue].add(_letters(name.atom))
    early = [name for name in unique if name.column == 13]
    aligned = True if early and any(name.column == 14 for name in unique) else None
    if any(len(_letters(x.atom)) == 1 or not two_letter_element(x.atom[:2]) for x in early):
        aligned = False
    lower = [x for x in unique if re.match(f"[{ORGANIC}][a-z]", x.atom) and not symbol(x.atom[:2])]
    uncased = {name.residue for name in lower}
    found = {
        x: given.get(x.atom) or _element(x, residues[x.residue], aligned, x.residue not in uncased)
        for x in wanted
    }
    if unknown := [name.atom for name, meaning in found.items() if not meaning]:
        raise undecided(f"it states no element for {unknown[0]!r}, nor does the name tell", unknown)
    return {name: str(meaning) for name, meaning in found.items()}
