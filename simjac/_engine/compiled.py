"""A plan with its schedule: the code that computes one derivative, on each platform."""

import contextlib
import dataclasses
import functools
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._common.primitives import standard_promotion
from simjac._engine import collector, disk, limits
from simjac._engine.backends import cpu, cuda, lapack, runtime, selection, xla
from simjac._engine.choice import plan
from simjac._engine.ir.kernel import Kernel
from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Call
from simjac._engine.jaxpr import extremes, jaxprs, shards, widening
from simjac._engine.masks import twofold
from simjac._engine.passes import schedule
from simjac._engine.passes.lanes import kernels
from simjac._engine.passes.sweep import plain
from simjac._engine.pipeline import Planned
from simjac._engine.request import Ends, Pattern, Request
from simjac._engine.scans import Scans

_NODE_BYTES = 400


def _are_finite(arrays: Sequence[Any]) -> Any:
    return jnp.array([jnp.isfinite(y.sum()) for y in arrays if jaxprs.is_inexact(y)]).all()


def _unless(
    is_sound: Any, fun: Callable[..., Any], args: Sequence[Any], results: list[Any], kept: int = 0
) -> list[Any]:
    """The results if they are sound, and otherwise `fun(*args)` for all but the first `kept`."""
    flat = lambda arrays: [y.ravel() for y in arrays[kept:]]

    def again(state: Any) -> Any:
        # Tied to the state, so that XLA cannot move the work out of the loop.
        _, given = lax.optimization_barrier((state[0], list(args)))
        return True, flat(fun(*given))

    # This runs at most once. A `cond` would copy the results that it keeps.
    _, flats = lax.while_loop(lambda state: ~state[0], again, (is_sound, flat(results)))
    return [y.reshape(own.shape) for y, own in zip(results[:kept] + flats, results)]


class Summary(NamedTuple):
    """All that a call needs to know of a plan, short of running it."""

    ends: Ends
    patterns: Sequence[Pattern]
    nnz: int
    flops: int
    mostly_calls: bool
    has_effects: bool
    is_collective: bool
    has_degree: bool  # whether the plan holds only within its `max_degree`
    bytes: int  # roughly what the plan holds

    @property
    def is_pure(self) -> bool:
        """If not it runs only once: an effect must not repeat, and devices must stay in step."""
        return not (self.has_effects or self.is_collective)


