"""Sliding windows, written out as sums of shifted arrays. Each rewrite may give None."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine import tuning
from simjac._engine.jaxpr import jaxprs


def _padded(x: jax.Array, padding: Any, spread: Any, fill: Any = 0) -> jax.Array:
    """Along its last axes, as windows slide over it."""
    config = [(lo, hi, d - 1) for (lo, hi), d in zip(padding, spread)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0)] * (x.ndim - len(config)) + config)


def _windows(
    x: jax.Array, shape: Any, geometry: Sequence[Any], fill: Any = 0
) -> dict[tuple[int, ...], jax.Array]:
    """For each place in a sliding window over the last axes, what lies under it."""
    window, strides, padding, spread, gaps = geometry
    whole = _padded(x, padding, spread, fill)
    return {
        place: whole[
            ...,
            *(
                slice(p * gap, p * gap + (n - 1) * stride + 1, stride)
                for p, gap, n, stride in zip(place, gaps, shape, strides)
            ),
        ]
        for place in itertools.product(*map(range, window))
    }


def reduction(eqn: Any) -> Callable[..., Any] | None:
    """A sum, or a reduction by the user's own code, whose operands end in their identities."""
    keys = "window_dimensions window_strides padding base_dilation window_dilation".split()
    geometry, shape = [eqn.params[key] for key in keys], eqn.outvars[0].aval.shape
    if math.prod(geometry[0]) > tuning.MAX_STENCIL:
        return None
    if eqn.primitive.name == "reduce_window_sum":
        return lambda x: functools.reduce(lax.add, _windows(x, shape, geometry).values())
    combine, count = jaxprs.closed(eqn.params["jaxpr"]), len(eqn.outvars)

    def folded(*args: jax.Array) -> list[jax.Array]:
        arrays, starts = args[:count], args[count:]
        found = [jnp.broadcast_to(start, shape).ravel() for start in starts]
        each = [_windows(x, shape, geometry, start).values() for x, start in zip(arrays, starts)]
        for under in zip(*each):
            found = jax.vmap(combine.__call__)(*found, *map(jnp.ravel, under))
        return [own.reshape(shape) for own in found]

    return folded


def convolution(eqn: Any) -> Callable[..., Any] | None:
    params, out = eqn.params, eqn.outvars[0].aval
    image_axes, filter_axes, out_axes = params["dimension_numbers"]
    features, channels, *window = (eqn.invars[1].aval.shape[a] for a in filter_axes)
    if params["batch_group_count"] != 1 or channels * math.prod(window) > tuning.MAX_STENCIL:
        return None
    if features > params["feature_group_count"] * 16:
        return None
    shape = [out.shape[a] for a in out_axes[2:]]
    geometry = [params[k] for k in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")]

    def stencil(image: jax.Array, weights: jax.Array) -> jax.Array:
        image = image.transpose(image_axes).astype(out.dtype)
        weights = weights.transpose(filter_axes).astype(out.dtype)
        per_group = features // params["feature_group_count"]
        terms = [
            jnp.repeat(under[:, c::channels], per_group, axis=1)
            * weights[:, c, *place].reshape(1, -1, *[1] * len(window))
            for place, under in _windows(image, shape, [window, *geometry]).items()
            for c in range(channels)
        ]
        return jnp.moveaxis(functools.reduce(lax.add, terms), range(out.ndim), out_axes)

    return stencil


def without_zero_taps(
    eqn: Any, support: np.ndarray | None, room: float
) -> Callable[..., Any] | None:
    """A convolution whose filters are mostly zeros, such as those that cut out patches.

    None if it would take more products than there is `room` for.
    """
    params, out = eqn.params, eqn.outvars[0].aval
    if support is None or params["batch_group_count"] != 1:
        return None
    image_axes, filter_axes, out_axes = params["dimension_numbers"]
    features, *taps = (support.shape[axis] for axis in filter_axes)
    marks = support.transpose(filter_axes).reshape(features, -1)
    most = marks.sum(1).max()
    limit = min(tuning.MAX_STENCIL, tuning.MAX_DENSITY * marks.shape[1], room / out.size)
    if not 0 < most <= limit:
        return None
    chosen = np.argsort(~marks, kind="stable")[:, :most].T.astype(np.int32)
    pixels = np.indices([out.shape[axis] for axis in out_axes[2:]], np.int32, sparse=True)
    by_feature = lambda array: array.reshape(features, *[1] * len(pixels))
    groups = np.arange(features) // (features // params["feature_group_count"])

    def stencil(image: jax.Array, weights: jax.Array) -> jax.Array:
        image = image.transpose(image_axes).astype(out.dtype)
        image = _padded(image, params["padding"], params["lhs_dilation"])
        weights = weights.transpose(filter_axes).astype(out.dtype).reshape(features, -1)
        terms = []
        for tap in chosen:
            channel, *place = np.unravel_index(tap, taps)
            steps = zip(pixels, params["window_strides"], place, params["rhs_dilation"])
            at = [pixel * stride + by_feature(p * gap) for pixel, stride, p, gap in steps]
            under = image[:, by_feature(groups * taps[0] + channel), *at]
            terms.append(under * by_feature(weights[np.arange(features), tap])[None])
        return jnp.moveaxis(functools.reduce(jnp.add, terms), range(out.ndim), out_axes)

    return stencil
