"""Proves that an opaque operation acts independently along some axes, and so is block diagonal.

One axis is followed at a time, through differentiable values only: a loop's predicate, say, may
read the whole batch, as it carries no derivative. Anything not known to keep the axis mixes it.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from simjac._engine import registry, tuning
from simjac._engine.jaxpr import differentials, jaxprs, parameters, shards, walk

# The followed axis of each value, or None for a value that carries no derivative.
Axes = list[int | None]
_MIXED = -1

ELEMENTWISE = registry.BUILT_IN | shards.CASTS | frozenset(
    "acospi add_any asinpi atan2pi atanpi bessel_i0e bessel_i1e cbrt ceil clamp complex conj "
    "convert_element_type copy cospi device_put digamma erf_inv erfc exp2 exp2m1 floor fma fmuladd "
    "igamma igamma_grad_a igammac imag lgamma log2 log2p1 name nextafter one_minus_square "
    "polygamma polynomial real reduce_precision regularized_incomplete_beta rem round select_n "
    "sinpi tanpi zeta".split()
)  # fmt: skip
# Operations on the last two axes of their first operand.
MATRIX = frozenset(
    "cholesky eig eigh geqrf hessenberg householder_product lu qr schur svd triangular_solve "
    "tridiagonal".split()
)
CUMULATIVE = frozenset({"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"})


class _Mixed(Exception):
    """The followed axis does not stay apart."""


def _require(condition: Any) -> None:
    if not condition:
        raise _Mixed


def _agreed(axes: Sequence[int | None]) -> int | None:
    found = set(axes) - {None}
    _require(len(found) <= 1)
    return found.pop() if found else None


def _without(axis: int, removed: Sequence[int]) -> int:
    _require(axis not in removed)
    return axis - sum(r < axis for r in removed)


def _dot_general(eqn: Any, axes: Axes) -> int:
    contracted, batch = eqn.params["dimension_numbers"]
    start, found = len(batch[0]), []
    for side, axis in enumerate(axes):
        if axis is not None and axis in batch[side]:
            found.append(list(batch[side]).index(axis))
        elif axis is not None:
            found.append(start + _without(axis, [*contracted[side], *batch[side]]))
        start += eqn.invars[side].aval.ndim - len(contracted[side]) - len(batch[side])
    _require(len(set(found)) == 1)
    return found[0]


def _window_axes(eqn: Any) -> dict[int, int]:
    """Operand axis -> the axis of a gather's result, or a scatter's updates, that runs along it."""
    dims = eqn.params["dimension_numbers"]
    window, collapsed, indexed, operand_batch, index_batch = dims
    other = (eqn.outvars[0] if eqn.primitive.name == "gather" else eqn.invars[2]).aval
    shape = eqn.invars[0].aval.shape
    spanned = [d for d in range(len(shape)) if d not in (*collapsed, *operand_batch)]
    listed = [d for d in range(other.ndim) if d not in window]
    pairs = {d: w for d, w in zip(spanned, window) if other.shape[w] == shape[d]}
    return pairs | {d: listed[i] for d, i in zip(operand_batch, index_batch)}


def _array_rule(eqn: Any, axes: Axes) -> int | None:
    name, params = eqn.primitive.name, eqn.params
    _require(not parameters.has_new_names(eqn))
    if name == "dot_general":
        return _dot_general(eqn, axes)
    if name.startswith("scatter"):
        back = {other: d for d, other in _window_axes(eqn).items()}
        _require(axes[2] is None or axes[2] in back)
        axis = _agreed([axes[0], None if axes[2] is None else back[axes[2]]])
        _require(axis in back.values())
        return axis
    axis = _agreed(axes)
    assert axis is not None
    shape, out = eqn.invars[axes.index(axis)].aval.shape, eqn.outvars[0].aval.shape
    whole = axis < len(out) and all(v.aval.shape[axis : axis + 1] == (shape[axis],) for v in (
        *eqn.outvars, *(v for v in eqn.invars if v.aval.ndim)
    ))  # fmt: skip
    if name == "broadcast_in_dim":
        return params["broadcast_dimensions"][axis]
    if name == "transpose":
        return list(params["permutation"]).index(axis)
    if name == "reshape" and params["dimensions"] is None:
        before = math.prod(shape[:axis])
        same = [d for d, n in enumerate(out) if n == shape[axis] and math.prod(out[:d]) == before]
        _require(same)
        return same[0]
    if name == "squeeze":
        return _without(axis, params["dimensions"])
    if name in ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod"):
        return _without(axis, params["axes"])
    if name == "unstack":
        return _without(axis, [params["axis"]])
    if name == "stack":
        return axis + (params["axis"] <= axis)
    if name == "gather":
        _require(axis in _window_axes(eqn))
        return _window_axes(eqn)[axis]
    if name == "conv_general_dilated":
        image, _, result = params["dimension_numbers"]
        _require(axes[1] is None and axis == image[0] and params["batch_group_count"] == 1)
        return result[0]
    if name in MATRIX or name == "tridiagonal_solve":
        _require(axis < eqn.invars[0].aval.ndim - (2 if name in MATRIX else 1))
    elif (rule := registry.rule_for(eqn.primitive)) and rule.core_ndim:
        _require(axis < eqn.invars[0].aval.ndim - rule.core_ndim(**params))
    elif name in CUMULATIVE:
        _require(axis != params["axis"])
    elif name == "fft":
        _require(axis < len(shape) - len(params["fft_lengths"]))
    elif name == "rev":
        _require(axis not in params["dimensions"])
    elif name == "sort":
        _require(axis != params["dimension"])
    elif name == "pad":
        _require(not any(params["padding_config"][axis]))
    elif name.startswith(("reduce_window_", "select_and_")):
        _require(whole and params["window_dimensions"][axis] == 1)
        _require(params["window_strides"][axis] == 1 and not any(params["padding"][axis]))
    elif name in ("slice", "concatenate", "split", "dynamic_slice", "dynamic_update_slice", "tile"):
        _require(whole)
    else:
        _require(name in ELEMENTWISE)
    return axis


def kept_axis(eqn: Any, axes: Axes) -> int | None:
    """Where the axis lies in the results of an equation that holds no loop, if it stays apart."""
    try:
        return _array_rule(eqn, axes)
    except _Mixed:
        return None


def _equation(eqn: Any, axes: Axes) -> Axes:
    name, params, count = eqn.primitive.name, eqn.params, len(eqn.outvars)
    if name == "stop_gradient" or not any(jaxprs.is_inexact(v.aval) for v in eqn.outvars):
        return [None] * count
    rule = registry.rule_for(eqn.primitive)
    if rule is not None and rule.batch_ndim is not None:
        axis = _agreed(axes)
        _require(
            axis is not None and axis < rule.batch_ndim(*[v.aval for v in eqn.invars], **params)
        )
        return [axis] * count
    if (body := jaxprs.call_body(eqn)) is not None:
        return follow(body, axes)
    if name in jaxprs.CUSTOM_CALLS:
        return follow(params["call_jaxpr"], axes)
    if name == "cond":
        branches = [follow(branch, axes[1:]) for branch in params["branches"]]
        return [_agreed(found) for found in zip(*branches)]
    if name == "while":
        _, fixed, start = jaxprs.while_parts(eqn, axes)
        step = lambda c: follow(params["body_jaxpr"], fixed + c)
        return walk.settled(step, start, _agreed)
    if name == "scan":
        consts, carried = jaxprs.scan_groups(eqn)
        if not carried and set(axes[:consts]) <= {None} and set(axes[consts:]) <= {None, 0}:
            return [0] * count
        slices = [a if a is None else _without(a, [0]) for a in axes[consts + carried :]]
        step = lambda c: follow(params["jaxpr"], axes[:consts] + c + slices)
        results = walk.settled(step, axes[consts : consts + carried], _agreed)
        return results[:carried] + [a if a is None else a + 1 for a in results[carried:]]
    if name == "custom_linear_solve":
        # The solution is block diagonal if the matrix is; it takes the axis from either side.
        lengths, matvec = params["const_lengths"], params["jaxprs"].matvec
        right = axes[sum(lengths) :]
        step = lambda x: follow(matvec, axes[: lengths[0]] + x)
        return walk.settled(step, right, _agreed)[: len(right)] + [None] * (count - len(right))
    return [_array_rule(eqn, axes)] * count


def follow(traced: Any, axes: Axes) -> Axes:
    """A value may be mixed if no derivative leaves it, as when it is only compared."""

    def equation(eqn: Any, operands: Axes) -> Axes:
        results: Axes = [None] * len(eqn.outvars)
        if eqn.primitive.name != "stop_gradient" and any(axis is not None for axis in operands):
            try:
                _require(_MIXED not in operands)
                results = _equation(eqn, operands)
            except _Mixed:
                results = [_MIXED] * len(results)
        return [a if jaxprs.is_inexact(var.aval) else None for var, a in zip(eqn.outvars, results)]

    found = walk.propagate(traced, axes, equation, lambda value, aval: None)
    _require(_MIXED not in found)
    return found


def through(traced: Any, axes: Axes) -> int | None:
    """Where the axis lies in the one result, if it stays apart."""
    try:
        return follow(traced, axes)[0]
    except _Mixed:
        return None


def mixed_axes(jaxpr: Any) -> list[int]:
    """The axes of the last operand that do not stay apart, in their place, in the one result."""
    stays = lambda axis: through(jaxpr, [*[None] * (len(jaxpr.invars) - 1), axis]) == axis
    return [d for d, n in enumerate(jaxpr.invars[-1].aval.shape) if n > 1 and not stays(d)]


def _derivative(eqn: Any, moving: Sequence[int]) -> tuple[jaxprs.Closed, bool]:
    """Its code, and whether that runs in reverse, which a `while` cannot."""
    try:
        return differentials.applied(eqn, moving, reverse=True), True
    except differentials.NoRule:
        return differentials.applied(eqn, moving, reverse=False), False


def independent_axes(eqn: Any, moving: Sequence[int], has_rules: bool) -> list[tuple[Axes, Axes]]:
    """Each axis that stays apart, as it lies in every operand and in every result.

    A user's rule may mix what its function does not, so where there is one it is followed too.
    """
    derivative = functools.cache(lambda: _derivative(eqn, moving))
    shapes = [eqn.invars[i].aval.shape for i in moving]
    inexact = [i for i, var in enumerate(eqn.outvars) if jaxprs.is_inexact(var.aval)]
    found: list[tuple[Axes, Axes]] = []
    for first, size in enumerate(shapes[0]):
        options = [
            sorted((d for d, n in enumerate(shape) if n == size), key=lambda d: d != first)
            for shape in shapes[1:]
        ]
        for rest in itertools.islice(
            itertools.product(*options), tuning.MAX_BATCH_GUESSES if size > 1 else 0
        ):
            guess = dict(zip(moving, (first, *rest)))
            operands: Axes = [guess.get(i) for i in range(len(eqn.invars))]
            try:
                results = _equation(eqn, operands)
                for taken in found:
                    pairs = zip(itertools.chain(*taken), operands + results)
                    _require(all(a is None or a != b for a, b in pairs))
                if has_rules:
                    jaxpr, reverse = derivative()
                    ends = list(guess.values()), [results[i] for i in inexact]
                    given, wanted = ends[::-1] if reverse else ends
                    reached = follow(jaxpr, operands + given)[len(inexact) :]
                    _require(all(axis in (None, own) for axis, own in zip(reached, wanted)))
            except (_Mixed, differentials.NoRule):
                continue
            found.append((operands, results))
            break
    return found


def has_small_blocks(eqn: Any, moving: Sequence[int], most: int = tuning.MAX_BLOCK_SIDE) -> bool:
    """Whether the equation's Jacobian is sparse even if it is left whole."""
    shape = eqn.invars[moving[0]].aval.shape
    blocks = math.prod(shape[own[moving[0]]] for own, _ in independent_axes(eqn, moving, False))
    side = sum(eqn.invars[i].aval.size for i in moving) / blocks
    return blocks >= tuning.MIN_BLOCKS and side <= most
