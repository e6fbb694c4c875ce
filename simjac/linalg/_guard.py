"""The guard: a linear primitive that lets a derivative through only if it is right.

It sits last in the series of `eigh`, in the eigenbasis. Forwards it takes the tangent `shift` of
the eigenvalues, with the whole block of each cluster, and the tangent v `turn` of the eigenvectors.
It keeps the diagonal of the first and all of the second. Its transpose is the same map backwards.
The two directions check different things, since only the transpose can see the loss.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from simjac._common.refusal import or_nan, report
from simjac._engine.extend import defoperator
from simjac.linalg._clusters import (
    Tolerances,
    gaps,
    pair_scale,
    same_cluster,
    separated,
    tolerances,
)
from simjac.linalg._decompose import Spectrum
from simjac.linalg._matrices import (
    adjoint,
    column_norms,
    diagonal,
    diagonal_matrix,
    hermitian_part,
    is_small,
    largest,
    on_diagonal,
)
from simjac.linalg._primitives import define_on_batches, if_any

_WAY_OUT = (
    "If the function treats the members of each cluster alike, sj.grad, sj.jacobian and sj.hessian "
    "are exact there, since they see all of it. So are sj.linalg.matrix_function, spectral_sum, "
    "projector and polar, under any transformation. degenerate='mask' turns this check off."
)
_FORWARD = (
    "The tangent splits repeated (degenerate) or nearly repeated eigenvalues, so they or "
    "their eigenvectors have no reliable derivative in forward mode or at second order. Results "
    f"that use neither are unaffected; for a first derivative, try reverse mode. {_WAY_OUT}"
)
_BACKWARD = (
    "The function depends on single eigenvalues or eigenvectors among repeated (degenerate) "
    "or nearly repeated ones, so its derivative does not exist, or cannot be found from those of "
    f"w and v. {_WAY_OUT}"
)

# Cotangents of close eigenvalues may differ by this many times their relative gap: it allows for
# the curvature of f in a sum of f(w).
_CURVATURE = 16
_STEEP = 1e4


class _Use(NamedTuple):
    mode: str
    vectors: bool  # whether the eigenvectors are a result
    order: int  # of the derivative that is being taken
    pushes: int = 0  # how many of those orders are forward mode through this guard
    backward: bool = False


class _Pairs(NamedTuple):
    tolerance: Tolerances
    cluster: Array  # with the diagonal
    repeated: Array  # without it
    gap: Array  # its magnitude
    closeness: Array  # scale / gap, and zero inside clusters


def _pairs(w: Array, scale: Array) -> _Pairs:
    n = w.shape[-1]
    tolerance = tolerances(n, w.dtype)
    cluster = same_cluster(w, scale, tolerance.cluster)
    gap = jnp.abs(gaps(w))
    closeness = jnp.where(cluster, 0, pair_scale(scale) / gap)
    return _Pairs(tolerance, cluster, cluster & ~on_diagonal(n), gap, closeness)


def _both(x: Array) -> Array:
    return x + jnp.swapaxes(x, -1, -2)


def _refused_columns(
    use: _Use, w: Array, scale: Array, shift: Array, turn: Array
) -> tuple[Array, Array]:
    """Which eigenvalues, and which eigenvectors, have no reliable tangent."""
    tolerance, cluster, repeated, gap, closeness = _pairs(w, scale)
    coupling = jnp.where(cluster, jnp.abs(shift), jnp.abs(turn) * gap)
    size = largest(coupling)
    if use.vectors:
        # A tangent of b may move every vector and no eigenvalue.
        stretch = jnp.where(cluster, jnp.abs(hermitian_part(turn)), 0) * jnp.abs(w)[..., None, :]
        size = jnp.maximum(size, largest(stretch))

    splitting = jnp.maximum(coupling, jnp.abs(gaps(diagonal(shift).real)))
    splits = jnp.any(repeated & (splitting > tolerance.error / 100 * size), axis=-2)
    split = jnp.any(cluster & splits[..., :, None], axis=-2)

    # Whatever is invariant in a close pair must cancel terms of closeness ** order later on.
    order = min(use.pushes, use.order)
    amplified = tolerance.noise * closeness**order * (coupling if order == 1 else size)
    vectors = jnp.any(amplified > tolerance.error * size, axis=-2)
    values = jnp.any(tolerance.noise * closeness ** (order - 1) > tolerance.error, axis=-2)
    return split | values, split | (vectors & use.vectors)


def _vet_cotangents(
    use: _Use, w: Array, scale: Array, lengths: Array, w_bar: Array, turn_bar: Array
) -> tuple[Array, Array]:
    """Returns `turn_bar` without the noise that small gaps would amplify, and what to refuse."""
    tolerance, cluster, repeated, gap, closeness = _pairs(w, scale)
    rotation = jnp.abs(turn_bar - adjoint(turn_bar))  # how much the loss feels a pair turning
    # Ill-conditioned b makes some vectors long, and their products less accurate.
    pull = _both(lengths[..., :, None] * column_norms(turn_bar / lengths[..., :, None]))
    weight = _both(jnp.broadcast_to(jnp.abs(w_bar)[..., None, :], gap.shape))

    def agree(curvature: float, most: float) -> Array:
        """Whether the two eigenvalues have the cotangents that a sum of f(w) would give them."""
        own_gap = gap / jnp.maximum(pair_scale(jnp.abs(w)), jnp.finfo(w.dtype).tiny)
        overall = jnp.minimum(_CURVATURE * gap / pair_scale(scale), most) + 2 * tolerance.noise
        allowed = jnp.minimum(curvature * own_gap, most) * weight + overall * largest(weight)
        return jnp.abs(gaps(w_bar)) <= allowed

    near = closeness > 1 / tolerance.near
    crowded = jnp.any(near | repeated, axis=-2, keepdims=True) & on_diagonal(w.shape[-1])
    dropped = (near | crowded) & agree(_CURVATURE, tolerance.error)
    dropped &= rotation <= 2 * tolerance.noise * pull
    cleaned = jnp.where(dropped, hermitian_part(turn_bar), turn_bar)

    floor = tolerance.noise * largest(pull + weight * pair_scale(jnp.abs(w)))
    # If the loss reads the vectors too, a small disagreement can be the only sign of v f(w) v^H.
    strictly, loosely = agree(_CURVATURE, tolerance.slack), agree(_STEEP, tolerance.error)
    invariant = (strictly | (loosely & (pull == 0))) & (rotation <= tolerance.slack * pull + floor)
    in_cluster = cluster & jnp.any(repeated, axis=-2, keepdims=True)
    refused = in_cluster & ~invariant

    inverse_gap = closeness / pair_scale(scale)
    gradient = jnp.maximum(largest(jnp.where(dropped, 0, rotation) * inverse_gap), largest(weight))
    if use.order == 1:
        error = jnp.where(near & ~dropped, pull * inverse_gap, 0)
    else:
        # Each further order multiplies the terms that must cancel by about four.
        error = (pull * inverse_gap + weight) * (4 * closeness) ** (use.order - 1)
        gradient = jnp.maximum(gradient, largest(pull / pair_scale(scale)))
    refused |= tolerance.noise * error > tolerance.error * gradient
    # A NaN that came from elsewhere passes through, and is not blamed on the spectrum.
    return cleaned, jnp.any(refused, axis=(-2, -1), keepdims=True) & ~jnp.isnan(gradient + floor)


@partial(jax.jit, static_argnums=(0, 1))
def _check(
    use: _Use, fused: bool, w: Array, scale: Array, lengths: Array, x: Array, y: Array
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The two results, and where each is refused."""
    tolerance = tolerances(w.shape[-1], w.dtype)
    close = ~separated(w, scale, tolerance.near ** (1 / use.order))
    if use.backward:
        vet = partial(_vet_cotangents, use, w, scale, lengths, x, y)
        cleaned, refused = if_any(close, vet, (y, jnp.zeros((*w.shape[:-1], 1, 1), bool)), fused)
        return (diagonal_matrix(x).astype(y.dtype), cleaned), (refused, refused)
    find = partial(_refused_columns, use, w, scale, x, y)
    values, vectors = if_any(close, find, (jnp.zeros(w.shape, bool),) * 2, fused)
    return (diagonal(x).real, y), (values, vectors[..., None, :])


