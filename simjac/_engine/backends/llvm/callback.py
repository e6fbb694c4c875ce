"""Lets machine code call Python, from any thread, until Python exits."""

import atexit
import ctypes
import time
from collections.abc import Callable
from typing import Any

from simjac._engine.backends.llvm.ir import Value

_EXIT_SECONDS = 30


def _close(target: ctypes.c_void_p, running: ctypes.c_int64) -> None:
    """A call that is still queued at exit would wait for Python, which waits for XLA's threads."""
    target.value = None
    deadline = time.monotonic() + _EXIT_SECONDS
    while running.value and time.monotonic() < deadline:
        time.sleep(0.001)


class Callback:
    """From an address and a number to an address; or to null, if it fails or Python is exiting."""

    def __init__(self, fun: Callable[[int, int], int]) -> None:
        def call(address: int, number: int) -> int | None:
            try:
                return fun(address, number)
            except Exception:  # none can pass through machine code
                return None

        self.symbol = f"python{fun.__name__}"
        self._call = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(call)

    def write_call(self, address: Value, number: int) -> Value:
        code = address.code
        code.module.globals[self.symbol] = f"@{self.symbol} = global ptr null"
        target = code.effect(f"load atomic ptr, ptr @{self.symbol} seq_cst, align 8", "ptr")
        call = lambda: [code.effect(f"call ptr {target.name}({address}, i64 {number})", "ptr")]
        return code.either(target.compare("ne", 0), call, lambda: [target])[0]

    def connect(self, library: Any, running: ctypes.c_int64) -> None:
        """`library` exports `symbol`, and `running` counts its calls that may reach Python."""
        target = ctypes.c_void_p.from_address(library[self.symbol])
        target.value = ctypes.cast(self._call, ctypes.c_void_p).value
        atexit.register(_close, target, running)
