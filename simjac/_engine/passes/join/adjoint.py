"""A gradient: the coarse graph eliminated in reverse, where every edge from the sink is a vector.

The result is more stages of the same program, so a Hessian is just the Jacobian of those.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from simjac._engine.ir.nodes import INDEX, Buffer, Node, reachable
from simjac._engine.ir.program import Call, Layout, Linearisation, Program, Term
from simjac._engine.passes.eliminate.eliminator import Eliminator
from simjac._engine.passes.eliminate.labels import ONE, Algebra, Label
from simjac._engine.passes.eliminate.locality import rules_are_local
from simjac._engine.passes.join import calls, factors
from simjac._engine.passes.join.units import Units
from simjac._engine.passes.join.waves import by_lanes, waves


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


class Adjoints(Sweep):
    """The derivative of the scalar in `sink` with respect to every buffer under it."""

    def __init__(self, program: Program, eliminator: Eliminator, sink: Buffer) -> None:
        super().__init__(program, eliminator.algebra)
        self._eliminator = eliminator
        self._shares[sink] = [Share(program.nodes.const(0, INDEX), 0, ONE, 1)]
        self._sweeps = 0
        found = waves(program, sink, 1)
        self._units = Units(program, self._algebra, found, 1)
        for wave in found:
            for stage in wave:
                if isinstance(stage, Call):
                    program.at = program.origins[stage.outputs[0]]
                    self._through_call(stage)
            stored: dict[Buffer, tuple[Buffer, bool]] = {}
            for loop in by_lanes(wave):
                loop = [(buffer, term) for buffer, term in loop if buffer in self._shares]
                stored |= {b: self._in_units(b) for b in dict(loop) if b not in stored}
                self._through_loop(loop, stored)

    def _in_units(self, buffer: Buffer) -> tuple[Buffer, bool]:
        """The stored adjoint, which for a divisor is that of its value over its unit."""
        if buffer in self._units:
            self._shares[buffer] = [
                Share(at, offset, self._units.times(label, buffer, at, offset), lanes)
                for at, offset, label, lanes, _ in self._shares[buffer]
            ]
        return self._stored(buffer)

    def _through_loop(
        self, loop: Sequence[tuple[Buffer, Term]], stored: dict[Buffer, tuple[Buffer, bool]]
    ) -> None:
        algebra, seeds = self._algebra, []
        for buffer, term in loop:
            adjoint, masked = stored[buffer]
            seed = algebra.decode(algebra.nodes.load(adjoint, term.index, term.offset), masked)
            if seed and (seed := algebra.restrict(seed, algebra.in_range(term.index))):
                if buffer in self._units:
                    seed = self._units.over(seed, buffer, term.index, term.offset)
                seeds.append((term.value, seed))
        if not seeds:
            return
        lanes = loop[0][1].lanes
        labels = self._eliminator.gradient(seeds, lanes)
        self._sweeps += 1
        # Part of a differential, or a rule that is not the true one, need not be a gradient field.
        is_field = self._program.exact and not any(n.linear for n in (*labels, *dict(seeds)))
        is_field = is_field and rules_are_local(node for node, _ in seeds)
        # In x . y(x) the adjoint of y is x itself, so its column has a term that its row lacks.
        weights = set(reachable(seed.node for _, seed in seeds if seed.node))
        for load, label in labels.items():
            buffer, offset = load.data
            origin = (self._sweeps, load) if is_field and load not in weights else None
            share = Share(load.args[0], offset, label, lanes, origin)
            self._shares.setdefault(buffer, []).append(share)

    def _through_call(self, call: Call) -> None:
        kept = [i for i, buffer in enumerate(call.outputs) if buffer in self._shares]
        about = Linearisation(call, call.differentiated_inputs(), kept)
        if not kept or not about.moving:
            return
        program, outputs = self._program, [call.outputs[i] for i in kept]
        calls.restate(program, call, about)
        is_fine = False
        if call.factors and self._may_be_masked(outputs[0]):
            adjoint = self._stored(outputs[0])[0]
            pulled = program.add_call(factors.pullback(program, about, adjoint))
            ends = [([output], [own]) for own, output in (call.factors[i] for i in about.moving)]
            masks = [self._reached(outputs, 1, functools.partial(list, own))[0] for own in ends]
        else:
            adjoints, masked = self._given(call, outputs)
            pullback = lambda own, flags: calls.pullback(program, own, adjoints, flags)
            pulled = program.add_call(calls.with_masks(pullback, about, masked, len(about.moving)))
            is_fine = masked is not None
            masks = self._reached(outputs, len(pulled), lambda: calls.layouts(about)[::-1])
        for i, buffer, mask in zip(about.moving, pulled, masks):
            self._add_whole(call.inputs[i], buffer, mask, is_fine)
