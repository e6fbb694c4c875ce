"""Turns a difference of two entries of a cumulative sum into a sum of what lies between them.

That is how moving averages and sums over segments are often written. As it stands, each entry would
seem to depend on everything before it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from simjac._engine import tuning
from simjac._engine.jaxpr import jaxprs, parameters
from simjac._engine.passes.lanes import folding, values
from simjac._engine.passes.lanes.grid import Grid
from simjac._engine.passes.lanes.movement import MOVES
from simjac._engine.passes.lanes.scalariser import Scalariser
from simjac._engine.passes.lanes.values import Value

_MOVES = frozenset({*MOVES, "copy", "dynamic_slice", "dynamic_update_slice", "gather", "scatter"})


class _Source(NamedTuple):
    """`terms` has a row of flat positions in the `operand` for each sum, in the order of adding.

    If it `is_shifted`, one number has been added to all the sums.
    """

    operand: Grid
    terms: np.ndarray
    is_shifted: bool = False


class _Prefix(NamedTuple):
    """For each element, how far its sum goes in the flat `terms`: 0 for a zero, NaN if unknown.

    As floats, the ends can go through the very equations that move the elements.
    """

    source: _Source
    ends: np.ndarray


def _of_sum(eqn: Any, operand: Grid) -> _Prefix | None:
    dtype, axis = eqn.outvars[0].aval.dtype, eqn.params["axis"]
    if dtype != operand.dtype or dtype.kind != "f" or operand.size > 2 ** np.finfo(dtype).nmant:
        return None
    terms = np.moveaxis(np.arange(operand.size, dtype=np.int32).reshape(operand.shape), axis, -1)
    terms = terms.reshape(-1, terms.shape[-1])[:, :: -1 if eqn.params["reverse"] else 1]
    ends = np.empty(operand.shape, dtype)
    ends.flat[terms.ravel()] = 1 + np.arange(operand.size)
    return _Prefix(_Source(operand, terms), ends)


def _between(terms: np.ndarray, first: Any, second: Any) -> Callable[[Any], jax.Array] | None:
    """None unless each pair of ends lies in one row, and they are mostly near each other."""
    length, shape = terms.shape[1], np.broadcast_shapes(first.shape, second.shape)
    if np.isnan(first + second).any():
        return None
    low, high = np.sort(np.broadcast_arrays(first, second), 0).reshape(2, -1).astype(np.int64)
    row_starts = np.maximum(high - 1, 0) // length * length
    counts = high - np.maximum(low, row_starts)
    most = min(tuning.MAX_DENSITY * length * len(high), tuning.MAX_MAPPED_SIZE)
    if ((0 < low) & (low <= row_starts)).any() or not 0 < counts.sum() <= most:
        return None
    owners = np.arange(len(high), dtype=np.int32).repeat(counts)
    places = terms.flat[np.arange(len(owners)) + (high - counts.cumsum())[owners]]
    signs = np.where(first < second, -1, 1).astype(first.dtype)
    sums = lambda x: jnp.zeros(len(high), x.dtype).at[owners].add(x.ravel()[places])
    return lambda x: signs * sums(x).reshape(shape)


class Prefixes:
    """Follows the entries of cumulative sums as they are moved."""

    def __init__(self, scalariser: Scalariser) -> None:
        self._s = scalariser
        self._known: WeakKeyDictionary[Grid, _Prefix] = WeakKeyDictionary()

    def _found(self, args: Sequence[Value]) -> list[_Prefix | None]:
        return [self._known.get(arg) if isinstance(arg, Grid) else None for arg in args]

    def _ends(self, eqn: Any, args: Sequence[Value]) -> tuple[_Source, list[Any]] | None:
        """The operands, with ends in place of floats. None unless they are of one sum."""
        found = self._found(args)
        source = next((own.source for own in found if own), None)
        if source is None or not parameters.are_understood(eqn):
            return None
        operands: list[Any] = []
        for var, arg, own in zip(eqn.invars, args, found):
            if own and own.source is source:
                operands.append(own.ends)
            elif not values.is_constant(arg):
                return None
            elif jaxprs.is_inexact(var.aval):
                is_empty = (arg == 0) & (not source.is_shifted)
                operands.append(np.where(is_empty, 0, np.nan).astype(var.aval.dtype))
            else:
                operands.append(arg)
        return source, operands

    def _with_number(self, eqn: Any, args: Sequence[Value]) -> _Prefix | None:
        """Sums that are shifted or scaled by one number."""
        name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
        sides = zip(self._found(args), args[::-1], eqn.invars[::-1])
        for own, number, var in list(sides)[: 2 if name in ("add", "mul") else 1]:
            if own and not var.aval.shape and var.aval.dtype == own.ends.dtype == dtype:
                if name in ("add", "sub"):
                    return own._replace(source=own.source._replace(is_shifted=True))
                operand = self._s.apply(name, own.source.operand, *values.parts(self._s, number))
                return own._replace(source=own.source._replace(operand=operand))
        return None

    def follow(self, eqn: Any, args: Sequence[Value], results: Sequence[Value]) -> None:
        name, found = eqn.primitive.name, list[_Prefix | None]()
        if name == "cumsum" and isinstance(args[0], Grid) and parameters.are_understood(eqn):
            found = [_of_sum(eqn, args[0])]
        elif name in ("add", "sub", "mul", "div"):
            found = [self._with_number(eqn, args)]
        elif name in _MOVES and (given := self._ends(eqn, args)):
            # What a gather fills in is no end.
            fills = {"fill_value": np.nan} if eqn.params.get("fill_value") is not None else {}
            moved: Any = folding.fold(eqn.replace(params=eqn.params | fills), given[1])
            found = [_Prefix(given[0], ends) for ends in moved]
        self._known.update((y, own) for y, own in zip(results, found) if own and type(y) is Grid)

    def difference(self, eqn: Any, args: Sequence[Value]) -> tuple[jaxprs.Closed, Grid] | None:
        """Code for a subtraction, and its one operand."""
        if eqn.primitive.name != "sub" or not (given := self._ends(eqn, args)):
            return None
        (operand, terms, _), ends = given
        code = _between(terms, *ends)
        aval = jax.ShapeDtypeStruct(operand.shape, operand.dtype)
        return (jaxprs.trace(code, [aval]), operand) if code else None
