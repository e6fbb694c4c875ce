"""Elimination alone, on graphs made by hand, against closed forms."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from simjac._engine.ir.builder import NUMPY_OPERATIONS, Builder
from simjac._engine.ir.nodes import Buffer, evaluated, reachable
from simjac._engine.passes.eliminate import orders
from simjac._engine.passes.eliminate.labels import ONE, Algebra, Label, is_masked
from simjac._engine.passes.eliminate.linearised import linearise

FLOAT = np.dtype(float)
POINT = np.array([[0.3, 1.1, -0.7], [2.0, -0.5, 0.0], [1.5, 0.25, 3.0]])
FUNCTIONS = NUMPY_OPERATIONS | {"div": np.divide, "is_masked": is_masked}


@pytest.fixture
def algebra():
    return Algebra(Builder(), FLOAT)


def inputs(algebra):
    """A load of each row of `POINT`."""
    buffer = Buffer(POINT.size, FLOAT, active=True)
    return [algebra.nodes.load(buffer, algebra.nodes.iota(3), 3 * row) for row in range(3)]


def value(root):
    known = {}
    for node in reachable([root], evaluated):
        if node.is_static or node.op == "load":
            known[node] = node.data if node.is_static else POINT[node.data[1] // 3]
        else:
            fun = FUNCTIONS.get(node.op) or getattr(np, node.op)
            with np.errstate(all="ignore"):
                known[node] = fun(*[known[arg] for arg in node.args])
    return np.broadcast_to(known[root], 3)


def graph_of(algebra, outputs):
    return linearise(algebra, [[(node, ONE)] for node in outputs], 1)


def jacobian(algebra, graph, order):
    rows = orders.run(algebra, graph, order).into[graph.outputs.start :]
    return [{s: value(algebra.value(label)) for s, label in row.items()} for row in rows]


def test_every_order_gives_the_same_jacobian(algebra):
    (x, y, _), apply = inputs(algebra), algebra.nodes.apply
    u = apply("sin", apply("mul", x, y))
    graph = graph_of(algebra, [apply("add", u, x), apply("exp", u)])
    a, b, _ = POINT
    slope, grown = np.cos(a * b), np.exp(np.sin(a * b))
    expected = [[slope * b + 1, slope * a], [grown * slope * b, grown * slope * a]]
    for order in itertools.permutations(graph.vertices):
        rows = jacobian(algebra, graph, order)
        assert_allclose([[row[0], row[1]] for row in rows], expected, 1e-14)


def test_the_order_decides_the_cost(algebra):
    """With two inputs and one output, each link of a chain costs two products forwards."""
    (x, y, _), apply = inputs(algebra), algebra.nodes.apply
    graph = graph_of(algebra, [apply("sin", apply("sin", apply("sin", apply("mul", x, y))))])
    costs = [orders.run(algebra, graph, order).products for order in ("forward", "reverse")]
    assert costs == [6, 4]
    best = orders.eliminate(algebra, graph, "auto", lambda rows: list(rows[0].values()))
    assert best.products == 4


@pytest.mark.parametrize("order", ["forward", "reverse"])
def test_opposite_paths_leave_no_edge(algebra, order):
    (x, y, mean), apply = inputs(algebra), algebra.nodes.apply
    gap = apply("sub", apply("sub", x, mean), apply("sub", y, mean))
    (row,) = jacobian(algebra, graph_of(algebra, [apply("sin", gap)]), order)
    assert set(row) == {0, 1}


@pytest.mark.parametrize("order", ["forward", "reverse"])
def test_a_mask_stops_an_infinite_partial(algebra, order):
    (_, y, _), apply, zero = inputs(algebra), algebra.nodes.apply, algebra.nodes.const(0, FLOAT)
    root = apply("select", apply("gt", y, zero), apply("sqrt", y), y)
    (row,) = jacobian(algebra, graph_of(algebra, [root]), order)
    assert_allclose(row[0], [0.5 / np.sqrt(2), 1, 1])


def test_a_stored_label_tells_masked_from_zero(algebra):
    x, y, _ = inputs(algebra)
    stored = value(algebra.encode(Label(-1.0, y, algebra.nodes.apply("gt", y, x))))
    assert_array_equal(stored, [-2, 0, 0])
    assert_array_equal(is_masked(stored), [False, True, False])


def test_a_rule_is_followed_in_its_own_differentiation_only(algebra):
    (x, y, _), nodes = inputs(algebra), algebra.nodes
    change = nodes.apply("mul", y, nodes.raw("tangent", (x,), FLOAT, 1))
    ruled = nodes.raw("carry", (nodes.apply("sin", x), change), FLOAT, 1)
    for number, slope in [(1, POINT[1]), (2, np.cos(POINT[0]))]:
        (row,) = jacobian(algebra, linearise(algebra, [[(ruled, ONE)]], number), "reverse")
        assert_allclose(row[0], slope)
