"""JAX's own products with the whole function, for a dense matrix whose plan would gain nothing.

They are tried first, and the plan runs if they are not finite. So they may be used only where a
finite result is the plan's: the function must have no rule of the engine's, and no selection by a
value that XLA might round in two ways.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine import masks, registry, tuning
from simjac._engine.ir.kernel import Kernel
from simjac._engine.ir.nodes import LEAVES
from simjac._engine.jaxpr import differentials, jaxprs, mending, shards, work
from simjac._engine.passes import schedule
from simjac._engine.passes.join import applications
from simjac._engine.request import Request


class Products(NamedTuple):
    """`code` gives the passed values, then each block as a matrix."""

    code: jaxprs.Closed
    are_transposed: bool


def _is_jaxs_own(eqn: Any) -> bool:
    return not (eqn.primitive.name == "custom_vjp_call" or registry.rule_for(eqn.primitive))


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


def _may_round_apart(steps: Sequence[schedule.Step]) -> bool:
    """Whether a strict value is computed, and not only read."""
    strict = (node for step in steps if isinstance(step, Kernel) for node in step.strict)
    return any(node.op not in LEAVES for node in strict)


def products(
    function: jaxprs.Closed, request: Request, steps: Sequence[schedule.Step], joins: float
) -> Products | None:
    """None unless quicker than a plan with these steps, whose own products take `joins` ns."""
    jaxpr, leaves, is_hessian = function.jaxpr, request.leaves, request.kind == "hessian"
    flops = sum(schedule.flops(step) for step in steps if isinstance(step, Kernel))
    to_beat = max(joins, tuning.KERNEL_FLOP_TIME * flops)
    is_free = request.order == request.backend == "auto" and len(request.arguments) == 1
    if request.sparse or not is_free or to_beat < tuning.LEAST_ELIMINATION_NS:
        return None
    avals = [var.aval for var in jaxpr.invars]
    ends = [avals[i] for i in leaves], [var.aval for var in jaxpr.outvars[: request.outputs]]
    columns, rows = (sum(aval.size for aval in own) for own in ends)
    # Rows need no transposing, but a loop would keep its history for them.
    is_square = rows == columns and not jaxprs.contains(jaxpr, {"scan", "while"})
    reverse = (rows < columns or is_square) and not is_hessian
    count, passes = rows if reverse else columns, 3 if is_hessian else 1
    time = passes * count * sum(work.time(eqn, True) for eqn in jaxpr.eqns)
    if time * tuning.SWEEP_MARGIN > to_beat or shards.types_in(jaxpr):
        return None
    if _may_round_apart(steps) and masks.selects(jaxpr):
        return None
    dtype, *others = {aval.dtype for own in ends for aval in own}
    equations = list(jaxprs.all_equations(jaxpr))
    if others or dtype not in (np.float32, np.float64):
        return None
    if not all(map(_is_jaxs_own, equations)):
        return None
    whole = function.mapped(mending.for_jax)
    most = applications.most_columns(equations, passes)
    if 2 * min(most, count) * dtype.itemsize * time / count > request.memory_limit:
        return None

    # XLA fuses the transpose of a single chunk into what makes it.
    is_turned = not reverse and count >= 2 * most

    def run(*args: Any) -> list[Any]:
        fun = differentials.restricted(whole, args, leaves, range(request.outputs))
        slope = jax.grad(lambda *own: fun(*own)[0].sum(), tuple(range(len(leaves))))
        point, sizes = (
            [args[i] for i in leaves],
            [a.size for a in ends[not (reverse or is_hessian)]],
        )
        blocks = _blocks(slope if is_hessian else fun, point, sizes, reverse, most)
        blocks = blocks if reverse or is_turned else [block.T for block in blocks]
        values = whole(*args)
        return [*(values[i] for i in request.passed), *blocks]

    try:
        traced = jaxprs.pruned(differentials.attempt(run, avals))
    except differentials.NoRule:
        return None
    return None if jaxprs.contains(traced.jaxpr, {"custom_lin"}) else Products(traced, is_turned)
