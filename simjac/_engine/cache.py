"""Shares plans between derivative functions, where their traces are the same.

So `sj.grad(f)(x)` in a loop, or under several transformations, traces each time but plans once.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable

import jax

from simjac._engine import registry
from simjac._engine.executable import Executable
from simjac._engine.planner import Request
from simjac._engine.trace import jaxprs
from simjac._engine.trace.fingerprint import fingerprint

_MAX_PLANS, _MAX_BYTES = 32, 2**28
_NODE_BYTES = 400

_recent: OrderedDict[Hashable, Executable] = OrderedDict()
_lock = threading.Lock()


def context() -> Hashable:
    """All that a plan depends on, apart from the function and the request."""
    config = jax.config
    return registry.revision(), config.jax_enable_x64, config.jax_default_matmul_precision  # type: ignore[attr-defined]


def _bytes(executable: Executable) -> int:
    nodes = executable.planned.program.nodes
    constants = sum(getattr(const, "nbytes", 0) for const in executable.function.consts)
    return nodes.table_bytes + _NODE_BYTES * len(nodes) + constants + 8 * executable.planned.nnz


def executable(function: jaxprs.Closed, request: Request) -> Executable:
    try:
        key = (fingerprint(function), request, context())
    except TypeError:
        return Executable(function, request)
    with _lock:
        found = _recent.get(key)
    found = found or Executable(function, request)
    with _lock:
        _recent[key] = found
        _recent.move_to_end(key)
        while len(_recent) > _MAX_PLANS or sum(map(_bytes, _recent.values())) > _MAX_BYTES:
            _recent.popitem(last=False)
    return found
