"""The pairs that an energy sums over, and their separations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac import _neighbors, _periodic
from simjac._common.meshes import replicated
from simjac._common.operands import folding, known
from simjac._common.refusal import nan_where, refuse
from simjac._common.units import cast, magnitude, require_resolved, scaled, shape_of
from simjac.quaternion._arguments import as_floats
from simjac.rigid import RigidBody, transform
from simjac.rigid._body import as_body, is_body, points_and_masses

_MOST_PAIRS = 50_000_000
_DIRECTIONS = 1024  # find the half-width of a skewed box to about a part in a thousand
_MOST_SKEW = 0.05  # of a matrix of parameters, so that a finite difference may move one entry


def _arithmetic(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a + b) / 2


def _is_skew(name: str, a: Any, b: Any) -> Any:
    message = f"The matrix {name} must be symmetric. Fill in both of its triangles."
    return refuse(magnitude(a - b) > _MOST_SKEW * magnitude(a), message)


@dataclass(frozen=True)
class Pairs:
    """Arrays over the pairs have the shape `(..., pairs, sites, sites)`; an atom has one site."""

    centers: jax.Array  # (..., n, d)
    arms: jax.Array | None  # (..., n, sites, 3), from each body's center to its sites
    first_site_only: bool  # whether separations are between first sites alone
    i: Any
    j: Any
    counts: Any  # false for padding
    box: jax.Array | None
    displacement: Callable[..., jax.Array] | None
    cutoff: Any
    onset: Any
    invalid: Any  # what would have been refused if it had been known
    images: jax.Array | None = None  # in a cell, the lattice vector of each pair, listed both ways

    @property
    def dtype(self) -> Any:
        return self.centers.dtype

    @property
    def kinds(self) -> int:
        return (self.centers if self.arms is None else self.arms).shape[-2]

    def ends(self, sites: jax.Array) -> tuple[jax.Array, jax.Array]:
        return sites[..., self.i, :, None, :], sites[..., self.j, None, :, :]

    def extent(self) -> Any:
        """A length of the order of the separations."""
        if self.cutoff is not None:
            return magnitude(self.cutoff)
        spread = magnitude(self.centers - self.centers[..., :1, :])
        return spread if self.arms is None else spread + magnitude(self.arms)

    def separations(self) -> jax.Array:
        centers, arms = self.centers[..., None, :], self.arms
        if arms is not None and self.first_site_only:
            arms = arms[..., :1, :]
        if self.displacement is not None:
            between = jnp.vectorize(self.displacement, signature="(d),(d)->(d)")
            return between(*self.ends(centers if arms is None else centers + arms))
        d = jnp.subtract(*self.ends(centers))
        if self.images is not None:
            d = d - self.images[:, None, None]
        if arms is not None:  # added last, so that no digit is lost far from the origin
            d = d + jnp.subtract(*self.ends(arms))
        return d if self.box is None else d - self.box * jnp.round(d / self.box)

    def square(self, d: jax.Array, padding: Any = 1.0) -> jax.Array:
        return jnp.where(self.counts, jnp.sum(d * d, axis=-1), jax.lax.stop_gradient(padding))

    def mixed(self, name: str, value: jax.Array, mix: Any = _arithmetic) -> jax.Array:
        """A parameter for each pair."""
        kinds = self.kinds
        if value.shape not in ((), (kinds,), (kinds, kinds)):
            raise ValueError(
                f"{name} has shape {value.shape}, but must be one number, or have shape "
                f"({kinds},) or ({kinds}, {kinds})."
            )
        if self.arms is None:
            first, second = self.i[:, None, None], self.j[:, None, None]
        else:
            first, second = np.arange(kinds)[:, None], np.arange(kinds)[None, :]
        if value.ndim == 1:
            return mix(value[first], value[second])
        if not value.ndim:
            return value
        if known(value) is None:  # only the listed entries are checked, as they may be far fewer
            own, mirrored = value[first, second], value[second, first]
            return nan_where(_is_skew(name, own, mirrored), _arithmetic(own, mirrored))
        with folding(value):
            used = value if self.arms is not None else value * (1 - np.eye(kinds, dtype=self.dtype))
            _is_skew(name, used, used.T)
            value = _arithmetic(value, value.T)
        return value[first, second]

    def total(self, terms: jax.Array, square: jax.Array, length: Any = 0) -> jax.Array:
        """Sums the terms, switched off by their squared distances in the unit 2^length."""
        if self.cutoff is not None:
            cutoff, onset = (
                scaled(self.mixed(name, getattr(self, name)), -length)
                for name in ("cutoff", "onset")
            )
            # The cubic in r² that falls from 1 to 0 with no slope at either end.
            t = (cutoff**2 - square) / (cutoff**2 - onset**2)
            terms = terms * jnp.where(t >= 1, 1, jnp.where(t <= 0, 0, t * t * (3 - 2 * t)))
        total = jnp.sum(jnp.where(self.counts, terms, 0), (-3, -2, -1))
        return nan_where(self.invalid, total if self.images is None else total / 2)


def placed(x: Any, points: Any) -> tuple[jax.Array, jax.Array | None]:
    if is_body(x) != (points is not None):
        raise ValueError("Pass either positions, or a RigidBody together with its points=.")
    if is_body(x):
        centers, q = as_body(x, "An energy")
        arms = transform(RigidBody(jnp.zeros_like(centers), q), points)
        require_resolved(x.center, centers)
        centers = jnp.broadcast_to(centers.astype(arms.dtype), (*arms.shape[:-2], 3))
    else:
        (centers,), arms = as_floats(x), None
        require_resolved(x, centers)
    if centers.ndim < 2:
        raise ValueError(
            "An energy needs positions of shape (..., n, d), or bodies with centers of shape "
            "(..., n, 3), but found no axis for n."
        )
    return jax.tree.map(replicated, (centers, arms))  # since any two may be a pair


def _first_listings(i: jax.Array, j: jax.Array) -> jax.Array:
    """Which entries are the first for their pair. Only a list out of order needs a sort."""
    low, high = jnp.minimum(i, j), jnp.maximum(i, j)

    def by_sorting() -> jax.Array:
        a, b, place = jax.lax.sort((low, high, jnp.arange(len(i))), num_keys=2)
        repeats = jnp.where((a[1:] == a[:-1]) & (b[1:] == b[:-1]), place[1:], len(i))
        return jnp.ones(len(i), bool).at[repeats].set(False, mode="drop")

    def ascends(a: jax.Array, b: jax.Array) -> jax.Array:
        later = (a[1:] > a[:-1]) | ((a[1:] == a[:-1]) & (b[1:] > b[:-1]))
        return jnp.all(later | ((a[1:] < 0) & (b[1:] < 0))) & jnp.all((a[:-1] >= 0) | (a[1:] < 0))

    in_order = ascends(low, high) | ascends(high, low)
    return jax.lax.cond(in_order, lambda: jnp.ones(len(i), bool), by_sorting)


def _indices(neighbor: Any, n: int) -> tuple[Any, Any, Any]:
    """The two indices of each pair, made safe, and which pairs count."""
    if neighbor is None:
        if n * (n - 1) // 2 > _MOST_PAIRS:
            raise ValueError(f"{n} particles have too many pairs. Pass a list as neighbor=.")
        return *np.triu_indices(n, 1), np.True_
    is_list = _neighbors.is_list(neighbor)
    indices = neighbor.idx if is_list else neighbor
    # NumPy keeps known indices constant under jit, which lets the engine see the sparsity.
    xp: Any = jnp if isinstance(indices, jax.core.Tracer) else np
    indices = xp.asarray(indices)
    if not is_list:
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
    both_ways = is_list and neighbor.format.name != "OrderedSparse"
    counts = (i >= 0) & (j >= 0) & (i < n) & (j < n) & (i < j if both_ways else i != j)
    if xp is np:
        i, j = i[counts].astype(int), j[counts].astype(int)
        kept = np.sort(np.unique(np.minimum(i, j) * n + np.maximum(i, j), return_index=True)[1])
        return i[kept], j[kept], np.True_
    if not is_list:
        counts &= _first_listings(*(jnp.where(counts, a.astype(int), -1) for a in (i, j)))
    return jnp.where(counts, i, 0), jnp.where(counts, j, 0), counts[:, None, None]


@cache
def _directions(d: int) -> np.ndarray:
    drawn = np.vstack([np.eye(d), np.random.default_rng(0).normal(size=(_DIRECTIONS * (d - 1), d))])
    return drawn / np.linalg.norm(drawn, axis=1, keepdims=True)


def _wraps_within(displacement: Callable[..., jax.Array], reach: Any, like: jax.Array) -> jax.Array:
    """Whether some separation shorter than `reach` is taken for a still shorter one."""
    d, dtype = like.shape[-1], like.dtype
    reach, eye = jnp.asarray(reach, dtype), jnp.eye(d, dtype=dtype)
    apart = jax.vmap(lambda v: displacement(v, jnp.zeros_like(v)).astype(dtype))
    # Coordinates are lengths, or else fractions of a cell.
    is_cartesian = jnp.allclose(apart(0.01 * reach * eye) / (0.01 * reach), eye, atol=0.01)
    cell = jnp.where(is_cartesian, eye, 4 * apart(eye / 4))
    wanted = (1 - 1e-5) * jnp.asarray(_directions(d), dtype)
    found = apart(jnp.linalg.solve(cell.T / reach, wanted.T).T) / reach
    return jnp.any(jnp.abs(found - wanted) > 0.1)


def _misplaced(box: Any, displacement: Any, reach: Any, centers: jax.Array) -> Any:
    """Whether more than the nearest image is within reach."""
    if displacement is not None:
        with folding(reach):
            return jax.lax.stop_gradient(_wraps_within(displacement, reach, centers))
    with folding(reach, box):
        return 2 * reach > (1 + 1e-6) * jnp.min(jnp.asarray(box))


_rebuilt, _is_stale = jax.jit(_neighbors.rebuilt), jax.jit(_neighbors.is_stale)
_refreshed = jax.jit(_neighbors.refreshed, static_argnames="is_guess")


def _current(neighbor: Any, positions: jax.Array, reach: Any, box: Any) -> tuple[Any, Any]:
    """A jax-md list that holds every pair within `reach`, and whether that could not be had."""
    if _neighbors.has_images(neighbor):
        raise ValueError(
            "This neighbour list has several images of a pair (.shifts), but these energies take "
            "the nearest image alone. Use a box of twice the cutoff, and partition.neighbor_list."
        )
    if (listed := neighbor.reference_position.shape) != positions.shape[-2:]:
        raise ValueError(
            f"The neighbour list was made from positions of shape {listed}, but there are "
            f"{positions.shape[-2]} atoms or bodies. For bodies, list the centers, not the sites."
        )
    search = _neighbors.search_of(neighbor)
    with folding(reach, box):
        too_short = refuse(
            reach is not None and reach > (1 + 1e-6) * search.radius,
            "The neighbour list does not reach as far as the energy. Give it an r_cutoff of at "
            "least the cutoff; for bodies, add twice the distance of a site from the center.",
        )
        other_box: Any = False
        if box is not None:
            edges = jnp.eye(positions.shape[-1]) * jax.lax.stop_gradient(jnp.asarray(box))
            slip = jnp.max(search.distance(edges, 0 * edges))
            other_box = slip > search.skin + 1e-6 * jnp.max(edges)
            other_box = refuse(other_box, "The neighbour list was made in another box than this.")
            if reach is not None:
                reach = reach + jnp.maximum(slip - 1e-6 * jnp.max(edges), 0)
    if (keep := _neighbors.keeper.get()) is not None:
        neighbor = keep(neighbor, positions, reach)
    with folding(neighbor):
        code = _neighbors.errors(neighbor)
        refuse(
            code & _neighbors.CELLS_TOO_SMALL,
            "The neighbour list's cells are too small, so it misses pairs. Allocate it again.",
        )
        if keep is None:
            refuse(code, "The neighbour list has overflowed and misses pairs. Allocate it again.")
    if keep is None and known(neighbor.idx) is None and positions.ndim == 2:
        # Its pairs are not constants anyway, so the compiled program can rebuild it.
        neighbor, met = _refreshed(neighbor, [(positions, reach)], is_guess=False)
        return neighbor, (code != 0) | (met != 0) | other_box | too_short
    stale = _is_stale(neighbor, positions, reach)
    if known(stale) is None or not known(stale).any():
        return neighbor, stale | (code != 0) | other_box
    refuse(
        positions.ndim > 2,
        "The neighbour list is stale for some of this batch. Give each member its own, with vmap.",
    )
    neighbor, code = _rebuilt(neighbor, positions)
    while overflow := _neighbors.overflow_in(code):
        neighbor, code = _rebuilt(_neighbors.grown(neighbor, overflow), positions)
    return neighbor, False


def _in_cell(x: Any, points: Any, arms: Any, cell: Any, reach: Any, neighbor: Any) -> Any:
    """The pairs over all images, their lattice vectors, and whether any may be missing."""
    if not isinstance(neighbor, _periodic.Neighbors | None):
        raise ValueError("With a cell, neighbor= must come from sj.crystal.neighbors.")
    centers = _periodic.as_centers(x)
    cell, too_short = _periodic.as_cell(cell, centers.dtype), np.False_
    with folding(points, reach, neighbor):
        if arms is not None:
            sites = jnp.asarray(points_and_masses(points)[0])[..., : arms.shape[-2], :]
            size = magnitude(sites)
            lengths = jnp.linalg.norm(
                jax.lax.stop_gradient(sites) / jnp.where(size > 0, size, 1), axis=-1
            )
            reach = reach + 2 * size * magnitude(lengths)
        if neighbor is not None and neighbor._origin is None:
            too_short = refuse(
                reach > (1 + 1e-6) * neighbor.cutoff,
                "The neighbour list does not reach as far as the energy. Give it a cutoff= of at "
                "least the energy's; for bodies, add twice the distance of a site from the center.",
            )
    i, j, shift, failed = _periodic.current(neighbor, centers, cell, reach)
    images = jnp.sum(jnp.asarray(shift, cell.dtype)[:, :, None] * cell[None], axis=1)
    return i, j, images, failed | too_short


def _is_unordered(onset: jax.Array, cutoff: jax.Array) -> Any:
    if onset.ndim and cutoff.ndim and onset.shape != cutoff.shape:
        raise ValueError(
            f"The onset has shape {onset.shape}, and the cutoff {cutoff.shape}. Make them alike, "
            "or either one number."
        )
    is_ordered = jnp.all((0 <= onset) & (onset < cutoff))
    return refuse(~is_ordered, "The cutoff must exceed the onset, which must not be negative.")


def find_pairs(
    x: Any,
    *,
    points: Any = None,
    neighbor: Any = None,
    box: Any = None,
    cell: Any = None,
    displacement: Callable[..., jax.Array] | None = None,
    cutoff: Any = None,
    onset: Any = None,
    contact: Any = None,
    first_site_only: bool = False,
) -> Pairs:
    """Checks the options of a pair energy. `contact` is a range that the energy has of itself."""
    centers, arms = placed(x, points)
    if sum(a is not None for a in (box, cell, displacement)) > 1:
        raise ValueError("Pass one of box=, cell= or displacement=, not both.")
    if len(shape_of(box)) == 2:
        box, cell = None, box
    if isinstance(neighbor, _periodic.Neighbors) and cell is None:
        if box is None:
            raise ValueError("A list from sj.crystal needs its cell too. Pass cell=.")
        with folding(box):
            box, cell = None, cast(box, centers.dtype) * jnp.eye(3, dtype=centers.dtype)
    if cutoff is None and onset is not None:
        raise ValueError("onset= needs a cutoff=.")
    with folding(box):
        sides = None if box is None else cast(box, centers.dtype)
    if sides is not None and sides.shape not in ((), centers.shape[-1:]):
        raise ValueError(
            f"box must be one side, or one for each of the {centers.shape[-1]} axes, but has shape "
            f"{sides.shape}. For a triclinic box, pass its lattice vectors as cell=."
        )

    reach, invalid = contact, np.False_
    if sides is not None:
        with folding(sides):
            invalid = refuse(
                ~jnp.all(jnp.isfinite(sides) & (sides != 0)),
                "A box's sides must be finite, and not zero. For an open axis, give a long side.",
            )
    if cutoff is not None:
        with folding(cutoff, onset, contact):
            cutoff = cast(cutoff, centers.dtype)
            cutoff = cutoff.reshape(()) if cutoff.size == 1 else cutoff
            onset = 0.8 * cutoff if onset is None else cast(onset, centers.dtype)
            invalid = invalid | _is_unordered(onset, cutoff)
            reach = (
                magnitude(cutoff) if contact is None else jnp.minimum(contact, magnitude(cutoff))
            )
    if cell is not None:
        if reach is None:
            raise ValueError(
                "An energy in a cell sums over all images, and so needs a cutoff=. For charges, "
                "use sj.energies.ewald."
            )
        used = arms[..., :1, :] if arms is not None and first_site_only else arms
        i, j, images, failed = _in_cell(x, points, used, cell, reach, neighbor)
        options = None, None, cutoff, onset, invalid | failed
        return Pairs(centers, arms, first_site_only, i, j, np.True_, *options, images)
    if reach is not None and (box is not None or displacement is not None):
        invalid = invalid | refuse(
            _misplaced(box, displacement, reach, centers),
            "The cutoff, or a sphere's diameter, must be at most half the box, since only the "
            "nearest image counts. For all images, pass cell=jnp.diag(sides) instead.",
        )
    if _neighbors.is_list(neighbor):
        positions = centers
        if arms is not None and first_site_only:
            positions = centers + arms[..., 0, :]
        elif arms is not None and reach is not None:
            reach = reach + 2 * magnitude(jnp.linalg.norm(jax.lax.stop_gradient(arms), axis=-1))
        neighbor, stale = _current(neighbor, positions, reach, box)
        invalid = invalid | stale
    listed = _indices(neighbor, centers.shape[-2])
    return Pairs(
        centers, arms, first_site_only, *listed, sides, displacement, cutoff, onset, invalid
    )
