"""jax-md's neighbour lists: whether one still holds every pair, and how to make it do so.

jax-md keeps a list's radius, skin and metric only in the closure of its update function, so they
are read from there. `tests/md/test_neighbors.py` pins the names.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from simjac._common.extras import optional
from simjac._common.operands import known

# Error bits, of which the first three are jax-md's own.
PAIRS_OVERFLOW, CELLS_OVERFLOW, CELLS_TOO_SMALL = 1, 2, 4
TOO_FEW_IMAGES, SCATTERED, ELSEWHERE = 16, 32, 64
OVERFLOW = PAIRS_OVERFLOW | CELLS_OVERFLOW
_GROWTH = 2

# Set while `simulate` reads an energy. It is told each list, where its particles are, and how far
# they interact, and answers with the list to use.
keeper: ContextVar[Callable[[Any, jax.Array, Any], Any] | None] = ContextVar("keeper", default=None)


def is_list(value: Any) -> bool:
    return hasattr(value, "idx") and hasattr(value, "reference_position")


def has_images(neighbor: Any) -> bool:
    return hasattr(neighbor, "shifts")


class Search(NamedTuple):
    """How a list was made."""

    update: Callable[..., Any]  # takes positions, even if the list's own takes bodies
    sites: Callable[[Any], jax.Array] | None  # for such a list, the positions of the bodies' sites
    settings: dict[str, Any]

    @property
    def radius(self) -> Any:
        return self.settings["cutoff"]

    @property
    def skin(self) -> Any:
        return 2 * self.settings["threshold_sq"] ** 0.5

    def distance(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.vectorize(self.settings["metric_sq"], signature="(d),(d)->()")(a, b))


def _closure(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def search_of(neighbor: Any) -> Search:
    update, sites = getattr(neighbor, "update_fn", None), None
    settings = _closure(update)
    if "shape_species" in settings:  # from rigid_body.point_energy_neighbor_list
        place, shape = optional("jax_md.rigid_body", "md").union_to_points, settings
        sites = lambda body: place(body, shape["shape"], shape["shape_species"])[0]
        update = _closure(settings["neighbor_fn"].update).get("neighbor_list_fn")
        settings = _closure(update)
    needed = {"cutoff", "threshold_sq", "metric_sq", "box", "mask_self", "fractional_coordinates"}
    if has_images(neighbor):
        settings |= _closure(_closure(settings.get("get_build_fn")).get("make_build_fn"))
        needed = {"search_cutoff", "pbc", "fractional_coordinates", "check_needs_rebuild"}
    if update is None or not needed <= settings.keys():
        raise ValueError(
            "simjac cannot tell whether this neighbour list is current, since it did not come from "
            "jax_md.partition.neighbor_list. Pass its pairs as an array of indices instead."
        )
    return Search(update, sites, settings)


def errors(neighbor: Any) -> jax.Array:
    """Without jax-md's bit for a malformed box, which it sets for boxes that are well formed."""
    if has_images(neighbor):
        return jnp.asarray(neighbor.did_buffer_overflow, jnp.uint8)
    return neighbor.error.code & (OVERFLOW | CELLS_TOO_SMALL)


def _period(neighbor: Any, search: Search) -> tuple[Any, Any]:
    """The sides of the grid of cells, and whether the list's space repeats with them."""
    if neighbor.cell_list_fn is None:
        return 1.0, False
    box = 1.0 if search.settings["fractional_coordinates"] else search.settings["box"]
    sides = jnp.broadcast_to(jnp.ravel(box), neighbor.reference_position.shape[-1:])
    return sides, search.distance(sides, 0 * sides) < 1e-3 * search.radius


def is_stale(neighbor: Any, positions: jax.Array, cutoff: Any = None) -> jax.Array:
    """Whether the list may miss a pair within `cutoff`, by default the one that it was made for."""
    search = search_of(neighbor)
    positions, reference = jax.lax.stop_gradient((positions, neighbor.reference_position))
    if has_images(neighbor):
        boxes = neighbor.box, neighbor.reference_box, neighbor.search_shifts
        return search.settings["check_needs_rebuild"](positions, reference, *boxes)
    moved = jnp.max(search.distance(positions, reference), axis=-1, initial=0)
    # jax-md sorts a negative coordinate into the wrong cell, which costs as much of the skin.
    _, is_periodic = _period(neighbor, search)
    below = search.distance(jnp.minimum(reference, 0), jnp.zeros_like(reference))
    overhang = jnp.where(is_periodic, jnp.max(below, initial=0), 0)
    spare = search.skin if cutoff is None else search.radius - cutoff
    # jax-md keeps the box in float32, so positions that were wrapped into it are that far off.
    extent = 0 if search.settings["fractional_coordinates"] else jnp.max(jnp.abs(positions))
    return 2 * moved + overhang > spare + 1e-6 * (search.radius + extent)


def _without_overflow(neighbor: Any) -> Any:
    if has_images(neighbor):
        return neighbor.set(did_buffer_overflow=jnp.asarray(False))
    return neighbor.set(error=type(neighbor.error)(errors(neighbor) & CELLS_TOO_SMALL))


