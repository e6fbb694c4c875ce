"""The exact operations, against `jax.lax`, on every pair of awkward values."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from jax import lax
from native.harness import assert_same, elementwise

from simjac._engine.ir.nodes import ARITHMETIC, COMPARISONS, DTYPES, LOGIC

UNARY = {
    "neg",
    "abs",
    "sign",
    "not",
    "floor",
    "ceil",
    "round_even",
    "round_away",
    "is_finite",
    "sqrt",
}
LAX = {
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
    "round_even": partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "round_away": lax.round,
}
OPS = {
    "b": COMPARISONS | LOGIC | {"max", "min"},
    "i": COMPARISONS | LOGIC | ARITHMETIC,
    "f": COMPARISONS | ARITHMETIC | UNARY - LOGIC,
}
each_dtype = pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)


def awkward(dtype):
    if dtype.kind == "b":
        return np.array([False, True, True])
    if dtype.kind == "i":
        return np.array([0, 1, -1, 2, 7, -7, 100, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    sizes = np.array([0, 0.49999997, 0.5, 1, 1.5, 2.5, 7.25, 2.0**31, 2.0**63, np.inf])
    return np.array([*sizes, *-sizes, np.nan], dtype)


@each_dtype
def test_operations(dtype, cpu):
    x, y = np.array(list(itertools.product(awkward(dtype), repeat=2))).T
    ops = sorted(OPS[dtype.kind])

    def each(apply, x, y):
        return [apply(op, x) if op in UNARY else apply(op, x, y) for op in ops]

    found = elementwise(lambda build, *args: each(build.apply, *args), x, y)
    expected = jax.jit(partial(each, lambda op, *a: (LAX.get(op) or getattr(lax, op))(*a)))(x, y)
    for op, ours, theirs in zip(ops, found, expected):
        assert_same(ours, theirs, message=op)


@each_dtype
def test_conversions(dtype, cpu):
    x = awkward(dtype)
    found = elementwise(lambda build, x: [build.convert(x, other) for other in DTYPES], x)
    expected = jax.jit(lambda x: [lax.convert_element_type(x, other) for other in DTYPES])(x)
    for ours, theirs in zip(found, expected):
        assert_same(ours, theirs)


@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.float64])
def test_integer_powers(dtype):
    x, powers = awkward(np.dtype(dtype)), range(0 if dtype is np.int32 else -3, 7)
    found = elementwise(lambda b, x: [b.apply("integer_pow", x, data=n) for n in powers], x)
    expected = jax.jit(lambda x: [lax.integer_pow(x, n) for n in powers])(x)
    for ours, theirs in zip(found, expected):
        assert_same(ours, theirs, rtol=0 if dtype is np.int32 else 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_negative_zero_is_masked(dtype):
    def selected(build, x):
        masked = build.apply("is_masked", x)
        return [masked, build.apply("select", masked, build.const(5, x.dtype), x)]

    x = awkward(np.dtype(dtype))
    masked, chosen = elementwise(selected, x)
    assert_same(masked, (x == 0) & np.signbit(x))
    assert_same(chosen, np.where(masked, 5, x))
