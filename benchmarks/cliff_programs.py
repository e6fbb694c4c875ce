"""Ordinary programs that lie one step aside from elements and sums. Plain JAX; run in float64."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jax.experimental import sparse
from jax.flatten_util import ravel_pytree
from jax.scipy.ndimage import map_coordinates

from benchmarks.workloads import Workload, near_pairs

normal = lambda *shape: np.random.default_rng(shape).normal(size=shape)


def sparse_product(n: int = 50_000) -> Workload:
    """3n - 2 entries."""
    a = sparse.BCOO.from_scipy_sparse(
        scipy.sparse.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(n, n))
    )
    return Workload(lambda u: a @ u + u**3, jnp.asarray(normal(n)), 1)


def orthogonality(n: int = 50) -> Workload:
    """At most 2n entries in a row."""
    return Workload(lambda q: (q.T @ q)[np.triu_indices(n)], jnp.asarray(normal(n, n)), 1)


def diagonal_product(n: int = 300) -> Workload:
    """3n - 2 entries."""
    b = np.eye(n) - np.eye(n, k=-1)
    return Workload(lambda u: b.T @ jnp.diag(1 + (b @ u) ** 2) @ b @ u, jnp.asarray(normal(n)), 1)


def stepper(n: int = 2000, steps: int = 50, scan: bool = True) -> Workload:
    """Burgers' equation: a band of 2 steps + 1."""

    def step(u):
        left, right = jnp.roll(u, 1), jnp.roll(u, -1)
        return u + 0.2 * (left - 2 * u + right) - 0.05 * u * (right - left)

    def f(u):
        if scan:
            return lax.scan(lambda u, _: (step(u), None), u, length=steps)[0]
        for _ in range(steps):
            u = step(u)
        return u

    return Workload(f, jnp.sin(0.05 * jnp.arange(n)), 1)


def unrolled_stepper(n: int = 2000) -> Workload:
    return stepper(n, scan=False)


def arm(knots: int = 50, links: int = 7) -> Workload:
    """The Lagrangian of a collocation problem: Newton-Euler by scan, then a Cholesky solve."""
    turns, z = np.linalg.qr(normal(links, 3, 3))[0], np.array([0.0, 0, 1])
    turns *= np.linalg.det(turns)[:, None, None]
    joints, centres = 0.2 * normal(2, links, 3)
    masses, inertias = np.linspace(3, 1, links), 0.05 + 0.02 * normal(links, 3) ** 2

    def outward(carry, link):
        (w, dw, a), (q, v, dv, turn, p, c, m, inertia) = carry, link
        r = turn @ jnp.array([[jnp.cos(q), -jnp.sin(q), 0], [jnp.sin(q), jnp.cos(q), 0], [0, 0, 1]])
        a = r.T @ (a + jnp.cross(dw, p) + jnp.cross(w, jnp.cross(w, p)))
        w, dw = r.T @ w + z * v, r.T @ dw + jnp.cross(r.T @ w, z * v) + z * dv
        force = m * (a + jnp.cross(dw, c) + jnp.cross(w, jnp.cross(w, c)))
        return (w, dw, a), (
            r,
            force,
            inertia * dw + jnp.cross(w, inertia * w) + jnp.cross(c, force),
        )

    def inward(carry, link):
        r, force, torque, p = link
        force, torque = force + carry[0], torque + carry[1]
        return (r @ force, r @ torque + jnp.cross(p, r @ force)), torque[2]

    def torques(q, v, dv, gravity):
        zero = jnp.zeros(3)
        loads = lax.scan(
            outward,
            (zero, zero, gravity * jnp.asarray(z)),
            (q, v, dv, turns, joints, centres, masses, inertias),
        )[1]
        return lax.scan(inward, (zero, zero), (*loads, joints), reverse=True)[1]

    def rates(knot):
        (q, v, u), still = jnp.split(knot, 3), jnp.zeros(links)
        factor = jax.scipy.linalg.cho_factor(
            jax.vmap(lambda e: torques(q, still, e, 0.0))(jnp.eye(links)), lower=True
        )
        return jnp.concatenate(
            [v, jax.scipy.linalg.cho_solve(factor, u - torques(q, v, still, 9.81))]
        )

    def f(x):
        rate = jax.vmap(rates)(x)
        defects = jnp.diff(x[:, : 2 * links], axis=0) - 0.01 * (rate[1:] + rate[:-1])
        return 0.01 * jnp.sum(x[:, 2 * links :] ** 2) + jnp.vdot(
            normal(knots - 1, 2 * links), defects
        )

    return Workload(f, jnp.asarray(normal(knots, 3 * links)), 2)


