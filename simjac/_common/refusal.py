"""Saying why a result is NaN: a warning or an error, as far as the transformations allow."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simjac._common.operands import known
from simjac._common.primitives import define
from simjac._engine.extend import defoperator

Action = Literal["warn", "error", "raise"]


class DegeneracyWarning(RuntimeWarning):
    """A derivative is NaN because eigenvalues or singular values are degenerate."""


def check_mode(degenerate: str) -> None:
    if not isinstance(degenerate, str) or degenerate not in ("nan", "raise", "mask"):
        raise ValueError(f"degenerate must be 'nan', 'raise' or 'mask', but found {degenerate!r}.")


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


# A primitive, because its implementation sees concrete values even under grad and vmap.
report_p: Any = define(
    "report",
    _concrete,
    lambda bad, **params: bad,
    batch=lambda args, dims, **params: (report_p.bind(*args, **params), dims[0]),
    lowered={None: _compiled},
    multiple_results=False,
)
defoperator(
    report_p,
    lambda **params: None,
    batch_ndim=lambda bad, **params: bad.ndim,
    expand=lambda bad, message, action: None if action == "raise" else lambda bad: bad,
)


def refuse(bad: Any, message: str) -> Any:
    """Raises where `bad` is known and true. Returns where the caller must give NaN instead."""
    if (found := known(bad)) is None:
        return bad
    if (found := np.asarray(found)).any():
        where = f" (first at index {np.argwhere(found)[0].tolist()})" if found.ndim else ""
        raise ValueError(message.format(where=where))
    return np.False_


def nan_where(bad: Any, x: jax.Array) -> jax.Array:
    """A product, not a select, so that the derivatives are NaN too, never a silent zero."""
    if not isinstance(bad, jax.Array) and not np.any(bad):
        return x
    bad = jnp.expand_dims(bad, range(bad.ndim, x.ndim))
    return x * jnp.where(bad, jnp.nan, jnp.ones((), x.dtype))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fault:
    """One check. It is a pytree, so that jitted and batched code can return it."""

    found: Any
    message: str = field(metadata={"static": True})  # `details` fill its braces
    details: tuple[Any, ...] = ()
    error: type[Exception] = field(default=ValueError, metadata={"static": True})


def _first_error(caller: str, faults: Sequence[Fault]) -> Exception | None:
    for fault in faults:
        found = np.asarray(known(fault.found))
        if found.any():
            index = tuple(np.argwhere(found)[0].tolist())
            details = [np.broadcast_to(known(d), found.shape)[index].item() for d in fault.details]
            where = f" (batch index {list(index)})" if index else ""
            return fault.error(f"{caller}{where}: {fault.message.format(*details)}")
    return None


def _warn(caller: str, faults: Sequence[Fault]) -> np.ndarray:
    error = _first_error(caller, faults)
    if error is not None:
        warnings.warn(f"{error} The result is NaN.", RuntimeWarning, stacklevel=1)
    return np.any([np.asarray(fault.found) for fault in faults], axis=0)


def enforce(caller: str, faults: Sequence[Fault]) -> Any:
    """Raises the first fault that is known, and returns which batch members have any other."""
    open_faults = []
    for fault in faults:
        if any(known(leaf) is None for leaf in jax.tree.leaves(fault)):
            open_faults.append(jax.lax.stop_gradient(fault))
        elif (error := _first_error(caller, [fault])) is not None:
            raise error
    if not open_faults:
        return np.False_
    failed = jnp.stack([fault.found for fault in open_faults]).any(axis=0)
    shape = jax.ShapeDtypeStruct(failed.shape, bool)
    return jax.lax.cond(
        failed.any(),
        lambda: (
            failed
            | jax.pure_callback(
                partial(_warn, caller), shape, open_faults, vmap_method="sequential"
            )
        ),
        lambda: failed,
    )
