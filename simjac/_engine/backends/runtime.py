"""Runs a schedule, as JAX code."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from simjac._engine.backends import xla
from simjac._engine.ir.kernel import Kernel
from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Call, Linearisation
from simjac._engine.jaxpr import differentials
from simjac._engine.passes.schedule import Step

Compiled = Callable[[Sequence[Any]], Sequence[Any]]


def _with_pullback(about: Linearisation, args: Sequence[Any]) -> tuple[Sequence[Any], Any]:
    whole = differentials.restricted(about.call.fun, args, about.moving)

    def split(*moving: Any) -> tuple[list[Any], Sequence[Any]]:
        results = whole(*moving)
        return [results[i] for i in about.kept], results

    _, pullback, results = jax.vjp(split, *[args[i] for i in about.moving], has_aux=True)
    return results, pullback


def run(
    steps: Sequence[Step],
    inputs: Mapping[Buffer, Any],
    results: Sequence[Buffer],
    compiled: Mapping[Step, Compiled],
) -> list[Any]:
    """Steps that are not in `compiled` go through XLA."""
    known = dict(inputs)
    pulled = {s.forward.call: s.forward for s in steps if isinstance(s, Call) and s.forward}
    pullbacks = {}

    def read(buffer: Buffer) -> Any:
        if buffer.linear:
            return jnp.zeros(buffer.size, buffer.dtype)
        return known[buffer] if buffer.constant is None else jnp.asarray(buffer.constant)

    for step in steps:
        args = [read(buffer) for buffer in step.inputs]
        if step in compiled:
            outputs = compiled[step](args)
        elif isinstance(step, Kernel):
            outputs = xla.compile_kernel(step)(args)
        elif step in pulled:
            outputs, pullbacks[step] = _with_pullback(pulled[step], args)
        elif step.backward and step.forward and (first := step.forward.call) in pullbacks:
            outputs = step.backward(pullbacks[first], args[len(first.inputs) :])
        else:
            outputs = step.fun(*args)
        known.update(zip(step.outputs, outputs))
    return [read(buffer) for buffer in results]
