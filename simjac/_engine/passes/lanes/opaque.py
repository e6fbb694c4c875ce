"""Wraps an equation that cannot be scalarised as a call, a vertex of the coarse graph."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from simjac._engine.ir.program import Call, Layout
from simjac._engine.jaxpr import batch_axes, jaxprs
from simjac._engine.passes.lanes import values
from simjac._engine.passes.lanes.scalariser import Scalariser
from simjac._engine.passes.lanes.values import Value


def describe(eqn: Any) -> str:
    line = jaxprs.source_line(eqn)
    return f"'{eqn.primitive.name}'" + (f" at {line}" if line else "")


def _flops(eqn: Any) -> int:
    """Exact for a matrix product; otherwise one for each element of each result."""
    size = sum(var.aval.size for var in eqn.outvars)
    if eqn.primitive.name != "dot_general":
        return size
    (contracted, _), _ = eqn.params["dimension_numbers"]
    return 2 * size * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)


def _has_rules(eqn: Any) -> bool:
    return any(e.primitive.name in jaxprs.CUSTOM_CALLS for e in jaxprs.nested_equations(eqn))


def _decides(eqn: Any) -> bool:
    """Whether it gives an index or a boolean, or holds code, which might use one."""
    holds_code = any(own is not eqn for own in jaxprs.nested_equations(eqn))
    return holds_code or not all(jaxprs.is_inexact(var.aval) for var in eqn.outvars)


def _layouts(eqn: Any, moving: Sequence[int], counts: Sequence[int]) -> list[Layout]:
    """`counts` says how many buffers each operand, then each result, has."""
    found = batch_axes.independent_axes(eqn, moving, _has_rules(eqn))
    layouts = []
    for i, (var, count) in enumerate(zip((*eqn.invars, *eqn.outvars), counts)):
        axes = [(operands + results)[i] for operands, results in found]
        layouts += [Layout(var.aval.shape, tuple(a for a in axes if a is not None))] * count
    return layouts


def _factors(eqn: Any) -> list[tuple[Layout, Layout]]:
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
    results: Sequence[Any] | None = None,
) -> list[Value]:
    """The results of `eqn`, loaded from a call. `fun` and `results` replace it by other code.

    A spare call runs only under an outer transformation, so its operands need not be strict.
    """
    operands = [values.to_buffers(s, arg) for arg in args]
    inputs = list(itertools.chain(*operands))
    linear = any(buffer.linear for buffer in inputs)
    moving = [i for i, own in enumerate(operands) if any(buffer.active for buffer in own)]
    avals = [var.aval for var in eqn.outvars] if results is None else results
    outputs = [values.new_buffers(aval, bool(moving), linear) for aval in avals]
    constants = [arg if values.is_constant(arg) else None for arg in args]
    bound = fun or jaxprs.as_function(eqn)

    def on_flat(*flat: Any) -> list[Any]:
        pending = iter(flat)
        arrays = [
            values.unflatten([next(pending) for _ in own], var.aval)
            if own
            else values.as_array(known)
            for own, known, var in zip(operands, constants, eqn.invars)
        ]
        return [piece for result in bound(*arrays) for piece in values.flatten(result)]

    counts = [len(own) for own in operands + outputs]
    s.program.add_call(
        Call(
            on_flat,
            inputs,
            list(itertools.chain(*outputs)),
            _flops(eqn),
            functools.cache(lambda: _layouts(eqn, moving, counts)),
            describe(eqn) if moving else "",
            needs_cotangents,
            fusable,
            bool(eqn.effects),
            _has_rules(eqn),
            not is_spare and _decides(eqn),
            _factors(eqn) if eqn.primitive.name == "dot_general" and counts == [1, 1, 1] else (),
        )
    )
    return [values.of_buffers(s, own, aval) for own, aval in zip(outputs, avals)]
