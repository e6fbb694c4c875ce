"""The FFI target for GPUs. It finds a call's functions, and launches them on XLA's stream.

A call's operands are on the device, so it carries its code in its one attribute: a key, and then
its PTX and launches, compressed. Python is called only to load that, once for each context, and to
word an error. XLA runs the handler to initialise a program and again to execute it. Loading is
done by the first, since it may wait for the device, which a collective under way could block.

The handler does not declare itself fit for command buffers, so XLA never captures it in a graph.

A *record* holds what was loaded, in int64 words. Records are chained in buckets, and never freed.

    header   next record, the two halves of the key, the context's id, number of launches
    launch   function, blocks, number of parameters, and the slot of each
"""

import base64
import contextlib
import ctypes
import json
import struct
import threading
import zlib
from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_int64, c_void_p
from functools import cache
from typing import Any

import jax

from simjac._engine import disk
from simjac._engine.backends.cuda import driver
from simjac._engine.backends.cuda.program import Launch
from simjac._engine.backends.cuda.ptx import MOST_PARAMETERS
from simjac._engine.backends.cuda.thread import BLOCK
from simjac._engine.backends.llvm import abi, frames, host
from simjac._engine.backends.llvm.frames import field
from simjac._engine.backends.llvm.ir import Function, Module, Value

TARGET = "simjac_cuda_kernel"

_FORMAT = 1
_KEY = struct.Struct("<qq")
_BUCKETS = 1021  # a prime, as the key is text
_HEADER_WORDS = 5
_INTERNAL = 13
_FAILURE = "simjac could not run a CUDA kernel."
_WAY_OUT = "backend='xla' does without these kernels."

_records: list[Any] = []
_messages: dict[str, Any] = {}
_lock = threading.Lock()


def pack(ptx: str, launches: Sequence[Launch]) -> str:
    text = json.dumps({"format": [_FORMAT, BLOCK], "ptx": ptx, "launches": launches})
    key = base64.b64encode(bytes.fromhex(disk.name_of(text)))[: _KEY.size]
    return (key + base64.b64encode(zlib.compress(text.encode()))).decode()


def unpack(attribute: bytes) -> tuple[str, list[Launch]]:
    content = json.loads(zlib.decompress(base64.b64decode(attribute[_KEY.size :])))
    if content["format"] != [_FORMAT, BLOCK]:
        raise ValueError("It was compiled by another version of simjac. Compile it again.")
    return content["ptx"], [Launch(*launch) for launch in content["launches"]]


def _say(message: Any, text: str) -> None:
    text = f"{_FAILURE} {text} {_WAY_OUT}"
    kept = _messages.setdefault(text, ctypes.create_string_buffer(text.encode()))
    message[0] = ctypes.addressof(kept)


@ctypes.CFUNCTYPE(None, POINTER(c_void_p), c_int64, c_int32)
def _explain(message: Any, function: int, status: int) -> None:
    _say(message, driver.describe(driver.LAUNCHING[function], status))


@ctypes.CFUNCTYPE(None, POINTER(c_void_p), c_void_p, c_void_p, c_int64, c_int64)
def _load(message: Any, bucket: int, address: int, length: int, context: int) -> None:
    try:
        attribute = ctypes.string_at(address, length)
        ptx, launches = unpack(attribute)
        words = [0, *_KEY.unpack_from(attribute), context, len(launches)]
        for function, launch in zip(driver.load(ptx, [own.name for own in launches]), launches):
            words += [function, launch.blocks, len(launch.slots), *launch.slots]
        record = (c_int64 * len(words))(*words)
        with _lock:
            _records.append(record)
            ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(library()["publish"])(bucket, record)
    except Exception as error:  # none can pass through XLA, which is given its text instead
        _say(message, str(error))


def _word(pointer: Value, number: Value | int, scalar: str = "i64") -> Value:
    return pointer.at(number, "i64").load(scalar)


def _checked(message: Value, function: str, *args: Value) -> None:
    """Calls the driver. If that fails, it sets the message and returns."""
    code = message.code
    status = code.call(function, *args, result="i32")
    with code.when(status.compare("ne", 0)):
        code.call("simjac_explain", message, driver.LAUNCHING.index(function), status)
        code.finish()


def _publish(module: Module) -> None:
    code = Function(module, "publish", ["ptr", "ptr"])
    bucket, record = code.parameters
    record.store(bucket.load("ptr"))
    code.lines.append(f"store atomic {record}, {bucket} release, align 8")
    code.finish()


def _find(module: Module) -> None:
    code = Function(module, "find", ["ptr", "i64", "i64", "i64"], "ptr", "internal")
    bucket, *wanted = code.parameters
    cursor = code.allocate("ptr", 1)
    cursor.store(code.effect(f"load atomic ptr, {bucket} acquire, align 8", "ptr"))
    with code.repeat(lambda: cursor.load("ptr").compare("ne", 0)):
        record = cursor.load("ptr")
        a, b, c = (_word(record, k).compare("eq", own) for k, own in enumerate(wanted, 1))
        with code.when(a & b & c):
            code.finish(record)
        cursor.store(record.load("ptr"))
    code.finish(bucket.like(0))


