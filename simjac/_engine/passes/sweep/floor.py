"""Chooses between eliminating a coarse graph and sweeping coloured columns through it.

Elimination is tried first, and counts its costs as it plans. A sweep is priced only once those are
large, first from a sample of its pattern and then from the whole.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simjac._engine import limits, tuning
from simjac._engine.backends.cpu import sparse_rows
from simjac._engine.ir.nodes import INDEX, Buffer
from simjac._engine.ir.program import Call
from simjac._engine.passes.join import dense
from simjac._engine.passes.join.coarse import CoarseGraph
from simjac._engine.passes.join.matrix import Dense, Entry, Matrix, collect
from simjac._engine.passes.join.storage import SPARSE_BYTES, count
from simjac._engine.passes.sweep import colouring, run, sets
from simjac._engine.passes.sweep.local import Local
from simjac._engine.passes.sweep.reach import Insides, Reach
from simjac._engine.passes.sweep.route import Route
from simjac._engine.passes.sweep.sets import Exhausted, Sets, Unions
from simjac._engine.request import Request


class _Dearer(Exception):
    """Elimination has come to cost more than a sweep."""


class _Pass(NamedTuple):
    """A sweep for some rows. It colours the columns, or in reverse those rows."""

    route: Route
    rows: np.ndarray
    colours: np.ndarray

    @property
    def total(self) -> int:
        return int(self.colours.max(initial=-1)) + 1


class Floor:
    def __init__(self, graph: CoarseGraph, request: Request, is_native: bool) -> None:
        self._graph, self._request, self._is_native = graph, request, is_native
        self._storage, self._insides = graph.storage, Insides(graph)
        self._starts = [0, *itertools.accumulate(source.size for source in graph.sources)]
        self.time = 0.0  # roughly the nanoseconds that the result takes
        self._height, self._width = graph.sink.size, self._starts[-1]

    def jacobians(self) -> list[Matrix]:
        """One for each source."""
        if self._is_sparser_inside_calls():
            return self._swept()
        self._storage.watch = self._compare
        try:
            found = self._graph.jacobians(self._request.order)
        except (_Dearer, limits.TooLargeError):
            if not self._routes:
                raise
            found = None
        finally:
            self._storage.watch = None
        if found is None:
            return self._swept()
        self.time = self._storage.time
        return self._thinned(found)

    def _thinned(self, found: list[Matrix]) -> list[Matrix]:
        """A matrix product may have filled a block in which most entries are always zero."""
        storage = self._storage
        blocks = [dense.merged(storage, matrix.dense) for matrix in found]
        size = max((block.buffer.size for own in blocks for block in own), default=0)
        if not (size and self._request.sparse and self._graph.is_static and self._routes):
            return found
        if self._sampled[0] > tuning.THINNED_DENSITY * size or not self._true_pattern:
            return found
        for matrix, own, start in zip(found, blocks, self._starts):
            matrix.dense = []
            for block in own:
                ids, table = self._pattern.rows(block.rows).compact()
                down, across = table[:, start + block.columns][ids].tocoo().coords
                at = across * len(block.rows) + down
                at = at if block.by_columns else down * len(block.columns) + across
                self._list(matrix, block.rows[down], block.columns[across], block.buffer, at)
        return found

    @functools.cached_property
    def _routes(self) -> dict[bool, Route]:
        """Those that are possible, by whether they run in reverse."""
        graph = self._graph
        both = [Route(graph, graph.sources, False, self._insides)]
        both.append(Route(graph, [graph.sink], True, self._insides))
        return {route.reverse: route for route in both if route.is_possible}

    @functools.cached_property
    def _times(self) -> list[float]:
        """For each column forwards, and for each row in reverse."""
        routes = map(self._routes.get, (False, True))
        return [route.time(self._is_native) if route else math.inf for route in routes]

    def _reach(
        self, columns: np.ndarray, ends: Sequence[Buffer], looks_inside: bool = True
    ) -> list[Sets]:
        """Their patterns, where each entry of the sources stands for one of `columns`, or none."""
        graph, width = self._graph, int(columns.max()) + 1
        uncoloured = min(self._times[0] * self._width, self._times[1] * self._height)
        work = tuning.LEAST_PATTERN_WORK + tuning.PATTERN_WORK_PER_NS * uncoloured
        unions = Unions(work, 2 * self._request.memory_limit / SPARSE_BYTES)
        whole, cuts = sets.singletons(columns, width), itertools.pairwise(self._starts)
        seeds = {source: whole.rows(slice(*cut)) for source, cut in zip(graph.sources, cuts)}
        # A dense result needs the pattern only for its colours, and so few can save little.
        is_few = min(self._height, self._width) <= tuning.CHUNK_COLUMNS[0]
        looks_inside = looks_inside and (self._request.sparse or not is_few)
        reach = Reach(self._insides, unions, looks_inside)
        return [own.compact() for own in reach.of_graph(graph, seeds, ends, width)]

    def _whole(self, looks_inside: bool) -> Sets | None:
        try:
            return self._reach(np.arange(self._width), [self._graph.sink], looks_inside)[0]
        except Exhausted:
            return None

    @functools.cached_property
    def _true_pattern(self) -> Sets | None:
        return self._whole(looks_inside=True)

    @functools.cached_property
    def _coarse_pattern(self) -> Sets:
        full = sets.of_rows([0, self._width], np.arange(self._width), self._width)
        return self._whole(looks_inside=False) or Sets(np.zeros(self._height, np.intp), full)

    @property
    def _pattern(self) -> Sets:
        return self._true_pattern or self._coarse_pattern

    def _is_sparser_inside_calls(self) -> bool:
        """Elimination takes a call to be dense within each element of its batch."""
        graph = self._graph
        hidden = [call for call in graph.calls if call.equation and not call.equation.is_layer]
        if not (self._request.sparse and hidden):
            return False
        if not (graph.is_static and self._width and self._routes):
            return False
        return self._pattern.size < self._coarse_pattern.size

    @functools.cached_property
    def _sampled(self) -> tuple[float, float]:
        """Low estimates of the entries, and of the time that a sweep takes."""
        size = min(tuning.SAMPLED_COLUMNS, self._width)
        columns = np.full(self._width, -1)
        columns[np.random.default_rng(0).choice(self._width, size, replace=False)] = range(size)
        try:
            entries = self._reach(columns, [self._graph.sink])[0].size * self._width / size
        except Exhausted:
            entries = self._height * self._width
        colours = max(entries / self._height, 1), max(entries / self._width, 1)
        return entries, min(time * own for time, own in zip(self._times, colours))

    def _compare(self) -> None:
        storage, limit = self._storage, self._request.memory_limit
        is_large = storage.table_bytes > min(tuning.LEAST_TABLE_BYTES, limit / 2)
        if not (is_large or storage.time > tuning.LEAST_ELIMINATION_NS) or not self._routes:
            return
        if is_large:
            own = sum(count(m.groups) for into in self._graph.edges.values() for m in into.values())
            room = SPARSE_BYTES * (tuning.TABLES_PER_ENTRY * self._sampled[0] + own)
            if storage.table_bytes > min(room, limit / 2) and self._sampled[0] * 16 < limit:
                raise _Dearer
        spent = storage.time / tuning.SWEEP_MARGIN
        if spent > min(self._times) and spent > self._sampled[1] and spent > self._least_time:
            if spent > sum(own.total * self._times[own.route.reverse] for own in self._passes):
                raise _Dearer

    @functools.cached_property
    def _choices(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows, longest first; and the least time if the first k of them go in reverse."""
        counts = self._pattern.counts
        order, tallest = (
            np.argsort(-counts, kind="stable"),
            self._pattern.column_counts.max(initial=0),
        )
        columns, rows = np.pad(counts[order], (0, 1)), np.arange(len(order) + 1.0)
        rows[-1] = tallest
        times = np.add(*(np.where(n > 0, t, 0) * n for t, n in zip(self._times, (columns, rows))))
        times[1:-1] *= 2  # two sweeps take twice the code, so must gain much
        return order, times

    @property
    def _least_time(self) -> float:
        return float(self._choices[1].min())

    @functools.cached_property
    def _passes(self) -> list[_Pass]:
        order, times = self._choices
        backward, forward = map(np.sort, np.split(order, [times.argmin()]))
        passes = []
        if (part := self._pattern.rows(forward)).size:
            colours = colouring.colours(part.compact().table)
            passes.append(_Pass(self._routes[False], forward, colours))
        if (part := self._pattern.rows(backward)).size:
            colours, used = np.full(self._height, -1, INDEX), np.flatnonzero(part.counts)
            is_guarded = any(call.needs_cotangents for call in self._graph.calls)
            colours[backward[used]] = np.arange(len(used))
            if not is_guarded and part.size < tuning.UNCOLOURED_DENSITY * len(used) * self._width:
                self._storage.check(part.size)
                colours[backward] = colouring.colours(part.table[part.ids].T.tocsr())
            passes.append(_Pass(self._routes[True], backward, colours))
        return passes

    def _swept(self) -> list[Matrix]:
        if self._request.sparse:
            self._storage.check(self._pattern.size, 2 * INDEX.itemsize + 8, what="The result")
        found = [Matrix((self._height, source.size)) for source in self._graph.sources]
        for own in self._passes:
            self.time += own.total * self._times[own.route.reverse]
            local = self._local(own)
            buffer = self._add_sweep(own, local)
            for matrix, start in zip(found, self._starts):
                self._read(own, local, buffer, matrix, start)
        return found

    def _local(self, own: _Pass) -> Local | None:
        """Clusters in place of the colours, if they are quicker."""
        route, time = own.route, own.total * self._times[False]
        if not (self._is_native and self._request.sparse and route.is_chain) or route.reverse:
            return None
        if len(self._passes) > 1 or time < tuning.LEAST_CLUSTERED_NS or not self._true_pattern:
            return None
        try:
            local = Local(route, self._pattern, self._reach)
        except Exhausted:
            return None
        fits = local.scratch + local.size * local.dtype.itemsize < self._request.memory_limit / 4
        return local if fits and local.time * tuning.SWEEP_MARGIN < time else None

    def _chunk(self, route: Route, total: int) -> int:
        """The columns of one sweep should stay in cache, and must fit in memory."""
        size = self._storage.algebra.dtype.itemsize
        least, most = tuning.CHUNK_COLUMNS
        cached = tuning.CHUNK_BYTES // route.widest, tuning.CACHED_BYTES // max(route.stacked, 1)
        wanted = min(max(int(min(cached)) // size, least), most)
        if self._is_native and route.is_mostly_turned:
            wanted = tuning.TURNED_COLUMNS
        room = max(int(self._request.memory_limit / 8 / (size * route.held)), 1)
        chunk = math.ceil(total / math.ceil(total / min(wanted, room)))
        return sparse_rows.padded(chunk) if self._is_native else chunk

    def _add_sweep(self, own: _Pass, local: Local | None) -> Buffer:
        graph, route, dtype = self._graph, (local or own).route, self._storage.algebra.dtype
        starts, ends = (graph.sources, [graph.sink])[:: -1 if route.reverse else 1]
        size = local.size if local else sum(end.size for end in ends) * own.total
        self._storage.check(size, dtype.itemsize)
        chunk = self._chunk(route, own.total)
        along = lambda way: functools.partial(run.in_chunks, way, starts, ends, own.colours, chunk)
        sweep = along(route)
        call = Call(
            functools.partial(sweep, False),
            route.needs,
            [Buffer(size, dtype)],
            2 * own.total * route.products,
            native=functools.partial(sweep, True),
            scratch=(chunk * route.held + route.history) * dtype.itemsize,
        )
        if local:
            call.fun = lambda *args: [local.from_colours(own.colours, *sweep(False, *args))]
            call.native, call.scratch = local.native, local.scratch
        elif hasty := route.hasty():
            fun, native = (functools.partial(along(hasty), flag) for flag in (False, True))
            call.hasty = Call(fun, call.inputs, call.outputs, native=native)
        self._storage.program.sweeps.append((own.total, route.reverse))
        return self._storage.program.add_call(call)[0]

    def _read(
        self, own: _Pass, local: Local | None, buffer: Buffer, matrix: Matrix, start: int
    ) -> None:
        """Adds to `matrix`, whose columns begin at `start`, the entries that a sweep found."""
        storage, end = self._storage, start + matrix.shape[1]
        ids, table = self._pattern.rows(own.rows).compact()
        part = Sets(ids, table[:, start:end] if matrix.shape[1] < self._width else table)
        if not part.size:
            return
        rows = own.rows[part.counts > 0]
        columns = np.flatnonzero(np.bincount(part.table.indices))
        is_reverse = own.route.reverse
        used = own.colours[rows if is_reverse else start + columns]
        is_full = part.size == len(rows) * len(columns) or not self._request.sparse
        if is_full and not local and len(used) == np.count_nonzero(own.colours >= 0) == own.total:
            cut = (self._width, used, start + columns) if is_reverse else (own.total, rows, used)
            matrix.dense.append(Dense(rows, columns, self._cut(buffer, *cut)))
            return
        storage.check(part.size)
        entries = part.table.sorted_indices()[part.ids]
        rows, columns = own.rows.astype(INDEX).repeat(part.counts), entries.indices
        if local:
            at = local.places(rows, start + columns)
        elif is_reverse:
            at = own.colours[rows] * self._width + start + columns
        else:
            at = rows * own.total + own.colours[start + columns]
        self._list(matrix, rows, columns, buffer, at)

    def _list(
        self, matrix: Matrix, rows: np.ndarray, columns: np.ndarray, buffer: Buffer, at: np.ndarray
    ) -> None:
        """Adds entries, which lie at these places in `buffer`."""
        storage, nodes = self._storage, self._storage.nodes
        if not (
            len(at) and (label := storage.algebra.of(nodes.load(buffer, *nodes.positions(at))))
        ):
            return
        entry = Entry(len(at), *nodes.positions(rows), *nodes.positions(columns), label)
        matrix.groups += collect(storage.algebra, matrix.shape, [entry]).groups

    def _cut(self, buffer: Buffer, width: int, rows: np.ndarray, columns: np.ndarray) -> Buffer:
        size = len(rows) * len(columns)
        if size == buffer.size and all((np.diff(own) == 1).all() for own in (rows, columns)):
            return buffer
        cut = lambda flat: dense.take(dense.take(flat.reshape(-1, width), rows), columns, 1)
        return self._storage.program.compute(cut, [buffer], size, buffer.dtype)
