"""Writes one loop of a kernel as an LLVM function, in the form of a step of the runtime."""

from simjac._engine.backends.cpu import runtime
from simjac._engine.backends.cpu.block import Block, View
from simjac._engine.backends.cpu.columns import column_sink
from simjac._engine.backends.cpu.loads import Loads
from simjac._engine.backends.cpu.rows import Rows
from simjac._engine.backends.cpu.runs import Layout
from simjac._engine.backends.cpu.sums import Sums
from simjac._engine.backends.llvm import frames
from simjac._engine.backends.llvm.ir import SCALARS, Function, Module, stored
from simjac._engine.backends.llvm.memory import Words, from_memory, words
from simjac._engine.backends.llvm.ops import Operations
from simjac._engine.backends.llvm.order import Sink, evaluation_order
from simjac._engine.ir.kernel import Kernel
from simjac._engine.ir.nodes import Node


def write_loop(module: Module, name: str, kernel: Kernel, layout: Layout, tables: Words) -> None:
    """The function's arguments are a (slot, offset) view of each output."""
    code = Function(module, name, runtime.STEP_PARAMETERS, linkage="internal")
    frame, begin, end, arguments = code.parameters
    loop, width = layout.loop, layout.width
    block = Block(code, loop.lanes, width, tables, frames.operand(frame, len(kernel.inputs)))

    loaded = {node.data[0] for node in loop.nodes if node.op == "load"}
    inputs = {b: frames.operand(frame, k) for k, b in enumerate(kernel.inputs) if b in loaded}
    written, views = {store.buffer for store in loop.stores}, {}
    for k, buffer in enumerate(kernel.outputs):
        if buffer in written:
            slot, offset = words(arguments.at(2 * k, "i32"), 2)
            pointer = frames.result(frame, slot).at(offset, stored(buffer.dtype))
            views[buffer] = View(pointer, buffer.size)

    loads = Loads(block, loop.nodes, inputs)
    rows = Rows(block, [run for run in layout.runs if run.step is None], views)
    columns = [column_sink(block, views[r.buffer], r) for r in layout.runs if r.step is not None]
    sums = Sums(block, layout, views)
    operations = Operations(loop.nodes, kernel.strict)

    def write(item: Node | Sink) -> None:
        code.split_if_long(block.never)
        if isinstance(item, Sink):
            item.write()
        elif item in block.values:
            return
        elif item.op == "load":
            loads.write(item)
        elif item.op == "const":
            block.values[item] = code.constant(item.data, SCALARS[item.dtype.name], width)
        elif item.op == "table":
            block.values[item] = from_memory(block.vector(item.data))
        else:
            block.values[item] = operations.write(item, [block.values[arg] for arg in item.args])

    order = list(evaluation_order([*rows.sinks(), *columns, *sums.sinks()], set()))
    if layout.blocks > 1:
        for item in order:
            if isinstance(item, Node) and not item.lanes:
                write(item)
    with code.count(begin, end, width) as counter:
        block.move_to(counter.opaque())
        lines = rows.lines_ahead()
        for k, item in enumerate(order):
            # Spread out, because the processor has room for only a few requests at once.
            for line in lines[len(lines) * k // len(order) : len(lines) * (k + 1) // len(order)]:
                line.prefetch()
            write(item)
        rows.write()
    sums.finish()
    block.finish()
    code.finish()
