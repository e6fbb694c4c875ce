"""Chooses how much of a function is fused, by taking it through the passes with several budgets."""

import contextlib
import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from simjac._engine import limits, tuning
from simjac._engine.ir.kernel import Kernel
from simjac._engine.ir.nodes import reachable
from simjac._engine.ir.program import Call, Sum
from simjac._engine.jaxpr import jaxprs
from simjac._engine.passes import schedule
from simjac._engine.passes.eliminate import partials
from simjac._engine.passes.join.waves import by_lanes, waves
from simjac._engine.passes.sweep import plain
from simjac._engine.pipeline import PASSES, Planned, in_lanes, through, through_passes
from simjac._engine.request import Request
from simjac._engine.tuning import Budget


def _tiny_solves(function: jaxprs.Closed) -> int:
    return sum(
        eqn.primitive.name in ("cholesky", "lu")
        and eqn.invars[0].aval.shape[-1] <= tuning.MAX_NARROW_UNKNOWNS
        for eqn in jaxprs.all_equations(function.jaxpr)
    )


def _fused_budget(function: jaxprs.Closed, request: Request, is_compiled: bool) -> Budget:
    budget = tuning.BUDGETS[request.kind]
    if is_compiled:
        is_many = request.is_matrix and _tiny_solves(function) >= tuning.MANY_SOLVES
        least = 1 if is_many else tuning.MIN_SOLVED_BATCH[request.is_matrix]
        budget = budget._replace(solved_batch=least)
    if is_compiled and request.is_matrix:
        budget = budget._replace(hidden=tuning.MAX_HIDDEN, swept=tuning.MAX_SWEPT)
    if isinstance(request.order, str) and not is_compiled:
        budget = budget._replace(breadth=tuning.MAX_BREADTH_ON_XLA)
    return budget


def _time(p: Planned) -> float:
    """Roughly the nanoseconds of its results, or of its sink if it has only been put in lanes."""
    steps = schedule.schedule(p.program, p.ends.buffers if p.storage else [p.sink], keep_rules=True)
    kernels = [step for step in steps if isinstance(step, Kernel)]
    nodes = sum(len(loop.nodes) for kernel in kernels for loop in kernel.loops)
    arithmetic = tuning.KERNEL_FLOP_TIME * sum(map(schedule.flops, kernels))
    return p.time + arithmetic + tuning.NODE_TIME * nodes + tuning.STEP_TIME * len(steps)


def _lanes(p: Planned) -> list[int]:
    """Those of each node that its sums need."""
    sums = (stage for stage in p.program.stages if isinstance(stage, Sum))
    return [node.lanes for node in reachable(term.value for own in sums for term in own.terms)]


def _hiding_calls(p: Planned) -> int:
    """A sweep finds the true pattern of a matrix product or a convolution."""
    calls = (stage for stage in p.program.stages if isinstance(stage, Call))
    return sum(not (call.equation and call.is_one_operation) for call in calls)


def _has_wide_lanes(p: Planned) -> bool:
    """Whether many lanes would each add a large block to the same entries of a matrix."""
    for loop in (loop for wave in waves(p.program, [p.sink], 1) for loop in by_lanes(wave)):
        found = partials.under((term.value for _, term in loop), 1)
        loads, lanes = [node.data[0] for node in found if node.op == "load"], loop[0][1].lanes
        is_shared = lanes * len(loads) > tuning.WIDE_READS * sum(b.size for b in set(loads))
        sides = len(loads), len(loads if p.request.kind == "hessian" else loop)
        is_wide = min(sides) >= tuning.WIDE_LANE and lanes * math.prod(sides) > tuning.WIDE_ENTRIES
        if is_shared and is_wide:
            return True
    return False


