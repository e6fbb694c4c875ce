"""Mends two ways in which JAX calls a `custom_vjp`'s backward pass wrongly.

- A residual that is just an argument is kept as that argument's number. To linearise a `scan`, JAX
  before 0.12.2 moves the function's constants out of the loop, passes them in ahead of the
  arguments, and does not renumber. A second derivative then takes a constant for the argument.
- Under `vmap`, a result that all members share has one cotangent, the sum of theirs. Every member
  gets it. That is mended if they would all do the same with it, and otherwise refused.

JAX keeps what is needed only in its closures. One that has an unknown form is left as it is.
"""

import functools
import inspect
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import linear_util
from jax.interpreters import partial_eval

from simjac._engine.jaxpr import jaxprs, walk

Function = Callable[..., Any]

_MAPPED = {"axis_data", "bwd", "in_dims", "out_dim_dests", "tag"}
_BEYOND_MENDING = (
    "JAX has mixed up the residuals of a custom_vjp in a scan, as jax 0.10.2 does in a gradient "
    "under vmap or through nested loops. Take that inner gradient with sj.grad, or upgrade JAX."
)
_NOT_SHARED = (
    "Under vmap, a result of a custom_vjp is shared across the batch, as it reads nothing "
    "that is mapped, but its backward pass, {}, differs between the members. JAX would give each "
    "the sum of all their cotangents. Add 0 * x to that result, where x is a mapped argument."
)


def _held(function: Any) -> Any:
    """What it closes over, unless it is the user's."""
    module = function.__module__ or "" if inspect.isfunction(function) else ""
    is_known = module.startswith("jax.") or module == __name__
    return inspect.getclosurevars(function).nonlocals if is_known else {}


def _holding(function: Any, **values: Any) -> Function:
    """A copy that closes over other values."""
    held, code = _held(function) | values, function.__code__
    cells = tuple(types.CellType(held[name]) for name in code.co_freevars)
    return types.FunctionType(code, function.__globals__, closure=cells)


def _counted(out_trees: Function) -> int | None:
    """The leading operands that the numbers allow for."""
    if (held := _held(out_trees)).keys() != {"out_trees", "num_consts"}:
        return 0 if held.keys() == {"out_store"} else None
    inner = _counted(held["out_trees"])
    return None if inner is None else inner + held["num_consts"]


def _shifted(out_trees: Function, num_consts: int) -> Function:
    """It closes over the same names as JAX's own, so that `_counted` can read both."""

    def shifted() -> Any:
        *trees, numbers = out_trees()
        return *trees, [None if number is None else number + num_consts for number in numbers]

    return shifted


def _refusing(out_trees: Function) -> Function:
    """Only a derivative asks for the numbers."""

    def checked() -> Any:
        if any(number is not None for number in out_trees()[-1]):
            raise TypeError(_BEYOND_MENDING)
        return out_trees()

    return checked


def _renumbered(eqn: Any) -> Function:
    out_trees, leading = eqn.params["out_trees"], jaxprs.closed_over(eqn)
    if not leading or (counted := _counted(out_trees)) is None or counted >= leading:
        return out_trees
    # Once it is bound again, `vmap` may have built the wrong numbers into its backward pass.
    is_fresh = (missing := leading - counted) == eqn.params["num_consts"]
    return _shifted(out_trees, missing) if is_fresh else _refusing(out_trees)


def _reads(mapped: Function, given: Sequence[Any]) -> list[set[int]]:
    """For each operand of the function, the arguments of `mapped` that its cotangent reads."""
    arrays = [i for i, arg in enumerate(given) if isinstance(arg, jax.Array)]
    code, found = jax.make_jaxpr(
        lambda *own: mapped(*(dict(enumerate(given)) | dict(zip(arrays, own))).values()),
        return_shape=True,
    )(*[given[i] for i in arrays])
    cotangents = found[0] if isinstance(found[0], list) else found  # with logs, from jax 0.11
    owners = [k for k, own in enumerate(cotangents) for _ in jax.tree.leaves(own)]
    wanted = lambda k: [owners[i : i + 1] == [k] for i in range(len(code.out_avals))]
    used = (partial_eval.dce_jaxpr(code.jaxpr, wanted(k))[1] for k in range(len(cotangents)))
    return [set(itertools.compress(arrays, own)) for own in used]


