"""Functions of a whole spectrum, which are smooth where eigenvalues repeat.

In the eigenbasis, f(W + E) is the sum over k of the terms with entries

    sum over i1 ... of f[w_i0, w_i1, ..., w_ik] E[i0, i1] E[i1, i2] ... E[i(k-1), ik]

(Daleckii and Krein), and divided differences have limits as their nodes meet.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations, permutations
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from simjac._common.refusal import or_nan, report
from simjac._engine.extend import devices
from simjac.linalg._clusters import separated, tolerances
from simjac.linalg._decompose import Spectrum, decompose
from simjac.linalg._divided import divided_differences, indicator_differences, sort_indices
from simjac.linalg._matrices import adjoint, as_matrices, diagonal, diagonal_matrix, matmul
from simjac.linalg._perturbation import in_basis, inverse_root
from simjac.linalg._scalar_function import ScalarFunction, capture
from simjac.linalg._series import Order, expand

_ENTRIES_AT_ONCE = 2**20
_MOST_ENTRIES = 2**33

Differences = Callable[[Sequence[Array]], Array]  # of sorted indices


def _term(differences: Differences, e: Array, k: int) -> Array:
    """The term of order k > 0 in `e`."""
    n = len(e)
    if n ** (k + 1) > _MOST_ENTRIES:
        raise ValueError(
            f"This derivative of a function of a {n} x {n} matrix needs {n}**{k + 1} divided "
            "differences, and the limit is 2**33. Take a lower derivative, or a smaller matrix."
        )

    def row(i: Array, first: Array) -> Array:
        table = differences(sort_indices([i, *jnp.indices((n,) * k, sparse=True)]))
        chain = table * first.reshape((n,) + (1,) * (k - 1))
        for _ in range(k - 1):
            chain = jnp.einsum("ab...,ab->b...", chain, e, precision="highest")
        return chain

    rows = jnp.arange(n)
    if k == 1 or n ** (k + 1) <= _ENTRIES_AT_ONCE:
        return jax.vmap(row)(rows, e)
    return jax.lax.map(jax.checkpoint(lambda args: row(*args)), (rows, e))


def _standard_form(
    spectrum: Spectrum, matrices: Sequence[Array], order: int
) -> tuple[Array, Array]:
    """The displacement of an ordinary eigenproblem with the same eigenvalues, and its basis."""
    w, v, _ = spectrum
    e = in_basis(v, matrices[0])
    if len(matrices) == 1:
        return e, v
    root = inverse_root(in_basis(v, matrices[1]), order)
    frozen = diagonal_matrix(w).astype(e.dtype)
    return matmul(root, frozen + e, root) - frozen, matmul(v, root)


def _differences(f: ScalarFunction, theta: Array, w: Array, order: Order) -> Differences:
    left = lambda indices: order.total - (len(indices) - 1)
    return lambda indices: divided_differences(f, theta, w, indices, left(indices))


def _in_eigenbasis(differences: Differences, e: Array, order: int) -> Array:
    values = diagonal_matrix(differences([jnp.arange(len(e))]))
    return sum((_term(differences, e, k) for k in range(1, order + 1)), values)


def _function_series(
    differences: Differences, spectrum: Spectrum, matrices: Sequence[Array], order: int
) -> Array:
    w, v, _ = spectrum
    if order == 0:
        return matmul(v * differences([jnp.arange(len(w))])[None, :], adjoint(v))
    e, basis = _standard_form(spectrum, matrices, order)
    return matmul(basis, _in_eigenbasis(differences, e, order), adjoint(basis))


def _unpack(count: int, operands: Sequence[Array]) -> tuple[Any, Spectrum, Any]:
    """The matrices, their frozen spectrum, and the other operands."""
    end = count + len(Spectrum._fields)
    return operands[:count], Spectrum(*jax.lax.stop_gradient(operands[count:end])), operands[end:]


def _for_each_matrix(a: Array, values: Sequence[Array]) -> list[Array]:
    return [jnp.broadcast_to(x, a.shape[:-2] + x.shape) for x in values]


@devices.per_device
def matrix_function(f: Callable[[Array], ArrayLike], a: ArrayLike) -> Array:
    """v f(w) v^H, with exact derivatives of every order, at repeated eigenvalues too.

    Args:
        f: an elementwise JAX function of a real number. It may be complex valued, and may close
            over values that are being differentiated.
        a: real symmetric or complex Hermitian, of shape (..., n, n). Only (a + a^H) / 2 is used.
    """
    (matrix,) = as_matrices("matrix_function", a=_not_a_function("matrix_function", a))
    restore, closure, dtype, key = capture("matrix_function", f, jnp.finfo(matrix.dtype).dtype)

    def series(order: Order, *operands: Array) -> list[Array]:
        matrices, spectrum, values = _unpack(1, operands)
        differences = _differences(*restore(values), spectrum.w, order)
        return [_function_series(differences, spectrum, matrices, order.matrices)]

    others = [*decompose("matrix_function", matrix, None), *_for_each_matrix(matrix, closure)]
    result = matrix.shape[-2:], jnp.result_type(dtype, matrix.dtype)
    return expand("matrix_function", series, [matrix], others, [result], about=key)[0]


def spectral_sum(
    f: Callable[[Array], ArrayLike], a: ArrayLike, b: ArrayLike | None = None
) -> Array:
    """The sum of f(w), with exact derivatives of every order, at repeated eigenvalues too.

    `f` is as in `matrix_function`, and `a` and `b` are as in `eigh`.
    """
    matrix, metric = as_matrices("spectral_sum", a=_not_a_function("spectral_sum", a), b=b)
    given = [matrix] if metric is None else [matrix, metric]
    return sum_over(f, given, decompose("spectral_sum", matrix, metric))


@devices.per_device
def sum_over(f: Callable[[Array], ArrayLike], given: Sequence[Array], frozen: Spectrum) -> Array:
    """`given` has the matrix and any metric, whose spectrum is `frozen`."""
    count = len(given)
    restore, closure, dtype, key = capture("spectral_sum", f, frozen.w.dtype)

    def series(order: Order, *operands: Array) -> list[Array]:
        matrices, spectrum, values = _unpack(count, operands)
        function, theta = restore(values)
        total = jnp.sum(function.over(spectrum.w, theta))
        # Even a constant f must not hide bad input.
        total *= or_nan(jnp.any(jnp.isnan(spectrum.w)), jnp.ones((), dtype))
        if order.matrices:
            # The derivative of the trace of f(a) is the trace of f'(a) da.
            slope = function.derivative(0)
            e, _ = _standard_form(spectrum, matrices, order.matrices)
            change = jnp.sum(slope.over(spectrum.w, theta) * diagonal(e))
            for k in range(2, order.matrices + 1):
                differences = partial(
                    divided_differences, slope, theta, spectrum.w, theta_order=order.total - k
                )
                change += jnp.sum(_term(differences, e, k - 1) * e.T) / k
            total += change if jnp.iscomplexobj(total) else change.real
        return [total]

    others = [*frozen, *_for_each_matrix(given[0], closure)]
    return expand("spectral_sum", series, given, others, [((), dtype)], about=key)[0]


@devices.per_device
def product_over(
    f: Callable[[Array], ArrayLike], given: Sequence[Array], frozen: Spectrum
) -> Array:
    """As `sum_over`, for small real matrices. It is a determinant, of a matrix that is diagonal."""
    count = len(given)
    restore, closure, dtype, key = capture("spectral_product", f, frozen.w.dtype)

    def series(order: Order, *operands: Array) -> list[Array]:
        matrices, spectrum, values = _unpack(count, operands)
        differences = _differences(*restore(values), spectrum.w, order)
        e, _ = _standard_form(spectrum, matrices, order.matrices)
        inner = _in_eigenbasis(differences, e, order.matrices)
        total = jnp.zeros((), dtype)
        for own in permutations(range(len(e))):
            sign = (-1) ** sum(i > j for i, j in combinations(own, 2))
            total += math.prod((inner[i, j] for i, j in enumerate(own)), start=sign)
        return [total]

    others = [*frozen, *_for_each_matrix(given[0], closure)]
    return expand("spectral_product", series, given, others, [((), dtype)], about=key)[0]


def _not_a_function(caller: str, a: ArrayLike) -> ArrayLike:
    if callable(a):
        raise TypeError(f"{caller} takes the function first, then the matrix, but `a` is {a!r}.")
    return a


def _checked_range(start: Any, stop: Any, n: int) -> tuple[int, int]:
    try:
        ends = [
            default if end is None else operator.index(end)
            for end, default in ((start, 0), (stop, n))
        ]
    except TypeError:
        raise TypeError(
            f"projector needs static integers for start and stop, but found {start!r} and "
            f"{stop!r}. Under jit, list them in static_argnums."
        ) from None
    first, last = (end + n if end < 0 else end for end in ends)
    if not 0 <= first <= last <= n:
        raise ValueError(
            f"projector needs 0 <= start <= stop <= {n}, but found the range {start}:{stop}."
        )
    return (first, last) if first < last else (0, 0)


def projector(a: ArrayLike, start: int, stop: int, b: ArrayLike | None = None) -> Array:
    """The sum of v v^H over the ascending eigenvalues `start:stop`, with exact derivatives.

    Eigenvalues may repeat inside the range and outside it. `a` and `b` are as in `eigh`; with `b`,
    the result p has p b p = p.

    Raises:
        ValueError: if the range cuts a cluster of repeated eigenvalues. Under jit that gives NaN.
    """
    matrix, metric = as_matrices("projector", a=a, b=b)
    given = [matrix] if metric is None else [matrix, metric]
    count, n = len(given), matrix.shape[-1]
    start, stop = _checked_range(start, stop, n)

    w, v, scale = decompose("projector", matrix, metric)
    apart = separated(w, scale, tolerances(n, w.dtype).cluster)
    for end in (start, stop):
        if 0 < end < n:
            message = (
                f"The range {start}:{stop} of projector cuts a cluster: eigenvalues {end - 1} and "
                f"{end} are repeated (degenerate), so the subspace is not defined. Move that end "
                "of the range to a gap in the spectrum."
            )
            v = or_nan(report(~apart[..., end - 1], message, "error")[..., None, None], v)

    def series(order: Order, *operands: Array) -> list[Array]:
        matrices, spectrum, _ = _unpack(count, operands)
        differences = partial(indicator_differences, spectrum.w, start, stop)
        return [_function_series(differences, spectrum, matrices, order.matrices)]

    return expand(
        "projector", series, given, [w, v, scale], [((n, n), matrix.dtype)], about=(start, stop)
    )[0]
