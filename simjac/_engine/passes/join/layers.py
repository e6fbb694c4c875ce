"""The Jacobian of a product with a fixed matrix is that matrix, so it needs no applications."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine import tuning
from simjac._engine.ir.program import Layout, Linearisation
from simjac._engine.passes.join import masked
from simjac._engine.passes.join.matrix import Dense, Matrix
from simjac._engine.passes.join.storage import Storage, count


def edge(storage: Storage, about: Linearisation, reverse: bool, factor: Matrix) -> Matrix | None:
    """None unless the call is such a product, and the columns of `factor` are mostly zeros."""
    equation, inputs = about.call.equation, about.call.inputs
    if not (equation and equation.is_layer and len(about.moving) == len(about.kept) == 1):
        return None
    (ins, outs), eqn = equation.ends, equation.eqn
    source, target = (ins[about.moving[0]], outs[about.kept[0]])[:: -1 if reverse else 1]
    if source == target or (fixed := 3 - source - target) == 2:
        return None
    axes, shapes = masked.axes_of(eqn), [var.aval.shape for var in (*eqn.invars, *eqn.outvars)]
    # Along the axes that the matrix lacks, it acts on several vectors.
    shared = [axis for axis in axes[source] if axis in axes[target]]
    columns, rows = (
        Layout(shapes[end], tuple(map(axes[end].index, shared))).by_batch()
        for end in (source, target)
    )
    width = np.count_nonzero(Matrix(factor.shape, factor.groups).T.row_counts)
    is_sparse = 0 < count(factor.groups) * tuning.MATMUL_SPEEDUP < columns.shape[1] * width
    if not is_sparse or len(rows) > tuning.MAX_LAYER_COPIES or set(shared) & set(axes[fixed]):
        return None
    order = [axes[fixed].index(axis) for axis in axes[target] + axes[source] if axis not in shared]
    constant, dtype = equation.constants[fixed], storage.algebra.dtype

    def as_matrix(flat: Any = constant) -> Any:
        # XLA would do all arithmetic on a constant while it compiles, and slowly.
        whole = lax.optimization_barrier(jnp.reshape(flat, shapes[fixed]))
        return whole.transpose(order).astype(dtype)

    given = [inputs[ins.index(fixed)]] if constant is None else []
    storage.check(size := math.prod(shapes[fixed]), dtype.itemsize)
    buffer = storage.program.compute(as_matrix, given, size, dtype)
    return Matrix(
        (rows.size, columns.size), dense=[Dense(*own, buffer) for own in zip(rows, columns)]
    )
