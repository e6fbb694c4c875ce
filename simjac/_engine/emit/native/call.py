"""Compiles a kernel, registers it with XLA, and binds it to JAX."""

import ctypes
import hashlib
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import jax

from simjac._engine.emit.native import heap, host, runtime
from simjac._engine.emit.native.ir import Module
from simjac._engine.emit.native.loop import write_loop
from simjac._engine.emit.native.runs import lay_out
from simjac._engine.emit.native.schedule import schedule
from simjac._engine.emit.native.tables import Words
from simjac._engine.graph.kernel import Kernel

Call = Callable[[Sequence[jax.Array]], list[jax.Array]]

_calls: WeakKeyDictionary[Kernel, dict[host.Target, Call]] = WeakKeyDictionary()
_registered: set[str] = set()


def compile_kernel(kernel: Kernel) -> Call:
    """A function from flat arrays for `kernel.inputs` to flat arrays for `kernel.outputs`."""
    target = host.target()
    with host.LOCK:
        calls = _calls.setdefault(kernel, {})
        if target not in calls:
            calls[target] = _compile(kernel, target)
        return calls[target]


def _compile(kernel: Kernel, target: host.Target) -> Call:
    layouts = [lay_out(loop, target.vector_bytes) for loop in kernel.loops if loop.stores]
    plan = schedule(kernel, layouts)
    module, tables = Module(), Words()
    names = [f"loop{number}" for number in range(len(layouts))]
    for name, layout in zip(names, layouts):
        write_loop(module, name, kernel, layout, tables)
    runtime.write_handler(module, names)

    heap.keep_blocks_of([buffer.size * buffer.dtype.itemsize for buffer in kernel.outputs])
    name = _register(module.source(), target)
    constants = (tables.pack(), plan.program)
    expected = [((buffer.size,), buffer.dtype) for buffer in kernel.inputs]
    results = [jax.ShapeDtypeStruct((b.size,), b.dtype) for b in kernel.outputs + plan.scratch]
    count = len(kernel.outputs)
    first_base = len(kernel.inputs) - len(kernel.bases)
    aliases = dict(enumerate(map(kernel.outputs.index, kernel.bases), first_base))

    def call(inputs: Sequence[jax.Array]) -> list[jax.Array]:
        # The machine code trusts these sizes.
        found = [(array.shape, array.dtype) for array in inputs]
        if found != expected:
            raise TypeError(f"a kernel for arrays {expected} was given {found}")
        if any(jax.dtypes.canonicalize_dtype(each.dtype) != each.dtype for each in results):
            raise TypeError("a kernel with 64-bit results needs jax_enable_x64")
        handler = jax.ffi.ffi_call(
            name, results, input_output_aliases=aliases, vmap_method="sequential"
        )
        return list(handler(*inputs, *constants)[:count])

    return call


def _register(source: str, target: host.Target) -> str:
    """The name is a hash of the code, so it means the same in JAX's compilation cache."""
    content = "\n".join([repr(target), runtime.source(), source])
    name = "simjac_" + hashlib.sha256(content.encode()).hexdigest()[:32]
    if name not in _registered:
        address = host.load(source, ["handler"], runtime.symbols(target))["handler"]
        handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
        _registered.add(name)
    return name
