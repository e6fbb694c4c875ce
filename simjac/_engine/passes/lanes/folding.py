"""Evaluates equations on constants while planning, so that indices are known."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from simjac._engine.ir.builder import NUMPY_OPERATIONS
from simjac._engine.jaxpr import jaxprs, parameters, shards
from simjac._engine.passes.lanes import indexing, values
from simjac._engine.passes.lanes.grid import shrink
from simjac._engine.passes.lanes.movement import MOVES, broadcast_in_dim
from simjac._engine.passes.lanes.values import Value

# JAX would compile each of these first.
_ELEMENTWISE: dict[str, Any] = {**NUMPY_OPERATIONS, "stop_gradient": np.asarray, "copy": np.asarray}
_LOOPS = frozenset({"scan", "while"})
# These mean something only on a device, under a mesh or inside a mapped axis.
_UNFOLDABLE = frozenset({"platform_index", "axis_index", "psum", "pure_callback", "ffi_call"})


def is_foldable(eqn: Any, args: Sequence[Value]) -> bool:
    if eqn.effects or not all(map(values.is_constant, args)):
        return False
    if shards.types_of(eqn) and any(True for _ in jaxprs_in_params(eqn.params)):
        return False
    names = {inner.primitive.name for inner in jaxprs.nested_equations(eqn)}
    if names & _UNFOLDABLE or eqn.params.get("branches_platforms") is not None:
        return False
    # A long loop would make planning slow, which only an index is worth.
    return not names & _LOOPS or not all(jaxprs.is_inexact(var.aval) for var in eqn.outvars)


def _in_numpy(eqn: Any, args: Sequence[Any]) -> Sequence[Any] | None:
    name, params, out = eqn.primitive.name, eqn.params, eqn.outvars[0].aval
    if name in MOVES:
        return MOVES[name](params, *args)
    if name == "device_put":
        return args
    if name == "iota":
        ramp = np.arange(out.shape[params["dimension"]]).astype(out.dtype)
        return [broadcast_in_dim(ramp, out.shape, [params["dimension"]])]
    if name == "gather" and args[0].size:
        at = indexing.windows(params["dimension_numbers"], args[0].shape, args[1], out.shape)
        return [indexing.gather_constant(args[0], at, indexing.fill_value(params, out.dtype))]
    if name == "scatter-max" and out.ndim == 1 and out.dtype.kind == "i":
        at = indexing.windows(params["dimension_numbers"], out.shape, args[1], args[2].shape)
        places = indexing.flat_places(at, out.shape, params["mode"] == lax.GatherScatterMode.CLIP)
        found = np.append(args[0], out.dtype.type(0))  # the last takes those that are dropped
        np.maximum.at(found, np.broadcast_to(places, at.shape), args[2])
        return [found[:-1]]
    args = [shrink(arg) for arg in args]
    if any(arg.dtype.kind not in "biuf" for arg in args):
        return None
    if name in _ELEMENTWISE:
        result = _ELEMENTWISE[name](*args)
    elif name == "div" and out.dtype.kind == "f":
        result = np.divide(*args)
    elif name == "select_n" and args[0].dtype == bool and len(args) == 3:
        result = np.where(args[0], args[2], args[1])
    elif name == "convert_element_type" and (args[0].dtype.kind != "f" or out.dtype.kind == "f"):
        result = args[0]
    else:
        return None
    return [np.broadcast_to(np.asarray(result).astype(out.dtype, copy=False), out.shape)]


def fold(eqn: Any, args: Sequence[Value]) -> list[Value]:
    results = None
    plain = not any(jnp.issubdtype(v.aval.dtype, jax.dtypes.extended) for v in eqn.outvars)
    plain = plain and parameters.are_understood(eqn)
    if plain and all(isinstance(arg, np.ndarray) for arg in args):
        with np.errstate(all="ignore"):
            results = _in_numpy(eqn, args)
    if results is None:
        with jax.core.eval_context():
            results = jaxprs.as_function(eqn)(*args)
    return [values.constant(result, var.aval) for result, var in zip(results, eqn.outvars)]
