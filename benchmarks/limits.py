"""How near simjac comes to hand-written SIMD, and to the cost of writing its result."""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import simjac as sj
from benchmarks import workloads
from benchmarks.report import number

ROUNDS, SECONDS = 6, 0.15


def best_times(*calls: Callable[[], Any]) -> list[float]:
    """In turns of many calls, which take microseconds and so wait for their own results."""
    best = [np.inf] * len(calls)
    for _ in range(ROUNDS):
        for k, call in enumerate(calls):
            time.sleep(0.02)  # for the threads of the one before to stop spinning
            deadline = time.perf_counter() + SECONDS
            while (start := time.perf_counter()) < deadline:
                call()
                best[k] = min(best[k], time.perf_counter() - start)
    return best


def waiting(function: Callable, *args: Any) -> Callable[[], Any]:
    function(*args).block_until_ready()
    return lambda: function(*args).block_until_ready()


def aligned(count: int) -> np.ndarray:
    room = np.zeros(count + 8)
    return room[-room.ctypes.data % 64 // 8 :][:count]


def bound(function: Any, *arguments: Any) -> Callable[[], Any]:
    given = [ctypes.c_void_p(a.ctypes.data) if isinstance(a, np.ndarray) else a for a in arguments]
    call = partial(function, *given)
    call.alive = arguments
    return call


def by_hand(x: np.ndarray) -> dict[str, tuple[Callable[[], Any], np.ndarray]]:
    """Each function of lennard_jones.c, with the array that it fills."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("lennard_jones.c"), Path(folder, "peer.so")
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(str(built))
    n, threads, pairs = len(x), len(os.sched_getaffinity(0)), workloads.near_pairs(x, 2.5)
    half = scipy.sparse.csr_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(n, n))
    full = (half + half.T + scipy.sparse.eye_array(n)).tocsr().sorted_indices()
    rows = np.repeat(np.arange(n), np.diff(full.indptr))
    own = (np.flatnonzero(full.indices == rows) - full.indptr[:-1]).astype(np.int32)
    lists = lambda a: (a.indptr.astype(np.int32), np.pad(a.indices, (0, 3)).astype(np.int32))
    matrix, vector, scratch = aligned(9 * full.nnz), aligned(3 * n), aligned(4 * n * (1 + threads))
    return {
        "hessian": (
            bound(library.hessian, n, x, *lists(full), own, matrix, scratch, threads),
            matrix,
        ),
        "gradient": (bound(library.gradient, n, x, *lists(half), vector, scratch, threads), vector),
    }


def check(found: Any, expected: Any) -> None:
    found, expected = np.ravel(found), np.ravel(expected)
    error = np.abs(found - expected).max() / np.abs(expected).max()
    if not error < 1e-10:
        raise AssertionError(f"wrong answer: it differs by {error:.1e}")


def sparse_data(workload: workloads.Workload) -> Callable:
    """Checked by a product with a random vector."""
    f, x, order = workload
    derivative = (sj.jacobian if order == 1 else sj.hessian)(f, sparse=True)
    v = jnp.asarray(np.random.default_rng(1).normal(size=x.shape))
    expected = jax.jit(lambda x: jax.jvp(f if order == 1 else jax.grad(f), (x,), (v,))[1])(x)
    check(sj.sparse.to_scipy(derivative(x)) @ np.ravel(v), expected)
    return jax.jit(lambda x: derivative(x).data)


def row(name: str, ours: float, peer: str, theirs: float) -> None:
    cells = name, number(1e3 * ours), peer, number(1e3 * theirs), number(ours / theirs)
    print(f"| {' | '.join(cells)} |", flush=True)


def against_c() -> None:
    workload = workloads.lennard_jones()
    x, peers = workload.x, by_hand(np.asarray(workload.x))
    dispatch = waiting(jax.jit(lambda x: x[0, 0]), x)
    for name, ours in (("hessian", sparse_data(workload)), ("gradient", sj.grad(workload.f))):
        ours, (theirs, answer) = waiting(jax.jit(ours), x), peers[name]
        theirs()
        check(ours(), answer)
        whole, empty, peer = best_times(ours, dispatch, theirs)
        row(f"lennard_jones's {name}, less JAX's dispatch", whole - empty, "C with AVX2", peer)


def against_memset(name: str) -> None:
    workload = workloads.WORKLOADS[name]()
    ours = waiting(sparse_data(workload), workload.x)
    room = aligned(ours().size)
    mine, peer = best_times(ours, partial(ctypes.memset, room.ctypes.data, 1, room.nbytes))
    row(name, mine, "one `memset` of the result", peer)


def small_call() -> None:
    f, x = jax.jit(lambda x: jnp.sum(jnp.sin(x[1:] - x[:-1]))), jnp.arange(10.0) ** 2
    ours, theirs = waiting(sj.grad(f), x), waiting(jax.jit(jax.grad(f)), x)
    check(ours(), theirs())
    mine, peer = best_times(ours, theirs)
    row("A direct call of a small `sj.grad(jit(f))`", mine, "`jit(jax.grad(f))`", peer)


def main(chosen: Sequence[str] = ()) -> None:
    jax.config.update("jax_enable_x64", True)
    print("| | Milliseconds | Peer | Its milliseconds | Ratio |\n| --- | --: | --- | --: | --: |")
    parts = {"c": against_c, **{w: partial(against_memset, w) for w in workloads.WORKLOADS}}
    for name, measure in {**parts, "call": small_call}.items():
        if name in chosen or not chosen:
            measure()


if __name__ == "__main__":
    main(sys.argv[1:])
