"""The linearised graph of one loop, and the elimination of its vertices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from simjac._engine import tuning
from simjac._engine.ir.nodes import Node, unpaired
from simjac._engine.passes.eliminate import partials
from simjac._engine.passes.eliminate.labels import Algebra, Label

Edges = list[dict[int, Label]]


@dataclass
class LinearisedGraph:
    """Ids run through the inputs, then the intermediate vertices in order, then the outputs.

    `nodes` has the inputs (loads) and intermediates; `into[v]` has v's predecessors and labels.
    """

    nodes: list[Node]
    inputs: int
    into: Edges

    @property
    def vertices(self) -> range:
        return range(self.inputs, len(self.nodes))

    @property
    def outputs(self) -> range:
        return range(len(self.nodes), len(self.into))

    @cached_property
    def reach(self) -> tuple[list[int], list[int]]:
        """As bits: the inputs below each vertex, and the outputs above it."""
        below = [1 << v if v < self.inputs else 0 for v in range(len(self.into))]
        above = [0] * len(self.nodes) + [1 << i for i in range(len(self.outputs))]
        for vertex, sources in enumerate(self.into):
            for source in sources:
                below[vertex] |= below[source]
        for vertex in reversed(range(len(self.into))):
            for source in self.into[vertex]:
                above[source] |= above[vertex]
        return below, above

    def breadth(self) -> int:
        """About the products that a good order takes, found without eliminating anything."""
        below, above = self.reach
        through = sum(min(below[v].bit_count(), above[v].bit_count()) for v in self.vertices)
        return through + sum(below[output].bit_count() for output in self.outputs)


def _accumulate(algebra: Algebra, edges: dict[int, Label], source: int, label: Label) -> None:
    total = algebra.add(edges[source], label) if source in edges else label
    if total is None:
        del edges[source]
    else:
        edges[source] = total


def _cancel_opposite_paths(into: Edges, inputs: int) -> None:
    """Gives (a - m) - (b - m) no edge from m, so that every order finds it independent of m."""
    forms: dict[int, dict[int, float]] = {}
    for vertex in range(inputs, len(into)):
        if any(label.node or label.mask for label in into[vertex].values()):
            continue
        form: dict[int, float] = {}
        for source, label in into[vertex].items():
            for base, scale in forms.get(source, {source: 1.0}).items():
                form[base] = form.get(base, 0.0) + label.scale * scale
        if not all(form.values()):
            form = {base: scale for base, scale in form.items() if scale}
            into[vertex] = {base: Label(scale) for base, scale in form.items()}
        if len(form) <= tuning.MAX_AFFINE_TERMS:
            forms[vertex] = form


def linearise(
    algebra: Algebra, outputs: Sequence[Sequence[tuple[Node, Label]]], differentiation: int
) -> LinearisedGraph:
    """Each output is a weighted sum of nodes."""
    found = partials.under((node for output in outputs for node, _ in output), differentiation)
    loads = [node for node in found if node.op == "load"]
    nodes = loads + [node for node in found if node.op != "load" and unpaired(node) is node]
    ids = {node: i for i, node in enumerate(nodes)}
    into: Edges = [{} for _ in range(len(nodes) + len(outputs))]
    for node, edges in zip(nodes, into):
        for slot in partials.followed(node, differentiation):
            if (label := partials.partial(algebra, node, slot)) is not None:
                if any(part.linear for part in (label.node, label.mask) if part):
                    raise TypeError(
                        "A custom_jvp rule is not linear in its tangents, so it gives no Jacobian. "
                        "To clip or rescale a gradient, use jax.custom_vjp."
                    )
                _accumulate(algebra, edges, ids[unpaired(node.args[slot])], label)
    for output, edges in zip(outputs, into[len(nodes) :]):
        for node, weight in output:
            _accumulate(algebra, edges, ids[unpaired(node)], weight)
    _cancel_opposite_paths(into, len(loads))
    return LinearisedGraph(nodes, len(loads), into)


class Elimination:
    """A copy of a graph, from which vertices are removed one at a time."""

    def __init__(self, algebra: Algebra, graph: LinearisedGraph) -> None:
        self.algebra = algebra
        self.into: Edges = [dict(edges) for edges in graph.into]
        self.out_of: list[dict[int, None]] = [{} for _ in graph.into]
        for target, edges in enumerate(self.into):
            for source in edges:
                self.out_of[source][target] = None
        self.order: list[int] = []
        self.products = 0  # of two labels, neither being 1 or -1
        self.work = 0  # all products

    def eliminate(self, vertex: int) -> None:
        """Joins each predecessor to each successor."""
        multiply, sources = self.algebra.multiply, self.into[vertex]
        costly = sum(not label.is_unit for label in sources.values())
        for target in self.out_of[vertex]:
            edges = self.into[target]
            outer = edges.pop(vertex)
            self.products += 0 if outer.is_unit else costly
            self.work += len(sources)
            for source, inner in sources.items():
                if (label := multiply(outer, inner)) is not None:
                    _accumulate(self.algebra, edges, source, label)
                    if source in edges:
                        self.out_of[source][target] = None
                    else:
                        del self.out_of[source][target]
        for source in sources:
            del self.out_of[source][vertex]
        self.into[vertex], self.out_of[vertex] = {}, {}
        self.order.append(vertex)
