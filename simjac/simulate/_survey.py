"""What modes and free energies must know of a point, found on the host: that it is at rest, that
its Hessian can be trusted, and which rigid motions are free."""

from typing import Any, NamedTuple

import jax
import numpy as np

from simjac._common.units import exponent
from simjac.simulate._chart import Configuration, all_finite, positions
from simjac.simulate._consistency import disagreement
from simjac.simulate._faults import Failure, Refusal
from simjac.simulate._host import Asking, Point, Routine, hessian_at, sample
from simjac.simulate._lengths import Lengths, is_faint, measure, overlap, singularity
from simjac.simulate._solves import Curvature, largest_in_particle
from simjac.simulate._symmetry import Symmetry, find_symmetry, symmetry_shapes


class Survey(NamedTuple):
    symmetry: Symmetry
    residual: Any  # the distance to the stationary point, in units of the lengths
    energy_unit: Any  # the exponent of 2 that makes the Hessian near one, for shifts in their unit


def in_lengths(blocks: np.ndarray, length: float, length_unit: Any) -> np.ndarray:
    """Blocks that act on steps with shifts in units of 2^length_unit, for shifts in `length`."""
    scale = np.where(np.arange(blocks.shape[1]) < 3, np.ldexp(length, -length_unit), 1)
    return blocks * scale / scale[:, None]


def _distances(point: Point, curvature: Curvature, lengths: Lengths) -> np.ndarray:
    """How far each particle is from rest, by its own stiffness, beyond what rounding explains."""
    noise = largest_in_particle(curvature.bound(16 * lengths.blur))
    force = np.max((np.abs(point.gradient) - noise) * lengths.scale, axis=1)
    stiffness = np.max(curvature.shared * lengths.scale**2, axis=1)
    force = force - point.eps * stiffness.max()
    return np.where(force > 0, force / stiffness, 0)


def _moving(point: Point, curvature: Curvature, distances: np.ndarray, tolerance: float) -> Refusal:
    forces = np.abs(point.gradient).max(axis=1)
    worst = int(np.argmax(np.where(distances > tolerance, forces, -1)))
    if (crowding := overlap(point.x)) is not None and worst in crowding.details[:2]:
        return crowding
    if is_faint(point, curvature):
        return Refusal(Failure.FAINT)
    return Refusal(Failure.MOVING, worst, forces[worst])


def _driven(curvature: Curvature, scale: np.ndarray, visible: np.ndarray) -> np.ndarray:
    """Which particles have a stiffness about an axis without inertia."""
    n, width = scale.shape
    index = np.arange(n * width).reshape(n, width)
    rows, columns = np.broadcast_arrays(index[:, :, None], index[:, None, :])
    blocks = curvature.matrix[rows.ravel(), columns.ravel()].reshape(rows.shape)
    blocks, axes = blocks * scale[:, :, None] * scale[:, None], np.eye(width) - visible
    largest = lambda a: np.abs(a).max(axis=(1, 2))
    about = largest(axes.mT @ blocks @ axes)
    return np.flatnonzero(
        (about > 1e-3 * largest(axes) ** 2 * largest(blocks)) & (largest(axes) > 0.01)
    )


def _survey(x: Configuration, visible: Any, length_unit: Any, tolerance: Any) -> Asking[Survey]:
    point = yield from sample(x, x)
    if not (point.is_finite and all_finite(x)):
        raise singularity(x)
    curvature = Curvature((yield from hessian_at(point)), point.gradient.shape, point.fixed)
    if not curvature.is_finite:
        raise singularity(x)
    lengths = yield from measure(point, curvature)
    distances = _distances(point, curvature, lengths)
    # A wrong Hessian is the more telling cause, and may be why the point is not quite at rest.
    if lengths.is_resolved and distances.max() <= max(tolerance, 0.01):
        if (suspect := (yield from disagreement(point, curvature, lengths))) is not None:
            raise Refusal(Failure.DISAGREES, suspect)
    if distances.max() > tolerance:
        raise _moving(point, curvature, distances, tolerance)
    if not lengths.is_resolved:
        raise overlap(x) or Refusal(Failure.UNRESOLVED, lengths.blur[:, 0].max())

    length = lengths.least
    visible = in_lengths(visible, length, length_unit)
    if visible.shape[1] > 3 and len(driven := _driven(curvature, lengths.scale, visible)):
        raise Refusal(Failure.MASSLESS, driven[0])
    symmetry = yield from find_symmetry(point, curvature, lengths, length, visible)
    if symmetry is None or not (yield from sample(x, x)).is_finite:
        raise Refusal(Failure.NOT_FINITE)

    stiffness = np.max(curvature.shared * lengths.scale**2) or 1
    units = np.where(np.arange(visible.shape[1]) < 3, np.ldexp(1.0, length_unit), 1)
    unit = exponent(np.max(curvature.shared * units**2), float)
    return Survey(symmetry, np.max(np.abs(point.gradient) * lengths.scale) / stiffness, unit)


def _shapes(x: Configuration) -> Survey:
    number = lambda dtype: jax.ShapeDtypeStruct((), dtype)
    return Survey(symmetry_shapes(x), number(positions(x).dtype), number(np.int32))


SURVEY = Routine(_survey, _shapes)
