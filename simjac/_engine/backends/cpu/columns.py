"""Writes runs whose neighbouring lanes go to neighbouring positions."""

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
    is_irregular = (block.skip > 0) | block.strays((table, 1))

    def irregular() -> None:
        for k, column in enumerate(columns):
            indices = block.vector(table)
            block.put_each(view, indices, run.offset + k, column, block.skip, run.exclusive)

    def regular() -> None:
        row = {k * block.width: piece for k, piece in enumerate(_overlaid(columns))}
        block.put_pieces(view, start, row, run.exclusive)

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
