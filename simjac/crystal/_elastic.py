"""The stress of a crystal, and its derivative by strain."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._common.refusal import Fault, nan_where
from simjac._engine.extend import value_and_grad
from simjac.crystal._curvature import gradient_and_rows
from simjac.crystal._model import Crystal, Model, Problem, motion_fault
from simjac.crystal._polar import has_charges
from simjac.simulate._chart import all_finite, step_shape, zero_step
from simjac.simulate._energy import entry_point

_MOST_COORDINATES = 12_000  # a dense solve of this size needs about 4 GB
_ROWS, _COLUMNS = np.array([0, 1, 2, 1, 0, 0]), np.array([0, 1, 2, 2, 2, 1])
# The strain of each unit of Voigt's six, whose shears are twice the tensor's.
VOIGT = np.zeros((6, 3, 3))
VOIGT[range(6), _ROWS, _COLUMNS] += 0.5
VOIGT[range(6), _COLUMNS, _ROWS] += 0.5


@jax.jit
def slopes(model: Model, crystal: Crystal) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The energy, its gradient by steps, the stress, and whether all of them are finite."""
    energy = lambda step, strain: model(
        crystal.moved(step, jnp.ones_like(strain[0, 0])).strained(strain)
    )
    zeros = zero_step(crystal.x), jnp.zeros_like(crystal.cell)
    value, (gradient, virial) = value_and_grad(energy, (0, 1))(*zeros)
    found = value, gradient, crystal.per_volume(virial + virial.T) / 2
    return *found, all_finite(found)


@entry_point
def stress(
    energy: Callable[..., jax.Array],
    x: Any,
    cell: Any,
    *params: Any,
    cutoff: Any = None,
    capacity: int | None = None,
) -> jax.Array:
    """The derivative of the energy by a symmetric strain, over the volume: `(3, 3)`, as in ASE.

    It is positive under tension. A strain moves a body's center, and never deforms or turns it.

    Args:
        energy: `energy(x, cell, *params)` is a scalar. It may close over parameters too.
        x: Cartesian positions `(n, 3)`, or a `RigidBody`.
        cell: `(3, 3)`, with a lattice vector in each row.
        cutoff: if given, the energy also gets `neighbor=`, the pairs within it, as from
            `neighbors`. The energy must vanish beyond it.
        capacity: the most neighbours of one particle. It is guessed where `jit` or `vmap` hides
            the geometry, and a warning gives the number if the guess was too small.
    """
    problem = Problem("stress", energy, x, cell, params, cutoff, capacity)
    crystal, (pairs, failed) = problem.crystal, problem.pairs()
    _, _, result, is_finite = slopes(problem.model(crystal, pairs), crystal)
    return nan_where(problem.enforce(crystal, pairs, failed, is_finite), result)


def _response(stiffness: jax.Array, loads: jax.Array) -> jax.Array:
    """loadsᵀ stiffness⁺ loads, for loads that do not push along the zero modes.

    A shift just above rounding makes the matrix regular, and refinement removes its effect.
    """
    eps, eye = jnp.finfo(loads.dtype).eps, jnp.eye(len(loads), dtype=loads.dtype)
    factors = jax.scipy.linalg.lu_factor(stiffness + 64 * eps * eye)
    moved = jax.scipy.linalg.lu_solve(factors, loads)
    moved += jax.scipy.linalg.lu_solve(factors, loads - stiffness @ moved)
    return moved.T @ (2 * loads - stiffness @ moved)


@partial(jax.jit, static_argnums=0)
def _constants(
    relaxed: bool, model: Model, crystal: Crystal, tol: Any
) -> tuple[jax.Array, jax.Array, list[Fault]]:
    (n, width), dtype, length = step_shape(crystal.x), crystal.cell.dtype, crystal.length

    def energy(z: jax.Array) -> jax.Array:
        moved = crystal.moved(z[9:].reshape(n, width), length) if relaxed else crystal
        return model(moved.strained(z[:9].reshape(3, 3)))

    size = 9 + relaxed * n * width
    gradient, matrix = gradient_and_rows(energy, jnp.zeros(size, dtype), size, has_charges(model))
    voigt, virial = VOIGT.astype(dtype), gradient[:9].reshape(3, 3)
    flat = voigt.reshape(6, 9)
    # The stress is measured in the strained crystal: a second strain acts on the first, and the
    # volume has changed.
    result = flat @ matrix[:9, :9] @ flat.T + jnp.einsum("bik,akj,ij->ab", voigt, voigt, virial)
    result -= jnp.outer(flat @ gradient[:9], jnp.trace(voigt, axis1=1, axis2=2))
    faults = []
    if relaxed:
        fixed = jnp.abs(jax.lax.stop_gradient(matrix))
        own = jnp.diagonal(fixed)[9:].reshape(n, width).max(axis=1)
        unit = jnp.where(fixed.max() > 0, jnp.maximum(own.max(), fixed[:9, :9].max() / n), 1)
        result -= unit * _response(matrix[9:, 9:] / unit, matrix[9:, :9] @ flat.T / unit)
        # One atom alone in its cell has no stiffness, and rounding is then relative to the cell's.
        own = jnp.maximum(own, 1e-3 * unit)
        faults.append(motion_fault(crystal, gradient[9:].reshape(n, width), own, tol))
    result = crystal.per_volume(result)
    return result, all_finite((gradient, result)), faults


@entry_point
def elastic_constants(
    energy: Callable[..., jax.Array],
    x: Any,
    cell: Any,
    *params: Any,
    relaxed: bool = True,
    cutoff: Any = None,
    capacity: int | None = None,
    tol: float = 1e-4,
) -> jax.Array:
    """The derivative of `stress` by strain: `(6, 6)`, in Voigt's order xx, yy, zz, yz, xz, xy.

    Under load these are the stress-strain coefficients, which set the speeds of sound and the
    limits of stability. They are symmetric if the stress is a pure pressure.

    Args:
        relaxed: let atoms shift, and bodies shift and turn, as the strain is applied. They must
            then be at rest, though the cell need not be.
        tol: how far from rest they may be, in mean spacings.

    The other arguments are those of `stress`.
    """
    problem = Problem("elastic_constants", energy, x, cell, params, cutoff, capacity)
    crystal = problem.crystal
    if relaxed and (size := np.prod(step_shape(crystal.x))) > _MOST_COORDINATES:
        raise ValueError(
            f"elastic_constants relaxes at most {_MOST_COORDINATES} coordinates, its memory limit, "
            f"but found {size}. Use a smaller cell, or relaxed=False."
        )
    pairs, failed = problem.pairs()
    result, is_finite, faults = _constants(
        bool(relaxed), problem.model(crystal, pairs), crystal, tol
    )
    return nan_where(problem.enforce(crystal, pairs, failed, is_finite, *faults), result)
