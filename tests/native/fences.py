"""Runs a kernel on one thread, with each of its buffers against a page that cannot be touched."""

import ctypes
import mmap

import numpy as np

from simjac._engine.backends import cpu
from simjac._engine.backends.llvm import abi

_libc = ctypes.CDLL(None)
# As `ThreadPool_NumThreads`, it leaves the count at one.
_succeed = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: None)


def fenced(array, at_end):
    """A copy that ends at a fence, or starts at one."""
    page = mmap.PAGESIZE
    room = np.frombuffer(mmap.mmap(-1, -(-array.nbytes // page) * page + 2 * page), np.uint8)
    for fence in room[:page], room[-page:]:
        assert not _libc.mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(page), 0)
    start = len(room) - page - array.nbytes if at_end else page
    copy = room[start : start + array.nbytes].view(array.dtype)
    copy[:] = array
    return copy


def run_fenced(kernel, arrays, at_end):
    """Results start as rubbish, so an entry that the kernel forgets shows too."""
    launch, alive = cpu.compile_kernel(kernel), []

    def address(words):
        alive.append(np.array(words, np.uint64))
        return alive[-1].ctypes.data

    def struct(values):
        return address([values.get(offset, 0) for offset in range(0, 256, 8)])

    def listed(buffers):
        return address([struct({abi.FIELDS["Buffer"]["data"]: b.ctypes.data}) for b in buffers])

    signature, frame = launch.signature, abi.FIELDS["CallFrame"]
    given = [arrays[b] for b in kernel.inputs] + [
        launch.tables,
        launch.code.operand,
        launch.program,
    ]
    args = [fenced(array, at_end) for array in given]
    results = [
        fenced(np.full(shape.size, 77).astype(shape.dtype), at_end)
        for shape in signature.outputs + signature.scratch
    ]
    for argument, result in signature.aliases.items():
        results[result] = args[argument]
    threads = abi.FIELDS["Api"]["XLA_FFI_ThreadPool_NumThreads"]
    fields = {
        frame["api"]: struct({threads: ctypes.cast(_succeed, ctypes.c_void_p).value}),
        frame["args"] + abi.FIELDS["Args"]["size"]: len(args),
        frame["args"] + abi.FIELDS["Args"]["args"]: listed(args),
        frame["rets"] + abi.FIELDS["Rets"]["rets"]: listed(results),
    }
    as_function = ctypes.CFUNCTYPE(ctypes.c_int8, ctypes.c_void_p)
    handler = lambda form: as_function(launch.code.handler(form))
    if handler(0)(struct(fields)):
        handler(1)(struct(fields))
    return results[: len(kernel.outputs)]
