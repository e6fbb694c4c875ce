"""From what users pass to configurations and masses, with their batch axes in front."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from simjac import quaternion
from simjac._common.units import cast, concrete, require_resolved
from simjac.quaternion._arguments import as_floats, require_batches
from simjac.rigid import RigidBody
from simjac.rigid._body import as_body, is_body, like
from simjac.rigid._inertia import point_masses, require_radii
from simjac.simulate._chart import Configuration, namespace, positions, step_shape


class Layout(NamedTuple):
    """A batch of configurations, and the way from one of them, or a batch, to the user's form."""

    x: Configuration
    restore: Callable[[Configuration], Any]

    @property
    def batch(self) -> tuple[int, ...]:
        return positions(self.x).shape[:-2]

    @property
    def member(self) -> Configuration:
        """The shapes of one configuration."""
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[-2:], a.dtype), self.x)


def count(caller: str, name: str, value: Any, least: int) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{caller} needs {name} as a Python integer. Under jit, make it static.")
    if np.ndim(value) or not np.issubdtype(np.asarray(value).dtype, np.integer) or value < least:
        raise ValueError(f"{caller} needs {name} to be an integer ≥ {least}, but found {value!r}.")
    return int(value)


def _require_particles(caller: str, x: jax.Array) -> None:
    if x.size == 0:
        raise ValueError(f"{caller} found no coordinates: their shape is {x.shape}.")


def body_layout(caller: str, given: Any) -> Layout:
    center, q = as_body(given, caller)
    _require_particles(caller, center)
    require_resolved(given.center, center)
    shape = jnp.broadcast_shapes(center.shape[:-1], q.shape[:-1])
    full = shape or (1,)
    x = RigidBody(
        jnp.broadcast_to(center, (*full, 3)), jnp.broadcast_to(quaternion.normalize(q), (*full, 4))
    )
    if shape:
        return Layout(x, lambda body: like(given, body))
    return Layout(x, lambda body: like(given, RigidBody(*(a[..., 0, :] for a in body))))


def array_layout(caller: str, given: Any, batch_ndim: int) -> Layout:
    """Particles where the last axis has at most three entries, and else a list of numbers."""
    (x,) = as_floats(given)
    _require_particles(caller, x)
    batch, core = x.shape[:batch_ndim], x.shape[batch_ndim:]
    d = core[-1] if len(core) >= 2 and core[-1] <= 3 else 1
    if d > 1:
        require_resolved(given, x)
    return Layout(x.reshape(*batch, -1, d), lambda y: y.reshape(y.shape[:-2] + core))


def flags(caller: str, fixed: Any, shape: tuple[int, ...], is_for_bodies: bool = False) -> Any:
    """`fixed`, broadcast to the shape. It stays in NumPy if it is known."""
    fixed = jnp.asarray(fixed) if (value := concrete(fixed)) is None else value
    if fixed.dtype != bool:
        raise TypeError(
            f"{caller} needs `fixed` as a boolean array, true where a coordinate is held, but "
            f"found the type {fixed.dtype}. For indices, set mask[indices] = True."
        )
    fits = lambda own: (
        len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own[::-1], shape[::-1]))
    )
    if is_for_bodies and not fits(fixed.shape) and fixed.shape[-1] == 1:
        fixed = fixed[..., 0]
    if not fits(fixed.shape):
        wanted = "one flag a body" if is_for_bodies else "a flag for each coordinate"
        hint = " To hold whole atoms, pass fixed[..., None]." * fits((*fixed.shape, 1))
        raise ValueError(
            f"{caller} needs `fixed` to broadcast to {shape}, {wanted}, but found the shape "
            f"{fixed.shape}.{'' if is_for_bodies else hint}"
        )
    return namespace(fixed).broadcast_to(fixed, shape)


