"""Gives the stores that few lanes make, as for a one-sided difference, a loop over only those."""

import functools
from dataclasses import replace

import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import DROP, INDEX


def _rim(kernel: Kernel, loop: Loop) -> tuple[set[Store], np.ndarray] | None:
    """The stores that are mostly dropped or masked, and the lanes in which any is not."""
    if len(loop.stores) < tuning.LEAST_RIM_STORES:
        return None
    most, rare, is_live = tuning.RIM_SHARE * loop.lanes, set(), np.zeros(loop.lanes, bool)
    is_kept = functools.cache(lambda index: index.data != DROP)
    for (_, index), stores in loop.by_place().items():
        if index.op == "table":
            if np.count_nonzero(own := is_kept(index) & kernel.live_lanes(stores)) <= most:
                rare.update(stores)
                is_live |= own
    lanes = np.flatnonzero(is_live)
    pays = len(rare) >= tuning.LEAST_RIM_STORES and 0 < 2 * len(lanes) <= loop.lanes
    return (rare, lanes.astype(INDEX)) if pays else None


def set_apart(nodes: Builder, kernel: Kernel) -> Kernel:
    loops, strict = [], set(kernel.strict)
    for loop in kernel.loops:
        if (found := _rim(kernel, loop)) is None:
            loops.append(loop)
            continue
        rare, lanes = found
        rim = Loop(loop.lanes, [store for store in loop.stores if store in rare])
        lane = nodes.table(lanes)
        new = {node: nodes.remap(node, lane) for node in reversed(rim.nodes)}
        strict.update(new[node] for node in kernel.strict.intersection(new))
        moved = rim.rewritten(new).stores
        rest = [store for store in loop.stores if store not in rare]
        loops += [Loop(loop.lanes, rest)] * bool(rest) + [Loop(len(lanes), moved)]
    return replace(kernel, loops=loops, strict=frozenset(strict))
