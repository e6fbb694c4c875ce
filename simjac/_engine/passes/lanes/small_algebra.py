"""Batches of small factorisations, solves and determinants, written out with a lane for each.

They then fuse with the code around them, where LAPACK would be called for each matrix. A handler
returns None where it does not apply.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._engine import tuning
from simjac._engine.jaxpr import batch_axes, determinants, jaxprs
from simjac._engine.passes.lanes import opaque, values
from simjac._engine.passes.lanes.factors import Factoriser
from simjac._engine.passes.lanes.grid import Grid, broadcast, rearranged
from simjac._engine.passes.lanes.scalariser import Scalariser
from simjac._engine.passes.lanes.values import Value

Results = Sequence[Value] | None
# Plans JAX code on the operands of the equation.
Inline = Callable[[Callable[..., Any]], Sequence[Value]]


def _is_real(eqn: Any) -> bool:
    return eqn.outvars[0].aval.dtype in (np.float32, np.float64)


def _pays(s: Scalariser, eqn: Any, size: int, entries: int) -> bool:
    """Whether matrices of this size, with this many entries in all, repay compiling."""
    is_many = entries >= s.budget.solved_batch * size**2
    return is_many and size <= tuning.MAX_UNKNOWNS and _is_real(eqn)


def _moved(grid: Grid, source: Any, destination: Any) -> Grid:
    return rearranged(grid, lambda array: np.moveaxis(array, source, destination))


def _each(
    s: Scalariser, fun: Callable[..., Any], matrices: Grid, vectors: Grid | None = None
) -> list[Grid]:
    """`fun` of a factoriser and arrays of nodes. The axes of a matrix or a vector come last."""
    *batch, size, _ = matrices.shape
    if size > tuning.MAX_NARROW_UNKNOWNS:
        s.widen()
    grids = [matrices] if vectors is None else [matrices, vectors]
    along = lambda grid: np.maximum(grid.serials.shape, grid.lanes.shape)[: len(batch)]
    extent = np.max(list(map(along, grids)), axis=0).tolist()
    # Right-hand sides that share a matrix share its factors too, if they lie in one lane.
    shared = [axis for axis, n in enumerate(along(matrices)) if n < extent[axis]]
    differing = [axis for grid in grids for axis in grid.unrolled_axes if axis < len(batch)]
    apart: list[int] = []
    for axis in dict.fromkeys([*shared[::-1], *differing]):
        copies = math.prod(extent[own] for own in (*apart, axis))
        work = copies * size ** (2 if axis in shared else 3)
        if extent[axis] <= tuning.SHORT and work <= tuning.SHORT * tuning.MAX_UNKNOWNS**2:
            apart.append(axis)
    apart.sort()

    def whole(core: Sequence[int]) -> tuple[list[int], list[int]]:
        return [*extent, *core], [*apart, *range(len(batch), len(batch) + len(core))]

    cores = [grid.shape[len(batch) :] for grid in grids]
    operands = [np.array(s.align(g, *whole(c))).reshape(-1, *c) for g, c in zip(grids, cores)]
    factoriser = Factoriser(s.nodes, matrices.dtype)
    results = map(np.array, zip(*(fun(factoriser, *own) for own in zip(*operands))))
    return [s.grid([*batch, *r.shape[1:]], *whole(r.shape[1:]), list(r.flat)) for r in results]


def _grid(s: Scalariser, value: Value) -> Grid:
    return values.parts(s, value)[0]


def _triangular_solve(s: Scalariser, eqn: Any, args: Sequence[Value], inline: Inline) -> Results:
    params, out = eqn.params, eqn.outvars[0].aval
    size = eqn.invars[0].aval.shape[-1]
    if not _pays(s, eqn, size, out.size * size):
        return None
    axis, transposed = (
        -2 if params["left_side"] else -1,
        params["transpose_a"] == params["left_side"],
    )
    a, b = _grid(s, args[0]), _moved(_grid(s, args[1]), axis, -1)
    a = rearranged(a, lambda x: (x.swapaxes(-1, -2) if transposed else x)[..., None, :, :])
    flags = params["lower"] != transposed, params["unit_diagonal"]
    solve = lambda factoriser, *own: [factoriser.substituted(*own, *flags)]
    return [_moved(_each(s, solve, broadcast(a, (*b.shape, size)), b)[0], -1, axis)]


def _linear_solve(s: Scalariser, eqn: Any, args: Sequence[Value], inline: Inline) -> Results:
    """The solve inside `jnp.linalg.solve` and `inv`. Any other may differ from the exact one.

    Its factors carry no derivative, so the matrix is read from its product, and factored again.
    """
    parts, count = eqn.params["jaxprs"], eqn.params["const_lengths"].matvec
    solver = [e.params.get("name") for e in jaxprs.closed(parts.solve).jaxpr.eqns]
    if solver != ["_lu_solve"] or len(eqn.outvars) != 1 or count != 1:
        return None
    product, out = jaxprs.closed(parts.matvec), eqn.outvars[0].aval
    coupled = batch_axes.mixed_axes(product.jaxpr)
    if len(coupled) != 1:
        return None
    (axis,), size = coupled, out.shape[coupled[0]]
    # Each lane would factor a shared matrix again.
    is_costly = size > tuning.MAX_NARROW_UNKNOWNS
    if not _pays(s, eqn, size, eqn.invars[0].aval.size if is_costly else out.size * size):
        return None
    units = np.eye(size, dtype=out.dtype).reshape(size, size, *[1] * (out.ndim - 1 - axis))

    def matrix(*operands: Any) -> jax.Array:
        columns = [product(operands[0], jnp.broadcast_to(unit, out.shape))[0] for unit in units]
        return jnp.stack([jnp.moveaxis(column, axis, -1) for column in columns], axis=-1)

    if is_costly:
        s.widen()
    a, b = _grid(s, inline(matrix)[0]), _moved(_grid(s, args[-1]), axis, -1)
    return [_moved(_each(s, lambda f, *own: [f.solved(*own)], a, b)[0], -1, axis)]


def _factorisation(fun: Callable[..., Any]) -> Callable[..., Results]:
    def handler(s: Scalariser, eqn: Any, args: Sequence[Value], inline: Inline) -> Results:
        *_, height, width = eqn.invars[0].aval.shape
        if height != width or not _pays(s, eqn, width, eqn.invars[0].aval.size):
            return None
        return _each(s, fun, _grid(s, args[0]))

    return handler


def determinant(s: Scalariser, eqn: Any, args: Sequence[Value]) -> Results:
    """`jnp.linalg.det` or `slogdet`, in place of the custom rule that JAX gives it."""
    if (found := determinants.recognised(eqn)) is None:
        return None
    kind, size, stacked = found
    # JAX's rule for a 2 x 2 `slogdet` squares the determinant, which may leave the range of floats.
    is_small = size <= (determinants.EXPANDED if kind == "det" else 2) and _is_real(eqn)
    if is_small or _pays(s, eqn, size, eqn.invars[0].aval.size):
        fun = (lambda f, a: [f.det(a)]) if kind == "det" else Factoriser.slogdet
        return _each(s, fun, rearranged(_grid(s, args[0]), stacked))
    if kind == "slogdet":
        return None
    return opaque.call(s, eqn, args, fun=lambda a: [determinants.det(stacked(a))])


HANDLERS: dict[str, Callable[[Scalariser, Any, Sequence[Value], Inline], Results]] = {
    "cholesky": _factorisation(lambda factoriser, a: [factoriser.cholesky(a)]),
    "custom_linear_solve": _linear_solve,
    "lu": _factorisation(Factoriser.lu),
    "triangular_solve": _triangular_solve,
}
