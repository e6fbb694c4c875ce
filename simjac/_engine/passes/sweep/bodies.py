"""The coarse graph of the code inside a call, such as the body of a loop."""

from collections.abc import Sequence
from typing import Any

import jax

from simjac._engine import limits, tuning
from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Call, Program, Term, constant_buffer
from simjac._engine.jaxpr import jaxprs, walk
from simjac._engine.passes.eliminate.eliminator import Eliminator
from simjac._engine.passes.eliminate.labels import Algebra
from simjac._engine.passes.join.coarse import CoarseGraph
from simjac._engine.passes.join.storage import Storage
from simjac._engine.passes.lanes import values
from simjac._engine.passes.lanes.interpreter import Interpreter
from simjac._engine.passes.lanes.scalariser import Scalariser


class Body:
    """Each operand is a constant or one buffer, and each result is one buffer.

    Attributes:
        inputs: the buffer of each operand that is not constant.
        sources: the graph's vertex for each operand that moves.
        outputs: the buffer of each result.
        ends: the graph's vertex for each result.
    """

    def __init__(
        self,
        outer: Storage,
        function: jaxprs.Closed,
        constants: Sequence[Any],
        moving: Sequence[int],
    ) -> None:
        self.function = function
        program = Program(outer.program.memory_limit, selects=outer.program.selects)
        s, avals = Scalariser(program, tuning.BODY), [v.aval for v in function.jaxpr.invars]
        self.inputs = {
            i: values.new_buffers(aval, i in moving)[0]
            for i, aval in enumerate(avals)
            if constants[i] is None
        }
        args = [
            values.of_buffers(s, [self.inputs[i]], avals[i]) if known is None else known
            for i, known in enumerate(constants)
        ]
        self.outputs = [_stored(s, y) for y in Interpreter(s, 1).run(function, args)]
        algebra, active = Algebra(program.nodes, outer.algebra.dtype), self._active()
        whole = lambda b: program.nodes.convert(program.whole(b), algebra.dtype)
        terms = [Term(program.nodes.iota(b.size), 0, whole(b), b.size) for b in active]
        # Nothing reads this, but it puts every result in the graph.
        sink = program.add_sum(max((b.size for b in active), default=1), algebra.dtype, terms)
        arguments = [[self.inputs[i]] for i in moving]
        eliminator = Eliminator(algebra, "markowitz")
        storage = Storage(program, algebra)
        self.graph = CoarseGraph(storage, eliminator, arguments, sink, 1, ends=active)
        self.graph.edges.pop(sink, None)
        self.sources = dict(zip(moving, self.graph.sources))
        same = {self.inputs[i]: source for i, source in self.sources.items()}
        self.ends = [same.get(buffer, buffer) for buffer in self.outputs]

    def _active(self) -> list[Buffer]:
        return [buffer for buffer in dict.fromkeys(self.outputs) if buffer.active]


def _stored(s: Scalariser, value: Any) -> Buffer:
    if not values.is_constant(value):
        return values.to_buffers(s, value)[0]
    return constant_buffer(value)


def reached(body: Any, flags: Sequence[bool], groups: tuple[int, int], floats: bool) -> list[bool]:
    """Which results of a scan depend on the flagged operands, or with `floats` differentiably."""
    first, last = groups[0], sum(groups)

    def equation(eqn: Any, operands: list[bool]) -> list[bool]:
        flag = any(operands) or bool(eqn.effects and not floats)
        return [flag and (jaxprs.is_inexact(v.aval) or not floats) for v in eqn.outvars]

    def step(carry: list[bool]) -> list[bool]:
        return walk.propagate(body, [*flags[:first], *carry, *flags[last:]], equation, _never)

    return walk.settled(step, list(flags[first:last]), any)


def _never(*_: Any) -> bool:
    return False


def _hides_little(call: Call) -> bool:
    """Long branches on a few numbers, as in `expm`, are slow to plan, and mostly mix them all."""
    assert call.equation
    eqn = call.equation.eqn
    is_small = all(buffer.size <= tuning.SHORT for buffer in (*call.inputs, *call.outputs))
    if not (eqn.primitive.name == "cond" and is_small):
        return False
    return sum(1 for _ in jaxprs.nested_equations(eqn)) > tuning.MAX_SMALL_BRANCHES


def of_call(outer: Storage, call: Call) -> list[Body]:
    """A pullback's own code, the body of a scan, or each branch of a cond; or none."""
    try:
        return [] if _hides_little(call) else _of_call(outer, call)
    except (jaxprs.Unplannable, limits.TooLargeError):
        return []


def _of_call(outer: Storage, call: Call) -> list[Body]:
    assert call.equation
    (eqn, constants, *_), inputs = call.equation, call.differentiated_inputs()
    if call.equation.is_pulled:
        avals = [jax.ShapeDtypeStruct((b.size,), b.dtype) for b in call.inputs]
        return [Body(outer, jaxprs.trace(call.fun, avals), [None] * len(avals), inputs)]
    moving = [call.equation.ends[0][i] for i in inputs]
    if eqn.primitive.name == "cond":
        branches = map(jaxprs.closed, eqn.params["branches"])
        return [Body(outer, own, constants[1:], [i - 1 for i in moving]) for own in branches]
    consts, carried = groups = jaxprs.scan_groups(eqn)
    body, flags = jaxprs.closed(eqn.params["jaxpr"]), [i in moving for i in range(len(constants))]
    flags[consts : consts + carried] = reached(body, flags, groups, floats=True)[:carried]
    fixed = [*constants[:consts], *[None] * (len(constants) - consts)]
    return [Body(outer, body, fixed, [i for i, flag in enumerate(flags) if flag])]
