"""A few ready energies, in plain JAX.

The pair energies take positions `(..., n, d)`, or a `RigidBody` with `points=`, in which case
they sum over the sites of different bodies. A parameter is one number, one for each atom (or each
site of a body), or a symmetric matrix with one for each pair of them. They share these keywords:

    points: the sites `(sites, 3)` in the body frame, or a jax-md point union.
    neighbor: the pairs of atoms (or bodies) to sum over, all by default. Either `(pairs, 2)`
        indices, padded with n, in which a pair counts once however often it is listed; or a jax-md
        neighbour list of any format. A stale one is made afresh, or else gives NaN.
    box: the side, or sides, of a periodic box; the nearest image counts. A matrix is a `cell`.
    cell: `(3, 3)`, with a lattice vector in each row; every image within the cutoff counts.
        `neighbor` may then be a list from `sj.crystal`.
    displacement: a jax-md displacement function, in place of `box`.
    cutoff, onset: between `onset` (0.8 `cutoff` by default) and `cutoff`, each pair's energy and
        force go smoothly to zero. Both may differ between pairs, as a parameter may.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from simjac._common.operands import folding, steep
from simjac._common.refusal import Fault, enforce, nan_where, refuse
from simjac._common.units import (
    cast,
    concrete,
    exponent,
    is_beyond,
    magnitude,
    out_of_range,
    scaled,
    shape_of,
)
from simjac._ewald import ewald_sum
from simjac._pairs import find_pairs, placed
from simjac._periodic import as_cell, as_centers, being_traced
from simjac.rigid._body import points_and_masses

__all__ = [
    "TIP4P_MASSES",
    "TIP4P_POINTS",
    "TIP4P_SYMBOLS",
    "TIP4P_WAVENUMBER",
    "coulomb",
    "ewald",
    "lennard_jones",
    "morse",
    "soft_spheres",
    "tip4p",
]


def _geometric(a: jax.Array, b: jax.Array) -> jax.Array:
    """Safe to differentiate beside a site that has no interaction."""
    absent, zeros = (a == 0) | (b == 0), jnp.where(a == 0, a, 0) + jnp.where(b == 0, b, 0)
    return jnp.where(absent, steep(zeros), jnp.sqrt(jnp.where(absent, 1, a * b)))


def _in_unit(given: Any, dtype: Any, unit: Any = None) -> tuple[jax.Array, Any]:
    """A parameter in a unit 2^k, by default near its size, and k."""
    if (crystal := being_traced.get()) and given is crystal.cell:
        raise TypeError(
            "A ready energy was given the cell in place of a parameter. Wrap it, as in "
            "lambda x, cell: lennard_jones(x, cell=cell, cutoff=2.5)."
        )
    with folding(given):
        value = cast(given, dtype)
        unit = exponent(magnitude(given), dtype, roughly=True) if unit is None else unit
        return scaled(value, -unit), unit


def _well(
    pair_energy: Callable[..., jax.Array],
    x: Any,
    epsilon: Any,
    sigma: Any,
    alpha: Any = 0.0,
    *,
    is_rate: bool = False,
    is_contact: bool = False,
    options: dict[str, Any],
) -> jax.Array:
    """Σ pair_energy(r², ε, σ, α). α may be a rate, per length, and σ the range of a contact."""
    pairs = find_pairs(x, **options, contact=magnitude(sigma) if is_contact else None)
    depth, energy = _in_unit(epsilon, pairs.dtype)
    size, length = _in_unit(sigma, pairs.dtype)
    power, _ = _in_unit(alpha, pairs.dtype, -length if is_rate else 0)
    if depth.ndim == 1:
        with folding(depth):
            message = "An epsilon for each atom mixes geometrically, so none may be negative."
            depth = nan_where(refuse(jnp.any(depth < 0), message), depth)
    depth, size = pairs.mixed("epsilon", depth, _geometric), pairs.mixed("sigma", size)
    # Padding lies beyond the core, where no energy overflows.
    square = pairs.square(scaled(pairs.separations(), -length), 1 + size * size)
    terms = pair_energy(square, depth, size, pairs.mixed("alpha", power))
    return _with_units(pairs.total(terms, square, length), energy, magnitude(epsilon), 0)


def _with_units(total: jax.Array, unit: Any, strength: Any, strength_unit: Any) -> jax.Array:
    """Judges the range by the interaction's strength, since the total may be near zero."""
    beyond = is_beyond(strength, strength_unit, total.dtype)
    message = out_of_range("energies of this size to half its digits", total.dtype)
    return nan_where(refuse(beyond, message), scaled(total, unit))


def lennard_jones(
    x: Any, epsilon: ArrayLike = 1.0, sigma: ArrayLike = 1.0, **options: Any
) -> jax.Array:
    """Σ 4 ε ((σ/r)¹² - (σ/r)⁶), with Lorentz-Berthelot mixing. The module lists the options."""

    def pair(square: jax.Array, epsilon: jax.Array, sigma: jax.Array, _: jax.Array) -> jax.Array:
        sixth = (sigma * sigma / square) ** 3
        return 4 * epsilon * sixth * (sixth - 1)

    return _well(pair, x, epsilon, sigma, options=options)


