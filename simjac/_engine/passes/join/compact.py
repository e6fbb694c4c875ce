"""Sums the blocks that several lanes add to in compact buffers, and only then places them.

In the sorted result the rows of a block lie apart, and each side of a symmetric matrix has its own
copy. A compact buffer holds a block in one piece, and one triangle only, so a lane makes a few wide
additions where it would make many narrow ones. If only the diagonal is shared, as with pair forces,
the buffer is small enough for each thread to have its own.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from simjac._engine import tuning
from simjac._engine.ir.nodes import INDEX
from simjac._engine.passes.eliminate.labels import Label
from simjac._engine.passes.join.matrix import Group
from simjac._engine.passes.join.pattern import Cell, Pattern, Placement
from simjac._engine.passes.join.storage import Storage


class _Part(NamedTuple):
    """A placement, and the blocks of its transpose if it stands for that too."""

    placement: Placement
    mirror: np.ndarray | None = None

    @property
    def blocks(self) -> np.ndarray:
        """Of a block and its mirror image, the one above the diagonal."""
        own = self.placement.blocks
        return own if self.mirror is None else np.minimum(own, self.mirror)


class _Family:
    """Parts whose `cells` are summed in one buffer, which has a slot for each of `blocks`."""

    def __init__(self, parts: list[_Part], cells: list[Cell]) -> None:
        self.parts, self.cells = parts, cells
        self.blocks = np.flatnonzero(_writes([part.blocks for part in parts]))
        self.cost = _moves(len(cells)) * sum(len(part.placement.blocks) for part in parts)
        self.is_mirrored = parts[0].mirror is not None


def summed_first(
    storage: Storage, pattern: Pattern, placements: list[Placement]
) -> tuple[list[Placement], list[Placement]]:
    """The placements to write as they are, and those that replace the others.

    No block is in both lists. The second is empty if nothing would be gained.
    """
    by_rows = pattern.height * _moves(pattern.width)
    cost = lambda own: by_rows * sum(len(placement.blocks) for placement in own)
    writes = _writes([placement.blocks for placement in placements])
    direct: list[Placement] = []
    shared: list[Placement] = []
    for placement in placements:
        (shared if writes[placement.blocks].max() > 1 else direct).append(placement)
    if cost(shared) <= tuning.KERNEL_COST:
        return placements, []
    if sum(len(placement.blocks) for placement in direct) >= (1 - tuning.FEW_SHARED_BLOCKS) * len(
        writes
    ):
        families = _families(pattern, shared)
    else:
        direct, families = [], _families(pattern, placements)
        added = sum(family.cost for family in families)
        if added + tuning.BLOCK_COPY_COST * by_rows * len(writes) + tuning.KERNEL_COST >= cost(
            placements
        ):
            return placements, []
        if (ranks := _row_ranks(pattern)) is not None:
            for own in families:
                own.blocks = own.blocks[np.argsort(ranks[pattern.rows[own.blocks]], kind="stable")]
    return direct, [placement for family in families for placement in _summed(storage, family)]


def _row_ranks(pattern: Pattern) -> np.ndarray | None:
    """Numbers for the rows that are near for neighbours, if their own are much worse.

    With the slots in that order, a lane adds to a short stretch, and threads can share the work.
    """
    rows, columns = pattern.rows, pattern.columns
    height, width = int(rows[-1]) + 1, int(columns.max()) + 1
    if (before := np.median(np.abs(rows / height - columns / width))) < tuning.FAR_FROM_DIAGONAL:
        return None
    from scipy.sparse.csgraph import reverse_cuthill_mckee  # slow to import

    entries = np.ones(len(rows), bool), (rows, height + columns)
    graph = scipy.sparse.csr_array(entries, shape=(height + width,) * 2)
    ranks = np.argsort(reverse_cuthill_mckee(graph))
    after = np.median(np.abs(ranks[rows] - ranks[height + columns])) / len(ranks)
    return ranks[:height] if after < before / 3 else None


def _writes(blocks: Sequence[np.ndarray]) -> np.ndarray:
    return np.bincount(np.concatenate(blocks))


def _moves(entries: int) -> int:
    return entries // tuning.SHORT_VECTOR + (entries % tuning.SHORT_VECTOR).bit_count()


def _families(pattern: Pattern, placements: Sequence[Placement]) -> list[_Family]:
    """Symmetry is never assumed: the transpose of every placement must be there, node for node."""
    cells = pattern.cells

    def key(placement: Placement, flip: bool) -> Hashable:
        (lanes, rows, columns, labels), (top, left) = placement.group, placement.corner
        sides = (rows, top), (columns, left)
        places = sorted(cells, key=lambda cell: cell[::-1]) if flip else cells
        return lanes, sides[flip], sides[not flip], *(labels[top + r, left + c] for r, c in places)

    numbers = {key(placement, False): k for k, placement in enumerate(placements)}
    mirrors = [numbers.get(key(placement, True), -1) for placement in placements]
    if pattern.height != pattern.width or sorted(mirrors) != list(range(len(placements))):
        return [_Family([_Part(placement) for placement in placements], cells)]
    pairs = list(enumerate(mirrors))
    across = [_Part(placements[k], placements[mirror].blocks) for k, mirror in pairs if k < mirror]
    diagonal = [_Part(placements[k]) for k, mirror in pairs if k == mirror]
    triangle = [(r, c) for r, c in cells if r <= c]
    return [_Family(*own) for own in ((across, cells), (diagonal, triangle)) if own[0]]


def _summed(storage: Storage, family: _Family) -> list[Placement]:
    """Adds the family up, and returns placements that load the sums."""
    nodes, algebra, cells, blocks = storage.nodes, storage.algebra, family.cells, family.blocks
    slots = np.empty(blocks.max() + 1, INDEX)
    slots[blocks] = np.arange(len(blocks))
    mirrors, terms = np.empty_like(blocks), []
    for part in family.parts:
        placement, at = part.placement, slots[part.blocks]
        own = storage.placed(placement, at * len(cells), cells, algebra.value)
        if part.mirror is not None:
            mirrors[at] = np.maximum(placement.blocks, part.mirror)
            is_below = nodes.table(placement.by_lane(placement.blocks > part.mirror, False))
            values = {cell: term.value for cell, term in zip(cells, own)}
            own = [
                term._replace(value=nodes.apply("select", is_below, values[c, r], term.value))
                for (r, c), term in zip(cells, own)
            ]
        terms += own
    buffer = storage.program.add_sum(len(blocks) * len(cells), algebra.dtype, terms)
    index = nodes.table(np.arange(len(blocks), dtype=INDEX) * len(cells))
    labels = {cell: Label(1.0, nodes.load(buffer, index, k)) for k, cell in enumerate(cells)}
    stored = Group(len(blocks), index, index, labels)
    # A triangle is completed from its transpose.
    whole = stored._replace(cells=stored.transposed().cells | labels)
    found = [Placement(whole, (0, 0), slice(None), blocks)]
    if family.is_mirrored:
        found.append(Placement(stored.transposed(), (0, 0), slice(None), mirrors))
    return found
