"""An unselected branch makes no NaN in any order, and a real singularity is never hidden."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from jax import lax
from platforms import FUSED

import simjac as sj

X = jnp.tile(jnp.array([0.0, 0.5, -1.0, 2.0]), 10)
GROUPS = np.arange(40) % 4
pool = lambda x: jax.ops.segment_sum(x, GROUPS, 4)

# Each takes `root`, which is either the bare square root or one made safe by an inner `where`.
PROGRAMS = {
    "outer_where": lambda root, x: jnp.where(x > 0, root(x), 0.0) * x[::-1],
    "inner_where": lambda root, x: root(jnp.where(x > 0, x, 0.0)),
    "maximum": lambda root, x: root(jnp.maximum(x - 0.1, 0.0)),
    "both_branches": lambda root, x: jnp.where(x > 0, root(x), root(0.1 - x)),
    "cond": lambda root, x: lax.cond(x[1] > 0, jnp.sin, lambda a: root(-a * a), x),
    "mask_after_a_sum": lambda root, x: jnp.where(pool(x) > 0, pool(root(x)), 0.0) ** 2,
    "mask_before_a_sum": lambda root, x: root(pool(jnp.where(x > 0, x**2, 0.0))),
    "unused_after_a_sum": lambda root, x: pool(root(x))[1::2] ** 3,
    "constant_mask": lambda root, x: jnp.where(np.asarray(X) > 0, root(x), x),
    "custom_jvp": lambda root, x: root(jax.nn.relu(x)),
}


def safe_root(x):
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1.0)), 0.0)


@pytest.mark.parametrize("backend", [FUSED, "xla"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_unselected_branches(name, backend):
    bare, safe = (lambda x, root=root: PROGRAMS[name](root, x) for root in (jnp.sqrt, safe_root))
    total = lambda f: lambda x: jnp.sum(jnp.sin(f(x)))
    expected = jax.jit(
        lambda x: (jax.jacfwd(safe)(x), jax.grad(total(safe))(x), jax.hessian(total(safe))(x))
    )(X)
    for order in ("forward", "reverse", "auto"):
        options = dict(order=order, backend=backend)
        assert_close(summed(sj.jacobian(bare, sparse=True, **options)(X)), expected[0])
        assert_close(sj.grad(total(bare), **options)(X), expected[1])
        assert_close(sj.hessian(total(bare), **options)(X), expected[2])


@pytest.mark.parametrize("backend", [FUSED, "xla"])
@pytest.mark.parametrize("order", ["forward", "reverse"])
def test_an_ordinary_zero_does_not_hide_an_infinity(order, backend):
    # The derivative at 0 is 1 from the right, so a 0 here would be a plausible wrong number.
    f = lambda x: jnp.where(x[:4] > -5, pool(jnp.sqrt(jnp.where(x > -5, x, 1.0))), 0.0) ** 2
    assert np.isnan(sj.jacobian(f, order=order, backend=backend)(X)[0, 0])
    assert np.isnan(sj.grad(lambda x: -f(x)[0], order=order, backend=backend)(X)[0])


@pytest.mark.parametrize("order, count", [("forward", 1), ("reverse", 1), ("reverse", 22)])
def test_a_masked_element_of_a_batch_of_matrices(order, count):
    """A short batch is opaque, and a long one is fused."""
    x = jnp.array([[[2.0, 1], [1, 3]], [[-1, 0], [0, -1]], [[4, 1], [1, 2]]] * count)
    f = lambda x: jnp.where(x[:, :1, :1] > 0, jnp.linalg.cholesky(x), 0.0).sum((1, 2))
    total = lambda x: jnp.sum(f(x) ** 2)
    assert np.isnan(jax.grad(total)(x)).any()
    assert_close(sj.jacobian(f, order=order)(x), jax.jacfwd(f)(x))
    assert_close(sj.grad(total, order=order)(x), jax.jacfwd(total)(x))
    assert_close(sj.hessian(total, order=order)(x), jax.jacfwd(jax.jacfwd(total))(x))


def test_masked_rows_do_not_reach_the_weights_of_a_wide_layer():
    weights = jnp.asarray(np.random.default_rng(0).normal(size=(2, 40, 40)) / 6)

    def energy(root, x, w):
        features = root(x[:, None] * np.linspace(1, 2, 40))
        return jnp.sum(jnp.where(x[:, None] > 0, jnp.tanh(jnp.tanh(features @ w[0]) @ w[1]), 0))

    def derivatives(grad, root):
        both = grad(lambda x, w: energy(root, x, w), (0, 1))
        matched = jax.grad(lambda w: jnp.sum(both(X, w)[0] ** 2))(weights)
        return jax.jvp(both, (X, weights), (X, weights)), matched

    expected = jax.jit(lambda: derivatives(jax.grad, safe_root))()
    for found, wanted in zip(*map(jax.tree.leaves, (derivatives(sj.grad, jnp.sqrt), expected))):
        assert_close(found, wanted)
