"""Reads from a call's indices the `max_degree` that it needs, and picks the plan for that."""

import functools
import operator
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp

from simjac._common.operands import known
from simjac._common.primitives import standard_promotion
from simjac._engine import limits
from simjac._engine.backends import runtime
from simjac._engine.compiled import Compiled
from simjac._engine.entry import Entry, entry
from simjac._engine.passes.lanes import values

_MEANING = "the most times that one value occurs in an index array, such as an atom's neighbours"
_MAX_KEPT = 4  # plans for other degrees, of one function


def checked(max_degree: Any) -> int | None:
    if max_degree is None:
        return None
    try:
        if not isinstance(max_degree, bool) and 0 < operator.index(max_degree) <= limits.MAX_INDEX:
            return operator.index(max_degree)
    except TypeError:
        pass
    raise ValueError(
        f"max_degree must be a positive integer, not traced, or None, but is {max_degree!r}. "
        f"It is {_MEANING}."
    )


def _rounded_up(degree: int) -> int:
    """To four binary digits, so that a list which changes a little keeps its plan."""
    step = 1 << max(degree.bit_length() - 4, 0)
    return -(-degree // step) * step


class _Reader:
    """Runs only the part of a plan that finds its degree."""

    def __init__(self, compiled: Compiled) -> None:
        planned = compiled.planned
        wanted = list(planned.program.degrees.values())
        steps = compiled.steps_for(wanted)
        read = {buffer for step in steps for buffer in step.inputs}
        self._needed = [i for i, own in enumerate(planned.inputs) if read.intersection(own)]
        buffers = planned.buffers(self._needed)

        def largest(*operands: Any) -> jax.Array:
            flats = [flat for operand in operands for flat in values.flatten(operand)]
            with standard_promotion():
                found = runtime.run(steps, dict(zip(buffers, flats)), wanted, {})
                return jnp.concatenate(found).max()

        self._largest = jax.jit(largest)
        self._is_pure = not (compiled.summary.has_effects or compiled.summary.is_collective)

    def __call__(self, operands: Sequence[Any]) -> int | None:
        """None if an operand that decides it has no value."""
        # The plan of a `Job` has further operands.
        given = [known(operands[i]) if i < len(operands) else None for i in self._needed]
        if not self._is_pure or any(x is None or type(x) is jax.ShapeDtypeStruct for x in given):
            return None
        with jax.core.eval_context():
            return int(self._largest(*given))


_readers: WeakKeyDictionary[Compiled, _Reader] = WeakKeyDictionary()
_others: WeakKeyDictionary[Entry, Any] = WeakKeyDictionary()


def _with_degree(first: Entry, degree: int) -> Entry:
    """Recent ones live as long as the first."""
    if first not in _others:
        function, request = first.function, first.request
        make = lambda degree: entry(function, request._replace(max_degree=degree))
        _others[first] = functools.lru_cache(_MAX_KEPT)(make)
    try:
        return _others[first](degree)
    except limits.TooLargeError as error:
        advice = f"The indices are traced, so pass max_degree=, {_MEANING}."
        advice = f"It was planned for max_degree={degree}, {_MEANING}." if degree else advice
        raise limits.TooLargeError(f"{error} {advice}") from None


def fitted(first: Entry, operands: Sequence[Any], max_degree: int | None) -> Entry:
    """A plan that holds for these operands, or else one that gives NaN where it does not."""
    found = first
    while found.compiled.summary.has_degree:
        if found.compiled not in _readers:
            _readers[found.compiled] = _Reader(found.compiled)
        degree = _readers[found.compiled](operands)
        if degree is None:
            return found if max_degree else _with_degree(first, 0)
        if degree <= found.request.max_degree:
            break
        if max_degree:
            raise ValueError(
                f"max_degree is {max_degree}, but these indices need at least {degree}. It is "
                f"{_MEANING}. Raise it, and put any padding out of range."
            )
        # One join may depend on another, so the new plan is asked again.
        found = _with_degree(first, _rounded_up(degree))
    return found
