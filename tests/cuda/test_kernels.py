"""Kernels made by hand or at random, on a GPU or else on the emulator.

To fuzz for longer: `FUZZ_SEEDS=1000 python -m pytest tests/cuda/test_kernels.py -k random`.
"""

import itertools
import math
import os
import re

import jax
import numpy as np
import pytest
from cuda.assembler import assemble, lowered_for_cuda
from native import harness, test_functions, test_ops
from native.harness import assert_same
from native.random_kernels import interpret, random_kernel

from simjac._engine.backends import cpu, cuda, xla
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import DROP, DTYPES, ELEMENTARY, INDEX, Buffer

FLOATS = [np.float32, np.float64]


def run(kernel, arrays):
    return harness.run(kernel, arrays, cuda)


def run_on_cpu(kernel, arrays, back_end):
    with jax.default_device(jax.devices("cpu")[0]):
        return harness.run(kernel, arrays, back_end)


def ptx_of(kernel, arrays):
    inputs = [arrays[buffer] for buffer in kernel.inputs]
    ((text, _),) = lowered_for_cuda(jax.jit(cuda.compile_kernel(kernel)), inputs)
    return text


def elementwise(expressions, *arrays):
    """A kernel whose nodes are all strict, and its inputs."""
    build, lanes = Builder(), len(arrays[0])
    inputs = {Buffer(lanes, array.dtype): array for array in arrays}
    nodes = expressions(build, *[build.load(buffer, build.iota(lanes)) for buffer in inputs])
    outputs = [Buffer(lanes, node.dtype) for node in nodes]
    loop = Loop(lanes, [Store(own, build.iota(lanes), 0, n) for own, n in zip(outputs, nodes)])
    return Kernel(outputs, [-0.0] * len(outputs), [loop], strict=frozenset(loop.nodes)), inputs


def scatter(values, positions, size):
    """A kernel that adds the values at constant positions, and again at traced ones."""
    build, lanes = Builder(), len(values)
    inputs = {Buffer(lanes, values.dtype): values, Buffer(lanes, INDEX): positions.astype(INDEX)}
    value, traced = (build.load(buffer, build.iota(lanes)) for buffer in inputs)
    indices = build.table(positions.astype(INDEX)), traced
    stores = [Store(Buffer(size, values.dtype), index, 0, value) for index in indices]
    return Kernel([store.buffer for store in stores], [-0.0] * 2, [Loop(lanes, stores)]), inputs


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", 16))))
def test_random_kernel(seed, gpu):
    against_xla = seed % 8 in (3, 4)
    kernel, arrays = random_kernel(seed, functions=against_xla)
    with np.errstate(invalid="ignore"):
        expected = run_on_cpu(kernel, arrays, xla) if against_xla else interpret(kernel, arrays)
    if gpu:
        gpu.set(order=seed % 2)
    for found, wanted, fill in zip(run(kernel, arrays), expected, kernel.fills):
        if np.signbit(fill):
            assert_same(found, wanted)
        else:
            np.testing.assert_array_equal(found, wanted, strict=True)
    if seed % 4 == 0:
        assert assemble(ptx_of(kernel, arrays), ["sm_75", "sm_120"][seed % 8 > 0])


@pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)
def test_exact_operations_agree_with_the_cpu(dtype, gpu):
    def every(build, x, y):
        ops = sorted(test_ops.OPS[dtype.kind])
        nodes = [build.apply(op, *[x, y][: 1 if op in test_ops.UNARY else 2]) for op in ops]
        return nodes + [build.convert(x, other) for other in sorted(DTYPES, key=str)]

    pairs = np.array(list(itertools.product(test_ops.awkward(dtype), repeat=2)))
    kernel, arrays = elementwise(every, *pairs.T)
    for found, wanted in zip(run(kernel, arrays), run_on_cpu(kernel, arrays, cpu)):
        assert_same(found, wanted)
    assert assemble(ptx_of(kernel, arrays))


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_with_their_rare_arguments(dtype, gpu):
    ops, special = sorted(ELEMENTARY | {"rem", "rsqrt"}), test_functions.special_values(dtype)
    special = np.append(special, np.finfo(dtype).smallest_subnormal * dtype(1000))
    x, y = np.array(list(itertools.product(special, repeat=2))).T
    count = lambda op: 2 if op in ("pow", "atan2", "rem") else 1
    every = lambda build, *args: [build.apply(op, *args[: count(op)]) for op in ops]
    kernel, arrays = elementwise(every, x, y)
    for op, found in zip(ops, run(kernel, arrays)):
        with np.errstate(all="ignore"):
            expected = (test_functions.NUMPY.get(op) or getattr(np, op))(*[x, y][: count(op)])
        normal = ~((abs(expected) < np.finfo(dtype).tiny) & (expected != 0))
        assert_same(found[normal], expected[normal], 6 * np.finfo(dtype).eps, op)
    text = ptx_of(kernel, arrays)
    assert "__nv_sin" in text and ".extern" not in text and assemble(text)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_strict_value_is_rounded_at_each_step(dtype, gpu):
    """The driver's compiler may fuse a product into a sum unless one names its rounding."""

    def formula(build, x, y):
        root = build.apply("sqrt", build.apply("div", x, y))
        return [build.apply("sub", build.apply("add", build.apply("mul", x, y), root), y)]

    x, y = np.random.default_rng(0).uniform(1, 2, (2, 100)).astype(dtype)
    kernel, arrays = elementwise(formula, x, y)
    assert_same(run(kernel, arrays)[0], x * y + np.sqrt(x / y) - y)
    operations = lambda: set(re.findall(r"\t([a-z.]+)\.f(?:32|64) ", ptx_of(kernel, arrays)))
    assert operations() == {"mul.rn", "add.rn", "sub.rn", "div.rn", "sqrt.rn"}
    kernel.strict = frozenset()
    assert "fma.rn" in operations()


@pytest.mark.parametrize("dtype", FLOATS)
def test_sums_are_accurate_and_the_same_in_any_order_of_threads(dtype, gpu):
    """Each position has a scale of its own, from subnormal to nearly the largest float."""
    rng, info, size = np.random.default_rng(0), np.finfo(dtype), 40
    positions = np.append(rng.integers(size, size=1500), np.full(4500, 7))
    scales = 2.0 ** np.linspace(info.minexp - 10, info.maxexp - 12, size)
    values = (rng.normal(size=6000) * 10 ** rng.uniform(-6, 0, 6000) * scales[positions]).astype(
        dtype
    )
    kernel, arrays = scatter(values, positions, size)
    call = jax.jit(cuda.compile_kernel(kernel))
    evaluate = lambda: np.array(call([arrays[buffer] for buffer in kernel.inputs]))
    constant, traced = first = evaluate()
    exact = np.array([math.fsum(values[positions == k].tolist()) for k in range(size)])
    assert (abs(constant - exact) <= 4 * info.eps * np.bincount(positions, abs(values))).all()
    assert (abs(traced - exact) <= 2 * info.eps * abs(exact)).all()
    if gpu:
        gpu.set(order=1)
    assert evaluate().tobytes() == first.tobytes()
    assert not re.search(r"(atom|red)\S*\.f(32|64)", ptx_of(kernel, arrays))


@pytest.mark.parametrize("dtype", FLOATS)
def test_sums_keep_masks_and_what_is_not_finite(dtype, gpu):
    inf, nan, info = np.inf, np.nan, np.finfo(dtype)
    cases = [
        ([], -0.0), ([-0.0, -0.0], -0.0), ([-0.0, 0.0], 0.0), ([1.5, -1.5], 0.0),
        ([inf, 1, inf], inf), ([-inf, 5], -inf), ([inf, -inf], nan), ([nan, 1], nan),
        ([info.max, info.max], inf), ([-info.max, -0.0], -info.max), ([1 / 3], 1 / 3),
        ([info.smallest_subnormal] * 2, info.smallest_subnormal * 2),
    ]  # fmt: skip
    values = [value for terms, _ in cases for value in terms] + [nan] * 4
    positions = [k for k, (terms, _) in enumerate(cases) for _ in terms]
    positions += [-1, DROP, len(cases), 2**31 - 1]
    for found in run(*scatter(np.array(values, dtype), np.array(positions), len(cases))):
        assert_same(found, np.array([total for _, total in cases], dtype))


def test_a_loop_with_more_arrays_than_old_drivers_pass(gpu):
    build, dtype = Builder(), np.dtype(np.float32)
    arrays = {Buffer(1, dtype): np.array([k], dtype) for k in range(520)}
    total, zero = Buffer(1, dtype), build.const(0, INDEX)
    stores = [Store(total, zero, 0, build.load(buffer, zero)) for buffer in arrays]
    kernel = Kernel([total], [0.0], [Loop(1, stores)])
    assert run(kernel, arrays)[0] == sum(range(520))
    assert assemble(ptx_of(kernel, arrays))
