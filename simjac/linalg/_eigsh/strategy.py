"""Which transform to search with, for each meaning of `which` and `sigma`."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from simjac.linalg._eigsh.inverses import CHEAP_FLOPS, estimated_flops
from simjac.linalg._eigsh.massless import Massless
from simjac.linalg._eigsh.pencil import NoConvergence, Pencil
from simjac.linalg._eigsh.search import (
    Goal,
    Selection,
    TooFew,
    needs_dense,
    search,
    search_dense,
    search_in_blocks,
)
from simjac.linalg._eigsh.transforms import Direct, Inverse, Transform
from simjac.sparse._scaling import SingularError

# Restarts of ARPACK after which a better method is looked for.
_PATIENCE = 20
_SHIFT_MOVES = 5
_PENALTY = 1e6  # times a typical row
# In sizes of the spectrum: from where a shift only costs digits, and where it leaves too few.
_FAR, _TOO_FAR = 30, 1e6
_NOTHING = np.zeros(0)
# With a singular M, how many pairs, and entries of their vectors, may be found to pick a few.
_MOST_PAIRS, _MOST_ENTRIES = 1000, 2**24


def _just_outside(pencil: Pencil) -> float:
    """A distance from an eigenvalue that rounding cannot cross, yet short enough to converge."""
    return pencil.eps**0.6 * pencil.typical


def _gershgorin(pencil: Pencil, side: int) -> float:
    """A lower bound on side · w."""
    if pencil.m is not None and (pencil.m.count_nonzero() > pencil.n):
        return -np.inf
    diagonal = pencil.a.diagonal().real
    others = abs(pencil.a).sum(axis=1) - np.abs(diagonal)
    return float(np.min((side * diagonal - others) / pencil.weights))


def _rough_end(transform: Transform) -> float:
    """An estimate, from inside the spectrum, of the eigenvalue at the transform's end."""
    nothing = np.zeros((transform.pencil.n, 0), transform.pencil.dtype)
    return float(transform.candidates(nothing, 1, 1e-3, None).w[0])


def _definite(pencil: Pencil, side: int, shift: float) -> Inverse | None:
    try:
        inverse = Inverse(pencil, "LM", shift)
    except SingularError:
        return None
    return inverse if inverse.side == side else None


def _back_off(pencil: Pencil, side: int, inside: float, step: float) -> Inverse:
    """The first of ever further shifts that lies outside the spectrum."""
    while (inverse := _definite(pencil, side, inside - side * step)) is None:
        step *= 8
        if not np.isfinite(step):
            raise NoConvergence("no shift outside the spectrum could be factorised")
    return inverse


def _outside(pencil: Pencil, side: int) -> Inverse:
    """Shift-invert from below the spectrum (side 1) or from above it (side −1)."""
    bound, margin = _gershgorin(pencil, side), _just_outside(pencil)
    if bound > -margin or np.all(side * pencil.a.diagonal().real >= 0):
        edge = max(bound, 0.0)
        inverse = _definite(pencil, side, side * (edge - margin))
        if inverse is not None:
            return inverse
    inside = _rough_end(Direct(pencil, "SA" if side == 1 else "LA"))
    return _back_off(
        pencil, side, inside, min(1e-2 * pencil.radius, side * inside - bound + margin)
    )


def _worth_of_factor(pencil: Pencil) -> int | None:
    """How many restarts of `Direct` cost as much as shift-invert; None if that is cheap."""
    pattern = abs(pencil.a) if pencil.m is None else abs(pencil.a) + abs(pencil.m)
    flops = estimated_flops(pattern)
    restart = Direct.least_basis * (2 * pattern.nnz + 4 * Direct.least_basis * pencil.n)
    return None if flops <= CHEAP_FLOPS else max(int(flops / restart), _PATIENCE)


def _attempt(
    transform: Transform, goal: Goal, patience: int, maxiter: int | None
) -> Selection | None:
    """None if patience runs out. If the caller's `maxiter` does first, that is an error."""
    if maxiter is not None and maxiter <= patience:
        return search(transform, goal, maxiter)
    try:
        return search(transform, goal, patience)
    except NoConvergence:
        return None


