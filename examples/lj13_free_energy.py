"""First and second derivatives of the harmonic free energy of the 13-atom Lennard-Jones cluster.

Its 33 modes have only nine distinct frequencies, and its geometry relaxes as the parameters change.

    python lj13_free_energy.py [--output FOLDER]
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import simjac as sj
from simjac.energies import lennard_jones

jax.config.update("jax_enable_x64", True)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--output", type=Path, default=Path("output"))
output = parser.parse_args().output

corners = [np.roll([0, a, b], turn) for a in (0.6, -0.6) for b in (1, -1) for turn in range(3)]
icosahedron = np.array([[0, 0, 0], *corners])


def free_energy(parameters):
    epsilon, sigma, mass = parameters  # the mass of one surface atom
    energy = lambda x: lennard_jones(x, epsilon, sigma)
    x = sj.simulate.minimize(energy, icosahedron)
    return sj.simulate.harmonic_free_energy(energy, x, jnp.ones(13).at[1].set(mass), kT=0.1)


def with_gradient(parameters):
    value, gradient = jax.value_and_grad(free_energy)(parameters)
    return gradient, (value, gradient)


hessian, (value, gradient) = jax.jit(jax.jacfwd(with_gradient, has_aux=True))(jnp.ones(3))
print(f"F = {value:.6f}")
for name, first, second in zip(("epsilon", "sigma", "mass"), gradient, jnp.diag(hessian)):
    print(f"by {name:7}: first derivative {first:10.6f}, second {second:9.6f}")

modes = sj.simulate.normal_modes(lennard_jones, sj.simulate.minimize(lennard_jones, icosahedron), 1)
output.mkdir(parents=True, exist_ok=True)
sj.plot.spectrum(modes, label="ω²", path=output / "lj13-spectrum.png")
