"""Small operations on the operands of a function, for the engine and the domain modules alike."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp


def replaced(items: Iterable[Any], places: Iterable[int], new: Iterable[Any]) -> list[Any]:
    changes = dict(zip(places, new))
    return [changes.get(i, item) for i, item in enumerate(items)]


def known(x: Any) -> Any:
    """The value of x, which `grad` and `jvp` keep, or None under `jit` and `vmap`."""
    return x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x


def folding(*operands: Any) -> AbstractContextManager[Any]:
    """Arithmetic on constants gives constants inside it, even under `jit`.

    Not if an operand varies under `shard_map`, since JAX cannot cast a constant for it then.
    """
    tracers = (x for x in jax.tree.leaves(operands) if isinstance(x, jax.core.Tracer))
    varies = any(jax.typeof(x).manual_axis_type.varying for x in tracers)
    return nullcontext() if varies else jax.ensure_compile_time_eval()


def steep(x: jax.Array) -> jax.Array:
    """A zero, with a huge slope in place of an infinite one, which would spoil a zero tangent."""
    return x * float(jnp.finfo(x.dtype).tiny) ** -0.25


def over_batch(fun: Callable[..., Any], ndim: int) -> Callable[..., Any]:
    for _ in range(ndim):
        fun = jax.vmap(fun)
    return fun


def batch_first(args: Sequence[jax.Array], dims: Sequence[int | None]) -> list[jax.Array]:
    """Gives every operand the mapped axis, as its first."""
    size = next(x.shape[d] for x, d in zip(args, dims) if d is not None)
    return [
        jnp.broadcast_to(x, (size, *jnp.shape(x))) if d is None else jnp.moveaxis(x, d, 0)
        for x, d in zip(args, dims)
    ]
