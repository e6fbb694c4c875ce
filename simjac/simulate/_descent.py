"""The search for a minimum: L-BFGS to get near, and Newton steps to finish.

Each step starts a new chart, so quaternions never leave the sphere. Steps are measured in
spacings and radians.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from simjac.simulate._chart import Configuration, all_finite, move, positions, spacing, units
from simjac.simulate._potential import Potential
from simjac.simulate._solves import newton_step
from simjac.simulate._symmetry import glide

_MEMORY = 10
_RADIUS = 0.2  # the longest step at first: short enough to stay in the basin of the start
_NEWTON_RANGE = 0.01  # after a whole Newton step shorter than this, another follows
_STEPS_BETWEEN_NEWTON = 200
_NEWTON_STEPS = 300


class Point(NamedTuple):
    x: Configuration
    value: jax.Array
    gradient: jax.Array


def evaluate(potential: Potential, x: Configuration) -> Point:
    return Point(x, *potential.value_and_gradient(x))


def _choose(condition: jax.Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def _longest(step: jax.Array) -> jax.Array:
    return jnp.max(jnp.abs(step))


def _faded(point: Point) -> jax.Array:
    """Whether the forces are about to underflow, as they do on a slope that never ends."""
    largest = _longest(point.gradient)
    return (largest > 0) & (largest < float(jnp.finfo(largest.dtype).tiny) ** 0.8)


def _line_search(
    potential: Potential,
    here: Point,
    step: jax.Array,
    advance: Callable[[Configuration, jax.Array], Configuration],
    scale: jax.Array,
) -> tuple[Point, jax.Array]:
    """Backtracks. Returns the new point and the fraction of the step taken, which may be zero."""
    slope = jnp.vdot(here.gradient * scale, step)
    short = jnp.finfo(step.dtype).eps ** 0.25

    def attempt(state: tuple[Point, jax.Array, jax.Array]) -> tuple[Point, jax.Array, jax.Array]:
        fraction = state[1]
        there = evaluate(potential, advance(here.x, fraction * step * scale))
        lower = there.value < here.value + 1e-4 * fraction * slope
        # Over a short step the energies differ by rounding, and only the slopes can be trusted.
        level = jnp.vdot(there.gradient * scale, step) <= 0.9 * jnp.abs(slope)
        good = all_finite(there) & (lower | (level & (fraction * _longest(step) <= short)))
        return there, jnp.where(good, fraction, 0.3 * fraction), good

    start = here, jnp.ones_like(slope), jnp.asarray(False)
    there, fraction, good = jax.lax.while_loop(lambda s: ~s[2] & (s[1] > 1e-9), attempt, start)
    return _choose(good, there, here), jnp.where(good, fraction, 0)


class _History(NamedTuple):
    steps: jax.Array  # oldest first
    changes: jax.Array  # of the gradient
    inverse_products: jax.Array  # zero for an empty slot
    compliance: jax.Array  # the inverse curvature assumed in all other directions

    def direction(self, gradient: jax.Array) -> jax.Array:
        def backwards(q: jax.Array, pair: Any) -> tuple[jax.Array, jax.Array]:
            step, change, inverse = pair
            amount = inverse * jnp.vdot(step, q)
            return q - amount * change, amount

        def forwards(r: jax.Array, pair: Any) -> tuple[jax.Array, None]:
            step, change, inverse, amount = pair
            return r + (amount - inverse * jnp.vdot(change, r)) * step, None

        q, amounts = jax.lax.scan(backwards, -gradient, self[:3], reverse=True)
        return jax.lax.scan(forwards, self.compliance * q, (*self[:3], amounts))[0]

    def updated(self, step: jax.Array, change: jax.Array, gradient: jax.Array) -> "_History":
        product, unit = jnp.vdot(step, change), change / _longest(change)
        added = (
            jnp.concatenate([a[1:], b[None]]) for a, b in zip(self, (step, change, 1 / product))
        )
        steps, changes, inverses = added
        learnt = _History(steps, changes, inverses, jnp.vdot(step, unit) / jnp.vdot(change, unit))
        # Where the energy curves downwards, forget the past and lengthen the stride.
        afresh = _no_history(gradient, 2 * _longest(step))
        return _choose((product > 0) & all_finite(learnt[2:]), learnt, afresh)


def _no_history(gradient: jax.Array, stride: jax.Array) -> _History:
    empty = jnp.zeros((_MEMORY, *gradient.shape), gradient.dtype)
    return _History(empty, empty, empty[:, 0, 0], stride / _longest(gradient))


def _lbfgs(
    potential: Potential, start: Point, scale: jax.Array, stride: jax.Array, budget: jax.Array
) -> tuple[Point, jax.Array]:
    """Runs until the steps are short enough for Newton. Returns the point and the steps taken."""
    short = jnp.finfo(scale.dtype).eps ** (1 / 3)

    def advance(state: Any) -> Any:
        here, history, radius, taken, _ = state
        step = history.direction(here.gradient * scale)
        shrink = jnp.minimum(1, radius / _longest(step))
        there, fraction = _line_search(potential, here, shrink * step, move, scale)
        step = fraction * shrink * step
        change = (there.gradient - here.gradient) * scale
        history = history.updated(step, change, there.gradient * scale)
        radius = jnp.where(fraction == 1, jnp.maximum(1.5 * _longest(step), _RADIUS), _RADIUS)
        return there, history, radius, taken + 1, (_longest(step) > short) & ~_faded(there)

    history = _no_history(start.gradient * scale, stride)
    state = start, history, jnp.full_like(stride, _RADIUS), jnp.zeros_like(budget), True
    end, _, _, taken, _ = jax.lax.while_loop(lambda s: s[4] & (s[3] < budget), advance, state)
    return end, taken


class Search(NamedTuple):
    point: Point
    steps: jax.Array
    converged: jax.Array
    stuck: jax.Array  # no step lowers the energy, or the slope fades away


def descend(potential: Potential, start: Point, length: jax.Array, budget: jax.Array) -> Search:
    """Goes downhill until the gradient is rounding noise and no curvature is negative."""
    eps = jnp.finfo(length.dtype).eps
    # Coordinates that run away must not excuse ever larger forces as their rounding noise.
    farthest = (_longest(positions(start.x)) + length) / jnp.sqrt(eps)

    def cycle(state: Any) -> Any:
        (here, steps, _, _), radius, previous, cycles = state
        unit = jnp.maximum(length, spacing(here.x).typical)
        scale = units(here.x, unit)
        reach = 1 + jnp.minimum(_longest(positions(here.x)), farthest) / unit
        step, exact, near = newton_step(
            potential.hessian(here.x), here.gradient, scale, reach, radius
        )
        size = _longest(step)
        step = step * jnp.minimum(1, radius / size)
        there, fraction = _line_search(potential, here, step, lambda x, s: glide(x, s, unit), scale)

        tiny, stalled = size <= eps**0.4 * reach, (size >= 0.9 * previous) | (fraction == 0)
        converged = (exact & (tiny | stalled)) | (near & tiny & stalled)
        # A long step from a converged point can only be noise along a zero mode.
        there = _choose(converged & ~tiny, here, there)
        finishing = converged | ((fraction == 1) & (size < _NEWTON_RANGE))
        allowed = jnp.where(finishing, 0, jnp.minimum(budget - steps - 1, _STEPS_BETWEEN_NEWTON))
        stride = jnp.where(fraction > 0, jnp.minimum(fraction * size, _RADIUS), _RADIUS / 10)
        end, taken = _lbfgs(potential, there, scale, stride, allowed)

        stuck = ((fraction == 0) & ~(end.value < here.value)) | (_faded(end) & ~finishing)
        search = Search(end, steps + 1 + taken, converged, stuck & ~converged)
        radius = jnp.where(fraction == 1, jnp.maximum(radius, 4 * _longest(step)), _RADIUS)
        return search, radius, jnp.where(near, size, jnp.inf), cycles + 1

    def unfinished(state: Any) -> jax.Array:
        search, cycles = state[0], state[3]
        return (
            ~search.converged & ~search.stuck & (search.steps < budget) & (cycles < _NEWTON_STEPS)
        )

    search = Search(start, jnp.zeros_like(budget), jnp.asarray(False), ~all_finite(start))
    state = search, jnp.full_like(length, _RADIUS), jnp.full_like(length, jnp.inf), 0
    return jax.lax.while_loop(unfinished, cycle, state)[0]
