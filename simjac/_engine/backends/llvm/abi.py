"""The parts of XLA's `xla/ffi/api/c_api.h` that the runtime uses, for 64-bit processors."""

import os
import re
import sys
from pathlib import Path

import jax

MAJOR, MINOR = 0, 3
METADATA_EXTENSION = 1
EXECUTE = 3  # the stage

# Byte offsets, by the name of the struct without its XLA_FFI_ prefix.
FIELDS = {
    "CallFrame": {
        "extension_start": 8, "api": 16, "ctx": 24, "stage": 32, "args": 40, "rets": 80,
        "attrs": 120,
    },
    "Args": {"size": 16, "args": 32},
    "Rets": {"rets": 32},
    "Attrs": {"size": 16, "attrs": 40},
    "ByteSpan": {"ptr": 0, "len": 8},
    "Buffer": {"data": 24},
    "Metadata_Extension": {"extension_base.type": 8, "metadata": 24},
    "Metadata": {"api_version": 8, "traits": 32},
    "Api_Version": {
        "struct_size": 0, "extension_start": 8, "major_version": 16, "minor_version": 20,
    },
    "Api": {
        "XLA_FFI_Error_Create": 48,
        "XLA_FFI_Error_Destroy": 64,
        "XLA_FFI_Stream_Get": 80,
        "XLA_FFI_ThreadPool_Schedule": 136,
        "XLA_FFI_ThreadPool_NumThreads": 144,
    },
    "Error_Create_Args": {"struct_size": 0, "extension_start": 8, "message": 16, "errc": 24},
    "Error_Destroy_Args": {"struct_size": 0, "extension_start": 8, "error": 16},
    "Stream_Get_Args": {"struct_size": 0, "extension_start": 8, "ctx": 16, "stream": 24},
    "ThreadPool_Schedule_Args": {
        "struct_size": 0, "extension_start": 8, "ctx": 16, "task": 24, "data": 32,
    },
    "ThreadPool_NumThreads_Args": {
        "struct_size": 0, "extension_start": 8, "ctx": 16, "num_threads": 24,
    },
}  # fmt: skip
SIZES = {
    "Api_Version": 24,
    "Error_Create_Args": 32,
    "Error_Destroy_Args": 24,
    "Stream_Get_Args": 32,
    "ThreadPool_Schedule_Args": 40,
    "ThreadPool_NumThreads_Args": 32,
}


def header() -> Path:
    return Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")


def check_version(text: str) -> None:
    """Raises unless the header with this text has the layouts above."""
    version = [re.search(rf"#define XLA_FFI_API_{part} (\d+)", text) for part in ("MAJOR", "MINOR")]
    major, minor = (int(found[1]) if found else -1 for found in version)
    if major != MAJOR or minor < MINOR:
        raise RuntimeError(
            f"XLA's FFI has version {major}.{minor}, and simjac knows {MAJOR}.{MINOR} and its "
            "later minor versions"
        )


def check_system() -> None:
    if os.name != "posix" or sys.maxsize < 2**32 or sys.byteorder != "little":
        raise OSError("native kernels need Linux or macOS on a 64-bit little-endian processor")
    check_version(header().read_text(encoding="utf-8"))
