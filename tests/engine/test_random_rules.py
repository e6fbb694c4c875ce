"""Random custom rules, inside random control flow, under random derivatives.

Each rule is the true derivative of a body that hides it. So the oracle has no rule at all: it is
JAX's forward mode on the plain formula.
To try new seeds for some minutes: PYTHONPATH=.:tests python -m engine.test_random_rules 20
"""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close
from fuzzing import fuzz
from jax import lax
from jax.custom_derivatives import SymbolicZero

import simjac as sj

MIX = np.array([[0.9, 0.2, 0.0], [-0.3, 0.7, 0.1], [0.0, 0.4, 0.8]])
LONG = 18  # steps, which are not unrolled


def formula(x, k):
    return k * jnp.sin(MIX @ x)


def hidden(x, k):
    """It makes an array, closes over one, and has no derivative."""
    return lax.stop_gradient(formula(x, k)) + jnp.zeros(3)


def pushed(x, k, dx, dk):
    return dk * jnp.sin(MIX @ x) + k * jnp.cos(MIX @ x) * (MIX @ dx)


def pulled(x, k, g):
    return MIX.T @ (g * k * jnp.cos(MIX @ x)), g * jnp.sin(MIX @ x)


def forward_rule():
    f = jax.custom_jvp(hidden)
    f.defjvp(lambda values, changes: (f(*values), pushed(*values, *changes)))
    return f


def rule_that_reads_its_value():
    f = jax.custom_jvp(hidden)
    f.defjvps(lambda dx, _, x, k: pushed(x, k, dx, 0), lambda dk, y, x, k: dk * y / k)
    return f


def rule_with_zeros():
    f, dense = jax.custom_jvp(hidden), lambda t: jnp.zeros(3) if type(t) is SymbolicZero else t
    f.defjvp(lambda xs, ts: (f(*xs), pushed(*xs, *map(dense, ts))), symbolic_zeros=True)
    return f


def backward_rule():
    f = jax.custom_vjp(hidden)
    f.defvjp(lambda x, k: (f(x, k), (x, k)), lambda kept, g: pulled(*kept, g))
    return f


def backward_rule_with_options():
    """A static argument, an integer, a tree, and two results."""
    f = jax.custom_vjp(lambda _, n, own: (hidden(*own) * n, 2 * own[1]), nondiff_argnums=(0,))

    def backward(_, kept, cotangents):
        (n, own), (g, h) = kept, cotangents
        by_x, by_k = pulled(*own, g * n)
        return None, (by_x, by_k + 2 * h)

    f.defvjp(lambda name, n, own: (f(name, n, own), (n, own)), backward)
    return lambda x, k: (lambda y, twice: y / 2 + twice - 2 * k)(*f("name", 2, (x, k)))


def backward_rule_that_calls_another():
    f, inner = jax.custom_vjp(hidden), forward_rule()
    f.defvjp(lambda x, k: (inner(x, k), (x, k)), lambda kept, g: jax.vjp(inner, *kept)[1](g))
    return f


def rule_with_a_closure():
    @jax.custom_gradient
    def f(x, k):
        return formula(x, k), functools.partial(pulled, x, k)

    return f


def root():
    """Of y / k - sin(Mx)."""

    def f(x, k):
        residual = lambda y: y / k - jnp.sin(MIX @ x)
        solve = lambda linear, y: y / linear(jnp.ones(3))
        return lax.custom_root(residual, jnp.zeros(3), lambda *_: hidden(x, k), solve)

    return f


def linear_solve():
    def f(x, k):
        solve = lambda _, b: b * lax.stop_gradient(k) + jnp.zeros(3)
        return lax.custom_linear_solve(lambda y: y / k, jnp.sin(MIX @ x), solve, symmetric=True)

    return f


def elemental():
    value = lambda a, k: lax.stop_gradient(k * jnp.sin(a))
    f = sj.elemental(value, lambda a, k: (k * jnp.cos(a), jnp.sin(a)))
    return lambda x, k: f(MIX @ x, k)


