"""Quaternions `(..., 4)` ordered (w, x, y, z): Hamilton product, active rotation, body to space."""

from simjac.quaternion._algebra import apply, conjugate, multiply, normalize
from simjac.quaternion._rotations import exp, from_matrix, log, slerp, to_matrix

__all__ = [
    "apply",
    "conjugate",
    "exp",
    "from_matrix",
    "log",
    "multiply",
    "normalize",
    "slerp",
    "to_matrix",
]
