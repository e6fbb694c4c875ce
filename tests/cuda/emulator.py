"""Runs backend="cuda" with no GPU: the real handler, on the mock driver of mock.c.

The driver is handed PTX, and runs the LLVM source that it came from, compiled for the host.
"""

import ctypes
import re
import subprocess
from pathlib import Path
from unittest import mock

import jax

from simjac._engine.backends.cuda import driver, handler, ptx
from simjac._engine.backends.llvm import host
from simjac._engine.backends.llvm.ir import BYTES

_INTRINSICS = {
    "llvm.nvvm.read.ptx.sreg.ctaid.x": "mock_block",
    "llvm.nvvm.read.ptx.sreg.tid.x": "mock_thread",
    "llvm.nvvm.bar.warp.sync": "mock_barrier",
    "llvm.nvvm.vote.any.sync": "mock_any",
    "llvm.nvvm.shfl.sync.idx.i32": "mock_shuffle",
}
_STEP = re.compile(r"(%\w+) = getelementptr \w+, ptr (%\w+)")
# In the order of `enum Use`.
_USES = [
    re.compile(r"%\w+ = load (?:atomic )?(?P<type>\w+), ptr (?P<at>%\w+)(?:, align| syncscope)"),
    re.compile(r"%\w+ = load (?P<type>\w+), ptr (?P<at>%\w+), !invariant"),
    re.compile(r"store (?P<type>\w+) \S+, ptr (?P<at>%\w+)"),
    re.compile(r"%\w+ = atomicrmw (?:add|umax) ptr (?P<at>%\w+), (?P<type>i\d+)"),
]


def toolkit_file(name):
    """From NVIDIA's wheels, which the `test` extra installs on Linux."""
    return next((folder / name for folder in ptx.toolkits() if (folder / name).exists()), None)


def _checked(lines):
    """With a call before each use of memory other than the stack."""
    starts = {}
    for line in lines:
        if line.startswith("define"):
            starts = {}
        elif step := _STEP.match(line):
            starts[step[1]] = starts.get(step[2], step[2])
        elif re.search(r"\b(load|store|atomicrmw) ", line):
            ((use, found),) = [(k, m) for k, own in enumerate(_USES) if (m := own.match(line))]
            start, size = starts.get(found["at"], found["at"]), BYTES[found["type"]]
            if not start.startswith("%s"):
                operands = f"ptr {start}, ptr {found['at']}, i64 {size}, i32 {use}"
                yield f"call void @mock_check({operands})"
        yield line


def _for_host(source):
    """The source, and the names of its entry points. Each takes the driver's array of addresses."""
    for name, ours in _INTRINSICS.items():
        source = source.replace(name, ours)
    for name, size in re.findall(r"(@\w+) = internal addrspace\(3\) global \[(\d+) x i8\]", source):
        cast = f"addrspacecast ptr addrspace(3) {name} to ptr"
        source = source.replace(cast, f"call ptr @mock_shared(i64 {size})")
    lines = ["declare ptr @mock_shared(i64)", "declare void @mock_check(ptr, ptr, i64, i32)"]
    lines += _checked(source.replace("ptx_kernel", "internal").splitlines())
    kernels = re.findall(r"define ptx_kernel void @(\w+)\((.*)\)", source)
    for name, parameters in kernels:
        lines.append(f"define void @{name}_entry(ptr %given) {{")
        for k in range(parameters.count("ptr")):
            lines.append(f"%at{k} = getelementptr ptr, ptr %given, i64 {k}")
            lines += [f"%address{k} = load ptr, ptr %at{k}", f"%p{k} = load ptr, ptr %address{k}"]
        lines += [f"call void @{name}({parameters})", "ret void", "}"]
    return "\n".join(lines), [f"{name}_entry" for name, _ in kernels]


class Emulator:
    """There is one in a process, as XLA cannot forget a target."""

    def __init__(self, folder):
        self.path = str(folder / "libcuda-mock.so")
        headers = [jax.ffi.include_dir(), toolkit_file("include/cuda.h").parent]
        flags = [
            "-O1",
            "-shared",
            "-fPIC",
            "-Wall",
            "-Werror",
            *[f"-isystem{own}" for own in headers],
        ]
        source = Path(__file__).with_name("mock.c")
        subprocess.run(["cc", *flags, source, "-o", self.path, "-lm"], check=True)
        self.library = ctypes.CDLL(self.path)
        self.sources, self._modules = {}, []
        self._hooks = {
            "compile": ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p)(self._compile),
            "find": ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_long, ctypes.c_char_p)(self._find),
        }
        with mock.patch.object(driver, "LIBRARY", self.path):
            # Where there is a real driver, importing simjac has linked a handler to that.
            self._real = handler.library.cache_info().currsize and handler.library()
            handler.library.cache_clear()
            pointers = {**self._hooks, "handler": handler.library()["handler"]}
        for name, pointer in pointers.items():
            self.variable(name, ctypes.c_void_p).value = ctypes.cast(pointer, ctypes.c_void_p).value
        jax.ffi.register_ffi_target(handler.TARGET, jax.ffi.pycapsule(self.library.mock_target))

    def variable(self, name, kind=ctypes.c_int):
        return kind.in_dll(self.library, f"mock_{name}")

    def set(self, failing="", status=0, device=0, major=9, order=0):
        """`failing` names a function of the driver, which then returns `status`."""
        self.variable("failing", ctypes.c_char * 64).value = failing.encode()
        for name, value in dict(status=status, device=device, major=major, order=order).items():
            self.variable(name).value = value

    def reset_contexts(self):
        """New contexts, at the addresses of the old."""
        self.variable("resets", ctypes.c_ulonglong).value += 1

    def calls(self):
        """The stages and the driver's functions, since this was last asked."""
        log = self.variable("log", ctypes.c_char * 4096)
        text, log.value = log.value.decode(), b""
        return text.split()

    def recording(self, compile_source):
        def compile_and_record(source, parameters):
            text = compile_source(source, parameters)
            self.sources[text] = source
            return text

        return compile_and_record

    def _compile(self, text):
        if text.decode() not in self.sources:
            return 0
        names = [*_INTRINSICS.values(), "mock_shared", "mock_check"]
        imports = {name: ctypes.cast(self.library[name], ctypes.c_void_p).value for name in names}
        self._modules.append(host.load(*_for_host(self.sources[text.decode()]), imports))
        return len(self._modules)

    def _find(self, module, name):
        return self._modules[module - 1][f"{name.decode()}_entry"]
