"""The edges of the coarse graph: sums of sparse entries and dense blocks."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from simjac._engine.ir.nodes import Buffer, Node
from simjac._engine.passes.eliminate.labels import Algebra, Label


class Entry(NamedTuple):
    """In each lane, one entry at (rows + row, columns + column). A negative index drops it."""

    lanes: int
    rows: Node
    row: int
    columns: Node
    column: int
    label: Label


class Group(NamedTuple):
    """Entries that share their index nodes, by (row, column) offset. No kernel has run yet."""

    lanes: int
    rows: Node
    columns: Node
    cells: dict[tuple[int, int], Label]

    @property
    def is_static(self) -> bool:
        return self.rows.is_static and self.columns.is_static

    def transposed(self) -> "Group":
        cells = {(c, r): label for (r, c), label in self.cells.items()}
        return Group(self.lanes, self.columns, self.rows, cells)

    def kept(self) -> tuple[Any, np.ndarray, np.ndarray]:
        """Of a static group: which lanes are not dropped, and their row and column indices."""
        rows, columns = (np.broadcast_to(n.data, self.lanes) for n in (self.rows, self.columns))
        lanes = slice(None) if min(rows.min(), columns.min()) >= 0 else (rows >= 0) & (columns >= 0)
        return lanes, rows[lanes], columns[lanes]


class Dense(NamedTuple):
    """Every entry of some sorted rows and columns, in a buffer, by rows unless `by_columns`."""

    rows: np.ndarray
    columns: np.ndarray
    buffer: Buffer
    masked: bool = False
    by_columns: bool = False

    def transposed(self) -> "Dense":
        return Dense(self.columns, self.rows, self.buffer, self.masked, not self.by_columns)

    def view(self, flat: Any) -> Any:
        """At run time: the buffer as a matrix."""
        if self.by_columns:
            return flat.reshape(len(self.columns), len(self.rows)).T
        return flat.reshape(len(self.rows), len(self.columns))


@dataclass(eq=False)
class Matrix:
    shape: tuple[int, int]
    groups: list[Group] = field(default_factory=list)
    dense: list[Dense] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.groups or self.dense)

    @cached_property
    def T(self) -> "Matrix":
        flipped = Matrix(
            self.shape[::-1],
            [group.transposed() for group in self.groups],
            [block.transposed() for block in self.dense],
        )
        flipped.__dict__["T"] = self
        return flipped

    @property
    def is_static(self) -> bool:
        return all(group.is_static for group in self.groups)

    @cached_property
    def row_counts(self) -> np.ndarray:
        """Entries in each row, repeats included; traced rows are spread evenly."""
        counts = np.zeros(self.shape[0])
        for group in self.groups:
            if not group.rows.is_static:
                counts += group.lanes * len(group.cells) / len(counts)
                continue
            rows = (
                group.kept()[1]
                if group.is_static
                else np.broadcast_to(group.rows.data, group.lanes)
            )
            tally = np.bincount(rows[rows >= 0])
            for row, times in zip(*np.unique([r for r, _ in group.cells], return_counts=True)):
                counts[row : row + len(tally)] += times * tally
        for block in self.dense:
            counts[block.rows] += len(block.columns)
        return counts


def collect(
    algebra: Algebra, shape: tuple[int, int], entries: Iterable[Entry], start: Iterable[Group] = ()
) -> Matrix:
    """Groups entries, adding those at one place and dropping the lanes that constants rule out.

    They are added to the groups in `start`, whose places differ.
    """
    groups = {group[:3]: group._replace(cells=dict(group.cells)) for group in start}
    for lanes, rows, row, columns, column, label in entries:
        alive = algebra.support(label)
        if alive is not None and not alive.any():
            continue
        if alive is not None and rows.is_static:
            rows, shift = algebra.nodes.positions(np.where(alive, rows.data, -1))
            columns, more = (columns, 0)
            if columns.is_static:
                columns, more = algebra.nodes.positions(np.where(alive, columns.data, -1))
            row, column = row + shift, column + more
            if label.mask and label.mask.op == "table":
                label = label._replace(mask=None)
        if any(index.op == "const" and index.data < 0 for index in (rows, columns)):
            continue
        cells = groups.setdefault((lanes, rows, columns), Group(lanes, rows, columns, {})).cells
        total = algebra.add(cells.pop((row, column)), label) if (row, column) in cells else label
        if total is not None:
            cells[row, column] = total
    alive_groups = [g for g in groups.values() if g.cells and (not g.is_static or len(g.kept()[1]))]
    return Matrix(shape, alive_groups)


def add(algebra: Algebra, a: Matrix, b: Matrix) -> Matrix:
    if not a or not b:
        return a or b
    # A sum of many matrices would take quadratic time if each collected all of `a` again.
    start = a.groups if len({group[:3] for group in a.groups}) == len(a.groups) else []
    entries = (
        Entry(group.lanes, group.rows, row, group.columns, column, label)
        for group in a.groups[len(start) :] + b.groups
        for (row, column), label in group.cells.items()
    )
    return Matrix(a.shape, collect(algebra, a.shape, entries, start).groups, a.dense + b.dense)


def identity(algebra: Algebra, size: int, columns: int | None = None, start: int = 0) -> Matrix:
    """Ones at (i, start + i)."""
    index = algebra.nodes.iota(size)
    return Matrix((size, columns or size), [Group(size, index, index, {(0, start): Label(1.0)})])
