"""Builds the coarse graph under a sink, and eliminates it down to one matrix for each source."""

import heapq
import itertools
from collections.abc import Sequence

from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Call, Linearisation, Stage, Sum
from simjac._engine.passes.eliminate.eliminator import Eliminator
from simjac._engine.passes.join import calls
from simjac._engine.passes.join.matrix import Entry, Matrix, add, collect, identity
from simjac._engine.passes.join.operators import Operator
from simjac._engine.passes.join.products import multiply
from simjac._engine.passes.join.storage import Storage
from simjac._engine.passes.join.waves import by_lanes, waves


class CoarseGraph:
    """`arguments` are lists of input buffers; each list, laid end to end, is one source."""

    def __init__(
        self,
        storage: Storage,
        eliminator: Eliminator,
        arguments: Sequence[Sequence[Buffer]],
        sink: Buffer,
        differentiation: int,
    ) -> None:
        self._restated = dict(storage.program.restated)
        self._storage, self._algebra, self._sink = storage, storage.algebra, sink
        self._sources = [Buffer(sum(b.size for b in own), self._algebra.dtype) for own in arguments]
        self._within = {
            buffer: (source, start)
            for source, own in zip(self._sources, arguments)
            for buffer, start in zip(own, itertools.accumulate([0, *(b.size for b in own)]))
        }
        # The edge from u to v is both _into[v][u] and, transposed, what _out_of[u] names.
        self._into: dict[Buffer, dict[Buffer, Matrix]] = {}
        self._out_of: dict[Buffer, dict[Buffer, None]] = {}
        found = waves(storage.program, sink, differentiation)
        self._stages: list[Stage] = [stage for wave in found[::-1] for stage in wave]
        for wave in found:
            self._add_wave(eliminator, wave, differentiation)
        self.calls = [stage for stage in self._stages if isinstance(stage, Call)]
        for buffer in dict.fromkeys(b for call in self.calls for b in call.inputs):
            if buffer in self._within:
                source, start = self._within[buffer]
                self._connect(
                    source, buffer, identity(self._algebra, buffer.size, source.size, start)
                )

    def _connect(self, source: Buffer, target: Buffer, matrix: Matrix) -> None:
        edges = self._into.setdefault(target, {})
        edges[source] = add(self._algebra, edges[source], matrix) if source in edges else matrix
        self._out_of.setdefault(source, {})[target] = None

    def _add_wave(
        self, eliminator: Eliminator, wave: Sequence[Stage], differentiation: int
    ) -> None:
        entries: dict[tuple[Buffer, Buffer], list[Entry]] = {}
        for loop in by_lanes(wave):
            rows = eliminator.jacobian([term for _, term in loop], differentiation)
            for (target, term), row in zip(loop, rows):
                for load, label in row.items():
                    buffer, offset = load.data
                    source, start = self._within.get(buffer, (buffer, 0))
                    entry = Entry(
                        term.lanes, term.index, term.offset, load.args[0], start + offset, label
                    )
                    entries.setdefault((source, target), []).append(entry)
        for (source, target), own in entries.items():
            if matrix := collect(self._algebra, (target.size, source.size), own):
                self._connect(source, target, matrix)

    def _cost(self, vertex: Buffer) -> float:
        """Multiplications that eliminating the vertex takes."""
        inward = [matrix.row_counts for matrix in self._into.get(vertex, {}).values()]
        outward = [self._into[t][vertex].T.row_counts for t in self._out_of.get(vertex, ())]
        return float(sum(inward) @ sum(outward)) if inward and outward else 0.0  # type: ignore[operator]

    def _eliminate(self, vertex: Buffer) -> None:
        sources = self._into.pop(vertex, {})
        for source in sources:
            del self._out_of[source][vertex]
        for target in self._out_of.pop(vertex, {}):
            outer = self._into[target].pop(vertex)
            for source, inner in sources.items():
                if product := multiply(self._storage, outer, inner):
                    self._connect(source, target, product)

    def _eliminate_cheapest_first(self, vertices: Sequence[Buffer]) -> None:
        rank = {vertex: i for i, vertex in enumerate(vertices)}
        costs = {vertex: self._cost(vertex) if len(rank) > 1 else 0.0 for vertex in vertices}
        heap = [(cost, rank[vertex]) for vertex, cost in costs.items()]
        heapq.heapify(heap)
        while heap:
            cost, i = heapq.heappop(heap)
            if costs.get(vertices[i]) == cost:
                del costs[vertices[i]]
                near = [*self._into.get(vertices[i], ()), *self._out_of.get(vertices[i], ())]
                self._eliminate(vertices[i])
                for other in near:
                    if other in costs and len(costs) > 1:
                        costs[other] = self._cost(other)
                        heapq.heappush(heap, (costs[other], rank[other]))

    def _linearisation(self, call: Call) -> Linearisation:
        used = {other.inputs[i] for other in self.calls for i in other.differentiated_inputs()}
        kept = [i for i, b in enumerate(call.outputs) if self._out_of.get(b) or b in used]
        return Linearisation(self._restated.get(call, call), call.differentiated_inputs(), kept)

    def _sweep(self, start: Buffer, reverse: bool) -> dict[Buffer, Matrix]:
        """Each vertex's derivative in `start`; in reverse, that of `start` in it, transposed."""
        reached: dict[Buffer, Matrix] = {}

        def gain(vertex: Buffer, matrix: Matrix) -> None:
            if matrix:
                reached[vertex] = (
                    add(self._algebra, reached[vertex], matrix) if vertex in reached else matrix
                )

        def spread(vertex: Buffer) -> None:
            if vertex is not start and vertex not in reached:
                return
            if reverse:
                edges = {source: matrix.T for source, matrix in self._into.get(vertex, {}).items()}
            else:
                edges = {
                    target: self._into[target][vertex] for target in self._out_of.get(vertex, ())
                }
            for other, edge in edges.items():
                gain(
                    other,
                    edge if vertex is start else multiply(self._storage, edge, reached[vertex]),
                )

        steps: list[Buffer | Call] = [*self._sources, *self._within]
        for stage in self._stages:
            steps += [stage.output] if isinstance(stage, Sum) else [stage, *stage.outputs]
        for step in steps[::-1] if reverse else steps:
            if isinstance(step, Buffer):
                spread(step)
                continue
            about = self._linearisation(step)
            if reverse:
                about = about._replace(kept=[i for i in about.kept if step.outputs[i] in reached])
            else:
                about = about._replace(
                    moving=[i for i in about.moving if step.inputs[i] in reached]
                )
            if about.moving and about.kept:
                calls.restate(self._storage.program, step, self._linearisation(step))
                operator = Operator(self._storage, about, reverse)
                results = operator.times([reached[buffer] for buffer in operator.sources])
                for buffer, matrix in zip(operator.targets, results):
                    gain(buffer, matrix)
        return reached

    def _prefers_reverse(self, order: object) -> bool:
        if any(call.needs_cotangents for call in self.calls):
            return True
        if order in ("forward", "reverse"):
            return order == "reverse"
        abouts = [about for about in map(self._linearisation, self.calls) if about.kept]
        forward, backward = map(all, zip((True, True), *map(calls.directions, abouts)))
        if forward != backward:
            return backward
        return self._sink.size < sum(source.size for source in self._sources)

    def jacobians(self, order: object) -> list[Matrix]:
        zero = lambda source: Matrix((self._sink.size, source.size))
        if not self.calls and order not in ("forward", "reverse"):
            inner = [
                s.output for s in self._stages if isinstance(s, Sum) and s.output is not self._sink
            ]
            self._eliminate_cheapest_first(inner)
            return [self._into.get(self._sink, {}).get(s) or zero(s) for s in self._sources]
        if self._prefers_reverse(order):
            reached = self._sweep(self._sink, reverse=True)
            return [reached[s].T if s in reached else zero(s) for s in self._sources]
        return [self._sweep(s, reverse=False).get(self._sink) or zero(s) for s in self._sources]
