"""The harmonic model at a stationary point, which modes and free energies share."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCOO

from simjac.rigid import RigidBody
from simjac.simulate._arguments import System
from simjac.simulate._chart import (
    Spacing,
    closest_pair,
    positions,
    singularities,
    spacing,
    step_shape,
    units,
)
from simjac.simulate._faults import Fault
from simjac.simulate._inertia import Weighting, mass_fault, massless_fault, weighting
from simjac.simulate._potential import Potential
from simjac.simulate._symmetry import Symmetry, find_symmetry, generators

DENSE_LIMIT = 8000  # coordinates; beyond it the few n × n matrices need many gigabytes


class Harmonic(NamedTuple):
    """`free` and `held` are rigid motions in mass-weighted coordinates, padded with zeros."""

    energy: jax.Array
    entries: jax.Array  # of the sparse Hessian
    indices: jax.Array
    weights: Weighting
    stiffness: jax.Array  # the largest trace of a particle's own weighted block
    free: jax.Array  # (coordinates, motions)
    held: jax.Array
    n_zero: jax.Array
    n_massless: jax.Array
    residual: jax.Array  # the distance to the stationary point, in spacings

    @property
    def hessian(self) -> BCOO:
        return BCOO((self.entries, self.indices), shape=(len(self.free),) * 2)


def require_dense(caller: str, system: System, remedy: str) -> None:
    size = math.prod(step_shape(system.x))
    if size > DENSE_LIMIT:
        raise ValueError(
            f"{caller} needs every mode, and handles at most {DENSE_LIMIT} coordinates, but found "
            f"{size}. {remedy}"
        )


def _own_blocks(hessian: BCOO, n: int, width: int) -> jax.Array:
    particle, axis = jnp.divmod(hessian.indices, width)
    own = jnp.where(particle[:, 0] == particle[:, 1], hessian.data, 0)
    blocks = jnp.zeros((n, width, width), own.dtype)
    return blocks.at[particle[:, 0], axis[:, 0], axis[:, 1]].add(own, mode="drop")


def _stationarity(
    system: System, gaps: Spacing, gradient: jax.Array, blocks: jax.Array, tolerance: jax.Array
) -> tuple[jax.Array, list[Fault]]:
    """Compares each particle's force with its own stiffness, so that units do not matter."""
    points, scale = positions(system.x), units(system.x, gaps.typical)
    stiffness = jnp.max(jnp.abs(blocks * scale[:, None] * scale), axis=(1, 2))
    force = jnp.max(jnp.abs(gradient * scale), axis=1)
    reach = (jnp.max(jnp.abs(points)) + jnp.maximum(gaps.typical, 1)) / gaps.typical
    noise = 64 * jnp.finfo(points.dtype).eps * reach
    # Overlapping atoms are so stiff that any force would pass, unless their own gap is the length.
    is_spatial = isinstance(system.x, RigidBody) or points.shape[1] > 1
    room = jnp.minimum(gaps.distance, gaps.distance[gaps.neighbour]) / gaps.typical
    room = jnp.where((room > 0) & (room < 0.05) & is_spatial, room, 1)
    floor = jnp.finfo(points.dtype).eps * stiffness.max()
    excess = force - (tolerance * room + noise) * stiffness - floor
    moving, pair = jnp.any(excess > 0), closest_pair(gaps)
    worst = jnp.argmax(jnp.where(excess > 0, force, 0))
    faults = [
        Fault(
            moving & (room[worst] < 1),
            "this is not a stationary point: atoms {} and {} overlap (they are {:.3g} apart). Move "
            "them apart, and call minimize first.",
            pair,
        ),
        Fault(
            moving,
            "this is not a stationary point, so it has no normal modes: particle {} feels a force "
            "or torque of {:.3g}. Call minimize first, with the same energy, or raise tol.",
            (worst, jnp.max(jnp.abs(gradient[worst]))),
        ),
    ]
    return force.max() / jnp.where(stiffness.max() > 0, stiffness.max(), 1), faults


def _driven(weights: Weighting, blocks: jax.Array, scale: jax.Array) -> jax.Array:
    """Which particles have a stiffness about an axis without inertia."""
    axes = weights.inverse @ weights.massless
    size = jnp.max(jnp.abs(axes / scale[:, None]), axis=(1, 2))
    about = jnp.max(jnp.abs(axes.mT @ blocks @ axes), axis=(1, 2))
    return about > 1e-3 * size**2 * jnp.max(jnp.abs(blocks * scale[:, None] * scale), axis=(1, 2))


def _existing(weights: Weighting, steps: jax.Array) -> jax.Array:
    weighted = weights.root @ steps
    return weighted - weights.massless @ weighted


