"""Random stacks of transformations on random programs, with masks, ties and clamped reads.

The oracle is the same stack in JAX alone, on the program written so that JAX gets it right.
To try new seeds for some minutes: PYTHONPATH=.:tests python -m engine.test_random_stacks 20
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close
from engine.random_programs import random_program
from fuzzing import fuzz

import simjac as sj


def energy_of(seed, is_safe):
    """Its argument starts with three equal entries, which are the largest."""
    f, x = random_program(seed, steps=2 + seed % 3)
    start = np.r_[1.1, 1.1, 1.1, x.ravel()[:9]]

    def terms(z, zero):
        root = jnp.sqrt(jnp.where(z > 0.05, z, 1.0) if is_safe else z)
        beyond = np.array([1, len(z) + 3]) + zero * (seed % 2)
        clamped = z[jnp.minimum(beyond, len(z) - 1) if is_safe else beyond]
        y = jnp.where(z > 0.05, root, z * z) + 0.3 * jnp.max(z) ** 3 * clamped.prod()
        y = jnp.resize(jnp.sin(y), x.shape) + 0.1 * x
        return jnp.sin(f(y, zero))

    def energy(z, zero):
        if seed % 7 in (0, 2):  # too long to unroll
            step = lambda _, z: z + 0.003 * jnp.resize(terms(z, zero), z.shape)
            return jnp.sum(jnp.cos(jax.lax.fori_loop(0, 17, step, z)))
        return jnp.sum(terms(z, zero))

    return energy, start


def _weights(like):
    return np.cos(np.arange(like.size)).reshape(like.shape)


def _loss(g):
    return lambda z, zero: jnp.sum(jnp.sin(y := g(z, zero)) * _weights(y))


def _batch(count):
    scales = np.linspace(1, 1.02, count)[:, None]
    return lambda m, g: lambda z, zero: jax.vmap(g, (0, None))(scales * z, zero).mean(0)


def _along(g):
    return lambda z, zero: jax.jvp(lambda z: g(z, zero), (z,), (_weights(z),))[1]


def _there_and_back(m, g):
    def product(z, zero):
        y, pull = jax.vjp(lambda z: g(z, zero), z)
        return jax.linear_transpose(pull, y)((_weights(z),))[0]

    return product


def _sparse(derivative):
    return lambda *args: derivative(*args).todense()


def _matrix(m, name, g, **options):
    if m is sj:
        return _sparse(getattr(sj, name)(g, sparse=True, **options))
    dense = jax.jacrev(g if name == "jacobian" else jax.grad(g))
    return lambda z, zero: dense(z, zero).reshape(-1, z.size)


# Each takes the library, and a function of (z, zero) to an array.
PLAIN = [lambda m, g: jax.jit(g), lambda m, g: jax.checkpoint(g), _batch(2), _batch(66)]
DIFFERENTIATING = [
    lambda m, g: _along(g),
    lambda m, g: jax.grad(_loss(g)),
    lambda m, g: m.grad(_loss(g)),
    lambda m, g: _matrix(m, "jacobian", g),
    lambda m, g: jax.jacfwd(g),
    _there_and_back,
]


def stacked(m, seed):
    """The stack, and the point at which to take it."""
    rng = np.random.default_rng(seed)
    pick = lambda options: options[rng.integers(len(options))]
    energy, start = energy_of(seed, is_safe=m is jax)
    options = dict(backend="xla") if seed % 5 == 0 and m is sj else {}
    is_hessian = seed % 4 == 3
    g = _matrix(m, "hessian", energy, **options) if is_hessian else m.grad(energy, **options)
    steps = [pick(PLAIN) for _ in range(rng.integers(3))]
    steps = list(dict.fromkeys(steps))
    steps += [pick(DIFFERENTIATING) for _ in range(1 + (seed % 3 == 2 and not is_hessian))]
    for i in rng.permutation(len(steps)):
        g = steps[i](m, g)
    return g, start


@pytest.mark.parametrize("seed", [1, 3, 4, 6, 9])
def test_random_stack(seed):
    (ours, start), (theirs, _) = stacked(sj, seed), stacked(jax, seed)
    assert_close(jax.jit(ours)(start, 0), jax.jit(theirs)(start, 0), 1e-9, floor=1)


def check_any_seed(seed):
    try:
        test_random_stack(seed)
    except AssertionError:
        # Under jit, XLA may round the operand of a max in two ways, and JAX then misses a tie.
        (ours, start), (theirs, _) = stacked(sj, seed), stacked(jax, seed)
        found = jax.jit(ours)(start, 0)
        with jax.disable_jit():
            expected, nudged = (theirs(z, 0) for z in (start, start * (1 + 2**-52)))
        # Nor can any method do better than the last bit of the point allows.
        blur = np.abs(nudged - expected).max() / max(np.abs(expected).max(), 1)
        assert_close(found, expected, 1e-9 + min(10 * blur, 1e-6), floor=1)


if __name__ == "__main__":
    fuzz(check_any_seed)
