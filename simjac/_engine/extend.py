"""The engine's door for domain modules: all that they may import of it."""

from simjac._engine.api import grad, hessian, jacobian, value_and_grad
from simjac._engine.elemental import defelemental, elemental
from simjac._engine.registry import defoperator

__all__ = [
    "defelemental",
    "defoperator",
    "elemental",
    "grad",
    "hessian",
    "jacobian",
    "value_and_grad",
]
