"""A planned derivative as one JAX primitive, which composes with every transformation."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental.sparse import BCOO
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from simjac._engine import registry
from simjac._engine.emit import lapack, native, runtime, schedule, xla
from simjac._engine.graph.kernel import Kernel
from simjac._engine.graph.nodes import COMPARISONS, Node
from simjac._engine.graph.program import Call
from simjac._engine.planner import Pattern, Request, plan
from simjac._engine.trace import differentials, jaxprs, shards
from simjac._engine.twin import are_large, twin

# Below these a loop over the batch spends more on its calls than in them.
_MIN_LOOPED_FLOPS, _MAX_LOOPED_TINY_BATCH = 2000, 64


def _runs_natively(backend: str) -> bool:
    if backend == "xla":
        return False
    if jax.default_backend() != "cpu":
        if backend == "native":
            raise ValueError(
                f"backend='native' needs a CPU, but JAX is using {jax.default_backend()}. "
                "Use backend='auto' or 'xla'."
            )
        return False
    if (reason := native.unavailable_reason()) is not None:
        warnings.warn(f"simjac is using its slower XLA back end: {reason}", stacklevel=2)
    return reason is None


def _compares_floats(node: Node) -> bool:
    if node.op not in COMPARISONS or node.args[0].dtype.kind != "f":
        return False
    return not any(a.is_static for a in node.args) and any(a.op != "load" for a in node.args)


def _tree_of(pattern: Pattern) -> Any:
    nothing: Any = np.zeros(0), pattern.constant[:0]
    tidy = not pattern.is_traced
    empty = BCOO(nothing, shape=pattern.shape, indices_sorted=tidy, unique_indices=tidy)
    return jax.tree.structure(empty)


class Executable:
    """The derivative that `request` asks for, as a function of the operands of `function`."""

    def __init__(self, function: jaxprs.Closed, request: Request) -> None:
        self.function, self.request = function, request
        is_native = _runs_natively(request.backend)
        self.planned = plan(function, request, is_native)
        # A collective may also lie in a rule, which only planning opens.
        in_rule = bool(self.planned.program.collective)
        self._is_collective = in_rule or shards.names_an_outer_axis(function.jaxpr)
        self.steps = schedule.schedule(self.planned.program, self.planned.buffers, keep_rules=False)
        self.flops = sum(map(schedule.flops, self.steps))
        self.mostly_calls = 2 * sum(s.flops for s in self.steps if isinstance(s, Call)) > self.flops
        self._native: list[schedule.Step] = []
        self._matrices: list[tuple[Any, jax.Array]] = []
        self._lock = threading.Lock()  # scheduling adds nodes to the program
        self.backend = "xla"
        if is_native:
            self._native = [step for step in self.steps if self._is_worth_compiling(step)]
            self.backend = "native" if self._native or request.backend == "native" else "xla"

    def __repr__(self) -> str:
        return f"<{self.request.kind} on {self.backend}>"

    def _is_worth_compiling(self, step: schedule.Step) -> bool:
        if isinstance(step, Call):
            return step.fusable and self.request.kind != "value"
        return bool(step.loops) and not (self._may_mix and xla.is_plain(step))

    @functools.cached_property
    def _may_mix(self) -> bool:
        """The back ends round differently, which a comparison of computed floats would show."""
        loops = (loop for step in self.steps if isinstance(step, Kernel) for loop in step.loops)
        is_wanted = self.request.backend == "auto" and self.mostly_calls
        return is_wanted and not any(_compares_floats(n) for loop in loops for n in loop.nodes)

    def _fused(self, call: Call) -> runtime.Compiled:
        avals = [jax.ShapeDtypeStruct((buffer.size,), buffer.dtype) for buffer in call.inputs]
        passed = tuple(range(len(call.outputs)))
        request = self.request._replace(kind="value", arguments=(), outputs=0, passed=passed)
        inner = Executable(jaxprs.trace(call.fun, avals), request)
        return lambda args: inner.on_cpu(*args)

    @functools.cached_property
    def _compiled(self) -> dict[schedule.Step, runtime.Compiled]:
        return {
            step: native.compile_kernel(step) if isinstance(step, Kernel) else self._fused(step)
            for step in self._native
        }

    def matrices(self) -> list[tuple[Any, jax.Array]]:
        """For each sparse result, the tree of its BCOO and its constant indices on the device.

        Making a BCOO from its tree skips checks that take longer than a small kernel.
        """
        # Donating a result deletes its indices.
        if not self._matrices or any(indices.is_deleted() for _, indices in self._matrices):
            with jax.core.eval_context():
                patterns = self.planned.patterns
                self._matrices = [(_tree_of(p), jax.device_put(p.constant)) for p in patterns]
        return self._matrices

    def on_cpu(self, *args: Any) -> list[Any]:
        run = lambda *args: self.planned.run(self.steps, self._compiled, args)
        if self.request.kind in ("jacobian", "hessian") and lapack.is_at_risk(self.function.jaxpr):
            return lapack.run_safely(run, args)
        return run(*args)

    def on_any_device(self, *args: Any) -> list[Any]:
        return self.planned.run(self.steps, {}, args)

    @functools.cached_property
    def differentiable(self) -> Callable[..., list[Any]]:
        """The same function as plain JAX code, with the user's rules in it."""
        return self._twin(for_values=False)

    @functools.cached_property
    def faithful(self) -> Callable[..., list[Any]]:
        """The same, with this plan's own values wherever JAX's might differ."""
        return self._twin(for_values=True)

    def _twin(self, for_values: bool) -> Callable[..., list[Any]]:
        with self._lock:
            found = twin(self.function, self.planned, self.steps, for_values)
        return shards.on_each_device(jax.jit(found))

    def bind(self, *args: Any) -> list[Any]:
        return derivative_p.bind(*args, executable=self, shown=self._shown)

    @functools.cached_property
    def _shown(self) -> Any:
        """JAX takes a program's devices from the meshes that it finds in jaxpr parameters."""
        jaxpr = self.function.jaxpr
        return jaxpr if jaxprs.contains(jaxpr, {"shard_map", "sharding_constraint"}) else None

    def _in_the_open(self) -> Callable[..., list[Any]]:
        """JAX must see an effect to keep it and to order it, and a collective to map it."""
        run = self.on_cpu if self.backend == "native" else self.on_any_device
        ruled = jax.custom_jvp(lambda *args: run(*args))

        def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
            given = [ad.Zero(t.aval) if isinstance(t, SymbolicZero) else t for t in tangents]
            results, changes = differentials.jvp(self.faithful, primals, given)
            return results, list(map(ad.instantiate_zeros, changes))

        ruled.defjvp(rule, symbolic_zeros=True)
        return ruled if self._is_collective else shards.on_each_device(ruled)

    @functools.cached_property
    def jitted(self) -> Callable[..., list[Any]]:
        if self.function.jaxpr.effects or self._is_collective:
            return jax.jit(self._in_the_open())

        def derivative(*args: Any) -> list[Any]:
            return self.bind(*args)

        return jax.jit(derivative)


