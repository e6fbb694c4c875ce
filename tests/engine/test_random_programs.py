"""On random programs, every order and both back ends agree with JAX.

To try new seeds for some minutes: PYTHONPATH=.:tests python -m engine.test_random_programs 20
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from engine.random_programs import random_program
from fuzzing import fuzz
from platforms import FUSED

import simjac as sj

ORDERS = ["auto", "forward", "reverse", "markowitz", "least_fill"]
ZERO = np.zeros((), int)


class Program:
    """JAX's own derivatives are in reverse, which a custom_vjp needs."""

    def __init__(self, seed, steps, long=False):
        self.f, self.x = random_program(seed, steps, long)
        self.energy = lambda x, zero: jnp.sum(jnp.sin(self.f(x, zero)))
        modes = jax.jacrev(self.f), jax.grad(self.energy), jax.jacrev(jax.grad(self.energy))
        found = jax.jit(lambda *args: [mode(*args) for mode in modes])(self.x, ZERO)
        if any(np.isnan(each).any() for each in found):
            # Under jit, XLA may round the operand of a max in two ways, and JAX then takes 0 / 0.
            found = [mode(self.x, ZERO) for mode in modes]
        self.jacobian, self.gradient, self.hessian = found

    def check_jacobian(self, **options):
        found = sj.jacobian(self.f, sparse=True, **options)(self.x, ZERO)
        assert_close(summed(found), self.jacobian.reshape(found.shape), floor=1)

    def check_energy(self, **options):
        assert_close(sj.grad(self.energy, **options)(self.x, ZERO), self.gradient, floor=1)
        found = sj.hessian(self.energy, sparse=True, **options)(self.x, ZERO)
        assert_close(summed(found), self.hessian.reshape(found.shape), floor=1)


@pytest.mark.parametrize("seed", range(12))
def test_random_program(seed):
    program = Program(seed, steps=6, long=seed % 4 == 3)
    vertices = sj.explain(program.f, program.x, ZERO).vertices
    for i, order in enumerate([*ORDERS, np.random.default_rng(seed).permutation(vertices)]):
        options = dict(order=order, backend=(FUSED, "xla")[(seed + i) % 2])
        if (i + seed // 2) % 2:
            program.check_jacobian(**options)
        if i == seed % 5:
            program.check_energy(**options)


def check_new_seed(seed):
    options = dict(order=ORDERS[seed % 5], backend="xla" if seed % 7 == 0 else "auto")
    program = Program(seed, steps=4 + seed % 3, long=seed % 2 == 1)
    program.check_jacobian(**options)
    program.check_energy(**options)


if __name__ == "__main__":
    fuzz(check_new_seed)
