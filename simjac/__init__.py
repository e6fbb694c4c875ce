"""Sparse Jacobians, Hessians and trustworthy eigen-derivatives for simulation in JAX."""

from simjac._engine.api import (
    explain,
    grad,
    hessian,
    jacobian,
    value_and_grad,
    value_and_jacobian,
)
from simjac._engine.plan import Plan
from simjac._engine.elemental import defelemental, elemental
from simjac import quaternion, rigid
from simjac._check_grads import check_grads
from simjac import linalg
from simjac import io, md, plot
from simjac import sparse
from simjac import energies, simulate
