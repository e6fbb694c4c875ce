"""from_scipy, to_scipy and restrict."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse as jsparse
from jax.experimental.sparse import BCOO, BCSR

import simjac as sj
from simjac.sparse import from_scipy, restrict, to_scipy

DENSE = np.array([[1.0, 0, 2], [0, 3, 0], [4, 0, 5]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128, np.int32])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
def test_round_trip(form, dtype):
    for kind in (scipy.sparse.csr_array, scipy.sparse.csr_matrix):
        a = from_scipy(kind(DENSE[:2].astype(dtype)).asformat(form))
        back = to_scipy(a)
        assert isinstance(a, BCOO) and back.format == "csr" and back.dtype == dtype
        np.testing.assert_array_equal(back.toarray(), DENSE[:2])


@pytest.mark.parametrize("rows", [2, 10**9])
def test_from_scipy_sorts_sums_keeps_zeros_and_leaves_its_argument_alone(rows):
    a = scipy.sparse.coo_array(([1.0, 0.0, 2.0, 3.0], ([1, 0, 1, 1], [2, 1, 0, 2])), (rows, 3))
    b = from_scipy(a)
    assert b.indices.tolist() == [[0, 1], [1, 0], [1, 2]] and b.data.tolist() == [0, 2, 4]
    assert a.data.tolist() == [1, 0, 2, 3]


def test_to_scipy_drops_padding_sums_duplicates_and_wraps_as_jax_does():
    indices = np.array([[2, 2], [0, 1], [3, 3], [-1, -1], [1, 3], [1, 0]])
    a = BCOO((np.array([1.0, 2, np.nan, 4, 5, 0]), indices), shape=(3, 3))
    back = to_scipy(a)
    np.testing.assert_array_equal(back.toarray(), [[0, 2, 0], [0, 0, 0], [0, 0, 5]])
    np.testing.assert_array_equal(back.toarray(), a.todense())
    assert back.nnz == 3 and back.data.flags.writeable
    np.testing.assert_array_equal(to_scipy(BCSR.fromdense(DENSE, nse=8)).toarray(), DENSE)


def test_conversion_errors():
    with pytest.raises(TypeError, match="SciPy sparse matrix"):
        from_scipy(DENSE)
    with pytest.raises(TypeError, match="concrete"):
        jax.jit(to_scipy)(BCOO.fromdense(DENSE))
    with pytest.raises(ValueError, match="one matrix"):
        to_scipy(BCOO.fromdense(np.ones((2, 2, 2)), n_batch=1))


def solver(finish):
    @jax.custom_vjp
    def solve(a, b):
        return jnp.linalg.solve(a.todense(), b)

    def backward(saved, x_bar):
        a, x = saved
        b_bar = jnp.linalg.solve(a.todense().T, x_bar)
        return finish(-b_bar, x, a), b_bar

    solve.defvjp(lambda a, b: (solve(a, b), (a, solve(a, b))), backward)
    return lambda a: jnp.sum(solve(a, jnp.arange(3.0)) ** 2)


@pytest.mark.parametrize("kind", [BCOO, BCSR])
@pytest.mark.parametrize("factored", [False, True])
def test_one_call_mends_a_custom_vjp_with_a_dense_backward_pass(kind, factored):
    a = kind.fromdense(DENSE)
    with pytest.raises((TypeError, ValueError)):
        jsparse.grad(solver(lambda u, v, a: jnp.outer(u, v)))(a)
    loss = solver(lambda u, v, a: restrict((u, v) if factored else jnp.outer(u, v), a))
    dense = jax.grad(lambda d: jnp.sum(jnp.linalg.solve(d, jnp.arange(3.0)) ** 2))(DENSE)
    for gradient in (jsparse.grad(loss), jax.grad(loss, allow_int=True), sj.grad(loss)):
        np.testing.assert_allclose(jax.jit(gradient)(a).data, dense[DENSE != 0], rtol=1e-13)


def test_restrict_with_duplicates_padding_several_factors_and_precision():
    a = BCOO((jnp.ones(4, "float32"), np.array([[0, 1], [2, 0], [0, 1], [3, 2]])), shape=(3, 2))
    u, v = np.arange(6.0).reshape(3, 2), np.array([[1.0, 2], [3, 5]])
    for found in (restrict((u, v), a), restrict(u @ v.T, a)):
        assert found.data.tolist() == [5, 14, 5, 0] and found.dtype == np.float32
        np.testing.assert_array_equal(found.indices, a.indices)
    assert restrict((1j * u, 1j * v), a).data.tolist() == [-5, -14, -5, 0]


def test_restrict_keeps_the_format_and_batch_axes():
    full = np.arange(9.0).reshape(3, 3) + 1
    found = restrict(full, scipy.sparse.csc_matrix(DENSE))
    assert type(found) is scipy.sparse.csc_matrix
    np.testing.assert_array_equal(found.toarray(), full * (DENSE != 0))
    stack = np.stack([DENSE, np.eye(3)])
    found = restrict(np.stack([full, -full]), BCOO.fromdense(stack, n_batch=1))
    np.testing.assert_array_equal(found.todense(), np.stack([full, -full]) * (stack != 0))


def test_factors_are_never_multiplied_out():
    n = 10**6
    found = restrict((np.arange(n, dtype=float), np.ones(n)), from_scipy(scipy.sparse.eye_array(n)))
    np.testing.assert_array_equal(found.data, np.arange(n))


@pytest.mark.parametrize("cotangent", [np.ones((3, 2)), (np.ones(3), np.ones(2)), (np.ones(3),)])
def test_restrict_checks_shapes(cotangent):
    with pytest.raises(ValueError, match="shape"):
        restrict(cotangent, BCOO.fromdense(DENSE))
