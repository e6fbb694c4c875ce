"""A plan as plain JAX code, for an outer transformation to differentiate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._engine.emit.schedule import Step, schedule
from simjac._engine.graph.kernel import Kernel
from simjac._engine.lanes import values
from simjac._engine.planner import Pattern, Planner, fine_plan
from simjac._engine.trace import differentials, jaxprs, sealed

Twin = Callable[..., list[Any]]

_MAX_DENSE_SIDE = 256  # of a derivative that JAX's own modes can afford
_MAX_NODES = 1500  # of kernels whose derivative XLA compiles in seconds


def _by_jax(function: jaxprs.Closed, planned: Planner, *args: Any) -> list[Any]:
    request = planned.request
    leaves = [i for argument in request.arguments for i in argument]
    whole = differentials.restricted(function.mapped(sealed.in_scans), args, leaves)
    argnums, moving = tuple(range(len(leaves))), [args[i] for i in leaves]

    # The values go through the derivative too, since a custom_vjp by itself has no forward mode.
    def fun(*x: Any) -> tuple[Any, list[Any]]:
        results = whole(*x)
        outputs = results[: request.outputs] if request.kind == "jacobian" else results[0]
        return outputs, [results[i] for i in request.passed]

    first: Any = jax.jacrev if request.kind == "jacobian" else jax.grad
    derivative = first(fun, argnums, has_aux=True)
    if request.kind == "hessian":
        second: Any = jax.jacfwd if planned.program.exact else jax.jacrev
        derivative = second(derivative, argnums, has_aux=True)
    rows, passed = derivative(*moving)
    if request.kind == "grad":
        return passed + list(rows)
    if not request.sparse:
        return passed + [
            row[leaves.index(i)] for own in request.arguments for row in rows for i in own
        ]
    for own, pattern in zip(request.arguments, planned.patterns):
        blocks = [[row[leaves.index(i)].reshape(-1, args[i].size) for i in own] for row in rows]
        passed.append(jnp.block(blocks)[tuple(pattern.constant.T)])
    return passed


def _scalarised(planned: Planner) -> Twin:
    steps = schedule(planned.program, planned.buffers, keep_rules=True)
    restated = {
        stage: lambda args, call=call: call.fun(*args)
        for stage, call in planned.program.restated.items()
    }
    return lambda *args: planned.run(steps, restated, args)


def _positions(wanted: Pattern, given: Pattern) -> np.ndarray:
    """Where each wanted entry is among those given, or past their end."""
    keys, sought = (p.constant.astype(np.int64) @ [p.shape[1], 1] for p in (given, wanted))
    at = np.searchsorted(keys, sought)
    return np.where(np.append(keys, -1)[at] == sought, at, len(keys)).astype(np.int32)


def _in_small_pieces(function: jaxprs.Closed, planned: Planner) -> Twin:
    fine = fine_plan(function, planned.request)
    run, count = _scalarised(fine), len(planned.results) - len(planned.patterns)
    positions = list(map(_positions, planned.patterns, fine.patterns))

    def twin(*args: Any) -> list[Any]:
        results = run(*args)
        data = [jnp.append(own, 0)[at] for own, at in zip(results[count:], positions)]
        return results[:count] + data

    return twin


def are_large(steps: Sequence[Step]) -> bool:
    kernels = (step for step in steps if isinstance(step, Kernel))
    return sum(len(loop.nodes) for kernel in kernels for loop in kernel.loops) > _MAX_NODES


def twin(
    function: jaxprs.Closed, planned: Planner, steps: Sequence[Step], for_values: bool
) -> Twin:
    """JAX's own derivative compiles far sooner than a scalarised one, so it serves where it can.

    It lacks the engine's masks, so where there are any it serves only if the kernels are large.
    `for_values` is stricter, since there the twin's results replace the plan's: JAX's reverse mode
    also drops a read that is out of range.
    """
    if any(pattern.is_traced for pattern in planned.patterns):
        return _scalarised(planned)
    sides = [side for pattern in planned.patterns for side in pattern.shape]
    side = max(sides or [result.aval.size**0.5 for result in planned.results], default=0)
    is_large, has_masks = are_large(steps), planned.eliminator.masks
    may_serve = is_large or not has_masks
    if for_values:
        may_serve = not has_masks and (is_large or not jaxprs.contains(function.jaxpr, {"gather"}))
    if (
        (planned.request.kind == "grad" or side <= _MAX_DENSE_SIDE)
        and may_serve
        and not planned.program.has_private_rules
        and not any(values.is_complex(result.aval) for result in planned.results)
    ):
        by_jax = functools.partial(_by_jax, function, planned)
        try:
            own = jaxprs.trace(by_jax, [var.aval for var in function.jaxpr.invars])
        except (*differentials.NO_RULE, ZeroDivisionError):  # a `while`, say, or an empty leaf
            pass
        else:
            if [v.aval.dtype for v in own.jaxpr.outvars] == [r.aval.dtype for r in planned.results]:
                return lambda *args: own(*args)
    return _in_small_pieces(function, planned) if is_large else _scalarised(planned)
