"""A kernel as device functions, which are launched one after another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simjac._engine.backends.cuda.loop import write_loop
from simjac._engine.backends.cuda.stores import arrange, check_size
from simjac._engine.backends.cuda.thread import BLOCK, Tables, Task, Thread, blocks_for
from simjac._engine.backends.llvm.ir import Module
from simjac._engine.ir.kernel import Kernel
from simjac._engine.ir.nodes import Buffer

_MOST_TASKS = 64  # in one launch


class Launch(NamedTuple):
    """`slots` number its parameters among the call's operands and then its results."""

    name: str
    blocks: int
    slots: list[int]


class Program(NamedTuple):
    """A call takes the kernel's inputs and `tables`, and gives its outputs and `scratch`."""

    source: str
    launches: list[Launch]
    tables: np.ndarray
    scratch: list[Buffer]


def write_program(kernel: Kernel) -> Program:
    module, tables, stores = Module(), Tables(), arrange(kernel)
    written: list[tuple[Thread, int]] = []

    def begin(name: str, blocks: int) -> Thread:
        written.append((Thread(module, f"simjac_{name}{len(written)}", tables), blocks))
        return written[-1][0]

    def launch(name: str, tasks: Sequence[Task]) -> None:
        """Each task has its own range of blocks."""
        for k in range(0, len(tasks), _MOST_TASKS):
            some, first = tasks[k : k + _MOST_TASKS], 0
            thread = begin(name, sum(blocks_for(task.threads) for task in some))
            for task in some:
                block, blocks = thread.block - first, blocks_for(task.threads)
                number = block * BLOCK + thread.in_block
                with thread.when(
                    block.compare("ult", blocks) & number.compare("ult", task.threads)
                ):
                    task.write(thread, number)
                first += blocks

    launch("fill", stores.before + [task for own in stores.scatters for task in own.before()])
    for loop, runs in stores.runs.items():
        write_loop(begin("loop", blocks_for(loop.lanes)), kernel, loop, runs)
    # A scatter is finished last, as it adds to what the rest have written.
    last = max(len(stores.after), 1)
    for scatter in stores.scatters:
        for level, tasks in zip((0, last), scatter.after()):
            stores.after[level] += tasks
    for level in sorted(stores.after):
        launch("sum", stores.after[level])

    given = [*kernel.inputs, tables.buffer, *kernel.outputs]
    slots, launches = {buffer: k for k, buffer in enumerate(given)}, []
    scratch: list[Buffer] = []
    for thread, blocks in written:
        thread.finish()
        for buffer in thread.buffers:
            if buffer not in slots:
                check_size(buffer.size)
                slots[buffer] = len(given) + len(scratch)
                scratch.append(buffer)
        launches.append(Launch(thread.name, blocks, [slots[own] for own in thread.buffers]))
    return Program(module.source(), launches, tables.words.pack(), scratch)
