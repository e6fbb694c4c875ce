"""Operator against dense matrices. Marked pullbacks are wrong on purpose, to show they are used."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from jax.scipy.sparse.linalg import gmres
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import simjac as sj
from simjac.sparse import Operator, restrict

RNG = np.random.default_rng(0)
P, Q, X, Y = RNG.normal(size=(3, 4)), RNG.normal(size=(3, 4)), RNG.normal(size=4), np.arange(3.0)


def honest(p, x, y_bar):
    return jnp.outer(y_bar, x), p.T @ y_bar


def marked(p, x, y_bar):
    return 2 * jnp.outer(y_bar, x), 3 * p.T @ y_bar


def dense(p, pullback=None):
    return Operator(lambda p, x: p @ x, p, p.shape, pullback=pullback)


@pytest.mark.parametrize("pullback", [None, honest])
def test_algebra(pullback):
    a, b = dense(P, pullback), dense(Q)
    cases = [
        (a.T, P.T), (a.T.T, P), (a + b, P + Q), (a - b, P - Q), (2 * a, 2 * P), (a / 4, P / 4),
        (-a, -P), (np.float64(2) * a, 2 * P), (jnp.array(2.0) * a, 2 * P), (sum([a, b]), P + Q),
        ((a @ b.T * 1j + jnp.eye(3)).T, 1j * Q @ P.T + np.eye(3)), (Q - a, Q - P),
        (a + BCOO.fromdense(Q), P + Q), (a + scipy.sparse.csr_array(Q), P + Q),
    ]  # fmt: skip
    for found, expected in cases:
        assert found.shape == expected.shape and found.dtype == expected.dtype
        assert_allclose(found @ np.eye(found.shape[1], dtype=int), expected, atol=1e-14)
    assert_allclose(Y @ a, Y @ P)
    assert_allclose(a @ np.stack([Q.T, P.T]), P @ np.stack([Q.T, P.T]))


WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda p, x: jax.vmap(f, (None, 0))(p, jnp.stack([x, x])).mean(0),
    "vmap params": lambda f: lambda p, x: jax.vmap(f, (2, None))(jnp.dstack([p, p]), x).mean(0),
    "scan": lambda f: lambda p, x: jax.lax.map(lambda x: f(p, x), x[None])[0],
    "cond": lambda f: lambda p, x: jax.lax.cond(x[0] < 99, f, lambda p, x: Y, p, x),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_pullback_is_used_in_every_mode(wrap):
    f = wrap(lambda p, x: (0.5 * dense(p, marked) + dense(p, marked) / 2) @ x)
    forward = lambda f, argnums: sj.jacobian(f, argnums, order="forward")
    for jacobian in (jax.jacrev, jax.jacfwd, sj.jacobian, forward):
        by_p, by_x = jax.jit(jacobian(f, (0, 1)))(P, X)
        assert_allclose(by_p, 2 * np.einsum("ij,k->ijk", np.eye(3), X), rtol=1e-14)
        assert_allclose(by_x, 3 * P, rtol=1e-14)


@pytest.mark.parametrize("wrap", ["plain", "scan"])
def test_the_pullback_is_used_at_second_order(wrap):
    f = WRAPPERS[wrap](lambda p, x: dense(p, marked) @ x)
    loss = lambda x: 0.5 * jnp.sum(f(P, x) ** 2)
    for hessian in (jax.hessian, sj.hessian, lambda f: jax.jacrev(jax.jacfwd(f))):
        assert_allclose(jax.jit(hessian(loss))(X), 9 * P.T @ P, rtol=1e-13)


def test_the_transpose_uses_the_pullback():
    assert_allclose(dense(P, marked).T @ Y, 3 * P.T @ Y)
    assert_allclose(jax.grad(lambda p: X @ (dense(p, marked).T @ Y))(P), 2 * np.outer(Y, X))


@pytest.mark.parametrize("pullback", [None, honest])
@pytest.mark.parametrize("p", [P, P + 1j * Q], ids=["real", "complex"])
def test_derivatives_against_differences(pullback, p):
    f = lambda p, x: dense(p, pullback).T @ jnp.sin(dense(p * p / 4, pullback) @ x)
    check_grads(jax.jit(f), (p, X), order=2, eps=1e-5)


def test_a_matrix_that_jax_cannot_see_into():
    def on_host(fun, like, *args):
        return jax.pure_callback(fun, like, *args, vmap_method="sequential")

    matvec = lambda p, x: on_host(np.dot, Y, p, x)
    pullback = lambda p, x, y: (on_host(np.outer, P, y, x), on_host(np.dot, X, y, p))
    f = lambda p, x: Operator(matvec, p, (3, 4), pullback=pullback) @ x
    for jacobian in (jax.jacrev, jax.jacfwd, sj.jacobian):
        assert_allclose(jacobian(f, 1)(P, X), P)


def test_closures_are_differentiated_and_counted_once():
    def scaled(c):
        pullback = lambda p, x, y: jax.tree.map(lambda bar: c * bar, honest(p, x, y))
        return jnp.sum(Operator(lambda p, x: c * p @ x, P, (3, 4), pullback=pullback) @ (c * X))

    assert_allclose(jax.grad(jax.jit(scaled))(2.0), 4 * np.sum(P @ X))
    twice = lambda p: Y @ (Operator(lambda _, x: p @ x, p, (3, 4), pullback=honest) @ X)
    assert_allclose(jax.grad(twice)(P), np.outer(Y, X))


def test_a_pullback_may_apply_its_own_operator():
    def diagonal(d):
        return Operator(jnp.multiply, d, (4, 4), pullback=lambda d, x, y: (x * y, diagonal(d) @ y))

    assert_allclose(jax.hessian(lambda x: x @ (diagonal(X) @ x))(X), 2 * np.diag(X))


def test_params_may_be_sparse_static_or_without_cotangent():
    def f(data):
        params = dict(a=BCOO((data, indices), shape=(3, 4)), power=2, fixed=(X, X))
        matvec = lambda p, x: sum(p["a"] @ x for _ in range(p["power"]))
        back = lambda p, x, y: (dict(a=restrict((2 * y, x), p["a"]), power=None, fixed=None), None)
        return Y @ (Operator(matvec, params, (3, 4), pullback=back) @ X)

    indices = np.array([[1, 2], [2, 0]])
    assert_allclose(jax.grad(f)(jnp.ones(2)), [2 * X[2], 4 * X[0]])


class Shifted(Operator):
    def __init__(self, diagonal, shift):
        super().__init__(self.scale, diagonal, (len(diagonal),) * 2)
        self.shift, self.notes = shift, ["not hashable"]

    def scale(self, diagonal, x):
        return (diagonal + self.shift) * x

    def pullback(self, diagonal, x, y_bar):
        return 2 * x * y_bar, self @ y_bar


def test_a_subclass_is_a_pytree():
    a = Shifted(jnp.asarray(X), jnp.array(1.0))
    gradient = jax.jit(jax.grad(lambda a: jnp.sum((a + a.T) @ X)))(a)
    assert type(gradient) is Shifted and gradient.notes == a.notes
    assert_allclose(gradient.params, 4 * X)
    assert_allclose(gradient.shift, 2 * X.sum())
    stacked = jax.vmap(lambda shift: Shifted(X, shift))(jnp.arange(2.0))
    assert_allclose(jax.vmap(lambda a: a @ X)(stacked), [X * X, (X + 1) * X])


def test_explain_names_the_rule():
    rules = lambda a: set(sj.explain(lambda x: jnp.sin(a @ x), X).rules)
    assert rules(dense(P)) == {"Operator.matvec"}
    assert rules(2 * dense(P, honest)) == {"Operator.pullback"}
    assert rules(Shifted(X, 1.0) + dense(P.T @ P)) == {
        "Operator[Shifted].pullback",
        "Operator.matvec",
    }


def test_the_engine_keeps_the_sparsity_of_a_matvec():
    a = Operator(lambda d, x: d * x + jnp.roll(x, 1), jnp.full(300, 2.0), (300, 300))
    jacobian = sj.jacobian(lambda x: a @ x**2, sparse=True)(jnp.ones(300))
    assert jacobian.nse == 600
    assert_allclose(jacobian.todense(), 4 * np.eye(300) + 2 * np.roll(np.eye(300), 1, axis=0))


@pytest.mark.parametrize("pullback", [None, honest])
def test_jax_s_iterative_solvers_can_transpose_a_product(pullback):
    a = dense(P[:, :3], pullback)
    total = lambda b: jnp.sum(gmres(lambda x: a @ x, b, tol=1e-13)[0])
    assert_allclose(jax.jit(jax.grad(total))(Y), np.linalg.solve(P[:, :3].T, np.ones(3)))


def test_dimensions_are_checked_before_the_matvec_runs():
    a = Operator(lambda p, x: pytest.fail("the matvec ran"), None, (3, 4))
    for x in (np.ones(3), np.ones((3, 4)), 1.0, a):
        with pytest.raises(ValueError, match=r"shape \(3, 4\) needs .* length 4"):
            a @ x
    with pytest.raises(ValueError, match="Cannot add"):
        a + a.T
    with pytest.raises(TypeError, match="no elements"):
        np.asarray(a)


def test_bad_definitions():
    with pytest.raises(ValueError, match="has 2 rows"):
        Operator(jnp.dot, P, (2, 4)) @ X
    with pytest.raises(ValueError, match="two sizes"):
        Operator(jnp.dot, P, 3)
    with pytest.raises(TypeError, match="must be a function"):
        Operator(P, None, (3, 4))
    with pytest.raises(TypeError, match=r"must return \(params_bar, x_bar\)"):
        dense(P, lambda p, x, y: p.T @ y) @ X
    with pytest.raises(ValueError, match="in that order"):
        dense(P, lambda *args: honest(*args)[::-1]) @ X
    with pytest.raises(TypeError, match="scalar"):
        dense(P) * X
