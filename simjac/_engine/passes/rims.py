"""Gives the stores that few lanes make, as for a one-sided difference, a loop over only those."""

from dataclasses import replace

import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop
from simjac._engine.ir.nodes import DROP, INDEX, Node


def _rim(loop: Loop) -> tuple[set[Node], np.ndarray] | None:
    """The indices that mostly drop their stores, and the lanes in which any does not."""
    if len(loop.stores) < tuning.LEAST_RIM_STORES:
        return None
    most, rare, is_live = tuning.RIM_SHARE * loop.lanes, set(), np.zeros(loop.lanes, bool)
    for index in {store.index for store in loop.stores if store.index.op == "table"}:
        if np.count_nonzero(own := index.data != DROP) <= most:
            rare.add(index)
            is_live |= own
    count, lanes = sum(store.index in rare for store in loop.stores), np.flatnonzero(is_live)
    pays = count >= tuning.LEAST_RIM_STORES and 2 * len(lanes) <= loop.lanes
    return (rare, lanes.astype(INDEX)) if pays else None


def set_apart(nodes: Builder, kernel: Kernel) -> Kernel:
    loops, strict = [], set(kernel.strict)
    for loop in kernel.loops:
        if (found := _rim(loop)) is None:
            loops.append(loop)
            continue
        rare, lanes = found
        rim = Loop(loop.lanes, [store for store in loop.stores if store.index in rare])
        lane = nodes.table(lanes)
        new = {node: nodes.remap(node, lane) for node in reversed(rim.nodes)}
        strict.update(new[node] for node in kernel.strict.intersection(new))
        moved = [s._replace(index=new[s.index], value=new[s.value]) for s in rim.stores]
        rest = [store for store in loop.stores if store.index not in rare]
        loops += [Loop(loop.lanes, rest)] * bool(rest) + [Loop(len(lanes), moved)]
    return replace(kernel, loops=loops, strict=frozenset(strict))
