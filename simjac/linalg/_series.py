"""A primitive whose derivatives, of every order, are those of a Taylor series.

Each function of this package decomposes its matrix once, without derivatives. In that frozen basis
it is a power series in the displacement of the matrix, and the coefficients stay finite as
eigenvalues meet. JAX can differentiate the series, but it has to be cut off somewhere. So the
primitive only records the transformations that are applied to it. When it is evaluated it knows how
often it was differentiated, and applies them to a series of just that length.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from simjac._common.operands import batch_first, replaced
from simjac._common.primitives import batch_first_rule, define
from simjac._engine.extend import defoperator, shards


class Order(NamedTuple):
    """How many derivatives are taken: with respect to the matrices, and in all."""

    matrices: int = 0
    total: int = 0


Series = Callable[..., Sequence[Array]]  # (order, *operands) -> results


@dataclass(frozen=True, repr=False)
class _Program:
    """Equal for equal calls, so that a new trace finds the plan of the last."""

    name: str
    series: Series = field(compare=False)
    results: tuple[ShapedArray, ...]
    n_matrices: int
    fusable: bool
    about: Any
    history: tuple[Hashable, ...] = ()
    batch_ndim: int = 0
    is_derivative: bool = False

    def __repr__(self) -> str:
        return self.name


def displacement(x: Array) -> Array:
    """Zero, with the derivative of `x`: the variable of a series."""
    return x - jax.lax.stop_gradient(x)


def expand(
    name: str,
    series: Series,
    matrices: Sequence[Array],
    others: Sequence[Array],
    results: Sequence[tuple[tuple[int, ...], Any]],
    fusable: bool = False,
    about: Hashable | None = None,
) -> list[Array]:
    """Evaluates `series(order, *matrices, *others)` for each matrix of a batch.

    Args:
        name: what jaxprs and `Plan.rules` show.
        series: must have the right derivatives up to `order`, and hold no tracer.
        matrices: the operands in which the series is cut off.
        others: further operands, with the same batch axes.
        results: the shape and dtype of each result, for one matrix.
        fusable: the series is short scalar arithmetic, which the engine may put in its kernels.
        about: tells `series` from any other with this name, if anything can.
    """
    avals = tuple(ShapedArray(shape, dtype) for shape, dtype in results)
    program = _Program(
        name, series, avals, len(matrices), fusable, object() if about is None else about
    )
    for size in reversed(matrices[0].shape[:-2]):
        program = _mapped(program, size, 0)
    bind = partial(series_p.bind, program=program)
    return shards.on_each_device(bind, [*matrices, *others], matrices[0].ndim - 2)


def _mapped(program: _Program, size: int, axes: Any) -> _Program:
    def series(order: Order, *args: Array) -> Sequence[Array]:
        return jax.vmap(lambda *args: list(program.series(order, *args)), axes)(*args)

    return replace(
        program,
        series=series,
        results=tuple(ShapedArray((size, *x.shape), x.dtype) for x in program.results),
        history=(*program.history, ("vmap", axes)),
        batch_ndim=program.batch_ndim + 1 if axes == 0 else 0,
    )


def _jvp(primals: Any, tangents: Any, *, program: _Program) -> tuple[Any, Any]:
    count = len(primals)
    moving = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero]
    matrix_moves = any(i < program.n_matrices for i in moving)

    def series(order: Order, *args: Array) -> Sequence[Array]:
        higher = Order(order.matrices + matrix_moves, order.total + 1)
        return jax.jvp(
            lambda *values: list(program.series(higher, *replaced(args[:count], moving, values))),
            tuple(args[i] for i in moving),
            args[count:],
        )[1]

    history = (*program.history, ("jvp", *moving))
    derivative = replace(program, series=series, history=history, is_derivative=True)
    return (
        series_p.bind(*primals, program=program),
        series_p.bind(*primals, *(tangents[i] for i in moving), program=derivative),
    )


def _transpose(cotangents: Any, *args: Any, program: _Program) -> list[Any]:
    count = len(args)
    linear = [i for i, x in enumerate(args) if ad.is_undefined_primal(x)]
    known = [i for i in range(count) if i not in linear]
    used = [i for i, c in enumerate(cotangents) if type(c) is not ad.Zero]
    avals = tuple(ShapedArray(args[i].aval.shape, args[i].aval.dtype) for i in linear)
    if not used:
        return [None] * count

    def series(order: Order, *operands: Array) -> Sequence[Array]:
        fixed = replaced([None] * count, known, operands)

        def forward(*values: Array) -> list[Array]:
            results = program.series(order, *replaced(fixed, linear, values))
            return [results[i] for i in used]

        return jax.linear_transpose(forward, *avals)(list(operands[len(known) :]))

    history = (*program.history, ("transpose", tuple(linear), tuple(used)))
    pulled = series_p.bind(
        *(args[i] for i in known),
        *(cotangents[i] for i in used),
        program=replace(program, series=series, results=avals, history=history),
    )
    return replaced([None] * count, linear, pulled)


def _batch(args: Any, dims: Any, *, program: _Program) -> list[Array]:
    size = next(x.shape[d] for x, d in zip(args, dims) if d is not None)
    if program.is_derivative and all(d is None for d in dims[: program.n_matrices]):
        # Many directions at one matrix share the coefficients of its series.
        return series_p.bind(*args, program=_mapped(program, size, tuple(dims)))
    return series_p.bind(*batch_first(args, dims), program=_mapped(program, size, 0))


def _evaluate(*args: Array, program: _Program) -> list[Array]:
    return list(program.series(Order(), *args))


series_p = define(
    "spectral_series",
    _evaluate,
    lambda *avals, program: program.results,
    jvp=_jvp,
    transpose=_transpose,
    batch=batch_first_rule(_batch),
)
defoperator(
    series_p,
    lambda program: program.name,
    batch_ndim=lambda *avals, program: program.batch_ndim,
    needs_cotangents=True,
    expand=lambda *avals, program: partial(_evaluate, program=program) if program.fusable else None,
)
