"""The bands and the thermal expansion of Stillinger and Weber's silicon, in eV, Å and amu.

The expansion is a ratio of two second derivatives of the free energy, so no volume is sampled.

    python silicon.py [--copies N] [--mesh N] [--output FOLDER]
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import simjac as sj

jax.config.update("jax_enable_x64", True)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--copies", type=int, default=4, help="of the cell along each axis")
parser.add_argument("--mesh", type=int, default=16)
parser.add_argument("--output", type=Path, default=Path("output"))
options = parser.parse_args()

EPSILON, SIGMA, CUTOFF, MASS = 2.1683, 2.0951, 1.8 * 2.0951, 28.0855
HBAR, BOLTZMANN, THZ, GPA = 0.06465415, 8.617333e-5, 15.633304, 160.21766


def energy(x, cell, *, neighbor):
    i, j = neighbor.i, neighbor.j
    d = (x[j] - x[i] + neighbor.shift @ cell) / SIGMA
    r = jnp.linalg.norm(d, axis=1)
    fade = lambda rate: jnp.where(r < 1.8, jnp.exp(rate / (r - 1.8)), 0)
    bonds = 7.049556277 / 2 * (0.6022245584 / r**4 - 1) * fade(1.0)
    a, b = np.nonzero(np.triu(i[:, None] == i, 1))  # each two pairs of one atom make an angle
    cosine = jnp.sum(d[a] * d[b], axis=1) / (r[a] * r[b])
    angles = 21 * fade(1.2)[a] * fade(1.2)[b] * (cosine + 1 / 3) ** 2
    return EPSILON * (bonds.sum() + angles.sum())


start = 5.4 / 4 * np.array([[0.0, 0, 0], [1, 1, 1]]), 5.4 / 2 * (1 - np.eye(3))
x, cell = sj.crystal.relax(energy, *start, cutoff=CUTOFF)
c = np.asarray(sj.crystal.elastic_constants(energy, x, cell, cutoff=CUTOFF))
print(f"a = {2 * cell[0, 1]:.5f} Å")
print("C11, C12, C44 = {:.1f}, {:.1f}, {:.1f} GPa".format(*GPA * c[[0, 0, 3], [0, 1, 3]]))


def phonons(scale):
    """Symmetry keeps the atoms at rest as the crystal is scaled."""
    return sj.crystal.phonons(
        energy, scale * x, scale * cell, masses=MASS, supercell=options.copies, cutoff=CUTOFF
    )


def free_energy(scale, temperatures):
    return phonons(scale).free_energy(BOLTZMANN * temperatures, options.mesh, HBAR, quantum=True)


temperatures = np.arange(10.0, 1001, 10)
slope = lambda t: jax.jvp(lambda scale: free_energy(scale, t), (1.0,), (1.0,))[1]
mixed = jax.jvp(slope, (temperatures,), (np.ones_like(temperatures),))[1]
stiffness = abs(np.linalg.det(cell)) * c[:3, :3].sum()  # of the lattice, by the scale
expansion = -1e6 * np.asarray(mixed) / stiffness
print(f"Linear expansion at 300 K: {expansion[29]:.3f} ppm/K")

figure = Figure((9.6, 3.6), layout="constrained")
left, right = figure.subplots(1, 2, width_ratios=(3, 2))
right.plot(temperatures, expansion)
right.set(xlabel="temperature, K", ylabel="linear expansion, ppm/K", xlim=(0, 1000))
sj.plot.bands(phonons(1.0), unit=THZ, label="THz", ax=left, path=options.output / "silicon.png")
