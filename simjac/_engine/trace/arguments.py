"""Flattens a user's call, and traces the function on it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import JAXSparse

from simjac._engine.trace import jaxprs

NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | bool | int | float | complex)


def _aval(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)


def signature(leaves: Sequence[Any], traced: Iterable[int]) -> tuple[Any, ...]:
    """Equal for two calls with one tree that can share a trace in which these leaves are traced."""
    parts: list[tuple[Any, Any]] = [(type(leaf), leaf) for leaf in leaves]
    for i in traced:
        aval = _aval(leaves[i])
        parts[i] = aval.shape, (aval.dtype, aval.weak_type)
    return tuple(parts)


class Argument(NamedTuple):
    """One of argnums. `span` numbers its leaves, and `floats` those that are differentiated."""

    tree: Any
    span: range
    floats: list[int]


class Arguments:
    """A call, whose `(args, kwargs)` flatten to `leaves` and `tree`."""

    def __init__(
        self, args: Sequence[Any], leaves: list[Any], tree: Any, argnums: Sequence[int]
    ) -> None:
        if any(not -len(args) <= i < len(args) for i in argnums):
            raise TypeError(
                f"argnums={tuple(argnums)} does not fit a call with {len(args)} positional "
                "argument(s). Pass the differentiated arguments by position."
            )
        positions = [i % len(args) for i in argnums]
        if len(set(positions)) < len(argnums):
            raise ValueError(f"argnums={tuple(argnums)} names an argument twice; name each once.")
        self.leaves, self.tree = leaves, tree
        self.differentiated = [self._argument(i, args[i]) for i in positions]

    def _argument(self, argnum: int, arg: Any) -> Argument:
        """The indices of a sparse matrix are its pattern, and are not differentiated."""
        trees = self.tree.children()[0].children()
        start = sum(tree.num_leaves for tree in trees[:argnum])
        span = range(start, start + trees[argnum].num_leaves)
        found, numbers = [], iter(span)
        for part in jax.tree.leaves(arg, is_leaf=lambda x: isinstance(x, JAXSparse)):
            first, *_ = (next(numbers) for _ in jax.tree.leaves(part))
            leaf = self.leaves[first]
            if not is_array(leaf) or not jaxprs.is_inexact(_aval(leaf)):
                kind = _aval(leaf).dtype if is_array(leaf) else type(leaf).__name__
                raise TypeError(
                    f"Argument {argnum} holds {kind} data, but only floating-point arrays can be "
                    "differentiated. Convert it with jnp.asarray(x, float), or leave it out of "
                    "argnums."
                )
            found.append(first)
        return Argument(trees[argnum], span, found)

    def choices(self) -> list[tuple[int, ...]]:
        """Which leaves to trace, most first. JAX's own transformations trace only the last."""
        own = {i for argument in self.differentiated for i in argument.floats}
        arrays = [i for i, leaf in enumerate(self.leaves) if is_array(leaf)]
        keep: list[Callable[[Any], bool]] = [
            lambda leaf: True,
            lambda leaf: not isinstance(leaf, int | np.integer | np.bool_),
            lambda leaf: not isinstance(leaf, int | float | complex | np.generic),
            lambda leaf: isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct),
        ]
        found = (tuple(i for i in arrays if i in own or test(self.leaves[i])) for test in keep)
        return list(dict.fromkeys(found))


class Traced(NamedTuple):
    """`function` takes the `captured` tracers of outer transformations, then the `traced` leaves.

    It returns the leaves of the output, then those of the auxiliary data that are arrays.
    """

    function: jaxprs.Closed
    captured: list[Any]
    traced: tuple[int, ...]
    differentiated: list[Argument]
    output_tree: Any
    aux_tree: Any
    aux_constants: dict[int, Any]


def _trace(
    f: Callable[..., Any], call: Arguments, traced: tuple[int, ...], has_aux: bool
) -> Traced:
    seen: list[Any] = []

    def flat(*given: Any) -> list[Any]:
        leaves = dict(enumerate(call.leaves)) | dict(zip(traced, given))
        args, kwargs = call.tree.unflatten(leaves.values())
        output, aux = f(*args, **kwargs), None
        if has_aux:
            if not isinstance(output, tuple | list) or len(output) != 2:
                raise TypeError(
                    "With has_aux=True the function must return a pair (output, aux), but it "
                    f"returned {type(output).__name__}."
                )
            output, aux = output
        (outputs, output_tree), (extras, aux_tree) = jax.tree.flatten(output), jax.tree.flatten(aux)
        constants = {i: extra for i, extra in enumerate(extras) if not isinstance(extra, jax.Array)}
        seen[:] = output_tree, aux_tree, constants
        return outputs + [extra for i, extra in enumerate(extras) if i not in constants]

    function = jaxprs.trace(flat, [_aval(call.leaves[i]) for i in traced])
    function, captured = jaxprs.with_tracers_as_operands(function)
    # A NumPy array that the function closes over may be changed in place later.
    consts = [np.array(c) if isinstance(c, np.ndarray) else c for c in function.consts]
    closed = jaxprs.Closed(function.jaxpr, consts)
    return Traced(closed, captured, traced, call.differentiated, *seen)


def trace(f: Callable[..., Any], call: Arguments, has_aux: bool) -> Traced:
    """Traces as many leaves as `f` allows, so that one plan serves as many calls as it can."""
    *earlier, last = call.choices()
    for traced in earlier:
        try:
            found = _trace(f, call, traced, has_aux)
        except Exception:  # whatever `f` raises on a tracer; a real fault recurs below
            continue
        # A traced trip count turns `fori_loop` into a `while`, which has no reverse mode.
        has_count = any(isinstance(call.leaves[i], int | np.integer) for i in traced)
        if not (has_count and jaxprs.contains(found.function.jaxpr, {"while"})):
            return found
    return _trace(f, call, last, has_aux)


def check_outputs(avals: Sequence[Any]) -> None:
    for aval in avals:
        if not jnp.issubdtype(aval.dtype, jnp.inexact):
            raise TypeError(
                f"The function returns {aval.dtype} data, which has no derivative. Return floats, "
                "and pass anything else out with has_aux=True."
            )
