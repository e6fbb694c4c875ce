"""A sparse Jacobian that may be singular, in float64 on the host.

Where a factor is dear, solves are iterative until they have cost as much as it would.
"""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import bicgstab

from simjac.simulate._conjugate import FLAT, price_of_factor, with_diagonal
from simjac.simulate._solves import Slopes
from simjac.sparse._factor import SingularError, factorise

# Costs are counted in products with the matrix.
_ITERATION = 3
_CHEAP = 600  # for a factor; the few solves of a Newton step would cost no less by iteration
_SMALL = 1000  # unknowns, whose factor is cheap whatever the pattern


class Jacobian(Slopes):
    """Where it is singular, it gives the least steps that leave the least residual.

    `before` is the last of a series of similar matrices. Once one has needed a factor, all do.
    """

    def __init__(
        self, matrix: Any, shape: tuple[int, ...], fixed: Any, eps: float, before: Any = None
    ) -> None:
        super().__init__(matrix, shape, fixed)
        self._eps, self._square = eps, matrix
        if fixed is not None:
            loose = 1.0 * ~fixed.ravel()
            self._square = with_diagonal(matrix, loose, loose, 1 - loose)
        self._spent, self._price = 0.0, self._first_price() if before is None else before._price

    def _first_price(self) -> float:
        if self._square.shape[0] <= _SMALL:
            return 0.0
        # LU has twice the work of a symmetric factor.
        ones = np.ones(self.matrix.nnz, bool), self.matrix.indices, self.matrix.indptr
        pattern = scipy.sparse.csr_array(ones, self.matrix.shape)
        price = 2 * price_of_factor(pattern + pattern.T)
        return price if price > _CHEAP else 0.0

    @cached_property
    def _factor(self) -> Any:
        try:
            factor = factorise(self._square, self._eps)
        except SingularError:
            return None
        return None if factor.is_singular else factor

    @cached_property
    def is_singular(self) -> bool:
        """A singular matrix has no solution for a random right-hand side."""
        drawn = np.random.default_rng(0).normal(size=self._square.shape[0])
        if self._price and (x := self._iterated(drawn / self.units[0], False)) is not None:
            if FLAT * self._eps * np.abs(x / self.units[1]).max() < 1:
                return not self.is_finite
        return self._factor is None or not self.is_finite

    @cached_property
    def units(self) -> tuple[np.ndarray, np.ndarray]:
        """Factors for the rows and the columns that make each sum to about one."""
        size = abs(self._square)
        rows = columns = np.ones(size.shape[0])
        for _ in range(12):
            sums = rows * (size @ columns), columns * (rows @ size)
            rows, columns = (a / np.sqrt(s + (s == 0)) for a, s in zip((rows, columns), sums))
        return rows, columns

    @cached_property
    def _scaled(self) -> tuple[Any, Any]:
        matrix = with_diagonal(self._square, *self.units, 0)
        return matrix, abs(matrix)

    def _iterated(self, b: np.ndarray, transposed: bool) -> np.ndarray | None:
        """As good as a factor's solution in each single equation, whatever its unit, or None."""
        rows, columns = self.units[::-1] if transposed else self.units
        matrix, sizes = (a.T if transposed else a for a in self._scaled)
        x, b = np.zeros_like(b), rows * b
        residual = b

        def count(_: Any) -> None:
            self._spent += _ITERATION

        for tolerance in (1e-12, 1e-6, 1e-6, 0):
            if np.all(np.abs(residual) <= 1e-12 * (sizes @ np.abs(x) + np.abs(b))):
                return columns * x
            if not tolerance or (left := int((self._price - self._spent) / _ITERATION)) < 1:
                break
            unit = np.abs(residual).max()
            found = bicgstab(matrix, residual / unit, rtol=tolerance, maxiter=left, callback=count)
            x = x + unit * found[0]
            if not np.abs(residual := b - matrix @ x).max() < 1e-6 * np.abs(b).max():
                break
        self._price = 0.0
        return None

    def damped(self, rows: np.ndarray, columns: np.ndarray, damping: float) -> Any:
        """Solves by damped least squares in these units, as one system in residual and step."""
        scaled = with_diagonal(self._square, rows, columns, 0)
        diagonal = damping * scipy.sparse.eye_array(len(rows))
        blocks = [[diagonal, scaled], [scaled.T, -diagonal]]
        factor = factorise(scipy.sparse.block_array(blocks, format="csr"), symmetric=True)
        return lambda b: columns * factor.solve(np.concatenate([rows * b, 0 * rows]))[len(b) :]

    @cached_property
    def _least_squares(self) -> Any:
        return self.damped(*self.units, max(1e-7, FLAT * self._eps))

    def solve(self, b: np.ndarray, transposed: bool = False) -> np.ndarray:
        """Only a regular matrix can be transposed."""
        if not np.isfinite(b).all():
            return np.full(b.shape, np.nan)
        if self._price and (x := self._iterated(b.ravel(), transposed)) is not None:
            return x.reshape(b.shape)
        try:
            if self._factor is not None:
                return self._factor.solve(b.ravel(), transposed).reshape(b.shape)
            return self._least_squares(b.ravel()).reshape(b.shape)
        except SingularError:
            return np.full(b.shape, np.nan)
