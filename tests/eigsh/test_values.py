"""What eigsh selects, and the hazards of bare ARPACK, against closed forms and LAPACK."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
import scipy.sparse.linalg
from eigsh.problems import (
    KINDS,
    assert_pairs,
    banded,
    chain,
    chain_values,
    expected,
    mass,
    product,
    ring,
    ring_values,
)
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose, assert_array_equal

import simjac as sj
from simjac.linalg import eigsh
from simjac.linalg._eigsh import strategy
from simjac.linalg._eigsh.pencil import EPS, Pencil
from simjac.sparse import Operator, from_scipy

N = 60
WHICH = ["LM", "SM", "LA", "SA", "BE"]
CUBE = product(sp.csr_array([[1.0, -1], [-1, 1]]), np.array([0.0, 2]), 6)


@pytest.mark.filterwarnings("ignore:With sigma")
@pytest.mark.parametrize("which", WHICH)
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("n", [N, 7])
def test_every_selection(which, is_complex, n):
    a = banded(n, 0, is_complex)
    for m in (None, mass(n, 1, is_complex)):
        for sigma in (None, 0.3, -9.0, np.sort(expected(a, m, 2, None, "LA")).mean()):
            found = eigsh(a, 5, m, sigma, which)
            assert_pairs(a, m, found, expected(a, m, 5, sigma, which))


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_kind_of_matrix_under_jit(kind):
    a, m = banded(N, 0), mass(N, 1)
    given = kind(a), kind(m)
    found = jax.jit(lambda: eigsh(given[0], 5, given[1], which="SA"))()
    assert_pairs(a, m, found, expected(a, m, 5, None, "SA"))


@pytest.mark.parametrize("sigma, which", [(None, "SM"), (0.3, "LM"), (None, "BE")])
def test_a_complex_operator(sigma, which):
    a = banded(30, 0, is_complex=True)
    found = eigsh(KINDS["operator"](a), 2, sigma=sigma, which=which)
    assert_pairs(a, None, found, expected(a, None, 2, sigma, which))


def test_operators_without_params_in_concurrent_programs():
    laplacian = Operator(lambda _, x: 2 * x - jnp.roll(x, 1) - jnp.roll(x, -1), None, (N, N))
    lowest = jax.jit(lambda c: eigsh(c * laplacian, 3, which="SA")[0])
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda c: np.asarray(lowest(c)), [1.0, 2.0, 3.0]))
    assert_allclose(found, np.outer([1, 2, 3], ring_values(N)[:3]), atol=1e-13)
    assert_allclose(jax.jit(lambda: eigsh(laplacian, 1)[0])(), [4])


def test_batches_and_a_traced_shift():
    stack = np.stack([banded(N, seed) for seed in range(2)])
    truth = np.linalg.eigvalsh(stack)
    for a in (stack, BCOO.fromdense(stack, n_batch=1), BCSR.fromdense(stack, n_batch=1)):
        assert_allclose(eigsh(a, 5, 2 * np.eye(N), which="SA")[0], truth[:, :5] / 2)
    nearest = lambda a, sigma: eigsh(a, 1, sigma=sigma)[0][0]
    nested = jax.vmap(jax.vmap(nearest, (None, 0)))
    assert_allclose(jax.jit(nested)(stack, truth[:, 20:23] + 1e-6), truth[:, 20:23])


@pytest.mark.parametrize("is_complex", [False, True])
def test_vectors_are_those_of_eigh_clusters_included(is_complex):
    phase = np.exp(1j * np.arange(N)) if is_complex else np.ones(N)
    a = phase[:, None] * ring(N).toarray() * phase.conj()
    assert_allclose(eigsh(a, 5, which="SA")[1], sj.linalg.eigh(a)[1][:, :5], atol=1e-9)


def test_results_repeat_exactly_and_do_not_depend_on_the_start():
    w, v = eigsh(CUBE[0], 7, which="SA")
    assert_array_equal(eigsh(CUBE[0], 7, which="SA")[1], v)
    for v0 in (np.ones(64), np.random.default_rng(0).normal(size=64)):  # an eigenvector; any other
        assert_allclose(eigsh(CUBE[0], 7, which="SA", v0=v0)[1], v, atol=1e-9)


@pytest.mark.parametrize("kind", ["scipy", "operator"])
@pytest.mark.parametrize(
    "a, values, k, tol",
    [
        (ring(40) + sp.eye_array(40), ring_values(40) + 1, 3, 1e-8),
        (*CUBE, 7, 0),
        (*CUBE, 10, 0),
        (sp.diags_array(np.arange(100.0)), np.arange(100.0), 3, 0),
    ],
    ids=["ring", "cube", "cube cut", "zero"],
)
def test_no_repeated_or_zero_eigenvalue_is_dropped(kind, a, values, k, tol):
    for which in ("SA", "SM"):
        found = eigsh(KINDS[kind](a.toarray()), k, which=which, tol=tol)
        assert_pairs(a, None, found, values[:k], 1e-10)
    assert_pairs(a, None, eigsh(KINDS[kind](a.toarray()), k, tol=tol), values[-k:], 1e-10)


def test_the_modes_of_lj38():
    i, j = np.triu_indices(38, 1)

    def energy(x):
        x = x.reshape(38, 3)
        inverse = jnp.sum((x[i] - x[j]) ** 2, axis=1) ** -3
        return 4 * jnp.sum(inverse**2 - inverse)

    sites = np.indices((5, 5, 5)).reshape(3, -1).T - 2
    x = 0.785 * sites[(sites.sum(axis=1) % 2 == 1) & ((sites**2).sum(axis=1) <= 5)].ravel()
    x = scipy.optimize.minimize(jax.jit(jax.value_and_grad(energy)), x, jac=True).x
    assert_allclose(energy(x), -173.928427, atol=1e-6)
    hessian = sj.hessian(energy, sparse=True)(x)
    truth = np.linalg.eigvalsh(jax.jit(jax.hessian(energy))(x))[:20]
    assert_allclose(eigsh(hessian, 20, which="SA", tol=1e-8)[0], truth, atol=1e-9)


def test_complex_clusters_are_sorted_and_orthonormal():
    phase = sp.diags_array(np.exp(1j * np.arange(64)))
    a = phase @ CUBE[0] @ phase.conj()
    assert_pairs(a, None, eigsh(a, 7, which="SA"), CUBE[1][:7])
    assert_pairs(a, None, eigsh(a, 7), CUBE[1][-7:])


@pytest.mark.parametrize("which", ["SM", "SA"])
def test_a_shift_with_smallest_warns_that_it_selects_the_largest(which):
    with pytest.warns(UserWarning, match="largest"):
        w, _ = eigsh(chain(N), 5, sigma=0, which=which)
    assert_allclose(w, chain_values(N)[-5:])


@pytest.mark.parametrize("is_complex", [False, True])
def test_k_up_to_n(is_complex):
    a = banded(30, 0, is_complex)
    for k in (29, 30):
        assert_pairs(a, None, eigsh(sp.csr_array(a), k, which="SA"), np.linalg.eigvalsh(a)[:k])


@pytest.fixture
def arpack_runs(monkeypatch):
    runs, arpack = [], scipy.sparse.linalg.eigsh
    spy = lambda *args, **options: runs.append(options) or arpack(*args, **options)
    monkeypatch.setattr(scipy.sparse.linalg, "eigsh", spy)
    return runs


@pytest.mark.parametrize("which", ["SA", "SM"])
def test_the_lowest_modes_of_a_singular_mesh_come_by_shift_invert(which, arpack_runs):
    a, values = product(ring(40), ring_values(40), 2)
    assert_pairs(a, None, eigsh(a, 9, which=which), values[:9])
    assert arpack_runs and all("OPinv" in options for options in arpack_runs)


def test_a_graph_whose_factors_would_be_dense_is_not_factorised(arpack_runs):
    a, values = product(sp.csr_array([[1.0, -1], [-1, 1]]), np.array([0.0, 2]), 14)
    assert_pairs(a, None, eigsh(a, 15, which="SA"), values[:15])
    assert arpack_runs and not any("OPinv" in options for options in arpack_runs)


@pytest.fixture
def dear_factors(monkeypatch):
    monkeypatch.setattr(strategy, "_worth_of_factor", lambda pencil: 500)


@pytest.mark.parametrize("which, k", [("SA", 7), ("SA", 12), ("LA", 12)])
def test_blocks_find_every_copy_and_see_a_cut(which, k, dear_factors, arpack_runs):
    """Each end of the spectrum has 1, 6 and 12 equal values."""
    a, values = product(ring(10), ring_values(10), 3)
    a, values = a @ a @ a + 100 * a, values**3 + 100 * values  # with 63 entries in a row
    root = sp.diags_array(np.random.default_rng(0).uniform(0.1, 10, 1000))
    a, m = root @ a @ root, root @ root
    found = strategy.select(Pencil(a.tocsr(), m.tocsr(), EPS), k, None, which, 0, None, None)
    assert_pairs(a, m, found.pairs[:2], values[:k] if which == "SA" else values[-k:], 1e-13)
    assert found.cut.sum() == k - 7
    assert not arpack_runs


@pytest.mark.parametrize("sign, which", [(1, "SA"), (-1, "LA")])
def test_penalties_do_not_blur_a_matrix_whose_factor_is_dear(sign, which, dear_factors):
    a = np.random.default_rng(0).normal(size=(200, 200))
    pinned = a @ a.T + np.diag([1e30] + [0] * 199)
    w = eigsh(sp.csr_array(sign * pinned), 4, which=which)[0]
    assert_allclose(np.sort(sign * w), np.linalg.eigvalsh(pinned[1:, 1:])[:4], rtol=1e-8)


def losing_the_second(monkeypatch, runs):
    """Makes the first `runs` of ARPACK blind to the second of the unit vectors."""
    arpack, left = scipy.sparse.linalg.eigsh, iter(range(runs))

    def lossy(*args, k, **options):
        w, v = arpack(*args, k=k + 1, **options)
        kept = np.abs(v[1]) < 0.5 if next(left, None) is not None else slice(None)
        return w[kept], v[:, kept]

    monkeypatch.setattr(scipy.sparse.linalg, "eigsh", lossy)


@pytest.mark.parametrize("kind", ["scipy", "operator"])
def test_a_lost_eigenvalue_is_found_again(kind, monkeypatch):
    losing_the_second(monkeypatch, 1)
    assert_allclose(eigsh(KINDS[kind](np.diag(np.arange(1.0, 101))), 3, which="SA")[0], [1, 2, 3])


def test_an_eigenvalue_that_stays_lost_is_an_error(monkeypatch):
    losing_the_second(monkeypatch, 1000)
    with pytest.raises(RuntimeError, match="missed 1 eigenvalue"):
        eigsh(sp.diags_array(np.arange(1.0, 101)), 3, sigma=0)


@pytest.mark.parametrize("which", WHICH)
def test_huge_clusters(which):
    n = 3000
    for diagonal in (np.zeros(n), np.ones(n), np.arange(n) % 3 * 1.0):
        a = sp.diags_array(diagonal)
        low = {"S": 4, "L": 0, "B": 2}[which[0]]
        truth = [diagonal.min()] * low + [diagonal.max()] * (4 - low)
        assert_pairs(a, None, eigsh(a, 4, which=which), truth)


@pytest.mark.parametrize("scale, offset", [(1e-30, 0), (1e25, 0), (1, 1000), (1, -1000), (-1, 0)])
def test_any_scale_and_offset(scale, offset):
    n, m = 3000, 2 * sp.eye_array(3000) + 1e-300 * chain(3000)
    a = scale * chain(n) + offset * sp.eye_array(n)
    values = np.sort(scale * chain_values(n) + offset)
    assert_pairs(a, None, eigsh(a, 4, which="SA"), values[:4], 1e-13)
    assert_pairs(a, m, eigsh(a, 4, m, which="LA"), values[-4:] / 2, 1e-13)


def test_stiff_problems_keep_their_small_eigenvalues():
    beam = chain(1000) @ chain(1000)
    assert_allclose(eigsh(beam, 4, which="SA")[0], chain_values(1000)[:4] ** 2, rtol=1e-6)
    pinned = chain(1002) + sp.diags_array([1e30] + [0] * 1000 + [1e30])
    assert_allclose(eigsh(pinned, 4, which="SA")[0], chain_values(1000)[:4], rtol=1e-10)


def test_dtypes():
    with warnings.catch_warnings(action="error"):
        for given, kept in [("f4", "f4"), ("c8", "c8"), ("i4", "f8"), ("f2", "f4")]:
            w, v = eigsh(chain(N).toarray().astype(given), 2, sigma=0)
            assert v.dtype == kept and w.dtype == np.finfo(kept).dtype
            assert_allclose(w, chain_values(N)[:2], rtol=1e-6)


def test_duplicates_padding_and_unsorted_entries():
    a = from_scipy(chain(N))
    data = jnp.concatenate([a.data / 4, jnp.array([np.nan]), 3 * a.data[::-1] / 4])
    indices = jnp.concatenate([a.indices, jnp.array([[N, N]]), a.indices[::-1]])
    lowest = lambda data: eigsh(BCOO((data, indices), shape=a.shape), 1, which="SA")[0][0]
    value, gradient = jax.jit(jax.value_and_grad(lowest))(data)
    mode = np.sin(np.arange(1, N + 1) * np.pi / (N + 1)) * np.sqrt(2 / (N + 1))
    assert_allclose(value, chain_values(N)[0])
    assert_allclose(gradient, np.append(mode, 0)[np.asarray(indices)].prod(axis=1))


@pytest.mark.parametrize(("sigma", "wanted"), [(-1.0, slice(2)), (1.0, slice(-2, None))])
def test_a_shift_far_from_the_spectrum_costs_no_digits(sigma, wanted):
    w, _ = eigsh(1e-19 * chain(60), 2, sigma=sigma)
    np.testing.assert_allclose(w, 1e-19 * chain_values(60)[wanted], rtol=1e-10)
