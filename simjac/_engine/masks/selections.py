"""Finds where a function selects, and makes JAX's derivative select there too."""

import enum
import functools
import re
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params

from simjac._engine.jaxpr import jaxprs, shards, walk

_EXTREMES = frozenset({"max", "min", "reduce_max", "reduce_min"})
# The code of a rule or a kernel is not looked at.
_SELECTING = jaxprs.CUSTOM_CALLS | _EXTREMES | frozenset(
    "clamp cond dynamic_update_slice reduce_window_max reduce_window_min scatter scatter-max "
    "scatter-min select_and_gather_add select_and_scatter_add select_n "
    "simjac_kernel sort top_k".split()
)  # fmt: skip
# These select only to arrange their own work, and second code for masks takes long to compile.
_SMOOTH = re.compile(
    r"(lax|numpy|scipy)/linalg\.py:.*|.*:_?(diag|logaddexp|logsumexp_impl|softmax|softplus|trace)"
)
_KEEPING = shards.CASTS | frozenset(
    "broadcast_in_dim convert_element_type copy reshape rev slice squeeze transpose".split()
)

_known: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


class _Role(enum.IntEnum):
    COUNTED = -1  # a position along an axis, or an identity matrix
    STILL = 0
    BOOLEAN = 1  # perhaps converted, and moved
    MOVING = 2
    SELECTED = 3


def _roles(eqn: Any, operands: Sequence[_Role]) -> list[_Role]:
    name, role = eqn.primitive.name, max(operands, default=_Role.STILL)
    inner = list(jaxprs_in_params(eqn.params))
    if name == "iota" or name in ("add", "eq") and _Role.COUNTED in operands and not role > 0:
        return [_Role.COUNTED]
    if role < _Role.MOVING or name == "stop_gradient":
        role = _Role.BOOLEAN if role == _Role.BOOLEAN and name in _KEEPING else _Role.STILL
    elif any(_SMOOTH.fullmatch(jaxprs.name_in_jax(own)) for own in inner):
        pass
    elif name in _SELECTING or name == "mul" and _Role.BOOLEAN in operands:
        role = _Role.SELECTED
    elif hidden := eqn.params.get("executable"):
        role = _Role.SELECTED if selects(hidden.function.jaxpr) else role
    elif any(map(selects, inner)):
        role = _Role.SELECTED
    return [_role_of(var.aval, role) for var in eqn.outvars]


def _is_boolean(aval: Any) -> bool:
    return getattr(aval, "dtype", None) == jnp.bool_


def _role_of(aval: Any, if_float: _Role) -> _Role:
    if jaxprs.is_inexact(aval):
        return if_float
    return _Role.BOOLEAN if _is_boolean(aval) else _Role.STILL


def selects(code: Any) -> bool:
    """Whether a derivative of this jaxpr, or equation, may pass through a selection."""
    operands = [_role_of(var.aval, _Role.MOVING) for var in code.invars]
    if hasattr(code, "primitive"):
        return _Role.SELECTED in _roles(code, operands)
    if code not in _known:
        function = jaxprs.Closed(code, [None] * len(code.constvars))
        still = lambda value, aval: _role_of(aval, _Role.STILL)
        _known[code] = _Role.SELECTED in walk.propagate(function, operands, _roles, still)
    return _known[code]


def _extreme(eqn: Any, *operands: Any) -> list[Any]:
    """JAX multiplies the tangent of a loser by zero."""
    fixed = list(map(lax.stop_gradient, operands))
    if "axes" in eqn.params:
        others = [lax.expand_dims(jaxprs.bind(eqn, *fixed)[0], eqn.params["axes"])]
    else:
        others = fixed[::-1]

    def loses(own: Any, best: Any) -> Any:
        # XLA may round two copies of the winner differently.
        lead = best - own if eqn.primitive.name.endswith("max") else own - best
        return lead > jnp.minimum(abs(best), abs(own)) * float(jnp.finfo(best.dtype).eps) ** 0.5

    gated = [jnp.where(loses(own, y), own, x) for x, own, y in zip(operands, fixed, others)]
    return jaxprs.bind(eqn, *gated)


def _boolean_product(side: int, *factors: Any) -> list[Any]:
    return [jnp.where(factors[side] != 0, factors[1 - side], 0)]


def _explicit(booleans: set[Any], eqn: Any) -> Any:
    name, avals = eqn.primitive.name, [var.aval for var in (*eqn.invars, *eqn.outvars)]
    is_converted = lambda var: not booleans.isdisjoint(walk.variables([var]))
    if name in _KEEPING and (_is_boolean(avals[0]) or is_converted(eqn.invars[0])):
        booleans.update(eqn.outvars)
    if name in jaxprs.CUSTOM_CALLS:
        return eqn
    if name not in ("mul", *_EXTREMES):
        inner = functools.partial(jaxprs.map_inner, eqn, functools.partial(_explicit, booleans))
        return shards.with_axes_of(eqn, inner) if jaxprs.holds_code(eqn) else eqn
    if len({aval.dtype for aval in avals}) > 1 or not jnp.issubdtype(avals[0].dtype, jnp.floating):
        return eqn
    if name in _EXTREMES:
        return jaxprs.replaced(eqn, functools.partial(_extreme, eqn))
    sides = [side for side, var in enumerate(eqn.invars) if is_converted(var)]
    return jaxprs.replaced(eqn, functools.partial(_boolean_product, sides[0])) if sides else eqn


def explicit(eqn: Any) -> Any:
    """The same equation, with a select at each maximum, minimum and product with a boolean."""
    return _explicit(set(), eqn) if selects(eqn) else eqn
