"""The one sparse factorisation, on the host and in double precision. It never calls JAX.

A matrix is scaled, and then given to ever more careful methods until one solves a random system
with a small residual. No library is trusted to notice its own failure.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from simjac.sparse._fronts import Fronts
from simjac.sparse._jets import inverse_derivative
from simjac.sparse._memory import Recent, bytes_held
from simjac.sparse._scaling import SingularError, balance
from simjac.sparse._structure import Analysis, Pivoted, Supernodal, structure_of

EPS = float(np.finfo(float).eps)

_ACCEPTED = 1e-13  # the backward error of a solve, after refinement
_STABLE = 1e-9  # that before refinement, for the pivots to be believed
_REFINEMENTS = 10
# From this many operations for each byte of the factor, BLAS outweighs the cost of Python.
_DENSE_FRONTS = 150

_factors = Recent(budget=2**28)


def _is_exact(values: np.ndarray, eps: float) -> bool:
    """Whether every value has digits to spare, as integers have, and so was never rounded."""
    digits = np.frexp(values)[0] / (256 * eps)
    return bool(np.all(digits == np.round(digits)))


def _matched(matrix: Any) -> Supernodal:
    """LU with the rows ordered for these very values, as a matrix with a poor diagonal needs."""
    return Supernodal(Analysis(matrix, "lu", delayed_pivots=True), matrix.data)


class Factor:
    """The factor of a square, real, canonical CSR matrix of float64, which must not be changed.

    Args:
        eps: the precision to which the entries are known.
        symmetric: it is symmetric but for rounding, however much, so take its symmetric part.
        fronts: `inverse` will be called, so start with the method that it needs.

    Attributes:
        skew: the largest |Aᵢⱼ − Aⱼᵢ|, with the largest entry of each row scaled to about 1.
        backward_error: that of a solve without refinement.

    Raises:
        SingularError: if no method can factorise it. Otherwise see `is_singular`.
        TooLargeError: if the factor would not fit in memory.
    """

    def __init__(
        self, matrix: Any, eps: float = EPS, symmetric: bool = False, fronts: bool = False
    ):
        if not np.isfinite(matrix.data).all():
            raise ValueError("The matrix has NaN or infinite entries.")
        self.eps, self.structure = eps, structure_of(matrix)
        if symmetric:
            mean = self.structure.paired(matrix.data / 2).sum(axis=0)
            matrix = self.structure.matrix(self.structure.unpaired(mean))
        self._left, self._right, even = balance(self.structure, np.abs(matrix.data))
        self._matrix = self.structure.matrix(self._scaled(matrix.data))
        self._size = self.structure.matrix(np.abs(self._matrix.data))
        self._halves = self.structure.paired(self._matrix.data)
        self.skew = float(np.abs(self._halves[0] - self._halves[1]).max())
        if not np.array_equal(self._left, self._right):
            self._rebalance(matrix, symmetric)
        self.symmetric = symmetric or self.skew <= 256 * eps
        self._remaining = list(self._methods(fronts, even))
        self._method: Any = None
        self._next_method()

    def _rebalance(self, matrix: Any, symmetric: bool) -> None:
        """Scales rows and columns alike if that shows the matrix to be nearly symmetric."""
        both = np.ldexp(1.0, (np.frexp(self._left)[1] + np.frexp(self._right)[1]) // 2 - 1)
        data = matrix.data * both[self.structure.rows] * both[self.structure.indices]
        halves = self.structure.paired(data)
        self.skew = float(np.abs(halves[0] - halves[1]).max())
        if symmetric or self.skew < 0.1:
            self._left = self._right = both
            self._matrix.data, self._size.data, self._halves = data, np.abs(data), halves

    @property
    def nbytes(self) -> int:
        return bytes_held(*vars(self).values()) + 16 * self._matrix.nnz

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return values * self._left[self.structure.rows] * self._right[self.structure.indices]

    def _methods(self, fronts: bool, even: bool) -> Iterator[Callable[[], Any]]:
        # They must not refer to `self`, or a factor would outlive its last use.
        structure, matrix, halves = self.structure, self._matrix, self._halves
        if self.symmetric and even:
            if (
                fronts
                or structure.symmetric.flops > _DENSE_FRONTS * structure.symmetric.factor_bytes
            ):
                yield lambda: Fronts(structure.tree, halves.mean(axis=0))
            yield lambda: Supernodal(structure.symmetric, halves.mean(axis=0))
        if self.skew and even:
            yield lambda: Supernodal(structure.general, matrix.data[structure.by_column])
        yield lambda: _matched(matrix.tocsc())
        yield lambda: Pivoted(structure, matrix)

    def _next_method(self) -> None:
        b = np.random.default_rng(0).uniform(-1, 1, (self.structure.n, 1))
        while self._remaining:
            try:
                with np.errstate(all="ignore"):
                    method = self._remaining.pop(0)()
            except (ZeroDivisionError, RuntimeError):
                continue
            x, first, last = self._refined(method, b, False, np.inf)
            if last <= _ACCEPTED:
                self._method, self._probe, self.backward_error = method, x, first
                return
            del method
        raise SingularError("it has a pivot of zero")

    @np.errstate(all="ignore")
    def _refined(self, method: Any, b: np.ndarray, transpose: bool, aim: float) -> tuple[Any, ...]:
        """x, and the backward error in norm before and after refinement.

        Refinement goes on while the error in some single equation exceeds `aim`, and shrinks.
        """
        a, size = (m.T if transpose else m for m in (self._matrix, self._size))
        x, history = method.solve(b, transpose), [(np.inf, np.inf)]
        while True:
            residual, scale = b - a @ x, size @ np.abs(x) + np.abs(b) + 1e-300
            whole = float(np.max(np.abs(residual).max(axis=0) / scale.max(axis=0)))
            single = float(np.max(np.abs(residual) / scale))
            gaining = whole < history[-1][0] / 2 or single < history[-1][1] / 2
            history.append((whole, single))
            if not gaining or len(history) > _REFINEMENTS or (whole <= 64 * EPS and single <= aim):
                return x, history[1][0], whole
            x = x + method.solve(residual, transpose)

    def solve(self, b: np.ndarray, transpose: bool = False, refine: bool = True) -> np.ndarray:
        """A⁻¹b or A⁻ᵀb, for `(n,)` or `(n, k)`. A column with NaN or infinity gives NaN.

        Without `refine` the residual goes unchecked, and is about `backward_error`.
        """
        first, second = (self._right, self._left) if transpose else (self._left, self._right)
        sides = b.reshape(len(b), -1) * first[:, None]
        unit = np.abs(sides).max(axis=0)
        wanted = np.isfinite(unit) & (unit > 0)
        if not wanted.all():
            x = np.where(unit == 0, 0.0, np.full(sides.shape, np.nan))
            if wanted.any():
                x[:, wanted] = self.solve(b[:, wanted], transpose, refine)
            return x.reshape(b.shape)
        if not sides.size:
            return sides
        unit = np.ldexp(1.0, np.frexp(unit)[1] - 1)
        while refine:
            x, _, error = self._refined(self._method, sides / unit, transpose, 64 * EPS)
            if error <= _ACCEPTED:
                break
            self._next_method()
        else:
            x = self._method.solve(sides / unit, transpose)
        return (x * second[:, None] * unit).reshape(b.shape)

    @cached_property
    @np.errstate(all="ignore")
    def is_singular(self) -> bool:
        """Whether rounding its entries could make it singular, by inverse iteration."""
        x = self._probe / np.abs(self._probe).max()
        y = self._method.solve(x, True)
        y = y / np.abs(y).max()
        distance = abs(np.sum(y * (self._matrix @ x))) / np.sum(
            np.abs(y) * (self._size @ np.abs(x))
        )
        if not distance > 8 * EPS:
            return True
        return bool(distance <= 2 * self.eps) and not _is_exact(self._matrix.data, self.eps)

    @property
    def _believed(self) -> bool:
        return self.backward_error <= max(_STABLE, 4 * self.skew if self.symmetric else 0)

    @property
    def negative(self) -> int | None:
        """How many eigenvalues of a symmetric matrix are negative; None if the pivots do not tell.

        They always tell for a matrix that is definite and not singular.
        """
        return self._method.negative if self._believed else None

    @property
    def logdet(self) -> float:
        """log |det A|."""
        while not (self._believed and np.isfinite(self._method.logdet)):
            if self.is_singular:
                raise SingularError("it has a pivot of zero")
            self._next_method()
        return self._method.logdet - float(np.sum(np.log(self._left) + np.log(self._right)))

    @cached_property
    def _symmetric_inverse(self) -> np.ndarray:
        if not isinstance(fronts := self._method, Fronts):
            fronts = Fronts(self.structure.tree, self._halves.mean(axis=0))
        return self._scaled(self.structure.unpaired(fronts.selected_inverse()))

    def inverse(
        self, directions: Sequence[np.ndarray] = (), mirrored: Sequence[bool] = (False,)
    ) -> Any:
        """A⁻¹ on A's pattern, or its derivative along each of `directions`, which lie on it too.

        `mirrored` says which of the directions, and last whether the result, are transposed. The
        matrix must be symmetric or nearly so, since nothing pivots between fronts.
        """
        structure, tree = self.structure, self.structure.tree
        if self.symmetric and not directions:
            return self._symmetric_inverse
        turned = lambda halves, flag: halves[::-1] if flag else halves
        matrices = [
            turned(structure.paired(self._scaled(e)), m) for e, m in zip(directions, mirrored)
        ]
        with np.errstate(all="ignore"):
            found = inverse_derivative(tree, np.stack([self._halves, *matrices]))
        return self._scaled(structure.unpaired(turned(found, mirrored[-1])))


def factorise(
    matrix: Any, eps: float = 0.0, symmetric: bool = False, fronts: bool = False
) -> Factor:
    """The `Factor` of any real SciPy matrix. A recent one with the same entries is used again.

    `eps` is by default that of the matrix's dtype.
    """
    matrix = scipy.sparse.csr_array(matrix)
    if matrix.shape[0] != matrix.shape[1] or not matrix.shape[0] or matrix.dtype.kind == "c":
        raise ValueError(f"Expected a real square matrix, but found {matrix.dtype}{matrix.shape}.")
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    eps = eps or float(np.finfo(matrix.dtype if matrix.dtype.kind == "f" else float).eps)
    structure = structure_of(matrix)
    make = lambda data: Factor(
        structure.matrix(data.astype(float, copy=False)), eps, symmetric, fronts
    )
    return _factors.get((structure, eps, symmetric), [matrix.data], make)
