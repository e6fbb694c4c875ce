"""The one FFI target, which finds a call's kernel by its content, and loads it if it is missing.

XLA cannot forget a target, and a serialised executable holds only a target's name. So a call
carries its kernel's source as a constant operand, the last but one. Then the machine code can be
unloaded with its plan, and the executable runs in any process that has imported simjac.

That operand is a 64-bit key, a 64-bit length, and so many bytes of compressed text.
"""

import contextlib
import ctypes
import functools
import struct
import weakref
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np

from simjac._engine import disk
from simjac._engine.backends.cpu import runtime
from simjac._engine.backends.llvm import abi, frames, host
from simjac._engine.backends.llvm.callback import Callback
from simjac._engine.backends.llvm.ir import Function, Module, Value, at_precision

TARGET = "simjac_kernel"
QUICK = "; quick\n"  # a comment that may begin a source; see `host.Effort`

_HEADER = struct.Struct("<qq")
_SLOTS, _PROBES = 2**14, 8
_FAILED_PRECONDITION = 9
_REFUSAL = (
    "simjac cannot load a kernel of this executable. Unless Python is exiting, it was compiled for "
    "another processor or version of simjac. Compile it again here, or with backend='xla'."
)


class _Table(NamedTuple):
    slots: Any  # each is 0, or the address of a kernel's key and handler
    running: ctypes.c_int64  # calls that may be reading a slot, or inside a kernel
    library: Any


class Code:
    """Keeps a kernel loaded. It may have a second form, whose key is the next; see `underflow`."""

    def __init__(self, operand: np.ndarray) -> None:
        self.operand, self._libraries, self._slots = operand, dict[int, Any](), list[int]()
        weakref.finalize(self, _retire, self._slots, self._libraries).atexit = False

    def handler(self, form: int = 0) -> int:
        """Its address. It is compiled on the first request."""
        if form not in self._libraries:
            self._libraries[form] = self._library(form)
            slots, first = register().slots, (_key(self.operand) + form) % _SLOTS
            # With no free slot, each call asks `_link`.
            if free := [at for at in range(first, first + _PROBES) if not slots[at]]:
                self._slots.append(free[0])
                slots[free[0]] = self._libraries[form]["record"]
        return self._libraries[form]["handler"]

    def _library(self, form: int) -> Any:
        context, source = zlib.decompress(self.operand[_HEADER.size :].data).decode().split("\n", 1)
        if context != identity():
            raise ValueError(_REFUSAL)
        key = _key(self.operand) + form
        text = f"@record = constant {{i64, ptr}} {{i64 {key}, ptr @handler}}\n"
        text += at_precision(source, "double" if form else "float")
        effort: host.Effort = "quick" if source.startswith(QUICK) else "usual"
        return host.load(text, ["handler", "record"], runtime.symbols(host.target()), effort)

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self.operand,)


_loaded: weakref.WeakValueDictionary[int, Code] = weakref.WeakValueDictionary()
_linked: dict[int, Code] = {}  # for executables that have no plan in this process
_retired: list[Any] = []


def _retire(slots: list[int], libraries: dict[int, Any]) -> None:
    for slot in slots:
        register().slots[slot] = 0
    _retired.extend(libraries.values())


def identity() -> str:
    """Of what a kernel is compiled for, and linked to."""
    return disk.name_of(host.target(), runtime.identity(), _source())


def pack(source: str) -> np.ndarray:
    text = f"{identity()}\n{source}"
    key, body = int(disk.name_of(text)[:15], 16), zlib.compress(text.encode(), 1)
    return np.frombuffer(_HEADER.pack(key, len(body)) + body, np.uint8)


def _key(operand: np.ndarray) -> int:
    return _HEADER.unpack_from(operand.data)[0]


def load(operand: np.ndarray, is_spare: bool = False) -> Code:
    """A spare kernel may never run, so it is compiled by its first call."""
    with host.LOCK:
        # These had left the table before the count was read, so no later call can find them.
        count = len(_retired)
        if not register().running.value:
            for _ in range(count):
                _retired.pop(0).close()
        if (code := _loaded.get(_key(operand))) is None:
            code = _loaded[_key(operand)] = Code(operand)
        if not is_spare:
            code.handler()
        return code


@Callback
def _link(address: int, form: int) -> int:
    length = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))[1]
    operand = np.frombuffer(ctypes.string_at(address, _HEADER.size + length), np.uint8)
    with host.LOCK:
        code = _loaded.get(_key(operand)) or _linked.setdefault(_key(operand), load(operand))
        return code.handler(form)


def _run(frame: Value, form: int, error: Value) -> Value:
    """Returns whether the handler asks for the next form. One that is missing sets `error`."""
    code, operand = frame.code, frames.operand_from_last(frame, 2)
    key, handler = operand.load("i64") + form, code.allocate("ptr", 1)
    handler.store(code.constant(0, "ptr"))
    with code.count(0, _PROBES) as probe:
        slot = code.symbol("slots").at((key & (_SLOTS - 1)) + probe, "ptr")
        record = code.effect(f"load atomic ptr, {slot} seq_cst, align 8", "ptr")
        with code.when(record.compare("ne", 0)):
            with code.when(record.load("i64").compare("eq", key)):
                handler.store(record.at(8).load("ptr"))
    with code.when(handler.load("ptr").compare("eq", 0)):
        handler.store(_link.write_call(operand, form))
    found = handler.load("ptr")

    def refuse() -> list[Value]:
        why = dict(message=code.symbol("refusal"), errc=code.constant(_FAILED_PRECONDITION, "i32"))
        error.store(code.effect(f"call ptr {frames.xla(frame, 'Error_Create', **why)}", "ptr"))
        return [code.constant(0, "i8")]

    call = lambda: [code.effect(f"call i8 {found.name}({frame})", "i8")]
    return code.rarely(found.compare("eq", 0), refuse, call)[0].compare("ne", 0)


@functools.cache
def _source() -> str:
    module = Module()
    module.globals["slots"] = f"@slots = global [{_SLOTS + _PROBES} x ptr] zeroinitializer"
    module.globals["running"] = "@running = global i64 0"
    module.globals["refusal"] = f'@refusal = constant [{len(_REFUSAL) + 1} x i8] c"{_REFUSAL}\\00"'
    code = Function(module, "dispatch", ["ptr"], "ptr")
    (frame,), error = code.parameters, code.allocate("ptr", 1)
    error.store(code.constant(0, "ptr"))
    count = lambda step: code.effect(f"atomicrmw add ptr @running, i64 {step} seq_cst", "i64")
    with code.when(~frames.answer_query(frame)):
        count(1)
        with code.when(_run(frame, 0, error)):
            _run(frame, 1, error)
        count(-1)
    code.finish(error.load("ptr"))
    return module.source()


@functools.cache
def register() -> _Table:
    abi.check_system()
    library = host.load(_source(), ["dispatch", "slots", "running", _link.symbol], {})
    running = ctypes.c_int64.from_address(library["running"])
    _link.connect(library, running)
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(library["dispatch"])
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")
    slots = (ctypes.c_uint64 * (_SLOTS + _PROBES)).from_address(library["slots"])
    return _Table(slots, running, library)


# If this fails, the first derivative says why; see `selftest`.
with contextlib.suppress(Exception):
    register()
