"""The mass distribution of rigid bodies, linear and single-site ones included."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from simjac import quaternion
from simjac._common.refusal import Fault
from simjac._common.units import exponent, magnitude, scaled
from simjac.rigid import RigidBody, moment_of_inertia
from simjac.simulate._arguments import System
from simjac.simulate._chart import positions
from simjac.simulate._faults import Failure


class Inertia(NamedTuple):
    """In the body frame, about the centre of mass."""

    mass: jax.Array  # (n,)
    centre: jax.Array  # (n, 3)
    tensor: jax.Array  # (n, 3, 3); isotropic for a line or a point, so always invertible
    massless: jax.Array  # (n, 3, 3), the projector on the axes that truly have no inertia
    is_point: jax.Array  # (n,)


def inertia_of(system: System) -> Inertia:
    """No principal axes are found, so this is smooth in the shape of symmetric tops too."""
    masses, points, radius = system.masses, system.points, system.radius
    assert points is not None and radius is not None
    eps, eye = float(jnp.finfo(points.dtype).eps), jnp.eye(3, dtype=points.dtype)
    mass = masses.sum(axis=1)
    centre = jnp.einsum("ns,nsd->nd", masses, points) / mass[:, None]
    tensor = moment_of_inertia(points - centre[:, None], masses, radius)

    # A line has the moments (0, t, t), where t is half the trace.
    half_trace = jnp.trace(tensor, axis1=1, axis2=2) / 2
    reach = jax.lax.stop_gradient(mass * jnp.max(jnp.sum(points * points, axis=2), axis=1))
    is_point = half_trace <= (100 * eps) ** 2 * reach
    moment = jnp.where(is_point, jnp.where(reach > 0, reach, mass), half_trace)[:, None, None]
    shape = tensor / moment
    volume = jnp.sum(shape[:, 0] * jnp.cross(shape[:, 1], shape[:, 2]), axis=1)
    singular = (is_point | (volume < max(1e-10, 32 * eps)))[:, None, None]
    massless = jnp.where(singular, eye - jnp.where(is_point[:, None, None], 0, shape), 0)
    return Inertia(mass, centre, jnp.where(singular, moment * eye, tensor), massless, is_point)


def mass_fault(system: System) -> Fault:
    is_body = isinstance(system.x, RigidBody)
    total = system.masses.sum(axis=1) if is_body else system.masses
    bad = ~(jnp.isfinite(total) & (total > 0))
    message = " {} has mass {:g}, but masses must be positive and finite."
    first = jnp.argmax(bad)
    return Fault(bad.any(), ("body" if is_body else "atom") + message, (first, total[first]))


def massless_fault(driven: jax.Array) -> Fault:
    return Fault(driven.any(), Failure.MASSLESS.message, (jnp.argmax(driven),))


def reduced(system: System) -> tuple[System, Any, Any]:
    """With masses and shapes near one, and the exponents of those units of length and mass."""
    at, dtype = positions(system.x), system.masses.dtype
    size = jnp.where((spread := magnitude(at - at[:1])) > 0, spread, magnitude(at))
    if system.points is not None:
        size = jnp.where(
            (own := magnitude(system.points) + magnitude(system.radius)) > 0, own, size
        )
    length, mass = exponent(size, dtype), exponent(magnitude(system.masses), dtype)
    points, radius = jax.tree.map(lambda a: scaled(a, -length), (system.points, system.radius))
    masses = scaled(system.masses, -mass)
    return system._replace(masses=masses, points=points, radius=radius), length, mass


class Weighting(NamedTuple):
    """Blocks `(n, width, width)` that turn steps into coordinates with unit mass, and back."""

    root: jax.Array  # rootᵀ root is the mass matrix
    inverse: jax.Array
    massless: jax.Array  # in the weighted coordinates, the projector on those that cannot vibrate


def weighting(system: System) -> Weighting:
    """Fixed coordinates are left out in the same way as turns without inertia."""
    weights = _unconstrained(system)
    if system.fixed is None:
        return weights
    eye = jnp.eye(system.fixed.shape[1], dtype=weights.root.dtype)
    return weights._replace(massless=jnp.where(system.fixed[:, :, None], eye, weights.massless))


def _unconstrained(system: System) -> Weighting:
    if not isinstance(system.x, RigidBody):
        eye = jnp.eye(system.x.shape[1], dtype=system.x.dtype)
        root = jnp.sqrt(system.masses)[:, None, None]
        return Weighting(root * eye, eye / root, jnp.zeros_like(root * eye))
    inertia, rotation = inertia_of(system), quaternion.to_matrix(system.x.orientation)
    zero = jnp.zeros_like(rotation)
    eye, root = zero + jnp.eye(3, dtype=zero.dtype), jnp.sqrt(inertia.mass)[:, None, None]
    # A turn θ about `center` carries the centre of mass by θ × arm.
    arm = quaternion.apply(system.x.orientation, inertia.centre)
    swing = jnp.cross(eye, arm[:, :, None], axis=1)
    spin = (rotation @ jnp.linalg.cholesky(inertia.tensor)).mT
    unspin = jnp.linalg.inv(spin)
    return Weighting(
        jnp.block([[root * eye, root * swing], [zero, spin]]),
        jnp.block([[eye / root, -swing @ unspin], [zero, unspin]]),
        jnp.block([[zero, zero], [zero, inertia.massless]]),
    )
