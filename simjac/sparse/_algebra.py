"""The primitives behind `solve`, `logdet` and `selected_inverse`, closed under differentiation.

Each takes a matrix as (data, rows, cols), with any leading batch axes on every operand.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from simjac._common.operands import batch_first, over_batch
from simjac._common.primitives import define
from simjac._engine.extend import TooLargeError, defoperator
from simjac.sparse._entries import times
from simjac.sparse._factor import Factor, factorise
from simjac.sparse._layout import Layout, layout_of
from simjac.sparse._progress import showing
from simjac.sparse._scaling import SingularError

# A skew part up to this is taken as it is, so that finite differences of single entries work.
_MOST_SKEW = 0.01


class Demand(NamedTuple):
    """What a caller asks of its n × n matrix.

    Attributes:
        caller: for messages. Without one, a failure gives NaN and says nothing.
        trusted: the matrix is symmetric, and the caller judges whether it is near singular.
        fronts: as in `Factor`.
        progress: show a bar for each pass over the fronts.
    """

    caller: str | None
    n: int
    definite: bool = False
    trusted: bool = False
    fronts: bool = False
    progress: bool = False


def _require_definite(factor: Factor, matrix: Any) -> None:
    if factor.skew > _MOST_SKEW:
        raise ValueError(
            "The matrix must be symmetric positive definite, but it is not symmetric. Store both "
            "triangles, or pass (A + Aᵀ) / 2."
        )
    negative = factor.negative
    if negative is None and factor.skew:
        negative = factorise((matrix + matrix.T) / 2, factor.eps).negative
    if negative != 0:
        raise ValueError(
            "The matrix is not positive definite: it is indefinite or negative, with "
            f"{negative or 'some'} negative eigenvalue(s). A Hessian is definite only at a minimum."
        )


def _factor(demand: Demand, layout: Layout, data: np.ndarray) -> Factor:
    matrix, eps = layout.matrix(data.astype(float, copy=False)), float(np.finfo(data.dtype).eps)
    factor = factorise(matrix, eps, demand.trusted, demand.fronts or demand.progress)
    if not demand.trusted and factor.is_singular:
        raise SingularError(f"to the precision of {data.dtype}, it sends some vector to zero")
    if demand.definite:
        _require_definite(factor, matrix)
    return factor


def _explained(demand: Demand, error: ValueError, member: tuple[int, ...]) -> ValueError:
    message = str(error)
    if isinstance(error, SingularError):
        message = (
            f"The matrix is singular{', not positive definite' * demand.definite}: {error}. Hold "
            "what is free to move, such as rigid motions, or add to the diagonal."
        )
        if "float32" in message:
            message += " If it is only ill-conditioned, use float64."
    where = f" (batch index {list(member)})" if member else ""
    return type(error)(f"{demand.caller}{where}: {message}")


def _run(task: Callable[..., Any], demand: Demand, like: Any, raises: bool, *operands: Any) -> Any:
    """`task(factor, layout, *other operands)` for each matrix of the batch."""
    data, rows, cols, *others = map(np.asarray, operands)
    result, first = np.empty(like.shape, like.dtype), None
    for member in np.ndindex(data.shape[:-1]):
        layout = layout_of((demand.n, demand.n), rows[member], cols[member])
        try:
            with showing(demand.progress), np.errstate(all="ignore"):
                factor = _factor(demand, layout, data[member])
                result[member] = task(factor, layout, *(x[member].astype(float) for x in others))
        except ValueError as error:
            if isinstance(error, TooLargeError) or (raises and demand.caller):
                raise _explained(demand, error, member) from None
            result[member], first = np.nan, first or _explained(demand, error, member)
    if first and demand.caller:
        warnings.warn(f"{first} The result is NaN.", RuntimeWarning, stacklevel=1)
    return result


def _define(name: str, task: Callable[..., Any], abstract: Callable[..., Any], **rules: Any) -> Any:
    def evaluate(traced: bool, *operands: Array, demand: Demand, **params: Any) -> Array:
        like = abstract(*map(jax.typeof, operands))
        like = jax.ShapeDtypeStruct(like.shape, like.dtype)
        run = partial(_run, partial(task, **params), demand, like, not traced)
        return jax.pure_callback(run, like, *operands) if traced else jnp.asarray(run(*operands))

    def batch(args: Any, dims: Any, **params: Any) -> tuple[Array, int]:
        return primitive.bind(*batch_first(args, dims), **params), 0

    primitive = define(
        name,
        partial(evaluate, False),
        abstract,
        lowered={None: partial(evaluate, True)},
        multiple_results=False,
        **{"batch": batch, **rules},
    )
    shown = name.replace("_", ".", 1) if rules else None
    defoperator(primitive, lambda **params: shown, batch_ndim=lambda data, *_, **p: data.ndim - 1)
    return primitive


def _total(terms: Sequence[Array]) -> Array:
    return sum(terms[1:], terms[0])


def _solve_jvp(primals: Any, tangents: Any, *, transpose: bool, demand: Demand) -> Any:
    """dx = A⁻¹ (db − dA x)."""
    (data, rows, cols, b), (d_data, _, _, d_b) = primals, tangents
    solve = partial(solve_p.bind, data, rows, cols, transpose=transpose, demand=demand)
    x, terms = solve(b), [] if isinstance(d_b, ad.Zero) else [d_b]
    if not isinstance(d_data, ad.Zero):
        ends = (cols, rows) if transpose else (rows, cols)
        terms.append(-over_batch(times, data.ndim - 1)(d_data.astype(x.dtype), *ends, x))
    return x, solve(_total(terms))


def _solve_transpose(cotangent: Any, *operands: Any, transpose: bool, demand: Demand) -> list[Any]:
    b = ad.instantiate_zeros(cotangent)
    return [None] * 3 + [solve_p.bind(*operands[:3], b, transpose=not transpose, demand=demand)]


def _solve_batch(args: Any, dims: Any, **params: Any) -> tuple[Array, int]:
    if any(dim is not None for dim in dims[:3]):
        return solve_p.bind(*batch_first(args, dims), **params), 0
    b = jnp.moveaxis(args[3], dims[3], -1)  # One matrix takes them all as further columns.
    columns = b.reshape(*b.shape[:-2], b.shape[-2] * b.shape[-1])
    return solve_p.bind(*args[:3], columns, **params).reshape(b.shape), b.ndim - 1


# (*A, b) -> A⁻¹b, or A⁻ᵀb, for (n, k) columns
solve_p = _define(
    "sparse_solve",
    lambda factor, layout, b, transpose: factor.solve(b, transpose),
    lambda data, rows, cols, b, **params: b.update(weak_type=False),
    jvp=_solve_jvp,
    transpose=_solve_transpose,
    batch=_solve_batch,
)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def inverse_form(demand: Demand, data: Array, rows: Array, cols: Array, b: Array) -> Array:
    """bᵀA⁻¹b for one symmetric A. Its gradient needs no second solve, and so no factor."""
    return b.T @ solve_p.bind(data, rows, cols, b, transpose=False, demand=demand)


@inverse_form.defjvp
def _form_jvp(demand: Demand, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (_, rows, cols, b), (d_data, _, _, d_b) = primals, tangents
    x = solve_p.bind(*primals, transpose=False, demand=demand)
    return b.T @ x, d_b.T @ x + x.T @ (d_b - times(d_data, rows, cols, x))


def _one_number(data: Any, *operands: Any, **params: Any) -> ShapedArray:
    return ShapedArray(data.shape[:-1], data.dtype)


def _logdet_jvp(primals: Any, tangents: Any, *, demand: Demand) -> tuple[Array, Array]:
    """d log det A = Σ A⁻ᵀ ∘ dA."""
    demand = demand._replace(fronts=True)
    value = logdet_p.bind(*primals, demand=demand)
    slope = inverse_p.bind(*primals, demand=demand, as_inverse=(False,))
    change = jnp.where(primals[1] < demand.n, ad.instantiate_zeros(tangents[0]), 0)
    return value, jnp.sum(slope * change, axis=-1)


# (*A) -> log |det A|
logdet_p = _define("sparse_logdet", lambda factor, _: factor.logdet, _one_number, jvp=_logdet_jvp)

# (*A) -> how many eigenvalues are negative, or NaN if the factor does not tell
negative_p = _define(
    "sparse_negative", lambda f, _: np.nan if f.negative is None else f.negative, _one_number
)


def _inverse(factor: Factor, layout: Layout, *directions: Any, as_inverse: Sequence[bool]) -> Any:
    once = lambda x, flag: np.where(layout.leading, x, 0) if flag else x
    summed = [layout.summed(once(e, flag)) for e, flag in zip(directions, as_inverse)]
    if not all(e.any() for e in summed):
        return 0.0
    found = factor.inverse(summed, [*as_inverse[:-1], not as_inverse[-1]])
    return once(layout.spread(found), as_inverse[-1])


def _inverse_jvp(primals: Any, tangents: Any, *, demand: Demand, as_inverse: Any) -> Any:
    bind, terms = partial(inverse_p.bind, demand=demand), []
    for i, tangent in enumerate(tangents):
        if isinstance(tangent, ad.Zero):
            continue
        if i == 0:
            terms.append(bind(*primals[:3], tangent, *primals[3:], as_inverse=(False, *as_inverse)))
        else:
            terms.append(bind(*primals[:i], tangent, *primals[i + 1 :], as_inverse=as_inverse))
    return bind(*primals, as_inverse=as_inverse), _total(terms)


def _inverse_transpose(cotangent: Any, *operands: Any, demand: Demand, as_inverse: Any) -> Any:
    (i,) = (i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
    given, flags = list(operands), list(as_inverse)
    given[i], flags[i - 3], flags[-1] = ad.instantiate_zeros(cotangent), flags[-1], flags[i - 3]
    pulled = inverse_p.bind(*given, demand=demand, as_inverse=tuple(flags))
    return [pulled if j == i else None for j in range(len(operands))]


# (*A, E₁ … Eₖ) -> the derivative along E₁ … Eₖ of the gradient of log det A.
#
# That is a symmetric form in the directions and the result, so a transpose only swaps two of them.
# `as_inverse` has a flag for each: it is then mirrored, and only the first of any repeats counts,
# which turns the gradient into the inverse as a sparse matrix.
inverse_p = _define(
    "sparse_selected_inverse",
    _inverse,
    lambda data, *operands, **params: data.update(weak_type=False),
    jvp=_inverse_jvp,
    transpose=_inverse_transpose,
)
