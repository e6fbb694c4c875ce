"""Compiles a kernel, and binds it to JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from simjac._engine.backends.cpu import dispatch, heap, runtime
from simjac._engine.backends.cpu.loop import write_loop
from simjac._engine.backends.cpu.owners import by_owner, sorted_by_place
from simjac._engine.backends.cpu.runs import lay_out
from simjac._engine.backends.cpu.schedule import schedule
from simjac._engine.backends.llvm import host
from simjac._engine.backends.llvm.ir import Module
from simjac._engine.backends.llvm.memory import Words
from simjac._engine.backends.llvm.signature import Signature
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
    signature: Signature

    def __call__(self, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        constants = self.tables, self.code.operand, self.program
        return self.signature.call(dispatch.TARGET, inputs, *constants)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.make_room()

    def make_room(self) -> None:
        heap.keep_blocks_of([own.size * own.dtype.itemsize for own in self.signature.outputs])


def _compile(kernel: Kernel, target: host.Target) -> Call:
    loops = [sorted_by_place(loop) for loop in kernel.loops if loop.stores]
    loops = [own for loop in loops for own in by_owner(loop, target.vector_bytes // 8)]
    layouts = [lay_out(loop, target.vector_bytes) for loop in loops]
    plan = schedule(kernel, layouts)
    module, tables = Module(), Words()
    names = [f"loop{number}" for number in range(len(layouts))]
    for name, layout in zip(names, layouts):
        write_loop(module, name, kernel, layout, tables)
    runtime.write_handler(module, names)
    launch = _Launch(
        dispatch.load(dispatch.pack(module.source())),
        tables.pack(),
        plan.program,
        Signature.of(kernel, [jax.ShapeDtypeStruct((b.size,), b.dtype) for b in plan.scratch]),
    )
    launch.make_room()
    return launch
