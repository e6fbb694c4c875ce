"""Code that runs although its result is not selected, as every branch does once it is mapped."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params

from simjac._engine.jaxpr import differentials, jaxprs, parameters, walk, work

_LOOPS = "scan", "while"


class Unguarded(Exception):
    """A `while` lies where it cannot be stopped: in a `scan`, say, or under a custom rule."""


def select(branches: Sequence[Callable[..., Any]], index: jax.Array, *args: Any) -> list[Any]:
    # Masking the operands too keeps an idle branch's NaN out of any opaque pullback.
    results = []
    for i, branch in enumerate(branches):
        idle = lambda a, i=i: jnp.where(index == i, a, lax.stop_gradient(a))
        results.append(branch(*[idle(a) if jaxprs.is_inexact(a) else a for a in args]))
    return [lax.select_n(index, *cases) for cases in zip(*results)]


def without_branches(function: jaxprs.Closed, *args: Any) -> list[Any]:
    """Evaluates it with each `cond` of cheap operations as a select.

    Mapped by JAX, a `cond` gives every member a copy of each array that it closes over.
    """

    def equation(eqn: Any, own: list[Any]) -> Sequence[Any]:
        inner = list(jaxprs.nested_equations(eqn))
        is_cheap = not any(e.primitive.name in _LOOPS or work.is_unfused(e) for e in inner)
        is_choice = eqn.primitive.name == "cond" and parameters.are_understood(eqn)
        with jaxprs.as_written(eqn):
            # The backward pass of an idle branch might add a term of its own.
            if not (is_choice and is_cheap) or differentials.needs_cotangents(eqn):
                return jaxprs.as_function(eqn)(*own)
            results = [walk.propagate(code, own[1:], equation) for code in eqn.params["branches"]]
            return [lax.select_n(own[0], *cases) for cases in zip(*results)]

    return walk.propagate(function, args, equation)


def guarded(function: jaxprs.Closed, is_active: Any, *args: Any) -> list[Any]:
    """Evaluates it so that no `while` runs where it is idle, and might never end.

    `is_active` is None for code that is never idle.
    """
    return walk.propagate(function, args, lambda eqn, own: _equation(eqn, is_active, own))


def _equation(eqn: Any, is_active: Any, args: list[Any]) -> Sequence[Any]:
    name, params = eqn.primitive.name, eqn.params
    both = lambda flag: flag if is_active is None else is_active & flag
    if not any(inner.primitive.name == "while" for inner in jaxprs.nested_equations(eqn)):
        return jaxprs.as_function(eqn)(*args)
    if (body := jaxprs.call_body(eqn)) is not None:
        return guarded(body, is_active, *args)
    if name == "cond" and not params.get("branches_platforms"):
        branches = [
            functools.partial(guarded, jaxprs.closed(branch), both(args[0] == i))
            for i, branch in enumerate(params["branches"])
        ]
        return select(branches, *args)
    if name == "while":
        test, step = (jaxprs.closed(params[key]) for key in ("cond_jaxpr", "body_jaxpr"))
        fixed, consts, start = jaxprs.while_parts(eqn, args)
        goes_on = lambda carry: both(guarded(test, is_active, *fixed, *carry)[0])
        advance = lambda carry: guarded(step, goes_on(carry), *consts, *carry)
        return lax.while_loop(goes_on, advance, start)
    if is_active is not None or may_hang(eqn):
        raise Unguarded
    return jaxprs.as_function(eqn)(*args)


def may_hang(eqn: Any) -> bool:
    """Whether a `while` in it would run idle if mapped: one in a branch, or in another `while`."""
    holders = (e for e in jaxprs.nested_equations(eqn) if e.primitive.name in ("cond", "while"))
    return any(
        jaxprs.contains(own, {"while"}) for e in holders for own in jaxprs_in_params(e.params)
    )
