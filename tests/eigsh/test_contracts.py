"""What eigsh assumes of SciPy and of the sparse factor."""

import numpy as np
import pytest
import scipy.sparse as sp
from eigsh.problems import banded, chain, product, ring, ring_values
from scipy.sparse.linalg import ArpackNoConvergence, eigsh

from simjac.linalg._eigsh.inverses import CHEAP_FLOPS, Hermitian, estimated_flops


@pytest.mark.parametrize("is_complex", [False, True])
def test_the_factor_solves_and_its_pivots_count_eigenvalues(is_complex):
    a = banded(80, 0, is_complex)
    for shift in (-9, -1, 0.1, 2, 9):
        shifted = a - shift * np.eye(80)
        factor = Hermitian(sp.csr_array(shifted))
        assert factor.negative == np.sum(np.linalg.eigvalsh(a) < shift)
        np.testing.assert_allclose(factor.solve(shifted), np.eye(80), atol=1e-9)


def test_the_factor_pivots_round_zeros_and_reports_singularity():
    assert Hermitian(sp.csr_array([[0.0, 1], [1, 0]])).negative == 1
    with pytest.raises(ValueError, match="pivot of zero"):
        Hermitian(sp.csr_array(np.ones((2, 2))))


def test_arpack_raises_when_it_runs_out_of_restarts():
    with pytest.raises(ArpackNoConvergence):
        eigsh(chain(500), 3, maxiter=1)


def test_the_wavefront_tells_a_surface_from_a_solid():
    flops = lambda side, dimensions: estimated_flops(
        product(ring(side), ring_values(side), dimensions)[0]
    )
    assert flops(200, 2) < CHEAP_FLOPS < flops(34, 3)
