"""Puts the entries of a matrix into buffers."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from simjac._engine import limits, tuning
from simjac._engine.ir.nodes import DROP, INDEX, LEAVES, Buffer, Node
from simjac._engine.ir.program import Program, Term
from simjac._engine.passes.eliminate.labels import Algebra, Label
from simjac._engine.passes.join import pattern as patterns
from simjac._engine.passes.join.matrix import Group, Matrix
from simjac._engine.passes.join.pattern import Pattern, Placement

SPARSE_BYTES = 40  # for each entry: its value, its indices, and the tables that place it


class Stored(NamedTuple):
    """The static entries of a matrix, summed, one block after another."""

    pattern: Pattern
    buffer: Buffer
    masked: bool
    by_columns: bool = False

    def transposed(self) -> "Stored":
        own = self.pattern
        flipped = Pattern(own.width, own.height, own.columns, own.rows)
        return Stored(flipped, self.buffer, self.masked, not self.by_columns)

    @property
    def steps(self) -> tuple[int, int]:
        """From one row of a block to the next, and from one column."""
        return (1, self.pattern.height) if self.by_columns else (self.pattern.width, 1)

    def tiles(self, height: int, width: int) -> list[np.ndarray]:
        """The row, column and position in the buffer of each smaller block's corner."""
        whole = self.pattern
        down = np.arange(0, whole.height, height, dtype=INDEX)[:, None]
        across = np.arange(0, whole.width, width, dtype=INDEX)
        starts = np.arange(len(whole.rows), dtype=INDEX) * (whole.height * whole.width)
        corners = np.broadcast_arrays(
            (whole.rows * whole.height)[:, None, None] + down,
            (whole.columns * whole.width)[:, None, None] + across,
            starts[:, None, None] + down * self.steps[0] + across * self.steps[1],
        )
        return [corner.reshape(-1) for corner in corners]


def has_masks(groups: Sequence[Group]) -> bool:
    return any(label.mask for group in groups for label in group.cells.values())


