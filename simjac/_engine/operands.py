"""Chooses which constants of a trace become operands, so that a new float needs no new plan.

A constant is worth more to the planner than an operand: it folds, and its zeros are structure. So a
closed-over float stays one until an un-jitted call has seen it change.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from simjac._engine import limits
from simjac._engine.entry import Entry, entry
from simjac._engine.jaxpr import constants, jaxprs
from simjac._engine.jaxpr.constants import Path
from simjac._engine.jaxpr.fingerprint import digest
from simjac._engine.request import Request

_MAX_HISTORIES = 1024


class _History(NamedTuple):
    """Of the floats in the traces of one piece of code."""

    steady: dict[Path, Hashable]  # the digests of those that have not changed
    varying: set[Path]


_histories: OrderedDict[Hashable, _History] = OrderedDict()
_lock = threading.Lock()


def is_being_compiled() -> bool:
    """Whether this runs under `jit`, or in the body of a loop, where constants freeze."""
    return isinstance(lax.stop_gradient_p.bind(np.float32(0)), jax.core.Tracer)


def _history(key: Hashable, floats: dict[Path, Any]) -> _History:
    with _lock:
        if key not in _histories:
            _histories[key] = _History({p: digest(value) for p, value in floats.items()}, set())
        _histories.move_to_end(key)
        if len(_histories) > _MAX_HISTORIES:
            _histories.popitem(last=False)
        return _histories[key]


def _sparsity(planned: Entry) -> Any:
    plan = planned.compiled.summary
    return plan.nnz, [pattern.is_traced for pattern in plan.patterns]


def planned(
    function: jaxprs.Closed, request: Request, given: set[Path], code: Hashable | None
) -> tuple[list[Any], Entry]:
    """The values of the constants that have become operands, and the plan that takes them first.

    Those are the `given` ones, outer tracers, and what has changed in other traces of `code`.
    """
    found = constants.found_in(function)
    given = given | {path for path, constant in found.items() if constant.is_tracer}

    def taking(paths: set[Path]) -> tuple[list[Any], Entry]:
        chosen = {path: found[path] for path in sorted(paths)}
        moved = tuple(tuple(len(chosen) + i for i in own) for own in request.arguments)
        own = entry(constants.lifted(function, chosen), request._replace(arguments=moved))
        return [constant.operand for constant in chosen.values()], own

    # An order of the vertices belongs to one graph.
    if code is None or not isinstance(request.order, str):
        return taking(given)
    floats = {p: c.value for p, c in found.items() if jaxprs.is_inexact(c.aval) and p not in given}
    key = code, request, constants.outline(function), frozenset(given)
    steady, varying = _history(key, floats)
    changed = {path for path, old in list(steady.items()) if digest(floats[path]) != old}
    usual = given | varying
    for path in changed:
        steady.pop(path, None)
    if changed:
        try:
            wider = taking(usual | changed)
            # Coordinates may decide indices, and a matrix may be mostly zeros.
            if not request.sparse or _sparsity(wider[1]) == _sparsity(taking(usual)[1]):
                varying |= changed
                return wider
        except limits.TooLargeError:
            pass
    return taking(usual)
