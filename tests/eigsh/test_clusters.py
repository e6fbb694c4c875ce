"""At repeated eigenvalues, and where k cuts them, a derivative is right or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from eigsh.problems import ring
from numpy.testing import assert_allclose

import simjac as sj
from simjac.linalg import DegeneracyWarning, eigsh

N = 48
RING = ring(N).toarray()  # Its spectrum is one value, then pairs.
POTENTIAL, WEIGHTS = np.random.default_rng(0).normal(size=(2, N))


def ours(loss, k, degenerate="nan"):
    matrix = lambda t: RING + t * np.diag(POTENTIAL)
    return lambda t: loss(*eigsh(matrix(t), k, which="SA", degenerate=degenerate))


def differences(loss, k, order=1):
    def at(t):
        w, v = np.linalg.eigh(RING + t * np.diag(POTENTIAL))
        return loss(w[:k], v[:, :k])

    h = 2e-4
    stencil = {1: [1, -8, 0, 8, -1], 2: [-1, 16, -30, 16, -1]}[order]
    return np.dot(stencil, [at(i * h) for i in range(-2, 3)]) / (12 * h**order)


def of_whole_clusters(w, v):
    return (w[:3] ** 2).sum() + WEIGHTS @ (v[:, :3] ** 2).sum(axis=1)


def of_the_isolated_pair(w, v):
    return w[0] + WEIGHTS @ v[:, 0] ** 2


@pytest.mark.parametrize("k", [3, 4])
def test_whole_clusters_in_reverse(k):
    for grad in (jax.grad, sj.grad):
        found = jax.jit(grad(ours(of_whole_clusters, k)))(0.0)
        assert_allclose(found, differences(of_whole_clusters, k), rtol=1e-7)


def test_an_isolated_pair_beside_a_cut_cluster_to_second_order():
    k = 2
    slope = jax.value_and_grad(ours(of_the_isolated_pair, k))
    (_, reverse), (forward, second) = jax.jit(lambda t: jax.jvp(slope, (t,), (1.0,)))(0.0)
    assert_allclose([reverse, forward], differences(of_the_isolated_pair, k), rtol=1e-7)
    assert_allclose(second, differences(of_the_isolated_pair, k, order=2), rtol=1e-5)


@pytest.mark.parametrize("k", [2, 3])
def test_one_member_of_a_cluster_is_refused(k):
    members = ours(lambda w, v: jnp.array([w[0], w[1], WEIGHTS @ v[:, 1]]), k)
    for jacobian in (jax.jacrev, jax.jacfwd, sj.jacobian):
        found = jax.jit(jacobian(members))(0.0)
        assert_allclose(found, [POTENTIAL.mean(), np.nan, np.nan])


def test_a_tangent_that_splits_nothing_passes_forwards():
    values = lambda c: eigsh(c * RING, 3, which="SA")[0]
    assert_allclose(*jax.jit(lambda c: jax.jvp(values, (c,), (1.0,)))(1.0), atol=1e-14)


def test_a_cut_warns_or_raises_with_the_remedy():
    total = lambda w, v: w.sum()
    with pytest.warns(DegeneracyWarning, match="k cuts a cluster.*Choose a k"):
        assert np.isnan(jax.grad(ours(total, 2))(0.0))
    for k, loss, message in [(2, total, "k cuts a cluster"), (3, lambda w, v: w[1], "repeated")]:
        with pytest.raises(Exception, match=message):
            jax.block_until_ready(jax.jit(jax.grad(ours(loss, k, "raise")))(0.0))
    assert_allclose(jax.jit(jax.grad(ours(lambda w, v: w[0], 2, "raise")))(0.0), POTENTIAL.mean())


def test_a_cut_just_above_rounding_is_refused_and_a_clear_one_is_not():
    slope = jax.jit(jax.grad(ours(lambda w, v: w.sum(), 2)))
    assert np.isnan(slope(1e-11))
    v = np.linalg.eigh(RING + 1e-4 * np.diag(POTENTIAL))[1][:, :2]
    assert_allclose(slope(1e-4), POTENTIAL @ (v**2).sum(axis=1), rtol=1e-8)


def test_a_tie_in_magnitude_is_a_cut():
    a = np.diag(np.linspace(-1, 1, N))
    assert np.isnan(jax.jit(jax.grad(lambda t: eigsh(a + t * np.eye(N), 1)[0][0]))(0.0))


def test_mask_gives_the_block_rule_even_where_k_cuts():
    pairs = ours(lambda w, v: (w, v), 2, "mask")
    (w, v), (dw, dv) = jax.jit(lambda t: jax.jvp(pairs, (t,), (1.0,)))(0.0)
    assert_allclose(dw, POTENTIAL @ v**2)
    for i in range(2):
        inverse = np.linalg.pinv(w[i] * np.eye(N) - RING, 1e-9, hermitian=True)
        assert_allclose(dv[:, i], inverse @ (POTENTIAL * v[:, i]), atol=1e-9)
