"""The eigendecomposition itself, without derivatives: accurate, checked and in a stable basis."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.scipy.linalg import solve_triangular

from simjac._common.refusal import or_nan, report
from simjac._engine.extend import defoperator, shards
from simjac.linalg._clusters import gaps, pair_scale, same_cluster, tolerances
from simjac.linalg._jacobi import givens_q, jacobi_eigh
from simjac.linalg._matrices import (
    adjoint,
    diagonal,
    diagonal_matrix,
    hermitian_part,
    is_small,
    largest,
    matmul,
    on_diagonal,
)
from simjac.linalg._primitives import define_on_batches, if_any
from simjac.linalg._signs import fix_signs, generic_matrix


class Spectrum(NamedTuple):
    """Eigenvalues, eigenvectors, and for each eigenvalue the size that its error is relative to."""

    w: Array
    v: Array
    scale: Array


def decompose(
    caller: str, a: Array, b: Array | None, reference: Array | None = None, *, settle: bool = False
) -> Spectrum:
    """Solves a v = b v w. Bad input is an error, or under jit NaN.

    With `settle`, signs and the bases of clusters follow the conventions of `eigh`.
    """
    given = {"a": a, "b": b, "reference": reference}
    names = tuple(name for name, x in given.items() if x is not None)
    frozen = jax.lax.stop_gradient([given[name] for name in names])
    bind = partial(decompose_p.bind, caller=caller, names=names, settle=settle)
    return Spectrum(*shards.on_each_device(bind, frozen, a.ndim - 2))


def not_finite(x: Array) -> Array:
    return ~jnp.all(jnp.isfinite(x), axis=(-2, -1), keepdims=True)


def not_finite_message(caller: str, name: str) -> str:
    return f"{caller} needs finite entries, but `{name}` has a NaN or an infinity."


def _standard(a: Array, fused: bool = False) -> tuple[Array, Array]:
    n = a.shape[-1]
    # Where the spectrum is tight about its mean, shifting makes errors relative to its width.
    # Elsewhere it would cost the small eigenvalues their accuracy.
    mean = jnp.sum(diagonal(a).real / n, axis=-1, keepdims=True)
    centred = a - diagonal_matrix(jnp.broadcast_to(mean, a.shape[:-1])).astype(a.dtype)
    radius = jnp.max(jnp.sum(jnp.abs(centred), axis=-1), axis=-1, keepdims=True, initial=0)
    tight = radius < jnp.abs(mean) / 2
    a = jnp.where(tight[..., None], centred, a)
    if is_small(a):
        w, v = jacobi_eigh(a, unrolled=fused)
    else:
        v, w = jax.lax.linalg.eigh(a, symmetrize_input=False)
    return w + jnp.where(tight, mean, 0), v


def spectral_norm(w: Array) -> Array:
    """The scale of an ordinary eigenproblem, shaped like `w`."""
    norm = jnp.max(jnp.abs(w), axis=-1, keepdims=True, initial=0)
    return jnp.broadcast_to(jnp.where(norm > 0, norm, 1), w.shape)


def _generalised(a: Array, b: Array) -> tuple[Spectrum, Array]:
    """Also says where `b` is not positive definite."""
    n = a.shape[-1]
    lower = jax.lax.linalg.cholesky(b, symmetrize_input=False)
    weights = diagonal(b).real
    # A pivot that is only rounding noise belongs to a singular matrix.
    positive = diagonal(lower).real ** 2 > tolerances(n, a.dtype).noise * weights
    indefinite = ~jnp.all(positive, axis=-1)[..., None, None]
    lower = jnp.where(indefinite, jnp.eye(n, dtype=a.dtype), lower)

    divide = partial(solve_triangular, lower, lower=True)
    w, u = _standard(hermitian_part(divide(adjoint(divide(a)))))
    v = divide(u, trans="C")

    # Rounding in a and b is magnified along vectors that are long for their b-norm.
    root = jnp.sqrt(weights)[..., None]
    length = jnp.sum((root * jnp.abs(v)) ** 2, axis=-2)
    size = largest(jnp.abs(a) / root / adjoint(root))[..., 0]
    return Spectrum(
        w, v, jnp.maximum(spectral_norm(w), length * (jnp.abs(w) / 2 + size / 2))
    ), indefinite


def settle_basis(
    spectrum: Spectrum, b: Array | None, reference: Array | None, fused: bool = False
) -> Spectrum:
    """Makes the arbitrary choices repeatable, and generic enough for the guards to see a loss."""
    w, v, scale = spectrum
    n = w.shape[-1]
    tolerance = tolerances(n, w.dtype)
    distinct = ~on_diagonal(n)
    close = distinct & (
        jnp.abs(gaps(w)) / pair_scale(scale) < 2 * tolerance.noise / tolerance.error
    )

    def settle_close_pairs() -> tuple[Array, Array]:
        cluster = same_cluster(w, scale, tolerance.cluster)
        low = jnp.min(jnp.where(cluster, w[..., None, :], jnp.inf), axis=-1, initial=jnp.inf)
        high = jnp.max(jnp.where(cluster, w[..., None, :], -jnp.inf), axis=-1, initial=-jnp.inf)
        # Equal eigenvalues get equal cotangents from any symmetric function of them.
        equal = high - low <= tolerance.cluster * jnp.abs(low)
        merged = jnp.where(equal, low + (high - low) / 2, w)

        # Mixing a long chain of barely separated eigenvalues would spoil the residual.
        narrow = (high - low) / scale <= tolerance.cluster
        tied = cluster & narrow[..., None, :] & narrow[..., :, None] & distinct
        generic = generic_matrix(n, n, v.dtype)

        def rebase() -> Array:
            target = generic if reference is None else reference
            overlap = matmul(adjoint(v), target if b is None else matmul(b, target))
            in_tie = jnp.any(tied, axis=-2, keepdims=True)
            blocks = jnp.where(tied | (in_tie & ~distinct), overlap, (~distinct).astype(v.dtype))
            # Unlike Gram-Schmidt, these keep the blocks orthonormal even if one is singular.
            return matmul(v, givens_q(blocks) if is_small(v) else jnp.linalg.qr(blocks)[0])

        basis = fix_signs(if_any(tied, rebase, v, fused), reference)
        # In the exact basis of a nearly diagonal matrix, an off-diagonal entry of v f(w) v^H has
        # the cotangents of a projector. A tilt far below the vectors' own error tells them apart.
        upper = jnp.triu(generic, 1)
        tilt = jnp.where(close, tolerance.slack * (upper - adjoint(upper)), 0)
        return merged, basis + matmul(basis, tilt)

    settled_w, settled_v = if_any(close, settle_close_pairs, (w, v), fused)
    return Spectrum(settled_w, fix_signs(settled_v, reference), scale)


@partial(jax.jit, static_argnames=("settle", "fused"))
def solve(
    given: dict[str, Array], settle: bool, fused: bool = False
) -> tuple[Spectrum, dict[str, Array]]:
    faults = {name: not_finite(x) for name, x in given.items()}
    # LAPACK is never shown a NaN.
    clean = {name: jnp.where(faults[name], 0, x) for name, x in given.items()}
    a, b = hermitian_part(clean["a"]), None
    if "b" in given:
        b = hermitian_part(clean["b"])
        spectrum, faults["indefinite"] = _generalised(a, b)
    else:
        w, v = _standard(a, fused)
        spectrum = Spectrum(w, v, spectral_norm(w))
    w, v, scale = settle_basis(spectrum, b, clean.get("reference"), fused) if settle else spectrum
    bad = jnp.any(jnp.stack(list(faults.values())), axis=0)
    return Spectrum(or_nan(bad[..., 0], w), or_nan(bad, v), scale), faults


def _evaluate(*matrices: Array, caller: str, names: tuple[str, ...], settle: bool) -> list[Array]:
    spectrum, faults = solve(dict(zip(names, matrices)), settle)
    for name in names:
        report(faults[name], not_finite_message(caller, name), "error")
    if "b" in names:
        message = (
            f"{caller} needs `b` to be positive definite, but it has an eigenvalue that is "
            "negative, or zero to rounding. Remove the massless coordinates, or swap a and b."
        )
        report(faults["indefinite"], message, "error")
    return list(spectrum)


def _fused(a: Any, *others: Any, caller: str, names: tuple[str, ...], settle: bool) -> Any:
    if "b" in names or not is_small(a):
        return None
    return lambda *matrices: list(solve(dict(zip(names, matrices)), settle, fused=True)[0])


def _abstract(a: Any, *others: Any, **params: Any) -> list[ShapedArray]:
    values = ShapedArray(a.shape[:-1], jnp.finfo(a.dtype).dtype)
    return [values, ShapedArray(a.shape, a.dtype), values]


# Its results have no tangents: derivatives come from the series that is built on the basis.
decompose_p = define_on_batches("decompose", _evaluate, _abstract)
defoperator(
    decompose_p,
    lambda **params: None,
    batch_ndim=lambda a, *others, **params: a.ndim - 2,
    expand=_fused,
)
