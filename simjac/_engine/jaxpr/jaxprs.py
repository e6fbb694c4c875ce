"""Reads jaxprs, in the same way on every supported JAX."""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from simjac._engine.jaxpr import shards

# Calls that mean nothing but their body, by the parameter that holds it.
_CALL_BODIES = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "simjac_sealed": "body",
    "simjac_twofold": "careful",
}
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})
HIGH = "call_hi_primitive"

_opened: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Unplannable(TypeError):
    """The function has no plan, though JAX may have a dense derivative of it."""


@dataclass(frozen=True, eq=False)
class Closed:
    """A jaxpr and the values of its constants."""

    jaxpr: Any
    consts: Sequence[Any]

    def typed(self, *args: Any) -> list[Any]:
        """On values of the very types that it was traced with."""
        return jax.core.eval_jaxpr(self.jaxpr, self.consts, *args)

    def __call__(self, *args: Any) -> list[Any]:
        """On plain values; see `shards`."""
        types = shards.types_in(self.jaxpr)
        return list(shards.on_plain_values(self.typed, self.jaxpr, types)(*args))

    def mapped(self, change: Callable[[Any], Any]) -> "Closed":
        """With `change` applied to each equation."""
        return Closed(self.jaxpr.replace(eqns=list(map(change, self.jaxpr.eqns))), self.consts)


def closed(jaxpr: Any) -> Closed:
    jaxpr, consts = (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, ())
    if jaxpr.is_high and contains(jaxpr, {HIGH}):
        if jaxpr not in _opened:
            _opened[jaxpr] = jaxpr.replace(eqns=list(map(_open, jaxpr.eqns)))
        jaxpr = _opened[jaxpr]
    return Closed(jaxpr, consts)


def _open(eqn: Any) -> Any:
    """With each high-level primitive in it, such as `custom_root` in jax 0.12.2, as a `custom_jvp`.

    Such a primitive hides its code, and with it any loop, decomposition or registered rule.
    """
    if eqn.primitive.name != HIGH:
        is_hidden = any(inner.primitive.name == HIGH for inner in nested_equations(eqn))
        return shards.with_axes_of(eqn, lambda: map_inner(eqn, _open)) if is_hidden else eqn
    avals = [var.aval for var in eqn.invars]
    if not all(isinstance(var.aval, jax.core.ShapedArray) for var in (*eqn.invars, *eqn.outvars)):
        return eqn
    fun = functools.partial(bind, eqn)
    try:
        pushed = lambda primals, tangents: jax.jvp(fun, primals, tangents)
        jax.make_jaxpr(pushed)(avals, [aval.to_tangent_aval() for aval in avals])
    except (NotImplementedError, TypeError):  # it has only a backward rule, or none
        return eqn
    low = jax.jit(fun).trace(*avals).lojax.jaxpr
    if any(inner.primitive.name == "bitcast_convert_type" for inner in low.eqns):
        return eqn  # as `ldexp`, whose rule applies it to a tangent, which has no bits
    ruled = jax.custom_jvp(jax.jit(core.jaxpr_as_fun(low)))  # whose constants stay inside
    ruled.defjvp(pushed)
    (call,) = jax.make_jaxpr(ruled)(*avals).eqns
    return eqn.replace(primitive=call.primitive, params=call.params)


def spec(aval: Any) -> jax.ShapeDtypeStruct:
    weak_type = getattr(aval, "weak_type", False)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=weak_type)


