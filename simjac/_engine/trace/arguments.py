"""Flattens a user's call, and traces the function on it."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import JAXSparse
from jax.extend.core import Literal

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


def may_change(leaf: Any) -> bool:
    """Whether it is an object with attributes, which is equal to itself whatever they hold."""
    is_code = inspect.isroutine(leaf) or isinstance(leaf, type | functools.partial | ModuleType)
    return not is_array(leaf) and type(leaf).__hash__ is object.__hash__ and not is_code


def _aval(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)


def _is_extreme(leaf: Any) -> bool:
    """Whether it is a Python float whose cube float32 cannot hold, as many are in SI units."""
    return (
        type(leaf) is float
        and (0 < abs(leaf) < 1e-12 or abs(leaf) > 1e12)
        and _aval(leaf).dtype == np.float32
    )


def signature(leaves: Sequence[Any], traced: Iterable[int]) -> tuple[Any, ...]:
    """Equal for two calls with one tree that can share a trace in which these leaves are traced."""
    parts: list[tuple[Any, Any]] = [(type(leaf), leaf) for leaf in leaves]
    for i in traced:
        aval = _aval(leaves[i])
        parts[i] = aval.shape, (aval.dtype, aval.weak_type, _is_extreme(leaves[i]))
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


def _may_overflow(eqn: Any, kind: Any) -> bool:
    """Whether it multiplies Python's numbers, which JAX types weakly and gives a narrower range."""
    name = eqn.primitive.name
    if name not in ("mul", "div", "pow", "integer_pow", "square", "shift_left"):
        return False
    result = eqn.outvars[0].aval
    is_mild = name == "mul" and any(
        isinstance(var, Literal) and 2**-10 < abs(var.val) < 2**10 for var in eqn.invars
    )
    is_quotient = name == "div" and kind is jnp.integer
    return result.weak_type and jnp.issubdtype(result.dtype, kind) and not (is_mild or is_quotient)


def _changes_meaning(function: jaxprs.Closed, leaves: Sequence[Any]) -> bool:
    """Whether tracing these leaves may have given another function than JAX would differentiate."""
    has_count = any(isinstance(leaf, int | np.integer) for leaf in leaves)
    has_extreme = any(map(_is_extreme, leaves))
    return (has_count or has_extreme) and any(
        # A traced trip count turns `fori_loop` into a `while`, which has no reverse mode.
        (has_count and (eqn.primitive.name == "while" or _may_overflow(eqn, jnp.integer)))
        or (has_extreme and _may_overflow(eqn, jnp.floating))
        for eqn in jaxprs.all_equations(function.jaxpr)
    )


def trace(f: Callable[..., Any], call: Arguments, has_aux: bool) -> Traced:
    """Traces as many leaves as `f` allows, so that one plan serves as many calls as it can."""
    *earlier, last = call.choices()
    for traced in earlier:
        try:
            found = _trace(f, call, traced, has_aux)
        except Exception:  # whatever `f` raises on a tracer; a real fault recurs below
            continue
        if not _changes_meaning(found.function, [call.leaves[i] for i in traced]):
            return found
    return _trace(f, call, last, has_aux)


def check_outputs(avals: Sequence[Any]) -> None:
    for aval in avals:
        if not jnp.issubdtype(aval.dtype, jnp.inexact):
            raise TypeError(
                f"The function returns {aval.dtype} data, which has no derivative. Return floats, "
                "and pass anything else out with has_aux=True."
            )
