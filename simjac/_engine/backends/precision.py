"""Which float32 nodes of a loop may need a wider range.

Gravity at 10⁹ m has a Hessian well inside the range of float32, but a factor r⁻⁵ on the way is not.
So the products of partials can be held in float64, in a loop that may meet an extreme divisor or
parameter, or a huge value that some factor reduces. The function's own values never are.
"""

import functools
import operator
from collections.abc import Collection, Container, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from simjac._engine.ir.kernel import Loop
from simjac._engine.ir.nodes import (
    FREE,
    HARMLESS,
    LARGE,
    NARROW,
    SMALL,
    UNIT,
    Node,
    scaling_parameter,
)


class Sign(NamedTuple):
    """Partials may leave the range if `value` is beyond `bound`, as seen from 1, and not zero."""

    value: Node
    bound: float
    overflows: bool = False

    def shows(self, size: Any) -> Any:
        """`size` is the modulus of the value, as an array or as code being written."""
        return size > self.bound if self.bound > 1 else (size > 0) & (size < self.bound)


def _squared(nodes: Collection[Node]) -> set[Node]:
    """Those that are twice a factor of one partial."""
    factors, twice = dict[Node, int](), 0
    for bit, node in enumerate(nodes):
        passes_on = node.data is FREE or node.op in ("neg", "select")
        own = [factors.get(arg, 0) for arg in node.args] if passes_on else []
        twice |= own[0] & own[1] if own and node.op == "mul" else 0
        factors[node] = functools.reduce(operator.or_, own, 1 << bit)
    return {node for bit, node in enumerate(nodes) if twice >> bit & 1}


_signs: WeakKeyDictionary[Loop, dict[Sign, Node]] = WeakKeyDictionary()


def signs(loop: Loop) -> dict[Sign, Node]:
    """Each with the first node that reads it."""
    if loop not in _signs:
        _signs[loop] = _find_signs(loop)
    return _signs[loop]


def _find_signs(loop: Loop) -> dict[Sign, Node]:
    narrow = [node for node in loop.nodes if node.dtype == NARROW]
    found, squared = dict[Sign, Node](), _squared(narrow)
    for node in narrow:
        for sign in _signs_of(node, squared):
            found.setdefault(sign, node)
    return found


def _signs_of(node: Node, squared: Container[Node]) -> Iterator[Sign]:
    """The slope of a root, a logarithm or a negative power is a quotient too."""
    for factor in node.args if node.op == "mul" else ():
        if factor.data is UNIT:
            yield from (Sign(factor, LARGE), Sign(factor, SMALL))
        elif factor.op == "load" and not factor.active and factor in squared:
            # The huge value that it reduces need not be in this loop.
            yield from (Sign(factor, LARGE**-2), Sign(factor, LARGE**2, overflows=True))
    if node.op == "div" and node.args[1].op != "const":
        yield Sign(node.args[1], LARGE)
        if node.data is not HARMLESS:
            yield Sign(node.args[1], SMALL, overflows=True)
        return
    gains = [
        (gain, own) for gain in (1 / LARGE, 1 / SMALL) if (own := scaling_parameter(node, gain))
    ]
    for gain, parameter in gains:
        yield Sign(parameter, 1 / gain if node.op == "div" else gain, overflows=gain > 1)
    if not gains and node.op == "mul" and node.data is not FREE:
        for value, factor in (node.args, node.args[::-1]):
            if value.active and factor in squared and factor is not value:
                yield Sign(value, LARGE**2)
                yield Sign(factor, LARGE**2, overflows=True)


def wide(loop: Loop) -> set[Node]:
    """A strict one must keep the digits of float32, so that it agrees with its narrow copies."""
    found = set[Node]()
    for node in loop.nodes if signs(loop) else ():
        passes_on = node.op == "select" and not found.isdisjoint(node.args)
        if (node.data is FREE or passes_on) and node.dtype == NARROW:
            found.add(node)
    return found
