"""What the primitives of this package share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from simjac._engine.extend import whole_batches
from simjac._operands import batch_first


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

    batch = lambda args, dims, **params: primitive.bind(*batch_first(args, dims), **params)
    batching.primitive_batchers[primitive] = whole_batches(batch)
    return primitive


def freeze(primitive: Primitive) -> None:
    """Gives its results zero tangents."""

    def jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
        results = primitive.bind(*primals, **params)
        return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]

    ad.primitive_jvps[primitive] = jvp
