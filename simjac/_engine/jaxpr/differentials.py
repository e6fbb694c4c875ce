"""Turns a rule (a user's, a registered one, or JAX's own) into plain linear code."""

import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters import ad

from simjac._common.primitives import zero_tangent
from simjac._engine import registry
from simjac._engine.jaxpr import backward, jaxprs, linearity, shards

Function = Callable[..., Sequence[Any]]

# JAX loses these when it traces a `vmap`, so its own gradient fails too if the function is jitted.
_LOST_AXIS = (
    "A rule names an axis that is not bound where it runs, as in a custom_gradient under vmap. "
    "Write it as a custom_vjp."
)
_LOST_BATCH = (
    "Under vmap, the value of a custom_jvp reads nothing that is mapped, but its rule does. "
    "Add 0 * x to the value, where x is the mapped operand."
)


class NoRule(TypeError):
    """A primitive lacks a rule, or its rule cannot run in the direction asked for."""


def _is_ours(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_here = frame.f_globals.get("__name__", "").startswith("simjac.")
    return is_here and not isinstance(error, NotImplementedError)


def attempt(fun: Callable[..., Any], avals: Sequence[Any], typed: bool = False) -> jaxprs.Closed:
    """Traces code that needs JAX's rules, and raises `NoRule` if JAX or a user's rule refuses.

    They refuse with the commonest types of error, so one that simjac's own code raises is let
    through. It is caught inside the trace, where JAX has not yet removed its frames.
    """

    def guarded(*args: Any) -> Any:
        try:
            return fun(*args)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            if _is_ours(error):
                raise
            raise NoRule(str(error)) from error

    given = avals if typed else map(jaxprs.spec, avals)
    return backward.mended(jaxprs.closed(jax.make_jaxpr(guarded)(*given)))


def restricted(
    fun: Function, args: Sequence[Any], moving: Sequence[int], kept: Sequence[int] | None = None
) -> Function:
    """`fun` as a function of the arguments numbered `moving`, to the results `kept`, or all."""

    def part(*values: Any) -> list[Any]:
        full = list(args)
        for i, value in zip(moving, values):
            full[i] = value
        results = fun(*full)
        return list(results) if kept is None else [results[i] for i in kept]

    return part


def jvp(fun: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, list[Any]]:
    """`jax.jvp` as a primitive's rule needs it, with `ad.Zero` for what does not move."""
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    part = restricted(fun, primals, moving)
    results, changes = jax.jvp(part, [primals[i] for i in moving], [tangents[i] for i in moving])
    return results, [
        change if jaxprs.is_inexact(result) else zero_tangent(result)
        for result, change in zip(results, changes)
    ]


def linearize(fun: Function, primals: Sequence[Any], by_transpose: bool) -> tuple[Any, Any, Any]:
    def split(*values: Any) -> tuple[list[Any], list[Any]]:
        results = list(fun(*values))
        return [r for r in results if jaxprs.is_inexact(r)], results

    if not by_transpose:
        return jax.linearize(split, *primals, has_aux=True)
    moving, pullback, results = jax.vjp(split, *primals, has_aux=True)
    if not linearity.has_no_constant_term(jax.make_jaxpr(pullback)(moving)):
        raise NoRule(
            "The backward pass of a custom_vjp is not linear in its cotangents, as with odeint, so "
            "it has no forward mode. Use reverse mode, such as jax.grad or jax.jacrev."
        )
    pushforward = jax.linear_transpose(pullback, moving)
    return moving, lambda *tangents: pushforward(tangents)[0], results


def linearized(eqn: Any, moving: Sequence[int], differential: Function | None) -> jaxprs.Closed:
    """(operands, tangents of the moving ones) -> (results, tangents of the inexact ones).

    Every equation that reads a tangent is linear in it. Raises `NoRule` if there is none.
    """
    fun, count = jaxprs.as_function(eqn), len(eqn.invars)
    avals = [var.aval for var in eqn.invars]

    def traced(by_transpose: bool) -> jaxprs.Closed:
        def both(*args: Any) -> list[Any]:
            primals, tangents = args[:count], args[count:]
            if differential is not None:
                given = dict(zip(moving, tangents))
                spread = [given.get(i) for i in range(count)]
                return [*fun(*primals), *differential(primals, spread, **eqn.params)]
            part = restricted(fun, primals, moving)
            _, pushforward, results = linearize(part, [primals[i] for i in moving], by_transpose)
            return [*results, *pushforward(*tangents)]

        try:
            found = attempt(both, avals + [avals[i] for i in moving])
        except NameError as error:
            if "unbound axis name" not in str(error):
                raise
            raise jaxprs.Unplannable(_LOST_AXIS) from error
        if any(a.aval.shape != b.aval.shape for a, b in zip(eqn.outvars, found.jaxpr.outvars)):
            raise jaxprs.Unplannable(_LOST_BATCH)
        return found

    if eqn.primitive.name == "custom_vjp_call":
        return traced(True)
    result = traced(False)
    return traced(True) if _is_reverse_only(result) else result


def applied(eqn: Any, moving: Sequence[int], reverse: bool, typed: bool = False) -> jaxprs.Closed:
    """(operands, tangents of the moving ones) -> (inexact results, their tangents).

    In reverse: (operands, cotangents of those results) -> (the results, the moving cotangents).
    It takes plain values, or if `typed` those of the equation's own types; see `shards`.
    """
    avals = [var.aval for var in eqn.invars]
    kept = [i for i, var in enumerate(eqn.outvars) if jaxprs.is_inexact(var.aval)]

    def apply(*args: Any) -> Any:
        whole = partial(jaxprs.bind, eqn) if typed else jaxprs.as_function(eqn)
        fun = restricted(whole, args[: len(avals)], moving, kept)
        primals, vectors = [args[i] for i in moving], list(args[len(avals) :])
        if not reverse:
            return jax.jvp(fun, primals, vectors)
        results, pullback = jax.vjp(fun, *primals)
        return results, pullback(vectors)

    seeds = [eqn.outvars[i].aval for i in kept] if reverse else [avals[i] for i in moving]
    return attempt(apply, avals + seeds, typed)


def needs_cotangents(eqn: Any) -> bool:
    """Whether it holds a `custom_vjp` whose backward pass can only be run as written."""
    if eqn.primitive.name == "custom_vjp_call":
        try:
            linearized(eqn, jaxprs.ruled_operands(eqn), None)
        except NoRule:
            return True
    inner = [own for jaxpr in jaxprs_in_params(eqn.params) for own in jaxpr.eqns]
    return shards.with_axes_of(eqn, lambda: any(map(needs_cotangents, inner)))


def _is_reverse_only(function: jaxprs.Closed) -> bool:
    """A custom_vjp leaves a `custom_lin`, which can be transposed but not evaluated."""
    return jaxprs.contains(function.jaxpr, {"custom_lin"})


def _as_custom_jvp(eqn: Any, differential: Function) -> Any:
    fun = jaxprs.as_function(eqn)
    ruled = jax.custom_jvp(fun)

    @ruled.defjvp
    def rule(primals: Any, tangents: Any) -> Any:
        given = [t if jaxprs.is_inexact(p) else None for p, t in zip(primals, tangents)]
        return ruled(*primals), differential(primals, given, **eqn.params)

    (call,) = jaxprs.trace(ruled, [var.aval for var in eqn.invars]).jaxpr.eqns
    return eqn.replace(primitive=call.primitive, params=call.params)


def with_registered_rules(eqn: Any, used: dict[str, None]) -> Any:
    """A loop that JAX differentiates, changed so that JAX follows the engine's rules inside it.

    Their names are added to `used`.
    """
    rule = registry.rule_for(eqn.primitive)
    if rule is not None:
        if name := rule.shown(eqn.params):
            used[name] = None
        return eqn if rule.differential is None else _as_custom_jvp(eqn, rule.differential)
    if not any(registry.rule_for(inner.primitive) for inner in jaxprs.nested_equations(eqn)):
        return eqn
    return jaxprs.map_inner(eqn, lambda inner: with_registered_rules(inner, used))


def complaint(
    at_point: Callable[..., tuple[Function, list[Any]]], avals: Sequence[Any], reverse: bool
) -> Exception | None:
    """Why JAX cannot differentiate, in this direction, the function that `at_point` returns."""

    def probe(*args: Any) -> Any:
        fun, primals = at_point(*args)
        if not reverse:
            return jax.jvp(fun, primals, primals)
        results, pullback = jax.vjp(fun, *primals)
        return pullback(results)

    try:
        traced = attempt(probe, avals)
    except NoRule as error:
        return error
    return NoRule("a custom_vjp has no forward mode") if _is_reverse_only(traced) else None
