"""Structure files through ASE, and rigid bodies fitted to their atoms."""

from simjac.io._molecules import find_molecules, fit_bodies
from simjac.io._read import read
from simjac.io._write import write, write_modes

__all__ = ["find_molecules", "fit_bodies", "read", "write", "write_modes"]