RULES = [forward_rule, rule_that_reads_its_value, rule_with_zeros, backward_rule]
RULES += [backward_rule_with_options, backward_rule_that_calls_another, rule_with_a_closure]
RULES += [root, linear_solve, elemental]


def _scanned(steps, **options):
    def wrap(g):
        def f(x, k):
            step = lambda u, t: (0.7 * u + t * g(u, k), u)
            last, path = lax.scan(step, x, np.linspace(0.2, 0.4, steps), **options)
            return last + path.mean(0)

        return f

    return wrap


def _batched(batch):
    scales = np.linspace(0.8, 1.2, LONG)[:, None]
    return lambda g: lambda x, k: batch(lambda y: g(y, k), scales * x).mean(0)


def _counted(g):
    body = lambda k: lambda state: (state[0] + 1, 0.7 * state[1] + 0.3 * g(state[1], k))
    return lambda x, k: lax.while_loop(lambda state: state[0] < LONG, body(k), (0, x))[1]


def _indexed(g):
    def f(x, k):
        step = lambda i, rows: rows.at[i + 1].set(0.7 * rows[i] + 0.3 * g(rows[i], k))
        return lax.fori_loop(0, LONG, step, jnp.zeros((LONG + 1, 3)).at[0].set(x)).mean(0)

    return f


# Each takes a function of (x, k), and gives another.
LOOPS = [_scanned(LONG), _scanned(LONG, reverse=True, unroll=2), _scanned(2), _counted, _indexed]
LOOPS += [_batched(lax.map), _batched(lambda f, xs: jax.vmap(f)(xs))]
OTHERS = [
    jax.jit,
    jax.checkpoint,
    lambda g: lambda x, k: lax.cond(x[0] > -5, g, lambda x, k: x * k, x, k),
    lambda g: lambda x, k: jax.vmap(lambda y: lax.cond(y[0] > 9, jnp.add, g, y, k))(x[None])[0],
    lambda g: lambda x, k: g(x, np.array([0.6, 0.9, 1.2])) * k,
    lambda g: lambda x, k: g(jnp.full(3, 0.4), k) * x,
    lambda g: lambda x, k: g(k, k) + 0.5 * x,
    lambda g: lambda x, k: jnp.where(x > 0.45, g(x, k), x * k),
]


def _mapped(g):
    """The members share k."""
    return lambda z: jax.vmap(lambda x: g((x, z[1])))(jnp.stack([z[0], 1.1 * z[0]]))


def _scalar(g):
    return lambda z: jnp.sum(jnp.sin(_flat(g(z))))


def _flat(tree):
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


def _sparse(f):
    return lambda z: sj.hessian(f, sparse=True)(z).todense()


_first, _second = jax.jacfwd, lambda f: jax.jacfwd(jax.jacfwd(f))
# Each is ours, and then the oracle's.
DERIVATIVES = [
    (sj.grad, _first),
    (sj.hessian, _second),
    (_sparse, lambda f: lambda z: _second(lambda y: f((y[:3], y[3:])))(_flat(z))),
    (lambda f: sj.hessian(f, backend="xla"), _second),
    (lambda f: jax.jacrev(sj.grad(f)), _second),
    (lambda f: jax.jacfwd(sj.grad(f)), _second),
    (lambda f: jax.jacrev(_mapped(sj.grad(f))), lambda f: _first(_mapped(_first(f)))),
    (
        lambda f: jax.jacrev(_mapped(lambda z: sj.value_and_grad(f)(z)[0])),
        lambda f: _first(_mapped(f)),
    ),
    (lambda f: jax.grad(_scalar(sj.hessian(f))), lambda f: _first(_scalar(_second(f)))),
    (lambda f: sj.hessian(_scalar(sj.grad(f))), lambda f: _second(_scalar(_first(f)))),
]


