"""Which eigenvalues count as repeated, and every tolerance that the guards use."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


class Tolerances(NamedTuple):
    """Relative tolerances for one size and precision.

    Attributes:
        noise: the rounding error of a short computation.
        cluster: neighbouring eigenvalues closer than this are repeated.
        near: below this gap, dividing rounding noise by the gap does visible harm.
        slack: what may pass for rounding error after moderate cancellation.
        error: the largest estimated error of a derivative that is not refused.
    """

    noise: float
    cluster: float
    near: float
    slack: float
    error: float


def tolerances(n: int, dtype: DTypeLike) -> Tolerances:
    eps = float(jnp.finfo(dtype).eps)
    return Tolerances(
        noise=4 * eps,
        # Without the cap, most large float32 matrices would have clusters.
        cluster=min(8 * n * eps, 1e-5),
        near=eps ** (1 / 3),
        slack=eps ** (2 / 3),
        error=1e-6 if eps < 1e-10 else 4e-3,
    )


def gaps(w: Array) -> Array:
    """w[j] - w[i] at [i, j]."""
    return w[..., None, :] - w[..., :, None]


def pair_scale(scale: Array) -> Array:
    return jnp.maximum(scale[..., None, :], scale[..., :, None])


def separated(w: Array, scale: Array, tolerance: float) -> Array:
    """Whether each of the ascending `w` is distinct from the next. `scale` is shaped like `w`."""
    return (w[..., 1:] - w[..., :-1]) / jnp.maximum(scale[..., 1:], scale[..., :-1]) > tolerance


def same_cluster(w: Array, scale: Array, tolerance: float) -> Array:
    """At [i, j], whether a chain of repeated eigenvalues joins w[i] to w[j]."""
    k = w.shape[-1]
    below = jnp.tri(k, max(k - 1, 0), -1, dtype=bool)
    label = jnp.sum(separated(w, scale, tolerance)[..., None, :] & below, axis=-1, dtype=w.dtype)
    return label[..., None, :] == label[..., :, None]