derivative_p = Primitive("simjac_derivative")
derivative_p.multiple_results = True


def _abstract(*avals: Any, executable: Executable, **_: Any) -> list[Any]:
    return [shards.varying_like(result.aval, avals) for result in executable.planned.results]


def _jvp(primals: Any, tangents: Any, *, executable: Executable, **_: Any) -> tuple[Any, Any]:
    results = executable.bind(*primals)
    return results, differentials.jvp(executable.differentiable, primals, tangents)[1]


def _batch(args: Any, dims: Any, *, executable: Executable, **_: Any) -> tuple[Any, Any]:
    mapped = [i for i, dim in enumerate(dims) if dim is not None]
    stacks = [jnp.moveaxis(args[i], dims[i], 0) for i in mapped]
    tiny = executable.flops < _MIN_LOOPED_FLOPS and len(stacks[0]) > _MAX_LOOPED_TINY_BATCH
    compiles_slowly = executable.planned.eliminator.masks and are_large(executable.steps)
    if (executable.backend == "xla" or tiny or executable.mostly_calls) and not compiles_slowly:
        fun = differentials.restricted(executable.faithful, args, mapped)
        results = jax.vmap(fun)(*stacks)
    else:
        fun = differentials.restricted(executable.bind, args, mapped)
        results = lax.map(lambda row: fun(*row), stacks)
    return results, [0] * len(results)


def _evaluate(*args: Any, executable: Executable, **_: Any) -> list[Any]:
    with jax.disable_jit(False):
        return executable.jitted(*args)


def _lowering(method: Callable[..., list[Any]]) -> Any:
    lower = mlir.lower_fun(
        lambda *args, executable: method(executable, *args), multiple_results=True
    )

    def rule(context: Any, *args: Any, executable: Executable, **_: Any) -> Any:
        # The plan was traced for one device, with no mark of what `shard_map` varies.
        ins, outs = (list(map(shards.marked, a)) for a in (context.avals_in, context.avals_out))
        return lower(context.replace(avals_in=ins, avals_out=outs), *args, executable=executable)

    return rule


derivative_p.def_impl(_evaluate)
derivative_p.def_abstract_eval(_abstract)
mlir.register_lowering(derivative_p, _lowering(Executable.on_any_device))
mlir.register_lowering(derivative_p, _lowering(Executable.on_cpu), platform="cpu")
ad.primitive_jvps[derivative_p] = _jvp
batching.primitive_batchers[derivative_p] = _batch
registry.register(
    derivative_p,
    registry.Rule(
        name="",
        origin="the rule for simjac's own derivatives",
        expand=lambda *avals, executable, **_: executable.differentiable,
        transparent=True,
    ),
)
