"""Carries a sparsity pattern through a coarse graph, and into the calls that have one."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Call, Layout, Linearisation
from simjac._engine.passes.join import calls
from simjac._engine.passes.join.coarse import CoarseGraph
from simjac._engine.passes.join.matrix import Group, Matrix
from simjac._engine.passes.lanes import opaque
from simjac._engine.passes.sweep import bodies, loops, sets
from simjac._engine.passes.sweep.bodies import Body
from simjac._engine.passes.sweep.sets import Csr, Sets, Unions


class Insides:
    """What is found once for all patterns and sweeps of one graph."""

    def __init__(self, graph: CoarseGraph) -> None:
        self.bodies = functools.cache(functools.partial(bodies.of_call, graph.storage))
        self.selector = functools.cache(_selector)


def _selector(matrix: Matrix) -> Csr:
    """The entries with constant indices."""
    rows, columns = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
    for group in matrix.groups:
        if group.is_static:
            _, down, across = group.kept()
            cells = np.array(list(group.cells), np.int32)
            rows.append((down[:, None] + cells[:, 0]).ravel())
            columns.append((across[:, None] + cells[:, 1]).ravel())
    return sets.of_entries(np.concatenate(rows), np.concatenate(columns), matrix.shape)


def _possible_rows(groups: Sequence[Group], size: int) -> np.ndarray:
    found = np.zeros(size, bool)
    for group in groups:
        if not group.rows.is_static:
            return ~np.zeros(size, bool)
        at = np.atleast_1d(group.rows.data)
        found[at[at >= 0, None] + np.unique([row for row, _ in group.cells])] = True
    return found


def _gathering(layout: Layout) -> Csr:
    """Selects all of each batch element."""
    rows = layout.by_batch()
    return sets.of_rows(np.arange(len(rows) + 1) * rows.shape[1], rows.ravel(), rows.size)


def _windows(size: int, count: int, window: int, stride: int, low: int, *gaps: int) -> Csr:
    """Along one axis, what lies under each of `count` windows."""
    spread, gap = gaps
    at = np.arange(count)[:, None] * stride + np.arange(window) * gap - low
    inside = (at >= 0) & (at % spread == 0) & (at // spread < size)
    return sets.of_entries(np.nonzero(inside)[0], at[inside] // spread, (count, size))


class Reach:
    """Unless it `looks_inside`, a call is dense within each element of its batch."""

    def __init__(self, insides: Insides, unions: Unions, looks_inside: bool = True) -> None:
        self._insides, self._unions, self._looks_inside = insides, unions, looks_inside

    def of_graph(
        self, graph: CoarseGraph, seeds: Mapping[Buffer, Sets], ends: Sequence[Buffer], width: int
    ) -> list[Sets]:
        found, steps = dict(seeds), graph.steps
        reads = [s.inputs if isinstance(s, Call) else graph.edges.get(s, ()) for s in steps]
        last = {buffer: i for i, own in enumerate([*reads, ends]) for buffer in own}
        for i, step in enumerate(steps):
            if isinstance(step, Call):
                about = graph.linearisation(step)
                given = {k: found[step.inputs[k]] for k in about.moving if step.inputs[k] in found}
                if given and about.kept:
                    outputs = [step.outputs[k] for k in about.kept]
                    found.update(zip(outputs, self._of_call(about, given, width)))
            elif edges := [
                (m, found[s]) for s, m in graph.edges.get(step, {}).items() if s in found
            ]:
                found[step] = self._unions.of([p for edge in edges for p in self._parts(*edge)])
            for buffer in reads[i]:
                if last[buffer] == i:
                    found.pop(buffer, None)
        return [found[end] if end in found else sets.empty(end.size, width) for end in ends]

    def _parts(self, matrix: Matrix, source: Sets) -> list[tuple[Csr, Sets]]:
        """A traced index may be anything."""
        parts = [(self._insides.selector(matrix), source)]
        if traced := [group for group in matrix.groups if not group.is_static]:
            rows = _possible_rows(traced, matrix.shape[0])
            columns = _possible_rows([group.transposed() for group in traced], matrix.shape[1])
            every = self._unions.of([(scipy.sparse.csr_array(columns[None]), source)])
            parts.append((scipy.sparse.csr_array(rows[:, None]), every))
        return parts

    def _of_call(self, about: Linearisation, given: dict[int, Sets], width: int) -> list[Sets]:
        """`given` has the sets of some inputs; the result has those of the kept outputs."""
        call = about.call
        if call.equation and not call.equation.is_layer and self._looks_inside:
            if (found := self._inside(call, given, width)) is not None:
                return [found[k] for k in about.kept]
        sources, targets = calls.layouts(about._replace(moving=list(given)))
        batch = self._unions.of(list(zip(map(_gathering, sources), given.values())))
        return [batch.rows(layout.elements()) for layout in targets]

    def _of_body(self, body: Body, given: Mapping[int, Sets], width: int) -> list[Sets]:
        seeds = {body.sources[i]: own for i, own in given.items()}
        return self.of_graph(body.graph, seeds, body.ends, width)

    def _inside(self, call: Call, given: dict[int, Sets], width: int) -> list[Sets] | None:
        assert call.equation
        has_bodies = call.equation.is_pulled or call.equation.eqn.primitive.name in ("scan", "cond")
        if has_bodies and not self._insides.bodies(call):
            return None
        if call.equation.is_pulled:
            return self._of_body(self._insides.bodies(call)[0], given, width)
        eqn, numbers = call.equation.eqn, call.equation.ends[0]
        name, given = eqn.primitive.name, {numbers[i]: own for i, own in given.items()}
        if name == "scan":
            (body,) = self._insides.bodies(call)
            step = functools.partial(self._of_body, body)
            return loops.of_scan(self._unions, call, body, step, given, width)
        if name == "cond":
            given = {i - 1: own for i, own in given.items()}
            branches = [self._of_body(body, given, width) for body in self._insides.bodies(call)]
            return [self._unions.either(own) for own in zip(*branches)]
        if name == "conv_general_dilated" and eqn.params["batch_group_count"] > 1:
            return None
        rule = {"dot_general": self._of_product, "conv_general_dilated": self._of_convolution}
        parts = [rule.get(name, self._of_pooling)(eqn, i, own) for i, own in given.items()]
        return [self._unions.either(parts)]

    def _summed(self, own: Sets, shape: Sequence[int], kept: Sequence[int]) -> Sets:
        """United along all axes but those `kept`, which come in that order."""
        return self._unions.of([(_gathering(Layout(tuple(shape), tuple(kept))), own)])

    def _of_product(self, eqn: Any, side: int, own: Sets) -> Sets:
        factor, output = opaque.factors(eqn)[side]
        return self._summed(own, *factor).rows(output.elements())

    def _slid(self, own: Sets, selectors: Sequence[Csr]) -> Sets:
        """Each axis of an array in turn through its selector."""
        shape = [selector.shape[1] for selector in selectors]
        for axis, selector in enumerate(selectors):
            before, after = (
                scipy.sparse.eye_array(math.prod(part), dtype=bool)
                for part in (shape[:axis], shape[axis + 1 :])
            )
            whole = scipy.sparse.kron(scipy.sparse.kron(before, selector, "coo"), after, "coo")
            selected = sets.of_entries(whole.row, whole.col, whole.shape)
            own, shape[axis] = self._unions.of([(selected, own)]), selector.shape[0]
        return own

    def _of_convolution(self, eqn: Any, side: int, own: Sets) -> Sets:
        params, out = eqn.params, eqn.outvars[0].aval.shape
        (image, weights), axes = (v.aval.shape for v in eqn.invars), params["dimension_numbers"]
        if side:
            features = self._summed(own, weights, axes[1][:1])
            return features.rows(Layout(out, tuple(axes[2][1:2])).elements())
        places = [(own[0], *own[2:]) for own in axes]
        geometry = zip(
            *([shape[d] for d in own[1:]] for shape, own in zip((image, out), places[::2])),
            [weights[d] for d in places[1][1:]],
            params["window_strides"],
            [low for low, _ in params["padding"]],
            params["lhs_dilation"],
            params["rhs_dilation"],
        )
        batch = image[places[0][0]]
        selectors = [_windows(batch, batch, 1, 1, 0, 1, 1), *(_windows(*g) for g in geometry)]
        pixels = self._slid(self._summed(own, image, places[0]), selectors)
        return pixels.rows(Layout(out, places[2]).elements())

    def _of_pooling(self, eqn: Any, side: int, own: Sets) -> Sets:
        """Or its transpose. A second operand only chooses among the first's entries."""
        params, (given, *_), (out,) = eqn.params, eqn.invars, eqn.outvars
        if side:
            return sets.empty(out.aval.size, own.table.shape[1])
        is_transposed = eqn.primitive.name == "select_and_scatter_add"
        ones = [1] * out.aval.ndim
        geometry = zip(
            *(var.aval.shape for var in ((out, given) if is_transposed else (given, out))),
            params["window_dimensions"],
            params["window_strides"],
            [low for low, _ in params["padding"]],
            params.get("base_dilation", ones),
            params.get("window_dilation", ones),
        )
        selectors = [_windows(*own) for own in geometry]
        return self._slid(own, [s.T.tocsr() for s in selectors] if is_transposed else selectors)
