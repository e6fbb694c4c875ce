"""Compact sums and mirrored products give the same matrix as JAX, on any mesh.

To try new meshes for some minutes: PYTHONPATH=.:tests python -m engine.test_assembly 5
"""

from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, check_hessian, summed
from fuzzing import fuzz
from platforms import FUSED

import simjac as sj
from benchmarks import fields, workloads
from simjac._engine import tuning
from simjac._engine.derivative import Derivative
from simjac._engine.passes import rims

NODES = 40


@contextmanager
def at_any_size():
    """Meshes small enough for JAX's dense derivative would otherwise not be worth it."""
    costs = dict(KERNEL_COST=0, BLOCK_COPY_COST=-np.inf, FEW_SHARED_BLOCKS=0.4)
    with mock.patch.multiple(tuning, MIN_MIRRORED_ENTRIES=1, **costs):
        yield


def random_mesh(rng, corners):
    """Elements in any orientation, perhaps repeated, or with one node at two corners."""
    if corners == 2 and rng.random() < 0.7:
        pairs = np.transpose(np.triu_indices(NODES, 1))
        mesh = rng.permuted(pairs[rng.random(len(pairs)) < 0.2], axis=1)
    else:
        mesh = np.array([rng.choice(NODES, corners, replace=False) for _ in range(90)])
    flaw = rng.integers(5)
    if flaw == 0:
        mesh[3] = mesh[7, ::-1]
    elif flaw == 1:
        mesh[5, 0] = mesh[5, 1]
    return mesh if rng.random() < 0.7 else np.sort(mesh)


def random_problem(seed):
    """A function of (x, extra pairs), its input, and whether it is an energy."""
    rng = np.random.default_rng(seed)
    size, corners = rng.choice([1, 2, 3, 3, 4]), rng.choice([2, 2, 2, 3, 4])
    mesh, weights = random_mesh(rng, corners), rng.normal(size=(corners, size))
    is_used = rng.random(len(mesh)) < rng.choice([0.8, 1, 1])
    has_traced, height = rng.random() < 0.2, rng.choice([size, 1 + size % 3])
    kind = ["energy", "two stages", "springs", "residual"][seed % 4]

    def f(x, extra):
        local = x[mesh]
        strain = jnp.sum(weights * jnp.sin(local), (1, 2)) * jnp.sum(local[:, 0] * local[:, 1], 1)
        strain = jnp.where(is_used & (local[:, 0, 0] < 1), strain, 0)
        total = jnp.sum((x[extra[0]] * x[extra[1]]) ** 2) if has_traced else 0.0
        if kind == "residual":
            forces = strain[:, None, None] * np.arange(1, 1 + corners * height).reshape(corners, -1)
            return jnp.zeros((NODES, height)).at[mesh].add(forces)
        if kind == "two stages":
            return total + jnp.sum(jnp.cos(jnp.zeros(NODES).at[mesh[:, 0]].add(strain)))
        if kind == "springs":  # only the diagonal varies
            return total + jnp.sum(jnp.sum(weights * local, (1, 2)) ** 2) + jnp.sum(x.sum(1) ** 4)
        return total + jnp.sum(jnp.cos(strain))

    return f, (rng.normal(size=(NODES, size)), rng.integers(NODES, size=(2, 9))), kind != "residual"


def check(seed):
    f, args, is_energy = random_problem(seed)
    name = "hessian" if is_energy else "jacobian"
    with at_any_size():
        found = getattr(sj, name)(f, sparse=True, backend="auto" if seed % 5 else "xla")(*args)
    assert_close(summed(found), jax.jit(getattr(jax, name)(f))(*args).reshape(found.shape))


@pytest.mark.parametrize("seed", range(24))
def test_random_mesh(seed):
    check(seed)


def kernels(f, x):
    return Derivative(f, "hessian", 0, sparse=True).compiled(x).steps


