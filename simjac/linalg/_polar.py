"""The polar decomposition, whose derivatives divide by sums of singular values, not by gaps."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from simjac._common.refusal import or_nan, report
from simjac.linalg._clusters import tolerances
from simjac.linalg._decompose import not_finite, not_finite_message
from simjac.linalg._matrices import adjoint, as_matrices, hermitian_part, matmul
from simjac.linalg._series import Order, displacement, expand

_SINGULAR = (
    "polar: `x` is singular (rank deficient), so its factors have no derivative. For the best "
    "rotation between planar point sets, use sj.rigid.fit."
)


def _isometry(order: Order, x: Array, *frozen: Array) -> list[Array]:
    """The series of the factor u, for a matrix with at least as many rows as columns."""
    u, sigma, vh = jax.lax.stop_gradient(frozen)
    if order.matrices == 0:
        return [matmul(u, vh)]
    rows, n = x.shape
    singular = jnp.any(sigma <= tolerances(rows, x.dtype).cluster * sigma[:1])
    sigma = or_nan(report(singular, _SINGULAR, "warn"), sigma).astype(x.dtype)[None, :]

    moved = u * sigma + matmul(displacement(x), adjoint(vh))
    for _ in range(order.matrices):  # Newton's method with a frozen Jacobian gains one order a pass
        p = matmul(adjoint(u), moved)
        step = matmul(u, (p - adjoint(p)) / (sigma + sigma.T))
        if rows > n:
            step += (moved - matmul(u, p)) / sigma
        u = u + step
        if order.matrices > 1:
            u = 1.5 * u - 0.5 * matmul(u, matmul(adjoint(u), u))
    return [matmul(u, vh)]


def polar(x: ArrayLike) -> tuple[Array, Array]:
    """Factors x = u p, with exact derivatives of every order, at repeated singular values too.

    Args:
        x: real or complex, of shape (..., m, n). If it is singular, the factors are valid but
            their derivatives are NaN.

    Returns:
        `u`, shaped like `x`, with orthonormal columns (or rows, if m < n), and the Hermitian
        positive semidefinite `p`, of shape (..., n, n). `u` is a reflection if det x < 0.
    """
    (matrix,) = as_matrices("polar", square=False, x=x)
    wide = matrix.shape[-2] < matrix.shape[-1]
    tall = adjoint(matrix) if wide else matrix
    frozen = jax.lax.stop_gradient(tall)
    bad = report(not_finite(frozen), not_finite_message("polar", "x"), "error")
    left, sigma, vh = jnp.linalg.svd(jnp.where(bad, 1, frozen), full_matrices=False)
    others = [or_nan(bad, left), sigma, vh]
    (u,) = expand("polar", _isometry, [tall], others, [(tall.shape[-2:], tall.dtype)], about=())
    u = adjoint(u) if wide else u
    return u, hermitian_part(matmul(adjoint(u), matrix))
