import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_md import energy as theirs
from jax_md import partition, space
from numpy.testing import assert_allclose

import simjac as sj
from simjac import energies
from simjac.energies import TIP4P_POINTS, coulomb, lennard_jones, morse, soft_spheres, tip4p

RNG = np.random.default_rng(0)
X = np.indices((2, 2, 2)).reshape(3, -1).T + RNG.uniform(-0.1, 0.1, (8, 3))
A, B = RNG.uniform(0.9, 1.2, (2, 8))
BODIES = sj.rigid.RigidBody(3 * X[:3], sj.quaternion.normalize(RNG.normal(size=(3, 4))))


def by_hand(term):
    pairs = itertools.combinations(range(8), 2)
    mixed = lambda i, j: (np.sqrt(A[i] * A[j]), (B[i] + B[j]) / 2, A[i] * A[j])
    return sum(term(np.linalg.norm(X[i] - X[j]), *mixed(i, j)) for i, j in pairs)


@pytest.mark.parametrize(
    ("ours", "term"),
    [
        (
            lambda x: lennard_jones(x, A, B),
            lambda r, e, s, _: 4 * e * ((s / r) ** 12 - (s / r) ** 6),
        ),
        (
            lambda x: morse(x, A, B, 3.0),
            lambda r, e, s, _: e * ((1 - np.exp(3 * (s - r))) ** 2 - 1),
        ),
        (
            lambda x: soft_spheres(x, A, B, 2.5),
            lambda r, e, s, _: e * max(1 - r / s, 0) ** 2.5 / 2.5,
        ),
        (lambda x: coulomb(x, A, 2.0), lambda r, e, s, product: 2 * product / r),
        (lambda x: coulomb(x, np.outer(A, A)), lambda r, e, s, product: product / r),
        (lambda x: coulomb(x, -3.0), lambda r, *_: 9 / r),
    ],
)
def test_formulas_and_mixing_in_batches(ours, term):
    assert_allclose(jax.jit(ours)(np.stack([X, X + 1])), [by_hand(term)] * 2)
    assert jax.eval_shape(ours, X.astype(np.float32)).dtype == np.float32


@pytest.mark.parametrize("format", [partition.Dense, partition.Sparse, partition.OrderedSparse])
def test_periodic_with_a_neighbour_list_equals_jax_md(format):
    x, box = jnp.asarray((1.3 * X - 0.5) % 6), 6.0
    displacement = space.periodic(box)[0]
    find = partition.neighbor_list(displacement, box, 2.5, disable_cell_list=True, format=format)
    neighbor = find.allocate(x, extra_capacity=2)
    expected = jax.jit(jax.value_and_grad(theirs.lennard_jones_pair(displacement)))(x)
    traced = lambda x, n: lennard_jones(x, neighbor=n, displacement=displacement, cutoff=2.5)
    constant = lambda x, _: lennard_jones(x, neighbor=neighbor, box=box, cutoff=2.5)
    for f in (traced, constant):
        for found, wanted in zip(jax.jit(jax.value_and_grad(f))(x, neighbor), expected):
            assert_allclose(found, wanted, rtol=1e-6, atol=1e-7)
    with pytest.raises(ValueError, match="overflowed"):
        code = partition.PartitionError(
            jnp.uint8(partition.PartitionErrorCode.NEIGHBOR_LIST_OVERFLOW)
        )
        lennard_jones(x, neighbor=neighbor.set(error=code))


def test_padded_pairs_add_nothing_to_the_hessian():
    pairs = np.array([[0, 1], [8, 8], [2, 8]])
    found = jax.jit(jax.hessian(lambda x, pairs: morse(x, neighbor=pairs)))(X, pairs)
    assert_allclose(found, jax.jit(jax.hessian(lambda x: morse(x[:2])))(X))


def test_a_pair_counts_once_however_it_is_listed():
    once, expected = np.array([[0, 1], [0, 2], [1, 2]]), jax.jit(morse)(X[:3])
    for extra in once[:, ::-1], [[8, 8]] * 3, [[8, 8], [2, 0], [0, 1]]:
        pairs = np.vstack([once, extra])
        assert_allclose(jax.jit(lambda x, pairs=pairs: morse(x, neighbor=pairs))(X), expected)
        assert_allclose(jax.jit(morse)(X, neighbor=pairs), expected)


