"""The free energy of a minimum or a saddle in the harmonic approximation."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simjac import linalg
from simjac._common.operands import known, over_batch
from simjac._common.refusal import Fault, enforce, nan_where
from simjac._common.units import cast, exponent, out_of_range, scaled
from simjac.quaternion._arguments import require_batches
from simjac.simulate._arguments import system
from simjac.simulate._determinants import Vibrations, shifted_logs, survey, vibrations
from simjac.simulate._energy import Energy, entry_point
from simjac.simulate._harmonic import Harmonic, analyse, ceiling, vibrational
from simjac.simulate._matsubara import Poles, choose_poles, oscillator, weights
from simjac.simulate._potential import Potential, jit_by_program

_FROZEN_ABOVE = 800  # ħω/kT at which exp(-ħω/kT) underflows
_DENSE_UP_TO = 750  # coordinates; so far one diagonalisation beats a series of sparse factors
_MARGIN = 8  # by which the lowest eigenvalue may lie below its estimate


class _Spectrum(NamedTuple):
    """The stable modes. `parts` is what their sums need, and differs between dense and sparse."""

    parts: Any
    top: Array  # above every ω²
    lowest: Array
    modes: Array  # how many


def _noise(model: Harmonic) -> Array:
    return 16 * jnp.finfo(model.entries.dtype).eps + model.residual


def _faults(model: Harmonic, saddle: bool, imaginary: Array, zero: Array, how: str) -> list[Fault]:
    """For these counts of modes, which `how` may qualify."""
    order = (
        ", but saddle=True needs exactly one. Find a first-order saddle with saddle, or for a "
        "minimum leave the option out."
        if saddle
        else ". This is a saddle point, which has no harmonic free energy. Call minimize first, or "
        "pass saddle=True to leave out one unstable mode."
    )
    return [
        Fault(imaginary != int(saddle), "found {} imaginary mode(s)" + order, (imaginary,)),
        Fault(
            zero > 0,
            "found {}" + how + " zero mode(s) besides the {} free rigid motions, so the harmonic "
            "free energy diverges. Restrain the loose particles, and give positions the shape "
            "(atoms, 3).",
            (zero, model.n_zero),
        ),
    ]


def _count(model: Harmonic, saddle: bool) -> Array:
    return (len(model.free) - model.n_zero - model.n_massless - saddle).astype(model.free.dtype)


@partial(jax.jit, static_argnums=0)
def _dense_spectrum(saddle: bool, model: Harmonic) -> tuple[_Spectrum, list[Fault]]:
    matrix, left_out = vibrational(model)
    top = ceiling(matrix)
    w = jnp.linalg.eigvalsh(jax.lax.stop_gradient(matrix + top * left_out))
    noise = _noise(model) * top
    faults = _faults(model, saddle, jnp.sum(w < -noise), jnp.sum(jnp.abs(w) <= noise), "")
    lowest = w[min(int(saddle), len(w) - 1)]
    return _Spectrum((matrix, left_out), top, lowest, _count(model, saddle)), faults


@partial(jax.jit, static_argnums=0)
def _sparse_spectrum(saddle: bool, model: Harmonic) -> tuple[_Spectrum, list[Fault]]:
    k, top, unstable = vibrations(model, saddle)
    logs, least, negative = survey(k)
    is_saddle = unstable < -_noise(model)
    # Beside a zero mode, the signs of the pivots mean nothing.
    zero = ~(least > _noise(model)) | jnp.isnan(logs + negative)
    imaginary = jnp.where(zero, int(saddle), jnp.nan_to_num(negative).astype(int) + is_saddle)
    imaginary = jnp.where(is_saddle == saddle, imaginary, 0)
    faults = _faults(model, saddle, imaginary, zero.astype(int), " or more")
    return _Spectrum((k, logs), top, least * top / _MARGIN, _count(model, saddle)), faults


class _Thermal(NamedTuple):
    """A mode adds kT (f(factor · ω²) + offset) 2^unit, with f the `oscillator`, or else ½ ln."""

    factor: Array
    offset: Array
    kT: Array
    unit: Array


def _thermal(
    quantum: bool, spectrum: _Spectrum, frequency_unit: Any, kT: Any, hbar: Any
) -> _Thermal:
    # ħω and kT each get a unit of their own, since their ratio may be out of range.
    kT, hbar, _ = jnp.broadcast_arrays(kT, hbar, spectrum.top)
    dtype = spectrum.top.dtype
    action = exponent(jax.lax.stop_gradient(hbar), dtype)
    hbar, quantum_unit = scaled(hbar, -action), action + frequency_unit
    unit = jnp.where(kT > 0, exponent(jax.lax.stop_gradient(kT), dtype), quantum_unit)
    if not quantum:
        kT = scaled(kT, -unit)
        ratio = jnp.log(hbar / kT) + (quantum_unit - unit).astype(dtype) * math.log(2)
        return _Thermal(jnp.ones_like(spectrum.top), ratio, kT, unit)
    unit = jnp.maximum(unit, quantum_unit)
    kT, hbar = scaled(kT, -unit), scaled(hbar, quantum_unit - unit)
    # Any colder, and only the zero-point energy is left.
    kT = jnp.maximum(kT, jax.lax.stop_gradient(hbar * jnp.sqrt(spectrum.lowest)) / _FROZEN_ABOVE)
    # Any hotter, and ħω/kT matters only through its logarithm, while its square may underflow.
    excess = jnp.minimum(quantum_unit - unit + jnp.finfo(dtype).nmant // 2 + 8, 0)
    return _Thermal((scaled(hbar, -excess) / kT) ** 2, excess.astype(dtype) * math.log(2), kT, unit)


def _total(spectrum: _Spectrum, thermal: _Thermal, over_modes: Array) -> Array:
    return scaled(thermal.kT * (over_modes + spectrum.modes * thermal.offset), thermal.unit)


def _half_log(square: Array) -> Array:
    return jnp.log(square) / 2


def _if_stable(f: Callable[[Array], Array], square: Array) -> Array:
    return jnp.where(square > 0, f(jnp.where(square > 0, square, 1)), 0)


@partial(jax.jit, static_argnums=(0, 1))
def _dense_part(quantum: bool, saddle: bool, spectrum: _Spectrum, *conditions: Any) -> Array:
    thermal, (matrix, left_out) = _thermal(quantum, spectrum, *conditions), spectrum.parts
    f = oscillator if quantum else _half_log
    # What is left out sits at one constant eigenvalue, whose share is then taken off.
    level = jax.lax.stop_gradient(thermal.factor * spectrum.top)
    squares = thermal.factor[..., None, None] * matrix + level[..., None, None] * left_out
    total = linalg.spectral_sum(partial(_if_stable, f) if saddle else f, squares)
    return _total(
        spectrum, thermal, total - (matrix.shape[-1] - saddle - spectrum.modes) * f(level)
    )


@jax.jit
def _classical_part(spectrum: _Spectrum, *conditions: Any) -> Array:
    logs = spectrum.parts[1] + spectrum.modes * jnp.log(spectrum.top)
    return _total(spectrum, _thermal(False, spectrum, *conditions), logs / 2)


def _by_system(batch: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    """`(*batch, m)`: the flat places in `shape` that each system of the batch broadcasts to."""
    owner = np.broadcast_to(np.arange(math.prod(batch)).reshape(batch), shape)
    return np.argsort(owner.ravel(), kind="stable").reshape(*batch, -1)


@jax.jit
def _series(spectrum: _Spectrum, *conditions: Any) -> tuple[Any, ...]:
    """The greatest (ħω/kT)² at each of a system's temperatures, and the poles that serve them."""
    thermal, batch = _thermal(True, spectrum, *conditions), spectrum.top.shape
    largest = (thermal.factor * spectrum.top).ravel()[_by_system(batch, thermal.factor.shape)]
    choose = over_batch(partial(choose_poles, is_shared=largest.shape[-1] > 1), len(batch))
    return (
        thermal,
        largest,
        choose(spectrum.lowest / spectrum.top, largest.max(-1), largest.min(-1)),
    )


