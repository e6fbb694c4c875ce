"""Inside `shard_map` each device has a problem of its own, whose answer here is a closed form.

Each case takes a positive number p, and gives simjac's answer and the right one.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import run_on_devices
from jax import P, lax
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose

import simjac as sj

PS, ORIGIN, V = jnp.array([0.7, 1.3]), np.zeros((1, 3)), np.array([1.0, 2, 4])


@jax.custom_vjp
def sine(y):
    return jnp.sin(y)


sine.defvjp(lambda y: (jnp.sin(y), y), lambda y, cotangent: (cotangent * jnp.cos(y),))


def springs(x, cell, k, neighbor):
    """Between the nearest atoms of a cubic lattice, stretched from 0.9 to 1."""
    r = jnp.linalg.norm(x[neighbor.j] - x[neighbor.i] + neighbor.shift @ cell, axis=-1)
    return jnp.sum(jnp.where(r < 1.2, k * (r - 0.9) ** 2 / 4, 0))


def stress(p):
    return sj.crystal.stress(springs, ORIGIN, np.eye(3), p, cutoff=1.2)[0, 0], p / 10


def band(p):
    closing = lambda x, cell, neighbor: springs(x, cell, p, neighbor)
    options = dict(cutoff=1.2, masses=1 + p, supercell=(3, 1, 1))
    found = sj.crystal.phonons(closing, ORIGIN, np.eye(3), **options)
    return found.eigenvalues(np.array([1 / 3, 0, 0]))[2], 3 * p / (1 + p)


def root_with_rules(p):
    """Its loop's carry varies only if x does, and its rules are traced with types."""
    scaled = lambda x: lax.fori_loop(0, 2, lambda _, y: y * p, x)
    residual = lambda x: jax.nn.softplus(scaled(x)) + sine(scaled(x) - 1) - jax.nn.softplus(1.0)
    return sj.simulate.root(residual, 0.9 / p[None] ** 2)[0], p**-2


def thermostat(p):
    """Friction alone, on one free atom."""
    start = ORIGIN, None, 1.0, np.ones((1, 3)), None
    options = dict(kT=0.0, friction=p, key=jax.random.key(0))
    run = sj.simulate.nvt(lambda x: 0 * x.sum(), *start, 0.1, 2, **options)
    return run.momentum[0, 0], jnp.exp(-0.2 * p)


def shifted(p, x):
    return p * jnp.roll(x, 1)


def transposed(p):
    return (sj.sparse.Operator(shifted, p, (3, 3)).T @ (p * V))[0], 2 * p**2


def with_a_pullback(p):
    """The matvec reaches its param through its closure, and it must count once."""
    pullback = lambda p, x, y_bar: (y_bar @ jnp.roll(x, 1), p * jnp.roll(y_bar, -1))
    operator = sj.sparse.Operator(lambda _, x: shifted(p, x), p, (3, 3), pullback=pullback)
    return (operator @ V)[0], 4 * p


def lowest(p):
    operator = sj.sparse.Operator(lambda p, x: p**2 * np.arange(1.0, 9) * x, p, (8, 8))
    return sj.linalg.eigsh(operator, k=1, which="SA")[0][0], p**2


def function_of_a_matrix(p):
    found = sj.linalg.matrix_function(lambda w: sine(p * w), p * (1 - np.eye(2)))
    return found[0, 1], jnp.sin(p**2)


def factored(p):
    matrix = BCOO((p * V, np.arange(3).repeat(2).reshape(3, 2)), shape=(3, 3))
    return sj.sparse.logdet(matrix) + sj.sparse.solve(matrix, V)[1], jnp.log(8 * p**3) + 1 / p


def rock_salt(p):
    x, cell = np.array([[0.0, 0, 0], [1, 0, 0]]), 1 - np.eye(3)
    return sj.energies.ewald(x, cell, p * np.array([1, -1]), tol=1e-10), -1.747564594633 * p**2


