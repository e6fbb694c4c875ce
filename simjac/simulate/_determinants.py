"""Sums over the modes of a large harmonic model, from sparse log-determinants.

K is the mass-weighted Hessian, and Q holds the motions to leave out. A spring on one coordinate
for each of those, in the columns E, makes B = K + EEᵀ regular. With R = [E Q] and D = diag(1, 0),

    det(K away from Q) = ± det B · det(D − RᵀB⁻¹R),

and the two factors also share its negative eigenvalues. That holds whether or not KQ is zero, so
all its derivatives hold too. B is factorised unweighted, where it has the Hessian's own pattern.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.sparse import BCOO

from simjac import linalg
from simjac.simulate._harmonic import Harmonic, free_motions, orthonormal, own_blocks, per_particle
from simjac.sparse._algebra import Demand, inverse_form, logdet_p, negative_p, solve_p
from simjac.sparse._entries import coordinates, times

_INVERSE_ITERATIONS = 4

_frozen = jax.lax.stop_gradient


class Vibrations(NamedTuple):
    """K, in units of a bound on its eigenvalues."""

    entries: Array  # the Hessian's, and then a block for each particle
    rows: Array
    cols: Array
    root: Array  # as in `Weighting`
    massless: Array
    left_out: Array  # Q: orthonormal, but for columns of zeros
    pins: Array  # E, which has zeros in the same columns


def _with_blocks(entries: Array, blocks: Array) -> Array:
    return entries.at[len(entries) - blocks.size :].add(blocks.ravel())


def _places_of_blocks(n: int, width: int) -> tuple[Array, Array]:
    particle, row, column = (
        jax.lax.broadcasted_iota("int32", (n, width, width), i) for i in range(3)
    )
    return (particle * width + row).ravel(), (particle * width + column).ravel()


def _pins(left_out: Array) -> Array:
    """The coordinates that best hold these motions, by a pivoted QR."""
    size, count = left_out.shape
    used = jnp.any(left_out != 0, axis=0)
    chosen = jax.scipy.linalg.qr(left_out.T, mode="r", pivoting=True)[1][:count]
    chosen = jnp.where(used, chosen[jnp.cumsum(used) - 1], -1)
    return (jnp.arange(size)[:, None] == chosen[None]).astype(left_out.dtype)


def vibrations(model: Harmonic, saddle: bool) -> tuple[Vibrations, Array, Array]:
    """K; the bound on its eigenvalues; and at a saddle the lowest of them, which Q then holds."""
    root, inverse, massless = model.weights
    (n, width, _), (rows, cols) = root.shape, coordinates(model.hessian)

    def weighted(entries: Array, blocks: Array, x: Array) -> Array:
        return per_particle(blocks.mT, times(entries, rows, cols, per_particle(blocks, x)))

    sizes = _frozen((abs(model.entries), abs(inverse), jnp.ones_like(model.free[:, :1])))
    top = weighted(*sizes).max()
    top = jnp.where(top > 0, top, 1)
    free = free_motions(model, weighted(model.entries, inverse, model.held).T)

    blocks = jnp.zeros_like(root)
    if width == 6:  # The energy ignores a turn without inertia, so only its own body can feel it.
        visible = jnp.eye(width, dtype=root.dtype)[None] - inverse @ massless @ root
        own = own_blocks(model.hessian, n, width)
        blocks = visible.mT @ own @ visible - own
    entries = jnp.concatenate([model.entries, blocks.ravel()]) / top
    places = _places_of_blocks(n, width)
    ends = [jnp.concatenate(parts) for parts in zip((rows, cols), places)]

    lowest = jnp.zeros_like(top)
    if saddle:
        # eigsh would raise on a NaN, even under jit, and the caller has a fault for it already.
        lifted, mass = _with_blocks(entries, root.mT @ massless @ root), (root.mT @ root).ravel()
        a, m = (
            BCOO(
                (jnp.where(jnp.isfinite(data), data, fill), jnp.stack(at, 1)),
                shape=(n * width,) * 2,
            )
            for data, at, fill in ((lifted, ends, 0), (mass, places, places[0] == places[1]))
        )
        w, v = linalg.eigsh(a, 1, m, which="SA")
        lowest, free = _frozen(w[0]), orthonormal(jnp.hstack([free, per_particle(root, v)]))
    pins = _pins(_frozen(free))
    return Vibrations(entries, ends[0], ends[1], root, massless, free, pins), top, lowest


class _Bordered(NamedTuple):
    logdet: Array
    matrix: tuple[Array, Array, Array]  # B
    border: Array  # R
    corner: Array  # D − RᵀB⁻¹R


def _demand(k: Vibrations) -> Demand:
    return Demand(None, len(k.left_out), trusted=True)


def _bordered(k: Vibrations, scale: Array, shift: float) -> _Bordered:
    """For scale · K + shift."""
    (n, width, _), spring = k.root.shape, _frozen(scale) + shift
    eye = jnp.eye(width, dtype=k.root.dtype)[None]
    added = shift * eye + spring * (k.massless + eye * k.pins.sum(axis=1).reshape(n, width, 1))
    matrix = _with_blocks(scale * k.entries, k.root.mT @ added @ k.root), k.rows, k.cols
    border = per_particle(k.root.mT, jnp.sqrt(spring) * jnp.hstack([k.pins, k.left_out]))
    used = k.pins.sum(axis=0)
    corner = jnp.diag(jnp.append(jnp.ones_like(used), used - 1))
    corner -= inverse_form(_demand(k), *matrix, border)

    logdet = logdet_p.bind(*matrix, demand=_demand(k)) + jnp.linalg.slogdet(corner)[1]
    logdet -= 2 * jnp.linalg.slogdet(k.root)[1].sum() + used.sum() * jnp.log(spring)
    n_massless = jnp.round(jnp.trace(_frozen(k.massless), axis1=1, axis2=2)).sum()
    return _Bordered(logdet - n_massless * jnp.log(spring + shift), matrix, border, corner)


def survey(k: Vibrations) -> tuple[Array, Array, Array]:
    """Σ ln |λ| over the modes; the least |λ|, or up to a few times that; how many λ are negative.

    Each is NaN if K is too near singular to tell.
    """
    found = _bordered(k, jnp.ones((), k.root.dtype), 0.0)
    (_, matrix, border, corner), root = _frozen(found), _frozen(k.root)
    solve = partial(solve_p.bind, *matrix, transpose=False, demand=_demand(k))
    response = solve(border)

    def iterate(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        b = per_particle(root.mT, state[0])
        x = per_particle(root, solve(b) + response @ jnp.linalg.solve(corner, response.T @ b))
        return x / jnp.linalg.norm(x), 1 / jnp.linalg.norm(x)

    start = np.random.default_rng(0).standard_normal((len(border), 1))
    state = jnp.asarray(start / np.linalg.norm(start), root.dtype), jnp.ones((), root.dtype)
    least = jax.lax.fori_loop(0, _INVERSE_ITERATIONS, iterate, state)[1]
    in_corner = jnp.sum(jnp.linalg.eigvalsh(corner) < 0) - len(corner) // 2
    negative = negative_p.bind(*matrix, demand=_demand(k)) + in_corner.astype(root.dtype)
    return found.logdet, least, negative


def shifted_logs(k: Vibrations, scales: Array) -> Array:
    """Σ ln(1 + scale · λ) over the modes, for each scale."""
    return jax.lax.map(lambda scale: _bordered(k, scale, 1.0).logdet, scales)
