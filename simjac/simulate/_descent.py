"""The search for a minimum, on the host: damped Newton steps, with L-BFGS between them.

Each step starts a new chart, so quaternions never leave the sphere. No length or force is assumed:
every test compares a coordinate with its own stiffness, rounding or earlier steps.
"""

from collections import deque

import numpy as np

from simjac.rigid import RigidBody
from simjac.simulate._chart import Configuration, move, positions, step_to, with_positions
from simjac.simulate._conjugate import FLAT, Solver
from simjac.simulate._faults import Failure, Refusal
from simjac.simulate._host import Asking, Point, hessian_at, sample
from simjac.simulate._lengths import Lengths, gaps_of, is_faint, measure, sizes, unsettled
from simjac.simulate._line_search import Walker
from simjac.simulate._solves import (
    Curvature,
    concavity,
    largest_in_particle,
    negative_direction,
    newton_step,
)
from simjac.simulate._symmetry import glide

_MEMORY = 10
_STEPS_BETWEEN_NEWTON = 200
_PATIENCE = 8  # steps in which L-BFGS must halve the forces, where Newton's would do better
_SMALL = 120  # coordinates
_MOST_STALLS = 6
_MOST_POLISHES = 3


def _lbfgs_direction(gradient: np.ndarray, history: deque, metric: np.ndarray) -> np.ndarray:
    q, amounts = -gradient, []
    for step, change in reversed(history):
        amounts.append(np.vdot(step, q) / np.vdot(step, change))
        q = q - amounts[-1] * change
    step, change = history[-1]
    r = q / metric * (np.vdot(step, change) / np.vdot(change, change / metric))
    for (step, change), amount in zip(history, reversed(amounts)):
        r += (amount - np.vdot(change, r) / np.vdot(step, change)) * step
    return r


