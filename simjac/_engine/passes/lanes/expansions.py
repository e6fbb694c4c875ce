"""A large solve or log-determinant as a series in the few entries of its matrix that move.

JAX's rules take each column of a derivative through a whole matrix. Here A = A₀ + D, where A₀ is a
copy that this plan takes for a constant, so the calls see only vectors, and D is sparse. The series
has the orders that the plan reads. An outer derivative sees A₀ move, and D stay zero.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.nodes import INDEX, Buffer
from simjac._engine.ir.program import Call
from simjac._engine.jaxpr import determinants, jaxprs, parameters, shards
from simjac._engine.passes.lanes import structure, values
from simjac._engine.passes.lanes.scalariser import Scalariser
from simjac._engine.passes.lanes.values import Value

Product = Callable[[Any, Any], Any]  # of a solve's matrix with its solution

_MOVES = frozenset("broadcast_in_dim jit reduce_sum reshape squeeze transpose".split())
_PAIR_BYTES = 128  # with room to spare, for each pair of moving entries of a determinant


class Expansion(NamedTuple):
    function: jaxprs.Closed
    operands: list[Value]


@jax.custom_jvp
def _valued(value: Any, series: Any) -> Any:
    """The value, with the derivatives of a series that may be NaN where that is infinite."""
    return value


_valued.defjvp(lambda primals, tangents: (_valued(*primals), tangents[1]))


def _fixed(s: Scalariser, value: Value, aval: Any) -> Value:
    if not any(node.active for node in values.nodes_of(s, value)):
        return value
    copy = lambda own: s.program.compute(lambda x: x, [own], own.size, own.dtype)
    return values.of_buffers(s, list(map(copy, values.to_buffers(s, value))), aval)


def _change(moved: Any, fixed: Any) -> Any:
    """An infinite entry pins its unknown, whatever is added to it."""
    return jnp.where(jnp.isinf(fixed), 0, moved - fixed)


def _few_moving(s: Scalariser, matrix: Value, aval: Any) -> np.ndarray | None:
    if values.is_constant(matrix) or aval.size < tuning.LEAST_EXPANDED:
        return None
    moves = structure.moving(s, matrix)
    return moves if moves is not None and 0 < moves.mean() <= tuning.MAX_DENSITY else None


def _direct_product(eqn: Any, args: Sequence[Value]) -> Product | None:
    """Of a solve with one right-hand side and no iteration, whose first operand is the matrix."""
    parts, counts = eqn.params["jaxprs"], eqn.params["const_lengths"]
    if (counts.matvec, counts.vecmat, len(eqn.outvars)) != (1, 1, 1) or args[0] is not args[1]:
        return None
    product = jaxprs.closed(parts.matvec)
    names = [own.primitive.name for own in jaxprs.all_equations(product.jaxpr)]
    iterates = jaxprs.contains(jaxprs.closed(parts.solve).jaxpr, {"while", "scan"})
    is_plain = [name for name in names if name not in _MOVES] == ["dot_general"] and not iterates
    return (lambda a, x: product(a, x)[0]) if is_plain else None


def _triangular_product(eqn: Any, args: Sequence[Value]) -> Product:
    params = eqn.params
    is_read = np.tri(eqn.invars[0].aval.shape[-1], k=-params["unit_diagonal"], dtype=bool)

    def product(a: Any, x: Any) -> Any:
        a = jnp.where(np.broadcast_to(is_read if params["lower"] else is_read.T, a.shape), a, 0)
        a = a.mT if params["transpose_a"] else a
        a = a.conj() if params["conjugate_a"] else a
        return jnp.matmul(*(a, x)[:: 1 if params["left_side"] else -1], precision="highest")

    return product


_PRODUCTS = {"custom_linear_solve": _direct_product, "triangular_solve": _triangular_product}


def _of_solve(s: Scalariser, eqn: Any, args: Sequence[Value], order: int) -> Expansion | None:
    avals = [var.aval for var in eqn.invars]
    # With a small matrix or many right-hand sides, a column costs about as much as the matrix.
    is_wide = avals[-1].size * tuning.MAX_UNKNOWNS >= avals[0].size
    if is_wide or s.budget.columns < tuning.EXPANDED_COLUMNS:
        return None
    product = _PRODUCTS[eqn.primitive.name](eqn, args)
    if not product or (moves := _few_moving(s, args[0], avals[0])) is None:
        return None

    def series(a: Any, b: Any, *fixed: Any) -> list[Any]:
        solve = lambda b: jaxprs.as_function(eqn)(*fixed[:-1], b)[0]
        change = jnp.where(moves, _change(a, fixed[0]), 0)
        x = value = solve(fixed[-1])
        for _ in range(order):
            x = _valued(value, solve(b - product(change, x)))
        return [x]

    matrix = values.of_buffers(s, values.to_buffers(s, args[0]), avals[0])
    operands = [matrix, args[-1], *(_fixed(s, *own) for own in zip(args, avals))]
    return Expansion(jaxprs.trace(series, [avals[0], avals[-1], *avals]), operands)


def _is_log_determinant(eqn: Any) -> bool:
    return (found := determinants.recognised(eqn)) is not None and found[0] == "slogdet"


def _of_log_determinant(s: Scalariser, eqn: Any, matrix: Value) -> Expansion | None:
    """To second order, it changes by tr(A₀⁻¹D) − tr(A₀⁻¹D A₀⁻¹D) / 2."""
    aval = eqn.invars[0].aval
    if aval.ndim != 2 or values.is_complex(aval) or (moves := _few_moving(s, matrix, aval)) is None:
        return None
    rows, columns = (own.astype(INDEX) for own in np.nonzero(moves))
    pairs, by_rules = len(rows) ** 2, s.budget.columns * len(moves) ** 3
    if pairs * tuning.EXPANDED_PAIR > by_rules or pairs * _PAIR_BYTES > s.program.memory_limit:
        return None

    def coefficients(flat: Any) -> list[Any]:
        """Each entry gets a unit, or the squares of the inverse might leave the range of floats."""
        inverse = jnp.linalg.inv(flat.reshape(aval.shape))
        sizes = (abs(jax.lax.stop_gradient(inverse)).max(axis) for axis in (1, 0))
        left, right = (jnp.sqrt(jnp.where(own > 0, own, 1)) for own in sizes)
        crossed = (inverse / left[:, None] / right[None])[columns][:, rows]
        return [left[columns] * right[rows], crossed.diagonal(), (crossed * crossed.T).ravel()]

    def series(a: Any, fixed: Any, units: Any, first: Any, second: Any) -> list[Any]:
        sign, value = jaxprs.as_function(eqn)(fixed)
        change = units * _change(a[rows, columns], fixed[rows, columns])
        slope = first - jnp.dot(second, change, precision="highest") / 2
        return [sign, _valued(value, value + jnp.sum(slope * change))]

    shapes = rows.shape, rows.shape, rows.shape * 2
    avals = [aval, *(jax.ShapeDtypeStruct(shape, aval.dtype) for shape in shapes)]
    stored, found = (
        values.to_buffers(s, matrix),
        [Buffer(own.size, aval.dtype) for own in avals[1:]],
    )
    s.program.add_call(Call(coefficients, stored, found))
    a, *parts = (values.of_buffers(s, [own], kind) for own, kind in zip(stored + found, avals))
    return Expansion(jaxprs.trace(series, [aval, *avals]), [a, _fixed(s, a, aval), *parts])


def of(s: Scalariser, eqn: Any, args: Sequence[Value], order: int) -> Expansion | None:
    """None where JAX's rules are as good. `order` derivatives will be taken."""
    is_solve = eqn.primitive.name in _PRODUCTS
    if not s.budget.columns or not (is_solve or order > 1 and _is_log_determinant(eqn)):
        return None
    if eqn.effects or shards.types_of(eqn) or is_solve and not parameters.are_understood(eqn):
        return None
    return _of_solve(s, eqn, args, order) if is_solve else _of_log_determinant(s, eqn, *args)
