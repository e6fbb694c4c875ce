"""Rigid motions of a whole configuration, and which of them leave an energy unchanged."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from simjac import quaternion
from simjac.rigid import RigidBody
from simjac.simulate._chart import Configuration, move, offset, positions, units, zero_step
from simjac.simulate._potential import Potential

# Of three translations and three rotations, those that exist in each dimension.
MOTIONS = {1: [0], 2: [0, 1, 5], 3: [0, 1, 2, 3, 4, 5]}
_PROBES = 12
_PROBE_SIZE = 0.01  # in spacings or radians
_LINEAR_BELOW = 1e-3  # rms distance from an axis, in spacings


class Pivot(NamedTuple):
    """Rotations are about `centre`, and scaled to move a point at distance `size` by one."""

    centre: jax.Array
    size: jax.Array


def pivot_of(x: Configuration, length: jax.Array) -> Pivot:
    points = jax.lax.stop_gradient(positions(x))
    centre = points.mean(axis=0)
    return Pivot(centre, jnp.maximum(jnp.sqrt(jnp.sum((points - centre) ** 2, 1).mean()), length))


def _arms(x: Configuration, pivot: Pivot) -> jax.Array:
    arms = positions(x) - pivot.centre
    return jnp.pad(arms, ((0, 0), (0, 3 - arms.shape[1])))


def generators(x: Configuration, pivot: Pivot) -> jax.Array:
    """The step `(n, width, motions)` that each rigid motion makes."""
    n, d = positions(x).shape
    eye = jnp.broadcast_to(jnp.eye(3, dtype=pivot.size.dtype), (n, 3, 3))
    swing = jnp.cross(eye, _arms(x, pivot)[:, :, None], axis=1)
    steps = jnp.concatenate([eye, swing / pivot.size], axis=2)
    if isinstance(x, RigidBody):
        return jnp.concatenate([steps, jnp.concatenate([0 * eye, eye / pivot.size], 2)], axis=1)
    return steps[:, :d, np.array(MOTIONS[d])]


def _carry(x: Configuration, pivot: Pivot, amounts: jax.Array) -> Configuration:
    """Follows a combination of the generators exactly, along its screw."""
    d = positions(x).shape[1]
    twist = jnp.zeros(6, amounts.dtype).at[np.array(MOTIONS[d])].set(amounts)
    turn = twist[3:] / pivot.size
    angle = jnp.linalg.norm(turn)
    velocity = twist[:3] + jnp.cross(turn, _arms(x, pivot))
    bend = jnp.cross(turn, velocity)
    first = jnp.sinc(angle / (2 * np.pi)) ** 2 / 2
    second = jnp.where(angle < 1e-3, 1 / 6, (1 - jnp.sinc(angle / np.pi)) / angle**2)
    moved = positions(x) + (velocity + first * bend + second * jnp.cross(turn, bend))[:, :d]
    if isinstance(x, RigidBody):
        return RigidBody(moved, quaternion.multiply(quaternion.exp(turn), x.orientation))
    return moved


def glide(x: Configuration, step: jax.Array, length: jax.Array) -> Configuration:
    """Like `move`, but the overall rotation in a step follows its arc, and stretches no bond.

    A cluster in a weak field could otherwise only creep round its curved valley.
    """
    pivot, scale = pivot_of(x, length), units(x, length)
    steps = generators(x, pivot)
    columns = (steps / scale[:, None]).reshape(step.size, -1)
    amounts = jnp.linalg.lstsq(columns, (step / scale).ravel(), rcond=_LINEAR_BELOW)[0]
    amounts = jnp.where(jnp.linalg.norm(amounts) < pivot.size, amounts, 0)
    return _carry(move(x, step - steps @ amounts), pivot, amounts)


class Symmetry(NamedTuple):
    """Combinations of generators in columns, padded with zeros to keep their shape static."""

    pivot: Pivot
    free: jax.Array  # those that cost no energy; their steps are orthonormal in `units`
    held: jax.Array  # those that do
    is_certain: jax.Array  # false if the energy is not finite round x; then nothing is free

    @property
    def is_free(self) -> jax.Array:
        return jnp.any(self.free != 0, axis=0)

    def motions(self, x: Configuration) -> jax.Array:
        return generators(x, self.pivot) @ self.free


def _slopes(potential: Potential, x: Configuration, pivot: Pivot, length: jax.Array) -> jax.Array:
    """The slope of the energy along each generator, relative to the forces, at points near x."""
    rng, scale, zero = np.random.default_rng(0), units(x, length), zero_step(x)
    steps = generators(x, pivot)
    jitters = rng.uniform(-1, 1, (_PROBES, *zero.shape)).astype(zero.dtype)
    drifts = rng.uniform(-1, 1, (_PROBES, steps.shape[-1])).astype(zero.dtype)

    def probe(random: tuple[jax.Array, jax.Array]) -> jax.Array:
        y = move(x, _PROBE_SIZE * (random[0] * scale + length * steps @ random[1]))
        gradient = potential.value_and_gradient(y)[1]
        largest = jnp.max(jnp.abs(gradient * scale))
        gradient = gradient / jnp.where(largest == 0, 1, largest)
        slopes = length * jnp.einsum("nw,nwm->m", gradient, generators(y, pivot))
        return slopes / jnp.maximum(jnp.linalg.norm(gradient * scale), 1)

    return jax.lax.map(probe, (jitters, drifts))


def find_symmetry(
    potential: Potential,
    x: Configuration,
    length: jax.Array,
    visible: Callable[[jax.Array], jax.Array] = lambda steps: steps,
) -> Symmetry:
    """The rigid motions along which the energy is constant to rounding, all round x.

    That tells a symmetry from a soft mode, which no threshold on eigenvalues can. Motions that
    move nothing (a line about its axis) are left out, after `visible` has removed what does not
    count as moving. Nothing here is differentiable.
    """
    potential, x = jax.lax.stop_gradient((potential, x))
    pivot, points = pivot_of(x, length), positions(x)
    slopes = _slopes(potential, x, pivot, length)
    usable = jnp.isfinite(slopes).all(axis=1)
    _, sizes, directions = jnp.linalg.svd(jnp.where(usable[:, None], slopes, 0), False)
    noise = jnp.finfo(points.dtype).eps * (256 + 16 * jnp.max(jnp.abs(points)) / length)
    is_certain = usable.sum() >= len(sizes)
    flat = (sizes <= noise) & is_certain

    steps = visible(generators(x, pivot) @ (directions.T * flat)) / units(x, length)[:, None]
    columns = jnp.pad(steps.reshape(-1, len(sizes)), ((0, len(sizes)), (0, 0)))
    _, norms, mixing = jnp.linalg.svd(jax.lax.stop_gradient(columns), False)
    moves = norms * pivot.size > _LINEAR_BELOW * np.sqrt(len(points))
    free = (directions.T * flat) @ (mixing.T * jnp.where(moves, 1 / norms, 0))
    return Symmetry(pivot, free, directions.T * ~flat, is_certain)


def misalignment(
    x: Configuration, target: Configuration, symmetry: Symmetry, length: jax.Array
) -> jax.Array:
    """The slope, along each free motion, of half the squared distance from x to `target`."""
    return jnp.einsum("nw,nwm->m", offset(x, target) / units(x, length) ** 2, symmetry.motions(x))


def align(
    x: Configuration, target: Configuration, symmetry: Symmetry, length: jax.Array
) -> Configuration:
    """Carries x along its free motions to where it is nearest `target`, by Newton's method."""
    pivot, eps = symmetry.pivot, jnp.finfo(length.dtype).eps

    def improve(
        state: tuple[Configuration, jax.Array, int],
    ) -> tuple[Configuration, jax.Array, int]:
        y, _, iteration = state

        def slope(amounts: jax.Array) -> jax.Array:
            return misalignment(move(y, symmetry.motions(y) @ amounts), target, symmetry, length)

        zero = jnp.zeros(len(symmetry.free), length.dtype)
        w, v = jnp.linalg.eigh(jax.jacfwd(slope)(zero))
        step = v @ jnp.where(jnp.abs(w) > _LINEAR_BELOW, (slope(zero) @ v) / jnp.abs(w), 0)
        amounts = -symmetry.free @ step
        size = jnp.linalg.norm(amounts) / pivot.size
        return _carry(y, pivot, amounts / jnp.maximum(2 * size, 1)), size, iteration + 1

    start = x, jnp.ones_like(length), 0
    return jax.lax.while_loop(lambda s: (s[1] > eps**0.75) & (s[2] < 50), improve, start)[0]