class _Choice:
    def __init__(self, function: jaxprs.Closed, request: Request, backend: str) -> None:
        is_compiled = backend != "xla"
        self._function, self._request, self._is_compiled = function, request, is_compiled
        given: Any = dict(copies_functions=not is_compiled, is_sparse=request.sparse)
        if request.is_matrix:
            given["columns"] = sum(function.jaxpr.invars[i].aval.size for i in request.leaves)
        given["is_native"] = backend == "native"
        self._budget = _fused_budget(function, request, is_compiled)._replace(**given)
        self._small = tuning.FINE._replace(**given)
        self._passes = PASSES[request.kind][1:]
        self._ready: Planned | None = None  # the fused plan, before its last pass

    @functools.cached_property
    def _fine_lanes(self) -> Planned:
        return in_lanes(self._function, self._request, self._small)

    @functools.cached_property
    def _fine(self) -> Planned:
        return through(self._fine_lanes, self._passes)

    @functools.cached_property
    def _coarse(self) -> Planned:
        return through_passes(self._function, self._request, self._small._replace(**tuning.SPARE))

    def _rival(self, fused: Planned) -> Planned | None:
        """The fine plan, if the fused one has wide lanes, or computes its values many times over.

        A loop of steps in which each of a few entries reads all the others does the latter.
        """
        request = self._request
        if not (self._is_compiled and request.is_matrix):
            return None
        is_wide = _has_wide_lanes(fused)
        if not (is_wide or fused.program.has_copies):
            return None
        if request.sparse and _hiding_calls(self._fine_lanes) > _hiding_calls(fused):
            return None
        with contextlib.suppress(limits.TooLargeError):
            if is_wide or _time(fused) > tuning.MOST_REPEATED * _time(self._fine_lanes):
                return self._fine
        return None

    def _compiles_too_long(self, fused: Planned) -> bool:
        """For a vector, where few lanes share long code that has a far shorter form."""
        if self._request.is_matrix or len(fused.program.nodes) < tuning.LONG_CODE:
            return False
        if len(lanes := _lanes(fused)) < tuning.LONG_CODE or np.mean(lanes) >= tuning.MANY_LANES:
            return False
        return len(lanes) > tuning.SHORTER_CODE * len(_lanes(self._fine_lanes))

    def _fused(self, start: Planned) -> Planned:
        self._ready = through(start, self._passes[:-1])
        return through(self._ready, self._passes[-1:])

    def _unfused(self) -> Planned:
        """The fine plan, or one long kernel if that would have very many stages."""
        stages = sum(map(len, waves(self._fine_lanes.program, [self._fine_lanes.sink], 1)))
        if self._is_compiled and stages > tuning.MAX_FINE_STAGES:
            long, rates = self._budget._replace(**tuning.LONG), tuning.LONG_FOR_A_STAGE.items()
            grown: Any = {k: max(n, rate * stages) for k, rate in rates if (n := getattr(long, k))}
            long = long._replace(**grown)
            with contextlib.suppress(limits.TooBroad):
                if self._ready and long.solved_batch == self._budget.solved_batch:
                    return through(replace(self._ready, budget=long), self._passes[-1:])
                return through_passes(self._function, self._request, long)
        return self._fine

    def _spare(self, fused: Planned) -> Planned | None:
        """The plan that is quickest to make, if it will run only where JAX's products fail.

        Matrix products that are all written out are as quick as those, and are planned sooner.
        """
        function, request = self._function, self._request
        is_costly = any(getattr(stage, "factors", ()) for stage in fused.program.stages)
        is_costly = is_costly or jaxprs.contains(function.jaxpr, {"conv_general_dilated"})
        if not (is_costly and self._budget.is_native and plain.takes_one_pass(function, request)):
            return None
        with contextlib.suppress(limits.TooLargeError):
            if all(2 * len(own.constant) > math.prod(own.shape) for own in self._coarse.patterns):
                return replace(self._coarse, is_spare=True)
        return None

    def _best(self, may_be_spare: bool) -> Planned:
        order, rival = self._request.order, None
        try:
            start = in_lanes(self._function, self._request, self._budget)
            if may_be_spare and (spare := self._spare(start)):
                return spare
            if isinstance(order, str) and self._compiles_too_long(start):
                return self._fine
            rival = self._rival(start) if isinstance(order, str) else None
            to_beat = _time(rival) if rival else math.inf
            if rival and to_beat < tuning.DERIVATIVE_RATIO * _time(start):
                return rival
            most = to_beat / tuning.EDGE_PRODUCT_TIME
            fused = self._fused(replace(start, budget=start.budget._replace(edge_products=most)))
        except limits.TooBroad:
            return rival or self._unfused()
        return rival if rival and to_beat < _time(fused) else fused

    def plan(self, may_be_spare: bool) -> Planned:
        best, order = self._best(may_be_spare), self._request.order
        # A permutation may come from any of the plans, and goes with the one that it fits.
        fits = lambda own: isinstance(order, str) or len(own.eliminator.order) == len(order)
        if fits(best):
            return best
        if fits(self._fine):
            return self._fine
        return self._coarse if self._request.kind == "jacobian" and fits(self._coarse) else best


def plan(function: jaxprs.Closed, request: Request, backend: str, may_be_spare: bool) -> Planned:
    return _Choice(function, request, backend).plan(may_be_spare)
