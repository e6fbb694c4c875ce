"""Follows the eigenvalues of small matrices through code that treats them all alike.

If they meet only in sums and products over all of them, those are functions of the whole matrix,
whose series divide by no gap. Such a program needs no limit.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from simjac._engine.extend import jaxprs
from simjac.linalg._decompose import Spectrum
from simjac.linalg._functions import product_over, sum_over

# None has a kink, at which a cluster would have no derivative. Left out too are those such as
# `tanh`, for which JAX's rules, which the series use, keep fewer digits than the engine's.
_SMOOTH = frozenset(
    "add cbrt convert_element_type copy cos cosh div erf exp exp2 integer_pow log log1p logistic "
    "mul neg pow rsqrt sin sinh sqrt square sub".split()
)
_MOST_OPERATIONS = 100  # in one function, which a series repeats many times
_REDUCTIONS: dict[str, tuple[Any, Any]] = {
    "reduce_sum": (sum_over, jnp.sum),
    "reduce_prod": (product_over, jnp.prod),
}


class NotAlike(Exception):
    """The program may tell one eigenvalue from another."""


class Each(NamedTuple):
    """An array whose entries are each a function of one eigenvalue.

    Attributes:
        source: the matrices, and then their spectrum.
        axes: where the axes of the eigenvalues lie in the array. The last numbers them.
        fun: of an eigenvalue, and of a dict with one entry of each parameter.
        parameters: values that are the same for all the eigenvalues of a matrix, each with where
            its axes lie.
        operations: one object for each that `fun` makes.
    """

    source: Sequence[Any]
    axes: tuple[int, ...]
    fun: Callable[[Array, dict[Any, Array]], Array] = lambda w, entries: w
    parameters: tuple[tuple[Any, tuple[int, ...]], ...] = ()
    operations: frozenset[Any] = frozenset()


def follow(eqn: Any, operands: Sequence[Any]) -> Each:
    """The result of an equation. Each operand is an `Each`, or a value of the program."""
    first = next(x for x in operands if isinstance(x, Each))
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    if name == "broadcast_in_dim":
        places = eqn.params["broadcast_dimensions"]
        if list(places) != sorted(places):
            raise NotAlike
        moved = lambda axes: tuple(places[axis] for axis in axes)
        parameters = tuple((value, moved(axes)) for value, axes in first.parameters)
        as_before = lambda entries: {a: entries[b] for a, b in zip(first.parameters, parameters)}
        same = lambda w, entries: first.fun(w, as_before(entries))
        return first._replace(axes=moved(first.axes), fun=same, parameters=parameters)
    if name not in _SMOOTH or not jnp.issubdtype(result.dtype, jnp.floating):
        raise NotAlike
    parts = [_as_each(x, var.aval.shape, first) for x, var in zip(operands, eqn.invars)]

    def fun(w: Array, entries: dict[Any, Array]) -> Array:
        if fun not in entries:  # or a value that is read twice would double the code
            with jaxprs.as_written(eqn):
                entries[fun] = jaxprs.bind(eqn, *[part.fun(w, entries) for part in parts])[0]
        return entries[fun]

    parameters = tuple(dict.fromkeys(own for part in parts for own in part.parameters))
    operations = frozenset([fun]).union(*(part.operations for part in parts))
    if len(operations) > _MOST_OPERATIONS:
        raise NotAlike
    return first._replace(fun=fun, parameters=parameters, operations=operations)


def _as_each(operand: Any, shape: Sequence[int], like: Each) -> Each:
    if isinstance(operand, Each):
        if operand.source is not like.source or operand.axes != like.axes:
            raise NotAlike
        return operand
    if shape and shape[like.axes[-1]] > 1:
        raise NotAlike
    parameter = operand, tuple(range(len(shape)))
    return like._replace(fun=lambda w, entries: entries[parameter], parameters=(parameter,))


def is_reduction(eqn: Any, each: Each) -> bool:
    return eqn.primitive.name in _REDUCTIONS and each.axes[-1] in eqn.params["axes"]


def reduced(eqn: Any, each: Each, *operands: Array) -> Array:
    """The result of a reduction, from the arrays of the source and then of the parameters."""
    shape, count = eqn.invars[0].aval.shape, len(each.source)
    over_one, over_the_rest = _REDUCTIONS[eqn.primitive.name]
    others = [axis for axis in range(len(shape)) if axis != each.axes[-1]]
    given = count - len(Spectrum._fields)

    def one(*own: Array) -> Array:
        f = lambda w: each.fun(w, dict(zip(each.parameters, own[count:])))
        return over_one(f, own[:given], Spectrum(*own[given:count]))

    # Each array keeps only the axes along which it varies, and is mapped over those.
    fun, arrays, varying = one, [], []
    for x, axes in zip(operands, [each.axes[:-1]] * count + [own for _, own in each.parameters]):
        arrays.append(x.squeeze([i for i in range(len(axes)) if x.shape[i] == 1]))
        varying.append([axis for axis, size in zip(axes, x.shape) if size != 1])
    for axis in reversed(others):
        mapped = tuple(0 if axis in own else None for own in varying)
        fun = jax.vmap(fun, mapped, axis_size=shape[axis])
    rest = [others.index(axis) for axis in eqn.params["axes"] if axis in others]
    return over_the_rest(fun(*arrays), rest).astype(eqn.outvars[0].aval.dtype)
