"""Places a stiff material in a soft, neo-Hookean cantilever so that its tip sags least.

The beam bends far, so each design takes a nonlinear solve. The gradient by every element's
density then takes one more linear solve, which `jax.grad` makes by itself.

    python beam_layout.py [--height N] [--steps N] [--output FOLDER]
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from matplotlib.figure import Figure

import simjac as sj

jax.config.update("jax_enable_x64", True)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--height", type=int, default=24, help="elements across the beam")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--output", type=Path, default=Path("output"))
options = parser.parse_args()
if options.height < 2:
    parser.error("--height must be at least 2.")

SOFT, SHARE, LOAD = 0.01, 0.45, 0.002  # the stiff material has a shear modulus of 1
shape, h = (3 * options.height, options.height), 1 / options.height
rest = h * np.moveaxis(np.indices(np.add(shape, 1)), 0, -1)  # a grid of nodes, 3 by 1
clamped = rest[..., :1] == 0
grip = np.exp(-(((rest[-1, :, 1] - 0.5) / 0.15) ** 2))  # where the load pulls on the free end
grip /= grip.sum()

nodes = np.arange(rest[..., 0].size).reshape(rest.shape[:2])
corners = np.stack([nodes[:-1, :-1], nodes[1:, :-1], nodes[:-1, 1:], nodes[1:, 1:]], -1)
gauss = 0.5 + np.array([-0.5, 0.5]) / np.sqrt(3)
# The slopes of the four bilinear shape functions, at each of four Gauss points.
slopes = np.array([[[t - 1, 1 - t, -t, t], [s - 1, -s, 1 - s, s]] for s in gauss for t in gauss])


def sag_of(x):
    return grip @ (rest[-1, :, 1] - x[-1, :, 1])


def energy(x, density):
    f = slopes / h @ x.reshape(-1, 2)[corners][:, :, None]
    log_j = jnp.log(f[..., 0, 0] * f[..., 1, 1] - f[..., 0, 1] * f[..., 1, 0])
    stored = (jnp.sum(f * f, axis=(-2, -1)) - 2) / 2 - log_j + log_j**2
    modulus = SOFT + (1 - SOFT) * density**3  # the cube makes a mixture a poor bargain
    return h * h * jnp.sum(modulus * stored.mean(-1)) - LOAD * sag_of(x)


@jax.jit
def smooth(design):
    """Averaging over neighbours rules out checkerboards, and keeps the total."""
    padded, weights = jnp.pad(design, 1, mode="edge"), np.outer([1, 4, 1], [1, 4, 1]) / 36
    return jax.scipy.signal.convolve2d(padded, weights, mode="valid")


def sag(design, start):
    x = sj.simulate.minimize(energy, start, smooth(design), fixed=clamped)
    return sag_of(x), x


def improved(design, gradient):
    """The optimality criterion: move material to where it gains most, a little at a time."""
    wish = design * np.sqrt(np.maximum(gradient / gradient.mean(), 1e-9))
    at = lambda c: np.clip(c * wish, np.maximum(design - 0.2, 1e-3), np.minimum(design + 0.2, 1))
    return at(scipy.optimize.brentq(lambda c: at(c).mean() - SHARE, 0, 1e9))


design = np.full(shape, SHARE)
(value, x), gradient = jax.value_and_grad(sag, has_aux=True)(design, rest)
first = value, x, design
for _ in range(options.steps):
    design = improved(design, np.asarray(gradient))
    (value, x), gradient = jax.value_and_grad(sag, has_aux=True)(design, x)

figure = Figure((9.6, 3), layout="constrained")
results = {"An even mixture": first, "The same, well placed": (value, x, design)}
for axes, (label, result) in zip(figure.subplots(1, 2, sharey=True), results.items()):
    print(title := f"{label}: the tip sags by {result[0]:.4f}")
    points, density = np.asarray(result[1]), np.asarray(smooth(result[2]))
    axes.pcolormesh(points[..., 0], points[..., 1], density, cmap="Blues", clim=(-0.1, 1))
    axes.plot([0, 3, 3, 0], [0, 0, 1, 1], ":", color="grey")
    axes.set(title=title, aspect="equal")
options.output.mkdir(parents=True, exist_ok=True)
figure.savefig(options.output / "beam.png")