def _by_products(pencil: Pencil, goal: Goal, side: int, maxiter: int | None) -> Selection | None:
    """An end of the spectrum, if products find it sooner than a factor would."""
    # Products round at the size of the far end, so beside a penalty any vector looks converged.
    if np.max(side * pencil.a.diagonal().real / pencil.weights) > _PENALTY * pencil.typical:
        return None
    worth = _worth_of_factor(pencil)
    if worth and maxiter is None:
        if selection := search_in_blocks(pencil, goal, side, worth * Direct.least_basis):
            return selection
    if patience := worth or (_PATIENCE if side == -1 else 0):
        return _attempt(Direct(pencil, "SA" if side == 1 else "LA"), goal, patience, maxiter)
    return None


def _end(pencil: Pencil, goal: Goal, side: int, maxiter: int | None) -> Selection:
    """The lowest pairs (side 1) or the highest (side −1)."""
    goal = goal._replace(priority=lambda w: -side * w)
    if not pencil.stored:
        return search(Direct(pencil, "SA" if side == 1 else "LA"), goal, maxiter)
    if selection := _by_products(pencil, goal, side, maxiter):
        return selection
    inverse = _outside(pencil, side)
    for _ in range(_SHIFT_MOVES):
        if selection := _attempt(inverse, goal, _PATIENCE, maxiter):
            return selection
        edge = _rough_end(inverse)
        step = abs(edge - inverse.shift) / 300
        if step < 64 * pencil.accuracy * inverse.least_scale:
            break
        del inverse  # Its factors may fill much of the memory.
        inverse = _back_off(pencil, side, edge, step)
    return search(inverse, goal, maxiter)


def _smallest(pencil: Pencil, goal: Goal, maxiter: int | None) -> Selection:
    """The pairs of least magnitude. They are at an end unless the spectrum spans zero."""
    diagonal = pencil.a.diagonal().real if scipy.sparse.issparse(pencil.a) else _NOTHING
    for side in (1, -1):
        if np.all(side * diagonal >= 0):
            selection = _end(pencil, goal, side, maxiter)
            w = side * selection.pairs.w
            if w.min() >= -max(w.max(), 64 * pencil.eps * selection.pairs.scale.max()):
                return selection
    # Zero itself may be an eigenvalue. MINRES needs more room from it than a factorisation does.
    shift = -(_just_outside(pencil) if pencil.stored else pencil.eps**0.25 * pencil.typical)
    inverse = Inverse(pencil, "LM", shift)
    return search(inverse, goal, maxiter, slack=-2 * shift)


def _around(pencil: Pencil, goal: Goal, sigma: float, which: str, maxiter: int | None) -> Selection:
    """The pairs at one end of 1 / (w − sigma), or at both for "LM"."""
    try:
        inverse = Inverse(pencil, which, sigma)
        singular = inverse.is_singular()
    except SingularError:
        singular = True
    if singular:
        raise ValueError(
            f"The shift is singular: sigma = {sigma:g} is an eigenvalue, to rounding. Move sigma a "
            "little, or for the lowest modes leave it out and pass which='SA'."
        )
    if needs_dense(pencil, len(goal.taken.w), goal.k + 2):
        return search_dense(pencil, goal)
    if (which, inverse.side) in (("SA", 1), ("LA", -1)):  # Nothing lies on the wanted side.
        return _end(pencil, goal, -inverse.side, maxiter)
    return search(inverse, goal, maxiter)