def _images_fall_short(neighbor: Any, search: Search, positions: jax.Array) -> jax.Array:
    """Such a list tries a fixed set of images, too few once atoms spread over several cells."""
    inverse = jnp.linalg.inv(neighbor.box)
    fractions = positions if search.settings["fractional_coordinates"] else positions @ inverse.T
    reach = jnp.linalg.norm(search.settings["search_cutoff"] * inverse, axis=1)
    needed = jnp.ptp(fractions, 0) + reach
    return jnp.any(search.settings["pbc"] & (needed > jnp.max(neighbor.search_shifts, 0) + 1))


def rebuilt(neighbor: Any, positions: jax.Array) -> tuple[Any, jax.Array]:
    """The list made afresh, whatever its skin says, and its errors."""
    search, neighbor = search_of(neighbor), _without_overflow(neighbor)
    positions = jax.lax.stop_gradient(positions).astype(neighbor.reference_position.dtype)
    if has_images(neighbor):
        fresh = search.update(positions, neighbor.set(reference_position=positions + jnp.inf))
        short = _images_fall_short(fresh, search, positions)
        return fresh, errors(fresh) | jnp.uint8(TOO_FEW_IMAGES) * short
    sides, is_periodic = _period(neighbor, search)
    positions = jnp.where(is_periodic, positions % sides, positions).astype(positions.dtype)
    # jax-md rebuilds only once a particle has moved, so it is told that they all have.
    shift = 0.4 if search.settings["fractional_coordinates"] else search.skin
    elsewhere = positions.at[:, 0].add(jnp.asarray(shift, positions.dtype))
    fresh = search.update(positions, neighbor.set(reference_position=elsewhere))
    return fresh.set(reference_position=positions), errors(fresh)


def is_due(neighbor: Any, needs: list[tuple[jax.Array, Any]]) -> jax.Array:
    """Whether `refreshed` would rebuild the list."""
    stale = jnp.stack([is_stale(neighbor, *need) for need in needs]).any()
    return (stale | (errors(neighbor) != 0)) & jnp.isfinite(needs[0][0]).all()


def refreshed(neighbor: Any, needs: list[tuple[jax.Array, Any]], is_guess: bool) -> tuple[Any, Any]:
    """The list, rebuilt if it is stale for any (positions, cutoff), and the errors of doing so.

    After an error it is left as it was. `is_guess` says that the positions may not be its own.
    """
    positions, reference = jax.lax.stop_gradient(needs[0][0]), neighbor.reference_position

    def rebuild() -> tuple[Any, jax.Array]:
        fresh, code = rebuilt(neighbor, positions)
        if not has_images(neighbor):
            search = search_of(neighbor)
            step = search.distance(positions + jnp.spacing(positions), positions)
            code = jnp.where(jnp.max(step) < search.radius / 100, code, jnp.uint8(SCATTERED))
            if is_guess:  # displacements, say, are far more crowded than the atoms that they move
                is_crowded = jnp.ptp(positions, 0).max() < jnp.ptp(reference, 0).max() / 4
                has_jumped = search.distance(positions, reference).max() > search.radius
                code = jnp.where(is_crowded & has_jumped, jnp.uint8(ELSEWHERE), code)
        return jax.tree.map(lambda a, b: jnp.where(code == 0, a, b), fresh, neighbor), code

    return jax.lax.cond(is_due(neighbor, needs), rebuild, lambda: (neighbor, jnp.uint8(0)))


def padded(neighbor: Any) -> Any:
    """With its cells' capacity rounded up, so that lists of one shape share a compiled program."""
    if capacity := getattr(neighbor, "cell_list_capacity", None):
        return neighbor.set(cell_list_capacity=1 << (capacity - 1).bit_length())
    return neighbor


def grown(neighbor: Any, overflow: int) -> Any:
    """A list with more room where it overflowed, and marked as still to be filled."""
    (n, d), room = neighbor.reference_position.shape, neighbor.max_occupancy
    rows = 1 if neighbor.format.name == "Dense" else n
    if overflow & PAIRS_OVERFLOW:
        room = max(_GROWTH * room, room + 2 * rows)
    widen = lambda a, axis, fill: jnp.pad(
        a,
        [(0, (room - a.shape[axis]) * (k == a.ndim + axis)) for k in range(a.ndim)],
        constant_values=fill,
    )
    if has_images(neighbor):
        room = min(room, rows * n * len(neighbor.search_shifts))
        changes = {
            "shifts": widen(neighbor.shifts, -2, 0),
            "did_buffer_overflow": jnp.asarray(True),
        }
    else:
        others = n - 1 if search_of(neighbor).settings["mask_self"] else n
        room = min(room, rows * others // (2 if neighbor.format.name == "OrderedSparse" else 1))
        changes = {"error": neighbor.error.update(PAIRS_OVERFLOW, True)}
        if cells := neighbor.cell_list_capacity:
            cells = 2 * cells if overflow & CELLS_OVERFLOW else cells
            changes["cell_list_capacity"] = max(cells, room // (rows * 3**d) + 1)
    idx = jax.tree.map(lambda a: widen(a, -1, n), neighbor.idx)
    return neighbor.set(idx=idx, max_occupancy=room, **changes)


def overflow_in(codes: Any) -> int:
    """The overflow bits of a batch of error codes; none if they are not known."""
    codes = known(codes)
    return 0 if codes is None else int(np.bitwise_or.reduce(np.ravel(codes))) & OVERFLOW
