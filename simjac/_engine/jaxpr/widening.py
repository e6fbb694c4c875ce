"""Restates float32 code with the range of float64, for loops whose derivatives would underflow.

What leads to a comparison is still rounded to float32's digits, so that a loop which adds up its
time takes as many steps as before.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from simjac._common.primitives import define
from simjac._engine.jaxpr import batch_axes, jaxprs, walk

Code = Callable[..., list[Any]]

_WIDER = {np.dtype(np.float32): np.dtype(np.float64), np.dtype(np.complex64): np.dtype(complex)}
_BITS = np.finfo(np.float64).nexp, np.finfo(np.float32).nmant
# JAX's primitives that take any float type. The first kind never rounds.
_EXACT = frozenset(
    "broadcast_in_dim complex concatenate cond conj copy custom_linear_solve dynamic_slice "
    "dynamic_update_slice gather imag max min name neg optimization_barrier pad pvary real "
    "reduce_max reduce_min reshape rev scan scatter select_n shard_map slice split squeeze stack "
    "stop_gradient tile transpose unstack while".split()
)
_ROUNDING = (batch_axes.ELEMENTWISE | batch_axes.CUMULATIVE) - {"nextafter", "reduce_precision"}
_ROUNDING |= frozenset(
    "conv_general_dilated dot_general fft psum psum_invariant reduce_prod reduce_sum "
    "reduce_window_sum scatter-add scatter-mul scatter-sub triangular_solve".split()
)
_JUMPS = frozenset({"ceil", "floor", "rem", "round", "sign"})


def _is_narrow(atom: Any) -> bool:
    return isinstance(atom.aval, jax.core.ShapedArray) and atom.aval.dtype in _WIDER


def _wider(aval: Any) -> Any:
    return aval.update(dtype=_WIDER[aval.dtype], weak_type=False)


@functools.cache
def _template(fun: Callable[..., Any], dtype: Any, *options: Any) -> Any:
    """The one equation of `fun`, whose parameters differ between versions of JAX."""
    return jax.make_jaxpr(lambda x: fun(x, *options))(np.zeros(2, dtype)).eqns[0]


def _beside(eqn: Any, template: Any, source: Any, target: Any) -> Any:
    """The template, with the settings of `eqn`."""
    return template.replace(invars=[source], outvars=[target], ctx=eqn.ctx)


def _converted(eqn: Any, source: Any, target: Any) -> Any:
    template = _template(lax.convert_element_type, bool, target.aval.dtype)
    return _beside(eqn or template, template, source, target)


def _is_exact(eqn: Any) -> bool:
    is_call = eqn.primitive.name in jaxprs.CUSTOM_CALLS or jaxprs.call_body(eqn) is not None
    return is_call or eqn.primitive.name in _EXACT


def _can_widen(eqn: Any) -> bool:
    """A comparison, a kernel or a callback keeps its types, as does a change of precision."""
    if _is_exact(eqn):
        return True
    floats = [var for var in (*eqn.invars, *eqn.outvars) if jaxprs.is_inexact(var.aval)]
    is_plain = all(map(_is_narrow, floats)) and all(map(_is_narrow, eqn.outvars))
    precision = eqn.params.get("precision")
    is_usual = all(isinstance(own, lax.Precision) for own in jax.tree.leaves(precision))
    return is_plain and is_usual and eqn.primitive.name in _ROUNDING


def _decides(eqn: Any) -> bool:
    jumps = eqn.primitive.name in _JUMPS or not all(jaxprs.is_inexact(v.aval) for v in eqn.outvars)
    return jumps and not jaxprs.holds_code(eqn) and any(map(_is_narrow, eqn.invars))


def _rounded(jaxpr: Any) -> list[bool]:
    """Whether each equation decides something, or leads to one that does."""
    read, found = set[Any](), []
    for eqn in reversed(jaxpr.eqns):
        leads = not read.isdisjoint(eqn.outvars)
        found.append(leads or any(map(_decides, jaxprs.nested_equations(eqn))))
        if found[-1]:
            read.update(filter(_is_narrow, walk.variables(eqn.invars)))
    return found[::-1]


class _Widener:
    def __init__(self) -> None:
        self.code = functools.cache(self._code)

    def _parameter(self, rounds: bool, value: Any) -> Any:
        if isinstance(value, core.Jaxpr):
            return self.code(value, rounds)
        if isinstance(value, core.ClosedJaxpr):
            return value.replace(jaxpr=self.code(value.jaxpr, rounds))
        if isinstance(value, tuple) and any(core.jaxprs_in_params({"": value})):
            return getattr(value, "_make", tuple)(self._parameter(rounds, own) for own in value)
        return _WIDER.get(value, value) if isinstance(value, np.dtype) else value

    def _code(self, jaxpr: Any, rounds_all: bool = False) -> Any:
        """Its operands and results are wide. Its constants keep their types."""
        twin = functools.cache(lambda var: core.Var(_wider(var.aval)))

        def wide(atom: Any) -> Any:
            if not _is_narrow(atom):
                return atom
            narrow = atom.aval.dtype
            if not isinstance(atom, core.Literal):
                return twin(atom)
            return core.Literal(
                np.asarray(atom.val, narrow).astype(_WIDER[narrow]), _wider(atom.aval)
            )

        first = next(iter(jaxpr.eqns), None)
        eqns = [_converted(first, var, wide(var)) for var in filter(_is_narrow, jaxpr.constvars)]
        for eqn, rounds in zip(
            jaxpr.eqns, itertools.repeat(True) if rounds_all else _rounded(jaxpr)
        ):
            eqns += self._widened(eqn, wide, rounds) if _can_widen(eqn) else self._kept(eqn, wide)
        invars, outvars = (list(map(wide, own)) for own in (jaxpr.invars, jaxpr.outvars))
        return jaxpr.replace(invars=invars, outvars=outvars, eqns=eqns)

    def _widened(self, eqn: Any, wide: Callable[[Any], Any], rounds: bool) -> list[Any]:
        params = {name: self._parameter(rounds, value) for name, value in eqn.params.items()}
        invars, outvars = list(map(wide, eqn.invars)), list(map(wide, eqn.outvars))
        eqn = eqn.replace(invars=invars, outvars=outvars, params=params)
        if not rounds or _is_exact(eqn) or outvars[0].aval.dtype != np.float64:
            return [eqn]
        exact, rounding = core.Var(outvars[0].aval), _template(lax.reduce_precision, float, *_BITS)
        return [eqn.replace(outvars=[exact]), _beside(eqn, rounding, exact, outvars[0])]

    def _kept(self, eqn: Any, wide: Callable[[Any], Any]) -> list[Any]:
        is_made = lambda atom: _is_narrow(atom) and not isinstance(atom, core.Literal)
        invars = [core.Var(atom.aval) if is_made(atom) else atom for atom in eqn.invars]
        before = [_converted(eqn, wide(a), b) for a, b in zip(eqn.invars, invars) if is_made(a)]
        after = [_converted(eqn, var, wide(var)) for var in filter(_is_narrow, eqn.outvars)]
        return [*before, eqn.replace(invars=invars), *after]


def _wide(traced: jaxprs.Closed, *args: Any) -> list[Any]:
    narrow, wide = traced.jaxpr, _Widener().code(traced.jaxpr)
    cast = lambda x, old, new: lax.convert_element_type(x, new.aval.dtype) if _is_narrow(old) else x
    results = jaxprs.Closed(wide, traced.consts).typed(*map(cast, args, narrow.invars, wide.invars))
    return list(map(cast, results, narrow.outvars, narrow.outvars))


_widened_p = define(
    "simjac_widened",
    lambda *args, code, results: code(*args),
    lambda *avals, code, results: results,
    batch=None,
    needs_x64=True,
)


def run(fun: Code, finish: Callable[[Code], Code], *args: Any) -> list[Any]:
    """`finish(fun)(*args)`, with `fun` widened. Nothing may transform this any further."""
    traced = jaxprs.pruned(jaxprs.closed(jax.make_jaxpr(fun)(*args)))
    results = tuple(var.aval for var in traced.jaxpr.outvars)
    return _widened_p.bind(*args, code=finish(functools.partial(_wide, traced)), results=results)
