"""Elementary functions of vectors. exp, log, sin and cos are within 2 ulp, and the rest within 4.

Each reduces its argument to a short interval and sums a series there. Rare arguments, such as a
huge angle, send their own lanes to the C library. A lane's result never depends on its neighbours.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from simjac._engine.backends.llvm.ir import Function, Value

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472")
_INF = math.inf


def write(op: str, *args: Value) -> Value:
    # A single lane is as quick in the C library, and compiles sooner, but it rounds otherwise.
    if args[0].width == 1 and op != "logistic" and not args[0].code.is_strict:
        return _library(op, *args)
    return _FUNCTIONS[op](*args)


def _library(op: str, *args: Value) -> Value:
    """The C library's function, called on each lane. On a GPU it is libdevice's."""
    x = args[0]
    name = ("fmod" if op == "rem" else op) + ("f" if x.scalar == "float" else "")
    if not x.width:
        return x.code.call(name, *args, result=x.scalar)
    if x.width == 1:
        return x.code.call(name, *[arg.lane(0) for arg in args], result=x.scalar).splat(1)
    mapped = f"{name}.lanes{x.width}"
    if mapped not in x.code.module.functions:
        shapes = [(x.scalar, x.width)] * len(args)
        code = Function(x.code.module, mapped, shapes, x.type, "internal")
        results = code.allocate(x.scalar, x.width)
        with code.count(0, x.width) as lane:
            operands = [vector.lane(lane) for vector in code.parameters]
            results.at(lane, x.scalar).store(code.call(name, *operands, result=x.scalar))
        code.finish(results.load(x.scalar, x.width))
    return x.code.call(mapped, *args, result=x.scalar, width=x.width)


def _patched(value: Value, is_good: Value, op: str, *args: Value) -> Value:
    """`value`, with the C library's answer in the lanes where it is not good."""
    patch = lambda: [is_good.select(value, _library(op, *args))]
    return value.code.rarely((~is_good).any(), patch, lambda: [value])[0]


def _info(x: Value) -> Any:
    return np.finfo(np.float32 if x.scalar == "float" else np.float64)


def _by_precision(x: Value, single: Any, double: Any) -> Any:
    return single if x.scalar == "float" else double


def _parts(x: Value, number: Fraction, count: int) -> list[float]:
    """Floats of the precision of x that add up to `number`, ever more closely."""
    parts = []
    for _ in range(count):
        parts.append(float(_info(x).dtype.type(float(number))))
        number -= Fraction(parts[-1])
    return parts


def _fma(a: Value, b: Value | float, c: Value | float) -> Value:
    return a.intrinsic("fma", b, c)


def _rounded(a: Value, opcode: str, b: Value | float) -> Value:
    """An operation that is never fused with another, so that its error can be recovered."""
    return a.binary(opcode, b)


def _series(x: Value, coefficients: Sequence[float]) -> Value:
    """The polynomial with these coefficients, lowest first, as two chains that overlap in time."""

    def horner(at: Value, terms: Sequence[float]) -> Value:
        total = at.like(terms[-1])
        for term in terms[-2::-1]:
            total = _fma(total, at, term)
        return total

    if len(coefficients) < 6:
        return horner(x, coefficients)
    square = x * x
    rest = _fma(horner(square, coefficients[2::2]), x, horner(square, coefficients[1::2]))
    return _fma(rest, x, coefficients[0])


def _nearest(x: Value, factor: float) -> tuple[Value, Value]:
    """The integer nearest to x * factor, as a float and as an integer."""
    magic = 1.5 * 2.0 ** _info(x).nmant
    shifted = _fma(x, factor, magic)
    return shifted - magic, shifted.bits() - x.like(magic).bits()


def two_to_the(n: Value, x: Value) -> Value:
    return ((n + (_info(x).maxexp - 1)) << _info(x).nmant).cast("bitcast", x.scalar)


