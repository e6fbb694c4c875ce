"""Each way of dividing a kernel gives the right sums, and the same bits on any number of cores."""

import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from native.harness import run
from native.random_kernels import interpret

from simjac._engine.backends.cpu import compile_kernel
from simjac._engine.backends.cpu.runs import lay_out
from simjac._engine.backends.cpu.schedule import _STAGGER, schedule
from simjac._engine.backends.owners import sorted_by_place
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import INDEX, Buffer

LANES, WIDTH = 200_003, 3
LANE = np.arange(LANES)
SHUFFLED = np.random.default_rng(0).permutation(LANES)
# The row that each lane adds into, for each store of the kernel.
ROWS = {
    "disjoint": [LANE],
    "copies": [LANE * 7919 % 101],
    "windows": [LANE // 100, LANE // 100 + LANE % 20],
    "slabs": [LANE // 2, (LANE // 2 + 40) % (LANES // 2)],
    "shuffled slabs": [SHUFFLED // 2, SHUFFLED // 2 + 40],
    "slabs and exclusive": [2 * LANE, LANE // 3 * 6 + 1],
}


def scatter(name):
    build, dtype = Builder(), np.dtype(np.float64)
    source = Buffer(LANES * WIDTH, dtype)
    result = Buffer(WIDTH * (1 + max(int(rows.max()) for rows in ROWS[name])), dtype)
    row = build.table((LANE * WIDTH).astype(INDEX))
    stores = [
        Store(result, build.table((rows * WIDTH).astype(INDEX)), k, build.load(source, row, k))
        for rows in ROWS[name]
        for k in range(WIDTH)
    ]
    arrays = {source: np.random.default_rng(0).normal(size=source.size)}
    return Kernel([result], [0.0], [Loop(LANES, stores)]), arrays


def digest():
    results = [run(*scatter(name))[0] for name in ROWS]
    return hashlib.sha256(np.concatenate(results)).hexdigest()


@pytest.mark.parametrize("name", ROWS)
def test_division(name, cpu):
    kernel, arrays = scatter(name)
    layout = lay_out(sorted_by_place(kernel.loops[0]), 32)
    plan = schedule(kernel, [layout])
    assert plan.program[2] > 1  # tasks that run together
    assert bool(plan.scratch) == (name in ("copies", "windows"))
    assert layout.runs[0].exclusive == (name in ("disjoint", "slabs and exclusive"))
    np.testing.assert_allclose(run(kernel, arrays), interpret(kernel, arrays), atol=1e-11)


def test_copies_of_sorted_lanes_hold_only_their_own_stretch():
    kernel, _ = scatter("windows")
    plan = schedule(kernel, [lay_out(kernel.loops[0], 32)])
    assert plan.program[2] >= 8 and plan.scratch[0].size < 2 * kernel.outputs[0].size


def test_one_core_gives_the_same_bits():
    script = (
        "import jax; jax.config.update('jax_enable_x64', True)\n"
        "from native.test_threads import digest; print(digest())"
    )
    environment = {**os.environ, "PJRT_NPROC": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    found = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert found.strip() == digest()


@pytest.mark.parametrize("name", ROWS)
def test_concurrent_calls_repeat(name):
    kernel, arrays = scatter(name)
    inputs = jax.device_put(list(arrays.values()))

    def result(_):
        return hashlib.sha256(np.asarray(jax.jit(compile_kernel(kernel))(inputs)[0])).digest()

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(result, range(24)))) == 1


def test_exclusive_runs_beside_private_copies():
    """The entries that only a later part stores were once left unfilled in the first copy."""
    build, dtype = Builder(), np.dtype(np.float64)
    source, result = Buffer(LANES, dtype), Buffer(1000, dtype)
    value = build.apply("exp", build.load(source, build.table(LANE.astype(INDEX))))
    total = Store(result, build.const(0, INDEX), 0, value)
    once = Store(result, build.table(np.arange(1, 1000, dtype=INDEX)), 0, build.const(1, dtype))
    kernel = Kernel([result], [0.0], [Loop(LANES, [total]), Loop(999, [once])])
    assert schedule(kernel, [lay_out(loop, 64) for loop in kernel.loops]).scratch
    # Later calls reuse memory that earlier results have dirtied.
    call, x = jax.jit(compile_kernel(kernel)), np.zeros(LANES)
    for _ in range(20):
        np.testing.assert_array_equal(call([x])[0], [LANES, *np.ones(999)])


def chain(sources, dtype):
    """Each lane adds a load to two neighbouring entries, and to a total."""
    build, dtype = Builder(), np.dtype(dtype)
    source, result, total = Buffer(LANES, dtype), Buffer(LANES + 1, dtype), Buffer(1, dtype)
    index = build.table(sources.astype(INDEX))
    value = build.load(source, index)
    stores = [Store(result, index, 0, value), Store(result, index, 1, value)]
    stores.append(Store(total, build.const(0, INDEX), 0, value))
    return Kernel([result, total], [0.0, 0.0], [Loop(LANES, stores)]), source


def test_a_total_beside_a_large_result_is_shared_out():
    kernel, source = chain(LANE, np.float64)
    plan = schedule(kernel, [lay_out(kernel.loops[0], 32)])
    assert plan.program[2] > 1
    assert sum(buffer.size - _STAGGER for buffer in plan.scratch) < 20
    assert len(plan.scratch) == 1
    result, total = run(kernel, {source: np.ones(LANES)})
    np.testing.assert_array_equal(result, [1, *np.full(LANES - 1, 2), 1])
    assert total == LANES


def test_a_single_precision_total_of_shuffled_stretches():
    stretches = np.random.default_rng(0).permutation(LANE[:200_000].reshape(-1, 16))
    kernel, source = chain(np.append(stretches, LANE[200_000:]), np.float32)
    total = run(kernel, {source: np.full(LANES, 0.1, np.float32)})[1]
    np.testing.assert_allclose(total, 0.1 * LANES, rtol=5e-7)
