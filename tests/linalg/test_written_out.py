"""Spectral programs as people write them, through the engine, where eigenvalues repeat."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from linalg.spectra import adjoint, hermitian, normal, positive_definite, with_spectrum
from numpy.testing import assert_allclose

import simjac as sj

GAPS = np.r_[0, 0, 0, 0, np.logspace(-16, -1, 28)]
RNG = np.random.default_rng(0)
PAIRS, WEIGHTS, DIRECTION = with_spectrum(RNG, [1, 1, 2, 2]), *normal(RNG, (2, 4, 4))

FORMS = [
    lambda u, f, vh: jnp.einsum("ik,k,kj->ij", u, f, vh),
    lambda u, f, vh: u @ jnp.diag(f) @ vh,
    lambda u, f, vh: sum(x * jnp.outer(left, right) for x, left, right in zip(f, u.T, vh)),
    lambda u, f, vh: jax.vmap(lambda x: u @ (f * (vh @ x)))(jnp.eye(len(f), dtype=u.dtype)).T,
]


def assert_near(found, truth, tolerance):
    assert_allclose(found, truth, 0, tolerance * np.abs(truth).max(), equal_nan=False)


def weighted_inverse(a):
    w, v = jnp.linalg.eigh(a)
    return jnp.sum(WEIGHTS * ((v / w) @ v.T))


def undecomposed(a):
    return jnp.sum(WEIGHTS * jnp.linalg.inv(hermitian(a)))


def with_vectors(w, v):
    return v, w, adjoint(v)


# Each gives u, w and vh from a and b; then x and y, so that u w**(2 k + 1) vh = (x y)**k x.
DECOMPOSITIONS = {
    "eigh": (lambda a, b: with_vectors(*jnp.linalg.eigh(a)), lambda a, b: [hermitian(a)] * 2),
    "generalised": (
        lambda a, b: with_vectors(*sj.linalg.eigh(a, b)),
        lambda a, b: ((inverse := jnp.linalg.inv(b)) @ hermitian(a) @ inverse, hermitian(a)),
    ),
    "svd": (lambda a, b: jnp.linalg.svd(a), lambda a, b: (a, adjoint(a))),
}


@pytest.mark.parametrize(
    ("seed", "kind", "dtype"), [(0, "eigh", complex), (1, "generalised", float), (2, "svd", float)]
)
def test_random_programs_are_exact_if_smooth_and_nan_if_not(seed, kind, dtype):
    """Each member of the batch has its own spectrum, polynomials and weights, and may be rough."""
    rng, n, (decompose, factors) = np.random.default_rng(seed), 4, DECOMPOSITIONS[kind]
    forms = [FORMS[i] for i in rng.permutation(len(FORMS))[:2]]

    def combined(first, second, weights):
        return jnp.sum(weights * first).real + jnp.sin(jnp.sum(first * second).real / 20)

    def written(a, b, c, weights, rough):
        u, w, vh = decompose(a, b)
        parts = [form(u, w * jnp.polyval(own, w**2), vh) for form, own in zip(forms, c)]
        return combined(*parts, weights) + rough @ jnp.append(w, jnp.abs(weights[0] @ u) ** 2)

    def reference(a, b, c, weights, rough):
        x, y = factors(a, b)
        square = x @ y
        return combined(
            *(p * square @ square @ x + q * square @ x + r * x for p, q, r in c), weights
        )

    def member(gap, is_rough):
        levels = np.sort(rng.choice([0.5, 1, 1.5], n))
        b = positive_definite(rng, n) if kind == "generalised" else np.eye(n)
        a = with_spectrum(rng, levels + gap * np.arange(n), dtype)
        left = right = np.linalg.cholesky(b)
        if kind == "svd":
            left, levels = np.linalg.qr(normal(rng, (n, n)))[0], levels[::-1]
        # A rough program reads one value or one vector of a cluster.
        rough = np.zeros(2 * n)
        rough[np.argmax(np.diff(levels) == 0) + n * rng.integers(2)] = is_rough * rng.uniform(
            0.1, 1
        )
        return left @ a @ right.T, b, rng.normal(size=(2, 3)), normal(rng, (n, n), dtype), rough

    members = [member(gap, False) for gap in GAPS] + [member(0, True) for _ in range(12)]
    args = list(map(np.array, zip(*members)))
    found = np.asarray(jax.jit(jax.vmap(sj.grad(written)))(*args))
    truths = np.asarray(jax.jit(jax.vmap(jax.grad(reference)))(*args))
    for own, truth in zip(found[: len(GAPS)], truths):
        assert_near(own, truth, 1e-8)
    assert np.isnan(found[len(GAPS) :]).any(axis=(1, 2)).all()


def test_an_outer_derivative_is_a_limit_too():
    along = lambda gradient: jax.jit(jax.grad(lambda a: jnp.vdot(DIRECTION, gradient(a))))(PAIRS)
    assert_near(along(sj.grad(weighted_inverse)), along(jax.grad(undecomposed)), 1e-6)


def test_a_rule_that_jax_derives_inside_a_loop():
    """This also pins that JAX marks the equations that it has differentiated."""

    def looped(f, a):
        solve, divide = lambda g, x: x - g(x), lambda g, y: y / g(1.0)
        step = lambda x, _: (lax.custom_root(lambda y: y - x - f(a), 0.0, solve, divide), None)
        return lax.scan(step, 0.0, length=2)[0]

    truth = 2 * jax.jit(jax.grad(undecomposed))(PAIRS)
    assert_near(sj.grad(partial(looped, weighted_inverse))(PAIRS), truth, 1e-8)


def test_inside_a_shard_map_and_a_choice_of_platform():
    mesh = jax.make_mesh((1,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    branches = dict(cpu=weighted_inverse, cuda=weighted_inverse, default=jnp.trace)
    chosen = partial(lax.platform_dependent, **branches)
    own = lambda stack: lax.psum(chosen(stack[0]), "i")
    f = jax.shard_map(own, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
    assert_near(sj.grad(f)(PAIRS[None])[0], jax.jit(jax.grad(undecomposed))(PAIRS), 1e-8)


def test_a_jitted_function_with_a_result_that_is_not_used():
    both = jax.jit(lambda a: (weighted_inverse(a), jnp.sin(a)))
    assert_near(sj.grad(lambda a: both(a)[0])(PAIRS), jax.jit(jax.grad(undecomposed))(PAIRS), 1e-8)


def test_one_vector_of_a_cluster_is_nan_with_the_cause():
    with pytest.warns(sj.linalg.DegeneracyWarning, match="no derivative"):
        gradient = sj.grad(lambda a: jnp.linalg.eigh(a)[1][0, 0] ** 2)(np.eye(2))
    assert np.isnan(gradient).any()


@pytest.mark.filterwarnings("ignore:The function needs the values")
@pytest.mark.parametrize(
    "f",
    [
        lambda a: weighted_inverse(a) if a[0, 0] > 0 else 0.0,
        lambda a: lax.custom_linear_solve(
            lambda x: x / weighted_inverse(a), 1.0, lambda f, b: b / f(1.0), symmetric=True
        ),
    ],
    ids=["untraced", "unopened"],
)
def test_a_decomposition_out_of_reach_is_right_or_nan(f):
    near, apart = (PAIRS + gap * hermitian(DIRECTION) for gap in (1e-14, 0.1))
    assert np.isnan(sj.grad(f)(near)).all()
    assert_near(sj.grad(f)(apart), jax.jit(jax.grad(undecomposed))(apart), 1e-12)


def stretched(x, load):
    """In the principal stretches of a 2 x 2 deformation, which are equal in equilibrium."""
    f = jnp.eye(2) + x[:2]
    squares = jnp.linalg.eigvalsh(f.T @ f)
    return jnp.sum(squares - load * jnp.log(squares)) + jnp.sum((f - f.T) ** 2)


def test_a_minimum_at_repeated_eigenvalues_has_its_derivative():
    start = 0.1 * DIRECTION[:2, :2]
    stretch = lambda load: 1 + sj.simulate.minimize(stretched, start, load)[0, 0]
    assert_allclose(jax.jvp(stretch, (1.44,), (1.0,)), [1.2, 1 / 2.4], rtol=1e-6)


def by_eigenvalues(w, c):
    """A sum with an axis of its own, a product, and a sum that reads that product."""
    volume = jnp.prod(w - 1, axis=-1)
    powers = jnp.sum(c * w[..., None] ** np.array([1.0, 2.0]))
    return powers + jnp.sum(jnp.mean(jnp.exp(volume[:, None] + c[0]) / w, axis=-1))


def by_invariants(m, c):
    det = lambda x: x[:, 0, 0] * x[:, 1, 1] - x[:, 0, 1] * x[:, 1, 0]
    trace = jnp.linalg.trace
    powers = jnp.sum(c[0] * trace(m) + c[1] * trace(m @ m))
    return powers + jnp.sum(jnp.exp(det(m - np.eye(2)) + c[0]) * trace(m) / det(m) / 2)


METRIC = np.array([[2.0, 0.3], [0.3, 1.0]])


@pytest.mark.parametrize(
    ("eigvalsh", "b"),
    [(jnp.linalg.eigvalsh, np.eye(2)), (lambda a: sj.linalg.eigvalsh(a, METRIC), METRIC)],
    ids=["ordinary", "generalised"],
)
def test_sums_and_products_of_eigenvalues_keep_every_digit(eigvalsh, b):
    """A limit would lose some. The first matrix is the metric, where the product is zero."""
    gaps = np.array([0, 1e-14, 1e-9, 1e-5, 0.3])[:, None, None]
    x = np.append(b + gaps * DIRECTION[:2, :2], [0.7, -0.4])
    parts = lambda x: (hermitian(x[:-2].reshape(-1, 2, 2)), x[-2:])
    written = lambda x: by_eigenvalues(eigvalsh(parts(x)[0]), parts(x)[1])
    reference = lambda x: by_invariants(np.linalg.inv(b) @ parts(x)[0], parts(x)[1])
    assert_near(jax.jit(sj.hessian(written))(x), jax.jit(jax.hessian(reference))(x), 1e-13)


def test_a_sum_that_tells_eigenvalues_apart_has_no_hessian_where_they_repeat():
    weighted = lambda a: jnp.sum(np.array([1.0, 2.0]) * jnp.linalg.eigvalsh(a) ** 2)
    assert np.isnan(jax.jit(sj.hessian(weighted))(np.eye(2))).any()


def test_a_sum_with_a_kink_has_no_hessian_at_a_cluster_there():
    nuclear = lambda a: jnp.sum(jnp.abs(jnp.linalg.eigvalsh(a)))
    assert np.isnan(jax.jit(sj.hessian(nuclear))(np.zeros((2, 2)))).any()


def test_a_loop_of_large_decompositions_stays_one_loop_where_every_level_is_double():
    """With two spins, the densities are those of the problem with one, which has no ties."""
    hopping = hermitian(normal(np.random.default_rng(1), (7, 7)))

    def energy(spins, p):
        def cycle(_, density):
            matrix = jnp.kron(np.eye(spins), hopping + jnp.diag(p[0] * density**2) + p[1])
            return jnp.sum(jnp.linalg.eigh(matrix)[1][:7, : 3 * spins] ** 2, axis=1)

        return jnp.sum(lax.fori_loop(0, 6, cycle, jnp.linspace(0, 1, 7)) ** 3)

    p = np.array([0.4, 0.1])
    assert "scan" in str(sj.explain(partial(energy, 2), p, derivative="hessian").fallbacks)
    expected = jax.jit(jax.hessian(partial(energy, 1)))(p)
    assert_allclose(jax.jit(sj.hessian(partial(energy, 2)))(p), expected, rtol=1e-5)
