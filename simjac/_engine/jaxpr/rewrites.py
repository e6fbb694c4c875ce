"""Equations restated in simpler primitives, where that exposes their sparsity.

Each rewrite takes an equation, and returns a function of its operands, or None to leave it whole.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import jaxprs_in_params

from simjac._engine import tuning
from simjac._engine.jaxpr import differentials, idle, jaxprs, mapping, walk, windows

Rewrite = Callable[..., Any] | None
STORED = "simjac_stored"  # the name of an array at which a kernel should end


def _uses_rbg(eqn: Any) -> bool:
    """vmap draws other numbers from such keys."""
    has_key = any("rbg" in str(getattr(var.aval, "dtype", "")) for var in eqn.invars)
    return has_key or eqn.primitive.name == "rng_bit_generator"


def mapped_scan(eqn: Any, most: float = math.inf) -> Rewrite:
    """A scan with no carry is a vmap, unless it was written to save memory or vmap loops too."""
    body, (consts, carried) = jaxprs.closed(eqn.params["jaxpr"]), jaxprs.scan_groups(eqn)
    if carried or len(eqn.invars) == consts or any(map(_uses_rbg, jaxprs.nested_equations(eqn))):
        return None
    one: Any = body
    if idle.may_hang(eqn):
        one = functools.partial(idle.guarded, body, None)
    elif jaxprs.contains(body.jaxpr, {"cond"}):
        one = functools.partial(idle.without_branches, body)
    mapped = jax.vmap(one, axes := [None] * consts + [0] * (len(eqn.invars) - consts))
    try:
        if not mapping.keeps_rules(body, axes, mapped):
            return None
        jaxpr = differentials.attempt(mapped, [var.aval for var in eqn.invars]).jaxpr
        # A backward pass is mapped only when it is called for.
        for call in jaxprs.all_equations(jaxpr):
            if call.primitive.name == "custom_vjp_call":
                differentials.applied(call, jaxprs.ruled_operands(call), reverse=True)
    except (differentials.NoRule, idle.Unguarded):
        return None
    sizes = [var.aval.size for own in jaxprs.all_equations(jaxpr) for var in own.outvars]
    if max(sizes, default=0) > min(most, tuning.MAX_MAPPED_SIZE):
        return None
    scans = lambda jaxpr: sum(e.primitive.name == "scan" for e in jaxprs.all_equations(jaxpr))
    return mapped if scans(jaxpr) <= scans(body.jaxpr) else None


def _unrolled_size(eqn: Any) -> int:
    """In equations, with the short loops inside it unrolled too."""
    inner = sum(_unrolled_size(own) for code in jaxprs_in_params(eqn.params) for own in code.eqns)
    if hidden := eqn.params.get("executable"):  # a derivative of ours, whose kernels are copied
        inner = tuning.DERIVATIVE_RATIO * sum(map(_unrolled_size, hidden.function.jaxpr.eqns))
    steps = eqn.params["length"] if eqn.primitive.name == "scan" else 1
    return 1 + inner * (steps if steps <= tuning.MAX_UNROLLED_STEPS else 1)


def _scan(eqn: Any) -> Rewrite:
    (consts, carried), length = jaxprs.scan_groups(eqn), eqn.params["length"]
    size = sum(1 for _ in jaxprs.nested_equations(eqn))
    if eqn.effects or length == 0:
        return None
    if carried == 0 and len(eqn.invars) > consts:
        return mapped_scan(eqn)
    if length > tuning.MAX_UNROLLED_STEPS or length * size > tuning.MAX_UNROLLED_EQUATIONS:
        return None
    return unrolled_scan(eqn) if _unrolled_size(eqn) <= tuning.MAX_UNROLLED_NEST else None


def unrolled_scan(eqn: Any) -> Callable[..., list[Any]]:
    # As a call, the body is traced only once.
    body, length = jax.jit(jaxprs.closed(eqn.params["jaxpr"]).__call__), eqn.params["length"]
    consts, carried = jaxprs.scan_groups(eqn)

    def unrolled(*args: Any) -> list[Any]:
        carry, steps = list(args[consts : consts + carried]), {}
        for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            slices = [lax.index_in_dim(x, i, keepdims=False) for x in args[consts + carried :]]
            results = body(*args[:consts], *carry, *slices)
            carry, steps[i] = results[:carried], results[carried:]
        return carry + [jnp.stack(ys) for ys in zip(*(steps[i] for i in range(length)))]

    return unrolled


def scan_by_parts(eqn: Any) -> Rewrite:
    """With real and imaginary parts in place of complex operands, so that its pattern is found."""
    body, (consts, carried) = jaxprs.closed(eqn.params["jaxpr"]), jaxprs.scan_groups(eqn)
    is_complex = lambda x: jnp.issubdtype(x.dtype, jnp.complexfloating)
    if eqn.effects or not any(is_complex(var.aval) for var in (*eqn.invars, *eqn.outvars)):
        return None
    split = lambda arrays: [(x.real, x.imag) if is_complex(x) else x for x in arrays]
    joined = lambda parts: [lax.complex(*x) if isinstance(x, tuple) else x for x in parts]

    def scan(*args: Any) -> list[Any]:
        parts = split(args)

        def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            results = split(body(*joined(parts[:consts] + carry + rows)))
            return results[:carried], results[carried:]

        options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        carry, stacks = lax.scan(
            step, parts[consts:][:carried], parts[consts + carried :], **options
        )
        return joined(carry + stacks)

    return scan


def _accumulated(combine: Callable[..., Any], x: jax.Array) -> jax.Array:
    """Along the first axis. In blocks, code and error grow as the logarithm of the length."""
    if len(x) <= max(tuning.MAX_UNROLLED_STEPS, tuning.CUMULATIVE_BLOCK):
        return jnp.stack(list(itertools.accumulate(jnp.unstack(x), combine)))
    filler = jnp.ones((-len(x) % tuning.CUMULATIVE_BLOCK, *x.shape[1:]), x.dtype)
    blocks = jnp.concatenate([x, filler]).reshape(-1, tuning.CUMULATIVE_BLOCK, *x.shape[1:])
    within = jnp.stack(list(itertools.accumulate(jnp.unstack(blocks, axis=1), combine)), 1)
    # Fused, each level would repeat those below it for every member of a block, which
    # only a large batch repays.
    is_fused = len(blocks) <= tuning.MAX_UNROLLED_STEPS and x[0].size >= tuning.MANY_ROWS
    stored = lambda array: array if is_fused else checkpoint_name(array, STORED)
    later = combine(stored(_accumulated(combine, stored(within[:-1, -1])))[:, None], within[1:])
    return jnp.concatenate([within[:1], later]).reshape(-1, *x.shape[1:])[: len(x)]


def _cumulative(combine: Callable[..., Any]) -> Callable[[Any], Rewrite]:
    def rewrite(eqn: Any) -> Rewrite:
        axis, step = eqn.params["axis"], -1 if eqn.params["reverse"] else 1
        along = lambda x: _accumulated(combine, jnp.moveaxis(x, axis, 0)[::step])[::step]
        return lambda x: jnp.moveaxis(along(x), 0, axis)

    return rewrite


def scaled_places(eqn: Any, moving: Sequence[int]) -> Rewrite:
    """`x.at[i].multiply(y)`, as a product with an array of ones that holds y."""
    dims, is_unique = eqn.params["dimension_numbers"], eqn.params["unique_indices"]

    def scaled(x: jax.Array, indices: jax.Array, y: jax.Array) -> jax.Array:
        put = lambda how, whole, part: how(whole, indices, part, dims, mode=eqn.params["mode"])
        factor = put(lax.scatter if is_unique else lax.scatter_mul, jnp.ones_like(x), y)
        is_scaled = put(lax.scatter, jnp.zeros(x.shape, bool), jnp.ones(y.shape, bool))
        return jnp.where(is_scaled, x * factor, x)

    # Where factors that move may meet, JAX has no derivative.
    return scaled if moving and (is_unique or 2 not in moving) else None


def softmax(eqn: Any) -> Rewrite:
    """The rule that jax 0.12 gives it is the derivative of its code, but hides its zeros."""
    body = jaxprs.closed(eqn.params["call_jaxpr"])

    def unshifted(own: Any, args: list[Any]) -> list[Any]:
        is_shift = own.primitive.name == "reduce_max"
        return jaxprs.as_function(own)(*(map(lax.stop_gradient, args) if is_shift else args))

    is_jaxs = jaxprs.name_in_jax(body.jaxpr).endswith(":_softmax")
    return (lambda *args: walk.propagate(body, args, unshifted)) if is_jaxs else None


def _clamp(eqn: Any) -> Rewrite:
    # JAX gives no slope at either bound, where max and min would give a half.
    def clamp(low: jax.Array, x: jax.Array, high: jax.Array) -> jax.Array:
        value = lax.stop_gradient(jnp.minimum(jnp.maximum(x, low), high))
        value = jnp.where((x > low) & (x < high), x, value)
        value = jnp.where((low > x) & (low < high), low, value)
        return jnp.where(high < x, jnp.where(low == low, high, high + value), value)

    return clamp


def _tile(eqn: Any) -> Rewrite:
    def tile(x: jax.Array) -> jax.Array:
        pairs = [n for pair in zip(eqn.params["reps"], x.shape) for n in pair]
        spread = lax.broadcast_in_dim(x, pairs, range(1, 2 * x.ndim, 2))
        return spread.reshape(eqn.outvars[0].aval.shape)

    return tile


def _select_n(eqn: Any) -> Rewrite:
    def chain(which: jax.Array, *cases: jax.Array) -> jax.Array:
        result = cases[0]
        for i, case in enumerate(cases[1:], 1):
            result = lax.select(which >= i, case, result)
        return result

    return None if eqn.invars[0].aval.dtype == bool and len(eqn.invars) == 3 else chain


def _log2(eqn: Any) -> Rewrite:
    def log2(x: jax.Array) -> jax.Array:
        # A power of two must give a whole number, for the sake of a floor or ceiling after it.
        y = lax.log(x) * math.log2(math.e)
        whole = jnp.round(y)
        return jnp.where(abs(y - whole) <= float(jnp.finfo(x.dtype).eps) * abs(whole), whole, y)

    return log2 if eqn.outvars[0].aval.dtype in (jnp.float32, jnp.float64) else None


def horner(x: Any, coefficients: Sequence[Any]) -> Any:
    """A polynomial, whose constant term comes first."""
    return functools.reduce(lambda higher, c: higher * x + c, coefficients[::-1])


def _polynomial(eqn: Any) -> Rewrite:
    shape = eqn.outvars[0].aval.shape
    return lambda x, *coefficients: jnp.broadcast_to(horner(x, coefficients), shape)


REWRITES: dict[str, Callable[[Any], Rewrite]] = {
    "scan": _scan,
    "cumsum": _cumulative(jnp.add),
    "cumprod": _cumulative(jnp.multiply),
    "cumlogsumexp": _cumulative(jnp.logaddexp),
    **dict.fromkeys(("reduce_window", "reduce_window_sum"), windows.reduction),
    "conv_general_dilated": windows.convolution,
    "clamp": _clamp,
    "tile": _tile,
    "select_n": _select_n,
    "square": lambda eqn: lambda x: lax.integer_pow(x, 2),
    "one_minus_square": lambda eqn: lambda x: (1 + x) * (1 - x),
    "log2": _log2,
    "polynomial": _polynomial,
}
# These take their derivative from JAX: the product rule on (1 + x)(1 - x) loses a small x, and a
# rounded logarithm has none.
FOR_VALUES_ONLY = frozenset({"one_minus_square", "log2"})


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return lax.complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _separated(*factors: Callable[[jax.Array], jax.Array]) -> Callable[[Any], Rewrite]:
    """A function of x + iy that is p(x) q(y) + i r(x) s(y)."""
    p, q, r, s = factors
    return lambda eqn: lambda z: lax.complex(p(z.real) * q(z.imag), r(z.real) * s(z.imag))


def complex_quotient(a: jax.Array, b: jax.Array) -> jax.Array:
    """The divisor is first scaled to about one, so that no square leaves the range of floats."""
    tiny = float(jnp.finfo(b.dtype).tiny)
    size = jnp.maximum(abs(lax.stop_gradient(b.real)), abs(lax.stop_gradient(b.imag)))
    scale = 1 / jnp.clip(size, tiny, 1 / tiny)
    real, imag = (jnp.clip(part * scale, -8, 8) for part in (b.real, b.imag))  # clips only infinity
    inverse = 1 / (real * real + imag * imag)
    found = _product(a, lax.complex(real * inverse, -imag * inverse))
    return lax.complex(found.real * scale, found.imag * scale)


def _complex_power(eqn: Any) -> Rewrite:
    power = eqn.params.get("y", 2)
    is_short = 0 < power <= tuning.MAX_WHOLE_POWER
    return (lambda z: functools.reduce(_product, [z] * power)) if is_short else None


# Complex arithmetic that is the same, to rounding, on the real and imaginary parts.
COMPLEX_REWRITES: dict[str, Callable[[Any], Rewrite]] = {
    "mul": lambda eqn: _product,
    "conj": lambda eqn: lambda z: lax.complex(z.real, -z.imag),
    "exp": _separated(lax.exp, lax.cos, lax.exp, lax.sin),
    "sin": _separated(lax.sin, lax.cosh, lax.cos, lax.sinh),
    "cos": _separated(lax.cos, lax.cosh, lambda x: -lax.sin(x), lax.sinh),
    **dict.fromkeys(("integer_pow", "square"), _complex_power),
}
