"""Sparse factorisations of Hermitian matrices, with their inertia and an estimate of their cost."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse.linalg
from scipy.sparse.csgraph import maximum_flow, reverse_cuthill_mckee

# A few seconds of SuperLU. Beyond this, products alone are worth a try.
CHEAP_FLOPS = 1e10


def structural_rank(matrix: Any) -> int:
    """The most non-zero entries that share no row or column, as a flow from rows to columns.

    SciPy's function of this name takes exponential time on a mesh.
    """
    # In this order the first, greedy pass leaves little to do.
    order = reverse_cuthill_mckee(matrix, symmetric_mode=True)
    n, (rows, cols) = len(order), matrix[order][:, order].nonzero()
    source, sink, each = 2 * n, 2 * n + 1, np.arange(n)
    tails = np.concatenate([np.full(n, source), rows, n + each], dtype=np.int32)
    heads = np.concatenate([each, n + cols, np.full(n, sink)], dtype=np.int32)
    edges = np.ones(len(tails), np.int32), (tails, heads)
    graph = scipy.sparse.csr_array(edges, shape=(sink + 1, sink + 1))
    return int(maximum_flow(graph, source, sink).flow_value)


class Factor:
    """LDLᴴ of a CSR matrix under a symmetric ordering, or LU if `pivot` is set.

    Raises:
        ZeroDivisionError: if the matrix is exactly singular.
    """

    def __init__(self, matrix: Any, pivot: bool = False):
        options: dict[str, Any] = {}
        if not pivot:
            options = dict(
                permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options=dict(SymmetricMode=True)
            )
        self.matrix = matrix
        # SuperLU writes outside its arrays if a column has no entry left to pivot on.
        if not matrix.diagonal().all() and structural_rank(matrix) < matrix.shape[0]:
            raise ZeroDivisionError
        try:
            self._lu = scipy.sparse.linalg.splu(matrix.T.conj(copy=False), **options)
        except RuntimeError as error:
            if "singular" not in str(error):
                raise
            raise ZeroDivisionError from None

    def solve(self, b: np.ndarray) -> np.ndarray:
        return self._lu.solve(b)

    @cached_property
    def pivots(self) -> np.ndarray | None:
        """D, whose signs are those of the eigenvalues (Sylvester), or None if rows were swapped."""
        if not np.array_equal(self._lu.perm_r, self._lu.perm_c):
            return None
        return self._lu.U.diagonal().real

    @cached_property
    def backward_error(self) -> float:
        """Of one solve. It shows growth, which nothing bounds in an indefinite LDLᴴ."""
        b = np.random.default_rng(0).standard_normal(self.matrix.shape[0]).astype(self.matrix.dtype)
        x = self.solve(b)
        size = abs(self.matrix) @ np.abs(x) + np.abs(b)
        return float(np.mean(np.abs(self.matrix @ x - b) / size))


def estimated_flops(matrix: Any) -> float:
    """The rough cost of factorising a matrix with a symmetric pattern, from its wavefront.

    It is the lesser of a profile elimination and a nested dissection whose first separator is the
    widest front. Meshes in two dimensions come out cheap, and expander graphs as good as dense.
    """
    n = matrix.shape[0]
    position = np.empty(n, np.int32)
    position[reverse_cuthill_mckee(matrix, symmetric_mode=True)] = np.arange(n)
    occupied = np.diff(matrix.indptr) > 0
    enters = position.copy()
    if occupied.any():
        earliest = np.minimum.reduceat(position[matrix.indices], matrix.indptr[:-1][occupied])
        enters[occupied] = np.minimum(earliest, position[occupied])
    front = np.cumsum(np.bincount(enters, minlength=n)) - np.arange(n, dtype=float)
    return float(min(2 * front @ front, 20 * front.max() ** 3))
