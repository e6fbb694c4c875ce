"""Tells a run that has blown up, though its numbers are still finite.

It takes two signs. Energy alone would blame forces that are not conservative, and a sudden change
of force alone would blame a kink.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from simjac._common.units import scaled

_MOST_GAIN = 10  # times the energy that a run could draw on
_STABLE = 4  # the greatest (ω dt)² of velocity Verlet


class Extremes(NamedTuple):
    """Of the steps so far."""

    potential: jax.Array  # the least, in the user's unit
    kinetic: jax.Array  # the most, of translation
    was_unstable: jax.Array

    @classmethod
    def at_start(cls, potential: jax.Array) -> "Extremes":
        potential = jax.lax.stop_gradient(potential)
        return cls(potential, jnp.zeros_like(potential), jnp.zeros_like(potential, bool))

    def after(self, masses: Any, potential: Any, momenta: Any, jolt: Any) -> "Extremes":
        """One more step, with these momenta. `jolt` is its length times the change of force."""
        # The record too, or the engine would keep masks for a minimum that has no derivative.
        so_far, masses, potential, *both = jax.lax.stop_gradient(
            (self, masses, potential, momenta, jolt)
        )
        kinetic, change = jnp.sum(jnp.stack(both)[..., :3] ** 2 / masses[:, None], (1, 2)) / 2
        return Extremes(
            jnp.minimum(so_far.potential, potential),
            jnp.maximum(so_far.kinetic, kinetic),
            so_far.was_unstable | (change > _STABLE**2 * kinetic),
        )

    def show_a_blow_up(self, first: Any, last: Any, at_hand: Any, unit: Any) -> jax.Array:
        """From the potential at both ends, and any other energy, whose unit is 2^-`unit` of that.

        A model that gives only forces has a constant potential, which says nothing.
        """
        fall = first - self.potential + 16 * jnp.finfo(first.dtype).eps * jnp.abs(first)
        has_gained = self.kinetic > _MOST_GAIN * (at_hand + scaled(fall, unit))
        return self.was_unstable & has_gained & (first != last)
