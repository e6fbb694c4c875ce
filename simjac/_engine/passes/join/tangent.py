"""A directional derivative: the coarse graph swept forwards, where every edge is a vector."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from simjac._engine.ir.nodes import Buffer, Node
from simjac._engine.ir.program import Call, Linearisation, Program, Stage, Term
from simjac._engine.jaxpr import differentials
from simjac._engine.passes.eliminate.labels import ONE, Algebra, Label
from simjac._engine.passes.eliminate.linearised import linearise
from simjac._engine.passes.join import calls
from simjac._engine.passes.join.vectors import Share, Sweep
from simjac._engine.passes.join.waves import by_lanes


class Tangents(Sweep):
    """The change of what some `waves` make, where each of `seeds` changes by its buffer.

    With `takes_values`, a long call's values come from the call that gives its tangents.
    """

    def __init__(
        self,
        program: Program,
        algebra: Algebra,
        seeds: Mapping[Buffer, Buffer],
        waves: Sequence[Sequence[Stage]],
        takes_values: bool = True,
    ) -> None:
        super().__init__(program, algebra)
        self._ready: dict[Buffer, tuple[Buffer, bool]] = {}
        for buffer, seed in seeds.items():
            self._add_whole(buffer, seed, None)
        is_pure = not any(getattr(stage, "has_effects", False) for stage in program.stages)
        self._takes_values = takes_values and is_pure
        for wave in reversed(waves):
            for loop in by_lanes(wave):
                self._through_loop(loop)
            for stage in wave:
                if isinstance(stage, Call):
                    self._through_call(stage)
        program.reorder()

    def _change(self, buffer: Buffer) -> tuple[Buffer, bool]:
        if buffer not in self._ready:
            self._ready[buffer] = self._stored(buffer)
        return self._ready[buffer]

    def _of_load(self, load: Node) -> Label | None:
        buffer, offset = load.data
        if buffer not in self._shares:
            return None
        change, masked = self._change(buffer)
        return self._algebra.decode(self._algebra.nodes.load(change, load.args[0], offset), masked)

    def _through_loop(self, loop: Sequence[tuple[Buffer, Term]]) -> None:
        algebra = self._algebra
        graph = linearise(algebra, [[(term.value, ONE)] for _, term in loop], 1)
        changes = [self._of_load(load) for load in graph.nodes[: graph.inputs]]
        for edges in graph.into[graph.inputs :]:
            total = None
            for source, label in edges.items():
                if (change := changes[source]) and (part := algebra.multiply(label, change)):
                    total = algebra.add(total, part) if total else part
            changes.append(total)
        for (buffer, term), change in zip(loop, changes[len(graph.nodes) :]):
            if change:
                share = Share(term.index, term.offset, change, term.lanes)
                self._shares.setdefault(buffer, []).append(share)

    def _through_call(self, call: Call) -> None:
        moving = [i for i in call.differentiated_inputs() if call.inputs[i] in self._shares]
        about = Linearisation(call, moving, [i for i, b in enumerate(call.outputs) if b.active])
        if not about.moving or not about.kept:
            return
        calls.restate(self._program, call, about)
        known, is_forward = calls.coefficients(call), calls.directions(about)[0]
        sources, targets = [call.inputs[i] for i in moving], [call.outputs[i] for i in about.kept]
        vectors, masked = self._given(call, sources)

        # XLA cannot see that two loops compute the same values, so this call takes over those too.
        is_long = not (call.is_one_operation or call.fusable) and len(known) == len(call.inputs)
        values = call.outputs if is_long and is_forward and self._takes_values else []

        def push(about: Linearisation, masked: Sequence[bool] | None, *args: Any) -> Sequence[Any]:
            point, given = args[: len(known)], args[len(known) :]
            fun, primals = calls.at_point(about, point)
            if values:
                seeds = [x.astype(own.dtype) for x, own in zip(given, primals)]
                whole = differentials.restricted(about.call.fun, point, about.moving)
                results, changes = jax.jvp(whole, primals, seeds)
                if masked is None:
                    return [*(changes[i] for i in about.kept), *results]
            if is_forward:
                linear = lambda own: jax.jvp(fun, primals, own)[1]
            else:
                pushforward = differentials.linearize(fun, primals, by_transpose=True)[1]
                linear = lambda own: pushforward(*own)
            dtypes = [source.dtype for source in sources]
            changes = calls.through(linear, given, dtypes, calls.live_entries(given, masked))
            return [*changes, *results] if values else changes

        outputs = [Buffer(target.size, target.dtype) for target in targets]
        ends = known + vectors, outputs + values, 2 * call.flops
        flags: Any = dict(fusable=call.fusable, decides=call.decides and bool(values), point=known)
        make = lambda *how: Call(functools.partial(push, *how), *ends, **flags)
        self._program.add_call(calls.with_masks(make, about, masked, len(outputs)))
        masks = self._reached(sources, len(targets), lambda: calls.layouts(about))
        for target, output, mask in zip(targets, outputs, masks):
            self._add_whole(target, output, mask, masked is not None)
