"""Matrix products and convolutions in which one factor has masks."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from simjac._engine.jaxpr import jaxprs


def _alike(eqn: Any, side: int) -> tuple[Any, Any]:
    """The axes of each factor along which all entries reach the same results from `side`."""
    params = eqn.params
    if eqn.primitive.name == "dot_general":
        summed, batch = params["dimension_numbers"]
        rank = eqn.invars[1 - side].aval.ndim
        return summed[side], [axis for axis in range(rank) if axis not in batch[1 - side]]
    if params["feature_group_count"] == params["batch_group_count"] == 1:
        return params["dimension_numbers"][side][1], params["dimension_numbers"][1 - side][:2]
    return (), ()


def reached(eqn: Any, side: int, live: Any, bad: Any) -> tuple[Any, Any]:
    """The results that read a `live` entry of operand `side`; those where it meets a `bad` one."""

    def meet(a: Any, b: Any) -> Any:
        factors = [x.astype(eqn.invars[0].aval.dtype) for x in (a, b)]
        return jaxprs.bind(eqn, *factors[:: -1 if side else 1])[0] != 0

    own, others = _alike(eqn, side)
    found = meet(live.any(own, keepdims=True), jnp.ones_like(bad.any(others, keepdims=True)))
    nowhere = lambda: jnp.zeros_like(found, shape=eqn.outvars[0].aval.shape)
    return found, lax.cond(bad.any(), lambda: meet(live, bad), nowhere)
