"""Stacks of JAX's products with a whole function, and the matrix that they make."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax

from simjac._engine.ir.nodes import INDEX
from simjac._engine.passes.sweep import colouring
from simjac._engine.request import Pattern

_CACHE_LINE = 8  # in entries


def by_colours(
    fun: Callable[..., tuple[Sequence[Any], Any]],
    primals: Sequence[Any],
    sizes: Sequence[int],
    reverse: bool,
    colours: np.ndarray,
    most: float,
    will_turn: bool,
) -> tuple[list[Any], Any]:
    """The product for each colour of the arguments' entries, or in reverse of the results'.

    `fun` gives the results and other values, which are passed on, from the same run.
    `sizes` are those of the arrays that one product gives. If the caller `will_turn` the stacks,
    each chunk is turned while it is in the cache, and XLA cancels the two transposes of the whole.
    """
    results, pullback, passed = jax.vjp(fun, *primals, has_aux=True) if reverse else [None] * 3
    sources, total = results or primals, int(colours.max()) + 1
    ends = np.cumsum([source.size for source in sources])

    def column(number: Any) -> Any:
        seeds = jnp.split((number == colours).astype(primals[0].dtype), ends[:-1])
        seeds = [seed.reshape(source.shape) for seed, source in zip(seeds, sources)]
        if pullback:
            return list(map(jnp.ravel, pullback(seeds))), passed
        _, found, own = jax.jvp(fun, primals, seeds, has_aux=True)
        return list(map(jnp.ravel, found)), own

    count = math.ceil(total / most)
    size = -(-total // count)

    def chunk(start: Any) -> Any:
        # XLA would push constant seeds through while it compiles, and slowly.
        numbers = lax.optimization_barrier(start + jnp.arange(size, dtype=INDEX))
        return jax.vmap(column, out_axes=(0, None))(numbers)

    axis = int(will_turn and size >= _CACHE_LINE)
    turned = lambda stack: stack.T if axis else stack

    def fill(i: Any, state: Any) -> Any:
        start = jnp.minimum(i * size, total - size)
        put = lambda whole, part: lax.dynamic_update_slice_in_dim(whole, turned(part), start, axis)
        parts, own = chunk(start)
        return list(map(put, state[0], parts)), own

    if count == 1:
        return chunk(0)
    empty = [turned(jnp.zeros((total, n), primals[0].dtype)) for n in sizes]
    blank = jax.tree.map(jnp.zeros_like, passed if reverse else fun(*primals)[1])
    stacks, passed = lax.fori_loop(0, count, fill, (empty, blank))
    return list(map(turned, stacks)), passed


def blocks(stacks: Sequence[Any], sources: Sequence[int], reverse: bool) -> list[Any]:
    """The Jacobian of each result by each argument, from `by_colours` with no colour shared."""
    table = [jnp.split(stack, np.cumsum(sources)[:-1]) for stack in stacks]
    return [x if reverse else x.T for row in (zip(*table) if reverse else table) for x in row]


def are_turned(colours: np.ndarray, reverse: bool, pattern: Pattern | None) -> bool:
    """Whether the result takes much of the stacks, and across the way that they lie."""
    is_crowded = not pattern or 4 * len(pattern.constant) > pattern.shape[0] * (colours.max() + 1)
    return bool(is_crowded and not reverse)


def listed(stacks: Sequence[Any], colours: np.ndarray, reverse: bool, pattern: Pattern) -> Any:
    """The entries of a sparse result, from `by_colours`."""
    whole = jnp.hstack(stacks)
    if len(pattern.constant) == math.prod(pattern.shape):
        return (whole if reverse else whole.T).ravel()
    down, across = pattern.constant.T[:: 1 if reverse else -1]
    if are_turned(colours, reverse, pattern):
        return whole.T.ravel()[across * len(whole) + colours[down]]
    return whole.ravel()[colours[down] * whole.shape[1] + across]


def fewest_colours(pattern: Pattern) -> list[int]:
    """For the rows, and for the columns."""
    return [int(np.bincount(own, minlength=1).max()) for own in pattern.constant.T[::-1]]


def coloured(pattern: Pattern, reverse: bool) -> np.ndarray:
    entries = np.ones(len(pattern.constant), bool), tuple(pattern.constant.T)
    table = scipy.sparse.coo_array(entries, pattern.shape)
    return colouring.colours((table.T if reverse else table).tocsr())
