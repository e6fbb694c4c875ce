"""Refuses, while planning, what would not fit in memory or in an int32 index."""

import math
import os

DEFAULT_BYTES = 4 * 2**30
MAX_INDEX = 2**31 - 1


class TooLargeError(MemoryError, ValueError):
    """An array that the derivative needs is past the memory limit, or past int32 indexing."""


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


def check(what: str, entries: int, bytes_each: int, limit: float, remedy: str) -> None:
    size = entries * bytes_each
    if size > limit:
        raise TooLargeError(
            f"{what} has {entries:,} entries and needs {_readable(size)}, past the memory limit of "
            f"{_readable(limit)}. {remedy}, or raise the limit with memory_limit= or the "
            "environment variable SIMJAC_MEMORY_LIMIT (in bytes)."
        )
    if entries > MAX_INDEX:
        raise TooLargeError(
            f"{what} has {entries:,} entries, more than an int32 index can reach "
            f"({MAX_INDEX:,}). {remedy}."
        )
