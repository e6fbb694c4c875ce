"""A few ready energies, in plain JAX.

The pair energies take positions `(..., n, d)`, or a `RigidBody` with `points=`, in which case
they sum over the sites of different bodies. A parameter is one number, one for each atom (or each
site of a body), or a symmetric matrix with one for each pair of them. They share these keywords:

    points: the sites `(sites, 3)` in the body frame, or a jax-md point union.
    neighbor: the pairs of atoms (or bodies) to sum over, all by default. Either `(pairs, 2)`
        indices with each pair once and padding ≥ n, or a jax-md neighbour list of any format.
    box: the side, or sides, of a periodic box; the nearest image counts.
    displacement: a jax-md displacement function, in place of `box`.
    cutoff, onset: between `onset` (0.8 `cutoff` by default) and `cutoff`, each pair's energy and
        force go smoothly to zero.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from simjac.quaternion._arguments import as_floats, nan_where, refuse
from simjac.rigid import transform
from simjac.rigid._body import is_body

__all__ = [
    "TIP4P_MASSES",
    "TIP4P_POINTS",
    "TIP4P_SYMBOLS",
    "TIP4P_WAVENUMBER",
    "coulomb",
    "lennard_jones",
    "morse",
    "soft_spheres",
    "tip4p",
]

_MOST_PAIRS = 50_000_000


def _sites(x: Any, points: Any) -> jax.Array:
    """`(..., n, sites, d)`, where an atom is a body with one site."""
    if is_body(x) != (points is not None):
        raise ValueError("Pass either positions, or a RigidBody together with its points=.")
    sites = transform(x, points) if is_body(x) else jnp.atleast_1d(as_floats(x)[0])[..., None, :]
    if sites.ndim < 3:
        raise ValueError(
            "An energy needs positions of shape (..., n, d), or bodies with centers of shape "
            "(..., n, 3), but found no axis for n."
        )
    return sites


def _pairs(neighbor: Any, n: int) -> tuple[Any, Any, Any]:
    """The two indices of each pair, made safe, and which pairs count."""
    if neighbor is None:
        if n * (n - 1) // 2 > _MOST_PAIRS:
            raise ValueError(f"{n} particles have too many pairs. Pass a list as neighbor=.")
        return *np.triu_indices(n, 1), np.True_
    indices = getattr(neighbor, "idx", neighbor)
    # NumPy keeps known indices constant under jit, which lets the engine see the sparsity.
    xp: Any = jnp if isinstance(indices, jax.core.Tracer) else np
    indices = xp.asarray(indices)
    if not hasattr(neighbor, "idx"):
        if indices.ndim != 2 or indices.shape[1] != 2 or indices.dtype.kind not in "iu":
            raise ValueError(
                "neighbor must be a jax-md neighbour list or integers of shape (pairs, 2), but "
                f"found {indices.dtype} of shape {indices.shape}."
            )
        i, j = indices[:, 0], indices[:, 1]
    elif neighbor.format.name == "Dense":
        i, j = np.repeat(np.arange(len(indices)), indices.shape[1]), indices.ravel()
    else:
        i, j = indices[0], indices[1]
    both_ways = hasattr(neighbor, "idx") and neighbor.format.name != "OrderedSparse"
    counts = (i >= 0) & (j >= 0) & (i < n) & (j < n) & (i < j if both_ways else i != j)
    if xp is np:
        return i[counts], j[counts], np.True_
    return jnp.where(counts, i, 0), jnp.where(counts, j, 0), counts[:, None, None]


def _separations(a: jax.Array, b: jax.Array, box: Any, displacement: Any) -> jax.Array:
    if displacement is not None:
        if box is not None:
            raise ValueError("Pass box= or displacement=, not both.")
        return jnp.vectorize(displacement, signature="(d),(d)->(d)")(a, b)
    if box is None:
        return a - b
    sides = jnp.asarray(box, a.dtype)
    if sides.shape not in ((), a.shape[-1:]):
        raise ValueError(
            f"box must be one side, or one for each of the {a.shape[-1]} axes, but has shape "
            f"{sides.shape}. For a triclinic box, pass a jax-md function as displacement=."
        )
    return a - b - sides * jnp.round((a - b) / sides)


def _switch(square: jax.Array, cutoff: Any, onset: Any) -> jax.Array:
    """The cubic in r² that falls from 1 to 0 with no slope at either end."""
    t = (cutoff**2 - square) / (cutoff**2 - onset**2)
    return jnp.where(t >= 1, 1, jnp.where(t <= 0, 0, t * t * (3 - 2 * t)))


def _square(d: jax.Array, counts: Any) -> jax.Array:
    return jnp.where(counts, jnp.sum(d * d, axis=-1), 1)


def _total(
    terms: jax.Array,
    square: jax.Array,
    counts: Any,
    neighbor: Any,
    box: Any,
    cutoff: Any,
    onset: Any,
) -> jax.Array:
    """Sums `(..., pairs, sites, sites)` terms, switched off by the squared distances."""
    invalid: Any = getattr(neighbor, "did_buffer_overflow", False) != 0
    refuse(invalid, "The neighbour list has overflowed and misses pairs. Allocate it again.")
    if cutoff is not None:
        cutoff = jnp.asarray(cutoff, terms.dtype)
        onset = 0.8 * cutoff if onset is None else jnp.asarray(onset, terms.dtype)
        terms = terms * _switch(square, cutoff, onset)
        half_box = jnp.inf if box is None else jnp.min(jnp.asarray(box)) / 2
        misplaced = ~((0 <= onset) & (onset < cutoff) & (cutoff <= half_box))
        refuse(misplaced, "The cutoff must exceed the onset, and be at most half the box.")
        invalid = invalid | misplaced
    elif onset is not None:
        raise ValueError("onset= needs a cutoff=.")
    return nan_where(jnp.asarray(invalid), jnp.sum(jnp.where(counts, terms, 0), axis=(-3, -2, -1)))


def _arithmetic(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a + b) / 2


def _geometric(a: jax.Array, b: jax.Array) -> jax.Array:
    """Safe to differentiate beside a site that has no interaction."""
    absent = a * b == 0
    return jnp.where(absent, 0, jnp.sqrt(jnp.where(absent, 1, a * b)))


def _pair_sum(
    pair_energy: Callable[..., jax.Array],
    x: Any,
    parameters: dict[str, tuple[Any, Callable[..., jax.Array]]],
    *,
    points: Any = None,
    neighbor: Any = None,
    box: ArrayLike | None = None,
    displacement: Callable[..., jax.Array] | None = None,
    cutoff: Any = None,
    onset: Any = None,
) -> jax.Array:
    """Σ pair_energy(r², *parameters), where each parameter comes with its mixing rule."""
    sites = _sites(x, points)
    i, j, counts = _pairs(neighbor, sites.shape[-3])
    kinds = sites.shape[-2 if is_body(x) else -3]
    if is_body(x):
        first, second = np.arange(kinds)[:, None], np.arange(kinds)[None, :]
    else:
        first, second = i[:, None, None], j[:, None, None]

    def of_pairs(name: str, given: Any, mix: Callable[..., jax.Array]) -> jax.Array:
        value = jnp.asarray(given, sites.dtype)
        if value.shape not in ((), (kinds,), (kinds, kinds)):
            raise ValueError(
                f"{name} has shape {value.shape}, but must be one number, or have shape "
                f"({kinds},) or ({kinds}, {kinds})."
            )
        if value.ndim == 1:
            return mix(value[first], value[second])
        return value[first, second] if value.ndim else value

    d = _separations(sites[..., i, :, None, :], sites[..., j, None, :, :], box, displacement)
    square = _square(d, counts)
    terms = pair_energy(square, *(of_pairs(name, *rest) for name, rest in parameters.items()))
    return _total(terms, square, counts, neighbor, box, cutoff, onset)


def lennard_jones(
    x: Any, epsilon: ArrayLike = 1.0, sigma: ArrayLike = 1.0, **options: Any
) -> jax.Array:
    """Σ 4 ε ((σ/r)¹² - (σ/r)⁶), with Lorentz-Berthelot mixing. The module lists the options."""

    def pair(square: jax.Array, epsilon: jax.Array, sigma: jax.Array) -> jax.Array:
        sixth = (sigma * sigma / square) ** 3
        return 4 * epsilon * sixth * (sixth - 1)

    parameters = {"epsilon": (epsilon, _geometric), "sigma": (sigma, _arithmetic)}
    return _pair_sum(pair, x, parameters, **options)


def _with_exponent(epsilon: Any, sigma: Any, alpha: Any) -> dict[str, Any]:
    return {
        "epsilon": (epsilon, _geometric),
        "sigma": (sigma, _arithmetic),
        "alpha": (alpha, _arithmetic),
    }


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

    return _pair_sum(pair, x, _with_exponent(epsilon, sigma, alpha), **options)


def soft_spheres(
    x: Any,
    epsilon: ArrayLike = 1.0,
    sigma: ArrayLike = 1.0,
    alpha: ArrayLike = 2.0,
    **options: Any,
) -> jax.Array:
    """Σ ε/α (1 - r/σ)^α over r < σ, the mean diameter. The module lists the options."""

    def pair(square: jax.Array, epsilon: jax.Array, sigma: jax.Array, alpha: jax.Array) -> Any:
        overlap = 1 - jnp.sqrt(square) / sigma
        apart = overlap <= 0
        return jnp.where(apart, 0, epsilon / alpha * jnp.where(apart, 1, overlap) ** alpha)

    return _pair_sum(pair, x, _with_exponent(epsilon, sigma, alpha), **options)


def coulomb(x: Any, charges: ArrayLike, constant: ArrayLike = 1.0, **options: Any) -> jax.Array:
    """Σ constant qᵢ qⱼ / r, with no Ewald sum. The module lists the options."""

    def pair(square: jax.Array, product: jax.Array) -> jax.Array:
        # One number is a charge that all share; a matrix already holds the products.
        product = product * product if jnp.ndim(charges) == 0 else product
        return jnp.asarray(constant, square.dtype) * product * jax.lax.rsqrt(square)

    return _pair_sum(pair, x, {"charges": (charges, jnp.multiply)}, **options)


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
    displacement: Callable[..., jax.Array] | None = None,
    cutoff: Any = None,
    onset: Any = None,
) -> jax.Array:
    """Rigid TIP4P water in kJ/mol, for lengths in Å; `points` are the sites O, H, H and M.

    Images and the cutoff go by the distance between oxygens, so that no molecule is split into
    bare charges. There is no Ewald sum.
    """
    sites = _sites(body, points)
    if sites.shape[-2] != 4:
        raise ValueError(f"tip4p needs the four sites O, H, H and M, but found {sites.shape[-2]}.")
    i, j, counts = _pairs(neighbor, sites.shape[-3])
    oxygens, arms = sites[..., :1, :], sites[..., 1:, :] - sites[..., :1, :]
    d = _separations(oxygens[..., i, :, None, :], oxygens[..., j, None, :, :], box, displacement)
    square = _square(d, counts)
    between = _square(d + arms[..., i, :, None, :] - arms[..., j, None, :, :], counts)
    products = (_COULOMB * np.outer(_TIP4P_CHARGES, _TIP4P_CHARGES)).astype(sites.dtype)
    electric = jnp.sum(products * jax.lax.rsqrt(between), axis=(-2, -1), keepdims=True)
    sixth = (1 / square) ** 3
    terms = sixth * (_TIP4P_REPULSION * sixth - _TIP4P_DISPERSION) + electric
    return _total(terms, square, counts, neighbor, box, cutoff, onset)
