"""Writes a handler that runs some kernels once for each step of a recurrence.

A kernel finds its arrays through an FFI call frame. So each gets a frame of its own on the stack,
which leads to one cell for each buffer, and a step only changes the addresses in those cells.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from simjac._engine.backends.cpu import runtime
from simjac._engine.backends.llvm import abi, frames
from simjac._engine.backends.llvm.ir import Function, Module, Value, stored
from simjac._engine.ir.kernel import Kernel, Recurrence
from simjac._engine.ir.nodes import Buffer

_FRAME_BYTES = 8 + max(abi.FIELDS["CallFrame"].values())
_TABLES = "tables"


class Part(NamedTuple):
    """A kernel, with the name of its functions, the offset of its program, and its scratch."""

    kernel: Kernel
    functions: str
    program: int
    scratch: Sequence[Buffer]


class _Cells:
    def __init__(self, code: Function) -> None:
        self._code, self._buffers = code, dict[Hashable, Value]()

    def _buffer(self, key: Hashable) -> Value:
        if key not in self._buffers:
            self._buffers[key] = self._code.allocate("i8", abi.FIELDS["Buffer"]["data"] + 8)
        return self._buffers[key]

    def __getitem__(self, key: Hashable) -> Value:
        return frames.field(self._buffer(key), "Buffer", "data").load("ptr")

    def __setitem__(self, key: Hashable, address: Value) -> None:
        frames.field(self._buffer(key), "Buffer", "data").store(address)

    def frame(self, outer: Value, args: Sequence[Hashable], rets: Sequence[Hashable]) -> Value:
        code = self._code
        frame = code.allocate("i8", _FRAME_BYTES)
        own = lambda name: frames.field(frame, "CallFrame", name)
        for name in ("api", "ctx"):
            own(name).store(frames.field(outer, "CallFrame", name).load("ptr"))
        frames.field(own("args"), "Args", "size").store(code.constant(len(args), "i64"))
        for kind, keys in (("args", args), ("rets", rets)):
            listed = code.allocate("ptr", len(keys))
            frames.field(own(kind), kind.capitalize(), kind).store(listed)
            for slot, key in enumerate(keys):
                listed.at(slot, "ptr").store(self._buffer(key))
        return frame


def write_handler(module: Module, recurrence: Recurrence, parts: Sequence[Part]) -> list[Buffer]:
    """Returns the scratch that must follow the outputs."""
    code = runtime.start_handler(module)
    (frame,), cells, length = code.parameters, _Cells(code), recurrence.length
    ends = [*recurrence.carried.values(), *recurrence.stacked]
    made = [buffer for part in parts for buffer in (*part.kernel.outputs, *part.scratch)]
    # A kernel writes straight to the first result that wants its output. The rest are copied.
    homes = {ends.index(buffer) for buffer in made if buffer in ends}
    inner = [buffer for buffer in made if buffer not in ends]
    scratch = [*recurrence.carried, *inner]

    given = [*recurrence.fixed, *recurrence.carried, *recurrence.sliced, _TABLES]
    operands = {key: frames.operand(frame, slot) for slot, key in enumerate(given)}
    results = [frames.result(frame, slot) for slot in range(len(ends) + len(scratch))]
    for key, address in (*operands.items(), *zip(inner[::-1], results[::-1])):
        cells[key] = address
    runtime.advise_results(frame, recurrence.outputs)
    programs, calls = frames.operand_from_last(frame, 1), []
    for kernel, functions, program, private in parts:
        cells[functions] = programs.at(program, "i32")
        own = cells.frame(frame, [*kernel.inputs, _TABLES, functions], [*kernel.outputs, *private])
        calls.append((own, code.symbol(functions)))

    with code.count(0, length) as step:
        left = (length - 1) - step
        number = left if recurrence.reverse else step
        row = lambda start, buffer: start.at(number * buffer.size, stored(buffer.dtype))
        for buffer in recurrence.sliced:
            cells[buffer] = row(operands[buffer], buffer)
        # The carry goes to a spare array and to the result by turns, and ends in the result.
        count, is_spare = len(recurrence.carried), (left & 1).compare("ne", 0)
        places = [is_spare.select(results[len(ends) + k], results[k]) for k in range(count)]
        places += map(row, results[count:], recurrence.stacked)
        for k in sorted(homes):
            cells[ends[k]] = places[k]
        for call in calls:
            code.call("handle", *call)
        for k, buffer in enumerate(ends):
            if k not in homes:
                size, volatile = buffer.size * buffer.dtype.itemsize, code.constant(0, "i1")
                code.call("llvm.memcpy.p0.p0.i64", places[k], cells[buffer], size, volatile)
        for buffer, place in zip(recurrence.carried, places):
            cells[buffer] = place
    code.finish(code.constant(0, "i8"))
    return scratch
