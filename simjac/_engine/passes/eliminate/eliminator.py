"""Eliminates the graph of each loop of a plan in the order asked for, and keeps the record."""

from collections.abc import Sequence
from dataclasses import dataclass

from simjac._engine import tuning
from simjac._engine.ir.nodes import Buffer, Node
from simjac._engine.ir.program import Term
from simjac._engine.limits import TooBroad
from simjac._engine.passes.eliminate import orders
from simjac._engine.passes.eliminate.directions import Row, Sweep
from simjac._engine.passes.eliminate.labels import ONE, Algebra, Label
from simjac._engine.passes.eliminate.linearised import LinearisedGraph, linearise
from simjac._engine.tuning import Budget

Order = str | tuple[int, ...]


@dataclass(frozen=True)
class Graph:
    """One loop's graph before elimination. Its intermediate ids are those of `Plan.vertices`."""

    names: dict[int, str]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    edges: tuple[tuple[int, int], ...]
    lanes: int


class Eliminator:
    """Numbers the vertices of successive graphs consecutively, from 0."""

    def __init__(self, algebra: Algebra, order: Order, budget: Budget = tuning.BODY) -> None:
        self._breadth_left, self._swept_left = budget.breadth, budget.swept
        self._most_products = budget.edge_products
        self._weight = lambda lanes: budget.few_lanes_weight if lanes < tuning.FEW_LANES else 1
        self.algebra = algebra
        self._order = order
        self._ranks = {} if isinstance(order, str) else {v: i for i, v in enumerate(order)}
        self._ends = 0
        self.order: list[int] = []
        self.graphs: list[Graph] = []
        self.edge_products = 0

    def _record(self, graph: LinearisedGraph, lanes: int) -> None:
        # Inputs and outputs take negative ids, apart from those of the vertices.
        ends = [*range(graph.inputs), *graph.outputs]
        ids = {v: -1 - self._ends - i for i, v in enumerate(ends)}
        ids.update({v: len(self.order) + i for i, v in enumerate(graph.vertices)})
        self._ends += len(ends)
        names = {ids[v]: f"x{v}" for v in range(graph.inputs)}
        names.update({ids[v]: graph.nodes[v].op for v in graph.vertices})
        names.update({ids[v]: f"y{i}" for i, v in enumerate(graph.outputs)})
        edges = tuple((ids[s], ids[t]) for t, sources in enumerate(graph.into) for s in sources)
        inputs, outputs = (
            tuple(ids[v] for v in own) for own in (range(graph.inputs), graph.outputs)
        )
        self.graphs.append(Graph(names, inputs, outputs, edges, lanes))

    def _count(self, products: int) -> None:
        self.edge_products += products
        if self.edge_products > self._most_products:
            raise TooBroad

    def _eliminate(
        self, graph: LinearisedGraph, lanes: int, wanted: orders.Wanted
    ) -> list[dict[int, Label]]:
        self._breadth_left -= graph.breadth() * self._weight(lanes)
        if self._breadth_left < 0:
            raise TooBroad
        shift = len(self.order) - graph.inputs
        self._record(graph, lanes)
        order: str | Sequence[int] = self._order
        if order == "auto" and lanes < tuning.FEW_LANES and len(graph.vertices) > tuning.MAX_TRIED:
            order = "reverse" if len(graph.outputs) == 1 else "markowitz"
        if not isinstance(order, str):
            order = sorted(graph.vertices, key=lambda v: self._ranks.get(v + shift, -1))
        state = orders.eliminate(self.algebra, graph, order, wanted)
        self.order.extend(vertex + shift for vertex in state.order)
        self._count(state.products * lanes)
        return state.into[graph.outputs.start :]

    def gradient(self, seeds: Sequence[tuple[Node, Label]], lanes: int) -> dict[Node, Label]:
        """The derivative of a weighted sum of nodes in each load under them."""
        graph = linearise(self.algebra, [seeds], 1)
        (edges,) = self._eliminate(graph, lanes, lambda rows: list(rows[0].values()))
        return {graph.nodes[source]: label for source, label in sorted(edges.items())}

    def _sweep(self, graph: LinearisedGraph, loop: Sequence[tuple[Buffer, Term]]) -> Sweep | None:
        """One in place of elimination, if only that is short enough to compile."""
        lanes, breadth = loop[0][1].lanes, graph.breadth()
        edges = sum(map(len, graph.into))
        is_broad = breadth * self._weight(lanes) > self._breadth_left
        # Where every direction reaches every vertex, elimination saves little.
        most = len(graph.vertices) * min(graph.inputs, len(graph.outputs))
        least = max(tuning.FULL_SHARE * most, tuning.LONG_GRAPH, 2 * edges)
        is_full = self._order == "auto" and breadth > least
        if not (is_broad or is_full) or edges > min(breadth, self._swept_left):
            return None
        sweep = Sweep(self.algebra, graph, loop)
        if edges * self._weight(sweep.lanes) > self._swept_left or not sweep.has_small_tables:
            return None
        self._swept_left -= edges * self._weight(sweep.lanes)
        self._count(edges * sweep.lanes)
        return sweep

    def jacobian(self, loop: Sequence[tuple[Buffer, Term]], differentiation: int) -> list[Row]:
        """The derivative of each term of a buffer in each load. The terms have the same lanes."""
        terms = [term for _, term in loop]
        graph = linearise(self.algebra, [[(term.value, ONE)] for term in terms], differentiation)
        if sweep := self._sweep(graph, loop):
            return list(sweep.rows())
        mirrors = _mirrors(graph, terms)

        def one_triangle(rows: Sequence[dict[int, Label]]) -> list[dict[int, Label]]:
            full = [dict(row) for row in rows]
            for (row, column), (other_row, other_column) in mirrors:
                if other_column in rows[other_row]:
                    full[row][column] = rows[other_row][other_column]
                else:
                    full[row].pop(column, None)
            return full

        wanted = lambda rows: [label for row in one_triangle(rows) for label in row.values()]
        rows = one_triangle(self._eliminate(graph, terms[0].lanes, wanted))
        return [
            (buffer, term, {graph.nodes[s]: label for s, label in sorted(row.items())})
            for (buffer, term), row in zip(loop, rows)
        ]


def _mirrors(
    graph: LinearisedGraph, terms: Sequence[Term]
) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Pairs of (term, input) entries that are the two sides of one second derivative."""
    ids = {node: i for i, node in enumerate(graph.nodes[: graph.inputs])}
    sweeps: dict[int, list[tuple[int, int]]] = {}
    for row, term in enumerate(terms):
        if term.origin is not None and term.origin[1] in ids:
            sweeps.setdefault(term.origin[0], []).append((row, ids[term.origin[1]]))
    return [
        ((row, other_column), (other_row, column))
        for members in sweeps.values()
        for row, column in members
        for other_row, other_column in members
        if other_column > column
    ]
