"""Random kernels, with every kind of index, and a plain NumPy interpreter for them."""

import numpy as np

from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import BOOL, DROP, FLOAT_FUNCTIONS, FREE, INDEX, Buffer

# On small whole numbers these are exact, so that every order of summation gives the same bits.
_OPS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum,
    "lt": np.less, "select": np.where, "neg": np.negative, "div": np.divide,
    "and": np.bitwise_and,
}  # fmt: skip
_BINARY = {"pow", "atan2", "div", "rem", "max", "min"}


def interpret(kernel, arrays):
    outputs = {b: np.full(b.size, f).astype(b.dtype) for b, f in zip(kernel.outputs, kernel.fills)}
    outputs |= {buffer: arrays[base].copy() for buffer, base in kernel.bases.items()}
    for loop in kernel.loops:
        values = {}
        for node in loop.nodes:
            args = [values[arg] for arg in node.args]
            if node.is_static:
                value = node.data
            elif node.op == "load":
                value = arrays[node.data[0]].take(args[0].astype(int) + node.data[1], mode="clip")
            else:
                value = args[0].astype(node.dtype) if node.op == "convert" else _OPS[node.op](*args)
            values[node] = np.broadcast_to(value, loop.lanes)
        for buffer, index, offset, value in loop.stores:
            at = values[index].astype(int) + offset
            inside = (at >= 0) & (at < buffer.size)
            np.add.at(outputs[buffer], at[inside], values[value][inside])
    return list(outputs.values())


