"""From bodies to their sites, and from an energy to forces and torques."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from simjac._common.refusal import nan_where
from simjac._engine.extend import elemental, grad
from simjac.quaternion import conjugate, multiply
from simjac.quaternion._algebra import rotated, rotated_partials
from simjac.quaternion._arguments import as_floats, refuse_zero, require_batches
from simjac.rigid._body import RigidBody, as_body, like, points_and_masses


def _site(center: jax.Array, q: jax.Array, point: jax.Array) -> jax.Array:
    return center + rotated(q, point)


def _site_partials(center: jax.Array, q: jax.Array, point: jax.Array) -> tuple[jax.Array, ...]:
    return jnp.eye(3, dtype=center.dtype), *rotated_partials(q, point)


_transform = elemental(_site, _site_partials, "(3),(4),(3)->(3)", "transform", exact=True)


def transform(body: RigidBody, points: Any) -> jax.Array:
    """The sites `(n, sites, 3)` in space: center + apply(orientation, point).

    Args:
        body: simjac's or jax-md's. Its quaternions are not normalised.
        points: `(sites, 3)` in the body frame, `(n, sites, 3)` for a shape each, or a jax-md
            point union.
    """
    center, q, points = as_floats(*as_body(body, "transform"), points_and_masses(points)[0])
    if points.ndim < 2 or points.shape[-1] != 3:
        raise ValueError(
            f"transform needs points of shape (..., sites, 3), but found shape {points.shape}. "
            "Give a single site as [[x, y, z]]."
        )
    require_batches(
        "transform", center=center.shape[:-1], orientation=q.shape[:-1], points=points.shape[:-2]
    )
    return _transform(center[..., None, :], q[..., None, :], points)


def force_and_torque(
    energy: Callable[..., jax.Array],
    body: RigidBody,
    *args: Any,
    backend: str = "auto",
    **kwargs: Any,
) -> tuple[jax.Array, jax.Array]:
    """The force on each body and the torque about its center, both `(n, 3)` in the space frame.

    Args:
        energy: `energy(body, *args, **kwargs)` is a scalar. Each call traces it, but it is
            planned and compiled only once for each set of shapes and constants.
        body: simjac's or jax-md's; `energy` gets the same kind.
        backend: as in `sj.grad`.
    """
    ours = as_body(body, "force_and_torque")
    # A center or an orientation that several bodies share would get the sum of their gradients.
    shape = jnp.broadcast_shapes(*(part.shape[:-1] for part in ours))
    ours = RigidBody(*(jnp.broadcast_to(part, shape + part.shape[-1:]) for part in ours))
    undefined = refuse_zero("force_and_torque", ours.orientation)
    gradient = grad(energy, backend=backend)(like(body, ours), *args, **kwargs)
    by_center, by_orientation = as_body(gradient, "force_and_torque")
    # A small turn θ in space changes q by (0, θ) q / 2, whatever the norm of q.
    torque = -0.5 * multiply(by_orientation, conjugate(ours.orientation))[..., 1:]
    return -by_center, nan_where(undefined, torque)
