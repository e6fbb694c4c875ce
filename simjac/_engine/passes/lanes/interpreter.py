"""Walks a jaxpr, and chooses for each equation how it enters the graph.

In order: inline a call; fold constants; a registered rule; a custom_jvp or custom_vjp; a rewrite;
a handler; JAX's own JVP, scalarised; and last an opaque call, which is an operator edge.
A rewrite or a handler applies only to the parameters that `jaxpr.parameters` lists.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.ref import AbstractRef

from simjac._engine import limits, masks, registry
from simjac._engine.ir.nodes import Node
from simjac._engine.jaxpr import (
    batch_axes,
    differentials,
    jaxprs,
    mending,
    parameters,
    rewrites,
    shards,
    slopes,
    walk,
)
from simjac._engine.limits import TooBroad
from simjac._engine.passes.lanes import (
    expansions,
    folding,
    kernels,
    opaque,
    primitives,
    restating,
    small_algebra,
    values,
)
from simjac._engine.passes.lanes.booleans import Booleans
from simjac._engine.passes.lanes.grid import Grid
from simjac._engine.passes.lanes.prefixes import Prefixes
from simjac._engine.passes.lanes.scalariser import Scalariser
from simjac._engine.passes.lanes.values import Complex, Value

# Their own derivatives are efficient whole, and would be no sparser written out.
_OPERATORS = batch_axes.MATRIX | batch_axes.CUMULATIVE | frozenset(
    "cond conv_general_dilated custom_linear_solve dot_general fft reduce_prod scan shard_map "
    "tridiagonal_solve while".split()
)  # fmt: skip
_PLANNING_BYTES = 16  # for each element of an intermediate array
# The level of code that nothing will differentiate, not even a transformation round the plan.
VALUES_ONLY = math.inf


def _has_own_derivative(eqn: Any, rule: registry.Rule | None) -> bool:
    """Whether it may be written out as code that has its value, but another derivative."""
    name = eqn.primitive.name
    is_replaced = rule is not None and rule.differential is not None
    is_own = name in ("reduce_max", "reduce_min") or name in rewrites.FOR_VALUES_ONLY
    return (is_replaced or is_own) and jaxprs.is_inexact(eqn.outvars[0].aval)


class Interpreter:
    """Builds a graph that can be differentiated `order` times.

    Code has a level: the number of the first differentiation that can see it. The function is at
    level 1, and a rule's own code is one level deeper than the call that it differentiates.
    """

    def __init__(self, scalariser: Scalariser, order: int) -> None:
        self.s = scalariser
        self.program = scalariser.program
        self.order = order
        self._booleans, self._prefixes = Booleans(), Prefixes(scalariser)

    def run(self, function: jaxprs.Closed, args: Sequence[Value], level: float = 1) -> list[Value]:
        jaxpr = function.jaxpr
        made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
        if any(isinstance(var.aval, AbstractRef) for var in (*jaxpr.constvars, *made)):
            raise jaxprs.Unplannable("No plan goes through a Ref. Use x.at[i].set(y) instead.")

        outer = self.program.at

        def equation(eqn: Any, operands: list[Value]) -> list[Value]:
            self.program.at = (*outer, eqn)
            results = self._equation(eqn, operands, level, jaxpr)
            self.program.at = outer
            self._booleans.follow(eqn, operands, results)
            if self.s.budget.is_sparse:
                self._prefixes.follow(eqn, operands, results)
            avals = (var.aval for var in eqn.outvars)
            return [y if a.size else np.zeros(a.shape, a.dtype) for a, y in zip(avals, results)]

        return walk.propagate(function, args, equation, values.constant)

    def _inline(
        self, fun: Callable[..., Any], eqn: Any, args: Sequence[Value], level: float
    ) -> list[Value]:
        return self.run(jaxprs.trace(fun, [var.aval for var in eqn.invars]), args, level)

    def _equation(
        self, eqn: Any, args: Sequence[Value], level: float, jaxpr: Any
    ) -> Sequence[Value]:
        name = eqn.primitive.name
        size = max((var.aval.size for var in eqn.outvars), default=0)
        if not size and not eqn.effects:
            return [np.zeros(0)] * len(eqn.outvars)
        if size * _PLANNING_BYTES > self.program.memory_limit or size > limits.MAX_INDEX:
            remedy = "Use a neighbour list, or differentiate the function in pieces"
            what = f"The result of {opaque.describe(eqn)}"
            limits.check(what, size, _PLANNING_BYTES, self.program.memory_limit, remedy)
        if self.s.is_wide and len(self.s.nodes) > self.s.budget.wide_nodes:
            raise TooBroad
        if name == "simjac_twofold" and self.s.budget.keeps_hasty:
            whole, backward = mending.for_jax(eqn, jaxpr), differentials.needs_cotangents(eqn)
            fun, hasty = (jaxprs.closed(whole.params[key]).typed for key in ("careful", "hasty"))
            return opaque.call(self.s, eqn, args, fun=fun, hasty=hasty, needs_cotangents=backward)
        if (body := jaxprs.call_body(eqn)) is not None:
            return self.run(body, args, level)
        if name in shards.CASTS:
            return args
        if eqn.primitive is kernels.kernel_p:
            return kernels.splice(self.s, eqn, args, level == VALUES_ONLY)
        rule, understood = registry.rule_for(eqn.primitive), parameters.are_understood(eqn)
        if understood and rule is None and (select := self._booleans.rewrite(eqn, args)):
            return self._inline(select, eqn, args, level)
        if folding.is_foldable(eqn, args):
            return folding.fold(eqn, args)
        if window := self._prefixes.difference(eqn, args):
            return self.run(window[0], window[1:], level)
        found = [list(values.nodes_of(self.s, arg)) for arg in args]
        linear = any(node.linear for own in found for node in own)
        if linear and name == "bitcast_convert_type":
            raise jaxprs.Unplannable("A rule reads the bits of a tangent. Write it in arithmetic.")
        moving = [i for i, own in enumerate(found) if any(node.active for node in own)]
        if not any(jaxprs.is_inexact(var.aval) for var in eqn.outvars):
            moving = []
        if moving and shards.exchanges_floats(eqn):
            self.program.collective = opaque.describe(eqn)
        wanted = bool(moving) and not linear and level <= self.order
        if not (wanted or linear or level == VALUES_ONLY) and _has_own_derivative(eqn, rule):
            inlined = self._equation(eqn, args, VALUES_ONLY, jaxpr)
            return self._with_spare(eqn, args, inlined, rule is None or rule.exact(**eqn.params))
        if name == "custom_jvp_call" and (results := small_algebra.determinant(self.s, eqn, args)):
            return results
        if wanted and rule is None and (series := self._expanded(eqn, args, level)):
            return series
        if name == "custom_jvp_call" and (plain := rewrites.softmax(eqn)):
            return self._inline(plain, eqn, args, level)
        if rule is not None or name in jaxprs.CUSTOM_CALLS:
            results = self._ruled(eqn, args, level, rule, moving if wanted else [], linear)
            if results is not None:
                return results
        if (rewritten := restating.rewrite(self.s, eqn, args, moving, jaxpr)) is not None:
            if wanted and name in rewrites.FOR_VALUES_ONLY:
                linearized = differentials.linearized(eqn, moving, None)
                return self._carried(linearized, eqn, args, moving, level)
            return self._inline(rewritten, eqn, args, level)
        if understood and name in small_algebra.HANDLERS:
            inline = lambda fun: self._inline(fun, eqn, args, level)
            if results := small_algebra.HANDLERS[name](self.s, eqn, args, inline):
                return results
        # Ties share the derivative equally, which no chain of binary operations does.
        if wanted and understood and name in ("reduce_max", "reduce_min"):
            linearized = differentials.linearized(eqn, moving, None)
            return self._carried(linearized, eqn, args, moving, level)
        if understood and (results := self._scalarised(eqn, args)) is not None:
            return results
        if moving and (wanted or linear and name in _OPERATORS):
            self.program.fallbacks[name, jaxprs.source_line(eqn)] = None
        if wanted and name in _OPERATORS:
            eqn = differentials.with_registered_rules(eqn, self.program.rules)
            fun = jaxprs.as_function(mending.for_jax(masks.explicit(eqn), jaxpr))
            backward = differentials.needs_cotangents(eqn)
            return opaque.call(self.s, eqn, args, fun=fun, needs_cotangents=backward)
        if wanted:
            try:
                mended = slopes.mended(mending.with_true_bounds(eqn))
                linearized = differentials.linearized(mended, moving, None)
            except differentials.NoRule:
                # It may yet have one direction, or lie where no derivative is asked for.
                return opaque.call(self.s, eqn, args)
            return self._carried(linearized, eqn, args, moving, level)
        return opaque.call(self.s, eqn, args)

    def _expanded(self, eqn: Any, args: Sequence[Value], level: float) -> list[Value] | None:
        series = expansions.of(self.s, eqn, args, int(self.order - level) + 1)
        return series and self.run(*series, level)

    def _ruled(
        self,
        eqn: Any,
        args: Sequence[Value],
        level: float,
        rule: registry.Rule | None,
        moving: Sequence[int],
        linear: bool,
    ) -> Sequence[Value] | None:
        """An equation with a user's rule, which applies to the `moving` operands."""
        body: Callable[..., Any] | None
        if rule is None:
            body, exact = jaxprs.closed(eqn.params["call_jaxpr"]), False
        else:
            avals = [var.aval for var in eqn.invars]
            body = rule.expand(*avals, **eqn.params) if rule.expand else None
            exact = rule.exact(**eqn.params)
            if (moving or linear) and (name := rule.shown(eqn.params)):
                self.program.rules[name] = None
            if rule.batch_ndim is not None and (body is None or level != VALUES_ONLY):
                flags = dict(needs_cotangents=rule.needs_cotangents, fusable=body is not None)
                return opaque.call(self.s, eqn, args, **flags)  # type: ignore[arg-type]
            if rule.transparent and body is not None:
                return self._inline(body, eqn, args, level)
        if moving:
            self.program.exact &= exact
            try:
                linearized = differentials.linearized(
                    eqn, moving, rule.differential if rule else None
                )
            except differentials.NoRule as error:
                if rule is not None:
                    raise error.__cause__ or error from None
                # A backward pass that is not linear, or calls out, can only be run as written.
                self.program.fallbacks[eqn.primitive.name, jaxprs.source_line(eqn)] = None
                backward = eqn.primitive.name == "custom_vjp_call"
                return opaque.call(self.s, eqn, args, needs_cotangents=backward)
            return self._carried(linearized, eqn, args, moving, level)
        if body is None:
            return None
        if (exact and not (rule and rule.frozen)) or linear or level == VALUES_ONLY:
            return self._inline(body, eqn, args, max(level, self.order + 1))
        return self._with_spare(eqn, args, self._inline(body, eqn, args, VALUES_ONLY), exact)

    def _with_spare(
        self, eqn: Any, args: Sequence[Value], inlined: Sequence[Value], exact: bool
    ) -> Sequence[Value]:
        """The same values, with the whole equation kept for a further derivative to see.

        Unless its rule is `exact`, even a constant may have a derivative.
        """
        if eqn.effects:
            return inlined
        nodes = self.s.nodes
        pair = lambda a, b: a if exact and a.is_static else nodes.raw("ruled", (a, b), a.dtype)
        spare = opaque.call(self.s, eqn, args, is_spare=True)
        return [
            values.map_parts(self.s, pair, mine, kept)
            if jaxprs.is_inexact(var.aval)
            and var.aval.size
            and not (exact and values.is_constant(mine))
            else mine
            for var, mine, kept in zip(eqn.outvars, inlined, spare)
        ]

    def _carried(
        self,
        linearized: jaxprs.Closed,
        eqn: Any,
        args: Sequence[Value],
        moving: Sequence[int],
        level: float,
    ) -> list[Value]:
        """The results, each tied to its differential."""

        def mark(op: str) -> Callable[..., Node]:
            return lambda *operands: self.s.nodes.raw(op, operands, operands[0].dtype, level)

        tangents = [values.map_parts(self.s, mark("tangent"), args[i]) for i in moving]
        both = self.run(linearized, [*args, *tangents], level + 1)
        results, changes = both[: len(eqn.outvars)], iter(both[len(eqn.outvars) :])
        for i, var in enumerate(eqn.outvars):
            if jaxprs.is_inexact(var.aval):
                change = next(changes)
                if var.aval.size:
                    results[i] = values.map_parts(self.s, mark("carry"), results[i], change)
        return results

    def _scalarised(self, eqn: Any, args: Sequence[Value]) -> Sequence[Value] | None:
        name = eqn.primitive.name
        data = [var.aval for var in (*eqn.invars, *eqn.outvars)]
        if name in primitives.INDEXED:
            data = [eqn.outvars[0].aval]
        if any(values.lane_dtype(aval.dtype) is None for aval in data):
            return None
        if not any(map(values.is_complex, data)):
            handler = primitives.HANDLERS.get(name)
            return None if handler is None else handler(self.s, eqn, args)
        if name in primitives.REAL_LINEAR:
            if len({values.is_complex(var.aval) for var in eqn.outvars}) > 1:
                return None
            split = [
                values.parts(self.s, arg) if values.is_complex(var.aval) else [arg, arg]
                for arg, var in zip(args, eqn.invars)
            ]
            # A handler takes the real part of a gather's fill value.
            fill = eqn.params.get("fill_value")
            turned = (
                eqn
                if fill is None
                else eqn.replace(params={**eqn.params, "fill_value": np.imag(fill)})
            )
            real, imag = (
                primitives.HANDLERS[name](self.s, *pair) for pair in zip((eqn, turned), zip(*split))
            )
            if real is None or imag is None:
                return None
            return [Complex(*pair) for pair in zip(real, imag)]
        return self._complex_parts(eqn, args)

    def _complex_parts(self, eqn: Any, args: Sequence[Value]) -> list[Value] | None:
        """The primitives that take complex numbers apart, or put them together."""
        name, out = eqn.primitive.name, eqn.outvars[0].aval
        if name not in ("real", "imag", "complex", "convert_element_type"):
            return None
        grids: list[Grid] = [grid for arg in args for grid in values.parts(self.s, arg)]
        if name in ("real", "imag"):
            return [grids[name == "imag"]]
        if not jnp.issubdtype(out.dtype, jnp.inexact):
            return None
        dtype = values.lane_dtype(out.dtype)
        assert dtype is not None
        zero = self.s.of_constant(np.broadcast_to(dtype.type(0), out.shape))
        same = lambda node, _: self.s.nodes.convert(node, dtype)
        converted = [self.s.elementwise(same, [grid, zero]) for grid in grids]
        return [Complex(*[*converted, zero][:2]) if values.is_complex(out) else converted[0]]
