"""Failures that depend on values: an error where they are known, else a warning and NaN."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._operands import known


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


def enforce(caller: str, faults: Sequence[Fault]) -> jax.Array:
    """Raises the first fault that is known, and returns which batch members have any other."""
    open_faults = []
    for fault in faults:
        if any(known(leaf) is None for leaf in jax.tree.leaves(fault)):
            open_faults.append(jax.lax.stop_gradient(fault))
        elif (error := _first_error(caller, [fault])) is not None:
            raise error
    if not open_faults:
        return jnp.asarray(False)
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
