"""Mends smooth functions that JAX builds from pieces, whose derivatives are wrong where those meet.

JAX's Hessian of `hypot(x, y)` is zero at x = y, and so is that of |z|² at z = 0. Each rule here
finds one such form in a trace, and gives other code with the same values.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any
from weakref import WeakSet

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from simjac._engine.jaxpr import jaxprs, shards, special, triangles
from simjac._engine.jaxpr.forms import (
    MOVES,
    Makers,
    Operands,
    Path,
    along,
    body,
    given_to,
    is_call,
    name_of,
    restated,
)
from simjac._engine.jaxpr.rewrites import horner

_whole: WeakSet[Any] = WeakSet()  # jaxprs with nothing to mend


def _parts(modulus: Any, operands: Sequence[Any]) -> Sequence[Any]:
    if len(operands) == 1:
        return operands[0].real, operands[0].imag
    return given_to("max", modulus, operands, "hypot")


@jax.custom_jvp
def _zero_times(zero: Any, x: Any) -> Any:
    """A zero that does not move is a mask, and hides the slope of x."""
    return zero * x


@functools.partial(_zero_times.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> Any:
    (zero, x), y = primals, _zero_times(*primals)
    is_still = [isinstance(own, jax.custom_derivatives.SymbolicZero) for own in tangents]
    if is_still[0]:
        return y, jnp.zeros_like(y)
    return y, tangents[0] * x + (0 if is_still[1] else zero * tangents[1])


def _untied(eqn: Any) -> Any:
    """Of a `min` and a `max` that sort two operands, so that each takes one and not their mean."""

    def one(of: Operands) -> Any:
        a, b = of(eqn)
        own = b if eqn.primitive.name == "max" else a
        return jnp.where((a == b) & (a != 0), own, *jaxprs.bind(eqn, a, b))

    return restated(eqn, [], one) if eqn.primitive.name in ("min", "max") else eqn


class _Seams:
    """Each rule takes an equation, and gives its replacement or None."""

    def __init__(self) -> None:
        self._makers = Makers()

    def _modulus(self, var: Any) -> tuple[Any, Path]:
        """A complex `abs`, or a `hypot`, of which `var` is a multiple."""
        for eqn, path in self._makers.paths(var, ("mul", "div")):
            if name_of(eqn) == "abs" and eqn.invars[0].aval.dtype.kind == "c":
                return eqn, path
            if is_call(eqn, "hypot", 2, 1):
                return eqn, path
        return None, []

    def even_power(self, eqn: Any) -> Any:
        base, *others = eqn.invars
        if eqn.primitive.name == "pow":
            power = self._makers.number(others[0])
        elif eqn.primitive.name == "mul":
            makers = [self._makers.of(var) for var in eqn.invars]
            moduli = [own.invars[0] for own in makers if own and name_of(own) == "abs"]
            power = 2 if base is others[0] or len(moduli) == 2 and moduli[0] is moduli[1] else 1
        else:
            power = eqn.params.get("y", 2)
        if not (0 < power < 64 and power % 2 == 0):
            return None
        source, path = self._modulus(base)
        if source is None or base.aval.dtype != eqn.outvars[0].aval.dtype:
            return None

        products = [(own, at) for own, at in path if name_of(own) == "mul"]
        factors = {id(own): self._mask(own.invars[1 - at]) for own, at in products}

        def by_parts(of: Operands) -> Any:
            zero = jnp.zeros_like(of(path[0][0])[path[0][1]] if path else of(eqn)[0])
            parts = [zero + part for part in _parts(source, of(source))]
            for step in path:
                if mask := factors.get(id(step[0])):
                    factor = along(mask, of, of(mask[0][0])[0])
                    parts = [lax.mul(part, factor) for part in parts]
                else:
                    parts = [along([step], of, part) for part in parts]
            return (parts[0] * parts[0] + parts[1] * parts[1]) ** (int(power) // 2)

        read = [own for way in (path, *factors.values()) for own, _ in way]
        return restated(eqn, [source, *read], by_parts)

    def _mask(self, var: Any) -> Path:
        """The way from a boolean, if any. Only code that converts it is known to select by it."""
        eqn, path = self._makers.source(var, "convert_element_type")
        return [(eqn, 0), *path] if eqn and eqn.invars[0].aval.dtype == bool else []

    def bessel(self, eqn: Any) -> Any:
        """exp|x| times a scaled Bessel function, whose kinks at zero do not cancel."""
        growth, scaled = (self._makers.of(var) for var in eqn.invars)
        if not (growth and scaled and name_of(scaled) in ("bessel_i0e", "bessel_i1e")):
            return None
        size = self._makers.of(growth.invars[0]) if name_of(growth) == "exp" else None
        if not (size and name_of(size) == "abs" and size.invars[0] is scaled.invars[0]):
            return None
        order = int(name_of(scaled) == "bessel_i1e")
        smooth = lambda of: special.bessel(order, of(size)[0], lax.mul(*of(eqn)))
        return restated(eqn, [size], smooth)

    def zero_weight(self, eqn: Any) -> Any:
        """In `logsumexp`, b exp(a) leaves `a` out where b is zero, and so has no slope by b."""
        test, path = self._makers.source(eqn.invars[0], "ne", "exp", "sub", "_where")
        names = [name_of(own) for own, _ in path if name_of(own) not in MOVES]
        if names != ["_where", "sub", "exp"] or not self._is_zero_test(test, eqn.invars[1]):
            return None
        hidden = next(own for own, _ in path if name_of(own) == "_where").invars[-1]
        if self._makers.number(hidden) != -np.inf:
            return None

        def term(of: Operands) -> Any:
            found, weight = of(eqn)
            whole = along(path, of, jaxprs.bind(test, *of(test))[0] | True)
            is_lost = (weight == 0) & (whole > 0) & jnp.isfinite(whole)
            return jnp.where(is_lost, _zero_times(weight, whole), lax.mul(found, weight))

        return restated(eqn, [test, *(own for own, _ in path)], term)

    def _is_zero_test(self, test: Any, var: Any) -> bool:
        tested, zero = test.invars
        moved = (own.invars[0] for own, _ in self._makers.paths(var, ()) if name_of(own) in MOVES)
        is_same = any(own is tested for own in (var, *moved))
        return is_same and self._makers.number(zero) == 0

    def box_cox(self, eqn: Any) -> Any:
        """expm1(λ y) / λ, which is replaced by y at λ = 0."""
        if len(eqn.invars) != 3 or eqn.invars[2].aval.shape != eqn.outvars[0].aval.shape:
            return None
        test, path = self._makers.source(eqn.invars[2], "eq", "div", "expm1", "mul", "_where")
        steps = [(own, at) for own, at in path if name_of(own) not in MOVES]
        if [name_of(own) for own, _ in steps] != ["_where", "mul", "expm1", "div"]:
            return None
        (guard, _), (product, side), *_ = steps
        if eqn.invars[0] is not test.outvars[0] or not self._is_zero_test(test, guard.invars[-1]):
            return None
        if product.outvars[0].aval.shape != eqn.outvars[0].aval.shape:
            return None

        def smooth(of: Operands) -> Any:
            before = path[: path.index((product, side))]
            power = along(before, of, jaxprs.bind(test, *of(test))[0] & False)
            y, (usual,) = of(product)[1 - side], jaxprs.bind(eqn, *of(eqn))
            near = y * horner(power * y, [1 / math.factorial(k) for k in range(1, 7)])
            return jnp.where((power == 0) & (usual == y) & jnp.isfinite(y), near, usual)

        return restated(eqn, [test, *(own for own, _ in path)], smooth)

    def _replacement(self, eqn: Any) -> Any:
        name, avals = name_of(eqn), [var.aval for var in (*eqn.invars, *eqn.outvars)]
        usual = lambda of: jaxprs.bind(eqn, *of(eqn))[0]
        if name in ("integer_pow", "pow", "square"):
            return self.even_power(eqn)
        if name == "mul":
            return self.even_power(eqn) or self.bessel(eqn) or self.zero_weight(eqn)
        if name == "_where":
            return self.box_cox(eqn)
        if is_call(eqn, "hypot", 2, 1):
            return jaxprs.map_inner(eqn, _untied)
        if is_call(eqn, "i0", 1, 1) and jaxprs.is_inexact(avals[0]):
            return restated(eqn, [], lambda of: special.bessel(0, of(eqn)[-1], usual(of)))
        if name == "ldexp" and [aval.dtype.kind for aval in avals] == ["f", "i", "f"]:
            return restated(eqn, [], functools.partial(special.ldexp, eqn))
        if is_call(eqn, "fresnel", 1, 2) and avals[-1].dtype.kind == "f":
            return restated(eqn, [], functools.partial(special.fresnel, eqn))
        uppers = {"hyp1f1": 1, "hyp2f1": 2}.get(name.lstrip("_"))
        if uppers and is_call(eqn, name, uppers + 2, 1):
            return restated(eqn, [], functools.partial(special.hypergeometric, uppers, eqn))
        if name == "_piecewise" and special.is_spence(eqn):
            return restated(eqn, [], functools.partial(special.spence, eqn))
        if name == "eq" and special.is_certain_binomial(eqn, self._makers.of(eqn.invars[0])):
            return restated(eqn, [], lambda of: usual(of) & False)
        if is_call(eqn, "_solve", 2, 1):
            return triangles.definite_solve(eqn)
        return None

    def equation(self, paired: Collection[int], eqn: Any) -> Any:
        new = _untied(eqn) if id(eqn) in paired else self._replacement(eqn)
        self._makers.add(eqn)
        inner = [own for own in jaxprs_in_params(eqn.params) if own not in _whole]
        if new is not None or not inner:
            return new or eqn
        change = functools.partial(_Seams().equation, set().union(*map(_paired, inner)))
        new = shards.with_axes_of(eqn, lambda: jaxprs.map_inner(eqn, change))
        if new is eqn:
            _whole.update(inner)
        elif name_of(eqn) == "_logsumexp_impl" and jaxprs.is_inexact(eqn.outvars[0].aval):
            return restated(eqn, [], functools.partial(_by_its_code, eqn, body(new)))
        return new


def _by_its_code(eqn: Any, code: jaxprs.Closed, of: Operands) -> Any:
    """The rule that jax 0.12 gives `logsumexp` has the same seam, but is better at infinity."""
    usual = jaxprs.bind(eqn, *of(eqn))
    return [jnp.where(jnp.isfinite(usual[0]), code.typed(*of(eqn))[0], usual[0]), *usual[1:]]


def _paired(jaxpr: Any) -> set[int]:
    """The `min` and `max` by which `betaln` sorts its operands."""
    named = lambda name: (eqn for eqn in jaxpr.eqns if eqn.primitive.name == name)
    read = {id(eqn.invars[0]) for eqn in named("lgamma")}
    low, high = ({id(e.outvars[0]): id(e) for e in named(name)} for name in ("min", "max"))
    sums = (map(id, eqn.invars) for eqn in named("add"))
    pairs = [(low[a], high[b]) for a, b in sums if a in low and b in high and {a, b} <= read]
    return {eqn for pair in pairs for eqn in pair}


def mended(function: jaxprs.Closed) -> jaxprs.Closed:
    change = functools.partial(_Seams().equation, _paired(function.jaxpr))
    found = jaxprs.map_equations(function.jaxpr, change)
    return function if found is function.jaxpr else jaxprs.Closed(found, function.consts)
