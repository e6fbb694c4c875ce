"""Dynamics at constant temperature."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from simjac._common.refusal import Fault, enforce
from simjac._common.units import cast
from simjac.simulate._nve import Bath, Run, integrate


def _as_key(key: Any) -> jax.Array:
    dtype = getattr(key, "dtype", None)
    if dtype == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key) or key.ndim:
        raise TypeError(f"nvt needs one random key, as from jax.random.key(0), but found {key!r}.")
    return key


def _bath(kT: Any, friction: Any, key: jax.Array, momenta: jax.Array) -> tuple[Bath, Any]:
    *batch, n, _ = momenta.shape
    kT, friction = cast(kT, momenta.dtype), cast(friction, momenta.dtype)
    if kT.shape not in ((), tuple(batch)) or friction.shape not in ((), (n,)):
        raise ValueError(
            "nvt needs kT as one number or one for each member of the batch, and friction as one "
            f"number or one for each particle, but found shapes {kT.shape} and {friction.shape}."
        )
    is_valid = lambda a: jnp.all(jnp.isfinite(a) & (a >= 0))
    message = "kT and friction must be finite and not negative, but are as low as {:g} and {:g}."
    fault = Fault(~(is_valid(kT) & is_valid(friction)), message, (kT.min(), friction.min()))
    keys = jax.random.split(key, math.prod(batch)).reshape(batch) if batch else key
    bath = Bath(jnp.broadcast_to(kT, batch), jnp.broadcast_to(friction, (*batch, n)), keys)
    return bath, enforce("nvt", [fault])


def nvt(
    energy: Callable[..., jax.Array],
    body: Any,
    points: Any,
    masses: Any,
    momentum: Any,
    angular_momentum: Any,
    dt: Any,
    steps: int,
    *,
    kT: Any,
    friction: Any,
    key: jax.Array,
    record_every: int | None = None,
    progress: bool = False,
    checkpoint: bool = True,
    radius: Any = 0.0,
    params: tuple[Any, ...] = (),
) -> Run:
    """As `nve`, with a Langevin thermostat on every translation and every rotation with inertia.

    Each step of `nve` lies between two exact half steps of friction and noise. For a fixed key the
    run is a smooth function of its inputs, `kT` and `friction` among them.

    Args:
        kT: the temperature, as an energy.
        friction: the rate, per unit of time, at which momenta and angular momenta decay. One
            number, or one for each atom or body. At 0 the run is that of `nve`.
        key: a JAX random key. Each member of a batch gets noise of its own. To go on with a run,
            pass a new key.
    """
    start = body, points, masses, radius, momentum, angular_momentum
    bath_for = jax.tree_util.Partial(_bath, kT, friction, _as_key(key))
    options = record_every, progress, checkpoint, bath_for
    return integrate("nvt", energy, params, start, dt, steps, *options)
