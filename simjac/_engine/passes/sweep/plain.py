"""JAX's own products with the whole function, coloured if it is sparse, where a plan is slower.

They are tried first, and the plan runs if they are not finite, or near underflow. So they may be
used only where any other result is the plan's: the function must have no rule of the engine's, and
what it compares must be computed only once; see `passes.strict`.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from simjac._engine import masks, registry, tuning
from simjac._engine.backends import xla
from simjac._engine.ir.kernel import Kernel
from simjac._engine.ir.nodes import INDEX, LEAVES
from simjac._engine.ir.program import Call
from simjac._engine.jaxpr import (
    batch_axes,
    differentials,
    jaxprs,
    mending,
    parameters,
    shards,
    walk,
    work,
)
from simjac._engine.limits import MAX_INDEX
from simjac._engine.passes import schedule
from simjac._engine.passes.sweep import examples, stacks
from simjac._engine.request import Pattern, Request

# XLA may copy these into each user, and there round them in another way.
_COPIED = frozenset("cos dot_general integer_pow mul sin square tan".split())
# A loop keeps its history, and a read becomes a padded sum, which XLA copies into each user.
_DEARER_IN_REVERSE = frozenset("dynamic_slice fft gather scan slice while".split())
# JAX differentiates the last two as trees of many levels, which take XLA seconds to compile.
_UNSUITED = frozenset({"custom_vjp_call", "cumlogsumexp", "cumprod"})
_LOOPS = frozenset({"scan", "while"})
_LIBRARY_CALLS = frozenset({"fft", *batch_axes.MATRIX})


def _is_jaxs_own(eqn: Any, is_looped: bool = False) -> bool:
    """In a loop a plan, too, leaves to JAX an operation that brings no differential."""
    if rule := registry.rule_for(eqn.primitive):
        return is_looped and not (rule.differential or rule.needs_cotangents)
    is_looped |= eqn.primitive.name == "scan"
    inner = (own for code in jaxprs_in_params(eqn.params) for own in code.eqns)
    return eqn.primitive.name not in _UNSUITED and all(_is_jaxs_own(e, is_looped) for e in inner)


def _repeats_a_slow_loop(steps: Sequence[schedule.Step]) -> bool:
    """A plan runs a loop for its values, again for its tangents, and again for a pullback's.

    A loop with no library call in it makes up for that, as native code.
    """
    calls = (step.equation.eqn for step in steps if isinstance(step, Call) and step.equation)
    loops = (eqn for eqn in calls if eqn.primitive.name == "scan")
    inner = (own for eqn in loops for own in jaxprs.nested_equations(eqn))
    return any(eqn.primitive.name in _LIBRARY_CALLS for eqn in inner)


@jax.custom_jvp
def _once(x: Any) -> Any:
    return xla.stored(x)


_once.defjvp(lambda primals, tangents: (_once(*primals), *tangents))


def _strictly(code: Any, *args: Any) -> list[Any]:
    """Runs the code so that every copy of a value has the same bits."""

    def once(x: Any) -> Any:
        return _once(x) if jnp.issubdtype(jax.typeof(x).dtype, jnp.floating) else x

    def equation(eqn: Any, operands: list[Any]) -> list[Any]:
        if (body := jaxprs.call_body(eqn)) is not None:
            return walk.propagate(body, operands, equation)
        if eqn.primitive.name == "cond" and parameters.are_understood(eqn):
            branch = lambda code: lambda: walk.propagate(code, operands[1:], equation)
            return lax.switch(operands[0], list(map(branch, eqn.params["branches"])))
        results = jaxprs.as_function(eqn)(*operands)
        is_exact = eqn.primitive.name not in _COPIED and not jaxprs.holds_code(eqn)
        return results if is_exact else list(map(once, results))

    return walk.propagate(code, list(map(once, args)), equation)


def _may_round_apart(steps: Sequence[schedule.Step]) -> bool:
    """Whether a strict value is computed, and not only read."""
    strict = (node for step in steps if isinstance(step, Kernel) for node in step.strict)
    return any(node.op not in LEAVES for node in strict)


def _may_stand_in(function: jaxprs.Closed, request: Request) -> bool:
    jaxpr = function.jaxpr
    if not (request.order == request.backend == "auto" and len(request.arguments) == 1):
        return False
    ends = *(jaxpr.invars[i] for i in request.leaves), *jaxpr.outvars[: request.outputs]
    if {var.aval.dtype.name for var in ends} not in ({"float32"}, {"float64"}):
        return False
    return not shards.types_in(jaxpr) and all(map(_is_jaxs_own, jaxpr.eqns))


def _chunk(column: work.Column, count: int, jaxpr: Any) -> float:
    """The most columns at a time. Each chunk runs a function's loops again."""
    # XLA's convolutions slow down on a wide batch.
    most = tuning.CONVOLVED_COLUMNS if jaxprs.contains(jaxpr, {"conv_general_dilated"}) else count
    if count * column.bytes <= tuning.UNCHUNKED_BYTES:
        return most
    least = tuning.LEAST_COLUMNS if jaxprs.contains(jaxpr, _LOOPS) else 1
    if least > 1 and jaxprs.contains(jaxpr, batch_axes.MATRIX):
        least = tuning.FACTORISED_COLUMNS
    return min(max(tuning.CACHED_BYTES // column.bytes, least), most)


def _starts(jaxpr: Any, request: Request) -> float:
    equations = sum(1 for _ in jaxprs.all_equations(jaxpr))
    return (3 if request.kind == "hessian" else 1) * equations * tuning.EQUATION_TIME


class _Way(NamedTuple):
    code: jaxprs.Closed
    time: float


class _Products:
    """The ways to the result, whose entries lie in `pattern` if it is sparse."""

    def __init__(
        self, function: jaxprs.Closed, request: Request, pattern: Pattern | None, is_strict: bool
    ) -> None:
        self._function, self._request = function, request
        self._pattern, self._is_strict = pattern, is_strict
        jaxpr, self._is_hessian = function.jaxpr, request.kind == "hessian"
        self._avals = [var.aval for var in jaxpr.invars]
        self._widths = [self._avals[i].size for i in request.leaves]
        heights = [var.aval.size for var in jaxpr.outvars[: request.outputs]]
        self._heights = self._widths if self._is_hessian else heights
        self._shape = sum(self._heights), sum(self._widths)
        self._starts = _starts(jaxpr, request)

    @functools.cached_property
    def _whole(self) -> Callable[..., Any]:
        mended = self._function.mapped(lambda eqn: mending.for_jax(eqn, self._function.jaxpr))
        return functools.partial(_strictly, mended) if self._is_strict else mended

    @functools.cached_property
    def _column(self) -> work.Column:
        return work.of_a_column(self._function, self._request.leaves)

    def _differentiated(self, args: Sequence[Any], *moving: Any) -> tuple[list[Any], list[Any]]:
        """What the matrix is the Jacobian of, and the passed values."""
        request = self._request

        def fun(*own: Any) -> Any:
            values = differentials.restricted(self._whole, args, request.leaves)(*own)
            results = values[0].sum() if self._is_hessian else values[: request.outputs]
            return results, [jnp.asarray(values[i]) for i in request.passed]

        slope = jax.grad(fun, tuple(range(len(moving))), has_aux=True)
        results, passed = (slope if self._is_hessian else fun)(*moving)
        return list(results), passed

    def _code(self, make: Callable[..., Any], colours: np.ndarray, reverse: bool) -> jaxprs.Closed:
        """`make` gives the stacks of a function at a point."""
        leaves, sources = self._request.leaves, self._heights if reverse else self._widths

        def run(*args: Any) -> list[Any]:
            fun = functools.partial(self._differentiated, args)
            found, passed = make(fun, [args[i] for i in leaves])
            if self._pattern:
                blocks = [stacks.listed(found, colours, reverse, self._pattern)]
            else:
                blocks = stacks.blocks(found, sources, reverse)
            return [*passed, *blocks]

        traced = jaxprs.pruned(differentials.attempt(run, self._avals))
        if jaxprs.contains(traced.jaxpr, {"custom_lin"}):
            raise differentials.NoRule("a custom_vjp has no forward mode")
        return traced

    def _fits(self, held: float, entries: int) -> bool:
        """With three copies of so many entries."""
        size = self._avals[self._request.leaves[0]].dtype.itemsize
        return entries < MAX_INDEX and held + 3 * entries * size <= self._request.memory_limit

    def by_colours(self, most_time: float) -> _Way | None:
        jaxpr, leaves, pattern = self._function.jaxpr, self._request.leaves, self._pattern
        listed = max(self._shape) if pattern else 0
        each = lambda column: max(column.time + listed * tuning.DENSE_ENTRY_TIME, 1)
        # A function costs less than its gradient, which is traced only if there is a chance.
        column = self._column
        most_colours = (most_time - self._starts) / each(column)
        if pattern and not 0 < len(pattern.constant) <= most_colours * listed:
            return None
        rows, columns = stacks.fewest_colours(pattern) if pattern else self._shape
        # Rows need no transposing, so they are the choice wherever reverse mode costs no more.
        is_square = rows == columns and not jaxprs.contains(jaxpr, _DEARER_IN_REVERSE)
        reverse = is_square or rows < columns and not self._is_hessian
        if not 0 < (count := rows if reverse else columns) <= most_colours:
            return None
        colours = stacks.coloured(pattern, reverse) if pattern else np.arange(count, dtype=INDEX)
        if (count := int(colours.max()) + 1) > most_colours:
            return None
        if self._is_hessian:
            slope = lambda *args: self._differentiated(args, *[args[i] for i in leaves])[0]
            traced = jaxprs.pruned(differentials.attempt(slope, self._avals))
            column = work.of_a_column(traced, leaves)
        most, time = _chunk(column, count, jaxpr), self._starts + count * each(column)
        if time > most_time or not self._fits(2 * min(most, count) * column.bytes, count * listed):
            return None
        sizes = self._widths if reverse else self._heights
        options = sizes, reverse, colours, most, stacks.are_turned(colours, reverse, pattern)
        make = lambda fun, point: stacks.by_colours(fun, point, *options)
        return _Way(self._code(make, colours, reverse), time)

    def by_examples(self, most_time: float) -> _Way | None:
        rows, entries, leaves = self._shape[0], math.prod(self._shape), self._request.leaves
        least_time = self._starts + entries * tuning.DENSE_ENTRY_TIME
        if self._is_hessian or least_time > most_time or not self._fits(0, entries):
            return None
        if rows < tuning.LEAST_EXAMPLES or not examples.has_weights(self._function, leaves):
            return None
        try:
            code = self._code(examples.rows, np.arange(rows, dtype=INDEX), True)
        except differentials.NoRule:
            return None
        cost = work.of_a_column(code, range(len(self._avals)))
        # Where the examples meet, as in a mean, the pass is as wide as all the rows.
        is_shared = 2 * cost.time < rows * self._column.time
        is_good = is_shared and least_time + cost.time < most_time and self._fits(cost.bytes, 0)
        return _Way(code, least_time + cost.time) if is_good else None


def takes_one_pass(function: jaxprs.Closed, request: Request) -> bool:
    """Whether one backward pass gives the whole matrix, so that a plan would only be a spare."""
    if request.kind != "jacobian" or not _may_stand_in(function, request):
        return False
    return bool(_Products(function, request, None, False).by_examples(math.inf))


def products(
    function: jaxprs.Closed,
    request: Request,
    steps: Sequence[schedule.Step],
    patterns: Sequence[Pattern],
    joins: float,
) -> jaxprs.Closed | None:
    """Code that gives the passed values, then each block as a matrix, or the sparse data.

    None unless it is quicker than a plan with these steps, whose own products take `joins` ns.
    """
    fused = tuning.KERNEL_FLOP_TIME * sum(schedule.flops(s) for s in steps if isinstance(s, Kernel))
    # Kernels lose only where the result is nearly full.
    density = min((len(own.constant) / max(math.prod(own.shape), 1) for own in patterns), default=1)
    to_beat = max(joins, fused * density) + tuning.STEP_TIME * len(steps) * density
    if _repeats_a_slow_loop(steps):
        to_beat = tuning.REPEATED_LOOP[request.kind] * to_beat + _starts(function.jaxpr, request)
    is_traced = any(own.is_traced for own in patterns)
    if is_traced or to_beat < tuning.LEAST_REPLACED_NS or not _may_stand_in(function, request):
        return None
    jaxpr = function.jaxpr
    is_strict = _may_round_apart(steps) and masks.selects(jaxpr)
    if is_strict and jaxprs.contains(jaxpr, {"scan"}):
        return None
    # A plan that is nearly all solves and transforms does JAX's own work, and keeps masks besides.
    is_alike = fused < tuning.LEAST_FUSED_SHARE * joins and jaxprs.contains(jaxpr, _LIBRARY_CALLS)
    to_beat *= tuning.SWEEP_MARGIN ** (1 if is_alike and not jaxprs.contains(jaxpr, _LOOPS) else -1)
    ways = _Products(function, request, patterns[0] if request.sparse else None, is_strict)
    way = ways.by_examples(to_beat)
    with contextlib.suppress(differentials.NoRule):
        way = ways.by_colours(way.time if way else to_beat) or way
    return way.code if way else None