def case(seed):
    rng = np.random.default_rng(seed)
    pick = lambda options: options[rng.integers(len(options))]
    layers = [pick(LOOPS) for _ in range(1 + (seed % 3 == 0))]
    layers += [pick(OTHERS) for _ in range(rng.integers(3))]
    return pick(RULES), [layers[i] for i in rng.permutation(len(layers))], pick(DERIVATIVES)


@pytest.mark.parametrize("seed", [1, 2, 4])
def test_random_rule(seed):
    rule, layers, (ours, theirs) = case(seed)

    def loss(g):
        g = functools.reduce(lambda g, layer: layer(g), layers, g)
        return lambda z: jnp.sum(jnp.cos(g(*z)) * z[0])

    z = np.array([0.3, 0.5, 0.7]), np.array([0.8, 1.0, 1.3])
    found, expected = jax.jit(ours(loss(rule())))(z), jax.jit(theirs(loss(formula)))(z)
    assert_close(_flat(found), _flat(expected), floor=1)


def test_a_result_that_the_members_share_counts_once():
    f, x = backward_rule_with_options(), jnp.linspace(0, 1, 12).reshape(4, 3)
    loss = lambda f: lambda k: jnp.sum(jax.vmap(f, (0, None))(x, k) ** 2)
    try:
        found = sj.grad(loss(f))(jnp.ones(3))
    except TypeError as error:  # from 0.12, JAX refuses it
        assert "shared across the batch" in str(error)
    else:
        assert_close(found, jax.grad(loss(formula))(jnp.ones(3)))


def _forces_alone(with_aux):
    """A model that gives no energy, so that `vmap` takes its value for shared."""
    value = lambda x: (jnp.zeros(()), x**2) if with_aux else jnp.zeros(())
    model = jax.custom_vjp(value)
    model.defvjp(
        lambda x: (value(x), x), lambda x, g: (x * g[0] + 2 * x * g[1] if with_aux else x * g,)
    )
    return jax.vmap(model)


def test_a_shared_result_whose_members_differ_gives_no_number():
    x = jnp.array([1.0, 2.0, 4.0])
    for loss in lambda x: _forces_alone(False)(x) @ x, lambda x: sum(_forces_alone(True)(x)) @ x:
        with pytest.raises(TypeError, match="shared across the batch"):
            sj.grad(loss)(x)


def test_a_backward_pass_may_flatten_a_shared_cotangent_with_the_others():
    def backward(x, cotangents):
        flat = jnp.nan_to_num(jnp.stack(cotangents))
        return flat[0] * jnp.cos(x), 2 * flat[1]

    f = jax.custom_vjp(lambda x, k: (jnp.sin(x), 2 * k))
    f.defvjp(lambda x, k: (f(x, k), x), backward)
    x = jnp.array([1.0, 2.0, 4.0])
    loss = lambda x: sum(jax.vmap(f, (0, None))(x, 3.0)) @ x
    try:
        assert_close(sj.grad(loss)(x), x * np.cos(x) + np.sin(x) + 6)
    except TypeError as error:  # from 0.12, JAX refuses it
        assert "has a primal output that is shared" in str(error)


def test_a_numpy_array_may_be_mapped_straight_into_a_rule():
    """JAX can differentiate that, but some versions cannot trace it."""
    f, x = backward_rule_with_options(), np.linspace(0, 1, 12).reshape(4, 3)
    loss = lambda f: lambda k: jnp.sum(jax.vmap(f)(x, k) ** 2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "JAX cannot trace a vmap")
        assert_close(sj.grad(loss(f))(1 + x), jax.grad(loss(formula))(1 + x))


def check_any_seed(seed):
    """JAX refuses that, and a backward pass in a `while` that a `cond` keeps whole."""
    try:
        test_random_rule(seed)
    except TypeError as error:
        if "shared across the batch" not in str(error) and "lax.while_loop" not in str(error):
            raise


if __name__ == "__main__":
    fuzz(check_any_seed)
