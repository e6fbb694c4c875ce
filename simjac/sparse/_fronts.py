"""A multifrontal factor L S Lᵀ over BLAS, with S = ±1, and selected inversion from it.

For a definite matrix this is Cholesky's. For any other nothing bounds its growth, so the caller
checks a residual. Only lower triangles are read. BLAS sees each C-ordered array as its transpose.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from simjac.sparse._memory import require_memory
from simjac.sparse._progress import through
from simjac.sparse._tree import Front, Tree

_LONG_RUN = 20  # from this mean length on, slices beat a list of indices
_ROWS_AT_ONCE = 128


def _pieces(places: np.ndarray, panel: np.ndarray, rest: np.ndarray) -> Iterator[tuple[Any, ...]]:
    """Covers the lower triangle of a child's square, which lies at `places` in its parent.

    Each piece is (a block of the square, the parent's panel or `rest`, an index into that). The
    index is a pair of slices, or else is flat.
    """
    count, width = len(places), panel.shape[1]
    split = int(places.searchsorted(width))
    if count > 2 * _LONG_RUN:
        breaks = np.flatnonzero(np.diff(places) != 1) + 1
        if _LONG_RUN * len(breaks) < count:
            ends = sorted({0, split, count, *breaks.tolist()})
            runs = [(slice(a, b), int(places[a]), b - a) for a, b in zip(ends, ends[1:])]
            for i, (cols, left, across) in enumerate(runs):
                array, skip = (panel, 0) if left < width else (rest, width)
                span = slice(left - skip, left - skip + across)
                for rows, top, down in runs[i:]:
                    yield (rows, cols), array, (slice(top - skip, top - skip + down), span)
            return
    for array, first, last, at in (panel, 0, split, places), (rest, split, count, places - width):
        for top in range(first, count, _ROWS_AT_ONCE):
            rows = slice(top, top + _ROWS_AT_ONCE)
            cols = slice(first, min(last, rows.stop))
            yield (rows, cols), array.ravel(), at[rows, None] * array.shape[1] + at[cols]


def _add(square: np.ndarray, places: np.ndarray, panel: np.ndarray, rest: np.ndarray) -> None:
    for block, array, index in _pieces(places, panel, rest):
        if isinstance(index, tuple):
            part = array[index]
            part += square[block]
        else:
            np.add.at(array, index.ravel(), square[block].ravel())


def _take(places: np.ndarray, panel: np.ndarray, rest: np.ndarray) -> np.ndarray:
    square = np.zeros((len(places),) * 2)
    for block, array, index in _pieces(places, panel, rest):
        square[block] = array[index]
    return square


def _eliminate(panel: np.ndarray, rest: np.ndarray) -> np.ndarray | None:
    """Overwrites the panel with L and `rest` with its Schur complement. Returns S, unless all 1."""
    width = panel.shape[1]
    pivot, below = panel[:width], panel[width:]
    signs = _factorise_dense(pivot)
    if len(below):
        blas.dtrsm(1.0, pivot.T, below.T, trans_a=1, overwrite_b=1)
        blas.dsyrk(-1.0, below.T, 1.0, rest.T, trans=1, overwrite_c=1)
        if signs is not None:
            blas.dsyrk(2.0, below[:, signs < 0].T, 1.0, rest.T, trans=1, overwrite_c=1)
            below *= signs
    return signs


def _factorise_dense(pivot: np.ndarray) -> np.ndarray | None:
    width = len(pivot)
    sign = -1.0 if pivot[0, 0] < 0 else 1.0
    factor, failed = lapack.dpotrf(sign * pivot.T, overwrite_a=1)
    if not failed:
        pivot[:] = factor.T
        return None if sign > 0 else np.full(width, sign)
    if width == 1:
        raise ZeroDivisionError
    del factor
    half = width // 2
    left, right = pivot[:, :half].copy(), pivot[half:, half:].copy()
    parts = _eliminate(left, right), _factorise_dense(right)
    pivot[:, :half], pivot[half:, half:], pivot[:half, half:] = left, right, 0
    sizes = half, width - half
    return np.concatenate([np.ones(k) if s is None else s for s, k in zip(parts, sizes)])


class Fronts:
    """The factor of the matrix whose upper triangle, in the tree's pattern, is `values`.

    Raises:
        ZeroDivisionError: at a pivot of zero.
    """

    def __init__(self, tree: Tree, values: np.ndarray):
        require_memory(8 * (tree.size + tree.workspace), "The factor of this matrix")
        self.tree, self.nbytes = tree, 8 * int(tree.size)
        self._panels: list[np.ndarray] = []
        self._signs = np.ones(len(tree.order))
        diagonal, values = np.empty(len(tree.order)), values[tree.source]
        handed: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
        for number, front in through(tree, "Factorising"):
            width, height = front.width, len(front.below)
            panel, rest = np.zeros((width + height, width)), np.zeros((height, height))
            panel.ravel()[tree.target[front.entries]] = values[front.entries]
            children = handed.pop(number, [])
            while children:
                _add(*children.pop(), panel, rest)
            if (signs := _eliminate(panel, rest)) is not None:
                self._signs[front.start : front.stop] = signs
            diagonal[front.start : front.stop] = panel.diagonal()
            self._panels.append(panel)
            if height:
                handed.setdefault(front.parent, []).append((rest, front.places))
        self.negative: int | None = int(np.sum(self._signs < 0))
        self.logdet = 2 * float(np.sum(np.log(diagonal)))

    def _blocks(self, direction: int) -> Iterator[tuple[Front, np.ndarray, np.ndarray]]:
        for front, panel in zip(self.tree.fronts[::direction], self._panels[::direction]):
            yield front, panel[: front.width], panel[front.width :]

    def solve(self, b: np.ndarray, transpose: bool = False) -> np.ndarray:
        def divide(pivot: np.ndarray, own: np.ndarray, back: int) -> None:
            if own.shape[1] == 1:
                blas.dtrsv(pivot.T, own[:, 0], trans=1 - back, overwrite_x=1)
            else:
                blas.dtrsm(1.0, pivot.T, own.T, side=1, trans_a=back, overwrite_b=1)

        x = np.ascontiguousarray(b[self.tree.order])
        for front, pivot, below in self._blocks(1):
            divide(pivot, own := x[front.start : front.stop], 0)
            if len(below):
                x[front.below] -= blas.dgemm(1.0, below.T, own.T, trans_a=1, trans_b=1)
        x *= self._signs[:, None]
        for front, pivot, below in self._blocks(-1):
            own = x[front.start : front.stop]
            if len(below):
                own -= blas.dgemm(1.0, below.T, x[front.below].T, trans_b=1)
            divide(pivot, own, 1)
        solution = np.empty_like(x)
        solution[self.tree.order] = x
        return solution

    def selected_inverse(self) -> np.ndarray:
        """The inverse Z on the upper triangle's pattern, by Takahashi's recurrence.

        With M = L₂₁ L₁₁⁻¹, a front has Z₂₁ = −Z₂₂ M and Z₁₁ = A₁₁⁻¹ − Mᵀ Z₂₁, and finds Z₂₂ in
        its parent.
        """
        tree = self.tree
        require_memory(8 * tree.workspace, "The selected inverse of this matrix")
        found = np.empty(len(tree.source))
        children: dict[int, list[int]] = {}
        for number, front in enumerate(tree.fronts):
            children.setdefault(front.parent, []).append(number)
        handed: dict[int, np.ndarray] = {}
        for (number, front), (_, pivot, below) in zip(
            through(tree, "Inverting", -1), self._blocks(-1)
        ):
            rest = handed.pop(number) if len(below) else np.zeros((0, 0))
            panel = np.zeros((front.width + len(below), front.width))
            own, lower = panel[: front.width], panel[front.width :]
            own[:] = lapack.dtrtri(pivot.T)[0].T
            negative = own[self._signs[front.start : front.stop] < 0]
            if len(below):
                multiplier = blas.dtrmm(1.0, own.T, below.T)
            lapack.dlauum(own.T, overwrite_c=1)
            if len(negative):
                blas.dsyrk(-2.0, negative.T, 1.0, own.T, overwrite_c=1)
            if len(below):
                blas.dsymm(-1.0, rest.T, multiplier, 0.0, lower.T, side=1, overwrite_c=1)
                blas.dgemm(-1.0, multiplier, lower.T, 1.0, own.T, trans_b=1, overwrite_c=1)
            found[tree.source[front.entries]] = panel.ravel()[tree.target[front.entries]]
            for child in children.get(number, []):
                handed[child] = _take(tree.fronts[child].places, panel, rest)
        return found
