"""The lengths of a system, measured on the host, so that no tolerance depends on units or origin.

Coordinates need not hold a length: one atom has no neighbour, and displacements start at zero.
The energy does: the distance over which its forces stop following its Hessian.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from simjac.rigid import RigidBody
from simjac.simulate._chart import Configuration, all_finite, move, positions, step_to
from simjac.simulate._faults import Failure, Refusal
from simjac.simulate._host import Asking, Point, sample
from simjac.simulate._solves import Curvature, Slopes

_ANHARMONIC = 0.3  # the relative error of the Hessian's forces that ends the harmonic range


class Gaps(NamedTuple):
    typical: float  # the median distance to the nearest neighbour, or 0 if there is none
    closest: tuple[int, int, float]  # two indices and their distance

    @property
    def has_overlap(self) -> bool:
        return self.closest[2] <= 0.05 * self.typical


def gaps_of(x: Configuration) -> Gaps:
    points = positions(x).astype(float)
    unit = np.ptp(points, axis=0).max()
    if len(points) < 2 or not unit < np.inf:
        return Gaps(0, (0, 0, np.inf))
    if unit == 0:
        return Gaps(0, (0, 1, 0))
    # A k-d tree takes quadratic time on coincident points, so it sees each place once.
    places, first, place = np.unique(points, axis=0, return_index=True, return_inverse=True)
    places = (places - places[0]) / unit
    gaps, nearest = (a[:, 1] for a in KDTree(places).query(places, k=2))
    distance, neighbour = unit * gaps[place], first[nearest][place]
    is_copy = first[place] != np.arange(len(points))
    distance[is_copy], neighbour[is_copy] = 0, first[place][is_copy]
    i = int(np.argmin(distance))
    return Gaps(unit * np.median(gaps), (min(i, neighbour[i]), max(i, neighbour[i]), distance[i]))


def overlap(x: Configuration) -> Refusal | None:
    if positions(x).shape[1] > 1 and (gaps := gaps_of(x)).has_overlap:
        failure = Failure.BODIES_OVERLAP if isinstance(x, RigidBody) else Failure.OVERLAP
        return Refusal(failure, *gaps.closest)
    return None


def singularity(x: Configuration) -> Refusal:
    """Why the energy or its derivatives at x are not finite."""
    if not all_finite(x):
        return Refusal(Failure.COORDINATES)
    return overlap(x) or Refusal(Failure.NOT_FINITE)


def is_faint(point: Point, curvature: Curvature) -> bool:
    """Whether the Hessian has underflowed, or is about to."""
    slope = np.abs(point.gradient[:, :3]).max() / (gaps_of(point.x).typical or np.inf)
    return bool(0 < max(curvature.shared.max(), slope) < point.faintest)


def sizes(x: Configuration) -> np.ndarray:
    """For each coordinate, what its rounding is relative to."""
    shifts = np.abs(positions(x)).astype(float)
    return np.hstack([shifts, np.ones_like(shifts)]) if isinstance(x, RigidBody) else shifts


def mismatch(point: Point, there: Point, slopes: Slopes) -> np.ndarray:
    """The gradient there, less what the Hessian at the point predicts."""
    step, gradient = step_to(point.x, there.x), there.gradient.copy()
    if isinstance(point.x, RigidBody):  # back into the chart round the point
        gradient[:, 3:] -= np.cross(step[:, 3:], gradient[:, 3:]) / 2
    return gradient - point.gradient - slopes.times(step)


def surprise(point: Point, slopes: Slopes, step: np.ndarray) -> Asking[np.ndarray]:
    return mismatch(point, (yield from sample(move(point.x, step), point.x)), slopes)


class Lengths(NamedTuple):
    """`(n, width)` arrays."""

    scale: np.ndarray  # of a step of order one: about the distance between atoms, or a radian
    blur: np.ndarray  # a step this short is lost in the rounding of coordinates or forces
    is_resolved: bool  # whether the forces follow the Hessian over a range well above that

    @property
    def least(self) -> float:
        """One length for all shifts."""
        return float(self.scale[:, :3].min())


def unsettled(point: Point, curvature: Curvature, lengths: Lengths) -> float:
    """How far the point is from rest, in units of the lengths."""
    distances = np.abs(point.gradient) / (curvature.shared * lengths.scale)
    return float(np.max(distances, where=curvature.shared > 0, initial=0))


class _Range(NamedTuple):
    """In multiples of the direction that was followed."""

    noise: float = 0
    top: float = np.inf  # infinite for a quadratic energy
    was_found: bool = False


def _harmonic_range(
    point: Point, curvature: Curvature, shape: np.ndarray, spacing: float
) -> Asking[_Range]:
    """Lengthens a step until the forces follow the Hessian, and on until they no longer do."""
    rows, is_list = (shape > 0) & (curvature.shared > 0), curvature.is_list
    if not rows.any():
        return _Range(was_found=True)
    weights = curvature.bound(shape) if is_list else np.sqrt(curvature.shared)
    norm = lambda r: np.linalg.norm(r[rows] / weights[rows], np.inf if is_list else 2)
    drawn = np.random.default_rng(0).uniform(-1, 1, (4, *shape.shape))
    direction = max(shape * (drawn + np.sign(drawn)) / 2, key=lambda v: norm(curvature.times(v)))
    linear = curvature.times(direction)
    unit = norm(linear)

    info, moved = np.finfo(positions(point.x).dtype), shape > 0
    extents = sizes(point.x)[moved] / shape[moved]
    extent = np.min(extents[extents > 0], initial=extents.max()) if is_list else extents.max()
    away = np.max(np.abs(point.gradient[rows]) / (curvature.shared * shape)[rows])
    t = max(8 * point.eps * extent, point.eps**0.5 * away) or float(info.tiny) ** 0.8
    last = min(max(float(info.max) ** 0.4, 1e3 * (extent + away)), float(info.max) / 1e3)

    best, noise, top, lively = np.inf, 0.0, np.inf, 0
    good, before = (t, 0.0), None
    while t < last:
        sides = []
        for sign in (1, -1):
            sides.append((yield from surprise(point, curvature, sign * t * direction)))
        error = np.nan_to_num(np.max([norm(r / t) for r in sides]) / unit, nan=1e9, posinf=1e9)
        if best > 0.1 and error < best and before is not None:
            # The jump at a kink is the same at every length, and so does not count as noise.
            noise = np.nan_to_num(np.max([norm(r - s) for r, s in zip(sides, before)]) / unit)
        best, before = min(best, error), sides
        if best >= 0.5:
            responds = not norm(sides[0] / t + linear) < unit / 10
            lively += responds
            if lively > 3 and t > spacing > 0:
                break
            t *= 4 if responds and lively < 40 else 1e3
        elif error <= best + _ANHARMONIC:
            good, top = (t, error), np.inf
            t *= np.clip(np.sqrt(0.1 / error), 4, 1e3)
        elif top < np.inf:
            break
        elif error == 1e9 and good[1] < 1e-3 and t > 1e6 * (extent + away):
            break  # a quadratic energy has overflowed
        else:
            excess = np.log([max(good[1] - best, 1e-3), min(error - best, 1e3)])
            top = np.exp(np.interp(np.log(_ANHARMONIC), excess, np.log([good[0], t])))
            t *= 4
    return _Range(noise if noise < top / 100 else 0, top, True) if best < 0.5 else _Range()


def measure(point: Point, curvature: Curvature) -> Asking[Lengths]:
    """The lengths round a point that is at or near rest."""
    size, stiffness = sizes(point.x), curvature.shared
    is_shift = np.broadcast_to(np.arange(size.shape[1]) < 3, size.shape)
    shape = 1.0 * is_shift
    if curvature.is_list and stiffness.any():
        shape = np.where(stiffness > 0, np.sqrt(np.median(stiffness[stiffness > 0]) / stiffness), 1)
    extent, spacing = np.max(size * is_shift), gaps_of(point.x).typical
    found = yield from _harmonic_range(point, curvature, shape, spacing)

    if found.top < np.inf:
        length = min(spacing, 200 * found.top) if spacing > found.top / 100 else 5 * found.top
    elif spacing > 1e3 * point.eps * extent:
        length = spacing
    else:
        shifts, turns = np.max(stiffness * is_shift), np.max(stiffness * ~is_shift)
        arm, away = np.sqrt(turns / shifts), np.max(np.abs(point.gradient) * is_shift) / shifts
        length = next(a for a in (arm, extent / 100, away, 1.0) if 0 < a < np.inf)
    rounding = point.eps * (size if curvature.is_list else np.where(is_shift, extent, 1))
    coarse = np.min(rounding[is_shift] / shape[is_shift])
    is_resolved = coarse < 1e-4 * spacing or (found.was_found and coarse < 0.03 * found.top)
    blur = np.maximum(rounding, np.where(is_shift, found.noise * shape, found.noise / length))
    return Lengths(np.where(is_shift, length * shape, 1), blur, is_resolved)
