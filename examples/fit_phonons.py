"""Fits a Morse potential to a phonon spectrum, by the exact derivatives of the frequencies.

The spectrum is made from known parameters, like copper's, so that the fit can be judged. The
crystal relaxes inside the function, so the lattice constant follows the parameters.

    python fit_phonons.py [--copies N] [--output FOLDER]
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import least_squares

import simjac as sj

jax.config.update("jax_enable_x64", True)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--copies", type=int, default=5, help="of the cell along each axis")
parser.add_argument("--output", type=Path, default=Path("output"))
options = parser.parse_args()

CUTOFF, MASS, THZ = 5.0, 63.546, 15.633304  # in eV, Å and amu
TRUE, GUESS = np.array([0.3, 2.6, 1.9]), np.array([0.25, 2.5, 1.7])
POINTS = np.array([[4, 0, 4], [4, 2, 6], [4, 4, 4], [3, 3, 6], [2, 0, 2], [2, 2, 2]]) / 8


def energy(x, cell, parameters, *, neighbor):
    depth, distance, rate = parameters
    return sj.energies.morse(x, depth, distance, rate, cell=cell, neighbor=neighbor, cutoff=CUTOFF)


def phonons(parameters):
    start = np.zeros((1, 3)), 1.8 * (1 - np.eye(3))
    x, cell = sj.crystal.relax(energy, *start, parameters, cutoff=CUTOFF)
    return sj.crystal.phonons(
        energy, x, cell, parameters, masses=MASS, supercell=options.copies, cutoff=CUTOFF
    )


def observed(parameters):
    """The frequencies in THz, and the lattice constant."""
    found = phonons(parameters)
    return jnp.append(THZ * found.frequencies(POINTS), 2 * found.cell[0, 1])


target = observed(TRUE)
fit = least_squares(lambda p: observed(p) - target, GUESS, jax.jacfwd(observed), x_scale=GUESS / 10)
print("Depth {:.5f} eV, distance {:.5f} Å, rate {:.5f} per Å".format(*fit.x))
print(f"after {fit.njev} Jacobians")

ax = None
for parameters, name, style in (
    (TRUE, "target", dict(color="0.8", linewidth=4)),
    (GUESS, "first guess", dict(color="C1", linestyle="--")),
    (fit.x, "fit", dict(color="C0")),
):
    drawn = len(ax.lines) if ax else 0
    ax = sj.plot.bands(
        phonons(parameters), "GXWKGL", unit=THZ, label="THz", ax=ax, path=options.output / "fit.png"
    )
    for line in ax.lines[drawn:]:
        line.set(**style)
    ax.lines[-1].set_label(name)
ax.legend(loc="lower center")
ax.figure.savefig(options.output / "fit.png")
