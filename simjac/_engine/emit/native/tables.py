"""The constants that travel with a call, so that the machine code is independent of them."""

from collections.abc import Hashable

import numpy as np

_ALIGNMENT = 16  # words: a cache line


class Words:
    """Arrays laid end to end as int32 words, which JAX passes unchanged in either precision."""

    def __init__(self) -> None:
        self._arrays: list[tuple[int, np.ndarray]] = []
        self._offsets: dict[Hashable, int] = {}
        self._size = 0

    def add(self, array: np.ndarray, key: Hashable = None) -> int:
        """The offset of `array` in words. Arrays with the same `key` are stored once."""
        if key is not None and key in self._offsets:
            return self._offsets[key]
        offset = self._size + -self._size % (_ALIGNMENT if array.size >= _ALIGNMENT else 2)
        self._arrays.append((offset, array))
        self._offsets[key] = offset
        self._size = offset + (array.nbytes + 3) // 4
        return offset

    def pack(self) -> np.ndarray:
        words = np.zeros(max(self._size, 1), np.int32)
        for offset, array in self._arrays:
            raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            words[offset:].view(np.uint8)[: raw.size] = raw
        return words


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
    for step in (1, 0):
        if 4 * np.count_nonzero(vectors[:, -1] - vectors[:, 0] != step * (width - 1)) <= len(
            vectors
        ):
            is_regular = (vectors - vectors[:, :1] == step * np.arange(width, dtype=np.int32)).all(
                1
            )
            if 4 * np.count_nonzero(~is_regular) <= len(vectors):
                return step
    return None
