"""The sorted, unique pattern of entries with constant indices, found block by block."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simjac._engine.ir.nodes import INDEX
from simjac._engine.passes.join.matrix import Group

Cell = tuple[int, int]


class Placement(NamedTuple):
    """For one block of one group's cells: the pattern's block in each lane that is kept."""

    group: Group
    corner: tuple[int, int]
    lanes: slice | np.ndarray
    blocks: np.ndarray

    def by_lane(self, values: np.ndarray, dropped: int) -> np.ndarray:
        """Values for the lanes that are kept, spread over all lanes."""
        if isinstance(self.lanes, slice):
            return values
        spread = np.full(self.group.lanes, dropped, values.dtype)
        spread[self.lanes] = values
        return spread


@dataclass(frozen=True, eq=False)
class Pattern:
    """Full blocks of one size, sorted by row and then column; `rows` and `columns` count blocks."""

    height: int
    width: int
    rows: np.ndarray
    columns: np.ndarray

    @property
    def size(self) -> int:
        return len(self.rows) * self.height * self.width

    @property
    def cells(self) -> list[Cell]:
        return list(itertools.product(range(self.height), range(self.width)))

    @cached_property
    def by_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """With entries sorted by row: where each block starts, and the step to its next row."""
        first = np.flatnonzero(np.diff(self.rows, prepend=-1))
        lengths = np.diff(first, append=len(self.rows))
        first, lengths = np.repeat(first, lengths), np.repeat(lengths, lengths)
        starts = (first * self.height + np.arange(len(first)) - first) * self.width
        return starts.astype(INDEX), (lengths * self.width).astype(INDEX)

    def sorted_indices(self) -> np.ndarray:
        starts, steps = self.by_rows
        runs = np.empty((self.size // self.width, self.width, 2), INDEX)
        columns = (self.columns * self.width)[:, None] + np.arange(self.width, dtype=INDEX)
        for row in range(self.height):
            at = (starts + row * steps) // self.width
            runs[at, :, 0] = (self.rows * self.height + row)[:, None]
            runs[at, :, 1] = columns
        return runs.reshape(-1, 2)


def _block_width(groups: Sequence[Group]) -> int:
    """The widest aligned runs of columns that every row of every group is made of."""
    width = 0
    for group in groups:
        for row, column in group.cells:
            if (row, column - 1) not in group.cells:
                width = math.gcd(width, column)
            if (row, column + 1) not in group.cells:
                width = math.gcd(width, column + 1)
    for group in groups:
        if width > 1:
            columns = group.kept()[2]
            while (stray := np.flatnonzero(columns % width)).size:
                width = math.gcd(width, int(columns[stray[0]]))
    return width


def find(groups: Sequence[Group], columns: int) -> tuple[Pattern, list[Placement]]:
    width, height = _block_width(groups), _block_width([group.transposed() for group in groups])
    across = columns // width + 1
    corners, keys = [], []
    for group in groups:
        lanes, row_index, column_index = group.kept()
        base = row_index.astype(np.int64) // height * across + column_index // width
        for row, column in sorted(group.cells):
            if row % height == 0 and column % width == 0:
                corners.append((group, (row, column), lanes))
                keys.append(base + (row // height * across + column // width))
    ends = list(itertools.accumulate(map(len, keys)))
    every = np.concatenate(keys)
    del keys
    # The keys come in long sorted runs, which a stable sort merges quickly.
    order = np.argsort(every, kind="stable")
    every = every[order]
    is_new = np.diff(every, prepend=-1) != 0
    blocks = np.empty(len(every), INDEX)
    blocks[order] = np.cumsum(is_new, dtype=INDEX) - 1
    block_rows, block_columns = np.divmod(every[is_new], across)
    pattern = Pattern(height, width, block_rows.astype(INDEX), block_columns.astype(INDEX))
    return pattern, [Placement(*at, own) for at, own in zip(corners, np.split(blocks, ends[:-1]))]