@pytest.mark.parametrize(
    ("make", "in_place", "entries"),
    [
        (lambda: workloads.lennard_jones(7), True, 2 * 9 + 2 * 6),
        (lambda: workloads.neo_hookean(7), False, 12 * 13 // 2),
    ],
)
def test_an_element_adds_one_triangle(make, in_place, entries):
    f, x, _ = make()
    first, last = kernels(f, x)
    assert [len(loop.stores) for loop in first.loops] == [entries]
    assert bool(last.bases) == in_place
    found = check_hessian(f, x)
    np.testing.assert_array_equal(found, found.T)


PAIRS = np.transpose(np.triu_indices(NODES, 1))[::3]
X = np.random.default_rng(0).normal(size=(NODES, 2))


def bonds(x):
    return jnp.exp(-jnp.sum((x[PAIRS[:, 0]] - x[PAIRS[:, 1]]) ** 2, 1))


def densities(x):
    return jnp.ones(NODES).at[PAIRS].add(bonds(x)[:, None])


@pytest.mark.parametrize("backend", [FUSED, "xla"])
def test_the_edges_of_a_grid_have_a_loop_of_their_own(backend):
    area = lambda u: jnp.sum(jnp.sqrt(1 + sum(jnp.maximum(g, g**2) for g in jnp.gradient(u))))
    with mock.patch.object(rims, "Loop", wraps=rims.Loop) as made:
        check_hessian(area, np.random.default_rng(0).normal(size=(20, 21)), backend=backend)
    assert 2 * (20 + 21) - 4 in [call.args[0] for call in made.call_args_list]


def test_a_product_is_halved():
    f = lambda x: jnp.sum(jnp.sqrt(densities(x)))
    with at_any_size():
        lanes = max(loop.lanes for kernel in kernels(f, X) for loop in kernel.loops)
    neighbours = np.bincount(PAIRS.ravel())
    assert lanes == np.sum(neighbours * (neighbours + 1) // 2)


@jax.custom_vjp
def skewed(y):
    return y


skewed.defvjp(lambda y: (y, None), lambda _, g: (jnp.roll(g, 1),))


@pytest.mark.parametrize("hidden", [False, True])
def test_a_false_rule_is_not_made_symmetric(hidden):
    def f(x):
        y = densities(x)
        y = jax.lax.fori_loop(0, 99, lambda _, y: skewed(y), y) if hidden else skewed(y)
        return jnp.sum(jnp.sqrt(y))

    expected = jax.jacrev(jax.grad(f))(X).reshape(X.size, -1)
    assert np.abs(expected - expected.T).max() > 1e-3
    with at_any_size():
        assert_close(summed(sj.hessian(f, sparse=True)(X)), expected)


def test_one_argument_of_several_is_not_made_symmetric():
    f = lambda x, y: jnp.sum(jnp.sqrt(densities(x) + densities(y)))
    with at_any_size():
        found = sj.hessian(f, argnums=(0, 1), sparse=True)(X, X[::-1])
    expected = jax.hessian(lambda both: f(*both))(np.stack([X, X[::-1]]))
    assert_close(np.hstack([summed(part) for part in found]), expected.reshape(2 * X.size, -1))


def test_a_result_completed_in_place_composes():
    """Large enough that an outer derivative follows the kernels."""
    f, x, _ = workloads.lennard_jones(7)
    v = np.random.default_rng(0).normal(size=x.shape)
    hessian = sj.hessian(f, sparse=True)
    mine = lambda x: v.ravel() @ (hessian(x) @ v.ravel())
    jaxs = lambda x: jnp.vdot(v, jax.jvp(jax.grad(f), (x,), (v,))[1])
    for transform in (jax.grad, lambda g: lambda x: jax.vmap(g)(jnp.stack([x, 1.01 * x]))):
        assert_close(jax.jit(transform(mine))(x), jax.jit(transform(jaxs))(x))


def test_two_stages_at_full_size():
    f, x, *_ = fields.embedded_atom()
    check_hessian(f, x)


if __name__ == "__main__":
    fuzz(check)
