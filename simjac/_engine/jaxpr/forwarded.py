"""Mends a `custom_vjp` whose backward pass would get the wrong operands as its residuals.

A residual that is just an argument is kept as that argument's number. When jax 0.10.2 linearises a
`scan`, it moves the constants of each such function out of the loop, passes them in ahead of the
arguments, and does not renumber. A second derivative then takes a constant for the argument.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from simjac._engine.jaxpr import jaxprs

_BEYOND_MENDING = (
    "JAX has mixed up the residuals of a custom_vjp in a scan, as jax 0.10.2 does in a gradient "
    "under vmap or through nested loops. Take that inner gradient with sj.grad, or upgrade JAX."
)


def _counted(out_trees: Callable[[], Any]) -> int | None:
    """The leading operands that the numbers allow for, unless JAX keeps those in some new way."""
    held = inspect.getclosurevars(out_trees).nonlocals if inspect.isfunction(out_trees) else {}
    if held.keys() != {"out_trees", "num_consts"}:
        return 0 if held.keys() == {"out_store"} else None
    inner = _counted(held["out_trees"])
    return None if inner is None else inner + held["num_consts"]


def _shifted(out_trees: Callable[[], Any], num_consts: int) -> Callable[[], Any]:
    """It closes over the same names as JAX's own, so that `_counted` can read both."""

    def shifted() -> Any:
        *trees, numbers = out_trees()
        return *trees, [None if number is None else number + num_consts for number in numbers]

    return shifted


def _refusing(out_trees: Callable[[], Any]) -> Callable[[], Any]:
    """Only a derivative asks for the numbers."""

    def checked() -> Any:
        if any(number is not None for number in out_trees()[-1]):
            raise TypeError(_BEYOND_MENDING)
        return out_trees()

    return checked


def _renumbered(eqn: Any) -> Any:
    if eqn.primitive.name != "custom_vjp_call" or not (leading := jaxprs.closed_over(eqn)):
        return eqn
    out_trees = eqn.params["out_trees"]
    if (counted := _counted(out_trees)) is None or counted >= leading:
        return eqn
    # Once it is bound again, `vmap` may have built the wrong numbers into its backward pass.
    is_fresh = (missing := leading - counted) == eqn.params["num_consts"]
    out_trees = _shifted(out_trees, missing) if is_fresh else _refusing(out_trees)
    return eqn.replace(params=eqn.params | {"out_trees": out_trees})


def mended(function: jaxprs.Closed) -> jaxprs.Closed:
    if all(_renumbered(eqn) is eqn for eqn in jaxprs.all_equations(function.jaxpr)):
        return function
    return function.mapped(functools.partial(jaxprs.throughout, _renumbered))
