"""Ordinary programs from further fields, against JAX's own products.

    python -m benchmarks.programs [--large] [name ...]

Each is written as its users would. A product is one jitted JVP of the function, or of its gradient
for a Hessian. Colouring needs at least as many products as the longest row has entries, or for a
Jacobian as the longest column has, if that is fewer. `--large` runs ten times the size.
"""

import argparse
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import simjac as sj
from benchmarks.fields import Problem
from benchmarks.measure import best_time, differentiated


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape)


def spatial_field(sites: int = 2000, near: int = 8) -> Problem:
    """Geostatistics: a Gaussian process given each site's neighbours, with a range that varies."""
    places = np.arange(sites)[:, None] / 4 + 0.3 * _normal(sites, 2)
    sets = np.arange(sites - near + 1)[:, None] + np.arange(near)
    distances = np.linalg.norm(places[sets, None] - places[sets[:, None]], axis=-1)
    observed = _normal(sites)[sets]

    def conditional(log_range, distance, y):
        covariance = jnp.exp(-distance * jnp.exp(-(log_range[:, None] + log_range) / 2))
        factor = jnp.linalg.cholesky(covariance + 0.5 * jnp.eye(near))
        residual = jax.scipy.linalg.solve_triangular(factor, y, lower=True)[-1]
        return residual**2 / 2 + jnp.log(factor[-1, -1])

    f = lambda x: jax.vmap(conditional)(x[sets], distances, observed).sum()
    return Problem(f, jnp.asarray(0.1 * _normal(sites)), 2)


def discrete_choice(people: int = 5000) -> Problem:
    """Econometrics: a logit likelihood, in which each person has their own set of options."""
    counts = np.random.default_rng(0).integers(2, 9, people)
    person, chosen = np.repeat(np.arange(people), counts), np.cumsum(counts) - 1

    def f(utility):
        shifted = utility - jax.ops.segment_max(utility, person, people)[person]
        totals = jax.ops.segment_sum(jnp.exp(shifted), person, people)
        return jnp.sum(jnp.log(totals) - shifted[chosen])

    return Problem(f, jnp.asarray(_normal(len(person))), 2)


def thin_films(coatings: int = 2000, layers: int = 24) -> Problem:
    """Optics: the reflectance of each of many coatings, by a scan of complex transfer matrices."""
    indices = np.resize([2.3 + 0.01j, 1.45], layers)

    def through(matrix, layer):
        thickness, n = layer
        cos, sin = jnp.cos(2 * np.pi * n * thickness), jnp.sin(2 * np.pi * n * thickness)
        return matrix @ jnp.array([[cos, -1j * sin / n], [-1j * n * sin, cos]]), None

    def reflectance(thicknesses):
        matrix, _ = lax.scan(through, jnp.eye(2, dtype=complex), (thicknesses, indices))
        b, c = matrix @ jnp.array([1, 1.52])
        return jnp.abs((b - c) / (b + c)) ** 2

    return Problem(jax.vmap(reflectance), jnp.asarray(0.14 + 0.02 * _normal(coatings, layers)), 1)


def kinetics(cells: int = 2000, species: int = 20, reactions: int = 60) -> Problem:
    """Combustion: mass-action rates from matrices of orders, in cells that diffuse along a line."""
    rng, eye = np.random.default_rng(0), np.eye(species)
    used, made = eye[rng.integers(species, size=(2, 2, reactions))].sum(1)
    constants = rng.uniform(0.5, 2, reactions)

    def f(c):
        rates = constants * jnp.prod(c[:, None] ** used, axis=-1)
        return rates @ (made - used) + jnp.diff(jnp.pad(c, ((1, 1), (0, 0)), "edge"), 2, axis=0)

    return Problem(f, jnp.asarray(rng.uniform(0.5, 1.5, (cells, species))), 1)


def plasticity(points: int = 5000) -> Problem:
    """Metal forming: the stress at each point, from a few Newton steps on the plastic flow."""
    normal = np.r_[np.ones(3), np.zeros(3)]
    stiffness = 1.5 * np.outer(normal, normal) + np.diag(1 + normal)
    deviator = np.diag(2 - normal) - np.outer(normal, normal) / 3
    equivalent = lambda stress: jnp.sqrt(1.5 * stress @ deviator @ stress)

    def stress(strain):
        trial = stiffness @ strain

        def residual(z):
            flow = z[6] * stiffness @ jax.grad(equivalent)(z[:6])
            return jnp.append(z[:6] - trial + flow, equivalent(z[:6]) - 2 + jnp.exp(-z[6]))

        newton = lambda _, z: z - jnp.linalg.solve(jax.jacfwd(residual)(z), residual(z))
        returned = lax.fori_loop(0, 4, newton, jnp.append(trial, 0.0))[:6]
        return jnp.where(equivalent(trial) > 1, returned, trial)

    return Problem(jax.vmap(stress), jnp.asarray(0.3 * _normal(points, 6)), 1)


def tracking(series: int = 1000, steps: int = 20) -> Problem:
    """Signal processing: the likelihoods of Kalman filters, each with its own noise levels."""
    motion, sensor = np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(2, 4)

    def likelihood(noise, readings):
        def step(state, reading):
            mean, spread = (
                motion @ state[0],
                motion @ state[1] @ motion.T + jnp.exp(noise[0]) * np.eye(4),
            )
            total = sensor @ spread @ sensor.T + jnp.diag(jnp.exp(noise[1:]))
            gain, miss = jnp.linalg.solve(total, sensor @ spread).T, reading - sensor @ mean
            cost = miss @ jnp.linalg.solve(total, miss) + jnp.linalg.slogdet(total)[1]
            return (mean + gain @ miss, spread - gain @ sensor @ spread), cost

        return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), readings)[1].sum()

    f = lambda x: jax.vmap(likelihood)(x, _normal(series, steps, 2)).sum()
    return Problem(f, jnp.asarray(0.3 * _normal(series, 3)), 2)


