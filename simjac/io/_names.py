"""The names of elements, as people spell them."""

import re
from collections.abc import Iterable, Mapping, Sequence

from simjac._common.extras import optional

VIRTUAL = "X"  # ASE's symbol for a site that is no atom
Symbols = Sequence[str | None] | str
Given = Mapping[str, str]  # from a file's labels to the symbols that the caller says they mean

_VIRTUAL_NAMES = {"M", "MW", "OM", "EP", "EPW", "LP", "X", "XX", "DU", "DUM"}
_ALIASES = {"D": "H", "T": "H", "OW": "O", "HW": "H"}


def symbol(label: str) -> str | None:
    """The symbol for a label in any case: "cl", "17", "H2", "OW"; VIRTUAL for "M" and its like."""
    data = optional("ase.data", "files")
    if label.isdecimal() and int(label) < len(data.chemical_symbols):
        return data.chemical_symbols[int(label)]
    if match := re.fullmatch(r"([A-Z]+)(?:_?\d+)?", label.upper()):
        if match[1] in _VIRTUAL_NAMES:
            return VIRTUAL
        if (found := _ALIASES.get(match[1], match[1].capitalize())) in data.atomic_numbers:
            return found
    return None


def element(label: object) -> str:
    """As `symbol`, for what a caller passes: None is VIRTUAL, and an unknown label an error."""
    if found := VIRTUAL if label is None else symbol(str(label)):
        return found
    raise ValueError(f"{str(label)[:20]!r} is not a chemical symbol or an atomic number")


def undecided(cause: str, labels: Iterable[object]) -> ValueError:
    """The error for labels whose elements only the caller can tell."""
    keys = [repr(label)[:24] for label in dict.fromkeys(labels)]
    listed = ", ".join(f"{key}: ..." for key in keys[:12]) + ", ..." * (len(keys) > 12)
    return ValueError(f"{cause}. Give the elements, as in symbols={{{listed}}}")


def elements(symbols: Symbols, count: int, of: str) -> list[str]:
    """One symbol for each of `count` sites, from a list, a formula such as "OHH", or one symbol."""
    if isinstance(symbols, str):
        groups = re.findall(r"([A-Za-z][a-z]?)(\d{0,7})|(.)", symbols)
        labels = [name or other for name, n, other in groups for _ in range(int(n or 1))]
        symbols = labels * count if len(labels) == 1 else labels
    found = [element(label) for label in symbols]
    if len(found) != count:
        raise ValueError(
            f"Found {len(found)} symbols for {count} {of}. Give one for each, with None for a "
            "site that is no atom."
        )
    return found
