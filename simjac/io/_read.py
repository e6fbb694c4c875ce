"""Reads structure files: cuts them into frames and tidies each line, for ASE to parse."""

import codecs
import gzip
import io
import math
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from simjac._extras import optional
from simjac.io._names import element, file_format

MAX_BYTES = 2**30
Line = tuple[int, str]  # its number in the file, and its text


@contextmanager
def _blaming(number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"line {number}: {error}") from None


def _lines(path: Path, max_bytes: int) -> list[Line]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it is not a whole gzip file ({error})") from None
    if len(data) > max_bytes:
        raise ValueError(f"it holds over {max_bytes} bytes. Raise max_bytes, or use ase.io.iread")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8")
    except UnicodeDecodeError:
        text = data.decode("latin-1")
    # Files that were joined end to end hold byte-order marks in the middle.
    text = unicodedata.normalize("NFKC", text).replace("\ufeff", "").replace("\u2212", "-")
    text = re.sub(r"\x1b\[[\d;]*m", "", text)  # colours, in output captured from a terminal
    return list(enumerate(re.split(r"\r*\n|\r", text.rstrip("\x1a")), start=1))


def _coordinate(text: str) -> float:
    try:
        value = float(text.lower().replace("d", "e").replace("*^", "e"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{text[:20]!r} is not a finite number, written as in -1.25 or 1e-3")
    return value


def _parse(lines: list[str], format: str) -> Any:
    return optional("ase.io", "files").read(io.StringIO("\n".join(lines) + "\n"), format=format)


def _xyz_frames(lines: list[Line]) -> list[list[Line]]:
    frames: list[list[Line]] = []
    start = 0
    while start < len(lines):
        number, text = lines[start]
        if not text.strip():
            start += 1
            continue
        if not (count := re.fullmatch(r"\s*(\d{1,12})(\s+[^\d\s.+-].*)?\s*", text)):
            raise ValueError(
                f"line {number}: expected the number of atoms, but found {text[:40]!r}. A frame is "
                "that number, one comment line, and then as many lines of atoms"
            )
        frame, start = lines[start + 1 : start + 2], start + 2
        while len(frame) <= int(count[1]) and start < len(lines):
            if lines[start][1].strip():
                frame.append(lines[start])
            start += 1
        if len(frame) <= int(count[1]):
            raise ValueError(
                f"line {number} announces {count[1]} atoms, but {max(len(frame) - 1, 0)} follow "
                "the comment line. The file is cut short, or has no comment line"
            )
        frames.append(frame)
    return frames


def _xyz_columns(properties: str) -> dict[str, int]:
    """Where each of the properties of extended XYZ starts on a line."""
    fields, columns, column = properties.split(":"), {}, 0
    for name, width in zip(fields[::3], fields[2::3]):
        columns[name], column = column, column + int(width)
    if "pos" not in columns or not {"species", "Z"} & set(columns):
        raise ValueError("Properties must name the columns species (or Z) and pos")
    return columns | {"": column}


def _xyz_atoms(frame: list[Line]) -> Any:
    (first, comment), *rows = frame
    comment = re.sub(r"(?i)\b(lattice|properties)\s*=\s*", lambda m: f"{m[1].title()}=", comment)
    comment = re.sub(r":[sril]:\d", lambda m: m[0].upper(), comment)
    extended = "Lattice=" in comment or "Properties=" in comment
    declared = re.search(r"Properties=[\"']?([^\s\"']+)", comment)
    with _blaming(first):
        columns = _xyz_columns(declared[1] if declared else "species:S:1:pos:R:3")
    tidy = []
    for number, text in rows:
        with _blaming(number):
            fields = text.split()
            if len(fields) < columns[""]:
                raise ValueError(
                    f"expected {columns['']} columns parted by spaces, such as a symbol and x y z, "
                    f"but found {text[:60]!r}"
                )
            if "species" in columns:
                fields[columns["species"]] = element(fields[columns["species"]])
            for i in range(columns["pos"], columns["pos"] + 3):
                fields[i] = repr(_coordinate(fields[i]))
            tidy.append(" ".join(fields[: columns[""]]))
    try:
        return _parse([str(len(rows)), comment if extended else "", *tidy], "extxyz")
    except (ValueError, KeyError, IndexError, OSError, AssertionError) as error:
        raise ValueError(f"line {first}: ASE cannot follow this header ({error})") from None


def _pdb_frames(lines: list[Line]) -> list[list[Line]]:
    frames: list[list[Line]] = [[]]
    cell: list[Line] = []  # it is often given once, for all the models
    for number, text in lines:
        text = text.strip().upper()
        if text.startswith("CRYST1"):
            cell = [(number, text)]
        elif re.match(r"(ATOM(?![A-Z])|HETATM)", text):
            frames[-1] += [*([] if frames[-1] else cell), (number, text)]
        elif text.startswith(("END", "MODEL")):
            frames.append([])
    return [frame for frame in frames if frame]


def _pdb_cell(text: str) -> list[str]:
    numbers = re.findall(r"\d+\.\d{1,3}|\d+", text[6:])[:6]
    if len(numbers) < 6:
        raise ValueError("CRYST1 needs three lengths and three angles")
    a, b, c, alpha, beta, gamma = map(float, numbers)
    if max(a, b, c) <= 1:  # the format's way of saying that there is no cell
        return []
    return [f"CRYST1{a:9.3f}{b:9.3f}{c:9.3f}{alpha:7.2f}{beta:7.2f}{gamma:7.2f}"]


def _pdb_element(name: str, residue: str, stated: str) -> str:
    if stated := stated.strip("0123456789+- "):
        return element(stated)
    # With no element column, CA is a calcium only if it is its own residue, and HG likewise.
    letters = re.sub(r"[^A-Z]", "", name)
    organic = letters[:1] in tuple("HCNOPS") and letters not in (residue.strip("+-"), "CL", "SI")
    try:
        return element(letters[:1] if organic and letters != "OM" else letters)
    except ValueError:
        raise ValueError(f"the atom {name!r} needs its element in columns 77 and 78") from None


def _pdb_atom(text: str) -> list[str]:
    """The record in its fixed columns, or nothing for an atom's second alternative location."""
    fixed = [text[i : i + 8] for i in (30, 38, 46)]
    if "\t" not in text and all(re.fullmatch(r" *-?\d*\.\d{3}", field) for field in fixed):
        if text[16] not in " A1" and text[17] != " " and text[20] == " ":
            return []
        name, residue, sequence = text[12:16].strip(), text[17:21].strip(), text[22:26].strip()
        coordinates, stated, rest = fixed, text[76:78], text[54:66]
    else:
        record = re.fullmatch(
            r"[A-Z]+\s*\S+\s+(\S+)\s+(?:(\S+)\s+)??(?:[A-Z]\s*)?(?:(-?\d+)[A-Z]?\s+)?"
            + r"([-+]?\d*\.\d+)(?:\s+|(?=-))" * 2
            + r"([-+]?\d*\.\d+)(?:\s+[\d.]+)*(?:\s+\S{3,4})??(?:\s+([A-Z]{1,2})(?:\d?[-+])?)?",
            text if len(text) < 200 else "",  # the search is slow on a huge line
        )
        if not record:
            raise ValueError(f"cannot find a name and x y z in {text[:80]!r}")
        name, residue, sequence, *coordinates, stated = record.groups("")
        rest = ""
    symbol = _pdb_element(name, residue, stated)
    place = "".join(f"{_coordinate(field):8.3f}" for field in coordinates)
    if len(place) > 24:
        raise ValueError("a coordinate does not fit the eight columns that PDB gives it")
    sequence = sequence[-4:] if sequence.lstrip("-").isdecimal() else "1"
    head = f"ATOM  {'':6}{name[:4]:<4} {residue[:4]:<4} {sequence:>4}"
    return [f"{head:<30}{place}{rest if rest.strip() else '  1.00  0.00':<22}{symbol:>2}"]


def _pdb_atoms(frame: list[Line]) -> Any:
    tidy: list[str] = []
    for number, text in frame:
        with _blaming(number):
            tidy += _pdb_cell(text) if text.startswith("CRYST1") else _pdb_atom(text)
    return _parse(tidy, "proteindatabank")


def read(
    path: str | os.PathLike[str],
    index: int | slice = -1,
    *,
    format: str | None = None,
    max_bytes: int = MAX_BYTES,
) -> Any:
    """Reads an XYZ, extended XYZ or PDB file, gzipped or not, as `ase.Atoms`.

    Args:
        path: the file.
        index: which frame; the last by default. A slice gives a list, and `slice(None)` all.
        format: "xyz" or "pdb", where the suffix does not say.
        max_bytes: a larger file is refused, as it is held in memory whole.

    Raises:
        ValueError: naming the file, the line and what is wrong with it.
    """
    optional("ase", "files")
    if not isinstance(index, slice) and not hasattr(index, "__index__"):
        raise TypeError(f"index must be an integer or a slice, but found {index!r}.")
    path = Path(path)
    readers = {"xyz": (_xyz_frames, _xyz_atoms), "pdb": (_pdb_frames, _pdb_atoms)}
    split, parse = readers[file_format(path, format)]
    try:
        frames = split(_lines(path, max_bytes))
        if not frames:
            raise ValueError("it holds no atoms")
        if isinstance(index, slice):
            return [parse(frame) for frame in frames[index]]
        if not -len(frames) <= index < len(frames):
            raise ValueError(f"it holds {len(frames)} frame(s), and so no frame {index}")
        return parse(frames[index])
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}.") from None
