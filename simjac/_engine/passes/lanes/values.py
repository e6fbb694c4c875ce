"""What a jaxpr variable can hold while planning, and how it crosses into and out of buffers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine.ir.nodes import DTYPES, Buffer, Node
from simjac._engine.passes.lanes.grid import Grid, shrink
from simjac._engine.passes.lanes.scalariser import Scalariser


class Complex(NamedTuple):
    real: Grid
    imag: Grid


# A constant is an array. A bare buffer holds a type that kernels lack, such as a PRNG key.
Value = np.ndarray | jax.Array | Grid | Complex | Buffer


def is_constant(value: Value) -> bool:
    return isinstance(value, np.ndarray | jax.Array)


def is_complex(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.complexfloating)


def constant(value: Any, aval: Any) -> Value:
    if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        return value
    return np.asarray(value).astype(aval.dtype, copy=False)


def lane_dtype(dtype: Any) -> np.dtype | None:
    """The type of the nodes that hold `dtype`. Half precision is computed in float32."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.dtype(np.float64 if jnp.finfo(dtype).bits == 64 else np.float32)
    return None if jnp.issubdtype(dtype, jax.dtypes.extended) or dtype not in DTYPES else dtype


def parts(s: Scalariser, value: Value) -> list[Grid]:
    """The real part, then the imaginary part if there is one."""
    if isinstance(value, np.ndarray):
        pieces = [value.real, value.imag] if value.dtype.kind == "c" else [value]
        dtype = lane_dtype(value.dtype)
        narrowed = [np.broadcast_to(shrink(p).astype(dtype, copy=False), p.shape) for p in pieces]
        return [s.of_constant(piece) for piece in narrowed]
    assert isinstance(value, Grid | Complex)
    return [value] if isinstance(value, Grid) else list(value)


def from_parts(grids: Sequence[Grid]) -> Value:
    return grids[0] if len(grids) == 1 else Complex(*grids)


def nodes_of(s: Scalariser, value: Value) -> Iterator[Node]:
    if isinstance(value, Grid | Complex):
        for grid in parts(s, value):
            yield from s.distinct(grid)


def map_parts(s: Scalariser, fun: Callable[..., Node], *values: Value) -> Value:
    return from_parts([s.elementwise(fun, grids) for grids in zip(*[parts(s, v) for v in values])])


def new_buffers(aval: Any, active: bool, linear: bool = False) -> list[Buffer]:
    dtype, inexact = lane_dtype(aval.dtype), jnp.issubdtype(aval.dtype, jnp.inexact)
    count = (2 if is_complex(aval) else 1) if aval.size else 0
    stored = aval.dtype if dtype is None else dtype
    return [
        Buffer(aval.size, stored, None, active and inexact, linear and inexact)
        for _ in range(count)
    ]


def of_buffers(s: Scalariser, buffers: Sequence[Buffer], aval: Any) -> Value:
    if not buffers:
        return np.zeros(aval.shape, aval.dtype)
    if lane_dtype(aval.dtype) is None:
        return buffers[0]
    return from_parts([s.of_buffer(buffer, aval.shape) for buffer in buffers])


def to_buffers(s: Scalariser, value: Value) -> list[Buffer]:
    """Constants need none."""
    if is_constant(value):
        return []
    return [value] if isinstance(value, Buffer) else [s.materialise(g) for g in parts(s, value)]


def flatten(array: Any) -> list[Any]:
    """At run time: the contents of the buffers that hold `array`."""
    dtype = lane_dtype(array.dtype)
    pieces = [array.real, array.imag] if is_complex(array) else [array]
    flat = [piece.reshape(-1) for piece in pieces if piece.size]
    return flat if dtype is None else [piece.astype(dtype) for piece in flat]


def unflatten(flat: Sequence[Any], aval: Any) -> Any:
    """At run time: the inverse of `flatten`."""
    if not flat:
        return jnp.zeros(aval.shape, aval.dtype)
    array = (lax.complex(*flat) if len(flat) == 2 else flat[0]).reshape(aval.shape)
    return array if array.dtype == aval.dtype else array.astype(aval.dtype)


def as_array(value: Any) -> Any:
    """At run time: a constant, with its broadcast axes left for XLA to broadcast."""
    if not isinstance(value, np.ndarray) or value.dtype == jax.dtypes.float0:
        return value
    return jnp.broadcast_to(shrink(value), value.shape)
