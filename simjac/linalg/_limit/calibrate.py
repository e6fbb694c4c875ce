"""Measures the reach of a program whose matrices are tiny, where `reach` cannot read it off.

A strain of 1e-12 in a stressed solid and an energy of 1e-12 joules look alike. But the derivative
by the first is a small difference of large terms, so rounding shows in it until the gaps are far
wider than the matrix. The reach is lengthened until that noise is gone.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from simjac.linalg._limit.accuracy import LUCK, Accuracy, Knobs, Survey, largest, probe_size

_ROUNDS = 16
_LEAST_FACTOR = 30
_VISIBLE = 1e-2  # a relative change that shows a reach to be too long


class _State(NamedTuple):
    rounds_left: Any
    is_widened: Any
    trial: Any  # the reach to try next
    reach: Any  # the longest that changed nothing but noise
    sample: Sequence[Array]
    noise: Sequence[Array]


def calibrated(
    run: Callable[[Array], Sequence[Array]],
    usual: Sequence[Array],
    survey: Survey,
    accuracy: Accuracy,
    agreed: Callable[[Array], Array],
) -> Survey:
    """The survey, with the reach and the risk that the noise in `run(knobs)` shows.

    `agreed` gives the largest of a value over the devices that must act alike.
    """
    eps, poles = accuracy.eps, accuracy.poles
    least = 1 / survey.tininess

    def measure(state: _State) -> _State:
        step = jnp.where(state.is_widened, accuracy.step, 0)

        def shift(probe: Array, last: Any) -> Any:
            knobs = Knobs(state.trial, step, sample=1, probe=probe * 2 / probe_size(eps))
            return last[1], list(run(knobs.packed()))

        # With no gap widened, the run without a probe is the usual one.
        sample, probed = lax.fori_loop(1 - state.is_widened.astype(int), 2, shift, (usual, usual))
        noise = [largest(jnp.abs(x - y)) for x, y in zip(sample, probed)]
        sizes = [jnp.maximum(*map(largest, map(jnp.abs, pair))) for pair in zip(sample, probed)]
        ratio = largest(jnp.stack([(n / size).astype(float) for n, size in zip(noise, sizes)]))
        ratio = agreed(ratio)
        changes = [
            largest(jnp.abs(new - old)) > LUCK * own + _VISIBLE * largest(jnp.abs(old))
            for new, old, own in zip(sample, state.sample, state.noise)
        ]
        holds = (state.trial == state.reach) | ~agreed(jnp.any(jnp.stack(changes)))
        is_loud = holds & (ratio > accuracy.aim) & (state.trial < 1)
        factor = jnp.maximum(accuracy.step * (ratio / eps) ** (1 / poles), _LEAST_FACTOR)
        longer = jnp.minimum(jnp.maximum(state.trial, least) * factor, 1)
        return _State(
            jnp.where(is_loud, state.rounds_left - 1, 0),
            state.is_widened | (ratio > accuracy.aim),
            jnp.where(state.is_widened, longer, state.trial),
            jnp.where(holds, state.trial, state.reach),
            sample,
            noise,
        )

    usual, quiet = list(usual), [largest(jnp.abs(x)) for x in usual]
    rounds = jnp.where(survey.tininess > 0, _ROUNDS, 0)
    first = _State(rounds, survey.risky > 0, survey.reach, survey.reach, usual, quiet)
    last = lax.while_loop(lambda state: state.rounds_left > 0, measure, first)
    has_grown = last.reach > survey.reach
    return survey._replace(
        risky=last.is_widened.astype(float),
        closeness=survey.closeness * jnp.where(has_grown, last.reach / least, 1) ** poles,
        stretched=survey.stretched + has_grown,
        reach=last.reach,
    )
