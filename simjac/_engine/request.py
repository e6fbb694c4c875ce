"""What a plan is asked for, and how its operands and results lie in buffers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from simjac._engine.backends import runtime
from simjac._engine.ir.nodes import Buffer
from simjac._engine.jaxpr import jaxprs
from simjac._engine.passes.eliminate.eliminator import Order
from simjac._engine.passes.lanes import values
from simjac._engine.passes.schedule import Step

Kind = Literal["value", "jvp", "grad", "jacobian", "hessian"]


class Request(NamedTuple):
    """What to compute. `arguments` holds, for each of argnums, which operands are its leaves.

    The first `outputs` results of the function are differentiated, and those in `passed` returned.
    For a "jvp" the last operands are the tangents of those in `arguments`.
    A `max_degree` of 0 bounds nothing; see `passes.join.buckets`.
    """

    kind: Kind
    arguments: tuple[tuple[int, ...], ...]
    outputs: int
    passed: tuple[int, ...]
    sparse: bool
    order: Order
    backend: str
    memory_limit: float
    max_degree: int = 0

    @property
    def leaves(self) -> list[int]:
        return [i for argument in self.arguments for i in argument]

    @property
    def is_matrix(self) -> bool:
        return self.kind in ("jacobian", "hessian")

    @property
    def differentiations(self) -> int:
        return {"value": 0, "hessian": 2}.get(self.kind, 1)

    def for_values(self, function: jaxprs.Closed) -> "Request":
        """The results of `function` as they are, with the same back end and limit."""
        passed = tuple(range(len(function.jaxpr.outvars)))
        return Request("value", (), 0, passed, False, "reverse", self.backend, self.memory_limit)


class Result(NamedTuple):
    """An array that the plan returns, and how it is made from the contents of some buffers."""

    aval: jax.ShapeDtypeStruct
    buffers: Sequence[Buffer]
    build: Callable[[Sequence[Any]], Any]


class Pattern(NamedTuple):
    """Of a sparse result: its shape, its constant indices, and whether traced ones follow."""

    shape: tuple[int, int]
    constant: np.ndarray
    is_traced: bool


def _assembled(aval: Any, signs: Sequence[int], flats: Sequence[Any]) -> Any:
    return values.unflatten([x if sign > 0 else -x for x, sign in zip(flats, signs)], aval)


def _constant(value: Any, flats: Sequence[Any]) -> Any:
    return values.as_array(value)


def constant_result(aval: Any, value: Any) -> Result:
    return result(aval, [])._replace(build=functools.partial(_constant, value))


def result(aval: Any, buffers: Sequence[Buffer], signs: Sequence[int] = (1, 1)) -> Result:
    spec = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    return Result(spec, buffers, functools.partial(_assembled, spec, signs))


class Ends(NamedTuple):
    """The buffers of each operand, and the results."""

    inputs: list[list[Buffer]]
    results: list[Result]

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for own in self.results for buffer in own.buffers]

    def run(self, steps: Sequence[Step], compiled: Any, args: Sequence[Any]) -> list[Any]:
        """The results at `args`, by a schedule of the program; see `runtime.run`."""
        inputs = {
            buffer: flat
            for own, arg in zip(self.inputs, args)
            for buffer, flat in zip(own, values.flatten(arg))
        }
        flats = iter(runtime.run(steps, inputs, self.buffers, compiled))
        return [own.build([next(flats) for _ in own.buffers]) for own in self.results]
