"""Each kind of matrix that eigsh takes, as a static form and the arrays that fill it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from simjac.linalg._matrices import hermitian_part, matmul
from simjac.linalg._series import displacement
from simjac.sparse._entries import Sparse, assemble, coordinates
from simjac.sparse._operator import Operator
from simjac.sparse._product import without_closure

Arrays = Sequence[Array]

_ENTRIES_AT_ONCE = 2**23


@dataclass(frozen=True)
class Form(ABC):
    n: int
    dtype: Any
    n_arrays: int

    @abstractmethod
    def times(self, arrays: Arrays, x: Array) -> Array:
        """The product of the matrix's Hermitian part and the columns x."""

    def change_times(self, arrays: Arrays, x: Array) -> Array:
        """Zero, with the derivatives of (matrix − its present value) @ x."""
        return self.times([displacement(arrays[0]), *arrays[1:]], x)


@dataclass(frozen=True)
class Dense(Form):
    def times(self, arrays: Arrays, x: Array) -> Array:
        return matmul(hermitian_part(arrays[0]), x)

    def to_scipy(self, arrays: Sequence[np.ndarray]) -> Any:
        return scipy.sparse.csr_array(arrays[0])


@jax.jit
def _entries_times(data: Array, rows: Array, cols: Array, x: Array) -> Array:
    @jax.checkpoint  # Saving a gathered copy of every column would take nnz · k of memory.
    def product(column: Array) -> Array:
        take = lambda index: column.at[index].get(mode="fill", fill_value=0)
        total = jnp.zeros_like(column).at[rows].add(stored * take(cols), mode="drop")
        return total.at[cols].add(jnp.conj(stored) * take(rows), mode="drop") / 2

    stored = jnp.where(rows < len(x), data, 0)
    width = max(_ENTRIES_AT_ONCE // max(len(data), 1), 1)
    if x.shape[1] <= width:
        return jax.vmap(product, 1, 1)(x)
    return jax.lax.map(product, x.T, batch_size=width).T


@dataclass(frozen=True)
class Entries(Form):
    def times(self, arrays: Arrays, x: Array) -> Array:
        return _entries_times(*arrays, x)

    def to_scipy(self, arrays: Sequence[np.ndarray]) -> Any:
        data, rows, cols = arrays
        return assemble(data, rows, cols, (self.n, self.n))


@dataclass(frozen=True)
class Implicit(Form):
    """An Operator. Its arrays are all that its product depends on, params or not."""

    matvec: Callable[[Arrays, Array], Array]

    def times(self, arrays: Arrays, x: Array) -> Array:
        def pullback(arrays: Arrays, x: Array, y_bar: Array) -> Any:
            return jax.vjp(self.matvec, arrays, x)[1](y_bar)

        def symmetrised(x: Array) -> Array:
            # With a pullback, the transpose is differentiated by the user's rule too.
            transpose = Operator(self.matvec, list(arrays), (self.n, self.n), pullback=pullback).T
            return (self.matvec(arrays, x) + jnp.conj(transpose @ jnp.conj(x))) / 2

        try:
            jax.eval_shape(symmetrised, x[:, 0])
        except Exception:  # It has no reverse mode, which leaves no gradient to make symmetric.
            return jax.lax.map(partial(self.matvec, arrays), x.T).T
        return jax.lax.map(symmetrised, x.T).T

    def change_times(self, arrays: Arrays, x: Array) -> Array:
        return self.times(arrays, x) - self.times(jax.lax.stop_gradient(arrays), x)


def take_apart(matrix: Any, dtype: Any) -> tuple[Form, list[Array]]:
    n = matrix.shape[0]
    if isinstance(matrix, Operator):
        product = lambda x: (matrix @ x).astype(dtype)
        matvec, arrays, _ = without_closure(product, jax.ShapeDtypeStruct((n,), dtype))
        return Implicit(n, dtype, len(arrays), matvec), [jnp.asarray(x) for x in arrays]
    if isinstance(matrix, Sparse):
        return Entries(n, dtype, 3), [matrix.data.astype(dtype), *coordinates(matrix)]
    return Dense(n, dtype, 1), [matrix.astype(dtype)]


def split(forms: Sequence[Form], operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The arrays of each form, and the operands after them."""
    ends = np.cumsum([0, *(form.n_arrays for form in forms)])
    return [list(operands[a:b]) for a, b in zip(ends, ends[1:])], list(operands[ends[-1] :])
