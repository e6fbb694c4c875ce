"""Fills buffers, and adds up segments of staged rows in an order that is fixed beforehand."""

from collections.abc import Callable, Iterator

import numpy as np

from simjac._engine.backends.cuda.thread import Task, Thread, divided
from simjac._engine.backends.llvm.ir import Value, stored
from simjac._engine.backends.llvm.memory import plus, summed_as
from simjac._engine.ir.nodes import INDEX, Buffer

_LONGEST = 64  # rows that one thread adds


def fill(buffer: Buffer, zero: float, unit: int = 1, rows: np.ndarray | None = None) -> Task:
    """Sets these rows of `unit` entries, or the whole buffer."""

    def write(thread: Thread, number: Value) -> None:
        if rows is not None:
            row, column = divided(number, unit)
            number = thread.entry(rows, row) * unit + column
        thread.write(buffer, number, thread.constant(zero, stored(buffer.dtype)))

    return Task(buffer.size if rows is None else len(rows) * unit, write)


def total(
    thread: Thread, scalar: str, begin: Value, end: Value, term: Callable[[Value], Value]
) -> Value:
    """The sum of `term(k)` over a range, in order. It is -0.0 only if every term is."""
    wide = summed_as(scalar)
    running = thread.allocate(wide, 1)
    running.store(thread.constant(-0.0, wide))
    with thread.count(begin.long(), end.long()) as k:
        running.store(plus(running.load(wide), term(k).cast("fpext", wide)))
    return running.load(wide).cast("fptrunc", scalar)


def _segments(
    source: Buffer,
    begins: np.ndarray,
    ends: np.ndarray,
    target: Buffer,
    rows: np.ndarray,
    unit: int,
) -> Task:
    tables = [table.astype(INDEX) for table in (begins, ends, rows)]

    def write(thread: Thread, number: Value) -> None:
        segment, column = divided(number, unit)
        begin, end, row = (thread.entry(table, segment) for table in tables)
        term = lambda k: thread.read(source, k * unit + column.long())
        value = total(thread, stored(source.dtype), begin, end, term)
        thread.write(target, row * unit + column, value)

    return Task(len(rows) * unit, write)


def levels(
    source: Buffer, counts: np.ndarray, target: Buffer, rows: np.ndarray, unit: int
) -> Iterator[list[Task]]:
    """Tasks that set each of `rows` to the sum of the next `counts` rows of `source`.

    Each list runs after the one before it. A long segment is cut into parts, whose sums are a
    segment of the next level.
    """
    while True:
        ends = np.cumsum(counts)
        begins, long = ends - counts, counts > _LONGEST
        tasks = []
        if not long.all():
            tasks.append(_segments(source, begins[~long], ends[~long], target, rows[~long], unit))
        if not long.any():
            yield tasks
            return
        counts, rows = -(-counts[long] // _LONGEST), rows[long]
        parts = np.arange(counts.sum())
        firsts = np.cumsum(counts) - counts
        starts = np.repeat(begins[long] - firsts * _LONGEST, counts) + parts * _LONGEST
        stops = np.minimum(starts + _LONGEST, np.repeat(ends[long], counts))
        partial = Buffer(len(parts) * unit, source.dtype)
        yield [*tasks, _segments(source, starts, stops, partial, parts, unit)]
        source = partial
