"""Periodic solids of atoms and rigid bodies: stress, relaxation, elastic constants and phonons."""

from simjac._periodic import Neighbors, neighbors
from simjac.crystal._bands import Phonons
from simjac.crystal._elastic import elastic_constants, stress
from simjac.crystal._phonons import phonons
from simjac.crystal._relax import relax

__all__ = ["Neighbors", "Phonons", "elastic_constants", "neighbors", "phonons", "relax", "stress"]
