"""The one walker of jaxprs. What it carries is the caller's: arrays, nodes, or facts about them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Literal

from simjac._engine.jaxpr import jaxprs

T = TypeVar("T")


def variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def live_equations(jaxpr: Any) -> list[Any]:
    """The equations that the outputs, or an effect, need."""
    live, kept = set(variables(jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not live.isdisjoint(eqn.outvars):
            kept.append(eqn)
            live.update(variables(eqn.invars))
    return kept[::-1]


def read_in(jaxpr: Any) -> set[Any]:
    """The variables that its outputs, or its live equations, read."""
    operands = (var for eqn in live_equations(jaxpr) for var in eqn.invars)
    return set(variables([*jaxpr.outvars, *operands]))


def propagate(
    traced: Any,
    args: Sequence[T],
    equation: Callable[[Any, list[T]], Sequence[T]],
    constant: Callable[[Any, Any], T] = lambda value, aval: value,
) -> list[T]:
    """The outputs, given `equation(eqn, operands)` and `constant(value, aval)`.

    Dead code is skipped, and each value is let go after its last use.
    """
    function = traced if isinstance(traced, jaxprs.Closed) else jaxprs.closed(traced)
    jaxpr, equations = function.jaxpr, live_equations(function.jaxpr)
    known = dict(zip(jaxpr.invars, args))
    known.update((v, constant(c, v.aval)) for v, c in zip(jaxpr.constvars, function.consts))
    read = lambda var: constant(var.val, var.aval) if isinstance(var, Literal) else known[var]
    last_use = {var: eqn for eqn in equations for var in variables(eqn.invars)}
    last_use.update(dict.fromkeys(variables(jaxpr.outvars)))
    for eqn in equations:
        known.update(zip(eqn.outvars, equation(eqn, list(map(read, eqn.invars)))))
        for var in variables(eqn.invars):
            if last_use[var] is eqn:
                known.pop(var, None)
    return list(map(read, jaxpr.outvars))


def hoisted(step: Callable[..., Any], *examples: Any) -> tuple[Callable[..., Any], Any]:
    """The function with all that reads no argument computed now, so once; and its result types."""
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(*examples)
    jaxpr, equations = traced.jaxpr, live_equations(traced.jaxpr)
    moving, before, inside = set(jaxpr.invars), [], []
    for eqn in equations:
        if eqn.effects or not moving.isdisjoint(variables(eqn.invars)):
            moving.update(eqn.outvars)
            inside.append(eqn)
        else:
            before.append(eqn)
            if eqn.primitive.name in ("broadcast_in_dim", "iota"):  # cheaper than a load
                inside.append(eqn)
    made = {var for eqn in inside for var in eqn.outvars}
    read = variables([*(var for eqn in inside for var in eqn.invars), *jaxpr.outvars])
    known = [var for var in dict.fromkeys(read) if var not in made and var not in moving]
    names = jaxpr.debug_info.with_unknown_names()
    outer = jaxpr.replace(invars=[], eqns=before, outvars=known, debug_info=names)
    inner = jaxpr.replace(constvars=known, eqns=inside)
    run = jaxprs.Closed(inner, jaxprs.Closed(outer, traced.consts).typed()).typed
    tree = jax.tree.structure(shapes)
    return lambda *args: jax.tree.unflatten(tree, run(*jax.tree.leaves(args))), shapes


def settled(
    step: Callable[[list[T]], list[T]], carry: list[T], merge: Callable[[Sequence[T]], T]
) -> list[T]:
    """What holds of a loop's results after any number of steps. The carry comes first."""
    while True:
        results = step(carry)
        merged = [merge(pair) for pair in zip(carry, results)]
        if merged == carry:
            return carry + results[len(carry) :]
        carry = merged
