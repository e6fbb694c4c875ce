"""JAX's own products with the whole function, coloured if it is sparse, where a plan is slower.

They are tried first, and the plan runs if they are not finite, or near underflow. So they may be
used only where any other result is the plan's: the function must have no rule of the engine's, and
what it compares must be computed only once; see `passes.strict`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax

from simjac._engine import masks, registry, tuning
from simjac._engine.backends import xla
from simjac._engine.ir.kernel import Kernel
from simjac._engine.ir.nodes import INDEX, LEAVES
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
from simjac._engine.passes.join import applications
from simjac._engine.passes.sweep import colouring
from simjac._engine.request import Pattern, Request

# XLA may copy these into each user, and there round them in another way.
_COPIED = frozenset("cos dot_general integer_pow mul sin square tan".split())
# A loop keeps its history, and a read becomes a padded sum, which XLA copies into each user.
_DEARER_IN_REVERSE = frozenset("dynamic_slice fft gather scan slice while".split())
# JAX differentiates the last two as trees of many levels, which take XLA seconds to compile.
_UNSUITED = frozenset({"custom_vjp_call", "cumlogsumexp", "cumprod"})
_LIBRARY_CALLS = frozenset({"fft", *batch_axes.MATRIX})


def _is_jaxs_own(eqn: Any) -> bool:
    return not (eqn.primitive.name in _UNSUITED or registry.rule_for(eqn.primitive))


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


def _stacks(
    fun: Callable[..., Sequence[Any]],
    primals: Sequence[Any],
    sizes: Sequence[int],
    reverse: bool,
    colours: np.ndarray,
    most: float,
) -> list[Any]:
    """The product for each colour of the arguments' entries, or in reverse of the results'.

    `sizes` are those of the arrays that one product gives.
    """
    results, pullback = jax.vjp(fun, *primals) if reverse else (None, None)
    sources, total = results or primals, int(colours.max()) + 1
    ends = np.cumsum([source.size for source in sources])

    def column(number: Any) -> Any:
        seeds = jnp.split((number == colours).astype(primals[0].dtype), ends[:-1])
        seeds = [seed.reshape(source.shape) for seed, source in zip(seeds, sources)]
        found = pullback(seeds) if pullback else jax.jvp(fun, primals, seeds)[1]
        return list(map(jnp.ravel, found))

    count = max(int(total // most), 1)
    size = -(-total // count)

    def chunk(start: Any) -> list[Any]:
        # XLA would push constant seeds through while it compiles, and slowly.
        return jax.vmap(column)(lax.optimization_barrier(start + jnp.arange(size, dtype=INDEX)))

    def fill(i: Any, wholes: list[Any]) -> list[Any]:
        start = jnp.minimum(i * size, total - size)
        put = lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0)
        return list(map(put, wholes, chunk(start)))

    if count == 1:
        return chunk(0)
    return lax.fori_loop(0, count, fill, [jnp.zeros((total, n), primals[0].dtype) for n in sizes])


def _blocks(stacks: Sequence[Any], sources: Sequence[int], reverse: bool) -> list[Any]:
    """The Jacobian of each result by each argument, from `_stacks` with no colour shared."""
    table = [jnp.split(stack, np.cumsum(sources)[:-1]) for stack in stacks]
    return [x if reverse else x.T for row in (zip(*table) if reverse else table) for x in row]


def _listed(stacks: Sequence[Any], colours: np.ndarray, reverse: bool, pattern: Pattern) -> Any:
    """The entries of a sparse result, from `_stacks`."""
    whole = jnp.hstack(stacks)
    if len(pattern.constant) == math.prod(pattern.shape):
        return (whole if reverse else whole.T).ravel()
    down, across = pattern.constant.T[:: 1 if reverse else -1]
    return whole.ravel()[colours[down] * whole.shape[1] + across]


def _fewest_colours(pattern: Pattern) -> list[int]:
    """For the rows, and for the columns."""
    return [int(np.bincount(own, minlength=1).max()) for own in pattern.constant.T[::-1]]


def _colours(pattern: Pattern, reverse: bool) -> np.ndarray:
    entries = np.ones(len(pattern.constant), bool), tuple(pattern.constant.T)
    table = scipy.sparse.coo_array(entries, pattern.shape)
    return colouring.colours((table.T if reverse else table).tocsr())


def _may_round_apart(steps: Sequence[schedule.Step]) -> bool:
    """Whether a strict value is computed, and not only read."""
    strict = (node for step in steps if isinstance(step, Kernel) for node in step.strict)
    return any(node.op not in LEAVES for node in strict)


def _may_stand_in(function: jaxprs.Closed, request: Request, is_strict: bool) -> bool:
    jaxpr = function.jaxpr
    ends = *(jaxpr.invars[i] for i in request.leaves), *jaxpr.outvars[: request.outputs]
    dtype, *others = {var.aval.dtype for var in ends}
    if others or dtype not in (np.float32, np.float64) or shards.types_in(jaxpr):
        return False
    if is_strict and jaxprs.contains(jaxpr, {"scan"}):
        return False
    return all(map(_is_jaxs_own, jaxprs.all_equations(jaxpr)))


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
    jaxpr, leaves, is_hessian = function.jaxpr, request.leaves, request.kind == "hessian"
    fused = tuning.KERNEL_FLOP_TIME * sum(schedule.flops(s) for s in steps if isinstance(s, Kernel))
    # Kernels lose only where the result is nearly full.
    density = min((len(own.constant) / max(math.prod(own.shape), 1) for own in patterns), default=1)
    to_beat = max(joins, fused * density) + tuning.STEP_TIME * len(steps) * density
    is_free = request.order == request.backend == "auto" and len(request.arguments) == 1
    is_static = not any(own.is_traced for own in patterns)
    if not (is_free and is_static) or to_beat < tuning.LEAST_REPLACED_NS:
        return None
    avals = [var.aval for var in jaxpr.invars]
    widths = [avals[i].size for i in leaves]
    heights = widths if is_hessian else [var.aval.size for var in jaxpr.outvars[: request.outputs]]
    passes = 3 if is_hessian else 1
    each = passes * sum(work.time(eqn, True) for eqn in jaxpr.eqns)
    starts = passes * sum(1 for _ in jaxprs.all_equations(jaxpr)) * tuning.EQUATION_TIME
    rows, columns = sum(heights), sum(widths)
    listed = request.sparse * max(rows, columns)
    each_colour = max(each + listed * tuning.DENSE_ENTRY_TIME, 1)
    # A plan that is nearly all solves and transforms does JAX's own work, and keeps masks besides.
    is_alike = fused < tuning.LEAST_FUSED_SHARE * joins and jaxprs.contains(jaxpr, _LIBRARY_CALLS)
    is_alike = is_alike and not jaxprs.contains(jaxpr, {"scan", "while"})
    margin = tuning.SWEEP_MARGIN ** (-1 if is_alike else 1)
    most_colours = (to_beat / margin - starts) / each_colour
    if request.sparse:
        if not 0 < len(patterns[0].constant) <= most_colours * listed:
            return None
        rows, columns = _fewest_colours(*patterns)
    # Rows need no transposing, so they are the choice wherever reverse mode costs no more.
    is_square = rows == columns and not jaxprs.contains(jaxpr, _DEARER_IN_REVERSE)
    reverse = (rows < columns or is_square) and not is_hessian
    sources, sizes = (heights, widths) if reverse else (widths, heights)
    if not 0 < (count := rows if reverse else columns) <= most_colours:
        return None
    colours = _colours(patterns[0], reverse) if request.sparse else np.arange(count, dtype=INDEX)
    if (count := int(colours.max()) + 1) > most_colours:
        return None
    is_strict = _may_round_apart(steps) and masks.selects(jaxpr)
    most = applications.most_columns(jaxprs.all_equations(jaxpr), passes)
    # A nanosecond writes about one entry.
    held = 2 * min(most, count) * each + 3 * count * listed
    fits = held * avals[leaves[0]].dtype.itemsize <= request.memory_limit
    if not (fits and count * listed < MAX_INDEX and _may_stand_in(function, request, is_strict)):
        return None
    mended = function.mapped(mending.for_jax)
    whole = functools.partial(_strictly, mended) if is_strict else mended

    def run(*args: Any) -> list[Any]:
        fun = differentials.restricted(whole, args, leaves, range(request.outputs))
        slope = jax.grad(lambda *own: fun(*own)[0].sum(), tuple(range(len(leaves))))
        point = [args[i] for i in leaves]
        stacks = _stacks(slope if is_hessian else fun, point, sizes, reverse, colours, most)
        if request.sparse:
            blocks = [_listed(stacks, colours, reverse, *patterns)]
        else:
            blocks = _blocks(stacks, sources, reverse)
        values = list(map(jnp.asarray, whole(*args)))
        return [*(values[i] for i in request.passed), *blocks]

    try:
        traced = jaxprs.pruned(differentials.attempt(run, avals))
    except differentials.NoRule:
        return None
    return None if jaxprs.contains(traced.jaxpr, {"custom_lin"}) else traced
