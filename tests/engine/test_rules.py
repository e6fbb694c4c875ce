"""Registered and custom rules are the ones used."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from jax import lax
from jax.experimental.ode import odeint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from platforms import FUSED

import simjac as sj
from simjac._engine import registry

X = jnp.linspace(0.3, 1.4, 12).reshape(4, 3)

# The partials are deliberately not those of the function, so that their use shows.
odd = sj.elemental(lambda x: x**2, lambda x: (jnp.sin(x),), "()->()", "odd")
scale = sj.elemental(
    lambda v, k: v * k, lambda v, k: (k * jnp.eye(len(v)), v), "(n),()->(n)", "scale", exact=True
)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_rules", dict(registry._rules))
    yield
    registry._revision += 1


def new_primitive(name, fun):
    primitive = Primitive(name)
    primitive.def_impl(fun)
    primitive.def_abstract_eval(lambda x, **params: x)
    mlir.register_lowering(primitive, mlir.lower_fun(fun, multiple_results=False))
    return primitive


def test_an_elemental_has_one_rule_everywhere_and_to_any_order():
    f = lambda x: jnp.sum(odd(x))
    assert_close(odd(X), X**2)
    for grad, hessian in [(sj.grad, sj.hessian), (jax.grad, jax.hessian)]:
        assert_close(grad(f)(X), np.sin(X))
        assert_close(hessian(f)(X[0]), np.diag(np.cos(X[0])))
        assert_close(jax.grad(lambda x, h=hessian: h(f)(x).sum())(X[0]), -np.sin(X[0]))
    in_scan = lambda x: lax.scan(lambda c, _: (c + f(x), None), 0.0, length=30)[0]
    assert_close(jax.hessian(in_scan)(X[0]), 30 * np.diag(np.cos(X[0])))
    assert sj.explain(f, X).rules == ("odd",)


def test_an_unsymmetric_rule_gives_an_unsymmetric_hessian():
    swirl = sj.elemental(jnp.sum, lambda v: (jnp.stack([-v[1], v[0]]),), "(2)->()")
    assert_close(sj.hessian(swirl)(jnp.ones(2)), np.array([[0.0, -1], [1, 0]]))


def test_elementals_broadcast_and_fuse():
    f, plain = (
        lambda x, op=op: op(x[:, None], x[0]) for op in (scale, lambda v, k: v * k[:, None])
    )
    assert_close(summed(sj.jacobian(f, sparse=True)(X)), jax.jacfwd(plain)(X).reshape(36, 12))
    assert_close(jax.vmap(scale, (0, None))(X, 2.0), 2 * X)
    assert "kernels        1\n" in str(sj.explain(f, X))


def test_none_is_a_zero_partial():
    op = sj.elemental(jnp.multiply, lambda a, b: (b, None))
    found = sj.jacobian(op, (0, 1), sparse=True)(X, X)
    assert [m.nse for m in found] == [12, 0]


@pytest.mark.parametrize("derivative", [sj.jacobian, jax.jacfwd])
@pytest.mark.parametrize(
    "partials, message",
    [(lambda v: (jnp.eye(2),), r"shape \(2, 2\).*\(3, 3\)"), (lambda v: jnp.eye(3), "tuple")],
)
def test_a_rule_of_the_wrong_shape(partials, message, derivative):
    with pytest.raises(ValueError, match=message):
        derivative(sj.elemental(jnp.sin, partials, "(3)->(3)"))(X)


def test_a_wrong_signature():
    with pytest.raises(ValueError, match="signature"):
        sj.elemental(jnp.sin, jnp.cos, "3->3")
    with pytest.raises(ValueError, match=r"\(4\).*\(3,\)"):
        sj.elemental(jnp.sin, jnp.cos, "(4)->(4)")(X)


def test_defelemental():
    power = new_primitive("power", lambda x, *, n: x**n)
    f = lambda x: jnp.sum(power.bind(x, n=3))

    def first(x, n):
        return (n * power.bind(x, n=n - 1),)

    sj.defelemental(power, first)
    assert_close(sj.grad(f)(X), 3 * X**2)
    assert_close(sj.hessian(f, sparse=True)(X).data, 6 * X.ravel())
    assert sj.explain(f, X).rules == ("power",)
    second = lambda x: (0 * x + 5,)
    with pytest.raises(ValueError, match="first.*lambda.*override=True"):
        sj.defelemental(power, second)
    sj.defelemental(power, second, override=True)
    assert_close(sj.grad(f)(X), np.full(X.shape, 5.0))


def test_a_registered_rule_holds_inside_a_loop_that_jax_differentiates():
    sj.defelemental(lax.cbrt_p, lambda x: (2 * x,))
    f = lambda x: lax.scan(lambda c, _: (c + jax.jit(lax.cbrt)(c * 0 + x), None), x, length=30)[0]
    assert_close(sj.grad(lambda x: f(x).sum())(X), 1 + 60 * X)
    assert sj.explain(f, X).rules == ("cbrt",)


def test_a_built_in_rule_can_be_overridden():
    gradient = sj.grad(lambda x: jnp.sum(jnp.sin(x)))
    assert_close(gradient(X), np.cos(X))
    with pytest.raises(ValueError, match="built-in"):
        sj.defelemental(lax.sin_p, lambda x: (x,))
    sj.defelemental(lax.sin_p, lambda x: (x,), override=True)
    assert_close(gradient(X), X)


def test_an_unknown_primitive_uses_its_own_jvp_and_stays_sparse():
    cube = new_primitive("cube", lambda x: x**3)
    ad.primitive_jvps[cube] = lambda p, t: (cube.bind(*p), 3 * p[0] ** 2 * t[0])
    f = lambda x: cube.bind(x)
    assert_close(sj.jacobian(f, sparse=True)(X).data, 3 * X.ravel() ** 2)
    plan = sj.explain(f, X)
    assert plan.fallbacks == ("cube",)
    assert f"test_rules.py:{f.__code__.co_firstlineno}" in str(plan)


def test_an_unknown_linear_primitive_uses_its_own_transpose():
    shift = new_primitive("shift", lambda x: jnp.roll(x, 1, -1))
    ad.deflinear2(shift, lambda g, x: [jnp.roll(g, -1, -1)])
    batching.primitive_batchers[shift] = lambda x, d: (shift.bind(jnp.moveaxis(x[0], d[0], 0)), 0)
    f = lambda x: jnp.sum(shift.bind(x**2) * x)
    assert_close(sj.hessian(f)(X), jax.hessian(lambda x: jnp.sum(jnp.roll(x**2, 1, -1) * x))(X))


@pytest.mark.parametrize(
    "backward", [lambda g: jnp.clip(g, -0.5, 0.5), lambda g: g / jnp.linalg.norm(g)]
)
def test_a_backward_pass_that_is_not_linear_runs_as_written(backward):
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
    f = lambda x: jnp.sum(clipped(jnp.sin(x)) ** 3, 0)
    assert_close(sj.jacobian(f)(X), jax.jacrev(f)(X))
    assert_close(sj.grad(lambda x: f(x).sum())(X), jax.grad(lambda x: f(x).sum())(X))


def test_a_mapped_callback_that_vmap_would_map_again():
    outside = lambda row: jax.pure_callback(np.sin, row, row, vmap_method="sequential")
    f = lambda x: jnp.sum(x * lax.map(outside, lax.stop_gradient(x)))
    assert_close(sj.grad(f)(X), np.sin(X))


@jax.custom_jvp
def hidden_sin(y, k):
    """Its body has no derivative, and it also passes an integer on."""
    return lax.stop_gradient(jnp.sin(y)), k


@jax.custom_jvp
def linear(y):
    return y


hidden_sin.defjvp(
    lambda p, t: (hidden_sin(*p), (linear(jnp.cos(p[0]) * t[0]), np.zeros((), jax.dtypes.float0)))
)
linear.defjvp(lambda primals, tangents: (linear(*primals), linear(*tangents)))


def implicit_sin(y):
    solve = lambda *_: lax.stop_gradient(jnp.sin(y))
    return lax.custom_root(lambda z: z - jnp.sin(y), y, solve, lambda _, b: b)


@pytest.mark.parametrize(
    "sin",
    [
        lambda y: hidden_sin(y, 1)[0],
        jax.checkpoint(lambda y: lax.cond(y.sum() > 0, lambda: hidden_sin(y, 1)[0], lambda: y)),
        implicit_sin,
    ],
)
def test_a_hessian_keeps_a_true_rule_in_a_long_scan(sin):
    """jax 0.10.2 loses it, so the reference has no rule."""
    path = lambda sin: lambda x: lax.scan(lambda y, _: (y + 0.1 * sin(y), None), x, length=20)[0]
    found = sj.hessian(lambda x: jnp.sum(jax.vmap(path(sin))(x) ** 3), sparse=True)(X)
    expected = jax.hessian(lambda x: jnp.sum(path(jnp.sin)(x) ** 3))(X)
    assert_close(summed(found), expected.reshape(found.shape))


@pytest.mark.parametrize("backend", [FUSED, "xla"])
@pytest.mark.parametrize(
    "y", [lambda x: x[0] * x, lambda x: x[1] * jnp.tile(x, 3)[::-1] + 1e-3 * np.arange(9)]
)
def test_a_sort_whose_entries_share_a_factor(y, backend):
    """The two sides of its Hessian go through different indices, so neither is the other's copy."""
    x = jnp.array([0.7, 0.3, 0.5])
    found = sj.hessian(lambda x: jnp.sum(jnp.sin(jnp.sort(y(x)))), backend=backend)(x)
    assert_close(found, jax.hessian(lambda x: jnp.sum(jnp.sin(y(x))))(x))


