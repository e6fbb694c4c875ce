"""Force constants: the rows of a supercell's Hessian that belong to one cell."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac import _lattice
from simjac._common.refusal import Fault, nan_where
from simjac._common.units import concrete, exponent, magnitude, scaled
from simjac.crystal._bands import Dynamics, Phonons
from simjac.crystal._curvature import gradient_and_rows
from simjac.crystal._model import Crystal, Model, Problem, motion_fault
from simjac.crystal._polar import Dipoles, find_dipoles, has_charges
from simjac.crystal._supercell import Supercell
from simjac.simulate._arguments import System, system
from simjac.simulate._chart import all_finite, positions, step_shape
from simjac.simulate._energy import entry_point
from simjac.simulate._inertia import mass_fault, massless_fault, weighting

_MOST_ENTRIES = 2**27  # of the force constants: 1 GiB
_MOST_PARTICLES = 1_000_000


def _count_massless(particles: System) -> int:
    """The axes without inertia, which fix the number of bands. Traced values count as general."""
    if particles.points is None:
        return 0
    rng = np.random.default_rng(0)
    given: list[Any] = [particles.masses, particles.points, particles.radius]
    masses, points, radius = (
        rng.uniform(0.5, 1, np.shape(a)) if (value := concrete(a)) is None else value.astype(float)
        for a in given
    )
    with np.errstate(all="ignore"):
        shares = np.nan_to_num(masses / masses.sum(axis=1, keepdims=True))
    size = max(np.abs(points).max(), np.abs(radius).max()) or 1
    arms = np.nan_to_num(points - np.einsum("ns,nsd->nd", shares, points)[:, None]) / size
    spread = np.linalg.eigvalsh(np.einsum("ns,nsa,nsb->nab", shares, arms, arms))
    moments = spread.sum(axis=1, keepdims=True) - spread
    moments += 0.4 * np.sum(shares * (radius / size) ** 2, axis=1, keepdims=True)
    eps = float(jnp.finfo(particles.masses.dtype).eps)
    least = np.maximum(max(1e-10, 32 * eps) * moments[:, :1], (100 * eps) ** 2)
    return int(np.sum(moments <= least))


def _waves(supercell: Supercell) -> np.ndarray:
    """`(copies, 1 or 2)`, orthonormal: the cosine and any sine of a wave that moves every copy."""
    angles = 2 * np.pi * supercell.translations @ supercell.wave_vectors[-1]
    waves = np.column_stack([np.cos(angles + 0.3), np.sin(angles + 0.3)])
    waves = waves[:, :1] if np.abs(np.sin(angles)).max() < 1e-9 else waves
    return waves / np.linalg.norm(waves, axis=0)


def _repeat_faults(waves: np.ndarray, response: Any, stiffness: Any, model: Model) -> list[Fault]:
    """A periodic energy answers a wave with the same wave."""
    response = response.reshape(len(waves), -1)
    stray = magnitude(response - waves @ (waves.T @ response)) * len(waves) ** 0.5
    advice = (
        "It is called on the supercell, so pass cutoff= for a list that covers it, and repeat any "
        "parameter of each particle with jnp.resize(values, len(x))."
    )
    return [
        Fault(
            stray > jnp.finfo(response.dtype).eps ** (1 / 3) * stiffness,
            f"the energy does not treat the copies of the cell alike. {advice}",
        ),
        Fault(
            (stiffness == 0) & (len(waves) > 1 and not (model.pairs or model.program.is_frozen)),
            f"every force constant is zero, so the energy joins no two particles. {advice}",
        ),
    ]


@partial(jax.jit, static_argnums=(0, 1, 2))
def _dynamics(
    supercell: Supercell,
    polar: bool,
    n_massless: int,
    model: Model,
    cell: jax.Array,
    particles: System,
    tol: Any,
) -> tuple[Dynamics, jax.Array, list[Fault]]:
    crystal = Crystal(particles.x, cell)
    (n, width), large, dtype = step_shape(crystal.x), supercell.of(crystal), cell.dtype
    length, length_unit = crystal.length, crystal.length_exponent
    energy = lambda step: model(large.moved(step.reshape(-1, width), length))
    zero = jnp.zeros(supercell.count * n * width, dtype)
    waves = _waves(supercell).astype(dtype)
    pattern = np.random.default_rng(0).uniform(-1, 1, n * width).astype(dtype)
    probe = jnp.asarray(np.outer(waves[:, 0], pattern).ravel())
    gradient, rows = gradient_and_rows(energy, zero, n * width, has_charges(model), probe)

    # From here on, lengths, masses and stiffnesses are near one.
    energy_unit = exponent(magnitude(rows), dtype)
    mass_unit = exponent(magnitude(particles.masses), dtype)
    gradient, rows = scaled(gradient, -energy_unit), scaled(rows, -energy_unit)
    shape = jax.tree.map(lambda a: a / length, (particles.points, particles.radius))
    weights = weighting(System(particles.x, scaled(particles.masses, -mass_unit), *shape))
    rows, response = rows[:-1].reshape(n, width, supercell.count, n, width), rows[-1]
    dipoles, polar_faults = None, []
    if polar and has_charges(model):
        (strengths, charges), fault = find_dipoles(model, large, length, n)
        dipoles, polar_faults = Dipoles(scaled(strengths, -energy_unit), charges), [fault]

    fixed = jax.lax.stop_gradient(rows)
    own = fixed[np.arange(n), :, 0, np.arange(n)]
    # In a supercell of one atom there is no stiffness, and the energy's rounding is all its force.
    stiffness = jnp.tile(jnp.max(jnp.abs(own), axis=(1, 2)), supercell.count)
    moving = motion_fault(large, gradient.reshape(-1, width), stiffness, tol)
    worst, force = moving.details
    drag = magnitude(fixed[..., :3].sum(axis=(2, 3)))
    inverse, massless = jax.lax.stop_gradient((weights.inverse, weights.massless))
    weighted = inverse.mT @ own @ inverse
    found = jnp.round(jnp.trace(massless, axis1=1, axis2=2).sum()).astype(int)
    faults = [
        mass_fault(particles),
        *_repeat_faults(waves, jax.lax.stop_gradient(response), magnitude(fixed), model),
        *polar_faults,
        Fault(moving.found, moving.message, (worst % n, scaled(force, energy_unit))),
        massless_fault(
            magnitude(massless @ weighted @ massless, (1, 2)) > 1e-3 * magnitude(weighted, (1, 2))
        ),
        Fault(
            found != n_massless,
            f"the bodies have {{}} axes without inertia, but jit or vmap had to fix their number "
            f"early, at {n_massless}. Pass the points and masses as constants.",
            (found,),
        ),
    ]
    dynamics = Dynamics(
        rows,
        weights,
        dipoles,
        positions(crystal.x) / length,
        cell / length,
        drag <= jnp.finfo(dtype).eps ** 0.7 * magnitude(fixed),  # rounding leaves under 10 eps
        energy_unit,
        mass_unit,
        length_unit,
    )
    return dynamics, all_finite((gradient, rows)), jax.lax.stop_gradient(faults)


def _require_room(pairs: float) -> None:
    if pairs > _lattice.MOST_PAIRS:
        raise ValueError(
            f"phonons found about {pairs:.3g} pairs in the supercell, past the memory limit of "
            f"{_lattice.MOST_PAIRS:.3g}. Lower the cutoff or the supercell."
        )


@entry_point
def phonons(
    energy: Callable[..., jax.Array],
    x: Any,
    cell: Any,
    *params: Any,
    masses: Any,
    supercell: Any,
    points: Any = None,
    radius: Any = 0.0,
    polar: bool = True,
    cutoff: Any = None,
    capacity: int | None = None,
    tol: float = 1e-4,
) -> Phonons:
    """The harmonic vibrations of a crystal whose atoms or bodies are at rest, as a `Phonons`.

    The energy is called on the supercell, whose particle `a` is a copy of `a % n`. The result is
    exact at wave vectors that repeat with the supercell, and at all others if no force constant
    reaches past half of it. One that does is shared among the nearest images.

    Args:
        masses: one number, one for each atom, or for a body one for each of its `points`.
        supercell: the copies along each lattice vector, one integer or three; or an integer matrix,
            whose product with the cell is the supercell.
        points, radius: the sites of a body, as in `simulate.normal_modes`.
        polar: if the energy calls `energies.ewald`, include the field of its charges at every
            wave vector, which splits longitudinal from transverse modes near Γ.
        tol: how far from rest the particles may be, in mean spacings. The cell may be under load.

    The other arguments are those of `stress`.
    """
    problem = Problem("phonons", energy, x, cell, params, cutoff, capacity)
    crystal, copies = problem.crystal, Supercell.read(supercell)
    n, width = step_shape(crystal.x)
    if copies.count * (n * width) ** 2 > _MOST_ENTRIES or copies.count * n > _MOST_PARTICLES:
        raise ValueError(
            f"phonons found a supercell of {copies.count} cells of {n} particles, past the memory "
            f"limit of {_MOST_PARTICLES} particles and {_MOST_ENTRIES} force constants. Use a "
            "smaller supercell, or a primitive cell."
        )
    with jax.ensure_compile_time_eval():
        layout, particles = system("phonons", x, masses, points, radius)
    if layout.batch:
        raise ValueError("phonons found a batch of masses or points. For a batch, use jax.vmap.")

    large = jax.eval_shape(copies.of, crystal)
    if (
        problem.known is not None
        and (reach := concrete(0 if cutoff is None else cutoff)) is not None
    ):
        reach = reach / _lattice.spacing(problem.known[1].astype(float), n)
        _require_room(copies.count * n * 4 * float(reach) ** 3)
    pairs, failed = problem.pairs(large)
    if pairs is not None:
        _require_room(copies.count * len(pairs.i))
        pairs = copies.pairs(pairs, n)
    n_massless = _count_massless(particles)
    dynamics, is_finite, faults = _dynamics(
        copies, bool(polar), n_massless, problem.model(large, pairs), crystal.cell, particles, tol
    )
    if concrete(is_finite) is not None and not is_finite:
        large = copies.of(crystal)
    failed = problem.enforce(large, pairs, failed, is_finite, *faults)
    return Phonons(dynamics._replace(rows=nan_where(failed, dynamics.rows)), copies, n_massless)
