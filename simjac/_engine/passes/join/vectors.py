"""What a forward sweep and a reverse one share: a vector for each buffer, with its masks."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from simjac._engine.ir.nodes import Buffer, Node
from simjac._engine.ir.program import Call, Layout, Program, Term
from simjac._engine.passes.eliminate.labels import Algebra, Label
from simjac._engine.passes.join import calls


class Share(NamedTuple):
    """A term of an adjoint or a tangent, whose value is still a label."""

    index: Node  # type: ignore[assignment]
    offset: int
    label: Label
    lanes: int
    origin: tuple[int, Node] | None = None


def _covers(shares: Sequence[Share], size: int) -> bool:
    touched = np.zeros(size, bool)
    for share in shares:
        if share.index.is_static:
            at = np.atleast_1d(share.index.data)
            touched[at[at >= 0] + share.offset] = True
    return bool(touched.all())


class Sweep:
    """A vector for each buffer that it has reached: an adjoint, or a tangent."""

    def __init__(self, program: Program, algebra: Algebra) -> None:
        self._program, self._algebra = program, algebra
        self._shares: dict[Buffer, list[Share]] = {}

    def terms(self, buffer: Buffer) -> list[Term]:
        """The vector of `buffer`, in its own type."""
        convert, value = self._program.nodes.convert, self._algebra.value
        return [
            Term(index, offset, convert(value(label), buffer.dtype), lanes, origin)
            for index, offset, label, lanes, origin in self._shares.get(buffer, ())
        ]

    def buffer(self, buffer: Buffer) -> Buffer:
        terms = self.terms(buffer)
        if len(terms) == 1 and terms[0].value.op == "load" and terms[0].lanes == buffer.size:
            ready, (index, offset, value, *_) = terms[0].value.data[0], terms[0]
            in_order = index is self._program.nodes.iota(buffer.size) and not offset
            if in_order and ready.size == buffer.size and value is self._program.whole(ready):
                return ready
        return self._program.add_sum(buffer.size, buffer.dtype, terms)

    def _stored(self, buffer: Buffer) -> tuple[Buffer, bool]:
        """The vector, and whether it keeps masks. An entry that nothing reads is masked too."""
        shares, self._program.at = self._shares[buffer], self._program.origins.get(buffer, ())
        if not any(share.label.mask for share in shares) and _covers(shares, buffer.size):
            return self.buffer(buffer), False
        terms = [Term(i, o, self._algebra.encode(label), n, at) for i, o, label, n, at in shares]
        return self._program.add_sum(buffer.size, self._algebra.dtype, terms, -0.0), True

    def _add_whole(
        self, buffer: Buffer, vector: Buffer, mask: Node | None, is_masked: bool = False
    ) -> None:
        label = self._algebra.decode(self._program.whole(vector), is_masked)
        if label and (label := self._algebra.restrict(label, mask)):
            share = Share(self._program.nodes.iota(buffer.size), 0, label, buffer.size)
            self._shares.setdefault(buffer, []).append(share)

    def _given(
        self, call: Call, sources: Sequence[Buffer]
    ) -> tuple[list[Buffer], list[bool] | None]:
        """The vectors for a call. If masks pass through it entry by entry, which have them."""
        is_doubtful = lambda b: any(s.label.mask for s in self._shares[b]) or self._may_be_masked(b)
        if not (call.has_fine_masks and (call.selects or any(map(is_doubtful, sources)))):
            return list(map(self.buffer, sources)), None
        vectors, masked = zip(*map(self._stored, sources))
        return list(vectors), list(masked)

    def _may_be_masked(self, buffer: Buffer) -> bool:
        """Whether some entry is read only under masks, or not at all."""
        plain = [share for share in self._shares[buffer] if not share.label.mask]
        return all(share.index.is_static for share in plain) and not _covers(plain, buffer.size)

    def _reached(
        self, sources: Sequence[Buffer], count: int, layouts: Callable[[], Sequence[list[Layout]]]
    ) -> list[Node | None]:
        """For each of `count` targets of a call, a mask of the batch elements whose sources were
        not all masked. `layouts` finds those of the sources, and of the targets."""
        if not all(map(self._may_be_masked, sources)):
            return [None] * count
        program, (given, wanted) = self._program, layouts()
        marks = [
            calls.unmasked(program, self._stored(buffer)[0], layout.elements())
            for buffer, layout in zip(sources, given)
        ]
        live = program.add_sum(math.prod(given[0].batch_shape), bool, marks)
        return [program.nodes.load(live, *program.nodes.positions(m.elements())) for m in wanted]
