"""The primitives that only move data, in NumPy. Broadcast axes stay broadcast, so stay cheap."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simjac._engine.passes.lanes.grid import shrink

Array = np.ndarray


def _joined(arrays: Sequence[Array], axis: int) -> Array:
    arrays = [a for a in arrays if a.size] or arrays
    shape = list(arrays[0].shape)
    shape[axis] = sum(a.shape[axis] for a in arrays)
    keep = tuple(
        slice(None) if d == axis or any(a.strides[d] for a in arrays) else slice(1)
        for d in range(len(shape))
    )
    return np.broadcast_to(np.concatenate([a[keep] for a in arrays], axis), shape)


def broadcast_in_dim(x: Array, shape: Sequence[int], dims: Sequence[int]) -> Array:
    ordered = x.transpose(np.argsort(dims))
    missing = tuple(d for d in range(len(shape)) if d not in dims)
    return np.broadcast_to(np.expand_dims(ordered, missing), shape)


def _pad(x: Array, fill: Array, padding_config: Any) -> Array:
    for axis, (low, high, gap) in enumerate(padding_config):
        if low or high or gap:
            length = x.shape[axis]
            source = np.arange(low + high + max(length * (gap + 1) - gap, 0)) - low
            inside = (source >= 0) & (source % (gap + 1) == 0) & (source // (gap + 1) < length)
            edge = np.broadcast_to(fill, x.shape[:axis] + (1,) + x.shape[axis + 1 :])
            padded = _joined([x, edge], axis)
            source = np.where(inside, source // (gap + 1), length)
            shape = padded.shape[:axis] + (len(source),) + padded.shape[axis + 1 :]
            x = np.broadcast_to(shrink(padded).take(source, axis, mode="clip"), shape)
    return x


def _slice(x: Array, p: dict[str, Any]) -> Array:
    strides = p["strides"] or [1] * x.ndim
    cuts: Any = (*map(slice, p["start_indices"], p["limit_indices"], strides), ...)
    return x[cuts]


def _reshape(x: Array, p: dict[str, Any]) -> Array:
    return (x if p["dimensions"] is None else x.transpose(p["dimensions"])).reshape(p["new_sizes"])


def take(x: Array, coordinates: Sequence[Array], shape: Sequence[int]) -> Array:
    """x[coordinates], broadcast to `shape`."""
    x = shrink(x)
    at = tuple(c if length > 1 else 0 for c, length in zip(coordinates, x.shape))
    return np.broadcast_to(x[at], shape)


# Each takes the parameters and then the operands, and returns the list of results.
MOVES: dict[str, Callable[..., Sequence[Array]]] = {
    "broadcast_in_dim": lambda p, x: [broadcast_in_dim(x, p["shape"], p["broadcast_dimensions"])],
    "reshape": lambda p, x: [_reshape(x, p)],
    "squeeze": lambda p, x: [x.squeeze(tuple(p["dimensions"]))],
    "transpose": lambda p, x: [x.transpose(p["permutation"])],
    "rev": lambda p, x: [np.flip(x, tuple(p["dimensions"]))],
    "slice": lambda p, x: [_slice(x, p)],
    "pad": lambda p, x, fill: [_pad(x, fill, p["padding_config"])],
    "concatenate": lambda p, *xs: [_joined(xs, p["dimension"])],
    "stack": lambda p, *xs: [_joined([np.expand_dims(x, p["axis"]) for x in xs], p["axis"])],
    "split": lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "unstack": lambda p, x: list(np.moveaxis(x, p["axis"], 0)),
}
