"""Solves, log-determinants and selected inverses of sparse matrices."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import scipy.sparse
from jax import Array

from simjac._common.extras import optional
from simjac._common.primitives import standard_promotion
from simjac._engine.extend import devices
from simjac.sparse._algebra import Demand, inverse_p, logdet_p, solve_p
from simjac.sparse._entries import (
    Sparse,
    as_sparse,
    coordinates,
    over_batch,
    to_scipy,
    with_buffers,
)


def _square(caller: str, a: Any) -> Sparse:
    a = as_sparse(a)
    if a.shape[-2] != a.shape[-1]:
        raise ValueError(f"{caller} needs a square matrix, but found the shape {a.shape}.")
    if a.shape[-1] > max(a.nse, 2**20):  # Before anything is made for each row.
        raise ValueError(
            f"{caller}: The matrix is singular: it has {a.shape[-1]} rows and {a.nse} entries."
        )
    return a


def _inexact(*arrays: Any) -> Any:
    with standard_promotion():
        return jnp.result_type(*arrays, float)


def _working(x: Array) -> Array:
    """At least single precision. Integers are exact, and so get the most that there is."""
    dtype = _inexact(x)
    return x.astype(jnp.float32 if dtype.itemsize < 4 else dtype)


def real_entries(a: Sparse, is_complex: bool = False) -> tuple[Array, Array, Array]:
    """Real operands. A complex matrix becomes [[Re, −Im], [Im, Re]], which is twice the size."""
    with jax.ensure_compile_time_eval():  # Constant indices stay constant.
        rows, cols = coordinates(with_buffers(a, jnp.zeros((), bool)))
    data, n = _working(jnp.asarray(a.data)), a.shape[-1]
    if not is_complex:
        return data, rows, cols
    moved = lambda index, *halves: jnp.concatenate(
        [jnp.where(index < n, index + half * n, 2 * n) for half in halves]
    )
    parts = jnp.concatenate([data.real, data.imag, -data.imag, data.real])
    return parts, moved(rows, 0, 1, 0, 1), moved(cols, 0, 0, 1, 1)


def _solve(caller: str | None, a: Sparse, b: Array, progress: bool = False) -> Array:
    dtype, n, is_complex = _inexact(a.data, b), len(b), jnp.iscomplexobj(a.data)
    if not b.size:
        return b.astype(dtype)
    demand = Demand(caller, n * (1 + is_complex), progress=progress)
    real = partial(solve_p.bind, *real_entries(a, is_complex), transpose=False, demand=demand)
    columns = _working(b.astype(dtype)).reshape(n, -1)
    if dtype.kind != "c":
        return real(columns).reshape(b.shape).astype(dtype)
    axis = 0 if is_complex else 1
    x = real(jnp.concatenate([columns.real, columns.imag], axis))
    return jax.lax.complex(*jnp.split(x, 2, axis)).reshape(b.shape)


def solve_quietly(a: Any, b: Array) -> Array:
    """As `solve` for one matrix, but a failure only gives NaN."""
    return _solve(None, as_sparse(a), b)


@devices.per_device
def solve(A: Any, b: Any, *, progress: bool = False) -> Array:
    """The x with `A @ x == b`, for a definite, indefinite or unsymmetric A.

    The pattern is analysed once, and the factor serves derivatives and further calls with the same
    values. The residual is checked. A singular matrix is an error, or under `jit` a warning and
    NaN.

    Args:
        A: a square BCOO, BCSR or SciPy matrix. Repeats add up, and padding is ignored.
        b: `(n,)` or `(n, k)`, after any batch axes that A has.
        progress: show a bar while a symmetric matrix is factorised. It needs the `progress` extra.
    """
    if scipy.sparse.issparse(b) or isinstance(b, Sparse):
        raise TypeError("solve needs a dense b, as its solution is dense. Pass b.todense().")
    a, b = _square("solve", A), jnp.asarray(b)
    if b.shape[: a.ndim - 1] != a.shape[:-1] or b.ndim > a.ndim:
        raise ValueError(
            f"solve needs b of shape {a.shape[:-1]}, or with one more axis for columns, for a "
            f"matrix of shape {a.shape}, but found {b.shape}. Flatten it with b.ravel()."
        )
    return over_batch(partial(_solve, "solve", progress=progress), a, b)


@devices.per_device
def logdet(A: Any, *, progress: bool = False) -> Array:
    """log det A, for a symmetric positive definite A.

    Its gradient comes from selected inversion, at a few times the cost of the value. Any other
    matrix is an error, or under `jit` a warning and NaN. `progress` is as in `solve`.
    """

    def one(a: Sparse) -> Array:
        copies, dtype = 1 + jnp.iscomplexobj(a.data), jnp.finfo(_inexact(a.data)).dtype
        if not a.shape[-1]:
            return jnp.zeros((), dtype)
        demand = Demand("logdet", a.shape[-1] * copies, definite=True, progress=progress)
        return (logdet_p.bind(*real_entries(a, copies == 2), demand=demand) / copies).astype(dtype)

    return over_batch(one, _square("logdet", A))


@devices.per_device
def selected_inverse(A: Any, *, progress: bool = False) -> Any:
    """The entries of A⁻¹ on the pattern of a symmetric positive definite A, in its format.

    The first of any repeated entries holds the value, and the others and padding hold 0. Any other
    matrix is refused as by `logdet`. `progress` is as in `solve`.
    """

    def one(a: Sparse) -> Array:
        is_complex, data = jnp.iscomplexobj(a.data), jnp.asarray(a.data)
        if a.shape[-1]:
            n = a.shape[-1] * (1 + is_complex)
            demand = Demand("selected_inverse", n, definite=True, fronts=True, progress=progress)
            data = inverse_p.bind(*real_entries(a, is_complex), demand=demand, as_inverse=(True,))
            data = jax.lax.complex(*jnp.split(data, 4)[:2]) if is_complex else data
        return data.astype(_inexact(a.data))

    a = _square("selected_inverse", A)
    inverse = with_buffers(a, over_batch(one, a))
    return type(A)(to_scipy(inverse)) if scipy.sparse.issparse(A) else inverse


def lineax_solver(**options: Any) -> Any:
    """A lineax solver, for diffrax and optimistix too, that factorises its operator as sparse.

    The operator must be square. Its matrix and pattern come from `sj.jacobian`, which is given
    `options`. This needs the `lineax` extra.
    """
    optional("lineax", "lineax")
    from simjac.sparse._lineax import SparseSolver

    return SparseSolver(tuple(options.items()))
