"""The engine's door for domain modules: all that they may import of it."""

from simjac._engine.api import grad, hessian, value_and_grad
from simjac._engine.elemental import elemental
from simjac._engine.registry import defoperator
from simjac._engine.trace.fingerprint import fingerprint

__all__ = ["defoperator", "elemental", "fingerprint", "grad", "hessian", "value_and_grad"]
