"""Whether both differentiations of a Hessian see a loop as one function of the same loads.

Only then is the loop's own Hessian symmetric, so that one triangle will do. A rule can break this:
the differential of `sort` gathers from its operand, while its value is gathered by another index.
"""

from collections.abc import Iterable
from functools import reduce
from operator import or_

from simjac._engine.ir.nodes import Node, reachable
from simjac._engine.passes.eliminate.partials import followed


def rules_are_local(roots: Iterable[Node]) -> bool:
    """Whether each rule's value and coefficients depend only on loads that its differential has."""
    nodes = reachable(roots)
    rules = [node for node in nodes if node.op == "carry" and node.data == 1]
    if not rules:
        return True
    # Sets of loads, as bits: those that each differentiation reaches from a node.
    loads = {node: 1 << k for k, node in enumerate(n for n in nodes if n.op == "load")}
    first, second = dict(loads), dict(loads)
    coefficients: dict[Node, int] = {}
    for node in nodes:
        for number, reached in enumerate((first, second), 1):
            below = (reached[node.args[i]] for i in followed(node, number))
            reached[node] = reduce(or_, below, loads.get(node, 0))
        if node.linear:
            args = () if node.op in ("tangent", "load") else node.args
            coefficients[node] = reduce(or_, (coefficients.get(a, second[a]) for a in args), 0)
    return not any(
        (second[rule] | coefficients.get(rule.args[1], 0)) & ~first[rule] for rule in rules
    )
