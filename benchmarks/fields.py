"""Problems from other fields, written as their users would, with no simjac import."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import near_pairs


class Problem(NamedTuple):
    """A workload with further arguments, which are traced but not differentiated."""

    f: Callable[..., jax.Array]
    x: jax.Array
    order: int
    args: tuple[Any, ...] = ()


def _fcc(side: int, spacing: float, noise: float) -> np.ndarray:
    basis = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2
    points = spacing * (np.indices([side] * 3).reshape(3, -1).T[:, None] + basis).reshape(-1, 3)
    return points + np.random.default_rng(0).uniform(-noise, noise, points.shape)


def embedded_atom(side: int = 6) -> Problem:
    """A Sutton-Chen copper crystal of 4 side**3 atoms, to the third shell of neighbours."""
    epsilon, a, c = 1.2382e-2, 3.61, 39.432
    x = _fcc(side, a, 0.05)
    i, j = near_pairs(x, 4.75).T

    def energy(x):
        r = jnp.linalg.norm(x[i] - x[j], axis=-1)
        density = (a / r) ** 6
        rho = jnp.zeros(len(x)).at[i].add(density).at[j].add(density)
        return epsilon * (jnp.sum((a / r) ** 9) - c * jnp.sum(jnp.sqrt(rho)))

    return Problem(energy, jnp.asarray(x), 2)


def neighbour_list(side: int = 8) -> Problem:
    """jax-md's Lennard-Jones energy in a periodic box, with its neighbour list as an argument."""
    from jax_md import energy, space

    box = 1.6 * side
    x = jnp.asarray(_fcc(side, 1.6, 0.05) % box)
    displacement, _ = space.periodic(box)
    neighbours, total = energy.lennard_jones_neighbor_list(displacement, box, dr_threshold=0.2)
    return Problem(lambda x, near: total(x, neighbor=near), x, 2, (neighbours.allocate(x),))


def cloth(side: int = 100) -> Problem:
    """A triangulated sheet, with springs along its edges and hinges between its triangles."""
    node = np.arange(side * side).reshape(side, side)
    a, b, c, d = (
        each.ravel() for each in (node[:-1, :-1], node[1:, :-1], node[1:, 1:], node[:-1, 1:])
    )
    opposite: dict[tuple[int, ...], list[int]] = {}
    for triangle in np.concatenate([np.stack([a, b, c], 1), np.stack([a, c, d], 1)]).tolist():
        for k in range(3):
            edge = tuple(sorted((triangle[k - 1], triangle[k - 2])))
            opposite.setdefault(edge, []).append(triangle[k])
    edges = np.array(sorted(opposite))
    hinges = np.array([[*edge, *tips] for edge, tips in sorted(opposite.items()) if len(tips) == 2])
    flat = np.stack([*np.indices((side, side)).reshape(2, -1), np.zeros(side * side)], 1)
    rest = np.linalg.norm(flat[edges[:, 0]] - flat[edges[:, 1]], axis=1)

    def dihedral(p):
        edge = p[1] - p[0]
        n1, n2 = jnp.cross(edge, p[2] - p[0]), jnp.cross(p[3] - p[0], edge)
        return jnp.arctan2(jnp.cross(n1, n2) @ edge / jnp.linalg.norm(edge), n1 @ n2)

    def energy(x):
        stretch = jnp.linalg.norm(x[edges[:, 0]] - x[edges[:, 1]], axis=1) - rest
        bend = jax.vmap(dihedral)(x[hinges])
        return 50 * jnp.sum(stretch**2) + 0.1 * jnp.sum(bend**2) + 0.01 * jnp.sum(x[:, 2])

    x = flat + np.random.default_rng(0).uniform(-0.1, 0.1, flat.shape)
    return Problem(energy, jnp.asarray(x), 2)


