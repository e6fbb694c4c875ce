"""Scales rows and columns by powers of 2, so that a factor does not depend on the units."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import maximum_flow, reverse_cuthill_mckee

from simjac.sparse._structure import Structure

_PASSES = 16
_LARGE = 1e-4  # an entry of a scaled matrix that would do as a pivot


class SingularError(np.linalg.LinAlgError):
    """The matrix has no inverse. This is a ValueError."""


class Scaling(NamedTuple):
    """Factors for the rows and the columns, which bring the largest entry of each near 1.

    Attributes:
        even: each row has a large entry in a column of its own. Otherwise a norm hides some rows.
    """

    left: np.ndarray
    right: np.ndarray
    even: bool


def structural_rank(matrix: Any) -> int:
    """The most non-zero entries that share no row or column, as a flow from rows to columns.

    SciPy's function of this name takes exponential time on a mesh.
    """
    matrix = matrix != 0
    if matrix.diagonal().all():
        return int(matrix.shape[0])
    # In this order the first, greedy pass leaves little to do.
    order = reverse_cuthill_mckee(matrix)
    n, (rows, cols) = len(order), matrix[order][:, order].nonzero()
    source, sink, each = 2 * n, 2 * n + 1, np.arange(n)
    tails = np.concatenate([np.full(n, source), rows, n + each], dtype=np.int32)
    heads = np.concatenate([each, n + cols, np.full(n, sink)], dtype=np.int32)
    edges = np.ones(len(tails), np.int32), (tails, heads)
    graph = scipy.sparse.csr_array(edges, shape=(sink + 1, sink + 1))
    return int(maximum_flow(graph, source, sink).flow_value)


def _inverse_root(x: np.ndarray) -> np.ndarray:
    return np.ldexp(1.0, -(np.frexp(x)[1] // 2))


def balance(structure: Structure, size: np.ndarray) -> Scaling:
    """By the diagonal if that dominates, as in any definite matrix, or else by Ruiz's iteration.

    Raises:
        SingularError: if the pattern alone makes it singular. SuperLU would crash on that.
    """
    n, ends = structure.n, (structure.rows, structure.indices)
    diagonal = np.pad(size, (0, 1))[structure.pairs[0, structure.upper.indptr[:-1]]]
    left = right = _inverse_root(diagonal)
    scaled = lambda: size * left[ends[0]] * right[ends[1]]
    with np.errstate(over="ignore"):
        if diagonal.all() and scaled().max() <= 4:
            return Scaling(left, right, True)
    left = right = np.ones(n)
    for _ in range(_PASSES):
        entries, largest = scaled(), np.zeros((2, n))
        for name, side, index in zip(("row", "column"), largest, ends):
            np.maximum.at(side, index, entries)
            if not side.all():
                raise SingularError(f"its {name} {side.argmin()} is zero")
        if (steps := _inverse_root(largest)).min() == 1 == steps.max():
            break
        left, right = left * steps[0], right * steps[1]
    even = structural_rank(structure.matrix(scaled() > _LARGE)) == n
    if not even and (rank := structural_rank(structure.matrix(size))) < n:
        raise SingularError(f"its non-zero entries allow a rank of only {rank}, of {n}")
    return Scaling(left, right, even)
