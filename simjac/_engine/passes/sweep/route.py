"""The steps that take columns through a coarse graph, and what they cost."""

import copy
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Call, Linearisation
from simjac._engine.jaxpr import jaxprs
from simjac._engine.passes.eliminate.labels import ONE
from simjac._engine.passes.join import applications, assembly, calls, masked
from simjac._engine.passes.join.coarse import CoarseGraph
from simjac._engine.passes.join.matrix import Matrix
from simjac._engine.passes.join.storage import Storage, count
from simjac._engine.passes.sweep.bodies import Body
from simjac._engine.passes.sweep.reach import Insides


class Factor(NamedTuple):
    """A matrix that takes `source`. Its indices are a buffer, or constant and sorted."""

    source: Buffer
    values: Buffer
    indices: np.ndarray | Buffer


class Product(NamedTuple):
    """Adds to `target` the products with some factors, and the buffers `copied` as they are."""

    target: Buffer
    factors: list[Factor]
    copied: list[Buffer]


class Application(NamedTuple):
    """A call's Jacobian, or its transpose. `inside` is its body, if native code sweeps that."""

    about: Linearisation
    sources: list[Buffer]
    targets: list[Buffer]
    inside: "tuple[Body, Route] | None"
    layer: "Layer | None"


class Layer(NamedTuple):
    """A product with a small matrix, which takes (blocks, depth, after) to (blocks, height, after).

    `side` is the matrix's operand, and `is_flipped` whether its first axis is the depth.
    """

    blocks: int
    depth: int
    height: int
    after: int
    side: int
    is_flipped: bool


def _layer(call: Call, reverse: bool) -> Layer | None:
    if not (call.equation and call.equation.is_layer):
        return None
    eqn, (moving,), is_pulled = call.equation.eqn, call.equation.moving, call.equation.is_pulled
    (summed, batch), side = eqn.params["dimension_numbers"], 1 - moving
    matrix, shape = (eqn.invars[i].aval.shape for i in (side, moving))
    if batch[0] or len(summed[0]) != 1 or len(matrix) > 2:
        return None
    (axis,), (inner,) = summed[moving], summed[side]
    blocks, depth, after = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    height, is_flipped = math.prod(matrix) // depth, inner == 0
    is_in_place = height == 1 or (after if side else blocks) == 1
    if not is_in_place or depth * height > tuning.MAX_SWEPT_LAYER:
        return None
    if is_pulled != reverse:
        depth, height, is_flipped = height, depth, not is_flipped
    return Layer(blocks, depth, height, after, side, is_flipped)


def _is_large_scan(call: Call) -> bool:
    if not (call.equation and call.equation.eqn.primitive.name == "scan"):
        return False
    body = jaxprs.closed(call.equation.eqn.params["jaxpr"]).jaxpr
    sizes = (getattr(v.aval, "size", 0) for eqn in jaxprs.all_equations(body) for v in eqn.outvars)
    return max(sizes, default=0) >= tuning.MIN_SWEPT_BODY


class _Edges(NamedTuple):
    target: Buffer
    matrices: dict[Buffer, Matrix]


def _is_identity(storage: Storage, matrix: Matrix) -> bool:
    (size, width), (first, *others) = matrix.shape, matrix.groups
    is_diagonal = size == width == first.lanes and first.rows is first.columns
    is_ones = not others and first.cells == {(0, 0): ONE}
    return is_diagonal and is_ones and first.rows is storage.nodes.iota(size)


