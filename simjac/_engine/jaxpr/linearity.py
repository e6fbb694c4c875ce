"""Proves that a backward pass is linear in its cotangents.

JAX transposes `g + x` as it does `g`, so a transpose that succeeds is not yet a proof. What is left
to show is that every term has a cotangent in it.
"""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from simjac._engine.jaxpr import jaxprs, shards, walk


class _Kind(enum.IntEnum):
    """A sum has the greatest kind of its terms."""

    ZERO = 0
    LINEAR = 1
    OTHER = 2


_SUMS = frozenset(
    "add add_any sub complex concatenate stack pad select_n dynamic_update_slice scatter "
    "scatter-add scatter-sub scatter-mul".split()
)
_KEEPING_ZERO = shards.CASTS | frozenset(
    "broadcast_in_dim convert_element_type copy mul neg reduce_sum reshape slice squeeze "
    "transpose".split()
)


class _NotLinear(Exception):
    pass


def _constant(value: Any) -> _Kind:
    is_number = jax.dtypes.issubdtype(jax.typeof(value).dtype, np.number)
    is_known = is_number and not isinstance(value, jax.core.Tracer)
    return _Kind.ZERO if is_known and not np.any(value) else _Kind.OTHER


def _sum(kinds: Sequence[_Kind]) -> _Kind:
    if _Kind.LINEAR in kinds and _Kind.OTHER in kinds:
        raise _NotLinear
    return max(kinds)


def _scan(eqn: Any, kinds: list[_Kind]) -> list[_Kind]:
    consts, carried = jaxprs.scan_groups(eqn)
    body, last = eqn.params["jaxpr"], consts + carried
    step = lambda carry: _follow(body, kinds[:consts] + carry + kinds[last:])
    return walk.settled(step, kinds[consts:last], _sum)


def _equation(eqn: Any, kinds: list[_Kind]) -> list[_Kind]:
    name, count = eqn.primitive.name, len(eqn.outvars)
    floats = [kind for kind, var in zip(kinds, eqn.invars) if jaxprs.is_inexact(var.aval)]
    if (body := jaxprs.call_body(eqn)) is not None:
        return _follow(body, kinds)
    if name in jaxprs.CUSTOM_CALLS:
        return _follow(eqn.params["call_jaxpr"], kinds)
    if name == "optimization_barrier":
        return kinds
    if name == "gather" and np.nan_to_num(eqn.params["fill_value"] or 0):
        return [_sum([kinds[0], _Kind.OTHER])]
    if name == "cond":
        return list(map(_sum, zip(*(_follow(own, kinds[1:]) for own in eqn.params["branches"]))))
    if name == "scan":
        return _scan(eqn, kinds)
    if name in _SUMS and floats:
        return [_sum(floats)]
    if _Kind.LINEAR not in kinds:
        return [
            _Kind.ZERO if name in _KEEPING_ZERO and _Kind.ZERO in kinds else _Kind.OTHER
        ] * count
    if not any(jaxprs.is_inexact(var.aval) for var in eqn.outvars):
        raise _NotLinear
    return [_Kind.LINEAR if jaxprs.is_inexact(var.aval) else _Kind.OTHER for var in eqn.outvars]


def _follow(traced: Any, kinds: Sequence[_Kind]) -> list[_Kind]:
    return walk.propagate(traced, kinds, _equation, lambda value, aval: _constant(value))


def has_no_constant_term(pullback: Any) -> bool:
    """Of a jaxpr that JAX can transpose, and whose operands are all cotangents."""
    try:
        return _Kind.OTHER not in _follow(pullback, [_Kind.LINEAR] * len(pullback.jaxpr.invars))
    except _NotLinear:
        return False
