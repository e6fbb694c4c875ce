"""The one FFI target, which finds a call's kernel by its content, and loads it if it is missing.

XLA cannot forget a target, and a serialised executable holds only a target's name. So a call
carries its kernel's source as a constant operand, the last but one. Then the machine code can be
unloaded with its plan, and the executable runs in any process that has imported simjac.

That operand is a 64-bit key, a 64-bit length, and so many bytes of compressed text.
"""

import atexit
import contextlib
import ctypes
import functools
import struct
import time
import weakref
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np

from simjac._engine import disk
from simjac._engine.backends.cpu import runtime, underflow
from simjac._engine.backends.llvm import abi, frames, host
from simjac._engine.backends.llvm.ir import Function, Module

TARGET = "simjac_kernel"
QUICK = "; quick\n"  # a comment that may begin a source; see `host.Effort`

_HEADER = struct.Struct("<qq")
_SLOTS, _PROBES = 2**14, 8
_FAILED_PRECONDITION = 9
_EXIT_SECONDS = 30
_REFUSAL = (
    "simjac cannot load a kernel of this executable. It was compiled for another processor, or by "
    "another version of simjac. Compile it again here, or with backend='xla'."
)


class _Table(NamedTuple):
    slots: Any  # each is 0, or the address of a kernel's key and handler
    running: ctypes.c_int64  # calls that may be reading a slot, or inside a kernel
    library: Any


class Code:
    """Keeps a kernel loaded."""

    def __init__(self, operand: np.ndarray) -> None:
        self.operand, self._libraries = operand, list[Any]()
        table = register()
        library = self._library(is_second=False)
        self.handler = library["handler"]
        first = _key(operand) % _SLOTS
        # With no free slot, each call asks `_link`.
        slot = next((at for at in range(first, first + _PROBES) if not table.slots[at]), None)
        if slot is not None:
            table.slots[slot] = library["record"]
        weakref.finalize(self, _retire, slot, self._libraries).atexit = False

    def _library(self, is_second: bool) -> Any:
        context, source = zlib.decompress(self.operand[_HEADER.size :].data).decode().split("\n", 1)
        if context != identity():
            raise ValueError(_REFUSAL)
        record = f"@record = constant {{i64, ptr}} {{i64 {_key(self.operand)}, ptr @handler}}\n"
        imports = runtime.symbols(host.target()) | {
            underflow.LINK: register().library[underflow.LINK]
        }
        effort: host.Effort = "quick" if source.startswith(QUICK) else "usual"
        text = record + underflow.form(source, is_second)
        self._libraries.append(host.load(text, ["handler", "record"], imports, effort))
        return self._libraries[-1]

    @functools.cached_property
    def second_handler(self) -> int:
        """Of its second form; see `underflow`."""
        return self._library(is_second=True)["handler"]

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self.operand,)


_loaded: weakref.WeakValueDictionary[int, Code] = weakref.WeakValueDictionary()
_linked: dict[int, Code] = {}  # for executables that have no plan in this process
_retired: list[Any] = []


def _retire(slot: int | None, libraries: list[Any]) -> None:
    if slot is not None:
        register().slots[slot] = 0
    _retired.extend(libraries)


def identity() -> str:
    """Of what a kernel is compiled for, and linked to."""
    return disk.name_of(host.target(), runtime.identity())


def pack(source: str) -> np.ndarray:
    text = f"{identity()}\n{source}"
    key, body = int(disk.name_of(text)[:15], 16), zlib.compress(text.encode(), 1)
    return np.frombuffer(_HEADER.pack(key, len(body)) + body, np.uint8)


def _key(operand: np.ndarray) -> int:
    return _HEADER.unpack_from(operand.data)[0]


def load(operand: np.ndarray) -> Code:
    with host.LOCK:
        # These had left the table before the count was read, so no later call can find them.
        count = len(_retired)
        if not register().running.value:
            for _ in range(count):
                _retired.pop(0).close()
        if (code := _loaded.get(_key(operand))) is None:
            code = _loaded[_key(operand)] = Code(operand)
        return code


