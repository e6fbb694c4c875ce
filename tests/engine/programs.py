"""Varied programs of one (6, 4) array with entries in (0.2, 0.9), by name."""

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import lax
from jax.experimental import sparse

RNG = np.random.default_rng(0)
X = RNG.uniform(0.2, 0.9, (6, 4))
W = RNG.normal(size=(4, 3))
WIDE = RNG.normal(size=(24, 40)) / 5
BANDED = np.eye(24, k=1) - 2 * np.eye(24) + np.eye(24, k=-1)
ROWS = np.array([0, 3, 3, 5, 1, 0, 2])
OTHERS = np.array([1, 2, 4, 0, 5, 4, 3])


def traced(indices, x):
    """The same integers, but known only at run time."""
    return indices + (x[0, 0] > 5).astype(int)


def spd(x):
    blocks = x.reshape(6, 2, 2)
    return blocks @ blocks.mT + jnp.diag(jnp.array([1.0, 3.0]))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(4 * x)


straight_through.defjvp(lambda p, t: (straight_through(*p), 3 * p[0] * t[0]))


@jax.custom_jvp
def row_norm(x):
    return jnp.sqrt(jnp.sum(x * x, -1))


row_norm.defjvp(lambda p, t: (row_norm(*p), 2 * jnp.sum(p[0] * t[0], -1) / row_norm(*p)))


@jax.custom_vjp
def doubled_backward(x, y):
    return jnp.sin(x) * y


doubled_backward.defvjp(
    lambda x, y: (doubled_backward(x, y), (x, y)),
    lambda saved, g: (2 * g * jnp.cos(saved[0]) * saved[1], g[::-1] * saved[0]),
)


def heat_step(u):
    return u + 0.1 * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) - 2 * u) + 0.05 * jnp.sin(u)


def embedded_atoms(x, i, j):
    r = jnp.linalg.norm(x[i] - x[j], axis=-1)
    density = jnp.zeros(6).at[i].add(jnp.exp(-r)).at[j].add(jnp.exp(-r))
    return -jnp.sqrt(density)


def newton_root(x):
    def step(state):
        return 0.5 * (state[0] + x / state[0]), state[1] + 1

    return lax.while_loop(lambda state: (state[1] < 20) & (state[0] != 0).all(), step, (x, 0))[0]


def python_loop(x):
    flat = x.ravel()
    for i in range(1, 12):
        flat = flat.at[i].set(flat[i] * jnp.cos(flat[i - 1]))
    return flat


def long_scan(x):
    return lax.scan(lambda c, t: (jnp.sin(c) + t * x, c[0]), x, jnp.linspace(0, 1, 30))


