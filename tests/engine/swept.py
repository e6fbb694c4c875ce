"""A small function for each built-in rule, from a few vectors to one, and lane by lane.

A second entry is the same function in mpmath. It decides where JAX and simjac disagree.
"""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

_NAMED = "exp expm1 log log1p sqrt erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_NEAREST_EVEN = lax.RoundingMethod.TO_NEAREST_EVEN


def _power(n):
    return lambda x: x**n, lambda x: x**n


def _through(dtype):
    return (lambda x: x * x.astype(dtype).astype(x.dtype),)


ONE = {
    **{name: (getattr(lax, name), getattr(mp, name)) for name in _NAMED.split()},
    **{name: (getattr(lax, name),) for name in "neg abs sign floor ceil round".split()},
    **{f"power {n}": _power(n) for n in (0, 1, 2, 3, 7, -1, -2, -6, 0.0, 1.0, 3.0, -2.0, 0.5, 2.5)},
    **{f"through {np.dtype(t)}": _through(t) for t in (bool, np.int32, np.int64)},
    "to float32": (lambda x: x.astype(np.float32).astype(x.dtype),),
    "rsqrt": (lax.rsqrt, lambda x: 1 / mp.sqrt(x)),
    "logistic": (lax.logistic, lambda x: 1 / (1 + mp.exp(-x))),
    "square": (lax.square, lambda x: x * x),
    "round to even": (lambda x: lax.round(x, _NEAREST_EVEN),),
    "is_finite": (lambda x: jnp.where(lax.is_finite(x), x, 1),),
    "by a constant": (lambda x: x / 3, lambda x: x / 3),
    "of a constant": (lambda x: 2**x, lambda x: 2**x),
    "stop_gradient": (lambda x: x * lax.stop_gradient(x),),
    "identities": (
        lambda x: lax.optimization_barrier(checkpoint_name(jax.device_put(jnp.copy(x)), "x")),
    ),
    "add_any": (jax.grad(lambda x: jnp.sum(jnp.exp(x) + jnp.exp(x))),),
}


def _compared(test):
    return (lambda a, b: jnp.where(test(a, b), a, -b),)


def _pair(fun):
    """`fun` gets the two vectors as the rows of a matrix."""
    return (lambda a, b: fun(jnp.stack([a, b])),)


def _lanes(x):
    return np.arange(x.shape[-1])


def _row(x):
    """An index that is computed, and may be out of range."""
    return (x[0] > 0).astype(np.int32) + (x[1] > 1)


def _scattered(how, mode):
    return _pair(lambda x: getattr(x.at[_row(x), _lanes(x)], how)(x[1], mode=mode)[1])


def _as_matrices(fun):
    """`fun` gets a batch of 2 x 2 matrices [[a, b / 4], [b / 4, a]]."""
    return (lambda a, b: fun(jnp.stack([a, b / 4, b / 4, a], -1).reshape(-1, 2, 2)),)


def _convolved(x):
    weights = np.array([[[1, -0.5]]], x.dtype)
    return lax.conv(x.T[:, None], weights, (1,), "VALID")[:, 0, 0]


TWO = {
    **{name: (getattr(lax, name),) for name in "add sub mul max min rem".split()},
    **{name: _compared(getattr(lax, name)) for name in "eq ne lt le gt ge".split()},
    "div": (lax.div, lambda a, b: a / b),
    "pow": (lax.pow, lambda a, b: a**b),
    "atan2": (lax.atan2, mp.atan2),
    "logic": _compared(lambda a, b: ((a > 0) & ~(b > 1)) | ((a < 1) ^ (b < 0))),
    "any and all": _pair(lambda x: jnp.where((x > 0).any(0) ^ (x > 1).all(0), x[0], x[1])),
    "boolean product": (lambda a, b: (a > 0) * b,),
    "select_n": _pair(lambda x: lax.select_n(_row(x), x[0], x[1], -x[0])),
    "cond": (lambda a, b: lax.cond(a[0] > 0, lax.add, lax.sub, a, b),),
    "scan": _pair(lambda x: lax.scan(lambda c, y: (c * y, None), jnp.ones_like(x[0]), x)[0]),
    **{n: _pair(lambda x, n=n: getattr(x, n)(0)) for n in "sum prod max min".split()},
    **{n: _pair(lambda x, n=n: getattr(lax, n)(x)[1]) for n in ("cumsum", "cumprod")},
    "cumlogsumexp": _pair(lambda x: lax.cumlogsumexp(x)[1]),
    "dot_general": _pair(lambda x: jnp.einsum("in,in->n", x[:1], x[1:])),
    "window": _pair(lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 1), (1, 1), "VALID")[0]),
    "convolution": _pair(_convolved),
    "moves": _pair(lambda x: lax.rev(x.T.reshape(-1, 1, 2), [2]).squeeze(1)[:, 0]),
    "joins": _pair(lambda x: jnp.split(jnp.concatenate([jnp.tile(x, (2, 1)), x]), 6)[3][0]),
    "pad": _pair(lambda x: jnp.unstack(lax.pad(x, x.dtype.type(1), [(1, -1, 1), (0, 0, 0)]))[1]),
    "dynamic_slice": _pair(lambda x: lax.dynamic_index_in_dim(x, _row(x)[0] + 1, keepdims=False)),
    "dynamic_update": _pair(lambda x: lax.dynamic_update_index_in_dim(x, -x[0], _row(x)[0], 0)[0]),
    **{
        f"gather, {mode}": _pair(lambda x, mode=mode: x.at[_row(x), _lanes(x)].get(mode=mode))
        for mode in ("clip", "fill")
    },
    **{
        f"{how}, {mode}": _scattered(how, mode)
        for how in ("set", "add", "subtract")
        for mode in ("clip", "drop")
    },
    # These are JAX's own rules, which in 0.10.2 are wrong at a clipped index.
    **{f"{how}, drop": _scattered(how, "drop") for how in ("max", "min")},
    "complex": (lambda a, b: (lax.conj(lax.complex(a, b)) * lax.complex(0 * b, b)).imag,),
}
SOLVES = {
    "cholesky": _as_matrices(lambda m: jnp.linalg.cholesky(m)[:, 1, 1]),
    "lu": _as_matrices(lambda m: lax.linalg.lu(m)[0][:, 1, 1]),
    "solve": _as_matrices(lambda m: jnp.linalg.solve(m, jnp.ones_like(m))[:, 0, 0]),
    "triangular_solve": _as_matrices(
        lambda m: lax.linalg.triangular_solve(m, jnp.ones_like(m), left_side=True)[:, 0, 0]
    ),
}
THREE = {"clamp": (lax.clamp,)}

for _name in ("fma", "fmuladd"):
    if hasattr(lax, _name):
        THREE[_name] = (getattr(lax, _name), lambda a, b, c: a * b + c)
if hasattr(lax, "one_minus_square"):
    ONE["one_minus_square"] = (lax.one_minus_square, lambda x: 1 - x * x)
if hasattr(lax, "log2"):
    ONE["log2"] = (lax.log2, lambda x: mp.log(x, 2))
if hasattr(lax, "polynomial"):
    ONE["polynomial"] = (
        lambda x: lax.polynomial(x, [3.0, 0.5, 2.0]),
        lambda x: 3 + x / 2 + 2 * x**2,
    )