def cholesky_batch(n: int = 2000) -> Workload:
    f = lambda a: jnp.sum(jnp.sin(jnp.linalg.cholesky(a @ a.mT + jnp.eye(6))))
    return Workload(f, jnp.asarray(normal(n, 6, 6)), 2)


def ewald(n: int = 648) -> Workload:
    """The reciprocal sum: a dense Hessian, best formed by two matrix products."""
    k = np.indices((13, 13, 13)).reshape(3, -1).T[13**3 // 2 + 1 :] - 6
    k = 2 * np.pi / 18.6 * k[np.sum(k * k, 1) <= 36]
    weight, q = (
        np.exp(-np.sum(k * k, 1) / 0.36) / np.sum(k * k, 1),
        np.resize([0.52, 0.52, -1.04], n),
    )
    f = lambda x: weight @ ((q @ jnp.cos(x @ k.T)) ** 2 + (q @ jnp.sin(x @ k.T)) ** 2)
    return Workload(f, jnp.asarray(np.random.default_rng(0).uniform(0, 18.6, (n, 3))), 2)


def weights(*sizes: int) -> list[np.ndarray]:
    return [normal(a, b) / a**0.5 for a, b in itertools.pairwise(sizes)]


def network(layers: list[Any], h: jax.Array) -> jax.Array:
    for w in layers[:-1]:
        h = jax.nn.silu(h @ w + 0.1)
    return h @ layers[-1]


def _atoms(side: int) -> tuple[jax.Array, np.ndarray, np.ndarray]:
    """A shaken cubic lattice, and both ends of each directed pair: up to 18 for each atom."""
    x = np.indices((side,) * 3).reshape(3, -1).T + 0.02 * normal(side**3, 3)
    pairs = near_pairs(x, 1.58)
    return jnp.asarray(x), *np.r_[pairs, pairs[:, ::-1]].T


def _radial(d: jax.Array, count: int) -> jax.Array:
    r = jnp.linalg.norm(d, axis=1, keepdims=True)
    return jnp.exp(-8 * (r - np.linspace(0.8, 1.6, count)) ** 2) * (1 + jnp.cos(np.pi * r / 1.6))


def message_training(side: int) -> tuple[Callable, Any, jax.Array]:
    """The energy of weights and positions, then some of each."""
    x, i, j = _atoms(side)
    layers = [(weights(8, w, 16), weights(16, w, 16)) for w in (16, 17)]

    def energy(params, x):
        basis, h = _radial(x[j] - x[i], 8), jnp.ones((len(x), 16))
        for edge, update in params[0]:
            h = h + network(update, jax.ops.segment_sum(h[j] * network(edge, basis), i, len(x)) / 4)
        return network(params[1], h).sum()

    return energy, (layers, weights(16, 16, 1)), x


def descriptor_training(side: int) -> tuple[Callable, Any, jax.Array]:
    x, i, j = _atoms(side)

    def energy(params, x):
        return network(params, jax.ops.segment_sum(_radial(x[j] - x[i], 16), i, len(x)) / 4).sum()

    return energy, weights(16, 32, 32, 1), x


def message_passing(side: int = 6) -> Workload:
    """Two layers of a learned potential on side**3 atoms."""
    energy, params, x = message_training(side)
    return Workload(lambda x: energy(params, x), x, 2)


def descriptors(side: int = 8) -> Workload:
    """A network on each atom's sums of radial functions."""
    energy, params, x = descriptor_training(side)
    return Workload(lambda x: energy(params, x), x, 2)


def seismic(n: int = 48, steps: int = 120) -> Workload:
    """Geophysics: the traces at eight receivers, by the wave speed in each cell."""
    pulse = np.exp(-0.02 * (np.arange(steps) - 20.0) ** 2)

    def f(speed):
        def step(fields, kick):
            before, u = fields
            curvature = sum(jnp.roll(u, s, axis) for s in (1, -1) for axis in (0, 1)) - 4 * u
            after = (2 * u - before + speed**2 * curvature).at[n // 2, n // 2].add(kick)
            return (u, after), after[2, :: n // 8]

        return lax.scan(step, (jnp.zeros((n, n)),) * 2, pulse)[1][::10]

    return Workload(f, jnp.asarray(0.5 + 0.02 * normal(n, n)), 1)


def kalman(steps: int = 500) -> Workload:
    """Econometrics: a state-space model's likelihood, by its transition matrix."""
    seen, readings = normal(2, 4), normal(steps, 2)

    def f(a):
        def step(belief, y):
            mean, spread = a @ belief[0], a @ belief[1] @ a.T + 0.1 * jnp.eye(4)
            error, s = y - seen @ mean, seen @ spread @ seen.T + jnp.eye(2)
            det = s[0, 0] * s[1, 1] - s[0, 1] * s[1, 0]
            inverse = (jnp.trace(s) * jnp.eye(2) - s) / det
            gain = spread @ seen.T @ inverse
            after = mean + gain @ error, spread - gain @ seen @ spread
            return after, error @ inverse @ error + jnp.log(det)

        return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), readings)[1].sum()

    return Workload(f, jnp.asarray(0.3 * normal(4, 4)), 2)


def softmax_regression(n: int = 2000) -> Workload:
    """Statistics: the likelihood of n samples with 40 features and 10 classes, by the weights."""
    features, labels = normal(n, 40), np.arange(n) % 10
    f = lambda w: -jax.nn.log_softmax(features @ w)[np.arange(n), labels].sum()
    return Workload(f, jnp.asarray(0.1 * normal(40, 10)), 2)


def denoiser(n: int = 32) -> Workload:
    """Imaging: three convolutions of 24 channels. A pixel reads the 7 x 7 around it."""
    filters = [0.1 * normal(b, a, 3, 3) for a, b in itertools.pairwise((1, 24, 24, 1))]

    def f(image):
        h = image[None, None]
        for own in filters:
            h = jnp.tanh(lax.conv(h, own, (1, 1), "SAME"))
        return image - h[0, 0]

    return Workload(f, jnp.asarray(normal(n, n)), 1)


def sinkhorn(n: int = 150) -> Workload:
    """Optimal transport: where 30 scalings send each of n points, by their positions."""
    targets = 0.3 * normal(n + 1, 2)[1:]

    def f(x):
        kernel = jnp.exp(-jnp.sum((x[:, None] - targets) ** 2, -1))
        v = lax.fori_loop(0, 30, lambda _, v: 1 / (1 / (kernel @ v) @ kernel), jnp.ones(n))
        return (kernel * v) @ targets / (kernel @ v)[:, None]

    return Workload(f, jnp.asarray(0.3 * normal(n, 2)), 1)


def volatility(steps: int = 5000) -> Workload:
    """Finance: the likelihood of a GARCH model, by its four parameters."""
    returns = normal(steps)

    def f(p):
        step = lambda h, r: (p[0] + p[1] * r * r + p[2] * h, jnp.log(h) + (r - p[3]) ** 2 / h)
        return lax.scan(step, 1.0, returns)[1].sum()

    return Workload(f, jnp.array([0.1, 0.1, 0.8, 0.0]), 2)


def epidemic(steps: int = 500) -> Workload:
    """Epidemiology: the misfit of an SEIR model under Runge-Kutta, by its rates and its start."""
    cases, h = np.abs(normal(steps)), 50 / steps

    def f(p):
        def rates(y):
            flows = jnp.stack([p[0] * y[0] * y[2], p[1] * y[1], p[2] * y[2]])
            return -jnp.diff(jnp.pad(flows, 1))

        def step(y, _):
            a = rates(y)
            b = rates(y + h / 2 * a)
            c = rates(y + h / 2 * b)
            return y + h / 6 * (a + 2 * b + 2 * c + rates(y + h * c)), y[2]

        return jnp.sum((lax.scan(step, p[3:], length=steps)[1] - cases) ** 2)

    return Workload(f, jnp.array([0.5, 0.2, 0.1, 0.9, 0.05, 0.05, 0.0]), 2)


def trajectory(steps: int = 500) -> Workload:
    """Molecular dynamics: the last kinetic energy of 32 Lennard-Jones atoms, by ε and σ."""
    i, j = np.triu_indices(32, 1)
    start = 1.1 * np.indices((4, 4, 2)).reshape(3, -1).T + 0.02 * normal(32, 3)

    def f(p):
        def energy(x):
            six = (p[1] ** 2 / jnp.sum((x[i] - x[j]) ** 2, axis=1)) ** 3
            return 4 * p[0] * jnp.sum(six**2 - six)

        def step(state, _):
            v = state[1] - jax.grad(energy)(state[0]) / steps
            return (state[0] + v / steps, v), None

        return jnp.sum(lax.scan(step, (start, 0 * start), length=steps)[0][1] ** 2) / 2

    return Workload(f, jnp.ones(2), 2)


def experts(tokens: int = 4) -> Workload:
    """Machine learning: one of sixteen networks, chosen by a `switch`."""
    layers = normal(16, 2, 128, 128) / 11
    networks = [lambda x, w=w: jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]) for w in layers]
    f = lambda x: lax.switch(jnp.argmax(x[0, :16]), networks, x)
    return Workload(f, jnp.asarray(normal(tokens, 128)), 1)


