"""The Ewald sum of point charges, in units that make the cell and the charges near one.

The splitting parameter follows the volume, so the number of terms depends on the number of charges
and hardly on the cell, and can be fixed before a traced cell is known. Both sums are switched off
smoothly, so the energy has no jump where a term leaves one, and keeps the crystal's symmetry.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf, erfc

from simjac import _lattice
from simjac._common.refusal import nan_where
from simjac._periodic import all_known, lattice_vectors, on_host, reciprocal, rounded_up, volume

_TAPER = 2.0  # terms fade out while their Gaussian falls by this many powers of e
_MARGIN = 4.0  # powers of e beyond the tolerance, for the taper and for shells of many terms
_MOST_TERMS = 200_000_000  # charges times wave vectors


@jax.jit
def _simjac_ewald_sum(total: jax.Array, moments: jax.Array) -> jax.Array:
    """Shows `phonons` the sum, its dipole over the root of the volume, and a mix of its charges."""
    return total * 1


MARK = "_simjac_ewald_sum"


def window(left: jax.Array) -> jax.Array:
    """Rises from 0 at `left` = 0 to 1, with three continuous derivatives."""
    t = left / _TAPER
    rising = (t * t) ** 2 * (35 + t * (-84 + t * (70 - 20 * t)))
    return jnp.where(t >= 1, 1, jnp.where(t <= 0, 0, rising))


class _Plan(NamedTuple):
    """Lengths are in units of the cube root of the volume."""

    last: float  # the exponent of the Gaussians at both cutoffs
    alpha: float
    sites: int  # of one body, whose charges do not act on each other

    @property
    def radius(self) -> float:
        return math.sqrt(self.last) / self.alpha

    @property
    def wavenumber(self) -> float:
        """The reciprocal cutoff, over 2π."""
        return math.sqrt(self.last) * self.alpha / math.pi


def _forwards(shift: np.ndarray) -> np.ndarray:
    """One of each two opposite vectors."""
    return np.sign(shift) @ np.array([4, 2, 1]) > 0


def _filled(rows: np.ndarray, size: int | None) -> np.ndarray:
    """With a last column that is 1, and 0 in the padding."""
    if size is not None and len(rows) > size:
        raise ValueError(
            f"The Ewald sum needs {len(rows)} terms, but jit had to fix their number early, at "
            f"{size}. That happens in a very long or mostly empty cell. Pass room= with a factor "
            f"of at least {1.1 * len(rows) / size:.2g} on the present one."
        )
    result = np.zeros((size or rounded_up(len(rows)), rows.shape[1] + 1), np.int32)
    result[: len(rows), :-1], result[: len(rows), -1] = rows, 1
    return result


def _pairs(x: np.ndarray, cell: np.ndarray, plan: _Plan, size: int | None) -> list[np.ndarray]:
    side = _lattice.spacing(_lattice.checked_cell(cell), 1)
    i, j, shift, distance = _lattice.search(x, cell, plan.radius * side)
    is_own = (i // plan.sites == j // plan.sites) & ~shift.any(axis=1)
    kept = ((i < j) | ((i == j) & _forwards(shift))) & ~is_own
    if len(close := np.flatnonzero(kept & (distance < 1e-6 * side / len(x) ** (1 / 3)))):
        a, b = i[close[0]] // plan.sites, j[close[0]] // plan.sites
        raise ValueError(
            f"A charge of particle {a} overlaps the image {shift[close[0]].tolist()} of one of "
            f"particle {b}. Remove the duplicate; an atom on a face of the cell is listed once."
        )
    return [_filled(np.column_stack([i, j, shift])[kept], size)]


def _waves(cell: np.ndarray, plan: _Plan, size: int | None) -> list[np.ndarray]:
    cell = _lattice.checked_cell(cell)
    reach = plan.wavenumber / _lattice.spacing(cell, 1)
    shift = _lattice.search(np.zeros((1, 3)), np.linalg.inv(cell).T, reach)[2]
    return [_filled(shift[_forwards(shift)], size)]


def _terms(find: Any, plan: _Plan, shape: tuple[int, int], *geometry: Any) -> tuple[Any, Any]:
    if (values := all_known(*geometry)) is not None:
        return find(*values, plan, None)[0], np.False_
    (found,), failed = on_host(find, (plan, shape[0]), (shape,), "warn", *geometry)
    return found, failed


@partial(jax.jit, static_argnums=0)
def _sum(plan: _Plan, x: Any, cell: Any, charges: Any, pairs: Any, waves: Any) -> jax.Array:
    size = volume(cell)
    alpha = plan.alpha / jnp.cbrt(size)

    i, j, counts = pairs[:, 0], pairs[:, 1], pairs[:, 5] > 0
    d = x[j] - x[i] + jnp.sum(pairs[:, 2:5, None].astype(x.dtype) * cell[None], axis=1)
    square = jnp.where(counts, jnp.sum(d * d, axis=1), 1)
    r = jnp.sqrt(square)
    screened = erfc(alpha * r) / r * window(plan.last - alpha * alpha * square)
    near = jnp.sum(jnp.where(counts, charges[i] * charges[j] * screened, 0))

    k, counts = 2 * np.pi * lattice_vectors(waves[:, :3], reciprocal(cell)), waves[:, 3] > 0
    square = jnp.where(counts, jnp.sum(k * k, axis=1), 1)
    power = square / (4 * alpha * alpha)
    kernel = jnp.where(counts, jnp.exp(-power) / square * window(plan.last - power), 0)
    phases = jnp.sum(k[:, None] * (x - jax.lax.stop_gradient(x[:1]))[None], axis=2)
    real, imaginary = (jnp.sum(f(phases) * charges[None], axis=1) for f in (jnp.cos, jnp.sin))
    far = 4 * np.pi / size * jnp.sum(kernel * (real * real + imaginary * imaginary))

    # The smooth sum holds each charge's action on itself, and on the others of its body.
    at_zero = 2 * alpha / math.sqrt(math.pi)
    own = at_zero / 2 * jnp.sum(charges * charges)
    if plan.sites > 1:
        a, b = np.triu_indices(plan.sites, 1)
        bodies, q = x.reshape(-1, plan.sites, 3), charges.reshape(-1, plan.sites)
        square = jnp.sum((bodies[:, a] - bodies[:, b]) ** 2, axis=2)
        r = jnp.sqrt(jnp.where(square > 0, square, 1))
        close = at_zero * (1 - alpha * alpha * square / 3)
        own += jnp.sum(q[:, a] * q[:, b] * jnp.where(square > 0, erf(alpha * r) / r, close))
    # This is zero, but without it second derivatives by the charges would depend on alpha.
    own += np.pi / 2 * jnp.sum(charges) ** 2 / (size * alpha * alpha)
    dipole = jnp.sum(charges[:, None] * x, axis=0) / jnp.sqrt(size)
    mix = jnp.sum(charges * np.random.default_rng(0).uniform(-1, 1, len(x)).astype(x.dtype))
    return _simjac_ewald_sum(near + far - own, jnp.append(dipole, mix))


def ewald_sum(
    x: jax.Array, cell: jax.Array, charges: jax.Array, sites: int, tol: float, room: float
) -> jax.Array:
    """Of `(n, 3)` charges, of which each run of `sites` is one body."""
    n, last = len(x), _MARGIN - math.log(max(tol, float(jnp.finfo(x.dtype).eps)))
    # The two sums cost about the same at this width, for which each has n^1.5 terms.
    plan = _Plan(last, 2.3 * n ** (1 / 6), sites)
    ball = lambda radius: 2 / 3 * math.pi * radius**3
    waves = rounded_up(room * (1.15 * ball(plan.wavenumber) + 32))
    mean = n * n * ball(plan.radius)
    pairs = rounded_up(room * (1.15 * mean + min(n * n / 2, mean) + 16 * n))
    if n * waves > _MOST_TERMS or pairs > _lattice.MOST_PAIRS:
        raise ValueError(
            f"An Ewald sum of {n} charges to this tolerance is past the memory limit of "
            f"{_MOST_TERMS:.3g} terms. Use fewer charges, or a larger tol."
        )
    near, no_pairs = _terms(_pairs, plan, (pairs, 6), x, cell)
    far, no_waves = _terms(_waves, plan, (waves, 4), cell)
    return nan_where(no_pairs | no_waves, _sum(plan, x, cell, charges, near, far))
