"""How many coordinates are not vibrations, when `jit` hides the values that would tell.

Random numbers stand in for whatever is traced. The caller checks the forecast at run time.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._common.operands import known
from simjac._common.units import concrete, magnitude
from simjac.simulate._arguments import system
from simjac.simulate._chart import Configuration, positions
from simjac.simulate._energy import Energy
from simjac.simulate._harmonic import weigh
from simjac.simulate._host import Asking, Routine, converse, hessian_at, sample
from simjac.simulate._lengths import measure
from simjac.simulate._solves import Curvature
from simjac.simulate._survey import in_lengths
from simjac.simulate._symmetry import find_symmetry

# Sizes for a traced geometry: at some of them the particles interact, and cross a periodic box.
_EXTENTS = (0.1, 1.0, 3.0, 10.0, 100.0)


def _count_free(x: Configuration, visible: np.ndarray, length_unit: np.ndarray) -> Asking[Any]:
    """Whether the free motions could be counted, and their number."""
    point = yield from sample(x, x)
    if not point.is_finite:
        return False, 0
    curvature = Curvature((yield from hessian_at(point)), visible.shape[:2], point.fixed)
    lengths = yield from measure(point, curvature)
    visible = in_lengths(visible, lengths.least, length_unit)
    symmetry = yield from find_symmetry(point, curvature, lengths, lengths.least, visible)
    return (False, 0) if symmetry is None else (True, symmetry.n_free)


_COUNT = Routine(
    _count_free, lambda _: tuple(jax.ShapeDtypeStruct((), t) for t in (bool, np.int32))
)


def forecast_missing(
    energy: Energy, x: Any, masses: Any, points: Any, radius: Any, fixed: Any
) -> int:
    if fixed is not None and (fixed := concrete(fixed)) is None:
        raise ValueError(
            "normal_modes cannot count the modes when jit or vmap traces `fixed`. Pass k, or close "
            "over `fixed` as a NumPy array."
        )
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

    potential = energy.potential
    is_traced = any(known(leaf) is None for leaf in jax.tree.leaves(x))
    forecasts = []
    with jax.core.eval_context():
        masses, points, radius = stand_in((masses, points, radius), 0.5, 1.5)
        unit = magnitude(points) if isinstance(points, np.ndarray | jax.Array) else 0
        for extent in _EXTENTS if is_traced else _EXTENTS[:1]:
            guess = stand_in(x, -extent * (unit or 1), extent * (unit or 1))
            layout, particles = system("normal_modes", guess, masses, points, radius, fixed)
            particles = jax.tree.map(lambda a, b=layout.batch: a[(0,) * len(b)], particles)
            n = len(positions(particles.x))
            values = [
                stand_in(v, 0.8, 1.2 if jnp.issubdtype(jnp.result_type(v), jnp.floating) else n)
                for v in potential.values
            ]
            lists = stand_in(potential.lists, 0, n)
            weighed, _ = weigh(particles)
            operands = weighed.visible, weighed.length_unit
            changed = replace(potential, values=values, lists=lists)
            found = converse(_COUNT, changed, particles.x, *operands, fixed=particles.fixed)
            is_certain, n_free = found.result
            forecasts.append((not is_certain, int(n_free + weighed.n_massless)))
    return min(forecasts)[1]
