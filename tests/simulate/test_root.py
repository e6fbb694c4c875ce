import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import lambertw

from simjac.simulate import ConvergenceError, _jacobian, root


def lambert(p, start=0.0):
    return root(lambda x, p: x * jnp.exp(x) - p, start, p)


def cubic(x, c):
    return ((c[0] * x + c[1]) * x + c[2]) * x + c[3]


def cubic_root(start, *c, **options):
    return root(cubic, start, np.array(c, float), **options)


def test_a_batch_under_jit_has_nan_only_where_there_is_no_root():
    p, w = np.array([0.5, 20.0, -1.0]), np.array([*lambertw([0.5, 20.0]).real, np.nan])
    with pytest.warns(RuntimeWarning, match="found no root"):
        found, slopes = jax.block_until_ready(jax.jit(jax.vmap(jax.value_and_grad(lambert)))(p))
    assert_allclose(found, w, rtol=1e-14)
    assert_allclose(slopes, w / (p * (1 + w)), rtol=1e-12)


@pytest.mark.parametrize(
    ("start", "c"),
    [
        (0.0, (1, 0, -2, 2)),  # Newton's steps go round in a cycle
        (0.0, (1, 0, 0, -8)),  # the Jacobian is zero
        (1e9, (1, 0, 1, 1e-12)),
    ],
)
def test_hard_starts(start, c):
    exact = min(np.roots(c), key=lambda z: abs(z.imag)).real
    assert_allclose(cubic_root(start, *c), exact, rtol=1e-12)


def test_where_newton_s_steps_lead_nowhere():
    """Brown's almost linear system."""
    residual = lambda x: jnp.append(x[:-1] + x.sum() - 11, jnp.prod(x) - 1)
    assert_allclose(residual(root(residual, np.full(10, 0.5))), 0, atol=1e-13)


def test_a_double_root_has_no_derivative():
    double = lambda p: root(cubic, 3.0, jnp.array([0, 1, -2, p]))
    with pytest.warns(RuntimeWarning, match="Jacobian at the root is singular"):
        x, slope = jax.block_until_ready(jax.value_and_grad(double)(1.0))
    assert abs(x - 1) < 1e-7 and np.isnan(slope)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_unknown_and_equation_has_a_unit_of_its_own(dtype):
    def residual(v, a, b):
        x, y = v["x"] / a[0], v["y"] / a[1]
        return b[0] * (x * x + y * y - 25), b[1] * (jnp.arctan(x - 3) + (y - 4) / 10)

    for a, b in (10.0 ** np.random.default_rng(0).uniform(-9, 9, (8, 2, 2))).astype(dtype):
        found = root(residual, {"x": 6 * a[0], "y": 9 * a[1]}, a, b)
        assert found["x"].dtype == dtype
        assert_allclose([found["x"], found["y"]] / a, [3, 4], rtol=20 * np.finfo(dtype).eps)


def test_fixed_ends_carry_their_derivatives_through_an_unsymmetric_jacobian():
    """Upwind advection and diffusion, whose differences grow by a constant factor."""
    n, speed = 20, 0.3
    ends, start = np.isin(np.arange(n), [0, n - 1]), np.linspace(1, 2, n)
    residual = lambda u: jnp.pad(jnp.diff(u, 2) - speed * jnp.diff(u)[:-1], 1)
    share = ((1 + speed) ** np.arange(n) - 1) / ((1 + speed) ** (n - 1) - 1)
    u, pullback = jax.vjp(lambda start: root(residual, start, fixed=ends), start)
    assert_array_equal(u[ends], start[ends])
    assert_allclose(u, 1 + share, rtol=1e-13)
    expected = np.zeros(n)
    expected[ends] = n - share.sum(), share.sum()
    assert_allclose(pullback(np.ones(n))[0], expected, atol=1e-12)


def test_a_residual_that_rounds_more_coarsely_than_its_unknowns():
    strain = root(lambda u: (1e4 + u) ** 2 - (1e8 + 0.0123), 0.0)
    assert_allclose(strain, 0.0123 / 2e4, atol=1e-11)


def test_a_bounded_residual_is_not_taken_for_rounding():
    def waves(x):
        return 10 - jnp.cos(x).sum() + np.arange(1, 11) * (1 - jnp.cos(x)) - jnp.sin(x)

    for size in 0.1, 1.0, 10.0:
        try:
            assert_allclose(waves(root(waves, np.full(10, size))), 0, atol=1e-9)
        except ConvergenceError as error:
            assert "found no root" in str(error)


def test_a_network_whose_factor_is_dense_is_solved_without_one(monkeypatch):
    n, rng = 3000, np.random.default_rng(0)
    sources, exact = rng.integers(n, size=(n, 4)), rng.uniform(-1, 1, n)
    outflow = lambda x: 5 * x - jnp.tanh(x)[sources].sum(axis=1)
    monkeypatch.setattr(_jacobian, "factorise", lambda *a, **k: pytest.fail("a factor was made"))
    solve = lambda b: root(lambda x: outflow(x) - b, np.zeros(n))
    x, pullback = jax.vjp(solve, outflow(exact))
    assert_allclose(x, exact, atol=1e-13)
    slopes = 1 / np.cosh(exact[sources].ravel()) ** 2
    links = scipy.sparse.coo_array((slopes, (np.arange(4 * n) // 4, sources.ravel())), (n, n))
    (adjoint,) = map(np.asarray, pullback(exact))
    assert_allclose(5 * adjoint - links.T @ adjoint, exact, atol=1e-10)


def test_no_root():
    with pytest.raises(ConvergenceError, match="found no root.*may have no solution"):
        cubic_root(1.3, 0, 1, 0, 1)
    with pytest.raises(ConvergenceError, match="found no root"):
        root(lambda x: x.sum() - np.array([1.0, 2.0]), np.zeros(2))
    with pytest.raises(ConvergenceError, match="after 2 steps.*max_steps"):
        cubic_root(1e9, 1, 0, 0, -8, max_steps=2)


def test_bad_arguments():
    with pytest.raises(ValueError, match="start or its residual is not finite"):
        cubic_root(1.0, 1, 0, 0, np.nan)
    with pytest.raises(ValueError, match="as many equations as unknowns"):
        root(jnp.sum, np.ones(3))
    with pytest.raises(TypeError, match="real floats"):
        root(lambda x: 1j * x, 1.0)
    with pytest.raises(ValueError, match="`fixed` to broadcast"):
        root(jnp.sin, np.ones(3), fixed=np.ones(2, bool))


def test_progress(capsys):
    assert_allclose(cubic_root(5.0, 1, 0, 0, -8, progress=True), 2)
    assert "largest residual" in capsys.readouterr().err
