"""The same functions through the engine, where small matrices become fused kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from linalg.spectra import hermitian, normal, with_spectrum
from numpy.testing import assert_allclose
from platforms import FUSED

import simjac as sj
from simjac.linalg import eigh, eigvalsh, matrix_function, polar, projector, spectral_sum


@pytest.mark.parametrize(
    ("n", "dtype", "backend"),
    [
        (2, "float64", FUSED),
        (3, "float64", FUSED),
        (3, "float32", FUSED),
        (3, "float64", "xla"),
    ],
)
def test_small_matrices_are_exact_at_every_gap(n, dtype, backend):
    rng, info = np.random.default_rng(n), np.finfo(dtype)
    gaps = np.r_[0, 0, np.logspace(-17, -1, 65)]
    a = np.array([with_spectrum(rng, [1, 1 + gap, 3][:n]) for gap in gaps])
    a[0], weights = np.diag([1.0, 1, 3][:n]), hermitian(normal(rng, (n, n)))

    def loss(a, c):
        w, v = eigh(a)
        weighted = jnp.sum(v * (weights.astype(dtype) @ v), axis=-2)
        return jnp.sum(c[0] * weighted[:, :2] + c[1] * w[:, :2] ** 2 + c[2] * (w * weighted)[:, :2])

    derivative = sj.grad(loss, backend=backend)
    gradient = lambda *c: derivative(a.astype(dtype), np.array(c, dtype))
    w, v = np.linalg.eigh(a)
    pair = v[..., :2] @ v[..., :2].swapaxes(1, 2)
    turning = pair @ weights @ (np.eye(n) - pair)
    resolvent = np.linalg.inv(a @ pair - 3 * np.eye(n))
    of_projector = 2 * hermitian(resolvent @ turning)
    exact = 1e-9 if info.bits == 64 else 1e-4
    assert_allclose(gradient(1, 1, 0), of_projector + 2 * a @ pair, atol=exact)

    # The last term is v f(w) v^T, written out.
    truth = pair @ weights @ pair + 2 * hermitian(a @ resolvent @ turning)
    assert_allclose(gradient(0, 0, 1), truth, atol=1e-8 if info.bits == 64 else 1e-2)


@pytest.mark.parametrize(
    ("name", "f", "n"),
    [
        ("eigh", lambda a: eigh(a)[1], 3),
        ("eigh", jax.vmap(lambda a: eigvalsh(a, jnp.diag(jnp.arange(1.0, 5)))), 4),
        ("matrix_function", lambda a: matrix_function(jnp.exp, a), 3),
        ("spectral_sum", lambda a: spectral_sum(jnp.exp, a), 3),
        ("projector", jax.vmap(lambda a: projector(a, 0, 1)), 3),
        ("polar", lambda a: polar(a)[0], 3),
    ],
)
def test_a_batch_has_a_block_diagonal_jacobian(name, f, n):
    a = normal(np.random.default_rng(0), (20, n, n))
    expected = jax.jit(jax.jacfwd(f))(a).reshape(-1, a.size)
    found = sj.jacobian(f, sparse=True)(a)
    assert found.nse <= expected.size // len(a)
    assert_allclose(found.todense(), expected, atol=1e-10)
    plan = sj.explain(f, a)
    assert name in plan.rules and not plan.fallbacks


@pytest.mark.parametrize("order", ["forward", "reverse", "markowitz"])
def test_a_jacobian_is_exact_wherever_reverse_mode_is(order):
    a = with_spectrum(np.random.default_rng(1), [1, 1, 2, 3])

    def written_out(t):
        v = eigh(a + t[0] * jnp.diag(jnp.arange(4.0)))[1][:, :2]
        return v @ v.T

    made_for_it = lambda t: projector(a + t[0] * jnp.diag(jnp.arange(4.0)), 0, 2)
    expected = jax.jit(jax.jacfwd(made_for_it))(np.zeros(1))
    assert_allclose(sj.jacobian(written_out, order=order)(np.zeros(1)), expected, atol=1e-12)


def test_a_batch_has_a_block_diagonal_hessian_at_repeated_eigenvalues():
    rng = np.random.default_rng(2)
    a = np.array([with_spectrum(rng, [1, 1, top]) for top in np.linspace(2, 3, 20)])

    def energy(a):
        return jnp.sum(spectral_sum(jnp.log, a)) + jnp.sum(eigh(a)[1][:, 0, 2] ** 2)

    found = sj.hessian(energy, sparse=True)(a)
    assert found.nse <= 20 * 81
    step = hermitian(normal(rng, a.shape))
    gradient = jax.jit(jax.grad(energy))
    expected = (gradient(a + 1e-5 * step) - gradient(a - 1e-5 * step)) / 2e-5
    assert_allclose(found @ step.ravel(), expected.ravel(), atol=1e-7)


def test_raise_reaches_the_user_from_a_fused_kernel():
    gradient = sj.grad(lambda a: jnp.sum(eigvalsh(a, degenerate="raise")[:, 0]))
    assert np.isfinite(gradient(np.tile(np.diag([1.0, 2, 3]), (50, 1, 1)))).all()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="repeated"):
        jax.block_until_ready(gradient(np.tile(np.eye(3), (50, 1, 1))))
