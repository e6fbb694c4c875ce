"""Keeps compiled work on disk, in a folder inside JAX's own compilation cache if that is set."""

import functools
import hashlib
import operator
import os
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np

_FORMAT = b"simjac cache 1\n"
_settings = operator.attrgetter("jax_compilation_cache_dir", "jax_enable_compilation_cache")


def _folder() -> Path | None:
    root, is_on = _settings(jax.config)
    is_on = root and is_on and "://" not in str(root)
    return Path(root, "simjac") if is_on else None


def is_enabled() -> bool:
    return _folder() is not None


def name_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def version() -> str:
    """Changes with any of the engine's source, and with JAX, NumPy or Python."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return name_of(source, jax.__version__, np.__version__, sys.version)


def _seal(name: str, content: bytes) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(content)
    return _FORMAT + digest.digest()


def read(name: str) -> bytes | None:
    """None if the entry is missing or damaged."""
    if (folder := _folder()) is None:
        return None
    try:
        stored = (folder / name).read_bytes()
    except OSError:
        return None
    content = stored[len(_seal(name, b"")) :]
    return content if stored.startswith(_seal(name, content)) else None


def write(name: str, content: bytes) -> None:
    """Another process sees the whole entry or none of it."""
    if (folder := _folder()) is None:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            Path(private, name).write_bytes(_seal(name, content) + content)
            os.replace(Path(private, name), folder / name)
    except OSError as error:
        warnings.warn(f"simjac cannot write to {folder}: {error.strerror}", stacklevel=2)