ELEMENTAL = {
    **{
        name: getattr(lax, name)
        for name in (
            "neg abs sign square exp expm1 log log1p sqrt rsqrt logistic erf sin cos tan asin acos "
            "atan sinh cosh tanh asinh atanh floor"
        ).split()
    },
    "acosh": lambda x: jnp.arccosh(1 + x),
    "integer_pow": lambda x: x**3 + x**-2 + x**0 + x**1,
    "pow": lambda x: x ** x[::-1] + x**1.7 + 2.0**x + x**2.0,
    "pow_integer_array": lambda x: (-x) ** jnp.arange(4),
    "atan2": lambda x: jnp.arctan2(x, x[::-1] - 0.5),
    "arithmetic": lambda x: (x + x[0]) * (x - x[:, :1]) / (1 + x[::-1]) / 3,
    "rem": lambda x: (5 * x) % x[::-1],
    "max_min": lambda x: jnp.maximum(x, x[::-1]) * jnp.minimum(x, 0.5),
    "max_of_ties": lambda x: jnp.maximum(x, x) + jnp.minimum(x, lax.stop_gradient(x)) ** 2,
    "abs_at_zero": lambda x: jnp.abs(x - lax.stop_gradient(x)),
    "comparisons": lambda x: (x > 0.5) * x + (x <= 0.4) * x**2 + ((x != 0.3) & ~(x >= 0.8)) * x**3,
    "where": lambda x: jnp.where(x > 0.5, x**2, jnp.sin(x[::-1])),
    "select_n": lambda x: lax.select_n((3 * x).astype(jnp.int32), x, x**2, jnp.exp(x)),
    "constant_mask": lambda x: jnp.where(X > 0.5, x**2, x[::-1]) * (X < 0.8),
    "overlapping_constant_masks": lambda x: (
        jnp.where(X > 0.4, x**2, 0.0) + jnp.where(X < 0.7, jnp.sin(x), 0.0)
    ),
    "reduce_sum": lambda x: jnp.sum(x * x, 1)[:, None] * jnp.sum(x, 0),
    "total": lambda x: jnp.sum(jnp.sin(x)) ** 2,
    "reduce_max": lambda x: x.max(1) * x.min(1) + x.max(),
    "reduce_max_of_ties": lambda x: jnp.stack([x, x, lax.stop_gradient(x)]).max(0) ** 2,
    "matmul": lambda x: jnp.tanh(x @ W) @ x[:3],
    "einsum": lambda x: jnp.einsum("bij,bkj->bik", x.reshape(2, 3, 4), x.reshape(2, 3, 4)),
    "dot": lambda x: x.ravel() @ jnp.sin(x.ravel()),
    "iota": lambda x: x * jnp.arange(4.0) + lax.broadcasted_iota(float, (6, 4), 0) * x**2,
    "device_put": lambda x: jax.device_put(x) ** 2,
    "stop_gradient": lambda x: x**2 * lax.stop_gradient(x),
    "nested_jit": lambda x: jax.jit(lambda a: jax.jit(jnp.sin)(a) * X)(x) * x,
    "convert": lambda x: (4 * x).astype(jnp.int32).astype(float) * x**2,
    "transpose": lambda x: x.reshape(2, 3, 4).transpose(2, 0, 1) ** 2,
    "reshape": lambda x: x.reshape(4, 6) * x.T,
    "strided_slice": lambda x: x[1::2, ::3] * x[::2, 1::2],
    "broadcast": lambda x: x[:, None, :] * jnp.sin(x)[None],
    "squeeze": lambda x: jnp.squeeze(x[:1, :, None]) ** 2,
    "operand_twice": lambda x: jnp.concatenate([x, x]) * jnp.concatenate([x * x, x + x]),
    "concatenate_pieces": lambda x: jnp.concatenate([x[0] ** 2, jnp.sin(x).ravel(), X[0]]) ** 2,
    "pad": lambda x: lax.pad(x, x[0, 0], [(1, -2, 1), (-1, 2, 0)]) ** 2,
    "rev": lambda x: x[::-1, ::-1] * x,
    "split": lambda x: jnp.prod(jnp.stack(jnp.split(x, 3)), 0),
    "stack_unstack": lambda x: jnp.stack([a * b for a, b in zip(x, jnp.unstack(x[::-1]))], 1),
    "gather": lambda x: x[ROWS] * x[OTHERS, ::-1],
    "gather_points": lambda x: x[ROWS, OTHERS % 4] ** 2,
    "scatter_add": lambda x: jnp.sin(x.at[ROWS].add(x[OTHERS] ** 2)),
    "tile": lambda x: jnp.tile(x, (2, 3)) ** 2,
}

