import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from simulate.systems import (
    BOND,
    LINE,
    SPRING,
    TETRAHEDRON,
    TETRAHEDRON_MODES,
    bent,
    cluster,
    cluster_with,
    difference,
    jiggled,
    parameters,
)

from simjac.energies import lennard_jones
from simjac.simulate import harmonic_free_energy, minimize, normal_modes

FREE = cluster_with(parameters())
# A square of Lennard-Jones atoms is stationary at this side, and is a saddle.
SQUARE = (2 * (4 + 2 / 64) / (4 + 2 / 8)) ** (1 / 6) * np.array(
    [[0.0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]]
)


def test_a_cluster_with_unequal_masses():
    assert_allclose(normal_modes(FREE, TETRAHEDRON, 2.0).eigenvalues, TETRAHEDRON_MODES / 2)
    masses = np.array([1.0, 2, 3, 40])
    w, v, n_zero = normal_modes(FREE, TETRAHEDRON, masses)
    hessian, mass = jax.jit(jax.hessian(FREE))(TETRAHEDRON).reshape(12, 12), np.repeat(masses, 3)
    assert n_zero == 6 and isinstance(n_zero, int)
    assert_allclose(w, scipy.linalg.eigvalsh(hessian, np.diag(mass))[6:])
    assert_allclose(hessian @ v, mass[:, None] * v * w, atol=1e-11)
    assert_allclose(v.T @ (mass[:, None] * v), np.eye(6), atol=1e-13)


@pytest.mark.parametrize(
    ("trap", "n_zero"),
    [((1, 2, 3), 0), ((1e-8, 2e-8, 3e-8), 0), ((1, 1, 1), 3), ((1, 1, 3), 1), ((0, 0, 1), 3)],
)
def test_a_trap_holds_the_motions_that_it_is_not_symmetric_under(trap, n_zero):
    p = parameters(trap=trap, centre=(1, 2, 3))
    x = minimize(cluster, jiggled(TETRAHEDRON), p)
    modes = normal_modes(cluster_with(p), x, 1.0)
    assert modes.n_zero == n_zero and len(modes.eigenvalues) == 12 - n_zero
    for stiffness in filter(None, trap):  # the centre of mass oscillates on its own
        assert np.abs(modes.eigenvalues / stiffness - 1).min() < 1e-4


def triatomic(x):
    bonds = jnp.diff(x, axis=0)
    lengths = jnp.linalg.norm(bonds, axis=1)
    return 5 * jnp.sum((lengths - 1) ** 2) + 1 - bonds[0] @ bonds[1] / lengths.prod()


LINE_MASSES, LINE_MODES = np.array([4.0, 3, 4]), [11 / 6, 11 / 6, 10 / 4, 55 / 6]


def test_a_linear_molecule_also_as_a_file_would_round_it():
    rounded, unrelaxed = (
        LINE.round(5) + [[0], [1e-5], [0]],
        LINE + np.outer([0, 1e-3, 0], [3, -2, 0]),
    )
    for x, tol, tolerance in (LINE, 1e-4, 1e-12), (rounded, 1e-4, 1e-3), (unrelaxed, 1e-2, 1e-3):
        modes = normal_modes(triatomic, x, LINE_MASSES, tol=tol)
        assert modes.n_zero == 5
        assert_allclose(modes.eigenvalues, LINE_MODES, rtol=tolerance)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_a_hessian_that_disagrees_with_its_forces_is_refused(dtype):
    masses, refusals = np.array([16.0, 12, 16]), 0
    for seed in range(4):
        x = minimize(
            bent, jiggled(np.outer([-1, 0, 1], [0, 0, 1]), 0.1, seed).astype(dtype), "arctan2"
        )
        try:
            w = normal_modes(bent, x, masses, params=("arctan2",)).eigenvalues
        except ValueError as error:
            assert "180°" in str(error) and "cosine" in str(error)
            refusals += 1
        else:
            assert_allclose(w, [0.7 * 11 / 24] * 2 + [1 / 2, 11 / 6], rtol=1e-3)
    assert refusals


def test_a_wrong_hessian_gives_no_free_energy_and_no_derivative_of_the_minimum():
    """The slope of the force is 2 + k, of which the Hessian sees only 2."""
    f = lambda x, k: jnp.sum((x - 1) ** 2 + k * x * jax.lax.stop_gradient(x))
    with pytest.raises(ValueError, match="disagrees with its own forces"):
        harmonic_free_energy(f, np.array([2 / 2.1]), 1.0, 1.0, params=(0.1,))
    with pytest.warns(RuntimeWarning, match="derivative of minimize.*disagrees"):
        assert np.isnan(jax.grad(lambda k: minimize(f, np.array([2 / 2.1]), k)[0])(0.1))


