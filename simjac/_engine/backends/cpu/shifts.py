"""Moves the zeros that a store adds in masked lanes, so that it writes whole vectors.

The taps of a padded stencil then differ only in their offsets, and are added as one.
"""

import itertools
from collections import defaultdict

import numpy as np

from simjac._engine.backends.cpu import gaps
from simjac._engine.backends.cpu.tables import is_contiguous
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import INDEX, Buffer, Node

_LEAST_VECTORS = 4
_MOST_TRIED = 8  # indices of one output, that a store may share


class _Family:
    """Stores with one index, each at an offset of its own. It is known where any is live."""

    def __init__(self, stores: list[Store], is_live: np.ndarray) -> None:
        self.stores, self._is_known = list(stores), is_live
        self._table = stores[0].index.data.astype(np.int64)

    def take(self, stores: list[Store], is_live: np.ndarray) -> bool:
        table, both = stores[0].index.data, is_live & self._is_known
        shifts = table[both] - self._table[both]
        if 2 * len(shifts) < np.count_nonzero(is_live) or (shifts != shifts[0]).any():
            return False
        self._table[is_live] = table[is_live] - shifts[0]
        self._is_known = self._is_known | is_live
        self.stores += [store._replace(offset=store.offset + int(shifts[0])) for store in stores]
        return True

    def moved(self, width: int, serial: int) -> list[Store]:
        """No stores, if its vectors would mostly stay in pieces."""
        least, size = int(self._table.min()), self.stores[0].buffer.size
        table = gaps.filled(self._table - least, self._is_known, width, 0, size - 1)
        if table.max() >= size or not is_contiguous(table, width):
            return []
        index = Node("table", (), INDEX, len(table), table.astype(INDEX), serial, False, False)
        return [store._replace(index=index, offset=store.offset + least) for store in self.stores]


def _families(groups: list[tuple[list[Store], np.ndarray]]) -> list[_Family]:
    found = list[_Family]()
    for stores, is_live in sorted(groups, key=lambda group: -np.count_nonzero(group[1])):
        if not any(family.take(stores, is_live) for family in found[:_MOST_TRIED]):
            found.append(_Family(stores, is_live))
    return found


def with_whole_stores(kernel: Kernel, loop: Loop, width: int) -> Loop:
    if loop.lanes < _LEAST_VECTORS * width:
        return loop
    places, groups = loop.by_place(), defaultdict[Buffer, list](list)
    for (buffer, index), stores in places.items():
        if index.op == "table" and buffer not in kernel.bases and index.data.min() >= 0:
            if np.any(is_live := kernel.live_lanes(stores)):
                groups[buffer].append((stores, np.broadcast_to(is_live, loop.lanes)))
    masked = (own for own in groups.values() if not all(is_live.all() for _, is_live in own))
    moved = list[Store]()
    # A negative serial is no other node's.
    for serial, family in enumerate(itertools.chain(*map(_families, masked))):
        if stores := family.moved(width, -1 - serial):
            moved += stores
            for store in family.stores:
                places.pop((store.buffer, store.index), None)
    return Loop(loop.lanes, [*itertools.chain(*places.values()), *moved]) if moved else loop
