"""Derivatives against JAX's dense eigh where eigenvalues are distinct, and against differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from eigsh.problems import banded, chain, mass
from jax.experimental import sparse as jsparse
from jax.experimental.sparse import BCOO, BCSR
from jax.scipy.linalg import solve_triangular
from numpy.testing import assert_allclose

import simjac as sj
from simjac.linalg import eigsh
from simjac.sparse import Operator, from_scipy, to_scipy

N = 36
A, M = banded(N, 0), mass(N, 1)
WEIGHTS = np.random.default_rng(2).normal(size=(N, 3))
PATTERN = np.argwhere(M != 0)


def loss(w, v):
    return jnp.sum(jnp.sin(w) * jnp.arange(1, 4)) + jnp.sum(
        WEIGHTS.astype(w.dtype) * jnp.abs(v) ** 2
    )


def dense_pairs(a, m, columns):
    lower = jnp.linalg.cholesky(m)
    half = solve_triangular(lower, (a + a.conj().T) / 2, lower=True)
    w, u = jnp.linalg.eigh(solve_triangular(lower, half.conj().T, lower=True))
    return w[columns], solve_triangular(lower, u, lower=True, trans="C")[:, columns]


def bcoo(a):
    return BCOO((a[tuple(PATTERN.T)], PATTERN), shape=(N, N))


def operator(a):
    return Operator(jnp.matmul, a, (N, N))


def family(x, is_complex=False):
    """A and M as curved functions of two numbers."""
    a = banded(N, 0, is_complex) + jnp.sin(x[0]) * banded(N, 3, is_complex) + x[1] ** 2 * np.eye(N)
    return a, mass(N, 1, is_complex) + x[0] * x[1] * mass(N, 4, is_complex)


@pytest.mark.parametrize(
    "kind, is_complex, options, columns",
    [
        (bcoo, False, dict(which="SA"), [0, 1, 2]),
        (bcoo, True, dict(which="BE"), [0, -2, -1]),
        (jnp.asarray, False, dict(sigma=0.03, which="LA"), None),
        (operator, False, dict(which="LA"), [-3, -2, -1]),
    ],
)
def test_gradients_of_both_matrices_are_those_of_dense_eigh(kind, is_complex, options, columns):
    a, m = banded(N, 0, is_complex), mass(N, 1, is_complex)
    if columns is None:
        columns = np.sum(np.linalg.eigvalsh(a - 0.03 * m) < 0) + np.arange(3)
    ours = lambda a, m: loss(*eigsh(kind(a), 3, kind(m), **options))
    theirs = lambda a, m: loss(*dense_pairs(a, m, np.array(columns)))
    found, truth = (jax.jit(jax.grad(f, (0, 1)))(a, m) for f in (ours, theirs))
    stored = M != 0 if kind is bcoo else 1
    assert_allclose(found, np.array(truth) * stored, atol=1e-9)


X = np.array([0.2, 0.3])
SECOND_ORDER = {
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(f)),
    "engine": sj.hessian,
}


@pytest.mark.parametrize("hessian", SECOND_ORDER.values(), ids=SECOND_ORDER)
def test_second_order(hessian):
    def ours(x):
        a, m = family(x)
        return loss(*eigsh(bcoo(a), 3, bcoo(m), which="SA"))

    truth = jax.jit(jax.hessian(lambda x: loss(*dense_pairs(*family(x), slice(3)))))(X)
    assert_allclose(jax.jit(hessian(ours))(X), truth, rtol=1e-8)


def test_second_order_of_an_operator_that_is_curved_in_its_params_inside_scan():
    def ours(x):
        a = Operator(lambda x, y: family(x)[0] @ y, x, (N, N))
        return loss(*eigsh(a, 3, which="SA"))

    truth = jax.hessian(lambda x: loss(*dense_pairs(family(x)[0], np.eye(N), slice(3))))
    scanned = lambda x: jax.lax.map(ours, x[None])[0]
    assert_allclose(jax.jit(jax.hessian(scanned))(X), jax.jit(truth)(X), rtol=1e-8)


def test_complex_vectors_keep_their_phase_convention_to_second_order():
    def pairs(x):
        a, m = family(x, is_complex=True)
        return eigsh(a, 2, m, which="SA")

    slope = lambda x: jax.jvp(pairs, (x,), (X,))
    derivatives = jax.jit(lambda x: jax.jvp(slope, (x,), (X,)))
    ahead, behind = (derivatives(X * (1 + h))[0] for h in (1e-5, -1e-5))
    for found, a, b in zip(*map(jax.tree.leaves, (derivatives(X)[1], ahead, behind))):
        assert_allclose(found, (a - b) / 2e-5, atol=1e-6)


@pytest.mark.parametrize("kind", [BCOO, BCSR])
def test_the_gradient_of_a_sparse_matrix_has_its_pattern(kind):
    a = kind.fromdense(A)
    f = lambda a: loss(*eigsh(a, 3, which="SA"))
    truth = jax.jit(jax.grad(lambda a: loss(*dense_pairs(a, np.eye(N), slice(3)))))(A) * (A != 0)
    for gradient in (sj.grad(f), jax.jit(jsparse.grad(f))):
        assert type(found := gradient(a)) is kind
        assert_allclose(to_scipy(found).toarray(), truth, atol=1e-9)
    assert_allclose(jax.jit(jax.grad(f, allow_int=True))(a).data, truth[A != 0], atol=1e-9)


def test_an_operator_is_differentiated_by_its_pullback():
    def lowest(d):
        matvec = lambda d, x: A @ x + d * x
        doubled = lambda d, x, y_bar: (2 * x * y_bar, matvec(d, y_bar))
        return eigsh(Operator(matvec, d, (N, N), pullback=doubled), 1, which="SA")[0][0]

    for derivative in (jax.grad, jax.jacfwd, sj.grad):
        assert_allclose(
            jax.jit(derivative(lowest))(np.zeros(N)),
            2 * np.linalg.eigh(A)[1][:, 0] ** 2,
            atol=1e-12,
        )


def test_batches_of_gradients():
    ours = lambda x: loss(*eigsh(bcoo(family(x)[0]), 3, which="SA"))
    theirs = lambda x: loss(*dense_pairs(family(x)[0], np.eye(N), slice(3)))
    xs = np.array([X, -2 * X])
    truth = jax.jit(jax.vmap(jax.grad(theirs)))(xs)
    assert_allclose(jax.jit(jax.vmap(jax.grad(ours)))(xs), truth, rtol=1e-9)
    assert_allclose(sj.grad(lambda xs: jax.vmap(ours)(xs).sum())(xs), truth, rtol=1e-9)


def test_a_sparse_hessian_with_duplicates_and_padding_goes_straight_in():
    n = 30
    bonds = np.array([(i, (i + 1) % n) for i in range(n)] + [(n, n)] * 3)

    def energy(x, stiffness, bonds):
        ends = x.at[bonds].get(mode="fill", fill_value=0)
        return stiffness * jnp.sum((ends[:, 0] - ends[:, 1]) ** 2) / 2

    def total(stiffness, bonds):
        hessian = sj.hessian(energy, sparse=True)(jnp.zeros(n), stiffness, bonds)
        return eigsh(hessian, 3, which="SA")[0].sum()

    slope = 8 * np.sin(np.pi / n) ** 2
    assert_allclose(jax.jit(jax.value_and_grad(total))(2.0, bonds), (2 * slope, slope), rtol=1e-11)


def test_nothing_is_n_by_n():
    n = 200_000  # A dense matrix would take 320 GB.
    a = from_scipy(chain(n))

    def middle_weight(spike):
        data = a.data + spike * jnp.all(a.indices == n // 2, axis=1)
        w, v = eigsh(BCOO((data, a.indices), shape=a.shape), 1, which="SA")
        return jnp.array([w[0], v[n // 2, 0] ** 2])

    # By the sum over all modes of the chain, which a spike couples.
    j = np.arange(1, n + 1)
    values = 4 * np.sin(j * np.pi / (2 * n + 2)) ** 2
    weights = 2 / (n + 1) * np.sin(j * np.pi * (n // 2 + 1) / (n + 1)) ** 2
    truth = weights[0], 2 * weights[0] * np.sum(weights[1:] / (values[0] - values[1:]))
    assert_allclose(jax.jit(jax.jacrev(middle_weight))(0.0), truth, rtol=1e-6)


def test_float32():
    f = lambda a: loss(*eigsh(a, 3, which="LA"))
    truth = jax.jit(jax.grad(lambda a: loss(*dense_pairs(a, np.eye(N), slice(-3, None)))))(A)
    with jax.enable_x64(False):
        for kind in (jnp.asarray, operator):
            found = jax.jit(jax.grad(lambda a, kind=kind: f(kind(a))))(A.astype(np.float32))
            assert found.dtype == np.float32
            assert_allclose(found, truth, atol=1e-4 * np.abs(truth).max())


def test_explain_lists_the_rule():
    plan = sj.explain(lambda x: eigsh(bcoo(family(x)[0]), 3)[0], X)
    assert "eigsh" in plan.rules and not any("eigsh" in name for name in plan.fallbacks)
