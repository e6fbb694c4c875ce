"""Orientations found from points: principal frames and best fits."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from simjac._common.operands import known
from simjac._common.refusal import nan_where, refuse
from simjac._common.units import (
    exponent,
    magnitude,
    out_of_range,
    require_resolved,
    restored,
    scaled,
)
from simjac.linalg import eigh, projector
from simjac.quaternion import apply
from simjac.quaternion._arguments import require_batches
from simjac.quaternion._rotations import alignment_matrix, canonical, largest_row
from simjac.rigid._body import RigidBody
from simjac.rigid._inertia import point_masses, reduced_inertia, reduced_masses


def _shares(caller: str, masses: jax.Array) -> jax.Array:
    masses, _ = reduced_masses(masses)
    total = jnp.sum(masses, axis=-1)
    refuse(total == 0, caller + " found masses that are all zero{where}; one must be positive.")
    return (masses / total[..., None])[..., None]


def _centred(points: jax.Array, shares: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Measured from the first point, so that points which coincide give exact zeros.
    offsets = points - points[..., :1, :]
    mean = jnp.sum(shares * offsets, axis=-2, keepdims=True)
    return (points[..., :1, :] + mean)[..., 0, :], offsets - mean


def principal_frame(
    points: Any,
    masses: ArrayLike | None = None,
    radius: ArrayLike = 0.0,
    reference: ArrayLike | None = None,
    *,
    degenerate: Any = "nan",
) -> tuple[jax.Array, jax.Array]:
    """The principal moments, ascending, and axes about the centre of mass.

    The axes are the columns of a rotation, never of a mirror: `(points - centre) @ axes` is the
    same body in its principal frame. Moments that the type cannot hold are NaN, with a warning;
    the axes are still right.

    Args:
        points, masses, radius: as in `moment_of_inertia`.
        reference: earlier axes to stay close to, as along a trajectory.
        degenerate: as in `sj.linalg.eigh`. Axes that share a moment have no derivative.
    """
    caller = "principal_frame"
    sites, weights, radii = point_masses(caller, points, masses, radius)
    if not hasattr(points, "point_count"):
        require_resolved(points, sites)
    _, centred = _centred(sites, _shares(caller, weights))
    inertia, unit = reduced_inertia(caller, centred, weights, radii)
    moments, axes = eigh(inertia, reference=reference, degenerate=degenerate)
    moments, lost = restored(moments, unit, moments.ndim - 1)
    if np.asarray(known(lost)).any():
        message = out_of_range("these moments of inertia, so they are NaN", moments.dtype)
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    fixed, dimension = jax.lax.stop_gradient(axes), axes.shape[-1]
    # A mirror is mended by turning round the last axis, or the one furthest from its reference.
    turned = jnp.full(moments.shape[:-1], dimension - 1)
    if reference is not None:
        given = jnp.broadcast_to(jnp.asarray(reference), axes.shape)
        turned = jnp.argmin(jnp.sum(fixed * given, -2), -1)
    column = jax.lax.broadcasted_iota(turned.dtype, moments.shape, moments.ndim - 1)
    flip = (jnp.linalg.det(fixed) < 0)[..., None] & (column == turned[..., None])
    return nan_where(lost, moments), jnp.where(flip[..., None, :], -axes, axes)


def _covariance(a: jax.Array, b: jax.Array, shares: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Σ share a bᵀ scaled to norm 1, and about its second singular value; 0 and 0 if it is zero."""
    a, b = (scaled(v, -exponent(magnitude(v, (-2, -1)), v.dtype, roughly=True)) for v in (a, b))
    m = jnp.sum((shares * a)[..., :, None] * b[..., None, :], axis=-3)
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(m), axis=(-2, -1), keepdims=True))
    m = m / jnp.where(largest == 0, 1, largest)
    m = m / jnp.sqrt(jnp.where(largest == 0, 1, jnp.sum(m * m, axis=(-2, -1), keepdims=True)))
    fixed = jax.lax.stop_gradient(m)
    cofactors = jnp.cross(fixed, jnp.roll(fixed, 1, axis=-2))
    return m, jnp.sqrt(jnp.sum(cofactors * cofactors, axis=(-2, -1)))


@jax.jit
def _best_fit(points: jax.Array, targets: jax.Array, shares: jax.Array) -> RigidBody:
    """NaN where the sites fix less of the orientation than the points have."""
    points, targets, shares = jnp.broadcast_arrays(points, targets, shares)
    (from_center, shape), (to_center, placed) = _centred(points, shares), _centred(targets, shares)

    eps = jnp.finfo(points.dtype).eps
    overlap, breadth = _covariance(placed, shape, shares)
    linear = breadth <= 128 * eps
    own, own_breadth = _covariance(shape, shape, shares)
    vanished = jnp.all(overlap == 0, axis=(-2, -1)) & jnp.any(own != 0, axis=(-2, -1))
    collapsed = vanished | (linear & (own_breadth > 4 * jnp.sqrt(eps)))

    # The best quaternions span the top eigenspace of k. Its projector is smooth however the other
    # eigenvalues repeat, as they do for symmetric molecules. For a linear one, k has eigenvalues
    # (-1, -1, 1, 1), so that k + 1 is twice the projector; for a single site, k is zero.
    k, linear = alignment_matrix(overlap), linear[..., None, None]
    identity = jnp.broadcast_to(jnp.eye(4, dtype=k.dtype), k.shape)
    separated = jnp.broadcast_to(jnp.diag(jnp.arange(4, dtype=k.dtype)), k.shape)
    best = jnp.where(linear, k + identity, projector(jnp.where(linear, separated, k), 3, 4))
    # The first row is the best fit nearest to the identity, unless all of them are half turns.
    reachable = linear[..., 0] & (best[..., 0, :1] > 1e-3)
    q = nan_where(collapsed, canonical(jnp.where(reachable, best[..., 0, :], largest_row(best))))
    return RigidBody(to_center - apply(q, from_center), q)


def fit(points: Any, sites: ArrayLike, masses: ArrayLike | None = None) -> RigidBody:
    """The body that minimises Σ m |transform(body, points) - sites|², by a rotation, not a mirror.

    A linear molecule is turned along the shortest arc, and a single site not at all.

    Args:
        points: `(sites, 3)` in the body frame, `(n, sites, 3)`, or a jax-md point union.
        sites: `(n, sites, 3)` in space, in the order of `points`.
        masses: weights, as in `moment_of_inertia`; a site of zero mass is ignored.
    """
    points, weights, targets = point_masses("fit", points, masses, sites)
    if points.shape[-1] != 3 or targets.shape[-2:] != points.shape[-2:]:
        raise ValueError(
            f"fit needs points (k, 3) and sites (..., k, 3), but found {points.shape} and "
            f"{targets.shape}. To group a flat list of atoms into molecules, use sj.io.fit_bodies."
        )
    require_batches("fit", points=points.shape[:-2], sites=targets.shape[:-2])
    refuse(~jnp.isfinite(targets), "fit found a NaN or infinite coordinate in sites{where}.")
    require_resolved(sites, targets)
    body = _best_fit(points, targets, _shares("fit", weights))
    refuse(
        jnp.isnan(body.orientation[..., 0]),
        "fit found sites{where} that fix no orientation: they coincide, lie on a line, or are the "
        "mirror image of a symmetric shape. Check that they are this molecule's atoms, in the "
        "order of the points.",
    )
    return body
