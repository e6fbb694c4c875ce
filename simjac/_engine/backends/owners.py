"""Sorts the lanes of a loop by where they write, and repeats a cheap loop in more than one order.

A pair adds a block to the rows of both its atoms, and only one of the two can be in order. Writing
the other at scattered places of a large result can cost more than computing the pair again.
"""

import functools

import numpy as np

from simjac._engine.ir.kernel import Loop, Store
from simjac._engine.ir.nodes import Buffer, Node, reachable

_CACHED_BYTES = 2**19  # an output that a core's own cache holds
_IN_ORDER = 3 / 4  # of lanes
_MOST_ORDERS = 4
_SAMPLED_LANES = 2**14
_NEARBY_LANES = 256

Place = tuple[Buffer, Node]


def sorted_by_place(loop: Loop) -> Loop:
    """With lanes together that write near each other, if that ends a scatter over an output."""
    places = dict.fromkeys((s.buffer, s.index) for s in loop.stores if s.index.op == "table")
    large = [at for at in places if _bytes(at[0]) > _CACHED_BYTES]
    share = lambda lanes: np.mean([_spread(at, lanes) / _bytes(at[0]) for at in large])
    if not large or loop.lanes < 4 * _NEARBY_LANES or (before := share(None)) < 1 / 2:
        return loop
    # As unsigned numbers, those of dropped stores come last.
    firsts = [index.data.view(np.uint32) for buffer, index in large if buffer is large[0][0]]
    lanes = np.argsort(functools.reduce(np.minimum, firsts), kind="stable")
    return Loop(loop.lanes, _reordered(loop.stores, lanes)) if share(lanes) < before / 2 else loop


def _bytes(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize


def by_owner(loop: Loop, again: float, near: float = _CACHED_BYTES / 2) -> list[Loop]:
    """Loops that make the same stores.

    To compute a lane costs as much as to scatter `again` short rows. It costs nothing to scatter
    them over `near` bytes.
    """
    groups = {at: own for at, own in loop.by_place().items() if at[1].op == "table"}
    lengths = {at: len({store.offset for store in own}) for at, own in groups.items()}
    is_large = lambda buffer: _bytes(buffer) > _CACHED_BYTES
    if sum(is_large(buffer) for buffer, _ in lengths) <= again:
        return [loop]

    # Rows that lie end to end in one lane are as good as one row.
    reach = 2 * sum(lengths.values())

    def is_in_order(at: Place, lanes: np.ndarray) -> bool:
        picks = np.arange(0, len(lanes) - 1, 1 + len(lanes) // _SAMPLED_LANES // 2 * 2)
        steps = np.subtract(at[1].data[lanes[picks + 1]], at[1].data[lanes[picks]], dtype=np.int64)
        return bool((np.abs(steps) <= (reach if is_large(at[0]) else 0)).mean() >= _IN_ORDER)

    natural = np.arange(loop.lanes)
    left = [at for at in lengths if not is_in_order(at, natural)]
    scattered = [at for at in left if is_large(at[0]) and _spread(at) > near]
    orders: list[tuple[np.ndarray, list[Place]]] = []
    if any(at not in left and is_large(at[0]) for at in lengths):
        orders.append((natural, [at for at in lengths if at not in left]))
    while rest := [at for at in scattered if at in left]:
        if len(orders) == _MOST_ORDERS or len(orders) * again >= len(scattered):
            return [loop]
        lanes = np.argsort(rest[0][1].data, kind="stable")
        if not is_in_order(rest[0], lanes):
            return [loop]
        orders.append((lanes, [at for at in left if is_in_order(at, lanes)]))
        left = [at for at in left if at not in orders[-1][1]]
    if not scattered:
        return [loop]
    owner = {at: k for k, (_, places) in enumerate(orders) for at in places}
    shares = [[s for s in loop.stores if owner.get(s[:2], 0) == k] for k in range(len(orders))]
    return [
        Loop(loop.lanes, stores if lanes is natural else _reordered(stores, lanes))
        for (lanes, _), stores in zip(orders, shares)
    ]


def _spread(at: Place, lanes: np.ndarray | None = None) -> float:
    """The usual distance in bytes between the places of lanes that run at about the same time."""
    buffer, table = at[0], at[1].data
    starts = np.linspace(0, max(len(table) - _NEARBY_LANES, 0), 9, dtype=int)
    cuts = (slice(start, start + _NEARBY_LANES) for start in starts)
    windows = (table[cut if lanes is None else lanes[cut]].clip(0) for cut in cuts)
    return float(np.median(list(map(np.ptp, windows)))) * buffer.dtype.itemsize


def _reordered(stores: list[Store], lanes: np.ndarray) -> list[Store]:
    """Each new node keeps the serial of its original."""
    new: dict[Node, Node] = {}
    for old in reachable(node for store in stores for node in (store.index, store.value)):
        args = tuple(new[arg] for arg in old.args)
        data = old.data[lanes] if old.op == "table" else old.data
        new[old] = Node(old.op, args, old.dtype, old.lanes, data, old.serial, False, False)
    return [store._replace(index=new[store.index], value=new[store.value]) for store in stores]
