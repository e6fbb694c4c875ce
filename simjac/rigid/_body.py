"""The rigid body, and the readers that take jax-md's bodies and shapes without importing it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from simjac.quaternion._arguments import QUATERNION, as_floats, require_batches, require_shape


class RigidBody(NamedTuple):
    """Positions and orientations of rigid bodies; a pytree.

    Attributes:
        center: `(n, 3)`, where the origin of each body's frame lies in space.
        orientation: `(n, 4)`, quaternions (w, x, y, z) that rotate from body to space.
    """

    center: jax.Array
    orientation: jax.Array


def is_body(x: Any) -> bool:
    """Whether x is a rigid body, ours or jax-md's."""
    return hasattr(x, "center") and hasattr(x, "orientation")


def as_body(body: Any, caller: str) -> RigidBody:
    """Either kind of body as ours, with its shapes checked; `caller` is named in errors."""
    if not is_body(body):
        raise TypeError(
            f"{caller} needs a RigidBody(center, orientation), simjac's or jax-md's, but found "
            f"{type(body).__name__}."
        )
    center, orientation = as_floats(body.center, getattr(body.orientation, "vec", body.orientation))
    require_shape(caller, "three-dimensional bodies, with a center", center, 3)
    require_shape(caller, f"as each orientation {QUATERNION}", orientation, 4)
    require_batches(caller, center=center.shape[:-1], orientation=orientation.shape[:-1])
    return RigidBody(center, orientation)


def like(template: Any, body: RigidBody) -> Any:
    """`body` as the same kind of body as `template`; the inverse of `as_body`."""
    if hasattr(template.orientation, "vec"):
        return type(template)(body.center, type(template.orientation)(body.orientation))
    return type(template)(*body)


def points_and_masses(points: Any, masses: Any = None) -> tuple[Any, Any]:
    """Unpacks a jax-md point union, whose masses stand in for missing ones; arrays pass through."""
    if not hasattr(points, "point_count"):
        return points, masses
    if jnp.size(points.point_count) != 1:
        raise ValueError(
            f"This point union holds {jnp.size(points.point_count)} shapes, and one is needed. "
            "Pass union[i], with the bodies of that shape."
        )
    return points.points, points.masses if masses is None else masses