def _limit(x: Value, low: float, high: float) -> Value:
    """Clamps, and keeps NaN."""
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def _exp_reduced(x: Value, correction: Value | None = None) -> tuple[Value, Value]:
    """(n, p) such that exp(x + correction) = 2**n (1 + p)."""
    nearest, n = _nearest(x, float(1 / _LN2))
    high, low = _parts(x, _LN2, 2)
    r = _fma(nearest, -high, x)
    r = _fma(nearest, -low, r if correction is None else r + correction)
    terms = [1 / math.factorial(k) for k in range(2, _by_precision(x, 8, 14))]
    return n, _fma(r * r, _series(r, terms), r)


def _exp(x: Value, correction: Value | None = None) -> Value:
    limit = _by_precision(x, 110, 760)
    n, p = _exp_reduced(_limit(x, -limit, limit), correction)
    # In two factors, 2**n may pass the range of a float while the result does not.
    half = n >> 1
    first = two_to_the(half, x)
    return _rounded(_fma(p, first, first), "fmul", two_to_the(n - half, x))


def _expm1(x: Value) -> Value:
    n, p = _exp_reduced(_limit(x, -60, _by_precision(x, 89, 710)))
    half = two_to_the(n - 1, x)
    result = _rounded(_fma(half, p, half - 0.5), "fmul", 2)
    return (abs(x) < _info(x).eps / 4).select(x, result)


def _split(x: Value) -> tuple[Value, Value]:
    """(e, f) such that a positive normal x = 2**e (1 + f), with 1 + f within √2 of 1."""
    exponent = (x.bits() - x.like(math.sqrt(0.5)).bits()) >> _info(x).nmant
    mantissa = (x.bits() - (exponent << _info(x).nmant)).cast("bitcast", x.scalar)
    # Adding to the bits of this number converts without an instruction that AVX2 lacks.
    magic = x.like(1.5 * 2.0 ** _info(x).nmant)
    return (exponent + magic.bits()).cast("bitcast", x.scalar) - magic, mantissa - 1


def _atanh_tail(s: Value, extra_terms: int = 0) -> Value:
    """2 atanh(s) / s - 2, for |s| up to 0.172."""
    square = s * s
    count = _by_precision(s, 4, 10) + extra_terms
    return square * _series(square, [2 / (2 * k + 3) for k in range(count)])


def _log(x: Value, correction: Value | None = None) -> Value:
    """log(x) + correction. With s = f / (2 + f), log(1 + f) = 2 atanh(s) and 2s = f - s f."""
    info = _info(x)
    is_subnormal = x < info.tiny
    e, f = _split(is_subnormal.select(x * 2.0**info.nmant, x))
    e = is_subnormal.select(e - info.nmant, e)
    s = f / (f + 2)
    high, low = _parts(x, _LN2, 2)
    small = e * low if correction is None else _fma(e, low, correction)
    half_square = f * 0.5 * f
    result = _fma(e, high, f - (half_square - _fma(s, half_square + _atanh_tail(s), small)))
    special = x.compare("eq", 0).select(-_INF, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < _INF)).select(result, special)


def _log1p(x: Value) -> Value:
    u = _rounded(x, "fadd", 1)
    result = _log(u, _rounded(x, "fsub", u - 1) / u)
    return (abs(x) < _info(x).eps / 4).select(x, result)


