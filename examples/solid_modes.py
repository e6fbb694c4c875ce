"""The lowest modes of a periodic Lennard-Jones crystal with a vacancy, set up in jax-md.

The default, 10 cells a side, has 3,999 atoms. No dense matrix is formed.

    python solid_modes.py [--cells N] [--modes K] [--perfect] [--output FOLDER]
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
from jax_md import energy, partition, space

import simjac as sj

jax.config.update("jax_enable_x64", True)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--cells", type=int, default=10, help="along each side; at least 4")
parser.add_argument("--modes", type=int, default=18)
parser.add_argument("--perfect", action="store_true", help="leave no vacancy")
parser.add_argument("--output", type=Path, default=Path("output"))
arguments = parser.parse_args()
if arguments.cells < 4:
    parser.error("--cells must be at least 4, for the box to hold twice the cutoff.")
began = time.perf_counter()

basis = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2
cells = np.indices((arguments.cells,) * 3).reshape(3, -1).T
lattice = 1.56 * (cells[:, None] + basis + 0.25).reshape(-1, 3)[0 if arguments.perfect else 1 :]
box = 1.56 * arguments.cells

find_neighbors, lennard_jones = energy.lennard_jones_neighbor_list(
    space.periodic(box)[0], box, dr_threshold=0.1, format=partition.OrderedSparse
)
neighbor = find_neighbors.allocate(lattice)
solid = lambda x: lennard_jones(x, neighbor=neighbor)
x = sj.simulate.minimize(solid, lattice)
modes = sj.simulate.normal_modes(solid, x, 1.0, k=arguments.modes)

print(f"{len(x)} atoms, {modes.n_zero} free motions; the lowest ω²:")
print(*(f"{w:.6f}" for w in modes.eigenvalues))
print(f"took {time.perf_counter() - began:.0f} s")
arguments.output.mkdir(parents=True, exist_ok=True)
sj.plot.spectrum(modes, label="ω²", path=arguments.output / "solid-modes.png")
