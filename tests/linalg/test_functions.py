"""Matrix functions, spectral sums, projectors and polar factors, against mpmath."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg
from linalg.spectra import (
    adjoint,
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

from simjac.linalg import DegeneracyWarning, matrix_function, polar, projector, spectral_sum

GAPS = [0, 1e-15, 1e-12, 1e-8, 1e-6, 1e-4, 2e-3, 1e-2, 0.3]
RNG = np.random.default_rng(0)
STEP, WEIGHTS = hermitian(normal(RNG, (4, 4))), normal(RNG, (4, 4))


def closing(dtype=float):
    rng = np.random.default_rng(1)
    return [with_spectrum(rng, [1, 1 + gap, 1 + 2.5 * gap, 3], dtype) for gap in GAPS]


def true_function_derivatives(f, a, step=STEP):
    """Of the weighted entries of f(a + t step), where f also gets t."""

    def loss(t):
        w, v = precise_eigh(precise(a) + t * precise(step))
        return mpmath.re(sum(f(w[j], t) * weight_of(WEIGHTS, v, j) for j in range(len(w))))

    return true_derivatives(loss)


@pytest.mark.parametrize(
    ("dtype", "rtol"), [("float64", 1e-10), ("complex128", 1e-10), ("float32", 1e-4)]
)
def test_a_matrix_function_that_closes_over_the_variable(dtype, rtol):
    step = hermitian(normal(np.random.default_rng(2), (4, 4), dtype))

    def loss(t, a):
        return jnp.sum(WEIGHTS * matrix_function(lambda w: w ** (t - 0.5), a + t * step)).real

    derive, zero = every_mode(loss), np.finfo(dtype).dtype.type(0)
    for a in closing(dtype):
        truth = true_function_derivatives(lambda w, t: w ** (t - 0.5), a, step)
        assert_every_mode(derive(a, zero=zero), truth, rtol)


def test_a_propagator_is_complex_valued():
    def loss(t, a):
        rate = -1j * (2 + t)
        return jnp.sum(WEIGHTS * matrix_function(lambda w: jnp.exp(rate * w), a + t * STEP)).imag

    derive = every_mode(loss)
    for a in closing()[::3]:
        truth = true_function_derivatives(lambda w, t: -1j * mpmath.exp(-1j * (2 + t) * w), a)
        assert_every_mode(derive(a), truth)


@jax.custom_vjp
def reverse_only_sine(x):
    return jnp.sin(x)


reverse_only_sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))


@pytest.mark.parametrize(
    ("f", "true_f", "spectrum"),
    [
        (jnp.log, mpmath.log, [1e-12, 2e-12, 2e-12, 1]),
        (lambda w: 1 / w, lambda w: 1 / w, [-1, -1, 1, 2]),
        (jnp.sign, mpmath.sign, [-1, -1e-9, 1e-9, 2]),
        (jnp.abs, abs, [-1, -1e-7, 2e-7, 2]),
        (lambda w: jnp.tanh(1e6 * w), lambda w: mpmath.tanh(1e6 * w), [-1e-6, 0, 1e-10, 1]),
        (lambda w: jnp.exp(w) - 1, mpmath.expm1, [1e-10, 1e-10 + 1e-20, 2e-10, 3e-10]),
        (reverse_only_sine, mpmath.sin, [1, 1, 1 + 1e-9, 2]),
    ],
    ids=["graded", "pole", "jump", "kink", "sharp", "cancelling", "custom_vjp"],
)
def test_awkward_functions(f, true_f, spectrum):
    a = np.diag(np.array(spectrum, float))
    loss = lambda t: jnp.sum(WEIGHTS * matrix_function(f, a + t * STEP))
    found = jax.jit(lambda t: jax.jvp(jax.grad(loss), (t,), (1.0,)))(0.0)
    assert_allclose(found, true_function_derivatives(lambda w, t: true_f(w), a)[:2], rtol=1e-8)


def test_a_coefficient_that_starts_at_zero():
    a = closing()[-1]
    f = lambda t: lambda w: w + t * jnp.sin(20 * w)
    loss = lambda t: jnp.sum(WEIGHTS * matrix_function(f(t), a + t * STEP))
    truth = true_function_derivatives(lambda w, t: w + t * mpmath.sin(20 * w), a)
    assert_allclose(jax.jit(jax.hessian(loss))(0.0), truth[1], rtol=1e-9)


def test_third_order():
    loss = lambda t, a: jnp.sum(WEIGHTS * matrix_function(jnp.log, a + t * STEP))
    third = jax.jit(jax.jacfwd(jax.jacfwd(jax.grad(loss))))
    for a in closing():
        truth = true_function_derivatives(lambda w, t: mpmath.log(w), a)[2]
        assert_allclose(third(0.0, a), truth, rtol=1e-8)


def test_a_large_second_derivative_goes_row_by_row():
    rng = np.random.default_rng(3)
    a = with_spectrum(rng, np.repeat(np.linspace(1, 2, 35), 3))
    step, weights = hermitian(normal(rng, (2, 105, 105)))
    loss = lambda t: jnp.sum(weights * matrix_function(lambda w: 1 / w, a + t * step))
    inverse = np.linalg.inv(a)
    truth = 2 * np.sum(weights * (inverse @ step @ inverse @ step @ inverse))
    for derive in (jax.jacfwd, jax.grad):
        assert_allclose(jax.jit(derive(jax.grad(loss)))(0.0), truth, rtol=1e-9)


def test_a_derivative_past_the_limit_is_refused():
    loss = lambda t: matrix_function(jnp.exp, t * jnp.eye(2100))[0, 0]
    with pytest.raises(ValueError, match="limit"):
        jax.jit(jax.hessian(loss)).lower(1.0)


def test_a_parameter_for_each_matrix():
    batch, times = np.array(closing()), np.linspace(-1, 1, len(GAPS))
    one = lambda t, a: matrix_function(lambda w: jnp.exp(t * w), a)
    values, rates = jax.jit(jax.vmap(lambda t, a: (one(t, a), jax.jacrev(one)(t, a))))(times, batch)
    expected = scipy.linalg.expm(times[:, None, None] * batch)
    assert_allclose(values, expected, atol=1e-12)
    assert_allclose(rates, batch @ expected, atol=1e-12)


def test_a_function_may_close_over_a_python_float_that_is_differentiated():
    partition = lambda beta: spectral_sum(lambda w: jnp.exp(-beta * w), np.diag([1.0, 2.0]))
    np.testing.assert_allclose(jax.grad(partition)(1.0), -np.exp(-1) - 2 * np.exp(-2))


def test_a_function_is_traced_afresh_when_its_closure_changes():
    power = {"value": 2}
    f = lambda w: w ** power["value"]
    assert spectral_sum(f, np.diag([1.0, 2.0])) == 5
    power["value"] = 3
    assert spectral_sum(f, np.diag([1.0, 2.0])) == 9


@pytest.mark.parametrize("dtype", [float, complex])
def test_generalised_sums_and_projectors(dtype):
    rng = np.random.default_rng(4)
    b = positive_definite(rng, 4, dtype)
    root, (da, db) = np.linalg.cholesky(b), hermitian(normal(rng, (2, 4, 4), dtype))

    def loss(t, a):
        pencil = a + t * da, b + t * db
        total = spectral_sum(lambda w: jnp.log(w + t * t + t), *pencil)
        return total + jnp.sum(WEIGHTS * projector(pencil[0], 0, 3, pencil[1])).real

    derive = every_mode(loss)
    for standard in closing(dtype)[::2]:
        a = hermitian(root @ standard @ adjoint(root))

        def true_loss(t, a=a):
            w, v = precise_eigh(precise(a) + t * precise(da), precise(b) + t * precise(db))
            total = sum(mpmath.log(x + t * t + t) for x in w)
            return total + sum(weight_of(WEIGHTS, v, j) for j in range(3))

        assert_every_mode(derive(a), true_derivatives(true_loss))


def test_the_log_determinant_to_fourth_order():
    a = closing()[0]
    derivative = lambda t: spectral_sum(jnp.log, a + t * STEP)
    for derive in (jax.grad, jax.jacfwd, jax.grad, jax.jacfwd):
        derivative = derive(derivative)
    truth = -6 * np.trace(np.linalg.matrix_power(np.linalg.solve(a, STEP), 4))
    assert_allclose(jax.jit(derivative)(0.0), truth, rtol=1e-9)


def test_projector_ranges_read_like_slices():
    a = np.diag([3.0, 1.0, 1.0, 2.0])
    for start, stop, kept in ((2, 3, [3]), (-1, None, [0]), (0, -1, [1, 2, 3]), (1, 1, [])):
        assert_allclose(projector(a, start, stop), np.diag(np.isin(range(4), kept)), atol=1e-15)


def test_a_projector_between_two_clusters():
    a = with_spectrum(np.random.default_rng(5), [0, 0, 1, 1 + 1e-13])
    loss = lambda t: jnp.sum(WEIGHTS * projector(a + t * STEP, 2, 4))
    assert_every_mode(every_mode(loss)(), true_function_derivatives(lambda w, t: w > 0.5, a))


@pytest.mark.parametrize(("shape", "dtype"), [((3, 3), float), ((4, 3), complex), ((2, 4), float)])
def test_polar(shape, dtype):
    rng = np.random.default_rng(6)
    step, weights = normal(rng, (2, *shape), dtype)
    left, _, right = np.linalg.svd(normal(rng, shape, dtype), full_matrices=False)

    def loss(t, x):
        u, p = polar(x + t * step)
        return (jnp.sum(weights * u) + p[0, 1]).real

    derive, third = every_mode(loss), jax.jit(jax.jacfwd(jax.jacfwd(jax.grad(loss))))
    for gap in (0, 1e-12, 0.5):
        x = (left * (2 + gap * np.arange(min(shape)))) @ right

        def true_loss(t, x=x):
            moved = precise(x) + t * precise(step)
            u, _, vh = mpmath.svd(moved)
            u = u * vh
            total = sum(complex(weights[i]) * u[i] for i in np.ndindex(shape))
            return mpmath.re(total + (u.H * moved)[0, 1])

        for found, expected in zip(polar(x), scipy.linalg.polar(x)):
            assert_allclose(found, expected, atol=1e-13)
        truth = true_derivatives(true_loss)
        assert_every_mode(derive(x), truth)
        assert_allclose(third(0.0, x), truth[2], rtol=1e-9)


def test_a_singular_matrix_has_polar_factors_but_no_derivative():
    x = np.diag([2.0, 1.0, 0.0])
    u, p = polar(x)
    assert_allclose(u @ p, x, atol=1e-15)
    with pytest.warns(DegeneracyWarning, match="singular"):
        assert np.isnan(jax.grad(lambda x: polar(x)[0][2, 2])(x)).all()


def test_a_function_that_reduces_over_the_spectrum_is_refused():
    a, powers = np.diag([1.0, 2.0]), np.arange(2)
    with pytest.raises(ValueError, match="reduces over the eigenvalues"):
        matrix_function(lambda w: jnp.exp(-w) / jnp.sum(jnp.exp(-w)), a)
    assert spectral_sum(lambda w: w * jnp.sum(w**powers), a) == 8
    halved = lambda w: jax.lax.while_loop(lambda y: jnp.max(y) > 1, lambda y: y / 2, w)
    assert spectral_sum(halved, 3 * a) == 1.5
