"""The code that all kernels share: the FFI handler, its workers, and the slow paths.

A call's last operands are the kernel's tables, source and program. The program, in int32 words:

    header   number of tasks, offset of the tasks, most tasks that can run together
    task     number of tasks to wait for, offset of its steps, number of steps
    step     function, begin, end, offset of its arguments

A step calls `function(frame, begin, end, arguments)`: one of _STEPS, or a loop of the kernel.
"""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from simjac._engine import disk
from simjac._engine.backends.llvm import host
from simjac._engine.backends.llvm.frames import field, operand_from_last, result, xla
from simjac._engine.backends.llvm.ir import Function, Module, Value, stored
from simjac._engine.backends.llvm.memory import clamp, plus, summed_as, words
from simjac._engine.ir.nodes import DROP, Buffer

_TYPES = ("i8", "i32", "i64", "float", "double")
_STEPS = [f"{name}_{scalar}" for name in ("fill", "merge") for scalar in _TYPES] + ["advise"]
ADVISE = _STEPS.index("advise")
HEADER_WORDS = 3
FIRST_LOOP = len(_STEPS)
STEP_PARAMETERS = ("ptr", "i64", "i64", "ptr")
_MADV_HUGEPAGE = 14
# A result this large is often fresh memory, whose small pages cost more to fault in than to write.
_HUGE_BYTES = 2**22
_SPINS = 200_000  # about 0.1 ms

# A job is on the heap, because a worker may first look at it after the call has returned.
_JOB = {"claimed": 0, "finished": 8, "holders": 16, "tasks": 24, "frame": 32, "functions": 40}


def number_of(name: str, dtype: Any) -> int:
    return _STEPS.index(f"{name}_{stored(dtype)}")


def wants_advice(size: int) -> bool:
    """Whether to start with the step ADVISE, for a result of this many bytes."""
    return sys.platform == "linux" and size >= _HUGE_BYTES


def advise_results(frame: Value, results: Sequence[Buffer]) -> None:
    for slot, buffer in enumerate(results):
        if wants_advice(size := buffer.size * buffer.dtype.itemsize):
            frame.code.call("advise", frame, slot, size >> 20, frame)


def row_offset(lane: Value, columns: Value | int, width: Value | int) -> Value:
    """Where `shuffles.transpose` leaves the row of a lane."""
    vector = lane & (columns - 1)
    return vector * width + (lane - vector)


def list_functions(module: Module, name: str, loops: list[str]) -> None:
    """Defines the table of all that a kernel's program can call."""
    for step in _STEPS:
        module.globals[step] = f"declare void @{step}({', '.join(STEP_PARAMETERS)})"
    listed = ", ".join(f"ptr @{own}" for own in _STEPS + loops)
    module.globals[name] = f"@{name} = private constant [{len(_STEPS + loops)} x ptr] [{listed}]"


def start_handler(module: Module) -> Function:
    """The entry point of a kernel. It returns whether its second form must run; see `underflow`."""
    return Function(module, "handler", ["ptr"], "i8")


def write_handler(module: Module, loops: list[str], alarm: int | None = None) -> None:
    """One that hands its functions to the runtime. Those may set the result numbered `alarm`."""
    list_functions(module, "functions", loops)
    code = start_handler(module)
    (frame,) = code.parameters
    flag = code.allocate("i8", 1) if alarm is None else result(frame, alarm)
    flag.store(code.constant(0, "i8"))
    code.call("handle", frame, code.symbol("functions"))
    code.finish(flag.load("i8"))


@cache
def identity() -> str:
    return disk.name_of(_module().source())


@cache
def _library(target: host.Target) -> Any:
    return host.load(_module().source(), list(_module().functions), {}, "optimised")


def symbols(target: host.Target) -> dict[str, int]:
    """The addresses of the runtime's functions, compiled for the current target."""
    return {name: _library(target)[name] for name in _module().functions}


@cache
def _module() -> Module:
    module = Module()
    for scalar in _TYPES:
        for write in (_fill, _merge, _put, _put_row, _put_column, _put_sums, _gather):
            write(module, scalar)
    for write_shared in (_advise, _run_task, _work, _release, _assist, _share, _handle):
        write_shared(module)
    return module


def _program(frame: Value) -> Value:
    return operand_from_last(frame, 1)


def _call_xla(frame: Value, name: str, **fields: Value) -> Value:
    """Calls a function of the thread pool, and returns whether it succeeded."""
    code, context = frame.code, field(frame, "CallFrame", "ctx").load("ptr")
    error = code.effect(f"call ptr {xla(frame, name, ctx=context, **fields)}", "ptr")
    with code.when(error.compare("ne", 0)):
        code.lines.append(f"call void {xla(frame, 'Error_Destroy', error=error)}")
    return error.compare("eq", 0)


