"""The formation free energy and the hop rate of a vacancy in solid argon, in eV, Å and amu.

Both are harmonic, with quantum vibrations and a fixed lattice constant. The derivative of the rate
by the mass of the hopping atom is the isotope effect that tracer experiments measure.

    python vacancy_hop.py [--cells N] [--output FOLDER]
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy.spatial import cKDTree

import simjac as sj

jax.config.update("jax_enable_x64", True)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--cells", type=int, default=4, help="along each side; at least 3")
parser.add_argument("--output", type=Path, default=Path("output"))
options = parser.parse_args()
if options.cells < 3:
    parser.error("--cells must be at least 3, for the box to hold twice the cutoff.")

EPSILON, SIGMA, CUTOFF, MASS, SIDE = 0.0103, 3.405, 7.8, 39.948, 5.3
HBAR, BOLTZMANN, SECOND = 0.06465415, 8.617333e-5, 9.822695e13
temperatures, box = np.arange(20.0, 81, 5), SIDE * options.cells
kT = BOLTZMANN * temperatures


def energy_near(x):
    """With a list of pairs that holds while no atom moves more than 1 Å from x."""
    pairs = cKDTree(x, boxsize=box).query_pairs(CUTOFF + 2, output_type="ndarray")
    return lambda x: sj.energies.lennard_jones(
        x, EPSILON, SIGMA, neighbor=pairs, box=box, cutoff=CUTOFF
    )


def free_energy(energy, x, masses=MASS, saddle=False):
    return sj.simulate.harmonic_free_energy(
        energy, x, masses, kT, hbar=HBAR, quantum=True, saddle=saddle
    )


basis = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2
lattice = SIDE * (np.indices((options.cells,) * 3).reshape(3, -1).T[:, None] + basis).reshape(-1, 3)
perfect, n = energy_near(lattice), len(lattice)

# Site 0 is emptied, and its neighbour is put half way there.
halfway = np.vstack([lattice[1] / 2, lattice[2:]])
energy = energy_near((halfway + lattice[1:]) / 2)
well = sj.simulate.minimize(energy, lattice[1:])
top = sj.simulate.saddle(energy, halfway, direction=halfway - lattice[1:])


def log_rate(log_mass):
    """Of one neighbour's hops into the vacancy, each second, by transition-state theory."""
    masses = jnp.full(n - 1, MASS).at[0].mul(jnp.exp(log_mass))
    below, above = free_energy(energy, well, masses), free_energy(energy, top, masses, saddle=True)
    return np.log(SECOND * kT / (2 * np.pi * HBAR)) - (above - below) / kT, below


logs, isotope, with_vacancy = jax.jvp(log_rate, (0.0,), (1.0,), has_aux=True)

# The perfect crystal is scaled down to as many atoms, and as many modes.
static, at_well, at_top = jax.jit(perfect)(lattice), *map(jax.jit(energy), (well, top))
vibrations = free_energy(perfect, lattice) - static
formation = with_vacancy - static * (n - 1) / n - vibrations * (n - 2) / (n - 1)

print(f"{n - 1} atoms; at rest, in meV:")
print(f"  formation {1e3 * (at_well - static * (n - 1) / n):.4f}")
print(f"  barrier {1e3 * (at_top - at_well):.4f}")
print("At 80 K:")
print(f"  formation free energy {1e3 * formation[-1]:.4f} meV")
print(f"  hop rate {np.exp(logs[-1]) / 1e6:.4f} per µs")
print(f"  d ln(rate) / d ln(mass) {isotope[-1]:.4f}")

figure = Figure((9.6, 3.2), layout="constrained")
left, middle, right = figure.subplots(1, 3)
left.plot(temperatures, 1e3 * formation, "o-")
left.set(xlabel="temperature, K", ylabel="formation free energy, meV")
middle.semilogy(1e3 / temperatures, np.exp(logs), "o-")
middle.set(xlabel="1000 K / temperature", ylabel="hops per second")
right.plot(temperatures, isotope, "o-")
right.set(xlabel="temperature, K", ylabel="d ln(rate) / d ln(mass)")
options.output.mkdir(parents=True, exist_ok=True)
figure.savefig(options.output / "vacancy.png")
