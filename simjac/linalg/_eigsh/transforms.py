"""Operators T with the eigenvectors of the pencil, and the wanted eigenvalues at their ends.

`Direct` is M⁻¹A and `Inverse` is (A − σM)⁻¹M. Each does two jobs away from the vectors already
known: ARPACK finds more pairs with it, and conjugate gradients solve (A − wM) x = b with it.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
from scipy.sparse.linalg import ArpackError, ArpackNoConvergence, LinearOperator

from simjac.linalg._eigsh.inverses import Hermitian
from simjac.linalg._eigsh.pencil import NoConvergence, Pairs, Pencil, dots, solve_by_products

Product = Callable[[np.ndarray], np.ndarray]

# From SciPy 1.17 on, ARPACK draws the vector that follows a breakdown from this argument.
_SEED = {"rng": 0} if "rng" in inspect.signature(scipy.sparse.linalg.eigs).parameters else {}


def without(x: np.ndarray, basis: np.ndarray, dual: np.ndarray) -> np.ndarray:
    """x less its part along `basis`, where dualᴴ basis = 1."""
    return x - basis @ (dual.conj().T @ x) if basis.size else x


def arpack(solver: Any, count: int, least_basis: int, room: int, **arguments: Any) -> Any:
    """SciPy's `eigsh` or `eigs`, with a basis of at most `room` vectors."""
    ncv = min(max(2 * count + 1, least_basis), room)
    while True:
        try:
            with np.errstate(divide="ignore", invalid="ignore"):  # in values that go unused
                return solver(k=count, ncv=ncv, **arguments, **_SEED)
        except ArpackNoConvergence as error:
            raise NoConvergence(f"ARPACK stopped with {error}") from None
        except ArpackError as error:  # Many copies of one eigenvalue can jam a small basis.
            if ncv >= min(room, 16 * count + 4 * least_basis):
                raise NoConvergence(str(error)) from None
            ncv = min(2 * ncv, room)


