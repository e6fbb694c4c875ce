"""Checks what `nodes`, `program` and `kernel` promise, so that a pass that breaks it is named."""

import os
import sys
from collections.abc import Iterable, Sequence

import numpy as np

from simjac._engine.ir import nodes
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import BOOL, FINAL, INDEX, Buffer, Node
from simjac._engine.ir.program import Call, Stage, Sum
from simjac._engine.ir.text import show

_MARKERS = frozenset({"tangent", "carry", "ruled"})
_OPERATIONS = nodes.PREDICATES | nodes.LOGIC | nodes.ARITHMETIC | nodes.FLOAT_FUNCTIONS | _MARKERS
_OPERATIONS |= nodes.LEAVES | {"select", "convert", "integer_pow", "fma", "stop"}
_ARITY = {
    **dict.fromkeys(_OPERATIONS, 1),
    **dict.fromkeys(nodes.COMPARISONS, 2),
    **dict.fromkeys("and or xor add sub mul div rem max min pow atan2 carry ruled".split(), 2),
    **{"const": 0, "table": 0, "select": 3, "fma": 3},
}


class Malformed(Exception):
    """A fault of the engine, never of its user."""


def _require(condition: object, subject: object, fault: str) -> None:
    if not condition:
        raise Malformed(f"{subject} {fault}")


def _node(node: Node) -> None:
    _require(_ARITY.get(node.op) == len(node.args), node, "is no known operation")
    _require(node.dtype in nodes.DTYPES, node, "has a type that kernels lack")
    _require(all(arg.serial < node.serial for arg in node.args), node, "precedes an operand")
    lanes = {len(node.data)} if node.op == "table" else {arg.lanes for arg in node.args}
    _require(lanes - {0} == {node.lanes} - {0}, node, "has other lanes than its operands")
    _require(not node.active or node.dtype.kind == "f", node, "is active but no float")
    types, result = [arg.dtype for arg in node.args], node.dtype
    if node.op == "load":
        fits = types == [INDEX] and result == node.data[0].dtype
    elif node.op == "select":
        fits = types == [BOOL, result, result]
    elif node.op in nodes.PREDICATES:
        fits = len(set(types)) == 1 and result == BOOL
    else:
        fits = node.op == "convert" or all(own == result for own in types)
    _require(fits, node, "has operands of the wrong type")


def _loop(loop: Loop, outputs: Sequence[Buffer]) -> None:
    for node in loop.nodes:
        _node(node)
    for node in loop.nodes:
        _require(node.lanes in (0, loop.lanes), node, f"is in a loop of {loop.lanes} lanes")
    for buffer, index, _, value in loop.stores:
        _require(buffer in outputs, value, "is stored in no output")
        _require(index.dtype == INDEX, index, "is no int32 index")
        _require(value.dtype == buffer.dtype, value, f"is stored as {buffer.dtype}")


def _as_kernel(stage: Sum) -> Kernel:
    """A term of a sum promises more than a store does: it is in range, or dropped."""
    loops: dict[int, Loop] = {}
    for index, offset, value, lanes, _ in stage.terms:
        last = int(np.max(index.data)) if index.is_static else -1
        _require(last < 0 or last + offset < stage.output.size, value, "lands past its sum")
        store = Store(stage.output, index, offset, value)
        loops.setdefault(lanes, Loop(lanes, [])).stores.append(store)
    bases = {stage.output: stage.base} if stage.base else {}
    return Kernel([stage.output], [stage.fill], list(loops.values()), bases)


def _ready_to_emit(kernel: Kernel) -> None:
    for node in (node for loop in kernel.loops for node in loop.nodes):
        is_marker = node.op in _MARKERS and node.data is not FINAL  # a further plan reads that
        _require(not (is_marker or node.linear), node, "has reached a back end")
    for node in kernel.strict:
        floats = (arg for arg in node.args if arg.dtype.kind == "f")
        _require(kernel.strict.issuperset(floats), node, "is strict, but an operand is not")


def verify(steps: Iterable[Stage | Kernel]) -> None:
    """Raises `Malformed`, unless these are the stages of a program or the steps of a schedule."""
    met: set[Buffer] = set()
    for number, step in enumerate(steps):
        if isinstance(step, Kernel):
            _ready_to_emit(step)
        step = _as_kernel(step) if isinstance(step, Sum) else step
        for loop in () if isinstance(step, Call) else step.loops:
            _loop(loop, step.outputs)
        met.update(step.inputs)
        _require(met.isdisjoint(step.outputs), f"step {number}", "writes what was used already")
        met.update(step.outputs)


def after(name: str, steps: Sequence[Stage | Kernel]) -> None:
    """Verifies, or prints and verifies, the result of a pass, as SIMJAC_IR asks."""
    mode = os.environ.get("SIMJAC_IR", "")
    if mode not in ("", "verify", "print"):
        raise ValueError(f"SIMJAC_IR must be 'verify', 'print' or unset, but is {mode!r}.")
    if mode == "print":
        print(f"== after {name}\n{show(steps)}", file=sys.stderr)
    if mode:
        try:
            verify(steps)
        except Malformed as error:
            raise Malformed(f"After {name}: {error}.") from None
