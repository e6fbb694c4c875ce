"""Trains a ranking model under jit, drawing as negatives only items that a user has not chosen."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import simjac as sj

USERS, ITEMS, RANK, BATCH, TRIES = 300, 200, 8, 1024, 8

rng = np.random.default_rng(0)
taste = rng.normal(size=(USERS, 3)) @ rng.normal(size=(3, ITEMS))
chosen = sj.sparse.from_scipy(scipy.sparse.csr_array(taste > 1.5))


def sample(key):
    """Users, an item that each chose, one that they did not, and whether such a one was found."""
    first, second = jax.random.split(key)
    users, positives = jax.random.choice(first, chosen.indices, (BATCH,)).T
    candidates = jax.random.randint(second, (BATCH, TRIES), 0, ITEMS)
    unseen = ~sj.sparse.contains(chosen, users[:, None], candidates)
    negatives = candidates[jnp.arange(BATCH), unseen.argmax(axis=1)]
    return users, positives, negatives, unseen.any(axis=1)


def margins(model, users, positives, negatives):
    return jnp.sum(
        model["users"][users] * (model["items"][positives] - model["items"][negatives]), 1
    )


def loss(model, key):
    *triples, found = sample(key)
    return jnp.sum(found * jax.nn.softplus(-margins(model, *triples)))


@jax.jit
def step(model, key):
    return jax.tree.map(lambda x, slope: x - 0.05 * slope, model, jax.grad(loss)(model, key))


model = dict(users=rng.normal(0, 0.1, (USERS, RANK)), items=rng.normal(0, 0.1, (ITEMS, RANK)))
for key in jax.random.split(jax.random.key(0), 200):
    model = step(model, key)

users, positives, negatives, found = jax.jit(sample)(jax.random.key(1))
print(f"Negatives that the user had chosen: {np.sum(found & (taste[users, negatives] > 1.5))}")
print(
    f"Pairs ranked rightly: {np.mean(margins(model, users, positives, negatives)[found] > 0):.3f}"
)
