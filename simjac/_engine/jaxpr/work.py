"""Estimates the nanoseconds that XLA takes for an equation."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import jaxprs_in_params

from simjac._engine import tuning
from simjac._engine.jaxpr import batch_axes, jaxprs, walk

VIEWS = frozenset("broadcast_in_dim reshape slice squeeze".split())  # free inside a fusion


def flops(eqn: Any) -> int:
    """Exact for a matrix product; otherwise one for each element of each result."""
    size = sum(var.aval.size for var in eqn.outvars)
    if eqn.primitive.name != "dot_general":
        return size
    (contracted, _), _ = eqn.params["dimension_numbers"]
    return 2 * size * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)


def is_unfused(eqn: Any) -> bool:
    """Whether XLA calls a library for it, which takes microseconds to start."""
    return eqn.primitive.name in ("conv_general_dilated", "dot_general", "fft", *batch_axes.MATRIX)


def updated(eqn: Any) -> int | None:
    """The entries that it writes, if it is an update, which XLA makes in place where it can."""
    is_scatter = eqn.primitive.name.startswith("scatter")
    is_update = is_scatter or eqn.primitive.name == "dynamic_update_slice"
    return eqn.invars[1 + is_scatter].aval.size if is_update else None


def updated_sizes(equations: Iterable[Any]) -> set[int]:
    """Of the arrays of which these equations change only a small part."""
    sizes = ((eqn.outvars[0].aval.size, n) for eqn in equations if (n := updated(eqn)))
    return {size for size, n in sizes if n <= tuning.COPIED_SHARE * size}


def time(eqn: Any, is_fused: bool = False, is_looped: bool = False) -> float:
    """For each column of a derivative."""
    name, size = eqn.primitive.name, sum(getattr(var.aval, "size", 0) for var in eqn.outvars)
    if is_looped and (entries := updated(eqn)) is not None:
        return tuning.FUSED_ENTRY_TIME * min(size, entries + tuning.COPIED_SHARE * size)
    if inner := list(jaxprs_in_params(eqn.params)):
        steps = tuning.WHILE_STEPS if name == "while" else eqn.params.get("length", 1)
        is_loop = is_looped or name in ("scan", "while")
        parts = [sum(time(own, True, is_loop) for own in jaxpr.eqns) for jaxpr in inner]
        is_inlined = is_fused and name == "jit" or is_looped and name == "scan"
        return (0 if is_inlined else size) + steps * (max(parts) if name == "cond" else sum(parts))
    is_index = not any(jaxprs.is_inexact(var.aval) for var in eqn.outvars)
    if is_fused and name in VIEWS or is_looped and (is_index or name == "convert_element_type"):
        return 0
    count = flops(eqn) if name == "dot_general" else 0
    if name == "conv_general_dilated":
        weights, (features, *_) = eqn.invars[1].aval, eqn.params["dimension_numbers"][1]
        count = 2 * size * weights.size // max(weights.shape[features], 1)
    elif name in batch_axes.MATRIX:
        count = 4 * size * eqn.invars[0].aval.shape[-1]
    entry = tuning.FUSED_ENTRY_TIME if is_fused and not count else tuning.DENSE_ENTRY_TIME
    return entry * size + tuning.FLOP_TIME * count


class Column(NamedTuple):
    """What one more column of a derivative costs: nanoseconds, and the most bytes alive at once."""

    time: float
    bytes: int


@dataclass
class _Life:
    bytes: int
    first: int
    last: int


def _reading_time(eqn: Any, moving: Sequence[Any]) -> float:
    """A product of two matrices may read far more than it gives."""
    if eqn.primitive.name != "dot_general" or min(var.aval.ndim for var in eqn.invars) < 2:
        return 0
    read = max(var.aval.size for var, own in zip(eqn.invars, moving) if own)
    return tuning.DENSE_ENTRY_TIME * max(read - eqn.outvars[0].aval.size, 0)


def of_a_column(function: jaxprs.Closed, moving: Collection[int]) -> Column:
    """Only what the `moving` operands reach counts. The factors of a solve, say, serve them all."""
    times, lives = list[float](), list[_Life]()

    def born(aval: Any) -> _Life | None:
        if not jaxprs.is_inexact(aval):
            return None
        lives.append(_Life(aval.size * aval.dtype.itemsize, len(times), len(times)))
        return lives[-1]

    def equation(eqn: Any, operands: list[_Life | None]) -> list[_Life | None]:
        if eqn.primitive.name == "stop_gradient" or not any(operands):
            return [None] * len(eqn.outvars)
        if (body := jaxprs.call_body(eqn)) is not None:
            return walk.propagate(body, operands, equation, lambda value, aval: None)
        times.append(time(eqn, True) + _reading_time(eqn, operands))
        for life in filter(None, operands):
            life.last = len(times)
        return [born(var.aval) for var in eqn.outvars]

    given = [born(var.aval) if i in moving else None for i, var in enumerate(function.jaxpr.invars)]
    walk.propagate(function, given, equation, lambda value, aval: None)
    changes = np.zeros(len(times) + 2, np.int64)
    for life in lives:
        changes[life.first] += life.bytes
        changes[life.last + 1] -= life.bytes
    return Column(sum(times), int(changes.cumsum().max()))
