"""Derivatives inside and round `shard_map`, and along the named axis of a `vmap`."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from engine.checks import assert_close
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


def watched(x, w):
    jax.debug.callback(lambda x: None, x)
    return energy(x, w)


def check_two_devices():
    mesh = jax.sharding.Mesh(jax.devices(), "i")
    split, whole = jax.P("i"), jax.P()
    sharded = lambda f: jax.shard_map(f, mesh=mesh, in_specs=(split, whole), out_specs=split)
    programs = [
        lambda m: m.grad(lambda x, w: sharded(lambda x, w: energy(x, w)[None])(x, w).sum()),
        lambda m: jax.grad(lambda x, w: jnp.sum(sharded(m.grad(energy))(x, w) ** 2), (0, 1)),
        lambda m: jax.grad(lambda x, w: jnp.sum(sharded(m.grad(watched))(x, w))),
        lambda m: sharded(lambda x, w: jax.vmap(m.grad(energy), (0, None))(x[None], w)),
    ]
    for program in programs:
        jax.tree.map(assert_close, jax.jit(program(sj))(X, W), jax.jit(program(jax))(X, W))
    own = jnp.concatenate([jax.grad(energy, 1)(x, W) for x in X.reshape(2, 2)])
    assert_close(jax.jit(sharded(sj.grad(energy, 1)))(X, W), own)


def test_on_two_devices():
    settings = dict(PYTHONPATH=os.pathsep.join(sys.path), JAX_NUM_CPU_DEVICES="2")
    environment = {**os.environ, **settings, "JAX_ENABLE_X64": "1"}
    subprocess.run([sys.executable, "-m", "engine.test_devices"], env=environment, check=True)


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


def test_a_collective_in_a_backward_pass():
    shared = jax.custom_vjp(lambda x: x)
    shared.defvjp(lambda x: (x, None), lambda _, g: (lax.psum(g, "i"),))
    found = mapped(sj.grad(lambda x: jnp.sum(shared(x) ** 2)))
    assert_close(found, jnp.tile(2 * (X[:2] + X[2:]), (2, 1)))


if __name__ == "__main__":
    check_two_devices()
