"""Forces and sparse Hessians of jax-md's own energies, on its own neighbour lists."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_md import energy, partition, space
from numpy.testing import assert_allclose
from platforms import FUSED

import simjac as sj

SIDE = 4
GRID = np.array(list(itertools.product(range(SIDE), repeat=3)), float)
FORMATS = partition.NeighborListFormat


def embedded_atom(displacement, box, **options):
    taper = lambda r: jnp.where((r > 0) & (r < 1.5), (1.5 - r) ** 3, 0.0)
    density, pair = lambda r: jnp.exp(-r) * taper(r), lambda r: jnp.exp(-2 * r) * taper(r)
    embedding = lambda rho: -jnp.sqrt(rho + 0.1)
    return energy.eam_neighbor_list(displacement, box, density, embedding, pair, 1.5, **options)


CUT = {"r_onset": 1.2, "r_cutoff": 1.5}
# The maker, the lattice spacing, its options, and the formats that it supports.
ENERGIES = {
    "lennard_jones": (energy.lennard_jones_neighbor_list, 1.1, CUT, list(FORMATS)),
    "soft_sphere": (energy.soft_sphere_neighbor_list, 0.9, {}, list(FORMATS)),
    "morse": (energy.morse_neighbor_list, 1.1, CUT, list(FORMATS)),
    "stillinger_weber": (energy.stillinger_weber_neighbor_list, 3.0, {}, [FORMATS.Dense]),
    "eam": (embedded_atom, 1.2, {}, [FORMATS.Dense, FORMATS.Sparse]),
}
CASES = [(name, format.name) for name, entry in ENERGIES.items() for format in entry[-1]]


def system(name, format, make_space=space.periodic):
    make, spacing, options, _ = ENERGIES[name]
    box = SIDE * spacing
    lists, f = make(make_space(box)[0], box, dr_threshold=0.1, format=FORMATS[format], **options)
    noise = np.random.default_rng(0).uniform(-0.08, 0.08, (2, *GRID.shape))
    first, second = jnp.asarray(spacing * (GRID + noise) % box)
    return lists, f, first, second[::-1]


@pytest.mark.parametrize("name, format", CASES)
def test_forces_and_hessians_follow_a_changing_padded_list(name, format):
    lists, f, first, second = system(name, format)
    neighbor = lists.allocate(first, extra_capacity=1)
    ours = jax.jit(lambda x, n: (sj.grad(f)(x, n), sj.hessian(f, sparse=True)(x, n)))
    theirs = jax.jit(lambda x, n, v: jax.jvp(lambda x: jax.grad(f)(x, n), (x,), (v,)))
    v = np.random.default_rng(1).normal(size=first.shape)
    for x, n in [(first, neighbor), (second, neighbor.update(second))]:
        assert not n.did_buffer_overflow and (n.idx == len(x)).any()
        (gradient, hessian), (true_gradient, product) = ours(x, n), theirs(x, n, v)
        assert np.abs(true_gradient).max() > 1e-2
        assert_allclose(gradient, true_gradient, rtol=1e-10, atol=1e-10)
        assert_allclose(hessian @ v.ravel(), product.ravel(), rtol=1e-10, atol=1e-9)


@pytest.mark.parametrize("format", [format.name for format in FORMATS])
def test_the_hessian_of_a_pair_energy_has_entries_in_proportion_to_the_list(format):
    lists, f, x, _ = system("lennard_jones", format)
    neighbor = lists.allocate(x)
    pairs = neighbor.idx.size if format == "Dense" else neighbor.idx.shape[1]
    assert jax.eval_shape(sj.hessian(f, sparse=True), x, neighbor).nse <= 36 * pairs


def test_a_constant_list_in_a_general_box_gives_sorted_unique_entries():
    general = lambda box: space.periodic_general(box * jnp.eye(3), fractional_coordinates=False)
    lists, f, x, _ = system("soft_sphere", "OrderedSparse", general)
    neighbor = lists.allocate(x)
    total = lambda x: f(x, neighbor=neighbor)
    hessian = sj.hessian(total, sparse=True)(x)
    expected = jax.jit(jax.hessian(total))(x).reshape(hessian.shape)
    assert_allclose(hessian.todense(), expected, atol=1e-12)
    assert np.all(np.diff(np.ravel_multi_index(np.array(hessian.indices).T, hessian.shape)) > 0)
    assert hessian.nse < expected.size / 4


@pytest.mark.parametrize("backend", [FUSED, "xla"])
def test_particle_mesh_ewald(backend):
    """Its sum over wave vectors multiplies the infinite first term by False."""
    rng, box = np.random.default_rng(0), 6.0
    x, charges = rng.uniform(0, box, (8, 3)), jnp.array([1.0, -1] * 4)
    f = energy.coulomb(space.periodic(box)[0], box, charges, 8)
    value, slopes = sj.value_and_grad(f, backend=backend)(x)
    expected = jax.jit(jax.value_and_grad(f))(x)
    assert_allclose(value, expected[0], 1e-10, equal_nan=False)
    assert_allclose(slopes, expected[1], 1e-9, equal_nan=False)
