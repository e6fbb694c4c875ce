"""Gathers, scatters and dynamic slices, with constant or traced indices, bounded as in JAX."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from simjac._engine import tuning
from simjac._engine.ir.nodes import DROP, INDEX, Node
from simjac._engine.passes.lanes import movement
from simjac._engine.passes.lanes.grid import Grid, compress, move, rearranged
from simjac._engine.passes.lanes.scalariser import Scalariser

Indices = np.ndarray | Grid


class Windows(NamedTuple):
    """Where each element of a gather's result, or a scatter's updates, lies in the operand.

    Its coordinate on axis d is `within[d]`, plus `starts[d]` where there is one. A start is in
    range from 0 to `last[d]`. Every array has the rank of `shape`, and broadcasts to it.
    """

    shape: tuple[int, ...]
    within: list[np.ndarray]
    starts: dict[int, Indices]
    last: list[int]

    @property
    def is_static(self) -> bool:
        return not any(isinstance(start, Grid) for start in self.starts.values())


def _along(shape: Sequence[int], axis: int | None) -> np.ndarray:
    lengths = [n if d == axis else 1 for d, n in enumerate(shape)]
    return np.arange(math.prod(lengths)).reshape(lengths)


def _viewed(indices: Indices, view: Any) -> Indices:
    return rearranged(indices, view) if isinstance(indices, Grid) else compress(view(indices))


def windows(dims: Any, operand: Sequence[int], indices: Indices, shape: Sequence[int]) -> Windows:
    """Reads the dimension numbers of a gather or a scatter, whose fields correspond."""
    window, collapsed, indexed, operand_batch, index_batch = dims
    listed = [d for d in range(len(shape)) if d not in window]
    spanned = [d for d in range(len(operand)) if d not in (*collapsed, *operand_batch)]
    runs_along = dict(zip(spanned, window))
    last = [n - (shape[runs_along[d]] if d in runs_along else 1) for d, n in enumerate(operand)]
    runs_along |= {d: listed[i] for d, i in zip(operand_batch, index_batch)}
    starts = {
        d: _viewed(indices, lambda a, k=k: np.expand_dims(a[..., k], tuple(window)))
        for k, d in enumerate(indexed)
    }
    within = [_along(shape, runs_along.get(d)) for d in range(len(operand))]
    return Windows(tuple(shape), within, starts, last)


def one_window(operand: Sequence[int], starts: Sequence[Indices], shape: Sequence[int]) -> Windows:
    view = lambda a: a.reshape([1] * len(shape))
    return Windows(
        tuple(shape),
        [_along(shape, d) for d in range(len(shape))],
        {d: _viewed(start, view) for d, start in enumerate(starts) if shape[d] < operand[d]},
        [n - length for n, length in zip(operand, shape)],
    )


def _static_part(at: Windows) -> tuple[list[np.ndarray], np.ndarray]:
    """Coordinates with the constant starts clamped and added, and whether those were in range."""
    coordinates, inside = list(at.within), np.ones([1] * len(at.shape), bool)
    for d, start in at.starts.items():
        if not isinstance(start, Grid):
            start = start.astype(np.int64)
            inside = inside & (start >= 0) & (start <= at.last[d])
            coordinates[d] = coordinates[d] + start.clip(0, at.last[d])
    return coordinates, inside


def _traced_part(
    s: Scalariser, at: Windows, strides: Sequence[int], inside: np.ndarray
) -> tuple[Grid, Grid]:
    """The flat shift that the traced starts, clamped, add; and whether all were in range."""
    shift, valid = s.of_constant(np.zeros(inside.shape, INDEX)), s.of_constant(inside)
    for d, start in at.starts.items():
        if isinstance(start, Grid):
            # Clamp before narrowing, so that a huge int64 index cannot wrap into range.
            clamped = s.apply("min", s.apply("max", start, 0), at.last[d])
            valid = s.apply("and", valid, s.apply("eq", clamped, start))
            shift = s.apply("add", shift, s.apply("mul", s.convert(clamped, INDEX), strides[d]))
    return shift, valid


def _row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[d + 1 :]) for d in range(len(shape))]


def gather_constant(operand: np.ndarray, at: Windows, fill: Any) -> np.ndarray:
    coordinates, inside = _static_part(at)
    taken = movement.take(operand, coordinates, at.shape)
    return taken if fill is None or inside.all() else np.where(inside, taken, fill)


def gather(s: Scalariser, operand: Grid, at: Windows, fill: np.ndarray | None) -> Grid:
    """Windows out of range are clamped, or else filled with `fill`."""
    if at.is_static:
        grids = [operand] if fill is None else [operand, s.of_constant(fill)]
        return move(lambda x, spare=None: [gather_constant(x, at, spare)], grids)[0]
    coordinates, inside = _static_part(at)
    traced = [d for d, start in at.starts.items() if isinstance(start, Grid)]
    operand = s.with_lanes_along(operand, traced)
    strides = [n * (m > 1) for n, m in zip(_row_major(operand.lanes.shape), operand.lanes.shape)]
    shift, valid = _traced_part(s, at, strides, inside)
    origin = rearranged(operand, lambda x: movement.take(x, coordinates, at.shape))
    serials, lanes = (
        s.of_constant(np.broadcast_to(array, at.shape)) for array in (origin.serials, origin.lanes)
    )

    def read(serial: Node, lane: Node, moved: Node) -> Node:
        return s.remap(s.node(serial.data), s.nodes.apply("add", moved, lane))

    if origin.serials.size > 100:
        # The unrolled axes of the operand were indexed by a long list.
        flat = s.of_buffer(s.materialise(operand), operand.shape)
        return gather(s, flat, at._replace(starts=_all_traced(s, at)), fill)
    result = s.elementwise(read, [serials, lanes, shift], origin.unrolled_axes)
    return result if fill is None else s.apply("select", valid, result, s.of_constant(fill))


def _all_traced(s: Scalariser, at: Windows) -> dict[int, Indices]:
    as_grid = lambda a: (
        a if isinstance(a, Grid) else s.of_constant(a.clip(-1, 2**31 - 1).astype(INDEX))
    )
    return {d: as_grid(a) for d, a in at.starts.items()}


def flat_places(at: Windows, operand: Sequence[int], clip: bool) -> np.ndarray:
    coordinates, inside = _static_part(at)
    flat = sum((c * stride for c, stride in zip(coordinates, _row_major(operand))), 0 * inside)
    return flat if clip else np.where(inside, flat, -1)


def _placed(operand: Grid, updates: Grid, destinations: np.ndarray) -> Grid:
    destinations = np.broadcast_to(destinations, updates.shape)
    kept = destinations >= 0

    def place(target: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
        target = target.copy()
        target.reshape(-1)[destinations[kept]] = values[kept]
        return [target]

    return move(place, [operand, updates])[0]


def scatter_constant(operand: Grid, updates: Grid, at: Windows, clip: bool) -> Grid:
    """Where indices repeat the last update wins, as on XLA's CPU."""
    return _placed(operand, updates, flat_places(at, operand.shape, clip))