INDEXING = {
    "gather_fill": lambda x: x.at[ROWS + 2].get(mode="fill", fill_value=2.0) ** 2,
    "gather_clip": lambda x: jnp.take(x, ROWS * 2, 0, mode="clip") ** 2,
    "take_along_axis": lambda x: jnp.take_along_axis(x, ROWS[:6, None] % 4, 1) ** 2,
    "scatter_set": lambda x: x.at[np.array([4, 1])].set(x[:2] ** 2) * x,
    "scatter_slice": lambda x: x.at[1:-1, 1:-1].add(x[2:, 2:] * x[:-2, :-2]),
    "scatter_sub": lambda x: x.at[ROWS].subtract(x[OTHERS] ** 2),
    "scatter_drop": lambda x: x.at[ROWS + 2].add(x[OTHERS] ** 2, mode="drop"),
    "scatter_mul": lambda x: x.at[np.array([4, 1])].mul(x[:2], unique_indices=True),
    "scatter_max": lambda x: x.at[ROWS].max(x[OTHERS] ** 2 + 0.2),
    "scatter_min": lambda x: x.at[ROWS].min(x[OTHERS] ** 2),
    "segment_sum": lambda x: jax.ops.segment_sum(x**2, ROWS[:6], 6) * x,
    "dynamic_slice": lambda x: lax.dynamic_slice(x, (5, 1), (3, 2)) ** 2,
    "dynamic_update": lambda x: lax.dynamic_update_slice(x, x[:2, :2] ** 2, (5, 1)) * x,
    "diagonals": lambda x: jnp.diag(x[0] ** 2) + jnp.trace(x) * jnp.triu(x[:4]),
    "traced_gather": lambda x: jnp.sin(x)[traced(ROWS, x)] * x[traced(OTHERS, x)],
    "traced_gather_points": lambda x: x[traced(ROWS, x), OTHERS % 4] ** 2,
    "traced_gather_columns": lambda x: (x * x[:, :1])[:, traced(ROWS % 4, x)],
    "traced_gather_fill": lambda x: x.at[traced(ROWS + 2, x)].get(mode="fill", fill_value=1.0) ** 2,
    "traced_gather_clip": lambda x: jnp.take(x, traced(3 * ROWS - 4, x), 0, mode="clip") ** 2,
    "traced_gather_reversed": lambda x: x[::-1][traced(ROWS, x)] ** 2,
    "traced_gather_twice": lambda x: (x[traced(ROWS, x)] ** 2)[traced(OTHERS, x)] ** 2,
    "traced_unsigned": lambda x: x[traced(ROWS, x).astype(jnp.uint8)] ** 2,
    "traced_scatter_add": lambda x: jnp.sin(x.at[traced(ROWS + 1, x)].add(x[OTHERS] ** 2)),
    "traced_scatter_set": lambda x: x.at[traced(np.array([4, 1, 9]), x)].set(x[:3] ** 2) * x,
    "traced_slice": lambda x: lax.dynamic_slice(x, (traced(5, x), traced(1, x)), (3, 2)) ** 2,
    "traced_update": lambda x: lax.dynamic_update_slice(x, x[:2] ** 2, (traced(3, x), 0)) * x,
    "traced_vmap": lambda x: jax.vmap(lambda row: row[jnp.argmax(row)] * row)(x),
    "sort": lambda x: jnp.sort(x, 0) * x,
    "argsort": lambda x: x[jnp.argsort(x[:, 0])] * x,
    "top_k": lambda x: lax.top_k(x, 2)[0] ** 2,
    "median": lambda x: jnp.median(x, 0) ** 2,
    "interp": lambda x: jnp.interp(x[0], jnp.linspace(0, 1, 6), x[:, 1] ** 2),
    "map_coordinates": lambda x: jsp.ndimage.map_coordinates(x, [4 * x[0], 3 * x[1]], 1),
}

