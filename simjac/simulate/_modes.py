"""Normal modes of atoms and rigid bodies."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from simjac import linalg
from simjac._common.operands import known, over_batch
from simjac._common.refusal import Fault, enforce, nan_where
from simjac._common.units import out_of_range, restored, scaled
from simjac.simulate._arguments import count, system
from simjac.simulate._chart import step_shape
from simjac.simulate._energy import Energy, entry_point
from simjac.simulate._forecast import forecast_missing
from simjac.simulate._harmonic import (
    Harmonic,
    analyse,
    ceiling,
    orthonormal,
    per_particle,
    require_dense,
    vibrational,
)


class Modes(NamedTuple):
    """The result of `normal_modes`.

    Attributes:
        eigenvalues: `(modes,)`, ω², ascending, without the free rigid motions.
        vectors: `(coordinates, modes)`, displacements that are orthonormal in the mass metric.
            Each atom has its d coordinates. Each body has six: the shift of its center, then a
            rotation vector in the space frame.
        n_zero: how many free rigid motions were projected out.
    """

    eigenvalues: jax.Array
    vectors: jax.Array
    n_zero: Any

    @property
    def frequencies(self) -> jax.Array:
        """ω, with an imaginary frequency shown as negative."""
        return jnp.sign(self.eigenvalues) * jnp.sqrt(jnp.abs(self.eigenvalues))


@partial(jax.jit, static_argnums=(0, 1))
def _dense(k: int, degenerate: str, model: Harmonic) -> tuple[jax.Array, jax.Array, jax.Array]:
    matrix, left_out = vibrational(model)
    w, v = linalg.eigh(matrix + ceiling(matrix) * left_out, degenerate=degenerate)
    available = len(w) - model.n_zero - model.n_massless
    return w[:k], per_particle(model.weights.inverse, v[:, :k]), available


def _block_diagonal(blocks: jax.Array) -> BCOO:
    n, width, _ = blocks.shape
    particle, row, column = np.indices(blocks.shape).reshape(3, -1)
    indices = np.stack([particle * width + row, particle * width + column], axis=1)
    return BCOO((blocks.ravel(), jnp.asarray(indices, jnp.int32)), shape=(n * width,) * 2)


@partial(jax.jit, static_argnums=(0, 1))
def _sparse(k: int, degenerate: str, model: Harmonic) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Finds enough modes to hold the free motions too, and drops those by their overlap."""
    root, _, massless = model.weights
    hessian, spare = model.hessian, model.free.shape[1]
    if model.may_have_massless:  # lift what cannot vibrate out of the way
        lift = _block_diagonal(4 * model.stiffness * root.mT @ massless @ root)
        joined = [
            jnp.concatenate(p) for p in ((hessian.data, lift.data), (hessian.indices, lift.indices))
        ]
        hessian = BCOO((joined[0], joined[1]), shape=hessian.shape)
    mass = _block_diagonal(root.mT @ root)
    w, v = linalg.eigsh(hessian, k + spare, mass, which="SA", degenerate=degenerate)

    frozen, found = jax.lax.stop_gradient((model, v))
    weighted, free = per_particle(frozen.weights.root, found), orthonormal(frozen.free)
    outside = free @ (free.T @ weighted) + per_particle(frozen.weights.massless, weighted)
    # Other zero modes, such as a rattler's, come mixed with the free motions. Choosing one column
    # at a time, each the most independent of those before, gives a basis for them.
    rest = weighted - outside
    available = jnp.round(jnp.sum(rest * rest)).astype(int)
    pivots = jax.scipy.linalg.qr(rest, mode="r", pivoting=True)[1]
    chosen = jnp.sort(jnp.where(jnp.arange(k + spare) < available, pivots, k + spare))[:k]
    purified = per_particle(frozen.weights.inverse, orthonormal(rest[:, chosen]))
    return w[chosen], v[:, chosen] + (purified - found[:, chosen]), available


