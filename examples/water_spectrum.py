"""The intermolecular spectrum of a TIP4P water cluster, from a structure file.

python water_spectrum.py [cluster.xyz] [--output FOLDER]
"""

import argparse
from pathlib import Path

import jax
import numpy as np

import simjac as sj
from simjac.energies import TIP4P_MASSES, TIP4P_POINTS, TIP4P_SYMBOLS, TIP4P_WAVENUMBER, tip4p

jax.config.update("jax_enable_x64", True)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("file", nargs="?", default=Path(__file__).parent / "data" / "water6.xyz")
parser.add_argument("--output", type=Path, default=Path("output"))
arguments = parser.parse_args()

try:
    start = sj.io.fit_bodies(sj.io.read(arguments.file), TIP4P_POINTS, TIP4P_SYMBOLS, TIP4P_MASSES)
    water = sj.simulate.minimize(tip4p, start)
    modes = sj.simulate.normal_modes(tip4p, water, TIP4P_MASSES, TIP4P_POINTS)
except (OSError, ValueError, sj.simulate.ConvergenceError) as error:
    parser.exit(1, f"{error}\n")
wavenumbers = np.asarray(modes.frequencies) * TIP4P_WAVENUMBER

print(f"{len(water.center)} molecules, energy {tip4p(water):.6f} kJ/mol")
print(f"{modes.n_zero} free motions; frequencies in 1/cm:", *(f"{w:.4f}" for w in wavenumbers))
if len(wavenumbers):
    arguments.output.mkdir(parents=True, exist_ok=True)
    sj.plot.spectrum(wavenumbers, label="cm⁻¹", path=arguments.output / "water-spectrum.png")
    movie = arguments.output / "water-modes.xyz"
    sj.io.write_modes(movie, water, modes, TIP4P_SYMBOLS, TIP4P_POINTS)
