"""Which float32 nodes of a loop may need a wider range.

Gravity at 10⁹ m has a Hessian well inside the range of float32, but a factor r⁻⁵ on the way is not.
So the products of partials that follow a division can be held in float64. The function's own
values never are.
"""

from collections.abc import Collection

import numpy as np

from simjac._engine.ir.kernel import Loop
from simjac._engine.ir.nodes import FREE, Node


def divisors(loop: Loop) -> set[Node]:
    """The slope of a root, a logarithm or a negative power has one too."""
    found = (node.args[1] for node in loop.nodes if node.op == "div")
    return {node for node in found if node.dtype == np.float32 and node.op != "const"}


def wide(loop: Loop, strict: Collection[Node]) -> set[Node]:
    found = set[Node]()
    for node in loop.nodes if divisors(loop) else ():
        passes_on = node.op == "select" and not found.isdisjoint(node.args)
        if (node.data is FREE or passes_on) and node.dtype == np.float32 and node not in strict:
            found.add(node)
    return found
