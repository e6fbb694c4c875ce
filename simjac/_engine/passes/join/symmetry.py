"""Halves the products in a matrix that is known to be symmetric.

An energy with two stages has a term J^T D J, which has a lane for every pair of entries in a row of
J. Only the lanes on and above the diagonal are kept, and the others are their transposes.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.nodes import INDEX
from simjac._engine.passes.eliminate.labels import Algebra
from simjac._engine.passes.join.matrix import Entry, Group, Matrix, collect


def from_upper_triangle(algebra: Algebra, matrix: Matrix) -> Matrix:
    """The groups that lack a transpose add up to something symmetric, so all or none are halved."""
    if matrix.dense or not matrix.is_static:
        return matrix
    cells = {group[:3]: group.cells for group in matrix.groups}
    is_paired = lambda group: cells.get((flipped := group.transposed())[:3]) == flipped.cells
    lone = [group for group in matrix.groups if not is_paired(group)]
    loops = Counter(group.lanes for group in matrix.groups)
    saved, sides = 0, []
    for group in lone:
        # Groups with the same lanes share arithmetic, which halving one of them would repeat.
        side = _sides(group) if loops[group.lanes] == 1 else None
        if side is None or np.count_nonzero(side == 1) != np.count_nonzero(side == -1):
            return matrix
        saved += len(group.cells) * int(np.count_nonzero(side == -1))
        sides.append(side)
    if saved < tuning.MIN_MIRRORED_ENTRIES or len(cells) < len(matrix.groups):
        return matrix
    entries = (e for group, side in zip(lone, sides) for e in _mirrored(algebra, group, side))
    halved = collect(algebra, matrix.shape, entries).groups
    return Matrix(matrix.shape, [*filter(is_paired, matrix.groups), *halved])


def _sides(group: Group) -> np.ndarray | None:
    """1, 0 or -1 for each lane, if it is a square block above, on or below the diagonal."""
    (top, bottom), (left, right) = ((min(own), max(own)) for own in zip(*group.cells))
    kept, rows, columns = group.kept()
    apart = columns + left - (rows + top)
    size = max(bottom - top, right - left) + 1
    # A single entry costs less to compute again than to mirror.
    is_block = len(group.cells) == size * size > 1 and isinstance(kept, slice)
    return np.sign(apart) if is_block and not ((apart != 0) & (abs(apart) < size)).any() else None


def _mirrored(algebra: Algebra, group: Group, sides: np.ndarray) -> Iterator[Entry]:
    nodes, (top, left) = algebra.nodes, min(group.cells)
    for side in (1, 0):
        chosen = np.flatnonzero(sides == side).astype(INDEX)
        if not len(chosen):
            continue
        lane = nodes.table(chosen)
        rows, row = nodes.split_offset(nodes.remap(group.rows, lane))
        columns, column = nodes.split_offset(nodes.remap(group.columns, lane))
        for (r, c), label in group.cells.items():
            above = side or (c - left) - (r - top)
            if above >= 0 and (moved := algebra.remap(label, lane)):
                yield Entry(len(chosen), rows, row + r, columns, column + c, moved)
                if above:
                    yield Entry(len(chosen), columns, column + c, rows, row + r, moved)
