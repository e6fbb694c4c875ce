"""Finds float32 numbers so large or small that JAX's rules may underflow on the way to a result.

A planet's orbit in metres has a Hessian well inside the range of float32, but the second derivative
by r³ on the way to it is not.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from simjac._engine.jaxpr import jaxprs, walk

_NARROW = np.dtype(np.float32), np.dtype(np.complex64)
# A few powers of a number between these stay in range.
_SMALLEST, _LARGEST = 2.0**-30, 2.0**20
_SMALLEST_RESULT = float(np.sqrt(np.finfo(np.float32).tiny))
_LONG = frozenset({"cond", "scan", "shard_map", "while"})
_COPIES = frozenset({"broadcast_in_dim", "convert_element_type", "neg", "pvary"})
# A number in one of these is a bound or a tolerance, and sets no scale. Nor does a small term.
_BOUNDS = frozenset("clamp eq ge gt le lt max min ne pad select_n".split())
_SUMS = frozenset({"add", "sub"})
_WITH_SERIES = "scipy/linalg", "scipy/special"  # JAX's own, whose coefficients set no scale


def _is_narrow(x: Any) -> bool:
    return getattr(x, "dtype", np.dtype(bool)) in _NARROW


def is_at_risk(eqn: Any) -> bool:
    """Whether it holds long float32 code, such as a loop."""
    long = (own for own in jaxprs.nested_equations(eqn) if own.primitive.name in _LONG)
    return any(_is_narrow(var.aval) for own in long for var in own.outvars)


def _is_extreme(size: Any) -> Any:
    return (size > _LARGEST) | (size > 0) & (size < _SMALLEST)


def _size(x: Any, numpy: Any = jnp) -> Any:
    return numpy.where(numpy.isfinite(x), numpy.abs(x), 0).max(initial=0)


def in_operands(args: Sequence[Any]) -> Any:
    return _is_extreme(jnp.array([_size(x) for x in args if _is_narrow(x)])).any()


def _bodies(eqn: Any) -> list[jaxprs.Closed]:
    if inner := eqn.params.get("executable"):  # one of the engine's own derivatives
        return [inner.function]
    parts = (p for own in eqn.params.values() for p in (own if isinstance(own, tuple) else [own]))
    return [jaxprs.closed(p) for p in parts if isinstance(p, core.Jaxpr | core.ClosedJaxpr)]


def in_constants(function: jaxprs.Closed) -> bool:
    found = False

    def run(code: jaxprs.Closed, sizes: Sequence[float]) -> list[float]:
        """Each value is the size of a constant, or 1."""
        is_skipped = jaxprs.name_in_jax(code.jaxpr).startswith(_WITH_SERIES)
        count = len(code.jaxpr.invars)
        operands = [*[1.0] * count, *sizes][len(sizes) :]  # a body takes the last ones
        is_float = lambda aval: isinstance(aval, jax.core.ShapedArray) and jaxprs.is_inexact(aval)
        size = lambda x, aval: float(_size(x, np)) if is_float(aval) and not is_skipped else 1.0
        return walk.propagate(code, operands, equation, size)

    def equation(eqn: Any, sizes: list[float]) -> list[float]:
        nonlocal found
        name = eqn.primitive.name
        if name in _COPIES:
            return sizes[:1]
        if (body := jaxprs.call_body(eqn)) is not None:
            return run(body, sizes)
        if bodies := _bodies(eqn):
            for body in bodies:
                run(body, sizes)
        elif name not in _BOUNDS:
            own = [size for size, var in zip(sizes, eqn.invars) if _is_narrow(var.aval)]
            found |= any(_is_extreme(max(size, 1) if name in _SUMS else size) for size in own)
        return [1.0] * len(eqn.outvars)

    run(function, [])
    return found


def are_in_range(results: Sequence[Any]) -> Any:
    """Something may have underflowed if all are tiny, or overflowed if one is not finite."""
    if not (sizes := [jnp.abs(y).max(initial=0) for y in results if _is_narrow(y)]):
        return True
    largest = functools.reduce(jnp.maximum, sizes)
    return (largest > _SMALLEST_RESULT) & jnp.isfinite(largest)