def count_missing(
    potential: Potential, system: System, weights: Weighting, length: jax.Array
) -> tuple[Symmetry, jax.Array, jax.Array]:
    """The symmetry, and the numbers of free motions and of rotations without inertia."""
    weights = jax.lax.stop_gradient(weights)
    visible = lambda steps: weights.inverse @ _existing(weights, steps)
    symmetry = find_symmetry(potential, system.x, length, visible)
    massless = jnp.round(jnp.trace(weights.massless, axis1=1, axis2=2)).astype(int).sum()
    return symmetry, symmetry.is_free.sum(), massless


@jax.jit
def analyse(
    potential: Potential, tolerance: jax.Array, system: System
) -> tuple[Harmonic, list[Fault]]:
    x, gaps, weights = system.x, spacing(system.x), weighting(system)
    (energy, gradient), hessian = potential.value_and_gradient(x), potential.hessian(x)
    symmetry, n_zero, n_massless = count_missing(potential, system, weights, gaps.typical)
    steps = _existing(weights, generators(x, symmetry.pivot)).reshape(gradient.size, -1)
    free, held = steps @ symmetry.free, steps @ symmetry.held

    frozen = jax.lax.stop_gradient((system, weights, gradient, hessian.data))
    system, fixed, gradient, entries = frozen
    blocks = _own_blocks(BCOO((entries, hessian.indices), shape=hessian.shape), *gradient.shape)
    residual, unsteady = _stationarity(system, gaps, gradient, blocks, tolerance)
    stiffness = (
        jnp.abs(jnp.diagonal(fixed.inverse.mT @ blocks @ fixed.inverse, 0, 1, 2)).sum(1).max()
    )
    faults = [
        mass_fault(system),
        *singularities(system.x, gaps, (jax.lax.stop_gradient(energy), gradient, entries)),
        *unsteady,
        massless_fault(_driven(fixed, blocks, units(x, gaps.typical))),
    ]
    stiffness = jnp.where(stiffness > 0, stiffness, 1)
    counts = n_zero, n_massless, residual
    return Harmonic(
        energy, hessian.data, hessian.indices, weights, stiffness, free, held, *counts
    ), faults


def per_particle(blocks: jax.Array, columns: jax.Array) -> jax.Array:
    """A block-diagonal matrix times `(coordinates, m)` columns."""
    return (blocks @ columns.reshape(*blocks.shape[:2], -1)).reshape(columns.shape)


def orthonormal(columns: jax.Array) -> jax.Array:
    """Gram-Schmidt, which leaves columns of zeros as they are."""
    sizes = jax.lax.stop_gradient(jnp.linalg.norm(columns, axis=0))
    columns = columns / jnp.where(sizes > 0, sizes, 1)
    gram = columns.T @ columns + jnp.diag(sizes == 0).astype(columns.dtype)
    return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(gram), columns.T, lower=True).T


def vibrational(model: Harmonic) -> tuple[jax.Array, jax.Array]:
    """The dense weighted Hessian on the vibrations, and the projector on all that is left out."""
    inverse, size = model.weights.inverse.mT, len(model.free)
    matrix = per_particle(inverse, per_particle(inverse, model.hessian.todense()).T)
    matrix = (matrix + matrix.T) / 2
    # Which motions are free can change with a parameter, as an axis does with a field. They stay
    # uncoupled from the held ones, and imposing that gives them their derivative.
    coupling = model.held.T @ matrix
    gram = coupling @ model.held
    w, v = jnp.linalg.eigh(jax.lax.stop_gradient(gram))
    scale = jax.lax.stop_gradient(model.stiffness * jnp.max(jnp.sum(model.held**2, axis=0)))
    stiff = jnp.abs(w) > 100 * jnp.finfo(w.dtype).eps * scale
    basis = v * stiff
    gram = basis.T @ gram @ basis + jnp.diag(~stiff).astype(w.dtype)
    tilt = basis @ jnp.linalg.solve(gram, basis.T @ coupling @ model.free)
    free = orthonormal(model.free - model.held @ tilt)

    def remove(a: jax.Array) -> jax.Array:
        return a - free @ (free.T @ a) - per_particle(model.weights.massless, a)

    eye = jnp.eye(size, dtype=matrix.dtype)
    return remove(remove(matrix).T), eye - remove(eye)


def ceiling(matrix: jax.Array) -> jax.Array:
    """A number clear above every eigenvalue, but not by so much as to cost accuracy."""
    bound = jnp.max(jnp.abs(jax.lax.stop_gradient(matrix)).sum(axis=1))
    return jnp.where(bound > 0, 1.1 * bound, 1)
