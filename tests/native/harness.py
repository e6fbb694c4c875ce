"""Small tools for making and running kernels by hand."""

import jax
import numpy as np

from simjac._engine.backends import cpu
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import INDEX, Buffer


def run(kernel, arrays, back_end=cpu):
    call = back_end.compile_kernel(kernel)
    return [np.asarray(y) for y in jax.jit(call)([arrays[buffer] for buffer in kernel.inputs])]


def elementwise(expressions, *arrays):
    """Evaluates the nodes that `expressions(builder, *loads)` returns, one lane to an entry."""
    build, lanes = Builder(), len(arrays[0])
    lane = build.table(np.arange(lanes, dtype=INDEX))
    inputs = {Buffer(lanes, array.dtype): array for array in arrays}
    nodes = expressions(build, *[build.load(buffer, lane) for buffer in inputs])
    outputs = [Buffer(lanes, node.dtype) for node in nodes]
    stores = [Store(buffer, lane, 0, node) for buffer, node in zip(outputs, nodes)]
    return run(Kernel(outputs, [-0.0] * len(outputs), [Loop(lanes, stores)]), inputs)


def apply(op, *arrays):
    return elementwise(lambda build, *args: [build.apply(op, *args)], *arrays)[0]


def assert_same(found, expected, rtol=0.0, message=""):
    """Equal in dtype, in the places of NaN and infinity, and in the signs of zeros."""
    expected = np.asarray(expected)
    assert found.dtype == expected.dtype, message
    if found.dtype.kind != "f":
        return np.testing.assert_array_equal(found, expected, err_msg=message)
    np.testing.assert_allclose(found, expected, rtol=rtol, err_msg=message)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(expected[zeros]), message)
