"""Code that keeps masks, with its hasty form, as one operation for a further derivative to plan."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from simjac._common.primitives import define
from simjac._engine.jaxpr import differentials, jaxprs


def bind(careful: Callable[..., Any], hasty: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
    traced = lambda fun: jax.make_jaxpr(lambda *own: list(fun(*own)))(*args)
    return twofold_p.bind(*args, careful=traced(careful), hasty=traced(hasty))


def on_trees(careful: Callable[..., Any], hasty: Callable[..., Any], *args: Any) -> list[Any]:
    leaves, tree = jax.tree.flatten(args)
    on_leaves = lambda fun: lambda *own: fun(*jax.tree.unflatten(tree, own))
    return bind(on_leaves(careful), on_leaves(hasty), leaves)


def _evaluate(*args: Any, careful: Any, hasty: Any) -> list[Any]:
    return jaxprs.closed(careful).typed(*args)


def _batch(args: Any, dims: Any, *, careful: Any, hasty: Any) -> tuple[Any, Any]:
    mapped = lambda code: jax.vmap(jaxprs.closed(code).typed, tuple(dims))
    results = bind(mapped(careful), mapped(hasty), args)
    return results, [0] * len(results)


twofold_p = define(
    "simjac_twofold",
    _evaluate,
    lambda *avals, careful, hasty: careful.out_avals,
    jvp=lambda *given, careful, hasty: differentials.jvp(jaxprs.closed(careful).typed, *given),
    batch=_batch,
)
