"""Builds the coarse graph under a sink, and eliminates it down to one matrix for each source."""

import heapq
import itertools
from collections.abc import Container, Sequence

import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Call, Linearisation, Stage, Sum
from simjac._engine.passes.eliminate.eliminator import Eliminator
from simjac._engine.passes.eliminate.labels import ONE
from simjac._engine.passes.join import calls, layers
from simjac._engine.passes.join.matrix import Entry, Matrix, add, collect, identity
from simjac._engine.passes.join.operators import Operator
from simjac._engine.passes.join.products import multiply
from simjac._engine.passes.join.storage import Storage, has_masks
from simjac._engine.passes.join.units import Units
from simjac._engine.passes.join.waves import by_lanes, waves


class CoarseGraph:
    """`arguments` are lists of input buffers; each list, laid end to end, is one source.

    Kernels read a divisor in its `Units`: as a second vertex, if a call or `ends` needs the first.

    Attributes:
        edges: each vertex's matrix in each of its predecessors, before any is eliminated.
        steps: the vertices and calls, each after all that it reads.
    """

    def __init__(
        self,
        storage: Storage,
        eliminator: Eliminator,
        arguments: Sequence[Sequence[Buffer]],
        sink: Buffer,
        differentiation: int,
        probed: Container[Buffer] = (),
        ends: Sequence[Buffer] = (),
    ) -> None:
        self._restated = dict(storage.program.restated)
        self.storage, self._algebra, self.sink = storage, storage.algebra, sink
        self.sources = [Buffer(sum(b.size for b in own), self._algebra.dtype) for own in arguments]
        self._within = {
            buffer: (source, start)
            for source, own in zip(self.sources, arguments)
            for buffer, start in zip(own, itertools.accumulate([0, *(b.size for b in own)]))
        }
        # The edge from u to v is both _into[v][u] and, transposed, what _out_of[u] names.
        self._into: dict[Buffer, dict[Buffer, Matrix]] = {}
        self._out_of: dict[Buffer, dict[Buffer, None]] = {}
        found = waves(storage.program, [sink], differentiation)
        self._stages: list[Stage] = [stage for wave in found[::-1] for stage in wave]
        self.calls = [stage for stage in self._stages if isinstance(stage, Call)]
        exposed = {*ends, *(b for call in self.calls for b in (*call.inputs, *call.outputs))}
        self._units = Units(storage.program, self._algebra, found, differentiation, is_matrix=True)
        self._units.probe(storage.program, self._within, probed)
        self._in_units = {b: Buffer(b.size, b.dtype) if b in exposed else b for b in self._units}
        for wave in found:
            self._add_wave(eliminator, wave, differentiation)
        for buffer in dict.fromkeys(b for call in self.calls for b in call.inputs):
            if buffer in self._within:
                source, start = self._within[buffer]
                self._connect(
                    source, buffer, identity(self._algebra, buffer.size, source.size, start)
                )
        is_idle = self._has_idle_results()
        self.steps: list[Buffer | Call] = [*self.sources, *self._within]
        for stage in self._stages:
            self._add_step(stage)
        self.edges = {target: dict(own) for target, own in self._into.items()}
        matrices = [matrix for own in self.edges.values() for matrix in own.values()]
        self.is_static = all(matrix.is_static for matrix in matrices)
        selects = any(has_masks(m.groups) for m in matrices) or any(c.selects for c in self.calls)
        storage.keeps_masks = selects or is_idle
        self._read = {call.inputs[i] for call in self.calls for i in call.differentiated_inputs()}
        self._read.update(source for source, targets in self._out_of.items() if targets)

    def _has_idle_results(self) -> bool:
        """Whether nothing reads part of a call's result, as after a constant mask."""
        inputs = {buffer for call in self.calls for buffer in call.inputs}
        outputs = (b for call in self.calls for b in call.outputs if b not in inputs)
        return any(
            not np.all(sum(self._into[t][vertex].T.row_counts for t in self._out_of[vertex]))
            for vertex in (self._in_units.get(buffer, buffer) for buffer in outputs)
            if self._out_of.get(vertex)
        )

    def _add_step(self, stage: Stage) -> None:
        outputs = [stage.output] if isinstance(stage, Sum) else stage.outputs
        self.steps += outputs if isinstance(stage, Sum) else [stage, *outputs]
        for buffer in outputs:
            if (second := self._in_units.get(buffer, buffer)) is not buffer:
                each = self._algebra.nodes.iota(buffer.size), 0
                label = self._units.over(ONE, buffer, *each)
                diagonal = [Entry(buffer.size, *each, *each, label)]
                self._connect(buffer, second, collect(self._algebra, (buffer.size,) * 2, diagonal))
                self.steps.append(second)

    def _connect(self, source: Buffer, target: Buffer, matrix: Matrix) -> None:
        edges = self._into.setdefault(target, {})
        edges[source] = add(self._algebra, edges[source], matrix) if source in edges else matrix
        self._out_of.setdefault(source, {})[target] = None

    def _add_wave(
        self, eliminator: Eliminator, wave: Sequence[Stage], differentiation: int
    ) -> None:
        entries: dict[tuple[Buffer, Buffer], list[Entry]] = {}
        for loop in by_lanes(wave):
            for target, term, row in eliminator.jacobian(loop, differentiation):
                for load, whole in row.items():
                    buffer, offset = load.data
                    if not (label := self._algebra.where_moving(whole, load)):
                        continue
                    if self._in_units.get(target) is target:
                        label = self._units.over(label, target, term.index, term.offset)
                    if buffer in self._in_units:
                        label = self._units.times(label, buffer, load.args[0], offset)
                        buffer = self._in_units[buffer]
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
                if product := multiply(self.storage, outer, inner):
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

    def linearisation(self, call: Call) -> Linearisation:
        kept = [i for i, buffer in enumerate(call.outputs) if buffer in self._read]
        return Linearisation(self._restated.get(call, call), call.differentiated_inputs(), kept)

    def reached_part(
        self, call: Call, reached: Container[Buffer], reverse: bool
    ) -> Linearisation | None:
        """Of a call, the part that a sweep passes through."""
        about = self.linearisation(call)
        if reverse:
            about = about._replace(kept=[i for i in about.kept if call.outputs[i] in reached])
        else:
            about = about._replace(moving=[i for i in about.moving if call.inputs[i] in reached])
        return about if about.moving and about.kept else None

    def restate(self, call: Call) -> None:
        program = self.storage.program
        stage = program.producer[call.outputs[0]]
        assert isinstance(stage, Call)
        calls.restate(program, stage, self.linearisation(stage))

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
                    edge if vertex is start else multiply(self.storage, edge, reached[vertex]),
                )

        for step in self.steps[:: -1 if reverse else 1]:
            if isinstance(step, Buffer):
                spread(step)
            elif about := self.reached_part(step, reached, reverse):
                self.restate(step)
                operator = Operator(self.storage, about, reverse)
                results = operator.times([reached[buffer] for buffer in operator.sources])
                for buffer, matrix in zip(operator.targets, results):
                    gain(buffer, matrix)
        return reached

    def _prefers_reverse(self, order: object) -> bool:
        if any(call.needs_cotangents for call in self.calls):
            return True
        if order in ("forward", "reverse"):
            return order == "reverse"
        abouts = [about for about in map(self.linearisation, self.calls) if about.kept]
        forward, backward = map(all, zip((True, True), *map(calls.directions, abouts)))
        if forward != backward:
            return backward
        return self.sink.size < sum(source.size for source in self.sources)

    def _eliminate_narrow_last(self) -> bool:
        """If every call is a fixed matrix, and there is a narrow vertex, such as a norm.

        A sweep would fill all columns there, and each matrix after it would cost a whole product.
        """
        width = min(self.sink.size, sum(source.size for source in self.sources))
        inner = [step for step in self.steps if isinstance(step, Buffer) and step in self._read]
        inner = [vertex for vertex in inner if vertex not in (self.sink, *self.sources)]
        narrow = [vertex for vertex in inner if vertex.size * tuning.NARROW_RATIO <= width]
        if not 0 < len(narrow) <= tuning.SHORT or sum(vertex.size for vertex in narrow) * 4 > width:
            return False
        found = [layers.find(self.linearisation(call)) for call in self.calls]
        if not all(layer and layer.rank <= tuning.LAYER_SPAN * width for layer in found):
            return False
        for layer in filter(None, found):
            call, (moving,), (kept,) = layer.about
            self._connect(call.inputs[moving], call.outputs[kept], layer.edge(self.storage))
        for vertex in inner[:: -1 if self._prefers_reverse("auto") else 1]:
            if vertex.size * tuning.NARROW_RATIO > width:
                self._eliminate(vertex)
        self._eliminate_cheapest_first(narrow)
        return True

    def jacobians(self, order: object) -> list[Matrix]:
        zero = lambda source: Matrix((self.sink.size, source.size))
        left = lambda: [self._into.get(self.sink, {}).get(s) or zero(s) for s in self.sources]
        is_free = order not in ("forward", "reverse")
        if is_free and not self.calls:
            inner = [
                s.output for s in self._stages if isinstance(s, Sum) and s.output is not self.sink
            ]
            self._eliminate_cheapest_first(inner)
            return left()
        if is_free and self._eliminate_narrow_last():
            return left()
        if self._prefers_reverse(order):
            reached = self._sweep(self.sink, reverse=True)
            return [reached[s].T if s in reached else zero(s) for s in self.sources]
        return [self._sweep(s, reverse=False).get(self.sink) or zero(s) for s in self.sources]
