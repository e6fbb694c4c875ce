"""Derivatives through large batches of LAPACK calls, which could deadlock jaxlib's thread pool."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close

import simjac as sj


def matrices(*shape):
    return jnp.eye(shape[-1]) + 0.1 * np.random.default_rng(0).normal(size=(*shape, shape[-1]))


@pytest.mark.parametrize(
    "density, shape",
    [
        (jnp.linalg.inv, (1001, 6)),
        (lambda a: jnp.linalg.cholesky(a @ a.mT), (41, 49, 5)),
        (lambda a: jnp.linalg.qr(a)[1], (8001, 3)),
    ],
)
def test_hessians_of_large_batches(density, shape):
    f = lambda a: jnp.sum(density(a) ** 3)
    a = matrices(*shape)
    last = a.reshape(-1, *a.shape[-2:])[-1]
    found = sj.sparse.to_scipy(sj.hessian(f, sparse=True)(a)).tocsr()
    expected = jax.jit(jax.hessian(f))(last).reshape(last.size, -1)
    assert_close(found[-last.size :, -last.size :].toarray(), expected)


def test_a_large_batch_under_shard_map():
    f = lambda a: jnp.sum(jnp.linalg.inv(a) ** 3)
    a, mesh = matrices(500, 4), jax.make_mesh((1,), ("copies",), devices=jax.devices()[:1])
    blocks = lambda a: sj.hessian(f, sparse=True)(a).data
    spec = jax.P("copies")
    sharded = jax.jit(jax.shard_map(blocks, mesh=mesh, in_specs=spec, out_specs=spec))
    found = np.asarray(sharded(jax.device_put(a, jax.NamedSharding(mesh, spec))))
    assert_close(found[:256], jax.jit(jax.hessian(f))(a[0]).ravel())
