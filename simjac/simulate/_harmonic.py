"""The harmonic model at a stationary point, which modes and free energies share."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCOO

from simjac._common.refusal import Fault
from simjac._common.units import magnitude, scaled
from simjac.simulate._arguments import System
from simjac.simulate._chart import step_shape, units
from simjac.simulate._host import converse, hessian_entries
from simjac.simulate._inertia import Weighting, mass_fault, reduced, weighting
from simjac.simulate._potential import Potential, rescaled
from simjac.simulate._survey import SURVEY, Survey
from simjac.simulate._symmetry import generators

DENSE_LIMIT = 8000  # coordinates; beyond it the few n × n matrices need many gigabytes


class Harmonic(NamedTuple):
    """In units that make masses, shapes and stiffnesses near one.

    `free` and `held` are rigid motions in mass-weighted coordinates, padded with zeros.
    """

    entries: jax.Array  # of the sparse Hessian
    indices: jax.Array
    weights: Weighting
    stiffness: jax.Array  # the largest trace of a particle's own weighted block
    free: jax.Array  # (coordinates, motions)
    held: jax.Array
    n_zero: jax.Array
    n_massless: jax.Array  # turns without inertia, and fixed coordinates
    residual: jax.Array  # the distance to the stationary point, in spacings
    frequency_unit: jax.Array  # the exponent of 2
    displacement_units: jax.Array  # likewise, for each coordinate of a mode
    fixed: jax.Array | None  # (n, width); these rows and columns of the Hessian are zero

    @property
    def hessian(self) -> BCOO:
        return BCOO((self.entries, self.indices), shape=(len(self.free),) * 2)

    @property
    def may_have_massless(self) -> bool:
        """Whether `weights.massless` can be other than zero."""
        return self.fixed is not None or self.weights.root.shape[-1] == 6


def require_dense(caller: str, system: System, remedy: str) -> None:
    size = math.prod(step_shape(system.x))
    if size > DENSE_LIMIT:
        raise ValueError(
            f"{caller} needs every mode, and handles at most {DENSE_LIMIT} coordinates, but found "
            f"{size}. {remedy}"
        )


def own_blocks(hessian: BCOO, n: int, width: int) -> jax.Array:
    particle, axis = jnp.divmod(hessian.indices, width)
    own = jnp.where(particle[:, 0] == particle[:, 1], hessian.data, 0)
    blocks = jnp.zeros((n, width, width), own.dtype)
    return blocks.at[particle[:, 0], axis[:, 0], axis[:, 1]].add(own, mode="drop")


class Masses(NamedTuple):
    weights: Weighting
    visible: jax.Array  # blocks that remove from a step what is fixed or has no inertia
    n_massless: jax.Array
    length_unit: jax.Array
    mass_unit: jax.Array


@jax.jit
def weigh(system: System) -> tuple[Masses, Fault]:
    particles, length, mass = reduced(system)
    weights = weighting(particles)
    root, inverse, massless = jax.lax.stop_gradient(weights)
    n_massless = jnp.round(jnp.trace(massless, axis1=1, axis2=2)).astype(int).sum()
    visible = jnp.nan_to_num(jnp.eye(root.shape[1], dtype=root.dtype) - inverse @ massless @ root)
    return Masses(weights, visible, n_massless, length, mass), mass_fault(system)


@jax.jit
def _model(x: Any, fixed: Any, entries: Any, masses: Masses, found: Survey) -> Harmonic:
    weights, symmetry, (n, width) = masses.weights, found.symmetry, step_shape(x)
    steps = generators(x, symmetry.pivot)
    steps = steps * units(x, scaled(symmetry.pivot.length, -masses.length_unit))[:, None]
    steps = weights.root @ (steps / magnitude(steps))
    steps = (steps - weights.massless @ steps).reshape(n * width, -1)

    lengths = jnp.tile(jnp.where(jnp.arange(width) < 3, masses.length_unit, 0), n)
    factors = scaled(jnp.ones(n * width, steps.dtype), lengths - found.energy_unit // 2)
    factors = factors if fixed is None else jnp.where(fixed.ravel(), 0, factors)
    hessian = rescaled(entries[0], entries[1], factors, factors)
    inverse, frozen = jax.lax.stop_gradient((weights.inverse, hessian))
    blocks = inverse.mT @ own_blocks(frozen, n, width) @ inverse
    stiffness = jnp.abs(jnp.diagonal(blocks, 0, 1, 2)).sum(1).max()
    inertia_unit = masses.mass_unit + 2 * masses.length_unit
    return Harmonic(
        hessian.data,
        hessian.indices,
        weights,
        jnp.where(stiffness > 0, stiffness, 1),
        steps @ symmetry.free,
        steps @ symmetry.held,
        symmetry.n_free,
        masses.n_massless,
        found.residual,
        (found.energy_unit - inertia_unit) // 2,
        lengths - inertia_unit // 2,
        fixed,
    )


def analyse(potential: Potential, tolerance: Any, system: System) -> tuple[Any, list[Fault], Any]:
    """The model and the potential with current lists, then what `Energy.run` needs."""
    masses, bad_mass = weigh(system)
    x, operands = system.x, (masses.visible, masses.length_unit, tolerance)
    found, faults, potential, errors = converse(SURVEY, potential, x, *operands, fixed=system.fixed)
    model = _model(x, system.fixed, hessian_entries(potential, x), masses, found)
    return (model, potential.lists), [bad_mass, *faults, _lopsided(system, model)], errors


@jax.jit
def _lopsided(system: System, model: Harmonic) -> Fault:
    each = jax.lax.stop_gradient(system.whole_masses)
    is_lost = jnp.sqrt(each.min()) < 100 * jnp.finfo(each.dtype).eps * jnp.sqrt(each.max())
    message = (
        "the masses range from {:.3g} to {:.3g}, so that rounding hides the free motions of the "
        "whole. To hold a particle still, pass fixed=."
    )
    return Fault(is_lost & (model.n_zero > 0), message, (each.min(), each.max()))


def per_particle(blocks: jax.Array, columns: jax.Array) -> jax.Array:
    """A block-diagonal matrix times `(coordinates, m)` columns."""
    return (blocks @ columns.reshape(*blocks.shape[:2], -1)).reshape(columns.shape)


def orthonormal(columns: jax.Array) -> jax.Array:
    """A basis of the same span, in which columns of zeros stay as they are."""
    sizes = jax.lax.stop_gradient(jnp.linalg.norm(columns, axis=0))
    columns = columns / jnp.where(sizes > 0, sizes, 1)
    # By reflections, since beside a very heavy atom the rigid motions are nearly parallel.
    padded = jnp.vstack([columns, jnp.diag(sizes == 0).astype(columns.dtype)])
    return jnp.where(sizes > 0, jnp.linalg.qr(padded)[0][: len(columns)], 0)


def free_motions(model: Harmonic, coupling: jax.Array) -> jax.Array:
    """An orthonormal basis of them. `coupling` is the held ones times the weighted Hessian."""
    # Which motions are free can change with a parameter, as an axis does with a field. They stay
    # uncoupled from the held ones, and imposing that gives them their derivative.
    gram = coupling @ model.held
    w, v = jnp.linalg.eigh(jax.lax.stop_gradient(gram))
    scale = jax.lax.stop_gradient(model.stiffness * jnp.max(jnp.sum(model.held**2, axis=0)))
    stiff = jnp.abs(w) > 100 * jnp.finfo(w.dtype).eps * scale
    basis = v * stiff
    gram = basis.T @ gram @ basis + jnp.diag(~stiff).astype(w.dtype)
    tilt = basis @ jnp.linalg.solve(gram, basis.T @ coupling @ model.free)
    return orthonormal(model.free - model.held @ tilt)


def vibrational(model: Harmonic) -> tuple[jax.Array, jax.Array]:
    """The dense weighted Hessian on the vibrations, and the projector on all that is left out."""
    inverse, size = model.weights.inverse.mT, len(model.free)
    matrix = per_particle(inverse, per_particle(inverse, model.hessian.todense()).T)
    matrix = (matrix + matrix.T) / 2
    free = free_motions(model, model.held.T @ matrix)

    def remove(a: jax.Array) -> jax.Array:
        return a - free @ (free.T @ a) - per_particle(model.weights.massless, a)

    eye = jnp.eye(size, dtype=matrix.dtype)
    return remove(remove(matrix).T), eye - remove(eye)


def ceiling(matrix: jax.Array) -> jax.Array:
    """A number clear above every eigenvalue, but not by so much as to cost accuracy."""
    bound = jnp.max(jnp.abs(jax.lax.stop_gradient(matrix)).sum(axis=1))
    return jnp.where(bound > 0, 1.1 * bound, 1)