def unrolled_filter(steps: int = 10) -> Workload:
    """Estimation: the likelihood of a Kalman filter in a Python loop, by its two matrices."""

    def f(p):
        move, observe, mean, spread, total = p[:3], p[3:], jnp.zeros(3), jnp.eye(3), 0
        for reading in normal(steps, 2):
            mean, spread = move @ mean, move @ spread @ move.T + 0.1 * np.eye(3)
            noise, error = observe @ spread @ observe.T + np.eye(2), reading - observe @ mean
            gain = jnp.linalg.solve(noise, observe @ spread).T
            mean, spread = mean + gain @ error, spread - gain @ noise @ gain.T
            total += error @ jnp.linalg.solve(noise, error) + jnp.linalg.slogdet(noise)[1]
        return total

    return Workload(f, jnp.asarray(normal(5, 3) / 3), 2)


def conjugate_gradients(n: int = 200) -> Workload:
    """Numerical analysis: twenty steps of a solver in a Python loop, by the matrix's diagonal."""

    def f(k):
        diagonal = 2 + 0.1 * jax.nn.sigmoid(k)
        x, residual, direction = jnp.zeros(n), jnp.ones(n), jnp.ones(n)
        for _ in range(20):
            image = diagonal * direction - jnp.roll(direction, 1) - jnp.roll(direction, -1)
            length = residual @ residual / (direction @ image)
            x, after = x + length * direction, residual - length * image
            direction, residual = after + after @ after / (residual @ residual) * direction, after
        return x

    return Workload(f, jnp.asarray(normal(n)), 1)


