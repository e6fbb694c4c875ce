"""The call into ASE's parsers, which report a broken file by any exception."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from simjac._common.extras import optional

Line = tuple[int, str]  # its number in the file, and its text
Frames = list[Callable[[], Any]]  # Each gives ase.Atoms, so only those asked for are parsed.


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turns any failure into a ValueError that starts with `what`."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"{what}: {str(cause)[:500]}") from None


def parse(source: Any, format: str) -> list[Any]:
    """All the frames of a stream, or of a file whose path is our own."""
    read = optional("ase.io", "files").read
    with blaming(f"ASE cannot follow it in the format {format!r}"):
        return read(source, slice(None), format, parallel=False, do_not_split_by_at_sign=True)
