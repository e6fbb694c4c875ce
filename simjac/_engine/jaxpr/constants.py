"""The constants of a trace, and making some of them operands so that one plan serves any value."""

import collections
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from simjac._engine.jaxpr import jaxprs, walk
from simjac._engine.jaxpr.fingerprint import Key, digest

Path = tuple[int, ...]

_CONSTANT, _OUTPUT = -1, -2  # in a path, in place of the number of an equation
_BODIES = {
    "scan": lambda params: [params["jaxpr"]],
    "remat2": lambda params: [params["jaxpr"]],
    "while": lambda params: [params["cond_jaxpr"], params["body_jaxpr"]],
    "cond": lambda params: () if params.get("branches_platforms") else params["branches"],
}


class Constant(NamedTuple):
    value: Any
    aval: Any
    user: Any  # the first equation that reads it, if any does

    @property
    def is_tracer(self) -> bool:
        return isinstance(self.value, jax.core.Tracer)

    @property
    def operand(self) -> Any:
        if isinstance(self.value, jax.Array):
            return self.value
        return np.asarray(self.value, self.aval.dtype)


def _bodies(eqn: Any) -> list[jaxprs.Closed]:
    """Those that can close over a Python number. A `jit` has frozen its constants."""
    find = _BODIES.get(eqn.primitive.name)
    return list(map(jaxprs.closed, find(eqn.params))) if find else []


def _walk(function: jaxprs.Closed, path: Path) -> Iterator[tuple[Path, Constant]]:
    jaxpr, users = function.jaxpr, dict[Any, Any]()
    for i, eqn in enumerate(jaxpr.eqns):
        for j, var in enumerate(eqn.invars):
            if isinstance(var, Literal):
                yield (*path, i, j), Constant(var.val, var.aval, eqn)
            else:
                users.setdefault(var, eqn)
        for k, body in enumerate(_bodies(eqn)):
            yield from _walk(body, (*path, i, k))
    for j, (var, const) in enumerate(zip(jaxpr.constvars, function.consts)):
        if isinstance(var.aval, jax.core.ShapedArray):
            yield (*path, _CONSTANT, j), Constant(const, var.aval, users.get(var))
    for j, var in enumerate(jaxpr.outvars):
        if isinstance(var, Literal):
            yield (*path, _OUTPUT, j), Constant(var.val, var.aval, None)


def found_in(function: jaxprs.Closed) -> dict[Path, Constant]:
    return dict(_walk(function, ()))


def outline(function: jaxprs.Closed) -> Hashable:
    """Equal for traces that differ only in the values of their constants, and for few others."""
    jaxpr = function.jaxpr
    places = tuple((path, constant.aval) for path, constant in _walk(function, ()))
    return Key(*(var.aval for var in jaxpr.invars), *(e.primitive for e in jaxpr.eqns), places)


def not_among(constants: Mapping[Path, Constant], others: Mapping[Path, Constant]) -> set[Path]:
    """Those that another trace of the same code does not have, at that line and with that value."""

    def marks(own: Mapping[Path, Constant]) -> dict[Path, Hashable]:
        return {
            path: (c.user and (c.user.primitive, jaxprs.source_line(c.user)), digest(c.operand))
            for path, c in own.items()
            if not c.is_tracer
        }

    mine = marks(constants)
    extra = collections.Counter(mine.values()) - collections.Counter(marks(others).values())
    return {path for path, mark in mine.items() if mark in extra}


def lifted(function: jaxprs.Closed, chosen: Mapping[Path, Constant]) -> jaxprs.Closed:
    """The function with the `chosen` constants ahead of its operands. The rest are its own."""
    if chosen:
        whole = function
        opened = lambda own, args: _evaluate(whole, dict(zip(chosen, own)), (), *args)
        avals = [c.aval for c in chosen.values()], [var.aval for var in whole.jaxpr.invars]
        function = jaxprs.closed(jax.make_jaxpr(opened)(*avals))
    # A NumPy array that the function closes over may be changed in place later.
    consts = [c if isinstance(c, jax.Array | jax.Ref) else np.array(c) for c in function.consts]
    return jaxprs.Closed(function.jaxpr, consts)


def _evaluate(function: jaxprs.Closed, given: Mapping[Path, Any], path: Path, *args: Any) -> Any:
    jaxpr = function.jaxpr
    consts = [given.get((*path, _CONSTANT, j), const) for j, const in enumerate(function.consts)]
    numbers = {id(eqn): i for i, eqn in enumerate(jaxpr.eqns)}
    holders = {own[len(path)] for own in given if own[:-2] != path and own[: len(path)] == path}
    opened = lambda i, values: [given.get((*path, i, j), x) for j, x in enumerate(values)]

    def equation(eqn: Any, operands: list[Any]) -> Sequence[Any]:
        i = numbers[id(eqn)]
        with jaxprs.as_written(eqn):
            if i not in holders:
                return jaxprs.bind(eqn, *opened(i, operands))
            bodies = enumerate(_bodies(eqn))
            parts = [functools.partial(_evaluate, b, given, (*path, i, k)) for k, b in bodies]
            return _rebuilt(eqn, parts, opened(i, operands))

    return opened(_OUTPUT, walk.propagate(jaxprs.Closed(jaxpr, consts), args, equation))


def _rebuilt(eqn: Any, bodies: Sequence[Any], args: list[Any]) -> Sequence[Any]:
    """The equation with other bodies, which may close over operands."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond":
        return lax.switch(args[0], bodies, *args[1:])
    if name == "remat2":
        options = {key: params[key] for key in ("policy", "prevent_cse")}
        return jax.checkpoint(lambda *own: bodies[0](*own), **options)(*args)
    if name == "while":
        fixed, closed_over, start = jaxprs.while_parts(eqn, args)
        goes_on = lambda carry: bodies[0](*fixed, *carry)[0]
        return lax.while_loop(goes_on, lambda carry: bodies[1](*closed_over, *carry), start)
    consts, carried = jaxprs.scan_groups(eqn)

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = bodies[0](*args[:consts], *carry, *slices)
        return results[:carried], results[carried:]

    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    carry, stacks = lax.scan(step, args[consts:][:carried], args[consts + carried :], **options)
    return [*carry, *stacks]
