"""JAX's own products with the whole function, for a matrix whose plan would be slower.

They are tried first, and the plan runs if they are not finite. So they may be used only where a
finite result is the plan's: the function must have no rule of the engine's, and what it compares
must be computed only once; see `passes.strict`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine import masks, registry, tuning
from simjac._engine.backends import xla
from simjac._engine.ir.kernel import Kernel
from simjac._engine.ir.nodes import LEAVES
from simjac._engine.jaxpr import differentials, jaxprs, mending, parameters, shards, walk, work
from simjac._engine.limits import MAX_INDEX
from simjac._engine.passes import schedule
from simjac._engine.passes.join import applications
from simjac._engine.request import Pattern, Request

# XLA may copy these into each user, and there round them in another way.
_COPIED = frozenset("cos dot_general integer_pow mul sin square tan".split())
# A loop keeps its history, and a read becomes a padded sum, which XLA copies into each user.
_DEARER_IN_REVERSE = frozenset("dynamic_slice fft gather scan slice while".split())


def _is_jaxs_own(eqn: Any) -> bool:
    return not (eqn.primitive.name == "custom_vjp_call" or registry.rule_for(eqn.primitive))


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


def _blocks(
    fun: Callable[..., Sequence[Any]],
    primals: Sequence[Any],
    sizes: Sequence[int],
    reverse: bool,
    most: float,
) -> list[Any]:
    """The Jacobian of each result by each argument; forwards, its transpose.

    `sizes` are those of the arrays that one product gives.
    """
    results, pullback = jax.vjp(fun, *primals) if reverse else (None, None)
    sources = results or primals
    ends = np.cumsum([source.size for source in sources])

    def column(number: Any) -> Any:
        seeds = jnp.split((number == jnp.arange(ends[-1])).astype(primals[0].dtype), ends[:-1])
        seeds = [seed.reshape(source.shape) for seed, source in zip(seeds, sources)]
        found = pullback(seeds) if pullback else jax.jvp(fun, primals, seeds)[1]
        return list(map(jnp.ravel, found))

    count = max(int(ends[-1] // most), 1)
    size = -(-ends[-1] // count)

    def chunk(start: Any) -> list[Any]:
        # XLA would push constant seeds through while it compiles, and slowly.
        return jax.vmap(column)(lax.optimization_barrier(start + jnp.arange(size)))

    def fill(i: Any, wholes: list[Any]) -> list[Any]:
        start = jnp.minimum(i * size, ends[-1] - size)
        put = lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0)
        return list(map(put, wholes, chunk(start)))

    if count == 1:
        stacks = chunk(0)
    else:
        empty = [jnp.zeros((ends[-1], n), primals[0].dtype) for n in sizes]
        stacks = lax.fori_loop(0, count, fill, empty)
    table = [jnp.split(stack, ends[:-1]) for stack in stacks]
    return [x for row in (zip(*table) if reverse else table) for x in row]


def _listed(blocks: Sequence[Any], leaves: int, reverse: bool, pattern: Pattern) -> Any:
    """The entries of a sparse result, from `_blocks`."""
    table = [blocks[at : at + leaves] for at in range(0, len(blocks), leaves)]
    whole = jnp.block(table if reverse else list(map(list, zip(*table))))
    if len(pattern.constant) == whole.size:
        return (whole if reverse else whole.T).ravel()
    down, across = pattern.constant.T[:: 1 if reverse else -1]
    return whole.ravel()[down * whole.shape[1] + across]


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
    flops = sum(schedule.flops(step) for step in steps if isinstance(step, Kernel))
    to_beat = max(joins, tuning.KERNEL_FLOP_TIME * flops)
    is_free = request.order == request.backend == "auto" and len(request.arguments) == 1
    is_static = not any(own.is_traced for own in patterns)
    if not (is_free and is_static) or to_beat < tuning.LEAST_ELIMINATION_NS:
        return None
    avals = [var.aval for var in jaxpr.invars]
    widths = [avals[i].size for i in leaves]
    heights = widths if is_hessian else [var.aval.size for var in jaxpr.outvars[: request.outputs]]
    rows, columns = sum(heights), sum(widths)
    # Rows need no transposing, so they are the choice wherever reverse mode costs no more.
    is_square = rows == columns and not jaxprs.contains(jaxpr, _DEARER_IN_REVERSE)
    reverse = (rows < columns or is_square) and not is_hessian
    count, passes = rows if reverse else columns, 3 if is_hessian else 1
    each = passes * sum(work.time(eqn, True) for eqn in jaxpr.eqns)
    starts = passes * sum(1 for _ in jaxprs.all_equations(jaxpr)) * tuning.EQUATION_TIME
    listing = request.sparse * rows * columns * tuning.DENSE_ENTRY_TIME
    if (count * each + starts + listing) * tuning.SWEEP_MARGIN > to_beat:
        return None
    is_strict = _may_round_apart(steps) and masks.selects(jaxpr)
    most = applications.most_columns(jaxprs.all_equations(jaxpr), passes)
    # A nanosecond writes about one entry.
    held = 2 * min(most, count) * each + 3 * listing
    fits = held * avals[leaves[0]].dtype.itemsize <= request.memory_limit and listing < MAX_INDEX
    if not (fits and _may_stand_in(function, request, is_strict)):
        return None
    mended = function.mapped(mending.for_jax)
    whole = functools.partial(_strictly, mended) if is_strict else mended

    def run(*args: Any) -> list[Any]:
        fun = differentials.restricted(whole, args, leaves, range(request.outputs))
        slope = jax.grad(lambda *own: fun(*own)[0].sum(), tuple(range(len(leaves))))
        point, sizes = [args[i] for i in leaves], widths if reverse else heights
        blocks = _blocks(slope if is_hessian else fun, point, sizes, reverse, most)
        if request.sparse:
            blocks = [_listed(blocks, len(leaves), reverse, *patterns)]
        elif not reverse:
            blocks = [block.T for block in blocks]
        values = list(map(jnp.asarray, whole(*args)))
        return [*(values[i] for i in request.passed), *blocks]

    try:
        traced = jaxprs.pruned(differentials.attempt(run, avals))
    except differentials.NoRule:
        return None
    return None if jaxprs.contains(traced.jaxpr, {"custom_lin"}) else traced
