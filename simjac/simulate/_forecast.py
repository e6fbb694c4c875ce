"""How many coordinates are not vibrations, when `jit` hides the values that would tell.

Random numbers stand in for whatever is traced. The caller checks the forecast at run time.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._operands import known
from simjac.simulate._arguments import System, system
from simjac.simulate._chart import positions, spacing
from simjac.simulate._harmonic import count_missing
from simjac.simulate._inertia import weighting
from simjac.simulate._potential import Potential

# Sizes for a traced geometry: at some of them the particles interact, and cross a periodic box.
_EXTENTS = (0.1, 1.0, 3.0, 10.0, 100.0)


@jax.jit
def _missing(potential: Potential, particles: System) -> tuple[jax.Array, jax.Array]:
    length = spacing(particles.x).typical
    symmetry, n_zero, n_massless = count_missing(potential, particles, weighting(particles), length)
    return n_zero + n_massless, symmetry.is_certain


def forecast_missing(potential: Potential, x: Any, masses: Any, points: Any, radius: Any) -> int:
    rng = np.random.default_rng(0)

    def stand_in(tree: Any, low: float, high: float) -> Any:
        def value(leaf: Any) -> Any:
            if known(leaf) is not None:
                return known(leaf)
            if jnp.issubdtype(leaf.dtype, jnp.floating):
                return jnp.asarray(rng.uniform(low, high, leaf.shape), leaf.dtype)
            if jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.ndim:  # likely a neighbour list
                return jnp.asarray(rng.integers(int(high), size=leaf.shape), leaf.dtype)
            return jnp.zeros(leaf.shape, leaf.dtype) if leaf.ndim == 0 else jnp.ones_like(leaf)

        return jax.tree.map(value, tree)

    is_traced = any(known(leaf) is None for leaf in jax.tree.leaves(x))
    forecasts = []
    with jax.core.eval_context():
        masses, points, radius = stand_in((masses, points, radius), 0.5, 1.5)
        for extent in _EXTENTS if is_traced else _EXTENTS[:1]:
            guess = stand_in(x, -extent, extent)
            layout, particles = system("normal_modes", guess, masses, points, radius)
            particles = jax.tree.map(lambda a, b=layout.batch: a[(0,) * len(b)], particles)
            n = len(positions(particles.x))
            values = [
                stand_in(v, 0.8, 1.2 if jnp.issubdtype(jnp.result_type(v), jnp.floating) else n)
                for v in potential.values
            ]
            missing, is_certain = _missing(Potential(potential.program, values), particles)
            forecasts.append((not is_certain, int(missing)))
    return min(forecasts)[1]
