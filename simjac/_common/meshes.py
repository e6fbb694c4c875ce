"""Arrays that are split over an explicit mesh, whose types record along which axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax


def is_split(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and any(aval.sharding.spec)


def split(x: Any, like: Any, spec: Sequence[Any]) -> Any:
    """On the mesh of the type `like`, if that is split."""
    if not is_split(like):
        return x
    return jax.sharding.reshard(x, jax.NamedSharding(like.sharding.mesh, jax.P(*spec)))


def replicated(x: Any) -> Any:
    return split(x, jax.typeof(x), ())


def split_alike(tree: Any, ndim: int) -> Any:
    """With the first `ndim` axes of all its arrays split as those of one are, as `vmap` needs."""
    types = (jax.typeof(x) for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    like = next((aval for aval in types if any(aval.sharding.spec[:ndim])), None)
    if like is None:
        return tree
    spec = lambda x: [*like.sharding.spec[:ndim], *jax.typeof(x).sharding.spec[ndim:]]
    return jax.tree.map(lambda x: split(x, like, spec(x)), tree)


def with_mesh(result: Any, operands: Sequence[Any]) -> Any:
    """The type of a result that names no mesh, as whole on that of the operands."""
    arrays = (aval for aval in operands if isinstance(aval, jax.core.ShapedArray))
    mesh = next((aval.sharding.mesh for aval in arrays if not aval.sharding.mesh.empty), None)
    if mesh is None or not result.sharding.mesh.empty:
        return result
    return result.update(sharding=jax.NamedSharding(mesh, jax.P(*[None] * result.ndim)))


def on_whole_batches(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A batching rule, from one that takes whole operands."""

    def batch(args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        like, dim = next((jax.typeof(arg), dim) for arg, dim in zip(args, dims) if dim is not None)
        results, places = rule(list(map(replicated, args)), dims, **params)
        one = lambda x, place: split(x, like, [*[None] * place, like.sharding.spec[dim]])
        if not isinstance(results, list | tuple):
            return one(results, places), places
        return [x if at is None else one(x, at) for x, at in zip(results, places)], places

    return batch
