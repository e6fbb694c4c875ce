"""The elemental partials of the scalar operations. Ties and kinks follow JAX."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from simjac._engine.eliminate.labels import Algebra, Label
from simjac._engine.graph.builder import Builder
from simjac._engine.graph.nodes import Node, reachable


class _Term:
    """A node with operators, so that the table below reads as mathematics."""

    def __init__(self, nodes: Builder, node: Node) -> None:
        self.nodes, self.node = nodes, node

    def call(self, op: str, *operands: Any) -> "_Term":
        lift = lambda x: x.node if isinstance(x, _Term) else self.nodes.const(x, self.node.dtype)
        return _Term(self.nodes, self.nodes.apply(op, *map(lift, operands or [self])))

    def __add__(self, other: Any) -> "_Term":
        return self.call("add", self, other)

    def __sub__(self, other: Any) -> "_Term":
        return self.call("sub", self, other)

    def __rsub__(self, other: Any) -> "_Term":
        return self.call("sub", other, self)

    def __mul__(self, other: Any) -> "_Term":
        return self.call("mul", self, other)

    def __rtruediv__(self, other: Any) -> "_Term":
        return self.call("div", other, self)

    def __neg__(self) -> "_Term":
        return self.call("neg")

    def __pow__(self, exponent: int) -> "_Term":
        if exponent == 1:
            return self
        return _Term(self.nodes, self.nodes.apply("integer_pow", self.node, data=exponent))


# d(result)/d(operand), from the operand x and the result y.
_UNARY: dict[str, Callable[[_Term, _Term], _Term]] = {
    "abs": lambda x, y: x.call("select", x.call("ge", x, 0), 1, -1),
    "sqrt": lambda x, y: (1 / y) * 0.5,
    "rsqrt": lambda x, y: y * (1 / x) * -0.5,
    "exp": lambda x, y: y,
    "expm1": lambda x, y: y + 1,
    "log": lambda x, y: 1 / x,
    "log1p": lambda x, y: 1 / (x + 1),
    "logistic": lambda x, y: y * (1 - y),
    "erf": lambda x, y: (-(x**2)).call("exp") * (2 / math.sqrt(math.pi)),
    "sin": lambda x, y: x.call("cos"),
    "cos": lambda x, y: -x.call("sin"),
    "tan": lambda x, y: y**2 + 1,
    "asin": lambda x, y: ((1 - x) * (x + 1)).call("rsqrt"),
    "acos": lambda x, y: -((1 - x) * (x + 1)).call("rsqrt"),
    "atan": lambda x, y: 1 / (x**2 + 1),
    "sinh": lambda x, y: x.call("cosh"),
    "cosh": lambda x, y: x.call("sinh"),
    "tanh": lambda x, y: (1 - y) * (y + 1),
    "asinh": lambda x, y: (x**2 + 1).call("rsqrt"),
    "acosh": lambda x, y: ((x - 1) * (x + 1)).call("rsqrt"),
    "atanh": lambda x, y: 1 / ((1 - x) * (x + 1)),
}
# The partials in a and in b, from both and the result y.
_BINARY: dict[str, tuple[Callable[..., _Term], Callable[..., _Term]]] = {
    "div": (lambda a, b, y: 1 / b, lambda a, b, y: -(y * (1 / b))),
    "atan2": (lambda a, b, y: b * (1 / (a**2 + b**2)), lambda a, b, y: -(a * (1 / (a**2 + b**2)))),
}
_CONSTANT = {"neg": (-1.0,), "add": (1.0, 1.0), "sub": (1.0, -1.0), "convert": (1.0,)}
_STEPS = frozenset({"sign", "floor", "ceil", "round_even", "round_away"})


def followed(node: Node, differentiation: int) -> list[int]:
    """The operands that have an edge to `node`."""
    if node.op == "load" or node.op in _STEPS:
        return []
    if node.op == "tangent":
        slots = [0] if node.data == differentiation else []
    elif node.op == "carry" and node.data == differentiation:
        slots = [1] if node.args[1].linear else []
    elif node.op in ("carry", "ruled"):
        slots = [0]
    else:
        # A differential is linear in other differentials; its other operands are coefficients.
        slots = [i for i, arg in enumerate(node.args) if arg.linear == node.linear]
    return [i for i in slots if node.args[i].active]


def under(roots: Iterable[Node], differentiation: int) -> list[Node]:
    """The roots, and every node with a path of edges to one."""
    return reachable(roots, lambda node: [node.args[i] for i in followed(node, differentiation)])


def partial(algebra: Algebra, node: Node, slot: int) -> Label | None:
    op, nodes = node.op, algebra.nodes
    if op in _CONSTANT:
        return Label(_CONSTANT[op][slot])
    if op in ("tangent", "carry", "ruled"):
        return Label(1.0)
    if op == "select":
        mask = node.args[0]
        return algebra.of(None, mask=mask if slot == 1 else nodes.apply("not", mask))
    if op == "mul":
        return algebra.of(node.args[1 - slot])
    y, args = _Term(nodes, node), [_Term(nodes, arg) for arg in node.args]
    if op == "div" and node.args[1].op == "const":
        return algebra.of((1 / args[1]).node)
    if op == "integer_pow":
        return algebra.of((args[0] ** (node.data - 1)).node, float(node.data))
    if op in _UNARY:
        return algebra.of(_UNARY[op](args[0], y).node)
    if op in _BINARY:
        return algebra.of(_BINARY[op][slot](*args, y).node)
    a, b = args
    if op == "rem":
        quotient = a.call("div", a, b)
        whole = quotient.call("sign") * quotient.call("abs").call("floor")
        return algebra.of(whole.node, -1.0) if slot else Label(1.0)
    if op == "pow":
        if slot == 0:
            return algebra.of((b * a.call("pow", a, b - 1)).node, mask=b.call("ne", b, 0).node)
        return algebra.of((a.call("select", a.call("eq", a, 0), 1, a).call("log") * y).node)
    assert op in ("max", "min"), op
    # Not by comparing with y, which XLA may have computed from operands that it rounded otherwise.
    wins = y.call("ge" if op == "max" else "le", args[slot], args[1 - slot])
    return algebra.of(y.call("select", y.call("eq", a, b), 0.5, 1).node, mask=wins.node)
