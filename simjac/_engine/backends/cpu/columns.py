"""Writes runs whose neighbouring lanes go to neighbouring positions, or to the same position."""

from functools import partial, reduce

from simjac._engine.backends.cpu.block import Block, View
from simjac._engine.backends.cpu.runs import Run
from simjac._engine.backends.llvm.ir import Value
from simjac._engine.backends.llvm.memory import plus
from simjac._engine.backends.llvm.order import Sink


def column_sink(block: Block, view: View, run: Run) -> Sink:
    return Sink([node for terms in run.values for node in terms], partial(_write, block, view, run))


def _write(block: Block, view: View, run: Run) -> None:
    code, table, columns = block.code, run.table, [block.total(terms) for terms in run.values]
    assert table is not None and run.step is not None
    start = block.entry(table, 0) + run.offset
    is_irregular = block.skip > 0
    if block.stride(table) != run.step:
        is_irregular |= block.strays(block.vector(table), run.step)

    def by_lane(indices: Value, offset: Value | int, values: Value, first: Value | int) -> None:
        places = (block.copy(indices), offset, block.copy(values), first, values.width)
        code.call(f"put_column_{values.scalar}", *view, run.exclusive, *places)

    def irregular() -> None:
        for k, column in enumerate(columns):
            by_lane(block.vector(table), run.offset + k, column, block.skip)

    def regular() -> None:
        rows = _overlaid(columns) if run.step else [_sum_of_lanes(column) for column in columns]
        length = rows[0].width

        def inside() -> None:
            for k, row in enumerate(rows):
                view.put(start, k * length, row, run.exclusive)

        def at_edge() -> None:
            for k, row in enumerate(rows):
                by_lane(block.iota, start + k * length, row, 0)

        code.rarely(view.overhangs(start, len(rows) * length), at_edge, inside)

    code.rarely(is_irregular, irregular, regular)


def _overlaid(columns: list[Value]) -> list[Value]:
    """The sum of the columns, each moved on by its number, as whole vectors.

    Adding them one by one would stall, each load waiting for a store that it partly overlaps.
    """
    width, zero = columns[0].width, columns[0].like(-0.0)
    moved = list(enumerate(columns))[1:]
    low = [zero.shuffle(column, range(width - k, 2 * width - k)) for k, column in moved]
    high = [column.shuffle(zero, range(width - k, 2 * width - k)) for k, column in moved]
    return [reduce(plus, parts) for parts in ([columns[0], *low], high) if parts]


def _sum_of_lanes(vector: Value) -> Value:
    while half := vector.width // 2:
        vector = plus(*(vector.shuffle(vector, range(at, at + half)) for at in (0, half)))
    return vector
