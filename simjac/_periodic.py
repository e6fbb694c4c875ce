"""Neighbour lists over all the images of a cell, from known or traced positions."""

import math
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from simjac import _lattice
from simjac._common.units import cast, concrete, require_resolved
from simjac.quaternion._arguments import as_floats
from simjac.rigid._body import is_body

OnFailure = Literal["raise", "warn", "ignore"]
_ROOM = 1.25  # a list that must last has room for the pairs within this many cutoffs
_BLIND_CAPACITY = 256  # where not even the density is known
_LEAST_ENLARGED = 64
_MOST_FORESEEN = 2**14  # neighbours; more would mean that the energy has a unit of its own


class Traced(NamedTuple):
    """The crystal on which an energy is being traced, for any list that the energy makes itself."""

    size: int
    cell: Any
    known: list[np.ndarray]  # the positions and the cell, of which a supercell holds copies
    # How often a search has had to enlarge the list. Its trial steps may fill one, and say nothing.
    growths: int | None


being_traced: ContextVar[Traced | None] = ContextVar("being_traced", default=None)


class Constant:
    """An integer array that `jit` takes as static, and compares by value."""

    def __init__(self, array: Any) -> None:
        self.array = np.array(array, np.int32)
        self.array.setflags(write=False)
        self._key = self.array.shape, self.array.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Neighbors:
    """Ordered pairs, sorted by `i`, with the vectors `x[j] - x[i] + shift @ cell`; a pytree.

    `i` stays a NumPy array under every transformation, so that triplets can be listed from it.
    """

    _i: Constant = field(metadata={"static": True}, repr=False)
    j: Any
    shift: Any
    cutoff: Any
    # The positions and cell that it was made from, or None if simjac keeps it current.
    _origin: Any = field(default=None, repr=False)

    @property
    def i(self) -> np.ndarray:
        return self._i.array


def volume(cell: jax.Array) -> jax.Array:
    return jnp.abs(jnp.sum(cell[0] * jnp.cross(cell[1], cell[2])))


def reciprocal(cell: jax.Array) -> jax.Array:
    """Rows b with a · b = 1 or 0, by cofactors, which fuse where a LAPACK call would not."""
    cofactors = jnp.cross(jnp.roll(cell, -1, axis=0), jnp.roll(cell, -2, axis=0))
    return cofactors / jnp.sum(cofactors[0] * cell[0])


def lattice_vectors(shift: Any, cell: jax.Array) -> jax.Array:
    return jnp.matmul(jnp.asarray(shift, cell.dtype), cell, precision="highest")


def as_cell(cell: Any, dtype: Any) -> jax.Array:
    """It stays known under `jit` if it was given so."""
    if (value := concrete(cell)) is not None and value.shape == (3, 3):
        _lattice.checked_cell(value)
    may_move = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(cell))
    with jax.ensure_compile_time_eval():
        cell = cast(cell if may_move else value, dtype)
    if cell.shape != (3, 3):
        raise ValueError(
            f"A cell must have shape (3, 3), with a lattice vector in each row, but has shape "
            f"{cell.shape}. For a rectangular one, use jnp.diag(sides)."
        )
    return cell


def as_centers(x: Any) -> jax.Array:
    given = x.center if is_body(x) else x
    with jax.ensure_compile_time_eval():
        (centers,) = as_floats(given)
    if centers.ndim != 2 or centers.shape[1] != 3 or not len(centers):
        raise ValueError(
            "A crystal needs positions, or centers of bodies, of shape (n, 3), but found shape "
            f"{centers.shape}. For a batch, use jax.vmap."
        )
    require_resolved(given, centers)
    return centers


def all_known(*values: Any) -> list[np.ndarray] | None:
    found = [concrete(value) for value in values]
    return None if any(a is None for a in found) else [np.asarray(a) for a in found]


def _guarded(
    find: Callable[..., Any], sizes: Any, shapes: Any, on_failure: OnFailure, *operands: Any
) -> Any:
    try:
        with np.errstate(all="ignore"):
            found, failed = find(*map(np.asarray, operands), *sizes), False
    except ValueError as error:
        if on_failure == "raise":
            raise
        if on_failure == "warn":
            warnings.warn(f"{error} The result is NaN.", RuntimeWarning, stacklevel=1)
        found, failed = [np.ones(shape) for shape in shapes], True
    return [np.asarray(a, np.int32) for a in found], np.bool_(failed)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def on_host(
    find: Callable[..., Any], sizes: Any, shapes: Any, on_failure: OnFailure, *operands: Any
) -> tuple[list[jax.Array], jax.Array]:
    """The integer arrays `find(*operands, *sizes)`, and whether that raised a ValueError.

    The jit keeps one callback for each use, so that programs which hold it can be recognised.
    """
    results = [jax.ShapeDtypeStruct(s, np.int32) for s in shapes], jax.ShapeDtypeStruct((), bool)
    call = partial(_guarded, find, sizes, shapes, on_failure)
    operands = jax.lax.stop_gradient(operands)
    return jax.pure_callback(call, results, *operands, vmap_method="sequential")


