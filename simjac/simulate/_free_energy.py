"""The free energy of a minimum in the harmonic approximation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from simjac import linalg
from simjac._operands import over_batch
from simjac.quaternion._arguments import nan_where, require_batches
from simjac.simulate._arguments import system
from simjac.simulate._faults import Fault, enforce
from simjac.simulate._harmonic import Harmonic, analyse, ceiling, require_dense, vibrational
from simjac.simulate._potential import trace

_FROZEN_ABOVE = 800  # ħω/kT at which exp(-ħω/kT) underflows


def _classical(square: jax.Array) -> jax.Array:
    """One oscillator's free energy over kT, as a function of (ħω/kT)²."""
    return jnp.log(square) / 2


def _quantum(square: jax.Array) -> jax.Array:
    ratio = jnp.sqrt(square)
    return ratio / 2 + jnp.log(-jnp.expm1(-ratio))


@jax.jit
def _spectrum(model: Harmonic) -> tuple[tuple[jax.Array, ...], list[Fault]]:
    matrix, left_out = vibrational(model)
    top = ceiling(matrix)
    w = jnp.linalg.eigvalsh(jax.lax.stop_gradient(matrix + top * left_out))
    noise = (16 * jnp.finfo(w.dtype).eps + model.residual) * top
    faults = [
        Fault(
            w[0] < -noise,
            "found {} imaginary mode(s), down to ω² = {:.3g}. This is a saddle point, which has no "
            "harmonic free energy. Call minimize first.",
            (jnp.sum(w < -noise), w[0]),
        ),
        Fault(
            w[0] <= noise,
            "found {} zero mode(s) besides the {} free rigid motions, so the harmonic free energy "
            "diverges. Restrain the loose particles, and give positions the shape (atoms, 3).",
            (jnp.sum(w <= noise), model.n_zero),
        ),
    ]
    return (matrix, left_out, top, w[0]), faults


@partial(jax.jit, static_argnums=0)
def _vibrational_part(
    quantum: bool, spectrum: tuple[jax.Array, ...], n_left_out: jax.Array, kT: Any, hbar: Any
) -> jax.Array:
    matrix, left_out, top, lowest = spectrum
    oscillator = _quantum if quantum else _classical
    if quantum:  # any colder, and only the zero-point energy is left
        kT = jnp.maximum(kT, jax.lax.stop_gradient(hbar * jnp.sqrt(lowest)) / _FROZEN_ABOVE)
    # What is left out sits at one constant eigenvalue, whose share is then taken off.
    factor = (hbar / kT) ** 2
    level = jax.lax.stop_gradient(factor * top)
    squares = factor[..., None, None] * matrix + level[..., None, None] * left_out
    total = linalg.spectral_sum(oscillator, squares)
    return kT * (total - n_left_out.astype(level.dtype) * oscillator(level))


def harmonic_free_energy(
    energy: Callable[..., jax.Array],
    x: Any,
    masses: Any,
    kT: Any,
    points: Any = None,
    hbar: Any = 1.0,
    quantum: bool = False,
    *,
    radius: Any = 0.0,
    tol: float = 1e-4,
) -> jax.Array:
    """`energy(x)` plus the free energy of the vibrations about the minimum x.

    Each mode adds kT ln(ħω/kT), or if `quantum`, ħω/2 + kT ln(1 - exp(-ħω/kT)). Free rigid
    motions add nothing. Derivatives are right where frequencies repeat. For one that lets the
    geometry relax, compute x with `minimize` inside the function that you differentiate.

    `kT` and `hbar` broadcast against any batch axes. The other arguments are as in `normal_modes`.
    A saddle or a further zero mode is an error, or under `jit` a warning and NaN.
    """
    caller = "harmonic_free_energy"
    layout, particles = system(caller, x, masses, points, radius)
    require_dense(caller, particles, "Use a smaller cell.")
    kT, hbar = (jnp.asarray(a, particles.masses.dtype) for a in (kT, hbar))
    require_batches(caller, x=layout.batch, kT=kT.shape, hbar=hbar.shape)
    kT, hbar = jnp.broadcast_arrays(kT, hbar)
    valid = jnp.isfinite(kT + hbar) & (hbar > 0) & ((kT >= 0) if quantum else (kT > 0))
    message = "kT and hbar must be positive (kT may be 0 if quantum), but are {:g} and {:g}."
    failed = enforce(caller, [Fault(~valid, message, (kT, hbar))])

    potential = trace(caller, energy, layout.restore, layout.member)
    model, faults = over_batch(partial(analyse, potential, tol), len(layout.batch))(particles)
    spectrum, unstable = over_batch(_spectrum, len(layout.batch))(model)
    failed = failed | enforce(caller, faults + unstable)
    left_out = model.n_zero + model.n_massless
    total = model.energy + _vibrational_part(bool(quantum), spectrum, left_out, kT, hbar)
    return nan_where(jnp.broadcast_to(failed, total.shape), total)
