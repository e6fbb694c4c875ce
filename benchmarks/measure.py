"""Measures one case, given as JSON, and prints its figures as JSON. A wrong answer is an error."""

import importlib
import json
import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import forces, nested, peers, workloads
from benchmarks.cases import Case
from benchmarks.fields import FIELDS, Problem
from benchmarks.peers import Job, jitted

TOLERANCES = {"float64": 1e-10, "float32": 1e-4}
LEAST_CALLS, LEAST_SECONDS = 9, 1.0


def best_time(call: Callable[[], Any], seconds: float = LEAST_SECONDS) -> float:
    jax.block_until_ready(call())
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < LEAST_CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return min(times)


def best_times(calls: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """Taken in turns, so that all meet the same load."""
    best = [np.inf] * len(calls)
    for _ in range(rounds):
        for k, call in enumerate(calls):
            start = time.perf_counter()
            jax.block_until_ready(call())
            best[k] = min(best[k], time.perf_counter() - start)
    return best


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def build(case: Case) -> Problem:
    if case.workload == "roe_flux":
        return Problem(workloads.roe_flux, workloads.roe_batch(1).x[0], 1)
    make = {**workloads.WORKLOADS, **FIELDS}[case.workload]
    return Problem(*(make() if case.size is None else make(case.size)))


def jobs(case: Case, problem: Problem) -> Iterator[Job]:
    import simjac as sj

    if case.task in ("sparse", "forces"):
        table = peers.PEERS if case.task == "sparse" else forces.PEERS
        yield from table[case.peer](case.workload, problem)
    elif case.task == "gradient":
        yield Job(jitted({"simjac": sj, "jax": jax}[case.peer].grad(problem.f), problem))
    elif case.task in nested.TASKS:
        derive = nested.TASKS[case.task]
        yield Job(jitted(derive({"simjac": sj, "jax": jax}[case.peer], problem), problem))
    elif case.task == "order":
        yield Job(jitted(sj.jacobian(problem.f, order=case.peer), problem))
    else:
        derive = sj.jacobian if case.peer == "simjac" else getattr(jax, case.peer)
        yield Job(jitted(derive(problem.f), problem))


def differentiated(problem: Problem) -> Callable:
    """The function whose Jacobian is the job."""
    return problem.f if problem.order == 1 else jax.grad(problem.f)


def error_of(case: Case, problem: Problem, answer: Any) -> float:
    """The largest difference from JAX's own derivative, relative to its largest entry.

    A matrix is compared by its product with a random vector, in which every entry takes part.
    """
    if case.task == "forces":
        expected = forces.expected(problem)
    elif case.task == "gradient":
        expected = jitted(jax.grad(problem.f), problem)()
    elif case.task in nested.TASKS:
        expected = jitted(nested.TASKS[case.task](jax, problem), problem)()
    else:
        v = jnp.asarray(np.random.default_rng(1).normal(size=problem.x.shape), problem.x.dtype)
        function = differentiated(problem)
        product = lambda x, *args: jax.jvp(lambda x: function(x, *args), (x,), (v,))[1]
        expected = np.ravel(jitted(product, problem)())
        matrix = answer if case.task == "sparse" else np.reshape(answer, (-1, v.size))
        answer = matrix @ np.asarray(v, np.float64).ravel()
    return float(np.abs(np.asarray(answer) - expected).max() / np.abs(expected).max())


def measure(case: Case) -> dict[str, Any]:
    problem = build(case)
    importlib.import_module("simjac")
    trials, started = [], time.perf_counter()
    shared = None
    for job in jobs(case, problem):
        # What precedes a peer's first setting, such as colouring, counts towards each of them.
        ready = time.perf_counter()
        shared = ready - started if shared is None else shared
        jax.block_until_ready(job.call())
        first_call = time.perf_counter() - ready
        seconds = best_time(job.call)
        setup = shared + first_call - seconds
        trials.append((seconds, setup, peak_bytes(), job))
    seconds, setup, peak, job = min(trials, key=lambda trial: trial[0])

    result = job.call()
    error = error_of(case, problem, job.answer(result))
    if not error <= TOLERANCES[case.dtype]:
        raise AssertionError(f"wrong answer: it differs from JAX's by {error:.1e}")
    figures = dict(seconds=seconds, setup=setup, peak=peak, error=error, setting=job.setting)
    if (case.task, case.peer) == ("sparse", "simjac"):
        fill = jax.jit(lambda value: jnp.full(result.shape, value))
        one = jnp.ones((), result.dtype)
        figures["entries"] = result.size
        figures["write"] = best_time(lambda: fill(one), LEAST_SECONDS / 4)
        figures["evaluate"] = best_time(jitted(differentiated(problem), problem), LEAST_SECONDS / 4)
    if case.task == "order":
        import simjac as sj

        figures["flops"] = int(sj.explain(problem.f, problem.x, order=case.peer).flops)
    return figures


if __name__ == "__main__":
    chosen = Case(*json.loads(sys.argv[1]))
    jax.config.update("jax_enable_x64", chosen.dtype == "float64")
    print(json.dumps(measure(chosen)))
