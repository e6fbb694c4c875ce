"""The minimum of the enthalpy, by `minimize` over steps and a strain from the start."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac import _periodic, quaternion
from simjac._common.operands import known
from simjac._common.refusal import Fault, enforce, nan_where
from simjac._common.units import cast, concrete, magnitude
from simjac._periodic import all_known, volume
from simjac.crystal._elastic import VOIGT
from simjac.crystal._model import Crystal, Model, Problem
from simjac.rigid import RigidBody
from simjac.simulate import ConvergenceError, minimize
from simjac.simulate._chart import positions, step_shape, with_positions
from simjac.simulate._energy import entry_point
from simjac.simulate._faults import UndefinedEnergyError

_SKIN = 1.3  # the radius, in cutoffs, of a list that cannot change during a search
_MOST_GROWTHS, _MOST_ROUNDS = 2, 12
_MOST_STRAIN = 8.0  # a search that gets this far has torn the crystal apart


@partial(jax.jit, static_argnums=0)
def _origin(fixed_cell: bool, start: Crystal) -> tuple[jax.Array, jax.Array]:
    """The unit of a step, and the coordinates of the start.

    Those are not zeros, so that they are rounded about as coarsely as the positions are.
    """
    n, width = step_shape(start.x)
    offset = jnp.ceil(1 + magnitude(positions(start.x)) / start.length)
    steps = jnp.tile(jnp.where(jnp.arange(width) < 3, offset, 1), n)
    return start.length, jnp.append(steps, jnp.ones(0 if fixed_cell else 6, steps.dtype))


def _placed(start: Crystal, length: jax.Array, change: jax.Array) -> Crystal:
    n, width = step_shape(start.x)
    step, strain = change[: n * width].reshape(n, width), change[n * width :]
    x = positions(start.x) + length * step[:, :3]
    if width == 6:  # modified Rodrigues parameters, which reach every orientation
        s = step[:, 3:] / 4
        square = jnp.sum(s * s, axis=1, keepdims=True)
        turn = jnp.concatenate([1 - square, 2 * s], axis=1) / (1 + square)
        x = RigidBody(x, quaternion.multiply(turn, start.x.orientation))
    moved = Crystal(x, start.cell)
    if not strain.size:
        return moved
    return moved.strained(strain[VOIGT.argmax(axis=0)] * VOIGT.max(axis=0).astype(strain.dtype))


def _energy(model: Model, crystal: Crystal, on_failure: Any = "ignore") -> jax.Array:
    """With a fresh list. One that overflows gives NaN, from which a search steps back."""
    if not model.pairs:
        return model(crystal)
    x, (j, _, cutoff) = positions(crystal.x), model.pairs
    pairs, failed = _periodic.listed(x, crystal.cell, cutoff, len(j) // len(x), on_failure)
    return nan_where(failed, model.with_pairs(pairs)(crystal))


def _enthalpy(
    z: jax.Array, model: Model, start: Crystal, length: Any, origin: Any, pressure: Any
) -> jax.Array:
    crystal = _placed(start, length, z - origin)
    work = pressure * length * length * length * volume(crystal.cell / length)
    strain = (z - origin)[math.prod(step_shape(start.x)) :]
    return nan_where(jnp.any(jnp.abs(strain) > _MOST_STRAIN), _energy(model, crystal) + work)


@jax.jit
def _finish(model: Model, start: Crystal, length: Any, origin: Any, z: jax.Array) -> Crystal:
    """If the energy ignores a shift of all the particles, takes out any that the search made."""
    (n, width), found = step_shape(start.x), _placed(start, length, z - origin)
    fixed, at = jax.lax.stop_gradient((model, found))
    probes = np.random.default_rng(0).uniform(-1, 1, (3, n, 3)).astype(z.dtype)
    probes[0], probes[1], probes[2] = 0, probes[1, :1] / 4, probes[2] / 100
    shifted = lambda d: at._replace(x=with_positions(at.x, positions(at.x) + length * d))
    here, there, rattled = jax.lax.map(lambda d: _energy(fixed, shifted(d)), probes)
    rounding = 256 * jnp.finfo(z.dtype).eps * (jnp.abs(here) + 1e3 * jnp.abs(rattled - here))
    drift = (z - origin)[: n * width].reshape(n, width).mean(axis=0)
    drift = jnp.where((jnp.abs(there - here) <= rounding) & (jnp.arange(width) < 3), drift, 0)
    return _placed(start, length, (z - origin).at[: n * width].add(-jnp.tile(drift, n)))


class _Search:
    def __init__(self, problem: Problem, pressure: Any, fixed_cell: bool, max_steps: int) -> None:
        self.problem, self.pressure, self.max_steps = problem, pressure, max_steps
        self.length, self.origin = _origin(fixed_cell, problem.crystal)
        self.z = self.origin

    def run(self, model: Model) -> Crystal:
        """Goes on from where the last run ended."""
        frame = model, self.problem.crystal, self.length, self.origin
        z = jax.lax.stop_gradient(self.z)
        # Integers among the params would be constants of the plan, and the search lists its own.
        blank = lambda a: (
            a if jnp.issubdtype(jnp.result_type(a), jnp.inexact) else np.zeros(a.shape, a.dtype)
        )
        bare = Model(model.program, model.values, model.params, tuple(map(blank, model.pairs)))
        self.z = minimize(_enthalpy, z, bare, *frame[1:], self.pressure, max_steps=self.max_steps)
        return _finish(*frame, self.z)

    def with_live_pairs(self, model: Model, capacity: int | None) -> Crystal:
        """A search that ends against the edge of its list's room is run again with more.

        With no capacity, any list is the energy's own.
        """
        problem, start, pairs = self.problem, self.problem.crystal, None
        for growths in range(1, _MOST_GROWTHS + 1) if problem.capacity is None else ():
            try:
                return self.run(model)
            except UndefinedEnergyError:
                problem.growths = growths
                if capacity is not None:
                    capacity, x = _periodic.enlarged(capacity), positions(start.x)
                    pairs, _ = _periodic.listed(x, start.cell, problem.cutoff, capacity)
                before, model = model.program, problem.model(start, pairs)
                if model.program == before:
                    raise
        return self.run(model)

    def with_frozen_pairs(self) -> Crystal:
        """For an energy that reads its pairs with NumPy, so that each new list is a new program."""
        problem, found = self.problem, self.problem.crystal
        for _ in range(_MOST_ROUNDS):
            origin = all_known(positions(found.x), found.cell)
            radius = _SKIN * np.asarray(known(problem.cutoff))
            assert origin is not None
            pairs, _ = _periodic.listed(origin[0], origin[1], radius, None)
            found = self.run(problem.model(problem.crystal, pairs))
            is_whole = _periodic.covers(
                origin, radius, positions(found.x), found.cell, problem.cutoff
            )
            if known(is_whole) is None or known(is_whole):
                break
        message = (
            "the particles left the range of their neighbour list, which cannot follow them since "
            "the energy reads it with NumPy. Use jax.numpy on neighbor.j and neighbor.shift."
        )
        failed = enforce("relax", [Fault(~is_whole, message, error=ConvergenceError)])
        return jax.tree.map(partial(nan_where, failed), found)


@entry_point
def relax(
    energy: Callable[..., jax.Array],
    x: Any,
    cell: Any,
    *params: Any,
    pressure: Any = 0.0,
    fixed_cell: bool = False,
    cutoff: Any = None,
    capacity: int | None = None,
    max_steps: int = 20_000,
) -> tuple[Any, jax.Array]:
    """`(x, cell)` at the local minimum of the enthalpy, the energy plus pressure times volume.

    The cell changes by a symmetric strain, so it does not turn, and the mean of the fractional
    coordinates is kept. The result is differentiable to any order, as that of `minimize` is, in
    `params`, the pressure, the start, and whatever the energy closes over.

    Args:
        pressure: positive to compress, in units of energy over volume.
        fixed_cell: move only the atoms or bodies.
        max_steps: the most steps to take.

    The other arguments are those of `stress`.

    Raises:
        ConvergenceError: no minimum was reached, as when tension tears the crystal apart. Under
            `jit` and `vmap` this is a warning instead, and the result is NaN.
    """
    problem = Problem("relax", energy, x, cell, params, cutoff, capacity)
    start, value = problem.crystal, concrete(pressure)
    if np.ndim(pressure) or (value is not None and not np.isfinite(value)):
        raise ValueError(f"relax needs the pressure as one finite number, but found {pressure}.")
    if np.ndim(fixed_cell):
        raise ValueError("relax holds the whole cell or none of it: fixed_cell is True or False.")
    search = _Search(problem, cast(pressure, start.cell.dtype), bool(fixed_cell), max_steps)
    pairs, failed, problem.growths = None, np.False_, 0
    if cutoff is not None:
        geometry = positions(start.x), start.cell, problem.cutoff
        capacity = capacity or _periodic.lasting_capacity(*geometry)
        capacity = capacity or problem.guessed_capacity(start)
        pairs, failed = _periodic.listed(*geometry, capacity)
    model = problem.model(start, pairs)
    try:
        if model.program.is_frozen:
            found = search.with_frozen_pairs()
        else:
            found = search.with_live_pairs(model, capacity)
    except (ValueError, ConvergenceError) as error:
        problem.explain(start, pairs)
        cause = str(error).removeprefix("minimize: ").removeprefix("relax: ")
        raise type(error)(
            f"relax: {cause} A crystal has no minimum if it collapses, or tension tears it apart."
        ) from None
    x, cell = jax.tree.map(partial(nan_where, failed), found)
    return problem.restore(x), cell
