"""Chooses the simpler code, if any, that stands for an equation with these operands."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from simjac._engine import loops, tuning
from simjac._engine.jaxpr import (
    batch_axes,
    conds,
    jaxprs,
    parameters,
    products,
    rewrites,
    windows,
    work,
)
from simjac._engine.jaxpr.rewrites import Rewrite
from simjac._engine.passes.lanes import layers, primitives, structure, values
from simjac._engine.passes.lanes.scalariser import Scalariser
from simjac._engine.passes.lanes.values import Value

_DECOMPOSITIONS = frozenset({"eig", "eigh", "qr", "schur", "svd"})


def rewrite(
    s: Scalariser, eqn: Any, args: Sequence[Value], moving: Sequence[int], jaxpr: Any
) -> Rewrite:
    """`jaxpr` is the one that holds the equation."""
    name = eqn.primitive.name
    if name.startswith(("bcoo_", "bcsr_")):
        return products.of_sparse_arrays(eqn)
    if not parameters.are_understood(eqn):
        return None
    if name == "scatter-mul":
        return rewrites.scaled_places(eqn, moving)
    if eqn.outvars and values.is_complex(eqn.outvars[0].aval):
        if name in rewrites.COMPLEX_REWRITES:
            return rewrites.COMPLEX_REWRITES[name](eqn)
        if name == "div" and moving:
            return rewrites.complex_quotient
        if name == "dot_general" and primitives.is_small_product(s, eqn):
            return products.by_parts(eqn)
    if name == "dot_general" and products.sizes(eqn)[2] > tuning.SHORT:
        factors = zip(args, eqn.params["dimension_numbers"][0])
        return products.without_zeros(eqn, [structure.support(s, *own) for own in factors])
    if name == "conv_general_dilated":
        room = math.inf if s.budget.is_sparse else tuning.MAX_MAPPED_SIZE
        thin = windows.without_zero_taps(eqn, structure.support(s, args[1]), room)
        if thin or layers.has_many_weights(s, eqn, args):
            return thin
    if name in batch_axes.CUMULATIVE and not _is_accumulated_in_lanes(s, eqn, moving):
        return None
    if name == "cond":
        return _cond(s, eqn, args[0])
    if name == "scan" and moving:
        return _scan(s, eqn, _known(args), moving)
    if name == "while" and moving:
        return loops.as_scan(eqn, _known(args)) or loops.without_gauges(eqn, jaxpr)
    return rewrites.REWRITES[name](eqn) if name in rewrites.REWRITES else None


def _known(args: Sequence[Value]) -> list[Any]:
    return [arg if values.is_constant(arg) else None for arg in args]


def _is_accumulated_in_lanes(s: Scalariser, eqn: Any, moving: Sequence[int]) -> bool:
    """Of the long cumulative operations, only a sum has a derivative that XLA compiles quickly."""
    length = eqn.invars[0].aval.shape[eqn.params["axis"]]
    shows_triangle = s.budget.is_sparse and length <= tuning.MAX_TRIANGLE
    gains = eqn.primitive.name != "cumsum" or shows_triangle
    return length <= tuning.MAX_UNROLLED_STEPS or bool(moving) and gains


def _cond(s: Scalariser, eqn: Any, index: Value) -> Rewrite:
    if not isinstance(index, np.ndarray):
        return conds.as_selects(eqn, s.budget.is_sparse)
    branches = eqn.params["branches"]
    branch = jaxprs.closed(branches[int(np.clip(index, 0, len(branches) - 1))])
    return lambda index, *operands: branch(*operands)


def _scan(s: Scalariser, eqn: Any, known: Sequence[Any], moving: Sequence[int]) -> Rewrite:
    if in_two := loops.drawn_first(eqn, moving):
        return in_two
    if not s.budget.batched_loops and batch_axes.has_small_blocks(eqn, moving):
        return None
    if not _gains_nothing_unrolled(s, eqn) and (short := rewrites.REWRITES["scan"](eqn)):
        return short
    if _fits_in_a_lane(s, eqn, moving):
        s.widen()
        return rewrites.unrolled_scan(eqn)
    found = loops.restated(eqn, known, moving, s.budget.is_sparse, s.budget.depth)
    return found or (rewrites.scan_by_parts(eqn) if s.budget.is_sparse else None)


def _gains_nothing_unrolled(s: Scalariser, eqn: Any) -> bool:
    """Whether each step would hold its own copy of a call that is slow to compile."""

    def most_copies(inner: Any) -> float:
        name = inner.primitive.name
        if name in _DECOMPOSITIONS and min(inner.invars[0].aval.shape[-2:]) > tuning.MAX_UNKNOWNS:
            return tuning.MAX_COPIED_DECOMPOSITIONS
        is_long = name == "scan" and inner.params["length"] > tuning.MAX_UNROLLED_STEPS
        return tuning.MAX_COPIED_LOOPS if is_long and _is_a_small_loop(s, inner) else math.inf

    length, carried = eqn.params["length"], jaxprs.scan_groups(eqn)[1]
    is_short = carried and length <= tuning.MAX_UNROLLED_STEPS
    body = jaxprs.all_equations(jaxprs.closed(eqn.params["jaxpr"]).jaxpr)
    return bool(is_short) and any(length > most_copies(inner) for inner in body)


def _is_a_small_loop(s: Scalariser, eqn: Any) -> bool:
    """One with a large state gains from being the outermost, as a sweep enters only that."""
    consts, carried = jaxprs.scan_groups(eqn)
    state = [consts + k for k in range(carried) if jaxprs.is_inexact(eqn.outvars[k].aval)]
    is_small = state and 0 < loops.state_size(eqn) < tuning.MIN_SWEPT_BODY
    return bool(is_small) and not _fits_in_a_lane(s, eqn, state)


def _fits_in_a_lane(s: Scalariser, eqn: Any, moving: Sequence[int]) -> bool:
    """Whether a scan is a batch of small loops, which can be swept if they are too broad."""
    inner = list(jaxprs.nested_equations(eqn))
    # A step with no library call in it is nearly as quick in a loop, and compiles far sooner.
    is_fused = not any(map(work.is_unfused, inner))
    most = tuning.MAX_UNROLLED_EQUATIONS if is_fused else tuning.MAX_EQUATIONS_IN_A_LANE
    is_short = s.budget.swept and 0 < eqn.params["length"] * len(inner) <= most
    return bool(
        is_short
        and not eqn.effects
        and batch_axes.has_small_blocks(eqn, moving, tuning.MAX_LANE_SIDE)
    )
