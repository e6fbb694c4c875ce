"""Writes LLVM source as text, which is many times quicker than building it as objects."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

SCALARS = {"bool": "i1", "int32": "i32", "int64": "i64", "float32": "float", "float64": "double"}
FLEXIBLE = "FLEXIBLE"  # a float32 that may be held as a float64; see `at_precision`
BYTES = {"i8": 1, "i32": 4, "i64": 8, "float": 4, "double": 8, "ptr": 8, FLEXIBLE: 8}
_SUFFIXES = {"float": "f32", "double": "f64", FLEXIBLE: FLEXIBLE}
# Words for what differs between the two precisions of a FLEXIBLE.
_BY_PRECISION = {
    FLEXIBLE: ("float", "double"),
    "WIDEN": ("bitcast", "fpext"),
    "NARROW": ("bitcast", "fptrunc"),
    "TO_DOUBLE": ("fpext", "bitcast"),
    "FROM_DOUBLE": ("fptrunc", "bitcast"),
    "IS_DOUBLE": ("false", "true"),
}
_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
_LONGEST_BLOCK = 300
_SPARE_DIGITS = int(np.finfo(np.float64).nmant - np.finfo(np.float32).nmant)
# Tuning for a particular processor adds a slow scheduling pass, and no speed.
_ATTRIBUTES = (
    'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" '
    '"tune-cpu"="generic" "probe-stack"="inline-asm" }\n!0 = !{!"branch_weights", i32 1, i32 2000}'
)


def stored(dtype: Any) -> str:
    """The type that holds `dtype` in memory."""
    scalar = SCALARS[np.dtype(dtype).name]
    return "i8" if scalar == "i1" else scalar


def at_precision(source: str, scalar: str) -> str:
    """With `FLEXIBLE` made "float" or "double"."""
    for word, (narrow, wide) in _BY_PRECISION.items():
        source = source.replace(word, wide if scalar == "double" else narrow)
    return source


def type_of(scalar: str, width: int) -> str:
    """A width of 0 means a scalar."""
    return f"<{width} x {scalar}>" if width else scalar


class Value:
    """A scalar or vector. Its operators write instructions; integers are signed."""

    __slots__ = ("code", "name", "scalar", "width", "type")

    def __init__(self, code: "Function", name: str, scalar: str, width: int) -> None:
        self.code, self.name, self.scalar, self.width = code, name, scalar, width
        self.type = type_of(scalar, width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def is_float(self) -> bool:
        return self.scalar in _SUFFIXES

    def like(self, other: "Value | float") -> "Value":
        """`other`, as a constant of this type if it is a number."""
        if isinstance(other, Value):
            return other
        return self.code.constant(other, self.scalar, self.width)

    def binary(self, opcode: str, other: "Value | float") -> "Value":
        return self.code.pure(f"{opcode} {self}, {self.like(other).name}", self.scalar, self.width)

    def _arithmetic(self, opcode: str, other: "Value | float") -> "Value":
        if self.is_float:
            opcode = f"f{opcode}" if self.code.is_strict else f"f{opcode} contract"
        return self.binary(opcode, other)

    def __add__(self, other: "Value | float") -> "Value":
        return self._arithmetic("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._arithmetic("sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._arithmetic("mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.binary("fdiv" if self.is_float else "sdiv", other)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        if self.is_float:
            return self.code.pure(f"fneg {self}", self.scalar, self.width)
        return 0 - self

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs") if self.is_float else self.intrinsic("smax", -self)

    def __and__(self, other: "Value | int") -> "Value":
        return self.binary("and", other)

    def __or__(self, other: "Value | int") -> "Value":
        return self.binary("or", other)

    def __xor__(self, other: "Value | int") -> "Value":
        return self.binary("xor", other)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __lshift__(self, other: int) -> "Value":
        return self.binary("shl", other)

    def __rshift__(self, other: int) -> "Value":
        return self.binary("ashr", other)

    def compare(self, test: str, other: "Value | float") -> "Value":
        """`test` is eq, ne, lt, le, gt, ge, or one of LLVM's own."""
        if self.is_float:
            opcode = f"fcmp {_FLOAT_TESTS.get(test, test)}"
        elif test in ("lt", "le", "gt", "ge"):
            opcode = f"icmp {'u' if self.scalar == 'i1' else 's'}{test}"
        else:
            opcode = f"icmp {test}"
        return self.code.pure(f"{opcode} {self}, {self.like(other).name}", "i1", self.width)

    def __lt__(self, other: "Value | float") -> "Value":
        return self.compare("lt", other)

    def __le__(self, other: "Value | float") -> "Value":
        return self.compare("le", other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self.compare("gt", other)

    def __ge__(self, other: "Value | float") -> "Value":
        return self.compare("ge", other)

    def select(self, on_true: "Value | float", on_false: "Value | float") -> "Value":
        """At least one of the alternatives is a Value."""
        model = next(each for each in (on_true, on_false) if isinstance(each, Value))
        text = f"select {self}, {model.like(on_true)}, {model.like(on_false)}"
        return self.code.pure(text, model.scalar, model.width)

    def cast(self, opcode: str, scalar: str) -> "Value":
        if scalar == self.scalar:
            return self
        text = f"{opcode} {self} to {type_of(scalar, self.width)}"
        return self.code.pure(text, scalar, self.width)

    def flexible(self) -> "Value":
        return self.cast("WIDEN", FLEXIBLE) if self.scalar == "float" else self

    def settled(self) -> "Value":
        return self.cast("NARROW", "float") if self.scalar == FLEXIBLE else self

    def with_short_digits(self) -> "Value":
        """Rounded as a float32 would be, but with the range that it has."""
        if self.scalar == FLEXIBLE:
            short = self.cast("TO_DOUBLE", "double").with_short_digits()
            text = f"select i1 IS_DOUBLE, {short.cast('FROM_DOUBLE', FLEXIBLE)}, {self}"
            return self.code.pure(text, FLEXIBLE, self.width)
        bits, last = self.bits(), 1 << _SPARE_DIGITS
        raised = bits + (last // 2 - 1) + (bits >> _SPARE_DIGITS & 1)  # a tie goes to even
        return (raised & -last).cast("bitcast", "double")

    def opaque(self) -> "Value":
        """Hides a counter from LLVM's strength reduction, which is slow and gains nothing here."""
        return self.code.pure(f"freeze {self}", self.scalar, self.width)

    def long(self) -> "Value":
        return self.cast("sext", "i64")

    def bits(self) -> "Value":
        return self.cast("bitcast", f"i{8 * BYTES[self.scalar]}")

    def intrinsic(self, name: str, *others: "Value | float") -> "Value":
        """An elementwise LLVM intrinsic, whose operands and result have one type."""
        suffix = (f"v{self.width}" if self.width else "") + _SUFFIXES.get(self.scalar, self.scalar)
        operands = [self, *map(self.like, others)]
        text = self.code.module.call_text(f"llvm.{name}.{suffix}", self.type, operands)
        return self.code.pure(text, self.scalar, self.width)

    def any(self) -> "Value":
        if not self.width:
            return self
        mask = f"i{self.width}"
        return self.code.pure(f"bitcast {self} to {mask}", mask).compare("ne", 0)

    def lane(self, number: "Value | int") -> "Value":
        at = number if isinstance(number, Value) else f"i32 {number}"
        return self.code.pure(f"extractelement {self}, {at}", self.scalar)

    def shuffle(self, other: "Value", picks: Sequence[int]) -> "Value":
        text = f"shufflevector {self}, {other}, {self.code.integers(picks)}"
        return self.code.pure(text, self.scalar, len(picks))

    def splat(self, width: int) -> "Value":
        text = f"insertelement <1 x {self.scalar}> poison, {self}, i32 0"
        single = self.code.pure(text, self.scalar, 1)
        return single.shuffle(single, [0] * width) if width > 1 else single

    def at(self, offset: "Value | int", scalar: str = "i8") -> "Value":
        """This pointer, moved by `offset` entries of type `scalar`."""
        if isinstance(offset, Value):
            return self.code.pure(f"getelementptr {scalar}, {self}, {offset}", "ptr")
        text = f"getelementptr {scalar}, {self}, i64 {offset}"
        return self.code.pure(text, "ptr") if offset else self

    def load(self, scalar: str, width: int = 0) -> "Value":
        text = f"load {type_of(scalar, width)}, {self}, align {BYTES[scalar]}"
        return self.code.effect(text, scalar, width)

    def prefetch(self) -> None:
        """Data to read, into the nearest cache. It never faults, wherever this points."""
        flags = [self.code.constant(flag, "i32") for flag in (0, 3, 1)]
        self.code.call("llvm.prefetch.p0", self, *flags)

    def store(self, value: "Value") -> None:
        self.code.lines.append(f"store {value}, {self}, align {BYTES[value.scalar]}")


Arm = Callable[[], Sequence[Value] | None]


class Module:
    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.globals: dict[str, str] = {}

    def call_text(self, name: str, result: str, operands: Sequence[Value]) -> str:
        if name not in self.globals:
            types = ", ".join(operand.type for operand in operands)
            self.globals[name] = f"declare {result} @{name}({types}) nounwind"
        return f"call {result} @{name}({', '.join(map(str, operands))})"

    def source(self) -> str:
        declared = [text for name, text in self.globals.items() if name not in self.functions]
        defined = [function.source() for function in self.functions.values()]
        return "\n".join([*declared, *defined, _ATTRIBUTES])


class Function:
    """A function being written. `parameters` are scalar types, or (scalar, width) pairs."""

    def __init__(
        self,
        module: Module,
        name: str,
        parameters: Sequence[str | tuple[str, int]],
        result: str = "void",
        linkage: str = "",
    ) -> None:
        self.module = module
        self.is_strict = False  # whether LLVM is forbidden to fuse the arithmetic written now
        shapes = [(each, 0) if isinstance(each, str) else each for each in parameters]
        self.parameters = [Value(self, f"%p{k}", *shape) for k, shape in enumerate(shapes)]
        self._head = f"define {linkage} {result} @{name}({', '.join(map(str, self.parameters))})"
        self._stack: list[str] = []
        self.lines: list[str] = []
        self._known: dict[str, Value] = {}
        self._block, self._block_start = "entry", 0
        module.functions[name] = self

    def source(self) -> str:
        return "\n".join([f"{self._head} #0 {{\nentry:", *self._stack, *self.lines, "}"])

    def constant(self, number: Any, scalar: str, width: int = 0) -> Value:
        if scalar in _SUFFIXES:
            exact = float(np.float32(number)) if scalar == "float" else float(number)
            text = "0x" + struct.pack(">d", exact).hex()
        elif scalar == "ptr":
            text = "null"
        else:
            text = str(int(number))
        return Value(self, f"splat ({scalar} {text})" if width else text, scalar, width)

    def integers(self, numbers: Sequence[int]) -> Value:
        return Value(self, f"<{', '.join([f'i32 {n}' for n in numbers])}>", "i32", len(numbers))

    def symbol(self, name: str) -> Value:
        return Value(self, f"@{name}", "ptr", 0)

    def effect(self, text: str, scalar: str, width: int = 0) -> Value:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return Value(self, name, scalar, width)

    def pure(self, text: str, scalar: str, width: int = 0) -> Value:
        """An instruction with no effect, which is written only once where it can be reused."""
        value = self._known.get(text)
        if value is None:
            value = self._known[text] = self.effect(text, scalar, width)
        return value

    def call(self, name: str, *operands: Value | int, result: str = "void", width: int = 0) -> Any:
        """Calls a function by name. Python integers are passed as i64."""
        values = [v if isinstance(v, Value) else self.constant(v, "i64") for v in operands]
        text = self.module.call_text(name, type_of(result, width), values)
        return self.lines.append(text) if result == "void" else self.effect(text, result, width)

    def allocate(self, scalar: str, count: int) -> Value:
        name = f"%s{len(self._stack)}"
        self._stack.append(f"{name} = alloca [{count} x {scalar}], align 64")
        return Value(self, name, "ptr", 0)

    def finish(self, result: Value | None = None) -> None:
        self.lines.append(f"ret {result or 'void'}")

    def _enter(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block, self._block_start = label, len(self.lines)

    def split_if_long(self, never: Value) -> None:
        """Ends a long basic block of a void function: LLVM schedules one in quadratic time."""
        if len(self.lines) - self._block_start > _LONGEST_BLOCK:
            label = f"b{len(self.lines)}"
            self.lines.append(f"br {never}, label %{label}.exit, label %{label}.on, !prof !0")
            self._enter(f"{label}.exit")
            self.finish()
            self._enter(f"{label}.on")

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """Forgets the instructions written inside, as they do not dominate what follows."""
        before = len(self._known)
        yield
        while len(self._known) > before:
            self._known.popitem()

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = f"b{len(self.lines)}"
        self.lines.append(f"br {condition}, label %{label}.then, label %{label}.end")
        self._enter(f"{label}.then")
        with self._scope():
            yield
        self.lines.append(f"br label %{label}.end")
        self._enter(f"{label}.end")

    def rarely(self, condition: Value, rare: Arm, usual: Arm) -> list[Value]:
        return self.either(condition, rare, usual, ", !prof !0")

    def either(self, condition: Value, rare: Arm, usual: Arm, weights: str = "") -> list[Value]:
        """What `rare` writes and returns where `condition` holds, and otherwise `usual`."""
        label = f"b{len(self.lines)}"
        self.lines.append(f"br {condition}, label %{label}.rare, label %{label}.usual{weights}")
        arms = []
        for name, write in (("rare", rare), ("usual", usual)):
            self._enter(f"{label}.{name}")
            with self._scope():
                arms.append((write() or (), self._block))
            self.lines.append(f"br label %{label}.end")
        self._enter(f"{label}.end")
        (first, one), (second, other) = arms
        return [
            self.effect(f"phi {a.type} [{a.name}, %{one}], [{b.name}, %{other}]", a.scalar, a.width)
            for a, b in zip(first, second, strict=True)
        ]

    @contextmanager
    def repeat(self, test: Callable[[], Value]) -> Iterator[None]:
        """A while loop."""
        label = f"b{len(self.lines)}"
        self.lines.append(f"br label %{label}.test")
        self._enter(f"{label}.test")
        self.lines.append(f"br {test()}, label %{label}.body, label %{label}.end")
        self._enter(f"{label}.body")
        with self._scope():
            yield
        self.lines.append(f"br label %{label}.test")
        self._enter(f"{label}.end")

    @contextmanager
    def count(self, begin: Value | int, end: Value | int, step: int = 1) -> Iterator[Value]:
        """A loop with an i64 counter, like Python's `range`."""
        with self.carrying(begin, end, [], step) as (counter, _):
            yield counter

    @contextmanager
    def carrying(
        self, begin: Value | int, end: Value | int, firsts: Sequence[Value], step: int = 1
    ) -> Iterator[tuple[Value, list[Value]]]:
        """As `count`, with a list of values in registers, in which the body puts their next ones.

        After the loop, the list holds their last ones.
        """
        label, before = f"c{len(self.lines)}", self._block
        starts = [self.constant(0, "i64").like(begin), *firsts]
        held = [Value(self, f"%{label}.at{k}", v.scalar, v.width) for k, v in enumerate(starts)]
        counter, *carry = held

        def test() -> Value:
            for own, start in zip(held, starts):
                arms = f"[{start.name}, %{before}], [{own.name}.next, %{label}.latch]"
                self.lines.append(f"{own.name} = phi {own.type} {arms}")
            return counter < end

        with self.repeat(test):
            yield counter, carry
            self.lines.append(f"br label %{label}.latch")
            self._enter(f"{label}.latch")
            self.lines.append(f"{counter.name}.next = add nsw {counter}, {step}")
            for own, value in zip(held[1:], carry, strict=True):
                self.lines.append(f"{own.name}.next = bitcast {value} to {own.type}")
        carry[:] = held[1:]

    def fold(
        self,
        begin: Value,
        end: Value,
        first: Value,
        step: Callable[[Value, Value], Value],
        stride: int = 1,
    ) -> Value:
        """`first`, taken through `step(value, counter)` for each counter."""
        with self.carrying(begin, end, [first], stride) as (counter, carry):
            carry[0] = step(carry[0], counter)
        return carry[0]
