"""Linear algebra on a sparse Hessian that may be singular or indefinite, in float64 on the host.

Small matrices are diagonalised. Large ones go to a `Solver`.
"""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from simjac.simulate._conjugate import FLAT, Scaled, Solver
from simjac.sparse._layout import layout_of

DENSE_UP_TO = 400


def assemble(data: np.ndarray, indices: np.ndarray, n: int) -> scipy.sparse.csr_array:
    """The matrix without its padding."""
    return layout_of((n, n), *indices.T).matrix(data.astype(float, copy=False))


def inverse_root(weights: np.ndarray) -> np.ndarray:
    return np.where(weights > 0, 1 / np.sqrt(np.where(weights > 0, weights, 1)), 0)


def largest_in_particle(values: np.ndarray) -> np.ndarray:
    """For an `(n, width)` array. A body's shifts and turns have different units, and stay apart."""
    group = min(values.shape[1], 3)
    return np.repeat(values.reshape(-1, group).max(axis=1), group).reshape(values.shape)


def _hold(matrix: Any, fixed: np.ndarray) -> Any:
    """Zeroes the fixed rows and columns in place, and returns how those columns pull the rest."""
    fixed = fixed.ravel()
    matrix.data[np.repeat(fixed, np.diff(matrix.indptr))] = 0
    places = np.flatnonzero(fixed[matrix.indices])
    rows = np.searchsorted(matrix.indptr, places, side="right") - 1
    pulls = np.nan_to_num(matrix.data[places], posinf=0, neginf=0)
    matrix.data[places] = 0
    return scipy.sparse.csr_array((pulls, (rows, matrix.indices[places])), matrix.shape)


class Slopes:
    """A Hessian or a Jacobian, which acts on steps of some shape. It takes the matrix over."""

    def __init__(self, matrix: Any, shape: tuple[int, ...], fixed: Any = None) -> None:
        # The rounding of fixed coordinates still blurs the forces on the others.
        self._pulls = None if fixed is None else abs(_hold(matrix, fixed))
        self.is_finite = bool(np.isfinite(matrix.data).all())
        if not self.is_finite:
            matrix.data[~np.isfinite(matrix.data)] = 0
        self.matrix, self.shape = matrix, shape
        sizes = np.abs(matrix.data), matrix.indices, matrix.indptr
        self.absolute = scipy.sparse.csr_array(sizes, matrix.shape)

    def times(self, step: np.ndarray) -> np.ndarray:
        return (self.matrix @ step.ravel()).reshape(self.shape)

    def bound(self, step: np.ndarray) -> np.ndarray:
        """The largest change of force that steps of this size could make."""
        sizes = np.abs(step).ravel()
        pulled = 0 if self._pulls is None else self._pulls @ sizes
        return (self.absolute @ sizes + pulled).reshape(self.shape)


class Curvature(Slopes):
    """A Hessian, with a stiffness for each coordinate that follows that coordinate's unit.

    Attributes:
        own: `(n, width)`. Dividing rows and columns by its root makes each row sum to about one.
        shared: the largest of those in each particle. Rounding is relative to this one: across a
            relaxed bond, a coordinate's own stiffness is nothing but noise.
        is_loose: which coordinates the others hardly pull.
        is_list: whether the coordinates are plain numbers, each perhaps in a unit of its own.
    """

    def __init__(
        self, matrix: Any, shape: tuple[int, ...], fixed: Any = None, *, is_spatial: bool = True
    ) -> None:
        super().__init__(matrix, shape, fixed)
        diagonal = self.absolute.diagonal()
        own = np.where(diagonal > 0, diagonal, self.absolute @ np.ones(len(diagonal)))
        for _ in range(4):  # Ruiz's iteration
            own = np.sqrt(own) * (self.absolute @ inverse_root(own))
        self.own, self.diagonal = own.reshape(shape), diagonal.reshape(shape)
        self.shared, self.is_loose = largest_in_particle(self.own), self.own <= 1.5 * self.diagonal
        self.is_list = shape[1] == 1 or (not is_spatial and self._has_unlike_columns())
        if self.is_list:
            self.shared = self.own

    def _has_unlike_columns(self) -> bool:
        """As a table of parameters has, and particles that can all shift freely have not."""
        if not np.any((self.own > 0) & (self.own < 1e-4 * self.shared)):
            return False
        shift = np.ones(self.shape)
        return bool(np.any(np.abs(self.times(shift)) > 1e-3 * self.bound(shift)))

    def scaled(self, weights: np.ndarray, extra: Any = 0.0) -> Scaled:
        return Scaled(self.matrix, inverse_root(weights).ravel(), extra)


def newton_step(
    solver: Solver,
    curvature: Curvature,
    gradient: np.ndarray,
    noise: np.ndarray,
    damping: np.ndarray,
    eps: float,
) -> tuple[np.ndarray, bool]:
    """A step downhill with a stiffness `damping` added, and whether that made the model convex.

    `noise` is the gradient's rounding, which must not drive a step along a zero mode.
    """
    system = curvature.scaled(curvature.own + damping)
    root = system.root
    extra = damping.ravel() * root**2 + FLAT * eps
    b, noise = -gradient.ravel() * root, noise.ravel() * root
    if len(b) <= DENSE_UP_TO:
        w, v = scipy.linalg.eigh(system.dense())
        parts = b @ v
        parts[(np.abs(w) < FLAT * eps) & (np.abs(parts) < noise @ np.abs(v))] = 0
        step = v @ np.linalg.solve(np.diag(np.abs(w)) + (v.T * extra) @ v, parts)
        is_convex = bool(np.all(w + extra @ v**2 > 0))
    else:
        size = np.linalg.norm(b)
        # A damped step is not exact anyway.
        share = np.clip(np.median(extra[root > 0]) if root.any() else 0, 1e-6, 1e-3)
        tolerance = max(share * size, min(np.linalg.norm(noise), size) / 1e4)
        step, is_convex, _ = solver.solve(system._replace(extra=extra), b, tolerance)
        step = step if step.any() else b
    return (step * root).reshape(gradient.shape), is_convex


def concavity(curvature: Curvature) -> float:
    """How far the least curvature is below zero, relative to the particles' own. Dense work."""
    matrix = curvature.scaled(curvature.shared).dense()
    return max(-scipy.linalg.eigvalsh(matrix, subset_by_index=(0, 0))[0], 0)


def negative_direction(
    solver: Solver, curvature: Curvature, below: float, besides: np.ndarray | None = None
) -> np.ndarray | None:
    """A step along which the curvature, relative to the particles' own, is under -`below`.

    `besides` is one such step that is known already.
    """
    system = curvature.scaled(curvature.shared, below)
    if besides is not None:
        force = system.root * curvature.times(besides).ravel()
        system = system._replace(across=force[:, None] / np.linalg.norm(force))
    if len(system.root) <= DENSE_UP_TO:
        w, v = scipy.linalg.eigh(system.dense(), subset_by_index=(0, 0))
        found = v[:, 0] if w[0] < 0 else None
    else:
        probe = system.times(np.random.default_rng(0).normal(size=len(system.root)))
        found = solver.solve(system, probe, 1e-9).downhill
    return None if found is None else (found * system.root).reshape(curvature.shape)