class Descent(Walker):
    """Goes downhill until the gradient is rounding noise and no curvature is negative."""

    curvature: Curvature

    def __init__(self, start: Point, budget: int) -> None:
        super().__init__(start)
        self.start, self.budget, self.steps = start, budget, 0
        self.damping = 0.1  # relative to each particle's stiffness
        self.farthest, self.strongest = sizes(start.x), np.abs(start.gradient)
        self.blur = np.zeros_like(self.stride)  # from rounding inside the energy, once measured
        self.polishes, self.last_polish, self.flatness = 0, np.zeros_like(self.stride), 1.0
        self.began_at_rest: bool | None = None
        self.solver = Solver(start.eps)

    def _refusal(self, failure: Failure) -> Refusal:
        return Refusal(failure, self.steps, self.here.value, np.abs(self.here.gradient).max())

    def _force_noise(self, point: Point) -> np.ndarray:
        return self.curvature.bound(4 * np.maximum(point.eps * sizes(point.x), self.blur))

    def _is_at_rest(self, point: Point) -> bool:
        return bool(np.all(np.abs(point.gradient) <= self._force_noise(point)))

    def _stiffness(self) -> np.ndarray:
        """Each particle's, or where it has none, one that makes a step of a likely length."""
        force, stiffness = np.abs(self.here.gradient), self.curvature.shared
        length = np.abs(self.here.value) / force.sum()
        for better in (sizes(self.here.x), 4 * self.stride):
            length = np.where(better > 0, better, length)
        guess = force / np.where((length > 0) & (length < np.inf), length, 1)
        return np.where(stiffness > 0, stiffness, guess)

    def _error(self, gradient: np.ndarray, stiffness: np.ndarray, noise: object = 0) -> float:
        excess = np.maximum(np.abs(gradient) - noise, 0)
        return float(np.max(excess / np.sqrt(stiffness), where=stiffness > 0, initial=0))

    def _count_step(self) -> None:
        if self.steps >= self.budget:
            raise self._refusal(Failure.BUDGET)
        self.steps += 1
        self.farthest = np.maximum(self.farthest, sizes(self.here.x))
        self.strongest = np.maximum(self.strongest, np.abs(self.here.gradient))
        horizon = float(np.finfo(positions(self.here.x).dtype).max) ** 0.5
        if self.farthest.max() > max(horizon, 1e6 * sizes(self.start.x).max()):
            raise self._refusal(Failure.UNBOUNDED)

    def _has_faded(self) -> bool:
        """Whether the forces are about to underflow, as they do on a slope that never ends."""
        return bool(0 < np.abs(self.here.gradient).max() < self.here.faintest)

    def _lbfgs(self, stiffness: np.ndarray, reach: float, patience: float) -> Asking[None]:
        """Runs while it does well. `reach` is the first step's length, in the metric."""
        # Particles share one metric, since a weakly bound one may soon meet a strong force.
        metric = np.array(stiffness)
        for part in [metric] if self.curvature.is_list else [metric[:, :3], metric[:, 3:]]:
            typical = np.median(part[part > 0]) if part.any() else 1
            part[...] = np.where((part > 0) & self.curvature.is_list, part, typical)
        length = lambda step: np.max(np.abs(step) * np.sqrt(metric))
        noise = self._force_noise(self.here)
        history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
        goal, setbacks = 1e-5 * self._error(self.here.gradient, metric), 0
        mark, deadline = np.inf, patience
        for count in range(int(np.clip(metric.size, 10, _STEPS_BETWEEN_NEWTON))):
            before = self.here
            if (error := self._error(before.gradient, metric, noise)) < mark / 2:
                mark, deadline = error, count + patience
            if error <= goal or count >= deadline or self._has_faded():
                return
            if history:
                step = _lbfgs_direction(before.gradient, history, metric)
                # The fall of the others must not carry a loose coordinate over its own barrier.
                step[self.curvature.is_loose & (step * before.gradient > 0)] = 0
                step *= min(1, reach / length(step))
            else:
                step = -before.gradient / metric
                step *= reach / length(step)
            self._count_step()
            share = yield from self.advance(step, self.curvature)
            setbacks += share < 0.01
            if share == 0 or setbacks > 2:
                return
            step, change = step_to(before.x, self.here.x), self.here.gradient - before.gradient
            reach = max(reach, 2 * length(step)) if share == 1 else 1.5 * length(step)
            if np.vdot(step, change) > 0:
                history.append((step, change))
            else:  # where the energy curves downwards, forget the past and lengthen the stride
                history.clear()
                reach = 2 * length(step)

    def _glide(self, step: np.ndarray) -> Asking[float]:
        return self.advance(step, self.curvature, move if self.curvature.is_list else glide)

    def _newton(self, stiffness: np.ndarray, damping: float) -> tuple[np.ndarray, bool]:
        added = np.where(self.curvature.shared > 0, damping, 1) * stiffness
        noise = self._force_noise(self.here) / 4
        eps = self.flatness * self.here.eps
        return newton_step(self.solver, self.curvature, self.here.gradient, noise, added, eps)

    def _cycle(self) -> Asking[bool]:
        """A Newton step, and L-BFGS if that was not enough. Returns whether they got anywhere."""
        before, stiffness, noise = self.here, self._stiffness(), self._force_noise(self.here)
        error = lambda: self._error(self.here.gradient, stiffness, noise)
        # Among ridges, long steps and L-BFGS would make the basin turn on the last digits of the
        # inputs. A small system can afford well damped Newton steps there, which follow the slope.
        ridge = concavity(self.curvature) if stiffness.size <= _SMALL else 0
        is_careful = ridge > 1e-3
        step, is_convex = self._newton(stiffness, max(self.damping, is_careful * ridge))
        first, promise = error(), -np.vdot(before.gradient, step)
        self._count_step()
        share = yield from self._glide(step)
        was_damped = share == 1 and (self.damping > before.eps or is_careful)
        if share < 1:
            bent = promise / np.vdot(step, stiffness * step) * (1 / max(share, 0.01) - 1)
            self.damping = min(max(10 * self.damping, np.nan_to_num(bent)), 1)
        if error() > first / 10 and not (is_careful and share > 0.01):
            reach = np.max(np.abs(step) * np.sqrt(stiffness)) * max(share, 1e-3)
            # In a large bowl, soft modes hold L-BFGS back, and less damping soon deals with them.
            in_bowl = is_convex and share > 0.1 and stiffness.size > _SMALL
            yield from self._lbfgs(stiffness, reach, _PATIENCE if in_bowl else np.inf)
        gain = error() / first
        self.damping *= np.clip(np.nan_to_num(gain), 1e-6, 0.03 if share == 1 else 1)
        fall = before.value - self.here.value
        is_real = fall > max(self.rounding, 1e-3 * promise)
        return bool(was_damped or is_real or gain < 0.5 or (gain > 4 and share == 1))

    def _jump_if_at_rest(self, x: Configuration) -> Asking[None]:
        """For a move of a few roundings, which no line search can judge."""
        there = yield from sample(x, self.here.x)
        if self._is_at_rest(there) and there.value <= self.here.value + self.rounding:
            self.here = there

    def _try_zero(self) -> Asking[None]:
        """Zero has no rounding of its own, so a coordinate could approach it for ever."""
        size = sizes(self.here.x)
        spent = (size > 0) & (size <= 16 * self.here.eps * self.farthest)
        if spent.any():
            kept = np.where(spent[:, :3], 0, positions(self.here.x))
            yield from self._jump_if_at_rest(with_positions(self.here.x, kept))

    def _polish(self) -> Asking[bool]:
        """Forces at rounding can still leave a soft mode far from rest. Says whether it moved."""
        before, step = self.here, self._newton(self._stiffness(), 0)[0]
        size = sizes(before.x) if self.curvature.is_list else largest_in_particle(sizes(before.x))
        if np.all(np.abs(step) <= 16 * before.eps * size):
            yield from self._jump_if_at_rest(move(before.x, step))
            return False
        # Noise points anywhere. Steps that keep their direction follow a mode that is softer than
        # the least damping, as a long chain's is in float32.
        now, last = (np.sqrt(self.curvature.shared) * s for s in (step, self.last_polish))
        is_steady = np.vdot(now, last) > 0.9 * np.linalg.norm(now) * np.linalg.norm(last)
        if is_steady and self.flatness > 1e-4:
            self.flatness /= 4
        else:
            self.polishes += 1
        self.last_polish = step
        return (yield from self._glide(step)) > 0

    def _beyond(self) -> Asking[tuple[Point, np.ndarray]]:
        """A little further along the way that was come."""
        step = step_to(self.start.x, self.here.x) / 100
        step[:, 3:] = 0
        return (yield from sample(move(self.here.x, step), self.here.x)), step

    def _escape(self, lengths: Lengths) -> Asking[bool]:
        """Steps off a saddle or a level inflection, if this is one."""
        before = self.here
        below = 10 * unsettled(before, self.curvature, lengths) + 4 * FLAT * before.eps
        step = negative_direction(self.solver, self.curvature, below)
        if step is not None:
            step /= np.max(np.abs(step) / lengths.scale)
            step *= np.copysign(0.1, -np.vdot(before.gradient, step))
            self._count_step()
            return (yield from self._glide(step)) > 1e-4
        there, step = yield from self._beyond()
        fall = before.value - there.value
        is_level = np.vdot(np.abs(step), self.curvature.bound(step)) < 1e-3 * fall
        if there.is_finite and is_level and fall > self.rounding:
            self.here = there
        return self.here is there

    def _forces_have_fallen(self) -> bool:
        """Coordinates that run away or collapse must not excuse large forces as their rounding."""
        stiffness = self.curvature.shared
        now, most = (self._error(g, stiffness) for g in (self.here.gradient, self.strongest))
        return bool(self.began_at_rest or now <= most / 10)

    def _is_near(self, reach: np.ndarray) -> bool:
        allowed = self.curvature.bound(reach) + self._force_noise(self.here)
        return bool(np.all(np.abs(self.here.gradient) <= allowed))

    def _require_bowl(self) -> Asking[None]:
        """Forces that fade away mark a flat minimum only if the energy rises beyond it."""
        if self.strongest.max() < np.abs(self.here.gradient).max() / self.here.eps**0.5:
            raise Refusal(Failure.FAINT)
        there, step = yield from self._beyond()
        if not np.vdot(there.gradient, step) > 0:
            raise self._refusal(Failure.UNBOUNDED)

    def _learn_rounding(self) -> Asking[None]:
        """An energy of displacements, say, rounds far more coarsely than its coordinates do."""
        found = yield from measure(self.here, self.curvature)
        if found.is_resolved and self._is_near(16 * found.blur):
            self.blur, self.began_at_rest = 4 * found.blur, True
        elif is_faint(self.here, self.curvature):
            raise Refusal(Failure.FAINT)

    def _give_up(self) -> Asking[Lengths]:
        """No step helps. Half the digits will do, as beside a point where a formula is singular."""
        found = yield from measure(self.here, self.curvature)
        spacing = 0 if self.curvature.is_list else gaps_of(self.here.x).typical
        scale = np.maximum(found.scale * found.is_resolved, np.minimum(self.stride, spacing))
        if not self._is_near(8 * self.here.eps**0.5 * scale):
            has_soared = np.abs(self.here.gradient).max() > 1e6 * np.abs(self.start.gradient).max()
            is_singular = self.obstacle is Failure.KINK and (
                has_soared or not self.curvature.is_finite
            )
            raise self._refusal(Failure.UNDEFINED if is_singular else self.obstacle)
        return found

    def run(self, is_mending: bool = False) -> Asking[Lengths]:
        """Returns the lengths round the minimum, where `here` and `curvature` then are."""
        # A second run only mends rounding. Undamped, that could move it along a zero mode.
        self.polishes = _MOST_POLISHES * is_mending
        self.damping = max(self.damping, 1e-3)
        cycle = stalls = 0
        while True:
            cycle += 1
            if self.began_at_rest is not None:
                yield from self._try_zero()
            matrix, is_body = (yield from hessian_at(self.here)), isinstance(self.here.x, RigidBody)
            self.curvature = Curvature(
                matrix, self.stride.shape, self.here.fixed, is_spatial=is_body
            )
            if self.began_at_rest is None:
                self.began_at_rest = self._is_near(1e4 * self.here.eps * sizes(self.here.x))

            lengths, is_slow = None, cycle >= 8 and cycle.bit_count() == 1
            if (stalls == 1 or is_slow) and not self._is_at_rest(self.here):
                yield from self._learn_rounding()
            if self._is_at_rest(self.here):
                if not self._forces_have_fallen():
                    raise self._refusal(Failure.UNBOUNDED)
                if self.polishes < _MOST_POLISHES and (yield from self._polish()):
                    continue
                lengths = yield from measure(self.here, self.curvature)
            elif self._has_faded():
                yield from self._require_bowl()
                lengths = yield from measure(self.here, self.curvature)
            elif stalls == _MOST_STALLS:
                lengths = yield from self._give_up()

            if lengths is not None:
                if (is_mending and cycle == 1) or not (yield from self._escape(lengths)):
                    return lengths
                stalls, self.polishes, self.damping = 0, 0, 1e-3
            elif (yield from self._cycle()):
                stalls = 0
            else:
                stalls += 1
                self.negligible = min(self.negligible**0.5 or self.here.eps**2, 0.01)