def scatter_add(s: Scalariser, operand: Grid, updates: Grid, at: Windows, clip: bool) -> Grid:
    if at.is_static:
        destinations = np.broadcast_to(flat_places(at, operand.shape, clip), updates.shape)
        if updates.size <= operand.size <= 4 * updates.size or operand.size <= tuning.MAX_POSITIONS:
            if np.bincount(destinations.reshape(-1) + 1)[1:].max(initial=0) <= 1:
                zeros = s.of_constant(np.broadcast_to(operand.dtype.type(-0.0), operand.shape))
                return s.apply("add", operand, _placed(zeros, updates, destinations))
        terms = s.terms(updates, destinations)
    else:
        shift, valid = _traced_part(s, at, _row_major(operand.shape), _static_part(at)[1])
        base = shift if clip else s.apply("select", valid, shift, DROP)
        terms = s.traced_terms(updates, base, flat_places(at, operand.shape, True))
    first, *others = s.distinct(operand)
    is_zero = not others and first.op == "const" and first.data == 0
    # A sum that starts at -0.0 may hold masks; see `eliminate.labels`.
    fill = float(first.data) if is_zero else 0.0
    total = s.of_buffer(s.program.add_sum(operand.size, operand.dtype, terms, fill), operand.shape)
    return total if is_zero else s.apply("add", operand, total)


def overwrite(s: Scalariser, operand: Grid, updates: Grid, source: Grid) -> Grid:
    """Each element is the update at flat position `source`, or is kept where that is negative."""
    flat = rearranged(updates, lambda a: a.reshape(-1))
    at = Windows(source.shape, [_along(source.shape, None)], {0: source}, [updates.size - 1])
    return s.apply("select", s.apply("ge", source, 0), gather(s, flat, at, None), operand)


def overwrite_apart(s: Scalariser, operand: Grid, updates: Grid, at: Windows, clip: bool) -> Grid:
    """A write to traced windows that cannot meet, so a sum of numbers says what lands where."""
    zeros = s.of_constant(np.broadcast_to(INDEX.type(0), operand.shape))
    numbers = s.of_constant(np.arange(1, updates.size + 1, dtype=INDEX).reshape(updates.shape))
    source = s.apply("sub", scatter_add(s, zeros, numbers, at, clip), 1)
    return overwrite(s, operand, updates, source)


def fill_value(params: dict[str, Any], dtype: np.dtype) -> np.ndarray | None:
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return None
    return np.asarray(params["fill_value"]).astype(dtype)
