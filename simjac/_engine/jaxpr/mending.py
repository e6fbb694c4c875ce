"""Prepares code that JAX will differentiate, so that it gives the engine's answers, and quickly."""

from typing import Any

from jax import lax

from simjac._engine.jaxpr import determinants, history, jaxprs, sealed

_MODES = lax.GatherScatterMode


def with_true_bounds(eqn: Any) -> Any:
    """An index that is promised to be in range, and is not, is clamped by a read and dropped by a
    write. JAX's reverse mode does the opposite in each case, unless the equation says so."""
    if eqn.params.get("mode") is not _MODES.PROMISE_IN_BOUNDS:
        return jaxprs.map_inner(eqn, with_true_bounds) if jaxprs.holds_code(eqn) else eqn
    mode = _MODES.CLIP if eqn.primitive.name == "gather" else _MODES.FILL_OR_DROP
    return eqn.replace(params=eqn.params | {"mode": mode})


def for_jax(eqn: Any) -> Any:
    return history.shortened(sealed.in_scans(determinants.mended(with_true_bounds(eqn))))
