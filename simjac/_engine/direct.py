"""Calls of the derivative of a jitted function, which JAX's own dispatch can serve whole."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from simjac._engine import cache

# JAX keeps every executable of a function, so one whose shapes keep changing must not come here.
_MAX_TRACES = 4


class Unsuitable(Exception):
    """The call has something that must not pass through `jax.jit`, such as a static argument."""


# `jax.jit` raises the others before it runs anything, for a leaf that is no array.
REFUSALS = Unsuitable, TypeError, OverflowError


def jitted(key: Hashable, traced_call: Callable[..., tuple[Any, Any]]) -> Callable[..., Any]:
    """One jitted function for each key. `traced_call` gives the answer, and its plan."""
    traces = 0

    def derivative(*args: Any, **kwargs: Any) -> Any:
        nonlocal traces
        traces += 1
        if traces > _MAX_TRACES:
            raise Unsuitable
        try:
            answer, plan = traced_call(args, kwargs)
        except Exception as error:  # the usual route either copes, or raises it again
            raise Unsuitable from error
        cache.keep(itself(), plan)
        return answer

    found = cache.shared(key, lambda: jax.jit(derivative))
    itself = weakref.ref(found)
    return found
