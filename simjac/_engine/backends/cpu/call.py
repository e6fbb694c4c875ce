"""Compiles a kernel, and binds it to JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from simjac._engine.backends.cpu import dispatch, heap, runtime
from simjac._engine.backends.cpu.loop import write_loop
from simjac._engine.backends.cpu.runs import lay_out
from simjac._engine.backends.cpu.schedule import schedule
from simjac._engine.backends.llvm import host
from simjac._engine.backends.llvm.ir import Module
from simjac._engine.backends.llvm.memory import Words
from simjac._engine.ir.kernel import Kernel

Call = Callable[[Sequence[jax.Array]], list[jax.Array]]

_calls: WeakKeyDictionary[Kernel, dict[host.Target, Call]] = WeakKeyDictionary()


def compile_kernel(kernel: Kernel) -> Call:
    """A function from flat arrays for `kernel.inputs` to flat arrays for `kernel.outputs`."""
    target = host.target()
    with host.LOCK:
        calls = _calls.setdefault(kernel, {})
        if target not in calls:
            calls[target] = _compile(kernel, target)
        return calls[target]


@dataclass(eq=False)
class _Launch:
    code: dispatch.Code
    tables: np.ndarray
    program: np.ndarray
    inputs: list[tuple[tuple[int], Any]]
    results: list[jax.ShapeDtypeStruct]  # the kernel's `count` outputs, then scratch
    count: int
    aliases: dict[int, int]

    def __call__(self, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        # The machine code trusts these sizes.
        found = [(array.shape, array.dtype) for array in inputs]
        if found != self.inputs:
            raise TypeError(f"a kernel for arrays {self.inputs} was given {found}")
        if any(jax.dtypes.canonicalize_dtype(each.dtype) != each.dtype for each in self.results):
            raise TypeError("a kernel with 64-bit results needs jax_enable_x64")
        handler = jax.ffi.ffi_call(
            dispatch.TARGET,
            self.results,
            input_output_aliases=self.aliases,
            vmap_method="sequential",
        )
        return list(handler(*inputs, self.tables, self.code.operand, self.program)[: self.count])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.make_room()

    def make_room(self) -> None:
        heap.keep_blocks_of([own.size * own.dtype.itemsize for own in self.results[: self.count]])


def _compile(kernel: Kernel, target: host.Target) -> Call:
    layouts = [lay_out(loop, target.vector_bytes) for loop in kernel.loops if loop.stores]
    plan = schedule(kernel, layouts)
    module, tables = Module(), Words()
    names = [f"loop{number}" for number in range(len(layouts))]
    for name, layout in zip(names, layouts):
        write_loop(module, name, kernel, layout, tables)
    runtime.write_handler(module, names)
    first_base = len(kernel.inputs) - len(kernel.bases)
    launch = _Launch(
        dispatch.load(dispatch.pack(module.source())),
        tables.pack(),
        plan.program,
        [((buffer.size,), buffer.dtype) for buffer in kernel.inputs],
        [jax.ShapeDtypeStruct((b.size,), b.dtype) for b in kernel.outputs + plan.scratch],
        len(kernel.outputs),
        dict(enumerate(map(kernel.outputs.index, kernel.bases), first_base)),
    )
    launch.make_room()
    return launch
