"""Whole derivatives with backend="cuda", on a GPU or else on the emulator.

`pytest -rP tests/cuda -k workload` shows the registers and spills of each kernel.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda.assembler import assemble, lowered_for_cuda
from engine import test_masks, test_strict, test_underflow
from engine.checks import assert_close, summed
from engine.test_random_programs import Program

import simjac as sj
from benchmarks import gpu as benchmark
from benchmarks import workloads
from benchmarks.cases import Case
from simjac._engine.backends import owners

SIZES = {
    "roe_batch": 70,
    "euler": 70,
    "brusselator": 12,
    "lennard_jones": 6,
    "neo_hookean": 6,
    "rigid_bodies": 3,
}


@pytest.mark.parametrize("name", SIZES)
def test_workload(name, gpu, record_property):
    f, x, order = workloads.WORKLOADS[name](SIZES[name])
    derivative = jax.jit([sj.jacobian, sj.hessian][order - 1](f, sparse=True, backend="cuda"))
    v = np.random.default_rng(0).normal(size=x.shape)
    expected = jax.jit(lambda x: jax.jvp([f, jax.grad(f)][order - 1], (x,), (v,))[1])(x)
    assert_close(summed(derivative(x)) @ v.ravel(), expected.ravel())

    usages = [usage for text, _ in lowered_for_cuda(derivative, x) for usage in assemble(text)]
    print(*usages, sep="\n")
    record_property("ptxas", str(usages))
    assert any("loop" in usage.name and usage.registers for usage in usages)
    assert name in ("euler", "rigid_bodies") or not any(usage.spilled_bytes for usage in usages)


def test_gravity_in_float32(gpu):
    test_underflow.test_gravity_in_si_units("norm", "cuda")


def test_only_some_warps_need_float64(gpu):
    x = np.random.default_rng(0).uniform(1, 2, (200, 3))
    x[[5, 130]] *= 1e9
    f = lambda x, mass: jnp.sum(mass / jnp.linalg.norm(x, axis=1))
    found = sj.hessian(f, sparse=True, backend="cuda")(np.float32(x), np.full(200, 1e3, "f4"))
    squares = np.sum(x * x, 1)[:, None, None]
    exact = 1e3 * (3 * x[:, None] * x[..., None] - squares * np.eye(3)) / squares**2.5
    assert_close(found.data.reshape(200, 3, 3) * squares**1.5, exact * squares**1.5, 1e-5)


def test_each_end_of_a_pair_is_written_in_its_own_order(gpu, monkeypatch):
    monkeypatch.setattr(owners, "_CACHED_BYTES", 2**10)
    f, x, _ = workloads.lennard_jones(5)
    hessian = jax.jit(sj.hessian(f, sparse=True, backend="cuda"))
    assert_close(summed(hessian(x)), jax.jit(jax.hessian(f))(x).reshape(x.size, -1))
    loops = [["loop" in own.name for own in found] for _, found in lowered_for_cuda(hessian, x)]
    assert max(map(sum, loops)) == 2


@pytest.mark.parametrize("seed", [0, 3])
def test_random_program(seed, gpu):
    program = Program(seed, steps=4, long=seed == 3)
    program.check_jacobian(backend="cuda")
    program.check_energy(backend="cuda")


def test_traced_indices_under_other_transformations_in_float32(gpu):
    _, x, _ = workloads.lennard_jones(3)
    pairs = workloads.near_pairs(np.asarray(x), 1.7)

    def stack(gradient):
        loss = lambda x, pairs: jnp.sum(gradient(x, pairs) ** 2)
        both = jax.vmap(jax.value_and_grad(loss), (0, None))
        return jax.jit(lambda x, pairs: both(jnp.stack([x, 1.1 * x]), pairs))

    expected = stack(jax.grad(workloads.pair_energy))(x, pairs)
    with jax.enable_x64(False):
        ours, x = stack(sj.grad(workloads.pair_energy, backend="cuda")), np.float32(x)
        for found, wanted in zip(ours(x, pairs), expected):
            assert_close(np.asarray(found), np.asarray(wanted), 1e-4)
        assert any("atom." in text for text, _ in lowered_for_cuda(ours, x, pairs))


@pytest.mark.parametrize("name", ["mask_after_a_sum", "mask_before_a_sum"])
def test_a_mask_passes_from_kernel_to_kernel(name, gpu):
    program, x = test_masks.PROGRAMS[name], test_masks.X
    safe = lambda x: jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1.0)), 0.0)
    found = sj.hessian(lambda x: jnp.sum(program(jnp.sqrt, x) ** 3), backend="cuda")(x)
    assert_close(found, jax.jit(jax.hessian(lambda x: jnp.sum(program(safe, x) ** 3)))(x))


def test_every_copy_of_a_strict_value_agrees(gpu):
    def f(x):
        y = test_strict.arithmetic(x) + test_strict.functions(x)
        return jnp.sum(jnp.where(y >= jnp.median(y), x, 0))

    gradient = jax.jit(sj.grad(f, backend="cuda"))
    for x in np.random.default_rng(0).normal(size=(20, 101)).astype(np.float32):
        assert gradient(x).sum() == 51


def test_the_benchmark_checks_and_reports_a_case(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "SECONDS", 0)
    case = Case("sparse", "brusselator", "cuda", size=5)
    figures = benchmark.measure(case, tmp_path / "lock")
    assert figures["repeats"] and figures["error"] < 1e-12
    made_up = {case: dict(figures, seconds=3e-3, evaluate=1e-3, fill=1e-3)}
    assert "| brusselator | 3 | 1.5 | not run |" in benchmark.tables(made_up)