NESTINGS = {
    "several outputs": lambda m, f: m.hessian(lambda x: f(x)[None]),
    "forward over grad": lambda m, f: jax.jacfwd(m.grad(f)),
    "reverse over hessian": lambda m, f: jax.jacrev(m.hessian(f)),
    "its own": lambda m, f: m.jacobian(m.grad(f)),
}


def stepped(sin, length, is_masked=False):
    def f(x):
        end = lax.scan(lambda y, _: (y + 0.1 * sin(y), None), x, length=length)[0]
        return jnp.sum(jnp.where(x > 0.5, end**3, x) if is_masked else end**3)

    return f


@pytest.mark.parametrize("nesting", NESTINGS.values(), ids=NESTINGS)
@pytest.mark.parametrize(("length", "is_masked"), [(3, False), (20, False), (20, True)])
def test_nested_derivatives_keep_a_true_rule_in_a_scan(nesting, length, is_masked):
    found, expected = (
        nesting(m, stepped(sin, length, is_masked))(X[0])
        for m, sin in ((sj, implicit_sin), (jax, jnp.sin))
    )
    assert_close(found, expected)


def test_a_rule_that_prints_is_kept_in_a_scan(capfd):
    @jax.custom_jvp
    def sin(y):
        jax.debug.print("step")
        return lax.stop_gradient(jnp.sin(y))

    sin.defjvps(lambda t, _, y: jnp.cos(y) * t)
    assert_close(sj.hessian(stepped(sin, 20))(X[0]), jax.hessian(stepped(jnp.sin, 20))(X[0]))
    jax.effects_barrier()
    assert "step" in capfd.readouterr().out