class _Maker:
    def __init__(self, seed, lanes, functions):
        self.rng, self.build, self.arrays = np.random.default_rng(seed), Builder(), {}
        self.lanes, self.functions = lanes, functions
        # Static indices that rise with the lane let threads take slabs of the outputs.
        self.is_local = self.rng.random() < 0.4
        self.is_static = self.is_local or self.rng.random() < 0.3
        self.dtype = np.dtype(self.pick(np.float32, np.float64, np.float64))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def input(self, array):
        buffer = Buffer(len(array), array.dtype)
        self.arrays[buffer] = array
        return buffer

    def numbers(self, size):
        numbers = self.rng.integers(-3, 4, size).astype(self.dtype)
        if self.rng.random() < 0.3:
            numbers[self.rng.integers(size, size=3)] = np.nan, np.inf, -np.inf
        return numbers

    def index(self, size, width, lanes):
        """An index node for rows of `width` in a buffer of `size`."""
        rng, lane, rows = self.rng, np.arange(lanes), max(size // width, 1)
        kind = self.pick(
            "affine", "rolled", "permuted", "banded", "random", "wild", "level", "sorted", "fixed"
        )
        if self.is_local:
            kind = self.pick("rolled", "banded", "banded", "level")
        if kind == "affine":
            table = lane * self.pick(1, 2, width, width, width + 1, width - 1, -1, -3) + self.pick(
                0, 0, 2, size - 1
            )
        elif kind == "rolled":
            table = np.roll(lane, rng.integers(5)) * self.pick(1, width)
        elif kind == "permuted":
            table = rng.permutation(lanes) * width
        elif kind == "banded":
            table = np.minimum(lane * rows // lanes + rng.integers(3, size=lanes), rows - 1) * width
        elif kind == "random":
            table = rng.integers(rows, size=lanes) * width
        elif kind == "level":
            table = lane // self.pick(16, 70) * width - self.pick(0, 0, 1)
        elif kind == "sorted":
            places = min(lanes // self.pick(6, 25) + 1, rows + 1)
            table = np.sort(rng.integers(-self.pick(0, 0, 1), places, size=lanes)) * width
        elif kind == "wild":
            table = rng.integers(-width - 1, size + 2, lanes)
            # The XLA back end adds offsets in int32, which the engine leaves room for.
            table[rng.integers(lanes, size=2)] = DROP, 2**31 - (64 if self.functions else 1)
        else:
            table = np.full(lanes, rng.integers(-1, size + 1))
        table = table.astype(INDEX)
        if self.is_static or rng.random() < 0.65:
            return self.build.table(table)
        where = self.pick(lane, lane, lane, lane * 0).astype(INDEX)
        return self.build.load(self.input(table), self.build.table(where))

    def padded(self, lanes):
        """Rows with a constant at each end. The lanes there load from anywhere."""
        build, inside = self.build, ~np.isin(np.arange(lanes) % self.pick(16, 32, 45), (0, 15))
        table = np.where(inside, np.cumsum(inside) - 1, 0).astype(INDEX)
        offsets = range(self.pick(1, 1, 2))
        buffer = self.input(self.numbers(max(inside.sum(), 1) + offsets[-1]))
        loads = [build.raw("load", (build.table(table),), self.dtype, (buffer, k)) for k in offsets]
        mask, fill = build.table(inside), build.const(3, self.dtype)
        return [build.apply("select", mask, load, fill) for load in loads]

    def values(self, lanes):
        build, rng = self.build, self.rng
        leaves = [build.const(2, self.dtype), build.table(self.numbers(lanes))]
        for _ in range(rng.integers(1, 4)):
            width = self.pick(1, 1, 2, 3, 7, 10)
            size = self.pick(lanes * width, lanes * width + 5, width, 17, 1)
            buffer, index = self.input(self.numbers(size)), self.index(size, width, lanes)
            leaves += [
                build.raw("load", (index,), self.dtype, (buffer, k))
                for k in range(width)
                if k == 0 or rng.random() < 0.9
            ]
        leaves += self.padded(lanes) if rng.random() < 0.3 else []
        values = list(leaves)
        for data in [None, FREE] * 4:
            a, b, c = (self.pick(*leaves) for _ in range(3))
            value = build.apply(self.pick("add", "sub", "mul"), a, b, data=data)
            values.append(
                self.pick(value, build.apply("select", build.apply("lt", a, c), value, c))
            )
        if rng.random() < 0.5:
            # A division has a loop cut into stages, and these divisors keep it exact.
            a, b, c = (self.pick(*values) for _ in range(3))
            powers = build.const(0.5, self.dtype), build.const(-0.25, self.dtype)
            divisor = build.apply("select", build.apply("lt", a, b), *powers)
            quotient = build.apply("div", a, divisor)
            values += [build.apply("sub", quotient, c, data=FREE), quotient] * 6
        if self.functions and rng.random() < 0.75:
            values += [self.function(self.pick(*values), self.pick(*leaves)) for _ in range(12)]
        return values

    def function(self, a, b):
        """Any function, rounded to a small whole number so that its last bits do not matter."""
        apply, number = self.build.apply, lambda value: self.build.const(value, self.dtype)
        op = self.pick(*sorted(FLOAT_FUNCTIONS), "div", "rem", "max", "min", "abs", "sign")
        a = apply("mul", a, number(self.pick(1, 0.25)))
        value = apply(op, *(a, b)[: 2 if op in _BINARY else 1])
        value = apply("max", apply("min", value, number(4)), number(-4))
        return apply("floor", apply("add", apply("mul", value, number(4)), number(0.371)))

    def value_of(self, dtype, values):
        a, b = self.pick(*values), self.pick(*values)
        if dtype.kind == "f":
            return self.build.convert(a, dtype)
        return self.build.convert(self.build.apply("lt", a, b), dtype)

    def stencil(self, width, lanes):
        """Rows whose entries change places, or are dropped, in a few lanes."""
        positions = np.arange(lanes * width).reshape(lanes, width)
        for lane in self.rng.integers(lanes, size=1 + lanes // 50):
            self.rng.shuffle(positions[lane])
            positions[lane, 0] = self.pick(positions[lane, 0], positions[lane, 0], -1)
        return [self.build.positions(column) for column in positions.T]

    def taps(self, buffer, lanes, values):
        """Stores at shifts of the lane. At the ends of a row they add a zero, anywhere."""
        build, lane, row = self.build, np.arange(lanes), self.pick(16, 45)
        for shift in self.rng.choice([-row, -1, 0, 1, 2, row], self.pick(1, 3), replace=False):
            at = lane % self.pick(lanes, lanes, 3 * row) + shift
            inside = (at >= 0) & ((at // row == (at - shift) // row) | (abs(shift) == row))
            mask = build.table(inside)
            mask = self.pick(mask, build.apply("and", mask, self.value_of(BOOL, values)))
            zero = build.const(self.pick(0.0, -0.0, -0.0), buffer.dtype)
            value = build.apply("select", mask, self.value_of(buffer.dtype, values), zero)
            yield Store(buffer, *build.positions(np.where(inside, at, self.pick(0, 7))), value)

    def kernel(self):
        rng, shapes = self.rng, {}
        for _ in range(self.pick(1, 1, 2, 3)):
            width = self.pick(1, 1, 2, 3, 5, 7, 15)
            size = self.pick(1, 12, self.lanes // 9 + 1, *[self.lanes * width] * 3)
            dtype = np.dtype(self.pick(*[self.dtype] * 6, BOOL, INDEX, np.int64, np.float32))
            shapes[Buffer(size, dtype)] = width
        loops = []
        for lanes in [self.lanes, self.pick(1, 5, self.lanes)][: self.pick(1, 1, 2)]:
            values, stores = self.values(lanes), []
            for buffer, width in shapes.items():
                for _ in range(self.pick(1, 1, 1, 2, 3)):
                    index = self.index(buffer.size, width, lanes)
                    places = [(index, k) for k in [*range(width), 0][: width + self.pick(0, 0, 1)]]
                    for place in self.stencil(width, lanes) if rng.random() < 0.2 else places:
                        stores.append(Store(buffer, *place, self.value_of(buffer.dtype, values)))
                stores += self.taps(buffer, lanes, values) if rng.random() < 0.25 else ()
            loops.append(Loop(lanes, stores))
        fills = {buffer: self.pick(0.0, -0.0) for buffer in shapes}
        bases = {b: self.base(b, loops) for b in shapes if rng.random() < 0.25}
        fills |= dict.fromkeys(bases, 0.0)
        return Kernel(list(shapes), list(fills.values()), loops, bases)

    def base(self, buffer, loops):
        """Ones, except where the loops write."""
        one = self.build.const(1, buffer.dtype)
        marks = [
            Loop(loop.lanes, [s._replace(value=one) for s in loop.stores if s.buffer is buffer])
            for loop in loops
        ]
        (written,) = interpret(Kernel([buffer], [0.0], marks), self.arrays)
        return self.input((written == 0).astype(buffer.dtype))


def random_kernel(seed, functions=False):
    """A kernel and its inputs. One in three is large enough for several threads.

    With `functions`, it goes beyond what `interpret` knows.
    """
    rng = np.random.default_rng(seed)
    lanes = int([rng.integers(1, 20), rng.integers(20, 300), rng.integers(2e4, 9e4)][seed % 3])
    maker = _Maker(seed, lanes, functions)
    with np.errstate(invalid="ignore"):
        return maker.kernel(), maker.arrays
