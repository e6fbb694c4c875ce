"""How far to widen gaps, and how accurate a limit has to be."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

SAMPLES = 3  # on each side, at 1, 2 and 3 times the step
LUCK = 300  # by how much one draw may fall short of the noise


def largest(x: Array, where: Array | bool = True) -> Array:
    """Of the finite entries."""
    return jnp.max(x, where=where & jnp.isfinite(x), initial=0)


def probe_size(eps: float) -> float:
    """A probe imitates rounding errors of this many times `eps`.

    Its effect is divided by as much. So a jump that it happens to cross cannot pass for noise.
    """
    return eps**-0.4


class Accuracy(NamedTuple):
    """For a derivative whose terms divide by the power `poles` of a gap. All are relative."""

    eps: float
    poles: int

    @property
    def step(self) -> float:
        """The gap at which rounding and extrapolation do about the same harm."""
        return 0.4 * self.eps ** (1 / (SAMPLES + self.poles))

    @property
    def aim(self) -> float:
        """The error that the usual derivative may have."""
        return (100 if self.eps < 1e-10 else 30) * self.eps ** (SAMPLES / (SAMPLES + self.poles))

    @property
    def enough(self) -> float:
        """An estimated error that is not worth improving on. Estimates err on the high side."""
        return self.most / 5

    @property
    def most(self) -> float:
        """The largest estimated error that is not refused."""
        return min((25 if self.eps < 1e-10 else 10) * self.aim, 0.03)

    def harmless_gap(self, n: int) -> float:
        """Above this the usual derivative meets the aim. One pair counts for less among many."""
        return (self.eps / self.aim / max(n / 4, 1) ** 0.5) ** (1 / self.poles)


class Knobs(NamedTuple):
    """The operand that moves every decomposition of a program. At zero it changes nothing."""

    reach: Any = 0.0  # the least unit of a step
    step: Any = 0.0  # the least gap at the first sample, in units of the largest eigenvalue
    own: Any = 0.0  # if 1, in units of the two eigenvalues themselves
    sample: Any = 0.0  # how many such steps to take
    side: Any = 0.0  # if 1, move down where 0 moves up, and use another basis in each cluster
    mixed: Any = 0.0  # gaps below this fraction of the step may have their vectors mixed
    probe: Any = 0.0  # if 1, imitate rounding

    def packed(self) -> Array:
        return jnp.stack([jnp.asarray(x, float) for x in self])


class Survey(NamedTuple):
    """What a run at zero knobs finds out about all the decompositions of a program."""

    risky: Any = 0.0  # how many gaps are too small for the usual derivative
    closeness: Any = 0.0  # the sum of (unit / gap) ** poles
    stretched: Any = 0.0  # how many matrices are much smaller than their reach
    reach: Any = 0.0
    tininess: Any = 0.0  # 1 / the least matrix whose gaps would be too small for a reach of 1

    def packed(self) -> Array:
        return jnp.stack([jnp.asarray(x, float) for x in self])


def merged(surveys: Array) -> Array:
    """One packed survey from any stack of them."""
    rows = surveys.reshape(-1, len(Survey._fields))
    return jnp.concatenate([rows[:, :-2].sum(0), rows[:, -2:].max(0, initial=0)])
