"""Minima, saddles, roots, normal modes, free energies and dynamics of atoms and rigid bodies."""

from simjac.simulate._faults import ConvergenceError
from simjac.simulate._free_energy import harmonic_free_energy
from simjac.simulate._minimize import minimize
from simjac.simulate._modes import Modes, normal_modes
from simjac.simulate._nve import Run, Trajectory, nve
from simjac.simulate._nvt import nvt
from simjac.simulate._root import root
from simjac.simulate._saddle import saddle

__all__ = [
    "ConvergenceError",
    "Modes",
    "Run",
    "Trajectory",
    "harmonic_free_energy",
    "minimize",
    "normal_modes",
    "nve",
    "nvt",
    "root",
    "saddle",
]
