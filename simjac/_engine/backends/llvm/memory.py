"""Values as they lie in memory, and the constants that travel with a call."""

import numpy as np

from simjac._engine.backends.llvm.ir import Value

_ALIGNMENT = 16  # words: a cache line


class Words:
    """Arrays laid end to end as int32 words, which JAX passes unchanged in either precision."""

    def __init__(self) -> None:
        self._arrays: list[tuple[int, np.ndarray]] = []
        self._size = 0

    def add(self, array: np.ndarray) -> int:
        """The offset of `array` in words. It is read only by `pack`, so may change until then."""
        offset = self._size + -self._size % (_ALIGNMENT if array.size >= _ALIGNMENT else 2)
        self._arrays.append((offset, array))
        self._size = offset + (array.nbytes + 3) // 4
        return offset

    def pack(self) -> np.ndarray:
        words = np.zeros(max(self._size, 1), np.int32)
        for offset, array in self._arrays:
            raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            words[offset:].view(np.uint8)[: raw.size] = raw
        return words


def words(pointer: Value, count: int) -> list[Value]:
    return [pointer.at(k, "i32").load("i32").long() for k in range(count)]


def clamp(position: Value, size: Value | int) -> Value:
    return position.intrinsic("smax", 0).intrinsic("smin", size - 1)


def plus(a: Value, b: Value) -> Value:
    """Addition of stored values, which for booleans is `or`."""
    return a | b if a.scalar == "i8" else a + b


def summed_as(scalar: str) -> str:
    """A long sum would lose digits in single precision."""
    return "double" if scalar == "float" else scalar


def from_memory(vector: Value) -> Value:
    return vector.compare("ne", 0) if vector.scalar == "i8" else vector


def to_memory(vector: Value) -> Value:
    return vector.cast("zext", "i8") if vector.scalar == "i1" else vector
