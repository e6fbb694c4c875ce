"""Measures one program for `benchmarks.cliffs`, and prints JSON. A wrong answer is an error."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

import simjac as sj
from benchmarks import cliff_programs, peers
from benchmarks.fields import Problem
from benchmarks.measure import best_times, differentiated, peak_bytes

SECONDS_FOR_A_PEER = 0.5  # past which it takes only some of the columns
CHUNKS = 1, 32
SECONDS_IN_TURNS = 3


def _timed(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, the seconds of set-up, and the least seconds for a call."""
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < 0.3:
        result, start = None, time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return result, times[0] - min(times), min(times)


def _verify(found: Any, expected: Any) -> None:
    error = np.abs(found - expected).max() / np.abs(expected).max()
    if not error < 1e-9:
        raise AssertionError(f"wrong answer: it differs from JAX's by {error:.1e}")


def _jax_calls(function: Callable, x: jax.Array, product: float) -> dict[str, tuple[Any, float]]:
    """Each with the factor from its time to that of the whole matrix."""
    flat, rows = lambda x: function(x.reshape(shape)).ravel(), jax.eval_shape(function, x).size
    shape, x, calls = x.shape, x.ravel(), {}
    reverse = rows < x.size
    total = min(rows, x.size)
    chunks = CHUNKS[: 1 if product > 0.05 else None]
    count = min(max(int(SECONDS_FOR_A_PEER / product) // chunks[-1], 2) * chunks[-1], total)
    count = min(count, max(2**25 // max(rows, x.size), CHUNKS[-1]))

    def mapped(x, chunk):
        linear = jax.vjp(flat, x)[1] if reverse else jax.linearize(flat, x)[1]
        unit = lambda i: linear(jnp.float64(jnp.arange(total) == i))
        return lax.map(unit, jnp.arange(count), batch_size=chunk if chunk > 1 else None)

    for chunk in chunks:
        run = jax.jit(lambda x, chunk=chunk: mapped(x, chunk))
        name = f"{'~' * (count < total)}`lax.map` by {chunk}"
        calls[name] = partial(run, x), total / count
    if count == total:
        name = "jacrev" if reverse else "jacfwd"
        calls[f"`{name}`"] = partial(jax.jit(getattr(jax, name)(flat)), x), 1
    return calls


def _product(problem: Problem) -> tuple[Any, Any, float]:
    """A vector, its product, and the seconds for that."""
    function, v = differentiated(problem), cliff_programs.normal(*problem.x.shape, 1)[..., 0]
    product, v = jax.jit(lambda x, v: jax.jvp(function, (x,), (v,))[1]), jnp.asarray(v)
    expected, _, seconds = _timed(lambda: product(problem.x, v))
    return v, expected, seconds


def matrix(made: Any) -> dict[str, Any]:
    problem = Problem(*made)
    job = next(peers.simjac("", problem, "auto"))
    data, setup, seconds = _timed(job.call)
    figures = dict(entries=data.size, setup=setup, seconds=seconds, peak=peak_bytes())
    v, expected, figures["product"] = _product(problem)
    _verify(job.answer(data) @ np.ravel(v), np.ravel(expected))
    return figures


def products(made: Any) -> dict[str, Any]:
    """The seconds for JAX's ways and for simjac, in turns."""
    problem = Problem(*made)
    ways = _jax_calls(differentiated(problem), problem.x, _product(problem)[2])
    ways["simjac"] = next(peers.simjac("", problem, "auto")).call, 1
    calls, factors = zip(*ways.values())
    best_times(calls, 1)  # which compiles them
    rounds = 1 + int(SECONDS_IN_TURNS / sum(first := best_times(calls, 1)))
    return dict(zip(ways, np.minimum(first, best_times(calls, rounds)) * factors))


def asdex(made: Any) -> dict[str, Any]:
    return {"seconds": min(_timed(job.call)[2] for job in peers.asdex("", Problem(*made)))}


def training(made: Any) -> dict[str, Any]:
    """One step of force matching: the gradient, by the weights, of the error in the forces."""
    energy, params, x = made
    params, target = jax.tree.map(jnp.asarray, params), cliff_programs.normal(*x.shape)

    def step(library):
        loss = lambda params, x: jnp.sum((library.grad(energy, 1)(params, x) - target) ** 2)
        slope = jax.jit(jax.grad(loss))
        return lambda: slope(params, x)

    calls = step(sj), step(jax)
    (found, setup, _), (expected, _, _) = map(_timed, calls)
    seconds, theirs = best_times(calls, 200)
    _verify(ravel_pytree(found)[0], ravel_pytree(expected)[0])
    return dict(setup=setup, seconds=seconds, jax=theirs)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    kind, name, size = sys.argv[1:]
    measure = {own.__name__: own for own in (matrix, products, asdex, training)}[kind]
    print(json.dumps(measure(getattr(cliff_programs, name)(int(size)))))
