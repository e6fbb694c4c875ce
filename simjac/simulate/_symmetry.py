"""Rigid motions of a whole configuration, and which of them leave an energy unchanged."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.transform import Rotation

from simjac.rigid import RigidBody
from simjac.simulate._chart import (
    Configuration,
    move,
    namespace,
    positions,
    product,
    turn_from,
    units,
)
from simjac.simulate._faults import Failure, Refusal
from simjac.simulate._host import Asking, Point, sample
from simjac.simulate._lengths import Lengths
from simjac.simulate._solves import Curvature

# Of three translations and three rotations, those that exist in each dimension.
_MOTIONS = {1: [0], 2: [0, 1, 5], 3: [0, 1, 2, 3, 4, 5]}
_PROBES = 12
_PROBE_SIZE = 0.01  # in units of the lengths
_LINEAR_BELOW, _BENT_ABOVE = 1e-3, 0.1  # rms distance from an axis, likewise


class Pivot(NamedTuple):
    """Rotations are about `centre`. A motion of one moves a point at `size` by `length`."""

    centre: Any
    size: Any
    length: Any


def _radius(x: Configuration) -> float:
    points = positions(x).astype(float)
    return float(np.linalg.norm(points - points.mean(axis=0)) / np.sqrt(len(points)))


def pivot_of(x: Configuration, length: float) -> Pivot:
    centre = positions(x).mean(axis=0, dtype=float).astype(positions(x).dtype)
    return Pivot(centre.astype(float), max(_radius(x), length), length)


def _arms(x: Configuration, pivot: Pivot) -> Any:
    arms = (positions(x) - pivot.centre[None]) / pivot.size
    return namespace(arms).pad(arms, ((0, 0), (0, 3 - arms.shape[1])))


def generators(x: Configuration, pivot: Pivot) -> Any:
    """The step `(n, width, motions)` that each rigid motion makes, in lengths and radians."""
    (n, d), arms = positions(x).shape, _arms(x, pivot)
    xp = namespace(arms)
    eye = xp.broadcast_to(xp.eye(3, dtype=arms.dtype), (n, 3, 3))
    steps = xp.concatenate([eye, xp.cross(eye, arms[:, :, None], axis=1)], axis=2)
    if isinstance(x, RigidBody):
        turns = xp.concatenate([0 * eye, eye * (pivot.length / pivot.size)], axis=2)
        return xp.concatenate([steps, turns], axis=1)
    return steps[:, :d, np.array(_MOTIONS[d])]


def _carry(x: Configuration, pivot: Pivot, amounts: np.ndarray) -> Configuration:
    """Follows a combination of the generators exactly, along its screw."""
    d, twist = positions(x).shape[1], np.zeros(6)
    twist[_MOTIONS[d]] = amounts
    turn = twist[3:] * (pivot.length / pivot.size)
    angle = np.linalg.norm(turn)
    velocity = pivot.length * (twist[:3] + np.cross(twist[3:], _arms(x, pivot)))
    bend = np.cross(turn, velocity)
    first = np.sinc(angle / (2 * np.pi)) ** 2 / 2
    second = 1 / 6 if angle < 1e-3 else (1 - np.sinc(angle / np.pi)) / angle**2
    moved = positions(x) + (velocity + first * bend + second * np.cross(turn, bend))[:, :d]
    if isinstance(x, RigidBody):
        q = Rotation.from_rotvec(turn[None]).as_quat(scalar_first=True)
        return RigidBody(moved, product(q, x.orientation))
    return moved


def glide(x: Configuration, step: np.ndarray) -> Configuration:
    """Like `move`, but a step that is mostly an overall rotation follows its arc.

    A cluster in a weak field could otherwise only creep round its curved valley.
    """
    if not 0 < (radius := _radius(x)) < np.inf:
        return move(x, step)
    pivot, scale = pivot_of(x, radius), units(x, radius)
    columns, wanted = generators(x, pivot).reshape(step.size, -1), (step / scale).ravel()
    amounts = np.linalg.lstsq(columns, wanted, rcond=_LINEAR_BELOW)[0]
    rest = wanted - columns @ amounts
    if not (np.linalg.norm(amounts) < 1 and np.linalg.norm(rest) < np.linalg.norm(wanted) / 3):
        return move(x, step)
    return _carry(move(x, rest.reshape(step.shape) * scale), pivot, amounts)


class Symmetry(NamedTuple):
    """Combinations of generators in columns, padded with zeros to keep their shape static."""

    pivot: Pivot
    free: Any  # those that cost no energy; their steps are orthonormal
    held: Any  # those that do

    @property
    def n_free(self) -> Any:
        return (self.free != 0).any(axis=0).sum()

    def motions(self, x: Configuration) -> Any:
        return generators(x, self.pivot) @ self.free

    def following(self, x: Configuration, fixed: Any) -> "Symmetry":
        """The same, with the derivative of an axis that passes through fixed particles."""
        if fixed is None:
            return self
        steps = generators(x, self.pivot) * fixed[:, :, None]
        gram = jnp.einsum("nwa,nwb->ab", steps, steps)
        w, v = jnp.linalg.eigh(jax.lax.stop_gradient(self.held.T @ gram @ self.held))
        moves = w > 100 * jnp.finfo(w.dtype).eps * w[-1]
        basis = self.held @ v * moves[None]
        square = basis.T @ gram @ basis + jnp.diag(~moves).astype(w.dtype)
        tilt = basis @ jnp.linalg.solve(square, basis.T @ gram @ self.free)
        return self._replace(free=self.free - tilt)


def no_symmetry(x: Configuration, length: float) -> Symmetry:
    eye = np.eye(len(_MOTIONS[positions(x).shape[1]]))
    return Symmetry(pivot_of(x, length), 0 * eye, eye)


def symmetry_shapes(x: Configuration) -> Symmetry:
    d, array = positions(x).shape[1], lambda *shape: jax.ShapeDtypeStruct(shape, positions(x).dtype)
    square = array(len(_MOTIONS[d]), len(_MOTIONS[d]))
    return Symmetry(Pivot(array(d), array(), array()), square, square)


def _slopes(point: Point, lengths: Lengths, pivot: Pivot) -> Asking[np.ndarray]:
    """The slope of the energy along each generator, relative to the forces, at points near x.

    Each probe has a twin a few roundings away, so that their difference shows the noise.
    """
    rng, x, scale = np.random.default_rng(0), point.x, units(point.x, pivot.length)
    nudge = 4 * lengths.blur
    if isinstance(x, RigidBody):  # a turn must disturb the rounding of a body's sites too
        nudge = np.max(nudge / lengths.scale) * lengths.scale
    size = np.maximum(_PROBE_SIZE * lengths.scale, 100 * nudge)
    steps, slopes, forces, changes = generators(x, pivot) * scale[:, None], [], [], []
    for _ in range(_PROBES):
        jitter, twin = rng.uniform(-1, 1, (2, *size.shape))
        step = size * jitter + _PROBE_SIZE * steps @ rng.uniform(-1, 1, steps.shape[-1])
        for extra in (0, nudge * twin):
            there = yield from sample(move(x, step + extra), x)
            forces.append(np.abs(there.gradient).max())
            changes.append(abs(there.value - point.value))
            work = there.gradient * scale
            work = work / (np.abs(work).max() or 1)
            slope = np.einsum("nw,nwm->m", work, generators(there.x, pivot))
            slopes.append(slope / max(np.linalg.norm(work), 1))
    if np.max(forces) < point.faintest and np.median(changes) > 64 * point.eps * abs(point.value):
        raise Refusal(Failure.FAINT)
    return np.reshape(slopes, (_PROBES, 2, -1))


def _is_a_bend(curvature: Curvature, step: np.ndarray, axis: np.ndarray, scale: Any) -> bool:
    """Whether a rotation of a nearly straight line only swings round a bend that has not relaxed.

    It is then as stiff as straightening the line is, where a true rotation has no stiffness.
    """
    across = np.cross(axis / np.linalg.norm(axis), step.reshape(-1, 3)).reshape(step.shape)
    swing, straighten = (np.vdot(v * scale, curvature.times(v * scale)) for v in (step, across))
    is_alike = np.linalg.norm(across) > 0.9 * np.linalg.norm(step)
    return bool(is_alike and 0.5 * straighten < swing < 2 * straighten)


def find_symmetry(
    point: Point, curvature: Curvature, lengths: Lengths, length: float, visible: Any = None
) -> Asking[Symmetry | None]:
    """The rigid motions along which the energy is constant to rounding, all round the point.

    That tells a symmetry from a soft mode, which no threshold on eigenvalues can. Motions that
    move nothing (a line about its axis) are left out, after the blocks `visible` have removed
    what does not count as moving. None if the energy is not finite round the point.
    """
    pivot = pivot_of(point.x, length)
    slopes = yield from _slopes(point, lengths, pivot)
    slopes = slopes[np.isfinite(slopes).all(axis=(1, 2))]
    if len(slopes) < slopes.shape[2]:
        return None
    scatter = np.linalg.norm(slopes[:, 0] - slopes[:, 1], axis=0)
    least = 256 * point.eps + 16 * np.max(lengths.blur / lengths.scale)
    noise = np.minimum(np.maximum(4 * scatter, least), 0.05)
    rows = slopes[:, 0]
    if point.fixed is not None and point.fixed.any():  # a motion that moves these is not free
        rows = np.vstack([rows, generators(point.x, pivot)[point.fixed] / point.fixed.sum() ** 0.5])
    _, sizes, directions = np.linalg.svd(rows / noise, False)
    n_held = int(np.sum(sizes > 1))
    basis = np.linalg.qr((directions[::-1] / noise).T)[0]
    is_flat = np.arange(len(sizes)) < len(sizes) - n_held

    steps = generators(point.x, pivot) @ (basis * is_flat)
    columns = (steps if visible is None else visible @ steps).reshape(-1, len(sizes))
    _, norms, mixing = np.linalg.svd(np.pad(columns, ((0, len(sizes)), (0, 0))), False)
    distances = norms * pivot.size / (length * np.sqrt(len(steps)))
    moves = distances > _LINEAR_BELOW
    for k in np.flatnonzero(moves & (distances < _BENT_ABOVE) & (len(sizes) == 6)):
        step, axis = (columns @ mixing[k]).reshape(steps.shape[:2]), (basis @ mixing[k])[3:]
        moves[k] = not _is_a_bend(curvature, step, axis, units(point.x, length))
    free = (basis * is_flat) @ (mixing.T * np.where(moves, 1 / norms, 0))
    return Symmetry(pivot, free, basis * ~is_flat)


def symmetry_at(
    point: Point, curvature: Curvature, lengths: Lengths, length: float
) -> Asking[Symmetry]:
    """As `find_symmetry`, for a search, which can do without."""
    # Among columns in different units, moving only the weakest would pass for a free motion.
    is_table = curvature.is_list and lengths.scale.shape[1] > 1
    found = None if is_table else (yield from find_symmetry(point, curvature, lengths, length))
    return no_symmetry(point.x, length) if found is None else found


def length_for_alignment(start: Configuration, lengths: Lengths) -> float:
    """The shift that counts as much as a radian. It is smooth in the inputs, like the result."""
    length = lengths.least
    spacing = 2 * _radius(start) / np.cbrt(len(positions(start)))
    return spacing if isinstance(start, RigidBody) and spacing > 1e-3 * length else length


def misalignment(x: Configuration, start: Configuration, symmetry: Symmetry) -> Any:
    """The slope, along each free motion, of half the squared distance from x to `start`."""
    xp, length = namespace(x, start), symmetry.pivot.length
    offset = (positions(x) - positions(start)) / length
    if isinstance(x, RigidBody):
        # `length_for_alignment` again, in units of itself: one, but with its derivative.
        spread = (start.center - start.center.mean(axis=0, keepdims=True)) / length
        square = 4 * xp.sum(spread**2) / len(spread) ** (5 / 3)
        turn = turn_from(start, x)
        offset = offset / xp.where(square > 0.5, square, 1)
        offset = xp.concatenate([offset, 2 * turn[:, :1] * turn[:, 1:]], axis=1)
    # The motions at x differ from these by a turn of the offset itself, which is normal to it.
    return xp.einsum("nw,nwm->m", offset, symmetry.motions(start))


def align(x: Configuration, start: Configuration, symmetry: Symmetry) -> Configuration:
    """Carries x along its free motions to where it is nearest `start`, by Newton's method."""
    x, start = jax.tree.map(lambda a: a.astype(float), (x, start))
    pivot, free = symmetry.pivot, symmetry.free
    h, previous = 1e-4 * pivot.size / pivot.length, np.inf
    slope = lambda amounts: misalignment(_carry(x, pivot, amounts), start, symmetry)
    for _ in range(50 if free.any() else 0):
        jacobian = np.array([slope(h * f) - slope(-h * f) if f.any() else f for f in free.T]) / (
            2 * h
        )
        w, v = np.linalg.eigh((jacobian + jacobian.T) / 2)
        parts = misalignment(x, start, symmetry) @ v
        amounts = -free @ v @ np.where(np.abs(w) > _LINEAR_BELOW, parts / np.abs(w), 0)
        size = np.linalg.norm(amounts) * pivot.length / pivot.size
        x = _carry(x, pivot, amounts / max(2 * size, 1))
        if size < 1e-14 or 1e-8 > size > previous / 2:
            break
        previous = size
    return x
