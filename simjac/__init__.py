"""Sparse Jacobians, Hessians and trustworthy eigen-derivatives for simulation in JAX."""

from simjac import crystal, energies, io, linalg, md, plot, quaternion, rigid, simulate, sparse
from simjac._check_grads import check_grads
from simjac._engine.api import explain, grad, hessian, jacobian, value_and_grad, value_and_jacobian
from simjac._engine.elemental import defelemental, elemental
from simjac._engine.limits import TooLargeError
from simjac._engine.plan import Plan

__version__ = "0.2.15"

__all__ = [
    "Plan",
    "TooLargeError",
    "check_grads",
    "crystal",
    "defelemental",
    "elemental",
    "energies",
    "explain",
    "grad",
    "hessian",
    "io",
    "jacobian",
    "linalg",
    "md",
    "plot",
    "quaternion",
    "rigid",
    "simulate",
    "sparse",
    "value_and_grad",
    "value_and_jacobian",
]
