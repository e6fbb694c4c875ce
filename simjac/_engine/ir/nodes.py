"""Scalar expressions evaluated over a range of lanes.

Leaves
    const    `data` is a NumPy scalar.
    table    `data` is a read-only NumPy vector with one entry for each lane.
    load     `data` is (buffer, offset) and `args` is (index,), an int32 node. It reads
             buffer[index + offset], clamped into the buffer.

Operations are named for the `jax.lax` function that defines them, special values and integer
division by zero included. Operands share one dtype. The others are
    select       args are (predicate, on_true, on_false).
    convert      a cast to `dtype`, as `lax.convert_element_type`.
    integer_pow  `data` is the exponent.
    fma          a * b + c, rounded once.
    stop         the identity, with no derivative.
    is_masked    whether a float is exactly -0.0; see `eliminate.labels`.

Three more steer differentiation, and never reach a back end.
    tangent  the differential of args[0], for the differentiation numbered `data`.
    carry    args are (value, differential). It equals `value`, but differentiation number
             `data` follows the differential.
    ruled    args are two equal values: a user's function inlined, and the same loaded from a call
             that JAX makes. The second keeps the user's rule when JAX differentiates a plan.
             A partial or a unit may likewise offer a second formula, which differentiates better.
             If `data` is ONCE, they are an elementary function and its stored copy, which is read
             where the value is strict.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

BOOL = np.dtype(bool)
INDEX = np.dtype(np.int32)
DTYPES = frozenset(map(np.dtype, (bool, np.int32, np.int64, np.float32, np.float64)))

# An index that stays negative whatever offset is added, so that its store is dropped.
DROP = -(2**31)

# The `data` of a comparison that may go either way at its boundary; see `passes.strict`. Also
# of a quotient whose tiny divisor makes no partial overflow; see `backends.precision`.
HARMLESS = "harmless"
# The data of the select that gives a stored value's unit, which is 1 unless that is extreme.
UNIT = "unit"
# Of a pair: a value, and what takes its place wherever a further derivative is taken.
FINAL = "final"
ONCE = "once"
# The `data` of arithmetic on partials, which `passes.scales` and `backends.precision` may change.
FREE = "free"
# The type with a short range. Inverse powers may underflow above LARGE, and overflow below SMALL.
NARROW = np.dtype(np.float32)
LARGE, SMALL = 2.0**20, 2.0**-30

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
PREDICATES = COMPARISONS | {"is_finite", "is_masked"}
LOGIC = frozenset({"and", "or", "xor", "not"})
ARITHMETIC = frozenset({"neg", "abs", "sign", "add", "sub", "mul", "div", "rem", "max", "min"})
# IEEE 754 does not say how these round.
ELEMENTARY = frozenset(
    "pow exp expm1 log log1p logistic erf sin cos tan asin acos atan atan2 sinh cosh tanh asinh "
    "acosh atanh".split()
)
FLOAT_FUNCTIONS = ELEMENTARY | {"floor", "ceil", "round_even", "round_away", "sqrt", "rsqrt"}
STEPS = frozenset({"sign", "floor", "ceil", "round_even", "round_away"})
LEAVES = frozenset({"const", "table", "load"})


@dataclass(eq=False)
class Buffer:
    """A flat array that exists at run time. `constant` holds its entries, if they are known."""

    size: int
    dtype: Any
    constant: np.ndarray | None = None
    # Depends differentiably on the arguments that are being differentiated.
    active: bool = False
    # A differential: it has edges, and its value (zero) is never computed.
    linear: bool = False
    # Its readers must see the same bits, so no further plan or compiler may compute it for each.
    is_computed_once: bool = False


class Node:
    """One scalar for each of `lanes` lanes, or the same scalar in all where `lanes` is 0.

    Nodes are interned, so identity is equality. Operands have smaller `serial`s than their users.
    """

    __slots__ = ("op", "args", "dtype", "lanes", "data", "serial", "active", "linear")

    def __init__(
        self,
        op: str,
        args: tuple["Node", ...],
        dtype: np.dtype,
        lanes: int,
        data: Any,
        serial: int,
        active: bool,
        linear: bool,
    ) -> None:
        self.op = op
        self.args = args
        self.dtype = dtype
        self.lanes = lanes
        self.data = data
        self.serial = serial
        self.active = active
        self.linear = linear

    def __hash__(self) -> int:
        # Not the address: sets of nodes must iterate in the same order in every run.
        return self.serial

    def __repr__(self) -> str:
        return f"%{self.serial} = {self.op}({', '.join(f'%{a.serial}' for a in self.args)})"

    @property
    def is_static(self) -> bool:
        return self.op == "const" or self.op == "table"


def scaling_parameter(node: Node, bound: float) -> Node | None:
    """Of a product or quotient: a number with no derivative that may scale it beyond `bound`."""
    if node.op not in ("mul", "div") or node.dtype != NARROW:
        return None
    bound = 1 / bound if node.op == "div" else bound
    for arg in node.args[node.op == "div" :]:
        if arg.op == "const" or arg.op == "table" and node.op == "mul":
            # The first entry spares most tables a search.
            is_beyond = lambda size: size > bound if bound > 1 else size < bound
            if (
                is_beyond(abs(arg.data.flat[0]))
                and is_beyond(most := np.abs(arg.data).max())
                and most
            ):
                return arg
        elif not arg.active and (node.op == "div" or not arg.lanes):
            return arg
    return None


def unpaired(node: Node) -> Node:
    """An elementary function without its stored copy; any other node as it is."""
    return node.args[0] if node.data is ONCE and node.op == "ruled" else node


def evaluated(node: Node) -> tuple[Node, ...]:
    """The operands that its value needs."""
    return node.args[:1] if node.op in ("carry", "ruled") else node.args


def reachable(
    roots: Iterable[Node], operands: Callable[[Node], Iterable[Node]] | None = None
) -> list[Node]:
    """Every node under `roots`, operands before their users."""
    seen = {root.serial: root for root in roots}
    stack = list(seen.values())
    while stack:
        node = stack.pop()
        for arg in node.args if operands is None else operands(node):
            if arg.serial not in seen:
                seen[arg.serial] = arg
                stack.append(arg)
    return [seen[serial] for serial in sorted(seen)]
