"""A quantum oscillator's free energy as a short series of logarithms.

With y = (ħω/kT)², that energy over kT is ½ ln y + Σₖ ln(1 + y / (2πk)²), a sum over Matsubara's
frequencies. On a range of y, a few poles stand in for them all, as in Gauss quadrature. Summed over
modes, each term is then a log-determinant. Here s = y / (its greatest value) runs up to 1.

A heat capacity is the series' second derivative by the temperature, so that must fit too. Where
most modes are warm, the poles move with the temperature, as Matsubara's do. Where most are frozen,
only the weights do, which keeps the large zero-point energy out of that derivative.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_SAMPLES, _REACH = 96, 2
_EXACT_TERMS = 200
_MOST_POLES = {32: 20, 64: 40}  # by bits; enough for any spectrum that the type can resolve
_CAPACITY_ERROR = {32: 1e-4, 64: 1e-8}  # for each mode, in units of Boltzmann's constant


class Poles(NamedTuple):
    places: Any  # in s, with the last repeated as padding
    used: Any  # their number
    do_move: Any


def _thermal(ratio: jax.Array) -> jax.Array:
    return jnp.log(-jnp.expm1(-ratio))


def oscillator(square: jax.Array) -> jax.Array:
    """One oscillator's free energy over kT, as a function of (ħω/kT)²."""
    ratio = jnp.sqrt(square)
    return ratio / 2 + _thermal(ratio)


def _samples(least: Any) -> Any:
    """Chebyshev's points in ln s. They go past 1, as a fit's slopes are worst at its ends."""
    powers = (1 + np.cos(np.pi * (np.arange(_SAMPLES) + 0.5) / _SAMPLES)) / 2
    return _REACH * (least / _REACH) ** powers.astype(least.dtype)


def _frequencies(largest: float, exact_terms: int) -> tuple[np.ndarray, np.ndarray]:
    """Matsubara's poles in s, and how often each counts. An integral replaces the later ones."""
    start = np.log(exact_terms + 0.5)
    panels = np.arange(start, max(start, np.log(largest) / 2) + 18, 0.5)
    nodes, weights = np.polynomial.legendre.leggauss(5)
    k = np.exp(panels[:, None] + (nodes + 1) / 4)
    counts = np.append(np.ones(exact_terms), k * weights / 4)
    return (2 * np.pi * np.append(np.arange(1, exact_terms + 1), k)) ** 2 / largest, counts


def _ritz_values(s: np.ndarray, largest: float, exact_terms: int) -> Iterator[np.ndarray]:
    """One pole, then two, and so on."""
    (t, counts), middle = _frequencies(largest, exact_terms), s.min() ** 0.5
    # The series' slope is Σ counts / (t + s). Ritz values of t, from the space that best holds
    # the vectors 1 / (t + s), make its error the square of theirs.
    vectors = np.sqrt(counts * (t + middle))[:, None] / (t[:, None] + s)
    space = np.linalg.svd(vectors / np.linalg.norm(vectors, axis=0), full_matrices=False)[0]
    projected = space.T @ (space / (t + middle)[:, None])
    for count in range(1, len(projected) + 1):
        yield np.maximum(1 / np.linalg.eigvalsh(projected[:count, :count]) - middle, t[0])


def _excess(s: np.ndarray, poles: np.ndarray, largest: Any, do_move: bool, dtype: Any) -> float:
    """The best series' error over what is allowed, for the worst range that ends at `largest`."""
    ratio, info = np.sqrt(np.outer(s, largest)), np.finfo(dtype)
    terms = np.column_stack([np.ones_like(s), np.log(s), np.log1p(s[:, None] / poles)])
    size = 1 + ratio.max(axis=1, keepdims=True)
    q, r = np.linalg.qr(np.vstack([terms / size, np.eye(terms.shape[1]) * info.eps / size.max()]))
    fit = lambda values: np.linalg.solve(r, q[:_SAMPLES].T @ (values / size))
    exact = ratio / 2 + np.log(-np.expm1(-ratio))
    capacity = np.exp(-ratio) * (ratio / np.expm1(-ratio)) ** 2
    found, share = fit(exact), s[:, None] / (s[:, None] + poles)
    error = np.max(np.abs(terms @ found - exact) / (1 + ratio))
    moved = 2 * found[1] + share * (4 * share - 2) @ found[2:]
    missed = np.max(np.abs((moved if do_move else terms @ fit(capacity)) - capacity)[s <= 1])
    if do_move:  # rounding spoils the weights too, and its derivative grows in the same way
        missed *= max(1, info.eps / max(error, np.finfo(float).eps))
    return max(error / max(1e-11, 2 * info.eps), missed / _CAPACITY_ERROR[info.bits])


def _choose(most: int, is_shared: bool, *operands: Any) -> Poles:
    dtype = operands[0].dtype
    least, coldest, hottest = (float(np.asarray(x)) for x in operands)
    best, poles, do_move = np.inf, np.ones(1), False
    if 0 < least < 1 and 0 < hottest <= coldest < np.inf:
        s = _samples(np.float64(least))
        largest = np.geomspace(hottest / 2, coldest, 12) if is_shared else np.array([coldest])
        kinds = [False] if is_shared else [True, False]
        series = [_ritz_values(s, coldest, _EXACT_TERMS * moves) for moves in kinds]
        for _ in range(most):
            for moves, own in zip(kinds, map(next, series)):
                if (excess := _excess(s, own, largest, moves, dtype)) < best:
                    best, poles, do_move = excess, own, moves
            if best < 1:
                break
    places = np.pad(poles, (0, most - len(poles)), "edge").astype(dtype)
    return Poles(places, np.int32(len(poles)), np.bool_(do_move))


def choose_poles(least: Any, coldest: Any, hottest: Any, is_shared: bool) -> Poles:
    """For s from `least` to 1.

    `coldest` and `hottest` are the y at s = 1. Poles that several temperatures share cannot be the
    best for each, so more are needed.
    """
    most, spec = _MOST_POLES[jnp.finfo(least.dtype).bits], jax.ShapeDtypeStruct
    shapes = Poles(spec((most,), least.dtype), spec((), np.int32), spec((), bool))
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
    # The zero-point energy is fitted once, so that its error has no derivative.
    exact = jnp.hstack([jnp.sqrt(s) / 2, _thermal(jnp.sqrt(s * largest[None]))]) / size
    found = jax.scipy.linalg.solve_triangular(r, q[:_SAMPLES].T @ exact)
    return found[:, :1] * jnp.sqrt(largest[None]) + found[:, 1:]
