"""The derivatives of `eigh`: its three modes, and its behaviour under every transformation."""

import warnings

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from linalg.spectra import (
    assert_every_mode,
    every_mode,
    hermitian,
    normal,
    positive_definite,
    precise,
    precise_eigh,
    true_derivatives,
    weight_of,
    with_spectrum,
)
from numpy.testing import assert_allclose

from simjac.linalg import DegeneracyWarning, eigh, eigvalsh

RNG = np.random.default_rng(0)
PAIR, APART = with_spectrum(RNG, [1, 1, 2, 3]), with_spectrum(RNG, [1, 1.5, 2, 3])
WEIGHTS, STEP = normal(RNG, (4, 4)), hermitian(normal(RNG, (4, 4)))


def subspace_loss(a, start, stop, **options):
    v = eigh(a, **options)[1][:, start:stop]
    return jnp.sum(WEIGHTS * (v @ v.T))


def true_subspace_derivatives(a, start, stop):
    def loss(t):
        v = precise_eigh(precise(a) + t * precise(STEP))[1]
        return sum(weight_of(WEIGHTS, v, j) for j in range(start, stop))

    return true_derivatives(loss)


def test_the_phase_is_differentiated_with_a_b_and_the_reference():
    rng = np.random.default_rng(1)
    a, da, db = hermitian(normal(rng, (3, 3, 3), complex))
    b, (reference, dr, weights) = (
        positive_definite(rng, 3, complex),
        normal(rng, (3, 3, 3), complex),
    )

    def loss(t):
        w, v = eigh(a + t * da, b + t * db, reference=reference + t * dr)
        return jnp.sum(weights * v * w).real

    def true_loss(t):
        w, v = precise_eigh(precise(a) + t * precise(da), precise(b) + t * precise(db))
        overlap = v.H * (precise(reference) + t * precise(dr))
        terms = (
            w[j] * mpmath.sign(overlap[j, j]) * precise(weights)[:, j].T * v[:, j] for j in range(3)
        )
        return mpmath.re(sum(term[0] for term in terms))

    assert_every_mode(every_mode(loss)(), true_derivatives(true_loss))


def test_the_default_phase_is_differentiated():
    a, step = hermitian(normal(np.random.default_rng(2), (2, 3, 3), complex))
    vectors = jax.jit(lambda t: eigh(a + t * step)[1])
    assert_allclose(jax.jacfwd(vectors)(0.0), (vectors(1e-6) - vectors(-1e-6)) / 2e-6, atol=1e-7)


def test_the_gradient_is_hermitian_as_jaxs_is():
    a = normal(np.random.default_rng(3), (4, 4), complex)
    gradient = lambda eigh: jax.jit(jax.grad(lambda a: jnp.sum(WEIGHTS * abs(eigh(a)[1]) ** 2)))(a)
    assert_allclose(gradient(eigh), gradient(jnp.linalg.eigh), atol=1e-12)


def test_mask_gives_a_projector_to_third_order():
    loss = lambda t: subspace_loss(PAIR + t * STEP, 0, 2, degenerate="mask")
    truth = true_subspace_derivatives(PAIR, 0, 2)
    assert_every_mode(every_mode(loss)(), truth)
    assert_allclose(jax.jit(jax.grad(jax.jacfwd(jax.grad(loss))))(0.0), truth[2], rtol=1e-9)


def test_an_isolated_vector_beside_a_pair_is_exact_at_third_order_inside_scan():
    def loss(t):
        step = lambda total, a: (total + subspace_loss(a + t * STEP, 3, 4), None)
        return jax.lax.scan(jax.checkpoint(step), 0.0, np.array([PAIR, PAIR]))[0]

    third = jax.jit(jax.jacfwd(jax.grad(jax.grad(loss))))(0.0)
    assert_allclose(third, 2 * true_subspace_derivatives(PAIR, 3, 4)[2], rtol=1e-9)


def test_nan_comes_with_a_warning_that_names_the_way_out():
    with pytest.warns(DegeneracyWarning, match="repeated.*matrix_function"):
        gradients = jax.vmap(jax.grad(lambda a: eigvalsh(a)[0]))(np.array([PAIR, APART]))
    assert np.isnan(gradients[0]).all() and np.isfinite(gradients[1]).all()


