"""Prepares code that JAX will differentiate, so that it gives the engine's answers, and quickly."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine.jaxpr import determinants, history, jaxprs, sealed, slopes, triangles

_MODES = lax.GatherScatterMode


def _clamped(eqn: Any, operand: Any, indices: Any, updates: Any) -> list[Any]:
    dims, sizes = eqn.params["dimension_numbers"], np.ones(operand.ndim, int)
    unspanned = *dims.inserted_window_dims, *dims.operand_batching_dims
    spanned = [d for d in range(operand.ndim) if d not in unspanned]
    sizes[spanned] = [updates.shape[d] for d in dims.update_window_dims]
    last = (operand.shape - sizes)[list(dims.scatter_dims_to_operand_dims)]
    last = np.minimum(last, np.iinfo(indices.dtype).max).astype(indices.dtype)
    last = np.broadcast_to(last, indices.shape)
    inside = eqn.replace(params=eqn.params | {"mode": _MODES.FILL_OR_DROP})
    return jaxprs.bind(inside, operand, jnp.clip(indices, 0, last), updates)


def _bounded(eqn: Any) -> Any:
    is_extreme = eqn.primitive.name in ("scatter-max", "scatter-min")
    if is_extreme and eqn.params["mode"] is _MODES.CLIP:  # JAX's rule counts ties without clipping
        return jaxprs.replaced(eqn, functools.partial(_clamped, eqn))
    if eqn.params.get("mode") is not _MODES.PROMISE_IN_BOUNDS:
        return eqn
    mode = _MODES.CLIP if eqn.primitive.name == "gather" else _MODES.FILL_OR_DROP
    return eqn.replace(params=eqn.params | {"mode": mode})


def with_true_bounds(eqn: Any) -> Any:
    """An index that is promised to be in range, and is not, is clamped by a read and dropped by a
    write. JAX's reverse mode does the opposite in each case, unless the equation says so."""
    return jaxprs.throughout(_bounded, eqn)


def for_jax(eqn: Any, jaxpr: Any) -> Any:
    """`jaxpr` is the one that holds the equation."""
    eqn = slopes.mended(determinants.mended(with_true_bounds(triangles.in_cholesky(eqn, jaxpr))))
    return history.shortened(sealed.in_scans(eqn))
