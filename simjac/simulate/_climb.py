"""The search for a saddle, on the host: uphill along one mode, and downhill across it.

The mode is the softest that is no free motion, or the user's direction until that has led to one
of negative curvature. Near the saddle a step is Newton's, however rough the mode. A step is taken
only if the forces at its end are nearly those that the Hessian foretold.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from simjac.rigid import RigidBody
from simjac.simulate._chart import move, positions, units, with_positions
from simjac.simulate._conjugate import FLAT, Scaled, Solver
from simjac.simulate._faults import Failure, Refusal
from simjac.simulate._host import Asking, Point, hessian_at, sample
from simjac.simulate._lengths import Lengths, measure, mismatch, singularity, sizes, unsettled
from simjac.simulate._solves import DENSE_UP_TO, Curvature, negative_direction
from simjac.simulate._symmetry import generators, symmetry_at

_FIRST_REACH = 0.1  # in units of the lengths
_FAR = 1e6  # likewise, and for forces in units of the first stiffness
_MOST_POLISHES = 3
_MOST_ESCAPES = 8  # from stationary points of another order


class _Model(NamedTuple):
    """The energy round a point, for steps in units of the lengths."""

    relax: Callable[[np.ndarray], np.ndarray]  # the step across the mode that balances a force
    path: np.ndarray  # the mode, with the rest relaxed round it; its largest entry is one
    slope: float  # along the path
    bend: float
    is_ridge: bool  # whether the energy curves downwards across the mode too


class Climb:
    """Runs until the gradient is rounding noise and just one curvature is negative."""

    curvature: Curvature
    unstable: np.ndarray  # a step of negative curvature at the saddle

    def __init__(self, start: Point, budget: int, direction: np.ndarray) -> None:
        self.start = self.here = start
        self.budget, self.steps, self.direction = budget, 0, direction.astype(float)
        self.solver, self.rng = Solver(start.eps), np.random.default_rng(0)
        self.blur = self.stiffest = np.zeros_like(start.gradient)
        self.unit = 0.0  # of energy, once the lengths have been measured
        self.first_heading = 0 * self.direction
        self.has_turned_back = self.is_descending = False
        self._restart()

    def _restart(self) -> None:
        self.here, self.farthest, self.reach = self.start, sizes(self.start.x), _FIRST_REACH
        self.mode = self.direction  # as a step
        self.is_guided = bool(self.direction.any())
        self.heading = 0 * self.direction  # the last step along the mode
        self.travelled, self.flat_steps = 0.0, 0

    def _refusal(self, failure: Failure) -> Refusal:
        return Refusal(failure, self.steps, self.here.value, np.abs(self.here.gradient).max())

    def _look(self) -> Asking[None]:
        point, matrix = self.here, (yield from hessian_at(self.here))
        self.farthest = np.maximum(self.farthest, sizes(point.x))
        is_body = isinstance(point.x, RigidBody)
        self.curvature = Curvature(matrix, point.gradient.shape, point.fixed, is_spatial=is_body)
        if not self.curvature.is_finite:
            raise singularity(point.x)
        if not self.unit:
            lengths = yield from measure(point, self.curvature)
            self.symmetry = yield from symmetry_at(point, self.curvature, lengths, lengths.least)
            self.scale = lengths.scale
            work = np.abs(point.gradient * self.scale).max()
            self.unit = np.max(self.curvature.shared * self.scale**2) or work or 1.0
        if self.curvature.is_list:  # at an inflection, a coordinate has yet to show its stiffness
            self.stiffest = np.maximum(self.stiffest, self.curvature.shared)
            self.scale = np.where(self.stiffest > 0, np.sqrt(self.unit / self.stiffest), self.scale)

    def _system(self) -> Scaled:
        """The Hessian in units of the lengths, without fixed coordinates and free motions."""
        point, held = self.here, self.symmetry.held
        scale = self.scale if point.fixed is None else self.scale * ~point.fixed
        flat = scipy.linalg.null_space(held.T)
        steps = generators(point.x, self.symmetry.pivot) @ flat
        steps = steps * (scale > 0)[:, :, None]
        u, norms, _ = np.linalg.svd(steps.reshape(scale.size, -1), False)
        steps = u[:, norms > 1e-6] * (
            units(point.x, self.symmetry.pivot.length) / self.scale
        ).reshape(-1, 1)
        across = np.linalg.qr(steps)[0]
        return Scaled(self.curvature.matrix, scale.ravel() / self.unit**0.5, 0.0, across)

    def _choose_mode(self, system: Scaled, force: np.ndarray) -> np.ndarray:
        live = system.root > 0
        old = system.project(live * (self.mode / self.scale).ravel())
        if is_known := np.linalg.norm(old) > 1e-6 * np.linalg.norm(self.mode / self.scale):
            old /= np.linalg.norm(old)
        elif self.is_guided:
            raise Refusal(Failure.DIRECTION)
        if np.count_nonzero(live) <= system.set_aside.shape[1]:
            raise self._refusal(Failure.CONVEX)
        if len(old) <= DENSE_UP_TO:
            top = 2 * np.abs(matrix := system.dense()).sum(axis=1).max() + 1
            matrix += top * (np.diag(~live) + system.set_aside @ system.set_aside.T)
            new = scipy.linalg.eigh(matrix, subset_by_index=(0, 0))[1][:, 0]
        else:
            drawn = live * self.rng.normal(size=len(old)) / np.sqrt(len(old))
            new = self.solver.lowest(system, old + drawn / 10 if is_known else drawn)
        least = new @ system.times(new)
        if is_known and old @ system.times(old) <= least + 1e-6 * abs(least):
            new = old  # among equals, keep to one
        if self.is_guided and least < 0:
            has_passed = (self.heading / self.scale).ravel() @ force < 0
            self.is_guided = abs(new @ old) < 0.3 and not has_passed
        return old if self.is_guided else new

    def _model(self, system: Scaled, mode: np.ndarray, force: np.ndarray) -> _Model:
        """The damping keeps a step across the mode within reach, and vanishes with the force."""
        rest = system._replace(across=np.column_stack([system.set_aside, mode]))
        least = FLAT * self.here.eps
        damping = np.abs(rest.project(force)).max() / self.reach + least
        relax: Callable[[np.ndarray], np.ndarray]
        if len(mode) <= DENSE_UP_TO:
            w, v = scipy.linalg.eigh(rest.dense())
            relax = lambda b: v @ (rest.project(b) @ v / (np.abs(w) + damping))
            is_ridge, coupled = w[0] < -least, relax(system.times(mode))
        else:
            iterate = lambda b: self.solver.solve(rest, b, 1e-6 * np.linalg.norm(rest.project(b)))
            relax, is_ridge = lambda b: iterate(b).solution, False
            for _ in range(60):
                rest = rest._replace(extra=damping)
                trials = iterate(force), iterate(system.times(mode))
                if (
                    down := next((t.downhill for t in trials if t.downhill is not None), None)
                ) is None:
                    break
                damping, is_ridge = 2 * (damping - down @ rest.times(down) / (down @ down)), True
            coupled = trials[1].solution
        path = mode - coupled
        path /= np.abs(path).max()
        return _Model(relax, path, path @ force, path @ system.times(path), is_ridge)

    def _step(self, model: _Model, across: np.ndarray) -> tuple[np.ndarray, float, bool]:
        """A step, its amount along the path, and whether it is Newton's whole step."""
        slope, bend, reach = model.slope, model.bend, self.reach
        size = np.abs(across).max()
        if bend < 0:
            amount = np.clip(-slope / bend, -reach, reach)
        else:
            # At the bottom of a well the slope says nothing.
            lead = self.heading if self.heading.any() else self.direction
            hint = np.vdot(lead / self.scale, model.path)
            is_level = abs(slope) <= bend * reach / 4 or self.is_descending
            amount = np.copysign(reach, hint if hint and is_level else slope)
        step = across * min(1, reach / size) + amount * model.path
        return step, amount, bool(bend < 0 and max(size, abs(amount)) < reach)

    def _rounding(self) -> np.ndarray:
        return np.maximum(self.here.eps * self.farthest, self.blur)

    def _noise(self) -> np.ndarray:
        return self.curvature.bound(4 * self._rounding())

    def _has_learnt_rounding(self) -> Asking[bool]:
        """Whether the forces are noise of an energy that rounds more coarsely than x does."""
        found = yield from measure(self.here, self.curvature)
        is_near = np.all(np.abs(self.here.gradient) <= self.curvature.bound(16 * found.blur))
        if is_noise := bool(found.is_resolved and is_near):
            self.blur = 4 * found.blur
        return is_noise

    def _advance(self, system: Scaled, model: _Model, force: np.ndarray) -> Asking[None]:
        point, across, noise = self.here, -model.relax(force), self._noise()
        is_first = True
        while True:
            step, amount, is_whole = self._step(model, across)
            size, shift = np.abs(step).max(), step.reshape(self.scale.shape) * self.scale
            there = yield from sample(move(point.x, shift), point.x)
            error, ratio = mismatch(point, there, self.curvature), np.inf
            if there.is_finite:
                error = np.sign(error) * np.maximum(np.abs(error) - noise, 0) * self.scale
                error = system.project(error.ravel() / self.unit)
                stiffness = max(abs(model.bend), abs(model.slope) / self.reach, 1e-300)
                correction = model.relax(error) + model.path * (model.path @ error / stiffness)
                ratio = np.abs(correction).max() / size
            if ratio <= 0.5:
                break
            if is_whole and is_first and (yield from self._has_learnt_rounding()):
                return
            self.reach, is_first = min(self.reach, size) / (3 if ratio < 100 else 30), False
            if not np.any(np.abs(shift) > np.maximum(point.eps * self.farthest, point.faintest)):
                raise self._refusal(Failure.KINK if there.is_finite else Failure.UNDEFINED)
        if not is_whole:
            self.reach *= np.clip(0.25 / ratio, 1, 2 if ratio > 1e-3 else 8)
            if np.all(there.gradient == point.gradient) and not is_first:
                raise self._refusal(Failure.KINK)
        self.here = there
        self.heading = amount * model.path.reshape(self.scale.shape) * self.scale
        self.travelled += size
        self.is_descending = self.is_descending and amount * model.slope < 0

    def _is_lost(self, model: _Model, force: np.ndarray) -> bool:
        is_flat = max(abs(model.bend), abs(model.slope)) < FLAT * self.here.eps
        self.flat_steps = (self.flat_steps + 1) * is_flat
        first = max(np.abs(self.start.gradient * self.scale).max() / self.unit, 1)
        is_far = self.travelled > _FAR * first or np.abs(force).max() > _FAR * first
        return bool(is_far or self.flat_steps > 30)

    def _judge(self, model: _Model, lengths: Lengths) -> tuple[int, np.ndarray | None]:
        """The order of a stationary point, counted up to two, and then a second way down."""
        # Round a quadratic saddle at zero, the only length is the way that was come.
        lengths = lengths._replace(scale=np.maximum(lengths.scale, 1e3 * self._rounding()))
        below = 10 * unsettled(self.here, self.curvature, lengths) + 4 * FLAT * self.here.eps
        step = model.path.reshape(self.scale.shape) * self.scale
        own = np.vdot(step, self.curvature.shared * step)
        if not np.vdot(step, self.curvature.times(step)) < -below * own:
            if (found := negative_direction(self.solver, self.curvature, below)) is None:
                return 0, None
            step = found
        self.unstable, self.is_guided = step, False
        second = negative_direction(self.solver, self.curvature, below, step)
        return 1 if second is None else 2, second

    def _has_reached_zero(self) -> Asking[bool]:
        """Zero has no rounding of its own, so a coordinate could approach it for ever."""
        point, size = self.here, sizes(self.here.x)
        spent = ((size > 0) & (size <= 16 * point.eps * self.farthest))[:, :3]
        if spent.any():
            x = with_positions(point.x, np.where(spent, 0, positions(point.x)))
            there = yield from sample(x, point.x)
            if np.all(np.abs(there.gradient) <= np.abs(point.gradient)):
                self.here = there
        return self.here is not point

    def run(self, is_mending: bool = False) -> Asking[Lengths]:
        """Returns the lengths round the saddle, where `here` and `curvature` then are."""
        polishes, last = _MOST_POLISHES * is_mending, np.inf
        escapes: list[float] = []  # their energies
        while True:
            yield from self._look()
            point, system = self.here, self._system()
            force = system.project((point.gradient * self.scale).ravel() / self.unit)
            mode = self._choose_mode(system, force)
            self.mode = mode.reshape(self.scale.shape) * self.scale
            model, size = self._model(system, mode, force), np.abs(force).max()

            if np.all(np.abs(point.gradient) <= self._noise()):
                if (yield from self._has_reached_zero()):
                    continue
                # Forces at rounding can still leave a soft mode far from rest.
                if model.bend < 0 and 0 < size < last / 2 and polishes < _MOST_POLISHES:
                    step = self._step(model, -model.relax(force))[0].reshape(self.scale.shape)
                    if np.any(np.abs(step) * self.scale > 4 * point.eps * sizes(point.x)):
                        there = yield from sample(move(point.x, step * self.scale), point.x)
                        self.here = there if there.is_finite else point
                        polishes, last = polishes + 1, size
                        continue
                lengths = yield from measure(point, self.curvature)
                order, second = self._judge(model, lengths)
                if order == 1:
                    return lengths
                is_aimless = not self.steps and not self.direction.any()
                returns = np.isclose(escapes, point.value, rtol=100 * point.eps, atol=0).sum()
                escapes.append(point.value)
                if is_aimless or returns > 1 or len(escapes) > _MOST_ESCAPES:
                    raise self._refusal(Failure.HIGHER_ORDER if order else Failure.CONVEX)
                polishes, last = 0, np.inf
                if second is not None:  # symmetry has held the search on a ridge
                    second *= _FIRST_REACH / 4 / np.abs(second / lengths.scale).max()
                    self.here = yield from sample(move(point.x, second), point.x)
                    self.steps += 1
                    continue
                model = model._replace(bend=abs(model.bend))
            elif model.bend < 0 and size > last / 2 and self._step(model, 0 * force)[2]:
                if size < 1e-3 and (yield from self._has_learnt_rounding()):
                    continue
            if self._is_lost(model, force):
                if model.bend < 0 or self.has_turned_back:
                    failure = Failure.LOST if model.bend < 0 else Failure.CONVEX
                    raise self._refusal(Failure.HIGHER_ORDER if model.is_ridge else failure)
                self._restart()  # down into the well, and up its other side
                self.heading, self.has_turned_back = -self.first_heading, True
                self.is_descending = True
                continue
            if self.steps >= self.budget:
                is_summit = model.is_ridge and model.bend < 0 and self.steps > 100
                raise self._refusal(Failure.HIGHER_ORDER if is_summit else Failure.SADDLE_BUDGET)
            self.steps, last = self.steps + 1, size
            is_first = not self.travelled
            yield from self._advance(system, model, force)
            if is_first:
                self.first_heading = self.heading
