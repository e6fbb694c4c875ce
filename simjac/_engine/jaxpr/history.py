"""Shortens what reverse mode keeps of a scan whose step computes far more than it carries.

A step of molecular dynamics has a dozen arrays over the pairs, and carries two over the atoms.
Computing those again in the backward pass is quicker than writing them to memory and reading them.
"""

from typing import Any

import jax
import jax.numpy as jnp

from simjac._engine import registry, tuning
from simjac._engine.jaxpr import batch_axes, jaxprs, products, shards

_COSTLY = batch_axes.MATRIX | frozenset(
    "conv_general_dilated custom_vjp_call ffi_call fft pure_callback scan sort while".split()
)
# Their results are kept, so the backward pass takes the same branches however it rounds.
_DECISIONS = frozenset(
    "eq ne lt le gt ge is_finite argmax argmin top_k floor ceil round sign rem "
    "convert_element_type".split()
)


def _is_costly(eqn: Any) -> bool:
    name, rule = eqn.primitive.name, registry.rule_for(eqn.primitive)
    if rule is not None and rule.batch_ndim is not None:  # an operator, such as a sparse solve
        return True
    return name in _COSTLY or name == "dot_general" and products.sizes(eqn)[2] > tuning.SHORT


def _is_decision(primitive: Any, *avals: Any, **params: Any) -> bool:
    is_cast = "new_dtype" in params and jnp.issubdtype(params["new_dtype"], jnp.inexact)
    return primitive.name in _DECISIONS and not is_cast and any(map(jaxprs.is_inexact, avals))


def _pays(eqn: Any) -> bool:
    if eqn.primitive.name != "scan" or eqn.effects or shards.types_of(eqn):
        return False
    size = lambda variables: sum(getattr(var.aval, "size", 0) for var in variables)
    inner = list(jaxprs.all_equations(jaxprs.closed(eqn.params["jaxpr"]).jaxpr))
    made, carry = sum(size(own.outvars) for own in inner), eqn.outvars[: jaxprs.scan_groups(eqn)[1]]
    is_long = made * eqn.params["length"] >= tuning.LEAST_FORGOTTEN_ENTRIES
    return (
        is_long and made >= tuning.FORGOTTEN_RATIO * size(carry) and not any(map(_is_costly, inner))
    )


def shortened(eqn: Any) -> Any:
    """The same equation, with a short history in each scan where that pays."""
    if not _pays(eqn):
        return jaxprs.map_inner(eqn, shortened) if jaxprs.has_scan(eqn) else eqn
    body = jaxprs.closed(eqn.params["jaxpr"])
    forgetful = jax.checkpoint(body.typed, prevent_cse=False, policy=_is_decision)
    traced = jax.make_jaxpr(forgetful)(*[var.aval for var in body.jaxpr.invars])
    return eqn if traced.consts else eqn.replace(params=eqn.params | {"jaxpr": traced})
