"""Roughly how fast each stored value changes with the inputs, from one forward sweep.

That tells the scale of a value even where it is zero, as at rest. See `units`.
"""

import functools
from collections.abc import Collection, Iterable

import numpy as np

from simjac._engine.ir.nodes import Buffer, Node
from simjac._engine.ir.program import Call, Linearisation, Program, constant_buffer
from simjac._engine.passes.eliminate.labels import Algebra, Label
from simjac._engine.passes.join import calls
from simjac._engine.passes.join.tangent import Tangents
from simjac._engine.passes.join.waves import waves


class Probe(Tangents):
    """The `inputs` move at random, so that no symmetry cancels the change of what is `wanted`."""

    def __init__(
        self,
        program: Program,
        algebra: Algebra,
        inputs: Collection[Buffer],
        wanted: Iterable[Buffer],
    ) -> None:
        self._inputs, self._random = inputs, np.random.default_rng(0)
        self._weights = functools.cache(lambda count: self._random.uniform(-1, 1, (count,)))
        seeds = {buffer: self._direction(buffer) for buffer in inputs if buffer.size}
        super().__init__(program, algebra, seeds, waves(program, wanted, 1), takes_values=False)

    def _direction(self, buffer: Buffer) -> Buffer:
        return constant_buffer(self._weights(buffer.size).astype(buffer.dtype))

    def _of_load(self, load: Node) -> Label | None:
        """Weights for loads and lanes serve as well as one for each entry, and need no kernel."""
        if load.data[0] not in self._inputs:
            return super()._of_load(load)
        weights = self._weights(load.lanes or 1).astype(self._algebra.dtype)
        return self._algebra.of(self._algebra.nodes.table(weights), self._random.uniform(1, 2))

    def _through_call(self, call: Call) -> None:
        """After a call that may refuse a direction, or notice a second run, it starts afresh."""
        kept = [i for i, buffer in enumerate(call.outputs) if buffer.active]
        about = Linearisation(call, call.differentiated_inputs(), kept)
        is_plain = not (call.has_effects or call.needs_cotangents or call.has_rules)
        if is_plain and about.moving and kept and calls.directions(about)[0]:
            return super()._through_call(call)
        for buffer in (call.outputs[i] for i in kept if not call.outputs[i].linear):
            self._add_whole(buffer, buffer, None)
            self._add_whole(buffer, self._direction(buffer), None)

    def change(self, buffer: Buffer) -> Buffer | None:
        return self._change(buffer)[0] if buffer in self._shares else None
