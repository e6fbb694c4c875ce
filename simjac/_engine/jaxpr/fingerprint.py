"""A key that is equal only for jaxprs that compute the same thing."""

import hashlib
from collections.abc import Collection, Hashable, Sequence
from itertools import combinations
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from simjac._engine import registry
from simjac._engine.jaxpr import differentials, jaxprs, shards

_MOST_TRIED = 3  # operands of a rule with symbolic zeros
_IN_THIS_PROCESS = object()  # makes a key not `portable`, since all rules print alike
# What these give depends on a setting, which the function may change for a part of itself.
_RANDOM = frozenset({"random_bits", "random_split"})
_random_setting = attrgetter("jax_threefry_partitionable")


class Key(tuple[Any, ...]):
    """A tuple that is hashed only once."""

    _hash: int

    def __new__(cls, *parts: Any) -> "Key":
        key = super().__new__(cls, parts)
        key._hash = hash(parts)
        return key

    def __hash__(self) -> int:
        return self._hash


class Recognisable:
    """A parameter that holds code, and so can be compared by it."""

    def key(self, depth: int) -> Hashable:
        """Holds for `depth` more differentiations."""
        raise NotImplementedError


# Of the bodies of calls, which JAX traces once and uses again.
_known: WeakKeyDictionary[Any, dict[int | None, Hashable]] = WeakKeyDictionary()


def digest(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()


def _parameter(value: Any, depth: int | None) -> Any:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        own = _known.setdefault(value, {})
        if depth not in own:
            own[depth] = Key(fingerprint(value, depth))
        return own[depth]
    if isinstance(value, Recognisable) and depth is not None:
        return value.key(depth)
    if isinstance(value, tuple | list):
        return tuple(_parameter(item, depth) for item in value)
    if isinstance(value, np.ndarray):
        return digest(value)
    # Callbacks are compared by identity, so a new one is never taken for an old one.
    hash(value)
    return type(value), repr(value) if isinstance(value, float) else value


def _rule(eqn: Any, moving: Sequence[int], depth: int) -> Hashable:
    try:
        traced = differentials.applied(eqn, moving, eqn.primitive.name == "custom_vjp_call")
    except differentials.NoRule as error:
        if isinstance(error.__cause__, NotImplementedError):
            return None
        raise
    return fingerprint(traced, depth - 1)


def _custom_call(eqn: Any, depth: int) -> Hashable | None:
    """None if the rule's code cannot stand for it, as when it closes over a tracer or fails."""
    every = jaxprs.ruled_operands(eqn) if depth else []
    # With symbolic zeros a rule has other code for each set of operands that move.
    least = 1 if eqn.params["symbolic_zeros"] else max(len(every), 1)
    # A `custom_vjp` remembers the residuals of only the last set that it has traced.
    if least < len(every) and (len(every) > _MOST_TRIED or eqn.primitive.name == "custom_vjp_call"):
        return None
    choices = (own for n in range(least, len(every) + 1) for own in combinations(every, n))
    try:
        rules = tuple(_rule(eqn, moving, depth) for moving in choices)
    except Exception:  # a rule may raise anything, and may never be needed
        return None
    return _parameter(eqn.params["call_jaxpr"], depth), rules


def fingerprint(traced: Any, depth: int | None = None) -> Hashable:
    """Of a jaxpr, open or closed. Raises TypeError if some parameter cannot be hashed.

    A custom rule is compared by identity, and outside a `jit` is a new object in each trace. Given
    `depth` it is compared by its code, and the key holds only for that many differentiations.
    """
    function = jaxprs.closed(traced)
    jaxpr = function.jaxpr
    numbers: dict[Any, int] = {}

    def name(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, digest(var.val)
        return numbers.setdefault(var, len(numbers))

    def parameters(eqn: Any) -> Hashable:
        own = lambda: tuple((key, _parameter(value, depth)) for key, value in eqn.params.items())
        if depth is not None and eqn.primitive.name in jaxprs.CUSTOM_CALLS:
            return _custom_call(eqn, depth) or (_IN_THIS_PROCESS, own())
        if eqn.primitive.name in _RANDOM:
            with eqn.ctx.manager:
                return own(), _random_setting(jax.config)
        return shards.with_axes_of(eqn, own) if depth else own()

    inputs = tuple((name(var), var.aval) for var in (*jaxpr.constvars, *jaxpr.invars))
    equations = tuple(
        (eqn.primitive, tuple(map(name, (*eqn.invars, *eqn.outvars))), parameters(eqn))
        for eqn in jaxpr.eqns
    )
    return inputs, tuple(map(digest, function.consts)), equations, tuple(map(name, jaxpr.outvars))


def portable(key: Hashable, ours: Collection[core.Primitive]) -> str | None:
    """A text for a key made of fingerprints, or None if it could mean another thing in another
    process: if it holds a function, say, or a primitive with a user's rule."""
    modules = vars(jax.lax), vars(jax.lax.linalg), vars(core.primitives)
    theirs = {p for own in modules for p in own.values() if isinstance(p, core.Primitive)}

    def text(part: Any) -> str:
        if isinstance(part, tuple):
            return f"({','.join(map(text, part))})"
        if isinstance(part, core.Primitive) and (part in theirs or part in ours):
            return part.name
        is_known = type(part).__module__.partition(".")[0] in ("builtins", "numpy", "jax", "jaxlib")
        is_data = not (callable(part) or isinstance(part, core.Primitive))
        is_named = isinstance(part, type | jax.sharding.Mesh)
        if is_named or (is_known and is_data and " at 0x" not in repr(part)):
            return repr(part)
        raise LookupError

    try:
        return None if any(map(registry.rule_for, theirs)) else text(key)
    except LookupError:
        return None
