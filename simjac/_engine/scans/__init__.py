"""Runs the scans in a plan's JAX code as native recurrences.

XLA spends longer on starting the operations of a small step than on their arithmetic. Here the
step's values are planned as any function's are, and one call runs its kernels for all the steps.
This comes last, when JAX has applied every rule, so it changes no derivative.

search    find the scans, and the indices that they read
step      plan the body of one, and compile it
scalars   write a small one out, so that it needs no buffers
costs     whether that is quicker than XLA's loop
"""

from simjac._engine.scans.search import Scans

__all__ = ["Scans"]