def rounded_up(count: float) -> int:
    """To one of four sizes in each octave, so that few programs are compiled."""
    step = 2 ** max(math.ceil(count).bit_length() - 3, 1)
    return max(math.ceil(count / step), 1) * step


def _require_memory(n: int, capacity: int) -> None:
    if n * capacity > _lattice.MOST_PAIRS:
        raise ValueError(
            f"{n} particles with {capacity} neighbours each are past the memory limit of "
            f"{_lattice.MOST_PAIRS:.3g} pairs. Lower the cutoff or the capacity."
        )


def _rows(x: np.ndarray, cell: np.ndarray, cutoff: Any, capacity: int | None) -> Any:
    """j and shift with equally many entries for each particle. Its own far images fill a row."""
    n = len(x)
    most = _lattice.MOST_PAIRS if capacity is None else max(64 * n * capacity, 10**6)
    i, j, shift = _lattice.distinct_pairs(x, cell, cutoff, min(most, _lattice.MOST_PAIRS))
    counts = np.bincount(i, minlength=n)
    if capacity is None:
        capacity = int(counts[0]) if counts.min() == counts.max() > 0 else rounded_up(counts.max())
        _require_memory(n, capacity)
    elif counts.max() > capacity:
        raise ValueError(
            f"A particle has {counts.max()} neighbours, but jit or vmap had to fix the room for "
            f"them early, at {capacity}. Pass a capacity= of at least that number. For a ready "
            "energy, pass it to sj.crystal.neighbors, and that list as neighbor=."
        )
    sides = np.linalg.norm(cell.astype(float), axis=1)
    far = np.zeros((n * capacity, 3), np.int32)
    first = math.ceil(2 * float(cutoff) / sides.max())
    far[:, sides.argmax()] = np.ravel(first + np.arange(capacity) - counts[:, None])
    others = np.repeat(np.arange(n, dtype=np.int32), capacity)
    places = np.flatnonzero(np.arange(capacity) < counts[:, None])
    others[places], far[places] = j, shift
    return others, far