def _evaluate(*operands: Array, use: _Use, fused: bool = False) -> list[Array]:
    results, refusals = _check(use, fused, *operands)
    if use.mode == "mask" or not (use.pushes or use.backward):
        return list(results)
    message = _BACKWARD if use.backward else _FORWARD
    if use.mode == "raise":
        refusals = (report(refusals[0], message, "raise"), report(refusals[1], message, "raise"))
    elif not fused:
        report(jnp.any(refusals[0]) | jnp.any(refusals[1]), message, "warn")
    return [or_nan(bad, x) for bad, x in zip(refusals, results)]


def _abstract(w: Any, scale: Any, lengths: Any, x: Any, y: Any, *, use: _Use) -> list[ShapedArray]:
    matrix = ShapedArray(y.shape, y.dtype)
    return [matrix if use.backward else ShapedArray(w.shape, w.dtype), matrix]


def _jvp(primals: Any, tangents: Any, *, use: _Use) -> tuple[Any, Any]:
    if use.backward:
        inner = use._replace(order=max(use.order - 1, 1))
    else:
        inner = use._replace(pushes=use.pushes + 1)
    linear = map(ad.instantiate_zeros, tangents[3:])
    return guard_p.bind(*primals, use=use), guard_p.bind(*primals[:3], *linear, use=inner)


def _transpose(cotangents: Any, *args: Any, use: _Use) -> list[Any]:
    opposite = use._replace(backward=not use.backward, pushes=1)
    # JAX's cotangents are the conjugates of gradients.
    gradients = (jnp.conj(ad.instantiate_zeros(c)) for c in cotangents)
    pulled = guard_p.bind(*args[:3], *gradients, use=opposite)
    linear = [jnp.conj(c) if ad.is_undefined_primal(x) else None for x, c in zip(args[3:], pulled)]
    return [None, None, None, *linear]


guard_p = define_on_batches(
    "degeneracy_guard", _evaluate, _abstract, jvp=_jvp, transpose=_transpose
)
defoperator(
    guard_p,
    lambda use: None,
    batch_ndim=lambda w, *others, use: w.ndim - 1,
    needs_cotangents=True,
    expand=lambda *avals, use: (
        partial(_evaluate, use=use, fused=True) if is_small(avals[-1]) else None
    ),
)


def guard(
    spectrum: Spectrum, shift: Array, turn: Array, *, mode: str, vectors: bool, order: int
) -> list[Array]:
    """The diagonal of `shift`, and `turn`, whose derivatives up to `order` are right or NaN."""
    lengths = column_norms(spectrum.v)[..., 0, :]
    use = _Use(mode, vectors, order)
    return guard_p.bind(spectrum.w, spectrum.scale, lengths, shift, turn, use=use)
