import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation, Slerp

import simjac as sj
from simjac import quaternion as qt

RNG = np.random.default_rng(0)
P, Q, V = RNG.normal(size=(5, 4)), RNG.normal(size=(5, 4)), RNG.normal(size=(5, 3))


def rotation(q):
    return Rotation.from_quat(np.array(q), scalar_first=True)


def test_values_match_scipy():
    squared_norm = np.sum(Q * Q, axis=1, keepdims=True)
    assert_allclose(qt.apply(Q, V), squared_norm * rotation(Q).apply(V), atol=1e-14)
    assert_allclose(qt.normalize(Q), Q / np.sqrt(squared_norm), atol=1e-15)
    assert_allclose(qt.to_matrix(Q), rotation(Q).as_matrix(), atol=1e-15)
    assert_allclose(qt.to_matrix(qt.conjugate(Q)), rotation(Q).inv().as_matrix(), atol=1e-15)
    product = (rotation(P) * rotation(Q)).as_matrix()
    assert_allclose(qt.to_matrix(qt.multiply(P, Q)), product, atol=2e-15)
    assert_allclose(qt.multiply([0, 1, 0, 0], [0, 0, 1, 0]), [0, 0, 0, 1])


def test_conversions_match_scipy_at_every_angle():
    angles = np.concatenate([[0], np.geomspace(1e-12, 3.0, 200)])
    axes = RNG.normal(size=(len(angles), 3))
    rotvec = angles[:, None] * axes / np.linalg.norm(axes, axis=1, keepdims=True)
    expected = Rotation.from_rotvec(rotvec)
    q = expected.as_quat(scalar_first=True)
    assert_allclose(jax.jit(qt.exp)(rotvec), q, rtol=1e-14)
    assert_allclose(jax.jit(qt.log)(-3 * q), rotvec, rtol=1e-14)
    assert_allclose(jax.jit(qt.from_matrix)(expected.as_matrix()), q, atol=1e-15)


def test_slerp_takes_the_shortest_arc():
    t = np.linspace(0, 1, 7)
    for p, q in zip(P, Q):
        expected = Slerp([0, 1], rotation([p, q]))(t).as_matrix()
        assert_allclose(rotation(jax.jit(qt.slerp)(p, q, t)).as_matrix(), expected, atol=1e-14)


def mp_unit(q):
    return [x / mpmath.norm(q) for x in q]


def mp_exp(*v):
    half = mpmath.norm(v) / 2
    return [mpmath.cos(half), *(mpmath.sinc(half) * x / 2 for x in v)]


def mp_log(*q, sign=1):
    w, *u = mp_unit([sign * x for x in q])
    return [2 * x / mpmath.sinc(mpmath.acos(w)) for x in u]


def mp_slerp(*x, sign=1):
    p, q, t = mp_unit(x[:4]), mp_unit([sign * a for a in x[4:8]]), x[8]
    arc = mpmath.acos(mpmath.fdot(p, q))
    share = lambda s: mpmath.re(s * mpmath.sinc(s * arc) / mpmath.sinc(arc))
    return [share(1 - t) * a + share(t) * b for a, b in zip(p, q)]


