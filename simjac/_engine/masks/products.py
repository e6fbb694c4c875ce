"""Matrix products and convolutions in which one factor has masks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine import tuning
from simjac._engine.jaxpr import jaxprs, products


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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _term_by_term(dimensions: Any, side: int, x: Any, live: Any, other: Any) -> tuple[Any, Any]:
    x, live, other = (
        products.aligned(dimensions, i, own, (x.ndim, other.ndim)[:: -1 if side else 1])
        for i, own in ((side, x), (side, live), (1 - side, other))
    )
    summed = range(x.ndim - len(dimensions[0][0]), x.ndim)
    return jnp.where(live, x * other, 0).sum(summed), live.any(summed)


def masked(eqn: Any, side: int, x: Any, live: Any, other: Any) -> tuple[Any, Any]:
    """The result and its mask, where operand `side` is x. A NaN spoils only what it meets."""
    out, order = eqn.outvars[0].aval, slice(None, None, -1 if side else 1)
    if eqn.primitive.name == "dot_general" and x.dtype == other.dtype == out.dtype:
        if out.size * products.sizes(eqn)[2] <= tuning.MAX_BLOCK_PRODUCT:
            return _term_by_term(eqn.params["dimension_numbers"], side, x, live, other)

    def meet(*masks: Any) -> Any:
        return (
            jaxprs.bind(eqn, *[m.astype(y.dtype) for m, y in zip(masks, (x, other))][order])[0] != 0
        )

    bad, (own, others) = ~jnp.isfinite(other), _alike(eqn, side)
    found = meet(live.any(own, keepdims=True), jnp.ones_like(bad.any(others, keepdims=True)))
    nowhere = lambda: jnp.zeros_like(found, shape=out.shape)
    spoilt = lax.cond(bad.any(), lambda: meet(live, bad), nowhere)
    (y,) = jaxprs.bind(eqn, *[x, jnp.where(bad, 0, other)][order])
    # A factor, unlike a term, spoils any further derivative too.
    return y * jnp.where(spoilt, np.nan, 1).astype(y.dtype), found