def _count_up(job: Value, name: str, change: int) -> Value:
    """Changes a counter atomically, and returns what it held before."""
    return job.code.effect(f"atomicrmw add {job.at(_JOB[name])}, i64 {change} acq_rel", "i64")


def _wait(job: Value, tasks: Value) -> None:
    """Spins first, since on a busy machine a yield gives the core away for a whole time slice."""
    code, counter = job.code, job.at(_JOB["finished"])
    spins = code.allocate("i64", 1)
    spins.store(tasks.like(0))
    with code.repeat(
        lambda: code.effect(f"load atomic i64, {counter} acquire, align 8", "i64") < tasks
    ):
        spins.store(spins.load("i64") + 1)
        with code.when(spins.load("i64") > _SPINS):
            code.call("sched_yield", result="i32")


def _handle(module: Module) -> None:
    code = Function(module, "handle", ["ptr", "ptr"])
    frame, functions = code.parameters
    tasks, _, widest = words(_program(frame), HEADER_WORDS)
    threads = code.allocate("i64", 1)
    threads.store(widest.like(1))
    with code.when(widest > 1):
        _call_xla(frame, "ThreadPool_NumThreads", num_threads=threads)
    helpers = threads.load("i64").intrinsic("smin", widest) - 1
    (job,) = code.rarely(
        helpers > 0,
        lambda: [code.call("calloc", len(_JOB), 8, result="ptr")],
        lambda: [frame.like(0)],
    )
    with code.when(job.compare("ne", 0)):
        code.call("share", job, frame, functions, tasks, helpers)
    with code.when(job.compare("eq", 0)), code.count(0, tasks) as task:
        code.call("run_task", frame, functions, task, job)
    code.finish()


def _share(module: Module) -> None:
    """The caller works too, and waits only for tasks that have started, so it cannot deadlock."""
    code = Function(module, "share", ["ptr", "ptr", "ptr", "i64", "i64"])
    job, frame, functions, tasks, helpers = code.parameters
    fields = {"holders": helpers + 1, "tasks": tasks, "frame": frame, "functions": functions}
    for name, value in fields.items():
        job.at(_JOB[name]).store(value)
    with code.count(0, helpers):
        task = code.symbol("assist")
        with code.when(~_call_xla(frame, "ThreadPool_Schedule", task=task, data=job)):
            _count_up(job, "holders", -1)
    code.call("work", job)
    _wait(job, tasks)
    code.call("release", job)
    code.finish()


def _assist(module: Module) -> None:
    code = Function(module, "assist", ["ptr"])
    code.call("work", *code.parameters)
    code.call("release", *code.parameters)
    code.finish()


def _release(module: Module) -> None:
    code = Function(module, "release", ["ptr"])
    with code.when(_count_up(code.parameters[0], "holders", -1).compare("eq", 1)):
        code.call("free", *code.parameters)
    code.finish()


def _work(module: Module) -> None:
    code = Function(module, "work", ["ptr"])
    (job,) = code.parameters
    task = code.allocate("i64", 1)

    def claim() -> Value:
        task.store(_count_up(job, "claimed", 1))
        return task.load("i64") < job.at(_JOB["tasks"]).load("i64")

    with code.repeat(claim):
        frame, functions = (job.at(_JOB[name]).load("ptr") for name in ("frame", "functions"))
        code.call("run_task", frame, functions, task.load("i64"), job)
        _count_up(job, "finished", 1)
    code.finish()


def _run_task(module: Module) -> None:
    code = Function(module, "run_task", ["ptr", "ptr", "i64", "ptr"])
    frame, functions, task, job = code.parameters
    program = _program(frame)
    earlier, first, steps = words(program.at(words(program, 2)[1] + task * 3, "i32"), 3)
    with code.when(job.compare("ne", 0)):
        _wait(job, earlier)
    with code.count(0, steps) as step:
        number, begin, end, arguments = words(program.at(first + step * 4, "i32"), 4)
        function = functions.at(number, "ptr").load("ptr")
        operands = f"{frame}, {begin}, {end}, {program.at(arguments, 'i32')}"
        code.lines.append(f"call void {function.name}({operands})")
    code.finish()


def _advise(module: Module) -> None:
    """Asks Linux for huge pages in the first `end` MiB of the result in slot `begin`."""
    code = Function(module, "advise", STEP_PARAMETERS)
    frame, slot, mebibytes, _ = code.parameters
    address = result(frame, slot).cast("ptrtoint", "i64")
    first, stop = (address + (2**20 - 1)) & -(2**20), (address + (mebibytes << 20)) & -(2**20)
    advice = code.constant(_MADV_HUGEPAGE, "i32")
    code.call("madvise", first.cast("inttoptr", "ptr"), stop - first, advice, result="i32")
    code.finish()


