"""A user's energy, split into a program that is planned once and the values that it runs on."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCOO
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval

from simjac._engine.extend import fingerprint, hessian, value_and_grad
from simjac.simulate._chart import Configuration, move, zero_step

Lists = list[list[jax.Array]]  # the leaves of each neighbour list


def _only(traced: Any, outputs: slice) -> Any:
    """The part of a closed jaxpr that some of its outputs need."""
    used = [False] * len(traced.jaxpr.outvars)
    used[outputs] = [True] * len(used[outputs])
    return partial_eval.dce_jaxpr(traced.jaxpr, used, instantiate=True)[0]


class _Program:
    """The energy in the chart, as `f(step, x, values, lists)`, and the engine's derivatives of it.

    `traced` gives the energy, then the lists' errors, then their leaves once they are current.
    """

    def __init__(self, traced: Any) -> None:
        energy, lists = _only(traced, slice(1)), _only(traced, slice(1, None))

        @jax.jit
        def in_chart(step: jax.Array, x: Configuration, *rest: Any) -> jax.Array:
            leaves = jax.tree.leaves((move(x, step), rest))
            return jax.core.eval_jaxpr(energy, traced.consts, *leaves)[0]

        self.value_and_grad = value_and_grad(in_chart)
        self.hessian = hessian(in_chart, sparse=True)
        self.refresh = lambda *a: jax.core.eval_jaxpr(lists, traced.consts, *jax.tree.leaves(a))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Potential:
    """An energy as a pytree: its parameters, the tracers it closes over, its neighbour lists."""

    program: _Program = field(metadata={"static": True})
    values: list[jax.Array]
    lists: Lists

    def with_lists(self, lists: Lists) -> "Potential":
        return replace(self, lists=lists)

    def refreshed(self, x: Configuration) -> tuple["Potential", jax.Array]:
        """With lists that are current at x, and for each the errors that prevented that."""
        errors, *leaves = self.program.refresh(*jax.lax.stop_gradient((x, self.values, self.lists)))
        return self.with_lists(jax.tree.unflatten(jax.tree.structure(self.lists), leaves)), errors

    def value_and_gradient(
        self, x: Configuration, step: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """At x, or a step away in the chart round x."""
        step = zero_step(x) if step is None else step
        return self.program.value_and_grad(step, x, self.values, self.lists)

    def hessian(self, x: Configuration) -> BCOO:
        matrix = self.program.hessian(zero_step(x), x, self.values, self.lists)
        # XLA would otherwise fold all arithmetic on constant indices, slowly, while it compiles.
        indices = jax.lax.optimization_barrier(matrix.indices)
        return BCOO((matrix.data, indices), shape=matrix.shape)


def rescaled(data: jax.Array, indices: jax.Array, rows: jax.Array, columns: jax.Array) -> BCOO:
    """A Hessian in other units, given a factor for each row and column, or 0 to drop it."""
    left, right = (
        factors.ravel().at[index].get(mode="clip")
        for factors, index in zip((rows, columns), indices.T)
    )
    data = jnp.where((left == 0) | (right == 0), 0, data)
    return BCOO((data * left * right, indices), shape=(rows.size,) * 2)


@dataclass(frozen=True)
class _Request:
    key: Hashable
    traced: Any = field(compare=False)


@lru_cache(maxsize=64)
def _cached(request: _Request) -> _Program:
    return _Program(request.traced)


def program_for(traced: Any, x: Configuration, energy: Callable[..., Any]) -> _Program:
    """Programs are cached by their structure.

    So a new lambda round the same code, as in a loop over parameters, is not planned or compiled
    again, unless it calls a custom rule.
    """
    try:
        key = fingerprint(traced, depth=1)
        # The energy stands for any rules that its custom rules call, which are slow to read.
        alone = ClosedJaxpr(_only(traced, slice(1)), traced.consts)
        if fingerprint(alone, depth=1) != fingerprint(alone, depth=0):
            key = key, energy
        request = _Request((jax.tree.structure(x), key), traced)
        hash(request)
    except TypeError:  # something in the program has no hash, so it cannot be recognised again
        return _Program(traced)
    return _cached(request)