def fixed_steps(caller: str, fixed: Any, layout: Layout) -> Any:
    """Which coordinates of a step are held, as `(*batch, n, width)`, or None."""
    if fixed is None:
        return None
    shape, given = (*layout.batch, *step_shape(layout.x)), jax.eval_shape(layout.restore, layout.x)
    if isinstance(layout.x, RigidBody):
        if is_body(fixed):
            raise TypeError(
                f"{caller} holds a body as a whole, so `fixed` needs one flag a body, and not a "
                "RigidBody of flags. To hold only its center, add a stiff spring to the energy."
            )
        each = flags(caller, fixed, given.center.shape[:-1], is_for_bodies=True)
        return each.reshape(*shape[:-1], 1).repeat(6, axis=-1)
    if isinstance(given, jax.ShapeDtypeStruct):
        return flags(caller, fixed, given.shape).reshape(shape)
    tree: Any
    leaves, tree = jax.tree.flatten(given)
    try:
        is_one = isinstance(fixed, bool) or getattr(fixed, "shape", None) == ()
        parts = [fixed] * len(leaves) if is_one else tree.flatten_up_to(fixed)
    except ValueError:
        raise ValueError(
            f"{caller} needs `fixed` to have the structure of the start, {tree}, with a boolean "
            f"array for each of its arrays, but found {jax.tree.structure(fixed)}."
        ) from None
    parts = [flags(caller, part, leaf.shape).ravel() for part, leaf in zip(parts, leaves)]
    return namespace(parts).concatenate(parts).reshape(shape)


class System(NamedTuple):
    """Particles with mass. The sites are None for atoms, whose masses are `(..., n)`."""

    x: Configuration
    masses: jax.Array  # (..., n, sites) for bodies
    points: jax.Array | None  # (..., n, sites, 3)
    radius: jax.Array | None  # (..., n, sites)
    fixed: jax.Array | None = None  # (..., n, width)

    @property
    def whole_masses(self) -> jax.Array:
        """`(..., n)`, of each atom or body."""
        return self.masses if self.points is None else self.masses.sum(axis=-1)


def _atoms(caller: str, given: Any, masses: Any) -> tuple[Layout, tuple[Any, ...]]:
    (x,) = as_floats(given)
    if x.ndim >= 2 and x.shape[-1] > 3:
        raise ValueError(
            f"{caller} needs positions of shape (..., atoms, 3), or in one or two dimensions, but "
            f"found shape {x.shape}. For rigid bodies, pass a RigidBody."
        )
    layout = array_layout(caller, given, max(x.ndim - 2, 0))
    n, masses = layout.x.shape[-2], cast(1.0 if masses is None else masses, x.dtype)
    if masses.shape[-2:] == (n, 1):  # as jax-md keeps them
        masses = masses[..., 0]
    if masses.shape[-1:] not in ((), (n,)):
        raise ValueError(
            f"{caller} found masses of shape {masses.shape} for {n} atoms. Give one mass for each "
            "atom, or one number for all."
        )
    require_batches(caller, positions=layout.batch, masses=masses.shape[:-1])
    shape = jnp.broadcast_shapes(layout.x.shape[:-1], masses.shape)
    return layout, (jnp.broadcast_to(masses, shape), None, None)


def _bodies(
    caller: str, given: Any, masses: Any, points: Any, radius: Any
) -> tuple[Layout, tuple[Any, ...]]:
    layout = body_layout(caller, given)
    points, masses, radius = (
        cast(a, layout.x.center.dtype) for a in point_masses(caller, points, masses, radius)
    )
    if points.shape[-1] != 3:
        raise ValueError(f"{caller} needs points of shape (sites, 3), but found {points.shape}.")
    shapes = {"bodies": layout.x.center.shape[:-1], "points and masses": masses.shape[:-1]}
    require_batches(caller, **shapes)
    require_radii(caller, masses, radius)
    shape = (*jnp.broadcast_shapes(*shapes.values()), masses.shape[-1])
    if shape[-2] != layout.x.center.shape[-2]:
        raise ValueError(f"{caller} found points or masses for {shape[-2]} bodies, and one body.")
    spread = (masses, shape), (points, (*shape, 3)), (radius, shape)
    return layout, tuple(jnp.broadcast_to(*pair) for pair in spread)


def system(
    caller: str, x: Any, masses: Any, points: Any, radius: Any, fixed: Any = None
) -> tuple[Layout, System]:
    """Checks the shapes, and broadcasts everything to one batch."""
    if is_body(x) and points is None:
        raise ValueError(
            f"{caller} needs the `points` of a RigidBody, (sites, 3) in the body frame, and their "
            "masses, to find its inertia."
        )
    if points is not None and not is_body(x):
        raise ValueError(f"{caller} found `points`, which are for a RigidBody, with plain atoms.")
    layout, sites = (
        _bodies(caller, x, masses, points, radius) if is_body(x) else _atoms(caller, x, masses)
    )
    batch = sites[0].shape[: -2 if is_body(x) else -1]
    spread = jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[-2:]), layout.x)
    layout = layout._replace(x=spread)
    return layout, System(spread, *sites)._replace(fixed=fixed_steps(caller, fixed, layout))