def morse(
    x: Any,
    epsilon: ArrayLike = 1.0,
    sigma: ArrayLike = 1.0,
    alpha: ArrayLike = 5.0,
    **options: Any,
) -> jax.Array:
    """Σ ε ((1 - exp(-α (r - σ)))² - 1): a well of depth ε at σ. The module lists the options."""

    def pair(square: jax.Array, epsilon: jax.Array, sigma: jax.Array, alpha: jax.Array) -> Any:
        decay = jnp.exp(-alpha * (jnp.sqrt(square) - sigma))
        return epsilon * decay * (decay - 2)

    return _well(pair, x, epsilon, sigma, alpha, is_rate=True, options=options)


def soft_spheres(
    x: Any,
    epsilon: ArrayLike = 1.0,
    sigma: ArrayLike = 1.0,
    alpha: ArrayLike = 2.0,
    **options: Any,
) -> jax.Array:
    """Σ ε/α (1 - r/σ)^α over r < σ, the mean diameter. The module lists the options."""

    def pair(square: jax.Array, epsilon: jax.Array, sigma: jax.Array, alpha: jax.Array) -> Any:
        overlap = 1 - jnp.sqrt(square) / jnp.where(sigma == 0, 1, sigma)
        apart = (overlap <= 0) | (sigma == 0)
        return jnp.where(apart, 0, epsilon / alpha * jnp.where(apart, 1, overlap) ** alpha)

    return _well(pair, x, epsilon, sigma, alpha, is_contact=True, options=options)


def _require_one_constant(constant: Any) -> None:
    if shape := shape_of(constant):
        raise ValueError(f"Coulomb's constant must be one number, but has the shape {shape}.")


def coulomb(x: Any, charges: ArrayLike, constant: ArrayLike = 1.0, **options: Any) -> jax.Array:
    """Σ constant qᵢ qⱼ / r, with no Ewald sum. The module lists the options."""
    _require_one_constant(constant)
    pairs = find_pairs(x, **options)
    (q, charge), (factor, coupling) = (_in_unit(a, pairs.dtype) for a in (charges, constant))
    length = exponent(pairs.extent(), pairs.dtype, roughly=True)
    square = pairs.square(scaled(pairs.separations(), -length))
    # One number is a charge that all share; a matrix already holds the products.
    product = q * q if q.ndim == 0 else pairs.mixed("charges", q, jnp.multiply)
    total = pairs.total(factor * product * jax.lax.rsqrt(square), square, length)
    unit = (1 if q.ndim == 2 else 2) * charge + coupling - length
    return _with_units(total, unit, np.ones(()), unit)


def _imbalance(charges: Any, dtype: Any, copies: int) -> Any:
    """Refuses a charged cell, judged in the type that the charges were given in."""
    value = concrete(charges)
    xp: Any = jnp if value is None else np
    charges = jax.lax.stop_gradient(jnp.asarray(charges, dtype)) if value is None else value
    eps = max(jnp.finfo(t).eps for t in (dtype, xp.result_type(charges, 1.0)))
    net = xp.sum(charges)
    message = (
        "the cell is charged: its charges sum to {:.6g}, so its energy is infinite. Make them sum "
        "to zero, as by subtracting their mean."
    )
    is_charged = xp.abs(net) > max(1e-9, 16 * eps) * xp.sum(xp.abs(charges))
    return enforce("ewald", [Fault(is_charged, message, (net * copies,))])


