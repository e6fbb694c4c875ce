"""The vector functions: against mpmath in ulp, and against NumPy at their special values."""

import itertools

import mpmath
import numpy as np
import pytest
import scipy.special
from native.harness import apply, assert_same, elementwise

FLOATS = [np.float32, np.float64]
ULPS = {"exp": 2, "log": 2, "sin": 2, "cos": 2}
UNARY = (
    "exp expm1 log log1p logistic erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
    "rsqrt"
).split()
EXACT = {
    "logistic": lambda x: 1 / (1 + mpmath.exp(-x)),
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "pow": mpmath.power,
}
NUMPY = {
    "logistic": scipy.special.expit,
    "erf": scipy.special.erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rem": np.fmod,
    # NumPy takes a square root for the exponent 1/2, which differs at -0.0 and -inf.
    "pow": lambda x, y: np.float_power(x, y).astype(x.dtype),
}


def ulps(op, found, *arrays):
    """The errors wherever the exact result is a normal float."""
    info, exact, errors = np.finfo(found.dtype), EXACT.get(op) or getattr(mpmath, op), []
    with mpmath.workprec(120):
        for y, *args in zip(found.tolist(), *[array.tolist() for array in arrays]):
            truth = exact(*map(mpmath.mpf, args))
            if mpmath.im(truth) == 0 and float(info.tiny) < abs(truth) < float(info.max):
                ulp = mpmath.ldexp(1, mpmath.frexp(mpmath.re(truth))[1] - 1 - info.nmant)
                errors.append(float(abs(y - truth) / ulp))
    assert len(errors) > len(found) // 10
    return np.array(errors)


def samples(op, dtype, count=300):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    signs, edge = rng.choice([-1, 1], count), np.log(float(info.max))
    parts = [
        rng.uniform(-1, 1, count),
        rng.uniform(-7, 7, count),
        rng.uniform(-edge, edge, count),
        signs * 10 ** rng.uniform(-12, 2, count),
        1 + signs * 10 ** rng.uniform(-7, -0.3, count),
    ]
    if op in ("sin", "cos", "tan"):
        parts.append(np.pi / 2 * np.round(10 ** rng.uniform(0, 10, count)))
    if op in ("sin", "cos", "tan", "log", "log1p", "atan", "asinh", "acosh"):
        parts.append(np.exp(rng.uniform(2 - edge, edge - 1, count)))
    return np.concatenate(parts).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", UNARY)
def test_accuracy(op, dtype):
    x = samples(op, dtype)
    assert ulps(op, apply(op, x), x).max() <= ULPS.get(op, 4)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ["pow", "atan2"])
def test_accuracy_with_two_arguments(op, dtype):
    rng = np.random.default_rng(1)
    x = samples(op, dtype)
    y = (rng.normal(size=len(x)) * 10 ** rng.uniform(-1, 2.5, len(x))).astype(dtype)
    y[::3] = np.round(y[::3])
    assert ulps(op, apply(op, x, y), x, y).max() <= 4


def special_values(dtype):
    info, edge = np.finfo(dtype), np.log(float(np.finfo(dtype).max))
    sizes = [0, 1e-20, 0.5, 1, 2, 3, edge - 0.01, edge + 0.01, edge + 1, 1e22, info.max, np.inf]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def check_special(ops, *arrays):
    results = elementwise(lambda build, *args: [build.apply(op, *args) for op in ops], *arrays)
    for op, found in zip(ops, results):
        with np.errstate(all="ignore"):
            expected = (NUMPY.get(op) or getattr(np, op))(*arrays)
        # XLA runs with subnormal numbers flushed to zero.
        info = np.finfo(found.dtype)
        normal = ~((abs(expected) < info.tiny) & (expected != 0))
        assert_same(found[normal], expected[normal], 6 * info.eps, op)


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values(dtype, cpu):
    check_special(UNARY, special_values(dtype))
    pairs = np.array(list(itertools.product(special_values(dtype), repeat=2)))
    check_special(["pow", "atan2", "rem"], *pairs.T)


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_lane(dtype):
    for x in (0.3, -0.0, np.inf, 2.5):
        check_special(UNARY, np.array([x], dtype))
        check_special(["pow", "atan2", "rem"], np.array([x], dtype), np.array([3], dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_remainder_is_exact(dtype):
    rng = np.random.default_rng(2)
    y = rng.normal(size=3000).astype(dtype)
    multiples = y * np.round(rng.normal(size=3000) * 10 ** rng.uniform(0, 20, 3000)).astype(dtype)
    for x in (multiples, np.nextafter(multiples + y, dtype(0)), 5 * y[::-1]):
        assert_same(apply("rem", x, y), np.fmod(x, y))


def test_a_function_used_many_times():
    def repeated(build, x):
        for _ in range(40):
            x = build.apply("cos", x)
        return [x]

    x = expected = np.array([0.1, 1e15, -3, 2, 7, 8, 9, 10, 11])
    for _ in range(40):
        expected = np.cos(expected)
    np.testing.assert_allclose(elementwise(repeated, x)[0], expected, rtol=1e-14)
