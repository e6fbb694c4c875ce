"""Stillinger and Weber's silicon, in eV, Å and amu."""

import jax.numpy as jnp
import numpy as np

EPSILON, SIGMA, REACH, LAMBDA, GAMMA = 2.1683, 2.0951, 1.8, 21.0, 1.2
A, B = 7.049556277, 0.6022245584
CUTOFF, MASS = REACH * SIGMA, 28.0855
GPA = 160.21766208  # in one eV/Å³
THZ = 15.633304  # ω / 2π for one √(eV / amu Å²)


def diamond(side):
    """The positions and the primitive cell."""
    return side / 4 * np.array([[0.0, 0, 0], [1, 1, 1]]), side / 2 * (1 - np.eye(3))


def stillinger_weber(x, cell, strength=LAMBDA, sigma=SIGMA, *, neighbor):
    i, j = neighbor.i, neighbor.j
    d = (x[j] - x[i] + neighbor.shift @ cell) / sigma
    r = jnp.linalg.norm(d, axis=1)
    inside = r < REACH
    fade = jnp.where(inside, jnp.exp(1 / jnp.where(inside, r - REACH, -1)), 0)
    arm = jnp.where(inside, jnp.exp(GAMMA / jnp.where(inside, r - REACH, -1)), 0)
    # Each two pairs of one atom make an angle.
    later = np.searchsorted(i, i, side="right") - np.arange(len(i)) - 1
    a = np.repeat(np.arange(len(i)), later)
    b = a + 1 + np.arange(len(a)) - np.repeat(np.cumsum(later) - later, later)
    cosine = jnp.sum(d[a] * d[b], axis=1) / (r[a] * r[b])
    angles = strength * jnp.sum(arm[a] * arm[b] * (cosine + 1 / 3) ** 2)
    return EPSILON * (A / 2 * jnp.sum((B / r**4 - 1) * fade) + angles)
