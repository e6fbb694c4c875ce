"""Local coordinates round a configuration, which is an `(n, d)` array or a `RigidBody`.

A step is an `(n, width)` array. For bodies the width is 6: the shift of the center, then a
rotation vector in the space frame.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import KDTree

from simjac import quaternion
from simjac.rigid import RigidBody
from simjac.simulate._faults import Fault

Configuration = Any


def positions(x: Configuration) -> jax.Array:
    return x.center if isinstance(x, RigidBody) else x


def step_shape(x: Configuration) -> tuple[int, int]:
    """Particles, and coordinates of each, for one member of any batch."""
    n, d = positions(x).shape[-2:]
    return n, 6 if isinstance(x, RigidBody) else d


def zero_step(x: Configuration) -> jax.Array:
    return jnp.zeros(step_shape(x), positions(x).dtype)


def move(x: Configuration, step: jax.Array) -> Configuration:
    """x after a step. This Cayley chart equals the exponential one to second order.

    It has no special case at zero, and keeps every quaternion on the unit sphere.
    """
    if not isinstance(x, RigidBody):
        return x + step
    turn = jnp.concatenate([jnp.ones_like(step[:, :1]), step[:, 3:] / 2], axis=1)
    q = quaternion.multiply(turn, x.orientation)
    return RigidBody(x.center + step[:, :3], q / jnp.sqrt(jnp.sum(q * q, axis=1, keepdims=True)))


def offset(x: Configuration, origin: Configuration) -> jax.Array:
    """The gradient, by a step from x, of half its squared distance from `origin`."""
    if not isinstance(x, RigidBody):
        return x - origin
    turn = quaternion.multiply(x.orientation, quaternion.conjugate(origin.orientation))
    return jnp.concatenate([x.center - origin.center, 2 * turn[:, :1] * turn[:, 1:]], axis=1)


def units(x: Configuration, length: jax.Array) -> jax.Array:
    """The size of a step of order one in each column: `length`, or a radian."""
    shifts = jnp.full(positions(x).shape[1], length)
    return jnp.concatenate([shifts, jnp.ones_like(shifts)]) if isinstance(x, RigidBody) else shifts


class Spacing(NamedTuple):
    """The lengths of a configuration, which make every tolerance independent of units."""

    typical: jax.Array  # the median distance to the nearest neighbour
    distance: jax.Array  # of each particle to its nearest neighbour
    neighbour: jax.Array


def _spacing(points: Any) -> tuple[np.ndarray, ...]:
    points = np.asarray(points)
    n, dtype = len(points), points.dtype
    if n < 2 or not np.all(np.abs(points) < np.sqrt(np.finfo(dtype).max) / 4):
        return np.ones((), dtype), np.ones(n, dtype), np.zeros(n, np.int32)
    # A k-d tree takes quadratic time on coincident points, so it sees each place once.
    places, first, place = np.unique(points, axis=0, return_index=True, return_inverse=True)
    gaps, nearest = (a[:, 1] for a in KDTree(places).query(places, k=2))
    distance, neighbour = gaps[place], first[nearest % len(places)][place]
    is_copy = first[place] != np.arange(n)
    distance[is_copy], neighbour[is_copy] = 0, first[place][is_copy]
    typical = np.median(gaps)
    # Coordinates that differ by mere rounding, as displacements from rest do, hold no length.
    eps, extent = np.finfo(dtype).eps, np.abs(points).max()
    if not max(1e-12, 1e3 * eps, 16 * eps * extent) < typical < np.inf:
        typical = 1
    return np.asarray(typical, dtype), distance.astype(dtype), neighbour.astype(np.int32)


def spacing(x: Configuration) -> Spacing:
    points = jax.lax.stop_gradient(positions(x))
    n, dtype = len(points), points.dtype
    shapes = [jax.ShapeDtypeStruct(*s) for s in (((), dtype), ((n,), dtype), ((n,), np.int32))]
    return Spacing(*jax.pure_callback(_spacing, tuple(shapes), points, vmap_method="sequential"))


def all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def closest_pair(gaps: Spacing) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Two indices and their distance."""
    i = jnp.argmin(gaps.distance)
    return jnp.minimum(i, gaps.neighbour[i]), jnp.maximum(i, gaps.neighbour[i]), gaps.distance[i]


def singularities(x: Configuration, gaps: Spacing, derivatives: Any) -> list[Fault]:
    """Why the energy or its `derivatives` at x are not finite, if they are not."""
    broken, pair = ~all_finite(derivatives), closest_pair(gaps)
    kind = "bodies" if isinstance(x, RigidBody) else "atoms"
    return [
        Fault(~all_finite(x), "the coordinates hold NaN or infinity, or a quaternion is zero."),
        Fault(
            broken & (pair[2] < 0.05 * gaps.typical) & (positions(x).shape[1] > 1),
            kind + " {} and {} overlap (they are {:.3g} apart), so the energy or its derivatives "
            "are not finite. Move them apart, or remove the duplicate.",
            pair,
        ),
        Fault(
            broken,
            "the energy or its derivatives are not finite. Look for overlapping atoms or sites, "
            "NaN in a parameter, or a square root or division at zero distance.",
        ),
    ]