STAGES = {
    "embedded_atoms": lambda x: embedded_atoms(x, ROWS, OTHERS),
    "embedded_atoms_traced": lambda x: embedded_atoms(x, traced(ROWS, x), traced(OTHERS, x)),
    "embedded_atoms_half_traced": lambda x: embedded_atoms(x, ROWS, traced(OTHERS, x)),
    "scatter_then_gather": lambda x: jnp.sin(jnp.zeros_like(x).at[ROWS].add(x[OTHERS] ** 2))[ROWS],
    "stencil_steps": lambda x: heat_step(heat_step(heat_step(x))),
    "boundary": lambda x: jnp.diff(jnp.pad(x**2, 1), 2, 0) ** 2,
    "edge_padding": lambda x: jnp.gradient(jnp.pad(x, 1, "edge") ** 2, axis=0),
    "parameter_groups": lambda x: jnp.tanh(x.ravel()[:12].reshape(3, 4) @ x[3] + x[4, :3]),
    "centred": lambda x: (x - x.mean()) ** 2,
    "centred_pairs": lambda x: ((x - x.mean())[ROWS] - (x - x.mean())[OTHERS]) ** 2,
    "normalised": lambda x: x / jnp.linalg.norm(x),
    "softmax": lambda x: jax.nn.softmax(x.ravel()),
    "logsumexp": lambda x: jsp.special.logsumexp(x, 1),
    "variance": lambda x: jnp.std(x, 0) * jnp.var(x),
    "network": lambda x: jnp.tanh(
        jnp.tanh(x.ravel() @ WIDE[:, :24] @ np.tile(WIDE, 5))[:40] @ WIDE.T
    ),
    "residual_network": lambda x: (
        x.ravel() + jnp.sin(jnp.tanh(x.reshape(1, 24) @ np.tile(WIDE, 5))[0, :24])
    ),
    "batched_network": lambda x: jnp.tanh(jnp.tanh(x @ WIDE[:4]) @ WIDE.T),
    "banded_matrix": lambda x: BANDED @ x.ravel() ** 2 + jnp.sin(x.ravel()) @ BANDED,
    "bcoo": lambda x: sparse.BCOO.fromdense(BANDED, nse=70) @ x.ravel() ** 2,
    "python_loop": python_loop,
    "many_scalars": lambda x: jnp.stack([a * b for a in x.ravel()[:12] for b in x[5]])[::-1] ** 2,
    "two_outputs": lambda x: {"a": jnp.sin(x[0]), "b": (jnp.sum(x**3), jnp.ones(2))},
}

