"""A pencil whose M is only semi-definite, as when some unknowns have no mass.

Some of its eigenvalues are infinite. T = (A − σM)⁻¹M maps those to 0, and is all that can be
iterated with. The inner product of M is blind to the null space of M, where rounding errors would
grow unchecked. So the iterations here are those for unsymmetric matrices, on the unknowns that have
a mass, and each ends with one more product with T, which fills in the other unknowns.
"""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator, eigs, gmres

from simjac.linalg._eigsh.pencil import EPS, NoConvergence, Pairs, Pencil, dots
from simjac.linalg._eigsh.search import Sieve
from simjac.linalg._eigsh.transforms import Inverse, Product, arpack, without
from simjac.sparse._scaling import SingularError

# Eigenvalues of T below this share of the largest wait for a later round, when that is deflated.
_RANGE = 1e-4
_SPARE_PROBES = 8
_GMRES_BASIS = 100
# Up to this size, an Operator's entries take fewer products than a few solves by MINRES would.
_MOST_COLUMNS = 2000


def _stored_if_small(matrix: Any) -> Any:
    if scipy.sparse.issparse(matrix) or matrix.shape[0] > _MOST_COLUMNS:
        return matrix
    entries = matrix @ np.eye(matrix.shape[0], dtype=matrix.dtype)
    noise = np.abs(entries - entries.conj().T).max()
    entries = (entries + entries.conj().T) / 2
    # What rounding in the product leaves in place of a zero could pass for a negative mass.
    empty = np.abs(entries).max(axis=1) <= 4 * noise
    entries[empty] = entries[:, empty] = 0
    return scipy.sparse.csr_array(entries)


class Massless(Pencil):
    """The finite eigenpairs of a pencil, as seen from the shift `sigma`.

    Attributes:
        lift: from the unknowns that have a mass, scaled to make it 1, to all the unknowns.
        lower: the other way.
        unit: M on those scaled unknowns.
    """

    def __init__(self, pencil: Pencil, sigma: float):
        super().__init__(_stored_if_small(pencil.a), _stored_if_small(pencil.m), pencil.eps)
        self.sigma = sigma
        stored = scipy.sparse.issparse(self.m)
        massive = self.weights > 0 if stored else self.mass(self.random()) != 0
        root = np.sqrt(np.abs(self.weights[massive]))
        select = scipy.sparse.eye_array(self.n, format="csr")[np.flatnonzero(massive)]
        self.lower = scipy.sparse.diags_array(root) @ select
        self.lift = select.T @ scipy.sparse.diags_array(1 / root)
        self.unit = self._on_massive(self.m)
        # The residual has no part on an unknown without mass.
        self.weights = np.where(self.weights > 0, self.weights, np.inf)
        self._range, self._range_is_whole = np.zeros((self.n, 0)), False

    def _on_massive(self, matrix: Any) -> Any:
        if scipy.sparse.issparse(matrix):
            return (self.lift.T @ matrix @ self.lift).tocsr()
        return aslinearoperator(self.lift.T) @ matrix @ aslinearoperator(self.lift)

    def mass_is_semidefinite(self) -> bool:
        image = self.unit @ self.random()[: self.unit.shape[0]]
        size = np.linalg.norm(self.unit @ image) / (np.linalg.norm(image) or 1.0)
        slack = max(EPS**0.5, 64 * self.eps * max(size, 1.0)) * scipy.sparse.eye_array(len(image))
        if not scipy.sparse.issparse(self.m):
            raised = self.unit + aslinearoperator(slack)
        elif abs(self.m).sum(axis=1)[np.isinf(self.weights)].any():
            return False
        else:
            raised = (self.unit + slack).tocsr()
        return not raised.shape[0] or Pencil(raised, raised, self.eps).mass_is_definite()

    @cached_property
    def typical(self) -> float:
        y = self.lower @ (self.random() / np.sqrt(self.weights))
        sizes = np.abs(self._on_massive(self.a) @ y)
        return float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0

    @cached_property
    def inverse(self) -> "Purifying":
        try:
            inverse = Purifying(self, "LM", self.sigma)
            if not inverse.is_singular():
                return inverse
        except SingularError:
            pass
        raise ValueError(
            f"The shift is singular: sigma = {self.sigma:g} is an eigenvalue, to rounding. Move "
            "sigma a little. If every sigma fails, some motion has neither mass nor stiffness: "
            "remove or constrain it."
        )

    def has_at_most(self, count: int) -> bool:
        """By the rank of M, which random probes find if they outnumber it."""
        if not self._range_is_whole and self._range.shape[1] <= count:
            probes = min(count + _SPARE_PROBES, self.unit.shape[0])
            image = self.unit @ self.random(probes)[: self.unit.shape[0]]
            self._range = self.orthonormal(scipy.linalg.qr(image, mode="economic")[0])
            self._range_is_whole = self._range.shape[1] <= count or probes == self.unit.shape[0]
        return self._range.shape[1] <= count

    def orthonormal(self, y: np.ndarray) -> np.ndarray:
        """An M-orthonormal basis for what has mass in the span of scaled columns of length 1."""
        masses, rotation = scipy.linalg.eigh(y.conj().T @ (self.unit @ y))
        real = masses > max(1000 * EPS, 8 * self.eps) * masses.max(initial=1.0)
        return self.lift @ (y @ (rotation[:, real] / np.sqrt(masses[real])))

    def all_pairs(self, known: np.ndarray) -> Pairs:
        """All finite pairs but the known, once `has_at_most` has found the range of M."""
        found, accurate = self.measure(np.zeros(0), known[:, :0], 0.0), Sieve(self)
        while True:
            taken = np.hstack([known, found.v])
            rotation = scipy.linalg.qr(self._range.conj().T @ self.mass(taken))[0]
            pairs = self.inverse.purified(taken, self._range @ rotation[:, taken.shape[1] :])
            # A second step removes what an M with rounded entries leaves of the infinite pairs.
            pairs = self.inverse.purified(taken, pairs.v)
            if not len(pairs.w):
                return found
            found = found.join(accurate(pairs))