def _pow(x: Value, y: Value) -> Value:
    size, is_zero = abs(x), x.compare("eq", 0)
    is_good = (is_zero | (size >= _info(x).tiny)) & (size < _INF) & (abs(y) < _INF)
    if x.scalar == "float":
        wide = y.cast("fpext", "double") * _log(size.cast("fpext", "double"))
        result = _exp(wide).cast("fptrunc", "float")
    else:
        # The logarithm as high + low, since exp turns its absolute error into a relative one.
        e, f = _split(size)
        divisor = f + 2
        s = f / divisor
        s_low = _fma(-s, f - (divisor - 2), _fma(-s, divisor, f)) / divisor
        tail = _fma(s, _atanh_tail(s, 1), s_low * _fma(s * s, 2, 2))
        ln2, ln2_low = _parts(x, _LN2, 2)
        scale, twice = _rounded(e, "fmul", ln2), s + s
        head = _rounded(scale, "fadd", twice)
        rest = tail + ((twice - (head - scale)) + _fma(e, ln2_low, _fma(e, ln2, -scale)))
        high = head + rest
        product = _rounded(y, "fmul", high)
        result = _exp(product, _fma(y, rest - (high - head), _fma(y, high, -product)))
        is_good &= is_zero | ((abs(y * tail) < 0.25) & (abs(product) < 700))
    at_zero = (y > 0).select(0, (y < 0).select(_INF, x.like(1)))
    result = is_zero.select(at_zero, result)
    is_whole = y.intrinsic("floor").compare("eq", y)
    is_odd = is_whole & (y * 0.5).intrinsic("floor").compare("ne", y * 0.5)
    result = is_odd.select(result.intrinsic("copysign", x), result)
    return _patched(((x < 0) & ~is_whole).select(math.nan, result), is_good, "pow", x, y)


def _trigonometric(op: str, x: Value) -> Value:
    nearest, n = _nearest(x, float(1 / _HALF_PI))
    r = x
    for part in _parts(x, _HALF_PI, 3):
        r = _fma(nearest, -part, r)
    square, count = r * r, _by_precision(x, 4, 8)
    odd = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, count + 1)]
    even = [(-1) ** k / math.factorial(2 * k) for k in range(1, count + 2)]
    sine, cosine = _fma(r * square, _series(square, odd), r), _fma(square, _series(square, even), 1)

    def at_quadrant(quadrant: Value) -> Value:
        value = (quadrant & 1).compare("ne", 0).select(cosine, sine)
        return (quadrant & 2).compare("ne", 0).select(-value, value)

    if op == "cos":
        result = at_quadrant(n + 1)
    else:
        result = at_quadrant(n) if op == "sin" else at_quadrant(n) / at_quadrant(n + 1)
        result = x.compare("eq", 0).select(x, result)
    return _patched(result, ~(abs(x) > _by_precision(x, 3e4, 1e9)), op, x)


def _atan2(y: Value, x: Value) -> Value:
    is_steep = abs(y) > abs(x)
    small, large = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    # Above 1/2, atan(t) = π/4 + atan((t - 1) / (t + 1)), and the difference is exact.
    is_far = small + small > large
    t = is_far.select(small - large, small) / is_far.select(small + large, large)
    square = t * t
    terms = [(-1) ** k / (2 * k + 1) for k in range(1, _by_precision(x, 12, 26))]
    angle = _fma(t * square, _series(square, terms), t)
    eighths = is_far.select(1, x.like(0))
    for is_mirrored, about in ((is_steep, 2), (x.bits() < 0, 4)):
        angle = is_mirrored.select(-angle, angle)
        eighths = is_mirrored.select(about - eighths, eighths)
    high, low = _parts(x, _HALF_PI / 2, 2)
    result = _fma(eighths, high, _fma(eighths, low, angle))
    result = large.compare("eq", 0).select(eighths * high, result).intrinsic("copysign", y)
    result = x.compare("uno", y).select(math.nan, result)
    is_ordinary = (large < _info(x).max / 2) & ~(is_far & (large < _info(x).tiny / _info(x).eps))
    return _patched(result, is_ordinary, "atan2", y, x)


def _cosine_of_asin(x: Value) -> Value:
    return _fma(-x, x, 1).intrinsic("sqrt")


def _tanh(x: Value) -> Value:
    t = _expm1(_limit(abs(x) * 2, 0, 50))
    return (t / (t + 2)).intrinsic("copysign", x)


def _hyperbolic(op: str, x: Value) -> Value:
    if op == "sinh":
        t = _expm1(abs(x))
        result = ((t + t / (t + 1)) * 0.5).intrinsic("copysign", x)
    else:
        t = _exp(abs(x))
        result = (t + 1 / t) * 0.5
    return _patched(result, ~(abs(x) > _by_precision(x, 88, 709)), op, x)