def _launch(module: Module) -> None:
    code = Function(module, "launch", ["ptr"] * 4, linkage="internal")
    message, frame, stream, record = code.parameters
    parameters, cursor = code.allocate("ptr", MOST_PARAMETERS), code.allocate("ptr", 1)
    cursor.store(record.at(_HEADER_WORDS, "i64"))
    operands = field(field(frame, "CallFrame", "args"), "Args", "size").load("i64")
    with code.count(0, _word(record, _HEADER_WORDS - 1)):
        launch = cursor.load("ptr")
        blocks, count, slots = _word(launch, 1), _word(launch, 2), launch.at(3, "i64")
        with code.count(0, count) as k:
            slot = _word(slots, k)
            (data,) = code.rarely(
                slot < operands,
                lambda: [frames.data_field(frame, "args", slot)],
                lambda: [frames.data_field(frame, "rets", slot - operands)],
            )
            # The driver takes the address of each parameter.
            parameters.at(k, "ptr").store(data)
        one, zero = code.constant(1, "i32"), code.constant(0, "i32")
        shape = blocks.cast("trunc", "i32"), one, one, one.like(BLOCK), one, one
        function, no_extra = _word(launch, 0, "ptr"), stream.like(0)
        _checked(message, "cuLaunchKernel", function, *shape, zero, stream, parameters, no_extra)
        cursor.store(slots.at(count, "i64"))
    code.finish()


def _run(module: Module) -> None:
    """With the stream's context current."""
    code = Function(module, "run", ["ptr"] * 4, linkage="internal")
    message, frame, stream, context = code.parameters
    identity = code.allocate("i64", 1)
    _checked(message, "cuCtxGetId", context, identity)
    attributes = field(frame, "CallFrame", "attrs")
    with code.when(field(attributes, "Attrs", "size").load("i64").compare("ne", 1)):
        message.store(code.symbol("failure"))
        code.finish()
    span = field(attributes, "Attrs", "attrs").load("ptr").load("ptr")
    text, length = field(span, "ByteSpan", "ptr").load("ptr"), field(span, "ByteSpan", "len")
    key = [code.effect(f"load i64, {text.at(k, 'i64')}, align 1", "i64") for k in range(2)]
    bucket = code.symbol("buckets").at(key[0].binary("urem", _BUCKETS), "ptr")
    find = lambda: code.call("find", bucket, *key, identity.load("i64"), result="ptr")
    with code.when(find().compare("eq", 0)):
        message.store(code.symbol("failure"))
        code.call("simjac_load", message, bucket, text, length.load("i64"), identity.load("i64"))
    record = find()
    with code.when(record.compare("ne", 0)):
        message.store(message.like(0))
        with code.when(field(frame, "CallFrame", "stage").load("i32").compare("eq", abi.EXECUTE)):
            code.call("launch", message, frame, stream, record)
    code.finish()


def _in_context(module: Module) -> None:
    """XLA may have made any context current, or none, and expects to find it so afterwards."""
    code = Function(module, "in_context", ["ptr"] * 3, linkage="internal")
    message, frame, stream = code.parameters
    context = code.allocate("ptr", 1)
    _checked(message, "cuStreamGetCtx", stream, context)
    _checked(message, "cuCtxPushCurrent_v2", context.load("ptr"))
    code.call("run", message, frame, stream, context.load("ptr"))
    code.call("cuCtxPopCurrent_v2", context, result="i32")
    code.finish()


def _handler(module: Module) -> None:
    code = Function(module, "handler", ["ptr"], "ptr")
    (frame,), null = code.parameters, code.constant(0, "ptr")
    with code.when(frames.answer_query(frame)):
        code.finish(null)
    context = field(frame, "CallFrame", "ctx").load("ptr")
    request = frames.arguments(frame, "Stream_Get", ctx=context, stream=null)
    error = code.effect(f"call ptr {frames.function(frame, 'Stream_Get')}({request})", "ptr")
    with code.when(error.compare("ne", 0)):
        code.finish(error)
    message = code.allocate("ptr", 1)
    message.store(null)
    code.call("in_context", message, frame, field(request, "Stream_Get_Args", "stream").load("ptr"))
    with code.when(message.load("ptr").compare("ne", 0)):
        reason = dict(message=message.load("ptr"), errc=code.constant(_INTERNAL, "i32"))
        code.finish(code.effect(f"call ptr {frames.xla(frame, 'Error_Create', **reason)}", "ptr"))
    code.finish(null)


@cache
def library() -> Any:
    entry_points = driver.addresses()
    abi.check_system()
    module, text = Module(), f"{_FAILURE} {_WAY_OUT}"
    module.globals["buckets"] = f"@buckets = internal global [{_BUCKETS} x ptr] zeroinitializer"
    module.globals["failure"] = f'@failure = private constant [{len(text) + 1} x i8] c"{text}\\00"'
    for write in (_publish, _find, _launch, _run, _in_context, _handler):
        write(module)
    callbacks = {"simjac_explain": _explain, "simjac_load": _load}
    imports = {name: ctypes.cast(own, c_void_p).value or 0 for name, own in callbacks.items()}
    return host.load(module.source(), ["handler", "publish"], imports | entry_points)


@cache
def register() -> None:
    capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(c_void_p, c_void_p)(library()["handler"]))
    jax.ffi.register_ffi_target(TARGET, {"initialize": capsule, "execute": capsule}, "CUDA")


# For serialised executables. With no driver this fails at once, and `selftest` says why if asked.
with contextlib.suppress(Exception):
    register()