def test_a_good_loss_gets_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", DegeneracyWarning)
        assert_allclose(jax.grad(lambda a: jnp.sum(eigvalsh(a) ** 2))(PAIR), 2 * PAIR, atol=1e-13)


@pytest.mark.parametrize("derive", [jax.grad, jax.jacfwd])
def test_raise_is_an_error_under_jit_and_vmap_too(derive):
    gradient = derive(lambda a: eigvalsh(a, degenerate="raise")[0])
    with pytest.raises(ValueError, match="repeated"):
        gradient(PAIR)
    compiled = jax.jit(jax.vmap(gradient))
    assert np.isfinite(compiled(np.array([APART, APART]))).all()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="repeated"):
        jax.block_until_ready(compiled(np.array([APART, PAIR])))


def test_forward_mode_refuses_only_a_cluster_that_the_tangent_splits():
    push = jax.jit(lambda step: jax.jvp(eigh, (PAIR,), (step,))[1])
    dw, dv = push(STEP)
    assert np.isnan(dw[:2]).all() and np.isnan(dv[:, :2]).all()
    assert np.isfinite(dw[2:]).all() and np.isfinite(dv[:, 2:]).all()
    dw, dv = push(PAIR)
    assert_allclose(dw, [1, 1, 2, 3], atol=1e-13)
    assert_allclose(dv, 0, atol=1e-13)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("reference", [False, True])
def test_no_entry_of_a_written_out_root_gets_a_silent_zero(dtype, reference):
    identity = np.eye(5, dtype=dtype)

    def root(a):
        w, v = eigh(a, reference=identity if reference else None)
        entries = (v * jnp.sqrt(w)) @ v.conj().T
        return entries.imag[np.triu_indices(5, 1)] if dtype == "complex128" else entries

    assert np.isnan(jax.jit(jax.jacrev(root))(identity)).all()


def test_a_mixed_derivative_is_refused_where_only_the_first_passes_the_guard():
    def loss(s, t):
        w, v = eigh(PAIR + t * STEP)
        return jnp.sum(WEIGHTS * ((v * jnp.exp(s * w)) @ v.T))

    slope = lambda s: jax.grad(loss, 1)(s, 0.0)
    first, *mixed = jax.jit(lambda s: (slope(s), jax.grad(slope)(s), jax.jacfwd(slope)(s)))(0.0)
    assert abs(first) < 1e-13 and np.isnan(mixed).all()


@pytest.mark.parametrize(("dtype", "power"), [("float64", 900), ("float32", 90)])
def test_the_guards_are_independent_of_scale(dtype, power):
    def slopes(a):
        losses = lambda a: jnp.stack([subspace_loss(a, 0, 2), subspace_loss(a, 0, 1)])
        return jnp.sum(jax.jacrev(losses)(a) * STEP, axis=(1, 2))

    scales = 2.0 ** np.array([-power, 0, power])
    good, bad = jax.jit(jax.vmap(slopes))((scales[:, None, None] * PAIR).astype(dtype)).T
    truth = true_subspace_derivatives(PAIR, 0, 2)[0]
    assert_allclose(np.asarray(good) * scales, truth, rtol=200 * np.finfo(dtype).eps)
    assert np.isnan(bad).all()


def test_an_ill_conditioned_b_does_not_hide_a_cluster():
    rng = np.random.default_rng(4)
    root = with_spectrum(rng, [1e-3, 0.03, 1, 1])
    lowest = lambda a: eigvalsh(a, root @ root)[0]
    assert np.isnan(jax.jit(jax.grad(lowest))(root @ PAIR @ root)).all()


def test_a_large_float32_matrix_raises_no_false_alarm():
    a = hermitian(normal(np.random.default_rng(5), (300, 300)))
    gradient = lambda eigh, a: jax.jit(jax.grad(lambda a: jnp.sum(eigh(a)[1] ** 4)))(a)
    truth = gradient(jnp.linalg.eigh, a)
    assert_allclose(gradient(eigh, a.astype("float32")), truth, atol=2e-3 * np.abs(truth).max())