class Storage:
    """It keeps count of what has been planned, and calls `watch` before anything large is.

    Attributes:
        is_sparse: whether the result is.
        keeps_masks: whether the gaps in a dense block are masked, as they must be if any edge is.
        time: roughly the nanoseconds that the planned products take to run.
        table_bytes: of their index tables, which stay in memory for as long as the plan does.
        culprit: finds the operation that fills the matrix in, if there is one.
    """

    def __init__(self, program: Program, algebra: Algebra, is_sparse: bool = True) -> None:
        self.program, self.algebra, self.nodes = program, algebra, program.nodes
        self.is_sparse = is_sparse
        self._stored: dict[Matrix, Stored | None] = {}
        self._traced: dict[Matrix, list[Group]] = {}
        self.keeps_masks, self.time, self.table_bytes = False, 0.0, 0
        self._first_stage = len(program.stages)
        self.watch: Callable[[], None] | None = None
        self.culprit: Callable[[], str] = str

    def remedy(self) -> str:
        advice = "use jax.jvp or jax.vjp for products with it"
        if not (culprit := self.culprit()):
            return f"Differentiate the function in pieces, {advice}"
        return f"The derivative fills in at {culprit}. Keep that out of the function, {advice}"

    def check(
        self, entries: int, bytes_each: int = SPARSE_BYTES, what: str = "A matrix in the derivative"
    ) -> None:
        """An entry of more bytes than a float has tables."""
        limits.check(what, entries, bytes_each, self.program.memory_limit, self.remedy)
        if bytes_each > 8:
            self.table_bytes += entries * bytes_each
            self.spend(entries * bytes_each * tuning.TABLE_BYTE_TIME)
        else:
            self.spend(entries * tuning.DENSE_ENTRY_TIME)

    def spend(self, time: float) -> None:
        is_long = len(self.program.stages) > self._first_stage + tuning.MANY_STAGES
        self.time += time + is_long * tuning.COMPILING_TIME
        if watch := self.watch:
            self.watch = None  # it may spend too
            watch()
            self.watch = watch

    def placed(
        self,
        placement: Placement,
        positions: np.ndarray,
        cells: Sequence[tuple[int, int]],
        value: Callable[[Label], Node],
    ) -> list[Term]:
        """Terms that put `cells` of a block at consecutive places from `positions`."""
        group, (row, column) = placement.group, placement.corner
        index, offset = self.nodes.positions(placement.by_lane(positions, -1))
        labels = [group.cells[row + r, column + c] for r, c in cells]
        return [Term(index, offset + i, value(x), group.lanes) for i, x in enumerate(labels)]

    def static(self, matrix: Matrix) -> Stored | None:
        """The groups with constant indices, stored."""
        if matrix not in self._stored:
            groups = [group for group in matrix.groups if group.is_static]
            stored = self._store(groups, matrix.shape[1]) if groups else None
            self._stored[matrix], self._stored[matrix.T] = stored, stored and stored.transposed()
        return self._stored[matrix]

    def _store(self, groups: Sequence[Group], columns: int) -> Stored:
        pattern, placements = patterns.find(groups, columns)
        self.check(pattern.size)
        masked = has_masks(groups)
        value = self.algebra.encode if masked else self.algebra.value
        cells = pattern.cells
        terms = [t for p in placements for t in self.placed(p, p.blocks * len(cells), cells, value)]
        buffer = self.program.add_sum(
            pattern.size, self.algebra.dtype, terms, -0.0 if masked else 0.0
        )
        return Stored(pattern, buffer, masked)

    def as_group(self, stored: Stored, height: int, width: int) -> Group:
        """Loads, with a lane for each block of a size that divides the stored one."""
        (rows, row), (columns, column), (at, offset) = map(
            self.nodes.positions, stored.tiles(height, width)
        )
        cells = {}
        for r, c in itertools.product(range(height), range(width)):
            place = offset + r * stored.steps[0] + c * stored.steps[1]
            load = self.nodes.load(stored.buffer, at, place)
            if label := self.algebra.decode(load, stored.masked):
                cells[row + r, column + c] = label
        return Group(stored.pattern.size // (height * width), rows, columns, cells)

    def traced(self, matrix: Matrix) -> list[Group]:
        """The groups with traced indices, their values stored unless they are loads already."""
        if matrix not in self._traced:
            groups = [self._loaded(group) for group in matrix.groups if not group.is_static]
            self._traced[matrix], self._traced[matrix.T] = groups, [g.transposed() for g in groups]
        return self._traced[matrix]

    def _loaded(self, group: Group) -> Group:
        if all(not x.mask and (not x.node or x.node.op in LEAVES) for x in group.cells.values()):
            return group
        masked = has_masks([group])
        buffer = self.listed([group], masked)
        index = self._lane_starts(group, 1)
        labels = [self.nodes.load(buffer, index, i) for i in range(len(group.cells))]
        decoded = zip(sorted(group.cells), (self.algebra.decode(x, masked) for x in labels))
        return group._replace(cells={cell: label for cell, label in decoded if label})

    def _lane_starts(self, group: Group, per_cell: int) -> Node:
        return self.nodes.table(np.arange(group.lanes, dtype=INDEX) * (len(group.cells) * per_cell))

    def _is_kept(self, group: Group) -> Node | None:
        masks = [m for m in map(self.algebra.in_range, (group.rows, group.columns)) if m]
        return self.nodes.apply("and", masks[0], masks[-1]) if masks else None

    def listed_terms(
        self, groups: Sequence[Group], start: int, value: Callable[[Label], Node]
    ) -> list[Term]:
        """Every cell of every lane in turn, from position `start`; zero where it is dropped."""
        terms = []
        for group in groups:
            index, kept = self._lane_starts(group, 1), self._is_kept(group)
            for i, cell in enumerate(sorted(group.cells)):
                if label := self.algebra.restrict(group.cells[cell], kept):
                    terms.append(Term(index, start + i, value(label), group.lanes))
            start += group.lanes * len(group.cells)
        return terms

    def listed(self, groups: Sequence[Group], masked: bool) -> Buffer:
        self.check(count(groups))
        terms = self.listed_terms(groups, 0, self.algebra.encode if masked else self.algebra.value)
        return self.program.add_sum(
            count(groups), self.algebra.dtype, terms, -0.0 if masked else 0.0
        )

    def listed_indices(self, groups: Sequence[Group], shape: tuple[int, int]) -> Buffer:
        """(row, column) for each of `listed`; a dropped entry has `shape`, out of range in both."""
        self.check(2 * count(groups), SPARSE_BYTES // 2)
        terms, start, const = [], 0, lambda value: self.nodes.const(value, INDEX)
        for group in groups:
            index, kept = self._lane_starts(group, 2), self._is_kept(group)
            for cell in sorted(group.cells):
                for base, offset, outside in zip((group.rows, group.columns), cell, shape):
                    at = self.nodes.apply("add", base, const(offset))
                    at = self.nodes.apply("select", kept, at, const(outside)) if kept else at
                    terms.append(Term(index, start, at, group.lanes))
                    start += 1
            start += 2 * (group.lanes - 1) * len(group.cells)
        return self.program.add_sum(start, INDEX, terms, apart=True)

    def row_major_terms(
        self, groups: Sequence[Group], columns: int, value: Callable[[Label], Node]
    ) -> list[Term]:
        """The entries, at their places in a dense matrix with this many columns."""
        terms, apply = [], self.nodes.apply
        for group in groups:
            scaled = apply("mul", group.rows, self.nodes.const(columns, INDEX))
            index = apply("add", scaled, group.columns)
            if kept := self._is_kept(group):
                index = apply("select", kept, index, self.nodes.const(DROP, INDEX))
            for (row, column), label in sorted(group.cells.items()):
                terms.append(Term(index, row * columns + column, value(label), group.lanes))
        return terms


def count(groups: Sequence[Group]) -> int:
    return sum(group.lanes * len(group.cells) for group in groups)
