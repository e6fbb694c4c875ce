"""Finds the pairs at one end of a transform's spectrum, and checks that none is missing.

A Krylov space holds one direction of each eigenspace, so ARPACK finds further copies of a repeated
eigenvalue only by luck, and no residual shows that one is absent. Where the shift lies outside the
spectrum, the signs of the pivots of A − sM count the eigenvalues up to s. Otherwise, and to mend,
ARPACK starts afresh away from all that is known, until the best it finds is not wanted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from simjac.linalg._eigsh.inverses import Hermitian
from simjac.linalg._eigsh.pencil import EPS, NoConvergence, Pairs, Pencil
from simjac.linalg._eigsh.subspace import at_one_end
from simjac.linalg._eigsh.transforms import Inverse, Transform
from simjac.sparse._scaling import SingularError

# Greater for eigenvalues that are wanted more, and changing as fast as they do.
Priority = Callable[[np.ndarray], np.ndarray]

# The checks and the derivatives need vectors at least this accurate.
_LOOSEST_TOL = 1e-10


class TooFew(ValueError):
    """The search ran out of eigenvalues, as only a singular M can make it."""

    def __init__(self, count: int):
        super().__init__(
            f"k is out of range: M is singular, and only {count} eigenvalues are finite. Lower k, "
            "or give more unknowns a mass."
        )


class Goal(NamedTuple):
    """k pairs, by `priority`, apart from those already `taken`."""

    k: int
    priority: Priority
    taken: Pairs
    tol: float
    v0: Any


class Selection(NamedTuple):
    """The pairs; which of them tie with one left out; and the shift that found each.

    The shift is NaN for `Direct`, and infinite where the matrix was small enough to treat as dense.
    """

    pairs: Pairs
    cut: np.ndarray
    shift: np.ndarray


def resolution(pencil: Pencil, scale: np.ndarray) -> np.ndarray:
    """The gap below which rounding, in the entries or in the solver, can explain a difference."""
    return max(8 * pencil.eps, 64 * pencil.accuracy) * scale


def ties(pencil: Pencil, pairs: Pairs, lead: np.ndarray) -> np.ndarray:
    """Which pairs have too small a `lead` over one left out for their derivatives to be trusted."""
    # The lowest modes of a stiff problem are all close by its scale, and still well defined.
    blurred = np.minimum(4e6 * EPS * pairs.scale, 1e-3 * np.abs(pairs.w).max(initial=0))
    return lead <= np.maximum(resolution(pencil, pairs.scale), blurred)


def needs_dense(pencil: Pencil, known: int, count: int) -> bool:
    return pencil.has_at_most(known + max(2 * count + 1, 20))


class Sieve:
    """Passes only accurate pairs. Those it drops come again, in a later run of ARPACK.

    Pairs are spoilt by others much closer to the shift, and now and then by a breakdown. Only if
    two runs do no better is the error taken to be the limit of the matrix.
    """

    def __init__(self, pencil: Pencil, tol: float = 0.0):
        self._pencil = pencil
        self._aim = self._limit = max(200 * pencil.accuracy, tol)

    def __call__(self, candidates: Pairs) -> Pairs:
        errors = self._pencil.errors(candidates)
        best, limit = errors.min(), self._limit
        if not best <= limit:
            if not np.isfinite(best) or limit >= self._pencil.accuracy**0.4:
                raise NoConvergence(f"the best pair has a relative residual of {best:.1e}")
            self._limit = min(10 * best, self._pencil.accuracy**0.4)
        return candidates.take(errors <= min(limit, max(self._aim, 10 * best)))


def _count_missing(transform: Transform, goal: Goal, found: Pairs) -> int | None:
    """How many eigenvalues before the gap after the best `found` are not known, if pivots tell."""
    pencil, k = transform.pencil, goal.k
    if not (isinstance(transform, Inverse) and transform.side) or len(found.w) <= k:
        return None
    found = found.take(np.argsort(transform.side * found.w))
    last, following = found.w[k - 1 : k + 1]
    if ties(pencil, found.take(slice(k)), np.abs(following - found.w[:k])).any():
        return None
    # An irrational fraction keeps clear of the eigenvalues of a regular mesh's parts.
    point = last + 0.381966 * (following - last)
    try:
        factor = Hermitian(pencil.shifted(point))
    except SingularError:
        return None
    blur = max(factor.backward_error, EPS) * found.scale.max()
    if factor.negative is None or not 100 * blur < abs(point - last):
        return None
    known = k + np.sum(transform.side * (goal.taken.w - point) < 0)
    missing = (factor.negative if transform.side > 0 else pencil.n - factor.negative) - known
    return int(missing) if missing >= 0 else None


def _select(
    pencil: Pencil, goal: Goal, found: Pairs, others: np.ndarray, shift: float
) -> Selection:
    """The best of `found`. `others` are further eigenvalues, which may tie with them."""
    if len(found.w) < goal.k:
        raise TooFew(len(goal.taken.w) + len(found.w))
    priority = goal.priority(np.concatenate([found.w, others]))
    chosen = np.argsort(-priority[: len(found.w)], kind="stable")[: goal.k]
    chosen = chosen[np.argsort(found.w[chosen], kind="stable")]
    pairs = found.take(chosen)
    cut = ties(pencil, pairs, priority[chosen] - np.delete(priority, chosen).max(initial=-np.inf))
    if not np.isinf(shift):  # Untangle close pairs from different rounds.
        pairs = Pairs(*pencil.diagonalise(pairs.v), pairs.scale)
    return Selection(pairs, cut, np.full(goal.k, shift))


def search_dense(pencil: Pencil, goal: Goal) -> Selection:
    return _select(pencil, goal, pencil.all_pairs(goal.taken.v), np.zeros(0), np.inf)


def search_in_blocks(pencil: Pencil, goal: Goal, side: int, budget: float) -> Selection | None:
    """The lowest pairs (side 1) or the highest, if about `budget` products in blocks find them."""
    if len(goal.taken.w) or goal.v0 is not None:
        return None
    found = at_one_end(pencil, goal.k, side, min(goal.tol, _LOOSEST_TOL), budget)
    return found and _select(pencil, goal, found.take(slice(goal.k)), found.w[goal.k :], np.nan)


def search(transform: Transform, goal: Goal, maxiter: int | None, slack: float = 0.0) -> Selection:
    """The pairs that `goal` wants, which must lie at the end of `transform` that it iterates on.

    Args:
        slack: by how much the order of the transform may differ from that of the priority.
    """
    pencil, k, tol = transform.pencil, goal.k, min(goal.tol, _LOOSEST_TOL)
    found, v0, missing = goal.taken.take(slice(0)), goal.v0, None
    accurate = Sieve(pencil, tol)
    count = k + 2  # Looking past k shows whether k cuts a cluster, and where to count.
    while not needs_dense(pencil, len(goal.taken.w) + len(found.w), count):
        known = goal.taken.join(found)
        candidates = transform.candidates(known.v, count, tol, maxiter, v0)
        if not len(candidates.w):
            return _select(pencil, goal, found, np.zeros(0), transform.shift)
        if len(found.w) >= k:
            old, new = np.split(goal.priority(np.append(found.w, candidates.w)), [len(found.w)])
            ranked = np.sort(old)[::-1]
            best = new.max() - 16 * pencil.accuracy * candidates.scale[new.argmax()]
            if missing and best <= ranked[k]:
                raise NoConvergence(f"ARPACK missed {missing} eigenvalues, and cannot find them")
            if best + slack <= ranked[k - 1]:
                return _select(pencil, goal, found, candidates.w, transform.shift)
        first_check = len(found.w) < k
        found, v0 = found.join(accurate(candidates)), None
        missing = _count_missing(transform, goal, found)
        if missing == 0:
            return _select(pencil, goal, found, np.zeros(0), transform.shift)
        if len(found.w) < k:
            count = k + 2 - len(found.w)
        else:
            count = min(k, missing or (1 if first_check else 2 * count + 2))
    return search_dense(pencil, goal)
