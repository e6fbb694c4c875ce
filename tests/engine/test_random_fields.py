"""Energies of several stages on one graph, whose loops keep meeting the same loads.

To try new seeds for some minutes: PYTHONPATH=.:tests python -m engine.test_random_fields 10
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import check_hessian
from fuzzing import fuzz

NODES = 70
ENDS = np.random.default_rng(0).integers(NODES, size=(2, 4 * NODES))
PAIRWISE = (
    lambda a, b: jnp.sin(a * b) * b,
    lambda a, b: a * b,
    lambda a, b: a - b,
    lambda a, b: jnp.exp(-jnp.sum((a - b) ** 2, -1, keepdims=True)) * a,
    lambda a, b: jnp.where(a > b + 0.1234, a * a * b, 0),
    lambda a, b: a * jax.lax.stop_gradient(b) * b,
    lambda a, b: jax.scipy.special.erfc(a * b[..., ::-1]),
)


def random_energy(seed):
    """Of a field on the nodes, and of the ends of the edges as a traced argument."""

    def energy(x, traced):
        rng, fields = np.random.default_rng(seed), [x]
        pick = lambda options: options[rng.integers(len(options))]
        ends = pick([ENDS, ENDS, ENDS, traced])
        for _ in range(rng.integers(1, 4)):
            a, b, g = fields[-1], pick(fields), pick(PAIRWISE)
            edges = g(a[ends[0]], b[ends[1]])
            stages = [
                jnp.zeros_like(a).at[ends[0]].add(edges),
                jnp.zeros_like(a).at[ends[1]].add(edges),
                jnp.zeros_like(a).at[ends[0]].add(edges).at[ends[1]].add(-edges),
                jnp.sum(g(a[:, None], b[None]), pick([0, 1])) / NODES,
                g(a, jnp.roll(b, pick([0, 1]), 0)),
                g(a, pick([b.mean(0), b[0]])),
                jnp.sort(a * b[0] + 1e-3 * np.arange(NODES)[:, None] ** 0.5, 0),
            ]
            fields.append(pick(stages))
        a, b = fields[-1], pick(fields)
        return jnp.sum(pick([a * b, a * b, a * x, a * a / 2, a + b * b, jnp.cos(a) * b]))

    return energy


def check(seed):
    x = np.random.default_rng(seed).uniform(-1, 1, (NODES, 1 + seed % 3))
    check_hessian(random_energy(seed), x, ENDS, backend="auto" if seed % 7 else "xla")


@pytest.mark.parametrize("seed", range(16))
def test_random_energy(seed):
    check(seed)


def on_edges(x):
    return jnp.zeros(NODES).at[ENDS[0]].add(jnp.sin(x[ENDS[0]] * x[ENDS[1]] ** 2))


@pytest.mark.parametrize(
    "energy",
    [
        lambda x: x @ on_edges(x),
        lambda x: on_edges(x) @ on_edges(on_edges(x)),
        lambda x: x @ jnp.sin(x[:, None] * x**2).sum(1),
    ],
)
def test_a_sum_weighted_by_its_own_input(energy):
    """The weight is the sum's adjoint, and so has a derivative that the other side lacks."""
    check_hessian(energy, np.random.default_rng(0).normal(size=NODES))


if __name__ == "__main__":
    fuzz(check)
