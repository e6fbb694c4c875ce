"""Programs that mask a NaN or an infinite slope inside, before or after an operation left whole.

Each takes `keep`, and then x. `keep(ok, y)` is y, or for JAX's sake y with ones where not `ok`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

X = np.array([0.5, -1.0, 0.7, -0.2, 0.9, 0.3])
STEPS = 20
RNG = np.random.default_rng(0)
DATA = RNG.normal(size=(STEPS, 3, 2))
DATA[[3, 4, 11], [0, 2, 1]] = np.nan
SEEN = np.isfinite(DATA)


def as_written(ok, y):
    return y


def guarded(ok, y):
    return jnp.where(ok, y, 1.0)


def loop(step, x):
    return lax.scan(lambda c, _: (0.9 * c + 0.1 * step(c), None), x, None, STEPS)[0]


def root(keep, x):
    return jnp.where(x > 0, jnp.sqrt(keep(x > 0, x)), 0.3 * x)


def root_of(keep, bounded, x):
    """The root of something that is zero where x is negative."""
    return jnp.sqrt(bounded) if keep is as_written else jnp.sqrt(guarded(x > 0, x)) * (x > 0)


def in_the_step(keep, x):
    return loop(lambda c: root(keep, c) + 0.1 * c[::-1], x)


def after_the_loop(keep, x):
    step = lambda c: jnp.stack([jnp.sqrt(c[0]), jnp.sin(c[1, ::-1])])
    roots, others = loop(step, jnp.stack([keep(x > 0, x), x]))
    return jnp.where(x > 0, roots, 0) + others


def before_the_loop(keep, x):
    floor = jnp.maximum(x, 0)
    return loop(lambda c: jnp.sin(c[::-1] * root_of(keep, floor, x)), x)


def in_the_next_step(keep, x):
    def step(carry, own):
        (c, lagged, was_seen), (y, seen) = carry, own
        c = 0.9 * c + 0.1 * jnp.where(was_seen, lagged, 0)
        return (c, jnp.sin(c * keep(seen, y)), seen), None

    return lax.scan(step, (x, x, x < 2), (DATA.reshape(STEPS, 6), SEEN.reshape(STEPS, 6)))[0][0]


def in_the_outputs(keep, x):
    def step(c, y):
        return jnp.sin(c[::-1] + x), (c - y) ** 2 * x[0]

    errors = lax.scan(step, x, keep(SEEN, DATA).reshape(STEPS, 6))[1]
    return jnp.where(SEEN.reshape(STEPS, 6), errors, 0).mean(0)


def under_a_maximum(keep, x):
    return loop(lambda c: root_of(keep, jnp.clip(c, 0, 9), c) + 0.1 * c[::-1], x)


def under_a_rule(keep, x):
    return loop(lambda c: root_of(keep, jax.nn.relu(c), c) + 0.1 * c[::-1], x)


def under_a_boolean(keep, x):
    return loop(lambda c: (c > 0) * jnp.sqrt(keep(c > 0, c)) + 0.1 * c[::-1], x)


def under_a_reduction(keep, x):
    def step(c):
        sizes = jnp.maximum(c, 0)
        return jnp.sin(c * jnp.max(jnp.sqrt(keep(c > 0, sizes)) - 9 * (c <= 0)))

    return loop(step, x)


def overwritten(keep, x):
    inside = np.arange(6) > 0
    return loop(lambda c: jnp.sqrt(keep(inside, (c - c[0]) ** 2 + inside)).at[0].set(0.5), x)


def pooled(keep, x):
    roots = jnp.sqrt(keep(x > 0, x * x * (1 + jnp.sign(x)))) - 9 * (x < 0)
    return jnp.tile(lax.reduce_window(roots, -np.inf, lax.max, (2,), (2,), "VALID"), 2)


def padded_rows(keep, x):
    def step(h, own):
        y, seen = own
        new = jnp.tanh(keep(seen, y) @ x[:4].reshape(2, 2) + h[::-1] * x[4:])
        return jnp.where(seen, new, h), None

    return lax.scan(step, x.reshape(3, 2), (DATA, SEEN))[0].ravel()


def padded_pairs(keep, x):
    i, j = np.array([[0, 1, 2, 0], [1, 2, 0, 0]])

    def forces(c):
        d = c.reshape(3, 2)[i] - c.reshape(3, 2)[j]
        r2 = (d * d).sum(1, keepdims=True)
        pull = jnp.where(r2 > 0, d * lax.rsqrt(keep(r2 > 0, r2)), 0)
        return jnp.zeros((3, 2)).at[i].add(pull).ravel()

    return loop(forces, x)


def dense_algebra(keep, x):
    def step(c, own):
        y, seen = own[0], own[1].all()
        y = keep(seen, y)
        solved = jnp.linalg.solve(jnp.eye(2) * 9 + y.T @ y, c.reshape(2, 3)).ravel()
        return jnp.where(seen, c + jnp.fft.fft(solved * y.ravel()).real, jnp.sin(c)), None

    return lax.scan(step, x, (DATA, SEEN))[0]


def nested(keep, x):
    inner = jax.checkpoint(lambda c: in_the_step(keep, c))
    return loop(lambda c: lax.cond(c[0] > 0.55, inner, lambda c: root(keep, c), c), x)


def mapped_while(keep, x):
    step = lambda c: (c[0] + 1, 0.9 * c[1] + 0.1 * root_of(keep, jnp.maximum(c[1], 0), c[1]))
    one = lambda n, c: lax.while_loop(lambda c: c[0] < n, step, (0, c))[1]
    return jax.vmap(one)(np.array([2, 5]), x.reshape(2, 3)).ravel()


def running_sum(keep, x):
    seen = np.arange(24) < 21
    totals = jnp.cumsum(jnp.sqrt(keep(seen, jnp.tile(x**2, 4) * np.where(seen, 1, -1))))
    return jnp.where(seen, totals, 0).reshape(4, 6).mean(0)


def convolution(keep, x):
    seen = np.arange(40) != 9
    signal = keep(seen, np.where(seen, np.cos(np.arange(40)), np.nan))
    filtered = jnp.convolve(signal, jnp.tile(x, 3), "valid")
    return jnp.where(np.arange(23) > 9, jnp.tanh(filtered), 0)[-18:].reshape(3, 6).sum(0)


def matrix_polynomial(keep, x):
    seen = np.arange(13)[:, None] != 4
    rows = jnp.sqrt(keep(seen, jnp.resize(x**2, (13, 13)) * np.where(seen, 1, -1)))
    other = jnp.resize(x, (13, 13))
    product = lax.cond(x[0] > 0, lambda: rows @ other * rows, lambda: rows + other)
    return jnp.where(seen, product, 0).mean(0)[:6]


def iterative_solve(keep, x):
    product = lambda v: (2 + root(keep, x)) * v + 0.1 * v[::-1]
    return jax.scipy.sparse.linalg.cg(product, jnp.sin(x), tol=1e-14)[0]


def on_devices(keep, x):
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("d",), (jax.sharding.AxisType.Auto,))
    inner = lambda own: in_the_step(keep, own) * lax.psum(root(keep, own), "d")
    return jax.shard_map(inner, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))(x)


PROGRAMS = [
    in_the_step, after_the_loop, before_the_loop, in_the_next_step, in_the_outputs,
    under_a_maximum, under_a_rule, under_a_boolean, under_a_reduction, padded_rows, padded_pairs,
    dense_algebra, nested, mapped_while, running_sum, convolution, matrix_polynomial,
    overwritten, pooled, iterative_solve, on_devices,
]  # fmt: skip
