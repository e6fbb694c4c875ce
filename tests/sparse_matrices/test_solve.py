"""solve, logdet and selected_inverse against dense algebra and JAX's derivatives of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose
from sparse_matrices.matrices import dense, laplacian, refilled, saddle_point, scrambled, springs

import simjac as sj
from simjac.sparse import logdet, selected_inverse, solve

GRID = springs(7, 7)
KINDS = {
    "definite": GRID,
    "indefinite": GRID - 4 * sp.eye_array(49),
    "unsymmetric": GRID + 9 * sp.eye_array(49, k=3),
    "saddle point": saddle_point(),
    "permuted": GRID[np.random.default_rng(0).permutation(49)],
    "complex": GRID + 3j * sp.eye_array(49, k=1),
}
A = scrambled(GRID, padding=7.0)
B = jnp.asarray(np.random.default_rng(0).normal(size=(49, 2)))


@pytest.mark.parametrize("kind", KINDS)
def test_solve_finds_out_what_the_matrix_is(kind):
    a = KINDS[kind]
    b = np.random.default_rng(0).normal(size=(a.shape[0], 2))
    x = solve(scrambled(a, a.dtype), b)
    assert_allclose(x, np.linalg.solve(a.toarray(), b), atol=1e-12)


def test_formats_and_precisions_are_kept():
    exact = np.linalg.inv(GRID.toarray())
    single = BCSR.from_scipy_sparse(GRID.astype(np.float32))
    x, value, inverse = jax.jit(lambda a, b: (solve(a, b), logdet(a), selected_inverse(a)))(
        single, B[:, 0].astype(np.float32)
    )
    assert x.dtype == value.dtype == inverse.dtype == np.float32 and isinstance(inverse, BCSR)
    assert_allclose(x, exact @ B[:, 0], atol=1e-6)
    assert_allclose(value, -np.linalg.slogdet(exact)[1], rtol=1e-6)
    on_pattern = exact * (GRID.toarray() != 0)
    assert_allclose(inverse.todense(), on_pattern, atol=1e-7)
    assert_allclose(dense(selected_inverse(scrambled(GRID))), on_pattern, atol=1e-15)
    assert_allclose(selected_inverse(GRID).toarray(), on_pattern, atol=1e-15)
    assert_allclose(solve(GRID, 1j * B), 1j * exact @ B, atol=1e-14)
    assert_allclose(logdet(laplacian(9).astype(int)), np.log(10))


def test_hermitian_matrices():
    a = GRID + 0.3j * (sp.eye_array(49, k=1) - sp.eye_array(49, k=-1))
    assert_allclose(logdet(a), np.linalg.slogdet(a.toarray())[1])
    expected = np.linalg.inv(a.toarray()) * (a.toarray() != 0)
    assert_allclose(selected_inverse(a).toarray(), expected, atol=1e-15)


def sparse_loss(a, b):
    inverse = dense(selected_inverse(a))
    return jnp.sum(jnp.sin(solve(a, b))) + logdet(a) + jnp.sum(inverse * jnp.outer(*B.T))


def dense_loss(a, b):
    matrix = dense(a)
    inverse = jnp.linalg.inv(matrix)
    selected = inverse * (GRID.toarray() != 0)
    total = jnp.sum(jnp.sin(inverse @ b)) + jnp.linalg.slogdet(matrix)[1]
    return total + jnp.sum(selected * jnp.outer(*B.T))


def along(loss):
    """A function of three numbers, which move the entries unsymmetrically and b too."""
    moves = np.random.default_rng(2).normal(size=(3, A.nse))
    return lambda t: loss(refilled(A, A.data + t @ moves), B * (1 + t[0]))


def test_the_gradient_lies_on_the_pattern():
    by_data = lambda loss: jax.grad(lambda d, i, b: loss(BCOO((d, i), shape=A.shape), b), (0, 2))
    expected = jax.jit(by_data(dense_loss))(A.data, A.indices, B)
    found = jax.jit(by_data(sparse_loss))(scrambled(GRID).data, A.indices, B)
    for x, y in zip(found, expected):
        assert_allclose(x, y, atol=1e-13)
    assert_allclose(sj.grad(sparse_loss)(A, B).data, expected[0], atol=1e-13)


def test_higher_derivatives_in_any_direction():
    t = jnp.zeros(3)
    third = lambda f: jax.jit(jax.jacrev(lambda t: (jax.hessian(f)(t),) * 2, has_aux=True))(t)
    expected = third(along(dense_loss))
    for x, y in zip(third(along(sparse_loss)), expected):
        assert_allclose(x, y, atol=1e-10)
    assert_allclose(sj.hessian(along(sparse_loss))(t), expected[1], atol=1e-11)


def test_single_entries_may_be_moved_for_finite_differences():
    t = jnp.full(3, 1e-4)
    assert_allclose(along(sparse_loss)(t), along(dense_loss)(t), rtol=1e-14)


def test_batches_of_values_patterns_and_sides():
    matrices = np.stack([GRID.toarray(), laplacian(49).toarray()])
    batch = BCOO.fromdense(matrices, n_batch=1)
    sides = jnp.stack([B.T, 2 * B.T, -B.T])
    found = jax.jit(jax.vmap(jax.vmap(solve), (None, 0)))(batch, sides)
    assert_allclose(found, np.linalg.solve(matrices, sides[..., None])[..., 0], atol=1e-11)
    assert_allclose(solve(batch, B.T), found[0])
    assert_allclose(logdet(batch), np.linalg.slogdet(matrices)[1])


def test_the_engine_keeps_a_batch_of_solves_block_diagonal():
    a = sj.sparse.from_scipy(KINDS["unsymmetric"][:4, :4])
    f = jax.vmap(lambda x: solve(refilled(a, a.data * (2 + x[0])), x))
    x = B[:6].reshape(3, 4) / 10
    jacobian = sj.jacobian(f, sparse=True)(x)
    assert jacobian.nse == 3 * 16
    reference = jax.vmap(lambda x: jnp.linalg.solve(dense(a) * (2 + x[0]), x))
    assert_allclose(
        jacobian.todense(), jax.jit(jax.jacfwd(reference))(x).reshape(12, 12), atol=1e-14
    )


def test_units_do_not_matter():
    rows, cols = 10.0 ** np.random.default_rng(0).uniform(-60, 60, (2, 49))
    scaled = lambda a, r, c: sp.diags_array(r) @ a @ sp.diags_array(c)
    assert_allclose(logdet(scaled(GRID, rows, rows)), logdet(GRID) + 2 * np.log(rows).sum())
    for kind in "indefinite", "unsymmetric", "permuted":
        x = solve(scaled(KINDS[kind], rows, cols), rows * B[:, 0])
        assert_allclose(x * cols, np.linalg.solve(KINDS[kind].toarray(), B[:, 0]), atol=1e-11)


FREE = sp.csr_array(GRID - sp.diags_array(GRID.sum(axis=1)))


@pytest.mark.parametrize(
    "a",
    [FREE, FREE.astype(np.float32), FREE @ KINDS["unsymmetric"], GRID[[0, *range(48)]], 0 * GRID],
)
def test_a_singular_matrix_is_refused(a):
    for b in B[:, 0], a @ np.asarray(B[:, 0]):
        with pytest.raises(ValueError, match="solve: The matrix is singular"):
            solve(a, b)


def test_other_bad_input_is_refused():
    for function in logdet, selected_inverse:
        for a in KINDS["indefinite"], KINDS["saddle point"], -GRID[:48, :48], FREE:
            with pytest.raises(ValueError, match="not positive definite"):
                function(a)
        with pytest.raises(ValueError, match="Store both triangles"):
            function(sp.triu(GRID))
    with pytest.raises(ValueError, match="NaN or infinite"):
        solve(GRID * np.inf, B)
    with pytest.raises(ValueError, match="square"):
        solve(GRID[:3], B)
    with pytest.raises(ValueError, match=r"b of shape \(49,\)"):
        solve(GRID, B.T)
    with pytest.raises(TypeError, match="BCOO"):
        solve(GRID.toarray(), B)
    with pytest.raises(ValueError, match="singular"):
        logdet(BCOO((jnp.ones(1), jnp.zeros((1, 2), int)), shape=(10**9,) * 2))
    x = solve(GRID, B.at[0, 0].set(jnp.nan))
    assert np.isnan(x[:, 0]).all() and np.isfinite(x[:, 1]).all()


def test_under_jit_only_the_bad_member_is_nan_and_so_is_its_gradient():
    f = jax.jit(jax.vmap(jax.value_and_grad(lambda s: logdet(refilled(A, s * A.data)))))
    with pytest.warns(RuntimeWarning, match=r"batch index \[1\].*not positive definite"):
        value, slope = jax.block_until_ready(f(jnp.array([2.0, -2.0])))
    assert np.isnan([value[1], slope[1]]).all() and np.isclose(slope[0], 49 / 2)


def test_progress_is_shown_only_on_request(capsys):
    selected_inverse(1.5 * GRID)
    assert not capsys.readouterr().err
    selected_inverse(2.5 * GRID, progress=True)
    shown = capsys.readouterr().err
    assert "Factorising: 100%" in shown and "Inverting: 100%" in shown
