"""What the primitives of this package share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from simjac._common.operands import batch_first
from simjac._common.primitives import batch_first_rule, define


def if_any(needed: Array, slow: Callable[[], Any], otherwise: Any, fused: bool) -> Any:
    """`slow()`, which must equal `otherwise` unless some of `needed` is true.

    Code that the engine fuses into one kernel cannot look at the whole batch, and skips nothing.
    """
    return slow() if fused else jax.lax.cond(jnp.any(needed), slow, lambda: otherwise)


def define_on_batches(
    name: str, evaluate: Callable[..., Any], abstract: Callable[..., Any], **rules: Any
) -> Any:
    """A primitive whose operands all have the same leading batch axes."""
    batch = lambda args, dims, **params: primitive.bind(*batch_first(args, dims), **params)
    primitive: Any = define(name, evaluate, abstract, batch=batch_first_rule(batch), **rules)
    return primitive