def mp_matrix(*q):
    w, x, y, z = mp_unit(q)
    cross = mpmath.matrix([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return list(mpmath.eye(3) + 2 * w * cross + 2 * cross * cross)


def mp_nearest_rotation(*r):
    u, _, vt = mpmath.svd_r(mpmath.matrix([r[:3], r[3:6], r[6:]]))
    return list(u * vt)


def slerp(x):
    return qt.slerp(x[:4], x[4:8], x[8])


def through_quaternion(r):
    return qt.to_matrix(qt.from_matrix(r.reshape(3, 3)))


SPECIAL_POINTS = {
    "exp": (qt.exp, mp_exp, [[0, 0, 0], [1e-9, 0, 0], [0.9999, 0, 0], [0, 1, 0], [np.pi, 0, 0]]),
    "log": (
        qt.log,
        mp_log,
        [[1, 0, 0, 0], [1, 1e-8, 0, 0], [1, 0.2499, 0, 0], [1, 0, 0.25, 0], [0, 1, 1, 0]],
    ),
    "log of -q": (qt.log, lambda *q: mp_log(*q, sign=-1), [[-1, 0, 0, 0], [-2, 1, 0, 3]]),
    "slerp": (
        slerp,
        mp_slerp,
        [[1, 0, 0, 0, 1, 0, 0, 0, 0.3], [1, 2, 3, 4, 1, 2, 3, 4, 0], [1, 0, 0, 0, 0, 1, 0, 0, 1]],
    ),
    "slerp to -q": (slerp, lambda *x: mp_slerp(*x, sign=-1), [[1, 2, 0, 1, -1, -2, 0, -1, 0.6]]),
    "to_matrix": (qt.to_matrix, mp_matrix, [[1, 0, 0, 0], [-1, 0, 0, 0], [0, 1, 1, 0]]),
    "from_matrix": (
        through_quaternion,
        mp_nearest_rotation,
        [np.eye(3).ravel(), [0, 1, 0, 1, 0, 0, 0, 0, -1], [0, 0, 1, 1, 0, 0, 0, 1, 0]],
    ),
}


@pytest.mark.parametrize("name", SPECIAL_POINTS)
@pytest.mark.parametrize("library", [jax, sj])
def test_two_derivatives_match_mpmath_at_special_points(name, library):
    f, exact, points = SPECIAL_POINTS[name]
    rng = np.random.default_rng(1)
    direction = rng.normal(size=len(points[0]))
    weights = rng.normal(size=jax.eval_shape(f, direction).size)
    loss = lambda x: jnp.vdot(weights, f(x))
    derivatives = jax.jit(lambda x: (library.grad(loss)(x), library.hessian(loss)(x)))
    for x in np.array(points, float):
        with mpmath.workdps(60):
            h = mpmath.mpf(10) ** -15
            below, at, above = (
                mpmath.fdot(weights, exact(*(a + t * d for a, d in zip(x, direction))))
                for t in (-h, 0 * h, h)
            )
            slope, curvature = (above - below) / (2 * h), (above - 2 * at + below) / h**2
        gradient, hessian = derivatives(x)
        assert_allclose(gradient @ direction, float(slope), atol=1e-12)
        assert_allclose(direction @ hessian @ direction, float(curvature), atol=1e-11)


@pytest.mark.parametrize("axis", [(1, 0, 0), (0, 0, 1), (1, -1, 0), (0, 1, -1), (1, -1, -1)])
def test_from_matrix_keeps_its_sign_through_a_half_turn(axis):
    angles = np.pi + np.array([-1e-3, 0, 1e-3])
    turns = Rotation.from_rotvec(angles[:, None] * axis / np.linalg.norm(axis))
    assert np.abs(np.diff(jax.jit(qt.from_matrix)(turns.as_matrix()), axis=0)).max() < 1e-3


def plain_product(p, q):
    vector = p[0] * q[1:] + q[0] * p[1:] + jnp.cross(p[1:], q[1:])
    return jnp.append(p[0] * q[0] - p[1:] @ q[1:], vector)


def plain_conjugate(q):
    return q * np.array([1, -1, -1, -1])


def plain_apply(q, v):
    return plain_product(plain_product(q, jnp.append(0, v)), plain_conjugate(q))[1:]


@pytest.mark.parametrize(
    "ours, plain, args",
    [
        (qt.multiply, plain_product, (P, Q)),
        (qt.conjugate, plain_conjugate, (Q,)),
        (qt.apply, plain_apply, (Q, V)),
        (qt.normalize, lambda q: q / jnp.linalg.norm(q), (Q,)),
    ],
)
@pytest.mark.parametrize("library", [jax, sj])
def test_registered_partials_match_autodiff(ours, plain, args, library):
    def derivatives(library, f):
        loss = lambda args: jnp.sum(jnp.sin(f(*args)))
        return jax.jit(lambda a: (library.grad(loss)(a), library.hessian(loss)(a)))(args)

    found, expected = derivatives(library, ours), derivatives(jax, jax.vmap(plain))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-11), found, expected)


CALLS = {
    "multiply": lambda q: qt.multiply(q, [1.0, 2.0, 0.0, 0.0]),
    "conjugate": qt.conjugate,
    "apply": lambda q: qt.apply(q, [1, 2, 3]),
    "normalize": qt.normalize,
    "to_matrix": lambda q: qt.from_matrix(qt.to_matrix(q)),
    "log": lambda q: qt.exp(qt.log(q)),
    "slerp": lambda q: qt.slerp([1, 0, 0, 0], q, 0.25),
}


@pytest.mark.parametrize("name", CALLS)
def test_batch_axes_and_float32_are_kept(name):
    q = RNG.normal(size=(2, 3, 4))
    with jax.numpy_rank_promotion("raise"):
        found = jax.jit(CALLS[name])(q.astype(np.float32))
    assert found.dtype == np.float32
    assert_allclose(found[1, 2], jax.jit(CALLS[name])(q[1, 2]), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", CALLS)
def test_a_quaternion_of_length_three_is_refused(name):
    with pytest.raises(ValueError, match=rf"{name} needs a quaternion.*found shape \(3,\).*exp"):
        CALLS[name](np.ones(3))


@pytest.mark.parametrize("name", ["normalize", "to_matrix", "log", "slerp"])
def test_a_zero_quaternion_is_an_error_or_nan(name):
    q = np.array([[1.0, 0, 0, 0], [0, 0, 0, 0]])
    gradient = jax.grad(lambda q: jnp.sum(CALLS[name](q)))
    for f in (CALLS[name], gradient):
        with pytest.raises(ValueError, match=r"zero.*index \[1\]"):
            f(q)
        good, bad = jax.jit(f)(q)
        assert np.isfinite(good).all() and np.isnan(bad).any()


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_normalize_works_at_any_scale(scale):
    assert_allclose(qt.normalize(scale * np.array([3.0, 0, 4, 0])), [0.6, 0, 0.8, 0])


@pytest.mark.parametrize("matrix", [-np.eye(3), 2 * np.eye(3), np.full((3, 3), np.nan)])
def test_from_matrix_refuses_what_is_no_rotation(matrix):
    with pytest.raises(ValueError, match="not a rotation"):
        qt.from_matrix(matrix)
    assert np.isnan(jax.jit(qt.from_matrix)(matrix)).all()


def test_mismatched_batches_are_named():
    with pytest.raises(ValueError, match=r"\(5,\) for q and \(2,\) for v"):
        qt.apply(Q, V[:2])