@partial(jax.jit, static_argnums=0)
def _quantum_part(terms: int, spectrum: _Spectrum, thermal: _Thermal, *series: Any) -> Array:
    def one(spectrum: _Spectrum, largest: Array, chosen: Poles) -> Array:
        k: Vibrations = spectrum.parts[0]
        fixed, poles = jax.lax.stop_gradient(largest), chosen.places[:terms]
        stretch = jnp.where(chosen.do_move, largest[0] / fixed[0], 1)
        first = jnp.stack([spectrum.modes, spectrum.parts[1] + spectrum.modes * jnp.log(stretch)])
        sums = jnp.append(first, shifted_logs(k, stretch / poles))
        fitted = jnp.where(chosen.do_move, fixed, largest)
        return sums @ weights(spectrum.lowest / spectrum.top, poles, chosen.used, fitted)

    batch, shape = spectrum.top.shape, thermal.factor.shape
    sums = over_batch(one, len(batch))(spectrum, *series).ravel()
    return _total(
        spectrum, thermal, sums[np.argsort(_by_system(batch, shape).ravel())].reshape(shape)
    )


def _sparse_part(quantum: bool, spectrum: _Spectrum, *conditions: Any) -> Array:
    if not quantum:
        return _classical_part(spectrum, *conditions)
    *_, (poles, count, _) = series = _series(spectrum, *conditions)
    # Under jit the series has its full length. Its padding finds the last factor made already.
    terms = poles.shape[-1] if known(count) is None else int(np.max(known(count)))
    return _quantum_part(terms, spectrum, *series)


