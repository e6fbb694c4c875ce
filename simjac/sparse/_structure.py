"""All that is worked out once for the pattern of a square matrix, and the factors that use it."""

from functools import cache, cached_property
from typing import Any

import numpy as np
import scipy.sparse.linalg

from simjac.sparse._memory import Recent, bytes_held, require_memory
from simjac.sparse._tree import Tree

# A pivot is lifted to this, so that a singular matrix has a factor that shows its null vector.
_LEAST_PIVOT = 1e-15
_FACTOR = "The factor of this matrix"

_structures = Recent()


@cache
def _rslab() -> Any:
    import rslab

    rslab.set_log_level("error")  # It would print what is raised here anyway.
    return rslab


class Analysis:
    """rslab's analysis of a CSC pattern, for one of its methods."""

    def __init__(self, pattern: Any, path: str, **how: Any):
        self._symbolic = _rslab().analyze(pattern, path=path, preconditioner=_LEAST_PIVOT, **how)
        plan = self._symbolic.memory_plan("float64")
        self.peak_bytes, self.factor_bytes = plan["peak_bytes"], plan["factor_bytes"]
        self.nbytes = plan["resident_bytes"] - self.factor_bytes

    @cached_property
    def flops(self) -> float:
        width, size = np.array(self._symbolic.front_dims, float).T
        return float(np.sum(size**3 - (size - width) ** 3) / 3)

    def factor(self, values: np.ndarray) -> Any:
        require_memory(self.peak_bytes, _FACTOR)
        return self._symbolic.factor(values)


class Structure:
    """A canonical CSR pattern. `upper` is the upper triangle of it, its transpose and the identity.

    Attributes:
        rows: the row of each entry.
        pairs: `(2, upper.nnz)`, the entry at each place of `upper`, and the one at its mirror
            image. One past the last entry means that there is none.
    """

    def __init__(self, indptr: np.ndarray, indices: np.ndarray):
        n, count = len(indptr) - 1, len(indices)
        self.n, self.indptr, self.indices = n, indptr, indices
        self.rows = np.repeat(np.arange(n, dtype=indices.dtype), np.diff(indptr))
        # The numbers of the entries ride through SciPy's sum as real and imaginary parts.
        numbers = np.arange(1.0, count + 1)
        above = self.matrix(numbers * (self.rows <= indices))
        below = self.matrix(numbers * (self.rows >= indices)).T.tocsr()
        both = above + 1j * below + scipy.sparse.eye_array(n, format="csr") / 2
        self.pairs = np.stack([both.data.real, both.data.imag]).astype(np.intp) - 1
        self.pairs[self.pairs < 0] = count
        ones = np.ones(both.nnz, np.float32)
        self.upper = scipy.sparse.csr_array((ones, both.indices.copy(), both.indptr), (n, n))

    @property
    def nbytes(self) -> int:
        return bytes_held(*vars(self).values()) + 8 * self.upper.nnz

    def matrix(self, values: np.ndarray) -> Any:
        return scipy.sparse.csr_array((values, self.indices, self.indptr), (self.n, self.n))

    def paired(self, values: np.ndarray) -> np.ndarray:
        return np.append(values, 0.0)[self.pairs]

    def unpaired(self, halves: Any) -> np.ndarray:
        values = np.empty(len(self.indices) + 1)
        values[self.pairs] = halves
        return values[:-1]

    @cached_property
    def symmetric(self) -> Analysis:
        return Analysis(self.upper.T.astype(float), "ldlt")

    @cached_property
    def by_column(self) -> np.ndarray:
        return self.matrix(np.arange(len(self.indices))).tocsc().data

    @cached_property
    def general(self) -> Analysis:
        # Values from which the analysis learns only to prefer the diagonal.
        values = np.where(self.rows == self.indices, 1.0, np.linspace(0.1, 0.2, len(self.rows)))
        return Analysis(self.matrix(values).tocsc(), "auto")

    @cached_property
    def tree(self) -> Tree:
        return Tree(self.upper)


def structure_of(matrix: Any) -> Structure:
    return _structures.get(None, [matrix.indptr, matrix.indices], Structure)


class Supernodal:
    """rslab's LDLᵀ, LU or KLU. It pivots only within a front, so the caller checks a residual."""

    def __init__(self, analysis: Analysis, values: np.ndarray):
        self._factor, self.nbytes = analysis.factor(values), analysis.factor_bytes
        exact = not self._factor.n_perturbed
        self.negative = (
            self._factor.inertia[1] if exact and hasattr(self._factor, "inertia") else None
        )
        self.logdet = float(self._factor.log_det()[1]) if exact else np.nan

    def solve(self, b: np.ndarray, transpose: bool = False) -> np.ndarray:
        transpose = transpose and not hasattr(self._factor, "inertia")
        if b.shape[1] > 1 and not transpose:
            return self._factor.solve_many(np.ascontiguousarray(b))
        one = self._factor.solve_transpose if transpose else self._factor.solve
        return np.stack([one(column) for column in np.ascontiguousarray(b.T)], axis=1)


class Pivoted:
    """SuperLU with partial pivoting: many times slower, but stable on any matrix.

    It writes outside its arrays unless the structural rank is full.
    """

    negative = None

    def __init__(self, structure: Structure, matrix: Any):
        # Its fill is not known in advance. On meshes it is up to eight times that of LDLᵀ.
        require_memory(12 * structure.symmetric.factor_bytes, _FACTOR)
        self._factor = scipy.sparse.linalg.splu(matrix.tocsc())
        self.nbytes = 12 * self._factor.nnz

    @cached_property
    def logdet(self) -> float:
        return float(np.sum(np.log(np.abs(self._factor.U.diagonal()))))

    def solve(self, b: np.ndarray, transpose: bool = False) -> np.ndarray:
        return self._factor.solve(b, "T" if transpose else "N")
