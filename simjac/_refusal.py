"""Saying why a result is NaN: a warning or an error, as far as the transformations allow."""

import warnings
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from simjac._engine.extend import defoperator

Action = Literal["warn", "error", "raise"]


class DegeneracyWarning(RuntimeWarning):
    """A derivative is NaN because eigenvalues or singular values are degenerate."""


def check_mode(degenerate: str) -> None:
    if not isinstance(degenerate, str) or degenerate not in ("nan", "raise", "mask"):
        raise ValueError(f"degenerate must be 'nan', 'raise' or 'mask', but found {degenerate!r}.")


# A primitive, because its implementation sees concrete values even under grad and vmap.
report_p = Primitive("report")


def report(bad: Array, message: str, action: Action) -> Array:
    """Returns the boolean array `bad`, and tells the user if any of it is true.

    Where values are concrete, "warn" warns and the other actions raise a ValueError. Under jit
    only "raise" acts, and only if the result is used: select the NaN with it.
    """
    return report_p.bind(bad, message=message, action=action)


def or_nan(bad: Array, x: Array) -> Array:
    return jnp.where(bad, jnp.nan, x)


def _concrete(bad: Any, *, message: str, action: Action) -> Array:
    if jnp.any(bad):
        if action != "warn":
            raise ValueError(message)
        warnings.warn(message, DegeneracyWarning, stacklevel=2)
    return jnp.asarray(bad)


def _compiled(bad: Array, *, message: str, action: Action) -> Array:
    if action != "raise":
        return bad

    def fail() -> None:
        raise ValueError(message)

    call = partial(jax.pure_callback, fail, jax.ShapeDtypeStruct((), bool))
    return bad | jax.lax.cond(jnp.any(bad), call, lambda: jnp.array(False))


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Array, Any]:
    bad = report_p.bind(*primals, **params)
    return bad, ad.Zero(jax.typeof(bad).to_tangent_aval())


report_p.def_impl(_concrete)
report_p.def_abstract_eval(lambda bad, **params: bad)
mlir.register_lowering(report_p, mlir.lower_fun(_compiled, multiple_results=False))
ad.primitive_jvps[report_p] = _jvp
batching.primitive_batchers[report_p] = lambda args, dims, **params: (
    report_p.bind(*args, **params),
    dims[0],
)
defoperator(
    report_p,
    lambda **params: None,
    batch_ndim=lambda bad, **params: bad.ndim,
    expand=lambda bad, message, action: None if action == "raise" else lambda bad: bad,
)
