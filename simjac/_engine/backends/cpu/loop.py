"""Writes one loop of a kernel as an LLVM function, in the form of a step of the runtime."""

from simjac._engine.backends.cpu import runtime, stages
from simjac._engine.backends.cpu.block import Block, View
from simjac._engine.backends.cpu.columns import column_sink
from simjac._engine.backends.cpu.loads import Loads
from simjac._engine.backends.cpu.rows import Rows
from simjac._engine.backends.cpu.runs import Layout
from simjac._engine.backends.cpu.segments import Segments
from simjac._engine.backends.cpu.sums import Sums
from simjac._engine.backends.cpu.underflow import Watch
from simjac._engine.backends.llvm import frames
from simjac._engine.backends.llvm.ir import SCALARS, Function, Module, stored
from simjac._engine.backends.llvm.memory import Words, from_memory, to_memory, words
from simjac._engine.backends.llvm.ops import Operations
from simjac._engine.backends.llvm.order import Sink
from simjac._engine.ir.kernel import Kernel
from simjac._engine.ir.nodes import Node


def write_loop(
    module: Module, name: str, kernel: Kernel, layout: Layout, tables: Words, alarm: int | None
) -> None:
    """The function's arguments are a (slot, offset) view of each output.

    `alarm` is the slot of a result that reports `underflow`.
    """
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

    loads = Loads(block, loop, inputs)
    rows = Rows(block, [run for run in layout.runs if run.step is None], views)
    columns = [column_sink(block, views[r.buffer], r) for r in layout.runs if r.step == 1]
    segments = [
        Segments(block, [r for r in layout.runs if r.step == 0 and r.index is index], views)
        for index in dict.fromkeys(run.index for run in layout.runs if run.step == 0)
    ]
    sums = Sums(block, layout, views)
    strict = kernel.strict_in(loop)
    operations = Operations(loop.nodes, strict)
    watch = Watch(block, loop, None if alarm is None else frames.result(frame, alarm))
    sinks = [*rows.sinks(), *columns, *(own.sink() for own in segments), *sums.sinks()]
    plan, staged = layout.stages, layout.stages.items(sinks, rows.last_sink())
    scalars = {node: watch.scalar(node, stored(node.dtype)) for node in plan.kept}
    places = {node: block.reserve(scalar, width) for node, scalar in scalars.items()}

    def write(item: Node | Sink) -> None:
        code.split_if_long(block.never)
        for node in stages.reads(item):
            if node in block.values:
                continue
            if node.is_static:
                evaluate(node)
            else:
                block.values[node] = from_memory(places[node]().load(scalars[node], width))
        if isinstance(item, Sink):
            item.write()
        else:
            if item not in block.values:
                evaluate(item)
            if item in places:
                places[item]().store(to_memory(block.values[item]))

    def evaluate(node: Node) -> None:
        if node.op == "load":
            loads.write(node)
        elif node.op == "const":
            block.values[node] = code.constant(node.data, SCALARS[node.dtype.name], width)
        elif node.op == "table":
            block.values[node] = from_memory(block.vector(node.data))
        else:
            block.values[node] = operations.write(node, watch.operands(node))

    order = [item for own in staged for item in own]
    for item in order:
        if isinstance(item, Node) and not item.lanes and (layout.blocks > 1 or plan.kept):
            write(item)
    watch.note()
    block.make_room(plan.blocks)
    uniform, done = dict(block.values), 0
    with code.count(begin, end, width * plan.blocks) as first:
        for items in staged:
            with block.each_of_batch(first, end):
                block.values = dict(uniform)
                lines = rows.lines_ahead()
                for item in items:
                    # Spread out, because the processor has room for only a few requests at once.
                    share = (len(lines) * k // len(order) for k in (done, done + 1))
                    for line in lines[slice(*share)]:
                        line.prefetch()
                    write(item)
                    done += 1
                watch.note()
    for own in segments:
        own.finish()
    sums.finish()
    watch.finish()
    block.finish()
    code.finish()
