"""Wraps an equation that cannot be scalarised as a call, a vertex of the coarse graph."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from simjac._engine.graph.program import Call, Layout
from simjac._engine.lanes import values
from simjac._engine.lanes.scalariser import Scalariser
from simjac._engine.lanes.values import Value
from simjac._engine.trace import batch_axes, differentials, jaxprs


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


def _pullback_jaxpr(eqn: Any, moving: Sequence[int]) -> Any:
    inexact = [i for i, var in enumerate(eqn.outvars) if jaxprs.is_inexact(var.aval)]
    count = len(eqn.invars)

    def pull(*args: Any) -> Any:
        fun = differentials.restricted(jaxprs.as_function(eqn), args[:count], moving, inexact)
        return jax.vjp(fun, *[args[i] for i in moving])[1](list(args[count:]))

    avals = [var.aval for var in (*eqn.invars, *(eqn.outvars[i] for i in inexact))]
    return jaxprs.trace(pull, avals).jaxpr


def _has_rules(eqn: Any) -> bool:
    return any(e.primitive.name in jaxprs.CUSTOM_CALLS for e in jaxprs.nested_equations(eqn))


def _layouts(eqn: Any, moving: Sequence[int], counts: Sequence[int]) -> list[Layout]:
    """`counts` says how many buffers each operand, then each result, has."""
    pullback = functools.cache(lambda: _pullback_jaxpr(eqn, moving)) if _has_rules(eqn) else None
    try:
        found = batch_axes.independent_axes(eqn, moving, pullback)
    except differentials.NO_RULE:
        # No reverse mode, as in a while loop, so no custom_vjp whose pullback could mix a batch.
        found = batch_axes.independent_axes(eqn, moving, None)
    layouts = []
    for i, (var, count) in enumerate(zip((*eqn.invars, *eqn.outvars), counts)):
        axes = [(operands + results)[i] for operands, results in found]
        layouts += [Layout(var.aval.shape, tuple(a for a in axes if a is not None))] * count
    return layouts


def call(
    s: Scalariser,
    eqn: Any,
    args: Sequence[Value],
    *,
    needs_cotangents: bool = False,
    fusable: bool = False,
    fun: Callable[..., Sequence[Any]] | None = None,
    results: Sequence[Any] | None = None,
) -> list[Value]:
    """The results of `eqn`, loaded from a call. `fun` and `results` replace it by other code."""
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
        )
    )
    return [values.of_buffers(s, own, aval) for own, aval in zip(outputs, avals)]
