"""A scan's random numbers are drawn before it, and are the same numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close
from jax import lax, random

import simjac as sj
from simjac._engine import loops, tuning
from simjac._engine.jaxpr import jaxprs

STEPS, X = 20, np.linspace(0.5, 1, 3)


def carried_key(x, key):
    @jax.jit
    def step(state, _):
        key, own = random.split(state[1])
        kick = random.normal(own, (3,))
        return (jnp.sin(state[0]) + x * kick, key), kick

    (y, key), kicks = lax.scan(step, (x, key), length=STEPS)
    return y @ kicks[3] * random.uniform(key)


def coloured(x, key):
    def step(state, own):
        noise = 0.9 * state[1] + random.uniform(own, (3,))
        return (jnp.where(random.bernoulli(own), jnp.cos(state[0] * noise), x), noise), state[0]

    (_, noise), path = lax.scan(step, (x, jnp.zeros(3)), random.split(key, STEPS), reverse=True)
    return jnp.arange(STEPS) @ path @ noise


def counted(x, key):
    draw = lambda i: random.uniform(random.fold_in(key, i), (3,))
    return lax.fori_loop(0, STEPS, lambda i, y: jnp.sin(y + draw(i)) * x, x).sum()


def keyed_by_the_state(x, key):
    step = lambda y, _: (jnp.sin(y) + random.uniform(random.fold_in(key, y.argmax()), (3,)), None)
    return lax.scan(step, x, length=STEPS)[0].sum()


def drawn_first(f):
    function = jax.make_jaxpr(f)(X, random.key(0)).jaxpr
    (eqn,) = (own for own in function.eqns if own.primitive.name == "scan")
    return loops.drawn_first(eqn, [i for i, v in enumerate(eqn.invars) if v is function.invars[0]])


@pytest.mark.parametrize(
    ("f", "kind"), [(carried_key, "threefry2x32"), (coloured, "threefry2x32"), (counted, "rbg")]
)
def test_the_loop_that_moves_draws_nothing(f, kind):
    key = random.key(1, impl=kind)
    found, expected = (jax.jit(own.value_and_grad(f))(X, key) for own in (sj, jax))
    assert_close(np.hstack(found), np.hstack(expected))
    assert not jaxprs.contains(drawn_first(f).jaxpr.eqns[-1].params["jaxpr"], {"random_bits"})


def test_draws_stay_if_they_read_the_state_or_are_too_many(monkeypatch):
    assert drawn_first(keyed_by_the_state) is None
    monkeypatch.setattr(tuning, "MAX_DRAWN", STEPS)
    assert drawn_first(counted) is None
