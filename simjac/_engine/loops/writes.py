"""An array as what it was, and a list of what has been written to it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine import tuning

READS = "dynamic_slice", "gather"


class Write(NamedTuple):
    """Values for flat places, in order; a place past the end is none. With no places, an addend.

    If they are one `tile` of the array, any other of that shape is the same or apart from it.
    """

    places: Any
    values: Any
    overwrites: np.ndarray = np.zeros(0, bool)
    tile: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Draft:
    """The carry of this number: `start`, and then the writes.

    `recent` says of each place that a step reads whether an earlier one wrote it, and what.
    """

    number: int
    start: Any
    places: Any  # made outside the loop, whose steps would otherwise look as large as the array
    writes: tuple[Write, ...] = ()
    is_readable: bool = True
    recent: tuple[Any, Any] | None = None

    @classmethod
    def of(cls, number: int, start: Any) -> "Draft":
        return cls(number, start, _numbered(jnp.shape(start)))

    def written(self, *writes: Write) -> "Draft":
        return replace(self, writes=(*self.writes, *writes))

    def can_read(self, tile: tuple[int, ...] | None) -> bool:
        """Each value of an unlike write costs a select."""
        if not self.is_readable or any(own.places is None for own in self.writes):
            return False
        unlike = (own.places.size for own in self.writes if tile is None or own.tile != tile)
        return sum(unlike) <= tuning.MAX_UNROLLED_STEPS

    def at(self, places: Any, values: Any, tile: tuple[int, ...] | None) -> Any:
        """What the writes make of the values at these places."""
        is_inside = places < jnp.size(self.start)
        for write in self.writes:
            is_alike = tile is not None and write.tile == tile
            for at, new, overwrites in [write[:3]] if is_alike else zip(*write[:3]):
                new = new if overwrites.all() else values + new
                values = jnp.where((places == at) & is_inside, new, values)
        return values

    def merged(self) -> list[Write]:
        """At most one addend, and one list. Their order matters only if that overwrites."""
        addends = [own.values for own in self.writes if own.places is None]
        found = [Write(None, functools.reduce(jnp.add, addends))] if addends else []
        if listed := [own for own in self.writes if own.places is not None]:
            places, values, overwrites, _ = zip(*listed)
            found.append(Write(jnp.hstack(places), jnp.hstack(values), np.hstack(overwrites)))
        return found

    def finished(self) -> Any:
        array = jnp.asarray(self.start)
        for own in self.merged():
            array = array + own.values if own.places is None else _applied(array, *own[:3])
        return array


def _numbered(shape: Sequence[int]) -> Any:
    return jnp.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _applied(array: Any, places: Any, values: Any, overwrites: np.ndarray) -> Any:
    flat = array.ravel()
    if overwrites.any():
        # XLA does not say which of two writes to one place wins, so the earlier ones are dropped.
        times = np.arange(len(overwrites), dtype=np.int32)
        last = jnp.zeros(flat.size, np.int32).at[places].max(times * overwrites, mode="drop")
        places = jnp.where(last.at[places].get(mode="clip") <= times, places, flat.size)
        flat = flat.at[places[overwrites]].set(values[overwrites], mode="drop")
    if not overwrites.all():
        adds = ~overwrites if overwrites.any() else slice(None)
        flat = flat.at[places[adds]].add(values[adds], mode="drop")
    return flat.reshape(array.shape)


def touched(eqn: Any, args: Sequence[Any]) -> tuple[Any, tuple[int, ...] | None]:
    """Those that a read or a write touches, and their shape if they are one tile."""
    name, params, aval = eqn.primitive.name, eqn.params, eqn.invars[0].aval
    every = args[0].places if is_draft(args[0]) else _numbered(aval.shape)
    if name.startswith("dynamic_"):
        sizes = params["slice_sizes"] if name in READS else jnp.shape(args[1])
        places = lax.dynamic_slice_p.bind(every, *args[2 - (name in READS) :], slice_sizes=sizes)
    else:
        dims, sizes = params["dimension_numbers"], params.get("slice_sizes")
        if name != "gather":
            window, single = iter(dims.update_window_dims), (*dims[1], *dims.operand_batching_dims)
            sizes = [1 if d in single else args[2].shape[next(window)] for d in range(aval.ndim)]
        modes = lax.GatherScatterMode
        is_read = name == "gather" and params["mode"] != modes.FILL_OR_DROP
        is_clamped = is_read or params["mode"] == modes.CLIP
        how: Any = dict(mode="clip") if is_clamped else dict(mode="fill", fill_value=aval.size)
        places = lax.gather(every, args[1], lax.GatherDimensionNumbers(*dims), sizes, **how)
    is_tile = places.size == math.prod(sizes) and all(
        n in (1, m) for n, m in zip(sizes, aval.shape)
    )
    return places.ravel(), tuple(sizes) if is_tile else None


def write_of(eqn: Any, args: Sequence[Any]) -> Write:
    name, (places, tile) = eqn.primitive.name, touched(eqn, args)
    values = jnp.ravel(args[1 if name == "dynamic_update_slice" else 2])
    overwrites = np.full(values.size, not name.startswith("scatter-"))
    return Write(places, -values if name == "scatter-sub" else values, overwrites, tile)


def only_where(is_chosen: Any, write: Write, size: int) -> Write:
    if write.places is None:
        return Write(None, jnp.where(is_chosen, write.values, jnp.zeros_like(write.values)))
    if jnp.ndim(is_chosen):
        is_chosen = is_chosen.ravel().at[write.places].get(mode="clip")
    return write._replace(places=jnp.where(is_chosen, write.places, size))


def is_draft(value: Any) -> bool:
    return isinstance(value, Draft)
