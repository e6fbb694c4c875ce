"""Estimates the nanoseconds that one step of a scan takes, in XLA's loop and as a recurrence."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from simjac._engine import tuning
from simjac._engine.ir.kernel import Recurrence
from simjac._engine.ir.nodes import ELEMENTARY
from simjac._engine.jaxpr import jaxprs, work
from simjac._engine.passes import schedule

# Of the loop itself, of an equation that XLA fuses, of one that it does not, and of an entry.
_STEP, _FUSED, _UNFUSED, _ENTRY = 1000, 15, 300, 0.3
_ROW = 100  # of an array that a whole loop adds to a stack; jax 0.12.2 takes from 5 to 300
_OWN_OPERATIONS = "dot_general", "reduce", "scatter", "cholesky", "lu", "triangular_solve"
# Of a kernel's loop, a node of it, an operation or load, an entry written, and one from a stack.
_LOOP, _NODE, _FLOP, _STORE, _STREAM = 30, 1.0, 0.1, 0.2, 1.0
_LEAST_NATIVE_STEP = 300
_SCALAR, _SLOW_SCALARS = 0.17, {**dict.fromkeys(ELEMENTARY, 8), "div": 1, "sqrt": 2, "rsqrt": 3}
_SMALL_EQUATIONS, _SMALL_BYTES = 80, 1024


def _equations(eqn: Any) -> list[Any]:
    inner = jaxprs.all_equations(jaxprs.closed(eqn.params["jaxpr"]).jaxpr)
    return [own for own in inner if work.updated(own) or not jaxprs.holds_code(own)]


def _entries(equations: list[Any]) -> int:
    """XLA updates an array in place, often even where JAX adds a whole array to it."""
    free = work.updated_sizes(equations)
    made = lambda eqn: sum(var.aval.size for var in eqn.outvars if var.aval.size not in free)
    computed = (eqn for eqn in equations if eqn.primitive.name not in work.VIEWS)
    return sum(work.updated(eqn) or made(eqn) for eqn in computed)


def _is_compiled_whole(fun: Callable[..., Any], *args: Any) -> bool:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return "xla_cpu_small_call" in (jax.jit(fun).lower(*args).compile().as_text() or "")


@functools.cache
def _compiles_larger_loops_whole() -> bool:
    """The XLA of jax 0.12.2 may. That of 0.10.2 stops at a step that touches a kilobyte."""
    loop = lambda u: lax.fori_loop(0, 50, lambda _, u: lax.sin(u)[::-1], u)
    return _is_compiled_whole(loop, jax.ShapeDtypeStruct((2 * _SMALL_BYTES,), "float32"))


def is_one_xla_kernel(eqn: Any) -> bool:
    """Only XLA can say how much memory a step touches once it is fused."""
    body = jaxprs.closed(eqn.params["jaxpr"]).jaxpr
    written = sum(var.aval.size * var.aval.dtype.itemsize for var in body.outvars)
    is_tiny = written <= _SMALL_BYTES / 2 and len(_equations(eqn)) <= _SMALL_EQUATIONS
    if not (is_tiny or _compiles_larger_loops_whole()):
        return False
    if not jax.sharding.get_abstract_mesh().empty:  # so it cannot be compiled on its own
        return True
    return _is_compiled_whole(jaxprs.as_function(eqn), *[jaxprs.spec(v.aval) for v in eqn.invars])


def _start(eqn: Any) -> float:
    """XLA turns a scatter of one entry into an update, which it fuses."""
    is_own = eqn.primitive.name.startswith(_OWN_OPERATIONS) and work.updated(eqn) != 1
    return _UNFUSED if is_own else _FUSED


def _xla_time(eqn: Any, is_whole: bool) -> float:
    (consts, carried), length = jaxprs.scan_groups(eqn), eqn.params["length"]
    sliced, stacks = eqn.invars[consts + carried :], eqn.outvars[carried:]
    time = _STREAM * sum(var.aval.size for var in sliced) / length
    time += _ENTRY * (_entries(_equations(eqn)) + sum(var.aval.size for var in stacks) / length)
    if not is_whole:
        # With no array to copy, a step that works in place starts sooner.
        loop = 0 if work.updated_sizes(_equations(eqn)) else _STEP
        return time + loop + sum(map(_start, _equations(eqn)))
    return time + _ROW * sum(var.aval.size > length for var in stacks)


def native_time(recurrence: Recurrence) -> float:
    kernels = recurrence.kernels
    if recurrence.is_scalar:
        return sum(_SLOW_SCALARS.get(node.op, _SCALAR) for node in kernels[0].loops[0].nodes)
    written = {buffer for kernel in kernels for buffer in kernel.outputs}
    written.update(recurrence.carried.values(), recurrence.stacked)
    time = sum(_LOOP * len(own.loops) + _FLOP * schedule.flops(own) for own in kernels)
    nodes = [node for own in kernels for loop in own.loops for node in loop.nodes]
    time += _NODE * len(nodes) + _FLOP * sum(node.lanes for node in nodes if node.op == "load")
    time += _STREAM * sum(buffer.size for buffer in recurrence.sliced)
    return time + _STORE * sum(buffer.size for buffer in written)


def is_worth_planning(eqn: Any, runs: int) -> bool:
    step, steps = _xla_time(eqn, is_whole=False), runs * eqn.params["length"]
    is_long = steps >= tuning.LEAST_RECURRENT_STEPS and steps * step >= tuning.LEAST_RECURRENCE_NS
    is_small = len(_equations(eqn)) <= tuning.MAX_RECURRENT_EQUATIONS
    return is_long and is_small and step <= tuning.MAX_RECURRENT_STEP_NS


def is_quicker(recurrence: Recurrence, eqn: Any) -> bool:
    """Than XLA's loop. Scalars are at least as quick as a loop that it compiles whole."""
    time, whole = native_time(recurrence), _xla_time(eqn, is_whole=True)
    if time >= _xla_time(eqn, is_whole=False):
        return False
    is_clear = recurrence.is_scalar or whole > max(time, _LEAST_NATIVE_STEP)
    return is_clear or not is_one_xla_kernel(eqn)