def test_a_rule_in_a_scan_may_get_its_value_and_tangent_from_one_call():
    both = jax.custom_jvp(lambda y, t: (jnp.sin(y), jnp.cos(y) * t))
    both.defjvp(lambda primals, tangents: jax.jvp(both.fun, primals, tangents))
    sin = jax.custom_jvp(jnp.sin)
    sin.defjvp(lambda primals, tangents: both(*primals, *tangents))
    for name in ("grad", "hessian"):
        expected = getattr(jax, name)(stepped(jnp.sin, 20))(X[0])
        assert_close(getattr(sj, name)(stepped(sin, 20))(X[0]), expected)


def with_backward(backward):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, g: (backward(x, g),))
    return lambda x: jnp.sum(1.5 * f(x))


@pytest.mark.parametrize(
    "backward",
    [
        lambda x, g: g + 0.1 * x,
        lambda x, g: 2 * x,
        lambda x, g: g + jnp.maximum(x, 0),
        lambda x, g: jnp.where(x > 0.6, g, 1.0),
        lambda x, g: g.astype(int).astype(float),
        lambda x, g: g.at[0].set(x[0]),
        lambda x, g: x.at[:1].multiply(g[:1], unique_indices=True),
        lambda x, g: g.at[jnp.arange(1, 5)].get(mode="fill", fill_value=1.0),
        lambda x, g: sum(lax.optimization_barrier((g, x))),
        lambda x, g: linear(g + x),
        lambda x, g: lax.cond(x.sum() > 0, lambda: x, lambda: g),
        lambda x, g: lax.scan(lambda c, _: (c + g, None), x, length=3)[0],
    ],
)
def test_a_backward_pass_keeps_its_constant_term(backward):
    f = with_backward(backward)
    assert_close(sj.grad(f)(X), backward(X, jnp.full_like(X, 1.5)))


@pytest.mark.parametrize("weight", [0, 1])
def test_a_constant_term_needs_no_cotangent(weight):
    """A weight decay reaches the rows that are not looked up."""
    decayed = jax.custom_vjp(lambda x: x)
    decayed.defvjp(lambda x: (x, x), lambda x, g: (g + 0.1 * x,))
    found = sj.grad(lambda x: weight * decayed(x)[1].sum())(X)
    assert_close(found, (0.1 * X).at[1].add(weight))


