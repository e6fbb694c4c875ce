"""JAX's own products with the whole function, for a dense matrix whose plan would gain nothing.

They are tried first, and the plan runs if they are not finite. So they may be used only where a
finite result is the plan's: the function must have no selection, and no rule of the engine's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._engine import masks, registry, tuning
from simjac._engine.jaxpr import differentials, jaxprs, mending, shards
from simjac._engine.passes.join import applications
from simjac._engine.passes.lanes import opaque
from simjac._engine.request import Request


def _is_jaxs_own(eqn: Any) -> bool:
    return not (eqn.primitive.name == "custom_vjp_call" or registry.rule_for(eqn.primitive))


def _blocks(
    fun: Callable[..., Sequence[Any]], primals: Sequence[Any], reverse: bool, most: float
) -> list[Any]:
    """The Jacobian of each result by each argument."""
    results, pullback = jax.vjp(fun, *primals) if reverse else (None, None)
    sources = results or primals
    ends = np.cumsum([source.size for source in sources])

    def column(number: Any) -> Any:
        seeds = jnp.split((number[0] == jnp.arange(ends[-1])).astype(primals[0].dtype), ends[:-1])
        seeds = [seed.reshape(source.shape) for seed, source in zip(seeds, sources)]
        found = pullback(seeds) if pullback else jax.jvp(fun, primals, seeds)[1]
        return list(map(jnp.ravel, found))

    # XLA would push constant seeds through while it compiles, and slowly.
    numbers = jax.lax.optimization_barrier(jnp.arange(ends[-1])[:, None])
    stacks = applications.by_chunks(lambda own: jax.vmap(column)(*own), [numbers], most)
    table = [jnp.split(stack, ends[:-1]) for stack in stacks]
    return [x if reverse else x.T for row in (zip(*table) if reverse else table) for x in row]


def products(
    function: jaxprs.Closed, request: Request, wanted: Sequence[Any], to_beat: float
) -> jaxprs.Closed | None:
    """The results of the plan, which have the types `wanted`, if JAX's take less nanoseconds."""
    jaxpr, leaves, is_hessian = function.jaxpr, request.leaves, request.kind == "hessian"
    is_free = request.order == request.backend == "auto" and len(request.arguments) == 1
    if request.sparse or not is_free or to_beat < tuning.LEAST_ELIMINATION_NS:
        return None
    avals = [var.aval for var in jaxpr.invars]
    ends = [avals[i] for i in leaves], [var.aval for var in jaxpr.outvars[: request.outputs]]
    columns, rows = (sum(aval.size for aval in own) for own in ends)
    reverse = rows < columns and not is_hessian
    count, passes = rows if reverse else columns, 3 if is_hessian else 1
    time = passes * count * sum(opaque.work(eqn, True) for eqn in jaxpr.eqns)
    if time * tuning.SWEEP_MARGIN > to_beat or shards.types_in(jaxpr) or masks.selects(jaxpr):
        return None
    dtype, *others = {aval.dtype for own in ends for aval in own}
    equations = list(jaxprs.all_equations(jaxpr))
    if others or dtype not in (np.float32, np.float64):
        return None
    if not all(map(_is_jaxs_own, equations)):
        return None
    whole = function.mapped(mending.for_jax)
    sizes = [getattr(var.aval, "size", 0) for eqn in equations for var in eqn.outvars]
    most = max(tuning.PLAIN_CHUNK_BYTES / (dtype.itemsize * max(sizes)), tuning.CHUNK_COLUMNS[0])
    for eqn in equations:
        most = min(most, applications.most_columns(eqn, passes * opaque.work(eqn)))
    if 2 * min(most, count) * dtype.itemsize * time / count > request.memory_limit:
        return None

    def run(*args: Any) -> list[Any]:
        fun = differentials.restricted(whole, args, leaves, range(request.outputs))
        slope = jax.grad(lambda *own: fun(*own)[0].sum(), tuple(range(len(leaves))))
        blocks = _blocks(slope if is_hessian else fun, [args[i] for i in leaves], reverse, most)
        values = whole(*args)
        results = [*(values[i] for i in request.passed), *blocks]
        return [
            jnp.asarray(y, a.dtype).reshape(a.shape) for y, a in zip(results, wanted, strict=True)
        ]

    try:
        traced = jaxprs.pruned(differentials.attempt(run, avals))
    except differentials.NoRule:
        return None
    return None if jaxprs.contains(traced.jaxpr, {"custom_lin"}) else traced
