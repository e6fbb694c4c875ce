"""One step of a free rigid body, from its full inertia tensor.

The step is the variational integrator of the discrete Lagrangian ξᵀ I ξ / 2h, where ξ is the
rotation vector of the step in the body frame. So it is symplectic, time-reversible, of second
order, and the same in every body frame. With Π the body's angular momentum, ξ solves

    I ξ + ½ ξ × I ξ + c(|ξ|²) ξ × (ξ × I ξ) = h Π,    c(θ²) = (1 - (θ/2) cot(θ/2)) / θ².

It is exact for spherical tops, linear rotors and steady spin.
"""

from math import factorial

import jax
import jax.numpy as jnp
from scipy.special import bernoulli

from simjac.quaternion._rotations import power_series

LARGEST_TURN = 1.5  # radians in one step; the series for c is exact to rounding up to here
_C = [abs(b) / factorial(2 * k + 2) for k, b in enumerate(bernoulli(24)[2::2].tolist())]
_C_SLOPE = [k * _C[k] for k in range(1, 5)]  # only steers Newton's method, so a few terms do
_NEWTON_STEPS = 4


def times(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    return jnp.sum(matrix * vector[..., None, :], axis=-1)


def _solve(matrix: jax.Array, b: jax.Array) -> jax.Array:
    """Cramer's rule, which fuses into the loop where a LAPACK call would not."""
    cofactors = jnp.cross(jnp.roll(matrix, -1, axis=0), jnp.roll(matrix, -2, axis=0))
    return jnp.sum(cofactors * b[:, None], axis=0) / jnp.sum(cofactors[0] * matrix[0])


def free_turn(tensor: jax.Array, impulse: jax.Array) -> tuple[jax.Array, jax.Array]:
    """ξ for one body, given I and h Π, and whether the step was too long to find it."""
    unit = jax.lax.stop_gradient(jnp.trace(tensor))  # keeps determinants in range, in any units
    tensor, impulse, eye = tensor / unit, impulse / unit, jnp.eye(3, dtype=tensor.dtype)

    def improve(turn: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        moment, square = times(tensor, turn), jnp.sum(turn * turn)
        along, c = jnp.sum(turn * moment), power_series(_C, square)
        twice = along * turn - square * moment
        residual = moment + jnp.cross(turn, moment) / 2 + c * twice - impulse
        outer = turn[:, None] * moment[None, :]
        jacobian = (
            tensor
            + (jnp.cross(turn, tensor) - jnp.cross(moment, eye)).T / 2
            + c * (along * eye + 2 * (outer - outer.T) - square * tensor)
            + 2 * power_series(_C_SLOPE, square) * twice[:, None] * turn[None, :]
        )
        change = _solve(jacobian, residual)
        return turn - change, jnp.sum(change * change)

    turn, changes = jax.lax.scan(improve, _solve(tensor, impulse), length=_NEWTON_STEPS)
    # Newton's method squares the error, so a last change of ε^⅓ leaves next to none.
    settled = changes[-1] <= jnp.finfo(turn.dtype).eps ** (2 / 3)
    return turn, jnp.isfinite(impulse).all() & ~(
        settled & (jnp.sum(turn * turn) <= LARGEST_TURN**2)
    )