def _fill(module: Module, scalar: str) -> None:
    """Arguments: the result's slot, whether the zero is negative, and (begin, end) spans."""
    code = Function(module, f"fill_{scalar}", STEP_PARAMETERS)
    frame, begin, end, arguments = code.parameters
    slot, negative = words(arguments, 2)
    output = result(frame, slot)
    zero = negative.compare("ne", 0).select(code.constant(-0.0, scalar), 0)
    with code.count(begin, end) as span:
        first, stop = words(arguments.at(span * 2 + 2, "i32"), 2)
        with code.count(first, stop) as at:
            output.at(at, scalar).store(zero)
    code.finish()


def _merge(module: Module, scalar: str) -> None:
    """Arguments: the slots of the result and of a copy, and where the copy's entry 0 would be."""
    code = Function(module, f"merge_{scalar}", STEP_PARAMETERS)
    frame, begin, end, arguments = code.parameters
    slot, scratch, origin = words(arguments, 3)
    output, copies = result(frame, slot), result(frame, scratch)
    with code.count(begin, end) as at:
        total = output.at(at, scalar)
        total.store(plus(total.load(scalar), copies.at(origin + at, scalar).load(scalar)))
    code.finish()


# The functions that put values take an output, its size, and whether to store rather than add.
_DESTINATION = ("ptr", "i64", "i64")


def _put(module: Module, scalar: str) -> None:
    code = Function(module, f"put_{scalar}", [*_DESTINATION, "i64", scalar])
    output, size, exclusive, position, value = code.parameters
    with code.when(position.compare("ult", size)):
        entry = output.at(position, scalar)
        entry.store(exclusive.compare("ne", 0).select(value, plus(entry.load(scalar), value)))
    code.finish()


def _put_row(module: Module, scalar: str) -> None:
    """One lane of a run. `columns` holds its length, then each value's (offset, piece width)."""
    code = Function(
        module, f"put_row_{scalar}", [*_DESTINATION, "i64", "ptr", "ptr", "ptr", "i64", "i64"]
    )
    *destination, start, exceptions, tile, columns, lane, width = code.parameters
    (length,) = words(columns, 1)
    is_irregular = exceptions.compare("ne", 0) & (start < 0)
    is_visible = (start + length > 0) & (start < destination[1])
    with code.when(is_irregular | is_visible), code.count(0, length) as k:
        listed = exceptions.at((start - (DROP + 1)) * length + k, "i32")
        (position,) = code.rarely(is_irregular, lambda: words(listed, 1), lambda: [start + k])
        offset, piece = words(columns.at(k * 2 + 1, "i32"), 2)
        value = tile.at(offset + row_offset(lane, piece, width), scalar).load(scalar)
        code.call(f"put_{scalar}", *destination, position, value)
    code.finish()


def _put_column(module: Module, scalar: str) -> None:
    """One value from each of a range of lanes."""
    code = Function(
        module, f"put_column_{scalar}", [*_DESTINATION, "ptr", "i64", "ptr", "i64", "i64"]
    )
    *destination, indices, offset, values, begin, end = code.parameters
    with code.count(begin, end) as lane:
        position = indices.at(lane, "i32").load("i32").long() + offset
        code.call(f"put_{scalar}", *destination, position, values.at(lane, scalar).load(scalar))
    code.finish()


def _put_sums(module: Module, scalar: str) -> None:
    """Adds up each of `count` vectors of partial sums."""
    code = Function(module, f"put_sums_{scalar}", [*_DESTINATION, "ptr", "i64", "ptr", "i64"])
    *destination, positions, count, sums, width = code.parameters
    wide = summed_as(scalar)
    with code.count(0, count) as k:
        total = sums.at(k * width, wide)
        with code.count(1, width) as lane:
            total.store(plus(total.load(wide), total.at(lane, wide).load(wide)))
        value = total.load(wide).cast("fptrunc", scalar)
        code.call(f"put_{scalar}", *destination, *words(positions.at(k, "i32"), 1), value)
    code.finish()


def _gather(module: Module, scalar: str) -> None:
    """Loads `count` columns at consecutive offsets, each entry clamped into the buffer."""
    code = Function(module, f"gather_{scalar}", ["ptr", "ptr", "i64", "ptr", "i64", "i64", "i64"])
    columns, buffer, size, indices, offset, count, width = code.parameters
    with code.count(0, count) as k, code.count(0, width) as lane:
        position = indices.at(lane, "i32").load("i32").long() + offset + k
        position = clamp(position, size)
        columns.at(k * width + lane, scalar).store(buffer.at(position, scalar).load(scalar))
    code.finish()
