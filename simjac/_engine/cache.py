"""Shares plans between derivative functions, where their traces are the same.

So `sj.grad(f)(x)` in a loop, or under several transformations, traces each time but plans once.
"""

import copy
import functools
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

import jax

from simjac._engine import registry
from simjac._engine.executable import Executable
from simjac._engine.planner import Request
from simjac._engine.trace import jaxprs
from simjac._engine.trace.fingerprint import fingerprint

_MAX_PLANS, _MAX_BYTES = 32, 2**28
_NODE_BYTES = 400
_settings = operator.attrgetter(
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)

_recent: OrderedDict[Hashable, Executable] = OrderedDict()
# The same plans, with their custom rules compared by code.
_by_code: WeakValueDictionary[Hashable, Executable] = WeakValueDictionary()
_lock = threading.Lock()


def context() -> Hashable:
    """All that a plan depends on, apart from the function and the request."""
    return registry.revision(), _settings(jax.config)


def _bytes(executable: Executable) -> int:
    nodes = executable.planned.program.nodes
    constants = sum(getattr(const, "nbytes", 0) for const in executable.function.consts)
    return nodes.table_bytes + _NODE_BYTES * len(nodes) + constants + 8 * executable.planned.nnz


def _borrowed(lender: Executable, own: Callable[[], Executable]) -> Executable:
    """A transformation may reach rules deeper than were compared, so it gets a plan of its own."""

    def run(*args: Any) -> list[Any]:
        is_traced = any(isinstance(arg, jax.core.Tracer) for arg in args)
        return (own() if is_traced else lender).jitted(*args)

    borrower = copy.copy(lender)
    borrower.jitted = run
    return borrower


def executable(function: jaxprs.Closed, request: Request) -> Executable:
    try:
        key = (fingerprint(function), request, context())
    except TypeError:
        return Executable(function, request)
    if key in _recent or not jaxprs.contains(function.jaxpr, jaxprs.CUSTOM_CALLS):
        return _remembered(key, function, request)
    own = functools.cache(lambda: _remembered(key, function, request))
    code = fingerprint(function, 2 if request.kind == "hessian" else 1), *key[1:]
    if lender := _by_code.get(code):
        return _borrowed(lender, own)
    _by_code[code] = own()
    return own()


def _remembered(key: Hashable, function: jaxprs.Closed, request: Request) -> Executable:
    with _lock:
        found = _recent.get(key)
    found = found or Executable(function, request)
    with _lock:
        _recent[key] = found
        _recent.move_to_end(key)
        while len(_recent) > _MAX_PLANS or sum(map(_bytes, _recent.values())) > _MAX_BYTES:
            _recent.popitem(last=False)
    return found
