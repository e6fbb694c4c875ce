"""Forces on the bodies of the `rigid_bodies` workload, as each library's user would write them.

Both sum the same Morse terms over the same pairs. The answer is the energy's gradient, with its
quaternion part projected onto the unit sphere.
"""

import dataclasses
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.fields import Problem
from benchmarks.peers import Job
from benchmarks.workloads import SITES, near_pairs


def expected(problem: Problem) -> np.ndarray:
    gradient, q = np.array(jax.jit(jax.grad(problem.f))(problem.x)), np.asarray(problem.x[:, 3:])
    gradient[:, 3:] -= np.sum(gradient[:, 3:] * q, axis=1, keepdims=True) * q
    return gradient


def _pairs(problem: Problem) -> np.ndarray:
    return near_pairs(np.asarray(problem.x)[:, :3], 2.25)


def simjac(name: str, problem: Problem) -> Iterator[Job]:
    import simjac as sj

    pairs, body = _pairs(problem), sj.rigid.RigidBody(problem.x[:, :3], problem.x[:, 3:])

    def energy(body):
        sites = sj.rigid.transform(body, SITES)
        d = sites[pairs[:, 0], :, None] - sites[pairs[:, 1], None, :]
        well = jnp.exp(-2 * (jnp.linalg.norm(d, axis=-1) - 1))
        return jnp.sum(well * (well - 2))

    def gradient(result):
        force, torque = result
        turn = sj.quaternion.multiply(jnp.pad(torque, ((0, 0), (1, 0))), body.orientation)
        return -np.hstack([force, 2 * turn])

    yield Job(partial(jax.jit(partial(sj.rigid.force_and_torque, energy)), body), gradient)


def jax_md(name: str, problem: Problem) -> Iterator[Job]:
    from jax_md import energy, quantity, rigid_body, smap, space

    first, second = np.broadcast_arrays(
        4 * _pairs(problem)[:, 0, None, None] + np.arange(4)[:, None],
        4 * _pairs(problem)[:, 1, None, None] + np.arange(4),
    )
    bonds = np.stack([first.ravel(), second.ravel()], axis=1)
    metric = space.metric(space.free()[0])
    between_sites = smap.bond(energy.morse, metric, bonds, sigma=1.0, epsilon=1.0, alpha=2.0)
    shape = dataclasses.replace(rigid_body.tetrahedron, points=jnp.asarray(SITES))
    body = rigid_body.RigidBody(problem.x[:, :3], rigid_body.Quaternion(problem.x[:, 3:]))
    force = jax.jit(quantity.force(rigid_body.point_energy(between_sites, shape)))
    yield Job(partial(force, body), lambda f: -np.hstack([f.center, f.orientation.vec]))


PEERS = {"simjac": simjac, "jax-md": jax_md}
