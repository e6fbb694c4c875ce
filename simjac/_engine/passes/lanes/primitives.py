"""The primitives that are scalarised directly. A handler returns None where it does not apply."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine import tuning
from simjac._engine.ir import nodes
from simjac._engine.ir.nodes import INDEX, Buffer, Node
from simjac._engine.jaxpr import products, rewrites
from simjac._engine.passes.lanes import indexing, layers, movement, opaque, structure, values
from simjac._engine.passes.lanes.grid import Grid, move, rearranged
from simjac._engine.passes.lanes.scalariser import Scalariser

Results = Sequence[Grid] | None
Handler = Callable[[Scalariser, Any, Sequence[Any]], Results]


def _grid(s: Scalariser, value: Any) -> Grid:
    return values.parts(s, value)[0]


def _grids(s: Scalariser, args: Sequence[Any]) -> list[Grid]:
    return [_grid(s, arg) for arg in args]


def _out_dtype(eqn: Any) -> np.dtype:
    dtype = values.lane_dtype(eqn.outvars[0].aval.dtype)
    assert dtype is not None
    return dtype


def _operation(op: str) -> Handler:
    def handler(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
        grids = _grids(s, args)
        if op in nodes.PREDICATES or op in nodes.LOGIC:
            plain = grids[0].dtype != bool or op in nodes.LOGIC or op in ("eq", "ne")
            return [s.apply(op, *grids)] if plain else None
        if grids[0].dtype == bool:
            return None
        return [s.apply(op, *[s.convert(grid, _out_dtype(eqn)) for grid in grids])]

    return handler


def _whole_power(s: Scalariser, base: Node, exponent: int) -> Node:
    if exponent in (0, 1):
        return base if exponent else s.nodes.const(1, base.dtype)
    return s.nodes.apply("integer_pow", base, data=exponent)


def _integer_pow(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
    return [s.elementwise(lambda x: _whole_power(s, x, int(eqn.params["y"])), _grids(s, args))]


def _pow(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
    def power(base: Node, exponent: Node) -> Node:
        if exponent.op == "const" and abs(exponent.data) <= tuning.MAX_WHOLE_POWER:
            if exponent.data == int(exponent.data):
                return _whole_power(s, base, int(exponent.data))
        return s.with_copy(s.nodes.apply("pow", base, exponent))

    return [s.elementwise(power, [s.convert(g, _out_dtype(eqn)) for g in _grids(s, args)])]


def _round(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
    even = eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return [s.apply("round_even" if even else "round_away", *_grids(s, args))]


def _select(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
    which, on_false, on_true = _grids(s, args)
    return [s.apply("select", which, on_true, on_false)]


def _convert(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
    grid, dtype = _grid(s, args[0]), eqn.outvars[0].aval.dtype
    rounds_to_half = jnp.issubdtype(dtype, jnp.floating) and dtype != _out_dtype(eqn)
    if rounds_to_half and not any(node.linear for node in s.distinct(grid)):
        return None
    return [s.convert(grid, _out_dtype(eqn))]


def _move(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
    fun = movement.MOVES[eqn.primitive.name]
    return move(lambda *arrays: fun(eqn.params, *arrays), _grids(s, args))


def _sum(s: Scalariser, grid: Grid, axes: Sequence[int]) -> Grid:
    if s.can_unroll([grid], axes):
        return s.reduce("add", lambda node: node, [grid], axes)
    kept = [1 if axis in axes else n for axis, n in enumerate(grid.shape)]
    terms = s.terms(grid, np.arange(math.prod(kept), dtype=INDEX).reshape(kept))
    total = s.program.add_sum(math.prod(kept), grid.dtype, terms)
    return s.of_buffer(total, [n for axis, n in enumerate(grid.shape) if axis not in axes])


def _reduce_sum(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
    return [_sum(s, _grid(s, args[0]), eqn.params["axes"])]


def _short_reduction(op: str) -> Handler:
    def handler(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
        grids, axes = _grids(s, args), eqn.params["axes"]
        if grids[0].dtype == bool and op not in nodes.LOGIC:
            return None
        return [s.reduce(op, lambda n: n, grids, axes)] if s.can_unroll(grids, axes) else None

    return handler


def _has_sparse_derivative(s: Scalariser, args: Sequence[Any], terms: int, length: int) -> bool:
    """Of a product of two arrays that both move, which as a call would count as dense."""
    moves = all(any(node.active for node in values.nodes_of(s, arg)) for arg in args)
    if not (s.budget.spreads and moves and terms <= tuning.MAX_SPREAD_PRODUCT):
        return False
    read, inputs = structure.fan_in(s, _grids(s, args))
    return length * read <= tuning.MAX_FAN_IN * inputs


def is_small_product(s: Scalariser, eqn: Any) -> bool:
    """Whether its shape alone says to write a `dot_general` out."""
    _, rows, length, columns = products.sizes(eqn)
    narrowest = min(rows, columns)
    small = rows * columns * length <= tuning.SHORT**3 and narrowest == 1
    short = length <= 4 or (length <= tuning.SHORT and length * narrowest <= s.budget.product)
    return max(rows, columns) <= tuning.MAX_MOMENTS or small or short


def _dot_general(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
    if layers.is_best_whole(s, eqn, args):
        return None
    contracted, batch = eqn.params["dimension_numbers"]
    shapes, out = [var.aval.shape for var in eqn.invars], eqn.outvars[0].aval
    free = [
        [axis for axis in range(len(shape)) if axis not in (*contracted[i], *batch[i])]
        for i, shape in enumerate(shapes)
    ]
    _, rows, length, columns = products.sizes(eqn)
    depth, narrowest = [shapes[0][axis] for axis in contracted[0]], min(rows, columns)
    plain = is_small_product(s, eqn) or layers.is_weighted_sum(s, eqn, args)
    tall = (
        narrowest <= tuning.SHORT < length <= s.budget.hidden
        and out.size >= tuning.MANY_ROWS * narrowest
    )
    is_spread = not plain and _has_sparse_derivative(s, args, out.size * length, length)
    if out.dtype == bool or not (plain or is_spread or tall and len(depth) == 1):
        return None
    full, summed = (*out.shape, *depth), list(range(out.ndim, out.ndim + len(depth)))
    grids, start = [], len(batch[0])
    for i, grid in enumerate(_grids(s, args)):
        place = dict(zip(batch[i], range(start))) | dict(zip(contracted[i], summed))
        place |= dict(zip(free[i], range(start, out.ndim)))
        start += len(free[i])
        dims = [place[axis] for axis in range(len(shapes[i]))]
        spread = lambda a, dims=dims: movement.broadcast_in_dim(a, full, dims)
        grids.append(rearranged(s.convert(grid, _out_dtype(eqn)), spread))
    if s.can_unroll(grids, summed, length if tall and not plain else tuning.SHORT):
        if (
            plain
            or length <= tuning.SHORT
            or not any(s.reads_along(grid, summed[0]) for grid in grids)
        ):
            return [s.reduce("add", s.times, grids, summed)]
    return [_sum(s, s.apply("mul", *grids), summed)] if plain or is_spread else None


def _indices(s: Scalariser, value: Any, aval: Any) -> indexing.Indices:
    if not isinstance(value, Buffer):
        return value
    top = min(np.iinfo(aval.dtype).max, np.iinfo(INDEX).max)
    narrowed = s.program.compute(lambda i: jnp.minimum(i, top), [value], value.size, INDEX)
    return s.of_buffer(narrowed, aval.shape)


def _gather(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
    operand, out = _grid(s, args[0]), eqn.outvars[0].aval
    if not operand.size:
        return None
    indices = _indices(s, args[1], eqn.invars[1].aval)
    at = indexing.windows(eqn.params["dimension_numbers"], operand.shape, indices, out.shape)
    fill = indexing.fill_value(eqn.params, out.dtype)
    return [indexing.gather(s, operand, at, None if fill is None else _real(fill, operand.dtype))]


def _real(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.asarray(array.real).astype(dtype)


def _starts(s: Scalariser, eqn: Any, args: Sequence[Any], first: int) -> list[indexing.Indices]:
    return [_indices(s, arg, var.aval) for arg, var in zip(args[first:], eqn.invars[first:])]


def _dynamic_slice(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
    operand = _grid(s, args[0])
    at = indexing.one_window(operand.shape, _starts(s, eqn, args, 1), eqn.params["slice_sizes"])
    return [indexing.gather(s, operand, at, None)]


def _overwritten(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Grid:
    """A write at traced indices: the primitive itself, run on positions, says which update wins."""
    operand, updates = _grid(s, args[0]), _grid(s, args[2])
    numbered = [np.zeros((), INDEX), args[1], np.zeros((), INDEX)]

    def winners(_: Any, indices: Any, __: Any) -> list[Any]:
        numbers = jnp.arange(updates.size, dtype=INDEX).reshape(updates.shape)
        dims, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
        return [lax.scatter(jnp.full(operand.shape, -1, INDEX), indices, numbers, dims, mode=mode)]

    aval = jax.ShapeDtypeStruct(operand.shape, INDEX)
    (source,) = opaque.call(s, eqn, numbered, fun=winners, results=[aval])
    return indexing.overwrite(s, operand, updates, _grid(s, source))


def _dynamic_update_slice(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
    operand, updates = _grids(s, args[:2])
    if not updates.size:
        return [operand]
    at = indexing.one_window(operand.shape, _starts(s, eqn, args, 2), updates.shape)
    if at.is_static:
        return [indexing.scatter_constant(operand, updates, at, clip=True)]
    return [indexing.overwrite_apart(s, operand, updates, at, clip=True)]


def _scatter(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
    name, params = eqn.primitive.name, eqn.params
    operand, updates = _grid(s, args[0]), _grid(s, args[2])
    if not updates.size:
        return [operand]
    indices = _indices(s, args[1], eqn.invars[1].aval)
    at = indexing.windows(params["dimension_numbers"], operand.shape, indices, updates.shape)
    clip = params["mode"] == lax.GatherScatterMode.CLIP
    if name == "scatter":
        if at.is_static:
            return [indexing.scatter_constant(operand, updates, at, clip)]
        batch = params["dimension_numbers"].scatter_indices_batching_dims
        if all(n == 1 or axis in batch for axis, n in enumerate(eqn.invars[1].aval.shape[:-1])):
            return [indexing.overwrite_apart(s, operand, updates, at, clip)]
        return [_overwritten(s, eqn, args)]
    if operand.dtype == bool:
        return None
    updates = s.apply("neg", updates) if name == "scatter-sub" else updates
    return [indexing.scatter_add(s, operand, updates, at, clip)]


def _identity(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
    return _grids(s, args)


def _named(s: Scalariser, eqn: Any, args: Sequence[Any]) -> Results:
    grid, is_stored = _grid(s, args[0]), eqn.params["name"] == rewrites.STORED
    return [s.of_buffer(s.materialise(grid), grid.shape) if is_stored else grid]


# Those that act on the real and imaginary parts of a complex array separately.
REAL_LINEAR: dict[str, Handler] = {
    **dict.fromkeys(movement.MOVES, _move),
    **dict.fromkeys(("copy", "device_put", "optimization_barrier"), _identity),
    "name": _named,
    **dict.fromkeys(("scatter", "scatter-add", "scatter-sub"), _scatter),
    **{op: _operation(op) for op in ("neg", "add", "sub")},
    "add_any": _operation("add"),
    "stop_gradient": lambda s, eqn, args: [s.apply("stop", *_grids(s, args))],
    "select_n": _select,
    "reduce_sum": _reduce_sum,
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
_OPERATIONS = nodes.PREDICATES | nodes.LOGIC | nodes.ARITHMETIC | nodes.FLOAT_FUNCTIONS
HANDLERS: dict[str, Handler] = {
    **{op: _operation(op) for op in _OPERATIONS - {"is_masked", "round_even", "round_away"}},
    **REAL_LINEAR,
    **{f"reduce_{op}": _short_reduction(op) for op in ("max", "min", "and", "or")},
    **dict.fromkeys(("fma", "fmuladd"), _operation("fma")),
    "reduce_prod": _short_reduction("mul"),
    "integer_pow": _integer_pow,
    "pow": _pow,
    "round": _round,
    "convert_element_type": _convert,
    "dot_general": _dot_general,
}
# Those whose later operands are indices, which may have any integer type.
INDEXED = frozenset(
    "gather scatter scatter-add scatter-sub dynamic_slice dynamic_update_slice".split()
)
