"""Checks derivatives against finite differences, and says why they differ."""

from simjac._check_grads.check import check_grads

__all__ = ["check_grads"]
