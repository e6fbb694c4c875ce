"""Functions that carry their own local Jacobians, in plain JAX and in the engine."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from simjac._common.meshes import split_alike
from simjac._common.operands import batch_first, over_batch
from simjac._common.primitives import define, zero_tangent
from simjac._engine.registry import Rule, register

_CORE = r"\((?:\w+(?:,\w+)*)?\)"
Dims = tuple[str, ...]


def _parse(signature: str) -> tuple[tuple[Dims, ...], Dims]:
    text = re.sub(r"\s", "", signature)
    if not re.fullmatch(f"{_CORE}(?:,{_CORE})*->{_CORE}", text):
        raise ValueError(
            f"Cannot read the signature {signature!r}. Write the core shape of each argument and "
            "of the one result, as in '(4),(3)->(3)' or '(n),()->()'."
        )
    *inputs, output = (tuple(re.findall(r"\w+", core)) for core in re.findall(_CORE, text))
    return tuple(inputs), output


def _contract(
    name: str,
    partials: Callable[..., Any],
    out_shape: tuple[int, ...],
    primals: Sequence[Any],
    tangents: Sequence[Any],
) -> jax.Array | None:
    """The sum of each local Jacobian times its tangent, on the core shapes."""
    blocks = partials(*primals)
    if not isinstance(blocks, tuple | list) or len(blocks) != len(primals):
        found = f"{len(blocks)} values" if isinstance(blocks, tuple | list) else "a bare value"
        raise ValueError(
            f"The partials of '{name}' returned {found} for {len(primals)} argument(s). Return a "
            "tuple with one local Jacobian, or None, for each argument."
        )
    total = None
    for i, (block, primal, tangent) in enumerate(zip(blocks, primals, tangents)):
        if block is None:
            continue
        if jnp.shape(block) != out_shape + jnp.shape(primal):
            raise ValueError(
                f"The partial of '{name}' for argument {i} has shape {jnp.shape(block)}, but must "
                f"have shape {out_shape + jnp.shape(primal)}: the result's core shape {out_shape}, "
                f"then the argument's {jnp.shape(primal)}."
            )
        if tangent is not None:
            spread = jnp.broadcast_to(tangent, jnp.shape(block))
            term = jnp.sum(block * spread, axis=tuple(range(len(out_shape), spread.ndim)))
            total = term if total is None else total + term
    return total


def _differential(
    name: str,
    partials: Callable[..., Any],
    batch_ndim: int,
    out: Any,
    primals: Sequence[Any],
    tangents: Sequence[Any],
) -> jax.Array:
    core = partial(_contract, name, partials, out.shape[batch_ndim:])
    total = over_batch(core, batch_ndim)(list(primals), list(tangents))
    return jnp.zeros(out.shape, out.dtype) if total is None else total.astype(out.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class _Definition:
    name: str
    fun: Callable[..., Any]
    partials: Callable[..., Any]
    core_ndim: int  # of the first argument
    exact: bool

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: Any) -> jax.Array:
        return jnp.asarray(over_batch(self.fun, jnp.ndim(args[0]) - self.core_ndim)(*args))


def _evaluate(*args: Any, definition: _Definition) -> jax.Array:
    return definition(*args)


def _abstract(*avals: Any, definition: _Definition) -> Any:
    return jax.make_jaxpr(definition)(*avals).out_avals[0]


def _jvp(primals: Any, tangents: Any, *, definition: _Definition) -> tuple[Any, Any]:
    out = elemental_p.bind(*primals, definition=definition)
    if not jnp.issubdtype(out.dtype, jnp.inexact):
        return out, zero_tangent(out)
    tangents = [None if type(t) is ad.Zero else t for t in tangents]
    ndim = jnp.ndim(primals[0]) - definition.core_ndim
    return out, _differential(definition.name, definition.partials, ndim, out, primals, tangents)


def _batch(args: Any, dims: Any, *, definition: _Definition) -> tuple[Any, int]:
    return elemental_p.bind(*split_alike(batch_first(args, dims), 1), definition=definition), 0


# A primitive, not a custom_jvp: jax 0.10.2 loses a custom_jvp at second order inside scan.
elemental_p = define(
    "elemental",
    _evaluate,
    _abstract,
    jvp=_jvp,
    batch=_batch,
    multiple_results=False,
    takes_split_arrays=True,
)
register(
    elemental_p,
    Rule(
        name=lambda definition: definition.name,
        origin="the rule of sj.elemental",
        expand=lambda *avals, definition: definition,
        exact=lambda definition: definition.exact,
        core_ndim=lambda definition: definition.core_ndim,
    ),
)


def _match(name: str, what: str, dims: Dims, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
    wanted = [int(d) if d.isdigit() else sizes.setdefault(d, n) for d, n in zip(dims, shape)]
    if len(shape) != len(dims) or tuple(wanted) != shape:
        expected = ", ".join(str(sizes.get(d, d)) for d in dims)
        raise ValueError(
            f"'{name}' needs {what} to have the core shape ({expected}), but found {shape}. "
            "Batch axes go first, and the core axes last."
        )


def elemental(
    fun: Callable[..., Any],
    partials: Callable[..., Any],
    signature: str | None = None,
    name: str | None = None,
    *,
    exact: bool = False,
) -> Callable[..., jax.Array]:
    """Makes an operation whose derivatives, of every order, come from `partials`.

    Args:
        fun: JAX code on the core shapes, with one result.
        partials: takes the same arguments, and returns a tuple with one local Jacobian for each
            (the result's core shape, then the argument's), or None for zero.
        signature: the core shapes, as in `jnp.vectorize`; all scalars by default.
        name: shown in `Plan.rules` and in errors; by default that of `fun`.
        exact: promises that `partials` is the true derivative of `fun`, which lets the engine
            compute one triangle of a Hessian.

    Returns:
        A function that broadcasts over leading axes.
    """
    if not (callable(fun) and callable(partials)):
        raise TypeError(f"fun and partials must be functions, but found {fun!r} and {partials!r}.")
    label = name or getattr(fun, "__name__", "elemental")
    cores, out_core = _parse(signature) if signature is not None else (None, ())
    definition = _Definition(label, fun, partials, len(cores[0]) if cores else 0, exact)

    @jax.jit
    def broadcast_and_bind(*args: jax.Array) -> jax.Array:
        dims = cores or ((),) * len(args)
        if len(args) != len(dims) or not args:
            raise TypeError(
                f"'{label}' takes {len(dims) or 'some'} arguments, but got {len(args)}."
            )
        sizes: dict[str, int] = {}
        splits = [max(a.ndim - len(core), 0) for a, core in zip(args, dims)]
        for i, (a, core, split) in enumerate(zip(args, dims, splits)):
            _match(label, f"argument {i}", core, a.shape[split:], sizes)
        batch = jnp.broadcast_shapes(*(a.shape[:split] for a, split in zip(args, splits)))
        full = [jnp.broadcast_to(a, batch + a.shape[split:]) for a, split in zip(args, splits)]
        out = elemental_p.bind(*split_alike(full, len(batch)), definition=definition)
        _match(label, "its result", out_core, out.shape[len(batch) :], sizes)
        return out

    def operation(*args: Any) -> jax.Array:
        return broadcast_and_bind(*map(jnp.asarray, args))

    operation.__name__ = operation.__qualname__ = label
    operation.__doc__ = fun.__doc__
    return operation


def _accepted(function: Callable[..., Any], params: dict[str, Any]) -> dict[str, Any]:
    known = inspect.signature(function).parameters
    if any(p.kind is p.VAR_KEYWORD for p in known.values()):
        return params
    return {key: value for key, value in params.items() if key in known}


def defelemental(
    primitive: Primitive,
    partials: Callable[..., Any],
    override: bool = False,
    *,
    signature: str | None = None,
) -> None:
    """Gives an existing JAX primitive, with one result, a rule in the engine.

    Args:
        primitive: for example `jax.lax.erf_inv_p`. Plain JAX keeps its own rule.
        partials: as in `elemental`. It also gets those of the primitive's parameters that it
            names as keyword arguments.
        override: replace an earlier or built-in rule, where otherwise that is an error.
        signature: the core shapes. By default they are scalars if every operand has the result's
            shape or none, and otherwise the whole arrays.
    """
    if not callable(partials):
        raise TypeError(f"partials must be a function, but found {partials!r}.")
    if getattr(primitive, "multiple_results", False):
        raise ValueError(
            f"'{primitive.name}' has several results, and an elemental has one. Give the primitive "
            "a JVP rule instead; the engine uses it."
        )
    out_core = _parse(signature)[1] if signature is not None else None

    def differential(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> list[Any]:
        out = jax.eval_shape(partial(primitive.bind, **params), *primals)
        if out_core is not None:
            ndim = out.ndim - len(out_core)
        elif all(jnp.shape(p) in ((), out.shape) for p in primals):
            ndim = out.ndim
            primals, tangents = jax.tree.map(
                lambda a: jnp.broadcast_to(a, out.shape), (list(primals), list(tangents))
            )
        else:
            ndim = 0
        local = partial(partials, **_accepted(partials, params))
        try:
            return [_differential(primitive.name, local, ndim, out, primals, tangents)]
        except RuntimeError:
            # The partials use a primitive that vmap does not know; scalar code needs no vmap.
            if not ndim or any(jnp.shape(p) != out.shape for p in primals):
                raise
            pairs = zip(local(*primals), tangents, strict=True)
            terms = [block * t for block, t in pairs if block is not None and t is not None]
            return [sum(terms[1:], terms[0]) if terms else jnp.zeros(out.shape, out.dtype)]

    origin = f"'{getattr(partials, '__qualname__', partials)}'"
    if hasattr(partials, "__code__"):
        origin += f" ({partials.__code__.co_filename}:{partials.__code__.co_firstlineno})"
    register(primitive, Rule(getattr(primitive, "name", ""), origin, differential), override)
