"""What is remembered between calls, and whether there is room for more."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simjac._engine.extend import TooLargeError

_SAMPLES = 256
_ALWAYS_FITS = 2**24  # bytes, too few to be worth asking the system


class _Entry(NamedTuple):
    glance: Any
    arrays: list[np.ndarray]
    value: Any


class Recent:
    """The values made last, found again by the content of the arrays that they were made from.

    It keeps at most `count` values, which have an `nbytes`. All but the last two fit in `budget`.
    """

    everywhere: list["Recent"] = []

    def __init__(self, count: int = 16, budget: int = 2**27):
        self._count, self._budget = count, budget
        self._entries: list[_Entry] = []
        self._lock = threading.Lock()
        self.everywhere.append(self)

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, label: Any, arrays: Sequence[np.ndarray], make: Callable[..., Any]) -> Any:
        """`make(*arrays)`, which is given copies that it may keep but must not change."""
        glance = label, [(x.dtype, x.shape, x[:: len(x) // _SAMPLES + 1].tobytes()) for x in arrays]
        with self._lock:
            for i, entry in enumerate(self._entries):
                if entry.glance == glance and all(map(np.array_equal, entry.arrays, arrays)):
                    self._entries.insert(0, self._entries.pop(i))
                    return entry.value
            entry = None  # type: ignore[assignment]  # or the oldest would outlive its place
            self._make_room()
        copies = [np.array(x) for x in arrays]
        value = make(*copies)
        with self._lock:
            self._entries.insert(0, _Entry(glance, copies, value))
            del self._entries[self._count :]
        return value

    def _make_room(self) -> None:
        sizes = [e.value.nbytes + sum(x.nbytes for x in e.arrays) for e in self._entries]
        del self._entries[max(1, int(np.sum(np.cumsum(sizes) <= self._budget))) :]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


def clear_caches() -> None:
    """Frees the factors and analysed patterns that are kept for further calls."""
    for cache in Recent.everywhere:
        cache.clear()


def _field(path: str, name: str) -> int:
    """The number after `name` in one of Linux's tables."""
    words = Path(path).read_text().split()
    return int(words[words.index(name) + 1])


def _room_in_container() -> int:
    limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    return limit - _field("/sys/fs/cgroup/memory.stat", "anon")


def _room_in_older_container() -> int:
    table = "/sys/fs/cgroup/memory/memory.stat"
    return _field(table, "hierarchical_memory_limit") - _field(table, "total_rss")


def _room_in_address_space() -> int:
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    used = 1024 * _field("/proc/self/status", "VmSize:")
    return 2**62 if limit == resource.RLIM_INFINITY else limit - used


def free_memory() -> int:
    """The bytes that this process can still take: the least of what the system tells."""
    found = [2**62]
    for source in (
        lambda: os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        lambda: 1024 * _field("/proc/meminfo", "MemAvailable:"),
        _room_in_container,
        _room_in_older_container,
        _room_in_address_space,
    ):
        with suppress(OSError, ValueError, AttributeError, ImportError):
            found.append(source())
    return min(found)


def require_memory(size: float, what: str) -> None:
    """Refuses in advance, since a library that runs out of memory ends the process."""
    fits = lambda: size <= 0.8 * free_memory()
    if size <= _ALWAYS_FITS or fits():
        return
    clear_caches()
    if not fits():
        raise TooLargeError(
            f"{what} is too large for memory: it needs {size / 2**30:.3g} GiB, and "
            f"{free_memory() / 2**30:.3g} GiB are free. Use a smaller or sparser problem, or an "
            "iterative solver such as jax.scipy.sparse.linalg.cg."
        )


def bytes_held(*things: Any) -> int:
    return sum(getattr(thing, "nbytes", 0) for thing in things)
