"""Keeps values that one kernel computes for later ones, where to load them costs less.

A backward kernel otherwise repeats its forward one, with every exponential in it. Each later loop
loads the nodes on a minimum cut between what it stores and the work that it could save.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from simjac._engine import tuning
from simjac._engine.backends import precision
from simjac._engine.backends.cpu import costs
from simjac._engine.ir import verify
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import FREE, NARROW, Buffer, Node, reachable
from simjac._engine.ir.program import Call

_NEVER = 2**28
_LANES_IN_A_VECTOR = 4


def _cycles(node: Node) -> float:
    gathering = _LANES_IN_A_VECTOR / 2 * (node.op == "load")
    return (costs.cycles(node)[1] + gathering) * bool(node.lanes)


def _cheapest_to_load(loop: Loop, prices: Mapping[Node, float]) -> list[Node]:
    """Each node is two vertices: that it is needed, and that it is computed."""
    # What has no price is computed anyway, so only the rest is in the graph.
    certain = reachable(loop.roots, lambda node: () if node in prices else node.args)
    needed = [node for node in certain if node in prices]
    known = set(certain).difference(needed)
    open_ = reachable(needed, lambda node: [arg for arg in node.args if arg not in known])
    at = {node: 2 * number + 2 for number, node in enumerate(open_)}
    edges = {(0, at[node]): float(_NEVER) for node in needed}
    for node, vertex in at.items():
        edges[vertex, vertex + 1], edges[vertex + 1, 1] = prices.get(node, _NEVER), _cycles(node)
        edges |= {(vertex + 1, at[arg]): _NEVER for arg in node.args if arg in at}
    halves = (2 * np.array(list(edges.values()))).astype(np.int32)
    graph = scipy.sparse.csr_array((halves, tuple(zip(*edges))), (2 * len(at) + 2,) * 2)
    spare = graph - csgraph.maximum_flow(graph, 0, 1).flow
    reached = set(csgraph.breadth_first_order(spare > 0, 0, return_predecessors=False))
    return [node for node, vertex in at.items() if vertex in reached and vertex + 1 not in reached]


class _Keeper:
    def __init__(self, nodes: Builder) -> None:
        self._nodes, self._room = nodes, tuning.MOST_RESIDUAL_BYTES
        self._offered: dict[Node, tuple[Loop, Node]] = {}  # where each is computed, and as what
        self._loads: dict[Node, Node] = {}
        self._stores: dict[Loop, list[Store]] = {}

    def _shortened(self, loop: Loop) -> dict[Node, Node]:
        """The new node for each that is still needed."""
        offered = [node for node in loop.nodes if node in self._offered]
        price = lambda node: tuning.RESIDUAL_CYCLES / (2 if node in self._loads else 1)
        chosen = _cheapest_to_load(loop, {n: price(n) for n in offered}) if offered else []
        fresh = [node for node in chosen if node not in self._loads]
        size = sum(n.lanes * n.dtype.itemsize for n in fresh)
        same = {node: node for node in loop.nodes}
        if not chosen or size > self._room:
            return same
        lanes = self._nodes.iota(loop.lanes)
        new = {n: self._loads[n] for n in chosen if n in self._loads}
        new |= {n: self._nodes.load(Buffer(loop.lanes, n.dtype), lanes) for n in fresh}
        for node in reachable(loop.roots, lambda node: () if node in new else node.args):
            if node not in new:
                args = tuple(new[arg] for arg in node.args)
                is_same = args == node.args
                new[node] = (
                    node if is_same else self._nodes.raw(node.op, args, node.dtype, node.data)
                )
        signs = ((new.get(sign.value), *sign[1:]) for sign in precision.signs(loop))
        if not precision.signs(loop.rewritten(new)).keys() >= set(signs):
            return same
        self._room -= size
        for node in fresh:
            source, value = self._offered[node]
            self._loads[node] = new[node]
            self._stores.setdefault(source, []).append(Store(new[node].data[0], lanes, 0, value))
        return new

    def reading(self, kernel: Kernel) -> Kernel:
        """It loads from the kernels that were given before it."""
        maps = [self._shortened(loop) for loop in kernel.loops]
        loops = list(map(Loop.rewritten, kernel.loops, maps))
        for loop, new in zip(loops, maps):
            for old, node in new.items():
                # A float32 partial may be held more widely than a buffer could.
                is_wide = node.dtype == NARROW and (node.data is FREE or node.op == "select")
                is_computed = node.args and node.op != "load" and node.dtype.kind == "f"
                if is_computed and not is_wide and node.lanes >= tuning.MANY_LANES:
                    self._offered.setdefault(old, (loop, node))
        strict = frozenset(new[node] for new in maps for node in kernel.strict if node in new)
        return replace(kernel, loops=loops, strict=strict)

    def writing(self, kernel: Kernel) -> Kernel:
        """One that `reading` gave, with what later ones load."""
        added = [self._stores.get(loop, []) for loop in kernel.loops]
        buffers = [store.buffer for own in added for store in own]
        if not buffers:
            return kernel
        loops = [Loop(loop.lanes, loop.stores + own) for loop, own in zip(kernel.loops, added)]
        fills = kernel.fills + [-0.0] * len(buffers)
        return replace(kernel, outputs=kernel.outputs + buffers, fills=fills, loops=loops)


def with_residuals(nodes: Builder, steps: Sequence[Kernel | Call]) -> list[Kernel | Call]:
    keeper = _Keeper(nodes)
    read = [keeper.reading(step) if isinstance(step, Kernel) else step for step in steps]
    written = [keeper.writing(step) if isinstance(step, Kernel) else step for step in read]
    verify.after("residuals", written)
    return written
