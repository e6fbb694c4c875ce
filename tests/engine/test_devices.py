"""Derivatives inside and round `shard_map`, and along the named axis of a `vmap`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, run_on_devices
from jax import lax

import simjac as sj

X, W = jnp.linspace(0.3, 2, 4), jnp.array([0.5, 0.7])
COLLECTIVES = {
    "sum": lambda x: lax.psum(x, "i"),
    "halo": lambda x: lax.ppermute(x, "i", [(0, 1), (1, 0)]),
    "in a loop": lambda x: lax.fori_loop(0, 20, lambda _, y: y + lax.pmean(y, "i") / 20, x),
}


def energy(x, w):
    end = lax.scan(lambda y, _: (y + 0.1 * jax.nn.softplus(w * y), None), x, length=20)[0]
    return jnp.sum(jnp.sin(end * x))


def bonds(x):
    return lax.fori_loop(0, 39, lambda i, total: total + (x[i + 1] * x[i]) ** 2, 0 * x[0])


def chain(x, _):
    """Its reads could leave the loop, round a call that has the types of `shard_map`."""
    x = jnp.tile(x, 10)
    return lax.fori_loop(0, 20, lambda i, y: jax.nn.softplus(y * x[i]), x[0]) ** 2


def watched(x, w):
    jax.debug.callback(lambda x: None, x)
    return energy(x, w)


def exchanging(x, w):
    halo = lax.ppermute(x, "i", [(0, 1), (1, 0)])
    return lax.psum(jnp.sum(jnp.sin(x * halo * w)), "i") * jnp.sum(w**2)


def spectral(x, w):
    matrix = jnp.outer(x, w) + jnp.diag(x * x)
    values, vectors = sj.linalg.eigh(matrix)
    total = sj.linalg.spectral_sum(lambda y: jnp.sin(x[0] * w[1] * y), matrix)
    return values[0] * vectors[0, 0] ** 2 + sj.linalg.polar(matrix)[0][0, 1] + total


def lowest(x, w):
    """Its backward loop reads residuals that differ between devices, but have plain types."""
    step = lambda y, _: (jnp.linalg.eigvalsh(jnp.diag(w) + y * jnp.outer(x, x) / 4)[0] + y, None)
    return lax.scan(step, x[0], length=17)[0] ** 2


def of_a_stack(x):
    matrices = x[:, None] * x[:, :, None] + np.diag([1.0, 3])
    values, vectors = sj.linalg.eigh(matrices)
    assert jax.typeof(vectors) == jax.typeof(matrices) and jax.typeof(values) == jax.typeof(x)
    return jnp.sum(values * vectors[:, 0] ** 2) + sj.linalg.matrix_function(jnp.sin, matrices).sum()


def assert_same(program):
    """`program` takes the library, and gives a function of X and W. Types are compared too."""

    def run(m, *args):
        types = []
        seen = lambda found: types.append(jax.tree.map(jax.typeof, found)) or found
        return jax.jit(program(m, seen))(*args), types

    def check(*args):
        (found, types), (expected, their_types) = run(sj, *args), run(jax, *args)
        jax.tree.map(assert_close, found, expected)
        assert types == their_types

    return check


def check_shard_map():
    mesh = jax.sharding.Mesh(jax.devices(), "i")
    split, whole = jax.P("i"), jax.P()

    def sharded(f):
        stacked = lambda x, w: jax.tree.map(lambda leaf: leaf[None], f(x, w))
        return jax.shard_map(stacked, mesh=mesh, in_specs=(split, whole), out_specs=split)

    def outer(f):
        loss = lambda *a: sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(sharded(f)(*a)))
        return jax.value_and_grad(loss, (0, 1))

    both, short = (0, 1), lambda x, w: jnp.sum(jax.nn.softplus(x * w) ** 2)
    closing = lambda m, x, w: m.grad(lambda y: short(x, y))(w)
    for program in [
        lambda m, seen: m.grad(lambda x, w: sharded(energy)(x, w).sum()),
        lambda m, seen: outer(lambda x, w: seen(m.value_and_grad(energy, both)(x, w))),
        lambda m, seen: outer(lambda x, w: seen(m.value_and_grad(exchanging, both)(x, w))),
        lambda m, seen: outer(lambda x, w: seen(m.grad(chain)(x, w))),
        lambda m, seen: outer(lambda x, w: seen(m.grad(lowest)(x, w))),
        lambda m, seen: outer(lambda x, w: seen(m.grad(watched)(x, w))),
        lambda m, seen: outer(lambda x, w: seen(closing(m, x, w))),
        lambda m, seen: sharded(lambda x, w: seen(m.hessian(short, both)(x, w))),
        lambda m, seen: sharded(lambda x, w: seen(m.jacobian(jnp.multiply, both)(x, w))),
        lambda m, seen: sharded(lambda x, w: jax.vmap(m.grad(short), (0, None))(x[None], w)),
    ]:
        assert_same(program)(X, W)
    members = lambda f: jax.jit(jax.vmap(f, (0, None)))(X.reshape(2, 2), W)
    summed = members(jax.hessian(short, 1)).sum(0)
    matrix = lambda x, w: sj.hessian(short, 1, sparse=True)(x, w).todense()
    assert_close(jax.jit(sharded(matrix))(X, W)[1], summed)
    chains, entries = jnp.linspace(0, 1, 80), lambda x, _: sj.hessian(bonds, sparse=True)(x).data
    expected = jax.jit(jax.vmap(jax.hessian(bonds)))(chains.reshape(2, 40))
    band = np.nonzero(np.tri(40, k=1) - np.tri(40, k=-2))
    assert_close(jax.jit(sharded(entries))(chains, W), expected[:, *band])
    by_x, by_w = members(jax.grad(spectral, both))
    for m in (sj, jax):
        found = jax.jit(sharded(m.grad(spectral, both)))(X, W)
        assert_close(found[0], by_x), assert_close(found[1][0], by_w.sum(0))


def check_a_degenerate_matrix_on_one_device():
    def loss(a, weights):
        w, v = sj.linalg.eigh(a)
        return jnp.sum(weights * ((v * w**2) @ v.T))

    mesh, split = jax.sharding.Mesh(jax.devices(), "i"), jax.P("i")
    a = np.stack([np.eye(4), np.diag([1.0, 2, 4, 7]) + 0.1])
    weights = np.arange(16.0).reshape(4, 4) % 5
    # The gradient in the shared weights is a sum over the devices, so they must search in step.
    slopes = sj.grad(lambda a, weights: loss(a[0], weights), (0, 1))
    specs = dict(in_specs=(split, jax.P()), out_specs=(split, jax.P()))
    found = jax.jit(jax.shard_map(slopes, mesh=mesh, **specs))(a, weights)
    squared = lambda a, weights: jnp.sum(weights * jnp.linalg.matrix_power((a + a.mT) / 2, 2))
    for x, expected in zip(found, jax.grad(squared, (0, 1))(a, weights)):
        np.testing.assert_allclose(x, expected, atol=1e-8)


def check_a_limit_through_shard_map():
    def inverse(a):
        w, v = jnp.linalg.eigh(a)
        return (v / w) @ v.T

    def own(inverse, stack):
        residual = lambda x: x - inverse(stack[0])
        root = lax.custom_root(residual, stack[0], lambda f, x: x - f(x), lambda g, y: y)
        return lax.cond(root[0, 0] > 0, lambda: inverse(root + 1), lambda: root)[None]

    specs = dict(in_specs=jax.P("i"), out_specs=jax.P("i"))
    sharded = partial(jax.shard_map, mesh=jax.sharding.Mesh(jax.devices(), "i"), **specs)
    loss = lambda inverse, a: jnp.sum(jnp.sin(sharded(partial(own, inverse))(a)))
    a = np.stack([np.eye(3), np.diag([1.0, 2, 3])])
    expected = jax.jit(jax.grad(partial(loss, lambda a: jnp.linalg.inv((a + a.T) / 2))))(a)
    np.testing.assert_allclose(jax.jit(sj.grad(partial(loss, inverse)))(a), expected, atol=1e-8)


def check_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))):
        rows = jax.device_put(np.linspace(0.3, 2, 8).reshape(4, 2), jax.P("i"))
        w = np.asarray(W)
        pushed = lambda g: lambda x, w: jax.jvp(lambda x: g(x, w), (x,), (x,))
        batched = lambda f: jax.vmap(f, (0, None))
        for program in [
            lambda m, seen: lambda x, w: seen(pushed(m.value_and_grad(energy, (0, 1)))(x, w)),
            lambda m, seen: lambda x, w: seen(batched(m.grad(energy))(x, w)),
            lambda m, seen: jax.grad(lambda x, w: batched(m.grad(energy))(x, w).sum(), (0, 1)),
            lambda m, seen: lambda x, w: seen(m.grad(lambda x: batched(spectral)(x, w).sum())(x)),
            lambda m, seen: lambda x, w: seen(m.grad(of_a_stack)(x)),
        ]:
            assert_same(program)(rows, w)


def test_on_two_devices():
    run_on_devices("engine.test_devices", 2)


def mapped(f):
    return jax.vmap(f, axis_name="i")(X.reshape(2, 2))


@pytest.mark.parametrize("collective", COLLECTIVES.values(), ids=COLLECTIVES)
def test_through_a_collective(collective):
    f = lambda x: jnp.sin(x * collective(x**2))
    total = lambda x: jnp.sum(f(x))
    assert_close(mapped(sj.grad(total)), mapped(jax.grad(total)))
    with pytest.warns(UserWarning, match="other members of a mapped axis"):
        assert_close(mapped(sj.jacobian(f)), mapped(jax.jacobian(f)))
    with pytest.raises(TypeError, match="Compute it outside the function"):
        mapped(lambda x: sj.hessian(total, sparse=True)(x).data)


@pytest.mark.parametrize("collective", COLLECTIVES.values(), ids=COLLECTIVES)
def test_a_collective_that_is_not_differentiated_stays_sparse(collective):
    f = lambda x, y: jnp.sin(x) * collective(y) * (1 + lax.axis_index("i"))
    found = mapped(lambda x: sj.jacobian(f, sparse=True)(x, x).data)
    assert_close(found, mapped(lambda x: jnp.diag(jax.jacfwd(f)(x, x))))


def test_a_while_with_a_collective_has_no_gradient():
    step = lambda state: (state[0] + 1, jnp.sin(lax.psum(state[1] ** 2, "i") * state[1]))
    f = lambda x: lax.while_loop(lambda state: state[0] < 3, step, (0, x))[1].sum()
    with pytest.raises(ValueError, match="holds a collective"):
        mapped(sj.grad(f))


def test_a_collective_in_a_backward_pass():
    shared = jax.custom_vjp(lambda x: x)
    shared.defvjp(lambda x: (x, None), lambda _, g: (lax.psum(g, "i"),))
    found = mapped(sj.grad(lambda x: jnp.sum(shared(x) ** 2)))
    assert_close(found, jnp.tile(2 * (X[:2] + X[2:]), (2, 1)))


if __name__ == "__main__":
    check_shard_map()
    check_a_degenerate_matrix_on_one_device()
    check_a_limit_through_shard_map()
    check_an_explicit_mesh()
