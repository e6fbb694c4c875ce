"""A decomposition with its small gaps widened. Nothing here has a derivative."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from simjac._common.operands import batch_first
from simjac._common.primitives import batch_first_rule, define
from simjac._engine.extend import defoperator, shards
from simjac.linalg._clusters import tolerances
from simjac.linalg._decompose import solve
from simjac.linalg._jacobi import givens_q
from simjac.linalg._limit.accuracy import Knobs, probe_size
from simjac.linalg._matrices import adjoint, diagonal, is_small, matmul, on_diagonal
from simjac.linalg._primitives import if_any
from simjac.linalg._signs import generic_matrix


class Form(NamedTuple):
    """Which decomposition it is, and where its matrix comes from.

    Attributes:
        svd: the values are singular values, which descend, and there are two bases.
        metric: the problem is a v = b v w.
        triangle: "lower" or "upper" if only that half of the matrix counts.
        chained: the matrix itself moves with the knobs, through an earlier decomposition.
        widened: that one has widened these very gaps.
    """

    svd: bool = False
    metric: bool = False
    triangle: str | None = None
    chained: bool = False
    widened: bool = False


class Factors(NamedTuple):
    """Values, the size that their errors are relative to, and (v,) or (u, v), in columns."""

    w: Array
    scale: Array
    bases: Sequence[Array]


def gaps_of(w: Array, svd: bool) -> Array:
    """Between neighbours, in ascending order. The least singular value has one with zero."""
    return jnp.diff(_ascending(w, svd), axis=-1)


def _ascending(w: Array, svd: bool) -> Array:
    return jnp.concatenate([jnp.zeros_like(w[..., :1]), w[..., ::-1]], -1) if svd else w


def _lifts(lack: Array, reverse: bool = False) -> Array:
    """The least moves, each up from its neighbour, that widen every gap by its `lack`."""

    def push(below: Array, own: Array) -> tuple[Array, Array]:
        return (jnp.maximum(below + own, 0),) * 2

    zero = jnp.zeros(lack.shape[:-1], lack.dtype)
    moves = jnp.moveaxis(lax.scan(push, zero, jnp.moveaxis(lack, -1, 0), reverse=reverse)[1], 0, -1)
    return jnp.concatenate([moves, zero[..., None]] if reverse else [zero[..., None], moves], -1)


def _steps(knobs: Knobs, form: Form, w: Array, scale: Array) -> tuple[Array, Array]:
    """The move of each value at the first sample, and which ascending gaps count as zero."""
    eps, x = float(jnp.finfo(w.dtype).eps), _ascending(w, form.svd)
    gap, own = jnp.diff(x, axis=-1), jnp.maximum(jnp.abs(x[..., 1:]), jnp.abs(x[..., :-1]))
    norm = jnp.max(jnp.abs(w), axis=-1, keepdims=True)
    unit = jnp.maximum(norm, knobs.reach)
    unit = jnp.where(unit > 0, unit, 1)
    wanted = knobs.step * jnp.where(knobs.own > 0, own, unit)
    wanted = jnp.maximum(wanted, 16 * eps * jnp.maximum(own, eps * unit))
    # Another size keeps this move from undoing that of the matrix.
    wanted *= 2.3 if form.chained else 1
    lack = wanted - gap
    down = -_lifts(lack, reverse=True)
    if form.svd:
        down = down.at[..., 0].set(0)
        down += _lifts(lack - jnp.diff(down, axis=-1))
    move = jnp.where(knobs.side > 0, down, _lifts(lack))
    rounding = tolerances(w.shape[-1], w.dtype).cluster * jnp.max(scale, axis=-1, keepdims=True)
    tied = gap <= jnp.maximum(rounding, knobs.mixed * wanted)
    return (move[..., :0:-1] if form.svd else move), tied


def _mixed(knobs: Knobs, form: Form, tied: Array, bases: Sequence[Array]) -> list[Array]:
    """The bases, turned within each cluster on the second side, or on both in a chain."""
    on = (knobs.sample > 0) & ((knobs.side > 0) | form.chained)
    tied, dtype = tied & on, bases[0].dtype
    between = tied[..., :0:-1] if form.svd else tied
    k = between.shape[-1] + 1
    label = jnp.sum(~between[..., None, :] & jnp.tri(k, k - 1, -1, dtype=bool), -1, dtype="f4")
    together = (label[..., None, :] == label[..., :, None]) & ~on_diagonal(k)
    generic = generic_matrix(2 * k, k, dtype)
    target = jnp.where(knobs.side[..., None] > 0, generic[:k], generic[k:])
    crowded = jnp.any(together, axis=-2, keepdims=True) & on_diagonal(k)
    blocks = jnp.where(together | crowded, target, on_diagonal(k).astype(dtype))
    if is_small(blocks):
        turn = givens_q(blocks)
    else:
        turn, r = jnp.linalg.qr(blocks)
        turn *= jnp.where(diagonal(r).real < 0, -1, 1)[..., None, :]
    turned = [matmul(basis[..., :k], turn) for basis in bases]
    if form.svd:  # the two vectors of a zero singular value need not have the same sign
        is_null = tied[..., :1] & (label == label[..., -1:]) & (knobs.side > 0)
        turned[0] = jnp.where(is_null[..., None, :], -turned[0], turned[0])
    return [jnp.concatenate([new, old[..., k:]], -1) for new, old in zip(turned, bases)]


def _again(form: Form, matrices: Sequence[Array], like: Sequence[Array], fused: bool) -> Any:
    """The values and bases of other matrices, with the signs or phases of those given."""
    a = matrices[0]
    if form.svd:
        is_full = like[0].shape[-1] != like[1].shape[-1]
        u, w, vh = lax.linalg.svd(a, full_matrices=is_full)
        bases = [u, adjoint(vh)]
    elif form.triangle:
        v, w = lax.linalg.eigh(a, lower=form.triangle == "lower", symmetrize_input=False)
        bases = [v]
    else:
        w, v, _ = solve(dict(zip("ab", matrices)), False, fused)[0]
        bases = [v]
    k = w.shape[-1]
    old = matmul(matrices[1], like[-1]) if form.metric else like[-1]
    overlap = jnp.sum(jnp.conj(bases[-1]) * old, axis=-2, keepdims=True)[..., :k]
    phase = jnp.where(overlap == 0, 1, jnp.sign(overlap))
    return w, [jnp.concatenate([own[..., :k] * phase, own[..., k:]], -1) for own in bases]


def _probed(knobs: Knobs, w: Array, bases: Sequence[Array]) -> list[Array]:
    """Errors in the values that the program reads, in their slopes, and in the bases."""
    eps, k = float(jnp.finfo(w.dtype).eps), w.shape[-1]
    size = knobs.probe * probe_size(eps) * eps
    errors = generic_matrix(k + 2, k, w.dtype)[k:]
    offset = size * errors[0] * jnp.maximum(jnp.abs(w), knobs.reach)

    def blurred(basis: Array) -> Array:
        rows, columns = basis.shape[-2:]
        first, second = jnp.split(generic_matrix(2 * rows, columns, basis.dtype), 2)
        return basis + size[..., None] * (first * basis + second * jnp.roll(basis, 1, -1))

    return [w + offset, jnp.ones_like(w) + size * errors[1], offset, *map(blurred, bases)]


def _evaluate(
    packed: Array, w: Array, scale: Array, *rest: Array, form: Form, fused: bool = False
) -> list[Array]:
    bases, others = rest[: 1 + form.svd], rest[1 + form.svd :]
    # Under vmap the members have knobs of their own.
    packed = jnp.expand_dims(packed, range(packed.ndim - 1, w.ndim)).astype(w.dtype)
    knobs, k = Knobs(*jnp.moveaxis(packed, -1, 0)), w.shape[-1]

    def product(values: Array, bases: Sequence[Array]) -> Array:
        left, right = bases[0][..., :k], bases[-1][..., :k]
        if form.metric:
            left = right = matmul(others[0], left)
        return matmul(left * values[..., None, :], adjoint(right))

    def moved() -> list[Array]:
        move, tied = _steps(knobs, form, w, scale)
        values, turned = w + knobs.sample * move, _mixed(knobs, form, tied, bases)
        change = nothing if form.widened else product(values, turned) - product(w, bases)
        if form.chained:
            a, *b = others[form.metric :]
            values, turned = _again(form, [a + change, *b], turned, fused)
        return [change, *_probed(knobs, values, turned)]

    nothing = jnp.zeros((*bases[0].shape[:-1], bases[-1].shape[-2]), bases[0].dtype)
    still = [nothing, w, jnp.ones_like(w), jnp.zeros_like(w), *bases]
    return if_any(knobs.sample > 0, moved, still, fused)


def _abstract(knobs: Any, w: Any, scale: Any, *rest: Any, form: Form) -> list[ShapedArray]:
    bases = [ShapedArray(x.shape, x.dtype) for x in rest[: 1 + form.svd]]
    change = ShapedArray((*bases[0].shape[:-1], bases[-1].shape[-2]), bases[0].dtype)
    return [change, *[ShapedArray(w.shape, w.dtype)] * 3, *bases]


def _batch(args: Any, dims: Any, *, form: Form) -> Any:
    if dims[0] is None and args[0].ndim == 1:
        return widen_p.bind(args[0], *batch_first(args[1:], dims[1:]), form=form)
    return widen_p.bind(*batch_first(args, dims), form=form)


def _fused(knobs: Any, w: Any, scale: Any, v: Any, *rest: Any, form: Form) -> Any:
    solves = form.chained and (form.svd or form.metric or form.triangle)
    is_square = not form.svd or v.shape == rest[0].shape
    return (
        partial(_evaluate, form=form, fused=True)
        if is_small(v) and is_square and not solves
        else None
    )


widen_p: Any = define("widen_gaps", _evaluate, _abstract, batch=batch_first_rule(_batch))
defoperator(widen_p, lambda form: None, expand=_fused)


class Widened(NamedTuple):
    """`change` takes the matrix to one with the values `w - offset` and these bases."""

    change: Array
    w: Array
    slope: Array
    offset: Array
    bases: Sequence[Array]


def widen(knobs: Array, form: Form, still: Factors, others: Sequence[Array]) -> Widened:
    """`others` has any unmoved b, and then in a chain the matrices as the knobs have moved them."""
    bind = lambda w, knobs, *rest: widen_p.bind(knobs, w, *rest, form=form)
    operands = jax.lax.stop_gradient([still.w, knobs, still.scale, *still.bases, *others])
    change, w, slope, offset, *bases = shards.on_each_device(bind, operands, still.w.ndim - 1)
    return Widened(change, w, slope, offset, bases)
