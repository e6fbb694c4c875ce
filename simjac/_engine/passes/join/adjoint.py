"""A gradient: the coarse graph eliminated in reverse, where every edge from the sink is a vector.

The result is more stages of the same program, so a Hessian is just the Jacobian of those.
"""

import functools
import math
from collections.abc import Sequence

from simjac._engine.ir.nodes import INDEX, Buffer, Node, reachable
from simjac._engine.ir.program import Call, Linearisation, Program, Term
from simjac._engine.passes.eliminate.eliminator import Eliminator
from simjac._engine.passes.eliminate.labels import ONE
from simjac._engine.passes.eliminate.locality import rules_are_local
from simjac._engine.passes.join import calls, factors
from simjac._engine.passes.join.units import Units
from simjac._engine.passes.join.vectors import Share, Sweep
from simjac._engine.passes.join.waves import by_lanes, waves


class Adjoints(Sweep):
    """The derivative of the scalar in `sink` with respect to every buffer under it."""

    def __init__(self, program: Program, eliminator: Eliminator, sink: Buffer) -> None:
        super().__init__(program, eliminator.algebra)
        self._eliminator = eliminator
        self._shares[sink] = [Share(program.nodes.const(0, INDEX), 0, ONE, 1)]
        self._sweeps = 0
        found = waves(program, [sink], 1)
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
        # A user's backward pass may add a term of its own, as a weight decay, even to zeros.
        may_add = call.needs_cotangents and call.has_rules
        if may_add and not any(buffer in self._shares for buffer in call.outputs):
            self._shares |= {buffer: [] for buffer in call.outputs if buffer.active}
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
            if mask and may_add:
                mask = program.nodes.apply("or", mask, self._is_nonzero_number(buffer))
            self._add_whole(call.inputs[i], buffer, mask, is_fine)

    def _is_nonzero_number(self, buffer: Buffer) -> Node:
        nodes = self._program.nodes
        size = nodes.apply("abs", self._program.whole(buffer))
        low, high = (nodes.const(bound, buffer.dtype) for bound in (0, math.inf))
        return nodes.apply("and", nodes.apply("gt", size, low), nodes.apply("lt", size, high))
