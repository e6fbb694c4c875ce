"""The one cache of plans.

Whatever is still in use can be found again by its key. Beyond that only a few recent plans are
kept alive, so that `sj.grad(f)(x)` in a loop plans once, and old plans are freed.
"""

import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import jax

from simjac._engine import registry

T = TypeVar("T")

_MAX_HOLDERS, _MAX_BYTES = 64, 2**27
_settings = operator.attrgetter(
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)

_alive: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_recent: OrderedDict[Any, Any] = OrderedDict()
_lock = threading.Lock()


def context() -> Hashable:
    """All that a plan depends on, apart from the function and the request."""
    return registry.revision(), _settings(jax.config), jax.sharding.get_abstract_mesh()


def shared(key: Hashable, make: Callable[[], T]) -> T:
    """What was made for this key, if it is still alive."""
    with _lock:
        found = _alive.get(key)
    if found is None:
        made = make()
        with _lock:
            found = _alive.setdefault(key, made)
    return found


def keep(holder: Any, plan: Any) -> None:
    """Keeps alive a plan, or a function that runs it, until others displace it.

    The latest two plans are kept whatever their size, so that calls can alternate.
    """
    displaced = []  # freed outside the lock
    with _lock:
        is_new = holder not in _recent
        _recent[holder] = plan
        _recent.move_to_end(holder)
        held = lambda: sum(own.bytes for own in [*dict.fromkeys(reversed(_recent.values()))][2:])
        while is_new and (len(_recent) > _MAX_HOLDERS or held() > _MAX_BYTES):
            displaced.append(_recent.popitem(last=False))
