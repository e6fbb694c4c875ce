"""Small systems with known answers. Sharing them lets the tests share compiled programs."""

import jax.numpy as jnp
import numpy as np

import simjac as sj
from simjac.energies import lennard_jones

BOND = 2 ** (1 / 6)
SPRING = 72 / BOND**2  # the curvature of a Lennard-Jones bond
TETRAHEDRON = BOND / np.sqrt(8) * np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
TETRAHEDRON_MODES = SPRING * np.array([1, 1, 2, 2, 2, 4])
IDENTITY = np.array([1.0, 0, 0, 0])


def jiggled(x, size=0.05, seed=0):
    return x + np.random.default_rng(seed).normal(0, size, np.shape(x))


def parameters(sigma=1.0, trap=(0, 0, 0), centre=(0, 0, 0)):
    return jnp.array([sigma, *trap, *centre], float)


def cluster(x, p):
    """Lennard-Jones atoms in a harmonic trap, which is off by default."""
    return lennard_jones(x, 1.0, p[0]) + jnp.sum(p[1:4] * (x - p[4:]) ** 2) / 2


def cluster_with(p):
    return lambda x: cluster(x, p)


def distances(x):
    i, j = np.triu_indices(len(x), 1)
    return jnp.linalg.norm(x[i] - x[j], axis=-1)


def tethered(points, anchors, stiffness):
    """Each site of each body hangs on its own spring, of zero length."""
    return lambda body: jnp.sum(stiffness * (sj.rigid.transform(body, points) - anchors) ** 2) / 2


def difference(f, x, direction, h=1e-3):
    """The directional derivative, to fourth order."""
    at = lambda t: np.asarray(f(x + t * h * direction))
    return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * h)


LINE = np.outer([-1, 0, 1], [2, 3, 6]) / 7


def bent(x, formula):
    """A straight molecule, whose energy is smooth at 180 degrees though these formulas are not."""
    a, b, norm = x[0] - x[1], x[2] - x[1], jnp.linalg.norm
    if formula == "arccos":
        angle = jnp.arccos(a @ b / (norm(a) * norm(b)))
    else:
        angle = jnp.arctan2(norm(jnp.cross(a, b)), a @ b)
    return 4 * (norm(a) - 1) ** 2 + 4 * (norm(b) - 1) ** 2 + 0.35 * (angle - np.pi) ** 2