def _operand_at(address: int) -> np.ndarray:
    length = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))[1]
    return np.frombuffer(ctypes.string_at(address, _HEADER.size + length), np.uint8)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def _link(address: int) -> int | None:
    try:
        operand = _operand_at(address)
        return _linked.setdefault(_key(operand), load(operand)).handler
    except Exception:  # none can pass through XLA, which is given the refusal instead
        return None


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def _link_widened(address: int) -> int:
    operand = _operand_at(address)
    with host.LOCK:
        # A call may outlive its plan.
        code = _loaded.get(_key(operand)) or _linked.setdefault(_key(operand), load(operand))
        return code.second_handler


def _write_callback(module: Module, name: str) -> None:
    """A function that calls the Python one in `name`_target, or gives null once that is gone."""
    module.globals[f"{name}_target"] = f"@{name}_target = global ptr null"
    code = Function(module, name, ["ptr"], "ptr")
    target = code.effect(f"load atomic ptr, ptr @{name}_target seq_cst, align 8", "ptr")
    call = lambda: [code.effect(f"call ptr {target.name}({code.parameters[0]})", "ptr")]
    code.finish(*code.either(target.compare("ne", 0), call, lambda: [target]))


def _close(targets: list[ctypes.c_void_p], running: ctypes.c_int64) -> None:
    """A call that is still queued at exit would wait for Python, which waits for XLA's threads."""
    for target in targets:
        target.value = None
    deadline = time.monotonic() + _EXIT_SECONDS
    while running.value and time.monotonic() < deadline:
        time.sleep(0.001)


_CALLBACKS = {"simjac_link": _link, underflow.LINK: _link_widened}


def _source() -> str:
    module = Module()
    module.globals["slots"] = f"@slots = global [{_SLOTS + _PROBES} x ptr] zeroinitializer"
    module.globals["running"] = "@running = global i64 0"
    module.globals["refusal"] = f'@refusal = constant [{len(_REFUSAL) + 1} x i8] c"{_REFUSAL}\\00"'
    for name in _CALLBACKS:
        _write_callback(module, name)
    code = Function(module, "dispatch", ["ptr"], "ptr")
    (frame,), null = code.parameters, code.constant(0, "ptr")
    handler, error = code.allocate("ptr", 1), code.allocate("ptr", 1)
    handler.store(null)
    error.store(null)
    count = lambda step: code.effect(f"atomicrmw add ptr @running, i64 {step} seq_cst", "i64")
    with code.when(~frames.answer_query(frame)):
        count(1)
        operand = frames.operand_from_last(frame, 2)
        key = operand.load("i64")
        with code.count(0, _PROBES) as probe:
            slot = code.symbol("slots").at((key & (_SLOTS - 1)) + probe, "ptr")
            record = code.effect(f"load atomic ptr, {slot} seq_cst, align 8", "ptr")
            with code.when(record.compare("ne", 0)):
                with code.when(record.load("i64").compare("eq", key)):
                    handler.store(record.at(8).load("ptr"))
        with code.when(handler.load("ptr").compare("eq", 0)):
            handler.store(code.call("simjac_link", operand, result="ptr"))
        found = handler.load("ptr")
        with code.when(found.compare("ne", 0)):
            code.lines.append(f"call void {found.name}({frame})")
        with code.when(found.compare("eq", 0)):
            reason = dict(
                message=code.symbol("refusal"), errc=code.constant(_FAILED_PRECONDITION, "i32")
            )
            error.store(
                code.effect(f"call ptr {frames.xla(frame, 'Error_Create', **reason)}", "ptr")
            )
        count(-1)
    code.finish(error.load("ptr"))
    return module.source()


@functools.cache
def register() -> _Table:
    abi.check_system()
    names = [f"{name}_target" for name in _CALLBACKS]
    library = host.load(_source(), ["dispatch", "slots", "running", underflow.LINK, *names], {})
    running = ctypes.c_int64.from_address(library["running"])
    targets = [ctypes.c_void_p.from_address(library[name]) for name in names]
    for target, callback in zip(targets, _CALLBACKS.values()):
        target.value = ctypes.cast(callback, ctypes.c_void_p).value
    atexit.register(_close, targets, running)
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(library["dispatch"])
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")
    slots = (ctypes.c_uint64 * (_SLOTS + _PROBES)).from_address(library["slots"])
    return _Table(slots, running, library)


# If this fails, the first derivative says why; see `selftest`.
with contextlib.suppress(Exception):
    register()
