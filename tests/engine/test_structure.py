"""What the plans find: patterns, kernels, costs and orders."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, check_hessian, summed
from engine.programs import heat_step, newton_root
from jax import lax
from platforms import FUSED

import simjac as sj
from benchmarks import workloads
from simjac._engine.derivative import Derivative

RNG = np.random.default_rng(1)
N = 300
I, J = np.arange(N), (np.arange(N) + 1) % N  # noqa: E741


def chain_of_embedded_atoms(x):
    bond = jnp.exp(-((x[I] - x[J]) ** 2))
    return jnp.sum(jnp.sqrt(jnp.zeros(N).at[I].add(bond).at[J].add(bond)))


def centred_chain(x):
    x = x - x.mean()
    return jnp.sum((x[I] - x[J]) ** 4)


def blocks(x, n=2):
    return x.reshape(-1, n, n) + 3 * jnp.eye(n)


def spin(q):
    return lax.scan(lambda c, _: (sj.quaternion.multiply(c, q) / 1.5, None), q, length=20)[0]


def integrate(x, steps=50):
    return lax.scan(lambda c, _: (c + 0.1 * jnp.sin(c[::-1]), None), x, length=steps)[0]


@pytest.mark.parametrize(
    "f, derivative, per_row",
    [
        (chain_of_embedded_atoms, "hessian", 5),
        (centred_chain, "hessian", 3),
        (lambda x: lax.fori_loop(0, 4, lambda _, u: heat_step(u), x), "jacobian", 9),
        (lambda x: jnp.sin(x[:100]) * x[100:200] + x[200:], "jacobian", 3),
        (lambda x: jnp.linalg.inv(blocks(x)), "jacobian", 4),
        (lambda x: jnp.linalg.cholesky(blocks(x)).sum(), "hessian", 4),
        (lambda x: jnp.linalg.solve(blocks(x), x[:150].reshape(-1, 2, 1)), "jacobian", 6),
        (lambda x: jnp.linalg.inv(blocks(x, 5)), "jacobian", 25),
        (lambda x: jnp.linalg.cholesky(blocks(x, 5)).sum(), "hessian", 25),
        (lambda x: jnp.abs(jnp.fft.fft(x.reshape(5, -1), axis=0)), "jacobian", 5),
        (lambda x: jax.vmap(integrate)(x.reshape(-1, 3)), "jacobian", 3),
        (lambda x: spin(x.reshape(-1, 4)), "jacobian", 4),
        (lambda x: jax.vmap(newton_root)(x), "jacobian", 1),
        (lambda x: jnp.cumsum(x.reshape(-1, 20), 1), "jacobian", 20),
        (lambda x: jnp.sort(x), "jacobian", 1),
        (lambda x: jax.scipy.special.gammaln(x).sum(), "hessian", 1),
        (lambda x: jnp.convolve(x**2, jnp.ones(3), "same"), "jacobian", 3),
        (lambda x: (np.eye(N) + np.eye(N, k=7)) @ x**2, "jacobian", 2),
        (lambda x: jnp.exp(1j * x).real, "jacobian", 1),
    ],
)
def test_programs_stay_sparse(f, derivative, per_row):
    x = jnp.asarray(RNG.uniform(0.5, 1, N))
    found = getattr(sj, derivative)(f, sparse=True)(x)
    # One column at a time, since large batches of LAPACK calls can deadlock jaxlib 0.10.2.
    column = lambda v: jax.jvp(jax.grad(f) if derivative == "hessian" else f, (x,), (v,))[1].ravel()
    assert_close(summed(found), lax.map(column, jnp.eye(N)).T)
    assert found.nse <= per_row * found.shape[0]


@pytest.mark.parametrize("backend", [FUSED, "xla"])
@pytest.mark.parametrize(
    "name, size",
    [
        ("roe_batch", 1),
        ("roe_batch", 37),
        ("euler", 2),
        ("euler", 37),
        ("brusselator", 2),
        ("brusselator", 37),
        ("lennard_jones", 3),
        ("neo_hookean", 3),
        ("rigid_bodies", 2),
    ],
)
def test_workloads(name, size, backend):
    f, x, order = workloads.WORKLOADS[name](size)
    found = (sj.jacobian, sj.hessian)[order - 1](f, sparse=True, backend=backend)(x)
    assert found.indices_sorted and found.unique_indices
    expected = jax.jit((jax.jacfwd, jax.hessian)[order - 1](f))(x)
    assert_close(summed(found), expected.reshape(found.shape))


@pytest.mark.parametrize("count", [2, 3, 6])
def test_a_few_bodies_share_one_small_program(count):
    x = workloads.rigid_bodies(2).x[:count]
    f = lambda x: workloads.body_energy(x, np.transpose(np.triu_indices(count, 1)))
    assert_close(sj.hessian(f)(x), jax.jit(jax.hessian(f))(x))
    assert len(sj.explain(f, x, derivative="hessian").vertices) < 1500


@pytest.mark.parametrize("backend", [FUSED, "xla"])
def test_one_compilation_serves_every_pair_list(backend):
    x, plans = workloads.lennard_jones(4).x, set()

    def energy(x, pairs):
        d = x[pairs[:, 0]] - x[pairs[:, 1]]
        return jnp.sum(jnp.where(pairs[:, 0] < len(x), jnp.sum(d * d, -1) ** -3, 0.0))

    hessian = sj.hessian(energy, sparse=True, backend=backend)
    for cutoff in (1.3, 1.6):
        pairs = workloads.near_pairs(np.asarray(x), cutoff)
        padded = np.pad(pairs, ((0, 500 - len(pairs)), (0, 0)), constant_values=len(x))
        found = hessian(x, padded)
        plans.add(hessian._derivative.compiled(x, padded))
        assert found.nse == 36 * 500 and len(plans) == 1
        expected = jax.jit(jax.hessian(energy))(x, pairs)
        assert_close(summed(found), expected.reshape(found.shape))


@pytest.mark.parametrize("backend", [FUSED, "xla"])
@pytest.mark.parametrize("mode", [None, "clip", "fill"])
def test_indices_out_of_range(mode, backend):
    x, index = jnp.arange(1.0, 11).reshape(5, 2), np.array([0, -1, 5, -6, 2**31 - 1, -(2**31), 3])
    f = lambda x, i: x.at[i[::-1]].add(x.at[i].get(mode=mode, fill_value=2) ** 2, mode=mode) ** 2
    value, found = sj.value_and_jacobian(f, sparse=True, backend=backend)(x, index)
    assert_close(value, f(x, index))
    assert_close(summed(found), jax.jacfwd(f)(x, index).reshape(10, 10))


def test_a_scan_plans_the_same_at_any_length():
    short, long = (sj.explain(lambda x, n=n: integrate(x, n), jnp.ones(3)) for n in (100, 10**8))
    assert short.fallbacks == long.fallbacks == ("scan",)
    assert short.vertices == long.vertices


def test_a_deep_graph():
    def deep(x):
        for _ in range(2000):
            x = x + 1e-3 * jnp.sin(x)
        return x

    slope, x = np.ones(5), np.linspace(0, 1, 5)
    found = sj.jacobian(deep, sparse=True)(x)
    for _ in range(2000):
        slope, x = slope * (1 + 1e-3 * np.cos(x)), x + 1e-3 * np.sin(x)
    assert_close(found.data, slope)


def test_edge_products_of_a_chain_that_fans_out():
    f = lambda x: jnp.stack([g(jnp.exp(jnp.sin(x[0] * x[1]))) for g in (jnp.sin, jnp.cos, jnp.tan)])
    counts = [
        sj.explain(f, jnp.ones(2), order=o).edge_products for o in ("forward", "reverse", "auto")
    ]
    # Two inputs, two links and three outputs: 2 (2 + 3), 3 (2 + 2), and 1 + 2 + 2 * 3.
    assert counts == [10, 12, 9]


def test_any_permutation_is_an_order():
    f, x = workloads.roe_flux, workloads.roe_batch(1).x[0]
    plan, expected = sj.explain(f, x), jax.jacfwd(f)(x)
    assert sorted(plan.order) == list(plan.vertices) and plan.nnz == 50
    assert sj.explain(f, x, order=plan.order).flops == plan.flops
    order = RNG.permutation(plan.vertices)
    assert sj.explain(f, x, order=order).order == tuple(order)
    assert_close(sj.jacobian(f, order=order)(x), expected)
    others = ("forward", "reverse", "markowitz", "least_fill")
    assert plan.flops == min(sj.explain(f, x, order=name).flops for name in others)


def test_search_is_right_and_no_worse():
    f = lambda x: jnp.cross(jnp.sin(x), x**2) / jnp.linalg.norm(x)
    x = jnp.array([0.3, 0.5, 0.9])
    assert_close(sj.jacobian(f, order="search")(x), jax.jacfwd(f)(x))
    assert sj.explain(f, x, order="search").flops <= sj.explain(f, x).flops


@pytest.mark.parametrize("widths, is_fused", [((5, 25, 4), True), ((18, 18, 18), False)])
def test_two_layers_on_each_of_many_rows(widths, is_fused):
    first, second = (RNG.normal(size=shape) / 4 for shape in zip(widths, widths[1:]))
    f = lambda x: jnp.tanh(x @ first) @ second + jnp.roll(x, 1, 0)[:, :1] ** 2
    x, v = jnp.asarray(RNG.normal(size=(2, N, widths[0])))
    energy = lambda x: jnp.sum(f(x) ** 2)
    along = lambda of: jax.jit(lambda x: jax.jvp(of, (x,), (v,))[1].ravel())(x)
    assert_close(sj.jacobian(f, sparse=True)(x) @ v.ravel(), along(f))
    assert_close(sj.hessian(energy, sparse=True)(x) @ v.ravel(), along(jax.grad(energy)))
    assert sj.explain(f, x).fallbacks == (() if is_fused else ("dot_general",))


def test_a_batch_of_loops_too_broad_to_fuse_is_left_whole():
    step = lambda c, _: (jnp.sin(c @ c.mT @ c), None)
    f = lambda x: jnp.sum(lax.scan(step, x, length=16)[0] ** 2)
    x = jnp.asarray(RNG.uniform(0.2, 0.6, (70, 3, 3)))
    plan = sj.explain(f, x, derivative="hessian", backend="xla")
    assert plan.fallbacks == ("scan",) and plan.nnz == 9 * x.size
    found = summed(sj.hessian(f, sparse=True, backend="xla")(x))
    assert_close(found[-9:, -9:], jax.jit(jax.hessian(f))(x[-1]).reshape(9, 9))


def test_a_flattened_symmetric_matrix_is_computed_once():
    def f(x):
        a, b = x.T
        for _ in range(10):
            a, b = jnp.sin(a) + b, a * b / 3
        return jnp.stack([a, b, b, -a], axis=1).ravel()

    x = RNG.normal(size=(N, 2))
    both = sj.value_and_grad(lambda scale: (scale, f(x * scale)), has_aux=True)
    assert_close(both(1.0)[0][1], f(x))
    plan = sj.explain(lambda x: (x.sum(), f(x)), x, derivative="grad", has_aux=True)
    assert "kernels        1" in str(plan)
    assert plan.flops == N * (10 * 4 + 1)


def test_a_rule_that_compares_its_operand_stays_in_one_kernel():
    f = lambda x: jax.nn.relu(jnp.sin(x)) + jax.nn.softplus(jnp.cos(x))
    assert len(Derivative(f, "jacobian", 0, sparse=True).compiled(jnp.ones(50)).steps) == 1


def test_a_frozen_array_is_not_copied():
    f = lambda x: jnp.sum(x * jnp.linalg.inv(lax.stop_gradient(x)))
    x = RNG.normal(size=(20, 20))
    assert "kernels        1" in str(sj.explain(f, x, derivative="grad"))
    assert_close(sj.grad(f)(x), np.linalg.inv(x))


def test_lanes_that_read_a_few_functions_of_many_parameters_pay_only_for_the_few():
    t = np.linspace(0, 1, 4000)

    def misfit(p):
        a, b = (jnp.sum(jnp.sin(row) * np.arange(12)) / 30 for row in p.reshape(2, 12))
        return jnp.sum(jnp.where(t < 0.9, a * jnp.exp(b * t) - t, 0) ** 4)

    p = np.linspace(-1, 2, 24)
    check_hessian(misfit, p)
    assert sj.explain(misfit, p, derivative="hessian").flops < 100 * len(t)


def test_a_window_with_the_users_own_reduction():
    def shifted(x):
        padded = jnp.pad(x, 1, constant_values=1)
        return padded[:-2:2] * padded[1:-1:2] * padded[2::2]

    x = np.linspace(1, 2, 21)
    f = lambda x: lax.reduce_window(x, 1.0, jnp.multiply, (3,), (2,), "SAME")
    found, expected = sj.jacobian(f, sparse=True)(x), jax.jacfwd(shifted)(x)
    assert found.nse == np.count_nonzero(expected)
    assert_close(summed(found), expected)


def test_a_split_with_an_empty_piece():
    f, x = lambda x: jnp.sum(jnp.split(x**2, [0], axis=1)[1]), np.arange(15.0).reshape(3, 5)
    assert_close(sj.grad(f)(x), 2 * x)
