"""Coordinates that are held, in minima, modes and free energies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from simulate.systems import BOND, TETRAHEDRON, cluster, difference, jiggled, parameters

import simjac as sj
from simjac.rigid import RigidBody
from simjac.simulate import harmonic_free_energy, minimize, normal_modes

START, P = jiggled(TETRAHEDRON), parameters()
N = 30
ENDS = np.isin(np.arange(N), [0, N - 1])


def first(count):
    return (np.arange(4) < count)[:, None]


def chain(x, k=1.0):
    return k * jnp.sum((jnp.diff(x) - 1) ** 2) / 2


def test_a_stretched_chain_follows_its_ends():
    start = jiggled(1.2 * np.arange(N))
    relax = lambda start: minimize(chain, start, fixed=ENDS)
    assert_allclose(relax(start), np.linspace(*start[ENDS], N), atol=1e-13)
    assert_array_equal(relax(start)[ENDS], start[ENDS])
    shares = np.zeros((N, N))
    shares[:, ENDS] = np.linspace([1, 0], [0, 1], N)
    assert_allclose(jax.jacrev(relax)(start), shares, atol=1e-12)


def test_the_modes_of_a_chain_between_walls():
    x, exact = 1.2 * np.arange(N), 2 * np.sin(np.arange(1, N - 1) * np.pi / (2 * N - 2)) ** 2
    for k in None, 3:
        w, v, n_zero = normal_modes(chain, x, 2.0, k=k, fixed=ENDS)
        assert_allclose(w, exact[:k])
        assert n_zero == 0 and np.abs(v[ENDS]).max() < 1e-14
    found = harmonic_free_energy(chain, x, 2.0, 0.5, fixed=ENDS)
    assert_allclose(found, chain(x) + 0.5 * np.log(np.sqrt(exact) / 0.5).sum())
    shape = jax.eval_shape(lambda x: normal_modes(chain, x, 2.0, fixed=ENDS), x)
    assert shape.eigenvalues.shape == (N - 2,)
    with pytest.raises(ValueError, match="not a stationary point"):
        normal_modes(chain, x, 2.0)


@pytest.mark.parametrize(("count", "n_zero"), [(0, 6), (1, 3), (2, 1), (3, 0), (4, 0)])
def test_a_cluster_turns_freely_about_its_fixed_atoms(count, n_zero):
    x = minimize(cluster, START, P, fixed=first(count))
    assert_array_equal(x[:count], START[:count])
    assert count == 4 or np.allclose(np.linalg.norm(x[:3] - x[3], axis=1), BOND)
    modes = normal_modes(cluster, x, 1.0, fixed=first(count), params=(P,))
    hessian = sj.hessian(cluster)(x, P).reshape(12, 12)[3 * count :, 3 * count :]
    assert modes.n_zero == n_zero
    assert_allclose(modes.eigenvalues, np.linalg.eigvalsh(hessian)[n_zero:])


def test_the_free_axis_moves_with_the_fixed_atoms():
    weights, shift = np.random.default_rng(1).normal(size=(2, 4, 3))
    for count in 1, 2:
        relax = lambda t, c=count: minimize(cluster, START + t * shift, P, fixed=first(c))
        f = lambda t, relax=relax: jnp.sum(weights * relax(t))
        assert_allclose(jax.grad(f)(0.0), difference(f, 0.0, 1.0), rtol=1e-7)


def test_a_fixed_body_and_a_traced_mask():
    rng = np.random.default_rng(0)
    points, start = rng.normal(size=(3, 3)), RigidBody(*(rng.normal(size=(2, d)) for d in (3, 4)))
    glued = lambda body: jnp.sum(jnp.diff(sj.rigid.transform(body, points), axis=0) ** 2) / 2
    found = jax.vmap(lambda fixed: minimize(glued, start, fixed=fixed))(np.eye(2, dtype=bool))
    assert_allclose(found.center, np.repeat(start.center[:, None], 2, axis=1), atol=1e-12)
    body = jax.tree.map(lambda a: a[0], found)
    modes = normal_modes(glued, body, np.ones(3), points, fixed=[True, False])
    assert_allclose(modes.eigenvalues, np.ones(6))


def test_a_pytree():
    energy = lambda x: jnp.sum((x["u"] - x["v"]) ** 2)
    start = {"u": np.array([1.0, 2, 6]), "v": 0.0}
    found = minimize(energy, start, fixed={"u": [True, True, False], "v": False})
    assert_allclose([*found["u"], found["v"]], [1, 2, 1.5, 1.5])
    with pytest.raises(ValueError, match="structure of the start"):
        minimize(energy, start, fixed=np.ones(4, bool))


def test_a_bad_mask():
    with pytest.raises(TypeError, match="`fixed` as a boolean array.*indices"):
        minimize(cluster, START, P, fixed=[0, 2, 3])
    with pytest.raises(ValueError, match=r"broadcast to \(4, 3\).*fixed\[..., None\]"):
        minimize(cluster, START, P, fixed=np.ones(4, bool))
    with pytest.raises(ValueError, match="one flag a body"):
        minimize(cluster, RigidBody(START, np.ones((4, 4))), fixed=np.ones((4, 3), bool))
    with pytest.raises(TypeError, match="holds a body as a whole"):
        minimize(cluster, RigidBody(START[:2], np.ones((2, 4))), fixed=RigidBody(True, False))
    with pytest.raises(ValueError, match="traces `fixed`. Pass k"):
        jax.eval_shape(lambda fixed: normal_modes(chain, np.ones(N), 1.0, fixed=fixed), ENDS)
