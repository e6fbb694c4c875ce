"""Sorts the values that a user's energy takes, closes over and returns."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._common.units import cast

# A closed-over float array up to this size is likely a parameter, and changing it must not cost a
# compilation. A larger one stays a constant, so that the engine sees its zeros.
_PARAMETER_SIZE = 64


def _is_float(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return jnp.issubdtype(value.dtype, jnp.inexact)
    return isinstance(value, float)


def is_opaque(value: Any) -> bool:
    """Whether the value cannot be read: a tracer or a random key."""
    return isinstance(value, jax.core.Tracer) or (
        isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.extended)
    )


def is_operand(leaf: Any) -> bool:
    """Whether a leaf of `params` is passed to the compiled energy, and not compiled into it."""
    return is_opaque(leaf) or _is_float(leaf)


def is_hoisted(constant: Any) -> bool:
    """The same, for a value that the energy closes over."""
    return is_opaque(constant) or (_is_float(constant) and np.size(constant) <= _PARAMETER_SIZE)


def check_range(operands: Iterable[Any]) -> None:
    """Refuses a Python or NumPy number that JAX's precision cannot hold."""
    for value in operands:
        if not isinstance(value, jax.Array) and not np.iscomplexobj(value):
            cast(value, jnp.result_type(value))


def one_number(caller: str, value: Any, dtype: Any) -> jax.Array:
    is_number = _is_float(value) or isinstance(value, int)
    if not is_number or jnp.shape(value) != () or jnp.iscomplexobj(value):
        found = jax.typeof(value).str_short() if hasattr(value, "dtype") else repr(type(value))
        raise TypeError(
            f"{caller} needs an energy that returns one real number, but it returned {found}. "
            "Sum over the particles."
        )
    return jnp.asarray(value, dtype)
