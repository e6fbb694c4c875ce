"""A float32 value is scaled far up or down, stored, and scaled back. Values are JAX's in float64.

To try new seeds for some minutes: PYTHONPATH=.:tests python -m engine.test_random_scales 5
"""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close
from fuzzing import fuzz
from jax import lax

import simjac as sj

N = 40
RNG = np.random.default_rng(0)
TO, FROM = np.int32(RNG.integers(0, N, (2, 200)))
W = np.float32(RNG.normal(size=(N, N)) / 6)
X, V, A = np.float32(RNG.uniform(0.5, 1.5, (3, N)))

INNER = {"line": lambda x: x, "square": jnp.square, "rest": lambda x: jnp.sin(x - X)}
# Each takes the value, and the factor as a number, as an array and as a scalar argument.
SCALES = {
    "constant": lambda y, number, array, scalar: y * number,
    "array": lambda y, number, array, scalar: y * array,
    "scalar": lambda y, number, array, scalar: y * scalar,
}
STORES = {
    "scatter": lambda y: jnp.zeros_like(y).at[TO].add(y[FROM]) / 5,
    "cumsum": lambda y: jnp.cumsum(y) / 9,
    "mean": lambda y: y + y.mean(),
    "solve": lambda y: jnp.linalg.solve(W + 2 * np.eye(N, dtype="f"), y),
    "scan": lambda y: lax.scan(lambda total, term: (total / 2 + term,) * 2, 0 * y[0], y)[1],
}
OUTER = {"square": jnp.square, "cosine": jnp.cos}


def weighed(f, weights):
    return lambda *args: jnp.sum(f(*args) * weights)


def mapped(f):
    return lambda x, *rest: jax.vmap(lambda x: f(x, *rest))(jnp.stack([x, 1.1 * x]))


STACKS = {
    "hessian": lambda own, f: own.hessian(f),
    "map of hessian": lambda own, f: mapped(own.hessian(f)),
    "grad of hessian": lambda own, f: jax.grad(weighed(own.hessian(f), W)),
    "jacobian of grad": lambda own, f: own.jacobian(own.grad(f)),
    "jacobian of JAX's grad": lambda own, f: own.jacobian(jax.grad(f)),
    "hessian of grad": lambda own, f: own.hessian(weighed(own.grad(f), V)),
}


def both(inner, size, scale, store, outer, stack, backend="auto"):
    def f(x, up, down):
        stored = STORES[store](SCALES[scale](INNER[inner](x), size, *up))
        return OUTER[outer](SCALES[scale](stored, 1 / size, *down)).sum()

    given = X, *((A * np.float32(own), np.float32(own)) for own in (size, 1 / size))
    expected = jax.jit(STACKS[stack](jax, f))(*jax.tree.map(np.float64, given))
    names = "grad", "jacobian", "hessian"
    library = {name: functools.partial(getattr(sj, name), backend=backend) for name in names}
    with jax.enable_x64(False):
        found = jax.jit(STACKS[stack](types.SimpleNamespace(**library), f))(*given)
    return found, expected


def check(seed):
    rng = np.random.default_rng(seed)
    choices = INNER, [1e22, 1e-22, 1e30, 1e-30], SCALES, STORES, OUTER, STACKS, ["auto", "xla"]
    case = [list(own)[rng.integers(len(own))] for own in choices]
    found, expected = both(*case)
    # The gradient of a tiny value is huge, and may overflow in a further one; see docs/limits.md.
    if np.isfinite(found).all() or case[1] > 1 or not case[5].endswith("grad"):
        assert_close(found, expected, 1e-3, floor=1)


@pytest.mark.parametrize(
    "case",
    [
        ("line", 1e22, "array", "scatter", "square", "hessian"),
        ("line", 1e22, "array", "scatter", "square", "hessian", "xla"),
        ("line", 1e-30, "constant", "cumsum", "cosine", "hessian"),
        ("line", 1e22, "constant", "cumsum", "square", "jacobian of grad"),
        ("line", 1e22, "array", "cumsum", "square", "jacobian of JAX's grad"),
        ("line", 1e22, "constant", "scan", "square", "map of hessian"),
        ("line", 1e22, "scalar", "solve", "square", "map of hessian", "xla"),
        ("rest", 1e-22, "array", "mean", "cosine", "map of hessian"),
        ("square", 1e22, "array", "mean", "square", "grad of hessian"),
        ("line", 1e-22, "constant", "cumsum", "cosine", "grad of hessian"),
        ("square", 1e22, "array", "scatter", "cosine", "hessian of grad"),
    ],
    ids=lambda case: "-".join(map(str, case)),
)
def test_a_stored_value_in_any_units(case):
    assert_close(*both(*case), 1e-3, floor=1)


if __name__ == "__main__":
    fuzz(check)
