"""Compiles a kernel, and binds it to JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from simjac._engine import tuning
from simjac._engine.backends.cpu import dispatch, heap, recurrence, registers, runtime, underflow
from simjac._engine.backends.cpu.costs import in_scattered_rows
from simjac._engine.backends.cpu.loop import write_loop
from simjac._engine.backends.cpu.runs import lay_out
from simjac._engine.backends.cpu.schedule import Schedule, schedule
from simjac._engine.backends.cpu.shifts import with_whole_stores
from simjac._engine.backends.llvm import host
from simjac._engine.backends.llvm.ir import Module
from simjac._engine.backends.llvm.memory import Words
from simjac._engine.backends.llvm.signature import Signature
from simjac._engine.backends.owners import by_owner, sorted_by_place
from simjac._engine.ir.kernel import Kernel, Recurrence
from simjac._engine.ir.nodes import Buffer

Call = Callable[[Sequence[jax.Array]], list[jax.Array]]

_LONG_KERNEL = 4000  # nodes

_calls: WeakKeyDictionary[Kernel, dict[host.Target, Call]] = WeakKeyDictionary()


def compile_kernel(kernel: Kernel, is_spare: bool = False) -> Call:
    """A function from flat arrays for `kernel.inputs` to flat arrays for `kernel.outputs`.

    For `is_spare`, see `dispatch.load`.
    """
    target = host.target()
    with host.LOCK:
        calls = _calls.setdefault(kernel, {})
        if target not in calls:
            calls[target] = _compile(kernel, target, is_spare)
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


def _write(
    module: Module, tables: Words, kernel: Kernel, target: host.Target, is_watched: bool
) -> tuple[list[str], Schedule, int | None]:
    """The names of the kernel's loops, what runs them, and the slot of any `underflow.ALARM`."""
    width = target.vector_bytes // 8
    loops = [with_whole_stores(kernel, loop, width) for loop in kernel.loops if loop.stores]
    loops = [
        own
        for loop in map(sorted_by_place, loops)
        for own in by_owner(loop, in_scattered_rows(loop, width))
    ]
    layouts = [lay_out(loop, target.vector_bytes) for loop in loops]
    plan = schedule(kernel, layouts)
    names = [f"loop{len(module.functions) + number}" for number in range(len(layouts))]
    alarm = len(kernel.outputs) + len(plan.scratch) if is_watched else None
    for name, layout in zip(names, layouts):
        write_loop(module, name, kernel, layout, tables, alarm)
    return names, plan, alarm


def effort_for(kernel: Kernel) -> host.Effort:
    """Better code for a long kernel with few lanes repays only after some 50,000 calls."""
    nodes = sum(len(loop.nodes) for loop in kernel.loops)
    work = sum(len(loop.nodes) * loop.lanes for loop in kernel.loops)
    return "quick" if nodes >= _LONG_KERNEL and work <= tuning.FEW_LANES * nodes else "usual"


def _launch(
    code: Kernel | Recurrence,
    loaded: dispatch.Code,
    tables: Words,
    program: Any,
    scratch: list[Buffer],
) -> Call:
    signature = Signature.of(code, [jax.ShapeDtypeStruct((b.size,), b.dtype) for b in scratch])
    launch = _Launch(loaded, tables.pack(), program, signature)
    launch.make_room()
    return launch


def _compile(kernel: Kernel, target: host.Target, is_spare: bool) -> Call:
    module, tables = Module(), Words()
    # A kernel that adds to its bases could not run twice.
    is_watched = not kernel.bases and any(map(underflow.is_possible, kernel.loops))
    loops, (program, scratch), alarm = _write(module, tables, kernel, target, is_watched)
    runtime.write_handler(module, loops, alarm)
    source = dispatch.QUICK * (effort_for(kernel) == "quick") + module.source()
    loaded = dispatch.load(dispatch.pack(source), is_spare)
    return _launch(kernel, loaded, tables, program, scratch + [underflow.ALARM] * is_watched)


def compile_recurrence(code: Recurrence) -> Call:
    """A function from flat arrays for `code.inputs` to flat arrays for `code.outputs`."""
    if any((a.size, a.dtype) != (b.size, b.dtype) for a, b in code.carried.items()):
        raise TypeError("a recurrence must carry arrays of one type")  # the code trusts that
    module, tables, programs, parts, scratch = Module(), Words(), Words(), [], []
    if code.is_scalar:
        registers.write_handler(module, code)
    else:
        for number, kernel in enumerate(code.kernels):
            loops, plan, _ = _write(module, tables, kernel, host.target(), False)
            runtime.list_functions(module, name := f"functions{number}", loops)
            parts.append(recurrence.Part(kernel, name, programs.add(plan.program), plan.scratch))
        scratch = recurrence.write_handler(module, code, parts)
    loaded = dispatch.load(dispatch.pack(module.source()))
    return _launch(code, loaded, tables, programs.pack(), scratch)
