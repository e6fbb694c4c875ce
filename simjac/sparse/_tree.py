"""The analysis of a symmetric pattern: an order of elimination, and its tree of dense fronts.

A front eliminates a run of consecutive columns at once. What that leaves, on the rows below
them, it hands to its parent: the front that holds the first of those rows.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from simjac.sparse._memory import require_memory

# Fronts narrower than this cost more in Python than in arithmetic, and so are merged.
_NARROW = 32
# Nested dissection takes about this many operations for each edge of the graph.
_DISSECTION = 20_000


class Front(NamedTuple):
    start: int  # its columns, in the order of elimination
    stop: int
    below: np.ndarray  # the later rows that they touch
    parent: int  # or -1
    places: np.ndarray  # of `below`, among the parent's columns and then its own `below`
    entries: slice  # its part of `Tree.source` and `Tree.target`

    @property
    def width(self) -> int:
        return self.stop - self.start


def _twins(pattern: Any) -> np.ndarray:
    """Gives one number to rows with equal patterns, such as those of one atom."""
    marks = np.random.default_rng(0).integers(2**63, size=pattern.shape[0], dtype=np.uint64)
    sums = np.add.reduceat(marks[pattern.indices], pattern.indptr[:-1])
    _, first, label = np.unique(sums, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[label]


def _cheapest_order(graph: Any, weight: float) -> list[np.ndarray]:
    """The order, and in it each node's parent and the entries of its column of the factor."""
    import feral

    lower = scipy.sparse.tril(graph, format="csc")
    indices = lower.indptr.astype(np.int64), lower.indices.astype(np.int64)
    matrix = feral.CscMatrix(graph.shape[0], *indices, np.ones(lower.nnz))
    flops = lambda found: weight**3 * np.sum(np.square(found.col_counts, dtype=float))
    best = feral.analyze(matrix, ordering="amf")
    if flops(best) > _DISSECTION * lower.nnz:
        best = min(best, feral.analyze(matrix, ordering="metis"), key=flops)
    return [np.asarray(x, np.int64) for x in (best.perm, best.etree_parent, best.col_counts)]


def _merge(parents: list[int], widths: list[int], heights: list[float]) -> list[int]:
    """For each node, the later one whose front it joins, or itself. `widths` is updated."""
    count = len(parents)
    joins, zeros = list(range(count)), [0.0] * count
    waiting: dict[int, int] = {}  # a narrow child of each node, which its siblings may join
    for node, parent in enumerate(parents):
        width = widths[node]
        if parent >= 0:
            both, height = width + widths[parent], heights[parent]
            wasted = zeros[node] + zeros[parent] + width * (widths[parent] + height - heights[node])
            share = wasted / (both * (both / 2 + height))
            if both <= _NARROW or share < (0.4 if both <= 3 * _NARROW else 0.08):
                joins[node], widths[parent], zeros[parent] = parent, both, wasted
                continue
        if 2 * width <= _NARROW and heights[node] <= 2 * _NARROW:
            sibling = waiting.get(parent)
            if sibling is not None and widths[sibling] + width <= _NARROW:
                joins[sibling] = node
                widths[node] += widths[sibling]
            waiting[parent] = node
    for node in reversed(range(count)):
        joins[node] = joins[joins[node]]
    return joins


def _group(pattern: Any) -> np.ndarray:
    """For each column, a number that its front shares and that grows in the order of fronts."""
    n, label = pattern.shape[0], _twins(pattern)
    if n <= _NARROW:
        return np.zeros(n, int)
    sizes = np.bincount(label)
    gather = scipy.sparse.csr_array((np.ones(n, bool), (label, np.arange(n))))
    order, parents, counts = _cheapest_order(gather @ pattern @ gather.T, sizes.mean())
    heights = (counts - 1) * sizes.mean()
    require_memory(8 * heights @ sizes[order], "The factor of this matrix")
    group = np.empty(len(order), int)
    group[order] = _merge(parents.tolist(), sizes[order].tolist(), heights.tolist())
    return group[label]


class Tree:
    """The fronts of the symmetric matrices whose upper triangle, diagonal included, is `upper`.

    A front's panel is the C-ordered array of its columns, on its own rows and those below.

    Attributes:
        order: the columns, as they are eliminated.
        source, target: entry `source[i]` of `upper` lies at `target[i]` of a flattened panel.
        flipped: whether the panel holds that entry at (column, row).
    """

    def __init__(self, upper: Any):
        n = upper.shape[0]
        pattern = (upper + upper.T).astype(bool).tocsr()
        group = _group(pattern)
        # Columns that one earlier front touches come together, so that it adds in long runs.
        earliest = np.minimum.reduceat(group[pattern.indices], pattern.indptr[:-1])
        self.order = np.lexsort((earliest, group))
        position = np.argsort(self.order).astype(upper.indices.dtype)
        bounds = np.append(np.flatnonzero(np.diff(group[self.order], prepend=-1)), n)

        rows, cols = np.repeat(position, np.diff(upper.indptr)), position[upper.indices]
        ends = np.minimum(rows, cols), np.maximum(rows, cols)
        lower = scipy.sparse.csr_array((np.arange(upper.nnz), ends), upper.shape)
        self.source, self.flipped = lower.data, (rows < cols)[lower.data]
        self.target = np.repeat(np.arange(n), np.diff(lower.indptr))
        self.fronts = self._fronts(lower, bounds)

        width, height = np.array([(f.width, len(f.below)) for f in self.fronts], float).T
        self.size = width @ (width + height)
        self.flops = width @ (width**2 / 3 + width * height + height**2)
        self.workspace = self._most_in_use(height**2, (width + height) ** 2)
        self.nbytes = 17 * upper.nnz + 12 * int(height.sum()) + 400 * len(width)

    def _fronts(self, lower: Any, bounds: np.ndarray) -> list[Front]:
        owner = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        place = np.empty(lower.shape[0], np.intp)
        fronts: list[Front] = []
        children: dict[int, list[int]] = {}
        for number, (start, stop) in enumerate(zip(bounds[:-1].tolist(), bounds[1:].tolist())):
            entries = slice(*lower.indptr[[start, stop]].tolist())
            own, inherited = lower.indices[entries], children.pop(number, [])
            rows = np.concatenate([own, *(fronts[child].below for child in inherited)])
            rows = rows[rows >= stop]
            place[rows] = each = np.arange(len(rows))
            below = np.sort(rows[place[rows] == each])
            place[start:stop] = np.arange(stop - start)
            place[below] = np.arange(stop - start, stop - start + len(below))
            self.target[entries] += place[own] * (stop - start) - start
            for child in inherited:
                fronts[child].places[:] = place[fronts[child].below]
            parent = int(owner[below[0]]) if len(below) else -1
            children.setdefault(parent, []).append(number)
            fronts.append(Front(start, stop, below, parent, np.empty(len(below), np.intp), entries))
        return fronts

    def _most_in_use(self, handed_on: np.ndarray, whole: np.ndarray) -> float:
        """The most numbers held at once besides the panels, on the way up or down."""
        change = handed_on.copy()
        np.subtract.at(change, [front.parent for front in self.fronts], handed_on)
        return float(np.max(np.cumsum(change) + 2 * whole))
