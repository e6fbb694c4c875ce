"""Many-body energies on traced lists: linear in size within `max_degree`, and refused past it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, check_hessian, summed

import simjac as sj

N, PADDING = 120, 30


def ring(n, reach=2, width=2):
    """Positions, and every ordered pair within reach, shuffled among padding."""
    rng, i = np.random.default_rng(n), np.repeat(np.arange(n), 2 * reach)
    j = (i + np.resize([*range(-reach, 0), *range(1, reach + 1)], len(i))) % n
    pairs = rng.permutation(np.r_[np.stack([i, j], 1), np.full((PADDING, 2), n)])
    return jnp.asarray(rng.normal(size=(n, width))), jnp.asarray(pairs)


def density(x, i, j):
    return jnp.where(i < len(x), jnp.exp(-jnp.sum((x[i] - x[j]) ** 2, -1) / 4), 0)


def embedded(x, pairs):
    return -jnp.sqrt(1 + jax.ops.segment_sum(density(x, *pairs.T), pairs[:, 0], len(x))).sum()


def both_ends(x, pairs):
    i, j = pairs.T
    return jnp.sin(jnp.zeros(len(x)).at[i].add(density(x, i, j)).at[j].add(density(x, i, j))).sum()


def with_a_spare_atom(x, pairs):
    """Its padding is in range, and only a mask hides it."""
    return jnp.sum(jax.ops.segment_sum(density(x, *pairs.T), pairs[:, 0], len(x) + 1) ** 3)


def with_features(x, pairs):
    terms = density(x, *pairs.T)[:, None] ** np.arange(1, 4)
    return jnp.prod(jnp.cos(jax.ops.segment_sum(terms, pairs[:, 0], len(x))), 1).sum()


@pytest.mark.parametrize("energy", [embedded, both_ends, with_a_spare_atom, with_features])
def test_the_degree_is_read_from_concrete_indices(energy):
    x, pairs = ring(N * (1 + 2 * (energy is not embedded)))
    check_hessian(energy, x, pairs)
    size = lambda n, **given: sj.explain(energy, *ring(n), derivative="hessian", **given).nnz
    assert size(4000) == size(4000, max_degree=4) <= 4 * size(1000)


def test_one_join_can_feed_another():
    def spread(u, pairs):
        for _ in range(3):
            u = jnp.sin(jax.ops.segment_sum(u[pairs[:, 1]] ** 2, pairs[:, 0], len(u)))
        return u

    x, pairs = ring(N, reach=1)
    found = jax.jit(sj.jacobian(spread, sparse=True, max_degree=2))(x, pairs)
    assert found.nse < x.size**2 / 10
    assert_close(summed(found), jax.jit(jax.jacfwd(spread))(x, pairs).reshape(found.shape))


def test_a_list_that_grows_gets_a_larger_plan():
    x, pairs = ring(N)
    crowded = jnp.where(pairs == N, jnp.array([7, 50]), pairs).at[::2].set(pairs[::2])
    check_hessian(embedded, x, pairs)
    check_hessian(embedded, x, crowded)


@pytest.mark.parametrize("options", [dict(sparse=True), dict(sparse=True, backend="xla"), {}])
def test_exceeding_the_degree_is_refused(options):
    x, pairs = ring(N)
    crowded = pairs.at[np.argmax(pairs[:, 0] == N)].set(jnp.array([7, 50]))
    hessian = sj.hessian(embedded, max_degree=4, **options)
    with pytest.raises(ValueError, match="max_degree is 4, but these indices need at least 5"):
        jax.jit(lambda x: hessian(x, crowded))(x)

    def squared(x, pairs):
        found = hessian(x, pairs)
        return jnp.sum(
            (found @ x.ravel() if options else found.reshape(x.size, -1) @ x.ravel()) ** 2
        )

    each = jax.vmap(squared if options.keys() != {"sparse"} else jax.grad(squared), (None, 0))
    within, past = jax.jit(each)(x, jnp.stack([pairs, crowded]))
    product = lambda x: jnp.sum(jax.jvp(lambda x: jax.grad(embedded)(x, pairs), (x,), (x,))[1] ** 2)
    assert_close(within, jax.jit(jax.grad(product) if within.ndim else product)(x))
    assert np.isnan(past).all()


def test_traced_indices_with_no_degree_are_dense_or_ask_for_one():
    x, pairs = ring(20)
    found = jax.jit(sj.hessian(embedded, sparse=True))(x, pairs)
    assert_close(summed(found), jax.jit(jax.hessian(embedded))(x, pairs).reshape(40, 40))
    with pytest.raises(sj.TooLargeError, match="pass max_degree="):
        jax.eval_shape(sj.hessian(embedded, sparse=True, memory_limit=1e7), *ring(1000))


@pytest.mark.parametrize("bad", [0, -1, 2.0, True, "4", 2**31])
def test_a_degree_is_a_positive_integer(bad):
    with pytest.raises(ValueError, match="max_degree must be a positive integer"):
        sj.hessian(embedded, sparse=True, max_degree=bad)
