"""Eigenproblems and matrix functions whose derivatives are right, or say that they are not."""

from simjac._common.refusal import DegeneracyWarning
from simjac.linalg import _limit  # noqa: F401
from simjac.linalg._eigh import eigh, eigvalsh
from simjac.linalg._eigsh import eigsh
from simjac.linalg._functions import matrix_function, projector, spectral_sum
from simjac.linalg._polar import polar

__all__ = [
    "DegeneracyWarning",
    "eigh",
    "eigsh",
    "eigvalsh",
    "matrix_function",
    "polar",
    "projector",
    "spectral_sum",
]
