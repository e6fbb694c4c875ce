"""The engine's door for domain modules: all that they may import of it."""

from simjac._engine import cache, devices
from simjac._engine.api import grad, hessian, jacobian, value_and_grad
from simjac._engine.backends.llvm.host import load as load_llvm
from simjac._engine.elemental import elemental
from simjac._engine.entry import Job
from simjac._engine.jaxpr import differentials, jaxprs, shards, triangles, walk
from simjac._engine.jaxpr.batch_axes import mixed_axes
from simjac._engine.jaxpr.fingerprint import fingerprint
from simjac._engine.limits import TooLargeError
from simjac._engine.registry import Restater, Rule, defoperator, defrestater, register

__all__ = [
    "Job",
    "Restater",
    "Rule",
    "TooLargeError",
    "cache",
    "defoperator",
    "defrestater",
    "devices",
    "differentials",
    "elemental",
    "fingerprint",
    "grad",
    "hessian",
    "jacobian",
    "jaxprs",
    "load_llvm",
    "mixed_axes",
    "register",
    "shards",
    "triangles",
    "value_and_grad",
    "walk",
]
