"""Inertia tensors of point masses."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from simjac._common.refusal import nan_where, refuse
from simjac._common.units import exponent, magnitude, out_of_range, restored, scaled
from simjac._engine.extend import elemental
from simjac.quaternion._arguments import as_floats, require_batches
from simjac.rigid._body import points_and_masses


def _per_unit_mass(point: jax.Array, radius: jax.Array) -> jax.Array:
    r, axes = list(point), range(len(point))
    # The other squares, not r·r less this one, which would lose a thin body's small moment.
    diagonal = [sum(r[k] * r[k] for k in axes if k != i) + 0.4 * radius * radius for i in axes]
    return jnp.array([[diagonal[i] if i == j else -(r[i] * r[j]) for j in axes] for i in axes])


def _ball(point: jax.Array, mass: jax.Array, radius: jax.Array) -> jax.Array:
    return mass * _per_unit_mass(point, radius)


def _ball_partials(point: jax.Array, mass: jax.Array, radius: jax.Array) -> tuple[jax.Array, ...]:
    moment, axes = list(mass * point), range(len(point))

    def entry(i: int, j: int, k: int) -> Any:
        if i == j:
            return 0 if k == i else 2 * moment[k]
        return -moment[j] if k == i else -moment[i] if k == j else 0

    by_point = jnp.array([[[entry(i, j, k) for k in axes] for j in axes] for i in axes], mass.dtype)
    by_radius = 0.8 * mass * radius * jnp.eye(len(point), dtype=mass.dtype)
    return by_point, _per_unit_mass(point, radius), by_radius


_inertia = elemental(_ball, _ball_partials, "(d),(),()->(d,d)", "moment_of_inertia", exact=True)


def point_masses(caller: str, points: Any, masses: Any, *others: Any) -> tuple[jax.Array, ...]:
    """Checked `(..., n, d)` points and `(..., n)` masses, then `others` in the same type.

    Under jit, a negative mass becomes NaN.
    """
    points, masses = points_and_masses(points, masses)
    points, masses, *rest = as_floats(points, 1.0 if masses is None else masses, *others)
    if points.ndim < 2 or points.shape[-1] not in (2, 3):
        raise ValueError(
            f"{caller} needs points of shape (..., sites, 3) or (..., sites, 2), but found shape "
            f"{points.shape}."
        )
    if masses.shape[-1:] not in ((), points.shape[-2:-1]):
        raise ValueError(
            f"{caller} found masses of shape {masses.shape} for {points.shape[-2]} points. Give "
            "one mass for each point, or one number for all."
        )
    require_batches(caller, points=points.shape[:-2], masses=masses.shape[:-1])
    refuse(~jnp.isfinite(points), caller + " found a NaN or infinite coordinate in points{where}.")
    bad = ~(jnp.isfinite(masses) & (masses >= 0))
    refuse(bad, caller + " found a negative, NaN or infinite mass{where}. Masses must be >= 0.")
    shape = jnp.broadcast_shapes(points.shape[:-1], masses.shape)
    points = jnp.broadcast_to(points, shape + points.shape[-1:])
    return points, jnp.broadcast_to(nan_where(bad, masses), shape), *rest


def require_radii(caller: str, masses: jax.Array, radii: jax.Array) -> None:
    require_batches(caller, masses=masses.shape, radius=radii.shape)
    if radii.ndim and radii.shape[-1] > masses.shape[-1] > 0:
        raise ValueError(
            f"{caller} found {radii.shape[-1]} radii for one point. For a radius of each body, "
            "pass radius[..., None]."
        )


def reduced_masses(masses: jax.Array) -> tuple[jax.Array, Any]:
    """Each body's masses in a unit near the largest, and the exponent of that unit."""
    unit = exponent(magnitude(masses, -1), masses.dtype, roughly=True)
    return scaled(masses, -unit), unit


def reduced_inertia(
    caller: str, points: jax.Array, masses: jax.Array, radii: jax.Array
) -> tuple[jax.Array, Any]:
    """Each tensor in a unit that keeps it within range, and the exponent of that unit."""
    require_radii(caller, masses, radii)
    shape = jnp.broadcast_shapes(masses.shape, radii.shape)
    masses, radii = jnp.broadcast_to(masses, shape), jnp.broadcast_to(radii, shape)
    points = jnp.broadcast_to(points, shape + points.shape[-1:])
    size = magnitude(points, (-2, -1)) + magnitude(radii, -1)
    length = exponent(size, points.dtype, roughly=True)
    masses, mass = reduced_masses(masses)
    balls = _inertia(scaled(points, -length), masses, scaled(radii, -length))
    return jnp.sum(balls, axis=-3), mass + 2 * length


def moment_of_inertia(
    points: Any, masses: ArrayLike | None = None, radius: ArrayLike = 0.0
) -> jax.Array:
    """The inertia tensor Σ m (r·r 1 - r rᵀ + ⅖ radius² 1) about the origin.

    Args:
        points: `(..., sites, 3)`, or `(..., sites, 2)` for a 2 × 2 tensor by the same formula, or
            a jax-md point union.
        masses: `(..., sites)` or one number. By default 1, or those of the point union.
        radius: of the solid ball at each point; one number, or it broadcasts against the masses.
    """
    caller = "moment_of_inertia"
    tensor, unit = reduced_inertia(caller, *point_masses(caller, points, masses, radius))
    tensor, lost = restored(tensor, unit, tensor.ndim - 2)
    message = out_of_range("this moment of inertia{where}", tensor.dtype)
    return nan_where(refuse(lost, message), tensor)