def _finite(pencil: Massless, goal: Goal, which: str, maxiter: int | None) -> Selection:
    """As `_around`. Infinite eigenvalues hide the ends of the spectrum from an iteration."""
    inverse, most = pencil.inverse, min(_MOST_PAIRS, _MOST_ENTRIES // pencil.n)
    inverse.which = which
    if which == "LM":
        return search(inverse, goal, maxiter)
    if which != "SM" and (which, inverse.side) not in (("SA", 1), ("LA", -1)):
        try:
            return search(inverse, goal, maxiter)
        except TooFew:
            pass
        except NoConvergence:  # on the cluster at infinity, if the wanted side holds too few
            if maxiter is not None or not pencil.has_at_most(most):
                raise
    if pencil.has_at_most(most):
        return search_dense(pencil, goal)
    raise ValueError(
        "M is singular, so a large problem gives only the eigenvalues next to sigma, but this "
        "choice of `which` reaches those far from it. Use which='LM', or move sigma."
    )


def _priority(which: str, sigma: float | None, w: np.ndarray) -> np.ndarray:
    if sigma is None:
        return {"LM": np.abs(w), "SM": -np.abs(w), "LA": w, "SA": -w}[which]
    if which in ("LM", "SM"):
        return np.abs(w - sigma) * (1 if which == "SM" else -1)
    # Away from sigma on the wanted side, and then back towards it from the spectrum's other end.
    beyond = (w - sigma) * (1 if which == "LA" else -1)
    return -np.where(beyond > 0, beyond, beyond + 3 * np.abs(beyond).max())


def _one_end(
    pencil: Pencil, goal: Goal, sigma: float | None, which: str, maxiter: int | None
) -> Selection:
    if isinstance(pencil, Massless):
        return _finite(pencil, goal, which, maxiter)
    if sigma is not None and which != "SM":
        return _around(pencil, goal, sigma, which, maxiter)
    if needs_dense(pencil, len(goal.taken.w), goal.k + 2):
        return search_dense(pencil, goal)
    if sigma is not None:
        return search(Direct(pencil, "LM", sigma), goal, maxiter)
    if which == "SM":
        return _smallest(pencil, goal, maxiter)
    if which != "LM":
        return _end(pencil, goal, 1 if which == "SA" else -1, maxiter)
    if pencil.stored and _gershgorin(pencil, 1) >= -64 * pencil.eps * pencil.typical:
        return _end(pencil, goal, -1, maxiter)
    return search(Direct(pencil, "LM"), goal, maxiter)


def _without_a_far_shift(pencil: Pencil, sigma: float | None, which: str) -> tuple[Any, str]:
    """From far outside the spectrum, each choice means one of its ends."""
    if not sigma or isinstance(pencil, Massless):
        return sigma, which
    if abs(sigma) < _FAR * pencil.typical or abs(sigma) < _FAR * pencil.radius:
        return sigma, which
    nearest, farthest = ("SA", "LA") if sigma < 0 else ("LA", "SA")
    return None, {"LM": nearest, "SM": farthest, "LA": "SA", "SA": "LA"}[which]


def select(
    pencil: Pencil,
    k: int,
    sigma: float | None,
    which: str,
    tol: float,
    maxiter: int | None,
    v0: np.ndarray | None,
) -> Selection:
    """The k pairs that SciPy's arguments describe, ascending."""
    taken = pencil.measure(_NOTHING, np.zeros((pencil.n, 0), pencil.dtype), 0.0)
    cut, shift = np.zeros(0, bool), _NOTHING
    for end, count in [("SA", k // 2), ("LA", k - k // 2)] if which == "BE" else [(which, k)]:
        if count:
            near, end = _without_a_far_shift(pencil, sigma, end)
            goal = Goal(count, partial(_priority, end, near), taken, tol, v0)
            found = _one_end(pencil, goal, near, end, maxiter)
            taken = taken.join(found.pairs)
            cut, shift = np.append(cut, found.cut), np.append(shift, found.shift)
    if isinstance(pencil, Massless) and sigma:
        size = max(pencil.measure(taken.w, taken.v, 0.0).scale.max(), pencil.typical)
        if abs(sigma) > _TOO_FAR * size:
            raise ValueError(
                f"sigma = {sigma:g} is so far from the eigenvalues that rounding hides them. Pass "
                "one of about their size, in the units of A and M."
            )
    order = np.argsort(taken.w, kind="stable")
    return Selection(taken.take(order), cut[order], shift[order])
