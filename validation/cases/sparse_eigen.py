"""Sparse eigenproblems with repeated eigenvalues. Plain JAX must go dense, or wrap SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg
from jax.experimental.sparse import BCOO

import simjac as sj
from validation import Derivative, Value, case, load, plain
from validation.collected import collected


def lowest(a, k, m=None, tol=0):
    return sj.linalg.eigsh(a, k, m, which="SA", tol=tol)


def lowest_by_dense(a, k, m=None):
    w, v = plain.eigh(a.todense(), None if m is None else m.todense())
    return w[:k], v[:, :k]


def lowest_by_scipy(a, k):
    """The usual wrapper: SciPy's vectors, frozen, and their Rayleigh quotients."""

    def vectors(dense):
        start = np.random.default_rng(0).normal(size=len(dense))
        return scipy.sparse.linalg.eigsh(np.array(dense), k, which="SA", tol=1e-8, v0=start)[1]

    like = jax.ShapeDtypeStruct((a.shape[0], k), a.dtype)
    v = jax.pure_callback(vectors, like, jax.lax.stop_gradient(a.todense()))
    return jnp.sum(v * (a @ v), axis=0), v


def assembled(blocks, nodes, n):
    """The sum of a block for each row of `nodes`. A node numbered n is left out."""
    places = np.stack(np.broadcast_arrays(nodes[:, :, None], nodes[:, None, :]), axis=-1)
    places[(places == n).any(axis=-1)] = n
    return BCOO((blocks.ravel(), places.reshape(-1, 2)), shape=(n, n))


@case
def eigsh_ring():
    """The three lowest eigenvalues of a ring, of which SciPy's eigsh drops one at tol=1e-8."""

    def total(solve, x, given):
        # Each node has two edges, which share its entry of the identity.
        blocks = x[:, None, None] * np.array([[1, -1], [-1, 1]]) + np.eye(2) / 2
        return jnp.sum(solve(assembled(blocks, given.edges, len(x)), 3)[0])

    return collected("eigsh-ring", total, lambda a, k: lowest(a, k, tol=1e-8), lowest_by_scipy)


@case
def membrane():
    """A square membrane in bilinear elements, whose second and third modes coincide."""
    data = load("physics")["membrane"]
    side, direction = data["elements_per_side"], np.array(data["direction"])
    n, ones = (side - 1) ** 2, np.ones(side**2)
    number = np.pad(np.arange(n).reshape(side - 1, side - 1), 1, constant_values=n)
    i, j = (np.array(data["element_centres"]) * side).astype(int).T
    nodes = np.stack([number[i + a, j + b] for a in (0, 1) for b in (0, 1)], axis=1)
    probe = number[tuple(round(x * side) for x in data["probe_node"])]
    k, m = np.array([[1, -1], [-1, 1]]) * side, np.array([[2, 1], [1, 2]]) / (6 * side)
    stiffness = assembled(ones[:, None, None] * (np.kron(k, m) + np.kron(m, k)), nodes, n)
    mass = lambda density: assembled(density[:, None, None] * np.kron(m, m), nodes, n)

    def check(loss, truth, along=False, count=3, **options):
        def through(solve):
            density = (lambda x: 1 + x * direction) if along else (lambda x: x)
            return lambda x: loss(*solve(stiffness, count, mass(density(x))))

        at = np.zeros(1) if along else ones
        truth = truth and np.reshape(truth, at.shape)
        return Derivative(through(lowest), at, truth, through(lowest_by_dense), **options)

    pair, weight = (lambda w, v: w[1] + w[2]), (lambda w, v: jnp.sum(v[probe, 1:3] ** 2))

    def pair_along(t):
        return pair(*lowest(stiffness, 3, mass(1 + t * direction)))

    return {
        "eigenvalues": Value(lowest(stiffness, 10, mass(ones))[0], data["eigenvalues"], 1e-11),
        "first": check(lambda w, v: w[0], data["grad_w0"]),
        "pair": check(pair, data["grad_w1_plus_w2"]),
        "probe": check(weight, data["dprobe_weight"], True, value=data["probe_weight_modes_1_2"]),
        "one-of-pair": check(lambda w, v: w[1], None, True),
        "cut-pair": check(lambda w, v: w[1], None, True, count=2),
        "curvature": Value(
            sj.hessian(pair_along)(0.0), data["second_derivative_w1_plus_w2"], 0, atol=1e-4
        ),
    }
