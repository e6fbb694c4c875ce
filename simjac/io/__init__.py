"""Structure files and calculators for ASE, and rigid bodies fitted to atoms."""

from simjac.io._calculator import calculator
from simjac.io._molecules import find_molecules, fit_bodies
from simjac.io._phonopy import write_force_constants
from simjac.io._read import read
from simjac.io._write import write, write_modes

__all__ = [
    "calculator",
    "find_molecules",
    "fit_bodies",
    "read",
    "write",
    "write_force_constants",
    "write_modes",
]
