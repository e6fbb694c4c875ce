"""The names of elements and of file formats, as people spell them."""

import re
from collections.abc import Sequence
from pathlib import Path

from simjac._extras import optional

VIRTUAL = "X"  # ASE's symbol for a site that is no atom
Symbols = Sequence[str | None] | str

_FORMATS = {"xyz": "xyz", "extxyz": "xyz", "pdb": "pdb", "ent": "pdb"}
_VIRTUAL_NAMES = {"M", "MW", "OM", "EP", "EPW", "LP", "X", "XX", "DU"}
_ALIASES = {"D": "H", "T": "H", "OW": "O", "HW": "H"}


def file_format(path: Path, format: str | None) -> str:
    """ "xyz" or "pdb", from `format` or else the file's suffix."""
    name = format or Path(path.name.lower().removesuffix(".gz")).suffix[1:]
    if name.lower() not in _FORMATS:
        raise ValueError(
            f"Cannot tell the format of {path} from {name!r}. Use the suffix .xyz, .extxyz or "
            ".pdb, or pass format='xyz' or 'pdb'. For other formats, use ase.io."
        )
    return _FORMATS[name.lower()]


def element(label: str) -> str:
    """The symbol for a label in any case: "cl", "17", "H2", "OW"; VIRTUAL for "M" and its like."""
    known = optional("ase.data", "files").chemical_symbols
    if label.isdecimal() and int(label) < len(known):
        return known[int(label)]
    if match := re.fullmatch(r"([A-Z]+)(?:_?\d+)?", label.upper()):
        if match[1] in _VIRTUAL_NAMES:
            return VIRTUAL
        if (symbol := _ALIASES.get(match[1], match[1].capitalize())) in known:
            return symbol
    raise ValueError(f"{label[:20]!r} is not a chemical symbol or an atomic number")


def elements(symbols: Symbols, count: int, of: str) -> list[str]:
    """One symbol for each of `count` sites, from a list, a formula such as "OHH", or one symbol."""
    if isinstance(symbols, str):
        groups = re.findall(r"([A-Za-z][a-z]?)(\d{0,7})|(.)", symbols)
        labels = [name or other for name, n, other in groups for _ in range(int(n or 1))]
        symbols = labels * count if len(labels) == 1 else labels
    found = [VIRTUAL if label is None else element(str(label)) for label in symbols]
    if len(found) != count:
        raise ValueError(
            f"Found {len(found)} symbols for {count} {of}. Give one for each, with None for a "
            "site that is no atom."
        )
    return found
