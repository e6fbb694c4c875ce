"""Which float32 nodes of a loop may need a wider range.

Gravity at 10⁹ m has a Hessian well inside the range of float32, but a factor r⁻⁵ on the way is not.
So the products of partials can be held in float64, in a loop that may meet a large divisor or a
tiny parameter. The function's own values never are.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from simjac._engine.ir.kernel import Loop
from simjac._engine.ir.nodes import FREE, LARGE, Node, reducing_parameter


def reducers(loop: Loop) -> dict[Node, Node]:
    """A quotient for each divisor, and a product for each parameter that may be tiny.

    The slope of a root, a logarithm or a negative power is a quotient too.
    """
    found = dict[tuple[str, Node], Node]()
    for node in (node for node in loop.nodes if node.dtype == np.float32):
        is_quotient = node.op == "div" and node.args[1].op != "const"
        if operand := node.args[1] if is_quotient else reducing_parameter(node):
            found.setdefault((node.op, operand), node)
    return {node: operand for (_, operand), node in found.items()}


def reduces_much(reducer: Node, size: Any) -> Any:
    """`size` is the modulus of its operand, as an array or as code being written."""
    large = LARGE[reducer.dtype]
    return size > large if reducer.op == "div" else (size > 0) & (size < 1 / large)


def wide(loop: Loop, strict: Collection[Node]) -> set[Node]:
    found = set[Node]()
    for node in loop.nodes if reducers(loop) else ():
        passes_on = node.op == "select" and not found.isdisjoint(node.args)
        if (node.data is FREE or passes_on) and node.dtype == np.float32 and node not in strict:
            found.add(node)
    return found
