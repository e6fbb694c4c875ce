"""A dense matrix takes no more arithmetic or memory than it needs. Values come from JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from platforms import needs_cpu

import simjac as sj
from simjac._engine import tuning

RNG = np.random.default_rng(8)
N = 120
A, X = RNG.normal(size=(N, N)) / 11, RNG.normal(size=N)
THIRD = A[: N // 3, : N // 3]


def energy_of_spins(x, couplings):
    spins = jnp.sin(x.reshape(-1, 3))
    return jnp.sum(spins * (couplings @ spins))


def with_a_branch(x, a):
    y = a @ jnp.sin(x)
    return jnp.where(y > 0, jnp.sqrt(y), x)


LAYERS = {
    "quadratic form": (lambda x, a: jnp.tanh(x) @ a @ jnp.tanh(x), A),
    "three vectors": (energy_of_spins, THIRD),
    "between stencils": (lambda x, a: jnp.diff(a @ jnp.sin(x - jnp.roll(x, 1))) * x[1:], A),
    "wide, from the left": (lambda x, a: jnp.exp(x**2 @ a[:, : N - 9] / 9), A),
    "Rayleigh quotient": (lambda x, a: x @ a @ x / (x @ x), A),
    "between softmaxes": (lambda x, a: jax.nn.softmax(a[:-9] @ jax.nn.softmax(x)), A),
    "three axes": (lambda x, a: jnp.einsum("ikj,ji->k", a, jnp.cos(x).reshape(8, 15)) ** 2,
                   A.reshape(15, N, 8)),
}  # fmt: skip


def derivatives(f, a):
    if jax.eval_shape(f, X, a).ndim:
        return sj.jacobian, jax.jacrev
    return sj.hessian, jax.hessian


@pytest.fixture
def whole_layers(monkeypatch):
    """So small a matrix would be written out, or left to JAX's products."""
    monkeypatch.setattr(tuning, "LEAST_REPLACED_NS", np.inf)
    small = {kind: own._replace(weighted=0) for kind, own in tuning.BUDGETS.items()}
    monkeypatch.setattr(tuning, "BUDGETS", small)


@needs_cpu
@pytest.mark.parametrize("name", LAYERS)
def test_a_fixed_matrix_is_not_multiplied_by_a_sparse_one_as_if_dense(whole_layers, name):
    f, a = LAYERS[name]
    ours, theirs = derivatives(f, a)
    expected, lowered = jax.jit(theirs(f))(X, a), jax.jit(ours(f)).lower(X, a)
    assert_close((compiled := lowered.compile())(X, a), expected)
    assert compiled.cost_analysis()["flops"] < N**3 / 4
    assert "while" not in lowered.as_text()  # whose steps would not be counted
    assert_close(summed(ours(lambda x: f(x, a), sparse=True)(X)), expected)


@needs_cpu
def test_xla_does_not_multiply_fixed_matrices_while_it_compiles():
    """That takes it seconds at a side of 500."""
    d, u = RNG.normal(size=(300, 300)), RNG.normal(size=300)
    compiled = jax.jit(sj.jacobian(lambda u: d @ (d @ u) + u**3)).lower(u).compile()
    assert_close(compiled(u), d @ d + np.diag(3 * u**2))
    assert compiled.cost_analysis()["flops"] > 3 * len(u) ** 3  # the spare plan has two


def test_a_fixed_matrix_passes_masks_and_further_derivatives(whole_layers):
    def safe(x, a):
        y = a @ jnp.sin(x)
        return jnp.where(y > 0, jnp.sqrt(jnp.where(y > 0, y, 1)), x)

    loss = lambda derivative, f: lambda x, a: jnp.vdot(A, derivative(f)(x, a))
    both = lambda *args: jax.jit(jax.value_and_grad(loss(*args), (0, 1)))(X, A)
    jax.tree.map(assert_close, both(sj.jacobian, with_a_branch), both(jax.jacfwd, safe))


@needs_cpu
def test_a_few_entries_are_added_to_a_block_in_place():
    x, f = RNG.normal(size=400), jax.nn.softmax
    compiled = jax.jit(sj.jacobian(f)).lower(x).compile()
    assert_close(compiled(x), np.diag(f(x)) - np.outer(f(x), f(x)))
    assert compiled.memory_analysis().temp_size_in_bytes < x.size * x.nbytes / 4


def gyration(x):
    centred = x.reshape(-1, 3) - x.reshape(-1, 3).mean(0)
    return centred.T @ centred / len(centred)


def misfit(x):
    """Kabsch's least squared distance to a structure, over rotations and reflections."""
    centred = x.reshape(-1, 3) - x.reshape(-1, 3).mean(0)
    covariance = centred.T @ A[:, :3]
    return jnp.sum(centred**2) - 2 * jnp.linalg.svd(covariance, compute_uv=False).sum()


@needs_cpu
def test_a_small_tensor_of_long_sums_is_written_out():
    x = RNG.normal(size=3 * N)
    f = lambda x: jnp.sum(gyration(jnp.where(x > 0, jnp.sqrt(x), x)) ** 2)
    safe = lambda x: jnp.sum(gyration(jnp.where(x > 0, jnp.sqrt(abs(x)), x)) ** 2)
    assert "dot_general" not in jax.jit(sj.grad(f)).lower(x).as_text()
    assert_close(sj.hessian(f)(x), jax.jit(jax.hessian(safe))(x))


@needs_cpu
def test_thin_blocks_are_joined_before_they_are_multiplied(monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_REPLACED_NS", np.inf)
    x = RNG.normal(size=3 * N)
    lowered = jax.jit(sj.hessian(misfit)).lower(x)
    assert_close(lowered.compile()(x), jax.jit(jax.hessian(misfit))(x))
    assert lowered.as_text().count("dot_general") < 24  # 39, pair by pair
