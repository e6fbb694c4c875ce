"""Operations on grids: which axes to unroll, and when to store a node in place of inlining it.

Axes are unrolled lazily. An array starts as one node with a lane for each element, and an axis is
unrolled only once its elements differ in expression, share a producer, or are summed.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.builder import equals
from simjac._engine.ir.nodes import (
    ELEMENTARY,
    INDEX,
    LEAVES,
    ONCE,
    Buffer,
    Node,
    reachable,
    unpaired,
)
from simjac._engine.ir.program import Program, Term
from simjac._engine.ir.zeros import Zeros
from simjac._engine.limits import TooBroad
from simjac._engine.passes.lanes.grid import Grid, broadcast, compress
from simjac._engine.passes.lanes.stores import Stores
from simjac._engine.passes.lanes.thinning import Use, thinned
from simjac._engine.tuning import Budget


def _completed(lanes: np.ndarray, known: np.ndarray, shape: Sequence[int], size: int) -> np.ndarray:
    """A lane map with its masked places filled in.

    A shift becomes a rotation, since rotations commute: repeated stencils then share their nodes.
    """
    lanes, known = np.broadcast_to(lanes, shape), np.broadcast_to(known, shape)
    if lanes.size == size:
        places = np.arange(size, dtype=INDEX).reshape(shape)
        shifts = (lanes - places)[known]
        if (shifts == shifts[0]).all():
            return (places + shifts[0]) % size
    return np.where(known, lanes, lanes[known].min())


def _without_repeats(
    lanes: np.ndarray, positions: np.ndarray, size: int
) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    """Splits a few uses of every lane, as in flattened symmetric matrices, into one use each."""
    if size and size < lanes.size <= tuning.SHORT * size and lanes.size % size == 0:
        uses = lanes.reshape(size, -1)
        if (uses == np.arange(size)[:, None]).all():
            return zip(uses.T, positions.reshape(size, -1).T)
    return [(lanes, positions)]


class Scalariser:
    def __init__(self, program: Program, budget: Budget) -> None:
        self.program = program
        self.nodes = program.nodes
        self.budget = budget
        self._by_serial: dict[int, Node] = {}
        self._stores, self._zeros = Stores(program), Zeros(program.nodes, program.producer)
        self._copies: dict[Node, dict[Node, Node]] = {}  # of each node, by their lanes

    @property
    def is_wide(self) -> bool:
        return self.budget.shared == tuning.WIDE["shared"]

    def widen(self) -> None:
        """From here on, keeps each entry of a small matrix in a node of its own."""
        # A wide plan may prove too broad, and the plan of last resort must not.
        if self.budget.breadth < math.inf:
            self.budget = self.budget._replace(**tuning.WIDE)

    def node(self, serial: Any) -> Node:
        return self._by_serial[int(serial)]

    def distinct(self, grid: Grid) -> list[Node]:
        return [self.node(serial) for serial in np.unique(grid.serials)]

    def grid(
        self,
        shape: Sequence[int],
        extent: Sequence[int],
        unrolled: Sequence[int],
        nodes: list[Node],
    ) -> Grid:
        """`nodes` lie along the unrolled axes of `extent`, and their lanes along the others."""
        self._by_serial.update((node.serial, node) for node in nodes)
        across = [n if axis in unrolled else 1 for axis, n in enumerate(extent)]
        along = [1 if axis in unrolled else n for axis, n in enumerate(extent)]
        serials = np.array([node.serial for node in nodes], INDEX).reshape(across)
        if any(node.lanes for node in nodes):
            lanes = self.nodes.iota(math.prod(along)).data.reshape(along)
        else:
            lanes = np.zeros([1] * len(extent), INDEX)
        return Grid(tuple(shape), nodes[0].dtype, compress(serials), lanes)

    def of_buffer(self, buffer: Buffer, shape: Sequence[int]) -> Grid:
        return self.grid(shape, shape, (), [self.program.whole(buffer)])

    def of_columns(self, columns: list[Node], rows: int) -> Grid:
        return self.grid([rows, len(columns)], [rows, len(columns)], [1], columns)

    def of_constant(self, array: np.ndarray) -> Grid:
        if not array.size:
            return Grid(array.shape, array.dtype, *[np.zeros(array.shape, INDEX)] * 2)
        values = compress(array)
        return self.grid(array.shape, values.shape, (), [self.nodes.table(values)])

    def weight(self, nodes: Iterable[Node], cap: int, function: int = 0) -> int:
        """How many operations a copy of `nodes` on other lanes has; counting stops past `cap`.

        An elementary function of many lanes counts as `function` more.
        """
        stack = [unpaired(node) for node in nodes if node.lanes and node.op not in LEAVES]
        seen = set(stack)
        while stack and len(seen) <= cap:
            for arg in map(unpaired, stack.pop().args):
                if arg.lanes and arg not in seen and arg.op not in LEAVES:
                    seen.add(arg)
                    stack.append(arg)
        is_dear = lambda node: node.op in ELEMENTARY and node.lanes >= tuning.MANY_LANES
        return len(seen) + (function and function * sum(map(is_dear, seen)))

    def with_copy(self, node: Node) -> Node:
        """An elementary function, paired with a stored copy if the back end may need one."""
        if not self.budget.copies_functions or node.op not in ELEMENTARY:
            return node
        copy = self._stores.of((self.nodes.apply("stop", node, data=ONCE),))
        return self.nodes.raw("ruled", (node, copy), node.dtype, ONCE)

    def remap(self, node: Node, lane: Node) -> Node:
        """`node` at other lanes: recomputed there, or loaded if that would cost too much."""
        if not node.lanes or lane is self.nodes.iota(node.lanes):
            return node
        copies = self._copies.setdefault(node, {})
        if lane not in copies:
            (short,) = self._stores.shortened([node])
            read = sum(own.lanes for own in (*copies, lane))
            budget = self._budget_for(node, lane, read)
            weight = budget and self.weight([short], budget, self.budget.function)
            if weight > budget and self._may_store(short, lane):
                self._refuse_a_long_stencil(short)
                short = self._stores.replace(node, short, copies)
            elif weight > tuning.LONG_COPY and read > tuning.MANY_READS * node.lanes:
                self.program.has_copies = True
            copies[lane] = self.nodes.remap(short, lane)
        return copies[lane]

    def _budget_for(self, node: Node, lane: Node, read: int) -> int:
        """The most operations to compute again, if so many lanes are read in all; 0 for any."""
        if read <= 1.5 * node.lanes:
            is_most = 2 * lane.lanes > node.lanes
            return max(self.budget.inlined, self.budget.summed // 8) if is_most else 0
        # Storing hides sparsity from the kernel, so only a value with no edges is eager.
        if node.active:
            return self.budget.inlined
        is_often = read > tuning.MANY_READS * node.lanes
        return self.budget.recomputed if is_often else tuning.WORTH_STORING

    def _may_store(self, node: Node, lane: Node) -> bool:
        """Its kernel would repeat all the scalars under it: in a long chain, every earlier step."""
        if node.active or lane.lanes > tuning.MANY_ROWS:
            return True
        if self.weight([node], self.budget.summed // 8) > self.budget.summed // 8:
            return True
        scalars = sum(not own.lanes and own.op not in LEAVES for own in reachable([node]))
        return scalars <= tuning.WORTH_STORING * lane.lanes

    def _refuse_a_long_stencil(self, heavy: Node) -> None:
        """Fused steps of a stencil repeat each other's work, so a run of them is best cut short."""
        if heavy.active and self.budget.shifts < math.inf:
            stored = {load.data[0] for load in self._stores.loads.values() if load.active}
            read = Counter(node.data[0] for node in reachable([heavy]) if node.op == "load")
            # With no sign of an earlier step, only a reach too long for one step counts.
            most = self.budget.shifts
            is_far = lambda b: heavy.lanes <= b.size < read[b] * heavy.lanes / (1.5 * most)
            if any(read[b] > most if b in stored else b.active and is_far(b) for b in read):
                raise TooBroad

    def _remap_static(self, node: Node, lanes: np.ndarray, along: Sequence[int]) -> Node:
        if not node.lanes:
            return node
        lanes = np.broadcast_to(lanes, along)
        if lanes.size == node.lanes:
            identity = self.nodes.iota(node.lanes).data.reshape(along)
            if lanes.flat[1] == 1 and np.array_equal(lanes, identity):
                return node
        return self.remap(node, self.nodes.table(lanes))

    def _one_node(self, serials: np.ndarray, lanes: np.ndarray, along: Sequence[int]) -> Node:
        """The node for elements that may belong to several, chosen by static masks."""
        first, *others = np.unique(serials) if serials.size > 1 else serials.flat
        if not others:
            return self._remap_static(self.node(first), lanes, along)
        result = None
        for serial in (first, *others):
            mine = serials == serial
            node = self.node(serial)
            node = self._remap_static(node, _completed(lanes, mine, along, node.lanes), along)
            mask = self.nodes.table(np.broadcast_to(mine, along))
            result = node if result is None else self.nodes.apply("select", mask, node, result)
        assert result is not None
        return result

    def _gathered(self, grid: Grid) -> Grid:
        """The same elements as loads from one buffer."""
        serials, which = np.unique(grid.serials, return_inverse=True)
        nodes = tuple(map(self.node, serials))
        sizes = np.array([max(node.lanes, 1) for node in nodes])
        which = which.reshape(grid.serials.shape)
        lanes = (np.cumsum(sizes) - sizes)[which] + np.where(sizes[which] > 1, grid.lanes, 0)
        load = self._stores.of(nodes)
        self._by_serial[load.serial] = load
        serial = np.full([1] * len(grid.shape), load.serial, INDEX)
        return Grid(grid.shape, grid.dtype, serial, lanes.astype(INDEX))

    def align(self, grid: Grid, extent: Sequence[int], unrolled: Sequence[int]) -> list[Node]:
        """A node for each position on the unrolled axes, with a lane for each on the others."""
        along = [1 if axis in unrolled else n for axis, n in enumerate(extent)]
        across = [n if axis in unrolled else 1 for axis, n in enumerate(extent)]

        def part(array: np.ndarray, position: tuple[int, ...]) -> tuple[Any, ...]:
            return tuple(
                (p, p + 1) if axis in unrolled and array.shape[axis] > 1 else (0, None)
                for axis, p in enumerate(position)
            )

        def cut(array: np.ndarray, key: tuple[Any, ...]) -> np.ndarray:
            cuts: Any = (*(slice(*bounds) for bounds in key), ...)
            return array[cuts]

        keys = [(part(grid.serials, p), part(grid.lanes, p)) for p in np.ndindex(*across)]
        if any(axis not in unrolled for axis in grid.unrolled_axes):
            most = max(len(np.unique(cut(grid.serials, key))) for key in {k for k, _ in keys})
            if most > tuning.MAX_SELECTED:
                return self.align(self._gathered(grid), extent, unrolled)
        nodes = {
            key: self._one_node(cut(grid.serials, key[0]), cut(grid.lanes, key[1]), along)
            for key in dict.fromkeys(keys)
        }
        return [nodes[key] for key in keys]

    def _inputs(self, grid: Grid) -> list[Node]:
        return [
            node for node in reachable(self.distinct(grid)) if node.op == "load" and node.active
        ]

    def _widens(self, grids: Sequence[Grid], shared: Grid, axis: int, length: int) -> bool:
        """Whether unrolling would give each lane many more inputs than it has."""
        is_wide = len(self._inputs(shared)) >= length
        return not is_wide and any(self.reads_along(grid, axis) for grid in grids)

    def reads_along(self, grid: Grid, axis: int) -> bool:
        """Whether the elements along `axis` depend on different inputs, as neighbours do."""
        if grid.lanes.shape[axis] == 1:
            return False
        along = np.moveaxis(grid.lanes, axis, -1).reshape(-1, grid.lanes.shape[axis])[0]
        under = reachable(load.args[0] for load in self._inputs(grid))
        return any(
            np.ptp(n.data.take(along, mode="clip"))
            for n in under
            if n.op == "table" and n.dtype == INDEX
        )

    def _choose_axes(
        self, grids: Sequence[Grid], extent: Sequence[int], forced: Sequence[int]
    ) -> list[int]:
        differing = {axis for grid in grids for axis in grid.unrolled_axes}
        shared: dict[int, Grid] = {}
        for grid in grids:
            spread = [a for a, n in enumerate(extent) if n > max(1, grid.lanes.shape[a])]
            if spread and any(n.lanes and n.op not in LEAVES for n in self.distinct(grid)):
                shared.update(dict.fromkeys(spread, grid))
        chosen = list(forced)
        positions = math.prod(extent[axis] for axis in chosen)
        # A sum's terms are gone after it, so they count for less than the nodes that stay.
        most = self.budget.positions * (min(positions, 3) if positions > 4 else 1)
        candidates = (differing | set(shared)) - set(forced)
        for axis in sorted(candidates, key=lambda a: (a not in differing, extent[a], -a)):
            length = extent[axis]
            left = math.prod(extent) // (positions * length)
            if axis in differing:
                # A few long pieces laid end to end are better joined by masks.
                pieces = max(len(np.unique(g.serials)) for g in grids if axis in g.unrolled_axes)
                pays = length <= 4 or 2 * pieces > length or (length <= tuning.SHORT and left >= 64)
            else:
                roomy = length <= tuning.SHORT and left >= 64
                pays = length <= self.budget.shared or (
                    roomy and not self._widens(grids, shared[axis], axis, length)
                )
            room = min(most, tuning.TINY_ARRAY_POSITIONS) if left < tuning.TINY_ARRAY else most
            if pays and positions * length <= room:
                chosen.append(axis)
                positions *= length
        return sorted(chosen)

    @staticmethod
    def _extent(grids: Sequence[Grid]) -> list[int]:
        shapes = [array.shape for grid in grids for array in (grid.serials, grid.lanes)]
        return list(np.broadcast_shapes(*shapes))

    def elementwise(
        self, fun: Callable[..., Node], grids: Sequence[Grid], forced: Sequence[int] = ()
    ) -> Grid:
        shape = np.broadcast_shapes(*[grid.shape for grid in grids])
        grids = [broadcast(grid, shape) for grid in grids]
        extent = self._extent(grids)
        unrolled = self._choose_axes(grids, extent, forced)
        operands = [self.align(grid, extent, unrolled) for grid in grids]
        return self.grid(shape, extent, unrolled, [fun(*args) for args in zip(*operands)])

    def apply(self, op: str, *operands: Grid | int) -> Grid:
        like = next(grid for grid in reversed(operands) if isinstance(grid, Grid))
        grids = [
            g if isinstance(g, Grid) else self.of_constant(np.array(g, like.dtype))
            for g in operands
        ]
        if self.is_wide and op in ("add", "mul"):
            return self.elementwise(self.times if op == "mul" else self._plus, grids)
        if self.is_wide and op == "sub":
            return self.elementwise(self._minus, grids)
        return self.elementwise(lambda *args: self.with_copy(self.nodes.apply(op, *args)), grids)

    def convert(self, grid: Grid, dtype: np.dtype) -> Grid:
        if grid.dtype == dtype:
            return grid
        return self.elementwise(lambda node: self.nodes.convert(node, dtype), [grid])

    def with_lanes_along(self, grid: Grid, axes: Sequence[int]) -> Grid:
        """The same elements, with lanes in row-major order that run at least along `axes`."""
        others = [axis for axis in range(len(grid.shape)) if axis not in axes]
        unrolled = [a for a in others if grid.shape[a] <= 4 or a in grid.unrolled_axes]
        while math.prod(grid.shape[axis] for axis in unrolled) > tuning.MAX_POSITIONS:
            unrolled.remove(max(unrolled, key=lambda axis: grid.shape[axis]))
        return self.grid(grid.shape, grid.shape, unrolled, self.align(grid, grid.shape, unrolled))

    def can_unroll(
        self, grids: Sequence[Grid], axes: Sequence[int], most: int = tuning.SHORT
    ) -> bool:
        """Whether reducing over `axes` is best written out inside the kernel."""
        shape = grids[0].shape
        differing = {axis for grid in grids for axis in grid.unrolled_axes}
        count = math.prod(shape[axis] for axis in axes)
        copies = math.prod(shape[axis] for axis in axes if axis not in differing)
        nodes = [node for grid in grids for node in self.distinct(grid)]
        if count > max(most, min(len(nodes), max(tuning.MAX_POSITIONS, self.budget.positions))):
            return False
        budget = self.budget.summed
        budget = min(budget, tuning.MAX_UNROLLED_TOTAL) if count == math.prod(shape) else budget
        copies = max(copies, count // len(nodes))
        return copies == 1 or copies * self.weight(nodes, budget // copies) <= budget

    def _plus(self, a: Node, b: Node) -> Node:
        return b if equals(a, 0) else a if equals(b, 0) else self.nodes.apply("add", a, b)

    def _minus(self, a: Node, b: Node) -> Node:
        return self._plus(a, self.nodes.apply("neg", b))

    def times(self, a: Node, b: Node) -> Node:
        """A term of a matrix product, in which a constant zero is no entry."""
        return a if equals(a, 0) else b if equals(b, 0) else self.nodes.apply("mul", a, b)

    def reduce(
        self, op: str, fun: Callable[..., Node], grids: Sequence[Grid], axes: Sequence[int]
    ) -> Grid:
        """Combines `fun` of the elements over short axes."""
        shape, extent = grids[0].shape, self._extent(grids)
        for axis in axes:
            extent[axis] = shape[axis]
        unrolled = self._choose_axes(grids, extent, axes)
        operands = [self.align(grid, extent, unrolled) for grid in grids]
        terms = np.array([fun(*args) for args in zip(*operands)], object)
        terms = terms.reshape([extent[axis] for axis in unrolled])
        terms = np.moveaxis(terms, [unrolled.index(axis) for axis in axes], range(-len(axes), 0))
        combine = self._plus if op == "add" else functools.partial(self.nodes.apply, op)
        count = math.prod(shape[axis] for axis in axes)
        nodes = [functools.reduce(combine, row) for row in terms.reshape(-1, count)]
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        return self.grid(
            [shape[axis] for axis in kept],
            [extent[axis] for axis in kept],
            [i for i, axis in enumerate(kept) if axis in unrolled],
            nodes,
        )

    def terms(self, grid: Grid, positions: np.ndarray | None = None) -> Iterator[Term]:
        """Adds each element at a static position, by default its own; negative ones are dropped."""
        return self._as_terms(list(thinned(self._zeros, self._uses(grid, positions))))

    def _as_terms(self, uses: Sequence[Use]) -> Iterator[Term]:
        for value, (_, places) in zip(self._stores.for_a_stage([use[0] for use in uses]), uses):
            yield Term(*self.nodes.positions(places), value, places.size)

    def _uses(self, grid: Grid, positions: np.ndarray | None) -> list[Use]:
        if positions is None:
            positions = np.reshape(self.nodes.iota(grid.size).data, grid.shape)
        positions = np.broadcast_to(positions, grid.shape)
        lanes = np.broadcast_to(grid.lanes, grid.shape)
        nodes = self.distinct(grid)
        cuts: list[tuple[Node, Any]] = []
        if grid.serials.size <= min(
            max(2 * len(nodes), tuning.SHORT), grid.size // grid.serials.size
        ):
            for at in np.ndindex(*grid.serials.shape):
                where = (p if n > 1 else slice(None) for p, n in zip(at, grid.serials.shape))
                cuts.append((self.node(grid.serials[at]), (*where, ...)))
        elif len(nodes) <= 8:
            cuts = [(n, np.broadcast_to(grid.serials == n.serial, grid.shape)) for n in nodes]
        else:
            flat = np.broadcast_to(grid.serials, grid.shape).reshape(-1)
            order = np.argsort(flat, kind="stable")
            cuts = list(zip(nodes, np.split(order, np.flatnonzero(np.diff(flat[order])) + 1)))
            positions, lanes = positions.reshape(-1), lanes.reshape(-1)
        return [
            (self._remap_static(node, mine, mine.shape), places)
            for node, cut in cuts
            for mine, places in _without_repeats(lanes[cut], positions[cut], node.lanes)
        ]

    def traced_terms(self, grid: Grid, base: Grid, offsets: np.ndarray) -> Iterator[Term]:
        """Adds each element at a traced `base`, negative to drop it, plus a static offset."""
        grids = [grid, broadcast(base, grid.shape)]
        grids.append(self.of_constant(np.broadcast_to(offsets.astype(INDEX), grid.shape)))
        window = [axis for axis, n in enumerate(grids[2].lanes.shape) if 1 < n <= 4][-2:]
        unrolled = self._choose_axes(grids, grid.shape, window)
        lanes = grid.size // math.prod(grid.shape[axis] for axis in unrolled)
        values, starts, shifts = (self.align(g, grid.shape, unrolled) for g in grids)
        for value, start, shift in zip(self._stores.for_a_stage(values), starts, shifts):
            shift, offset = self.nodes.split_offset(shift)
            yield Term(self.nodes.apply("add", start, shift), offset, value, lanes)

    def materialise(self, grid: Grid) -> Buffer:
        """A buffer that holds the elements in row-major order."""
        terms = list(self._as_terms(self._uses(grid, None)))
        value = terms[0].value
        if len(terms) == 1 and value.op == "load" and value.data[0].size == grid.size:
            if value is self.program.whole(value.data[0]):
                return value.data[0]
        return self.program.add_sum(grid.size, grid.dtype, terms, -0.0)
