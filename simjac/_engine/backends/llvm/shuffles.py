"""Turns vectors that hold columns into vectors that hold rows, in registers."""

from collections.abc import Iterator, Sequence

from simjac._engine.backends.llvm.ir import Value


def transpose(vectors: Sequence[Value]) -> list[Value]:
    """Transposes each square block of n vectors, where n is a power of 2 that divides their width.

    Given n columns, result j holds the rows of lanes j, j + n, j + 2n and so on; and the reverse.
    """
    result, width, step = list(vectors), vectors[0].width, 1
    while step < len(result):
        low = [width + k - step if k & step else k for k in range(width)]
        high = [k + step for k in low]
        for j in range(len(result)):
            if not j & step:
                a, b = result[j], result[j + step]
                result[j], result[j + step] = a.shuffle(b, low), a.shuffle(b, high)
        step *= 2
    return result


def interleave(columns: Sequence[Value]) -> list[Value]:
    """The rows of all lanes, end to end, in as many vectors as there are columns."""
    result, width, size = list(columns), columns[0].width, 1
    while size < width:
        # Each group of `size` lanes has its rows in the same place of every vector. Join pairs.
        parts = [(vector, half * size) for half in (0, 1) for vector in result]
        result = [
            a.shuffle(b, [
                start + group + k
                for group in range(0, width, 2 * size)
                for start in (low, width + high)
                for k in range(size)
            ])
            for (a, low), (b, high) in zip(parts[::2], parts[1::2])
        ]  # fmt: skip
        size *= 2
    return result


def pieces(count: int, width: int) -> Iterator[tuple[int, int]]:
    """Cuts `count` columns into (first, number) that `transpose` accepts at this width."""
    first = 0
    while first < count:
        number = min(width, 1 << (count - first).bit_length() - 1)
        yield first, number
        first += number
