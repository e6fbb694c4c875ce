"""Two boxes in contact, each in its principal frame: a gradient through eigenvectors.

With `jnp.linalg.eigh` the gradient fails `jax.test_util.check_grads`, although no moment of inertia
is repeated: the tensor is diagonal, and any perturbation makes LAPACK flip an axis. Swapping in
`sj.linalg.eigh` mends it. For a cube the axes are arbitrary, and simjac says so.
"""

import itertools
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads

import simjac as sj

CORNERS = np.array([[x, y, z] for y, x, z in itertools.product((-0.5, 0.5), repeat=3)])
SCALES = (1.0, 1.1, 1.2)
CENTERS = np.array([[0.0, 0.0, 0.0], [0.5, 0.25, 0.15]])
QUATERNIONS = np.array([[1.0, 0.0, 0.0, 0.0], [1.0, 0.1, 0.0, 0.0]])  # not normalised


def inertia(points, radius=1.0):
    def of_one_sphere(r):
        return (r @ r + 2 / 5 * radius**2) * jnp.eye(3, dtype=r.dtype) - jnp.outer(r, r)

    return jnp.sum(jax.vmap(of_one_sphere)(points), axis=0)


@partial(jnp.vectorize, signature="(4),(3)->(3)")
def rotate(q, v):
    w, u = q[0], q[1:]
    return (w * w - u @ u) * v + 2 * (u @ v) * u + 2 * w * jnp.cross(u, v)


def soft_sphere(a, b):
    squared = jnp.sum((a - b) ** 2)
    r = jnp.sqrt(jnp.where(squared > 0, squared, 1))  # a site does not repel itself
    return jnp.nan_to_num(jnp.where(r < 1, (1 - r) ** 2 / 2, 0))


def energy(points, eigh=sj.linalg.eigh):
    _, axes = eigh(inertia(points))
    body = points @ axes
    centers, quaternions = (jnp.asarray(x, points.dtype) for x in (CENTERS, QUATERNIONS))
    sites = jax.vmap(lambda c, q: c + rotate(q, body))(centers, quaternions).reshape(-1, 3)
    return jnp.sum(jax.vmap(jax.vmap(soft_sphere, (0, None)), (None, 0))(sites, sites)) / 2


def passes(f, points):
    try:
        check_grads(f, (points,), order=1)
    except AssertionError:
        return False
    return True


def main():
    plain, ours = jax.jit(partial(energy, eigh=jnp.linalg.eigh)), jax.jit(energy)
    print("check_grads in float32  jnp.linalg.eigh  sj.linalg.eigh")
    for scales in itertools.permutations(SCALES):
        points = jnp.asarray(CORNERS * scales, jnp.float32)
        verdicts = ("passes" if passes(f, points) else "fails" for f in (plain, ours))
        print(f"{scales!s:<24}" + "".join(f"{verdict:<17}" for verdict in verdicts).rstrip())

    points = jnp.asarray(CORNERS * SCALES, jnp.float32)
    value, gradient = sj.value_and_grad(energy)(points)
    print(f"\nThrough the engine, the energy is {value:.6f} and its gradient is\n{gradient}")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sj.linalg.DegeneracyWarning)
        gradient = jax.grad(energy)(jnp.asarray(CORNERS, jnp.float32))
    print(f"\nFor the cube, the gradient at a corner is {gradient[0]}, with the warning:")
    print(caught[-1].message)


if __name__ == "__main__":
    main()