def in_rows(n: int, j: Any, shift: Any, cutoff: Any) -> Neighbors:
    return Neighbors(Constant(np.repeat(np.arange(n), len(j) // n)), j, shift, cutoff)


def listed(
    x: Any, cell: Any, cutoff: Any, capacity: int | None, on_failure: OnFailure = "warn"
) -> tuple[Neighbors, Any]:
    """A list in rows of one length, and whether it failed. Traced values need a capacity."""
    n = len(x)
    if capacity is not None:
        _require_memory(n, capacity)
    if (values := all_known(x, cell, cutoff)) is not None:
        j, shift = _rows(values[0], values[1], values[2], capacity)
        return in_rows(n, j, shift, cutoff), np.False_
    assert capacity is not None
    shapes = (n * capacity,), (n * capacity, 3)
    (j, shift), failed = on_host(_rows, (capacity,), shapes, on_failure, x, cell, cutoff)
    return in_rows(n, j, shift, cutoff), failed


def lasting_capacity(x: Any, cell: Any, cutoff: Any) -> int | None:
    """Room for the particles to move, from as much as is known of them."""
    if (values := all_known(x, cell, cutoff)) is not None:
        i = _lattice.search(values[0], values[1], _ROOM * float(values[2]))[0]
        return rounded_up(np.bincount(i, minlength=1).max())
    if (values := all_known(cell, cutoff)) is None:
        return None
    each = _lattice.spacing(values[0].astype(float), len(x))
    mean = 4 / 3 * np.pi * (_ROOM * float(values[1]) / each) ** 3
    # A cluster or a slab in a vacuum is denser than its cell.
    return rounded_up(min(max(mean + 16, min(len(x), 96)), _lattice.MOST_PAIRS))


def enlarged(capacity: int) -> int:
    return max(3 * capacity + 8, _LEAST_ENLARGED)


def _capacity_for(x: Any, cell: Any, cutoff: Any) -> int:
    """For a list that was given no capacity."""
    if capacity := lasting_capacity(x, cell, cutoff):
        return capacity
    traced, reach = being_traced.get(), concrete(cutoff)
    if traced is None or reach is None:
        return _BLIND_CAPACITY
    (centers, first), sites = traced.known, math.ceil(len(x) / traced.size)
    is_same = cell is traced.cell and len(x) == traced.size
    mean = 4 * (_ROOM * float(reach) / _lattice.spacing(first.astype(float), len(centers))) ** 3
    if not is_same and mean * sites > _MOST_FORESEEN:
        return _BLIND_CAPACITY
    capacity = lasting_capacity(centers, first, reach) or 0
    for _ in range(traced.growths or 0):
        capacity = enlarged(capacity)
    return capacity if is_same else max(capacity * sites, _BLIND_CAPACITY)


def check_sizes(cutoff: Any, capacity: Any) -> None:
    value = concrete(cutoff)
    if np.ndim(cutoff) or (value is not None and not 0 < value < np.inf):
        raise ValueError(f"The cutoff must be one positive, finite number, but is {cutoff}.")
    if capacity is not None and not (isinstance(capacity, int | np.integer) and capacity > 0):
        raise ValueError(f"capacity must be a positive Python integer, but is {capacity!r}.")


def neighbors(x: Any, cell: Any, cutoff: Any, *, capacity: int | None = None) -> Neighbors:
    """Every ordered pair whose vector `x[j] - x[i] + shift @ cell` is within the cutoff.

    All images count, a particle's own among them, and positions need not lie in the cell. The
    result has the integer arrays `i`, `j` and `shift`, sorted by `i`. It may hold farther pairs.

    Args:
        x: positions `(n, 3)`, or a `RigidBody`, whose centers are then listed.
        cell: `(3, 3)`, with a lattice vector in each row.
        cutoff: a length.
        capacity: give each particle exactly this many pairs, filled up with far ones, so that
            the shapes do not depend on the positions. Under `jit` and `vmap` it is guessed.

    Raises:
        ValueError: for a flat cell, particles that overlap, or too many pairs. Under `jit` and
            `vmap`, JAX may wrap it in a `JaxRuntimeError`.
    """
    x = as_centers(x)
    cell = as_cell(cell, x.dtype)
    check_sizes(cutoff, capacity)
    values = all_known(x, cell, cutoff)
    origin = jax.lax.stop_gradient((x, cell)) if values is None else tuple(values[:2])
    if values is not None and capacity is None:
        i, j, shift = _lattice.distinct_pairs(values[0], values[1], float(values[2]))
        return Neighbors(Constant(i), j, shift, float(values[2]), origin)
    capacity = capacity or _capacity_for(x, cell, cutoff)
    return replace(listed(x, cell, cutoff, capacity, "raise")[0], _origin=origin)


@jax.jit
def covers(origin: Any, radius: Any, x: jax.Array, cell: jax.Array, reach: Any) -> jax.Array:
    """Whether a list made at `origin` must still hold every pair within `reach`."""
    (before, first), radius, x, cell, reach = jax.lax.stop_gradient(
        (origin, radius, x, cell, reach)
    )
    size = jnp.max(jnp.abs(cell))
    with jax.default_matmul_precision("highest"):
        strain = reciprocal(first / size).T @ ((cell - first) / size)
        moved = (x - before - before @ strain) / size
    drift = 2 * jnp.sqrt(jnp.max(jnp.sum((moved - moved.mean(axis=0)) ** 2, axis=1)))
    left = radius / size * (1 - jnp.sqrt(jnp.sum(strain * strain))) - drift
    return reach / size <= (1 + 8 * jnp.finfo(x.dtype).eps) * left


def current(pairs: Neighbors | None, x: jax.Array, cell: jax.Array, reach: Any) -> Any:
    """i, j and shift of every pair within `reach`, from `pairs` if it will do, and any failure."""
    if pairs is not None and pairs._origin is None:
        return pairs.i, pairs.j, pairs.shift, np.False_
    if pairs is not None and pairs._origin[0].shape != x.shape:
        raise ValueError(
            f"The neighbour list was made for {len(pairs._origin[0])} particles, but there are "
            f"{len(x)}. For a supercell, pass cutoff= to phonons; for bodies, list the centers."
        )
    if (values := all_known(x, cell, reach)) is not None:
        return *_lattice.distinct_pairs(values[0], values[1], float(values[2])), np.False_
    if pairs is None:
        is_trial = (traced := being_traced.get()) and traced.growths is not None
        room = _capacity_for(x, cell, reach)
        fresh, failed = listed(x, cell, reach, room, "ignore" if is_trial else "warn")
        return fresh.i, fresh.j, fresh.shift, failed

    # The given pairs, in rows with room to spare, so that a fresh list can take their place.
    n, counts = len(x), np.bincount(pairs.i, minlength=len(x))
    start, first_cell = pairs._origin
    capacity = lasting_capacity(start, first_cell, reach) or rounded_up(1.5 * counts.max() + 8)
    capacity = max(capacity, int(counts.max()))
    is_pair = (np.arange(capacity) < counts[:, None]).ravel()
    source = np.where(is_pair, np.cumsum(is_pair) - 1, len(pairs.i))
    i, sides = np.repeat(np.arange(n), capacity), jnp.max(jnp.abs(jax.lax.stop_gradient(cell)), 1)
    far = jnp.ceil(2 * jax.lax.stop_gradient(pairs.cutoff) / sides) * (np.arange(3) == 0)
    j = jnp.where(is_pair, jnp.append(pairs.j, 0)[source], i).astype(np.int32)
    shift = jnp.vstack([pairs.shift, far.astype(np.int32)])[source]

    def afresh() -> Any:
        fresh, failed = listed(x, cell, reach, capacity)
        return fresh.j, fresh.shift, failed

    x, cell, reach = jax.lax.stop_gradient((x, cell, reach))
    is_whole = covers(pairs._origin, pairs.cutoff, x, cell, reach)
    return i, *jax.lax.cond(is_whole, lambda: (j, shift, np.False_), afresh)
