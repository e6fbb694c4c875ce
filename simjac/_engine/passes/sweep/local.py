"""Sweeps clusters of neighbouring columns, each through only the rows that it reaches.

Colours spread a sweep over the whole problem, though its early steps touch little of it. That
wastes most where a column reaches far in the end, as in layers of message passing.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from simjac._engine import tuning
from simjac._engine.backends.cpu import clusters
from simjac._engine.ir.nodes import INDEX, Buffer
from simjac._engine.passes.sweep import run
from simjac._engine.passes.sweep.route import Product, Route
from simjac._engine.passes.sweep.sets import Csr, Sets


def clustered(table: Csr, width: int) -> np.ndarray:
    """Rows of `width` columns that share many rows of the table, padded with -1."""
    by_columns, found = table.tocsc(), []
    is_free = np.diff(by_columns.indptr) > 0
    for first in np.flatnonzero(is_free):
        if is_free[first]:
            rows = by_columns.indices[slice(*by_columns.indptr[first : first + 2])]
            rows = rows[:: 1 + len(rows) // tuning.SAMPLED_ROWS]
            ends = zip(table.indptr[rows].tolist(), table.indptr[rows + 1].tolist())
            near = np.concatenate([table.indices[start:end] for start, end in ends])
            near, shared = np.unique(near[is_free[near]], return_counts=True)
            own = np.sort(near[np.argsort(-shared, kind="stable")[:width]])
            is_free[own] = False
            found.append(np.pad(own, (0, width - len(own)), constant_values=-1))
    return np.array(found, INDEX)


class Local:
    """`reach(columns, ends)` gives the pattern of each end, where the sources stand for columns."""

    def __init__(
        self, route: Route, pattern: Sets, reach: Callable[[np.ndarray, Any], list[Sets]]
    ) -> None:
        graph, self.route = route.graph, route.by_columns()
        self.dtype = graph.storage.algebra.dtype
        self.width = max(tuning.CLUSTER_BYTES // self.dtype.itemsize, 1)
        self._columns = clustered(pattern.compact().table, self.width)
        self._places = np.full(pattern.table.shape[1] + 1, -1, INDEX)
        self._places[self._columns.ravel()] = np.arange(self._columns.size)
        self._places = self._places[:-1]
        links = route.links
        vertices = list(dict.fromkeys([*graph.sources, *(target for _, target, _ in links)]))
        found = dict(zip(vertices, reach(self._places // self.width, vertices)))
        counts = {vertex: own.column_counts for vertex, own in found.items()}
        work = sum(counts[source].sum() * (1 + size / source.size) for source, _, size in links)
        self.time = work * tuning.CLUSTER_ENTRY_TIME
        self._reached = found[graph.sink]
        self.size = self._reached.size * self.width
        self._stores = _stores([*((None, source) for source in graph.sources), *links], graph.sink)
        one = clusters.Room(
            1,
            max(self._stores.values()) + 1,
            max(len(self._places), *(vertex.size for vertex in vertices)),
            max(self.width, *(int(own.max()) for own in counts.values())),
        )
        each = sum(own.size * own.dtype.itemsize for own in one.arrays(self.width, self.dtype))
        fitting = max(int(graph.storage.program.memory_limit / 16 / each), 1)
        self.room = one._replace(workers=min(len(self._columns), tuning.MOST_WORKERS, fitting))
        self.scratch = self.room.workers * each

    @functools.cached_property
    def _wanted(self) -> Csr:
        return self._reached.table.sorted_indices()[self._reached.ids]

    def places(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where these entries lie in the result."""
        cluster, lane = np.divmod(self._places[columns], self.width)
        key = lambda down, across: down.astype(np.int64) * len(self._columns) + across
        keys = key(*self._wanted.tocoo().coords)
        return np.searchsorted(keys, key(rows, cluster)) * self.width + lane

    def from_colours(self, colours: np.ndarray, swept: Any) -> Any:
        """The result, from that of a coloured sweep."""
        rows, cluster = self._wanted.tocoo().coords
        picked = np.maximum(colours[self._columns], 0)[cluster]
        return swept.reshape(self._wanted.shape[0], -1)[rows[:, None], picked].reshape(-1)

    def _matrices(self, known: run.Known) -> Iterator[tuple[Any, ...]]:
        """For each link in turn: its matrix, its source and its target."""
        sources, total = self.route.graph.sources, len(self._places)
        ones = lambda size: jnp.ones(size, self.dtype)
        for source, start in zip(
            sources, itertools.accumulate((b.size for b in sources), initial=0)
        ):
            starts = np.clip(np.arange(total + 1) - start, 0, source.size)
            yield starts, np.arange(source.size), ones(source.size), source.size, 1, None, source
        for step in self.route.steps:
            if isinstance(step, Product):
                for source, values, indices in step.factors:
                    assert isinstance(indices, np.ndarray)
                    starts = np.searchsorted(indices[:, 1], np.arange(source.size + 1))
                    size = step.target.size
                    yield starts, indices[:, 0], known[values], size, 1, source, step.target
                for source in step.copied:
                    yield np.arange(2), np.arange(1), ones(1), 1, 1, source, step.target
            else:
                assert step.layer
                _, depth, height, after, *_ = step.layer
                values = run.layer_matrix(step, known, self.dtype).T.reshape(-1)
                starts, rows = height * np.arange(depth + 1), np.tile(np.arange(height), depth)
                yield starts, rows, values, height, after, *step.sources, *step.targets

    def native(self, *args: Any) -> list[Any]:
        links, written, stores = [], set(), self._stores
        for *matrix, source, target in self._matrices(dict(zip(self.route.needs, args))):
            ends = stores[source], stores[target], target not in written
            links.append(clusters.Link._make([*matrix, *ends]))
            written.add(target)
        end = stores[self.route.graph.sink]
        return [clusters.sweep(links, end, self.room, self._columns, self._wanted)]


def _stores(links: Sequence[Any], end: Buffer) -> dict[Buffer | None, int]:
    """A number for each vertex, which it gives up after its last use. The seeds, None, have 0."""
    # The links into one target may run in any order, so all count as the first, and as the last.
    turns = list(itertools.accumulate(a[1] is not b[1] for a, b in zip(links, [links[0], *links])))
    last: dict[Any, int] = {vertex: k for k, link in zip(turns, links) for vertex in link[:2]}
    last[end] = len(links)
    numbers: dict[Buffer | None, int] = {None: 0}
    busy_until = [last[None]]
    for k, (_, target, *_) in zip(turns, links):
        if target not in numbers:
            free = (number for number, until in enumerate(busy_until) if until < k)
            number = numbers[target] = next(free, len(busy_until))
            busy_until[number : number + 1] = [last[target]]
    return numbers