@jit_by_program
def _value(potential: Potential, lists: Any, x: Any) -> jax.Array:
    return potential.with_lists(lists).value_and_gradient(x)[0]


@entry_point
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
    saddle: bool = False,
    radius: Any = 0.0,
    tol: float = 1e-4,
    params: tuple[Any, ...] = (),
) -> jax.Array:
    """`energy(x)` plus the free energy of the vibrations about the minimum x.

    Each mode adds kT ln(ħω/kT), or if `quantum`, ħω/2 + kT ln(1 - exp(-ħω/kT)). Free rigid
    motions add nothing. Derivatives are right where frequencies repeat. For one that lets the
    geometry relax, compute x with `minimize` inside the function that you differentiate.

    `kT` and `hbar` broadcast against any batch axes. The other arguments are as in `normal_modes`.
    With `saddle`, x is a first-order saddle, and its unstable mode adds nothing. Any other
    imaginary or zero mode is an error, or under `jit` a warning and NaN. A large system takes
    sparse log-determinants: one if classical, and a few more if quantum.
    """
    caller = "harmonic_free_energy"
    layout, particles = system(caller, x, masses, points, radius, fixed)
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
    quantum, saddle, is_dense = bool(quantum), bool(saddle), model.free.shape[-2] <= _DENSE_UP_TO
    spectrum, unstable = each(partial(_dense_spectrum if is_dense else _sparse_spectrum, saddle))(
        model
    )
    failed = failed | enforce(caller, [replace(f, found=f.found & ~unsteady) for f in unstable])
    value = each(partial(_value, reading.potential))(lists, particles.x)
    part = partial(_dense_part, quantum, saddle) if is_dense else partial(_sparse_part, quantum)
    total = value + part(spectrum, model.frequency_unit, kT, hbar)
    overflow = Fault(jnp.isinf(total), out_of_range("this free energy", total.dtype))
    return nan_where(jnp.broadcast_to(failed | enforce(caller, [overflow]), total.shape), total)
