"""Flattens a user's call, and traces the function on it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import JAXSparse

from simjac._engine.trace import jaxprs, numbers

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


def may_change(leaf: Any) -> bool:
    """Whether it is, or holds, an object that is equal to itself whatever its attributes are."""
    if is_array(leaf) or isinstance(leaf, type | ModuleType | jax.custom_jvp | jax.custom_vjp):
        return False
    if inspect.ismethod(leaf):
        return may_change(leaf.__self__)
    if isinstance(leaf, functools.partial):
        parts = [leaf.func, leaf.args, leaf.keywords]
    elif type(leaf).__hash__ is object.__hash__:
        return not inspect.isroutine(leaf)
    elif dataclasses.is_dataclass(leaf):
        parts = [getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)]
    else:
        return False
    return any(map(may_change, jax.tree.leaves(parts)))


def _aval(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)


def signature(leaves: Sequence[Any], traced: Iterable[int]) -> tuple[Any, ...]:
    """Equal for two calls with one tree that can share a trace in which these leaves are traced."""
    parts: list[tuple[Any, Any]] = [(type(leaf), leaf) for leaf in leaves]
    for i in traced:
        aval = _aval(leaves[i])
        parts[i] = aval.shape, (aval.dtype, aval.weak_type, numbers.is_extreme(leaves[i]))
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


def _changes_meaning(found: Traced, leaves: Sequence[Any]) -> bool:
    """Whether tracing Python's numbers may have given another function than JAX differentiates."""
    jaxpr = found.function.jaxpr
    given = dict(zip(jaxpr.invars[len(found.captured) :], (leaves[i] for i in found.traced)))
    counts = [var for var, leaf in given.items() if isinstance(leaf, int | np.integer)]
    extreme = [var for var, leaf in given.items() if numbers.is_extreme(leaf)]
    # A traced trip count turns `fori_loop` into a `while`, which has no reverse mode.
    if counts and jaxprs.contains(jaxpr, {"while"}):
        return True
    return numbers.may_overflow(jaxpr, counts, jnp.integer) or numbers.may_overflow(
        jaxpr, extreme, jnp.floating
    )


def trace(f: Callable[..., Any], call: Arguments, has_aux: bool) -> Traced:
    """Traces as many leaves as `f` allows, so that one plan serves as many calls as it can."""
    *earlier, last = call.choices()
    for traced in earlier:
        try:
            found = _trace(f, call, traced, has_aux)
        except Exception:  # whatever `f` raises on a tracer; a real fault recurs below
            continue
        if not _changes_meaning(found, call.leaves):
            return found
    return _trace(f, call, last, has_aux)


def check_outputs(avals: Sequence[Any]) -> None:
    for aval in avals:
        if not jnp.issubdtype(aval.dtype, jnp.inexact):
            raise TypeError(
                f"The function returns {aval.dtype} data, which has no derivative. Return floats, "
                "and pass anything else out with has_aux=True."
            )
