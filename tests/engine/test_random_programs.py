"""On random programs, every order and both back ends agree with JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from engine.random_programs import random_program

import simjac as sj


def check(seed):
    f, x = random_program(seed, steps=6)
    energy = lambda x, zero: jnp.sum(jnp.sin(f(x, zero)))
    zero = np.zeros((), int)
    modes = lambda *args: (
        jax.jacfwd(f)(*args),
        jax.grad(energy)(*args),
        jax.hessian(energy)(*args),
    )
    jacobian, gradient, hessian = jax.jit(modes)(x, zero)
    shuffled = np.random.default_rng(seed).permutation(sj.explain(f, x, zero).vertices)
    for i, order in enumerate(["auto", "forward", "reverse", "markowitz", "least_fill", shuffled]):
        options = dict(order=order, backend=("native", "xla")[(seed + i) % 2])
        found = sj.jacobian(f, sparse=True, **options)(x, zero)
        assert_close(summed(found), jacobian.reshape(found.shape), floor=1)
        if i == seed % 5:
            assert_close(sj.grad(energy, **options)(x, zero), gradient, floor=1)
            found = sj.hessian(energy, sparse=True, **options)(x, zero)
            assert_close(summed(found), hessian.reshape(found.shape), floor=1)


@pytest.mark.parametrize("seed", range(12))
def test_random_program(seed):
    check(seed)
