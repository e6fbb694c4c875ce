"""Matrices with chosen spectra, and derivatives from mpmath to compare with."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def hermitian(x):
    return (x + adjoint(x)) / 2


def normal(rng, shape, dtype=float):
    real, imaginary = rng.normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def with_spectrum(rng, spectrum, dtype=float):
    q = np.linalg.qr(normal(rng, (len(spectrum),) * 2, np.result_type(dtype, float)))[0]
    return hermitian((q * spectrum) @ adjoint(q)).astype(dtype)


def positive_definite(rng, n, dtype=float):
    return with_spectrum(rng, np.linspace(0.5, 2, n), dtype)


def every_mode(f, orders=2):
    """For f(t, ...), first derivatives in t at 0 (reverse, forward), then four second ones."""
    forward = lambda g: jax.jacfwd(g)
    first = [jax.grad(f), forward(f)]
    second = [outer(inner) for inner in first for outer in (forward, jax.grad)]
    modes = first + second if orders == 2 else first
    compiled = jax.jit(lambda t, *args: jnp.stack([mode(t, *args) for mode in modes]))
    return lambda *args, zero=0.0: np.asarray(compiled(zero, *args))


def precise(x):
    return mpmath.matrix(np.asarray(x).tolist())


def precise_eigh(a, b=None):
    if b is None:
        return mpmath.eigh(a)
    inverse = mpmath.inverse(mpmath.cholesky(b))
    w, u = mpmath.eigh(inverse * a * inverse.H)
    return w, inverse.H * u


def weight_of(weights, v, j):
    """The real part of sum(weights * outer(v_j, conj(v_j)))."""
    return mpmath.re((v[:, j].T * precise(weights) * v[:, j].conjugate())[0])


def true_derivatives(f):
    """The first three derivatives at 0 of `f`, a function of an mpmath number to one or a list."""
    with mpmath.workdps(160):
        h = mpmath.mpf(10) ** -35
        far_back, back, centre, ahead, far_ahead = (np.array(f(k * h)) for k in range(-2, 3))
        first, second = (ahead - back) / (2 * h), (ahead - 2 * centre + back) / h**2
        third = (far_ahead - 2 * ahead + 2 * back - far_back) / (2 * h**3)
        return np.array([first, second, third]).astype(float)


def assert_every_mode(found, truth, rtol=1e-9):
    expected = np.array([truth[0]] * 2 + [truth[1]] * 4)[: len(found)]
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=rtol, equal_nan=False)
