"""Recognises index tables that are slices, transposes and broadcasts, which XLA runs far faster."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

_MAX_AXES = 6


class Strided(NamedTuple):
    """The table start + sum of i[d] * steps[d], over an array of this shape, flattened."""

    start: int
    shape: tuple[int, ...]
    steps: tuple[int, ...]

    def without_repeats(self) -> np.ndarray:
        table = np.array(self.start, np.int32)
        for length, step in zip(self.shape, self.steps):
            if step:
                table = table[..., None] + np.arange(length, dtype=np.int32) * step
        return table.reshape(-1)


def as_strided(table: np.ndarray) -> Strided | None:
    shape: list[int] = []
    steps: list[int] = []
    if table.min() < 0:
        return None
    while len(table) > 1:
        gaps = np.diff(table)
        length = int(np.argmax(gaps != gaps[0])) + 1 if (gaps != gaps[0]).any() else len(table)
        if len(table) % length or len(shape) == _MAX_AXES:
            return None
        rows = table.reshape(-1, length)
        if length < len(table) and (np.diff(rows) != gaps[0]).any():
            return None
        shape.insert(0, length)
        steps.insert(0, int(gaps[0]))
        table = rows[:, 0]
    return Strided(int(table[0]), tuple(shape), tuple(steps))


def _sliced(flat: Any, at: Strided) -> Any | None:
    axes = sorted((d for d, step in enumerate(at.steps) if step), key=lambda d: -at.steps[d])
    reach = [(at.shape[d] - 1) * at.steps[d] for d in axes]
    nested = all(sum(reach[i + 1 :]) < at.steps[d] for i, d in enumerate(axes))
    if min(at.steps, default=0) < 0 or not nested or at.start + sum(reach) >= len(flat):
        return None
    part, start = flat, at.start
    for i, d in enumerate(axes[:-1]):
        # Start the rows early where they fit, since a slice is cheaper than a pad.
        early = min(start, at.steps[d] - 1 - sum(reach[i + 1 :]))
        spare = part.shape[-1] - (start - early) - at.shape[d] * at.steps[d]
        part = lax.slice_in_dim(part, start - early, part.shape[-1] - max(spare, 0), axis=-1)
        if spare < 0:
            part = lax.pad(part, jnp.zeros((), part.dtype), [(0, 0, 0)] * i + [(0, -spare, 0)])
        part, start = part.reshape(*part.shape[:-1], at.shape[d], at.steps[d]), early
    if not axes:
        return jnp.broadcast_to(part[start], math.prod(at.shape))
    part = lax.slice_in_dim(part, start, start + reach[-1] + 1, at.steps[axes[-1]], axis=-1)
    part = part.transpose(np.argsort(axes))
    return lax.broadcast_in_dim(part, at.shape, sorted(axes)).reshape(-1)


def take(flat: Any, table: np.ndarray, offset: int = 0, at: Strided | None = None) -> Any:
    """flat[table + offset], clamped. `at` is `as_strided(table)`."""
    sliced = None if at is None else _sliced(flat, at._replace(start=at.start + offset))
    if sliced is not None:
        return sliced
    return jnp.take(flat, jnp.asarray(table) + np.int32(offset), mode="clip")
