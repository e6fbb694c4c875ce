"""What eigsh assumes of SciPy."""

import numpy as np
import pytest
import scipy.sparse as sp
from eigsh.problems import banded, chain, product, ring, ring_values
from scipy.sparse.linalg import ArpackNoConvergence, eigsh

from simjac.linalg._eigsh.factor import CHEAP_FLOPS, Factor, estimated_flops, structural_rank


@pytest.mark.parametrize("is_complex", [False, True])
def test_symmetric_superlu_solves_and_its_pivots_count_eigenvalues(is_complex):
    a = banded(80, 0, is_complex)
    for shift in (-9, -1, 0.1, 2, 9):
        shifted = a - shift * np.eye(80)
        factor = Factor(sp.csr_array(shifted))
        assert np.sum(factor.pivots < 0) == np.sum(np.linalg.eigvalsh(a) < shift)
        np.testing.assert_allclose(factor.solve(shifted), np.eye(80), atol=1e-9)


def test_superlu_reports_row_swaps_and_singularity():
    assert Factor(sp.csr_array([[0.0, 1], [1, 0]])).pivots is None
    with pytest.raises(ZeroDivisionError):
        Factor(sp.csr_array(np.ones((2, 2))))


def test_the_structural_rank_is_the_rank_with_random_entries():
    for seed in range(20):
        a = sp.random_array((30, 30), density=0.08, format="csr", rng=seed)
        assert structural_rank(a) == np.linalg.matrix_rank(a.toarray())


def test_the_structural_rank_of_a_shuffled_chessboard_is_that_of_its_dominoes():
    line = sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(151, 151))
    order = np.random.default_rng(0).permutation(151**2)
    assert structural_rank(sp.kronsum(line, line).tocsr()[order][:, order]) == 151**2 - 1


def test_arpack_raises_when_it_runs_out_of_restarts():
    with pytest.raises(ArpackNoConvergence):
        eigsh(chain(500), 3, maxiter=1)


def test_the_wavefront_tells_a_surface_from_a_solid():
    flops = lambda side, dimensions: estimated_flops(
        product(ring(side), ring_values(side), dimensions)[0]
    )
    assert flops(200, 2) < CHEAP_FLOPS < flops(34, 3)
