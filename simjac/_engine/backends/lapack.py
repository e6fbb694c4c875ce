"""Keeps batched LAPACK calls from deadlocking XLA's thread pool.

jaxlib 0.10.2 hands a large batch to the pool and waits for it on a thread of that pool. If every
thread does so at once, none is left to work. A Jacobian or Hessian has many independent calls, so
there each batch is cut into pieces that jaxlib runs on the calling thread. 0.12.1 does not
deadlock, and 0.11 is taken to be at risk.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from simjac._engine.jaxpr import batch_axes, jaxprs

_MAX_UNSHARED_COST = 200_000  # jaxlib's estimate of operations, from which it shares a batch
_MAX_COST_FACTOR = 100  # of n³, in that estimate


def is_at_risk(jaxpr: Any) -> bool:
    return jax.__version_info__ < (0, 12) and jaxprs.contains(jaxpr, batch_axes.MATRIX)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _piece_size(eqn: Any) -> int | None:
    """None for an equation that jaxlib would not share."""
    if eqn.primitive.name not in batch_axes.MATRIX:
        return None
    *batch, rows, columns = eqn.invars[0].aval.shape
    area = max(math.prod(var.aval.shape[len(batch) :]) for var in eqn.invars)
    size = max(1, _MAX_UNSHARED_COST // max(1, _MAX_COST_FACTOR * area * max(rows, columns)))
    return size if math.prod(batch) > size else None


def _in_pieces(eqn: Any) -> Any:
    size = _piece_size(eqn)
    if size is None:
        has_any = any(map(_piece_size, jaxprs.nested_equations(eqn)))
        return jaxprs.map_inner(eqn, _in_pieces) if has_any else eqn
    batch, fun = eqn.invars[0].aval.shape[:-2], jaxprs.as_function(eqn)

    def mapped(*args: jax.Array) -> list[jax.Array]:
        flat = [arg.reshape(math.prod(batch), *arg.shape[len(batch) :]) for arg in args]
        results = lax.map(lambda own: fun(*own), flat, batch_size=size)
        return [result.reshape(*batch, *result.shape[1:]) for result in results]

    return jaxprs.replaced(eqn, mapped)


def run_safely(fun: Callable[..., list[Any]], *args: Any) -> list[Any]:
    traced = jaxprs.closed(jax.make_jaxpr(fun)(*args))
    shared = sum(bool(_piece_size(eqn)) for eqn in jaxprs.all_equations(traced.jaxpr))
    return (traced.mapped(_in_pieces) if shared >= _usable_cores() > 1 else traced)(*args)