class Route:
    """From the vertices `starts` forwards, or with `reverse` backwards."""

    def __init__(
        self,
        graph: CoarseGraph,
        starts: Sequence[Buffer],
        reverse: bool,
        insides: Insides,
        least_columns: int = tuning.MIN_SWEPT_COLUMNS,
    ) -> None:
        self.graph, self.reverse, self._insides = graph, reverse, insides
        self._is_narrow = sum(b.size for b in starts) < least_columns
        self._path, self._is_by_columns = list(self._walked(set(starts))), False

    def by_columns(self) -> "Route":
        """The same, with the entries of its factors sorted by column."""
        other = copy.copy(self)
        other._is_by_columns = True
        for name in ("steps", "needs"):
            vars(other).pop(name, None)
        return other

    def hasty(self) -> "Route | None":
        """The same without fine masks, if it has any."""
        if not any(own.about.call.has_fine_masks and not own.inside for own in self.applications):
            return None
        other = copy.copy(self)
        other.steps = [
            step._replace(about=step.about.hasty) if isinstance(step, Application) else step
            for step in self.steps
        ]
        return other

    def _walked(self, reached: set[Buffer]) -> Iterator[_Edges | Application]:
        edges = self.graph.edges
        if self.reverse:
            edges = {}
            for target, own in self.graph.edges.items():
                for source, matrix in own.items():
                    edges.setdefault(source, {})[target] = matrix.T
        for step in self.graph.steps[:: -1 if self.reverse else 1]:
            if isinstance(step, Buffer):
                if own := {b: matrix for b, matrix in edges.get(step, {}).items() if b in reached}:
                    reached.add(step)
                    yield _Edges(step, own)
            elif about := self.graph.reached_part(step, reached, self.reverse):
                ends = [step.inputs[i] for i in about.moving], [step.outputs[i] for i in about.kept]
                sources, targets = ends[::-1] if self.reverse else ends
                reached.update(targets)
                inside, layer = self._inside(about.call), _layer(step, self.reverse)
                yield Application(about, sources, targets, inside, layer)

    def _inside(self, call: Call) -> "tuple[Body, Route] | None":
        """A large scan with no other calls in it, or the pullback of one."""
        if self._is_narrow or not _is_large_scan(call) or not self._insides.bodies(call):
            return None
        (body,) = self._insides.bodies(call)
        starts = body.ends if self.reverse else list(body.sources.values())
        route = Route(body.graph, starts, self.reverse, self._insides, 0)
        is_open = all(step.inside or masked.is_product(step.about) for step in route.applications)
        return (body, route) if is_open and route.graph.is_static else None

    @property
    def applications(self) -> list[Application]:
        return [step for step in self._path if isinstance(step, Application)]

    @property
    def is_mostly_turned(self) -> bool:
        """Whether much of it is single operations of JAX's, which hold the columns first."""
        own = [step for step in self.applications if not masked.is_product(step.about)]
        turned = sum(target.size for step in own for target in step.targets)
        others = sum(step.target.size for step in self._path if isinstance(step, _Edges))
        return 4 * turned > others and all(step.about.call.is_one_operation for step in own)

    @property
    def is_chain(self) -> bool:
        """Whether every step is a matrix whose pattern is known."""
        return self.graph.is_static and all(step.layer for step in self.applications)

    @property
    def links(self) -> list[tuple[Buffer, Buffer, int]]:
        """Of a chain: the source, the target and the number of entries of each matrix."""
        found = []
        for step in self._path:
            if isinstance(step, _Edges):
                found += [(b, step.target, count(m.groups)) for b, m in step.matrices.items()]
            else:
                assert step.layer
                (source,), (target,) = step.sources, step.targets
                found.append((source, target, source.size * step.layer.height))
        return found

    @property
    def is_possible(self) -> bool:
        """A guard that needs the cotangents must see the true ones, and a history must fit."""
        storage = self.graph.storage
        if self.history * storage.algebra.dtype.itemsize > storage.program.memory_limit:
            return False
        abouts = [step.about for step in self.applications]
        is_guarded = not self.reverse and any(about.call.needs_cotangents for about in abouts)
        return not is_guarded and all(calls.directions(own)[self.reverse] for own in abouts)

    @functools.cached_property
    def widest(self) -> int:
        """The most rows that one step gives, a loop counting as its body."""
        sizes = [step.target.size for step in self._path if isinstance(step, _Edges)]
        for step in self.applications:
            sizes += [step.inside[1].widest] if step.inside else [b.size for b in step.targets]
        return max(sizes, default=1)

    @property
    def stacked(self) -> int:
        """The rows that its loops give, such as the history inside a pullback."""
        loops = [(step.targets, step.inside[1]) for step in self.applications if step.inside]
        return sum(sum(b.size for b in targets) + route.stacked for targets, route in loops)

    @property
    def held(self) -> int:
        """At most the rows that are alive at once."""
        steps = [step.about.call for step in self.applications]
        inside = (
            applications.kept_entries(own) + 3 * sum(b.size for b in own.outputs) for own in steps
        )
        return 8 * self.widest + max(inside, default=0)

    @property
    def history(self) -> int:
        """The entries that are kept for all columns."""
        return self.reverse * sum(
            applications.history_entries(s.about.call) for s in self.applications
        )

    @property
    def products(self) -> int:
        """For each column, counted as `Call.flops` are."""
        edges = (step.matrices.values() for step in self._path if isinstance(step, _Edges))
        entries = sum(count(matrix.groups) for own in edges for matrix in own)
        return entries + sum(step.about.call.flops for step in self.applications) // 2

    def time(self, is_native: bool) -> float:
        """Roughly the nanoseconds for each column."""
        total, (entry, row) = 0.0, tuning.SWEEP_TIMES[is_native]
        for step in self._path:
            if isinstance(step, _Edges):
                entries = sum(count(matrix.groups) for matrix in step.matrices.values())
                read = sum(min(b.size, count(m.groups)) for b, m in step.matrices.items())
                total += entry * entries + row * (step.target.size + read)
            elif step.layer and is_native:
                total += (entry * step.layer.depth / 2 + row) * step.targets[0].size
            elif step.inside and is_native:
                assert (equation := step.about.call.equation)
                length = 1 if equation.is_pulled else equation.eqn.params["length"]
                total += length * step.inside[1].time(True)
            elif masked.is_product(step.about):
                # `work` counts its result, and a factor that moves may be far larger.
                entries = sum(b.size for b in (*step.sources, *step.targets))
                excess = max(entries - 2 * step.about.call.outputs[0].size, 0)
                total += step.about.call.work + tuning.DENSE_ENTRY_TIME * excess
            else:
                turned = sum(b.size for b in (*step.sources, *step.targets))
                total += step.about.call.work + tuning.TURNED_ENTRY_TIME * turned
        return total

    @functools.cached_property
    def steps(self) -> list[Product | Application]:
        """The first use adds the stages that compute the entries of the edges."""
        for step in self.applications:
            self.graph.restate(step.about.call)
        return [self._product(*s) if isinstance(s, _Edges) else s for s in self._path]

    def _product(self, target: Buffer, matrices: dict[Buffer, Matrix]) -> Product:
        storage, product = self.graph.storage, Product(target, [], [])
        for source, matrix in matrices.items():
            if _is_identity(storage, matrix):
                product.copied.append(source)
                continue
            static = [group for group in matrix.groups if group.is_static]
            if static and self._is_by_columns:
                turned = [group.transposed() for group in static]
                values, indices = assembly.by_rows(storage, turned, target.size)
                product.factors.append(Factor(source, values, indices[:, ::-1]))
            elif static:
                values, indices = assembly.by_rows(storage, static, source.size)
                product.factors.append(Factor(source, values, indices))
            if traced := [group for group in matrix.groups if not group.is_static]:
                listed = storage.listed_indices(traced, matrix.shape)
                product.factors.append(Factor(source, storage.listed(traced, True), listed))
        return product

    @functools.cached_property
    def needs(self) -> list[Buffer]:
        """What it reads of the program."""
        found: list[object] = []
        for step in self.steps:
            if isinstance(step, Product):
                found += [part for factor in step.factors for part in factor[1:]]
            else:
                found += calls.coefficients(step.about.call)
        return list(dict.fromkeys(part for part in found if isinstance(part, Buffer)))