class Transform(ABC):
    """Subclasses give the Hermitian factor G of T, scaled so that wanted values are not small.

    Attributes:
        shift: σ, or NaN for `Direct`.
        least_scale: the least that rounding in T adds to the scale of a pair's error.
    """

    shift: float
    least_scale: float
    least_basis: int

    def __init__(self, pencil: Pencil, which: str):
        self.pencil, self.which = pencil, which

    @abstractmethod
    def _deflated(self, v: np.ndarray, parked: float) -> Product:
        """G, changed so that T has the eigenvalue `parked` on the eigenvectors v."""

    @abstractmethod
    def _complete(self, factor: Product, x: np.ndarray) -> np.ndarray:
        """T x, given G."""

    @abstractmethod
    def _arguments(self, factor: LinearOperator) -> dict[str, Any]:
        """The mode in which ARPACK iterates with T, given G."""

    @abstractmethod
    def precondition(self, b: np.ndarray) -> np.ndarray:
        """C b, for the C that makes C (A − wM) a function of T."""

    @abstractmethod
    def preconditioned(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        """C (A − wM) x, with one w for each column. It is definite away from the wanted vectors."""

    def _basis(self, count: int) -> int:
        return self.least_basis

    def _operator(self, product: Product) -> LinearOperator:
        return LinearOperator(self.pencil.a.shape, product, dtype=self.pencil.dtype)

    def _arpack(self, factor: Product, count: int, room: int, **options: Any) -> np.ndarray:
        solver, which = scipy.sparse.linalg.eigsh, self.which
        if self.pencil.dtype.kind == "c":  # SciPy's eigsh does this too, but drops the seed.
            solver, which = scipy.sparse.linalg.eigs, which.replace("A", "R")
        arguments = self._arguments(self._operator(factor))
        basis = self._basis(count)
        return arpack(solver, count, basis, room, which=which, **arguments, **options)[1]

    def candidates(
        self, known: np.ndarray, count: int, tol: float, maxiter: int | None, v0: Any = None
    ) -> Pairs:
        """Up to `count` Ritz pairs from the wanted end of T, M-orthogonal to the vectors known."""
        pencil = self.pencil
        dual = pencil.mass(known)
        norm = lambda x: np.sqrt(dots(x, pencil.mass(x)))
        start = without(pencil.random(), known, dual)
        start /= norm(start)
        apply = partial(self._complete, self._deflated(known, 0.0))
        image = apply(start)
        mean = float(dots(start, pencil.mass(image)))
        if norm(image - mean * start) <= 16 * pencil.accuracy * max(abs(mean), 1):
            vectors = pencil.random(count)  # One eigenvalue is left, and ARPACK would break down.
        else:
            if v0 is not None:  # A start inside an invariant subspace would break it down too.
                start = v0 / norm(v0) + 1e-6 * start
            factor = self._deflated(known, 0.0 if self.which == "LM" else mean)
            room = pencil.n - known.shape[1]
            # Rounding in T grows with its size, and ARPACK would never resolve that noise.
            size = max(float(norm(apply(image / norm(image)))), 1.0)
            tol = max(tol, min(16 * pencil.accuracy * size, 1e-4))
            vectors = self._arpack(factor, count, room, v0=start, tol=tol, maxiter=maxiter)
            if size > 1e3 and pencil.dtype.kind == "c":  # Real ARPACK takes this step by itself.
                vectors = self._complete(factor, vectors)
        # Complex ARPACK does not orthogonalise, and parked vectors can come back: drop repeats.
        vectors = without(without(vectors / norm(vectors), known, dual), known, dual)
        overlap, rotation = scipy.linalg.eigh(vectors.conj().T @ pencil.mass(vectors))
        if overlap[-1] <= 1e-4:
            raise NoConvergence("ARPACK returned no new vector")
        basis = without(vectors @ rotation[:, overlap > 1e-4], known, dual)
        return pencil.measure(*pencil.diagonalise(basis), self.least_scale)


def _deflate(factor: Product, basis: np.ndarray, dual: np.ndarray, parked: float) -> Product:
    if not basis.size:
        return factor
    adjoint, dual_adjoint = basis.conj().T, dual.conj().T

    def deflated(x: np.ndarray) -> np.ndarray:
        along = adjoint @ x
        y = factor(x - dual @ along)
        return y + basis @ (parked * along - dual_adjoint @ y)

    return deflated


class Direct(Transform):
    """T = (M⁻¹A − centre) / radius.

    For one end of the spectrum the centre lies outside it, since ARPACK loses an eigenvalue at 0.
    """

    shift = np.nan
    least_basis = 40

    def __init__(self, pencil: Pencil, which: str, centre: float = 0.0):
        super().__init__(pencil, which)
        self._centre = centre if which == "LM" else -2 * pencil.radius
        self.least_scale = pencil.radius + abs(centre)

    def _deflated(self, v: np.ndarray, parked: float) -> Product:
        pencil = self.pencil
        factor = lambda x: (pencil.a @ x - self._centre * pencil.mass(x)) / self.least_scale
        return _deflate(factor, pencil.mass(v), v, parked)

    def _complete(self, factor: Product, x: np.ndarray) -> np.ndarray:
        return self.pencil.solve_mass(factor(x))

    def _basis(self, count: int) -> int:
        """Room beyond the usual 2k, which halves the products where eigenvalues cluster."""
        return max(self.least_basis, 2 * count + min(count + 6, 60))

    def _arpack(self, factor: Product, count: int, room: int, **options: Any) -> np.ndarray:
        if not self.pencil.is_lumped:
            return super()._arpack(factor, count, room, **options)
        root = np.sqrt(self.pencil.weights)  # A standard problem takes a third of the calls.
        options["v0"] = options["v0"] * root
        standard = lambda y: factor(y / root) / root
        return super()._arpack(standard, count, room, **options) / root[:, None]

    def _arguments(self, factor: LinearOperator) -> dict[str, Any]:
        if self.pencil.m is None or self.pencil.is_lumped:
            return dict(A=factor)
        return dict(A=factor, M=self.pencil.m, Minv=self._operator(self.pencil.solve_mass))

    def precondition(self, b: np.ndarray) -> np.ndarray:
        return self.pencil.solve_mass(b)

    def preconditioned(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return self.pencil.solve_mass(self.pencil.a @ x) - x * w


class Inverse(Transform):
    """T = (A − σM)⁻¹M, times the typical size of an eigenvalue.

    Raises:
        SingularError: if A − σM is exactly singular.
    """

    least_basis = 20

    def __init__(self, pencil: Pencil, which: str, shift: float):
        super().__init__(pencil, which)
        self.shift, self.least_scale = shift, pencil.typical + abs(shift)
        self._factor = Hermitian(pencil.shifted(shift)) if pencil.stored else None

    @cached_property
    def side(self) -> int:
        """1 if all eigenvalues lie above the shift, −1 if all lie below, else 0 (or if unknown)."""
        negative = None if self._factor is None else self._factor.negative
        return int(negative == 0) - int(negative == self.pencil.n)

    def is_singular(self) -> bool:
        """Whether an eigenvalue lies within rounding of the shift, by inverse iteration."""
        pencil, x = self.pencil, self.pencil.random(1)
        for _ in range(2):
            x = self.least_scale * self.precondition(pencil.mass(x))
            growth = np.sqrt(dots(x, pencil.mass(x)))
            x = x / growth
        scale = pencil.measure(np.array([self.shift]), x, 0.0).scale
        return not self.least_scale / growth[0] > 2 * pencil.accuracy * scale[0]

    def _deflated(self, v: np.ndarray, parked: float) -> Product:
        factor = lambda b: self.least_scale * self.precondition(b)
        return _deflate(factor, v, self.pencil.mass(v), parked)

    def _complete(self, factor: Product, x: np.ndarray) -> np.ndarray:
        return factor(self.pencil.mass(x))

    def _arguments(self, factor: LinearOperator) -> dict[str, Any]:
        return dict(A=self.pencil.a, M=self.pencil.m, sigma=self.shift, OPinv=factor)

    def precondition(self, b: np.ndarray) -> np.ndarray:
        if self._factor is not None:
            return self._factor.solve(b)
        shifted = lambda x: self.pencil.a @ x - self.shift * self.pencil.mass(x)
        return solve_by_products(shifted, b, self.pencil.accuracy)

    def preconditioned(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return x - self.precondition(self.pencil.mass(x)) * (w - self.shift)
