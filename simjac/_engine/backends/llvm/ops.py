"""Writes the operations of `ir.nodes` on vectors, with the meanings that XLA gives them."""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from simjac._engine.backends.llvm import functions
from simjac._engine.backends.llvm.ir import BYTES, SCALARS, Function, Value
from simjac._engine.ir.nodes import COMPARISONS, NARROW, Node

# A function used more often than this in one loop is called, which keeps compilation quick.
_MOST_INLINED = 32


def _sign(x: Value) -> Value:
    if x.is_float:
        return x.compare("one", 0).select(x.like(1).intrinsic("copysign", x), x)
    return x.intrinsic("smax", -1).intrinsic("smin", 1)


def _safe_divisor(x: Value, y: Value) -> Value:
    """1 in place of the integer divisors that would trap."""
    overflows = x.compare("eq", -(2 ** (8 * BYTES[x.scalar] - 1))) & y.compare("eq", -1)
    return (y.compare("eq", 0) | overflows).select(1, y)


def _divide(x: Value, y: Value) -> Value:
    return x / y if x.is_float else y.compare("eq", 0).select(-1, x / _safe_divisor(x, y))


def _integer_remainder(x: Value, y: Value) -> Value:
    return y.compare("eq", 0).select(x, x.binary("srem", _safe_divisor(x, y)))


def _integer_power(x: Value, exponent: int) -> Value:
    result, square, left = None, x, abs(exponent)
    while left:
        if left & 1:
            result = square if result is None else result * square
        left >>= 1
        square = square * square if left else square
    result = result or x.like(1)
    return _divide(x.like(1), result) if exponent < 0 else result


def _convert(x: Value, scalar: str) -> Value:
    to_float = scalar in ("float", "double")
    if scalar == "i1":
        return x.compare("ne", 0)
    if x.scalar == "i1":
        return x.cast("uitofp" if to_float else "zext", scalar)
    widens = BYTES[scalar] > BYTES[x.scalar]
    if not x.is_float:
        return x.cast("sitofp" if to_float else "sext" if widens else "trunc", scalar)
    if to_float:
        return x.cast("fpext" if widens else "fptrunc", scalar)
    limit = 2 ** (8 * BYTES[scalar] - 1)
    inside = (x >= limit).select(limit - 1, (x <= -limit).select(-limit, x.cast("fptosi", scalar)))
    return x.compare("uno", x).select(0, inside)


_PLAIN: dict[str, Callable[..., Value]] = {
    "neg": operator.neg, "abs": operator.abs, "add": operator.add, "sub": operator.sub,
    "mul": operator.mul, "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "not": operator.invert, "sign": _sign, "div": _divide, "rem": _integer_remainder,
    "select": Value.select,
    "max": lambda x, y: x.intrinsic("maximum" if x.is_float else "smax", y),
    "min": lambda x, y: x.intrinsic("minimum" if x.is_float else "smin", y),
    "fma": lambda x, y, z: x.intrinsic("fma", y, z),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round_even": lambda x: x.intrinsic("roundeven"),
    "round_away": lambda x: x.intrinsic("round"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "is_finite": lambda x: abs(x) < float("inf"),
    "is_masked": lambda x: x.bits().compare("eq", -(2 ** (8 * BYTES[x.scalar] - 1))),
}  # fmt: skip
_ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


class Operations:
    def __init__(self, nodes: Sequence[Node], strict: Collection[Node]) -> None:
        self._strict = strict
        self._uses = Counter(node.op for node in nodes)

    def write(self, node: Node, args: list[Value]) -> Value:
        code = args[0].code
        code.is_strict = node in self._strict
        value = self._write(node, args)
        code.is_strict = False
        is_wide = node.dtype == NARROW and value.scalar != "float"
        is_rounded = is_wide and node in self._strict and node.op not in ("neg", "select")
        return value.with_short_digits() if is_rounded else value

    def _write(self, node: Node, args: list[Value]) -> Value:
        op, x = node.op, args[0]
        if op in COMPARISONS:
            return x.compare(op, args[1])
        if op == "convert":
            return _convert(x, SCALARS[node.dtype.name])
        if op == "integer_pow":
            return _integer_power(x, node.data)
        if x.scalar == "i1":
            op = _ON_BOOLEANS.get(op, op)
        if op in _PLAIN and not (op == "rem" and x.is_float):
            return _PLAIN[op](*args)
        if self._uses[op] <= _MOST_INLINED:
            return functions.write(op, *args)

        name = f"{op}.{x.scalar}.{x.width}" + ".strict" * x.code.is_strict
        if name not in x.code.module.functions:
            shapes = [(x.scalar, x.width)] * len(args)
            code = Function(x.code.module, name, shapes, x.type, "internal")
            code.is_strict = x.code.is_strict
            code.finish(functions.write(op, *code.parameters))
        return x.code.call(name, *args, result=x.scalar, width=x.width)
