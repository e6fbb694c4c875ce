"""The Jacobian of a graph too broad to eliminate: one sweep, with a lane for each direction.

Elimination writes code for every input that reaches a vertex. A sweep writes it once, and runs it
for each input, or backwards for each output. Those that never meet share a direction.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.nodes import DROP, INDEX, Buffer, Node, reachable
from simjac._engine.ir.program import Term
from simjac._engine.passes.eliminate.labels import Algebra, Label
from simjac._engine.passes.eliminate.linearised import Edges, LinearisedGraph

# A buffer, a term of it in the lanes of the labels, and the term's derivative in each load.
Row = tuple[Buffer, Term, dict[Node, Label]]
# An index node and an offset, or None in a direction that has no entry.
Place = tuple[Node, int] | None


def _members(bits: int) -> list[int]:
    return [k for k in range(bits.bit_length()) if bits >> k & 1]


def _colours(sets: Sequence[int], count: int) -> list[int]:
    """For each of `count` members, the least colour that none has which shares a set with it."""
    rivals = [0] * count
    for bits in set(sets):
        for k in _members(bits):
            rivals[k] |= bits
    classes, colours = [0] * count, []
    for k, bits in enumerate(rivals):
        colours.append(next(c for c, taken in enumerate(classes) if not taken & bits))
        classes[colours[-1]] |= 1 << k
    return colours


class Sweep:
    def __init__(
        self, algebra: Algebra, graph: LinearisedGraph, loop: Sequence[tuple[Buffer, Term]]
    ) -> None:
        self._targets, terms = [buffer for buffer, _ in loop], [term for _, term in loop]
        self._algebra, self._nodes, self._graph, self._terms = algebra, algebra.nodes, graph, terms
        below, above = graph.reach
        forward = _colours(below[graph.outputs.start :], graph.inputs)
        backward = _colours(above[: graph.inputs], len(terms))
        self._is_forward = max(forward) <= max(backward)
        self._colours = forward if self._is_forward else backward
        self.directions = max(self._colours) + 1
        self.lanes = terms[0].lanes * self.directions
        self._place = functools.cache(self._by_direction)

    @property
    def has_small_tables(self) -> bool:
        tables = sum(node.op == "table" for node in reachable(term.value for term in self._terms))
        return self.lanes * (tables + 1) <= tuning.MAX_SWEPT_TABLES

    @functools.cached_property
    def _element(self) -> Node:
        return self._nodes.table(np.arange(self.lanes, dtype=INDEX) // self.directions)

    def _spread(self, values: Sequence[int]) -> np.ndarray:
        return np.tile(values, self.lanes // self.directions)

    def _by_direction(self, places: tuple[Place, ...]) -> tuple[Node, int]:
        nodes, count = self._nodes, self.lanes // self.directions
        known = np.full((count, self.directions), -1, INDEX)
        for direction, place in enumerate(places):
            if place and place[0].is_static:
                known[:, direction] = np.where(place[0].data < 0, -1, place[0].data + place[1])
        traced = dict.fromkeys(place[0] for place in places if place and not place[0].is_static)
        if not traced:
            return nodes.positions(known)
        index = nodes.table(np.where(known < 0, DROP, known).astype(INDEX))
        offsets = nodes.table(self._spread([p[1] if p else 0 for p in places]).astype(INDEX))
        for base in traced:
            is_mine = nodes.table(self._spread([p[0] is base if p else False for p in places]))
            at = nodes.apply("add", nodes.remap(base, self._element), offsets)
            index = nodes.apply("select", is_mine, at, index)
        return index, 0

    def _changes(self, edges: Edges, seeds: range, order: Sequence[int]) -> dict[int, Label]:
        algebra, nodes = self._algebra, self._nodes
        # As an operation, since a table for each seed would take the square of the memory.
        direction = nodes.apply("rem", nodes.iota(self.lanes), nodes.const(self.directions, INDEX))
        one, zero = (nodes.const(value, algebra.dtype) for value in (1, 0))
        changes = {}
        for vertex, colour in zip(seeds, self._colours):
            is_mine = nodes.apply("eq", direction, nodes.const(colour, INDEX))
            seed = nodes.apply("select", is_mine, one, zero) if self.directions > 1 else None
            changes[vertex] = Label(1.0, seed)
        for vertex in order:
            total = None
            for source, label in edges[vertex].items():
                if source in changes and (moved := algebra.remap(label, self._element)):
                    if part := algebra.multiply(moved, changes[source]):
                        total = algebra.add(total, part) if total else part
            if total:
                changes[vertex] = total
        return changes

    def _chosen(self, bits: int, owners: Sequence[object], places: Sequence[Place]) -> dict:
        """For each owner of the seeds in `bits`: one of them, and the place of each direction."""
        found: dict[object, tuple[int, list[Place]]] = {}
        for k in _members(bits):
            own = found.setdefault(owners[k], (k, [None] * self.directions))[1]
            own[self._colours[k]] = places[k]
        return {k: self._place(tuple(own)) for k, own in found.values()}

    def rows(self) -> Iterator[Row]:
        targets = self._targets
        graph, nodes, terms = self._graph, self._nodes, self._terms
        (below, above), loads = graph.reach, graph.nodes[: graph.inputs]
        inputs = range(graph.inputs)

        def widened(index: Node, offset: int) -> tuple[Node, int]:
            return self._place(((index, offset),) * self.directions)

        def load(k: int, index: Node, offset: int) -> Node:
            return nodes.raw("load", (index,), loads[k].dtype, (loads[k].data[0], offset))

        def term(k: int, index: Node, offset: int) -> Term:
            return terms[k]._replace(index=index, offset=offset, lanes=self.lanes)

        def shifted(index: Node, offset: int) -> tuple[Node, int]:
            index, start = widened(index, 0)
            return index, start + offset

        if self._is_forward:
            changes = self._changes(graph.into, inputs, [*graph.vertices, *graph.outputs])
            owners, places = [n.data[0] for n in loads], [(n.args[0], n.data[1]) for n in loads]
            for k, output in enumerate(graph.outputs):
                if output in changes:
                    found = self._chosen(below[output], owners, places)
                    row = {load(i, *at): changes[output] for i, at in found.items()}
                    yield targets[k], term(k, *shifted(*terms[k][:2])), row
            return
        out_of: Edges = [{} for _ in graph.into]
        for vertex, sources in enumerate(graph.into):
            for source, label in sources.items():
                out_of[source][vertex] = label
        changes = self._changes(out_of, graph.outputs, [*inputs, *graph.vertices][::-1])
        for i in inputs:
            if i in changes:
                row = {load(i, *shifted(loads[i].args[0], loads[i].data[1])): changes[i]}
                for k, at in self._chosen(above[i], targets, [t[:2] for t in terms]).items():
                    yield targets[k], term(k, *at), row
