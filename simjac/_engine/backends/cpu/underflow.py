"""Runs a float32 kernel again, with its partials in float64, if they may have left the range.

The nodes that `precision` names have the type `FLEXIBLE`, and one source compiles to either
precision. The second form is compiled when it is first needed.

The tail of a Gaussian underflows too, harmlessly. So an underflow counts only if the loop also
showed one of the `precision.signs`. An overflow is rare, and always counts.
"""

import platform

import numpy as np

from simjac._engine.backends import precision
from simjac._engine.backends.cpu.block import Block
from simjac._engine.backends.llvm.ir import FLEXIBLE, Value
from simjac._engine.ir.kernel import Loop
from simjac._engine.ir.nodes import Buffer, Node

ALARM = Buffer(1, np.dtype(np.int8))

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FE_UNDERFLOW, _FE_OVERFLOW = (0x10, 0x08) if _IS_X86 else (0x08, 0x04)
_EITHER = _FE_UNDERFLOW | _FE_OVERFLOW


def is_possible(loop: Loop) -> bool:
    return bool(precision.wide(loop))


class Watch:
    """Made before a loop. It sets `alarm`, if it has one, and otherwise does nothing."""

    def __init__(self, block: Block, loop: Loop, alarm: Value | None) -> None:
        self._block, self._alarm = block, alarm if is_possible(loop) else None
        self.flexible, self._seen = set[Node](), list[Value]()
        self._signs = dict[Node, list[precision.Sign]]()
        if self._alarm is None:
            return
        self.flexible = precision.wide(loop)
        for sign, reader in precision.signs(loop).items():
            if not sign.overflows:
                self._signs.setdefault(reader, []).append(sign)
        code = block.code
        self._largest = code.allocate("i32", block.width)
        self._largest.store(code.constant(0, "i32", block.width))
        with code.when(self._has_raised(_EITHER)):
            code.call("feclearexcept", code.constant(_EITHER, "i32"), result="i32")
        # A product of constants is left only if it is out of range, and LLVM folds it with no flag.
        if any(all(arg.op == "const" for arg in node.args) for node in self.flexible):
            code.call("feraiseexcept", code.constant(_FE_OVERFLOW, "i32"), result="i32")

    def _has_raised(self, flags: int) -> Value:
        code = self._block.code
        raised = code.call("fetestexcept", code.constant(flags, "i32"), result="i32")
        return raised.compare("ne", 0)

    def operands(self, node: Node) -> list[Value]:
        values = [self._block.values[arg] for arg in node.args]
        for sign in self._signs.get(node, ()):
            bits = abs(self._block.values[sign.value].settled()).bits()
            bound = bits.like(int(np.float32(sign.bound).view(np.int32)))
            excess = bits - bound if sign.bound > 1 else (bits > 0).select(bound - bits, 0)
            self._seen = [excess.intrinsic("smax", *self._seen) if self._seen else excess]
        return [value.flexible() if node in self.flexible else value.settled() for value in values]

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
            has_underflowed = (largest > 0).any() & self._has_raised(_FE_UNDERFLOW)
            with code.when(has_underflowed | self._has_raised(_FE_OVERFLOW)):
                code.lines.append(f"store atomic i8 1, {self._alarm} monotonic, align 1")