def power_flow(buses: int = 50_000) -> Problem:
    """The mismatch of real and reactive power at each bus of an AC grid, in polar form."""
    rng = np.random.default_rng(0)
    places = rng.uniform(0, np.sqrt(buses), (buses, 2))
    source, target = near_pairs(places[np.argsort(places[:, 0])], 1.0).T
    g, b = rng.uniform(1, 3, len(source)), -rng.uniform(5, 15, len(source))
    demand = rng.normal(0, 0.1, (2, buses))

    def mismatch(x):
        angle, voltage = x[:buses], x[buses:]
        vs, vt, delta = voltage[source], voltage[target], angle[source] - angle[target]
        cos, sin = vs * vt * jnp.cos(delta), vs * vt * jnp.sin(delta)

        def at_buses(sent, received):
            total = jax.ops.segment_sum(sent, source, buses)
            return total + jax.ops.segment_sum(received, target, buses)

        p = at_buses(g * vs**2 - g * cos - b * sin, g * vt**2 - g * cos + b * sin)
        q = at_buses(-b * vs**2 + b * cos - g * sin, -b * vt**2 + b * cos + g * sin)
        return jnp.concatenate([p + demand[0], q + demand[1]])

    x = np.concatenate([rng.normal(0, 0.1, buses), rng.uniform(0.95, 1.05, buses)])
    return Problem(mismatch, jnp.asarray(x), 1)


def bundle_adjustment(points: int = 10_000) -> Problem:
    """Reprojection errors of points that 5 of 50 cameras see, from one flat parameter vector."""
    rng, cameras = np.random.default_rng(0), 50
    point = np.repeat(np.arange(points), 5)
    camera = rng.random((points, cameras)).argsort(axis=1)[:, :5].ravel()
    observed = rng.normal(0, 50, (len(point), 2))

    def project(c, p):
        angle = jnp.linalg.norm(c[:3])
        axis, cos = c[:3] / angle, jnp.cos(angle)
        p = cos * p + jnp.sin(angle) * jnp.cross(axis, p) + (1 - cos) * (axis @ p) * axis + c[3:6]
        image = -p[:2] / p[2]
        r2 = image @ image
        return c[6] * (1 + c[7] * r2 + c[8] * r2**2) * image

    def residuals(x):
        c, p = x[: 9 * cameras].reshape(-1, 9), x[9 * cameras :].reshape(-1, 3)
        return (jax.vmap(project)(c[camera], p[point]) - observed).ravel()

    poses = np.array([0, 0, 0, 0, 0, -10, 500, 0, 0]) + rng.normal(0, 0.2, (cameras, 9))
    return Problem(residuals, jnp.asarray(np.append(poses, rng.normal(size=(points, 3)))), 1)


def cart_pole(steps: int = 50_000) -> Problem:
    """The defects of a multiple-shooting trajectory, with one Runge-Kutta step to an interval."""
    cart, pole, length, gravity, dt = 1.0, 0.3, 0.5, 9.81, 0.02

    def dynamics(state, force):
        _, angle, speed, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (force + pole * sin * (length * spin**2 + gravity * cos)) / (cart + pole * sin**2)
        return jnp.array([speed, spin, push, -(push * cos + gravity * sin) / length])

    def step(state, force):
        k1 = dynamics(state, force)
        k2 = dynamics(state + dt / 2 * k1, force)
        k3 = dynamics(state + dt / 2 * k2, force)
        return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + dynamics(state + dt * k3, force))

    def defects(z):
        return z[1:, :4] - jax.vmap(step)(z[:-1, :4], z[:-1, 4])

    return Problem(defects, jnp.asarray(np.random.default_rng(0).normal(size=(steps + 1, 5))), 1)


def network(width: int = 512) -> Problem:
    """Four dense layers: nothing here is sparse."""
    rng = np.random.default_rng(0)
    layers = [
        (
            jnp.asarray(rng.normal(0, width**-0.5, (width, width))),
            jnp.asarray(rng.normal(size=width)),
        )
        for _ in range(4)
    ]

    def f(x, layers):
        for weights, bias in layers:
            x = jnp.tanh(weights @ x + bias)
        return x

    return Problem(f, jnp.asarray(rng.normal(size=width)), 1, (layers,))


def pendulum(steps: int = 10_000) -> Problem:
    """The final state of a chain of four pendulums, after a long `scan` over the same time."""
    dt = 5 / steps

    def step(state, _):
        angle, spin = state
        spin = spin + dt * (0.5 * (jnp.roll(angle, 1) - angle) - jnp.sin(angle))
        return jnp.stack([angle + dt * spin, spin]), None

    start = jnp.asarray(np.random.default_rng(0).normal(0, 0.5, (2, 4)))
    return Problem(lambda x: jax.lax.scan(step, x, length=steps)[0], start, 1)


FIELDS = {
    make.__name__: make
    for make in (
        embedded_atom, neighbour_list, cloth, power_flow, bundle_adjustment, cart_pole,
        network, pendulum,
    )
}  # fmt: skip