def ewald(
    x: Any,
    cell: ArrayLike,
    charges: ArrayLike,
    constant: ArrayLike = 1.0,
    tol: float = 1e-8,
    *,
    points: Any = None,
    room: float = 1.0,
) -> jax.Array:
    """Σ constant qᵢ qⱼ / r over all the images of a neutral cell, with conducting boundaries.

    Args:
        x: positions `(n, 3)`, or a `RigidBody`. The sites of one body do not act on each other.
        cell: `(3, 3)`, with a lattice vector in each row.
        charges: one for each atom. For bodies, one for each of `points`, or `(n, sites)`.
        constant: Coulomb's, in your units.
        tol: the error is below `tol` × constant × Σ q² / d, where d³ is the volume for each charge.
        points: the sites of the bodies, `(sites, 3)` or `(n, sites, 3)`.
        room: a factor on the number of terms that is set aside where the geometry is traced. A
            very long or mostly empty cell may need more, and a warning then says so.
    """
    if not (isinstance(tol, int | float | np.floating) and 0 < tol < 1 and 1 <= room < np.inf):
        raise ValueError(
            f"ewald needs Python numbers with 0 < tol < 1 and room ≥ 1, but found {tol} and {room}."
        )
    as_centers(x)
    _require_one_constant(constant)
    with folding(x, points, cell, charges, constant):
        centers, arms = placed(x, points)
        n, dtype, cell = len(centers), centers.dtype, as_cell(cell, centers.dtype)
        (q, charge), (factor, coupling) = (_in_unit(a, dtype) for a in (charges, constant))
        sites = centers[:, None] if arms is None else centers[:, None] + arms
        allowed = [(n,)] if arms is None else [sites.shape[1:2], sites.shape[:2]]
        if q.shape not in allowed:
            raise ValueError(
                f"ewald needs charges of shape {' or '.join(map(str, allowed))}, but found "
                f"{q.shape}. For a supercell of atoms, use jnp.resize(charges, len(x))."
            )
        q = jnp.broadcast_to(q[:, None] if arms is None else q, sites.shape[:2])
        length = exponent(magnitude(cell), dtype, roughly=True)
        sites, cell = scaled(sites.reshape(-1, 3), -length), scaled(cell, -length)
    is_charged = _imbalance(charges, dtype, q.size // math.prod(shape_of(charges)))
    total = factor * ewald_sum(sites, cell, q.ravel(), q.shape[1], float(tol), float(room))
    unit = 2 * charge + coupling - length
    return nan_where(is_charged, _with_units(total, unit, np.ones(()), unit))


def _frozen(array: np.ndarray) -> np.ndarray:
    array.setflags(write=False)
    return array


def _tip4p_points() -> np.ndarray:
    half_angle = np.radians(104.52) / 2
    across, along = 0.9572 * np.sin(half_angle), 0.9572 * np.cos(half_angle)
    points = np.array([[0, 0, 0], [0, across, along], [0, -across, along], [0, 0, 0.15]])
    return points - np.average(points, axis=0, weights=TIP4P_MASSES)


TIP4P_SYMBOLS = ("O", "H", "H", None)  # the charged site M is no atom
TIP4P_MASSES = _frozen(np.array([15.9994, 1.008, 1.008, 0.0]))  # amu
TIP4P_POINTS = _frozen(_tip4p_points())  # Å, about the centre of mass
TIP4P_WAVENUMBER = 1e13 / (2 * np.pi * 2.99792458e10)  # cm⁻¹ per √(kJ/mol / amu Å²)
_TIP4P_CHARGES = np.array([0.52, 0.52, -1.04])  # H, H, M
_TIP4P_REPULSION, _TIP4P_DISPERSION, _COULOMB = 2510400.0, 2552.24, 1389.354848


def tip4p(
    body: Any,
    points: ArrayLike = TIP4P_POINTS,
    *,
    neighbor: Any = None,
    box: ArrayLike | None = None,
    cell: ArrayLike | None = None,
    displacement: Callable[..., jax.Array] | None = None,
    cutoff: Any = None,
    onset: Any = None,
    tol: float = 1e-8,
    room: float = 1.0,
) -> jax.Array:
    """Rigid TIP4P water in kJ/mol, for lengths in Å; `points` are the sites O, H, H and M.

    Images and the cutoff go by the distance between oxygens, so that no molecule is split into
    bare charges. With a `cell`, the charges go into `ewald`, with its `tol` and `room`, and the
    cutoff applies to the Lennard-Jones term alone.
    """
    if shape_of(cutoff) or shape_of(onset):
        raise ValueError("tip4p needs one cutoff and one onset, which go by the oxygens' distance.")
    if cell is None and len(shape_of(box)) == 2:
        box, cell = None, box
    pairs = find_pairs(
        body,
        points=points,
        neighbor=neighbor,
        box=box,
        cell=cell,
        displacement=displacement,
        cutoff=cutoff,
        onset=onset,
        first_site_only=True,
    )
    if pairs.arms is None or pairs.arms.shape[-2] != 4:
        raise ValueError(f"tip4p needs the four sites O, H, H and M, but found {pairs.kinds}.")
    d, arms = pairs.separations(), pairs.arms[..., 1:, :] - pairs.arms[..., :1, :]
    square = pairs.square(d)
    sixth = (1 / square) ** 3
    terms = sixth * (_TIP4P_REPULSION * sixth - _TIP4P_DISPERSION)
    if pairs.images is not None:
        with folding(box, points):
            cell = cast(box, pairs.dtype) * np.eye(3, dtype=pairs.dtype) if cell is None else cell
            charged = jnp.asarray(points_and_masses(points)[0], pairs.dtype)[..., 1:, :]
        electric = ewald(body, cell, _TIP4P_CHARGES, _COULOMB, tol, points=charged, room=room)
        return pairs.total(terms, square) + electric
    between = pairs.square(d + jnp.subtract(*pairs.ends(arms)))
    products = (_COULOMB * np.outer(_TIP4P_CHARGES, _TIP4P_CHARGES)).astype(pairs.dtype)
    electric = jnp.sum(products * jax.lax.rsqrt(between), axis=(-2, -1), keepdims=True)
    return pairs.total(terms + electric, square)
