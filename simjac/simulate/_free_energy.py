"""The free energy of a minimum in the harmonic approximation."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from simjac import linalg
from simjac._common.operands import over_batch
from simjac._common.refusal import Fault, enforce, nan_where
from simjac._common.units import cast, exponent, out_of_range, scaled
from simjac.quaternion._arguments import require_batches
from simjac.simulate._arguments import system
from simjac.simulate._energy import Energy, in_full_precision
from simjac.simulate._harmonic import Harmonic, analyse, ceiling, require_dense, vibrational
from simjac.simulate._potential import Potential

_FROZEN_ABOVE = 800  # ħω/kT at which exp(-ħω/kT) underflows


def _quantum(square: jax.Array) -> jax.Array:
    """One oscillator's free energy over kT, as a function of (ħω/kT)²."""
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
            (jnp.sum(w < -noise), scaled(w[0], 2 * model.frequency_unit)),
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
    quantum: bool, model: Harmonic, spectrum: tuple[jax.Array, ...], kT: Any, hbar: Any
) -> jax.Array:
    matrix, left_out, top, lowest = spectrum
    n_left_out, dtype = (model.n_zero + model.n_massless).astype(top.dtype), top.dtype

    def over_modes(oscillator: Callable[..., jax.Array], factor: jax.Array) -> jax.Array:
        # What is left out sits at one constant eigenvalue, whose share is then taken off.
        level = jax.lax.stop_gradient(factor * top)
        squares = factor[..., None, None] * matrix + level[..., None, None] * left_out
        return linalg.spectral_sum(oscillator, squares) - n_left_out * oscillator(level)

    # ħω and kT each get a unit of their own, since their ratio may be out of range.
    kT, hbar, _ = jnp.broadcast_arrays(kT, hbar, top)
    action = exponent(jax.lax.stop_gradient(hbar), dtype)
    hbar, quantum_unit = scaled(hbar, -action), action + model.frequency_unit
    unit = jnp.where(kT > 0, exponent(jax.lax.stop_gradient(kT), dtype), quantum_unit)
    if not quantum:
        kT = scaled(kT, -unit)
        ratio = jnp.log(hbar / kT) + (quantum_unit - unit).astype(dtype) * math.log(2)
        logs = over_modes(jnp.log, jnp.ones_like(top)) / 2
        return scaled(kT * (logs + (matrix.shape[-1] - n_left_out) * ratio), unit)
    unit = jnp.maximum(unit, quantum_unit)
    kT, hbar = scaled(kT, -unit), scaled(hbar, quantum_unit - unit)
    # Any colder, and only the zero-point energy is left.
    kT = jnp.maximum(kT, jax.lax.stop_gradient(hbar * jnp.sqrt(lowest)) / _FROZEN_ABOVE)
    # Any hotter, and ħω/kT matters only through its logarithm, while its square may underflow.
    excess = jnp.minimum(quantum_unit - unit + jnp.finfo(dtype).nmant // 2 + 8, 0)
    total = over_modes(_quantum, (scaled(hbar, -excess) / kT) ** 2)
    total += (matrix.shape[-1] - n_left_out) * excess.astype(dtype) * math.log(2)
    return scaled(kT * total, unit)


@jax.jit
def _value(potential: Potential, lists: Any, x: Any) -> jax.Array:
    return potential.with_lists(lists).value_and_gradient(x)[0]


@in_full_precision
def harmonic_free_energy(
    energy: Callable[..., jax.Array],
    x: Any,
    masses: Any,
    kT: Any,
    points: Any = None,
    hbar: Any = 1.0,
    quantum: bool = False,
    *,
    fixed: Any = None,
    radius: Any = 0.0,
    tol: float = 1e-4,
    params: tuple[Any, ...] = (),
) -> jax.Array:
    """`energy(x)` plus the free energy of the vibrations about the minimum x.

    Each mode adds kT ln(ħω/kT), or if `quantum`, ħω/2 + kT ln(1 - exp(-ħω/kT)). Free rigid
    motions add nothing. Derivatives are right where frequencies repeat. For one that lets the
    geometry relax, compute x with `minimize` inside the function that you differentiate.

    `kT` and `hbar` broadcast against any batch axes. The other arguments are as in `normal_modes`.
    A saddle or a further zero mode is an error, or under `jit` a warning and NaN.
    """
    caller = "harmonic_free_energy"
    layout, particles = system(caller, x, masses, points, radius, fixed)
    require_dense(caller, particles, "Use a smaller cell.")
    kT, hbar = (cast(a, particles.masses.dtype) for a in (kT, hbar))
    require_batches(caller, x=layout.batch, kT=kT.shape, hbar=hbar.shape)
    kT, hbar = jnp.broadcast_arrays(kT, hbar)
    valid = jnp.isfinite(kT + hbar) & (hbar > 0) & ((kT >= 0) if quantum else (kT > 0))
    message = "kT and hbar must be positive (kT may be 0 if quantum), but are {:g} and {:g}."
    failed = enforce(caller, [Fault(~valid, message, (kT, hbar))])

    reading = Energy(caller, energy, layout, params)
    each = partial(over_batch, ndim=len(layout.batch))
    (model, lists), faults = reading.run(lambda p: each(partial(analyse, p, tol))(particles))
    failed = failed | (unsteady := enforce(caller, faults))
    spectrum, unstable = each(_spectrum)(model)
    failed = failed | enforce(caller, [replace(f, found=f.found & ~unsteady) for f in unstable])
    value = each(partial(_value, reading.potential))(lists, particles.x)
    total = value + _vibrational_part(bool(quantum), model, spectrum, kT, hbar)
    overflow = Fault(jnp.isinf(total), out_of_range("this free energy", total.dtype))
    return nan_where(jnp.broadcast_to(failed | enforce(caller, [overflow]), total.shape), total)
