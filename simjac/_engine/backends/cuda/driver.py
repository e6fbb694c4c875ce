"""The few entry points of NVIDIA's driver that simjac uses, as `cuda.h` declares them."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from typing import Any

from simjac._engine.backends.cuda.ptx import OLDEST_CARD

LIBRARY = "libcuda.so.1"
# The handler calls these, with no Python between.
LAUNCHING = (
    "cuStreamGetCtx", "cuCtxGetId", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernel",
)  # fmt: skip
CONSTANTS = {
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
    "CU_JIT_ERROR_LOG_BUFFER": 5,
    "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES": 6,
}
_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": "Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
    "CUDA_ERROR_OUT_OF_MEMORY": "Leave the driver more room: lower XLA_PYTHON_CLIENT_MEM_FRACTION.",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "Update the NVIDIA driver.",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": "Install the driver's libnvidia-ptxjitcompiler.",
    "CUDA_ERROR_ILLEGAL_ADDRESS": "Any earlier kernel may be the cause. Restart the process.",
    "CUDA_ERROR_LAUNCH_FAILED": "Any earlier kernel may be the cause. Restart the process.",
}
_LOG_BYTES = 4096


class DriverError(RuntimeError):
    """Its text names the cause and the remedy."""


@cache
def _open(name: str) -> Any:
    try:
        library = ctypes.CDLL(name)
    except OSError as error:
        raise DriverError(f"NVIDIA's driver was not found ({error}). Install it.") from None
    if not all(hasattr(library, function) for function in LAUNCHING):
        raise DriverError("NVIDIA's driver is older than CUDA 12.0. Update it.")
    return library


def addresses() -> dict[str, int]:
    return {name: ctypes.cast(_open(LIBRARY)[name], c_void_p).value or 0 for name in LAUNCHING}


def describe(function: str, status: int) -> str:
    name, meaning = c_char_p(), c_char_p()
    _open(LIBRARY).cuGetErrorName(status, byref(name))
    _open(LIBRARY).cuGetErrorString(status, byref(meaning))
    known = (name.value or b"").decode() or f"error {status}"
    text = f"{function} failed with {known} ({(meaning.value or b'unknown').decode()})."
    return f"{text} {_REMEDIES.get(known, '')}".rstrip()


def _call(function: str, *args: Any) -> None:
    if status := _open(LIBRARY)[function](*args):
        raise DriverError(describe(function, status))


def check() -> None:
    """Raises unless there is a driver, with a device."""
    _call("cuInit", 0)


def _check_card() -> None:
    device, major, minor = c_int(), c_int(), c_int()
    _call("cuCtxGetDevice", byref(device))
    for part, number in (("MAJOR", major), ("MINOR", minor)):
        attribute = CONSTANTS[f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"]
        _call("cuDeviceGetAttribute", byref(number), attribute, device)
    if (major.value, minor.value) < OLDEST_CARD:
        name = ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), device)
        raise DriverError(
            f"The {name.value.decode()} has compute capability {major.value}.{minor.value}, and "
            "simjac's kernels need {}.{} or later.".format(*OLDEST_CARD)
        )


def load(ptx: str, names: Sequence[str]) -> list[int]:
    """Compiles PTX into the current context, and gives the handles of these functions."""
    _check_card()
    module, log = c_void_p(), ctypes.create_string_buffer(_LOG_BYTES)
    options = (c_int * 2)(
        CONSTANTS["CU_JIT_ERROR_LOG_BUFFER"], CONSTANTS["CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES"]
    )
    values = (c_void_p * 2)(ctypes.addressof(log), _LOG_BYTES - 1)
    try:
        _call("cuModuleLoadDataEx", byref(module), ptx.encode(), 2, options, values)
    except DriverError as error:
        raise DriverError(f"{error} {log.value.decode(errors='replace')}".rstrip()) from None
    functions = [c_void_p() for _ in names]
    for function, name in zip(functions, names):
        _call("cuModuleGetFunction", byref(function), module, name.encode())
    return [function.value or 0 for function in functions]
