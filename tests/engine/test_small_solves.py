"""Solves and factorisations of small matrices, against LAPACK through JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, check_hessian, summed
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve, expm, lu_factor, lu_solve

import simjac as sj

RNG = np.random.default_rng(3)


def needing_pivots(n, count=201):
    """Permutation matrices with a little noise, so that elimination in order would fail."""
    orders = [RNG.permutation(n) for _ in range(count)]
    matrices = np.eye(n)[orders] + 0.1 * RNG.normal(size=(count, n, n))
    matrices[0] = np.eye(n)[::-1]
    return jnp.asarray(matrices)


def positive(a):
    return a @ a.mT


def factors_and_pivots(a):
    factors, pivots, permutation = lax.linalg.lu(a)
    return factors * (1 + pivots + 5 * permutation)[:, None]


def triangular_solves(a):
    flags = "left_side lower transpose_a unit_diagonal".split()
    return jnp.stack([
        lax.linalg.triangular_solve(a + 3 * jnp.eye(3), a**2, **dict(zip(flags, choice)))
        for choice in itertools.product([False, True], repeat=4)
    ])  # fmt: skip


@pytest.mark.parametrize(
    "f, n",
    [
        (jnp.linalg.inv, 2),
        (jnp.linalg.inv, 3),
        (jax.vmap(lambda a: jnp.linalg.solve(a, a[0] ** 2), 0, 1), 3),
        (lambda a: jnp.linalg.solve(a[1], jnp.sin(a).reshape(3, -1)), 3),
        (jax.grad(lambda a: jnp.sum(jnp.linalg.inv(a) ** 3)), 2),
        (factors_and_pivots, 3),
        (lambda a: jnp.stack(jnp.linalg.slogdet(a)).prod(0), 3),
        (lambda a: jnp.linalg.cholesky(positive(a)), 3),
        (triangular_solves, 3),
        (lambda a: jnp.linalg.solve(a, a[..., :2] ** 2), 6),
        (lambda a: cho_solve(cho_factor(positive(a), True), a[..., :1]), 4),
        (lambda a: lu_solve(lu_factor(a), a[..., :1] ** 2), 4),
        (lambda a: jnp.linalg.slogdet(a)[1] + jax.vmap(jnp.linalg.det, 1)(a.swapaxes(0, 1)), 6),
        (jax.grad(lambda a: jnp.sum(jnp.linalg.det(a) ** 2)), 3),
    ],
)
def test_values_and_jacobians_agree_with_jax_and_need_no_fallback(f, n):
    a = needing_pivots(n)
    value, found = sj.value_and_jacobian(f, sparse=True)(a)
    direction = RNG.normal(size=a.shape)
    expected, change = jax.jit(lambda a: jax.jvp(f, (a,), (direction,)))(a)
    assert_close(value, expected)
    assert_close(found @ direction.ravel(), change.ravel())
    assert not sj.explain(f, a).fallbacks


@pytest.mark.parametrize(
    "density",
    [
        lambda c: jnp.linalg.inv(c).sum((1, 2)) + jnp.linalg.slogdet(c)[1] ** 2,
        lambda c: jnp.linalg.cholesky(c) ** 3,
    ],
)
def test_hessians_of_many_matrices_make_no_lapack_call(density):
    f = lambda a: density(positive(a)).sum()
    a = needing_pivots(3, 8000)
    hessian = jax.jit(sj.hessian(f, sparse=True))
    assert "lapack" not in hessian.lower(a).as_text()
    found = sj.sparse.to_scipy(hessian(a)).tocsr()
    assert found.nnz == 81 * len(a)
    assert_close(found[:27, :27].toarray(), jax.jit(jax.hessian(f))(a[:3]).reshape(27, 27))


def second_derivative_of_det(a):
    """The determinant is linear in each row, so a mixed derivative is another determinant."""
    n, eye = len(a), np.eye(len(a))
    expected = np.zeros((n,) * 4)
    for i, j, k, m in np.ndindex(*expected.shape):
        changed = np.array(a)
        changed[i], changed[k] = eye[j], eye[m]
        expected[i, j, k, m] = np.linalg.det(changed) * (i != k)
    return expected


@pytest.mark.parametrize("n, copies", [(2, 1), (4, 1), (6, 1), (5, 4)])
def test_the_hessian_of_det_is_right_at_every_rank(n, copies):
    whole = lambda *shape: RNG.integers(-3, 4, shape).astype(float)
    a = np.array([whole(n, rank) @ whole(rank, n) for rank in range(n + 1)] * copies)
    a[-1, :, 0] = 0
    found = summed(sj.hessian(lambda a: jnp.linalg.det(a).sum(), sparse=True)(a))
    blocks = np.einsum("iaib->iab", found.reshape(len(a), n * n, len(a), n * n))
    assert_close(blocks, np.reshape(list(map(second_derivative_of_det, a)), blocks.shape))


@pytest.mark.parametrize("n, unit, steps", [(40, 1, 1), (5, 1j, 1), (5, 1, 20), (3, 1, 20)])
def test_det_is_right_at_every_rank_however_it_is_computed(n, unit, steps):
    """Along a line it is a polynomial, whose coefficients come from its values round a circle."""
    line = RNG.normal(size=(n, n)) + unit * RNG.normal(size=(n, n))
    once = lambda t, a: jnp.linalg.det(a + t * line).real / steps
    f = lambda t, a: lax.fori_loop(0, steps, lambda _, total: total + once(t, a), 0.0)
    both = jax.jit(lambda a: jnp.stack([sj.grad(f)(0.0, a), sj.hessian(f)(0.0, a) / 2]))
    circle = np.exp(2j * np.pi * np.arange(64) / 64)[:, None, None] / n
    for zeros in range(3):
        a = (RNG.normal(size=(n, n)) + unit * RNG.normal(size=(n, n))) * (np.arange(n) >= zeros)
        expected = np.fft.fft(np.linalg.det(a + circle * line))[1:3].real / 64 * [n, n**2]
        assert_close(both(a), expected)


@pytest.mark.parametrize("dtype, scale", [(np.float64, 1e250), (np.float32, 1e30)])
def test_hessians_hold_at_any_scale(dtype, scale):
    """Each term is homogeneous of degree 1, so the Hessian is inversely proportional to scale."""

    def f(a):
        factor = jnp.linalg.cholesky(a)
        return jnp.triu(lax.linalg.lu(a)[0]).sum() + jnp.sum(factor * factor[..., :1])

    a = positive(needing_pivots(3, 16)).astype(dtype)
    expected = jax.jit(jax.hessian(f))(a[0])
    hessian = sj.hessian(f)
    for size in (scale, 1 / scale):
        found = hessian(a * dtype(size))[0, :, :, 0]
        assert_close(np.float64(found) * size, expected, 100 * np.finfo(dtype).eps)


def test_hessians_hold_in_any_units():
    """In float32, the square of either unit is out of range. No term depends on the unit."""

    def f(a, unit):
        x = jnp.linalg.solve(a * unit, unit * a[..., :1] ** 2)
        lower = jnp.tril(lax.linalg.lu(a * unit)[0], -1)
        logarithms = [jnp.linalg.slogdet(a[..., :n, :n] * unit)[1].sum() for n in (2, 3)]
        return jnp.sum(jnp.sin(x)) + jnp.sum(lower**2) + sum(logarithms)

    a, hessian = positive(needing_pivots(3, 16)), jax.jit(sj.hessian(f))
    expected = jax.jit(jax.hessian(f))(a[0], 1.0)
    for unit in np.float32([1e24, 1e-24]):
        assert_close(hessian(np.float32(a), unit)[0, :, :, 0], expected, 1e-4)


def test_a_batch_of_exponentials_is_one_kernel():
    a = needing_pivots(2, 32) * np.geomspace(1e-3, 30, 32)[:, None, None]
    f = lambda a: jnp.sum(jnp.sin(expm(a - a.mT) * a))
    check_hessian(f, a)
    assert not sj.explain(f, a, derivative="hessian").fallbacks


def test_an_outer_derivative_sees_the_matrix():
    f = lambda a: jnp.sum(jnp.linalg.inv(a) ** 2 + jnp.linalg.cholesky(positive(a)) ** 3)
    a, direction = needing_pivots(2, 80), needing_pivots(2, 80)
    found = jax.jvp(lambda a: sj.hessian(f, sparse=True)(a).todense(), (a,), (direction,))[1]
    expected = jax.jit(lambda *x: jax.jvp(jax.hessian(f), *x)[1])((a[:2],), (direction[:2],))
    assert_close(found[:8, :8], expected.reshape(8, 8))


def test_a_bad_matrix_spoils_only_its_own_results():
    a = jnp.array([[[0.0, 1], [0, 2]], [[1, 2], [2, 1]], [[2, 1], [1, 2]]])
    a = jnp.tile(a, (22, 1, 1))
    finite = lambda f: np.isfinite(sj.grad(lambda a: f(a).sum())(a)).all((1, 2)).tolist()[:3]
    assert finite(jnp.linalg.inv) == finite(lambda a: lax.linalg.lu(a)[0]) == [False, True, True]
    assert finite(jnp.linalg.cholesky) == [False, False, True]
    for f in (jnp.linalg.cholesky, lambda a: jnp.stack(jnp.linalg.slogdet(a))):
        np.testing.assert_allclose(sj.value_and_jacobian(f)(a)[0], f(a), rtol=1e-14)


def test_a_users_own_solver_is_kept():
    """One Jacobi sweep is not the exact solve, and JAX differentiates it as if it were."""
    sweep = lambda a: lambda _, b: b / jnp.diag(a)
    f = lambda a: lax.custom_linear_solve(lambda x: a @ x, a[0], sweep(a), sweep(a))
    total = lambda a: jnp.sum(jax.vmap(f)(a) ** 2)
    a = needing_pivots(3) + 3 * jnp.eye(3)
    assert_close(sj.grad(total)(a), jax.grad(total)(a))
