"""A user's energy, split into a program that is planned once and the values that it runs on."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from simjac._engine.extend import fingerprint, hessian, value_and_grad
from simjac._operands import replaced
from simjac.simulate._chart import Configuration, move, positions, zero_step

# A closed-over float array up to this size is likely a parameter, and changing it must not cost a
# compilation. A larger one stays a constant, so that the engine sees its zeros.
_PARAMETER_SIZE = 64


class _Program:
    """The energy in the chart, as `f(step, x, values)`, and the engine's derivatives of it."""

    def __init__(self, traced: Any) -> None:
        def in_chart(step: jax.Array, x: Configuration, values: list[jax.Array]) -> jax.Array:
            leaves = jax.tree.leaves(move(x, step))
            return jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *leaves, *values)[0]

        self.value_and_grad = value_and_grad(in_chart)
        self.hessian = hessian(in_chart, sparse=True)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Potential:
    """An energy as a pytree, whose leaves are its parameters and the tracers it closes over."""

    program: _Program = field(metadata={"static": True})
    values: list[jax.Array]

    def value_and_gradient(
        self, x: Configuration, step: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """At x, or a step away in the chart round x."""
        return self.program.value_and_grad(zero_step(x) if step is None else step, x, self.values)

    def hessian(self, x: Configuration) -> BCOO:
        matrix = self.program.hessian(zero_step(x), x, self.values)
        # XLA would otherwise fold all arithmetic on constant indices, slowly, while it compiles.
        indices = jax.lax.optimization_barrier(matrix.indices)
        return BCOO((matrix.data, indices), shape=matrix.shape)


@dataclass(frozen=True)
class _Request:
    key: Hashable
    traced: Any = field(compare=False)


@lru_cache(maxsize=64)
def _program(request: _Request) -> _Program:
    return _Program(request.traced)


def _is_float(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return jnp.issubdtype(value.dtype, jnp.inexact)
    return isinstance(value, float)


def _is_opaque(value: Any) -> bool:
    """Whether the value cannot be read: a tracer or a random key."""
    return isinstance(value, jax.core.Tracer) or (
        isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.extended)
    )


def _split(items: Any, chosen: Callable[[Any], bool]) -> tuple[list[Any], Any]:
    """The chosen items, and a function that puts new ones in their places."""
    places = [i for i, item in enumerate(items) if chosen(item)]
    return [items[i] for i in places], partial(replaced, items, places)


def trace(
    caller: str,
    energy: Callable[..., Any],
    restore: Callable[[Configuration], Any],
    x: Configuration,
    params: tuple[Any, ...] = (),
) -> Potential:
    """Reads `energy(restore(x), *params)`; x gives only shapes.

    Programs are cached by their structure, so a new lambda round the same code, as in a loop
    over parameters, is not planned or compiled again, unless it calls a custom rule.
    """
    if not callable(energy):
        raise TypeError(f"{caller} needs the energy as a function, but found {energy!r}.")
    leaves, tree = jax.tree.flatten(params)
    given, with_given = _split(leaves, lambda v: _is_opaque(v) or _is_float(v))
    dtype = positions(x).dtype

    def scalar(x: Configuration, given: list[Any]) -> jax.Array:
        value = energy(restore(x), *jax.tree.unflatten(tree, with_given(given)))
        is_number = _is_float(value) or isinstance(value, int)
        if not is_number or jnp.shape(value) != () or jnp.iscomplexobj(value):
            found = jax.typeof(value).str_short() if hasattr(value, "dtype") else repr(type(value))
            raise TypeError(
                f"{caller} needs an energy that returns one real number, but it returned {found}. "
                "Sum over the particles."
            )
        return jnp.asarray(value, dtype)

    closed = jax.make_jaxpr(scalar)(x, given)
    hoisted, with_hoisted = _split(
        closed.consts, lambda c: _is_opaque(c) or (_is_float(c) and np.size(c) <= _PARAMETER_SIZE)
    )

    def pure(x: Configuration, given: list[Any], hoisted: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(closed.jaxpr, with_hoisted(hoisted), *jax.tree.leaves(x), *given)

    traced = jax.make_jaxpr(pure)(x, given, hoisted)
    try:
        key = fingerprint(traced, depth=1)
        # The energy stands for any rules that its custom rules call, which are slow to read.
        if key != fingerprint(traced, depth=0):
            key = key, energy
        request = _Request((jax.tree.structure(x), key), traced)
        hash(request)
    except TypeError:  # something in the program has no hash, so it cannot be recognised again
        return Potential(_Program(traced), [*given, *hoisted])
    return Potential(_program(request), [*given, *hoisted])
