"""A quantum oscillator's free energy as a short series of logarithms.

With y = (ħω/kT)², that energy over kT is ½ ln y + Σₖ ln(1 + y / (2πk)²), a sum over Matsubara's
frequencies. On a range of y, a few poles stand in for them all, as in Gauss quadrature. Summed over
modes, each term is then a log-determinant. Here s = y / (its greatest value) runs up to 1.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SAMPLES = 96
_EXACT_TERMS = 200
_MOST_POLES = {32: 14, 64: 32}  # by bits; enough for any spectrum that the type can resolve


def oscillator(square: jax.Array) -> jax.Array:
    """One oscillator's free energy over kT, as a function of (ħω/kT)²."""
    ratio = jnp.sqrt(square)
    return ratio / 2 + jnp.log(-jnp.expm1(-ratio))


def _samples(least: Any) -> Any:
    """Chebyshev's points in ln s."""
    powers = (1 + np.cos(np.pi * (np.arange(_SAMPLES) + 0.5) / _SAMPLES)) / 2
    return least ** powers.astype(least.dtype)


def _frequencies(largest: float, exact_terms: int) -> tuple[np.ndarray, np.ndarray]:
    """Matsubara's poles in s, and how often each counts. An integral replaces the later ones."""
    start = np.log(exact_terms + 0.5)
    panels = np.arange(start, max(start, np.log(largest) / 2) + 18, 0.5)
    nodes, weights = np.polynomial.legendre.leggauss(5)
    k = np.exp(panels[:, None] + (nodes + 1) / 4)
    counts = np.append(np.ones(exact_terms), k * weights / 4)
    return (2 * np.pi * np.append(np.arange(1, exact_terms + 1), k)) ** 2 / largest, counts


def _error(s: np.ndarray, poles: np.ndarray, largest: np.ndarray) -> float:
    """Of the best series with these poles, for the worst of the ranges that end at `largest`."""
    ratio = np.sqrt(np.outer(s, largest))
    terms = np.column_stack([np.ones_like(s), np.log(s), np.log1p(s[:, None] / poles)])
    size = 1 + ratio.max(axis=1, keepdims=True)
    basis, exact = np.linalg.qr(terms / size)[0], (ratio / 2 + np.log(-np.expm1(-ratio))) / size
    return float(np.max(np.abs(exact - basis @ (basis.T @ exact)) * size / (1 + ratio)))


def _choose(most: int, is_shared: bool, *operands: Any) -> tuple[np.ndarray, np.int32]:
    dtype = operands[0].dtype
    least, coldest, hottest = (float(np.asarray(x)) for x in operands)
    poles = np.ones(1)
    if 0 < least < 1 and 0 < hottest <= coldest < np.inf:
        s, middle = _samples(np.float64(least)), least**0.5
        largest = np.geomspace(hottest / 2, coldest, 12) if is_shared else np.array([coldest])
        t, counts = _frequencies(coldest, 0 if is_shared else _EXACT_TERMS)
        # The series' slope is Σ counts / (t + s). Ritz values of t, from the space that best holds
        # the vectors 1 / (t + s), make its error the square of theirs.
        vectors = np.sqrt(counts * (t + middle))[:, None] / (t[:, None] + s)
        space = np.linalg.svd(vectors / np.linalg.norm(vectors, axis=0), full_matrices=False)[0]
        projected = space.T @ (space / (t + middle)[:, None])
        for count in range(1, most + 1):
            poles = np.maximum(1 / np.linalg.eigvalsh(projected[:count, :count]) - middle, t[0])
            if _error(s, poles, largest) < max(1e-11, 2 * np.finfo(dtype).eps):
                break
    return np.pad(poles, (0, most - len(poles)), "edge").astype(dtype), np.int32(len(poles))


def choose_poles(least: Any, coldest: Any, hottest: Any, is_shared: bool) -> tuple[Any, Any]:
    """The poles for s from `least` to 1, with the last repeated as padding, and their number.

    `coldest` and `hottest` are the y at s = 1. Poles that several temperatures share cannot be the
    best for each, so more are needed.
    """
    most = _MOST_POLES[jnp.finfo(least.dtype).bits]
    shapes = jax.ShapeDtypeStruct((most,), least.dtype), jax.ShapeDtypeStruct((), np.int32)
    choose = lambda *operands: _choose(most, is_shared, *operands)
    operands = jax.lax.stop_gradient((least, coldest, hottest))
    return jax.pure_callback(choose, shapes, *operands, vmap_method="sequential")


def weights(least: jax.Array, poles: jax.Array, count: Any, largest: jax.Array) -> jax.Array:
    """Of 1, ln s and each ln(1 + s / pole), in a column for each of `largest`, by least squares."""
    s = _samples(least)[:, None]
    size = 1 + jnp.sqrt(s * jax.lax.stop_gradient(largest.max()))
    unused = jnp.arange(-2, len(poles)) >= count
    terms = jnp.hstack([jnp.ones_like(s), jnp.log(s), jnp.log1p(s / poles[None])])
    # The ridge stops rounding from giving a huge weight to a term that is nearly zero.
    ridge = jnp.diag(jnp.where(unused, 1, jnp.finfo(s.dtype).eps / size.max()))
    terms = jnp.vstack([jnp.where(unused[None], 0, terms / size), ridge])
    q, r = jnp.linalg.qr(jax.lax.stop_gradient(terms))
    exact = oscillator(s * largest[None]) / size
    return jax.scipy.linalg.solve_triangular(r, q[:_SAMPLES].T @ exact)
