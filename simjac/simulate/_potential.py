"""A user's energy, split into a program that is planned once and the values that it runs on."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval

from simjac._engine.extend import cache, fingerprint, hessian, jacobian, value_and_grad
from simjac.simulate._chart import Configuration, move, zero_step

F = TypeVar("F", bound=Callable[..., Any])
Lists = list[list[jax.Array]]  # the leaves of each neighbour list


def _only(traced: Any, outputs: slice) -> Any:
    """The part of a closed jaxpr that some of its outputs need."""
    used = [False] * len(traced.jaxpr.outvars)
    used[outputs] = [True] * len(used[outputs])
    return partial_eval.dce_jaxpr(traced.jaxpr, used, instantiate=True)[0]


class _Program:
    """The energy in the chart, as `f(step, x, values, lists)`, and the engine's derivatives of it.

    `traced` gives the energy, whether a list is due to be rebuilt, the lists' errors, and their
    leaves once they are current. A residual in place of the energy counts as its gradient.
    """

    def __init__(self, traced: Any) -> None:
        # Derivatives are traced later, and the user may have changed a NumPy array by then.
        consts = [c if isinstance(c, jax.Array) else np.array(c) for c in traced.consts]
        self.bytes = sum(const.nbytes for const in consts)

        def part(outputs: slice) -> Callable[..., Any]:
            code = _only(traced, outputs)
            return lambda *a: jax.core.eval_jaxpr(code, consts, *jax.tree.leaves(a))

        energy, self.is_due, self.refresh = map(part, (slice(1), slice(1, 2), slice(2, None)))

        @jax.jit
        def in_chart(step: jax.Array, x: Configuration, *rest: Any) -> jax.Array:
            return energy(move(x, step), rest)[0]

        self.value_and_grad: Callable[..., Any] = value_and_grad(in_chart)
        self.hessian = hessian(in_chart, sparse=True)
        if traced.out_avals[0].shape:
            # As a gradient, the residual goes through the engine, and so do its derivatives.
            work = value_and_grad(jax.jit(lambda weights, *a: jnp.sum(weights * in_chart(*a))))
            self.value_and_grad = lambda step, *rest: work(jnp.zeros_like(step), step, *rest)
            self.hessian = jacobian(in_chart, sparse=True)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Potential:
    """An energy as a pytree: its parameters, the tracers it closes over, its neighbour lists."""

    program: _Program = field(metadata={"static": True})
    values: list[jax.Array]
    lists: Lists

    def with_lists(self, lists: Lists) -> "Potential":
        return replace(self, lists=lists)

    def is_due(self, x: Configuration) -> jax.Array:
        """Whether `refreshed` would change anything. This is far quicker to compile."""
        return self.program.is_due(x, self.values, self.lists)[0]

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


class _Jitted:
    """The functions that JAX has compiled for one program."""

    def __init__(self) -> None:
        self.functions: dict[Hashable, Callable[..., Any]] = {}


def jit_by_program(function: F, static: int = 0) -> F:
    """`jax.jit` for a function of a `Potential`, after some `static` arguments.

    JAX's caches keep the tree of every argument, and the code for it. So JAX is shown only leaves,
    and a function of this program's own, which nothing but the cache of plans holds.
    """

    @wraps(function)
    def run(*args: Any) -> Any:
        is_it = lambda node: isinstance(node, Potential)
        program = next(filter(is_it, jax.tree.leaves(args[static:], is_it))).program
        jitted = cache.shared(("jitted", program), _Jitted)
        cache.keep(jitted, program)
        fixed, (leaves, tree) = args[:static], jax.tree.flatten(args[static:])
        if (key := (function, fixed, tree)) not in jitted.functions:
            flat = lambda *leaves: function(*fixed, *jax.tree.unflatten(tree, leaves))
            flat.__name__ = function.__name__
            jitted.functions[key] = jax.jit(flat)
        return jitted.functions[key](*leaves)

    return run  # type: ignore[return-value]


def program_for(traced: Any, x: Configuration, energy: Callable[..., Any]) -> _Program:
    """Programs are cached by their structure.

    So a new lambda round the same code, as in a loop over parameters, is not planned or compiled
    again, unless it calls a custom rule.
    """
    try:
        key: Any = fingerprint(traced, depth=1)
        # The energy stands for any rules that its custom rules call, which are slow to read.
        alone = ClosedJaxpr(_only(traced, slice(1)), traced.consts)
        if fingerprint(alone, depth=1) != fingerprint(alone, depth=0):
            key = key, energy
        hash(key := ("program", jax.tree.structure(x), key, cache.context()))
    except TypeError:  # something in the program has no hash, so it cannot be recognised again
        return _Program(traced)
    return cache.shared(key, lambda: _Program(traced))
