"""The lattice modes of rigid TIP4P ice: cubic, with ordered protons and two molecules in a cell.

The bands below 400 per cm are translations, and those above are librations. The crystal is polar,
so some of them jump at Γ.

    python ice.py [--copies N] [--mesh N] [--output FOLDER]
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import simjac as sj
from simjac.energies import TIP4P_MASSES, TIP4P_POINTS, TIP4P_WAVENUMBER, tip4p

jax.config.update("jax_enable_x64", True)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--copies", type=int, default=4, help="of the cell along each axis")
parser.add_argument("--mesh", type=int, default=20)
parser.add_argument("--output", type=Path, default=Path("output"))
options = parser.parse_args()

CUTOFF = 8.0  # Å, between oxygens, for the Lennard-Jones term
LISTED = CUTOFF + 0.2  # between centres of mass


def energy(body, cell, *, neighbor):
    return tip4p(body, cell=cell, neighbor=neighbor, cutoff=CUTOFF)


# The oxygens lie as in diamond, and each points its hydrogens at two of its four neighbours.
oxygens, cell = 6.3 / 4 * np.array([[0.0, 0, 0], [1, 1, 1]]), 6.3 / 2 * (1 - np.eye(3))
bonds = np.array([[[0, 0, 0], [1, 1, 1], [-1, -1, 1]], [[0, 0, 0], [1, -1, 1], [-1, 1, 1]]])
start = sj.rigid.fit(TIP4P_POINTS[:3], oxygens[:, None] + 0.9572 / np.sqrt(3) * bonds)

body, cell = sj.crystal.relax(energy, start, cell, cutoff=LISTED)
print(f"Density {1.660539 * 2 * TIP4P_MASSES.sum() / abs(np.linalg.det(cell)):.3f} g/cm³")
sites = dict(masses=TIP4P_MASSES, points=TIP4P_POINTS)
ice = sj.crystal.phonons(energy, body, cell, supercell=options.copies, cutoff=LISTED, **sites)
at_gamma, beside = TIP4P_WAVENUMBER * np.asarray(ice.frequencies([[0, 0, 0], [0, 1e-4, 1e-4]]))
print("At Γ, per cm:    ", *(f"{w:.1f}" for w in at_gamma[3:]))
print("Beside Γ along x:", *(f"{w:.1f}" for w in beside[3:]))

left, right = Figure((9.6, 3.6), layout="constrained").subplots(1, 2, width_ratios=(3, 2))
style = dict(unit=TIP4P_WAVENUMBER, label="wavenumber, cm⁻¹")
sj.plot.bands(ice, ax=left, **style)
sj.plot.density_of_states(ice, options.mesh, ax=right, path=options.output / "ice.png", **style)
