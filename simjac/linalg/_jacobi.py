"""Plane rotations for real 2 x 2 and 3 x 3 matrices, as arithmetic across the batch."""

from functools import reduce
from itertools import combinations

import jax
import jax.numpy as jnp
from jax import Array

Entries = dict[tuple[int, int], Array]


def _matters(a: Entries, p: int, q: int) -> Array:
    smaller = jnp.minimum(jnp.abs(a[p, p]), jnp.abs(a[q, q]))
    return jnp.abs(a[p, q]) > float(jnp.finfo(smaller.dtype).eps) / 4 * smaller


def _rotate(a: Entries, v: Entries, n: int, p: int, q: int, per_unit: Array) -> None:
    """Zeroes a[p, q]. A converged matrix is left as it is, so its batch cannot affect it."""
    half_gap, coupling = (a[q, q] / 2 - a[p, p] / 2) * per_unit, a[p, q] * per_unit
    square = half_gap**2 + coupling**2
    turns = _matters(a, p, q) & (square > jnp.finfo(square.dtype).tiny)
    # The tangent is opposite / adjacent. This form of it needs only one division.
    radius = jnp.sqrt(square)
    opposite, adjacent = jnp.where(half_gap < 0, -coupling, coupling), jnp.abs(half_gap) + radius
    per_length = 1 / jnp.sqrt(adjacent**2 + coupling**2)
    c, s = jnp.where(turns, adjacent * per_length, 1), jnp.where(turns, opposite * per_length, 0)
    c -= c * ((c - 1) * (c + 1) + s * s) / 2  # or small turns would change the vectors' lengths
    t = jnp.where(turns, s * (2 * radius * per_length), 0)
    a[p, p], a[q, q] = a[p, p] - t * a[p, q], a[q, q] + t * a[p, q]
    a[p, q] = jnp.zeros_like(t)
    for r in range(n):
        v[r, p], v[r, q] = c * v[r, p] - s * v[r, q], s * v[r, p] + c * v[r, q]
        if r not in (p, q):
            rp, rq = (min(r, p), max(r, p)), (min(r, q), max(r, q))
            a[rp], a[rq] = c * a[rp] - s * a[rq], s * a[rp] + c * a[rq]


def jacobi_eigh(matrix: Array, unrolled: bool) -> tuple[Array, Array]:
    """Ascending eigenvalues, and eigenvectors in columns, from the upper triangle."""
    n = matrix.shape[-1]
    # Convergence is faster than quadratic: this is one sweep more than the worst case needs.
    sweeps = 1 if n == 2 else 5 if jnp.finfo(matrix.dtype).bits == 64 else 4
    pairs = list(combinations(range(n), 2))
    a = {(i, j): matrix[..., i, j] for i in range(n) for j in range(i, n)}
    v = {(i, j): jnp.full_like(a[0, 0], i == j) for i in range(n) for j in range(n)}
    tiny = jnp.finfo(matrix.dtype).tiny
    per_unit = 1 / jnp.clip(reduce(jnp.maximum, map(jnp.abs, a.values())), tiny, 1 / tiny)

    def unfinished(state: tuple[int, Entries, Entries]) -> Array:
        count, a, _ = state
        left = reduce(jnp.logical_or, (_matters(a, p, q) for p, q in pairs))
        return (count < sweeps) & jnp.any(left)

    def sweep(state: tuple[int, Entries, Entries]) -> tuple[int, Entries, Entries]:
        count, a, v = state[0], dict(state[1]), dict(state[2])
        for p, q in pairs:
            _rotate(a, v, n, p, q, per_unit)
        return count + 1, a, v

    if unrolled:
        for _ in range(sweeps):
            _, a, v = sweep((0, a, v))
    else:
        _, a, v = jax.lax.while_loop(unfinished, sweep, (0, a, v))

    columns = [[a[j, j], *(v[i, j] for i in range(n))] for j in range(n)]
    for p, q in pairs:
        swap = columns[p][0] > columns[q][0]
        columns[p], columns[q] = (
            [jnp.where(swap, y, x) for x, y in zip(columns[p], columns[q])],
            [jnp.where(swap, x, y) for x, y in zip(columns[p], columns[q])],
        )
    w, *rows = (jnp.stack(row, axis=-1) for row in zip(*columns))
    return w, jnp.stack(rows, axis=-2)


def givens_q(x: Array) -> Array:
    """The Q of a QR factorisation."""
    n = x.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(n, dtype=x.dtype), x.shape)
    rows = list(jnp.unstack(jnp.concatenate([x, identity], axis=-1), axis=-2))
    for p, q in combinations(range(n), 2):
        keep, remove = rows[p][..., p, None], rows[q][..., p, None]
        unit = jnp.maximum(jnp.abs(keep), jnp.abs(remove))
        c, s = jnp.where(remove == 0, 1, keep / unit), jnp.where(remove == 0, 0, remove / unit)
        norm = jnp.sqrt(c * c + s * s)
        c, s = c / norm, s / norm
        rows[p], rows[q] = c * rows[p] + s * rows[q], c * rows[q] - s * rows[p]
    return jnp.stack([row[..., n:] for row in rows], axis=-1)
