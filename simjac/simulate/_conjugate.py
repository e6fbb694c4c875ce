"""Large symmetric systems, by conjugate gradients or a factorisation, whichever is cheaper.

Which that is shows only on the way. So the iteration runs until it has cost as much as a factor
would, and then makes one. That factor preconditions the following systems too, until they have
changed so much that it costs as much again. The iteration always has the last word: it copes with
zero modes, and it reveals negative curvature.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from simjac._engine.extend import TooLargeError
from simjac.linalg._eigsh.inverses import estimated_flops
from simjac.sparse._factor import SingularError, factorise

FLAT = 32  # curvatures below this many ε, on the equilibrated matrix, are rounding noise

# Costs are counted in products with the matrix.
_PLAIN_STEPS, _FACTORED_STEPS = 60, 6  # of each solve, which a new factor would not save
_FACTORED_STEP = 12
_OVERHEAD = 150  # of a factor
_DENSE_SPEED = 20  # operations of a factorisation that take as long as one of a product


def price_of_factor(matrix: Any) -> float:
    product = 2 * matrix.nnz + 10 * matrix.shape[0]
    return _OVERHEAD + estimated_flops(matrix) / (_DENSE_SPEED * product)


def with_diagonal(matrix: Any, rows: np.ndarray, columns: np.ndarray, diagonal: Any) -> Any:
    """A matrix times a factor for each row and column, plus a diagonal.

    Entries that happen to be zero stay in the pattern, so that it is analysed only once.
    """
    weights = np.repeat(rows, np.diff(matrix.indptr)) * columns[matrix.indices]
    data = matrix.data * weights + 1j * (weights != 0)
    total = scipy.sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)
    total = total + scipy.sparse.diags_array(diagonal + np.full(len(rows), 1j), format="csr")
    return scipy.sparse.csr_array(
        (total.data.real.copy(), total.indices, total.indptr), total.shape
    )


class Scaled(NamedTuple):
    """`root matrix root + extra`, whose rows sum to about one, on vectors normal to `across`."""

    matrix: Any
    root: np.ndarray
    extra: Any = 0.0
    across: np.ndarray | None = None  # orthonormal columns

    @property
    def set_aside(self) -> np.ndarray:
        return np.zeros((len(self.root), 0)) if self.across is None else self.across

    def project(self, p: np.ndarray) -> np.ndarray:
        return p if self.across is None else p - self.across @ (self.across.T @ p)

    def times(self, p: np.ndarray) -> np.ndarray:
        return self.project(self.root * (self.matrix @ (self.root * p)) + self.extra * p)

    def dense(self) -> np.ndarray:
        """With a curvature of one along `across`."""
        full = self.root[:, None] * self.matrix.toarray() * self.root
        full[np.diag_indices_from(full)] += self.extra
        if self.across is None:
            return full
        return self.project(self.project(full).T) + self.across @ self.across.T


class Iterate(NamedTuple):
    solution: np.ndarray
    converged: bool
    downhill: np.ndarray | None = None  # a direction with too little curvature to go on


class Solver:
    """For a series of similar systems, whose entries are known to the precision `eps`.

    A factor magnifies rounding along a zero mode that is not among `across`. If such modes must
    `stay_still`, a matrix that has one is left to the plain iteration.
    """

    def __init__(self, eps: float, stay_still: bool = False) -> None:
        self._flat = FLAT * eps if stay_still else None
        self._lift = max(1e-9, FLAT * eps)  # which keeps zero modes from swamping a solve
        self._factor: Any = None
        self._factored: Scaled | None = None
        self._spent, self._price = 0.0, 0.0

    def _is_due(self, system: Scaled) -> bool:
        if self._spent < _OVERHEAD / 4 or system is self._factored:
            return False
        self._price = self._price or price_of_factor(system.matrix)
        return self._spent >= self._price

    def _factorise(self, system: Scaled) -> None:
        root, self._factor, self._factored, self._spent = system.root, None, system, 0
        diagonal = np.where(root > 0, np.maximum(system.extra, self._lift), 1)
        try:
            factor = factorise(with_diagonal(system.matrix, root, root, diagonal), symmetric=True)
        except SingularError:
            factor = None
        except TooLargeError:
            self._price = np.inf
            return
        allowed = system.set_aside.shape[1]
        if factor is not None and factor.negative is not None and factor.negative <= allowed:
            self._factor = factor
        else:
            self._price *= 2
        if self._factor is not None and self._flat is not None and self._has_zero_mode(system):
            self._factor, self._price = None, np.inf

    def _has_zero_mode(self, system: Scaled) -> bool:
        inverse, live = self.preconditioner(system), system.root > 0
        v = system.project(live * np.random.default_rng(0).normal(size=len(live)))
        for _ in range(3):
            v = inverse(v / np.linalg.norm(v))
        return not v @ system.times(v) > self._flat * (v @ v)

    def preconditioner(self, system: Scaled) -> Callable[[np.ndarray], np.ndarray]:
        factor, across = self._factor, system.across
        if factor is None or self._factored is None:
            return lambda r: r
        old, new = self._factored.root, system.root
        ratio = np.divide(old, new, out=np.ones_like(old), where=(old > 0) & (new > 0))
        inverse = lambda r: (ratio * factor.solve((ratio * r.T).T, refine=False).T).T
        if across is None or not across.size:
            return inverse
        images = inverse(across)
        mixing = np.linalg.pinv(across.T @ images, 1e-15)
        return lambda r: system.project(inverse(r) - images @ (mixing @ (r @ images)))

    def solve(self, system: Scaled, b: np.ndarray, tolerance: float, least: float = 0) -> Iterate:
        """Stops where the curvature of a direction is not above `least`."""
        x, residual = np.zeros_like(b), system.project(b).copy()
        direction, previous, steps = x, np.inf, 0
        precondition = self.preconditioner(system)
        for _ in range(1000 + 20 * len(b)):
            if not residual @ residual > tolerance**2:
                return Iterate(x, bool(np.isfinite(residual).all()))
            if self._is_due(system):
                self._factorise(system)
                precondition, previous, steps = self.preconditioner(system), np.inf, 0
            search = precondition(residual)
            if not (square := residual @ search) > 0:  # the factor is not definite
                if system.times(search) @ search < 0:
                    return Iterate(x, False, search)
                self._factor, previous = None, np.inf
                precondition = self.preconditioner(system)
                continue
            direction = search + square / previous * direction
            image = system.times(direction)
            curvature = direction @ image
            if not curvature > least * (direction @ direction):
                return Iterate(x, False, direction)
            x = x + square / curvature * direction
            residual -= square / curvature * image
            previous, steps = square, steps + 1
            if self._factor is None:
                self._spent += steps > _PLAIN_STEPS
            elif system is not self._factored:
                self._spent += _FACTORED_STEP * (steps > _FACTORED_STEPS)
        return Iterate(x, False)

    def lowest(self, system: Scaled, guess: np.ndarray) -> np.ndarray:
        """Roughly the unit vector of least curvature, by locally optimal steps from a guess."""
        precondition, v = self.preconditioner(system), system.project(guess)
        v = v / np.linalg.norm(v)
        pairs = [(v, system.times(v))]  # of a vector and its image: the best, then the last change
        for _ in range(300):
            v, image = pairs[0]
            residual = image - (w := v @ image) * v
            if not np.linalg.norm(residual) > 0.02 * abs(w) + self._lift:
                break
            search = system.project(precondition(residual))
            basis, images = map(np.array, zip(*pairs, (search, system.times(search))))
            sizes = np.linalg.norm(basis, axis=1, keepdims=True) + 1e-300
            basis, images = basis / sizes, images / sizes
            s, u = np.linalg.eigh(basis @ basis.T)
            u = u[:, s > 1e-10] / np.sqrt(s[s > 1e-10])
            y = u @ np.linalg.eigh(u.T @ basis @ images.T @ u)[1][:, 0]
            pairs = [(y @ basis, y @ images), (y[1:] @ basis[1:], y[1:] @ images[1:])]
        return pairs[0][0]
