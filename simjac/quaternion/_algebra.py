"""The quaternion algebra, as elementals in scalar code that fuses into the engine's kernels."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from simjac._engine.extend import elemental
from simjac.quaternion._arguments import (
    QUATERNION,
    as_floats,
    refuse_zero,
    require_batches,
    require_shape,
)


def _product(p: jax.Array, q: jax.Array) -> jax.Array:
    a, b, c, d = p
    w, x, y, z = q
    return jnp.stack(
        [
            a * w - b * x - c * y - d * z,
            a * x + b * w + c * z - d * y,
            a * y - b * z + c * w + d * x,
            a * z + b * y - c * x + d * w,
        ]
    )


def _product_partials(p: jax.Array, q: jax.Array) -> tuple[jax.Array, jax.Array]:
    a, b, c, d = p
    w, x, y, z = q
    return (
        jnp.array([[w, -x, -y, -z], [x, w, z, -y], [y, -z, w, x], [z, y, -x, w]]),
        jnp.array([[a, -b, -c, -d], [b, a, -d, c], [c, d, a, -b], [d, -c, b, a]]),
    )


def _conjugated(q: jax.Array) -> jax.Array:
    w, x, y, z = q
    return jnp.stack([w, -x, -y, -z])


def _conjugated_partials(q: jax.Array) -> tuple[jax.Array]:
    return (jnp.array([[1, 0, 0, 0], [0, -1, 0, 0], [0, 0, -1, 0], [0, 0, 0, -1]], q.dtype),)


def _unit(q: jax.Array) -> jax.Array:
    scaled = q / jnp.max(jnp.abs(q))  # so that the squares neither overflow nor vanish
    return scaled / jnp.sqrt(jnp.sum(scaled * scaled))


def _unit_partials(q: jax.Array) -> tuple[jax.Array]:
    u = unit(q)
    return ((jnp.eye(4, dtype=q.dtype) - u[:, None] * u[None, :]) / jnp.sum(u * q),)


def scaled_matrix(q: jax.Array) -> jax.Array:
    """The matrix of v -> q v q*, for one quaternion: a rotation times its squared norm."""
    w, x, y, z = q
    ww, xx, yy, zz = w * w, x * x, y * y, z * z
    return jnp.array(
        [
            [(ww - zz) + (xx - yy), 2 * (x * y - w * z), 2 * (x * z + w * y)],
            [2 * (x * y + w * z), (ww - zz) - (xx - yy), 2 * (y * z - w * x)],
            [2 * (x * z - w * y), 2 * (y * z + w * x), (ww + zz) - (xx + yy)],
        ]
    )


def rotated(q: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.sum(scaled_matrix(q) * v[None, :], axis=1)


def rotated_partials(q: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With q = (w, u) and h = w v + u × v, the partials are 2 h in w and 2 (u·v - h×) in u."""
    w, x, y, z = q
    a, b, c = 2 * v
    s = x * a + y * b + z * c
    hx, hy, hz = w * a + y * c - z * b, w * b + z * a - x * c, w * c + x * b - y * a
    return jnp.array([[hx, s, hz, -hy], [hy, -hz, s, hx], [hz, hy, -hx, s]]), scaled_matrix(q)


_multiply = elemental(_product, _product_partials, "(4),(4)->(4)", "multiply", exact=True)
_conjugate = elemental(_conjugated, _conjugated_partials, "(4)->(4)", "conjugate", exact=True)
_apply = elemental(rotated, rotated_partials, "(4),(3)->(3)", "apply", exact=True)
unit = elemental(_unit, _unit_partials, "(4)->(4)", "normalize", exact=True)


def checked_unit(caller: str, q: ArrayLike) -> jax.Array:
    (q,) = as_floats(q)
    require_shape(caller, QUATERNION, q, 4)
    refuse_zero(caller, q)
    return unit(q)


def multiply(p: ArrayLike, q: ArrayLike) -> jax.Array:
    """The Hamilton product p q, which rotates by q and then by p."""
    p, q = as_floats(p, q)
    require_shape("multiply", QUATERNION, p, 4)
    require_shape("multiply", QUATERNION, q, 4)
    require_batches("multiply", p=p.shape[:-1], q=q.shape[:-1])
    return _multiply(p, q)


def conjugate(q: ArrayLike) -> jax.Array:
    """(w, -x, -y, -z), which for a unit quaternion is the inverse rotation."""
    (q,) = as_floats(q)
    require_shape("conjugate", QUATERNION, q, 4)
    return _conjugate(q)


def normalize(q: ArrayLike) -> jax.Array:
    """q / |q|. A zero quaternion is an error, or NaN under jit."""
    return checked_unit("normalize", q)


def apply(q: ArrayLike, v: ArrayLike) -> jax.Array:
    """The vector part of q v q*: v rotated from body to space, and scaled by |q|²."""
    q, v = as_floats(q, v)
    require_shape("apply", QUATERNION, q, 4)
    require_shape("apply", "a vector", v, 3)
    require_batches("apply", q=q.shape[:-1], v=v.shape[:-1])
    return _apply(q, v)
