"""Between quaternions, matrices and rotation vectors, smoothly at the special rotations."""

from collections.abc import Sequence
from math import factorial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from simjac._common.refusal import nan_where, refuse
from simjac.quaternion._algebra import checked_unit, conjugate, multiply, scaled_matrix, unit
from simjac.quaternion._arguments import as_floats, require_batches, require_shape

# Power series in x², used far enough from zero that the closed forms' second derivatives no longer
# cancel, and long enough to be exact in float64 up to there.
_COS = [(-1) ** k / factorial(2 * k) for k in range(10)]
_SIN_OVER_X = [(-1) ** k / factorial(2 * k + 1) for k in range(10)]
_ATAN_OVER_X = [(-1) ** k / (2 * k + 1) for k in range(17)]
_SIN_SERIES_BELOW = 1 / 4
_ATAN_SERIES_BELOW = 1 / 16

# Any choice between q and -q jumps somewhere. With w > 0 it would jump at every half turn, so the
# dividing plane is tilted by two degrees, in a direction that no symmetry axis is normal to.
_UPWARDS = (1.0, 0.0313, 0.0119, 0.0043)


def power_series(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def alignment_matrix(m: jax.Array) -> jax.Array:
    """The symmetric K with q·K q = Σ m ∘ to_matrix(q) for every unit q."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = [[m[..., i, j] for j in range(3)] for i in range(3)]
    rows = [
        [xx + yy + zz, zy - yz, xz - zx, yx - xy],
        [zy - yz, xx - yy - zz, xy + yx, xz + zx],
        [xz - zx, xy + yx, yy - xx - zz, yz + zy],
        [yx - xy, xz + zx, yz + zy, zz - xx - yy],
    ]
    return jnp.stack([jnp.stack(row, axis=-1) for row in rows], axis=-2)


def largest_row(k: jax.Array) -> jax.Array:
    """The row with the largest diagonal entry: for k = q qᵀ, the safest multiple of q."""
    row, best = k[..., 0, :], k[..., 0, :1]
    for i in range(1, 4):
        diagonal = k[..., i, i : i + 1]
        row, best = jnp.where(diagonal > best, k[..., i, :], row), jnp.maximum(diagonal, best)
    return row


def canonical(q: jax.Array) -> jax.Array:
    """The unit multiple of q with w > 0, except within a few degrees of a half turn."""
    height = sum(g * q[..., i : i + 1] for i, g in enumerate(_UPWARDS))
    return unit(jnp.where(height < 0, -q, q))


def to_matrix(q: ArrayLike) -> jax.Array:
    """The rotation matrix `(..., 3, 3)` of the normalised q, from body to space."""
    return jnp.vectorize(scaled_matrix, signature="(4)->(3,3)")(checked_unit("to_matrix", q))


def from_matrix(r: ArrayLike) -> jax.Array:
    """The unit quaternion of a rotation matrix; w > 0 for angles up to 176 degrees.

    A matrix that is off a rotation by δ gives the nearest rotation, to O(δ³). A mirror, or a
    matrix far from orthogonal, is an error, or NaN under jit.
    """
    (r,) = as_floats(r)
    require_shape("from_matrix", "a rotation matrix", r, 3, 3)
    gram = jnp.sum(r[..., :, None, :] * r[..., None, :, :], axis=-1)
    skewed = jnp.abs(gram - jnp.broadcast_to(jnp.eye(3, dtype=r.dtype), r.shape)) > 0.5
    determinant = jnp.sum(r[..., 0, :] * jnp.cross(r[..., 1, :], r[..., 2, :]), axis=-1)
    bad = jnp.any(skewed, axis=(-2, -1)) | ~(determinant > 0)
    refuse(
        bad,
        "from_matrix found a matrix that is not a rotation{where}: it is a mirror, holds NaN, or "
        "is far from orthogonal. sj.linalg.polar gives the nearest orthogonal matrix.",
    )
    k = alignment_matrix(r)
    k = k + jnp.broadcast_to(jnp.eye(4, dtype=r.dtype), k.shape)  # 4 q qᵀ
    q = largest_row(k)
    # After two power steps, first and second derivatives no longer depend on the row chosen.
    for _ in range(2):
        q = jnp.sum(k * q[..., None, :], axis=-1)
    return nan_where(bad, canonical(q))


def exp(rotvec: ArrayLike) -> jax.Array:
    """The unit quaternion of the rotation by the angle |rotvec| about rotvec."""
    (rotvec,) = as_floats(rotvec)
    require_shape("exp", "a rotation vector", rotvec, 3)
    half = rotvec / 2
    square = jnp.sum(half * half, axis=-1, keepdims=True)
    small = square < _SIN_SERIES_BELOW
    near, angle = jnp.where(small, square, 0), jnp.sqrt(jnp.where(small, 1, square))
    cos = jnp.where(small, power_series(_COS, near), jnp.cos(angle))
    sin_over_angle = jnp.where(small, power_series(_SIN_OVER_X, near), jnp.sin(angle) / angle)
    return jnp.concatenate([cos, sin_over_angle * half], axis=-1)


def log(q: ArrayLike) -> jax.Array:
    """The rotation vector of the normalised q, with its angle in [0, π].

    At a half turn (w = 0) the vector jumps to its negative; value and derivatives there are those
    of the side w > 0.
    """
    q = checked_unit("log", q)
    q = jnp.where(q[..., :1] < 0, -q, q)
    cos, axis = q[..., :1], q[..., 1:]
    square = jnp.sum(axis * axis, axis=-1, keepdims=True)
    small = square < _ATAN_SERIES_BELOW * cos * cos
    secant = 1 / jnp.where(small, cos, 1)
    sin = jnp.sqrt(jnp.where(small, 1, square))
    near = secant * power_series(_ATAN_OVER_X, square * secant * secant)
    return 2 * jnp.where(small, near, jnp.arctan2(sin, cos) / sin) * axis


def slerp(p: ArrayLike, q: ArrayLike, t: ArrayLike) -> jax.Array:
    """The point at fraction t of the shortest arc from the normalised p to the normalised ±q.

    `t` is a scalar, or broadcasts against the batch axes of p and q.
    """
    p, q, t = as_floats(p, q, t)
    p, q = checked_unit("slerp", p), checked_unit("slerp", q)
    require_batches("slerp", p=p.shape[:-1], q=q.shape[:-1], t=t.shape)
    t, arc = jnp.broadcast_arrays(t[..., None], log(multiply(conjugate(p), q)))
    return multiply(p, exp(t * arc))
