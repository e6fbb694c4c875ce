"""Prepares code that JAX will differentiate, so that it gives the engine's answers, and quickly."""

from typing import Any

from jax import lax

from simjac._engine.jaxpr import determinants, history, jaxprs, sealed, slopes, triangles

_MODES = lax.GatherScatterMode


def _bounded(eqn: Any) -> Any:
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
