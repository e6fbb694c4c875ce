"""The elemental partials of the scalar operations. Ties and kinks follow JAX."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from simjac._engine.ir.builder import Builder
from simjac._engine.ir.nodes import COMPARISONS, FREE, HARMLESS, STEPS, Node, reachable
from simjac._engine.passes.eliminate.labels import Algebra, Label

_SECOND = 2  # the number of the differentiation that sees a partial


class _Term:
    """A node with operators, so that the table below reads as mathematics."""

    def __init__(self, nodes: Builder, node: Node) -> None:
        self.nodes, self.node = nodes, node

    def call(self, op: str, *operands: Any) -> "_Term":
        lift = lambda x: x.node if isinstance(x, _Term) else self.nodes.const(x, self.node.dtype)
        data = HARMLESS if op in COMPARISONS else FREE if op in ("mul", "neg") else None
        return _Term(self.nodes, self.nodes.apply(op, *map(lift, operands or [self]), data=data))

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

    def __abs__(self) -> "_Term":
        return self.call("abs")

    def with_slopes(self, *pairs: tuple["_Term", "_Term"]) -> "_Term":
        """The same value, with its slope in each operand given, as (operand, slope).

        The chain rule through a partial's own formula may cancel, or leave the range of floats.
        """
        mark = lambda op, *args: self.nodes.raw(op, args, self.node.dtype, _SECOND)
        terms = [
            slope * _Term(self.nodes, mark("tangent", x.node))
            for x, slope in pairs
            if x.node.active
        ]
        return _Term(self.nodes, mark("carry", self.node, sum(terms[1:], terms[0]).node))


def _one_minus_square(x: _Term) -> _Term:
    """Factors are accurate near 1, but the product rule on them loses a small x."""
    factored = (1 - x) * (x + 1)
    # A further plan copies this one's formulas, and not their slopes.
    either = x.call("select", x.call("lt", abs(x), 0.5), 1 - x**2, factored)
    both = factored.with_slopes((x, x * -2)).node, either.node
    return _Term(x.nodes, x.nodes.raw("ruled", both, x.node.dtype))


def _asinh(x: _Term, y: _Term) -> _Term:
    # Past this 1 + x² is x², which may overflow.
    is_large = x.call("gt", abs(x), 1 / np.finfo(x.node.dtype).eps)
    slope = x.call("select", is_large, 1 / abs(x), (x**2 + 1).call("rsqrt"))
    ratio = x.call("select", is_large, _UNARY["abs"](x, y), x * slope)
    return slope.with_slopes((x, -(ratio * slope * slope)))


def _acosh(x: _Term, y: _Term) -> _Term:
    slope = (x - 1).call("rsqrt") * (x + 1).call("rsqrt")
    return slope.with_slopes((x, (1 / (x - 1) + 1 / (x + 1)) * slope * -0.5))


def _erf(x: _Term, y: _Term) -> _Term:
    bell = (-(x**2)).call("exp")
    change = x.call("select", x.call("eq", bell, 0), 0, x * bell) * -2
    return bell.with_slopes((x, change)) * (2 / math.sqrt(math.pi))


def _atan(x: _Term, y: _Term) -> _Term:
    slope = 1 / (x**2 + 1)
    return slope.with_slopes((x, x * slope * slope * -2))


def _atanh(x: _Term, y: _Term) -> _Term:
    slope = 1 / _one_minus_square(x)
    return slope.with_slopes((x, x * slope * slope * 2))


def _over_squared_radius(a: _Term, b: _Term) -> tuple[_Term, _Term]:
    """a and b, each over a² + b². They are scaled first, so that the squares stay in range."""
    size = a.call("max", abs(a), abs(b)).call("stop")
    scale = 1 / size
    shared = scale * (1 / ((a * scale) ** 2 + (b * scale) ** 2))
    is_far = a.call("eq", scale, 0)
    p, q = (a.call("select", is_far, 0, x * scale * shared) for x in (a, b))
    mixed, difference = p * q * -2, (q - p) * (q + p)
    return p.with_slopes((a, difference), (b, mixed)), q.with_slopes((a, mixed), (b, -difference))


# d(result)/d(operand), from the operand x and the result y.
_UNARY: dict[str, Callable[[_Term, _Term], _Term]] = {
    "abs": lambda x, y: x.call("select", x.call("ge", x, 0), 1, -1),
    "sqrt": lambda x, y: (1 / y) * 0.5,
    "rsqrt": lambda x, y: y * (1 / x) * -0.5,
    "exp": lambda x, y: y,
    "expm1": lambda x, y: x.call("exp"),
    "log": lambda x, y: 1 / x,
    "log1p": lambda x, y: 1 / (x + 1),
    "logistic": lambda x, y: y * (1 - y),
    "erf": _erf,
    "sin": lambda x, y: x.call("cos"),
    "cos": lambda x, y: -x.call("sin"),
    "tan": lambda x, y: y**2 + 1,
    "asin": lambda x, y: _one_minus_square(x).call("rsqrt"),
    "acos": lambda x, y: -_one_minus_square(x).call("rsqrt"),
    "atan": _atan,
    "sinh": lambda x, y: x.call("cosh"),
    "cosh": lambda x, y: x.call("sinh"),
    "tanh": lambda x, y: _one_minus_square(y),
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
}
# The partials in a and in b, from both and the result y.
_BINARY: dict[str, tuple[Callable[..., _Term], Callable[..., _Term]]] = {
    "div": (lambda a, b, y: 1 / b, lambda a, b, y: -(y * (1 / b))),
    "atan2": (
        lambda a, b, y: _over_squared_radius(a, b)[1],
        lambda a, b, y: -_over_squared_radius(a, b)[0],
    ),
}
_CONSTANT = {"neg": (-1.0,), "add": (1.0, 1.0), "sub": (1.0, -1.0), "convert": (1.0,)}


def followed(node: Node, differentiation: int) -> list[int]:
    """The operands that have an edge to `node`."""
    if node.op == "load" or node.op in STEPS:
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


def _exponent(node: Node) -> float | None:
    if node.op == "pow" and node.args[1].op == "const":
        return float(node.args[1].data)
    return float(node.data) if node.op == "integer_pow" else None


def partial(algebra: Algebra, node: Node, slot: int) -> Label | None:
    op, nodes = node.op, algebra.nodes
    if op in _CONSTANT:
        return Label(_CONSTANT[op][slot])
    if op in ("tangent", "carry", "ruled"):
        return Label(1.0)
    if op == "select":
        mask = node.args[0]
        return algebra.of(None, mask=mask if slot == 1 else nodes.apply("not", mask))
    if op == "mul" or op == "fma":
        return algebra.of(node.args[1 - slot]) if slot < 2 else Label(1.0)
    y, args = _Term(nodes, node), [_Term(nodes, arg) for arg in node.args]
    if op == "div" and node.args[1].op == "const":
        return algebra.of((1 / args[1]).node)
    if slot == 0 and (exponent := _exponent(node)) is not None and exponent < 0:
        # A lower power could underflow, and only a product can be held more widely.
        return algebra.of((y * (1 / args[0])).node, exponent)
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
            lower, kept = a.call("pow", a, b - 1), b.call("ne", b, 0)
            if b.node.active:
                # At b = 0 this partial is zero, but its slope in b is not.
                kept = kept.call("or", kept, lower.call("is_finite"))
            return algebra.of((b * lower).node, mask=kept.node)
        return algebra.of((a.call("select", a.call("eq", a, 0), 1, a).call("log") * y).node)
    assert op in ("max", "min"), op
    wins = nodes.apply("ge" if op == "max" else "le", node.args[slot], node.args[1 - slot])
    is_tie = _Term(nodes, nodes.apply("eq", *node.args))
    return algebra.of(y.call("select", is_tie, 0.5, 1).node, mask=wins)
