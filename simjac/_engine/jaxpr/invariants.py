"""Tells which floats of typed code are the same on every device, under `shard_map`.

A type that varies along no axis does not say so: the engine's own values have it too. Those meet
varying ones only at its marks, and any others at JAX's casts and collectives.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

_SHARED = "shared"
_OPENED = frozenset("call closed_call cond eval_jaxpr jit remat2 scan simjac_sealed while".split())


def _varies(var: Any) -> bool:
    return bool(hasattr(var.aval, "manual_axis_type") and var.aval.manual_axis_type.varying)


def _is_plain_float(var: Any) -> bool:
    is_array = isinstance(var, core.Var) and hasattr(var.aval, "manual_axis_type")
    return is_array and jnp.issubdtype(var.aval.dtype, jnp.inexact) and not _varies(var)


def _carries(eqn: Any, body: Any) -> Iterator[tuple[Any, Any]]:
    """Stacked operands and results have one axis more than in the body."""
    whole = lambda inner, outer: [a for a, b in zip(inner, outer) if a.aval.ndim == b.aval.ndim]
    results = whole(body.outvars[::-1], eqn.outvars[::-1])
    return zip(results, whole(body.invars[::-1], eqn.invars[::-1]))


def _links(eqn: Any, scope: object) -> Iterator[list[Any]]:
    """Groups of variables that are all shared, or all the engine's. Each goes with its scope,
    since one body may be called from both."""
    name, ends = eqn.primitive.name, [*eqn.invars, *eqn.outvars]
    within = lambda own, *found: [(own, var) for var in found if _is_plain_float(var)]
    if name not in _OPENED:
        yield within(scope, *ends) + [_SHARED] * (name != "simjac_mark" and any(map(_varies, ends)))
        return
    params = {key: value for key, value in eqn.params.items() if key != "cond_jaxpr"}
    for body in core.jaxprs_in_params(params):
        inner = object()
        for a, b in (*zip(body.invars[::-1], eqn.invars[::-1]), *zip(body.outvars, eqn.outvars)):
            yield within(inner, a) + within(scope, b)
        if name in ("scan", "while"):
            yield from (within(inner, *pair) for pair in _carries(eqn, body))
        for own in body.eqns:
            yield from _links(own, inner)


def shared(equations: Sequence[Any]) -> set[Any]:
    """The variables whose cotangents these equations may sum over the devices."""
    neighbours = defaultdict[Any, list[Any]](list)
    for link in (link for eqn in equations for link in _links(eqn, None)):
        for member in link:
            neighbours[member] += link
    found, pending = set[Any](), neighbours.pop(_SHARED, [])
    while pending:
        found.add(member := pending.pop())
        pending += neighbours.pop(member, [])
    return {var for scope, var in found - {_SHARED} if scope is None}