def _how_many(model: Harmonic, size: int, forecast: Callable[[], int]) -> int:
    missing = known(model.n_zero + model.n_massless)
    if missing is None:
        return size - forecast()
    if np.ptp(missing):
        raise ValueError(
            "normal_modes found different numbers of modes in one batch, as a linear and a bent "
            "cluster have. Pass k, or split the batch."
        )
    return size - int(np.max(missing))


@jax.jit
def _with_units(model: Harmonic, w: jax.Array, v: jax.Array) -> tuple[Any, Any, Fault]:
    w, lost = restored(w, 2 * model.frequency_unit)
    fault = Fault(lost, out_of_range("the squares of these frequencies", w.dtype))
    return w, scaled(v, model.displacement_units), fault


@entry_point
def normal_modes(
    energy: Callable[..., jax.Array],
    x: Any,
    masses: Any,
    points: Any = None,
    k: int | None = None,
    *,
    fixed: Any = None,
    radius: Any = 0.0,
    tol: float = 1e-4,
    degenerate: str = "nan",
    params: tuple[Any, ...] = (),
) -> Modes:
    """The vibrations about a stationary point of `energy(x)`; a saddle has negative eigenvalues.

    The rigid motions that leave the energy unchanged are found from the energy and projected out:
    six for a cluster, five for a linear one, three in a periodic box, none in a trap. A linear
    body has two rotations, and a single site none.

    Under `jit` the number of modes must be fixed before the values are known. It is forecast from
    a general geometry; if that proves wrong, as for a traced linear molecule, the result is NaN
    and a warning asks for `k`.

    Args:
        energy: `energy(x, *params)` is a scalar. It may close over parameters too.
        x: positions `(n, d)`, or a `RigidBody`, simjac's or jax-md's.
        masses: one number, one for each atom, or for a body one for each of its `points`.
        points: a body's sites, `(sites, 3)` or `(n, sites, 3)`, or a jax-md point union.
        k: find only the k lowest, from the sparse Hessian with `linalg.eigsh`.
        fixed: as in `minimize`. These coordinates have no modes, and may feel any force.
        radius: of a solid ball at each point, as in `rigid.moment_of_inertia`.
        tol: how far x may be from a stationary point, in nearest-neighbour distances.
        degenerate: what derivatives do at repeated eigenvalues, as in `linalg.eigh`.
        params: as in `minimize`; the place for a jax-md neighbour list.
    """
    caller = "normal_modes"
    layout, particles = system(caller, x, masses, points, radius, fixed)
    n, width = step_shape(layout.x)
    size = n * width
    k = None if k is None else count(caller, "k", k, 1)
    if k is not None and k > size:
        raise ValueError(f"{caller} was asked for k={k} modes of only {size} coordinates.")
    is_sparse = k is not None and 2 * (k + 6) < size
    if not is_sparse:
        require_dense(caller, particles, "Pass a small k, for the lowest modes alone.")

    reading = Energy(caller, energy, layout, params)
    job = lambda p: over_batch(partial(analyse, p, tol), len(layout.batch))(particles)
    (model, _), faults = reading.run(job)
    failed = enforce(caller, faults)
    forecast = partial(forecast_missing, reading, x, masses, points, radius, fixed)
    wanted = _how_many(model, size, forecast) if k is None else k
    solve = partial(_sparse if is_sparse else _dense, wanted, degenerate)
    w, v, available = over_batch(solve, len(layout.batch))(model)
    w, v, beyond = over_batch(_with_units, len(layout.batch))(model, w, v)

    if k is None:
        message = (
            f"there are {{}} modes, but jit or vmap had to fix their number early, at {wanted}"
        )
        mismatch = Fault(available != wanted, message + ". Pass that number as k.", (available,))
    else:
        message = f"k={k} is more than the {{}} modes that are left after fixed and free motions."
        mismatch = Fault(available < k, message, (available,))
    failed = failed | enforce(caller, [replace(mismatch, found=mismatch.found & ~failed), beyond])
    n_zero = model.n_zero if known(model.n_zero) is None or layout.batch else int(model.n_zero)
    return Modes(nan_where(failed, w), nan_where(failed, v), n_zero)
