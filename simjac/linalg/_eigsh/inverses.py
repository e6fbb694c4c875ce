"""How eigsh uses the sparse factor: on Hermitian matrices, and only where it is worth its cost."""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from simjac.sparse._factor import EPS, factorise
from simjac.sparse._scaling import SingularError

# About a second. Beyond this, products alone are worth a try.
CHEAP_FLOPS = 1e10


class Hermitian:
    """The inverse of a Hermitian CSR matrix. A complex one counts as real and twice the size.

    Attributes:
        negative: how many eigenvalues are negative, or None if the pivots do not tell.
        backward_error: that of the factor. It shows growth, which only definiteness bounds.

    Raises:
        SingularError: if the matrix is exactly singular.
    """

    def __init__(self, matrix: Any):
        self._is_complex = matrix.dtype.kind == "c"
        if self._is_complex:
            real, imag = matrix.real, matrix.imag
            matrix = scipy.sparse.block_array([[real, -imag], [imag, real]], format="csr")
        self._factor = factor = factorise(matrix, symmetric=True)
        self.negative, self.backward_error = factor.negative, factor.backward_error
        if self.negative is None and factor.is_singular:
            raise SingularError("it has a pivot of zero")
        if self._is_complex and self.negative is not None:
            self.negative = None if self.negative % 2 else self.negative // 2

    def solve(self, b: np.ndarray) -> np.ndarray:
        refine = self.backward_error > 16 * EPS
        if not self._is_complex:
            return self._factor.solve(b, refine=refine)
        x = self._factor.solve(np.concatenate([b.real, b.imag]), refine=refine)
        return x[: len(b)] + 1j * x[len(b) :]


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