def turned(p):
    """An `elemental` with one operand that is the same for the whole batch."""
    return sj.quaternion.apply(np.array([0.0, 0, 0, 1]), p * V)[1] ** 3, -8 * p**3


def mesh_of(shape, kind=jax.sharding.AxisType.Auto):
    devices = jax.devices()[: np.prod(shape)]
    return jax.make_mesh(shape, tuple("ij"[: len(shape)]), (kind,) * len(shape), devices=devices)


def assert_right(case, transformed):
    found, expected = (transformed(lambda p, k=k: case(p)[k]) for k in (0, 1))
    jax.tree.map(partial(assert_allclose, rtol=1e-7, err_msg=case.__name__), found, expected)


def with_outer_gradient(f):
    """By each device's own number, and by one that they share."""
    specs = dict(mesh=mesh_of((2,)), in_specs=(P("i"), P()), out_specs=P("i"))
    each = jax.shard_map(lambda p, w: f(p[0] * w)[None], **specs)
    return jax.jit(jax.value_and_grad(lambda *a: each(*a) @ V[:2], (0, 1)))(PS, 1.0)


def check_each_device():
    cases = stress, band, root_with_rules, thermostat, transposed, with_a_pullback, lowest
    for case in (*cases, function_of_a_matrix, factored, rock_salt):
        assert_right(case, with_outer_gradient)


def check_two_axes():
    """The energy closes over values that vary along one axis, the other, and neither."""

    def loss(a, b, w):
        energy = lambda x: jnp.sum(jnp.exp(x) - (a * w + lax.axis_index("j")) * b * x)
        return sj.simulate.minimize(energy, np.zeros(1))[:, None]

    specs = dict(in_specs=(P("i"), P("j"), P()), out_specs=P("i", "j"))
    each = jax.shard_map(loss, mesh=mesh_of((2, 2)), **specs)
    right = lambda a, b, w: jnp.log((a[:, None] * w + np.arange(2)) * b)
    slopes = lambda f: jax.jit(jax.grad(lambda *a: jnp.sum(f(*a) ** 2), (0, 1, 2)))(PS, PS + 1, 2.0)
    jax.tree.map(assert_allclose, slopes(each), slopes(right))


def check_without_jit_or_types():
    specs = dict(mesh=mesh_of((2,)), in_specs=P("i"), out_specs=P("i"))
    each = partial(jax.shard_map, lambda p: stress(p[0])[0][None], **specs)
    assert_allclose(each()(PS), PS / 10)
    assert_allclose(jax.jit(each(check_vma=False))(PS), PS / 10)


def check_a_function_of_all_devices():
    total = lambda *args, neighbor: lax.psum(springs(*args, neighbor), "i")
    on = lambda x, p: sj.crystal.stress(total, x, np.eye(3), p[0], cutoff=1.2)
    shared = partial(jax.shard_map, mesh=mesh_of((2,)), in_specs=P("i"), out_specs=P())
    assert_allclose(jax.jit(shared(partial(on, ORIGIN)))(PS)[0, 0], PS.sum() / 10)
    with pytest.raises(ValueError, match="stress found a function that exchanges values"):
        jax.jit(shared(lambda p: on(ORIGIN + p, p)))(PS)


def check_an_explicit_mesh():
    with jax.set_mesh(mesh_of((2,), jax.sharding.AxisType.Explicit)):
        split = jax.device_put(PS, P("i"))
        for case in lowest, factored, turned:
            assert_right(case, lambda f: jax.jit(jax.vmap(jax.value_and_grad(f)))(split))
        pair = jax.device_put(np.array([[0.0, 0, 0], [1, 0, 0]]), P("i"))
        assert_allclose(jax.jit(sj.grad(sj.energies.lennard_jones))(pair)[:, 0], [24, -24])


def test_on_four_devices():
    run_on_devices("test_each_device", 4)


if __name__ == "__main__":
    check_each_device()
    check_two_axes()
    check_without_jit_or_types()
    check_a_function_of_all_devices()
    check_an_explicit_mesh()
