"""Flattens a user's call, and traces the function on it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import JAXSparse

from simjac._engine.jaxpr import backward, jaxprs, seams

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


def _is_jax(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def signature(leaves: Sequence[Any], traced: Iterable[int]) -> tuple[Any, ...]:
    """Equal for two calls of a jitted function that share a trace with these leaves traced."""
    parts: list[Any] = [(type(leaf), leaf) for leaf in leaves]
    for i in traced:
        parts[i] = _aval(leaves[i])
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

    def _choices(self, tests: Sequence[Callable[[Any], bool]]) -> list[tuple[int, ...]]:
        always = {i for argument in self.differentiated for i in argument.floats}
        always |= {i for i, leaf in enumerate(self.leaves) if _is_abstract(leaf)}
        arrays = [i for i, leaf in enumerate(self.leaves) if is_array(leaf)]
        found = (tuple(i for i in arrays if i in always or test(self.leaves[i])) for test in tests)
        return list(dict.fromkeys(found))

    def as_in_jit(self) -> list[tuple[int, ...]]:
        """Which leaves to trace, most first, since any may be static."""
        return self._choices([
            lambda leaf: True,
            lambda leaf: not isinstance(leaf, int | np.integer | np.bool_),
            lambda leaf: not isinstance(leaf, int | float | complex | np.generic),
            lambda leaf: False,
        ])  # fmt: skip

    def as_in_grad(self) -> list[tuple[int, ...]]:
        """Which leaves to trace so that Python and NumPy do their own arithmetic.

        The last resort is for a NumPy array that is used as only a JAX array can be.
        """
        is_numpy = lambda leaf: isinstance(leaf, np.ndarray)
        tests = [_is_jax, lambda leaf: False, lambda leaf: _is_jax(leaf) or is_numpy(leaf)]
        return self._choices([*tests, lambda leaf: True])


def _is_abstract(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct)


class Traced(NamedTuple):
    """`function` takes the leaves numbered `traced`.

    It returns the leaves of the output, then those of the auxiliary data that are arrays.
    """

    function: jaxprs.Closed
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

    function = jaxprs.closed(jax.make_jaxpr(flat)(*[call.leaves[i] for i in traced]))
    return Traced(seams.mended(backward.mended(function)), traced, call.differentiated, *seen)


def trace(
    f: Callable[..., Any], call: Arguments, choices: Sequence[tuple[int, ...]], has_aux: bool
) -> Traced:
    """With the first of `choices` that `f` allows."""
    errors = {}
    for traced in choices:
        try:
            return _trace(f, call, traced, has_aux)
        except Exception as error:  # whatever `f` raises on a tracer, or on a value that is none
            errors[len(traced)] = error
    # JAX's own transformations trace the fewest.
    first = errors[min(errors)]
    if isinstance(first, AssertionError) and "non-canonical constant" in str(first):
        raise jaxprs.Unplannable(
            "JAX cannot trace a vmap that passes a NumPy array straight to a function with a "
            "custom rule. Convert it with jnp.asarray."
        ) from first
    raise first


def check_outputs(avals: Sequence[Any]) -> None:
    for aval in avals:
        if not jnp.issubdtype(aval.dtype, jnp.inexact):
            raise TypeError(
                f"The function returns {aval.dtype} data, which has no derivative. Return floats, "
                "and pass anything else out with has_aux=True."
            )