def element_loop(elements: int = 20_000) -> Problem:
    """Heat conduction, as a textbook assembles it: one quadratic element after another."""
    nodes = jnp.asarray(2 * np.arange(elements)[:, None] + np.arange(3))
    stiffness = np.array([[7, -8, 1], [-8, 16, -8], [1, -8, 7]]) / 3

    def residual(u):
        def add(e, total):
            own = u[nodes[e]]
            return total.at[nodes[e]].add((1 + own[1] ** 2) * stiffness @ own)

        return lax.fori_loop(0, elements, add, jnp.zeros_like(u)).at[0].multiply(2)

    return Problem(residual, jnp.asarray(_normal(2 * elements + 1)), 1)


def plate(points: int = 6400) -> Problem:
    """Structures: the energy of a von Kármán plate, with one-sided differences at its edges."""

    def energy(fields):
        (ux, uy), (vx, vy), (wx, wy) = map(jnp.gradient, fields)
        (wxx, wxy), wyy = jnp.gradient(wx), jnp.gradient(wy, axis=1)
        a, b, shear = ux + wx**2 / 2, vy + wy**2 / 2, uy + vx + wx * wy
        bending = (wxx + wyy) ** 2 - 1.4 * (wxx * wyy - wxy**2)
        return jnp.sum(a**2 + b**2 + 0.6 * a * b + 0.35 * shear**2 + 0.01 * bending)

    return Problem(energy, jnp.asarray(_normal(3, *[int(points**0.5)] * 2)), 2)


def oscillators(pairs: int = 1_000_000) -> Problem:
    """Networks: Kuramoto's model over all pairs, with an adjacency matrix that is mostly zeros."""
    n = int(pairs**0.5)
    links = (np.random.default_rng(0).uniform(size=(n, n)) < 6 / n) * 1.0

    def rates(phase):
        lag = phase - phase[:, None]
        return jnp.sum(links * jnp.sin(lag) / (2 + jnp.cos(lag)), axis=1)

    return Problem(rates, jnp.asarray(_normal(n)), 1)


def stored_orbit(steps: int = 2000) -> Problem:
    """Astronomy: a leapfrog that fills its arrays row by row, by where it starts."""

    def orbit(start):
        def step(i, state):
            x, v = state
            v = v.at[i + 1].set(v[i] - 20 / steps * x[i] / jnp.linalg.norm(x[i]) ** 3)
            return x.at[i + 1].set(x[i] + 20 / steps * v[i + 1]), v

        x, v = (jnp.zeros((steps + 1, 3)).at[0].set(own) for own in start)
        return lax.fori_loop(0, steps, step, (x, v))[0]

    return Problem(orbit, jnp.array([[1, 0, 0.1], [0, 1.1, 0.0]]), 1)


PROGRAMS = [spatial_field, discrete_choice, thin_films, kinetics, plasticity, tracking]
PROGRAMS += [element_loop, plate, oscillators, stored_orbit]


def row(name: str, problem: Problem) -> str:
    f, x, order, args = problem
    derive = sj.hessian if order == 2 else sj.jacobian
    ours, started = derive(jax.jit(f), sparse=True), time.perf_counter()
    matrix = sj.sparse.to_scipy(ours(x, *args)).tocsr()
    setup, function = time.perf_counter() - started, differentiated(problem)
    v = jnp.asarray(_normal(*x.shape, 1)[..., 0])
    product = jax.jit(lambda x, v, *args: jax.jvp(lambda x: function(x, *args), (x,), (v,))[1])
    expected = np.ravel(product(x, v, *args))
    error = np.abs(matrix @ np.ravel(v) - expected).max() / np.abs(expected).max()
    if not error < 1e-9:
        raise AssertionError(f"{name}: wrong answer, which differs from JAX's by {error:.1e}.")
    seconds = best_time(lambda: ours(x, *args), 0.3)
    ratio = seconds / best_time(lambda: product(x, v, *args), 0.3)
    longest = min(np.diff(own.indptr).max() for own in (matrix, matrix.tocsc()))
    figures = f"{matrix.nnz:,} | {setup:.1f} | {seconds * 1e3:.2f} | {ratio:.1f} | {longest}"
    return f"| `{name}` | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="by default, all")
    parser.add_argument("--large", action="store_true", help="at ten times the size")
    options, known = parser.parse_args(), {make.__name__: make for make in PROGRAMS}
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown programs {sorted(unknown)}; choose from {list(known)}")
    # With no thread to spare, jaxlib 0.10.2 deadlocks in its own product of `spatial_field`.
    os.environ["PJRT_NPROC"] = str((os.cpu_count() or 1) + 6)
    jax.config.update("jax_enable_x64", True)
    print("| Program | Entries | Set-up, s | Run, ms | In products | Longest row or column |")
    print("|---|---|---|---|---|---|")
    for name in options.names or known:
        size = known[name].__defaults__[0] * (10 if options.large else 1)
        print(row(name, known[name](size)), flush=True)


if __name__ == "__main__":
    main()
