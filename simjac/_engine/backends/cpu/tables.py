"""The constants that travel with a call, so that the machine code is independent of them."""

from collections.abc import Hashable

import numpy as np

BLOCKS_AHEAD = 8  # how far a loop may look, to prefetch
_SAMPLED_VECTORS = 4096


class Records:
    """The tables of a loop, interleaved: one record holds their entries for one block of lanes.

    The processor foresees only a few streams of loads, and this way they are one.
    """

    def __init__(self, lanes: int, width: int) -> None:
        self._lanes, self._width = lanes, width
        self._fields: dict[Hashable, tuple[int, np.ndarray]] = {}
        self.size = 0

    def by_block(self, table: np.ndarray) -> np.ndarray:
        """A row for each block, the last of which overlaps the one before it."""
        whole = table[: self._lanes // self._width * self._width]
        rest = table[-self._width :] if self._lanes % self._width else table[:0]
        return (np.concatenate([whole, rest]) if len(rest) else whole).reshape(-1, self._width)

    def offset(self, table: np.ndarray) -> int:
        """Where the entries of `table` are in a record, in bytes."""
        if id(table) not in self._fields:
            self._fields[id(table)] = self._room(self._width, table.itemsize), table
        return self._fields[id(table)][0]

    def offset_of_flags(self, flags: np.ndarray) -> int:
        """Likewise, for one boolean in each block."""
        if (key := flags.tobytes()) not in self._fields:
            self._fields[key] = self._room(1, 1), flags[:, None]
        return self._fields[key][0]

    def _room(self, count: int, itemsize: int) -> int:
        start = self.size + -self.size % itemsize
        self.size = start + count * itemsize
        return start

    def pack(self) -> np.ndarray:
        """A row of bytes for each block, and BLOCKS_AHEAD rows of zeros."""
        blocks = -(-self._lanes // self._width)
        rows = np.zeros((blocks + BLOCKS_AHEAD, self.size + -self.size % 8), np.uint8)
        for start, table in self._fields.values():
            entries = np.ascontiguousarray(self.by_block(table) if table.ndim == 1 else table)
            field = np.dtype((np.void, entries[0].nbytes))
            rows[:blocks, start : start + field.itemsize].view(field)[:] = entries.view(field)
        return rows


def stride_of(table: np.ndarray) -> int | None:
    """The difference between successive entries, if it is the same throughout."""
    stride = int(table[1]) - int(table[0])
    if int(table[-1]) - int(table[0]) != stride * (len(table) - 1) or abs(stride) >= 2**31:
        return None
    return stride if (np.subtract(table[1:], table[:-1], dtype=np.int64) == stride).all() else None


def _vectors(table: np.ndarray, width: int) -> np.ndarray:
    """All of them, or an even sample."""
    vectors = table[: len(table) // width * width].reshape(-1, width)
    return vectors[:: 1 + len(vectors) // _SAMPLED_VECTORS // 2 * 2]


def share_with_step(table: np.ndarray, width: int, step: int) -> float:
    """Of vectors in which each index is `step` more than the one before."""
    vectors = _vectors(table, width)
    return float((vectors - vectors[:, :1] == step * np.arange(width)).all(axis=1).mean())


def is_contiguous(table: np.ndarray, width: int) -> bool:
    """Whether most vectors of this width hold consecutive indices, as on a periodic grid."""
    return share_with_step(table, width, 1) >= 3 / 4


def share_in_segments(table: np.ndarray, width: int, most: int) -> float:
    """Of vectors whose index changes fewer than `most` times, and at most once on average."""
    changes = np.count_nonzero(np.diff(_vectors(table, width)), axis=1)
    return float((changes < most).mean()) if changes.mean() < 1 else 0.0
