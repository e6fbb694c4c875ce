"""Plans the body of a scan, and compiles the scan if that gives nothing but kernels."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from simjac._engine import limits, pipeline, tuning
from simjac._engine.backends import cpu
from simjac._engine.ir.kernel import Kernel, Recurrence
from simjac._engine.ir.nodes import Buffer
from simjac._engine.jaxpr import jaxprs, shards
from simjac._engine.passes import schedule
from simjac._engine.passes.lanes import values
from simjac._engine.request import Request
from simjac._engine.scans import costs, scalars

Code = Callable[..., Sequence[Any]]

_ALWAYS_OPAQUE = frozenset({"ffi_call", "fft", "pure_callback", "sort", "while"})


def _has_kernel_type(aval: Any) -> bool:
    is_array = isinstance(aval, jax.core.ShapedArray)
    return is_array and (values.is_complex(aval) or values.lane_dtype(aval.dtype) == aval.dtype)


def is_possible(eqn: Any) -> bool:
    """As far as can be seen without planning."""
    if eqn.effects or shards.types_of(eqn) or not eqn.params["length"]:
        return False
    return all(
        own.primitive.name not in _ALWAYS_OPAQUE
        and all(_has_kernel_type(var.aval) for var in (*own.invars, *own.outvars))
        for own in jaxprs.nested_equations(eqn)
    )


def _joined(groups: Iterable[Iterable[Buffer]]) -> list[Buffer]:
    return list(itertools.chain(*groups))


def compiled(eqn: Any, body: jaxprs.Closed, request: Request) -> Code | None:
    """None if XLA's loop must stay, or is quicker."""
    try:
        planned = pipeline.through_passes(body, request.for_values(body), tuning.STEP)
    except (jaxprs.Unplannable, limits.TooLargeError, limits.TooBroad):
        return None
    steps = schedule.schedule(planned.program, planned.ends.buffers, keep_rules=False)
    kernels = [own for own in steps if isinstance(own, Kernel)]
    if len(kernels) < len(steps) or any(kernel.bases for kernel in kernels):
        return None
    # A result that is constant has no buffer yet.
    steady = {
        i: values.new_buffers(own.aval, False)
        for i, own in enumerate(planned.results)
        if not own.buffers
    }
    results = [steady.get(i, own.buffers) for i, own in enumerate(planned.results)]
    read = dict.fromkeys(_joined([*(kernel.inputs for kernel in kernels), *results]))
    known = [buffer for buffer in read if buffer.constant is not None]
    (consts, carried), inputs = jaxprs.scan_groups(eqn), planned.inputs
    recurrence = Recurrence(
        kernels,
        eqn.params["length"],
        eqn.params["reverse"],
        _joined([known, *steady.values(), *inputs[:consts]]),
        dict(zip(_joined(inputs[consts:][:carried]), _joined(results[:carried]), strict=True)),
        _joined(inputs[consts + carried :]),
        _joined(results[carried:]),
    )
    if scalars.size(recurrence) <= tuning.MAX_SCALAR_STEP:
        recurrence = min(recurrence, scalars.written_out(recurrence), key=costs.native_time)
    if not costs.is_quicker(recurrence, eqn):
        return None
    launch, builds = cpu.compile_recurrence(recurrence), [planned.results[i].build for i in steady]
    constants, counts = [buffer.constant for buffer in known], list(map(len, results))
    avals = [var.aval for var in eqn.outvars]

    def native_scan(*args: Any) -> list[Any]:
        arrays = [*map(jnp.asarray, constants), *(build([]) for build in builds), *args]
        flats = iter(launch([flat for array in arrays for flat in values.flatten(array)]))
        return [values.unflatten([next(flats) for _ in range(n)], a) for n, a in zip(counts, avals)]

    return native_scan
