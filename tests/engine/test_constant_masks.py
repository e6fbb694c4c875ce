"""Constant zeros are structure, however they are written. Values come from JAX's own modes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, check_exact_pattern, summed
from jax import lax

import simjac as sj

RNG, N = np.random.default_rng(11), 40
EYE = np.eye(N)
LINKS = np.roll(EYE, 1, 0) + 2 * np.roll(EYE, 7, 0)
X = jnp.asarray(RNG.normal(size=(N, 2)))


def distances(x):
    return jnp.sqrt(jnp.sum((x[:, None] - x) ** 2, -1) + EYE)


@pytest.mark.parametrize(
    "energy",
    [
        lambda r: jnp.sum(LINKS / r**4 - 2 * LINKS / r**2),
        lambda r: jnp.sum((LINKS * (r - 1)) ** 2) + jnp.log(3 + LINKS * r).sum(),
        lambda r: jnp.sqrt(jnp.where(LINKS > 0, jnp.exp(-r), 0.5).sum(1)).sum(),
        lambda r: jnp.sin(jax.nn.logsumexp(r + np.where(LINKS > 0, 0, -np.inf), axis=1)).sum(),
    ],
)
def test_all_pairs_under_an_adjacency_matrix(energy):
    f = lambda x: energy(distances(x))
    found, expected = sj.hessian(f, sparse=True)(X), jax.jit(jax.hessian(f))(X).reshape(2 * N, -1)
    assert_close(summed(found), expected)
    assert found.nse == np.count_nonzero(expected)


def test_a_mask_too_full_to_thin_still_shapes_the_pattern():
    half = np.triu(np.ones((N, N)))
    check_exact_pattern(lambda u: (half / (2 + jnp.sin(u))).sum(1), X[:, 0])


def test_terms_under_a_zero_keep_their_nan():
    f = lambda u: (LINKS / (u[:, None] - u + np.diag(np.arange(N) != 5))).sum(1)
    value, _ = sj.value_and_jacobian(f, sparse=True)(X[:, 0])
    assert np.flatnonzero(np.isnan(value)).tolist() == [5]


def test_what_the_other_terms_read_has_an_outer_derivative():
    f = lambda x, p: jnp.sum(jnp.where(LINKS > 0, distances(x), p).sum(1) ** 2)
    outer = lambda grad: jax.jit(jax.grad(lambda p: jnp.sum(grad(f)(X, p) ** 2)))(0.3)
    assert_close(outer(sj.grad), outer(jax.grad))


def test_a_rule_gives_its_slope_to_a_value_that_is_zero():
    through = jax.custom_jvp(lambda r: LINKS * r)
    through.defjvps(lambda change, *_: change)
    f = lambda x: jnp.sum(through(distances(x)))
    assert_close(sj.grad(f)(X), jax.grad(f)(X))


CROSS = np.pad(np.ones((1, 13)), [(6, 6), (0, 0)]) + np.pad(np.ones((13, 1)), [(0, 0), (6, 6)])
FEW_TAPS = RNG.normal(size=(3, 4, 3, 4)) * (np.arange(144).reshape(3, 4, 3, 4) % 11 == 0)


@pytest.mark.parametrize(
    "f",
    [
        lambda u: lax.conv_general_dilated_patches(u.reshape(1, 1, 8, 10), (5, 5), (1, 2), "SAME"),
        lambda u: jax.scipy.signal.convolve2d(jnp.pad(u.reshape(8, 10), 3), CROSS, "same"),
        lambda u: jax.scipy.linalg.toeplitz(u[:, 0]),
        lambda u: lax.conv_general_dilated(
            jnp.tile(u, 3).reshape(2, 4, 5, 6), FEW_TAPS * u[0, 0], (2, 1), [(2, -1), (1, 3)],
            (2, 1), (1, 2), ("NHWC", "HWIO", "CNWH"), feature_group_count=2,
        ),
    ],
    ids=["patches", "cross", "toeplitz", "every option"],
)  # fmt: skip
def test_zeros_of_a_filter(f):
    check_exact_pattern(lambda u: jnp.sin(f(u)), X)


def test_a_batch_of_small_filters_is_written_out():
    f, c = lambda c: jnp.sin(jax.vmap(jnp.convolve)(c, c)).sum(), RNG.normal(size=(N, 4))
    assert not sj.explain(f, c, derivative="grad").fallbacks
    assert_close(sj.grad(f)(c), jax.grad(f)(c))
