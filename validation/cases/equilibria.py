"""Sparse solves, roots, saddles and large free energies, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import simjac as sj
from validation import Value, case


@case
def chain_green_function():
    """The matrix (−1, 2 cosh θ, −1) has a determinant and an inverse in hyperbolic sines."""
    n, theta = 500, 0.02
    springs = scipy.sparse.diags_array([-1.0, 1.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))
    pattern = sj.sparse.from_scipy(springs)
    rows, cols = np.asarray(pattern.indices).T

    def ours(theta):
        data = jnp.where(rows == cols, 2 * jnp.cosh(theta), -1)
        a = type(pattern)((data, pattern.indices), shape=(n, n))
        column = sj.sparse.solve(a, np.eye(n)[100])
        return sj.sparse.logdet(a), column, sj.sparse.selected_inverse(a).data

    def truth(theta):
        sinh = lambda k: jnp.sinh(k * theta)
        green = lambda i, j: sinh(np.minimum(i, j) + 1) * sinh(n - np.maximum(i, j))
        whole = sinh(1) * sinh(n + 1)
        logdet = jnp.log(sinh(n + 1) / sinh(1))
        return logdet, green(np.arange(n), 100) / whole, green(rows, cols) / whole

    with_slopes = lambda f: jax.tree.leaves(jax.jit(lambda t: jax.jvp(f, (t,), (1.0,)))(theta))
    names = [name + end for end in ("", "-slope") for name in ("logdet", "solve", "inverse")]
    return dict(zip(names, map(Value, with_slopes(ours), with_slopes(truth))))


@case
def bratu():
    """u″ + λ exp u = 0 between cold walls peaks at 2 ln cosh t, where λ = 8 t² / cosh² t."""
    n, t = 401, 0.6
    walls = np.isin(np.arange(n), [0, n - 1])

    def numerov(u, rate):  # of fourth order in the spacing
        source = rate * jnp.exp(u)
        return source + jnp.pad(jnp.diff(u * (n - 1) ** 2 + source / 12, 2), 1)

    def peak(t):
        rate = 8 * t**2 / jnp.cosh(t) ** 2
        return sj.simulate.root(numerov, np.zeros(n), rate, fixed=walls)[n // 2]

    value, slope = jax.value_and_grad(peak)(t)
    return {"peak": Value(value, 2 * np.log(np.cosh(t))), "slope": Value(slope, 2 * np.tanh(t))}


@case
def stretched_sheet():
    """A neo-Hookean sheet between rollers, stretched by s, narrows to w² = 1 − 2 ln(s w)."""
    side, width = 16, 0.8
    stretch = np.exp((1 - width**2) / 2) / width
    grid = np.indices((side, side)).reshape(2, -1).T
    corner = np.flatnonzero(grid.max(axis=1) < side - 1)[:, None]
    cells = np.vstack([corner + [0, side, side + 1], corner + [0, side + 1, 1]])
    is_edge = (grid == 0) | (grid == side - 1)
    rest = grid + ~is_edge * np.random.default_rng(0).uniform(-0.2, 0.2, grid.shape)
    edges = rest[cells[:, 1:]] - rest[cells[:, :1]]
    inverse, area = np.linalg.inv(edges), np.linalg.det(edges) / 2
    rollers = is_edge & ((grid == 0) | [True, False])

    def energy(x):
        f = inverse @ (x[cells[:, 1:]] - x[cells[:, :1]])
        log_j = jnp.log(f[:, 0, 0] * f[:, 1, 1] - f[:, 0, 1] * f[:, 1, 0])
        return area @ (jnp.sum(f * f, axis=(1, 2)) / 2 - log_j + log_j**2)

    pulled = lambda s: sj.simulate.minimize(energy, rest * jnp.array([s, 1]), fixed=rollers)
    x, by_stretch = jax.jvp(pulled, (stretch,), (1.0,))
    narrowing = -width / (stretch * (1 + width**2))
    return {
        "nodes": Value(x, rest * [stretch, width]),
        "by-the-boundary": Value(by_stretch, rest * [1, narrowing]),
    }


@case
def ring_escape_rate():
    """A stiff ring of 800 beads leaves a double well as one, at a rate in sines and sinh.

    With springs k and a curvature c at every bead, the determinant of the Hessian is
    kⁿ (2 cosh nθ − 2), where c = 4k sinh²(θ/2). Vineyard's rate is a ratio of two of these.
    """
    n, kT, k = 800, 20.0, 40_000.0

    def energy(x, depth):
        return jnp.sum(k * (x - jnp.roll(x, 1)) ** 2 / 2 + depth * (x**2 - 1) ** 2 / 4)

    def log_rate(depth):
        noise = np.random.default_rng(0).normal(0, 1e-3, n)
        well = sj.simulate.minimize(energy, noise - 0.8, depth)
        top = sj.simulate.saddle(energy, noise - 0.2, depth)
        below, above = (
            sj.simulate.harmonic_free_energy(energy, x, 1.0, kT, saddle=x is top, params=(depth,))
            for x in (well, top)
        )
        return np.log(kT / (2 * np.pi)) - (above - below) / kT

    def truth(depth):
        in_well = jnp.sinh(n * jnp.arcsinh(jnp.sqrt(2 * depth / k) / 2))
        on_top = jnp.sin(n * jnp.arcsin(jnp.sqrt(depth / k) / 2))
        return jnp.log(jnp.sqrt(depth) / (2 * np.pi) * in_well / on_top) - n * depth / (4 * kT)

    found, expected = (jax.value_and_grad(f)(1.0) for f in (log_rate, truth))
    return dict(zip(("logarithm", "by-depth"), map(Value, found, expected)))
