"""Estimates the nanoseconds that one step of a scan takes, in XLA's loop and as a recurrence."""

from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from simjac._engine import tuning
from simjac._engine.ir.kernel import Recurrence
from simjac._engine.jaxpr import jaxprs
from simjac._engine.passes import schedule

# Of the loop itself, of an equation that XLA fuses, of one that it does not, and of an entry.
_STEP, _FUSED, _UNFUSED, _ENTRY = 1000, 15, 300, 0.3
_OWN_OPERATIONS = "dot_general", "reduce", "scatter", "cholesky", "lu", "triangular_solve"
# Of a kernel's loop, of an operation, of an entry written, and of one read from a stack.
_LOOP, _FLOP, _STORE, _STREAM = 30, 0.1, 0.2, 1.0
_SMALL_EQUATIONS, _SMALL_BYTES = 80, 1024


def _equations(eqn: Any) -> list[Any]:
    inner = jaxprs.all_equations(jaxprs.closed(eqn.params["jaxpr"]).jaxpr)
    return [own for own in inner if not any(True for _ in jaxprs_in_params(own.params))]


def _entries(eqn: Any) -> int:
    """XLA updates an array in place."""
    name = eqn.primitive.name
    if name == "dynamic_update_slice" or name.startswith("scatter"):
        return eqn.invars[1 + name.startswith("scatter")].aval.size
    return sum(var.aval.size for var in eqn.outvars)


def xla_time(eqn: Any) -> float:
    start = lambda own: _UNFUSED if own.primitive.name.startswith(_OWN_OPERATIONS) else _FUSED
    return _STEP + sum(start(own) + _ENTRY * _entries(own) for own in _equations(eqn))


def native_time(recurrence: Recurrence) -> float:
    kernels = recurrence.kernels
    written = {buffer for kernel in kernels for buffer in kernel.outputs}
    written.update(recurrence.carried.values(), recurrence.stacked)
    work = sum(_LOOP * len(own.loops) + _FLOP * schedule.flops(own) for own in kernels)
    work += _STREAM * sum(buffer.size for buffer in recurrence.sliced)
    return work + _STORE * sum(buffer.size for buffer in written)


def may_pay(eqn: Any, runs: int) -> bool:
    """Whether it takes long enough to be worth planning, and its step is small enough."""
    step, steps = xla_time(eqn), runs * eqn.params["length"]
    is_long = steps >= tuning.LEAST_RECURRENT_STEPS and steps * step >= tuning.LEAST_RECURRENCE_NS
    is_small = len(_equations(eqn)) <= tuning.MAX_RECURRENT_EQUATIONS
    return is_long and is_small and step <= tuning.MAX_RECURRENT_STEP_NS


def pays(eqn: Any, recurrence: Recurrence) -> bool:
    return native_time(recurrence) < xla_time(eqn)


def is_one_xla_kernel(eqn: Any) -> bool:
    """XLA compiles a loop whole if its step touches little memory. Only XLA can say how much."""
    body = jaxprs.closed(eqn.params["jaxpr"]).jaxpr
    written = sum(var.aval.size * var.aval.dtype.itemsize for var in body.outvars)
    if written > _SMALL_BYTES / 2 or len(_equations(eqn)) > _SMALL_EQUATIONS:
        return False
    if not jax.sharding.get_abstract_mesh().empty:  # where nothing can be compiled on its own
        return True
    lowered = jax.jit(jaxprs.as_function(eqn)).lower(*[jaxprs.spec(var.aval) for var in eqn.invars])
    return "xla_cpu_small_call" in (lowered.compile().as_text() or "")
