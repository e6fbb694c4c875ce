"""Wraps an equation that cannot be scalarised as a call, a vertex of the coarse graph."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np
from jax.extend.core import jaxprs_in_params

from simjac._engine import masks
from simjac._engine.ir.program import Call, Equation, Layout
from simjac._engine.jaxpr import batch_axes, extremes, jaxprs, mending, parameters, shards, work
from simjac._engine.passes.lanes import values
from simjac._engine.passes.lanes.scalariser import Scalariser
from simjac._engine.passes.lanes.values import Value

# Those whose pattern `sweep.reach` can find.
_STRUCTURED = frozenset(
    "cond conv_general_dilated dot_general reduce_window_sum scan select_and_gather_add "
    "select_and_scatter_add".split()
)
_WINDOWS = "conv_", "reduce_window_", "select_and_"


def describe(eqn: Any) -> str:
    line = jaxprs.source_line(eqn)
    return f"'{eqn.primitive.name}'" + (f" at {line}" if line else "")


def _is_structured(eqn: Any, moving: Sequence[int]) -> bool:
    if eqn.primitive.name not in _STRUCTURED or not moving:
        return False
    if eqn.effects or shards.types_of(eqn) or parameters.has_new_names(eqn):
        return False
    bodies = jaxprs_in_params(eqn.params)
    avals = [var.aval for own in (eqn, *bodies) for var in (*own.invars, *own.outvars)]
    is_one_buffer = lambda a: a.size and (values.lane_dtype(a.dtype) or a.dtype) == a.dtype
    return all(map(is_one_buffer, avals))


def _has_nan(value: Any) -> TypeGuard[np.ndarray]:
    is_lane_float = isinstance(value, np.ndarray) and value.dtype in (np.float32, np.float64)
    return is_lane_float and not np.isfinite(value).all()


def _has_rules(eqn: Any) -> bool:
    return any(e.primitive.name in jaxprs.CUSTOM_CALLS for e in jaxprs.nested_equations(eqn))


def _has_fine_masks(eqn: Any) -> bool:
    """Any other call is a product, or every entry of a batch element reads all the others."""
    name = eqn.primitive.name
    if name == "custom_linear_solve":
        return masks.selects(jaxprs.closed(eqn.params["jaxprs"].matvec).jaxpr)
    is_local = name in batch_axes.CUMULATIVE or name.startswith(_WINDOWS)
    return is_local or name in ("cond", "scan", "shard_map", "while")


def _decides(eqn: Any) -> bool:
    """Whether it gives an index or a boolean, or holds code, which might use one."""
    return jaxprs.holds_code(eqn) or not all(jaxprs.is_inexact(var.aval) for var in eqn.outvars)


def _is_linear(eqn: Any, moving: Sequence[int]) -> bool:
    name = eqn.primitive.name
    if not moving or parameters.has_new_names(eqn):
        return False
    if name == "custom_linear_solve":
        given = sum(eqn.params["const_lengths"])
        return min(moving) >= given and len(eqn.outvars) == len(eqn.invars) - given
    return name in ("conv_general_dilated", "dot_general") and len(moving) == 1


def _work(eqn: Any, is_linear: bool) -> float:
    """With a fixed matrix, a solve runs only one of its four functions."""
    if is_linear and eqn.primitive.name == "custom_linear_solve":
        solve = jaxprs.closed(eqn.params["jaxprs"].solve).jaxpr
        return sum(work.time(own, True) for own in solve.eqns)
    return work.time(eqn)


def _layouts(eqn: Any, moving: Sequence[int], counts: Sequence[int]) -> list[Layout]:
    """`counts` says how many buffers each operand, then each result, has."""
    found = batch_axes.independent_axes(eqn, moving, _has_rules(eqn))
    layouts = []
    for i, (var, count) in enumerate(zip((*eqn.invars, *eqn.outvars), counts)):
        axes = [(operands + results)[i] for operands, results in found]
        layouts += [Layout(var.aval.shape, tuple(a for a in axes if a is not None))] * count
    return layouts


def factors(eqn: Any) -> list[tuple[Layout, Layout]]:
    contracted, batch = eqn.params["dimension_numbers"]
    shared, start, found = range(len(batch[0])), len(batch[0]), []
    for var, summed, paired in zip(eqn.invars, contracted, batch):
        free = [axis for axis in range(var.aval.ndim) if axis not in (*summed, *paired)]
        output = Layout(eqn.outvars[0].aval.shape, (*shared, *range(start, start + len(free))))
        found.append((Layout(var.aval.shape, (*paired, *free)), output))
        start += len(free)
    return found


def call(
    s: Scalariser,
    eqn: Any,
    args: Sequence[Value],
    *,
    needs_cotangents: bool = False,
    fusable: bool = False,
    is_spare: bool = False,
    fun: Callable[..., Sequence[Any]] | None = None,
    hasty: Callable[..., Sequence[Any]] | None = None,
    results: Sequence[Any] | None = None,
) -> list[Value]:
    """The results of `eqn`, loaded from a call. `fun` and `results` replace it by other code.

    A spare call runs only under an outer transformation, so its operands need not be strict.
    """
    if eqn.primitive.name == "dot_general":
        # As a buffer, a constant's NaN can be cleared where it is masked.
        args = [s.of_constant(arg) if _has_nan(arg) else arg for arg in args]
    operands = [values.to_buffers(s, arg) for arg in args]
    inputs = list(itertools.chain(*operands))
    linear = any(buffer.linear for buffer in inputs)
    moving = [i for i, own in enumerate(operands) if any(buffer.active for buffer in own)]
    avals = [var.aval for var in eqn.outvars] if results is None else results
    outputs = [values.new_buffers(aval, bool(moving), linear) for aval in avals]
    constants = [arg if values.is_constant(arg) else None for arg in args]
    bound = fun or jaxprs.as_function(mending.with_true_bounds(eqn) if moving else eqn)

    def on_flat(bound: Callable[..., Any], *flat: Any) -> list[Any]:
        pending = iter(flat)
        arrays = [
            values.unflatten([next(pending) for _ in own], var.aval)
            if own
            else values.as_array(known)
            for own, known, var in zip(operands, constants, eqn.invars)
        ]
        return [piece for result in bound(*arrays) for piece in values.flatten(result)]

    is_plain = results is None and not needs_cotangents and _is_structured(eqn, moving)
    ends = [i for i, own in enumerate(operands) if own], [len(args) + i for i in range(len(avals))]
    differentials = [i for i, own in enumerate(operands) if any(buffer.linear for buffer in own)]
    is_linear = (
        results is None and not needs_cotangents and _is_linear(eqn, differentials or moving)
    )
    counts = [len(own) for own in operands + outputs]
    s.program.has_scans |= jaxprs.has_scan(eqn)
    s.program.may_underflow |= extremes.is_at_risk(eqn)
    stage = Call(
        functools.partial(on_flat, bound),
        inputs,
        list(itertools.chain(*outputs)),
        work.flops(eqn),
        functools.cache(lambda: _layouts(eqn, moving, counts)),
        describe(eqn) if moving else "",
        needs_cotangents,
        fusable,
        bool(eqn.effects),
        _has_rules(eqn),
        not is_spare and _decides(eqn),
        factors(eqn) if eqn.primitive.name == "dot_general" and counts == [1, 1, 1] else (),
        equation=Equation(eqn, constants, moving, ends) if is_plain else None,
        work=_work(eqn, is_linear),
        is_linear=is_linear,
        is_one_operation=not jaxprs.holds_code(eqn),
        is_collective=shards.exchanges_floats(eqn),
    )
    if hasty:
        stage.hasty = dataclasses.replace(stage, fun=functools.partial(on_flat, hasty))
        stage.has_fine_masks = stage.selects = True
    elif results is None and _has_fine_masks(eqn) and s.program.selects():
        stage.has_fine_masks, stage.selects = True, masks.selects(eqn)
    s.program.add_call(stage)
    return [values.of_buffers(s, own, aval) for own, aval in zip(outputs, avals)]