def collocation(points: int = 1000) -> Workload:
    """Physics-informed learning: a PDE's residual at each point, by all the network's weights."""
    inside, edge, sizes = normal(points, 2), normal(points // 5, 2), (2, 24, 24, 1)

    def f(layers):
        u = lambda z: network(layers, z)[0]
        source = jax.vmap(lambda z: jnp.trace(jax.hessian(u)(z)) + u(z) ** 3)
        return jnp.concatenate([source(inside), 10 * jax.vmap(u)(edge)])

    flat, layers = ravel_pytree(weights(*sizes))
    return Workload(lambda w: f(layers(w)), flat, 1)


def registration(n: int = 64) -> Workload:
    """Medical imaging: the mismatch of two scans, by the control points of a smooth warp."""
    moving, fixed, grid = normal(n, n), normal(n, n).T, np.mgrid[:n, :n]

    def f(controls):
        places = grid + jax.image.resize(controls, grid.shape, "cubic")
        return jnp.sum((map_coordinates(moving, list(places), 1, "nearest") - fixed) ** 2)

    return Workload(f, jnp.asarray(normal(2, 12, 12)), 2)


def spin_glass(n: int = 1000) -> Workload:
    """Statistical physics: the mean-field free energy of spins that all act on each other."""
    coupling = normal(n, n) / n**0.5

    def f(fields):
        spins = jnp.tanh(fields)
        return jnp.sum(spins * fields - jnp.log(jnp.cosh(fields))) - spins @ coupling @ spins / 2

    return Workload(f, jnp.asarray(normal(n)), 2)


def _grounded_ring(weights):
    """Its Laplacian as a dense matrix, with every node also tied to the ground."""
    i = np.arange(len(weights))
    j = np.roll(i, 1)
    return (
        jnp.eye(len(i))
        .at[np.r_[i, j, i, j], np.r_[i, j, j, i]]
        .add(jnp.concatenate([weights, weights, -weights, -weights]))
    )


def truss(n: int = 300) -> Workload:
    """Structural design: the displacements from a dense solve, by the section of each bar."""
    f = lambda sections: jnp.sum(jnp.linalg.solve(_grounded_ring(sections**2), normal(n)) ** 2)
    return Workload(f, jnp.linspace(0.5, 1.5, n), 2)


def spanning_trees(n: int = 200) -> Workload:
    """Graphical models: the covariance of the edges of a random spanning tree."""
    f = lambda scores: jnp.linalg.slogdet(_grounded_ring(jnp.exp(scores)))[1]
    return Workload(f, jnp.asarray(normal(n)), 2)


def mean_field(n: int = 40) -> Workload:
    """Electronic structure: ten cycles of a self-consistent field, by each site's potential."""
    hopping = normal(n, n) + normal(n, n).T

    def f(potential: jax.Array) -> jax.Array:
        def cycle(_: int, density: jax.Array) -> jax.Array:
            orbitals = jnp.linalg.eigh(hopping + jnp.diag(density + potential))[1]
            return (density + jnp.sum(orbitals[:, : n // 2] ** 2, axis=1)) / 2

        return jnp.sum(lax.fori_loop(0, 10, cycle, jnp.full(n, 0.5)) ** 3)

    return Workload(f, 0.1 * jnp.asarray(normal(n)), 2)
