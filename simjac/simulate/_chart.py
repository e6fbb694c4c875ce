"""Local coordinates round a configuration, which is an `(n, d)` array or a `RigidBody`.

A step is an `(n, width)` array. For bodies the width is 6: the shift of the center, then a
rotation vector in the space frame. These functions keep NumPy's arrays in NumPy, for the host.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac import quaternion
from simjac.rigid import RigidBody

Configuration = Any


def namespace(*arrays: Any) -> Any:
    return jnp if any(isinstance(a, jax.Array) for a in jax.tree.leaves(arrays)) else np


def positions(x: Configuration) -> Any:
    return x.center if isinstance(x, RigidBody) else x


def with_positions(x: Configuration, new: Any) -> Configuration:
    return x._replace(center=new) if isinstance(x, RigidBody) else new


def step_shape(x: Configuration) -> tuple[int, int]:
    """Particles, and coordinates of each, for one member of any batch."""
    n, d = positions(x).shape[-2:]
    return n, 6 if isinstance(x, RigidBody) else d


def zero_step(x: Configuration) -> jax.Array:
    return jnp.zeros(step_shape(x), positions(x).dtype)


def product(p: Any, q: Any) -> Any:
    """Of `(n, 4)` quaternions."""
    if namespace(p, q) is jnp:
        return quaternion.multiply(p, q)
    (a, u), (b, v) = np.split(p, [1], axis=1), np.split(q, [1], axis=1)
    return np.hstack([a * b - np.sum(u * v, 1, keepdims=True), a * v + b * u + np.cross(u, v)])


def move(x: Configuration, step: Any) -> Configuration:
    """x after a step. This Cayley chart equals the exponential one to second order.

    It has no special case at zero, and keeps every quaternion on the unit sphere.
    """
    if not isinstance(x, RigidBody):
        return x + step
    xp = namespace(x, step)
    q = product(xp.concatenate([xp.ones_like(step[:, :1]), step[:, 3:] / 2], 1), x.orientation)
    return RigidBody(x.center + step[:, :3], q / xp.sqrt(xp.sum(q * q, axis=1, keepdims=True)))


def pinned(x: Configuration, start: Configuration, fixed: Any) -> Configuration:
    """x, with the values of `start` where `fixed`, a mask of a step's shape or None, is true."""
    if fixed is None:
        return x
    where = namespace(x, start, fixed).where
    if isinstance(x, RigidBody):
        return RigidBody(*(where(fixed[:, :1], a, b) for a, b in zip(start, x)))
    return where(fixed, start, x)


def turn_from(origin: RigidBody, x: RigidBody) -> Any:
    return product(x.orientation, origin.orientation * np.array([[1, -1, -1, -1]], np.int8))


def step_to(x: Configuration, y: Configuration) -> np.ndarray:
    """The inverse of `move`, in float64 on the host."""
    x, y = jax.tree.map(lambda a: a.astype(float), (x, y))
    if not isinstance(x, RigidBody):
        return y - x
    turn = turn_from(x, y)
    return np.hstack([y.center - x.center, 2 * turn[:, 1:] / turn[:, :1]])


def units(x: Configuration, length: Any) -> Any:
    """The size of a step of order one in each column: `length`, or a radian."""
    return namespace(length).where(np.arange(step_shape(x)[1]) < 3, length, 1)


def all_finite(tree: Any) -> Any:
    xp = namespace(tree)
    return xp.stack([xp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
