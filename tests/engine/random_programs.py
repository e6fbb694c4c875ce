"""Seeded random programs: chains of operations on arrays of changing shape."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

LENGTHS = (1, 2, 3, 3, 4, 5, 9, 19, 37)
# From 64 lanes on, more axes are unrolled and more products stay sparse.
LONG_LENGTHS = (1, 2, 3, 3, 4, 6, 8, 17, 64, 70, 131)


@jax.custom_jvp
def _steeper(a):
    return jnp.sin(a)


@jax.custom_vjp
def _sine(a):
    return jnp.sin(a)


_steeper.defjvps(lambda t, _, a: 2 * jnp.cos(a) * t)
_sine.defvjp(lambda a: (jnp.sin(a), a), lambda a, g: (jnp.cos(a) * g,))

UNARY = (
    jax.nn.relu,
    _steeper,
    _sine,
    lambda a: -0.7 * a,
    lambda a: jnp.clip(a, -0.412, 0.534),
    lambda a: jax.scipy.special.gammaln(2 + a * a),
    lambda a: a * (np.arange(a.size).reshape(a.shape) % 3),
    lambda a: jnp.where(_every(2, a), 0.25, a),
    jnp.sin,
    jnp.tanh,
    jnp.arcsinh,
    jax.nn.softplus,
    jax.nn.sigmoid,
    jax.scipy.special.erfc,
    lambda a: a * a,
    lambda a: jnp.abs(a - 0.123),
    lambda a: jnp.log1p(a * a),
    lambda a: jnp.sqrt(1 + a * a),
    lambda a: jnp.exp(1j * a).imag,
    lambda a: a + 0.3 * lax.stop_gradient(a),
    jax.checkpoint(jnp.cos),
    jax.jit(lambda a: jnp.exp(-a * a)),
)
BINARY = (
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    lambda a, b: a / (2 + b * b),
    lambda a, b: jnp.maximum(a, b + 0.0123),
    lambda a, b: jnp.arctan2(a, 2 + b * b),
    lambda a, b: jnp.where(a > 0.321, b * a, jnp.sin(b)),
    lambda a, b: jnp.where(_every(3, a), a * b, 0) + jnp.where(_every(2, a) | ~_every(3, a), a, b),
    lambda a, b: lax.cond(a.ravel()[0] > 0.321, jnp.add, jnp.multiply, a, b),
)


def _every(step, like):
    return np.arange(like.size).reshape(like.shape) % step == 0


def _indices(rng, length, count, zero):
    """Sometimes traced, and sometimes negative or out of range."""
    reach = length + 2 * (rng.random() < 0.3)
    found = rng.integers(-reach, reach, count)
    return found + zero if rng.random() < 0.4 else found


def _fitted(rng, b, shape):
    """Something made of `b` that broadcasts to `shape`."""
    return jnp.resize(b, tuple(n if rng.random() < 0.75 else 1 for n in shape))


def _solved(a):
    """A batch of 2 x 2 systems."""
    rows = jnp.resize(a, (len(a), 6))
    matrices = jnp.sin(rows[:, :4]).reshape(-1, 2, 2) + 3 * np.eye(2)
    return jnp.linalg.solve(matrices, rows[:, 4:, None])


def _step(rng, a, b, zero, lengths):
    pick = lambda options: options[rng.integers(len(options))]
    a = jnp.moveaxis(a, int(rng.integers(a.ndim)), 0) if a.ndim else a[None]
    n, count, mode = len(a), pick(lengths), pick(("clip", "fill"))
    steps = [
        *[lambda: pick(UNARY)(a)] * 4,
        *[lambda: pick(BINARY)(a, _fitted(rng, b, a.shape))] * 7,
        lambda: a[int(rng.integers(n)) :: pick((1, 2, -1))],
        lambda: a[int(rng.integers(n))],
        lambda: jnp.roll(a, int(rng.integers(n)), 0) - a,
        lambda: a.reshape(pick([d for d in range(1, a.size + 1) if a.size % d == 0]), -1),
        lambda: jnp.concatenate([a, jnp.resize(b, (pick(lengths), *a.shape[1:])), a[:1]]),
        lambda: jnp.stack([a, jnp.sin(a), jnp.resize(b, a.shape)], pick((0, -1))),
        lambda: lax.pad(a, 0.5, [(1, 2, pick((0, 1)))] + [(0, 0, 0)] * (a.ndim - 1)),
        lambda: a.mean(0),
        lambda: a - a.mean(),
        lambda: (a + 1e-3 * np.arange(a.size).reshape(a.shape)).max(0),
        lambda: jnp.tensordot(a, jnp.resize(b, (n, pick(lengths))), (0, 0)) / n,
        lambda: a[..., None] * jnp.resize(b, pick(lengths)),
        *[lambda: a.at[_indices(rng, n, count, zero)].get(mode=mode, fill_value=0.5)] * 2,
        *[
            lambda: a.at[_indices(rng, n, count, zero)].add(
                jnp.resize(b, (count, *a.shape[1:])), mode=mode
            )
        ]
        * 2,
        lambda: a.at[_indices(rng, n, 1, zero)].set(jnp.resize(b, a.shape[1:])),
        lambda: a.at[::2].add(jnp.resize(b, a[::2].shape)),
        lambda: lax.dynamic_slice_in_dim(a, _indices(rng, n, 1, zero)[0], (n + 1) // 2),
        lambda: jnp.sort(a + 1e-3 * np.arange(a.size).reshape(a.shape), 0),
        lambda: jnp.cumsum(a, 0) / n,
        lambda: jnp.fft.fft(a, axis=0).real / n,
        lambda: lax.scan(lambda c, row: (jnp.sin(c + row), c), a[0], a)[1],
        lambda: lax.fori_loop(0, pick((2, 20)), lambda i, c: 0.9 * jnp.sin(c) + 0.1 * a, a),
        lambda: lax.map(lambda row: row * jnp.sum(jnp.cos(row)) / row.size, a),
        lambda: a.at[0].set(0.0).at[-1].multiply(0.5),
        lambda: a.at[1:].add(a[:-1]).at[:-1].add(-jnp.sin(a[1:])),
        lambda: jnp.pad(a, [(1, 1)] + [(0, 0)] * (a.ndim - 1), pick(("wrap", "edge", "reflect"))),
        lambda: jnp.diff(a, axis=0, prepend=0.0),
        lambda: jnp.convolve(a.ravel(), jnp.resize(b, 3), "same"),
        lambda: jnp.tensordot(np.eye(count, n) - 0.5 * np.eye(count, n, 1), a, 1),
        lambda: jnp.tril(a.reshape(n, -1)),
        lambda: jax.nn.softmax(a, 0),
        lambda: jnp.prod(jnp.cos(a / n), 0),
        lambda: jnp.sqrt(0.1 + jnp.sum(a * a, -1, keepdims=True) / a.shape[-1]) * a,
        lambda: jnp.cross(jnp.resize(a, (n, 3)), jnp.resize(b, (n, 3))[::-1]),
        lambda: a[:, None] - a[_indices(rng, n, (n, 3), zero) % n],
        lambda: jnp.take_along_axis(a, _indices(rng, n, a.shape, zero) % n, 0),
        lambda: jax.ops.segment_sum(a, _indices(rng, count, n, zero), count) / np.sqrt(n),
        lambda: lax.dynamic_update_slice_in_dim(a, a[:2] ** 2, _indices(rng, n, 1, zero)[0], 0),
        lambda: lax.top_k(a.ravel() + 1e-3 * np.arange(a.size), min(count, a.size))[0],
        lambda: _solved(a),
    ]
    return pick(steps)()


def random_program(seed, steps=9, long=False):
    """(f, x), where f(x, zero) takes a traced integer 0 from which it makes traced indices."""
    rng = np.random.default_rng(seed)
    lengths, most = (LONG_LENGTHS, 2500) if long else (LENGTHS, 600)
    x = rng.uniform(-1, 1, (rng.choice(lengths[-3 * long :]), rng.choice(lengths[:6])))

    def f(x, zero):
        rng, made = np.random.default_rng(seed + 1), [x]
        while len(made) <= steps:
            value = _step(rng, made[-1], made[rng.integers(len(made))], zero, lengths)
            if value.size <= most:
                made.append(value)
        return jnp.concatenate([made[-1].ravel(), made[rng.integers(len(made))].ravel()])

    return f, x
