"""What the values of a function along a line say about its slope there.

The steps form a geometric ladder over many decades, so that no scale need be known. Its foot shows
the rounding noise and any singularity; the slope comes from the highest rung that agrees with all
those below it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

RATIO = 1.9  # not 2, at which the rounding errors of successive steps are correlated
SAFETY = 4  # error estimates are multiplied by this before anything is called different
_FOOT = 5  # rungs that show the behaviour as the step goes to zero


@dataclass(frozen=True)
class Estimate:
    value: np.ndarray
    error: np.ndarray
    chord: Any = 0.0  # the slope over the longest step, if the value rises or falls all along it


@dataclass(frozen=True)
class Defect:
    """Why one output has no derivative along the line."""

    output: int
    reason: str


def _extrapolate(rungs: np.ndarray, noise: np.ndarray, power: int) -> tuple[np.ndarray, np.ndarray]:
    """One Richardson step: removes the term in step**power, and says what the noise becomes."""
    gain = RATIO**power
    return (gain * rungs[:-1] - rungs[1:]) / (gain - 1), (gain * noise[:-1] + noise[1:]) / (
        gain - 1
    )


def _limit(quotients: np.ndarray, noise: np.ndarray, powers: tuple[int, ...]) -> Estimate:
    for power in powers:
        quotients, noise = _extrapolate(quotients, noise, power)
    change = np.abs(np.diff(quotients, axis=0))
    values, errors = quotients[1:-1], np.maximum(change[:-1], change[1:]) + noise[1:-1]
    # Far from the point a function can look smooth with another slope, so a rung counts only
    # while the intervals of all the rungs up to it still overlap.
    low = np.maximum.accumulate(values - SAFETY * errors)
    high = np.minimum.accumulate(values + SAFETY * errors)
    best = np.argmin(np.where(low <= high, errors, np.inf), axis=0)[None]
    return Estimate(*(np.take_along_axis(a, best, 0)[0] for a in (values, errors)))


def _roughness(changes: np.ndarray, first: np.ndarray) -> np.ndarray:
    """What no cubic explains in the rungs from `first` upwards."""
    rungs = np.minimum(first + np.arange(_FOOT + 4)[:, None], len(changes) - 1)
    rest = np.diff(np.take_along_axis(changes, rungs, 0), axis=0)
    for power in (1, 2, 3):
        rest = rest[:-1] - rest[1:] / RATIO**power
    return np.nan_to_num(np.max(np.abs(rest), axis=0), posinf=0)


def _noise(changes: np.ndarray, size: np.ndarray) -> np.ndarray:
    at_foot = _roughness(changes, np.zeros(changes.shape[1], int))
    # A value that is rounded coarsely inside the function does not move at all on the lowest
    # rungs. A large first move is no rounding, but a true step some way off.
    coarse = _roughness(changes, np.argmax(changes != 0, axis=0))
    return np.maximum(at_foot, np.where(coarse < 1e-6 * size, coarse, 0))


def _only_rounding(size: np.ndarray, eps: float) -> np.ndarray:
    """Outputs that are no more than what is left when terms of order one cancel."""
    return (eps / 20 < size) & (size < 100 * eps)


def _singularity(changes: np.ndarray, size: np.ndarray, eps: float) -> Defect | None:
    """Finds an output whose change on one side does not shrink in proportion to the step."""
    foot = changes[:_FOOT]
    if (outside := ~np.isfinite(foot).all(axis=0)).any():
        return Defect(
            int(outside.argmax()),
            "the derivative does not exist: the point is on the edge of the function's domain, "
            "and the value is NaN or infinite right beside it",
        )
    exponents = np.log(foot[1:] / foot[:-1]) / np.log(RATIO)
    exponent, spread = exponents.mean(axis=0), np.ptp(exponents, axis=0)
    singular = (np.abs(foot[0]) > 300 * eps * size) & (spread < 0.25 * (1 - exponent))
    singular &= ~_only_rounding(size, eps)
    if (jumps := singular & (exponent < 0.05)).any():
        i = int(jumps.argmax())
        return Defect(i, f"the function has a jump: the smallest step moves it by {foot[0, i]:.3g}")
    if (steep := singular & (exponent < 0.97)).any():
        i = int(steep.argmax())
        return Defect(
            i,
            "the derivative does not exist: the slope is infinite, as the value moves like "
            f"step**{exponent[i]:.2f}",
        )
    return None


def slope(
    along: Callable[[float], np.ndarray], longest: float, groups: np.ndarray, eps: float
) -> Estimate | Defect:
    """The slope at 0 of each entry of `along`, or why one has none.

    Args:
        along: the outputs at a step, where a step of 1 is about as large as the point itself.
        longest: the top of the ladder.
        groups: a label for each output; those with the same label share a scale.
        eps: the precision of the arithmetic.
    """
    shortest = eps**0.75
    count = max(int(np.log(longest / shortest) / np.log(RATIO)) + 1, 2 * _FOOT)
    steps = shortest * RATIO ** np.arange(count)
    centre = along(0.0)
    sides = np.array([[along(sign * step) for step in steps] for sign in (1, -1)])
    with np.errstate(all="ignore"):
        return _read_ladder(steps, centre, sides, groups, eps)


def _read_ladder(
    steps: np.ndarray, centre: np.ndarray, sides: np.ndarray, groups: np.ndarray, eps: float
) -> Estimate | Defect:
    nearby = np.nan_to_num(np.abs(sides[:, steps <= max(steps[-1] / 16, steps[0])]), posinf=0)
    size = np.zeros(groups.max() + 1)
    np.maximum.at(size, groups, np.maximum(np.abs(centre), nearby.max(axis=(0, 1))))
    size = size[groups]

    ahead, behind = sides - centre
    if defect := _singularity(ahead, size, eps) or _singularity(behind, size, eps):
        return defect
    noise = np.maximum(_noise(ahead, size), _noise(behind, size))
    if (erratic := (noise > 0.02 * size) & ~_only_rounding(size, eps)).any():
        i = int(erratic.argmax())
        return Defect(
            i,
            f"the function has a jump: the smallest steps move it to and fro by about "
            f"{noise[i]:.1g}, as when an eigenvector flips its sign",
        )

    # Terms that cancel here, exactly or to a rounding error that stands still, may not in a rule.
    still = ~(ahead[:_FOOT].any(axis=0) | behind[:_FOOT].any(axis=0))
    noise = np.where((size == 0) | (still & _only_rounding(size, eps)), eps, noise)
    h = steps[:, None]
    blur = (noise + eps * np.abs(sides).max(axis=0)) / h
    right, left = _limit(ahead / h, 2 * blur, (1, 2)), _limit(-behind / h, 2 * blur, (1, 2))
    if (kinks := np.abs(right.value - left.value) > SAFETY * (right.error + left.error)).any():
        i = int(kinks.argmax())
        return Defect(
            i,
            f"the function has a kink: its slope is {left.value[i]:.6g} on one side and "
            f"{right.value[i]:.6g} on the other",
        )
    # The sides are the better estimate where the curvature is discontinuous, as at a cutoff.
    central = _limit((ahead - behind) / (2 * h), blur, (2, 4))
    sided = Estimate((right.value + left.value) / 2, (right.error + left.error) / 2)
    better = sided.error < central.error
    top = np.concatenate([behind[:-4:-1], ahead[-3:]])
    is_steady = np.abs(np.sign(np.diff(top, axis=0)).sum(axis=0)) == len(top) - 1
    rise = np.nan_to_num(np.abs(top[-1] - top[0]), posinf=0)
    return Estimate(
        np.where(better, sided.value, central.value),
        np.where(better, sided.error, central.error),
        np.where(is_steady & (rise > 16 * eps * size), rise / (2 * steps[-1]), 0),
    )
