"""Changes of units by powers of two, which are exact and keep products within a type's range.

In float32 and SI units, an atom's mass times a bond length squared is zero. So such work is done
on numbers near one, and only its result is given its units back.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._common.operands import known


def concrete(x: Any) -> np.ndarray | None:
    """A number, array or nested list in NumPy, or None if `jit` or `vmap` hides any of it."""
    values = jax.tree.map(known, x)
    is_known = len(jax.tree.leaves(values)) == len(jax.tree.leaves(x))
    return np.asarray(values) if is_known else None


def shape_of(x: Any) -> tuple[int, ...]:
    """Also of a nested list that holds tracers."""
    return (jnp.asarray(x) if (value := concrete(x)) is None else value).shape


def magnitude(x: Any, axis: Any = None) -> Any:
    """The largest |x|. It is a NumPy number wherever x is known, even under `jit`."""
    if (value := concrete(x)) is None:
        return jnp.max(jnp.abs(jax.lax.stop_gradient(jnp.asarray(x))), axis, initial=0)
    return np.max(np.abs(value.astype(float)), axis, initial=0)


def exponent(size: Any, dtype: Any, *, roughly: bool = False) -> Any:
    """The even k for which 2^k is nearest `size`; 0 for zero, NaN or infinity.

    `roughly` is enough to keep a few products in range, and gives 0 in ordinary units.
    """
    xp: Any = jnp if isinstance(size, jax.core.Tracer) else np
    step = jnp.finfo(dtype).maxexp // 8 if roughly else 2
    usable = xp.where((size > 0) & xp.isfinite(size), size, 1)
    return step * xp.round(xp.log2(usable) / step).astype(np.int32)


def scaled(x: Any, k: Any) -> jax.Array:
    """x 2^k, with a derivative at x = 0 too. k broadcasts against the leading axes of x."""
    if not isinstance(k, jax.core.Tracer) and not np.any(k):
        return x
    info = jnp.finfo(x.dtype)
    k = jnp.asarray(k, f"int{info.bits}")
    k = jnp.expand_dims(k, range(k.ndim, x.ndim))
    # Two factors, since 2^k itself may be out of range. The barrier keeps XLA from joining them.
    halves = jnp.clip(jnp.stack([k >> 1, k - (k >> 1)]), info.minexp, info.maxexp - 1)
    factors = jax.lax.bitcast_convert_type((halves + info.maxexp - 1) << info.nmant, x.dtype)
    first, second = jax.lax.optimization_barrier(tuple(factors))
    return x * first * second


def _is_lost(xp: Any, before: Any, after: Any, axis: Any) -> Any:
    """Whether an entry has overflowed, or one that matters beside the largest has vanished."""
    info, before, after = jnp.finfo(after.dtype), xp.abs(before), xp.abs(after)
    matters = before > float(info.eps) ** 0.5 * xp.max(before, axis, keepdims=True, initial=0)
    return xp.any(matters & ((after < info.tiny) | xp.isinf(after)), axis)


def restored(x: jax.Array, k: Any, batch_ndim: int = 0) -> tuple[jax.Array, Any]:
    """x 2^k, and for each member of the batch whether the type cannot hold that."""
    result = scaled(x, k)
    if result is x:
        return x, np.zeros(x.shape[:batch_ndim], bool)
    return result, _is_lost(jnp, x, result, tuple(range(batch_ndim, x.ndim)))


def is_beyond(size: Any, k: Any, dtype: Any) -> Any:
    """Whether numbers of about `size` 2^k overflow, or keep under half their digits."""
    xp: Any = jnp if any(isinstance(a, jax.core.Tracer) for a in (size, k)) else np
    info, power = jnp.finfo(dtype), k + xp.log2(xp.where(size > 0, size, 1))
    outside = (power < info.minexp + info.nmant / 2) | (power >= info.maxexp)
    return (size > 0) & xp.isfinite(size) & outside


def out_of_range(what: str, dtype: Any) -> str:
    info = jnp.finfo(dtype)
    return (
        f"{info.dtype} cannot hold {what}: its range is {info.tiny:.0e} to {info.max:.0e}. Use "
        "units in which the numbers are nearer 1"
        + (", or float64, with jax_enable_x64." if info.bits < 64 else ".")
    )


def cast(value: Any, dtype: Any) -> jax.Array:
    """`jnp.asarray`, which refuses known numbers that would become zero or infinite."""
    if getattr(value, "dtype", None) != dtype and (given := concrete(value)) is not None:
        with np.errstate(over="ignore"):
            if given.dtype.kind == "f" and _is_lost(np, given, given.astype(dtype), None):
                raise ValueError(out_of_range(f"the value {magnitude(given):.3g}", dtype))
    return jnp.asarray(value, dtype)


def require_resolved(value: Any, x: jax.Array) -> None:
    """Refuses positions `value` whose shape was blurred by rounding them to x."""
    if x.ndim >= 2 and x.size and getattr(value, "dtype", None) != x.dtype:
        if (given := concrete(value)) is not None and np.isfinite(given).all():
            error = np.abs(given.astype(x.dtype) - given.astype(float)).max()
            if error > 1e-3 * (extent := np.ptp(given.astype(float), -2).max()) > 0:
                raise ValueError(
                    f"{x.dtype} cannot hold these positions: they lie within {extent:.3g} of each "
                    f"other, but {magnitude(given):.3g} from the origin. Subtract their mean."
                )