class Compiled:
    """The derivative that `request` asks for, as a function of the operands of `function`.

    The plan is tuned for JAX's default platform, and runs on any. Given a `key` that means the same
    in every process, one that is all native kernels is kept on disk, and read in place of planning.
    `written` is the code that `function` was made from, if its kernels hide their constants.
    """

    def __init__(
        self,
        function: jaxprs.Closed,
        request: Request,
        key: str | None = None,
        written: jaxprs.Closed | None = None,
        may_be_spare: bool = True,
    ) -> None:
        self._may_be_spare = may_be_spare
        self.function, self.request, self._written = function, request, written or function
        self._tuned_for = selection.by_default(request.backend)
        self._is_native = self._tuned_for == "native"
        self._lock = threading.RLock()  # scheduling adds nodes to the program
        self._name, self._scans = None, Scans(request)
        if key and self._is_native:
            self._name = disk.name_of(key, disk.version(), cpu.identity())
        self._launches: dict[Any, runtime.Compiled] | None = None
        if self._name and (stored := disk.read(self._name)):
            self.summary, self._launches = pickle.loads(stored)
        else:
            self.summary = self._summarised()
        self.bytes = self.summary.bytes

    @functools.cached_property
    @collector.put_off()
    def _scheduled(self) -> tuple[Planned, list[schedule.Step]]:
        with standard_promotion():
            planned = plan(self.function, self.request, self._tuned_for, self._may_be_spare)
        steps = schedule.schedule(planned.program, planned.ends.buffers, keep_rules=False)
        if self._is_native and not self.request.is_matrix:
            steps = cpu.with_residuals(planned.program.nodes, steps)
        if planned.storage is not None:
            # The plan has one copy of the indices, and XLA another.
            indices = 2 * sum(pattern.constant.nbytes for pattern in planned.patterns)
            size = indices + schedule.peak_bytes(steps, planned.ends.buffers)
            what = f"The {planned.nnz:,} entries of the result, with all else that is held, need"
            limits.check_bytes(what, size, self.request.memory_limit, planned.storage.remedy)
        return planned, steps

    @property
    def planned(self) -> Planned:
        with self._lock:
            return self._scheduled[0]

    @property
    def steps(self) -> list[schedule.Step]:
        with self._lock:
            return self._scheduled[1]

    def steps_for(self, buffers: Sequence[Buffer]) -> list[schedule.Step]:
        with self._lock:
            return schedule.schedule(self.planned.program, buffers, keep_rules=False)

    def _summarised(self) -> Summary:
        planned, nodes = self.planned, self.planned.program.nodes
        flops = sum(map(schedule.flops, self.steps))
        calls = [step for step in self.steps if isinstance(step, Call)]
        # XLA has a copy of the tables.
        tables = nodes.table_bytes + sum(pattern.constant.nbytes for pattern in planned.patterns)
        constants = sum(getattr(const, "nbytes", 0) for const in self.function.consts)
        return Summary(
            self.planned.ends,
            planned.patterns,
            planned.nnz,
            flops,
            2 * sum(call.flops for call in calls) > flops,
            any(call.has_effects for call in calls),
            # A collective may also lie in a rule, which only planning opens.
            bool(planned.program.collective) or shards.names_an_outer_axis(self.function.jaxpr),
            bool(planned.program.degrees),
            2 * tables + _NODE_BYTES * len(nodes) + constants,
        )

    @property
    def backend(self) -> str:
        """On the default platform."""
        is_used = self._native if self._is_native else self._cuda
        return self._tuned_for if is_used or self.request.backend != "auto" else "xla"

    @functools.cached_property
    def _native(self) -> list[schedule.Step]:
        if selection.on_cpu(self.request.backend) != "native":
            return []
        return [step for step in self.steps if self._is_worth_compiling(step)]

    @functools.cached_property
    def _cuda(self) -> list[Kernel]:
        if selection.on_gpu(self.request.backend) != "cuda":
            return []
        return [s for s in self.steps if isinstance(s, Kernel) and self._is_worth_compiling(s)]

    def _is_worth_compiling(self, step: schedule.Step) -> bool:
        if isinstance(step, Call):
            return bool(step.native) or step.fusable and self.request.kind != "value"
        may_mix = self.request.backend == "auto" and self.summary.mostly_calls
        return bool(step.loops) and not (may_mix and xla.is_plain(step))

    def _fused(self, call: Call) -> runtime.Compiled:
        if native := call.native:
            return lambda args: native(*args)
        avals = [jax.ShapeDtypeStruct((buffer.size,), buffer.dtype) for buffer in call.inputs]
        function = jaxprs.trace(call.fun, avals)
        inner = Compiled(function, self.request.for_values(function))
        return lambda args: inner._on_cpu(*args)

    @functools.cached_property
    @collector.put_off()
    def _kernels(self) -> dict[schedule.Step, runtime.Compiled]:
        native = functools.partial(cpu.compile_kernel, is_spare=bool(self._plain))
        kernels = {s: native(s) if isinstance(s, Kernel) else self._fused(s) for s in self._native}
        hasty = [step.hasty for step in self._native if isinstance(step, Call) and step.hasty]
        kernels |= {step: self._fused(step) for step in hasty}
        is_whole = all(isinstance(step, Kernel) and step in kernels for step in self.steps)
        if self._name and is_whole and not self._plain:
            launches = {Call(list, s.inputs, s.outputs): kernels[s] for s in self.steps}
            disk.write(self._name, pickle.dumps((self.summary, launches)))
        return kernels

    @functools.cached_property
    def _plain(self) -> jaxprs.Closed | None:
        if not (self._is_native and self.request.is_matrix and self.summary.is_pure):
            return None
        with standard_promotion():
            patterns, time = self.planned.patterns, self.planned.time
            return plain.products(self.function, self.request, self.steps, patterns, time)

    @functools.cached_property
    def _has_extreme_constants(self) -> bool:
        return extremes.in_constants(self._written)

    def _run(
        self, kernels: Any, args: Sequence[Any], *wrappers: Callable[..., Any], widens: bool = True
    ) -> list[Any]:
        """The quickest code runs first, and slower code only if the results may be spoilt."""

        def code(fun: Callable[..., list[Any]]) -> Callable[..., Any]:
            for wrapper in wrappers:
                fun = functools.partial(wrapper, fun)
            return fun

        along = lambda steps: lambda *args: self.planned.ends.run(steps, kernels, args)
        careful = code(along(self.steps))
        wide = functools.partial(widening.run, along(self.steps), code)
        if not self.summary.is_pure:
            return careful(*args)
        widens = widens and self.planned.program.may_underflow
        if widens and self._has_extreme_constants:
            return wide(*args)
        hasty = [getattr(step, "hasty", None) or step for step in self.steps]
        count = len(self.request.passed) * (self.request.kind != "value")
        is_in_range = lambda ys: ~extremes.in_operands(args) & extremes.are_in_range(ys[count:])
        if self._plain and not self._has_extreme_constants:
            # Flat for good, as XLA sums several short axes slowly.
            results = lax.optimization_barrier([y.ravel() for y in code(self._plain)(*args)])
            results = _unless(_are_finite(results) & is_in_range(results), careful, args, results)
            results = [y.reshape(own.aval.shape) for y, own in zip(results, self.planned.results)]
        else:
            results = code(along(hasty))(*args)
            # Masks cost time, and matter only beside a NaN, which would then reach a result.
            if hasty != self.steps:
                results = _unless(_are_finite(results[count:]), careful, args, results, count)
        return _unless(is_in_range(results), wide, args, results, count) if widens else results

    def _on_cpu(self, *args: Any) -> list[Any]:
        if self._launches is not None:
            return self.summary.ends.run(list(self._launches), self._launches, args)
        wrappers: list[Callable[..., Any]] = []
        if self._is_native and self.planned.program.has_scans:
            wrappers.append(self._scans.run)
        if self.request.kind != "grad" and lapack.is_at_risk(self.function.jaxpr):
            wrappers.append(lapack.run_safely)
        return self._run(self._kernels, args, *wrappers)

    @functools.cached_property
    @collector.put_off()
    def _cuda_kernels(self) -> dict[schedule.Step, runtime.Compiled]:
        found = dict[schedule.Step, runtime.Compiled]()
        for kernel in self._cuda:
            try:
                found[kernel] = cuda.compile_kernel(kernel)
            except cuda.Unfit:
                if self.request.backend == "cuda":
                    raise
        return found

    def on(self, platform: str | None, *args: Any) -> list[Any]:
        if self.request.backend == "cuda":
            cuda.require(platform)
        elif platform == "cpu":
            return self._on_cpu(*args)
        if self.request.backend == "native":
            raise ValueError(
                "backend='native' needs a CPU, but this program is for another device. "
                "Use backend='auto' or 'xla'."
            )
        if platform is None:  # Other devices have no float64, or one with the range of float32.
            return self._run({}, args, widens=False)
        return self._run(self._cuda_kernels, args)

    @functools.cached_property
    def differentiable(self) -> jaxprs.Closed:
        """The plan as a jaxpr that the engine can plan again: kernels, calls and custom rules."""
        if self.planned.is_spare:
            with contextlib.suppress(limits.TooLargeError):
                best = Compiled(self.function, self.request, may_be_spare=False)
                indices = ([own.constant for own in c.summary.patterns] for c in (self, best))
                if all(map(np.array_equal, *indices)):
                    return best.differentiable
        program = self.planned.program
        with self._lock:
            steps = schedule.schedule(program, self.planned.ends.buffers, keep_rules=True)
        is_twofold = self.summary.is_pure and not shards.types_in(self.function.jaxpr)
        # A pullback reads the residuals of its call, whose values then come from the rules' code.
        pairs = [(s, s.forward.call) for s in steps if isinstance(s, Call) and s.forward]
        shared = {own for pair in pairs if not pair[1].hasty and pair[1] in steps for own in pair}

        def run(step: schedule.Step, args: Sequence[Any]) -> Sequence[Any]:
            if isinstance(step, Kernel):
                return kernels.bind(step, args)
            call = program.restated.get(step, step)
            if call.hasty and is_twofold:
                return twofold.bind(call.fun, call.hasty.fun, args)
            return call.fun(*args)

        def with_both_forms(call: Any) -> schedule.Step:
            both = functools.partial(twofold.on_trees, call.backward, call.hasty.backward)
            return dataclasses.replace(call, backward=both)

        is_own = lambda step: isinstance(step, Kernel) or step.hasty or step in program.restated
        code: Any = {s: functools.partial(run, s) for s in steps if is_own(s) and s not in shared}
        steps = [with_both_forms(s) if s in shared and is_twofold and s.hasty else s for s in steps]
        avals = [var.aval for var in self.function.jaxpr.invars]
        with standard_promotion():
            return jaxprs.trace(lambda *args: self.planned.ends.run(steps, code, args), avals)
