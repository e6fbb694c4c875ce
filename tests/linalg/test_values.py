"""What `eigh` returns, and what it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from linalg.spectra import adjoint, hermitian, normal, positive_definite, with_spectrum
from numpy.testing import assert_allclose, assert_array_equal

import simjac as sj
from simjac.linalg import eigh, eigvalsh, matrix_function, polar, projector, spectral_sum


def assert_decomposes(a, b, w, v, tolerance):
    a, w, v = (np.asarray(x, complex) for x in (a, w, v))
    n = a.shape[-1]
    b = np.eye(n) if b is None else b
    unit = np.abs(a).max(axis=(-2, -1), keepdims=True)
    unit = np.where(unit > 0, unit, 1)
    assert np.all(np.diff(w.real) >= 0)
    assert np.abs((a / unit) @ v - b @ v * (w[..., None, :] / unit)).max() < tolerance
    assert np.abs(adjoint(v) @ b @ v - np.eye(n)).max() < tolerance


@pytest.mark.parametrize(
    ("n", "dtype", "generalised"),
    [
        (1, "float64", False),
        (2, "float64", False),
        (2, "float32", True),
        (3, "float64", False),
        (3, "float32", False),
        (3, "complex128", True),
        (7, "float64", True),
        (7, "complex64", False),
    ],
)
def test_a_batch_of_awkward_matrices_is_decomposed(n, dtype, generalised):
    rng, info = np.random.default_rng(n), np.finfo(dtype)
    plain = [hermitian(normal(rng, (n, n), dtype)) for _ in range(40)]
    whole = [hermitian(rng.integers(-1, 2, (n, n))) for _ in range(40)]
    close = [with_spectrum(rng, 1 + 10.0**-k * np.arange(n), dtype) for k in range(18)]
    scaled = [plain[0] * info.max**0.9, plain[0] * info.tiny**0.8]
    a = np.array([*plain, *whole, *close, *scaled, np.eye(n), np.zeros((n, n))], dtype)
    a = a.reshape(2, -1, n, n)
    b = positive_definite(rng, n, dtype) if generalised else None
    w, v = eigh(a, b)
    assert (w.dtype, v.dtype) == (info.dtype, a.dtype)
    assert_decomposes(a, b, w, v, 30 * n * info.eps)


@pytest.mark.parametrize("decay", [0.0, 0.05])
def test_a_crowded_float32_spectrum_keeps_its_residual(decay):
    rng = np.random.default_rng(0)
    spectrum = np.exp(-decay * np.arange(300)) + np.linspace(0, 2e-4, 300)
    a = with_spectrum(rng, spectrum, "float32")
    assert_decomposes(a, None, *eigh(a), 1e-5)


def test_small_eigenvalues_keep_their_accuracy():
    graded = np.array([1e-30, 1e-20, 1.0])
    assert_array_equal(eigvalsh(np.diag(graded)), graded)


@pytest.mark.parametrize("n", [2, 3, 4, 6, 9])
@pytest.mark.parametrize("dtype", [float, complex])
def test_signs_survive_a_perturbation_of_a_structured_matrix(n, dtype):
    chain = np.eye(n, k=1) + np.eye(n, k=-1)
    structured = np.array([chain, np.diag(chain.sum(0)) - chain, np.diag(np.arange(n)[::-1])])
    noise = 1e-8 * hermitian(normal(np.random.default_rng(0), (20, 1, n, n), dtype))
    v = np.asarray(eigh(structured + noise)[1])
    assert np.abs(v - v[0]).max() < 1e-4


@pytest.mark.parametrize("spectrum", [[1, 1, 2], [0, 1, 1, 1, 3, 3]])
def test_the_basis_of_a_cluster_does_not_depend_on_rounding(spectrum):
    rng = np.random.default_rng(1)
    a = with_spectrum(rng, spectrum)
    v = np.asarray(eigh(a + 2e-16 * normal(rng, (10, *a.shape)))[1])
    assert np.abs(v - v[0]).max() < 1e-12


@pytest.mark.parametrize("dtype", [float, complex])
def test_a_reference_carries_the_basis_round_a_full_turn(dtype):
    step, v = jax.jit(lambda a, v: eigh(a, reference=v)[1]), np.eye(2, dtype=dtype)
    for angle in np.linspace(0, 2 * np.pi, 40):
        frame = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]], dtype)
        v = step((frame * [1, 2]) @ frame.T, v)
        assert_allclose(v, frame, atol=1e-12)


@pytest.mark.parametrize(("n", "dtype"), [(3, float), (5, complex)])
def test_a_reference_chooses_the_basis_of_a_cluster(n, dtype):
    rng = np.random.default_rng(2)
    b = positive_definite(rng, n, dtype)
    v = scipy.linalg.eigh(hermitian(normal(rng, (n, n), dtype)), b)[1]
    a = (b @ v * np.r_[1, 1, 2:n]) @ adjoint(b @ v)
    assert_allclose(eigh(a, b, reference=v)[1], v, atol=1e-9)


@pytest.mark.parametrize("n", [3, 4])
def test_a_useless_reference_still_gives_eigenvectors(n):
    a = np.diag(np.r_[1.0, 1, 2:n])
    for reference in (np.zeros((n, n)), np.ones((n, n)), np.eye(n)[::-1]):
        assert_decomposes(a, None, *eigh(a, reference=reference), 1e-14)


def test_dtypes_and_shapes():
    assert eigh([[2, 1], [1, 2]])[1].dtype == np.float64
    assert eigh(np.eye(2, dtype="float16"))[1].dtype == np.float32
    assert eigh(np.eye(2, dtype="float32"), reference=np.eye(2))[1].dtype == np.float32
    assert eigh(np.zeros((0, 3, 3)))[1].shape == (0, 3, 3)
    assert eigh(np.zeros((0, 0)))[0].shape == (0,)


def test_only_the_hermitian_part_is_used():
    assert_allclose(eigvalsh([[0.0, 2.0], [0.0, 0.0]]), [-1, 1])


I2, BROKEN = np.eye(2), np.array([[1.0, np.nan], [0.0, 2.0]])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: eigh(np.ones((2, 3))), ValueError, "square"),
        (lambda: eigvalsh(np.ones(3)), ValueError, "square"),
        (lambda: eigh(I2, np.eye(3)), ValueError, "same size"),
        (lambda: eigh(np.ones((2, 2, 2)), np.ones((3, 2, 2))), ValueError, "broadcast"),
        (lambda: eigh(I2, reference=np.eye(3)), ValueError, "`reference` has shape"),
        (lambda: eigh(I2, reference=1j * I2), ValueError, "real `reference`"),
        (lambda: eigh(I2, degenerate="ignore"), ValueError, "'mask'"),
        (lambda: eigh(scipy.sparse.eye_array(2)), TypeError, "eigsh"),
        (lambda: polar(np.ones(3)), ValueError, "matrix"),
        (lambda: matrix_function(I2, jnp.exp), TypeError, "function first"),
        (lambda: spectral_sum(lambda w: w * np.ones(2), I2), ValueError, "elementwise"),
        (lambda: projector(I2, 0, 3), ValueError, "start <= stop"),
        (lambda: jax.jit(projector)(I2, 0, 2), TypeError, "static"),
    ],
)
def test_misuse_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    ("f", "bad", "words"),
    [
        (lambda x: eigh(x)[1], BROKEN, "`a` has a NaN"),
        (lambda x: eigvalsh(I2, x), np.diag([1, np.inf]), "`b` has a NaN"),
        (lambda x: eigvalsh(I2, x), np.diag([1.0, -1.0]), "positive definite"),
        (lambda x: spectral_sum(jnp.exp, I2, x), np.full((2, 2), 0.7), "positive definite"),
        (lambda x: matrix_function(jnp.exp, x), BROKEN, "NaN"),
        (lambda x: projector(x, 0, 1), I2, "cuts a cluster"),
        (lambda x: polar(x)[0], BROKEN, "`x` has a NaN"),
    ],
)
def test_bad_values_are_an_error_or_under_jit_nan_for_that_matrix_alone(f, bad, words):
    total = lambda x: jnp.sum(f(x) ** 2)
    batch = np.array([bad, np.diag([1.0, 2.0])])
    for call, x in ((f, bad), (jax.grad(total), bad), (jax.vmap(f), batch)):
        with pytest.raises(ValueError, match=words):
            call(x)
    for result in jax.jit(lambda x: (f(x), jax.grad(total)(x)))(batch):
        assert np.isnan(result[0]).all() and np.isfinite(result[1]).all()


def test_everything_works_without_x64():
    def loss(a):
        w, v = eigh(a)
        functions = matrix_function(jnp.exp, a) + projector(a, 0, 3) + polar(a)[0]
        return jnp.sum(w) + jnp.sum(v**2) + spectral_sum(jnp.log, a) + jnp.trace(functions)

    w = np.array([0.5, 1.0, 2.0])
    with jax.enable_x64(False):
        gradient = sj.grad(loss)(jnp.diag(w))
    assert gradient.dtype == np.float32
    assert_allclose(gradient, np.diag(1 + 1 / w + np.exp(w)), atol=1e-5)
