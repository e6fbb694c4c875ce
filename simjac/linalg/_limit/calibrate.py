"""Measures the reach of a program whose matrices are tiny, where `reach` cannot read it off.

A strain of 1e-12 in a stressed solid and an energy of 1e-12 joules look alike. But the derivative
by the first is a small difference of large terms, so rounding shows in it until the gaps are far
wider than the matrix. The reach is lengthened until that noise is gone.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from simjac.linalg._limit.accuracy import LUCK, Accuracy, Knobs, Survey, largest, probe_size

_ROUNDS = 16
_LEAST_FACTOR = 30
_VISIBLE = 1e-2  # a relative change that shows a reach to be too long


class Calibration(NamedTuple):
    """Each round takes a run without a probe, and one with."""

    rounds_left: Any
    is_widened: Any
    trial: Any  # the reach to try next
    reach: Any  # the longest that changed nothing but noise
    sample: Sequence[Array]
    noise: Sequence[Array]

    @classmethod
    def start(cls, usual: Sequence[Array], survey: Survey) -> "Calibration":
        rounds, quiet = jnp.where(survey.tininess > 0, _ROUNDS, 0), [largest(abs(x)) for x in usual]
        return cls(rounds, survey.risky > 0, survey.reach, survey.reach, list(usual), quiet)

    def knobs(self, run: Array, accuracy: Accuracy) -> Knobs:
        step = jnp.where(self.is_widened, accuracy.step, 0)
        return Knobs(self.trial, step, sample=1, probe=run * 2 / probe_size(accuracy.eps))

    def after(
        self,
        sample: Sequence[Array],
        probed: Sequence[Array],
        survey: Survey,
        accuracy: Accuracy,
        agreed: Callable[[Array], Array],
    ) -> "Calibration":
        noise = [largest(jnp.abs(x - y)) for x, y in zip(sample, probed)]
        sizes = [jnp.maximum(*map(largest, map(jnp.abs, pair))) for pair in zip(sample, probed)]
        ratio = largest(jnp.stack([(n / size).astype(float) for n, size in zip(noise, sizes)]))
        ratio = agreed(ratio)
        changes = [
            largest(jnp.abs(new - old)) > LUCK * own + _VISIBLE * largest(jnp.abs(old))
            for new, old, own in zip(sample, self.sample, self.noise)
        ]
        holds = (self.trial == self.reach) | ~agreed(jnp.any(jnp.stack(changes)))
        is_loud = holds & (ratio > accuracy.aim) & (self.trial < 1)
        factor = accuracy.step * (ratio / accuracy.eps) ** (1 / accuracy.poles)
        longer = jnp.maximum(self.trial, 1 / survey.tininess) * jnp.maximum(factor, _LEAST_FACTOR)
        return Calibration(
            jnp.where(is_loud, self.rounds_left - 1, 0),
            self.is_widened | (ratio > accuracy.aim),
            jnp.where(self.is_widened, jnp.minimum(longer, 1), self.trial),
            jnp.where(holds, self.trial, self.reach),
            list(sample),
            noise,
        )

    def applied(self, survey: Survey, accuracy: Accuracy) -> Survey:
        """The survey, with the reach and the risk that the noise has shown."""
        has_grown = self.reach > survey.reach
        growth = jnp.where(has_grown, self.reach * survey.tininess, 1)
        return survey._replace(
            risky=self.is_widened.astype(float),
            closeness=survey.closeness * growth**accuracy.poles,
            stretched=survey.stretched + has_grown,
            reach=self.reach,
        )
