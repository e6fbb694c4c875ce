"""Writes stores to fixed positions: a vector of partial sums for each, added up after the loop."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from simjac._engine.backends.cpu.block import Block, View
from simjac._engine.backends.cpu.runs import Layout, Terms
from simjac._engine.backends.llvm.ir import Value, stored
from simjac._engine.backends.llvm.memory import plus, summed_as
from simjac._engine.backends.llvm.order import Sink
from simjac._engine.ir.nodes import Buffer


class Sums:
    """Made before the loop. `sinks` go inside it, and `finish` after it."""

    def __init__(self, block: Block, layout: Layout, views: Mapping[Buffer, View]) -> None:
        self._block, self._layout, self._views = block, layout, views
        code, width = block.code, block.width
        self._partial: dict[Buffer, Value] = {}
        for buffer, sums in layout.sums.items():
            wide = summed_as(stored(buffer.dtype))
            self._partial[buffer] = code.allocate(wide, len(sums) * width)
            if layout.blocks > 1:
                with code.count(0, len(sums) * width, width) as at:
                    self._partial[buffer].at(at, wide).store(code.constant(-0.0, wide, width))

    def sinks(self) -> Iterator[Sink]:
        for buffer, sums in self._layout.sums.items():
            for number, terms in enumerate(sums.values()):
                yield Sink(terms, partial(self._accumulate, buffer, number, terms))

    def finish(self) -> None:
        block = self._block
        for buffer, sums in self._layout.sums.items():
            positions = block.constants(np.array(list(sums), np.int32))
            block.code.call(
                f"put_sums_{stored(buffer.dtype)}", *self._views[buffer], False,
                positions, len(sums), self._partial[buffer], block.width,
            )  # fmt: skip

    def _accumulate(self, buffer: Buffer, number: int, terms: Terms) -> None:
        block, wide = self._block, summed_as(stored(buffer.dtype))
        value = block.total(terms).cast("fpext", wide)
        total = self._partial[buffer].at(number * block.width, wide)
        if block.lanes % block.width:
            is_new = block.iota >= block.skip.cast("trunc", "i32").splat(block.width)
            value = is_new.select(value, -0.0)
        total.store(
            plus(total.load(wide, block.width), value) if self._layout.blocks > 1 else value
        )
