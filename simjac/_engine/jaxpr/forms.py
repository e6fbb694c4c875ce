"""Finds short runs of equations in a trace, and restates the last of one from their operands."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from simjac._engine.jaxpr import jaxprs, shards, walk

# Equations that each feed the next, and the operand by which they do.
Path = list[tuple[Any, int]]
Operands = Callable[[Any], list[Any]]

MOVES = shards.CASTS | frozenset("broadcast_in_dim reshape rev slice squeeze transpose".split())
_LONGEST_PATH = 6


def name_of(eqn: Any) -> str:
    """Of its primitive, or of the function of JAX's that it calls."""
    if eqn.primitive.name in ("jit", "custom_jvp_call"):
        return jaxprs.name_in_jax(next(iter(jaxprs_in_params(eqn.params)))).rpartition(":")[2]
    return eqn.primitive.name


def restated(eqn: Any, sources: Sequence[Any], fun: Callable[[Operands], Any]) -> Any:
    """The equation as `fun`, which may read its operands and those of earlier `sources`."""
    atoms = [atom for own in (eqn, *sources) for atom in own.invars]

    def call(*args: Any) -> list[Any]:
        values = dict(zip(map(id, atoms), args))
        return jax.tree.leaves(fun(lambda own: [values[id(atom)] for atom in own.invars]))

    return jaxprs.replaced(eqn.replace(invars=atoms), call)


def along(path: Path, of: Operands, value: Any) -> Any:
    """What the path makes of another value."""
    for eqn, at in path:
        (value,) = jaxprs.bind(eqn, *of(eqn)[:at], value, *of(eqn)[at + 1 :])
    return value


def is_call(eqn: Any, name: str, operands: int, results: int) -> bool:
    """JAX's own derivative of a function has its name too, but more operands or results."""
    given = len(eqn.invars) - eqn.params.get("num_consts", 0) if name_of(eqn) == name else None
    return (given, len(eqn.outvars)) == (operands, results)


def body(eqn: Any) -> jaxprs.Closed:
    return jaxprs.call_body(eqn) or jaxprs.closed(eqn.params["call_jaxpr"])


def given_to(name: str, call: Any, args: Sequence[Any], *through: str) -> Sequence[Any]:
    """The operands that a call gives to its first such equation, which `vmap` has aligned.

    It looks inside the functions that are named. The operands keep their slopes.
    """
    found = []

    def visit(eqn: Any, operands: Sequence[Any]) -> Sequence[Any]:
        if name_of(eqn) in through:
            return walk.propagate(body(eqn), operands, visit)
        found.extend([operands] * (name_of(eqn) == name))
        return operands if name_of(eqn) == "stop_gradient" else jaxprs.bind(eqn, *operands)

    visit(call, args)
    return found[0] if found else args


class Makers:
    """The equations that have been read so far, by their results."""

    def __init__(self) -> None:
        self._makers: dict[int, Any] = {}

    def add(self, eqn: Any) -> None:
        self._makers.update(dict.fromkeys(map(id, eqn.outvars), eqn))

    def of(self, var: Any) -> Any:
        return self._makers.get(id(var))

    def paths(self, var: Any, through: Collection[str]) -> Iterator[tuple[Any, Path]]:
        """Each equation that leads to `var` by moves and those named, with the rest of the way."""
        pending: list[tuple[Any, Path]] = [(var, [])]
        for var, path in pending:
            if (eqn := self.of(var)) is None:
                continue
            yield eqn, path
            if len(path) < _LONGEST_PATH and ((name := name_of(eqn)) in MOVES or name in through):
                sides = (0, 1) if name == "mul" else (0,)
                pending += [(eqn.invars[at], [(eqn, at), *path]) for at in sides]

    def source(self, var: Any, name: str, *through: str) -> tuple[Any, Path]:
        return next(
            (own for own in self.paths(var, through) if name_of(own[0]) == name), (None, [])
        )

    def number(self, var: Any) -> Any:
        """The scalar that is written in the code; or NaN."""
        eqn = self.of(var)
        if eqn and name_of(eqn) in (*MOVES, "convert_element_type"):
            return self.number(eqn.invars[0])
        is_real = isinstance(var, Literal) and not np.ndim(var.val) and np.isrealobj(var.val)
        return var.val if is_real else np.nan
