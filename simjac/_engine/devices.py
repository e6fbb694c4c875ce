"""Lets a solver, which is written for one device, run inside `shard_map` as each device's own.

JAX sums over the devices any gradient by a value that does not vary, such as a step of zeros that a
solver has made. So a solver sees only plain values, and a user's function is restated on them.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from simjac._common.meshes import replicated
from simjac._engine.jaxpr import jaxprs, shards
from simjac._engine.jaxpr.untyped import untyped

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class _Problem:
    axes: shards.Axes = frozenset()  # along which each device has a problem of its own
    is_joint: bool = False  # the devices hold parts of one function, and add them up
    # So that what is both passed and closed over stays one object.
    seen: dict[int, tuple[Any, Any]] = field(default_factory=dict)


class Traced(NamedTuple):
    jaxpr: Any
    consts: list[Any]
    held: list[Any]  # the constants as the function holds them, with their types
    shapes: Any  # of its result


class _Restart(BaseException):
    """A user's function has shown what the arguments did not."""


_problem: ContextVar[_Problem | None] = ContextVar("problem", default=None)


def _is_placed(x: Any) -> bool:
    return isinstance(x, jax.Array) and shards.is_placed(jax.typeof(x))


def plain(tree: Any) -> Any:
    """For values that a solver comes by other than as its arguments."""
    if (problem := _problem.get()) is None or problem.is_joint:
        return tree

    def bare(x: Any) -> Any:
        if not _is_placed(x):
            return x
        if id(x) not in problem.seen:
            problem.seen[id(x)] = x, shards.marked(replicated(x), frozenset())
        return problem.seen[id(x)][1]

    return jax.tree.map(bare, tree)


def _solved(problem: _Problem, solve: Callable[[], Any]) -> Any:
    token = _problem.set(problem)
    try:
        if not problem.axes:
            return solve()
        closed, shapes = jax.make_jaxpr(solve, return_shape=True)()
    finally:
        _problem.reset(token)

    def own(x: Any) -> Any:
        """Its transpose sums, over the devices, the cotangent of a value that they share."""
        if not isinstance(x, jax.core.Tracer):
            return x
        return shards.marked(shards.varied(x, problem.axes), shards.varying([jax.typeof(x)]))

    @jax.jit  # An eager shard_map would give the first device's number for any plain value.
    def run() -> Any:
        results = jax.core.eval_jaxpr(closed.jaxpr, list(map(own, closed.consts)))
        return shards.marked(results, problem.axes)

    return jax.tree.unflatten(jax.tree.structure(shapes), run())


def per_device(solver: F) -> F:
    """`solver` returns a tree of arrays, and reads any function of the user's by `trace`."""

    @functools.wraps(solver)
    def call(*args: Any, **kwargs: Any) -> Any:
        if jax.sharding.get_abstract_mesh().empty:
            return solver(*args, **kwargs)
        placed = list(filter(_is_placed, jax.tree.leaves((args, kwargs))))
        problem = _Problem(shards.varying(map(jax.typeof, placed)))

        def solve() -> Any:
            given, named = plain((args, kwargs)) if placed else (args, kwargs)
            return solver(*given, **named)

        while True:
            try:
                return _solved(problem, solve)
            except _Restart as restart:
                (problem,) = restart.args

    return call  # type: ignore[return-value]


def trace(caller: str, function: Callable[..., Any], *args: Any) -> Traced:
    """A user's function, inside a solver. Its first argument holds the unknowns."""
    problem = _problem.get()
    if problem is None:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        return Traced(closed.jaxpr, closed.consts, closed.consts, shapes)
    axes = problem.axes
    try:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    except TypeError:  # such as a loop's, whose carry meets a varying value that it closes over
        if not axes:
            raise
        typed = lambda *args: function(*shards.marked(args, axes))
        closed, shapes = jax.make_jaxpr(typed, return_shape=True)(*args)
    code, found = jaxprs.closed(closed), shards.open_axes(closed.jaxpr)
    if found and any(map(shards.exchanges_floats, closed.jaxpr.eqns)):
        _require_joint(caller, problem, closed.jaxpr)
    elif found - axes and not problem.is_joint:
        raise _Restart(_Problem(axes | found))
    elif found and axes:
        code = untyped(code)
    return Traced(code.jaxpr, plain(list(closed.consts)), closed.consts, shapes)


def _require_joint(caller: str, problem: _Problem, jaxpr: Any) -> None:
    if not problem.is_joint:
        raise _Restart(_Problem(is_joint=True))
    if shards.varying([jaxpr.invars[0].aval, jaxpr.outvars[0].aval]):
        raise ValueError(
            f"{caller} found a function that exchanges values between devices, though its argument "
            "or its result differs between them. Make both the same on all, as by psum, or "
            "exchange before the call, or call it outside shard_map."
        )


def origin(linear: Callable[[Any], Any], size: int, dtype: Any, *others: Any) -> jax.Array:
    """Zeros at which to differentiate each device's own map, and not the sum of them all."""
    zeros = jnp.zeros(size, dtype)
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return zeros
    results = jax.make_jaxpr(linear)(zeros).out_avals
    return shards.varied(zeros, shards.varying([*results, *map(jax.typeof, others)]))
