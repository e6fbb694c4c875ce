"""Finds the scans of traced code, each with those of its operands that are constant indices."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from simjac._engine import tuning
from simjac._engine.jaxpr import jaxprs
from simjac._engine.jaxpr.fingerprint import fingerprint
from simjac._engine.passes.lanes import folding, values
from simjac._engine.request import Request
from simjac._engine.scans import costs, step

Lazy = Callable[[], Any] | None  # a constant, which is computed only if a scan reads it


def _lazy(value: Any, aval: Any) -> Lazy:
    return None if isinstance(value, jax.core.Tracer) else lambda: values.constant(value, aval)


def _folded(eqn: Any, operands: Sequence[Any]) -> list[Lazy]:
    if not (all(operands) and folding.is_foldable(eqn, [])):
        return [None] * len(eqn.outvars)
    results = functools.cache(lambda: folding.fold(eqn, [own() for own in operands]))
    return [functools.partial(lambda i: results()[i], i) for i in range(len(eqn.outvars))]


def _bound(function: jaxprs.Closed, operands: Sequence[Lazy]) -> dict[Any, Lazy]:
    jaxpr = function.jaxpr
    consts = {var: _lazy(value, var.aval) for var, value in zip(jaxpr.constvars, function.consts)}
    return consts | dict(zip(jaxpr.invars, operands))


def _passed(eqn: Any, operands: Sequence[Lazy]) -> tuple[dict[Any, Lazy], int]:
    """The constants of the code inside an equation, and about how often that runs."""
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        fixed = operands[: jaxprs.scan_groups(eqn)[0]]
        return _bound(jaxprs.closed(params["jaxpr"]), fixed), params["length"]
    if name == "while":
        fixed = jaxprs.while_parts(eqn, operands)[1]
        return _bound(jaxprs.closed(params["body_jaxpr"]), fixed), tuning.ASSUMED_CHUNKS
    body = jaxprs.call_body(eqn)
    return {} if body is None else _bound(body, operands), 1


def _with_indices(eqn: Any, operands: Sequence[Lazy]) -> jaxprs.Closed:
    """The body, which ignores the operands that it now holds as constants."""
    body, fixed = jaxprs.closed(eqn.params["jaxpr"]), operands[: jaxprs.scan_groups(eqn)[0]]
    avals = [var.aval for var in body.jaxpr.invars]
    known = {i: own() for i, own in enumerate(fixed) if own and not jaxprs.is_inexact(avals[i])}
    if not known:
        return body
    return jaxprs.trace(lambda *args: body(*[known.get(i, x) for i, x in enumerate(args)]), avals)


class Scans:
    """Keeps the code of one plan's recurrences loaded."""

    def __init__(self, request: Request) -> None:
        self._request, self._compiled = request, dict[Hashable, step.Code | None]()

    def _code(self, eqn: Any, operands: Sequence[Lazy], runs: int) -> step.Code | None:
        if eqn.primitive.name != "scan" or not step.is_possible(eqn):
            return None
        if not costs.is_worth_planning(eqn, runs):
            return None
        body = _with_indices(eqn, operands)
        shape = eqn.params["length"], eqn.params["reverse"], jaxprs.scan_groups(eqn)
        try:
            key = shape, fingerprint(body, 0)
        except TypeError:
            return None
        if key not in self._compiled:
            self._compiled[key] = step.compiled(eqn, body, self._request)
        return self._compiled[key]

    def _native(self, known: dict[Any, Lazy], runs: int, eqn: Any) -> Any:
        read = lambda var: _lazy(var.val, var.aval) if isinstance(var, Literal) else known.get(var)
        operands = list(map(read, eqn.invars))
        known.update(zip(eqn.outvars, _folded(eqn, operands)))
        if code := self._code(eqn, operands, runs):
            return jaxprs.replaced(eqn, code)
        if not jaxprs.has_scan(eqn):
            return eqn
        inner, repeats = _passed(eqn, operands)
        return jaxprs.map_inner(eqn, functools.partial(self._native, inner, runs * repeats))

    def run(self, fun: step.Code, *args: Any) -> list[Any]:
        """`fun(*args)`, which nothing may transform any further."""
        traced = jaxprs.pruned(jaxprs.closed(jax.make_jaxpr(fun)(*args)))
        return traced.mapped(functools.partial(self._native, _bound(traced, []), 1))(*args)