def test_under_jit_a_traced_line_asks_for_k():
    solve = jax.jit(lambda x, k: normal_modes(triatomic, x, LINE_MASSES, k=k), static_argnums=1)
    with pytest.warns(RuntimeWarning, match="there are 4 modes.*as k"):
        assert np.isnan(solve(LINE, None).eigenvalues).all()
    assert_allclose(solve(LINE, 4).eigenvalues, LINE_MODES)


def test_under_jit_the_number_of_modes_is_forecast():
    for p, n_zero in ((parameters(), 6), (parameters(trap=(1, 2, 3)), 0)):
        x = minimize(cluster, jiggled(TETRAHEDRON), p)
        shape = jax.eval_shape(lambda x, p=p: normal_modes(cluster_with(p), x, 1.0), x)
        assert shape.eigenvalues.shape == (12 - n_zero,)


SIDE = 6
GRID = np.indices((SIDE, SIDE)).reshape(2, -1).T.astype(float)
WAVES = 2 * np.pi * GRID / SIDE
BONDS = np.array([[1, 0], [0, 1], [1, 1], [1, -1]])


def net(x, stiffness=1.0):
    """A periodic square net with springs along the sides and diagonals; further atoms are loose."""
    total, sheet = 0.0, x[: SIDE**2].reshape(SIDE, SIDE, 2)
    for bond in BONDS:
        d = jnp.roll(sheet, tuple(-bond), (0, 1)) - sheet
        d = d - SIDE * jnp.round(d / SIDE)
        total += jnp.sum((jnp.linalg.norm(d, axis=-1) - np.linalg.norm(bond)) ** 2)
    return stiffness * total / 2


def phonons():
    directions = np.einsum("bi,bj,b->bij", BONDS, BONDS, 1 / np.sum(BONDS**2, axis=1))
    matrices = np.einsum("kb,bij->kij", 2 - 2 * np.cos(WAVES @ BONDS.T), directions)
    return np.sort(np.linalg.eigvalsh(matrices).ravel())[2:]


def test_a_periodic_solid_dense_and_sparse():
    dense, sparse = normal_modes(net, GRID, 2.0), normal_modes(net, GRID, 2.0, k=10)
    assert dense.n_zero == sparse.n_zero == 2
    assert_allclose(dense.eigenvalues, phonons() / 2)
    assert_allclose(sparse.eigenvalues, phonons()[:10] / 2)
    assert_allclose(2 * sparse.vectors.T @ sparse.vectors, np.eye(10), atol=1e-10)
    assert jax.eval_shape(lambda x: normal_modes(net, x, 1.0), GRID).eigenvalues.shape == (70,)


def test_derivatives_of_the_lowest_modes():
    total = lambda k, m: normal_modes(lambda x: net(x, k), GRID, m, k=8).eigenvalues.sum()
    found = jax.jit(jax.grad(total, (0, 1)))(1.0, 2.0)
    assert_allclose(found, phonons()[:8].sum() * np.array([1 / 2, -1 / 4]))


def test_a_rattler_keeps_its_zero_modes_and_has_no_free_energy():
    x = np.vstack([GRID, [0.5, 0.5]])
    w, v, n_zero = normal_modes(net, x, 1.0, k=6)
    assert n_zero == 2
    assert_allclose(w, [0, 0, *phonons()[:4]], atol=1e-10)
    assert_allclose(v.T @ v, np.eye(6), atol=1e-10)
    assert_allclose(v.reshape(-1, 2, 6).sum(0), 0, atol=1e-10)
    with pytest.raises(ValueError, match=r"2 zero mode\(s\) besides the 2 free"):
        harmonic_free_energy(net, x, 1.0, 0.1)


def test_a_batch_in_float32():
    x = np.stack([TETRAHEDRON, TETRAHEDRON + 1]).astype(np.float32)
    masses = np.array([[1.0], [2.0]]) * np.ones(4)
    modes = normal_modes(FREE, x, masses)
    assert modes.eigenvalues.dtype == np.float32
    assert_allclose(modes.eigenvalues, [TETRAHEDRON_MODES, TETRAHEDRON_MODES / 2], rtol=1e-4)


def test_a_saddle_has_modes_but_no_free_energy():
    assert normal_modes(FREE, SQUARE, 1.0).frequencies[0] < -1
    with pytest.raises(ValueError, match=r"2 imaginary mode"):
        harmonic_free_energy(FREE, SQUARE, 1.0, 0.1)


