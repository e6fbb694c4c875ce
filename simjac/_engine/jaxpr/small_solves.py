"""Solves and factorisations with a few unknowns, restated as arithmetic across their batch.

They then fuse with the code around them, where LAPACK would be called for each matrix.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine import tuning
from simjac._engine.jaxpr import batch_axes, jaxprs
from simjac._engine.jaxpr.rewrites import Rewrite

# Each row holds its coefficients, and then any right-hand side.
Rows = list[list[Any]]


def _pays(eqn: Any, unknowns: int) -> bool:
    out = eqn.outvars[0].aval
    many = out.size >= tuning.MIN_SOLVED_BATCH * unknowns**2
    return many and unknowns <= tuning.MAX_UNKNOWNS and out.dtype in (np.float32, np.float64)


def _entries(x: jax.Array, axis: int) -> list[jax.Array]:
    return [lax.index_in_dim(x, i, axis) for i in range(x.shape[axis])]


def _rows(matrix: jax.Array) -> Rows:
    return [_entries(row, matrix.ndim - 1) for row in _entries(matrix, matrix.ndim - 2)]


def _matrix(rows: Rows) -> jax.Array:
    return jnp.concatenate([jnp.concatenate(row, -1) for row in rows], -2)


def _pivot(rows: Rows, k: int) -> jax.Array:
    """Swaps into row k the first row from there on that is largest in column k, and names it."""
    chosen, largest = jnp.full(rows[k][k].shape, k, np.int32), abs(rows[k][k])
    for i in range(k + 1, len(rows)):
        larger = abs(rows[i][k]) > largest
        chosen, largest = jnp.where(larger, i, chosen), jnp.where(larger, abs(rows[i][k]), largest)
    old = rows[k]
    for i in range(k + 1, len(rows)):
        rows[k] = [lax.select(chosen == i, *pair) for pair in zip(rows[i], rows[k])]
        rows[i] = [lax.select(chosen == i, *pair) for pair in zip(old, rows[i])]
    return chosen


def _eliminate(rows: Rows, k: int, divisor: jax.Array, stop: int) -> None:
    """Clears column k below the diagonal, up to column `stop`, and leaves the multipliers there."""
    for row in rows[k + 1 :]:
        row[k] = row[k] / divisor
        for j in range(k + 1, stop):
            row[j] = row[j] - row[k] * rows[k][j]


def _substituted(rows: Rows, *, lower: bool, unit_diagonal: bool = False) -> list[jax.Array]:
    found: dict[int, jax.Array] = {}
    for i in range(len(rows))[:: 1 if lower else -1]:
        rest = rows[i][-1]
        for j, known in found.items():
            rest = rest - rows[i][j] * known
        found[i] = rest if unit_diagonal else rest / rows[i][i]
    return [found[i] for i in range(len(rows))]


def _triangular_solve(eqn: Any) -> Rewrite:
    params, matrix = eqn.params, eqn.invars[0].aval
    axis = matrix.ndim - (2 if params["left_side"] else 1)
    transposed = params["transpose_a"] == params["left_side"]

    def solve(a: jax.Array, b: jax.Array) -> jax.Array:
        rows = [[*row, r] for row, r in zip(_rows(a.mT if transposed else a), _entries(b, axis))]
        lower, unit = params["lower"] != transposed, params["unit_diagonal"]
        return lax.concatenate(_substituted(rows, lower=lower, unit_diagonal=unit), axis)

    return solve if _pays(eqn, matrix.shape[-1]) else None


def _linear_solve(eqn: Any) -> Rewrite:
    """The solve inside `jnp.linalg.solve` and `inv`. Any other may differ from the exact one.

    Its factors carry no derivative, so the matrix is read from its product, and factored again.
    """
    parts, lengths = eqn.params["jaxprs"], eqn.params["const_lengths"]
    solver = [e.params.get("name") for e in jaxprs.closed(parts.solve).jaxpr.eqns]
    if solver != ["_lu_solve"] or len(eqn.outvars) != 1:
        return None
    product, out = jaxprs.closed(parts.matvec), eqn.outvars[0].aval
    coupled = batch_axes.mixed_axes(product.jaxpr)
    if len(coupled) != 1 or not _pays(eqn, out.shape[coupled[0]]):
        return None
    axis = coupled[0]
    place = np.arange(out.shape[axis]).reshape([-1 if d == axis else 1 for d in range(out.ndim)])

    def solve(*args: Any) -> jax.Array:
        units = [jnp.broadcast_to((place == j).astype(out.dtype), out.shape) for j in place.flat]
        columns = [product(*args[: lengths.matvec], unit)[0] for unit in units]
        rows = [list(row) for row in zip(*(_entries(c, axis) for c in (*columns, args[-1])))]
        for k in range(len(rows)):
            _pivot(rows, k)
            _eliminate(rows, k, rows[k][k], len(rows) + 1)
        return lax.concatenate(_substituted(rows, lower=False), axis)

    return solve


def _lu(eqn: Any) -> Rewrite:
    matrix = eqn.invars[0].aval

    def factor(a: jax.Array) -> list[jax.Array]:
        rows, pivots = _rows(a), []
        for i, row in enumerate(rows):
            row.append(jnp.full(row[0].shape, i, np.int32))
        for k in range(len(rows)):
            pivots.append(_pivot(rows, k))
            # A column of zeros is left as it is. The root marks that it has no derivative.
            pivot = rows[k][k]
            _eliminate(rows, k, jnp.where(pivot == 0, 1 + jnp.sqrt(abs(pivot)), pivot), len(rows))
        order = [row.pop() for row in rows]
        return [_matrix(rows), _matrix([pivots])[..., 0, :], _matrix([order])[..., 0, :]]

    return factor if _pays(eqn, matrix.shape[-1]) and matrix.shape[-2] == matrix.shape[-1] else None


def _cholesky(eqn: Any) -> Rewrite:
    def factor(a: jax.Array) -> jax.Array:
        rows, positive = _rows(a), jnp.array(True)
        for i, row in enumerate(rows):
            for j in range(i + 1):
                for k in range(j):
                    row[j] = row[j] - row[k] * rows[j][k]
                if j < i:
                    row[j] = row[j] / rows[j][j]
            positive, row[i] = positive & (row[i] > 0), jnp.sqrt(row[i])
        return _matrix(rows) * jnp.where(positive, 1, np.nan).astype(a.dtype)

    return factor if _pays(eqn, eqn.invars[0].aval.shape[-1]) else None


REWRITES: dict[str, Callable[[Any], Rewrite]] = {
    "cholesky": _cholesky,
    "custom_linear_solve": _linear_solve,
    "lu": _lu,
    "triangular_solve": _triangular_solve,
}
