"""Adds values at traced indices, with a result that does not depend on the order of the threads.

Float addition is not associative, but integer addition is. So the lanes stage their values, and
note the largest exponent that each position receives. A second launch turns each value into fixed
point, scaled by that exponent, and adds it with integer atomics. A third turns the sums back.

An accumulator keeps at least 32 bits of the largest term, and leaves the rest for carries. A
float32 has one accumulator, and a float64 two.
"""

import math
from collections.abc import Hashable

import numpy as np

from simjac._engine.backends.cuda import sums
from simjac._engine.backends.cuda.thread import Task, Thread
from simjac._engine.backends.llvm.functions import two_to_the
from simjac._engine.backends.llvm.ir import Value, stored
from simjac._engine.backends.llvm.memory import plus
from simjac._engine.ir.nodes import INDEX, Buffer

_BIAS, _NOT_FINITE = 1023, 2047  # of a float64's exponent
# Where a term is not finite, the first accumulator counts these instead. NaN is both.
_PLUS_INFINITY, _MINUS_INFINITY = 1, 2**32


class Scatter:
    """Everything that lanes add to `output` at traced indices.

    `zero` is what the output starts as, or None if other launches have written it by the end.
    """

    def __init__(self, output: Buffer, zero: float | None) -> None:
        self.dtype = np.dtype(output.dtype)
        self._output, self._zero, self._is_float = output, zero, self.dtype.kind == "f"
        count = 2 if self.dtype == np.float64 else 1
        self._accumulators = [Buffer(output.size, np.dtype(np.int64)) for _ in range(count)]
        self._peaks = Buffer(output.size, INDEX)  # 0 until it gets anything but -0.0
        self._values, self._positions = Buffer(0, self.dtype), Buffer(0, INDEX)
        self._sites: dict[Hashable, int] = {}

    def put(
        self, thread: Thread, threads: int, site: Hashable, position: Value, value: Value
    ) -> None:
        """Every one of the launch's `threads` must come here once for each `site`."""
        if not self._is_float:
            return thread.update("add", self._accumulators[0], position, value.long())
        if site not in self._sites:
            self._sites[site] = self._values.size
            self._values.size = self._positions.size = self._values.size + threads
        slot = thread.number + self._sites[site]
        thread.write(self._values, slot, value)
        thread.write(self._positions, slot, position)
        bits = value.cast("fpext", "double").bits()
        peak = ((bits >> 32).cast("trunc", "i32") & _NOT_FINITE << 20) | 1
        is_masked = bits.compare("eq", -(2**63))
        thread.raise_to(self._peaks, position, is_masked.select(0, peak))

    def before(self) -> list[Task]:
        return [sums.fill(own, 0) for own in self._accumulators + [self._peaks] * self._is_float]

    def after(self) -> list[list[Task]]:
        """Two levels, once every loop is written."""
        adding = [Task(self._values.size, self._add)] if self._is_float else []
        return [adding, [Task(self._output.size, self._finish)]]

    @property
    def _bits(self) -> int:
        return 63 - self._values.size.bit_length()

    def _scale(self, peak: Value) -> tuple[Value, Value]:
        """The power of 2 that takes every term below 2**bits, and whether one is not finite."""
        exponent = (peak >> 20).long()
        return (self._bits - 1 + _BIAS) - exponent, exponent.compare("eq", _NOT_FINITE)

    def _add(self, thread: Thread, slot: Value) -> None:
        position = thread.read(self._positions, slot)
        with thread.when(position.compare("ult", self._output.size)):
            value = thread.read(self._values, slot).cast("fpext", "double")
            power, is_special = self._scale(thread.read(self._peaks, position))
            special = (value < math.inf).select(0, power.like(_PLUS_INFINITY))
            special |= (value > -math.inf).select(0, power.like(_MINUS_INFINITY))
            rest = _scaled(value, power)
            for accumulator in self._accumulators:
                whole = rest.intrinsic("roundeven")
                term = is_special.select(special, whole.cast("fptosi", "i64"))
                thread.update("add", accumulator, position, term)
                rest, special = (rest - whole) * 2.0**self._bits, special.like(0)

    def _finish(self, thread: Thread, position: Value) -> None:
        scalar = stored(self.dtype)
        first, *rest = (thread.read(own, position) for own in self._accumulators)
        if self._is_float:
            peak = thread.read(self._peaks, position)
            power, is_special = self._scale(peak)
            value = first.cast("sitofp", "double")
            for second in rest:
                value = value + second.cast("sitofp", "double") * 2.0**-self._bits
            is_plus, is_minus = (first & (_MINUS_INFINITY - 1)) > 0, first >= _MINUS_INFINITY
            special = is_plus.select(is_minus.select(math.nan, value.like(math.inf)), -math.inf)
            value = is_special.select(special, _scaled(value, -power))
            value = peak.compare("eq", 0).select(-0.0, value).cast("fptrunc", scalar)
        elif self.dtype == bool:
            value = first.compare("ne", 0).cast("zext", scalar)
        else:
            value = first.cast("trunc", scalar)
        if self._zero is None:
            start = thread.address(self._output, position).load(scalar)
        else:
            start = value.like(self._zero)
        thread.write(self._output, position, plus(start, value))


def _scaled(x: Value, power: Value) -> Value:
    """In two factors, since 2**power may pass the range of a float."""
    half = power >> 1
    return x * two_to_the(half, x) * two_to_the(power - half, x)
