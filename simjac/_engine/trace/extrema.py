"""The derivatives of a maximum or minimum over many values.

JAX finds the winner by `operand == result`. If a kernel computes the operand again, its last bit
may differ, and then nothing wins. So a few values are compared with each other instead, and many
are stored once, for both sides of the test to read.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from simjac._engine.trace import differentials

REDUCTIONS = {"reduce_max": jnp.greater_equal, "reduce_min": jnp.less_equal}
SCATTERS = frozenset({"scatter-max", "scatter-min"})
_MAX_COMPARED = 8


def by_pairs(eqn: Any) -> differentials.Function | None:
    """The differential of a short reduction. As in JAX, ties share it equally."""
    if eqn.primitive.name not in REDUCTIONS:
        return None
    beats, axes = REDUCTIONS[eqn.primitive.name], eqn.params["axes"]
    count = math.prod(eqn.invars[0].aval.shape[axis] for axis in axes)

    def rivals(array: Any) -> Any:
        last = jnp.moveaxis(array, axes, range(-len(axes), 0))
        return last.reshape(*eqn.outvars[0].aval.shape, count)

    def differential(primals: Sequence[Any], tangents: Sequence[Any], **_: Any) -> list[Any]:
        x, change = rivals(primals[0]), rivals(tangents[0])
        wins = beats(x[..., :, None], x[..., None, :]).all(-1).astype(x.dtype)
        return [jnp.sum(wins * change, -1) / jnp.sum(wins, -1)]

    return differential if count <= _MAX_COMPARED else None
