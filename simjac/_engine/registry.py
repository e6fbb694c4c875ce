"""The rules that users and domain modules give the engine."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.extend.core import Primitive

# Primitives whose partials are in `eliminate.partials`.
BUILT_IN = frozenset(
    "neg abs sign square integer_pow pow exp expm1 log log1p sqrt rsqrt logistic erf sin cos tan "
    "asin acos atan atan2 sinh cosh tanh asinh acosh atanh add sub mul div max min".split()
)


@dataclass(frozen=True)
class Rule:
    """How the engine treats one primitive. Each callable also gets the equation's parameters.

    Attributes:
        name: what `Plan.rules` shows; a callable gives it from the parameters.
        origin: who registered the rule, for the message about a second one.
        differential: `(primals, tangents) -> tangents out`, linear in the tangents, which are
            None where they are zero. It is scalarised like any other code. Without one, the
            engine uses the primitive's own JVP and transpose.
        expand: `(*avals) -> function or None`. The function is plain JAX code that equals the
            primitive, and lets the engine fuse its value into kernels.
        batch_ndim: `(*avals) -> int`, the number of leading axes of every operand and result
            along which the primitive acts independently. Given one, the primitive is an operator
            edge of the coarse graph, whose code `expand` lets the engine compile to kernels.
        core_ndim: `() -> int`, for a primitive that is no operator edge: it acts independently
            along all but this many last axes of its first operand.
        needs_cotangents: eliminate the primitive after everything downstream of it, so that its
            transpose sees the true cotangents.
        exact: `() -> bool`, whether the rule is the true derivative of the value, so that a
            Hessian through it is symmetric.
        frozen: the expansion has the value, but no derivative, even where the rule is exact.
        transparent: the expansion is also the rule, so it is inlined and differentiated.
    """

    name: str | Callable[..., str | None]
    origin: str
    differential: Callable[..., list[Any]] | None = None
    expand: Callable[..., Callable[..., Any] | None] | None = None
    batch_ndim: Callable[..., int] | None = None
    needs_cotangents: bool = False
    exact: Callable[..., bool] = lambda **params: False
    transparent: bool = False
    core_ndim: Callable[..., int] | None = None
    frozen: bool = False

    def shown(self, params: dict[str, Any]) -> str | None:
        return self.name(**params) if callable(self.name) else self.name


@dataclass(frozen=True)
class Restater:
    """Lets a domain module take over the derivative of any function that it recognises.

    Attributes:
        traced: from a traced function to None, or to what makes a callable of its `entry.Job`.
        untraced: calls a function of no arguments, whose derivative is left to JAX.
    """

    traced: Callable[[Any], Callable[[Any], Callable[..., list[Any]]] | None]
    untraced: Callable[[Callable[[], Any]], Any]


_rules: dict[Primitive, Rule] = {}
_restaters: list[Restater] = []
_lock = threading.Lock()
_revision = 0


def register(primitive: Primitive, rule: Rule, override: bool = False) -> None:
    global _revision
    if not isinstance(primitive, Primitive):
        raise TypeError(
            f"Expected a JAX primitive, such as jax.lax.erf_inv_p, but found {primitive!r}. "
            "To give a function a rule, use sj.elemental."
        )
    with _lock:
        first = _rules[primitive].origin if primitive in _rules else None
        if first is None and primitive.name in BUILT_IN:
            first = "simjac's built-in partials"
        if first is not None and not override:
            raise ValueError(
                f"The primitive '{primitive.name}' already has a rule, {first}, and "
                f"{rule.origin} would be a second. Pass override=True to replace it."
            )
        _rules[primitive] = rule
        _revision += 1


def rule_for(primitive: Primitive) -> Rule | None:
    return _rules.get(primitive)


def revision() -> int:
    """Changes with every registration, so that cached plans never use a replaced rule."""
    return _revision


def defrestater(restater: Restater) -> None:
    global _revision
    with _lock:
        _restaters.append(restater)
        _revision += 1


def restatement(function: Any) -> Callable[[Any], Callable[..., list[Any]]] | None:
    return next(filter(None, (restater.traced(function) for restater in _restaters)), None)


def call_untraced(fun: Callable[[], Any]) -> Any:
    for restater in _restaters:
        fun = functools.partial(restater.untraced, fun)
    return fun()


def defoperator(
    primitive: Primitive,
    name: str | Callable[..., str | None],
    *,
    batch_ndim: Callable[..., int] = lambda *avals, **params: 0,
    needs_cotangents: bool = False,
    expand: Callable[..., Callable[..., Any] | None] | None = None,
) -> None:
    """Registers a primitive whose own JVP and transpose are its partials; see `Rule`."""
    origin = f"the operator rule of '{primitive.name}'"
    register(primitive, Rule(name, origin, None, expand, batch_ndim, needs_cotangents))
