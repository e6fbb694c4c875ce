"""The derivative of a program with decompositions, as a primitive.

A limit cannot be differentiated, but a derivative has a limit. So the primitive only records the
transformations that are applied to it. When it is evaluated, it applies them to the engine's plan,
and takes the limit of the whole.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from simjac._common.operands import replaced
from simjac._common.primitives import batch_first_rule, define, zero_tangent
from simjac._common.refusal import nan_where, report
from simjac._engine.extend import Job, defoperator, jaxprs, shards
from simjac.linalg._limit.accuracy import Accuracy, Knobs, Survey, merged
from simjac.linalg._limit.rewrite import LIMIT, Needs, Steps, is_spectral, with_knobs
from simjac.linalg._limit.search import limits

_NO_LIMIT = (
    "The function has no derivative here, or none that rounding leaves known: it depends on single "
    "eigenvalues, singular values or vectors among repeated (degenerate) or nearly repeated ones. "
    "The entries that this affects are NaN. Treat the members of each cluster alike, or move away "
    "from the degeneracy."
)

Run = Callable[..., list[Array]]  # (knobs, *operands) -> results
Axes = tuple[int | None, ...]


class _Devices(NamedTuple):
    """Under `shard_map`, the search works on each device's own values, without their types."""

    axes: frozenset[Any]
    agreed: Callable[[Array], Array]

    def plain(self, x: Array) -> Array:
        return shards.stripped(x, self.axes) if self.axes else x

    def typed(self, x: Array, like: Array) -> Array:
        return shards.restored(x, jax.typeof(like), self.axes) if self.axes else x


