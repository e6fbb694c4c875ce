"""A user's elementwise function, parted from the traced values that it closes over."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer, eval_jaxpr
from jax.extend.core import jaxprs_in_params

from simjac._engine.extend import devices, fingerprint, jaxprs, mixed_axes

_REDUCTIONS = frozenset({"reduce_sum", "reduce_prod", "reduce_max", "reduce_min"})
_UNLIKELY_SIZE = 997


@dataclass(frozen=True)
class ScalarFunction:
    """`call(x, theta)` for a real scalar x and a real vector of parameters."""

    call: Callable[[Array, Array], Array]
    reverse_only: bool

    def derivative(self, argnum: int) -> "ScalarFunction":
        """With respect to x (0) or theta (1), whose axis comes last."""

        def by_parts(x: Array, theta: Array) -> Array:
            real = jax.jacrev(lambda *args: self.call(*args).real, argnum)(x, theta)
            if not jnp.iscomplexobj(self.call(x, theta)):
                return real
            return real + 1j * jax.jacrev(lambda *args: self.call(*args).imag, argnum)(x, theta)

        call = by_parts if self.reverse_only else jax.jacfwd(self.call, argnum)
        return ScalarFunction(call, self.reverse_only)

    def over(self, x: Array, theta: Array) -> Array:
        """At every entry of `x`, whose axes come last."""
        values = jax.vmap(self.call, (0, None), -1)(x.ravel(), theta)
        return values.reshape(values.shape[:-1] + x.shape)


def _has_custom_vjp(jaxpr: Any) -> bool:
    return any(
        "custom_vjp" in eqn.primitive.name
        or any(map(_has_custom_vjp, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _reduces_the_spectrum(f: Callable[[Array], Any], real: Any) -> bool:
    """On one eigenvalue that would do nothing, and give a plausible number."""
    spectrum = jax.ShapeDtypeStruct((_UNLIKELY_SIZE,), real)
    try:
        traced = jax.make_jaxpr(lambda x: f(x))(spectrum)
    except Exception:  # whatever a function of one number raises on several
        return False
    is_spectrum = lambda aval: aval.shape == spectrum.shape
    reductions = (e for e in jaxprs.all_equations(traced.jaxpr) if e.primitive.name in _REDUCTIONS)
    is_reduced = any(is_spectrum(eqn.invars[0].aval) and eqn.params["axes"] for eqn in reductions)
    # A loop's test of convergence may read them all.
    return is_spectrum(traced.out_avals[0]) and is_reduced and bool(mixed_axes(traced.jaxpr))


def capture(
    caller: str, f: Callable[[Array], Any], real: Any
) -> tuple[Callable[[Sequence[Array]], tuple[ScalarFunction, Array]], list[Array], Any, Any]:
    """Traces `f` on a scalar of dtype `real`.

    Returns:
        A function that holds no tracer, and makes `f` and its parameters from the traced values
        that `f` closes over; those values; the dtype of the result; and a key that is equal for
        equal code, or None.
    """
    if not callable(f):
        raise TypeError(f"{caller} takes the function first, then the matrix, but `f` is {f!r}.")
    # A new function each time: JAX would otherwise reuse a trace whose closure has changed.
    first = devices.trace(caller, lambda x: f(x), jax.ShapeDtypeStruct((), real))
    out = first.shapes
    if getattr(out, "shape", None) != ():
        raise ValueError(
            f"{caller} needs an elementwise `f`, but for one eigenvalue it returned {out}. "
            "For several functions, or a parameter for each matrix, use jax.vmap."
        )
    if jaxprs.contains(first.jaxpr, _REDUCTIONS) and _reduces_the_spectrum(f, real):
        raise ValueError(
            f"{caller} needs an elementwise `f`, but this one reduces over the eigenvalues, as a "
            "sum or a mean does. Compute that first, with spectral_sum, and close over it."
        )
    dtype = jnp.result_type(out.dtype, real)
    traced: list[Any] = [x for x in first.consts if isinstance(x, Tracer)]
    constants = [None if isinstance(x, Tracer) else x for x in first.consts]
    # A jaxpr may hold on to its constants, so keep one that takes them as arguments.
    jaxpr = jax.make_jaxpr(lambda consts, x: eval_jaxpr(first.jaxpr, consts, x))(
        list(first.consts), jax.ShapeDtypeStruct((), real)
    )
    reverse_only = _has_custom_vjp(jaxpr.jaxpr)

    def restore(values: Sequence[Array]) -> tuple[ScalarFunction, Array]:
        theta, unpack = _pack(values, real)

        def call(x: Array, theta: Array) -> Array:
            unpacked = iter(unpack(theta))
            consts = [next(unpacked) if c is None else c for c in constants]
            return jnp.asarray(jaxprs.closed(jaxpr)(*consts, x)[0], dtype)

        return ScalarFunction(call, reverse_only), theta

    own = jaxprs.Closed(first.jaxpr, [c for c in constants if c is not None])
    try:
        key = fingerprint(own), tuple(c is None for c in constants)
    except TypeError:
        key = None
    return restore, traced, dtype, key


def _pack(values: Sequence[Array], real: Any) -> tuple[Array, Callable[[Array], list[Array]]]:
    """The floating values as one real vector, and the way back to all of them."""
    values = list(map(jnp.asarray, values))  # outside `jit`, one may be a Python number

    def parts(x: Array) -> list[Array]:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return []
        return [x.real, x.imag] if jnp.iscomplexobj(x) else [x]

    def unpack(theta: Array) -> list[Array]:
        restored, start = [], 0
        for x in values:
            pieces = []
            for part in parts(x):
                pieces.append(theta[start : start + x.size].reshape(x.shape).astype(part.dtype))
                start += x.size
            restored.append(jax.lax.complex(*pieces) if len(pieces) == 2 else (pieces or [x])[0])
        return restored

    flat = [part.ravel() for x in values for part in parts(x)]
    return jnp.concatenate([jnp.zeros(0, real), *flat]), unpack