def _for_shared_results(mapped: Function, constant: Sequence[bool], name: str) -> Function:
    """Only the first member gets the cotangent of a shared result."""

    def backward(*given: Any) -> Any:
        held, last = _held(mapped), range(len(given) - len(constant), len(given))
        args, axes, size = list(given), list(held["in_dims"]()), held["axis_data"].size
        floats = [k for k in last if isinstance(args[k], jax.Array) and jaxprs.is_inexact(args[k])]
        if size < 2 or not (shared := {k for k in floats if axes[k] is None}):
            return mapped(*given)
        # Beside other results, a cotangent may only seem to be read, as when all are flattened.
        is_alone = all(axes[k] is None for k in last)
        if suspects := shared if is_alone else shared & set(itertools.compress(last, constant)):
            for read, axis in zip(_reads(mapped, given), held["out_dim_dests"]):
                differs = axis is not None or is_alone and any(axes[i] is not None for i in read)
                if differs and read & suspects:
                    raise TypeError(_NOT_SHARED.format(name))
        # From 0.12, JAX refuses the rest itself.
        if is_alone or held.keys() != _MAPPED or None not in held["out_dim_dests"]:
            return mapped(*given)
        for k in shared:
            is_first = (jnp.arange(size) == 0).reshape(size, *[1] * args[k].ndim)
            args[k], axes[k] = jnp.where(is_first, args[k], 0), 0
        return _holding(mapped, in_dims=axes)(*args)

    return backward


def _summed_once(bwd: Any, constant: Sequence[bool]) -> Any:
    """JAX wraps a backward pass once for each `vmap`, and once more where it drops results.

    `constant` says which of the results read no operand.
    """
    held, kept = _held(bwd.f), iter(constant)
    is_mapped = held.keys() >= _MAPPED
    if not (is_mapped or "used_outs" in held):
        return bwd
    whole = constant if is_mapped else [own and next(kept, False) for own in held["used_outs"]]
    inner = _summed_once(held["bwd"], whole)
    function = bwd.f if inner is held["bwd"] else _holding(bwd.f, bwd=inner)
    if is_mapped:
        function = _for_shared_results(function, constant, bwd.debug_info.func_name)
    if function is bwd.f:
        return bwd
    wrapped = linear_util.wrap_init(function, debug_info=bwd.debug_info)
    for transform, settings in reversed(bwd.transforms):
        wrapped = wrapped.wrap(transform, settings, None)
    return wrapped


def _are_reached(function: jaxprs.Closed, operands: list[bool]) -> list[bool]:
    def equation(eqn: Any, own: list[bool]) -> list[bool]:
        body = jaxprs.call_body(eqn)
        return _are_reached(body, own) if body else [any(own)] * len(eqn.outvars)

    return walk.propagate(function, operands, equation, lambda value, aval: False)


def _mended(eqn: Any) -> Any:
    if eqn.primitive.name != "custom_vjp_call":
        return eqn
    moved = _are_reached(jaxprs.closed(eqn.params["call_jaxpr"]), [True] * len(eqn.invars))
    bwd = _summed_once(eqn.params["bwd"], [not own for own in moved])
    new = {"out_trees": _renumbered(eqn), "bwd": bwd}
    is_same = all(value is eqn.params[name] for name, value in new.items())
    return eqn if is_same else eqn.replace(params=eqn.params | new)


def mended(function: jaxprs.Closed) -> jaxprs.Closed:
    if not jaxprs.contains(function.jaxpr, {"custom_vjp_call"}):
        return function
    return function.mapped(functools.partial(jaxprs.throughout, _mended))
