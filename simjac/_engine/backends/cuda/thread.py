"""A device function being written, as one of its threads sees it."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from simjac._engine.backends.llvm.ir import BYTES, Function, Module, Value, stored
from simjac._engine.backends.llvm.memory import Words
from simjac._engine.backends.strides import Strided, as_strided
from simjac._engine.ir.nodes import INDEX, Buffer

WARP = 32
BLOCK = 128  # threads; so few may each have every register


class Unfit(ValueError):
    """A kernel that this back end cannot compile, though XLA's can."""


def blocks_for(threads: int) -> int:
    return -(-threads // BLOCK)


class Tables:
    """The constants of a kernel, in one operand. Equal tables are kept once."""

    def __init__(self) -> None:
        self.words = Words()
        self.buffer = Buffer(0, INDEX)
        self._offsets: dict[bytes, int] = {}
        # With each its table, so that no other takes its id.
        self._places: dict[int, tuple[np.ndarray, Strided | int]] = {}

    def place(self, table: np.ndarray) -> Strided | int:
        """A formula for the table, or else its offset in words."""
        if id(table) not in self._places:
            formula = as_strided(table) if table.dtype == INDEX else None
            self._places[id(table)] = table, self._offset(table) if formula is None else formula
        return self._places[id(table)][1]

    def _offset(self, table: np.ndarray) -> int:
        key = table.dtype.char.encode() + hashlib.sha256(np.ascontiguousarray(table).data).digest()
        if key not in self._offsets:
            self._offsets[key] = self.words.add(table)
        return self._offsets[key]


class Thread(Function):
    """Its parameters are the buffers that it uses. Positions are i32, compared as unsigned."""

    def __init__(self, module: Module, name: str, tables: Tables) -> None:
        super().__init__(module, name, [])
        self.name, self._tables = name, tables
        self.buffers: dict[Buffer, Value] = {}
        self.block = self.call("llvm.nvvm.read.ptx.sreg.ctaid.x", result="i32")
        self.in_block = self.call("llvm.nvvm.read.ptx.sreg.tid.x", result="i32")
        self.number = self.block * BLOCK + self.in_block

    def source(self) -> str:
        parameters = ", ".join(map(str, self.buffers.values()))
        self._head = f"define ptx_kernel void @{self.name}({parameters})"
        return super().source()

    def pointer(self, buffer: Buffer) -> Value:
        return self.buffers.setdefault(buffer, Value(self, f"%p{len(self.buffers)}", "ptr", 0))

    def address(self, buffer: Buffer, position: Value | int) -> Value:
        at = position.long() if isinstance(position, Value) else position
        return self.pointer(buffer).at(at, stored(buffer.dtype))

    def read(self, buffer: Buffer, position: Value | int, offset: int = 0) -> Value:
        """An entry that is inside the buffer, and that nothing in this launch writes."""
        scalar = stored(buffer.dtype)
        return _unchanging(self.address(buffer, position).at(offset, scalar), scalar)

    def write(self, buffer: Buffer, position: Value, value: Value) -> None:
        """A position outside the buffer is dropped."""
        with self.when(position.compare("ult", buffer.size)):
            self.address(buffer, position).store(value)

    def update(self, operation: str, buffer: Buffer, position: Value, value: Value) -> None:
        """An atomic operation on integers, whose result must not depend on the threads' order."""
        with self.when(position.compare("ult", buffer.size) & value.compare("ne", 0)):
            operands = f'{self.address(buffer, position)}, {value} syncscope("device") monotonic'
            self.effect(f"atomicrmw {operation} {operands}", value.scalar)

    def raise_to(self, buffer: Buffer, position: Value, value: Value) -> None:
        """An atomic maximum. Those at one place wait for each other, so most are only a read."""
        with self.when(position.compare("ult", buffer.size)):
            place = f'{self.address(buffer, position)} syncscope("device") monotonic, align 4'
            is_larger = value > self.effect(f"load atomic i32, {place}", "i32")
            self.update("umax", buffer, position, is_larger.select(value, 0))

    def entry(self, table: np.ndarray, at: Value) -> Value:
        """`at` is inside the table. The entry is as it is stored."""
        place, scalar = self._tables.place(table), stored(table.dtype)
        if isinstance(place, int):
            start = self.pointer(self._tables.buffer).at(at.long(), scalar)
            return _unchanging(start.at(place, "i32"), scalar)
        total = at.like(place.start)
        for axis in reversed(range(len(place.shape))):
            at, digit = divided(at, place.shape[axis]) if axis else (at, at)
            total = total + digit * place.steps[axis]
        return total

    def shared(self, size: int) -> Value:
        """The memory of the block, in bytes."""
        name = f"{self.name}_tile"
        self.module.globals[name] = (
            f"@{name} = internal addrspace(3) global [{size} x i8] undef, align 8"
        )
        return self.pure(f"addrspacecast ptr addrspace(3) @{name} to ptr", "ptr")

    def wait_for_warp(self) -> None:
        """Every thread of the warp must come here. It also orders their use of shared memory."""
        self.call("llvm.nvvm.bar.warp.sync", self.constant(-1, "i32"))

    def any_in_warp(self, condition: Value) -> Value:
        """Every thread of the warp must come here."""
        everyone = self.constant(-1, "i32")
        return self.call("llvm.nvvm.vote.any.sync", everyone, condition, result="i1")

    def of_member(self, value: Value, member: Value) -> Value:
        """The value in another thread of the warp. Every thread of the warp must come here."""
        if BYTES[value.scalar] == 8:
            bits = value.bits()
            halves = (half.cast("trunc", "i32") for half in (bits, bits >> 32))
            low, high = (self.of_member(half, member).cast("zext", "i64") for half in halves)
            return (low | high << 32).cast("bitcast", value.scalar)
        word = value.bits().cast("zext", "i32")
        operands = [member.like(-1), word, member, member.like(WARP - 1)]
        text = self.module.call_text("llvm.nvvm.shfl.sync.idx.i32", "i32", operands)
        return self.pure(text, "i32").cast("bitcast" if value.is_float else "trunc", value.scalar)


class Task(NamedTuple):
    """Light work, of which several may share a launch. `write` gets a number below `threads`."""

    threads: int
    write: Callable[[Thread, Value], None]


def divided(number: Value, divisor: int) -> tuple[Value, Value]:
    """The quotient and the remainder, of a number that is not negative."""
    quotient = number.binary("udiv", divisor)
    return quotient, number - quotient * divisor


def _unchanging(pointer: Value, scalar: str) -> Value:
    """Such a load may use the read-only cache, and move past stores."""
    return pointer.code.pure(f"load {scalar}, {pointer}, !invariant.load !{{}}", scalar)
