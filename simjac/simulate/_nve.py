"""Dynamics: velocity Verlet, with a free rotor for the drift of each body."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from simjac import quaternion
from simjac._common.operands import over_batch, steep
from simjac._common.refusal import Fault, enforce, nan_where
from simjac._common.units import cast, exponent, magnitude, out_of_range, restored, scaled
from simjac.quaternion._arguments import require_batches
from simjac.rigid import RigidBody
from simjac.simulate._arguments import Layout, System, count, system
from simjac.simulate._chart import Configuration, all_finite, positions, with_positions
from simjac.simulate._energy import Energy, entry_point
from simjac.simulate._faults import encoded, failure_faults
from simjac.simulate._inertia import inertia_of, mass_fault, massless_fault, reduced
from simjac.simulate._lengths import singularity
from simjac.simulate._loop import repeat
from simjac.simulate._potential import Lists, Potential, jit_by_program
from simjac.simulate._rotor import free_turn, times
from simjac.simulate._stability import Extremes


class Trajectory(NamedTuple):
    """The start and every recorded step, along an axis that follows any batch axes."""

    time: jax.Array
    body: Any
    momentum: jax.Array
    angular_momentum: jax.Array | None
    potential: jax.Array
    kinetic: jax.Array

    @property
    def energy(self) -> jax.Array:
        return self.potential + self.kinetic


class Run(NamedTuple):
    """The result of `nve` or `nvt`: the final state, and the trajectory if one was recorded."""

    body: Any
    momentum: jax.Array
    angular_momentum: jax.Array | None
    trajectory: Trajectory | None


class _State(NamedTuple):
    """In units that make the masses, the shapes and the time step near one.

    Momenta and forces are `(n, width)`: for bodies linear, then about the centre of mass.
    """

    x: Configuration  # from the start, so that no step is lost; bodies by their centres of mass
    lists: Lists
    list_errors: jax.Array
    momenta: jax.Array
    potential: jax.Array  # in the user's unit
    forces: jax.Array
    too_fast: jax.Array  # whether any body has turned too far in one step
    taken: jax.Array  # the number of steps so far, which chooses the noise
    extremes: Extremes


class Bath(NamedTuple):
    """A Langevin thermostat."""

    kT: jax.Array
    friction: jax.Array  # (n,)
    key: jax.Array


class _Atoms:
    def __init__(self, particles: System) -> None:
        self.masses = particles.masses[:, None]

    def recentre(self, x: jax.Array, sign: int) -> jax.Array:
        return x

    def forces(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        return -gradient

    def drift(self, x: jax.Array, momenta: jax.Array, dt: jax.Array) -> tuple[Any, Any]:
        return x + dt * momenta / self.masses, False

    def kinetic(self, state: _State) -> jax.Array:
        return jnp.sum(state.momenta**2 / self.masses) / 2

    def thermal(self, x: jax.Array, normal: jax.Array) -> jax.Array:
        """Momenta drawn at kT = 1."""
        return jnp.sqrt(self.masses) * normal

    def with_inertia(self, x: jax.Array, momenta: jax.Array) -> jax.Array:
        return momenta

    def faults(self, first: _State, last: _State, duration: jax.Array) -> list[Fault]:
        return []


class _Bodies:
    def __init__(self, particles: System) -> None:
        self.inertia = inertia_of(particles)
        self.size = jnp.sqrt(jnp.trace(self.inertia.tensor, axis1=1, axis2=2) / self.inertia.mass)
        self.spread = jnp.linalg.cholesky(self.inertia.tensor)  # of thermal angular momenta

    def _in_body(self, x: RigidBody, vectors: jax.Array) -> jax.Array:
        return quaternion.apply(quaternion.conjugate(x.orientation), vectors)

    def recentre(self, x: RigidBody, sign: int) -> RigidBody:
        """Moves `center` to the centre of mass (+1), or back (-1)."""
        arm = quaternion.apply(x.orientation, self.inertia.centre)
        return RigidBody(x.center + sign * arm, x.orientation)

    def forces(self, x: RigidBody, gradient: jax.Array) -> jax.Array:
        force, arm = -gradient[:, :3], quaternion.apply(x.orientation, self.inertia.centre)
        return jnp.concatenate([force, -gradient[:, 3:] - jnp.cross(arm, force)], axis=1)

    def drift(self, x: RigidBody, momenta: jax.Array, dt: jax.Array) -> tuple[Any, Any]:
        impulse = jnp.where(
            self.inertia.is_point[:, None], 0, dt * self._in_body(x, momenta[:, 3:])
        )
        turn, too_fast = jax.vmap(free_turn)(self.inertia.tensor, impulse)
        q = quaternion.multiply(x.orientation, quaternion.exp(turn))
        q = q / jnp.sqrt(jnp.sum(q * q, axis=1, keepdims=True))
        shift = dt * momenta[:, :3] / self.inertia.mass[:, None]
        return RigidBody(x.center + shift, q), too_fast.any()

    def kinetic(self, state: _State) -> jax.Array:
        spin = self._in_body(state.x, state.momenta[:, 3:])
        spin = spin - times(self.inertia.massless, spin)
        turning = jnp.sum(spin * times(jnp.linalg.inv(self.inertia.tensor), spin))
        return (jnp.sum(state.momenta[:, :3] ** 2 / self.inertia.mass[:, None]) + turning) / 2

    def thermal(self, x: RigidBody, normal: jax.Array) -> jax.Array:
        spin = times(self.spread, normal[:, 3:])
        linear = jnp.sqrt(self.inertia.mass)[:, None] * normal[:, :3]
        return jnp.concatenate([linear, quaternion.apply(x.orientation, spin)], axis=1)

    def with_inertia(self, x: RigidBody, momenta: jax.Array) -> jax.Array:
        idle = times(self.inertia.massless, self._in_body(x, momenta[:, 3:]))
        return momenta.at[:, 3:].add(-quaternion.apply(x.orientation, idle))

    def faults(self, first: _State, last: _State, duration: jax.Array) -> list[Fault]:
        """Angular momentum about an axis without inertia can only stay as it was."""
        before, after = (self._in_body(s.x, s.momenta[:, 3:]) for s in (first, last))
        change = jnp.abs(times(self.inertia.massless, after - before)).max(axis=1)
        scale = 0.0 * self.size
        for state in (first, last):
            amounts = jnp.abs(state.momenta) + jnp.abs(state.forces * duration)
            scale += amounts[:, :3].max() * self.size + amounts[:, 3:].max()
        return [massless_fault(change > max(1e-4, jnp.finfo(change.dtype).eps ** (1 / 3)) * scale)]


class _Options(NamedTuple):
    steps: int
    record_every: int | None
    progress: str | None
    checkpoint: bool


def _root(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, steep(x), jnp.sqrt(jnp.where(x == 0, 1, x)))


def _singularities(x: Configuration, is_finite: jax.Array) -> list[Fault]:
    dtype = positions(x).dtype

    def cause(x: Configuration, is_finite: Any) -> Any:
        is_finite, x = bool(np.asarray(is_finite)), jax.tree.map(np.asarray, x)
        return encoded(None if is_finite else singularity(x), dtype)

    operands = jax.lax.stop_gradient(x), is_finite
    found = jax.pure_callback(cause, encoded(None, dtype), *operands, vmap_method="sequential")
    return failure_faults(*found)


@partial(jit_by_program, static=1)
def _integrate(
    options: _Options,
    potential: Potential,
    dt: jax.Array,
    given: System,
    momenta: jax.Array,
    bath: Bath | None,
) -> tuple[Any, list[Fault], jax.Array]:
    (particles, length, mass), origin, dtype = reduced(given), positions(given.x), dt.dtype
    kind = (_Bodies if isinstance(particles.x, RigidBody) else _Atoms)(particles)
    masses = particles.whole_masses
    time = exponent(jnp.abs(jax.lax.stop_gradient(dt)), dtype)
    momentum_units = mass - time + length * jnp.where(jnp.arange(momenta.shape[1]) < 3, 1, 2)
    metre = scaled(jnp.ones((), dtype), length)
    per_force = scaled(jnp.ones(momenta.shape[1], dtype), time - momentum_units)
    h, per_energy = scaled(dt, -time), 2 * (time - length) - mass
    kT = jnp.zeros_like(h) if bath is None else scaled(bath.kT, per_energy)

    def place(x: Configuration) -> Configuration:
        x = kind.recentre(x, -1)
        return with_positions(x, origin + metre * positions(x))

    def feel(x: Configuration, lists: Lists, errors: Any) -> tuple[Any, ...]:
        current, met = potential.with_lists(lists).refreshed(y := place(x))
        value, gradient = current.value_and_gradient(y)
        errors = jnp.where(errors.any(), errors, met)  # later ones follow from the first
        return current.lists, errors, value, kind.forces(x, gradient * per_force[None])

    def bathe(x: Configuration, momenta: jax.Array, index: Any, active: jax.Array) -> jax.Array:
        """Half a step of friction and noise alone, which is solved exactly."""
        if bath is None:
            return momenta
        rate = (bath.friction * jnp.abs(dt))[:, None]
        heat = _root(kT) * _root(-jnp.expm1(-rate))
        normal = jax.random.normal(jax.random.fold_in(bath.key, index), momenta.shape, dtype)
        change = jnp.expm1(-rate / 2) * momenta + heat * kind.thermal(x, normal)
        return momenta + jnp.where(active, kind.with_inertia(x, change), 0)

    def step(state: _State, active: jax.Array) -> _State:
        lapse = jnp.where(active, h, 0)
        halfway = bathe(state.x, state.momenta, 2 * state.taken, active) + lapse / 2 * state.forces
        x, too_fast = kind.drift(state.x, halfway, lapse)
        lists, errors, value, forces = feel(x, state.lists, state.list_errors)
        momenta = bathe(x, halfway + lapse / 2 * forces, 2 * state.taken + 1, active)
        too_fast |= state.too_fast
        extremes = state.extremes.after(masses, value, halfway, lapse * (forces - state.forces))
        taken = state.taken + active
        return _State(x, lists, errors, momenta, value, forces, too_fast, taken, extremes)

    def observe(state: _State) -> Any:
        speed = exponent(magnitude(state.momenta), dtype)
        kinetic = kind.kinetic(state._replace(momenta=scaled(state.momenta, -speed)))
        return place(state.x), state.momenta, state.potential, kinetic, speed

    def with_units(x: Any, momenta: jax.Array, value: Any, kinetic: Any, speed: Any) -> Any:
        groups = [
            restored(momenta[..., k : k + 3], momentum_units[k])
            for k in range(0, momenta.shape[-1], 3)
        ]
        unit = mass + 2 * (speed + length - time)
        # Frames are judged by the fastest, since a system may pass through rest.
        top = jnp.max(jnp.where(kinetic > 0, unit, unit.min()))
        kinetic, lost = restored(scaled(kinetic, unit - top), top)
        parts, losses = zip(*groups)
        return (x, jnp.concatenate(parts, -1), value, kinetic), jnp.stack([*losses, lost])

    x = kind.recentre(with_positions(particles.x, jnp.zeros_like(origin)), +1)
    lists, errors, value, forces = feel(
        x, potential.lists, jnp.zeros(len(potential.lists), "uint8")
    )
    moving = scaled(momenta.T, -momentum_units).T
    records = jnp.asarray(False), jnp.uint32(0), Extremes.at_start(value)
    first = _State(x, lists, errors, moving, value, forces, *records)
    last, frames = repeat(step, first, options.steps, observe, *options[1:])
    end, losses = with_units(*observe(last))
    lost = losses[:-1].any()
    if frames is not None:
        frames = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), observe(first), frames)
        frames, losses = with_units(*frames)
        lost = losses.any()

    # The least force that the type holds must be too weak to matter over the whole run.
    drift = jnp.finfo(dtype).tiny * per_force[0] * (h * options.steps) ** 2
    speck = jnp.finfo(dtype).eps * magnitude(origin) / metre / h  # a speed that rounding gives
    at_hand = kind.kinetic(first) + kT * momenta.size + len(masses) * masses.min() * speck**2
    is_huge = ~all_finite(per_force)  # then the step is to blame, and not the start
    faults = [
        mass_fault(given),
        Fault(~all_finite((momenta, dt)), "the momenta or dt hold NaN or infinity."),
        *_singularities(given.x, all_finite((given.x, value)) & (all_finite(forces) | is_huge)),
        Fault(
            last.too_fast,
            "a body turned too far in one step, about a radian or more. Lower dt, and check for "
            "overlapping sites and for a moment of inertia near zero.",
        ),
        Fault(
            ~all_finite(last._replace(lists=[], extremes=None)),
            "the trajectory blew up to NaN or infinity. Lower dt. If the energy is jitted and "
            "closes over a neighbour list, that may have gone stale: pass it in params.",
        ),
        Fault(
            last.extremes.show_a_blow_up(first.potential, last.potential, at_hand, per_energy),
            "the trajectory blew up: a step was too long for the forces that it met, and the "
            "kinetic energy grew to over ten times what there was to draw on. Lower dt.",
        ),
        Fault(lost | (drift > 1e-3), out_of_range("the forces or momenta of this run", dtype)),
        *kind.faults(first, last, h * options.steps),
    ]
    return (end[:2], frames), jax.lax.stop_gradient(faults), last.list_errors


def _momenta(caller: str, layout: Layout, momentum: Any, angular_momentum: Any) -> jax.Array:
    points = positions(layout.x)
    n, d = points.shape[-2:]
    given = {"momentum": momentum}
    if isinstance(layout.x, RigidBody):
        given["angular_momentum"] = angular_momentum
    elif angular_momentum is not None:
        raise ValueError(f"{caller} found an angular_momentum for plain atoms. Pass None.")
    parts = []
    for name, value in given.items():
        value = cast(0.0 if value is None else value, points.dtype)
        if d == 1 and value.shape == (n,):
            value = value[:, None]
        if value.shape[-2:] not in ((), (d,), (1, d), (n, d)):
            raise ValueError(
                f"{caller} needs {name} of shape {points.shape}, like the positions, but found "
                f"shape {value.shape}."
            )
        require_batches(caller, positions=layout.batch, **{name: value.shape[:-2]})
        parts.append(value)
    return jnp.concatenate(jnp.broadcast_arrays(points, *parts)[1:], axis=-1)


@entry_point
def integrate(
    caller: str,
    energy: Callable[..., jax.Array],
    params: tuple[Any, ...],
    start: tuple[Any, ...],
    dt: Any,
    steps: int,
    record_every: int | None,
    progress: bool,
    checkpoint: bool,
    bath_for: Callable[[jax.Array], tuple[Bath, Any]] | None = None,
) -> Run:
    """`bath_for(momenta)` gives a thermostat for each member of the batch, and any failure."""
    body, points, masses, radius, momentum, angular_momentum = start
    every = None if record_every is None else count(caller, "record_every", record_every, 1)
    title = caller if progress else None
    options = _Options(count(caller, "steps", steps, 0), every, title, bool(checkpoint))
    layout, particles = system(caller, body, masses, points, radius)
    momenta = _momenta(caller, layout, momentum, angular_momentum)
    dt, batch = cast(dt, momenta.dtype), momenta.shape[:-2]
    if dt.ndim:
        raise ValueError(f"{caller} needs dt to be one number, but found shape {dt.shape}.")
    bath, failed = (None, np.False_) if bath_for is None else bath_for(momenta)
    spread = lambda a: jnp.broadcast_to(a, batch + a.shape[len(layout.batch) :])
    operands = jax.tree.map(spread, particles), momenta, bath
    job = lambda p: over_batch(partial(_integrate, options, p, dt), len(batch))(*operands)
    (last, frames), faults = Energy(caller, energy, layout, params).run(job)
    failed = failed | enforce(caller, faults)
    last, frames = jax.tree.map(partial(nan_where, failed), (last, frames))

    def for_user(x: Configuration, momenta: jax.Array) -> tuple[Any, Any, Any]:
        if not isinstance(x, RigidBody):
            return layout.restore(x), layout.restore(momenta), None
        given = layout.restore(x)
        linear, angular = (a.reshape(given.center.shape) for a in jnp.split(momenta, 2, axis=-1))
        return given, linear, angular

    if every is None:
        return Run(*for_user(*last), None)
    time = dt * every * jnp.arange(options.steps // every + 1, dtype=dt.dtype)
    return Run(*for_user(*last), Trajectory(time, *for_user(*frames[:2]), *frames[2:]))


def nve(
    energy: Callable[..., jax.Array],
    body: Any,
    points: Any,
    masses: Any,
    momentum: Any,
    angular_momentum: Any,
    dt: Any,
    steps: int,
    *,
    record_every: int | None = None,
    progress: bool = False,
    checkpoint: bool = True,
    radius: Any = 0.0,
    params: tuple[Any, ...] = (),
) -> Run:
    """Integrates Newton's and Euler's equations in `energy(body)` for `steps` steps of `dt`.

    The method is symplectic, time-reversible and of second order. It uses the full inertia tensor
    and no principal axes, so derivatives by the shape are right for symmetric tops too.

    Args:
        energy: `energy(body, *params)` is a scalar. It may close over parameters too.
        body: a `RigidBody`, simjac's or jax-md's; or positions `(n, d)` of plain atoms, with None
            for `points` and `angular_momentum`.
        points: the sites, `(sites, 3)` or `(n, sites, 3)`, or a jax-md point union. Their centre
            of mass need not be the origin.
        masses: of the points.
        momentum, angular_momentum: `(n, 3)` in the space frame, the latter about each centre of
            mass. Any part along an axis without inertia is carried along, and has no energy.
        dt: the time step, which may be negative.
        steps: a Python integer.
        record_every: keep the start and each such step in the result's `trajectory`.
        progress: show a progress bar; needs tqdm.
        checkpoint: let reverse mode keep about 2 √steps states, and recompute the others.
        radius: of a solid ball at each point, as in `rigid.moment_of_inertia`.
        params: any pytrees. A jax-md neighbour list here, or in `sj.energies`, is kept current.

    Raises:
        ValueError: atoms overlap, or the run is unstable. Under `jit` and `vmap` this is a
            warning instead, and the result is NaN.
    """
    start = body, points, masses, radius, momentum, angular_momentum
    return integrate("nve", energy, params, start, dt, steps, record_every, progress, checkpoint)