class Purifying(Inverse):
    """`Inverse`, for a semi-definite M."""

    pencil: Massless

    def is_singular(self) -> bool:
        """Also if a motion without mass has no stiffness, which no product with T would show."""
        pencil, x = self.pencil, self.pencil.random(1)
        for _ in range(2):
            b = x / np.abs(x).max()
            x = self.precondition(b)
        if not pencil.stored:
            return super().is_singular()
        size = np.abs(x) / np.abs(x).max()
        rounding = 2 * EPS * (abs(pencil.a) @ size + abs(self.shift) * (abs(pencil.m) @ size))
        return not dots(size, np.abs(b) / np.abs(x).max() - rounding)[0] > 0

    def _scaled(self, known: np.ndarray) -> Product:
        """T away from the known vectors, on the scaled unknowns that have a mass."""
        pencil, factor = self.pencil, self._deflated(known, 0.0)
        return lambda y: pencil.lower @ factor(pencil.mass(pencil.lift @ y))

    def purified(self, known: np.ndarray, basis: np.ndarray, sign: int = 0) -> Pairs:
        """The leading finite Ritz pairs of T on an M-orthonormal basis, on one side if `sign`."""
        pencil = self.pencil
        if basis.size:
            dual = pencil.mass(basis)
            image = self._deflated(known, 0.0)(dual)
            values, rotation = scipy.linalg.eigh(dual.conj().T @ image)
            size = sign * values if sign else np.abs(values)
            kept = size > max(_RANGE * size.max(), pencil.accuracy ** (2 / 3))
            basis = image @ (rotation[:, kept] / values[kept])
            # What rounding makes of an infinite pair does not keep its length under T.
            basis = basis[:, np.abs(dots(basis, pencil.mass(basis)) - 1) < 0.1]
        if not basis.size:
            return pencil.measure(np.zeros(0), basis, 0.0)
        w, v = pencil.diagonalise(without(basis, known, pencil.mass(known)))
        return pencil.measure(w, v, max(self.least_scale, np.abs(w).max()))

    def candidates(
        self, known: np.ndarray, count: int, tol: float, maxiter: int | None, v0: Any = None
    ) -> Pairs:
        """None at all if no finite eigenvalue is left on the wanted side of the shift."""
        pencil, scaled = self.pencil, self._scaled(known)
        n, sign = pencil.unit.shape[0], {"LM": 0, "LA": 1, "SA": -1}[self.which]
        norm = np.linalg.norm
        start = pencil.random()[:n] / n**0.5
        if v0 is not None and (given := pencil.lower @ v0).any():
            start = given / norm(given) + 1e-6 * start
        image = scaled(start)
        if not image.any():
            return self.purified(known, known[:, :0])
        # As in `Transform`. The offset lets ARPACK converge on an eigenvalue at 0.
        size = max(float(norm(scaled(image / norm(image)))), 1.0)
        values, y = arpack(
            eigs,
            count,
            self.least_basis,
            n,
            A=LinearOperator((n, n), lambda y: scaled(y) + sign * y, dtype=pencil.dtype),
            which=self.which.replace("A", "R"),
            v0=start,
            tol=max(tol, min(16 * pencil.accuracy * size, 1e-4)),
            maxiter=maxiter,
        )
        if pencil.dtype.kind != "c":  # Rounding can make a conjugate pair of a double eigenvalue.
            y = np.where(values.imag < 0, y.imag, y.real)
        dual = pencil.mass(known)
        y = scipy.linalg.orth(y / norm(y, axis=0), 1e-6)
        basis = pencil.orthonormal(pencil.lower @ without(pencil.lift @ y, known, dual))
        return self.purified(known, basis, sign)

    def respond(self, v: np.ndarray, w: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Solves (A − wM) x = b away from v, with one w for each column."""
        pencil, scaled, factor = self.pencil, self._scaled(v), self._deflated(v, 0.0)
        gaps, unit = (w - self.shift) / self.least_scale, np.abs(b).max(axis=0)
        sides = pencil.lower @ factor(b / unit)
        y = [
            _solve(lambda y, gap=gap: y - gap * scaled(y), side, pencil)  # type: ignore[misc]
            for gap, side in zip(gaps, sides.T)
        ]
        inertia = pencil.mass(pencil.lift @ np.transpose(y)) * gaps
        return factor(b / unit + inertia) * (unit / self.least_scale)


def _solve(product: Product, b: np.ndarray, pencil: Pencil) -> np.ndarray:
    """GMRES, restarted for as long as that helps."""
    system = LinearOperator((len(b), len(b)), product, dtype=b.dtype)
    norm, aim = np.linalg.norm, max(1e-13, 8 * pencil.accuracy)
    x, residual = np.zeros_like(b), b
    while (error := norm(residual)) > aim * (norm(b) + norm(x)):
        step, _ = gmres(
            system, residual, rtol=aim * norm(b) / error, restart=_GMRES_BASIS, maxiter=1
        )
        x = x + step
        residual = b - product(x)
        if not norm(residual) < 0.9 * error:
            if norm(residual) <= pencil.accuracy**0.5 * norm(b):
                break
            raise NoConvergence("GMRES failed on the derivative of an eigenvector")
    return x


def with_singular_mass(pencil: Pencil, sigma: float | None) -> Massless:
    """The finite part of a pencil whose M is not definite, if it has one that can be found."""
    if pencil.weights.min() >= 0 and pencil.weights.any():
        massless = Massless(pencil, sigma or 0.0)
        if massless.mass_is_semidefinite():
            if sigma is not None:
                return massless
            raise ValueError(
                "M is not positive definite but singular, as when some unknowns have no mass. That "
                "needs a shift: pass a sigma near the eigenvalues that you want, as sigma=0 for "
                "the lowest modes of a structure that is held in place."
            )
    raise ValueError(
        "M is not positive definite: it is zero, or has a negative eigenvalue. Look for a mass "
        "that is negative."
    )
