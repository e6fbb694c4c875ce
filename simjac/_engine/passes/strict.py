"""Finds the nodes whose bits decide something: those that feed a comparison or an index.

A plan computes a value again wherever it is read, and a compiler may round each copy in its own
way, by fusing a product into a sum, say. Then `y >= median(y)` misses the median. So a back end
makes a strict node a function of its operands' bits alone, and every copy agrees.
"""

from collections.abc import Iterable, Mapping, Sequence

from simjac._engine.ir.kernel import Store
from simjac._engine.ir.nodes import COMPARISONS, HARMLESS, STEPS, Buffer, Node, reachable
from simjac._engine.ir.program import Call, Program, Stage


def _decides(node: Node) -> bool:
    """Whether the last bit of a float operand can change its result by a whole step."""
    if not node.args or node.args[0].dtype.kind != "f":
        return False
    if node.op in COMPARISONS:
        return node.data != HARMLESS
    return node.op in STEPS or node.op == "rem" or node.op == "convert" and node.dtype.kind != "f"


def find(program: Program, stores: Mapping[Stage, Sequence[Store]]) -> frozenset[Node]:
    """The float nodes that are strict, given the stores of each sum that will run.

    Strictness passes through buffers, since one reader may load what another computes again.
    """
    strict: set[Node] = set()
    buffers: set[Buffer] = set()

    def floats(nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if node.dtype.kind == "f" and node not in strict]

    def mark(roots: Iterable[Node]) -> None:
        found = reachable(floats(roots), lambda node: floats(node.args))
        strict.update(found)
        buffers.update(node.data[0] for node in found if node.op == "load")

    ends = (node for own in stores.values() for s in own for node in (s.index, s.value))
    mark(arg for node in reachable(ends) if _decides(node) for arg in node.args)
    for stage in reversed(program.stages):
        if isinstance(stage, Call):
            if stage.decides or buffers.intersection(stage.outputs):
                buffers.update(stage.point or stage.inputs)
        elif stage.output in buffers:
            mark(store.value for store in stores.get(stage, ()))
            buffers.update([stage.base] if stage.base else [])
    return frozenset(strict)