OTHER = {
    "cumsum": lambda x: jnp.cumsum(x.ravel()) ** 2,
    "short_cumsum": lambda x: lax.cumsum(x**2, 1, reverse=True),
    "cumprod": lambda x: jnp.cumprod(x, 0) + jnp.cumprod(x.ravel()).reshape(6, 4),
    "cummax": lambda x: lax.cummax(x, 1) ** 2,
    "cumlogsumexp": lambda x: lax.cumlogsumexp(x, 0),
    "prod": lambda x: jnp.prod(x, 1) + jnp.prod(x + 0.5),
    "gamma": lambda x: jsp.special.gammaln(x) * jsp.special.digamma(x),
    "error_functions": lambda x: jsp.special.erfc(x) * jsp.special.erfinv(x),
    "bessel": lambda x: jsp.special.i0e(x) + jsp.special.i1(x),
    "cbrt_exp2": lambda x: jnp.cbrt(x) + jnp.exp2(x) + jnp.log2(x) + jnp.sinc(x),
    "activations": lambda x: jax.nn.relu(x - 0.5) * jax.nn.softplus(x) + jax.nn.gelu(x),
    "clip": lambda x: jnp.clip(x, 0.3, 0.7) ** 2 + lax.clamp(x[::-1] - 0.2, x, 0.6) ** 2,
    "hypot": lambda x: jnp.hypot(x, x[::-1]) + jnp.nan_to_num(x**2),
    "polyval": lambda x: jnp.polyval(x[0], x[1]),
    "cross": lambda x: jnp.cross(x[:, :3], x[::-1, 1:]),
    "convolve": lambda x: jnp.convolve(x.ravel(), x[0], "same"),
    "convolve_2d": lambda x: jsp.signal.convolve2d(x**2, W[:3], "full"),
    "strided_convolution": lambda x: lax.conv_general_dilated(
        x.reshape(1, 4, 6), x.reshape(4, 2, 3), (2,), [(1, 2)], (2,), (2,), feature_group_count=2
    ),
    "wide_convolution": lambda x: lax.conv(x[:, None], WIDE[:, None, :2], (1,), "SAME") ** 2,
    "average_pool": lambda x: lax.reduce_window(x**2, 0.0, lax.add, (3, 2), (2, 1), "SAME"),
    "max_pool": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 2), "VALID") ** 2,
    "fft": lambda x: jnp.abs(jnp.fft.fft(x)) ** 2,
    "spectral_filter": lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x**2) * (1j + W[0]), x.shape),
    "complex": lambda x: jnp.imag(jnp.exp(1j * x) * jnp.conj(x + 2j)[::-1] / (1 + 1j * x)),
    "complex_waves": lambda x: jnp.real(jnp.sin(z := x + 1j * x[::-1]) ** 3 / jnp.cos(z * 0.7j)),
    "complex_sum": lambda x: jnp.angle(jnp.exp(1j * x)[ROWS].sum(1)),
    "complex_fill": lambda x: jnp.abs(
        (x + 1j).at[ROWS + 2].get(mode="fill", fill_value=2 + 3j) + x[0]
    ),
    "complex_matmul": lambda x: jnp.real((x + 1j * x**2) @ (x.T - 1j)),
    "cholesky": lambda x: jnp.linalg.cholesky(spd(x)),
    "solve": lambda x: jnp.linalg.solve(spd(x), x[:, :2, None]),
    "shared_solve": lambda x: jnp.linalg.solve(x[:4] + 3 * jnp.eye(4), x.T),
    "inverse": lambda x: jnp.linalg.inv(spd(x)),
    "determinants": lambda x: jnp.linalg.det(spd(x)) + jnp.linalg.slogdet(x[:4] + jnp.eye(4))[1],
    "eigvalsh": lambda x: jnp.linalg.eigvalsh(spd(x)),
    "svd": lambda x: jnp.linalg.svd(x, compute_uv=False),
    "qr": lambda x: jnp.linalg.qr(x)[1],
    "random": lambda x: x**2 * jax.random.normal(jax.random.key(0), x.shape),
    "random_traced": lambda x: x**2 * jax.random.normal(jax.random.key(traced(3, x)), x.shape),
    "short_scan": lambda x: lax.scan(lambda c, row: (c * row, jnp.sin(c)), x[0], x, reverse=True),
    "long_scan": long_scan,
    "map": lambda x: lax.map(lambda row: row * row.sum(), x),
    "fori": lambda x: lax.fori_loop(0, 3, lambda i, u: heat_step(u).at[i].add(1.0), x),
    "cond": lambda x: lax.cond(x.sum() > 0, jnp.sin, lambda a: jnp.sqrt(-a), x),
    "switch": lambda x: jax.vmap(
        lambda a: lax.switch((3 * a[0]).astype(int), [jnp.sin, jnp.exp], a)
    )(x),
    "cond_of_scan": lambda x: lax.cond(x.sum() > 0, lambda a: long_scan(a)[0], jnp.cos, x),
    "checkpoint": lambda x: jax.checkpoint(lambda a: jnp.sin(a) * a[0])(x) ** 2,
    "custom_jvp": lambda x: straight_through(x) * x[::-1],
    "custom_jvp_of_rows": lambda x: jnp.sin(row_norm(x)) * row_norm(x.ravel()),
    "inner_grad": lambda x: jax.grad(lambda a: jnp.sum(embedded_atoms(a, ROWS, OTHERS)))(x),
}

REVERSE_ONLY = {
    "custom_vjp": lambda x: doubled_backward(x, x**2) * x,
    "custom_vjp_in_scan": lambda x: lax.scan(
        lambda c, _: (0.4 * doubled_backward(c, x) + x, None), x, length=20
    )[0],
}
FORWARD_ONLY = {
    "while": lambda x: newton_root(x) * x,
    "batched_while": lambda x: jax.vmap(newton_root)(x**2),
}
PROGRAMS = ELEMENTAL | INDEXING | STAGES | OTHER | REVERSE_ONLY | FORWARD_ONLY
