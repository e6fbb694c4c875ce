"""Steps that go downhill and cross no barrier, whatever the unit of each coordinate.

A lower energy at the far end of a step does not show that it stayed in its basin. So a step that
is longer than those before it is taken only if the forces are nearly linear along it.
"""

from collections.abc import Callable

import numpy as np

from simjac.simulate._chart import Configuration, move, step_to
from simjac.simulate._faults import Failure
from simjac.simulate._host import Asking, Point, sample
from simjac.simulate._lengths import sizes
from simjac.simulate._solves import Curvature

CUT = (3 - 5**0.5) / 2  # no simple fraction, which a periodic energy could match
_BEND = 0.25  # how far from linear the forces may be, relative to their size
_SAFE = 0.1  # of a coordinate's longest step so far; a shorter one needs no check
_COUPLED_SHARE = 1e-4  # of a step's work; where a load has not yet spread, forces are only noise
_LARGEST_TURN = 0.5  # radians
_FEW_ROUNDINGS = 16


class Walker:
    """The point reached, and what has been learnt on the way to it."""

    def __init__(self, start: Point) -> None:
        self.here = start
        self.stride = np.zeros_like(start.gradient)  # each coordinate's longest step
        self.noise = 0.0  # in the energy, where it has been measured
        self.obstacle = Failure.KINK  # what the last step to be turned down had met
        # A bend in a force may be rounding. It is let pass if it does this share of the work.
        self.negligible = 0.0

    @property
    def rounding(self) -> float:
        """How far the energy can rise by rounding alone."""
        return max(8 * self.here.eps * abs(self.here.value), self.noise)

    def _is_scatter(self, there: Point, step: np.ndarray) -> Asking[bool]:
        """Whether a rise is noise: the slopes show a fall, and the energies scatter about it."""
        points, fractions = [self.here], np.linspace(0, 1, 9)
        for fraction in fractions[1:-1]:
            points.append((yield from sample(move(self.here.x, fraction * step), self.here.x)))
        values = np.array([p.value for p in (*points, there)])
        slopes = np.array([np.vdot(p.gradient, step) for p in (*points, there)])
        bend = np.abs(slopes - np.interp(fractions, (0, 1), slopes[[0, -1]])).max()
        # The second largest, since one alone is a jump in the energy.
        scatter = np.sort(np.abs(np.diff(values) - (slopes[1:] + slopes[:-1]) / 16))[-2]
        if not (bend <= _BEND * abs(slopes[0]) and values[-1] - values[0] <= 4 * scatter):
            return False
        self.noise = 4 * scatter
        return True

    def _is_lower(self, there: Point) -> Asking[bool]:
        step, rise = step_to(self.here.x, there.x), there.value - self.here.value
        before, after = np.vdot(self.here.gradient, step), np.vdot(there.gradient, step)
        if not there.is_finite:
            self.obstacle = Failure.UNBOUNDED if there.value == -np.inf else Failure.UNDEFINED
            return False
        if rise < min(1e-4 * before, 0) - self.rounding:
            return True
        is_falling = after <= -0.9 * before and before + after < 0
        if is_falling and (rise <= self.rounding or (yield from self._is_scatter(there, step))):
            return True
        # A step of a few roundings says nothing of what stopped the longer ones.
        if np.any(np.abs(step) > _FEW_ROUNDINGS * self.here.eps * sizes(self.here.x)):
            self.obstacle = Failure.JUMP if is_falling else Failure.KINK
        return False

    def _is_linear(self, far: Point, near: Point, curvature: Curvature) -> bool:
        start, step = self.here.gradient, step_to(self.here.x, far.x)
        if not near.is_finite:
            return False
        bend = near.gradient - start - CUT * (far.gradient - start)
        size = np.abs(start) + np.abs(far.gradient)
        rounding = 4 * self.here.eps * sizes(self.here.x)
        excess = np.abs(bend) - _BEND * size
        longer = np.abs(step) * (np.abs(step) > _SAFE * self.stride)
        share = np.where(curvature.is_loose, self.negligible, max(self.negligible, _COUPLED_SHARE))
        limit = share * np.vdot(size, np.abs(step))
        if np.any(longer * excess > limit):
            # The pulls of other coordinates may cancel in a force, and their bends need not.
            own = curvature.diagonal * np.abs(step)
            excess -= curvature.bound(_BEND * np.abs(step) + rounding) - _BEND * own
            if np.any(longer * excess > limit):
                return False
        # The forces on a soft collective motion are small beside each coordinate's stiffness.
        slopes = abs(np.vdot(start, step)) + abs(np.vdot(far.gradient, step))
        rest = abs(np.vdot(bend, step)) - _BEND * slopes
        return bool(rest <= 0 or rest <= np.vdot(curvature.bound(rounding), np.abs(step)))

    def advance(
        self,
        step: np.ndarray,
        curvature: Curvature,
        path: Callable[[Configuration, np.ndarray], Configuration] = move,
    ) -> Asking[float]:
        """Takes the longest part of the step that is safe, and returns its share, perhaps zero."""
        if not np.isfinite(step).all():
            return 0.0
        whole = min(1.0, _LARGEST_TURN / np.max(np.abs(step[:, 3:]), initial=0))
        seen: dict[int, Point] = {}

        def at(cuts: int) -> Asking[Point]:
            if cuts not in seen:
                y = path(self.here.x, whole * CUT**cuts * step)
                seen[cuts] = yield from sample(y, self.here.x)
            return seen[cuts]

        def cuts_needed(cuts: int) -> Asking[int]:
            if not (yield from self._is_lower((yield from at(cuts)))):
                return 1
            taken = np.abs(step_to(self.here.x, seen[cuts].x))
            # Every length is checked from the step's down to one that is known to be safe.
            growth = np.max(taken / (_SAFE * self.stride), where=taken > 0, initial=1)
            for level in range(int(min(np.ceil(-np.log(growth) / np.log(CUT)), 8))):
                near = yield from at(cuts + level + 1)
                if not self._is_linear(seen[cuts + level], near, curvature):
                    return level + 1
            self.here, self.stride = seen[cuts], np.maximum(self.stride, taken)
            return 0

        cuts, resolution = 0, self.here.eps / 4 * sizes(self.here.x)
        while cuts < 400 and np.any(whole * CUT**cuts * np.abs(step) > resolution):
            if not (more := (yield from cuts_needed(cuts))):
                return whole * CUT**cuts
            cuts += more + cuts // 8
        return 0.0
