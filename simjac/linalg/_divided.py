"""Divided differences of any order, accurate whether the nodes are far apart, close or equal.

The quotient of two lower differences loses digits as its nodes close up. There, the difference of
order k is instead the mean of f^(k) / k! over a simplex of the nodes (Hermite and Genocchi), found
by quadrature. No gap decides between the two, since the scale on which f varies is unknown. The
quadrature is used where it has converged and the quotient does not contradict it, as at a jump.
"""

from collections.abc import Sequence
from math import factorial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simjac.linalg._clusters import tolerances
from simjac.linalg._scalar_function import ScalarFunction
from simjac.linalg._series import displacement

# Lobatto's five points on [-1, 1]. Simpson's three are among them, and estimate the error.
_POINTS = np.array([-1, -((3 / 7) ** 0.5), 0, (3 / 7) ** 0.5, 1])


def sort_indices(indices: Sequence[Array]) -> list[Array]:
    """Sorts across the arrays, entry by entry."""
    ordered = list(jnp.broadcast_arrays(*indices))
    for end in range(len(ordered) - 1, 0, -1):
        for i in range(end):
            pair = ordered[i], ordered[i + 1]
            ordered[i], ordered[i + 1] = jnp.minimum(*pair), jnp.maximum(*pair)
    return ordered


def _quotient(rise: Array, width: Array) -> Array:
    """Unused where the width is zero, but `jax_debug_nans` would still stop at a NaN."""
    return rise / jnp.where(width == 0, 1, width)


def _moments(nodes: Sequence[Array]) -> list[Array | float]:
    """The means of s ** p over the simplex of the ascending nodes, scaled to fill [-1, 1]."""
    width = nodes[-1] - nodes[0]
    inner = [2 * _quotient(x - nodes[0], width) - 1 for x in nodes[1:-1]]
    sums: list[Array | float] = [1.0, 0.0, 1.0, 0.0, 1.0]  # complete symmetric sums of -1 and 1
    for s in inner:
        for p in range(1, len(sums)):
            sums[p] = sums[p] + s * sums[p - 1]
    k = len(nodes) - 1
    return [
        total * (factorial(p) * factorial(k) / factorial(p + k)) for p, total in enumerate(sums)
    ]


def _mean(points: np.ndarray, values: Sequence[Array], moments: Sequence[Array | float]) -> Array:
    """The mean of the polynomial through the values."""
    weights = np.linalg.inv(np.vander(points, increasing=True)).T.tolist()
    centre = values[len(values) // 2]
    return centre + sum(
        sum(c * moment for c, moment in zip(row, moments)) * (value - centre)
        for row, value in zip(weights, values)
    )


def _at_fixed_parameters(
    f: ScalarFunction, theta: Array, w: Array, indices: Sequence[Array]
) -> Array:
    tolerance = tolerances(len(w), w.dtype)
    nodes = [w[i] for i in indices]
    at_eigenvalues = f.over(w, theta)
    table = [at_eigenvalues[..., i] for i in indices]
    for k in range(1, len(indices)):
        f = f.derivative(0)
        at_eigenvalues = f.over(w, theta)
        lower, table = table, []
        for first, (left, right) in enumerate(zip(lower, lower[1:])):
            span = nodes[first : first + k + 1]
            width = span[-1] - span[0]
            inside = [f.over(span[0] + width * (1 + s) / 2, theta) for s in _POINTS[1:-1].tolist()]
            ends = [at_eigenvalues[..., indices[first + step]] for step in (0, k)]
            values, moments = [ends[0], *inside, ends[1]], _moments(span)
            fine = _mean(_POINTS, values, moments) / factorial(k)
            coarse = _mean(_POINTS[::2], values[::2], moments) / factorial(k)

            reach = jnp.maximum(jnp.abs(span[0]), jnp.abs(span[-1]))
            size = jnp.abs(left) + jnp.abs(right) + jnp.abs(fine) * reach
            converged = jnp.abs(fine - coarse) * width <= 16 * tolerance.noise * size
            # Functions such as exp(x) - 1 have an absolute rounding error near their zeros.
            noise = tolerance.slack * size + jnp.minimum(16 * tolerance.noise, size / 8)
            consistent = jnp.abs(fine * width - (right - left)) <= noise
            use_quadrature = (width == 0) | (converged & consistent & jnp.isfinite(fine))
            table.append(jnp.where(use_quadrature, fine, _quotient(right - left, width)))
    return table[0]


def divided_differences(
    f: ScalarFunction, theta: Array, w: Array, indices: Sequence[Array], theta_order: int
) -> Array:
    """f[w[i], w[j], ...] for sorted index arrays, with `theta_order` derivatives in theta."""
    if len(indices) == 1:
        return f.over(w, theta)[indices[0]]
    # Each derivative of f in theta needs its own choice between quotient and quadrature.
    frozen = jax.lax.stop_gradient(theta)
    total = _at_fixed_parameters(f, frozen, w, indices)
    for m in range(1, theta_order + 1 if theta.size else 0):
        f = f.derivative(1)
        term = _at_fixed_parameters(f, frozen, w, indices)
        for _ in range(m):
            term = jnp.tensordot(displacement(theta), term, 1, precision="highest")
        total += term.astype(total.dtype) / factorial(m)
    return total


def indicator_differences(w: Array, start: int, stop: int, indices: Sequence[Array]) -> Array:
    """The divided differences of the function that is 1 on w[start:stop] and 0 on the rest."""
    sides = [(i >= start).astype(int) + (i >= stop).astype(int) for i in indices]
    table = [(side == 1).astype(w.dtype) for side in sides]
    for k in range(1, len(indices)):
        table = [
            jnp.where(
                sides[i] == sides[i + k], 0, _quotient(right - left, w[indices[i + k]] - w[first])
            )
            for i, (first, left, right) in enumerate(zip(indices, table, table[1:]))
        ]
    return table[0]
