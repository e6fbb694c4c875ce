"""The factorisation on the host: each method, what it assumes of the libraries, and its caches."""

import gc
import weakref

import jax
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sparse_matrices.matrices import laplacian, refilled, saddle_point, springs

import simjac as sj
from simjac.sparse import _factor, _memory, _structure
from simjac.sparse._factor import factorise
from simjac.sparse._scaling import SingularError, structural_rank


def arrow(n):
    a = sp.eye_array(n, format="lil") * 3
    a[0], a[:, 0] = 0.1, 0.1
    a[0, 0] = n
    return a.tocsr()


SHAPES = {
    "solid": springs(6, 6, 5, width=4),
    "chain": laplacian(200),
    "arrow": arrow(150),
    "pieces": sp.block_diag([springs(3, seed=i) for i in range(40)], format="csr"),
    "indefinite": sp.csr_array(springs(12, 12) - 2 * sp.eye_array(144)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_both_symmetric_methods_against_dense_algebra(shape):
    a, rng = SHAPES[shape], np.random.default_rng(0)
    full, at = a.toarray(), a.tocoo().coords
    inverse, b, change = (
        np.linalg.inv(full),
        rng.normal(size=(len(full), 3)),
        rng.normal(size=a.nnz),
    )
    close = lambda x, y: assert_allclose(x, y, atol=1e-10 * np.abs(y).max())
    for fronts in False, True:
        sj.sparse.clear_caches()
        factor = factorise(a, fronts=fronts)
        assert factor.negative == np.sum(np.linalg.eigvalsh(full) < 0) and not factor.is_singular
        close(factor.logdet, np.linalg.slogdet(full)[1])
        close(factor.solve(b, refine=False), inverse @ b)
        close(factor.solve(b[:, 0], refine=False), inverse @ b[:, 0])
        close(factor.inverse(), inverse[at])
    slope = -inverse @ factor.structure.matrix(change).toarray() @ inverse
    close(factor.inverse([change], [False, False]), slope[at])


def test_random_matrices_are_solved_or_found_singular():
    for seed in range(120):
        rng = np.random.default_rng(seed)
        n = int(rng.integers(1, 60))
        a = sp.random_array((n, n), density=min(1, rng.uniform(1, 6) / n), rng=rng, format="csr")
        a.data = rng.integers(-2, 3, a.nnz) * 1.0 if seed % 3 else rng.normal(size=a.nnz)
        a, b = a + a.T if seed % 2 else a, rng.normal(size=n)
        try:
            factor = factorise(a)
            singular = factor.is_singular
        except SingularError:
            singular = True
        assert singular == (np.linalg.matrix_rank(a.toarray()) < n), seed
        if not singular:
            assert_allclose(a @ factor.solve(b), b, atol=1e-8)
            assert_allclose(a.T @ factor.solve(b, transpose=True), b, atol=1e-8)
            assert_allclose(factor.logdet, np.linalg.slogdet(a.toarray())[1], atol=1e-7)
            if factor.negative is not None:
                assert factor.negative == np.sum(np.linalg.eigvalsh(a.toarray()) < 0)


def test_a_library_that_returns_nonsense_is_passed_over(monkeypatch):
    monkeypatch.setattr(_structure.Supernodal, "solve", lambda self, b, transpose: b)
    a, b = saddle_point(8), np.ones(74)
    assert_allclose(a @ factorise(a).solve(b), b, atol=1e-12)


def test_superlu_never_sees_a_structurally_singular_matrix():
    a = sp.csr_array([[0.0, 1, 1], [1, 0, 0], [1, 0, 0]])
    with pytest.raises(SingularError, match="rank of only 2"):
        factorise(a)
    for seed in range(20):
        a = sp.random_array((30, 30), density=0.08, format="csr", rng=seed)
        assert structural_rank(a) == np.linalg.matrix_rank(a.toarray())


def test_the_structural_rank_of_a_shuffled_chessboard_is_that_of_its_dominoes():
    line = sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(151, 151))
    order = np.random.default_rng(0).permutation(151**2)
    assert structural_rank(sp.kronsum(line, line).tocsr()[order][:, order]) == 151**2 - 1


def test_one_analysis_serves_all_values_and_one_factor_the_adjoint(monkeypatch):
    made = []
    for module, name in (_factor, "Factor"), (_structure, "Structure"):
        kind = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, kind=kind: made.append(kind) or kind(*a))
    sj.sparse.clear_caches()
    a, b = sj.sparse.from_scipy(springs(5, 5)), np.ones(25)
    f = jax.jit(jax.grad(lambda data: sj.sparse.solve(refilled(a, data), b).sum()))
    for scale in 1, 2, 3:
        f(scale * a.data).block_until_ready()
    sj.sparse.solve(a, 2 * b)
    assert [kind.__name__ for kind in made] == ["Structure"] + 3 * ["Factor"]


def test_a_matrix_changed_in_place_is_factorised_again():
    a = laplacian(1000)
    before = factorise(a).logdet
    a.data[3] += 1
    assert factorise(a).logdet > before + 1


def test_old_factors_and_patterns_are_freed_without_the_collector():
    gc.disable()
    try:
        first = factorise(laplacian(5))
        watched = [weakref.ref(first), weakref.ref(first.structure)]
        del first
        for n in range(6, 23):
            factorise(laplacian(n))
        assert [ref() for ref in watched] == [None, None]
    finally:
        gc.enable()
    cache = _memory.Recent(budget=1000)
    for i in range(5):
        cache.get(i, [], lambda: np.zeros(1000))
    assert len(cache) == 2


def test_a_factor_too_large_for_memory_is_refused_before_it_is_made(monkeypatch):
    assert 2**20 < _memory.free_memory() < 2**50
    monkeypatch.setattr(_memory, "free_memory", lambda: 2**24)
    links = sp.random_array((6000, 6000), density=8e-4, rng=0)
    a = links + links.T + 99 * sp.eye_array(6000)
    for function in sj.sparse.selected_inverse, lambda a: sj.sparse.solve(a, np.ones(6000)):
        with pytest.raises(sj.TooLargeError, match="too large for memory: it needs"):
            function(a)
