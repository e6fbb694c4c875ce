"""The Jacobian of a product with a fixed matrix is that matrix, so it needs no applications."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine import tuning
from simjac._engine.ir.program import Layout, Linearisation
from simjac._engine.passes.join import masked
from simjac._engine.passes.join.matrix import Dense, Matrix
from simjac._engine.passes.join.storage import Storage, count


class Layer(NamedTuple):
    """For each vector that the matrix acts on, the places of its results and of its operands."""

    about: Linearisation
    fixed: int  # which operand the matrix is
    order: list[int]  # its axes, with those of the results first
    rows: np.ndarray
    columns: np.ndarray

    @property
    def rank(self) -> int:
        return min(self.rows.shape[1], self.columns.shape[1])

    def is_quicker_for(self, factor: Matrix) -> bool:
        """Whether the columns of `factor` are mostly zeros."""
        width = np.count_nonzero(Matrix(factor.shape, factor.groups).T.row_counts)
        return 0 < count(factor.groups) * tuning.MATMUL_SPEEDUP < self.columns.shape[1] * width

    def edge(self, storage: Storage) -> Matrix:
        call, dtype = self.about.call, storage.algebra.dtype
        assert call.equation
        aval, constant = (
            call.equation.eqn.invars[self.fixed].aval,
            call.equation.constants[self.fixed],
        )

        def as_matrix(flat: Any = constant) -> Any:
            # XLA would do all arithmetic on a constant while it compiles, and slowly.
            whole = lax.optimization_barrier(jnp.reshape(flat, aval.shape))
            return whole.transpose(self.order).astype(dtype)

        given = [call.inputs[call.equation.ends[0].index(self.fixed)]] if constant is None else []
        storage.check(aval.size, dtype.itemsize)
        buffer = storage.program.compute(as_matrix, given, aval.size, dtype)
        blocks = [Dense(*own, buffer) for own in zip(self.rows, self.columns)]
        return Matrix((self.rows.size, self.columns.size), dense=blocks)


def find(about: Linearisation, reverse: bool = False) -> Layer | None:
    """None unless the call is such a product, with a few vectors."""
    equation = about.call.equation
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
    if len(rows) > tuning.MAX_LAYER_COPIES or set(shared) & set(axes[fixed]):
        return None
    order = [axes[fixed].index(axis) for axis in axes[target] + axes[source] if axis not in shared]
    return Layer(about, fixed, order, rows, columns)
