"""Runs a float32 kernel again, with its partials in float64, if they may have underflowed.

The nodes that `precision` names have the type `FLEXIBLE`, and one source compiles to either
precision. The second form is compiled when it is first needed.

The tail of a Gaussian underflows too, harmlessly. Only a loop that also met a large divisor counts.
"""

import platform
from collections.abc import Collection

import numpy as np

from simjac._engine.backends import precision
from simjac._engine.backends.cpu.block import Block
from simjac._engine.backends.llvm.ir import FLEXIBLE, Value
from simjac._engine.ir.kernel import Loop
from simjac._engine.ir.nodes import LARGE_DIVISOR, Buffer, Node

ALARM = Buffer(1, np.dtype(np.int8))

_LARGE_BITS = int(np.float32(LARGE_DIVISOR[np.dtype(np.float32)]).view(np.int32))
_FE_UNDERFLOW = 0x10 if platform.machine().lower() in ("x86_64", "amd64") else 0x08


def is_possible(loop: Loop) -> bool:
    return bool(precision.wide(loop, ()))


class Watch:
    """Made before a loop. It sets `alarm`, if it has one, and otherwise does nothing."""

    def __init__(
        self, block: Block, loop: Loop, strict: Collection[Node], alarm: Value | None
    ) -> None:
        self._block, self._alarm = block, alarm if is_possible(loop) else None
        self.flexible, self._divisors, self._seen = set[Node](), set[Node](), list[Value]()
        if self._alarm is None:
            return
        self._divisors, self.flexible = precision.divisors(loop), precision.wide(loop, strict)
        code = block.code
        self._largest = code.allocate("i32", block.width)
        self._largest.store(code.constant(0, "i32", block.width))
        with code.when(self._has_underflowed()):
            code.call("feclearexcept", code.constant(_FE_UNDERFLOW, "i32"), result="i32")

    def _has_underflowed(self) -> Value:
        code = self._block.code
        raised = code.call("fetestexcept", code.constant(_FE_UNDERFLOW, "i32"), result="i32")
        return raised.compare("ne", 0)

    def operands(self, node: Node) -> list[Value]:
        values = [self._block.values[arg] for arg in node.args]
        if node in self.flexible:
            return [value.flexible() for value in values]
        values = [value.settled() for value in values]
        if node.op == "div" and node.args[1] in self._divisors:
            size = abs(values[1]).bits()
            self._seen = [size.intrinsic("smax", *self._seen) if self._seen else size]
        return values

    def scalar(self, node: Node, usual: str) -> str:
        return FLEXIBLE if node in self.flexible else usual

    def note(self) -> None:
        """Goes at the end of each stretch of code that has called `operands`."""
        if self._seen:
            before = self._largest.load("i32", self._block.width)
            self._largest.store(before.intrinsic("smax", self._seen.pop()))

    def finish(self) -> None:
        if self._alarm is not None:
            code, largest = self._block.code, self._largest.load("i32", self._block.width)
            with code.when((largest > _LARGE_BITS).any() & self._has_underflowed()):
                code.lines.append(f"store atomic i8 1, {self._alarm} monotonic, align 1")
