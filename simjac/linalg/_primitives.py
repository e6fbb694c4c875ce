"""What the primitives of this package share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def batch_first(args: Sequence[Array], dims: Sequence[int | None]) -> list[Array]:
    """Gives every operand the mapped axis, as its first."""
    size = next(x.shape[d] for x, d in zip(args, dims) if d is not None)
    return [
        jnp.broadcast_to(x, (size, *jnp.shape(x))) if d is None else jnp.moveaxis(x, d, 0)
        for x, d in zip(args, dims)
    ]


def if_any(needed: Array, slow: Callable[[], Any], otherwise: Any, fused: bool) -> Any:
    """`slow()`, which must equal `otherwise` unless some of `needed` is true.

    Code that the engine fuses into one kernel cannot look at the whole batch, and skips nothing.
    """
    return slow() if fused else jax.lax.cond(jnp.any(needed), slow, lambda: otherwise)


def define(name: str, evaluate: Callable[..., Any], abstract: Callable[..., Any]) -> Primitive:
    """A primitive with several results, whose operands all have the same leading batch axes."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(abstract)
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=True))

    def batch(args: Any, dims: Any, **params: Any) -> tuple[Any, list[int]]:
        results = primitive.bind(*batch_first(args, dims), **params)
        return results, [0] * len(results)

    batching.primitive_batchers[primitive] = batch
    return primitive
