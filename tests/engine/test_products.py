"""Matrix products keep the sparsity of their factors. Values come from JAX's dense Jacobians."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, check_exact_pattern, check_hessian, summed
from jax.experimental import sparse

import simjac as sj

RNG = np.random.default_rng(5)
N = 40
BAND = np.triu(np.tril(RNG.normal(size=(N, N)), 1), -1)
# A repeated entry, padding in one coordinate and in both, and an index from the end.
UNTIDY = np.array([[0, 1], [0, 1], [3, N], [N, N], [-1, 2], [5, 7]])


def sparse_products(u):
    coo, csr = BAND_COO, BAND_CSR
    untidy = sparse.BCOO((jnp.sin(u[:6]), UNTIDY), shape=(N, N))
    columns = jnp.stack([u, u**2], 1)
    return jnp.concatenate([
        jnp.ravel(y) for y in (
            coo @ u**3, u @ coo, coo.T @ jnp.tanh(coo @ u), coo @ columns, columns.T @ coo,
            csr @ u**2, csr @ columns, untidy @ u, untidy.T @ u, STACK @ u,
            jax.vmap(lambda a, v: a @ v)(STACK, columns.T), jax.vmap(lambda v: csr @ v)(columns.T),
            jax.vmap(lambda a: a @ u)(STACKED_CSR), ROW @ u, BY_ROWS @ u, u @ BY_ROWS,
            sparse.bcoo_dot_general(BLOCKS, u, dimension_numbers=(([0], [0]), ([], []))),
        )
    ])  # fmt: skip


BAND_COO, BAND_CSR = sparse.BCOO.fromdense(BAND), sparse.BCSR.fromdense(BAND, nse=3 * N + 5)
STACK = sparse.BCOO.fromdense(np.stack([BAND, np.triu(BAND)]), n_batch=1)
STACKED_CSR = sparse.BCSR.fromdense(np.stack([BAND, np.triu(BAND)]), n_batch=1)
ROW, BY_ROWS = sparse.BCOO.fromdense(BAND[4]), sparse.BCOO.fromdense(BAND, n_batch=1)
BLOCKS = sparse.BCOO.fromdense(np.outer(BAND[4], [1.0, 2]), n_dense=1)


def test_products_with_sparse_arrays_of_every_layout():
    check_exact_pattern(sparse_products, jnp.asarray(RNG.normal(size=N)))


@pytest.mark.parametrize("matrix", [BAND_COO, BAND_CSR], ids=["coo", "csr"])
def test_a_sparse_argument_has_a_traced_pattern_and_a_gradient(matrix):
    f, u = lambda u, a: a @ u**2, jnp.asarray(RNG.normal(size=N))
    found = jax.jit(sj.jacobian(f, sparse=True))(u, matrix)
    assert found.nse == matrix.nse
    assert_close(summed(found), 2 * BAND * u)
    by_matrix = sj.grad(lambda a: u @ f(u, a))(matrix)
    assert_close(by_matrix.todense(), np.outer(u, u**2) * (BAND != 0))


@pytest.mark.parametrize(
    "f",
    [
        lambda u: BAND.T @ jnp.diag(1 + (BAND @ u) ** 2) @ BAND @ u,
        lambda u: (jnp.diag(u) + jnp.diag(jnp.sin(u[1:]), 1)) @ u,
        lambda u: jnp.zeros((N, N)).at[np.nonzero(BAND)].add(jnp.tile(u, 3)[2:]) @ u,
        lambda u: jax.vmap(lambda v: v @ (BAND * v) @ jnp.diag(v))(jnp.stack([u, u[::-1] ** 2])),
        lambda u: jnp.outer(u[:2], u) @ jnp.where(BAND != 0, u, 0),
    ],
)
def test_zeros_of_a_computed_factor_are_structure(f):
    check_exact_pattern(f, jnp.asarray(RNG.normal(size=N)))


def test_a_product_of_two_sparse_arrays():
    diagonal = lambda u: sparse.BCOO((u, np.argwhere(np.eye(N)).astype("i4")), shape=(N, N))
    check_exact_pattern(lambda u: (BAND_COO @ diagonal(jnp.exp(u))) @ u, RNG.normal(size=N))


def test_scores_of_minus_infinity_are_structure():
    attention = lambda u: jax.nn.softmax(jnp.where(BAND != 0, jnp.outer(u, u), -jnp.inf)) @ u
    check_exact_pattern(attention, jnp.asarray(RNG.normal(size=N)))


def test_a_softmax_with_no_score_is_still_nan():
    mask, u = (BAND != 0) & (np.arange(N) != 3)[:, None], jnp.asarray(RNG.normal(size=N))
    attention = lambda u: jax.nn.softmax(jnp.where(mask, jnp.outer(u, u), -jnp.inf)) @ u
    value, _ = sj.value_and_jacobian(attention, sparse=True)(u)
    assert np.flatnonzero(np.isnan(value)).tolist() == [3]


def test_a_product_of_two_unknown_matrices():
    q = jnp.asarray(RNG.normal(size=(20, 18)))
    check_exact_pattern(lambda q: (q.T @ jnp.sin(q))[np.triu_indices(18)], q)
    weights = RNG.normal(size=(18, 18))
    lagrangian = lambda q: jnp.vdot(weights, q.T @ q)
    check_hessian(lagrangian, q)
    assert sj.explain(lagrangian, q, derivative="hessian").nnz == 20 * 18 * 18
