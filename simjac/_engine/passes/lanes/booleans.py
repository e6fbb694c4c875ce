"""Products with a boolean, which select: False times infinity is 0, as under `jax.jit`.

XLA turns such a product into a select, and programs rely on it, as jax-md's Ewald sums do.
"""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine.jaxpr import jaxprs, products
from simjac._engine.jaxpr.rewrites import Rewrite
from simjac._engine.passes.lanes import values
from simjac._engine.passes.lanes.grid import shrink
from simjac._engine.passes.lanes.movement import MOVES
from simjac._engine.passes.lanes.values import Complex, Value

_KEEPING = frozenset({*MOVES, "convert_element_type", "copy", "device_put", "stop_gradient"})
# The operand that changes nothing, as in `1.0 * mask`.
_NEUTRAL = {"mul": 1, "add": 0}


def _handle(value: Value) -> Any:
    return value.real if isinstance(value, Complex) else value


def _selected(mask: Any, other: Any, dtype: Any) -> Any:
    shape = jnp.broadcast_shapes(mask.shape, other.shape)
    which = jnp.broadcast_to(mask if mask.dtype == bool else mask.real != 0, shape)
    return lax.select(which, jnp.broadcast_to(other.astype(dtype), shape), jnp.zeros(shape, dtype))


def _dot(eqn: Any, side: int) -> Rewrite:
    """XLA multiplies elementwise for an inner product, and where there is nothing to sum."""
    contracted, batch = eqn.params["dimension_numbers"]
    shapes, out = [var.aval.shape for var in eqn.invars], eqn.outvars[0].aval
    depth = [shapes[0][axis] for axis in contracted[0]]
    if math.prod(depth) > 1 and out.ndim > len(batch[0]):
        return None

    def product(*operands: Any) -> Any:
        dimensions, ranks = eqn.params["dimension_numbers"], list(map(len, shapes))
        aligned = [products.aligned(dimensions, i, x, ranks) for i, x in enumerate(operands)]
        terms = _selected(aligned[side], aligned[1 - side], out.dtype)
        return terms.sum(range(out.ndim, terms.ndim))

    return product


class Booleans:
    """Remembers which numbers are booleans, converted and moved. A constant shows no such thing."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def _among(self, eqn: Any, args: Sequence[Value]) -> list[bool]:
        return [
            var.aval.dtype == bool or id(_handle(arg)) in self._known
            for var, arg in zip(eqn.invars, args)
        ]

    def follow(self, eqn: Any, args: Sequence[Value], results: Sequence[Value]) -> None:
        name = eqn.primitive.name
        is_boolean = name in _KEEPING and all(self._among(eqn, args))
        if name in _NEUTRAL:
            is_boolean = any(
                found and isinstance(other, np.ndarray) and (shrink(other) == _NEUTRAL[name]).all()
                for found, other in zip(self._among(eqn, args), args[::-1])
            )
        if is_boolean:
            self._known.update((id(own), own) for own in map(_handle, results))

    def rewrite(self, eqn: Any, args: Sequence[Value]) -> Rewrite:
        name = eqn.primitive.name
        if name not in ("mul", "div", "dot_general") or not jaxprs.is_inexact(eqn.outvars[0].aval):
            return None
        found, dtype = self._among(eqn, args), eqn.outvars[0].aval.dtype
        if name == "div":
            # XLA multiplies by the reciprocal of a constant.
            applies = found[0] and values.is_constant(args[1])
            return (lambda mask, by: _selected(mask, 1 / by, dtype)) if applies else None
        if not any(found):
            return None
        side = found.index(True)
        if name == "dot_general":
            return _dot(eqn, side)
        return lambda *operands: _selected(operands[side], operands[1 - side], dtype)
