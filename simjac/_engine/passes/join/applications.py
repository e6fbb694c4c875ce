"""Applies the Jacobian of an opaque call to many columns, and says how many to take at a time."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from simjac._engine import tuning
from simjac._engine.ir.program import Call, Linearisation
from simjac._engine.jaxpr import differentials, jaxprs, work
from simjac._engine.passes.eliminate.labels import is_masked, unsigned
from simjac._engine.passes.join import calls


def most_columns(equations: Iterable[Any], passes: float = 1) -> float:
    """At a time. They should stay in the cache; a scan's should fill its steps, but no more.

    A scan that works in place leaves most of its arrays alone, so they need not fit the cache.
    """
    equations = list(equations)
    sizes = [getattr(var.aval, "size", 0) for eqn in equations for var in eqn.outvars]
    most = max(tuning.CACHED_ENTRIES / max(sizes + [1]), tuning.CHUNK_COLUMNS[0])
    most = min(most, max(tuning.CACHED_TOTAL / (passes * sum(sizes) + 1), tuning.LEAST_COLUMNS))
    least = 0.0
    for eqn in (eqn for eqn in equations if eqn.primitive.name == "scan"):
        step = max(passes * work.time(eqn), 1) / max(eqn.params["length"], 1)
        starts = passes * sum(map(work.is_unfused, jaxprs.nested_equations(eqn)))
        full = tuning.FULL_STEP_NS * (1 + starts / 2)
        most = min(most, max(tuning.LEAST_COLUMNS, full / step))
        if work.updated_sizes(jaxprs.closed(eqn.params["jaxpr"]).jaxpr.eqns):
            least = max(least, min(full / step, tuning.MAX_UNLOOPED_SIZE / max(sizes)))
    return max(most, least)


def by_chunks(fun: Callable[..., Any], stacks: Sequence[Any], most: float) -> list[Any]:
    total = len(stacks[0])
    if total < 2 * most:
        return list(fun(stacks))
    count = int(total // most)
    size = -(-total // count)
    padded = [jnp.pad(x, ((0, count * size - total), (0, 0))) for x in stacks]
    results = jax.lax.map(fun, [x.reshape(count, size, -1) for x in padded])
    return [y.reshape(count * size, -1)[:total] for y in results]


def on_columns(
    about: Linearisation, known: Sequence[Any], reverse: bool, keeps_masks: bool = False
) -> Callable[[Sequence[Any]], list[Any]]:
    """The Jacobian or its transpose, on a stack of vectors, or None, for each source.

    With `keeps_masks`, what is masked in all the vectors stays so, as far as the call can tell.
    """
    fun, primals = calls.at_point(about, known)
    sources, pullback = jax.vjp(fun, *primals) if reverse else (primals, None)
    is_fine, equation = keeps_masks and about.call.has_fine_masks, about.call.equation
    most = math.inf
    if equation and jaxprs.holds_code(equation.eqn):
        most = most_columns(jaxprs.nested_equations(equation.eqn), 3 if equation.is_pulled else 1)

    def apply(stacks: Sequence[Any]) -> list[Any]:
        moving = [i for i, stack in enumerate(stacks) if stack is not None]
        given, dtypes = [stacks[i] for i in moving], [sources[i].dtype for i in moving]
        live = [~is_masked(stack).all(0) for stack in given] if is_fine else None

        def linear(vectors: Sequence[Any]) -> Any:
            if pullback is not None:
                own = dict(zip(moving, vectors))
                return pullback([own.get(i, jnp.zeros_like(y)) for i, y in enumerate(sources)])
            part = differentials.restricted(fun, primals, moving)
            return jax.jvp(part, [primals[i] for i in moving], list(vectors))[1]

        def one(vectors: Sequence[Any]) -> Any:
            results = calls.through(linear, vectors, dtypes, live)
            return list(map(unsigned, results)) if keeps_masks and not is_fine else results

        if len(given[0]) == 1:
            return [result[None] for result in one([stack[0] for stack in given])]
        try:
            return by_chunks(jax.vmap(one), given, most)
        except RuntimeError:  # a primitive or a callback with no batching rule
            return list(jax.lax.map(one, given))

    return apply


def kept_entries(call: Call) -> int:
    """Roughly what one column of a derivative keeps, as a pullback does every step of a loop."""
    equation = call.equation
    is_pulled_loop = equation and equation.is_pulled and equation.eqn.primitive.name == "scan"
    return int(call.work / tuning.WORK_PER_KEPT_ENTRY) if is_pulled_loop else 0


def history_entries(call: Call) -> int:
    """The least that reverse mode keeps of a scan: the carry of every step."""
    if not (call.equation and (eqn := call.equation.eqn).primitive.name == "scan"):
        return 0
    carried = eqn.outvars[: jaxprs.scan_groups(eqn)[1]]
    return eqn.params["length"] * sum(var.aval.size for var in carried)
