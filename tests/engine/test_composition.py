"""The returned functions under JAX's transformations, and under each other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from engine.programs import doubled_backward, straight_through
from jax import lax
from jax.experimental import io_callback
from platforms import FUSED

import simjac as sj
from simjac._engine import tuning

X = jnp.linspace(0.3, 1.4, 7)
ENERGIES = {
    "plain": lambda x, k: jnp.sum(jnp.exp(k * x[1:] * x[:-1])),
    "masked": lambda x, k: jnp.sum(jnp.where(x > 0.6, jnp.sin(k * x * x[0]), x**4)),
    "stopped": lambda x, k: jnp.sum(jnp.where(x > 0, k * x**4 * lax.stop_gradient(k * x), 0)),
    "custom_jvp": lambda x, k: jnp.sum(straight_through(k * x) ** 3 * x[::-1]),
    "opaque": lambda x, k: jnp.linalg.slogdet(jnp.diag(k * x) + jnp.outer(x, x))[1],
}
DERIVATIVES = {
    "grad": (sj.grad, jax.grad),
    "hessian": (sj.hessian, jax.hessian),
    "sparse": (lambda f: lambda *a: sj.hessian(f, sparse=True)(*a).todense(), jax.hessian),
}


def unrolled(step, carry, xs):
    """jax 0.10.2 loses a custom_jvp inside a scan at second order, so is no oracle there."""
    for x in xs:
        carry, _ = step(carry, x)
    return carry, None


def transformed(derivative, energy, scan):
    g = derivative(energy)
    closing = lambda k, x: derivative(lambda x: energy(x, k))(x)
    loss = lambda k, x: jnp.sum(jnp.sin(closing(k, x)))
    step = lambda x, k: (x - 1e-3 * closing(k, x).reshape(-1, 7)[0], None)
    return [
        jax.vmap(g, (1, None))(jnp.stack([X, 0.9 * X], 1), 0.7),
        jax.vmap(closing, (0, None))(jnp.linspace(0.5, 0.7, 70), X),
        jax.jvp(g, (X, 0.7), (X**2, 1.0))[1],
        *jax.grad(loss, (0, 1))(0.7, X),
        jax.grad(lambda x: scan(step, x, jnp.array([0.5, 0.6]))[0].sum())(X),
    ]


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("name", ENERGIES)
def test_under_jax(name, derivative):
    (ours, theirs), f = DERIVATIVES[derivative], ENERGIES[name]
    found = jax.jit(lambda: transformed(ours, f, lax.scan))()
    scan = unrolled if name == "custom_jvp" else lax.scan
    jax.tree.map(assert_close, found, jax.jit(lambda: transformed(theirs, f, scan))())


@pytest.mark.parametrize("name", ENERGIES)
def test_under_each_other(name):
    f = lambda x: ENERGIES[name](x, 0.7)
    assert_close(summed(sj.jacobian(sj.grad(f), sparse=True)(X)), jax.jit(jax.hessian(f))(X))
    third = jax.jit(jax.jacfwd(jax.hessian(f)))(X)
    assert_close(sj.jacobian(sj.hessian(f))(X), third)
    assert_close(sj.hessian(sj.grad(f))(X), third)


def test_a_custom_vjp_is_kept_by_an_outer_gradient():
    f = lambda x: jnp.sum(doubled_backward(x, x**2) ** 2)
    loss = lambda derivative: lambda x: jnp.sum(jnp.sin(derivative(f)(x)))
    assert_close(jax.grad(loss(sj.grad))(X), jax.grad(loss(jax.grad))(X))


@pytest.mark.parametrize("kind", ["jvp", "vjp", "elemental"])
def test_a_constant_may_have_a_rule(kind):
    """As a model has that gives forces and no energy. Its slope is the cosine."""
    value = lambda x: jnp.zeros_like(x)
    ruled = sj.elemental(value, lambda x: (jnp.cos(x),))
    if kind == "jvp":
        (ruled := jax.custom_jvp(value)).defjvps(lambda t, _, x: t * jnp.cos(x))
    elif kind == "vjp":
        (ruled := jax.custom_vjp(value)).defvjp(
            lambda x: (ruled(x), x), lambda x, g: (g * jnp.cos(x),)
        )
    energy = lambda x: jnp.sum(ruled(x) * x**2)
    of = lambda i: jax.grad(lambda x: sj.value_and_grad(energy)(x)[i].sum())(X)
    assert_close(of(0), X**2 * np.cos(X))
    assert_close(of(1), 4 * X * np.cos(X) - X**2 * np.sin(X))


def test_a_loss_on_a_sparse_hessian():
    f = lambda x: jnp.sum(jnp.cosh(x[2:] * x[:-2]))
    loss = lambda hessian: lambda x: jnp.sum(jnp.sin(hessian(x)) * X)
    found = jax.grad(loss(lambda x: sj.hessian(f, sparse=True)(x).todense()))(X)
    assert_close(found, jax.grad(loss(jax.hessian(f)))(X))


def test_vmap_gives_a_batch_of_sparse_matrices():
    found = jax.vmap(sj.jacobian(jnp.sin, sparse=True))(jnp.stack([X, 2 * X]))
    assert_close(found.todense(), np.stack([np.diag(np.cos(X)), np.diag(np.cos(2 * X))]))


def test_a_jacobian_of_a_gradient_stays_sparse():
    f = lambda x: ENERGIES["plain"](x, 0.7)
    assert sj.jacobian(sj.grad(f), sparse=True)(jnp.ones(500)).nse == 3 * 500 - 2


def test_kernels_stay_native_under_vmap_and_scan():
    g = sj.grad(lambda x: ENERGIES["plain"](x, 0.7), backend=FUSED)
    for program in (jax.vmap(g), lambda xs: lax.map(g, xs)):
        assert "custom_call @simjac" in jax.jit(program).lower(np.ones((3, 900))).as_text()


@jax.custom_vjp
def pulls_twice(y):
    return y


@jax.custom_jvp
def pushes_twice(y):
    return y


# Neither rule calls its function for the value, so a second derivative sees the plain identity.
pulls_twice.defvjp(lambda y: (y, None), lambda _, cotangent: (2 * cotangent,))
pushes_twice.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))
LOOPS = {
    "none": lambda step, y: step(0, y),
    "scan": lambda step, y: lax.scan(lambda y, i: (step(i, y), None), y, jnp.arange(20))[0],
    "while": lambda step, y: lax.fori_loop(0, 20 + (y[0] < 0), step, y),
}


@pytest.mark.parametrize(
    ("rule", "loop"),
    [(pulls_twice, "none"), (pulls_twice, "scan"), (pushes_twice, "scan"), (pushes_twice, "while")],
)
def test_a_rule_is_applied_once(rule, loop):
    """The gradient is 2 x, whose derivative has no second factor of 2 from the rule."""
    step = lambda i, y: jnp.where(i == 0, rule(y), y)
    f = lambda x: jnp.sum(LOOPS[loop](step, x) ** 2) / 2
    assert_close(sj.grad(f)(X), 2 * X)
    for second in (sj.hessian(f), jax.jacfwd(sj.grad(f)), sj.jacobian(sj.jacobian(f))):
        assert_close(second(X), 2 * np.eye(len(X)))


@pytest.mark.parametrize("count", [2, 100])
def test_vmap_follows_a_read_that_is_clamped(count):
    slope = sj.grad(lambda x: jnp.sum(x[np.array([0, 7])] ** 2))
    assert jax.vmap(slope)(jnp.tile(jnp.arange(1.0, 4), (count, 1)))[0].tolist() == [2, 0, 6]


def test_an_effect_changes_nothing_under_jvp():
    def f(x, k):
        jax.debug.callback(lambda x: None, x)
        return k * x[np.array([0, 7])].sum() + x[1] ** 1.5

    found = jax.jvp(lambda k: sj.grad(f)(jnp.zeros(3), k), (2.0,), (1.0,))
    assert [own.tolist() for own in found] == [[2, 0, 2], [1, 0, 1]]


def test_vmap_on_the_xla_back_end_keeps_the_masks():
    slope = sj.grad(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), backend="xla")
    assert jax.vmap(slope)(jnp.array([4.0, -1])).tolist() == [0.25, 0]


@pytest.mark.parametrize("call", [jax.debug.callback, lambda f, x: io_callback(f, None, x)])
def test_a_function_with_an_effect_composes(call):
    seen = []

    def f(x):
        call(lambda x: seen.append(x), lax.stop_gradient(x))
        return jnp.sum(x**3)

    assert_close(sj.grad(f)(X), 3 * X**2)
    jax.effects_barrier()
    assert len(seen) == 1
    assert_close(jax.vmap(sj.grad(f))(X[None])[0], 3 * X**2)
    assert_close(jax.jacfwd(sj.grad(f))(X), np.diag(6 * X))


def test_masks_hold_under_an_outer_derivative():
    slope = sj.grad(lambda r: jnp.where(r > 0, r * r * jnp.sqrt(r), r * r))
    assert jax.grad(slope)(-1.0) == jax.jacfwd(slope)(-1.0) == 2


def test_a_tie_of_three_is_shared_equally_by_an_outer_derivative():
    f = lambda x: jnp.max(x) ** 3 + jnp.sum(jnp.where(x > 0, x**2, 0))
    for outer in (sj.jacobian, jax.jacfwd, jax.jacrev):
        assert_close(outer(sj.grad(f))(jnp.ones(3)), 2 / 3 + 2 * np.eye(3))


def test_tangents_and_cotangents_run_on_native_kernels():
    g = sj.grad(lambda x: ENERGIES["plain"](x, 0.7))
    for program in (lambda x: jax.jvp(g, (x,), (x,))[1], lambda x: jax.vjp(g, x)[1](x)):
        text = jax.jit(program).lower(np.ones(900)).as_text()
        assert "custom_call @simjac" in text and "exponential" not in text


def test_a_rule_may_push_its_tangent_through_a_derivative():
    slope = sj.grad(lambda x: jnp.sum(jnp.where(x > 0.5, jnp.sqrt(x - 0.5), x**3)))
    ruled = jax.custom_jvp(slope)
    ruled.defjvp(lambda primals, tangents: jax.jvp(slope, primals, tangents))
    expected = np.where(X > 0.5, -0.25 * np.abs(X - 0.5) ** -1.5, 6 * X)
    assert_close(sj.jacobian(ruled, sparse=True)(X).data, expected)


def test_a_huge_batch_of_matrix_products_goes_in_steps(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_WIDENED_FLOPS", 0)
    net = lambda x, w: jnp.sum(jnp.tanh(x @ w))
    xs, w = (np.random.default_rng(0).normal(size=(n, 70)) / 8 for n in (130, 70))
    loss = lambda m: lambda w: jnp.sum(jax.vmap(m.grad(net), (0, None))(xs, w) ** 2)
    assert "stablehlo.while" in jax.jit(loss(sj)).lower(w).as_text()
    jax.tree.map(assert_close, *(jax.jit(jax.value_and_grad(loss(m)))(w) for m in (sj, jax)))


@pytest.mark.parametrize("act, loops", [(jax.nn.softplus, 2), (jax.nn.relu, 7)])
def test_a_hessian_vector_product_runs_a_scan_once_each_way(act, loops):
    """A function that selects has five more, which run only after a NaN."""
    f = lambda x: lax.scan(lambda c, _: (act(c * x[::-1]), None), x, length=20)[0].sum()
    product = lambda m, **how: jax.jit(lambda x: jax.jvp(m.grad(f, **how), (x,), (x * x,))[1])
    x = np.array([0.9, -0.2, 1.0, 0.5])
    compiled = product(sj, backend="xla").lower(x).compile()
    assert compiled.as_text().count(" while(") == loops
    assert_close(compiled(x), product(jax)(x))
