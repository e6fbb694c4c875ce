"""A Jacobian by shared weights in one backward pass, where each row has its own example.

The residuals of a network at many points are such rows. Their cotangents stay apart along the axis
of the points, so one array holds them all. Where the pass would sum over that axis, to reach a
weight, the terms are kept instead, and each is a row. That is `vmap` of a gradient, found from code
that was written for the whole batch.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine import tuning
from simjac._engine.ir.nodes import INDEX
from simjac._engine.jaxpr import batch_axes, jaxprs, parameters, products, walk
from simjac._engine.jaxpr.differentials import NoRule

# Each entry of their results is one entry of an operand.
_MOVES = frozenset({"concatenate", "pad", "reshape", "rev", "slice", "split", "unstack"})
_NO_ROW = INDEX.type(-1)  # of an entry that is zero


class _Part(NamedTuple):
    """A stack of cotangents. `rows` broadcasts to it, and says whose each entry is."""

    stack: Any
    rows: np.ndarray

    @property
    def key(self) -> tuple[Any, ...]:
        return self.rows.shape, self.rows.tobytes()

    @property
    def axes(self) -> list[int]:
        """Of a cotangent, those along which its entries belong to different rows."""
        return [axis for axis, size in enumerate(self.rows.shape[1:]) if size > 1]


class _Cotangent(dict[Any, _Part]):
    """The sum of some parts, by their keys."""

    def add(self, part: _Part) -> None:
        if known := self.get(part.key):
            part = part._replace(stack=known.stack + part.stack)
        if part.stack.size:
            self[part.key] = part


def _compact(rows: np.ndarray) -> np.ndarray:
    for axis in range(1, rows.ndim):
        one = rows.max(axis, keepdims=True, initial=_NO_ROW)
        rows = one if ((rows == one) | (rows == _NO_ROW)).all() else rows
    return rows


def _moved(eqn: Any, parts: Mapping[int, _Part]) -> list[np.ndarray]:
    """The rows of each result."""
    count = len(next(iter(parts.values())).rows)
    if count * max(var.aval.size for var in (*eqn.invars, *eqn.outvars)) > tuning.MAX_MAPPED_SIZE:
        raise NoRule("There are too many entries to follow.")
    given = (parts[i].rows if i in parts else _NO_ROW for i in range(len(eqn.invars)))
    whole = [
        np.broadcast_to(rows, (count, *var.aval.shape)) for rows, var in zip(given, eqn.invars)
    ]
    with jax.ensure_compile_time_eval():
        moved = jax.vmap(functools.partial(jaxprs.bind, eqn))(*whole)
    return [_compact(np.asarray(rows)) for rows in moved]


def _unfolded(rows: np.ndarray, axis: int) -> np.ndarray:
    """With a member of the stack for each place along the axis."""
    turned = np.expand_dims(np.moveaxis(rows, axis + 1, 1), axis + 2)
    return turned.reshape(-1, *turned.shape[2:])


def _separated(part: _Part, axis: int) -> _Part:
    size, shape = part.rows.shape[axis + 1], part.stack.shape[1:]
    is_own = lax.broadcast_in_dim(jnp.eye(size, dtype=bool), (1, size, *shape), (1, axis + 2))
    stack = jnp.where(is_own, part.stack[:, None], 0).reshape(-1, *shape)
    return _Part(stack, _unfolded(part.rows, axis))


def _summed_with(eqn: Any, side: int, axis: int) -> tuple[int, ...] | None:
    """If the equation sums over this axis of an operand, the same axis in each operand."""
    name, params = eqn.primitive.name, eqn.params
    sums = list[tuple[int, ...]]()
    if name == "reduce_sum":
        sums = [(own,) for own in params["axes"]]
    elif name == "dot_general":
        sums = list(zip(*params["dimension_numbers"][0]))
    elif name == "conv_general_dilated":
        is_grouped = max(params["feature_group_count"], params["batch_group_count"]) > 1
        sums = [] if is_grouped else [tuple(own[1] for own in params["dimension_numbers"][:2])]
    return next((own for own in sums if own[side] == axis), None)


def _termwise(fun: Callable[..., Any], axes: tuple[int, ...]) -> Callable[..., Any]:
    """The terms of its sum over these axes of the operands, stacked."""
    return jax.vmap(lambda *slices: fun(*map(jnp.expand_dims, slices, axes)), axes)


class _Pass:
    def __init__(self, rows: int) -> None:
        self._most_members = rows / tuning.LEAST_EXAMPLES

    def run(self, code: jaxprs.Closed, args: Sequence[Any]) -> list[Any]:
        return walk.propagate(code, args, self._equation)

    def _equation(self, eqn: Any, operands: list[Any]) -> list[Any]:
        linear = {i: own for i, own in enumerate(operands) if isinstance(own, _Cotangent)}
        if not linear:
            return jaxprs.bind(eqn, *operands)
        if (body := jaxprs.call_body(eqn)) is not None:
            return self.run(body, operands)
        if jaxprs.holds_code(eqn) and not eqn.primitive.name.startswith("scatter"):
            raise NoRule("The examples are not followed through a loop or a solve.")
        results = [_Cotangent() for _ in eqn.outvars]
        if len(keys := {key: None for own in linear.values() for key in own}) > tuning.MAX_PARTS:
            raise NoRule("Too many rows read each example.")
        for key in keys:
            parts = {i: own[key] for i, own in linear.items() if key in own}
            idle = {i: jnp.zeros_like(eqn.invars[i].aval) for i in linear.keys() - parts.keys()}
            known = [idle.get(i, own) for i, own in enumerate(operands)]
            for result, part in zip(results, self._applied(eqn, known, parts)):
                result.add(part)
        return results

    def _applied(self, eqn: Any, known: list[Any], parts: dict[int, _Part]) -> list[_Part]:
        """The equation on parts with the same rows, where its other operands are `known`."""
        (side, first), is_understood = next(iter(parts.items())), parameters.are_understood(eqn)
        fun: Callable[..., Any] = functools.partial(jaxprs.bind, eqn)

        def each(fun: Callable[..., Any]) -> list[Any]:
            one = lambda given: fun(*[given.get(i, own) for i, own in enumerate(known)])
            return jax.vmap(one)({i: part.stack for i, part in parts.items()})

        given = lambda axis: [axis if i in parts else None for i in range(len(known))]
        kept = {axis: batch_axes.kept_axis(eqn, given(axis)) for axis in first.axes}
        lost = [axis for axis, own in kept.items() if own is None]
        if lost and is_understood and eqn.primitive.name in _MOVES:
            return list(map(_Part, each(fun), _moved(eqn, parts)))
        rows = first.rows
        for axis in lost:
            if not (is_understood and (axes := _summed_with(eqn, side, axis))):
                if len(rows) * rows.shape[axis + 1] > self._most_members:
                    raise NoRule("The rows do not share a backward pass.")
                return self._applied(eqn, known, {i: _separated(p, axis) for i, p in parts.items()})
            fun = _termwise(fun, axes)
        for axis in lost[::-1]:
            rows = _unfolded(rows, axis)
        places = [own for own in kept.values() if own is not None]
        rows = rows.reshape(len(rows), *[n for n in rows.shape[1:] if n > 1])
        results = []
        for y, var in zip(each(fun), eqn.outvars):
            spread = rows.reshape(rows.shape + (1,) * (var.aval.ndim - len(places)))
            spread = np.moveaxis(spread, range(1, rows.ndim), [1 + own for own in places])
            part = _Part(y.reshape(len(rows), *var.aval.shape), spread)
            # Once the examples lie along the stack, there is nothing left to share.
            unshared = part.axes if lost and len(rows) > self._most_members else []
            results.append(functools.reduce(_separated, unshared, part))
        return results


def _assembled(cotangent: Any, like: Any, total: int) -> Any:
    whole = jnp.zeros((total, like.size), like.dtype)
    for part in cotangent.values() if isinstance(cotangent, _Cotangent) else ():
        rows, stack = part.rows.clip(0), part.stack.reshape(len(part.stack), -1)
        if part.axes:
            rows = np.broadcast_to(rows, part.stack.shape).reshape(stack.shape)
            whole = whole.at[rows, np.arange(like.size)[None]].add(stack)
        elif (np.diff(rows := rows.ravel()) == 1).all():
            whole += jnp.pad(stack, ((rows[0], total - 1 - rows[-1]), (0, 0)))
        else:
            whole = whole.at[rows].add(stack)
    return whole


def _has_many_weights(eqn: Any, sources: Sequence[bool]) -> bool:
    """`sources` says which operands come from the arguments through no other layer."""
    if eqn.primitive.name == "conv_general_dilated":
        return sources[1] and eqn.invars[1].aval.size > tuning.MAX_MOVING_FILTER
    if eqn.primitive.name != "dot_general":
        return False
    _, rows, depth, columns = products.sizes(eqn)
    is_wide = lambda width, uses: (
        width * depth >= tuning.WIDE_LAYER and uses >= tuning.LEAST_EXAMPLES
    )
    return sources[0] and is_wide(rows, columns) or sources[1] and is_wide(columns, rows)


def has_weights(function: jaxprs.Closed, leaves: Sequence[int]) -> bool:
    """Whether these operands are the weights of a wide layer. That is known sooner than `rows`."""
    found = False

    def equation(eqn: Any, sources: list[bool]) -> list[bool]:
        nonlocal found
        if any(sources) and (body := jaxprs.call_body(eqn)) is not None:
            return walk.propagate(body, sources, equation, lambda value, aval: False)
        found |= _has_many_weights(eqn, sources)
        is_layer = eqn.primitive.name in ("conv_general_dilated", "dot_general")
        return [any(sources) and not is_layer] * len(eqn.outvars)

    given = [i in leaves for i in range(len(function.jaxpr.invars))]
    walk.propagate(function, given, equation, lambda value, aval: False)
    return found


def rows(fun: Callable[..., Any], primals: Sequence[Any]) -> tuple[list[Any], Any]:
    """The Jacobian of all the results by each argument. Raises `NoRule` if they share no pass.

    `fun` gives the results and other values, which are passed on.
    """
    results, pullback, passed = jax.vjp(fun, *primals, has_aux=True)
    total, seeds = 0, [_Cotangent() for _ in results]
    for seed, y in zip(seeds, results):
        own = np.arange(total, total := total + math.prod(y.shape), dtype=INDEX)
        # XLA would take constant seeds through fixed layers while it compiles, and slowly.
        ones = lax.optimization_barrier(jnp.ones((1, *y.shape), y.dtype))
        seed.add(_Part(ones, own.reshape(1, *y.shape)))
    pulled = _Pass(total).run(jaxprs.closed(jax.make_jaxpr(pullback)(results)), seeds)
    return [_assembled(cotangent, x, total) for cotangent, x in zip(pulled, primals)], passed