def _asinh(x: Value) -> Value:
    square = x * x
    result = _log1p(abs(x) + square / ((square + 1).intrinsic("sqrt") + 1))
    return _patched(result.intrinsic("copysign", x), ~(square >= _INF), "asinh", x)


def _acosh(x: Value) -> Value:
    t = x - 1
    square = _fma(t, t, t + t)
    result = (t < 0).select(math.nan, _log1p(t + square.intrinsic("sqrt")))
    return _patched(result, ~(square >= _INF), "acosh", x)


def _atanh(x: Value) -> Value:
    size = abs(x)
    result = _log1p((size + size) / (1 - size)) * 0.5
    return (size > 1).select(math.nan, result).intrinsic("copysign", x)


@cache
def _scaled_erfc(degree: int) -> list[float]:
    """exp(x²) erfc(x) for x from 1 to 6, as a polynomial in t = (28 / (x + 1) - 9) / 5."""

    def at(t: float) -> float:
        x = 28 / (5 * t + 9) - 1
        square = Fraction(x) ** 2
        return math.exp(square) * (1 + float(square - Fraction(float(square)))) * math.erfc(x)

    # Solved in fractions, so that the only errors are those of the samples.
    points = [Fraction(math.cos(math.pi * (k + 0.5) / (degree + 1))) for k in range(degree + 1)]
    newton = [Fraction(at(float(t))) for t in points]
    for level in range(1, degree + 1):
        for k in range(degree, level - 1, -1):
            newton[k] = (newton[k] - newton[k - 1]) / (points[k] - points[k - level])
    total = [newton[-1]]
    for point, term in zip(points[-2::-1], newton[-2::-1]):
        total = [a - point * b for a, b in zip([term, *total], [*total, Fraction()])]
    return [float(term) for term in total]


def _erf(x: Value) -> Value:
    size, scale = _limit(abs(x), 0, 6), 2 / math.sqrt(math.pi)
    count = _by_precision(x, 11, 19)
    terms = [scale * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(count)]
    near = _fma(size, _series(size * size, [terms[0] - 1, *terms[1:]]), size)
    scaled = _series(5.6 / (size + 1) - 1.8, _scaled_erfc(_by_precision(x, 8, 19)))
    far = 1 - _exp(-(size * size)) * scaled
    return (size < 1).select(near, far).intrinsic("copysign", x)


def _remainder(x: Value, y: Value) -> Value:
    """Exact, because a fused multiply-add is, and the quotient is at most one too large."""
    quotient = (abs(x) / abs(y)).intrinsic("trunc")
    r = _fma(-quotient, abs(y), abs(x))
    result = (r < 0).select(r + abs(y), r).intrinsic("copysign", x)
    info = _info(x)
    is_good = (quotient < 1 / info.eps) & (abs(y) < _INF) & (abs(y) > info.tiny / info.eps)
    return _patched(result, is_good, "rem", x, y)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": _exp, "expm1": _expm1, "log": _log, "log1p": _log1p, "pow": _pow, "tanh": _tanh,
    "erf": _erf, "atan2": _atan2, "rem": _remainder,
    "asinh": _asinh, "acosh": _acosh, "atanh": _atanh,
    "logistic": lambda x: 1 / (write("exp", -x) + 1),
    "sin": lambda x: _trigonometric("sin", x),
    "cos": lambda x: _trigonometric("cos", x),
    "tan": lambda x: _trigonometric("tan", x),
    "sinh": lambda x: _hyperbolic("sinh", x),
    "cosh": lambda x: _hyperbolic("cosh", x),
    "atan": lambda x: _atan2(x, x.like(1)),
    "asin": lambda x: _atan2(x, _cosine_of_asin(x)),
    "acos": lambda x: _atan2(_cosine_of_asin(x), x),
}  # fmt: skip