@pytest.mark.parametrize(
    "backward",
    [
        lambda x, g: jnp.where(x > 0.6, g * jnp.exp(x), 0),
        lambda x, g: jnp.zeros_like(x).at[1:].add(g[:-1] / x[1:]) + 0 * x,
        lambda x, g: jnp.pad(g[1:], ((0, 1), (0, 0))),
        lambda x, g: lax.cond(x.sum() > 0, lambda: g, lambda: jnp.zeros_like(g)),
        lambda x, g: lax.scan(lambda c, _: (c * x + g, None), jnp.zeros_like(g), length=3)[0],
        lambda x, g: jax.vjp(lambda x: jax.nn.softmax(x[::-1] * x), x)[1](g)[0],
    ],
)
def test_a_linear_backward_pass_is_fused(backward):
    f = with_backward(backward)
    assert_close(sj.grad(f)(X), backward(X, jnp.full_like(X, 1.5)), floor=1)
    assert not sj.explain(f, X).fallbacks


def test_a_function_with_a_ref_is_left_to_jax():
    def f(x):
        ref = jax.new_ref(jnp.zeros(3))
        ref[0] = x[0] ** 2
        return ref[...] * x

    with pytest.warns(UserWarning, match="through a Ref"):
        assert_close(sj.jacobian(f)(X[0]), np.diag([3 * X[0, 0] ** 2, 0, 0]))
    with pytest.raises(TypeError, match="through a Ref"):
        sj.jacobian(f, sparse=True)(X[0])


def test_a_direct_call_sees_a_rule_that_came_after_it():
    slopes = sj.grad(jax.jit(lambda x: jnp.sum(jax.lax.cbrt(x))))
    np.testing.assert_allclose(slopes(jnp.ones(2)), 1 / 3)
    sj.defelemental(jax.lax.cbrt_p, lambda x: (7 * x,))
    np.testing.assert_allclose(slopes(jnp.ones(2)), 7)


def test_a_rule_that_reads_the_bits_of_a_tangent_is_not_taken_for_zero():
    @jax.custom_jvp
    def negated(x):
        bits = jax.lax.bitcast_convert_type(x, jnp.uint64) ^ jnp.uint64(2**63)
        return jax.lax.bitcast_convert_type(bits, x.dtype)

    negated.defjvp(lambda primals, tangents: (negated(*primals), negated(*tangents)))
    with pytest.raises(TypeError, match="bits of a tangent"):
        sj.jacobian(negated, sparse=True)(jnp.ones(2))


def test_functions_that_newer_jax_makes_primitives_of():
    x, powers = jnp.array([0.3, 5.0]), np.arange(-1000, 1000)
    f = lambda x: jnp.ldexp(x, 3) + jnp.log2(x) + jnp.polyval(np.array([2.0, 0, 1]), x)
    assert_close(sj.jacobian(f)(x), np.diag(8 + 1 / (x * np.log(2)) + 4 * x))
    if hasattr(jax.lax, "log2"):  # older ones divide two logarithms, and are not exact
        rounded = sj.grad(lambda x, y: jnp.sum(x * jnp.ceil(jnp.log2(y))))
        np.testing.assert_array_equal(rounded(np.ones(len(powers)), 2.0**powers), powers)


def test_a_gradient_through_odeint_is_differentiated_again():
    """Its rule closes over arrays, and its backward pass calls it in a loop."""
    end = lambda k: odeint(lambda y, _: -y @ k, jnp.ones(1), jnp.linspace(0, 2, 20))[-1, 0]
    found = jax.grad(lambda k: sj.grad(end)(k).sum())(jnp.full((1, 1), 0.5))
    assert_close(found, np.full((1, 1), 4 / np.e), 1e-5)


def test_rules_that_a_traced_vmap_loses_are_left_to_jax():
    forces_only = jax.custom_jvp(lambda x: 0.0)
    forces_only.defjvps(lambda change, _, x: change * jnp.cos(x))
    shared = jax.custom_gradient(lambda x: (x, lambda g: lax.psum(g, "members")))
    x = X.ravel()
    for ruled, expected, remedy in (
        (forces_only, np.cos(x), "Add 0"),
        (shared, x.size, "custom_vjp"),
    ):
        f = lambda x, ruled=ruled: jax.vmap(ruled, axis_name="members")(x).sum()
        with pytest.warns(UserWarning, match=remedy):
            assert_close(sj.grad(f)(x), expected + 0 * x)
        with pytest.raises(TypeError, match=remedy):
            sj.hessian(f, sparse=True)(x)
