"""Whether a Hessian is the slope of its own forces.

Differentiating a formula that is singular, as an angle's is at 180°, can lose a term and leave a
finite and plausible matrix. Only differences of the forces can tell.
"""

import numpy as np

from simjac.simulate._host import Asking, Point
from simjac.simulate._lengths import Lengths, surprise
from simjac.simulate._solves import Slopes

_LONGEST = 0.03  # of the steps, in units of the lengths


def _suspects(
    point: Point, slopes: Slopes, lengths: Lengths, direction: np.ndarray
) -> Asking[np.ndarray]:
    """The particles whose forces are plainly linear along the direction, with another slope.

    Such a discrepancy is the same at every length of step. Rounding falls with the length, and
    anharmonicity grows; a Hessian that merely jumps nearby is right on one side.
    """
    stiffness = np.max(slopes.bound(direction) * lengths.scale, axis=1, keepdims=True)
    floor = max(1e-6, 1e3 * point.eps)
    t = max(point.eps**0.5 / 8, 32 * np.max(lengths.blur / lengths.scale))
    odd, even = [], []
    while t < _LONGEST:
        ahead = yield from surprise(point, slopes, t * direction)
        behind = yield from surprise(point, slopes, -t * direction)
        odd.append((ahead - behind) * lengths.scale / (2 * t))
        even.append((ahead + behind) * lengths.scale / (2 * t))
        if np.all(np.abs(odd[-1]) <= floor * stiffness):
            return np.zeros(len(direction), bool)
        t *= 4
    if len(odd) < 2:
        return np.zeros(len(direction), bool)
    c, e = np.array(odd), np.array(even)
    worst = lambda a: np.nan_to_num(np.abs(a).max(axis=-1), nan=np.inf)
    discrepancy = np.maximum(worst(c[:-1]), worst(c[1:]))
    scatter = worst(c[1:] - c[:-1]) + worst(4 * e[:-1] - e[1:]) / 3
    least = discrepancy.min(axis=0)
    steady = (8 * scatter < least) & (discrepancy < 1.5 * least)
    return steady.any(axis=0) & (least > floor * stiffness[:, 0])


def disagreement(point: Point, slopes: Slopes, lengths: Lengths) -> Asking[int | None]:
    """A particle that is suspect along two of four random directions, if there is one."""
    rng, votes = np.random.default_rng(0), np.zeros(len(lengths.scale), int)
    for left in range(3, -1, -1):
        direction = lengths.scale * rng.uniform(-1, 1, lengths.scale.shape)
        votes += yield from _suspects(point, slopes, lengths, direction)
        if votes.max() >= 2:
            return int(np.argmax(votes))
        if votes.max() + left < 2:
            break
    return None