def test_tip4p_is_coulomb_plus_lennard_jones_and_is_imaged_whole():
    repulsion, dispersion = 2510400.0, 2552.24
    epsilon = np.array([dispersion**2 / (4 * repulsion), 0, 0, 0])

    def summed(body):
        electric = coulomb(body, np.array([0, 0.52, 0.52, -1.04]), 1389.354848, points=TIP4P_POINTS)
        sigma = (repulsion / dispersion) ** (1 / 6)
        return electric + lennard_jones(body, epsilon, sigma, points=TIP4P_POINTS)

    expected = jax.jit(summed)(BODIES)
    moved = BODIES._replace(center=BODIES.center + 20 * np.eye(3))
    assert_allclose(jax.jit(tip4p)(BODIES), expected)
    assert_allclose(jax.jit(lambda b: tip4p(b, box=20.0, cutoff=9.0))(moved), expected)
    assert jax.jit(lambda b: tip4p(b, cutoff=9.0))(moved) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lennard_jones(X, np.ones(3)), r"epsilon has shape \(3,\)"),
        (lambda: lennard_jones(X.ravel()), "positions of shape"),
        (lambda: lennard_jones(BODIES), "points="),
        (lambda: lennard_jones(X, box=np.ones(2)), "triclinic"),
        (lambda: lennard_jones(X, box=4.0, cutoff=2.5), "half the box"),
        (lambda: lennard_jones(X, neighbor=np.zeros((2, 5), int)), r"\(pairs, 2\)"),
        (lambda: lennard_jones(np.zeros((20_000, 3))), "too many pairs"),
        (lambda: tip4p(BODIES, energies.TIP4P_POINTS[:3]), "four sites"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_cutoff_for_each_atom_or_pair():
    def term(r, epsilon, sigma, _):
        t = np.clip((1 - (r / sigma / 1.5) ** 2) / 0.36, 0, 1)
        return 4 * epsilon * ((sigma / r) ** 12 - (sigma / r) ** 6) * t * t * (3 - 2 * t)

    matrix = (B[:, None] + B) / 2
    assert_allclose(lennard_jones(X, A, B, cutoff=(1.5 * B).tolist()), by_hand(term), rtol=1e-12)
    in_cell = jax.jit(lambda m: lennard_jones(X, A, m, cutoff=1.5 * m, cell=9 * np.eye(3)))
    assert_allclose(in_cell(matrix), by_hand(term), rtol=1e-12)
    assert np.isnan(in_cell(np.tril(matrix) + np.triu(matrix, 1) * 0.8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(cutoff=np.full((2, 2), 2.5)), "cutoff has shape"),
        (dict(epsilon=np.tri(8)), "both of its triangles"),
        (dict(epsilon=-A), "none may be negative"),
        (dict(box=[9, 9, np.inf]), "open axis"),
    ],
)
def test_options_that_have_no_one_meaning_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        lennard_jones(X, **options)


def test_an_epsilon_of_zero_has_a_huge_slope_that_harms_no_other():
    is_last = np.arange(8) == 7
    scaled = lambda strength, last: lennard_jones(X, strength * A * ~is_last + last * is_last)
    by_strength, by_last = jax.grad(scaled, (0, 1))(jnp.ones(()), 0.0)
    assert_allclose(by_strength, lennard_jones(X[:7], A[:7]), rtol=1e-12)
    assert abs(by_last) > 1e70


def test_points_and_padding_spoil_no_gradient():
    sigma, slope = np.array([3.0, 3, 0, 0]), jax.jit(jax.grad(soft_spheres))
    assert_allclose(slope(X[:4], 1.0, sigma), slope(X[:4], 1.0, sigma + 1e-300), rtol=1e-12)
    x = np.array([[0.0, 0, 0], [1001, 0, 0]])
    by_sigma = jax.grad(lambda sigma, pairs: morse(x, 1.0, sigma, 1.0, neighbor=pairs))
    found = jax.jit(by_sigma)(1000.0, np.array([[0, 1], [2, 2]]))
    assert_allclose(found, 2 * (np.exp(-2) - np.exp(-1)))
