"""Sparse matrices under JAX's transformations: conversion, look-up, cotangents and operators."""

from simjac.sparse._entries import from_scipy, to_scipy
from simjac.sparse._lookup import contains, lookup, row
from simjac.sparse._operator import Operator
from simjac.sparse._restrict import restrict

__all__ = ["Operator", "contains", "from_scipy", "lookup", "restrict", "row", "to_scipy"]
