"""`eigh` and `eigvalsh`."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from simjac._common.refusal import check_mode
from simjac.linalg._decompose import Spectrum, decompose, spectral_norm
from simjac.linalg._guard import guard
from simjac.linalg._matrices import adjoint, as_matrices, diagonal_matrix, is_small, matmul
from simjac.linalg._perturbation import first_order, higher_order, in_basis
from simjac.linalg._series import Order, displacement, expand
from simjac.linalg._signs import align, anchors


def _keep_phases(v: Array, reference: Array | None, turn: Array, order: int) -> Array:
    """Adds to `turn` the change of phase that keeps complex vectors in the convention."""
    identity = jnp.eye(len(v), dtype=v.dtype)
    anchor = matmul(adjoint(v), anchors(v, reference))
    if order > 1:
        return align(identity + turn, anchor) - identity
    # Written out, so that a loss which ignores phases sends back exact zeros, and no rounding
    # noise for a small gap to amplify.
    frozen = jax.lax.stop_gradient(anchor)
    change = jnp.sum(jnp.conj(frozen) * turn + jnp.conj(displacement(anchor)) * identity, axis=0)
    angle = change.imag / jnp.sum(frozen * identity, axis=0).real
    return turn - 1j * diagonal_matrix(angle)


def _series(
    names: tuple[str, ...], mode: str, vectors: bool, order: Order, *operands: Array
) -> list[Array]:
    given = dict(zip(names, operands))
    spectrum = Spectrum(*jax.lax.stop_gradient(operands[len(names) :]))
    w, v, _ = spectrum
    if "b" not in given:  # cheaper to find again than to store, in a batch of small matrices
        spectrum = spectrum._replace(scale=spectral_norm(w))
    if order.matrices:
        e = in_basis(v, given["a"])
        s = in_basis(v, given["b"]) if "b" in given else None
        if order.matrices == 1:
            shift, turn = first_order(spectrum, e, s)
        else:
            shift, turn = higher_order(spectrum, e, s, order.matrices)
        if vectors and jnp.iscomplexobj(v):
            turn = _keep_phases(v, given.get("reference"), turn, order.matrices)
        shift, turn = guard(spectrum, shift, turn, mode=mode, vectors=vectors, order=order.matrices)
        w, v = w + shift, (v + matmul(v, turn) if vectors else v)
    return [w, v] if vectors else [w]


def _solve(
    caller: str, a: Array, b: Array | None, reference: Array | None, mode: str, vectors: bool
) -> list[Array]:
    check_mode(mode)
    spectrum = decompose(caller, a, b, reference, settle=True)
    # A real reference only chooses signs, which have no derivative.
    variables = {"a": a, "b": b, "reference": reference if jnp.iscomplexobj(a) else None}
    given = {name: x for name, x in variables.items() if x is not None}
    n = a.shape[-1]
    results = [((n,), spectrum.w.dtype), ((n, n), a.dtype)]
    series = partial(_series, tuple(given), mode, vectors)
    operands, about = list(given.values()), (tuple(given), mode)
    return expand("eigh", series, operands, spectrum, results[: 1 + vectors], is_small(a), about)


def eigh(
    a: ArrayLike,
    b: ArrayLike | None = None,
    *,
    reference: ArrayLike | None = None,
    degenerate: str = "nan",
) -> tuple[Array, Array]:
    """Solves a v = b v diag(w), with stable signs, and derivatives that are right or NaN.

    Args:
        a: real symmetric or complex Hermitian, of shape (..., n, n). Only (a + a^H) / 2 is used.
        b: Hermitian positive definite; the identity by default.
        reference: a basis, in columns, to which signs, phases and the bases of repeated
            eigenvalues are aligned. Along a trajectory, pass the previous `v`.
        degenerate: what happens to a derivative that repeated eigenvalues make undefined or
            unreliable. "nan" makes it NaN, with a warning outside jit. "raise" is an error, under
            jit too. "mask" checks nothing: the caller vouches that the result depends only on
            each cluster's subspace and on the sum of its eigenvalues.

    Returns:
        The ascending eigenvalues `w`, and the eigenvectors in the columns of `v`, with
        v^H b v = 1.

    Raises:
        ValueError: for a wrong shape, an entry that is not finite, or a `b` that is not positive
            definite. Under jit the last two give NaN.
    """
    matrix, metric = as_matrices("eigh", a=a, b=b)
    basis = None
    if reference is not None:
        # The reference must not change the precision of the result.
        basis = as_matrices("eigh", a=matrix, reference=reference)[1]
        if jnp.iscomplexobj(basis) and not jnp.iscomplexobj(matrix):
            raise ValueError("eigh needs a real `reference` for a real matrix, but it is complex.")
        basis = basis.astype(matrix.dtype)
        matrix, metric, basis = as_matrices("eigh", a=matrix, b=metric, reference=basis)
    w, v = _solve("eigh", matrix, metric, basis, degenerate, vectors=True)
    return w, v


def eigvalsh(a: ArrayLike, b: ArrayLike | None = None, *, degenerate: str = "nan") -> Array:
    """The ascending eigenvalues alone; see `eigh`."""
    matrix, metric = as_matrices("eigvalsh", a=a, b=b)
    return _solve("eigvalsh", matrix, metric, None, degenerate, vectors=False)[0]
