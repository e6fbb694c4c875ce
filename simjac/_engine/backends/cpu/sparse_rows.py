"""A kernel for sums of products of sparse matrices with a few dense columns.

The other kernels hold one lane in each element of a vector. This one holds a column there, so it
needs no shuffles. It keeps masks (see `eliminate.labels`) only if told to be careful, as that takes
several instructions in place of one.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from simjac._engine.backends.cpu import dispatch, runtime
from simjac._engine.backends.llvm import frames, host
from simjac._engine.backends.llvm.ir import Function, Module, Value, stored
from simjac._engine.backends.llvm.memory import Words, words

_MOST_VECTORS = 12  # that are summed in registers at once
_TASK_PRODUCTS, _MOST_TASKS = 100_000, 16


def padded(columns: int) -> int:
    """The least number of columns, from this, that the kernel handles well."""
    return columns if columns < 8 else columns + -columns % (8 if columns <= 48 else 16)


def _is_masked(value: Value) -> Value:
    bits = value.bits()
    return bits.compare("eq", -(2 ** (int(bits.scalar[1:]) - 1)))


def plus_product(total: Value, factor: Value, x: Value, is_careful: bool) -> Value:
    product = factor.splat(x.width) * x
    if not is_careful:
        return total + product
    # Adding zero clears the sign of a product that is zero.
    return _is_masked(factor).select(total, _is_masked(x).select(total, total + (product + 0)))


def _added(
    total: Value, row: Value, matrix: Sequence[Value], first: Value, step: Value, is_careful: bool
) -> Value:
    """`total` plus one row's product with the columns that begin at `first`, `step` apart."""
    (starts, indices, values), code, scalar = matrix, total.code, total.scalar

    def add(before: Value, entry: Value) -> Value:
        factor = values.at(entry, scalar).load(scalar)
        source = indices.at(entry, "i32").load("i32").long()
        x = first.at(source * step, scalar).load(scalar, total.width)
        return plus_product(before, factor, x, is_careful)

    begin, end = words(starts.at(row, "i32"), 2)
    return code.fold(begin, end, total, add)


@functools.lru_cache(64)
def _code(terms: int, scalar: str, width: int, target: host.Target) -> dispatch.Code:
    module = Module()
    code = Function(module, "rows", runtime.STEP_PARAMETERS, linkage="internal")
    frame, begin, end, arguments = code.parameters
    top, bottom, height, depth, columns = words(arguments, 5)
    operands = [[frames.operand(frame, 4 * k + i) for i in range(4)] for k in range(terms)]
    output, flag = frames.result(frame, 0), frames.operand(frame, 4 * terms).load("i8")

    def loop(is_careful: bool) -> None:
        with code.count(begin, end) as block, code.count(top, bottom) as row:
            with code.count(0, columns, width) as column:
                total = code.constant(-0.0 if is_careful else 0.0, scalar, width)
                for *matrix, dense in operands:
                    first = dense.at(block * depth * columns + column, scalar)
                    total = _added(total, row, matrix, first, columns, is_careful)
                output.at((block * height + row) * columns + column, scalar).store(total)

    code.rarely(flag.compare("ne", 0), lambda: loop(True), lambda: loop(False))
    code.finish()
    runtime.write_handler(module, ["rows"])
    return dispatch.load(dispatch.pack(module.source()))


def _program(blocks: int, sizes: tuple[int, int, int], products: int) -> np.ndarray:
    """Tasks divide the blocks, or if those are few the rows."""
    count = min(max(products // _TASK_PRODUCTS, 1), _MOST_TASKS, max(blocks, sizes[0]))
    program, header = Words(), np.zeros(runtime.HEADER_WORDS, np.int32)
    program.add(header)
    add = lambda *numbers: program.add(np.array(numbers, np.int32))
    tasks = []
    for k in range(count):
        part = lambda size, k=k: (k * size // count, (k + 1) * size // count)
        own, rows = (
            (part(blocks), (0, sizes[0])) if blocks >= count else ((0, blocks), part(sizes[0]))
        )
        tasks += [0, add(runtime.FIRST_LOOP, *own, add(*rows, *sizes)), 1]
    header[:] = count, add(*tasks), count
    return program.pack()


def multiply(terms: Sequence[Sequence[Any]], careful: jax.Array, blocks: int = 1) -> jax.Array:
    """Each term is the row starts, columns and values of a matrix, then the columns that it takes.

    With `blocks`, the one matrix repeats along the diagonal. The machine code trusts the starts
    and columns to be in range.
    """
    height, (rows, columns), dtype = len(terms[0][0]) - 1, terms[0][3].shape, terms[0][3].dtype
    for starts, indices, values, dense in terms:
        types = starts.dtype, indices.dtype, values.dtype, dense.dtype
        assert types == (np.int32, np.int32, dtype, dtype) and indices.shape == values.shape
        assert (len(starts), dense.shape[1]) == (height + 1, columns) and 1 in (blocks, len(terms))
    widest = _MOST_VECTORS * host.target().vector_bytes // dtype.itemsize
    width = max(w for w in range(1, widest + 1) if columns % w == 0 and (w < 8 or w % 8 == 0))
    code = _code(len(terms), stored(dtype), width, host.target())
    products = blocks * columns * (height + sum(len(term[1]) for term in terms))
    program = _program(blocks, (height, rows // blocks, columns), products)
    result = jax.ShapeDtypeStruct((blocks * height, columns), dtype)
    handler = jax.ffi.ffi_call(dispatch.TARGET, [result], vmap_method="sequential")
    return handler(*(array for term in terms for array in term), careful, code.operand, program)[0]
