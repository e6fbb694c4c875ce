"""The pair (A, M) on the host, in double precision: its checks, its scales and its products."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg

from simjac.linalg._eigsh.inverses import CHEAP_FLOPS, Hermitian, estimated_flops
from simjac.sparse._scaling import SingularError

EPS = float(np.finfo(float).eps)


class NoConvergence(RuntimeError):
    def __init__(self, what: str):
        super().__init__(
            f"eigsh did not converge: {what}. Raise maxiter, or pass a sigma close to the "
            "eigenvalues that you want."
        )


class Pairs(NamedTuple):
    """Eigenvalues, M-orthonormal vectors, and the scale of each value's rounding error."""

    w: np.ndarray
    v: np.ndarray
    scale: np.ndarray

    def take(self, which: Any) -> "Pairs":
        return Pairs(*(part[..., which] for part in self))

    def join(self, other: "Pairs") -> "Pairs":
        return Pairs(*(np.concatenate(parts, axis=-1) for parts in zip(self, other)))


def dots(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The real part of the inner product of each column of x with that of y."""
    return np.einsum("i...,i...->...", x.conj(), y).real


def _require_finite(name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise ValueError(f"eigsh needs finite entries, but {name} has NaN or infinite ones.")


def _hermitian_part(name: str, matrix: Any, eps: float) -> Any:
    _require_finite(name, matrix.data)
    adjoint = matrix.T.conj().tocsr()
    skew = (matrix - adjoint).tocoo()
    if skew.nnz == 0:
        return matrix
    largest = abs(matrix).max(axis=1).toarray().ravel()
    allowed = np.sqrt(eps) * np.maximum(largest[skew.row], largest[skew.col])
    excess = np.abs(skew.data) - np.maximum(allowed, 64 * eps * np.median(largest))
    if excess.max() <= 0:
        return (matrix + adjoint) / 2
    sides = [scipy.sparse.triu(half, 1).count_nonzero() for half in (matrix, adjoint)]
    if min(sides) == 0 < max(sides):
        raise ValueError(
            f"{name} is not symmetric (Hermitian): only its {'upper' if sides[0] else 'lower'} "
            "triangle is stored. eigsh needs both; add the transpose of the off-diagonal part."
        )
    i, j = skew.row[excess.argmax()], skew.col[excess.argmax()]
    raise ValueError(
        f"{name} is not symmetric (Hermitian): {name}[{i}, {j}] = {matrix[i, j]:.6g}, but "
        f"{name}[{j}, {i}] = {matrix[j, i]:.6g}. If you mean its symmetric part, pass that."
    )


def solve_by_products(matvec: Callable[..., Any], b: np.ndarray, accuracy: float) -> np.ndarray:
    """MINRES on each column. A complex Hermitian matrix counts as a real one of twice the size."""
    if b.ndim == 2:
        return np.stack([solve_by_products(matvec, column, accuracy) for column in b.T], axis=1)
    size = np.linalg.norm(b)
    if size == 0:
        return np.zeros_like(b)
    unit = b / size
    # SciPy's stopping tests assume that the matrix and the vector are of order 1.
    gain = np.linalg.norm(matvec(unit)) or 1.0
    real = lambda x: np.ascontiguousarray(x).view(float)
    n = len(real(b))
    scaled = lambda x: real(matvec(real(x).view(b.dtype))) / gain
    system = scipy.sparse.linalg.LinearOperator((n, n), scaled, dtype=float)
    x, _ = scipy.sparse.linalg.minres(system, real(unit), rtol=accuracy, maxiter=20 * n)
    if not np.linalg.norm(scaled(x) - real(unit)) < accuracy**0.3:
        raise NoConvergence("MINRES failed on an Operator, whose shift may be singular")
    return x.view(b.dtype) * (size / gain)


class Pencil:
    """A v = w M v, where each matrix is a CSR array or a LinearOperator, and M may be None.

    Attributes:
        eps: the precision in which the caller holds the matrices.
        accuracy: that of a product with them. Stored entries are multiplied in double precision.
    """

    def __init__(self, a: Any, m: Any, eps: float):
        self.eps, self.n, self.dtype = eps, a.shape[0], a.dtype
        self.stored = all(x is None or scipy.sparse.issparse(x) for x in (a, m))
        self.accuracy = EPS if self.stored else eps
        self._rng = np.random.default_rng(0)
        self.a = self._hermitian("A", a)
        self.m: Any = None if m is None else self._hermitian("M", m)

    def random(self, *columns: int) -> np.ndarray:
        """Fresh vectors from a fixed sequence, so that results repeat."""
        x = self._rng.standard_normal((self.n, *columns))
        return x + 1j * self._rng.standard_normal(x.shape) if self.dtype.kind == "c" else x

    def _hermitian(self, name: str, matrix: Any) -> Any:
        if scipy.sparse.issparse(matrix):
            return _hermitian_part(name, matrix, self.eps)
        x = self.random(4)
        y = matrix @ x
        _require_finite(name, y)
        block = x.conj().T @ y
        if np.abs(block - block.conj().T).max() > np.sqrt(self.eps) * np.linalg.norm(y):
            raise ValueError(
                f"The Operator {name} is not symmetric (Hermitian): x·({name}y) and ({name}x)·y "
                "differ. Check its matvec; it may apply one triangle only."
            )
        return matrix

    def mass(self, x: np.ndarray) -> np.ndarray:
        return x if self.m is None else self.m @ x

    def shifted(self, shift: float) -> Any:
        m = scipy.sparse.eye_array(self.n, format="csr") if self.m is None else self.m
        return self.a - shift * m

    @cached_property
    def weights(self) -> np.ndarray:
        """The diagonal of M, or its mean if M is an Operator."""
        if scipy.sparse.issparse(self.m):
            return self.m.diagonal().real
        x = self.random()
        return np.full(self.n, dots(x, self.mass(x)) / dots(x, x))

    @cached_property
    def is_lumped(self) -> bool:
        """Whether M is diagonal, with a mass for every unknown."""
        stored = scipy.sparse.issparse(self.m)
        return stored and self.m.count_nonzero() == self.n and bool(self.m.diagonal().all())

    @cached_property
    def _unit_mass(self) -> Any:
        """M, scaled to have ones on its diagonal."""
        root = scipy.sparse.diags_array(self.weights**-0.5)
        if scipy.sparse.issparse(self.m):
            return (root @ self.m @ root).tocsr()
        return self.m / self.weights[0]

    @cached_property
    def _mass_factor(self) -> Hermitian | None:
        if scipy.sparse.issparse(self.m) and estimated_flops(self.m) <= CHEAP_FLOPS:
            return Hermitian(self._unit_mass)
        return None

    def solve_mass(self, b: np.ndarray) -> np.ndarray:
        if self.m is None:
            return b
        root = np.sqrt(self.weights).reshape(-1, *[1] * (b.ndim - 1))
        if self.is_lumped:
            return b / root**2
        if self._mass_factor is not None:
            return self._mass_factor.solve(b / root) / root
        return solve_by_products(self._unit_mass.dot, b / root, self.accuracy) / root

    def mass_is_definite(self, eps: float = EPS) -> bool:
        """By more than a rounding of its entries to `eps` could explain."""
        if self.m is None:
            return True
        if self.weights.min() <= 0:
            return False
        unit, least = self._unit_mass, max(1000 * EPS, 4 * eps)
        if scipy.sparse.issparse(unit) and abs(unit).sum(axis=1).max() < 2 - least:
            return True
        try:
            factor = self._mass_factor
        except SingularError:
            return False
        if factor is not None:
            if factor.negative != 0:
                return False
            # Rounding can leave a singular matrix with positive pivots.
            x = factor.solve(np.random.default_rng(0).standard_normal(self.n).astype(self.dtype))
            noise = 16 * eps * dots(np.abs(x), abs(unit) @ np.abs(x))
            return dots(x, unit @ x) > max(noise, least * dots(x, x))
        least = max(least, 8 * self.accuracy)
        if self.n < 20:
            return np.linalg.eigvalsh(unit @ np.eye(self.n, dtype=self.dtype))[0] > least
        # The offset keeps ARPACK from losing an eigenvalue at 0.
        raised = scipy.sparse.linalg.LinearOperator(
            unit.shape, lambda x: unit @ x + x, dtype=self.dtype
        )
        w, v = scipy.sparse.linalg.eigsh(raised, 1, which="SA", v0=self.random(), tol=1e-4)
        if least < w[0] - 1 < 1e-4:  # At that tolerance it could still be 0.
            with suppress(scipy.sparse.linalg.ArpackError):
                w, _ = scipy.sparse.linalg.eigsh(raised, 1, which="SA", v0=v, tol=1e-9, maxiter=50)
        return w[0] - 1 > least

    def has_at_most(self, count: int) -> bool:
        """Whether there can be no more than `count` eigenpairs."""
        return self.n <= count

    @cached_property
    def radius(self) -> float:
        """Roughly the largest |w|, by power iteration; 1 if A is zero."""
        x, growth = self.random(), 1.0
        for _ in range(10):
            x = self.solve_mass(self.a @ (x / np.sqrt(dots(x, self.mass(x)))))
            peak = np.abs(x).max()
            if peak == 0:
                return 1.0
            x = x / peak
            growth = peak * np.sqrt(dots(x, self.mass(x)))
        return float(growth)

    @cached_property
    def typical(self) -> float:
        """The size of a typical row of M⁻¹A. A few rows with huge penalties do not change it."""
        if not self.stored:
            return self.radius
        sums = abs(self.a).sum(axis=1) / self.weights
        return float(np.median(sums[sums > 0])) if sums.any() else 1.0

    def measure(self, w: np.ndarray, v: np.ndarray, least_scale: float) -> Pairs:
        """Adds the scale: how far each value moves if every entry changes by its own size."""
        scale = np.abs(w)
        if self.stored:
            size = np.abs(v)
            scale = dots(size, abs(self.a) @ size)
            scale += np.abs(w) * (1 if self.m is None else dots(size, abs(self.m) @ size))
        return Pairs(w, v, np.maximum(scale, least_scale))

    def errors(self, pairs: Pairs) -> np.ndarray:
        """The residual of each pair, relative to its scale."""
        residual = (self.a @ pairs.v - self.mass(pairs.v) * pairs.w) / pairs.scale
        return np.sqrt(dots(residual, residual / self.weights[:, None]))

    def diagonalise(self, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The Ritz pairs of the span of independent columns."""
        adjoint = basis.conj().T
        w, rotation = scipy.linalg.eigh(adjoint @ (self.a @ basis), adjoint @ self.mass(basis))
        return w, basis @ rotation

    def all_pairs(self, known: np.ndarray) -> Pairs:
        """All pairs but the known, for a matrix hardly larger than ARPACK's basis would be."""
        root = np.sqrt(self.weights)[:, None]
        complement = scipy.linalg.qr(self.mass(known) / root)[0][:, known.shape[1] :]
        w, v = self.diagonalise(complement / root)
        return self.measure(w, v, np.abs(w).max(initial=self.typical))
