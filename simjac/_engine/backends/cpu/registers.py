"""Writes a handler for a recurrence of scalars, whose carry stays in registers."""

from simjac._engine.backends.cpu import runtime
from simjac._engine.backends.cpu.loads import uniform_position
from simjac._engine.backends.llvm import frames
from simjac._engine.backends.llvm.ir import SCALARS, Function, Module, Value, stored
from simjac._engine.backends.llvm.memory import from_memory, to_memory
from simjac._engine.backends.llvm.ops import Operations
from simjac._engine.backends.llvm.order import Sink, evaluation_order
from simjac._engine.ir.kernel import Recurrence
from simjac._engine.ir.nodes import Buffer, Node


def _read(pointer: Value, buffer: Buffer, position: Value | int) -> Value:
    scalar = stored(buffer.dtype)
    return from_memory(pointer.at(position, scalar).load(scalar, 1))


def _write(pointer: Value, buffer: Buffer, position: int, value: Value) -> None:
    pointer.at(position, stored(buffer.dtype)).store(to_memory(value))


def _write_steps(code: Function, recurrence: Recurrence) -> None:
    (frame,), (kernel,), length = code.parameters, recurrence.kernels, recurrence.length
    (loop,), carried, stacked = kernel.loops, recurrence.carried, recurrence.stacked
    given = [*recurrence.fixed, *carried, *recurrence.sliced]
    operands = {buffer: frames.operand(frame, slot) for slot, buffer in enumerate(given)}
    results = [frames.result(frame, slot) for slot in range(len(carried) + len(stacked))]
    ends = {(store.buffer, store.offset): store.value for store in loop.stores}
    places = [(buffer, at) for buffer in carried for at in range(buffer.size)]
    operations, never = Operations(loop.nodes, kernel.strict), frame.compare("eq", 0)
    values, held = dict[Node, Value](), dict[tuple[Buffer, Value | int], Value]()

    def evaluate(node: Node) -> None:
        code.split_if_long(never)
        if node.op == "const":
            values[node] = code.constant(node.data, SCALARS[node.dtype.name], 1)
        elif node.op == "load":
            buffer, at = place = node.data[0], uniform_position(node, values)
            values[node] = held.get(place) or _read(operands[buffer], buffer, at)
        else:
            values[node] = operations.write(node, [values[arg] for arg in node.args])

    for node in loop.nodes:  # what no step changes
        is_fixed = node.op != "load" or node.data[0] in recurrence.fixed
        if is_fixed and all(arg in values for arg in node.args):
            evaluate(node)
    firsts = [_read(operands[buffer], buffer, at) for buffer, at in places]
    with code.carrying(0, length, firsts) as (step, carry):
        number = (length - 1) - step if recurrence.reverse else step
        row = lambda start, buffer: start.at(number * buffer.size, stored(buffer.dtype))
        operands.update({buffer: row(operands[buffer], buffer) for buffer in recurrence.sliced})
        held.update(zip(places, carry))

        def put(pointer: Value, buffer: Buffer, at: int) -> Sink:
            node = ends[buffer, at]
            return Sink([node], lambda: _write(row(pointer, buffer), buffer, at, values[node]))

        stacks = zip(results[len(carried) :], stacked)
        sinks = [
            put(pointer, buffer, at) for pointer, buffer in stacks for at in range(buffer.size)
        ]
        nexts = [ends[carried[buffer], at] for buffer, at in places]
        sinks += [Sink([node], lambda: None) for node in nexts]
        for item in evaluation_order(sinks, set(values)):
            if isinstance(item, Sink):
                item.write()
            else:
                evaluate(item)
        carry[:] = [values[node] for node in nexts]
    homes = dict(zip(carried, results))
    for buffer, at in places:
        _write(homes[buffer], buffer, at, held[buffer, at])
    code.finish()


def write_handler(module: Module, recurrence: Recurrence) -> None:
    _write_steps(Function(module, "steps", ["ptr"], linkage="internal"), recurrence)
    code = runtime.start_handler(module)
    runtime.advise_results(code.parameters[0], recurrence.outputs)
    code.call("steps", *code.parameters)
    code.finish(code.constant(0, "i8"))
