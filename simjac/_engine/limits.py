"""Refuses, while planning, what would not fit in memory or in an int32 index."""

import math
import os
from collections.abc import Callable

DEFAULT_BYTES = 4 * 2**30
MAX_INDEX = 2**31 - 1

Remedy = str | Callable[[], str]


class TooLargeError(MemoryError, ValueError):
    """What the derivative needs is past the memory limit, or past int32 indexing."""


class TooBroad(Exception):
    """One lane's graph would be larger than planning was allowed. The pipeline plans again."""


def resolve(memory_limit: float | None) -> float:
    given: str | float = os.environ.get("SIMJAC_MEMORY_LIMIT", DEFAULT_BYTES)
    given = given if memory_limit is None else memory_limit
    try:
        limit = float(given)
    except (TypeError, ValueError):
        limit = math.nan
    if not limit > 0:
        raise ValueError(
            f"The memory limit must be a positive number of bytes, such as 16e9, but is {given!r}. "
            "Set it with memory_limit= or SIMJAC_MEMORY_LIMIT."
        )
    return limit


def _readable(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1000)), 5)
    return f"{size / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def check(what: str, entries: int, bytes_each: int, limit: float, remedy: Remedy) -> None:
    check_bytes(f"{what} has {entries:,} entries and needs", entries * bytes_each, limit, remedy)
    if entries > MAX_INDEX:
        raise TooLargeError(
            f"{what} has {entries:,} entries, more than an int32 index can reach "
            f"({MAX_INDEX:,}). {_text(remedy)}."
        )


def check_bytes(what: str, size: int, limit: float, remedy: Remedy) -> None:
    if size > limit:
        raise TooLargeError(
            f"{what} {_readable(size)}, past the memory limit of {_readable(limit)}. "
            f"{_text(remedy)}, or raise the limit with memory_limit= or the environment variable "
            "SIMJAC_MEMORY_LIMIT (in bytes)."
        )


def _text(remedy: Remedy) -> str:
    return remedy if isinstance(remedy, str) else remedy()
