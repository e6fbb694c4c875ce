"""How far eigenvalues must move for a program to notice, where that is further than their size.

exp(w) and 1 + w forget the digits of a tiny w, so a gap of 1e-12 between two eigenvalues of 1e-12
is small for them, though not for log(w). Following the powers of w through the code finds that.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from simjac._engine.extend import jaxprs

# Whatever only moves its first tagged operand about, or keeps its size.
_KEPT = frozenset(
    "abs broadcast_in_dim clamp complex concatenate conj convert_element_type copy "
    "dynamic_slice gather imag max min neg pad real reshape rev select_n slice sort split squeeze "
    "stack transpose unstack".split()
)
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0, "cbrt": 1 / 3}
_CURVED = frozenset(
    "acos cos cosh erf erfc exp exp2 expm1 log1p logistic scan sin sinh tanh while".split()
)
_LEAST_POWER = 0.5


class Power(NamedTuple):
    """A value that is about exp(`log_size`) w ** `degree`. It adds what it finds to `reaches`."""

    reaches: list[Array]
    log_size: Any = 0.0
    degree: float = 1.0
    is_matrix: bool = False  # made from the matrix itself, as v^H a v is, and not from w

    def meets(self, other: Any) -> None:
        if self.degree >= _LEAST_POWER:
            reach = jnp.exp((other - self.log_size) / self.degree)
            self.reaches.append(jnp.where(jnp.isfinite(reach), reach, 0))

    def raised(self, exponent: float) -> "Power":
        return self._replace(log_size=self.log_size * exponent, degree=self.degree * exponent)


def log_size(x: Any) -> Array:
    return jnp.log(jnp.max(lax.stop_gradient(jnp.abs(x)), initial=0).astype(float))


def follow(eqn: Any, powers: Sequence[Power | None], values: Sequence[Any]) -> Power | None:
    """What the results of the equation are, given what its operands are, and their values."""
    name, first = eqn.primitive.name, next(filter(None, powers))
    if name in _KEPT or first.is_matrix and name in ("dot_general", "reduce_sum"):
        return first
    if name in _POWERS or name == "integer_pow":
        return first.raised(_POWERS.get(name) or eqn.params["y"])
    if name == "pow" and powers[0]:
        return first.raised(float(np.real(np.asarray(getattr(eqn.invars[1], "val", 1)))))
    names = {own.primitive.name for own in jaxprs.nested_equations(eqn)}
    if names & _CURVED or name == "pow":
        first.meets(0.0)
    elif name == "cond" or name in jaxprs.CUSTOM_CALLS:
        return first
    elif name in ("add", "sub"):
        for power, value in zip(powers, values):
            if power is None and not first.is_matrix:
                first.meets(log_size(value))
        return first
    elif name in ("mul", "div"):
        left, right = (p or Power([], log_size(x), 0) for p, x in zip(powers, values))
        right = right.raised(1 if name == "mul" else -1)
        return first._replace(
            log_size=left.log_size + right.log_size, degree=left.degree + right.degree
        )
    return None
