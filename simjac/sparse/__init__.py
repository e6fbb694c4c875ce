"""Sparse matrices under JAX's transformations: solves, conversion, look-up and operators."""

from simjac.sparse._entries import from_scipy, to_scipy
from simjac.sparse._lookup import contains, lookup, row
from simjac.sparse._memory import clear_caches
from simjac.sparse._operator import Operator
from simjac.sparse._restrict import restrict
from simjac.sparse._solve import lineax_solver, logdet, selected_inverse, solve

__all__ = [
    "Operator",
    "clear_caches",
    "contains",
    "from_scipy",
    "lineax_solver",
    "logdet",
    "lookup",
    "restrict",
    "row",
    "selected_inverse",
    "solve",
    "to_scipy",
]
