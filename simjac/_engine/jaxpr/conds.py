"""Chooses whether a `cond` stays whole, or runs every branch and selects, which can be fused."""

import functools
import math
from collections.abc import Callable
from typing import Any

from simjac._engine import tuning
from simjac._engine.jaxpr import batch_axes, idle, jaxprs, products, work

# They may loop without end, or call out.
_UNSAFE = frozenset({"while", "scan", "pure_callback", "ffi_call", "platform_index"})
_POLYNOMIAL = frozenset(
    "add broadcast_in_dim cond convert_element_type dot_general eq iota jit mul neg sub "
    "transpose".split()
)


def _is_matrix_polynomial(inner: list[Any]) -> bool:
    """Of large matrices. It has no sparsity to find, and nothing to mask."""
    found = [own for own in inner if own.primitive.name == "dot_general"]
    is_large = any(min(products.sizes(own)[1:]) > tuning.MAX_UNKNOWNS for own in found)
    return is_large and {own.primitive.name for own in inner} <= _POLYNOMIAL


def _is_dense(eqn: Any) -> bool:
    """Whether it is a large operation that lanes can neither fuse nor find sparse."""
    name = eqn.primitive.name
    if name == "fft":
        return math.prod(eqn.params["fft_lengths"]) > tuning.SHORT
    return name in batch_axes.MATRIX and eqn.invars[0].aval.shape[-1] > tuning.MAX_UNKNOWNS


def _is_layer(eqn: Any) -> bool:
    name = eqn.primitive.name
    is_deep = name == "dot_general" and products.sizes(eqn)[2] > tuning.SHORT
    return (
        is_deep or name == "conv_general_dilated" and eqn.invars[1].aval.size > tuning.MAX_STENCIL
    )


def _is_wasteful(branches: list[jaxprs.Closed], is_sparse: bool) -> bool:
    """Whether much of the work is in operations that run as in JAX, and may not be needed."""

    def times(counts: Callable[[Any], bool]) -> list[float]:
        inner = [jaxprs.all_equations(branch.jaxpr) for branch in branches]
        return [sum(map(work.time, filter(counts, own))) for own in inner]

    layers = [] if is_sparse else sorted(times(_is_layer))[:-1]
    longest = max(sum(work.time(eqn, True) for eqn in own.jaxpr.eqns) for own in branches)
    return sum(times(_is_dense)) + sum(layers) > tuning.MAX_IDLE_SHARE * longest


def as_selects(eqn: Any, is_sparse: bool) -> Callable[..., Any] | None:
    inner = list(jaxprs.nested_equations(eqn))
    branches = list(map(jaxprs.closed, eqn.params["branches"]))
    if eqn.effects or any(own.primitive.name in _UNSAFE for own in inner):
        return None
    if _is_matrix_polynomial(inner) or _is_wasteful(branches, is_sparse):
        return None
    return functools.partial(idle.select, branches)
