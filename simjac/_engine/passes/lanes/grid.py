"""An array as a (node, lane) pair for each element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


def shrink(array: np.ndarray) -> np.ndarray:
    """A view with length 1 along every axis that is only broadcast."""
    return array[(*(slice(None) if step else slice(1) for step in array.strides), ...)]


def compress(array: np.ndarray) -> np.ndarray:
    """Has length 1 along every axis on which the entries do not vary."""
    array = shrink(array)
    bits = array.view(f"u{array.itemsize}")
    for axis, length in enumerate(array.shape if array.size else ()):
        if length > 1 and bits.flat[0] == bits[(0,) * axis + (-1,) + (0,) * (bits.ndim - axis - 1)]:
            first = (slice(None),) * axis + (slice(1),)
            if (bits == bits[first]).all():
                array, bits = array[first], bits[first]
    return array


@dataclass(frozen=True, eq=False)
class Grid:
    """Element i is lane `lanes[i]` of the node whose serial is `serials[i]`.

    Both arrays are compressed, so the axes along which `serials` is long are the unrolled ones.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    serials: np.ndarray
    lanes: np.ndarray

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def unrolled_axes(self) -> list[int]:
        return [axis for axis, length in enumerate(self.serials.shape) if length > 1]


def move(fun: Callable[..., Sequence[Any]], grids: Sequence[Grid]) -> list[Grid]:
    """Applies a NumPy function that only moves elements, by applying it to the pairs."""
    serials = fun(*[np.broadcast_to(grid.serials, grid.shape) for grid in grids])
    lanes = fun(*[np.broadcast_to(grid.lanes, grid.shape) for grid in grids])
    return [
        Grid(np.shape(s), grids[0].dtype, compress(np.asarray(s)), compress(np.asarray(at)))
        for s, at in zip(serials, lanes)
    ]


def rearranged(grid: Grid, fun: Callable[[np.ndarray], Any]) -> Grid:
    return move(lambda array: [fun(array)], [grid])[0]


def broadcast(grid: Grid, shape: Sequence[int]) -> Grid:
    if grid.shape == tuple(shape):
        return grid
    return rearranged(grid, lambda array: np.broadcast_to(array, shape))
