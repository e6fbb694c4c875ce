"""A semi-definite M, against closed forms and against eliminating the massless unknowns by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from eigsh.problems import KINDS, assert_pairs, banded, chain, expected, ring
from numpy.testing import assert_allclose

from simjac.linalg import eigsh
from simjac.sparse import Operator


def beads(count):
    """A chain with a mass on every other node, and its finite eigenvalues."""
    values = 1 - np.cos(np.arange(1, count + 1) * np.pi / (count + 1))
    return chain(2 * count + 1).toarray(), np.diag(np.arange(2.0 * count + 1) % 2), values


def condensed(a, m):
    """A and M on the odd unknowns, which alone have a mass."""
    eliminated = a[1::2, ::2] @ np.linalg.solve(a[::2, ::2], a[::2, 1::2])
    return a[1::2, 1::2] - eliminated, m[1::2, 1::2]


def turned(*matrices):
    """In a basis where no unknown is massless by itself."""
    q = np.linalg.qr(np.random.default_rng(0).normal(size=matrices[0].shape))[0]
    return [q @ x @ q.T for x in matrices]


@pytest.mark.parametrize("kind", ["scipy", "dense", "operator"])
@pytest.mark.parametrize("count, k", [(30, 3), (20, 3), (12, 11), (12, 12)])
def test_lumped_masses_up_to_their_rank(kind, count, k):
    a, m, values = beads(count)
    assert_pairs(a, m, eigsh(KINDS[kind](a), k, KINDS[kind](m), sigma=0.0), values[:k], 1e-9)


@pytest.mark.parametrize("count, k", [(24, 2), (5, 5)])
def test_an_operator_too_large_to_store(monkeypatch, count, k):
    a, m, values = beads(count)
    a = a + 3 * m
    pairs = lambda t: eigsh(a, k, KINDS["operator"](m + t * m * np.arange(len(m))), sigma=0.0)
    difference = (pairs(1e-8)[1] - pairs(-1e-8)[1]) / 2e-8
    monkeypatch.setattr("simjac.linalg._eigsh.massless._MOST_COLUMNS", 0)
    found, (_, slope) = jax.jvp(pairs, (0.0,), (1.0,))
    assert_pairs(a, m, found, values[:k] + 3, 1e-9)
    assert_allclose(slope, difference, rtol=1e-4, atol=1e-4)


def test_rounding_in_an_operator_is_no_negative_mass():
    a, m, values = beads(20)
    noisy = Operator(lambda m, x: jnp.fft.ifft(jnp.fft.fft(m @ x)).real, m, m.shape)
    assert_pairs(a, m, eigsh(a, 3, noisy, sigma=0.0), values[:3])


@pytest.mark.filterwarnings("ignore:With sigma")
@pytest.mark.parametrize("which", ["LM", "LA", "SA", "BE", "SM"])
@pytest.mark.parametrize("is_complex, sigma", [(False, 0.3), (True, 0.3), (False, -1e3)])
def test_every_selection_counts_finite_eigenvalues_only(which, is_complex, sigma):
    a, m = banded(81, 0, is_complex), beads(40)[1]
    values = expected(*condensed(a, m), 4, sigma, which)
    a, m = turned(a, m)
    assert_pairs(a, m, eigsh(a, 4, m, sigma, which), values, 1e-9)


@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-11), (np.float32, 1e-5)])
def test_a_narrow_spectrum_does_not_let_the_massless_part_grow(dtype, tolerance):
    a, m, values = beads(60)
    a, m = turned(a + 30 * m, m)
    found = eigsh(a.astype(dtype), 4, m.astype(dtype), sigma=0.0)
    assert_pairs(a, m, found, values[:4] + 30, tolerance)


def test_a_mass_that_only_rounding_gives_counts_as_none():
    a, m = chain(8).toarray(), np.diag([1.0] * 7 + [1e-7])
    values = scipy.linalg.eigvalsh(a, m)[:3]
    a, m = turned(a, m)
    assert_pairs(a, m, eigsh(np.float32(a), 3, np.float32(m), sigma=0.0), values, 1e-6)


@pytest.mark.parametrize("constraints, k", [(5, 4), (44, 6)])
def test_lagrange_multipliers(constraints, k):
    stiffness, c = chain(50).toarray(), np.random.default_rng(0).normal(size=(constraints, 50))
    a = np.block([[stiffness, c.T], [c, np.zeros((constraints, constraints))]])
    m, free = np.diag(1.0 * (np.arange(len(a)) < 50)), scipy.linalg.null_space(c)
    values = np.linalg.eigvalsh(free.T @ stiffness @ free)
    assert_pairs(a, m, eigsh(a, k, m, sigma=0.0), values[:k])
    with pytest.raises(ValueError, match=f"only {50 - constraints} eigenvalues are finite"):
        eigsh(a, 51 - constraints, m, sigma=0.0)


@pytest.mark.parametrize(
    "kind, count, k, is_turned",
    [
        ("bcoo", 30, 3, False),
        ("dense", 30, 3, True),
        ("dense", 6, 6, True),
        ("operator", 6, 5, False),
    ],
)
def test_two_orders_of_derivatives_against_differences(kind, count, k, is_turned):
    a, m, _ = beads(count)
    n = len(a)
    parts = [a + 3 * m, banded(n, 1) / 20, m, m * np.linspace(0, 1, n)]
    a, da, m, dm = turned(*parts) if is_turned else parts
    weights = np.random.default_rng(0).normal(size=(n, k))
    make = {"bcoo": lambda x: KINDS["bcoo"](x, nse=5 * n), "dense": jnp.asarray}.get(kind)
    make = make or KINDS[kind]

    def loss(t):
        w, v = eigsh(make(a + t * da), k, make(m + t * dm), sigma=0.0)
        return jnp.sum(jnp.sin(w)) + jnp.sum(weights * v**2)

    orders = jax.jit(lambda t: jax.jvp(jax.value_and_grad(loss), (t,), (1.0,)))
    (_, slope), (forward, curvature) = orders(0.1)
    differences = np.subtract(orders(0.1 + 1e-5)[0], orders(0.1 - 1e-5)[0]) / 2e-5
    assert_allclose([slope, forward, curvature], differences[[0, 0, 1]], rtol=1e-5)


@pytest.mark.parametrize("count", [8, 30])
def test_repeated_eigenvalues_and_a_cut_through_them(count):
    a, m = ring(2 * count).toarray(), np.diag(np.arange(2.0 * count) % 2)
    values = 1 - np.cos(2 * np.pi * np.array([0, 1, 1, 2, 2]) / count)
    assert_pairs(a, m, eigsh(a, 5, m, sigma=-0.01), values)
    # Scaling M by t scales every vector by t^(-1/2), wherever the cluster is cut.
    size = lambda t, mode: jnp.sum(eigsh(a, 2, t * m, -0.01, degenerate=mode)[1] ** 2)
    assert_allclose(jax.grad(size)(1.0, "mask"), -size(1.0, "mask"))
    assert np.isnan(jax.jit(jax.grad(size), static_argnums=1)(1.0, "nan"))


def test_what_cannot_work_is_refused():
    a, m, _ = beads(15)
    loose = [scipy.linalg.block_diag(x, 0) for x in (a, m)]
    for a_loose, m_loose in (loose, turned(*loose)):
        with pytest.raises(ValueError, match="neither mass nor stiffness"):
            eigsh(a_loose, 2, m_loose, sigma=0.3)
    with pytest.raises(ValueError, match="is an eigenvalue"):
        eigsh(a, 2, m, sigma=1.0)
    m[0, 1] = m[1, 0] = 0.1
    for wrong in (m, 0 * m):
        with pytest.raises(ValueError, match="zero, or has a negative eigenvalue"):
            eigsh(a, 2, wrong, sigma=0.0)
    with pytest.raises(ValueError, match="next to sigma"):
        eigsh(chain(4001), 2, sp.diags_array(np.arange(4001.0) % 2), sigma=0.0, which="BE")


def test_a_shift_far_from_the_spectrum_is_refused():
    a, m, _ = beads(30)
    with pytest.raises(ValueError, match="so far from the eigenvalues"):
        eigsh(1e-12 * a, 2, m, sigma=-1.0)
