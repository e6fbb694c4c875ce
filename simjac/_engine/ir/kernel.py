"""The description of a fused kernel, which both back ends read."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from simjac._engine.ir.nodes import Buffer, Node, reachable


class Store(NamedTuple):
    """In every lane, `buffer[index + offset] += value`; a position out of range is dropped.

    `index` is an int32 node: a constant, a table, or computed. Stores that share an index node
    and have consecutive offsets form a run, which a back end may write as one short vector.
    For a boolean buffer, adding is `or`.
    """

    buffer: Buffer
    index: Node  # type: ignore[assignment]
    offset: int
    value: Node


@dataclass(eq=False)
class Loop:
    """Stores over one range of lanes, at least 1. Their nodes have `lanes` lanes, or 0."""

    lanes: int
    stores: list[Store]

    @property
    def roots(self) -> Iterator[Node]:
        return (node for store in self.stores for node in (store.index, store.value))

    @cached_property
    def nodes(self) -> list[Node]:
        """Everything that the loop evaluates, operands first."""
        return reachable(self.roots)

    def rewritten(self, new: Mapping[Node, Node]) -> "Loop":
        """The same stores, of the `new` node for each root."""
        stores = [own._replace(index=new[own.index], value=new[own.value]) for own in self.stores]
        return self if stores == self.stores else Loop(self.lanes, stores)

    def by_place(self) -> dict[tuple[Buffer, Node], list[Store]]:
        """The stores that differ only in their offsets and values."""
        found: dict[tuple[Buffer, Node], list[Store]] = {}
        for store in self.stores:
            found.setdefault((store.buffer, store.index), []).append(store)
        return found


def _may_hold(mask: Node) -> Any:
    """The lanes in which constants do not make it false, or True for all."""
    parts = reachable([mask], lambda node: node.args if node.op == "and" else ())
    return reduce(operator.and_, (part.data for part in parts if part.op == "table"), True)


@dataclass(eq=False)
class Kernel:
    """Loops that add into `outputs`, which they never load.

    Each output starts at its entry of `fills`, 0.0 or -0.0. Where that is -0.0 the signs of zeros
    carry meaning and must follow IEEE addition; where it is 0.0 they are free. No buffer is empty.

    An output in `bases` starts as that input instead, which must be zero wherever the loops write.
    So a large buffer can be completed in place. Its fill is 0.0.

    The bits of a node in `strict` must depend on those of its operands alone: it is never fused
    with another or rewritten, and is the same in a loop of any length. Its float operands are too.
    """

    outputs: list[Buffer]
    fills: list[float]
    loops: list[Loop]
    bases: dict[Buffer, Buffer] = field(default_factory=dict)
    strict: frozenset[Node] = frozenset()

    @cached_property
    def inputs(self) -> list[Buffer]:
        """The buffers that the loops load, constant ones included, and then the bases."""
        loads = (node for loop in self.loops for node in loop.nodes if node.op == "load")
        return [*dict.fromkeys(node.data[0] for node in loads), *self.bases.values()]

    def live_lanes(self, stores: Sequence[Store]) -> Any:
        """Of stores to one output: where any may change it, as a mask, or True for everywhere."""
        has_signs, found = np.signbit(self.fills[self.outputs.index(stores[0].buffer)]), False
        for value in (store.value for store in stores):
            other = value.args[2] if value.op == "select" else value
            is_zero = other is not value and other.op == "const" and other.data == 0
            if not (is_zero and (np.signbit(other.data) or not has_signs)):
                return True
            found = found | _may_hold(value.args[0])
        return found

    def strict_in(self, loop: Loop) -> set[Node]:
        """Of one of its loops, or of a copy whose nodes have the same serials."""
        serials = {node.serial for node in self.strict}
        return {node for node in loop.nodes if node.serial in serials}


class Recurrence(NamedTuple):
    """Kernels without bases that run in turn, `length` times, as the body of a `scan` does.

    Its inputs are the `fixed` buffers, the first values of those `carried`, and stacks of those
    `sliced`. A carried buffer next holds what the buffer that it maps to held. Its outputs are the
    last such values, and stacks of those `stacked`.
    """

    kernels: list[Kernel]
    length: int
    reverse: bool
    fixed: list[Buffer]
    carried: dict[Buffer, Buffer]
    sliced: list[Buffer]
    stacked: list[Buffer]
    is_scalar: bool = False  # see `scans.scalars`

    def _stacks(self, buffers: list[Buffer]) -> list[Buffer]:
        return [Buffer(self.length * buffer.size, buffer.dtype) for buffer in buffers]

    @property
    def inputs(self) -> list[Buffer]:
        return [*self.fixed, *self.carried, *self._stacks(self.sliced)]

    @property
    def outputs(self) -> list[Buffer]:
        return [*self.carried.values(), *self._stacks(self.stacked)]

    @property
    def bases(self) -> dict[Buffer, Buffer]:
        return {}
