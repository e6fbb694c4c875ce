"""Fills buffers, and adds up segments of staged rows in an order that is fixed beforehand."""

from collections.abc import Iterator

import numpy as np

from simjac._engine.backends.cuda.thread import Task, Thread, divided
from simjac._engine.backends.llvm.ir import Value, stored
from simjac._engine.backends.llvm.memory import plus, summed_as
from simjac._engine.ir.nodes import INDEX, Buffer

_LONGEST, _TOGETHER = 64, 8  # rows that one thread adds, and that it loads at a time


def fill(buffer: Buffer, zero: float, unit: int = 1, rows: np.ndarray | None = None) -> Task:
    """Sets these rows of `unit` entries, or the whole buffer."""

    def write(thread: Thread, number: Value) -> None:
        if rows is not None:
            row, column = divided(number, unit)
            number = thread.entry(rows, row) * unit + column
        thread.write(buffer, number, thread.constant(zero, stored(buffer.dtype)))

    return Task(buffer.size if rows is None else len(rows) * unit, write)


def _segments(
    source: Buffer,
    order: np.ndarray,
    lengths: np.ndarray,
    target: Buffer,
    rows: np.ndarray,
    unit: int,
) -> Task:
    """Sets each of `rows` to the sum of the next `lengths` rows of `source`, taken in `order`."""
    bounds = np.append(0, np.cumsum(lengths))
    order, bounds, rows = (table.astype(INDEX) for table in (order, bounds, rows))
    scalar = stored(source.dtype)
    wide, together = summed_as(scalar), min(round(len(order) / len(rows)), _TOGETHER)

    def write(thread: Thread, number: Value) -> None:
        segment, column = divided(number, unit)
        begin, end = (thread.entry(bounds, segment + k).long() for k in (0, 1))

        def add(total: Value, first: Value) -> Value:
            # Every load starts before the first sum waits.
            places = [(first + k).intrinsic("smin", end - 1) for k in range(together)]
            picks = [thread.entry(order, at.cast("trunc", "i32")) for at in places]
            terms = [thread.read(source, at * unit + column).cast("fpext", wide) for at in picks]
            for k, term in enumerate(terms):
                total = (first + k < end).select(plus(total, term), total)
            return total

        total = thread.fold(begin, end, thread.constant(-0.0, wide), add, together)
        position = thread.entry(rows, segment) * unit + column
        thread.write(target, position, total.cast("fptrunc", scalar))

    return Task(len(rows) * unit, write)


def levels(source: Buffer, places: np.ndarray, target: Buffer, unit: int) -> Iterator[list[Task]]:
    """Tasks that set rows of `target` to sums. Each row of `source` goes to its entry of `places`.

    Each list runs after the one before it. A long sum is cut into parts, for the next level.
    """
    order = np.argsort(places, kind="stable")
    counts = np.bincount(places)
    rows, counts = np.flatnonzero(counts), counts[counts > 0]
    while True:
        long, tasks = counts > _LONGEST, []
        in_long = long.repeat(counts)
        if not long.all():
            short = order[~in_long], counts[~long]
            tasks.append(_segments(source, *short, target, rows[~long], unit))
        if not long.any():
            yield tasks
            return
        parts, rows = -(-counts[long] // _LONGEST), rows[long]
        lengths = np.full(parts.sum(), _LONGEST)
        lengths[np.cumsum(parts) - 1] -= -counts[long] % _LONGEST
        partial, numbers = Buffer(len(lengths) * unit, source.dtype), np.arange(len(lengths))
        yield [*tasks, _segments(source, order[in_long], lengths, partial, numbers, unit)]
        source, order, counts = partial, numbers, parts
