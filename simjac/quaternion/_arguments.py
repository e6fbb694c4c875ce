"""Checks on the arguments of quaternion and rigid-body functions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._common.refusal import refuse
from simjac._common.units import cast

QUATERNION = "a quaternion (w, x, y, z)"


def as_floats(*values: Any) -> tuple[jax.Array, ...]:
    """The values in one floating type, on which lists and Python numbers have no say."""
    leaves = jax.tree.leaves(values)
    if any(jnp.iscomplexobj(leaf) for leaf in leaves):
        raise TypeError(
            "Coordinates, rotations and rigid bodies are real, but found a complex array. Pass its "
            "real and imaginary parts as numbers of their own."
        )
    dtype = jnp.result_type(*(value for value in values if hasattr(value, "dtype")), float)
    return tuple(cast(value, dtype) for value in values)


def require_shape(caller: str, what: str, x: Any, *core: int) -> None:
    if jnp.shape(x)[-len(core) :] != core:
        hint = " For a rotation vector, use sj.quaternion.exp first."
        raise ValueError(
            f"{caller} needs {what} of shape (..., {', '.join(map(str, core))}), but found shape "
            f"{jnp.shape(x)}. Batch axes go first."
            + (hint if core == (4,) and jnp.shape(x)[-1:] == (3,) else "")
        )


def require_batches(caller: str, **batches: tuple[int, ...]) -> None:
    try:
        np.broadcast_shapes(*batches.values())
    except ValueError:
        found = " and ".join(f"{shape} for {name}" for name, shape in batches.items())
        raise ValueError(
            f"{caller} found the batch shapes {found}, which do not broadcast. Make them equal, "
            "or insert axes of length 1."
        ) from None


def refuse_zero(caller: str, q: jax.Array) -> jax.Array:
    """Refuses quaternions that stand for no rotation, and says which they are."""
    bad = jnp.all(q == 0, axis=-1) | ~jnp.all(jnp.isfinite(q), axis=-1)
    refuse(
        bad,
        caller + " found a quaternion that is zero, NaN or infinite{where}, and so stands for no "
        "rotation. The identity is (1, 0, 0, 0).",
    )
    return bad
