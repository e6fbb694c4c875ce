"""The constants that travel with a call, so that the machine code is independent of them."""

import numpy as np

BLOCKS_AHEAD = 8  # how far a loop may look, to prefetch


class Records:
    """The tables of a loop, interleaved: one record holds their entries for one block of lanes.

    The processor foresees only a few streams of loads, and this way they are one.
    """

    def __init__(self, lanes: int, width: int) -> None:
        self._lanes, self._width = lanes, width
        self._fields: dict[int, tuple[int, np.ndarray]] = {}
        self.size = 0

    def offset(self, table: np.ndarray) -> int:
        """Where the entries of `table` are in a record, in bytes."""
        if id(table) not in self._fields:
            start = self.size + -self.size % table.itemsize
            self._fields[id(table)] = start, table
            self.size = start + self._width * table.itemsize
        return self._fields[id(table)][0]

    def pack(self) -> np.ndarray:
        """A row of bytes for each block, the last of which overlaps the one before it, and
        BLOCKS_AHEAD rows of zeros."""
        whole, blocks = self._lanes // self._width, -(-self._lanes // self._width)
        rows = np.zeros((blocks + BLOCKS_AHEAD, self.size + -self.size % 8), np.uint8)
        for start, table in self._fields.values():
            field = np.dtype((np.void, self._width * table.itemsize))
            column = rows[:, start : start + field.itemsize].view(field)[:, 0]
            column[:whole] = table[: whole * self._width].view(field)
            column[blocks - 1 : blocks] = table[-self._width :].view(field)
        return rows


def stride_of(table: np.ndarray) -> int | None:
    """The difference between successive entries, if it is the same throughout."""
    stride = int(table[1]) - int(table[0])
    if int(table[-1]) - int(table[0]) != stride * (len(table) - 1) or abs(stride) >= 2**31:
        return None
    return stride if (np.subtract(table[1:], table[:-1], dtype=np.int64) == stride).all() else None


def usual_step(table: np.ndarray, width: int) -> int | None:
    """1 if most vectors of this width hold consecutive indices, as on a periodic grid; 0 if most
    hold one index, as in a sum over a long axis; and otherwise None."""
    vectors = table[: len(table) // width * width].reshape(-1, width)
    for step, share in ((1, 1 / 4), (0, 1 / 8)):
        most = share * len(vectors)
        if np.count_nonzero(vectors[:, -1] - vectors[:, 0] != step * (width - 1)) <= most:
            strays = vectors - vectors[:, :1] != step * np.arange(width, dtype=np.int32)
            if np.count_nonzero(strays.any(axis=1)) <= most:
                return step
    return None
