"""A few eigenpairs of a large Hermitian matrix, checked and differentiable.

On the host, in NumPy: pencil, factor, transforms, search, massless, strategy and response.
In JAX: matrices, primitives, series and api. The module `host` joins the two.
"""

from simjac.linalg._eigsh.api import eigsh

__all__ = ["eigsh"]
