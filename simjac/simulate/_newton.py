"""The search for a root, on the host: Newton's method, damped by the natural monotonicity test.

A trial point is judged by the Newton step that it would need in turn, and not by its residual. So
the units of the equations play no part, and each unknown is measured against its own steps.
"""

import numpy as np

from simjac.simulate._consistency import disagreement
from simjac.simulate._faults import Failure, Refusal
from simjac.simulate._host import Asking, Point, hessian_at, sample
from simjac.simulate._jacobian import Jacobian
from simjac.simulate._lengths import Lengths, sizes, surprise
from simjac.simulate._line_search import CUT

_MOST_POLISHES = 4
_MOST_STALLS = 4  # in a row
_MOST_LEAPS = 12
_BACKWARDS = 0.37, 0.81, 1.43, 2.19, 3.07, 4.13  # multiples of a step, in no simple ratio


class Newton:
    """Runs until the residual is rounding noise."""

    jacobian: Jacobian

    def __init__(self, start: Point, budget: int) -> None:
        self.start = self.here = start
        self.budget, self.steps, self.farthest = budget, 0, sizes(start.x)
        zeros = np.zeros_like(start.gradient)
        self.stride = zeros  # each unknown's longest step
        self.recent = zeros  # likewise, but fading
        self.last = self.blur = zeros
        self.is_undefined = False  # whether the last step to be turned down had met NaN

    def _refusal(self, failure: Failure) -> Refusal:
        return Refusal(failure, self.steps, np.abs(self.here.gradient).max())

    def _at(self, step: np.ndarray) -> Asking[Point]:
        return sample(self.here.x + step, self.here.x)

    def _rounding(self, point: Point) -> np.ndarray:
        return point.eps * sizes(point.x)

    def _is_at_rest(self, point: Point, roundings: float = 4) -> bool:
        noise = self.jacobian.bound(roundings * self._rounding(point))
        return bool(np.all(np.abs(point.gradient) <= noise))

    def _largest(self, point: Point) -> float:
        return np.abs(self.jacobian.units[0] * point.gradient.ravel()).max()

    def _weights(self, step: np.ndarray) -> np.ndarray:
        """One over the scale of each unknown, and such that the step has a length of one."""
        scale = np.maximum(np.maximum(np.abs(step), self.recent), 1e3 * self._rounding(self.here))
        weights = np.where(scale > 0, 1 / scale, 0)
        weights /= np.abs(weights * step).max()
        return weights / np.linalg.norm(weights * step)

    def _go(self, there: Point) -> None:
        self.last, self.here = there.x.astype(float) - self.here.x, there
        self.stride = np.maximum(self.stride, np.abs(self.last))
        self.recent = np.maximum(self.recent / 4, np.abs(self.last))
        self.farthest = np.maximum(self.farthest, sizes(there.x))
        horizon = float(np.finfo(there.x.dtype).max) ** 0.5
        if self.farthest.max() > max(horizon, 1e6 * sizes(self.start.x).max()):
            raise self._refusal(Failure.RUNAWAY)

    def _trial(self, step: np.ndarray) -> Asking[tuple[Point, np.ndarray]]:
        """The point a step away, and the step that it would need."""
        there = yield from self._at(step)
        return there, -self.jacobian.solve(there.gradient)

    def _is_noise(self, step: np.ndarray) -> Asking[bool]:
        """Whether the step follows rounding inside the residual, which may be far coarser than x's.

        Such noise is rough at the finest scale, is there behind the point too, as a jump is not,
        and is no larger far away, where the residual follows the Jacobian again.
        """
        point, floor, size = self.here, 16 * self._rounding(self.here), np.abs(step)

        def error(amount: float) -> Asking[np.ndarray]:
            following = (yield from self._trial(amount * step))[1]
            return np.abs(following - (1 - amount) * step)

        fine = point.eps**0.4
        if not np.any(((rough := (yield from error(-fine))) > 0.03 * fine * size) & (size > 0)):
            return False
        noise = floor
        for amount in _BACKWARDS:
            noise = np.maximum(noise, (yield from error(-amount)))
        scale = np.maximum(noise, size)
        length = lambda v: np.max(v / scale, where=scale > 0, initial=0)
        if not (np.all(size <= 100 * noise) and length(rough) > 0.03 * fine * length(size)):
            return False
        for amount in (-256, 256):
            if not np.all((yield from error(amount / length(size))) <= 16 * scale):
                return False
        unreached = point.gradient + self.jacobian.times(step)
        if is_noise := bool(np.all(np.abs(unreached) <= self.jacobian.bound(16 * noise))):
            self.blur = noise
        return is_noise

    def _try_zero(self) -> Asking[bool]:
        """Zero has no rounding of its own, so an unknown could approach it for ever."""
        size, tried = sizes(self.here.x), 0
        for share in (16 * self.here.eps, self.here.eps**0.5):
            spent = (size > 0) & (size <= share * self.farthest)
            if spent.sum() > tried:
                tried, there = spent.sum(), (yield from self._at(-self.here.x * spent))
                if self._is_at_rest(there):
                    self._go(there)
                    return True
        return False

    def _chords(self, step: np.ndarray) -> Asking[None]:
        """Further steps with the same factor, while they gain as much as a new one would."""
        for _ in range(8):
            if self._is_at_rest(self.here):
                return
            weights, (there, following) = self._weights(step), (yield from self._trial(step))
            if not np.linalg.norm(weights * following) < 0.03:
                return
            self._go(there)
            step = following

    def _advance(self, step: np.ndarray, share: float) -> Asking[float | None]:
        """Takes at most this share of the step. Returns the share, or None if it is only noise."""
        weights, cuts = self._weights(step), 0
        length = lambda v: np.linalg.norm(weights * v)
        resolution = np.maximum(self._rounding(self.here) / 4, np.finfo(self.here.x.dtype).tiny)
        while np.isfinite(step).all() and np.any(share * np.abs(step) > resolution):
            there, following = yield from self._trial(share * step)
            is_good = length(following) <= 1 - share / 4
            if is_good and np.any(share * np.abs(step) > 2 * self.stride):
                # A long step may have passed over a nearer root, or a pole.
                between = (yield from self._trial(CUT * share * step))[1]
                onward = np.vdot(weights * between, weights * step)
                is_good = length(between) <= 1 and onward > 0
            if is_good:
                self._go(there)
                if share == 1 and length(following) < 0.03:
                    yield from self._chords(following)
                return share
            if not cuts and (yield from self._is_noise(step)):
                return None
            self.is_undefined, cuts = not there.is_finite, cuts + 1
            best = np.nan_to_num(share / (2 * length(following - (1 - share) * step)))
            share *= np.clip(best, 0.1 / (1 + cuts // 8) ** 2, 0.5)
        return None if not cuts and step.any() and (yield from self._is_noise(step)) else 0.0

    def _leap(self, step: np.ndarray) -> Asking[bool]:
        """Where the Jacobian is singular or nearly so, searches both ways along its null vector."""
        point, jacobian, direction = self.here, self.jacobian, step
        if jacobian.is_singular:
            rows, columns = (a.reshape(step.shape) for a in jacobian.units)
            drawn = columns * np.random.default_rng(self.steps).uniform(0.5, 1, step.shape)
            direction = drawn - jacobian.solve(jacobian.times(drawn))
            stubborn = rows**2 * (point.gradient + jacobian.times(step))
        else:
            weights = self._weights(step)
            stubborn = jacobian.solve(weights * step * weights, transposed=True)
        direction = direction / np.abs(direction).max()
        info, whole = np.finfo(point.x.dtype), np.vdot(stubborn, point.gradient)

        def left(length: float) -> Asking[tuple[Point, float]]:
            """The share that is left of the part of the residual that steps cannot reach."""
            there = yield from self._at(length * direction)
            return there, np.vdot(stubborn, there.gradient) / whole

        for sign in (1, -1):
            length = float(info.tiny) ** 0.5
            while (
                length < info.max**0.5 and abs((yield from left(1e3 * sign * length))[1] - 1) < 0.01
            ):
                length *= 1e3
            for _ in range(40):
                there, share = yield from left(sign * (length := 2 * length))
                if not share >= 0.5:
                    break
            ends = [length / 2, length]
            for _ in range(30):
                if not share <= -0.5 and not share >= 0.5 or ends[1] == length and share >= 0.5:
                    break
                there, share = yield from left(sign * np.mean(ends))
                ends[int(share < 0)] = np.mean(ends)
            if abs(share) < 0.5:
                self._go(there)
                return True
        return False

    def _polish(self, step: np.ndarray) -> Asking[bool]:
        """A residual at rounding can still leave a soft mode far from rest."""
        if not np.any(np.abs(step) > 2 * self._rounding(self.here)):
            return False
        weights, (there, following) = self._weights(step), (yield from self._trial(step))
        if has_gained := bool(np.linalg.norm(weights * following) < 0.25):
            self._go(there)
        return has_gained

    def run(self) -> Asking[None]:
        """Leaves `here` and `jacobian` at the root."""
        share, stalls, leaps, polishes = 1.0, 0, 0, 0
        while True:
            point, matrix = self.here, (yield from hessian_at(self.here))
            before = getattr(self, "jacobian", None)
            self.jacobian = Jacobian(matrix, point.gradient.shape, point.fixed, point.eps, before)
            if not point.gradient.any():
                return
            step = -self.jacobian.solve(point.gradient)
            if self._is_at_rest(point):
                if (polishes := polishes + 1) > _MOST_POLISHES or not (
                    yield from self._polish(step)
                ):
                    return
                continue
            if (yield from self._try_zero()):
                continue
            if self.steps >= self.budget:
                raise self._refusal(Failure.ROOT_BUDGET)
            self.steps += 1
            reach = 4 / np.max(np.abs(step) / self.recent, where=self.recent > 0, initial=0)
            taken = yield from self._advance(step, 1 if share == 1 else min(max(reach, share), 1))
            if taken is None or (taken == 0 and self._is_at_rest(point, 1e3)):
                return
            is_stuck = taken == 0 or taken < min(share, 1e-3)
            if self.jacobian.is_singular:  # the steps may be good, and yet achieve nothing
                is_stuck = is_stuck or self._largest(self.here) > 0.999 * self._largest(point)
            share, stalls = taken or 1, stalls * (taken < 1 or is_stuck)
            if is_stuck:
                reached, self.here, leaps = self.here, point, leaps + 1
                if leaps <= _MOST_LEAPS and (yield from self._leap(step)):
                    share, stalls = 1, 0
                    continue
                self.here, stalls = reached, stalls + 1
                if taken == 0 or stalls == _MOST_STALLS:
                    is_undefined = self.is_undefined and taken == 0 or not self.jacobian.is_finite
                    raise self._refusal(Failure.ROOT_UNDEFINED if is_undefined else Failure.NO_ROOT)

    def _is_isolated(self, blur: np.ndarray) -> Asking[bool]:
        """Near a double root the Jacobian is regular, but changes wholly within x's own error."""
        if self.jacobian.is_singular:
            return False
        drawn = np.random.default_rng(0).uniform(0.5, 1, blur.shape)
        soft = self.jacobian.solve(self.jacobian.bound(blur) * drawn)
        if not soft.any():
            return True
        weights = np.where(soft != 0, 1 / np.maximum(blur, np.abs(soft)), 0)
        soft *= 100 / np.max(np.abs(soft) / blur, where=blur > 0, initial=1e-300)
        for _ in range(12):
            error = self.jacobian.solve((yield from surprise(self.here, self.jacobian, soft)))
            if np.linalg.norm(weights * error) < 3 * np.linalg.norm(weights * soft):
                return True
            soft *= 8
        return False

    def is_regular(self) -> Asking[bool]:
        """Whether the root has a derivative. Refuses what only passes for a root."""
        blur = np.maximum(self.blur, self._rounding(self.here))
        is_isolated = yield from self._is_isolated(blur)
        is_faint = self.jacobian.bound(self.last).max() < self.here.faintest
        if self.steps >= 8 and (is_faint or not is_isolated or not self.here.gradient.any()):
            is_moving = np.abs(self.last) > 1e-3 * self.stride
            beyond = yield from self._at(16 * self.last)
            if is_moving.any() and np.all(np.abs(beyond.gradient) <= np.abs(self.here.gradient)):
                raise self._refusal(Failure.RUNAWAY)
        scale = np.maximum(np.maximum(self.stride, sizes(self.here.x) / 100), 1e-150)
        lengths = Lengths(np.maximum(scale, 1e4 * blur), blur, True)
        if is_isolated and (yield from disagreement(self.here, self.jacobian, lengths)) is None:
            return True
        # Unknowns that have run away must not excuse a large residual as their rounding.
        noise = self.jacobian.bound(1e3 * self._rounding(self.start) + 16 * self.blur)
        has_fallen = self._largest(self.here) <= 1e-3 * self._largest(self.start)
        if not (has_fallen or np.all(np.abs(self.here.gradient) <= noise)):
            raise self._refusal(Failure.RUNAWAY)
        return False
