"""The limit of a derivative as widened gaps close again, entry by entry, with its error."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from simjac.linalg._limit.accuracy import LUCK, Accuracy, Knobs, Survey, largest, probe_size
from simjac.linalg._limit.calibrate import Calibration

# Tried in turn until every entry is known: the step, as a multiple of the usual one; whether its
# unit is at least the reach; and whether it is the eigenvalues' own size. The last parts only ties.
_ATTEMPTS = np.array([
    (1, 1, 0), (4, 1, 0), (0.25, 1, 0), (1, 0, 1), (1, 0, 0), (0.03, 0, 0), (3e-3, 0, 0),
    (3e-4, 0, 0), (2e-5, 0, 0), (1e-6, 0, 0), (1e-8, 0, 0), (0, 0, 0),
])  # fmt: skip
_USUAL_ATTEMPTS = 3  # whose rounding noise is what any method would leave
# For each run: its sample, side and probe; then its weight in the limit from the first side, in the
# difference between the two limits, and in the limit's rounding noise.
_RUNS = np.array([
    (1, 0, 0, 3, 3, 0), (2, 0, 0, -3, -3, 0), (3, 0, 0, 1, 1, 0),
    (1, 1, 0, 0, -3, -6), (2, 1, 0, 0, 3, 0), (3, 1, 0, 0, -1, 0),
    (1, 1, 1, 0, 0, 6),
])  # fmt: skip
_SECOND_SIDE = 1.3  # times the step of the first, so that their errors differ


class _Found(NamedTuple):
    """The state of one result. The last three are for all its entries."""

    limit: Array
    error: Array
    cap: Array  # on the error, so that a small entry cannot hide a kink behind a large one
    scale: Array
    noise: Array
    spread: Array  # the least, over the attempts, of the largest error


def _passes(found: _Found, accuracy: Accuracy, tolerance: float, noises: Any) -> Array:
    size, floor = jnp.abs(found.limit), 64 * accuracy.eps * found.scale
    cap = jnp.maximum(found.cap, jnp.maximum(max(1e-3, tolerance) * size, floor))
    return found.error <= jnp.minimum(tolerance * found.scale + noises * found.noise, cap)


def _improved(
    found: _Found,
    sums: Sequence[Array],
    usual: Array,
    count: Array,
    accuracy: Accuracy,
    blur: Array,
) -> _Found:
    """`blur` says how many times noisier the `usual` derivative is than these samples."""
    limit, difference = sums[0], jnp.abs(sums[1])
    noise = jnp.abs(sums[2]) / probe_size(accuracy.eps)
    size, real = jnp.abs(limit), found.error.dtype
    # Samples may all miss a narrow feature, which the usual derivative sees if it has any digits.
    doubt = jnp.abs(limit - usual) - LUCK * blur.astype(real) * largest(noise)
    error = jnp.fmax(difference + noise, jnp.where(jnp.isfinite(doubt), doubt, 0))
    error = jnp.where(jnp.isfinite(limit + difference + noise), error, jnp.inf)
    is_open = ~_passes(found, accuracy, accuracy.enough, 0)
    # With no gap widened both sides agree, and one draw of the noise must not decide alone.
    error += jnp.where(count < _USUAL_ATTEMPTS, 0, largest(noise, is_open) / LUCK)
    better = is_open & (2 * error < found.error)
    # Among many entries, the two sides of some agree by chance. So if an attempt is better as a
    # whole, it also replaces those that had seemed to be known.
    spread = jnp.where(jnp.any(jnp.isfinite(error)), largest(error), jnp.inf)
    is_sharper = (2 * spread < found.spread) & (jnp.abs(limit - found.limit) <= 4 * found.spread)
    is_sharper &= _passes(found._replace(error=error), accuracy, accuracy.most, 0)
    better |= is_sharper & ~is_open
    cap = jnp.maximum(max(1e-3, accuracy.most) * size, noise / accuracy.most**0.9)
    cap = jnp.where(count == 0, jnp.where(jnp.isnan(cap), jnp.inf, cap), jnp.fmax(cap, found.cap))
    quiet = (difference <= LUCK * noise) & (count < _USUAL_ATTEMPTS)
    return _Found(
        jnp.where(better, limit, found.limit),
        jnp.where(better, error, found.error),
        jnp.where(count < _USUAL_ATTEMPTS, cap, found.cap),
        jnp.maximum(found.scale, largest(size, error <= max(1e-3, accuracy.most) * size)),
        jnp.maximum(found.noise, largest(noise, quiet)),
        jnp.minimum(found.spread, spread),
    )


def _knobs(attempt: Array, run: Array, survey: Survey, accuracy: Accuracy) -> Knobs:
    step, stretches, own = jnp.asarray(_ATTEMPTS)[attempt]
    sample, side, probe = jnp.asarray(_RUNS)[run, :3]
    step *= accuracy.step * jnp.where(side > 0, _SECOND_SIDE, 1)
    return Knobs(stretches * survey.reach, step, own, sample, side, accuracy.most, probe)


def _is_known(found: _Found, count: Array, survey: Survey, accuracy: Accuracy) -> Array:
    # A reach may be far too long, and then so is the noise that goes with it.
    is_trusted = survey.stretched == 0
    # Another step may beat the noise, unless there is nothing but noise to be seen.
    is_noise = (count >= _USUAL_ATTEMPTS) | (found.scale < 100 * found.noise)
    return jnp.all(_passes(found, accuracy, accuracy.enough, 10 * (is_trusted & is_noise)))


def _unknown(usual: Array) -> _Found:
    zero = jnp.zeros_like(usual)
    far, total = jnp.abs(zero) + jnp.inf, jnp.sum(jnp.abs(zero))
    return _Found(zero, far, far, total, total, total + jnp.inf)


class _State(NamedTuple):
    calibration: Calibration
    attempts: Array
    results: list[_Found]


def limits(
    run: Callable[[Any], Sequence[Array]],
    usual: Sequence[Array],
    first: Survey,
    accuracy: Accuracy,
    agreed: Callable[[Array], Array],
) -> tuple[list[Array], Array]:
    """The limits of `run(knobs)`, NaN where there is none, and whether gaps are to blame.

    `usual` is the run at zero knobs, and stands if no gap proves small. `agreed` gives the largest
    of a value over the devices that must act alike. The rounds of the calibration and the attempts
    share one loop, since XLA would compile `run` once for each.
    """

    def advance(state: _State) -> _State:
        calibration, count, results = state
        survey, is_trial = calibration.applied(first, accuracy), calibration.rounds_left > 0

        def add(number: Array, sums: Any) -> Any:
            both = calibration.knobs(number, accuracy), _knobs(count, number, survey, accuracy)
            found = run(jnp.where(is_trial, *(knobs.packed() for knobs in both)))
            weights = jnp.asarray(_RUNS)[number, 3:]

            def added(k: int, total: Array, y: Array) -> Array:
                kept = jnp.where(number == k, y, total)  # a trial keeps each of its runs
                return jnp.where(is_trial, kept, total + weights[k].astype(y.dtype) * y)

            return [[added(k, t, y) for k, t in enumerate(own)] for own, y in zip(sums, found)]

        # With no gap widened, a trial's run without a probe is the usual one.
        start, stop = is_trial & ~calibration.is_widened, jnp.where(is_trial, 2, len(_RUNS))
        sums = [[jnp.where(is_trial, x, 0)] * 3 for x in usual]
        sums = lax.fori_loop(start.astype(stop.dtype), stop, add, sums)
        sample, probed, _ = zip(*sums)
        tried = calibration.after(sample, probed, first, accuracy, agreed)

        step = accuracy.step * jnp.asarray(_ATTEMPTS)[count, 0]
        blur = 1 + survey.closeness * step**accuracy.poles
        blur = jnp.where(count < _USUAL_ATTEMPTS, blur, jnp.inf)
        better = [_improved(*own, count, accuracy, blur) for own in zip(results, sums, usual)]
        either = _State(tried, count, results), _State(calibration, count + 1, better)
        return jax.tree.map(lambda a, b: jnp.where(is_trial, a, b), *either)

    def unfinished(state: _State) -> Array:
        calibration, count, results = state
        survey = calibration.applied(first, accuracy)
        known = [_is_known(found, count, survey, accuracy) for found in results]
        is_open = agreed(~jnp.all(jnp.stack(known))) & (count < len(_ATTEMPTS))
        return (calibration.rounds_left > 0) | calibration.is_widened & is_open

    start = _State(Calibration.start(usual, first), jnp.array(0), list(map(_unknown, usual)))
    calibration, _, results = lax.while_loop(unfinished, advance, start)
    good = [_passes(found, accuracy, accuracy.most, LUCK) for found in results]
    blamed = [jnp.any(~ok & jnp.isfinite(found.error)) for ok, found in zip(good, results)]
    checked = [jnp.where(ok, found.limit, jnp.nan) for ok, found in zip(good, results)]
    chosen = [jnp.where(calibration.is_widened, *pair) for pair in zip(checked, usual)]
    return chosen, jnp.any(jnp.stack(blamed)) & calibration.is_widened
