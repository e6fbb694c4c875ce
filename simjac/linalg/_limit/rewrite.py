"""Traces a function again, with knobs on its decompositions and a survey of their gaps.

Each value that the knobs move is also computed without them. A later decomposition chooses its own
move from that, so the whole program moves along a smooth path. What nothing reads is dropped.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal
from jax.interpreters import ad

from simjac._common.primitives import standard_promotion
from simjac._engine.extend import differentials, jaxprs, shards, walk
from simjac.linalg._decompose import decompose
from simjac.linalg._limit import alike, reach
from simjac.linalg._limit.accuracy import Accuracy, Knobs, Survey, merged
from simjac.linalg._limit.rules import named_p
from simjac.linalg._limit.sites import (
    Decomposition,
    Site,
    Value,
    is_decomposition,
    is_ours,
    sources_of,
)
from simjac.linalg._limit.unreached import checked, differentiations
from simjac.linalg._matrices import SMALL, is_small
from simjac.linalg._series import Order, series_p

LIMIT = "spectral_limit"  # the primitive of `driver`

Steps = tuple[int, ...]  # for each differentiation, a bit for each operand that it moves


@dataclass
class Needs:
    """What the search has to know of a rewritten function."""

    accuracies: list[Accuracy] = field(default_factory=list)
    raises: bool = False
    is_nested: bool = False  # its values hold derivatives, so they too are limits


def _is_small_series(eqn: Any) -> bool:
    if eqn.primitive is not series_p or eqn.params["program"].is_derivative:
        return False
    names = "matrix_function", "spectral_sum", "spectral_product", "projector", "polar"
    matrix = eqn.invars[0].aval
    return eqn.params["program"].name in names and is_small(matrix) and matrix.shape[-2] <= SMALL


def is_spectral(eqn: Any) -> bool:
    """Whether the equation is, or holds, something to restate."""
    return any(
        is_decomposition(own) or _is_small_series(own) or own.primitive.name == LIMIT
        for own in jaxprs.nested_equations(eqn)
    )


def _has_guards(function: Any) -> bool:
    equations = jaxprs.all_equations(function.jaxpr)
    return any(is_ours(eqn) and eqn.params["program"].is_derivative for eqn in equations)


def _live(jaxpr: Any, used: Sequence[bool]) -> tuple[list[Any], set[Any]]:
    """The equations that the used results need, and the variables that are read."""
    wanted = [var for var, own in zip(jaxpr.outvars, used) if own]
    equations = walk.live_equations(jaxpr.replace(outvars=wanted))
    read = [*wanted, *(var for eqn in equations for var in eqn.invars)]
    return equations, {var for var in read if not isinstance(var, Literal)}


def _pairs(values: Sequence[Value]) -> list[tuple[Any, Any]]:
    """What passes through a loop or a branch: each value, and any float at zero knobs."""
    is_float = lambda value: jaxprs.is_inexact(jax.typeof(value.moved))
    return [(value.moved, value.still if is_float(value) else None) for value in values]


def _finished(results: list[Value]) -> list[Value]:
    if any(value.each for value in results):
        raise alike.NotAlike
    return results


def _values(pairs: Sequence[tuple[Any, Any]], sources: int) -> list[Value]:
    return [Value(moved, 0 if base is None else sources, base) for moved, base in pairs]


def _varied(survey: Array, eqn: Any) -> Array:
    """Under `shard_map`, with one type for all branches and all steps of the equation."""
    return shards.varied(survey, shards.varying(shards.types_of(eqn)))


@dataclass
class _Scope:
    """The code of one function, branch or loop body.

    Attributes:
        extra: the differentiations that JAX has already applied to it, less those that a custom
            rule round it has used up.
        has_guards: JAX has differentiated `sj.linalg.eigh` in it, which must keep its guard.
        is_alike: the program is taken to treat all eigenvalues alike, until it proves not to.
    """

    knobs: Array
    steps: Steps
    needs: Needs
    has_guards: bool
    is_alike: bool
    extra: int = 0
    sites: list[Site] = field(default_factory=list)
    surveys: list[Array] = field(default_factory=list)

    def _order(self, args: Sequence[Value]) -> int:
        return sum(bool(step & sources_of(args)) for step in self.steps)

    def survey(self) -> Array:
        found = [*(site.survey() for site in self.sites), *map(merged, self.surveys)]
        if len(found) < 2:
            return found[0] if found else Survey().packed()
        return merged(jnp.stack(found))

    def _inner(self, function: Any, args: Sequence[Value], **changes: Any) -> tuple[Any, Array]:
        """Runs it in a scope of its own, from which no tracer can leak."""
        scope = replace(self, sites=[], surveys=[], **changes)
        operands = [Value(x.moved, x.sources, x.base) for x in args]
        results = scope.run(jaxprs.closed(function), operands)
        return _finished(results), scope.survey()

    def run(self, function: Any, args: Sequence[Value], used: Any = None) -> list[Value]:
        jaxpr = function.jaxpr
        known = dict(zip((*jaxpr.invars, *jaxpr.constvars), (*args, *map(Value, function.consts))))
        read = lambda var: Value(var.val) if isinstance(var, Literal) else known[var]
        equations, live = _live(jaxpr, used or [True] * len(jaxpr.outvars))
        for eqn in equations:
            outer = self.extra
            self.extra += differentiations(eqn)
            with jaxprs.as_written(eqn):
                wanted = [var in live for var in eqn.outvars]
                results = self._equation(eqn, list(map(read, eqn.invars)), wanted)
            self.extra = outer
            known.update(zip(eqn.outvars, results))
        is_made = lambda var: isinstance(var, Literal) or var in known
        return [read(var) if is_made(var) else Value(None) for var in jaxpr.outvars]

    def _equation(self, eqn: Any, args: Sequence[Value], used: Sequence[bool]) -> list[Value]:
        name, order = eqn.primitive.name, self._order(args)
        is_wanted = bool(order) and is_spectral(eqn)
        body = jaxprs.call_body(eqn)
        if body is not None and (is_wanted or any(x.power or x.each for x in args)):
            return self.run(body, args, used)
        if any(x.each for x in args):
            return self._alike(eqn, args)
        if not is_wanted:
            return self._plain(eqn, args)
        if is_decomposition(eqn) and not (self.has_guards and is_ours(eqn)):
            return self._decomposition(eqn, args, used, order + self.extra)
        if _is_small_series(eqn):
            # Cut off at this order, the series is plain arithmetic, which the engine can fuse.
            program = eqn.params["program"]
            series = lambda *own: program.series(Order(order, order), *own)
            name_it = partial(named_p.bind, name=program.name)
            return self._plain(eqn, args, lambda *own: list(map(name_it, series(*own))))
        if name in jaxprs.CUSTOM_CALLS:
            return self._custom(eqn, args) if order + self.extra > 0 else self._plain(eqn, args)
        if opened := _OPENED.get(name):
            return opened(self, eqn, args)
        return self._plain(checked(eqn, self.extra), args)

    def _plain(self, eqn: Any, args: Sequence[Value], fun: Any = None) -> list[Value]:
        results = (
            fun(*[x.moved for x in args]) if fun else jaxprs.bind(eqn, *[x.moved for x in args])
        )
        bases = [None] * len(results)
        if any(x.base is not None for x in args) and not eqn.effects:
            bases = jaxprs.bind(eqn, *[x.still for x in args])
        power = None
        if any(powers := [x.power for x in args]):
            power = reach.follow(eqn, powers, [x.still for x in args])
        sources = 0 if eqn.primitive.name == "stop_gradient" else sources_of(args)
        return [
            Value(moved, sources, base, (eqn, args), power)
            if jaxprs.is_inexact(var.aval)
            else Value(moved, 0, base)
            for var, moved, base in zip(eqn.outvars, results, bases)
        ]

    def _decomposition(self, eqn: Any, args: Sequence[Value], used: Any, order: int) -> list[Value]:
        has_vectors = any(
            own and var.aval.ndim == eqn.invars[0].aval.ndim for var, own in zip(eqn.outvars, used)
        )
        if order < 1:
            return self._plain(eqn, args)
        found = Decomposition(eqn, args, has_vectors)
        if self.is_alike and (order > 1 or has_vectors or is_ours(eqn)):
            return self._eigenvalues(found)
        results, site = found.restated(self.knobs, order - (not has_vectors))
        if site is not None:
            self.sites.append(site)
            self.needs.accuracies.append(site.accuracy)
            self.needs.raises |= is_ours(eqn) and eqn.params["program"].about[1] == "raise"
        return results

    def _apply(self, fun: Callable[..., Any], args: Sequence[Value]) -> list[Value]:
        return self.run(jaxprs.closed(jax.make_jaxpr(fun)(*[x.moved for x in args])), args)

    def _eigenvalues(self, found: Decomposition) -> list[Value]:
        if self.extra or not (matrices := found.small_matrices):
            raise alike.NotAlike
        spectrum = self._apply(lambda a, b=None: decompose("eigvalsh", a, b), matrices)
        each = alike.Each([*matrices, *spectrum], tuple(range(spectrum[0].moved.ndim)))
        return [Value(None, sources_of(matrices), each=each) for _ in found.eqn.outvars]

    def _alike(self, eqn: Any, args: Sequence[Value]) -> list[Value]:
        if (each := args[0].each) and alike.is_reduction(eqn, each):
            operands = [*each.source, *(value for value, _ in each.parameters)]
            return self._apply(partial(alike.reduced, eqn, each), operands)
        return [Value(None, sources_of(args), each=alike.follow(eqn, [x.each or x for x in args]))]

    def _cond(self, eqn: Any, args: Sequence[Value]) -> list[Value]:
        def branch(jaxpr: Any) -> Callable[[], Any]:
            def taken() -> Any:
                results, survey = self._inner(jaxpr, args[1:])
                return _pairs(results), _varied(survey, eqn)

            return taken

        branches = list(map(branch, eqn.params["branches"]))
        if platforms := eqn.params.get("branches_platforms"):
            named = {name: b for own, b in zip(platforms, branches) for name in own or ["default"]}
            pairs, survey = lax.platform_dependent(**named)
        else:
            pairs, survey = lax.switch(args[0].moved, branches)
        self.surveys.append(survey)
        return _values(pairs, sources_of(args))

    def _scan(self, eqn: Any, args: Sequence[Value]) -> list[Value]:
        (start, carried), sources = jaxprs.scan_groups(eqn), sources_of(args)
        consts, first, stacks = args[:start], args[start : start + carried], args[start + carried :]

        def step(carry: Any, slices: Any) -> Any:
            own = [Value(moved, x.sources, base) for x, (moved, base) in zip(stacks, slices)]
            operands = [*consts, *_values(carry, sources), *own]
            results, survey = self._inner(eqn.params["jaxpr"], operands)
            return _pairs(results[:carried]), (_pairs(results[carried:]), survey)

        options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        slices = [(x.moved, x.base) for x in stacks]
        last, (stacked, surveys) = lax.scan(step, _pairs(first), slices, **options)
        self.surveys.append(surveys)
        return _values([*last, *stacked], sources)

    def _while(self, eqn: Any, args: Sequence[Value]) -> list[Value]:
        start, sources = eqn.params["cond_nconsts"], sources_of(args)
        stop = start + eqn.params["body_nconsts"]
        test = jaxprs.closed(eqn.params["cond_jaxpr"])
        # The loop takes as many steps as at zero knobs, so that its result is smooth in them.
        going = lambda state: test.typed(
            *[x.still for x in (*args[:start], *_values(state[0], sources))]
        )[0]

        def step(state: Any) -> Any:
            operands = [*args[start:stop], *_values(state[0], sources)]
            results, survey = self._inner(eqn.params["body_jaxpr"], operands)
            pairs = _pairs(results)
            if test.jaxpr.outvars[0].aval.ndim:  # under vmap, members stop one by one
                on = going(state)
                keep = lambda x, old: jnp.where(jnp.expand_dims(on, range(on.ndim, x.ndim)), x, old)
                pairs = jax.tree.map(keep, pairs, state[0])
            return pairs, merged(jnp.stack([state[1], survey]))

        first = _pairs(args[stop:]), _varied(Survey().packed(), eqn)
        last, survey = lax.while_loop(lambda state: jnp.any(going(state)), step, first)
        self.surveys.append(survey)
        return _values(last, sources)

    def _shard_map(self, eqn: Any, args: Sequence[Value]) -> list[Value]:
        params, axes = eqn.params, eqn.params["newly_manual_axes"]

        def on_device(knobs: Array, pairs: Any) -> Any:
            own = [Value(moved, x.sources, base) for x, (moved, base) in zip(args, pairs)]
            results, survey = self._inner(params["jaxpr"], own, knobs=knobs)
            return _pairs(results), survey[None]

        pairs, surveys = jax.shard_map(
            on_device,
            mesh=params["mesh"],
            in_specs=(jax.P(), list(params["in_specs"])),
            out_specs=(list(params["out_specs"]), jax.P(tuple(sorted(axes)))),
            axis_names=axes,
            check_vma=params["check_vma"],
        )(self.knobs, [(x.moved, x.base) for x in args])
        self.surveys.append(surveys)
        return _values(pairs, sources_of(args))

    def _limit(self, eqn: Any, args: Sequence[Value]) -> list[Value]:
        """An inner derivative shares our knobs, which keeps the outer one sparse."""
        moves = lambda step: sum(1 << i for i, x in enumerate(args) if x.sources & step)
        program = eqn.params["program"].differentiated(*map(moves, self.steps))
        needs = program.needs
        if needs.accuracies and any(x.base is not None for x in args):
            return self._plain(eqn, args)
        self.needs.accuracies += needs.accuracies
        self.needs.raises |= needs.raises
        self.needs.is_nested |= bool(needs.accuracies)
        if not needs.accuracies:
            return self._plain(eqn, args, lambda *own: program.at(self.knobs, *own)[0])
        results, survey = program.at(self.knobs, *[x.moved for x in args])
        self.surveys.append(survey)
        bases = jaxprs.bind(eqn, *[x.still for x in args])
        return _values(
            [(x, y if jaxprs.is_inexact(x) else None) for x, y in zip(results, bases)],
            sources_of(args),
        )

    def _custom(self, eqn: Any, args: Sequence[Value]) -> list[Value]:
        """It is the rule that gets the knobs, if it is differentiated or JAX has made it."""
        moving, count = jaxprs.ruled_operands(eqn), len(args)
        is_backward = eqn.primitive.name == "custom_vjp_call"
        try:
            rule = differentials.applied(eqn, moving, is_backward, typed=True)
        except differentials.NoRule:  # the engine says so, if it needs the rule
            return self._plain(eqn, args)
        before = len(self.needs.accuracies)
        floats = [i for i, var in enumerate(eqn.outvars) if jaxprs.is_inexact(var.aval)]
        vectors = [var.aval for var in rule.jaxpr.invars[count:]]

        def restated(knobs: Array, operands: Any, vectors: Any) -> Any:
            own = [Value(moved, x.sources, base) for x, (moved, base) in zip(args, operands)]
            own += [Value(x, sources_of(args) if is_backward else 0) for x in vectors]
            # The rule uses up one differentiation, and its equations bear the mark of that one.
            guards = self.has_guards or _has_guards(rule)
            changes = dict(knobs=knobs, extra=self.extra - 2, has_guards=guards, is_alike=False)
            results, survey = self._inner(rule, own, **changes)
            return [x.moved for x in results], survey

        operands = [(x.moved, x.base) for x in args]
        traced = jaxprs.closed(jax.make_jaxpr(restated)(self.knobs, operands, vectors))
        if len(self.needs.accuracies) == before:
            return self._plain(eqn, args)
        size = len(traced.jaxpr.outvars)
        part = lambda kept, *own: jaxprs.pruned(traced, [i in kept for i in range(size)]).typed(
            *jax.tree.leaves(own)
        )
        zeros = [ad.instantiate_zeros(ad.Zero(aval)) for aval in vectors]
        self.surveys += part([size - 1], *lax.stop_gradient((self.knobs, operands)), zeros)

        def call(knobs: Array, operands: Any) -> list[Any]:
            return jaxprs.bind(eqn, *[moved for moved, _ in operands])

        def forward(knobs: Array, operands: Any) -> Any:
            values = dict(zip(floats, part(range(len(floats)), knobs, operands, zeros)))
            results = [values.get(i, x) for i, x in enumerate(call(knobs, operands))]
            return results, (knobs, operands)

        def backward(saved: Any, cotangents: Any) -> Any:
            pulled = part(range(len(floats), size - 1), *saved, [cotangents[i] for i in floats])
            return None, [(dict(zip(moving, pulled)).get(i), None) for i in range(count)]

        def push(primals: Any, tangents: Any) -> Any:
            pushed = part(
                range(len(floats), size - 1), *primals, [tangents[1][i][0] for i in moving]
            )
            results, changes = forward(*primals)[0], dict(zip(floats, pushed))
            none = lambda x: np.zeros(x.shape, jax.dtypes.float0)
            return results, [changes[i] if i in changes else none(x) for i, x in enumerate(results)]

        ruled: Any = (jax.custom_vjp if is_backward else jax.custom_jvp)(call)
        ruled.defvjp(forward, backward) if is_backward else ruled.defjvp(push)
        results = self._plain(eqn, args, lambda *_: ruled(self.knobs, operands))
        for value, base in zip(results, jaxprs.bind(eqn, *[x.still for x in args])):
            value.base = base
        return results


_OPENED = {
    "cond": _Scope._cond,
    "scan": _Scope._scan,
    "while": _Scope._while,
    "shard_map": _Scope._shard_map,
    LIMIT: _Scope._limit,
}


def with_knobs(function: Any, steps: Steps) -> tuple[Any, Needs]:
    """The function with the knobs as a last operand, and the survey as a last result."""
    if not shards.types_in(function.jaxpr):
        with suppress(alike.NotAlike):
            return _restated(function, steps, is_alike=True)
    return _restated(function, steps, is_alike=False)


def _restated(function: Any, steps: Steps, is_alike: bool) -> tuple[Any, Needs]:
    needs, has_guards = Needs(), _has_guards(function)

    def restated(*args: Any) -> list[Any]:
        scope = _Scope(args[-1], steps, needs, has_guards, is_alike)
        results = scope.run(function, [Value(x, 1 << i) for i, x in enumerate(args[:-1])])
        if is_alike and needs.accuracies:  # the knobs would move the rest, and not the sums
            raise alike.NotAlike
        return [*(x.moved for x in _finished(results)), lax.stop_gradient(scope.survey())]

    knobs = jax.ShapeDtypeStruct((len(Knobs._fields),), jnp.result_type(float))
    with standard_promotion():
        avals = [var.aval for var in function.jaxpr.invars]
        traced = jaxprs.closed(jax.make_jaxpr(restated)(*avals, knobs))
    return jaxprs.pruned(traced), needs
