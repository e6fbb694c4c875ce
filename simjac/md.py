"""Conversions to and from jax-md's rigid bodies, shapes and momenta."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from simjac._common.extras import optional
from simjac._common.units import shape_of
from simjac.quaternion import conjugate, from_matrix, multiply, normalize
from simjac.quaternion._arguments import as_floats, require_shape
from simjac.rigid import RigidBody, principal_frame, transform
from simjac.rigid._body import as_body
from simjac.rigid._inertia import point_masses

__all__ = ["from_jax_md", "momenta_from_jax_md", "momenta_to_jax_md", "point_union", "to_jax_md"]


def from_jax_md(body: Any) -> RigidBody:
    """jax-md's three-dimensional `RigidBody` as ours. The numbers do not change."""
    return as_body(body, "from_jax_md")


def to_jax_md(body: RigidBody, frame: RigidBody | None = None) -> Any:
    """Our body as jax-md's.

    Args:
        body: its numbers do not change, unless there is a frame.
        frame: from `point_union`. The result then puts that union's points where `body` puts the
            original ones.
    """
    md = optional("jax_md.rigid_body", "md")
    body = as_body(body, "to_jax_md")
    if frame is not None:
        center = transform(body, frame.center[None])[..., 0, :]
        body = RigidBody(center, multiply(body.orientation, frame.orientation))
    return md.RigidBody(body.center, md.Quaternion(body.orientation))


def point_union(
    points: ArrayLike,
    masses: ArrayLike | None = None,
    radius: float = 0.0,
    species: ArrayLike | None = None,
) -> tuple[Any, RigidBody]:
    """A shape for jax-md's integrators: centred, in its principal frame, and never mirrored.

    Args:
        points, masses, radius: of one shape, as in `sj.rigid.moment_of_inertia`.
        species: an integer for each point, for energies that take them.

    Returns:
        The `RigidPointUnion`, and the frame in which it gives the original points:
        `transform(frame, union)` equals `points`.
    """
    md = optional("jax_md.rigid_body", "md")
    sites, weights = point_masses("point_union", points, masses)
    if sites.shape[1:] != (3,):
        raise ValueError(f"point_union needs points of shape (sites, 3), but found {sites.shape}.")
    if species is not None and np.shape(species) != weights.shape:
        raise ValueError(f"Found species of shape {np.shape(species)} for {len(sites)} points.")
    if shape_of(radius):
        raise ValueError("jax-md gives all the points of a shape one radius. Pass one number.")
    _, axes = principal_frame(sites, weights, radius)
    center = jnp.average(sites, 0, weights)
    union = md.RigidPointUnion(
        points=jnp.matmul(sites - center[None], axes, precision="highest"),
        masses=weights,
        point_count=jnp.array([len(sites)]),
        point_offset=jnp.array([0]),
        point_species=None if species is None else np.asarray(species),
        point_radius=jnp.asarray(radius, sites.dtype),
    )
    return union, RigidBody(center, from_matrix(axes))


def momenta_to_jax_md(body: Any, momentum: ArrayLike, angular_momentum: ArrayLike) -> Any:
    """Momenta in the space frame as jax-md's, whose angular part is conjugate to the quaternion.

    A force and a torque convert in the same way, to what jax-md's integrators take as a force.
    """
    q = normalize(as_body(body, "momenta_to_jax_md").orientation)
    q, linear, angular = as_floats(q, momentum, angular_momentum)
    require_shape("momenta_to_jax_md", "an angular momentum", angular, 3)
    pure = jnp.concatenate([jnp.zeros_like(angular[..., :1]), angular], axis=-1)
    return to_jax_md(RigidBody(linear, 2 * multiply(pure, q)))


def momenta_from_jax_md(body: Any, momentum: Any) -> tuple[jax.Array, jax.Array]:
    """The momentum and the angular momentum in the space frame, from those of a jax-md state."""
    q = normalize(as_body(body, "momenta_from_jax_md").orientation)
    linear, conjugate_momentum = as_body(momentum, "momenta_from_jax_md")
    return linear, multiply(conjugate_momentum, conjugate(q))[..., 1:] / 2
