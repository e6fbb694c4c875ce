"""A function of pytrees, seen as a function from real arrays to real arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Arrays = list[jax.Array]

# What tracing raises for a function that needs concrete values.
UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


@dataclass(frozen=True)
class Problem:
    f: Callable[[Arrays], Arrays]
    point: Arrays
    inputs: list[str]
    outputs: list[str]


def _is_inexact(leaf: Any) -> bool:
    if isinstance(leaf, float | complex):
        return True
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _real(leaf: Any) -> jax.Array:
    leaf = jnp.asarray(leaf)
    return jnp.stack([leaf.real, leaf.imag], axis=-1) if jnp.iscomplexobj(leaf) else leaf


def _varying(tree: Any, root: str) -> dict[int, tuple[str, Any]]:
    """The floating leaves that are not empty, by position, with their names."""
    return {
        i: (root + jax.tree_util.keystr(path), leaf)
        for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(tree))
        if _is_inexact(leaf) and jnp.size(leaf)
    }


def as_problem(f: Callable[..., Any], args: Sequence[Any]) -> Problem:
    leaves, structure = jax.tree.flatten(tuple(args))
    inputs = _varying(tuple(args), "args")
    if not inputs:
        raise TypeError(
            "check_grads found no floating-point argument, and holds integers fixed. Write 1.0 "
            "for 1, or use x.astype(float)."
        )
    leaves = [jnp.asarray(leaf) if i in inputs else leaf for i, leaf in enumerate(leaves)]
    outputs = _varying(f(*jax.tree.unflatten(structure, leaves)), "result")
    if not outputs:
        raise TypeError("check_grads needs f to return floating-point values, but found none.")

    def on_arrays(arrays: Arrays) -> Arrays:
        filled = list(leaves)
        for i, a in zip(inputs, arrays):
            filled[i] = jax.lax.complex(a[..., 0], a[..., 1]) if jnp.iscomplexobj(leaves[i]) else a
        results = jax.tree.leaves(f(*jax.tree.unflatten(structure, filled)))
        return [_real(results[i]) for i in outputs]

    point = [_real(leaf) for _, leaf in inputs.values()]
    return Problem(on_arrays, point, *([name for name, _ in d.values()] for d in (inputs, outputs)))


def flat(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.asarray(a, np.float64).ravel() for a in arrays])


def compiled(f: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """f under jit, or as it is if it needs concrete values."""
    fast = jax.jit(f)
    try:
        fast.trace(*example)
    except UNTRACEABLE:
        return f
    return fast