@pytest.mark.parametrize("kT", [0.0, 0.01, 1.0, 1e4])
def test_free_energies_of_independent_oscillators(kT):
    quanta = 0.3 * np.sqrt(TETRAHEDRON_MODES)
    thermal = kT * np.log1p(-np.exp(-quanta / kT)).sum() if kT else 0
    found = harmonic_free_energy(FREE, TETRAHEDRON, 1.0, kT, hbar=0.3, quantum=True)
    assert_allclose(found, -6 + quanta.sum() / 2 + thermal, rtol=1e-10)
    if kT:
        found = harmonic_free_energy(FREE, TETRAHEDRON, 1.0, np.array([kT, kT]), hbar=0.3)
        assert_allclose(found, [-6 + kT * np.log(quanta / kT).sum()] * 2, rtol=1e-10)


def test_entropy_and_heat_capacity():
    f = lambda kT: harmonic_free_energy(FREE, TETRAHEDRON, 1.0, kT, quantum=True)
    half = np.sqrt(TETRAHEDRON_MODES) / (2 * 5.0)
    assert_allclose(-5.0 * jax.hessian(f)(5.0), np.sum((half / np.sinh(half)) ** 2))


def test_a_free_axis_that_moves_with_a_parameter():
    """Moving an isotropic trap changes nothing, though the free rotations move with it."""

    def f(t):
        p = parameters(trap=(5, 5, 5)).at[4].set(t)
        return harmonic_free_energy(cluster_with(p), at_origin + t * jnp.eye(3)[0], 1.0, 1.0)

    at_origin = minimize(cluster, jiggled(TETRAHEDRON), parameters(trap=(5, 5, 5)))
    slope = lambda t: jax.jvp(f, (t,), (1.0,))[1]
    assert_allclose(jax.jvp(slope, (0.0,), (1.0,)), 0, atol=1e-9)


def test_gradient_of_repeated_frequencies():
    def f(sigma):
        modes = normal_modes(cluster_with(parameters().at[0].set(sigma)), sigma * TETRAHEDRON, 1.0)
        return modes.frequencies.sum()

    assert_allclose(jax.grad(f)(1.0), -np.sqrt(TETRAHEDRON_MODES).sum())
    assert_allclose(difference(f, 1.0, 1.0), -np.sqrt(TETRAHEDRON_MODES).sum())


def test_a_dimer():
    modes = normal_modes(FREE, np.array([[0, 0, 0], [0, 0, BOND]]), np.array([1.0, 1e6]))
    assert modes.n_zero == 5
    assert_allclose(modes.eigenvalues, [SPRING * (1 + 1e-6)])


@pytest.mark.parametrize(
    ("x", "masses", "k", "message"),
    [
        (jiggled(TETRAHEDRON, 0.002), 1.0, None, "not a stationary point.*minimize"),
        (TETRAHEDRON[[0, 1, 2, 1]], 1.0, None, "atoms 1 and 3 overlap"),
        (np.vstack([TETRAHEDRON[:3], TETRAHEDRON[1] + 1e-5]), 1.0, None, "atoms 1 and 3 overlap"),
        (TETRAHEDRON, np.ones(3), None, r"masses of shape \(3,\) for 4 atoms"),
        (TETRAHEDRON, np.array([1.0, 1, 0, 1]), None, "atom 2 has mass 0"),
        (TETRAHEDRON, -1.0, None, "masses must be positive"),
        (TETRAHEDRON, 1.0, 7, "k=7 is more than the 6 modes"),
        (TETRAHEDRON, 1.0, 0, "k to be an integer"),
        (np.zeros((5000, 3)), 1.0, None, "at most 8000 coordinates"),
    ],
)
def test_bad_input(x, masses, k, message):
    with pytest.raises(ValueError, match=message):
        normal_modes(FREE, x, masses, k=k)


def test_bad_temperature():
    with pytest.raises(ValueError, match="kT and hbar must be positive"):
        harmonic_free_energy(FREE, TETRAHEDRON, 1.0, -1.0)


def test_under_jit_a_failure_is_nan_with_a_warning():
    f = jax.jit(lambda x: harmonic_free_energy(FREE, x, 1.0, 0.1))
    with pytest.warns(RuntimeWarning, match="not a stationary point"):
        assert np.isnan(f(jiggled(TETRAHEDRON)))
    with pytest.warns(RuntimeWarning, match="imaginary"):
        assert np.isnan(f(SQUARE))


def test_a_very_heavy_atom_is_a_wall():
    """Each light atom of a trimer then has the bond's k, and their own bond adds to two modes."""
    x, k = np.array([[0, 0, 0], [1, 0, 0], [0.5, 0.75**0.5, 0]]) * 2 ** (1 / 6), 72 / 2 ** (1 / 3)
    found = normal_modes(lennard_jones, x, [1, 1, 1e20]).eigenvalues
    assert_allclose(found, k * np.array([1.5 - 0.75**0.5, 1, 1.5 + 0.75**0.5]), rtol=1e-9)
    with pytest.raises(ValueError, match="masses range.*fixed="):
        normal_modes(lennard_jones, x, [1, 1, 1e30])