def is_inexact(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def trace(fun: Callable[..., Any], avals: Sequence[Any]) -> Closed:
    return closed(jax.make_jaxpr(fun)(*map(spec, avals)))


def call_body(eqn: Any) -> Closed | None:
    key = _CALL_BODIES.get(eqn.primitive.name)
    return None if key is None else closed(eqn.params[key])


def closed_over(eqn: Any) -> int:
    """How many operands of a custom call come before the arguments that its rule covers.

    Once a `custom_vjp` has been bound again, as by `vmap`, only its arguments' names tell these
    apart. Trying is no way to find out: a forward pass that fails spoils the call for JAX.
    """
    if (forward := eqn.params.get("fwd_jaxpr_thunk")) and forward.debug_info.arg_names:
        return max(eqn.params["num_consts"], len(eqn.invars) - len(forward.debug_info.arg_names))
    return eqn.params["num_consts"]


def ruled_operands(eqn: Any) -> list[int]:
    return [i for i in range(closed_over(eqn), len(eqn.invars)) if is_inexact(eqn.invars[i].aval)]


@contextlib.contextmanager
def as_written(eqn: Any) -> Iterator[None]:
    """What is bound inside has the equation's settings, and its place in the user's code."""
    with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
        yield


def bind(eqn: Any, *args: Any) -> list[Any]:
    out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def as_function(eqn: Any) -> Callable[..., Any]:
    """The equation alone, as a function of plain values to a list of results; see `shards`."""
    if eqn.primitive.name in shards.CASTS:
        return lambda *args: list(args)
    needs_types = shards.is_collective(eqn) or holds_code(eqn)
    if not needs_types and any(shards.is_placed(var.aval) for var in eqn.outvars):
        whole = dict.fromkeys(eqn.params.keys() & {"sharding", "out_sharding"})
        eqn = eqn.replace(params=eqn.params | whole)

    def bound(*args: Any) -> list[Any]:
        with eqn.ctx.manager:
            return bind(eqn, *args)

    types = shards.types_of(eqn) if needs_types else ()
    return shards.on_plain_values(bound, eqn, types)


def replaced(eqn: Any, fun: Callable[..., Sequence[Any]]) -> Any:
    """The equation, as a call of other code with the same operands and results."""
    (call,) = jax.make_jaxpr(jax.jit(fun))(*[var.aval for var in eqn.invars]).eqns
    return eqn.replace(primitive=call.primitive, params=call.params)


def pruned(function: Closed, used: Sequence[bool] | None = None) -> Closed:
    """With only the results that are `used`, and without dead code, inside loops too."""
    kept = [True] * len(function.jaxpr.outvars) if used is None else list(used)
    jaxpr, _ = partial_eval.dce_jaxpr(function.jaxpr, kept, instantiate=True)
    return Closed(jaxpr, function.consts)


def nested_equations(eqn: Any) -> Iterator[Any]:
    """The equation, and all those inside it."""
    stack = [eqn]
    while stack:
        current = stack.pop()
        yield current
        for inner in core.jaxprs_in_params(current.params):
            stack.extend(inner.eqns)


def holds_code(eqn: Any) -> bool:
    return any(True for _ in core.jaxprs_in_params(eqn.params))


def has_scan(eqn: Any) -> bool:
    return any(own.primitive.name == "scan" for own in nested_equations(eqn))


def all_equations(jaxpr: Any) -> Iterator[Any]:
    return (inner for eqn in jaxpr.eqns for inner in nested_equations(eqn))


def _rebuilt(whole: Any, parts: Any, change: Callable[[Any], Any], make: Any) -> Any:
    new = list(map(change, parts))
    return whole if all(map(operator.is_, new, parts)) else make(new)


def map_code(eqn: Any, change: Callable[[Any], Any]) -> Any:
    """The equation, with `change` applied to each jaxpr that it calls.

    What does not change stays the same object, by which JAX remembers its work on a jaxpr.
    """

    def mapped(value: Any) -> Any:
        if isinstance(value, core.Jaxpr):
            return change(value)
        if isinstance(value, core.ClosedJaxpr):
            return _rebuilt(value, [value.jaxpr], mapped, lambda new: value.replace(jaxpr=new[0]))
        if hasattr(value, "_make"):  # a named tuple, as a linear solve keeps its parts in
            return _rebuilt(value, value, mapped, value._make)
        return _rebuilt(value, value, mapped, tuple) if type(value) is tuple else value

    with_params = lambda new: eqn.replace(params=dict(zip(eqn.params, new)))
    return _rebuilt(eqn, eqn.params.values(), mapped, with_params)


def map_equations(jaxpr: Any, change: Callable[[Any], Any]) -> Any:
    return _rebuilt(jaxpr, jaxpr.eqns, change, lambda new: jaxpr.replace(eqns=new))


def map_inner(eqn: Any, change: Callable[[Any], Any]) -> Any:
    """The same, for a change to each equation of those jaxprs."""
    return map_code(eqn, lambda jaxpr: map_equations(jaxpr, change))


def throughout(change: Callable[[Any], Any], eqn: Any) -> Any:
    """The equation, with `change` applied to it and to all those inside it."""
    return change(map_inner(eqn, functools.partial(throughout, change)))


def scan_groups(eqn: Any) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried.

    Read from the ranks, since scanned operands and results have one axis more than in the body.
    """
    body = closed(eqn.params["jaxpr"]).jaxpr
    whole = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.invars, body.invars))
    carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, body.outvars))
    return whole - carried, carried


def while_parts(eqn: Any, args: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Of a `while`'s operands: what the test closes over, what the body does, and the carry."""
    middle = eqn.params["cond_nconsts"]
    last = middle + eqn.params["body_nconsts"]
    return list(args[:middle]), list(args[middle:last]), list(args[last:])


def source_line(eqn: Any) -> str:
    """Where the user wrote the equation, or nothing if all its frames are JAX's or ours."""
    text = source_info_util.summarize(eqn.source_info, num_frames=12)
    return next(
        (line for line in reversed(text.splitlines()) if "/simjac/_engine/" not in line), ""
    )


def name_in_jax(jaxpr: Any) -> str:
    """As "numpy/linalg.py:solve", if it was traced from a function of JAX's; otherwise empty."""
    origin = jaxpr.debug_info
    _, found, file = (origin.func_filename or "").replace("\\", "/").rpartition("jax/_src/")
    return found and f"{file}:{origin.func_name}"


def is_the_users(eqn: Any) -> bool:
    """Whether it comes from the function as written, and not from a rewrite or a rule."""
    text = source_info_util.summarize(eqn.source_info, num_frames=12)
    return bool(source_line(eqn)) and "/simjac/_engine/passes/" not in text


def with_meshes(jaxpr: Any) -> Any:
    """A parameter for a primitive that hides this jaxpr: JAX takes a program's devices from the
    meshes that it finds in jaxpr parameters. It would try to expand one that is marked as high."""
    has_meshes = contains(jaxpr, {"shard_map", "sharding_constraint"})
    return jaxpr.replace(is_high=False) if has_meshes else None


def contains(jaxpr: Any, names: Collection[str]) -> bool:
    return any(eqn.primitive.name in names for eqn in all_equations(jaxpr))
