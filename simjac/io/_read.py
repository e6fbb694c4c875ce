"""Reads a structure file: its bytes, its format, and the frames that are asked for."""

import bz2
import gzip
import json
import lzma
import os
import re
import tempfile
import unicodedata
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from simjac._common.extras import optional
from simjac.io._formats import BINARY, format_to_read
from simjac.io._names import element
from simjac.io._other_formats import binary_frames, text_frames
from simjac.io._pdb import pdb_frames
from simjac.io._xyz import xyz_frames

MAX_BYTES = 2**30
OWN_FRAMES = {"xyz": xyz_frames, "pdb": pdb_frames}
_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def _contents(path: Path, max_bytes: int) -> tuple[str, bytes]:
    """The name and the bytes that the file has without its compression."""
    suffix = path.suffix.lower()
    with open(path, "rb") as file:
        if suffix not in _COMPRESSED:
            return path.name, file.read(max_bytes + 1)
        try:
            return path.stem, _COMPRESSED[suffix](file).read(max_bytes + 1)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"it is not a whole gzip, bzip2 or xz file ({error})") from None


def _text(data: bytes) -> str:
    """With the minus signs, spaces and line ends that ASE expects."""
    text = unicodedata.normalize("NFKC", data.decode(json.detect_encoding(data), "replace"))
    # Joined files hold byte-order marks, and output captured from a terminal holds colours.
    text = re.sub(r"\x1b\[[\d;]*m", "", text).replace("\ufeff", "").rstrip("\x1a")
    return re.sub(r"\r{1,3}\n|\r", "\n", text).replace("\u2212", "-")


def _finite(atoms: Any) -> Any:
    if not (np.isfinite(atoms.positions).all() and np.isfinite(atoms.cell).all()):
        raise ValueError("a position or the cell is not a finite number")
    return atoms


def read(
    path: str | os.PathLike[str],
    index: int | slice = -1,
    *,
    format: str | None = None,
    symbols: Mapping[Any, str | None] | None = None,
    max_bytes: int = MAX_BYTES,
) -> Any:
    """Reads XYZ, PDB, CIF, POSCAR or another of ASE's formats, compressed or not, as `ase.Atoms`.

    Args:
        path: the file.
        index: which frame; the last by default. A slice gives a list, and `slice(None)` all.
        format: "xyz", "pdb" or another of ASE's names, where the file's name does not say.
        symbols: the elements that the file's types or atom names stand for, as in {1: "O", 2: "H"}
            or {"CA": "Ca"}. None marks a site that is no atom.
        max_bytes: a larger file is refused, as it is held in memory whole.

    Raises:
        ValueError: naming the file, what is wrong or ambiguous in it, and the remedy.
    """
    optional("ase", "files")
    if not isinstance(index, slice) and not hasattr(index, "__index__"):
        raise TypeError(f"index must be an integer or a slice, but found {index!r}.")
    if not isinstance(symbols, Mapping | None):
        raise TypeError(f"symbols must be a dict such as {{1: 'O'}}, but found {symbols!r}.")
    given = {str(label): element(meaning) for label, meaning in (symbols or {}).items()}
    try:
        name, data = _contents(Path(path), max_bytes)
        if len(data) > max_bytes:
            raise ValueError(f"it holds over {max_bytes} bytes. Raise max_bytes, or use ase.io")
        text = _text(data)
        # ASE gets a copy alone in a folder, so that no name or neighbour means anything to it.
        with tempfile.TemporaryDirectory() as folder:
            format = format_to_read(name, text, format, Path(folder))
            copy = Path(folder, f"copy.{format}").absolute()
            if format in OWN_FRAMES:
                frames = OWN_FRAMES[format](text, given)
            elif format in BINARY:
                frames = binary_frames(data, given, copy)
            else:
                frames = text_frames(text, given, copy)
            if not frames:
                raise ValueError(f"it holds no atoms in the format {format!r}")
            if isinstance(index, slice):
                return [_finite(parse()) for parse in frames[index]]
            if not -len(frames) <= index < len(frames):
                raise ValueError(f"it holds {len(frames)} frame(s), and so no frame {index}")
            return _finite(frames[index]())
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}.") from None