@dataclass(frozen=True, eq=False, repr=False)
class _Program:
    """A derivative, and the transformations of it.

    Attributes:
        planned: for some steps, the engine's plan and what the search needs.
        count: the number of the plan's operands, which come first.
        values: how many of the results are values of the function, and so no limits.
        transform: of a run; or None.
        maps: the axes of each vmap round it all, from the innermost.
    """

    planned: Callable[[Steps], tuple[Callable[..., Any], Needs]]
    steps: Steps
    count: int
    values: int
    effects: Any
    shown: Any
    transform: Callable[[Run], Run] | None = None
    maps: tuple[Axes, ...] = ()
    _known: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<order {len(self.steps)}>"

    def derived(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """The same object each time, for the sake of JAX's caches and the engine's."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def differentiated(self, *steps: int) -> "_Program":
        own = tuple(filter(None, (step % (1 << self.count) for step in steps)))
        return self.derived(own, lambda: replace(self, steps=self.steps + own))

    def then(self, step: Callable[[Run], Run], maps: Sequence[Axes]) -> "_Program":
        first = self.transform or (lambda run: run)
        return replace(self, transform=lambda run: step(first(run)), values=0, maps=tuple(maps))

    @property
    def needs(self) -> Needs:
        return self.planned(self.steps)[1]

    def _member(self, knobs: Array, *args: Any) -> tuple[list[Array], Array]:
        plan = self.planned(self.steps)[0]
        if self.transform is None:
            return plan(*args, knobs)
        results = self.transform(lambda knobs, *own: plan(*own, knobs)[0])(knobs, *args)
        is_surveyed = self.needs.accuracies
        return results, plan(*args[: self.count], knobs)[1] if is_surveyed else Survey().packed()

    def _mapped(self, fun: Callable[..., Any], *leading: int | None) -> Callable[..., Any]:
        for axes in self.maps:
            fun = jax.vmap(fun, (*leading, *axes))
        return fun

    def at(self, knobs: Array, *args: Any) -> tuple[list[Array], Array]:
        """The results at these knobs, and a survey for each member."""
        return self._mapped(self._member, None)(knobs, *args)

    def _searched(
        self, devices: _Devices, usual: list[Array], packed: Array, *args: Any
    ) -> tuple[list[Array], Array]:
        needs, survey = self.needs, Survey(*packed)
        start = 0 if needs.is_nested else self.values
        places = [i for i, x in enumerate(usual) if i >= start and jaxprs.is_inexact(x)]
        if not places:
            return usual, jnp.array(False)
        chosen = lambda results: [devices.plain(results[i]) for i in places]
        run = lambda knobs: chosen(self._member(knobs, *args)[0])
        accuracy = Accuracy(*map(max, zip(*needs.accuracies)))
        found, refused = limits(run, chosen(usual), survey, accuracy, devices.agreed)
        found = [devices.typed(x, usual[i]) for i, x in zip(places, found)]
        return replaced(usual, places, found), refused

    @cached_property
    def _unmoved(self) -> Callable[..., Any]:
        return jax.jit(lambda *args: self.at(Knobs().packed(), *args))

    def _devices(self, args: Sequence[Any]) -> _Devices:
        traced = jax.make_jaxpr(self._unmoved)(*args).jaxpr
        return _Devices(shards.open_axes(traced), shards.agreement(traced))

    @cached_property
    def usual(self) -> Callable[..., Any]:
        def derivative(*args: Any) -> Any:
            (results, surveys), devices = self._unmoved(*args), self._devices(args)
            surveys = devices.agreed(devices.plain(surveys))
            whole = Survey(*merged(surveys))
            return results, surveys, (whole.risky > 0) | (whole.tininess > 0)

        return jax.jit(derivative)

    @cached_property
    def limit(self) -> Callable[..., Any]:
        def limit(*args: Any) -> Any:
            search = partial(self._searched, self._devices(args[2:]))
            results, refused = self._mapped(search, 0, 0)(*args)
            return results, jnp.any(refused)

        return jax.jit(limit)

    def __call__(self, *args: Any) -> list[Array]:
        return limit_p.bind(*args, program=self, shown=self.shown)


def _evaluate(*args: Any, program: _Program, **_: Any) -> list[Array]:
    """With concrete operands, the search is not even compiled until it is needed."""
    results, surveys, is_risky = program.usual(*args)
    if program.needs.accuracies and is_risky:
        results, refused = program.limit(results, surveys, *args)
        report(refused, _NO_LIMIT, "raise" if program.needs.raises else "warn")
    return results


def _lowered(*args: Any, program: _Program, **_: Any) -> list[Array]:
    usual, surveys, is_risky = program.usual(*args)
    if not program.needs.accuracies:
        return usual

    def limit() -> list[Array]:
        results, refused = program.limit(usual, surveys, *args)
        if not program.needs.raises:
            return results
        refused = report(refused, _NO_LIMIT, "raise")
        return [nan_where(refused, x) if jaxprs.is_inexact(x) else x for x in results]

    return lax.cond(is_risky, limit, lambda: usual)


def _abstract(*avals: Any, program: _Program, **_: Any) -> tuple[list[Any], Any]:
    def results() -> list[Any]:
        return jax.make_jaxpr(lambda *args: program.usual(*args)[0])(*avals).out_avals

    return program.derived(("types", avals), results), program.effects


def _jvp(primals: Any, tangents: Any, *, program: _Program, **_: Any) -> tuple[Any, Any]:
    results, count = program(*primals), len(primals)
    moving = tuple(
        i
        for i, t in enumerate(tangents)
        if type(t) is not ad.Zero and jaxprs.is_inexact(jax.typeof(t))
    )
    kept = [i for i, x in enumerate(results) if jaxprs.is_inexact(x)]

    def push(run: Run) -> Run:
        def pushed(knobs: Array, *args: Any) -> list[Array]:
            fun = lambda *own: run(knobs, *replaced(args[:count], moving, own))
            changes = jax.jvp(fun, tuple(args[i] for i in moving), args[count:])[1]
            return [changes[i] for i in kept]

        return pushed

    def pushing() -> _Program:
        maps = [(*axes, *(axes[i] for i in moving)) for axes in program.maps]
        return program.differentiated(sum(1 << i for i in moving)).then(push, maps)

    changes = (
        program.derived(("jvp", moving), pushing)(*primals, *(tangents[i] for i in moving))
        if moving
        else []
    )
    return results, replaced(map(zero_tangent, results), kept, changes)


def _transpose(cotangents: Any, *args: Any, program: _Program, **_: Any) -> list[Any]:
    count = len(args)
    linear = tuple(i for i, x in enumerate(args) if ad.is_undefined_primal(x))
    known = [i for i in range(count) if i not in linear]
    used = tuple(i for i, c in enumerate(cotangents) if type(c) is not ad.Zero)
    if min(linear) < program.count:
        raise NotImplementedError(
            "A simjac derivative is not linear in its arguments, so it cannot be transposed. "
            "Use jax.vjp."
        )
    if not used:
        return [None] * count
    depth = lambda i: sum(axes[i] == 0 for axes in program.maps)
    types = [(args[i].aval, depth(i)) for i in linear]

    def pull(run: Run) -> Run:
        def pulled(knobs: Array, *operands: Any) -> list[Array]:
            fixed = replaced([None] * count, known, operands)

            def forward(*values: Any) -> list[Array]:
                results = run(knobs, *replaced(fixed, linear, values))
                return [results[i] for i in used]

            members = [shards.retyped(jnp.zeros(a.shape[n:], a.dtype), a) for a, n in types]
            return list(jax.linear_transpose(forward, *members)(list(operands[len(known) :])))

        return pulled

    maps = [(*(axes[i] for i in known), *[0] * len(used)) for axes in program.maps]
    pulling = program.derived(("transpose", linear, used), lambda: program.then(pull, maps))
    results = pulling(*(args[i] for i in known), *(cotangents[i] for i in used))
    shared = lambda i: tuple(d for d, axes in enumerate(program.maps[::-1]) if axes[i] is None)
    return replaced([None] * count, linear, (x.sum(shared(i)) for i, x in zip(linear, results)))


def _batch(args: Any, dims: Any, *, program: _Program, **_: Any) -> list[Array]:
    axes = tuple(None if dim is None else 0 for dim in dims)
    mapped = program.derived(("vmap", axes), lambda: replace(program, maps=(*program.maps, axes)))
    return mapped(*(x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims)))


limit_p: Any = define(
    LIMIT,
    jax.disable_jit(False)(_evaluate),
    jax.disable_jit(False)(_abstract),
    jvp=_jvp,
    transpose=_transpose,
    batch=batch_first_rule(_batch),
    lowered={None: jax.disable_jit(False)(_lowered)},
    has_effects=True,
)
defoperator(limit_p, lambda **_: None)


def _program(function: Any, job: Job) -> _Program:
    plan, request = job.plan, job.request

    @cache
    def planned(steps: Steps) -> tuple[Callable[..., Any], Needs]:
        restated, needs = with_knobs(function, steps)
        return plan(restated), needs

    steps = (sum(1 << i for i in set().union(*request.arguments)),) * request.differentiations
    planned(steps)
    jaxpr, shown = function.jaxpr, jaxprs.with_meshes(function.jaxpr)
    return _Program(planned, steps, len(jaxpr.invars), len(request.passed), jaxpr.effects, shown)


def restate(function: Any) -> Callable[[Job], _Program] | None:
    return partial(_program, function) if any(map(is_spectral, function.jaxpr.eqns)) else None
