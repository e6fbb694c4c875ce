"""Chooses the order of elimination. Its cost is the number of operations left alive afterwards."""

import heapq
import math
import random
from collections.abc import Callable, Sequence

from simjac._engine import tuning
from simjac._engine.ir.nodes import LEAVES, evaluated, reachable
from simjac._engine.passes.eliminate.labels import Algebra, Label
from simjac._engine.passes.eliminate.linearised import Elimination, LinearisedGraph

NAMES = ("auto", "forward", "reverse", "markowitz", "least_fill", "search")

# Picks the labels that will be used from what is left of the outputs' edges.
Wanted = Callable[[Sequence[dict[int, Label]]], Sequence[Label]]
Score = Callable[[Elimination, int], int]


def _markowitz(state: Elimination, vertex: int) -> int:
    return len(state.into[vertex]) * len(state.out_of[vertex])


def _fill(state: Elimination, vertex: int) -> int:
    """Edges made, less edges removed."""
    sources, targets = state.into[vertex].keys(), state.out_of[vertex]
    made = sum(len(sources - state.into[target].keys()) for target in targets)
    return made - len(sources) - len(targets)


def _greedy(state: Elimination, graph: LinearisedGraph, score: Score, budget: float) -> bool:
    scores = {vertex: score(state, vertex) for vertex in graph.vertices}
    heap = [(value, -vertex) for vertex, value in scores.items()]
    heapq.heapify(heap)
    while heap and state.work <= budget:
        value, vertex = heapq.heappop(heap)
        if scores.get(-vertex) == value:
            del scores[-vertex]
            neighbours = [*state.into[-vertex], *state.out_of[-vertex]]
            state.eliminate(-vertex)
            for other in neighbours:
                if other in scores and (new := score(state, other)) != scores[other]:
                    scores[other] = new
                    heapq.heappush(heap, (new, -other))
    return not scores


def run(
    algebra: Algebra, graph: LinearisedGraph, order: str | Sequence[int], budget: float = math.inf
) -> Elimination | None:
    """Eliminates every vertex, or gives up with None after `budget` products."""
    state = Elimination(algebra, graph)
    if order in ("markowitz", "least_fill"):
        score = _markowitz if order == "markowitz" else _fill
        return state if _greedy(state, graph, score, budget) else None
    if isinstance(order, str):
        order = graph.vertices if order == "forward" else graph.vertices[::-1]
    for vertex in order:
        state.eliminate(vertex)
        if state.work > budget:
            return None
    return state


def _trial(
    algebra: Algebra,
    graph: LinearisedGraph,
    order: str | Sequence[int],
    wanted: Wanted,
    budget: float,
) -> tuple[float, list[int], int]:
    """(cost, the order as a list, products tried), leaving no nodes behind."""
    with algebra.nodes.scratch():
        state = run(algebra, graph, order, budget)
        if state is None:
            return math.inf, [], int(budget)
        labels = wanted(state.into[graph.outputs.start :])
        live = reachable(map(algebra.value, labels), evaluated)
        cost = sum(node.op not in LEAVES and evaluated(node) == node.args for node in live)
        return cost, state.order, state.work


def _cheapest(
    algebra: Algebra, graph: LinearisedGraph, wanted: Wanted
) -> tuple[float, list[int], int]:
    names = ["markowitz", "reverse", "forward", "least_fill"]
    if len(graph.outputs) == 1:
        names[:2] = names[1::-1]
    best: tuple[float, list[int], int] = (math.inf, [], 0)
    budget = math.inf
    for name in names[: 3 if len(graph.vertices) > tuning.MAX_LEAST_FILL_VERTICES else 4]:
        trial = _trial(algebra, graph, name, wanted, budget)
        best = min(best, trial, key=lambda found: found[0])
        # Dead labels cost nothing, so an order with several times the products can still win.
        budget = 4 * best[2] + 100
    return best


def _anneal(algebra: Algebra, graph: LinearisedGraph, wanted: Wanted) -> list[int]:
    """From the cheapest heuristic, moves one vertex at a time."""
    cost, order, work = _cheapest(algebra, graph, wanted)
    least, best, rng = cost, order, random.Random(0)
    steps = min(
        tuning.SEARCH_WORK // (work + len(order) + 1), tuning.SEARCH_STEPS_PER_VERTEX * len(order)
    )
    for step in range(steps):
        moved = list(order)
        moved.insert(rng.randrange(len(order)), moved.pop(rng.randrange(len(order))))
        trial = _trial(algebra, graph, moved, wanted, 3 * work + 100)[0]
        temperature = 0.001 * least * (1 - step / steps)
        if trial <= cost - temperature * math.log(1 - rng.random()):
            cost, order = trial, moved
            if cost < least:
                least, best = cost, order
    return best


def eliminate(
    algebra: Algebra, graph: LinearisedGraph, order: str | Sequence[int], wanted: Wanted
) -> Elimination:
    if order == "auto":
        order = _cheapest(algebra, graph, wanted)[1]
    elif order == "search":
        order = _anneal(algebra, graph, wanted)
    state = run(algebra, graph, order)
    assert state is not None
    return state
