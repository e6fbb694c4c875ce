"""Finds arithmetic on Python's numbers that would leave JAX's narrower range once it is traced."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from simjac._engine.trace import jaxprs

_PRODUCTS = frozenset({"mul", "div", "pow", "integer_pow", "square", "shift_left"})
_MAX_FACTOR = 2**16  # by which constants may scale a number, up or down


def is_extreme(leaf: Any) -> bool:
    """Whether it is a Python float whose cube float32 cannot hold, as many are in SI units."""
    is_far = isinstance(leaf, float) and (0 < abs(leaf) < 1e-12 or abs(leaf) > 1e12)
    return is_far and jax.typeof(leaf).dtype == np.float32


def _factor(eqn: Any, kind: Any) -> float:
    """How far the equation may move the size of a number."""
    name = eqn.primitive.name
    if name not in _PRODUCTS or not jnp.issubdtype(eqn.outvars[0].aval.dtype, kind):
        return 1
    if name == "div" and kind is jnp.integer:
        return 1
    by = {"mul": eqn.invars, "div": eqn.invars[1:]}.get(name, ())
    sizes = [abs(float(var.val)) or 1 for var in by if isinstance(var, Literal)]
    return max(sizes[0], 1 / sizes[0]) if sizes else math.inf


def may_overflow(jaxpr: Any, numbers: Sequence[Any], kind: Any) -> bool:
    """Follows the scalars that are made from the operands `numbers` and from other scalars."""
    factors = dict.fromkeys(numbers, 1.0)
    arrays = {var for var in (*jaxpr.invars, *jaxpr.constvars) if var.aval.shape}
    for eqn in jaxpr.eqns if numbers else ():
        operands = [var for var in eqn.invars if not isinstance(var, Literal)]
        reached = [factors[var] for var in operands if var in factors]
        # In a `jit` JAX traces them too. A loop or a branch has closed over them.
        if reached and eqn.primitive.name != "jit":
            inner = (e for e in jaxprs.nested_equations(eqn) if e is not eqn and _is_number(e))
            if any(_factor(e, kind) > _MAX_FACTOR for e in inner):
                return True
        if arrays.intersection(operands) or any(getattr(v.aval, "shape", 0) for v in eqn.outvars):
            arrays.update(eqn.outvars)
        elif reached:
            factor = max(reached) * _factor(eqn, kind)
            if factor > _MAX_FACTOR:
                return True
            factors.update(dict.fromkeys(eqn.outvars, factor))
    return False


def _is_number(eqn: Any) -> bool:
    return all(getattr(var.aval, "weak_type", False) and not var.aval.shape for var in eqn.outvars)
