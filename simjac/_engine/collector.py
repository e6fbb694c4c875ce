"""Puts off Python's full garbage collections while a plan is made.

Planning makes many objects that last, so Python would search the whole heap again and again, for a
fifth of the time. Young objects are still collected, and the thresholds are put back.
"""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 2**30


@contextlib.contextmanager
def put_off() -> Iterator[None]:
    before = gc.get_threshold()
    if before[2] == _NEVER:  # by an outer plan, or by another thread's
        yield
        return
    gc.set_threshold(*before[:2], _NEVER)
    try:
        yield
    finally:
        if (now := gc.get_threshold())[2] == _NEVER:
            gc.set_threshold(*now[:2], before[2])
