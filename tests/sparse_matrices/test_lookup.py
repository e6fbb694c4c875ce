"""contains, lookup and row against a dictionary of the stored entries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import simjac as sj
from simjac.sparse import contains, from_scipy, lookup, row

SHAPE = (6, 7)
# Rows 0 and 3 are empty. Row 2 begins with the column after row 1's last, and row 4 with row 2's
# last. (2, 5) is a stored zero, (4, 5) is stored three times, and the last row ends the matrix.
ENTRIES = [
    (1, 0, 1.0), (1, 3, 2.0), (2, 4, 3.0), (2, 5, 0.0), (4, 5, 4.0), (4, 5, 5.0), (4, 5, -2.0),
    (4, 6, 6.0), (5, 0, 7.0), (5, 2, 8.0), (5, 6, 9.0),
]  # fmt: skip
LAYOUTS = ["coo", "coo flagged", "coo shuffled", "csr", "csr flagged", "csr shuffled"]
GRID = np.indices(SHAPE)


def build(layout, entries=ENTRIES, shape=SHAPE):
    rows, cols, data = map(np.array, zip(*entries))
    if "shuffled" in layout:
        order = np.random.default_rng(0).permutation(len(rows))
        order = order[np.argsort(rows[order], kind="stable")] if "csr" in layout else order
        rows, cols, data = rows[order], cols[order], data[order]
    pointers = np.searchsorted(rows, np.arange(shape[0] + 1))
    rows, cols, data = np.append(rows, shape[0]), np.append(cols, shape[1]), np.append(data, 99.0)
    flags = dict(shape=shape, indices_sorted="flagged" in layout)
    if "csr" in layout:
        return BCSR((data, cols, pointers), **flags)
    return BCOO((data, np.stack([rows, cols], 1)), **flags)


def truth(entries=ENTRIES, shape=SHAPE):
    stored, dense = np.zeros(shape, bool), np.zeros(shape)
    for i, j, value in entries:
        stored[i, j] = True
        dense[i, j] += value
    return stored, dense


def both(a, i, j):
    return contains(a, i, j), lookup(a, i, j)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_entry_with_the_matrix_traced_and_closed_over(layout):
    a = build(layout)
    nested = jax.vmap(jax.vmap(both, (None, None, 0)), (None, 0, None))
    np.testing.assert_equal(jax.device_get(jax.jit(nested)(a, *map(np.arange, SHAPE))), truth())
    np.testing.assert_equal(jax.device_get(jax.jit(lambda *q: both(a, *q))(*GRID)), truth())


@pytest.mark.parametrize("layout", ["coo flagged", "csr shuffled"])
def test_single_queries_wrap_negative_indices_and_find_nothing_out_of_range(layout):
    a, (stored, dense) = build(layout), truth()
    for i, j in np.ndindex(SHAPE):
        assert both(a, i - SHAPE[0], j - SHAPE[1]) == (stored[i, j], dense[i, j])
    for i, j in [(6, 7), (6, 0), (5, 7), (-7, 0), (1, -8), (2**32 + 1, 0)]:
        assert both(a, i, j) == (False, 0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_many_queries_on_a_larger_matrix(layout):
    rng, shape = np.random.default_rng(1), (150, 90)
    places = sorted(zip(rng.integers(0, 150, 2000), rng.integers(0, 90, 2000)))
    entries = [(i, j, float(rng.integers(9))) for i, j in places]
    found = both(build(layout, entries, shape), *np.indices(shape))
    np.testing.assert_equal(jax.device_get(found), truth(entries, shape))


def test_few_queries_on_many_sorted_rows():
    a = from_scipy(scipy.sparse.eye_array(500, k=1))
    found = contains(a, np.array([0, 7, 7, 498, 499]), np.array([1, 8, 9, 499, 499]))
    assert found.tolist() == [True, True, False, True, False]


@pytest.mark.parametrize("layout", ["coo shuffled", "csr flagged"])
def test_every_copy_of_an_entry_gets_the_gradient(layout):
    a, weights = build(layout), np.random.default_rng(2).normal(size=SHAPE)
    rest = jax.tree.leaves(a)[1:]
    loss = lambda data: jnp.sum(weights * lookup(type(a)((data, *rest), shape=SHAPE), *GRID) ** 2)
    i, j = np.asarray((a.to_bcoo() if isinstance(a, BCSR) else a).indices)[:-1].T
    expected = np.append(2 * (weights * truth()[1])[i, j], 0)
    for derivative in (jax.grad, jax.jacfwd, sj.grad):
        np.testing.assert_allclose(jax.jit(derivative(loss))(a.data), expected, rtol=1e-14)


def test_gradient_with_integer_leaves_allowed():
    gradient = jax.jit(jax.grad(lambda a: lookup(a, 4, 5), allow_int=True))(build("csr"))
    assert gradient.data.tolist() == [0, 0, 0, 0, 1, 1, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows(layout):
    read = jax.jit(jax.vmap(lambda a, i: row(a, i, 5), (None, 0)))
    columns, values, valid = map(np.asarray, read(build(layout), jnp.arange(7)))
    for i in range(7):
        expected = [(j, value) for r, j, value in ENTRIES if r == i]
        assert sorted(zip(columns[i, valid[i]], values[i, valid[i]])) == sorted(expected)
    assert np.all(columns[~valid] == SHAPE[1]) and np.all(values[~valid] == 0)


def test_a_row_longer_than_size_is_an_error_unless_truncated():
    a = build("csr")
    assert row(a, 4, 4)[2].all()
    with pytest.raises(ValueError, match="more entries than size=3"):
        row(a, 4, 3)
    with pytest.raises(Exception, match="more entries than size=3"):
        jax.block_until_ready(jax.jit(jax.vmap(lambda i: row(a, i, 3)))(jnp.arange(6)))
    assert row(a, 4, 3, truncate=True)[1].tolist() == [4, 5, -2]


def test_padding_within_a_row_takes_no_place():
    a = BCSR(
        (np.arange(1.0, 8), np.array([0, 3, 3, 2, 3, 1, 3]), np.array([0, 4, 7])), shape=(2, 3)
    )
    columns, values, _ = row(a, jnp.arange(2), 2)
    assert columns.tolist() == [[0, 2], [1, 3]] and values.tolist() == [[1, 4], [6, 0]]
    assert row(a, 1, 1)[1].tolist() == [6]
    with pytest.raises(ValueError, match="more entries than size=1"):
        row(a, 0, 1)


def test_batches_of_matrices():
    dense = np.random.default_rng(3).integers(0, 2, (3, *SHAPE)) * 1.5
    for kind in (BCOO, BCSR):
        a = kind.fromdense(dense, n_batch=1)
        np.testing.assert_array_equal(lookup(a, *GRID), dense)
        picked = jax.vmap(contains)(a, jnp.arange(3), jnp.arange(3))
        np.testing.assert_array_equal(picked, [dense[i, i, i] != 0 for i in range(3)])


def test_other_layouts_small_index_types_and_negative_stored_indices():
    dense = truth()[1]
    np.testing.assert_array_equal(lookup(BCOO.fromdense(dense, n_batch=1), *GRID), dense)
    tall = from_scipy(scipy.sparse.eye_array(300))
    assert contains(tall, np.int8(-1), 299) and contains(tall, np.uint8(255), np.uint8(255))
    assert lookup(BCOO((jnp.ones(2), jnp.array([[-1, -1], [2, 2]])), shape=(3, 3)), 2, 2) == 2


def test_no_entries_and_no_queries():
    empty = scipy.sparse.csr_array(SHAPE)
    assert both(empty, 1, 1) == (False, 0) and not row(empty, 0, 2)[2].any()
    assert lookup(build("csr"), np.zeros(0, int), 0).shape == (0,)


def test_bad_input():
    with pytest.raises(TypeError, match="must be integers"):
        contains(build("csr"), 1.0, 2)
    with pytest.raises(TypeError, match="BCOO, a BCSR or a SciPy"):
        lookup(np.eye(3), 0, 0)
    with pytest.raises(ValueError, match="static integer"):
        jax.jit(lambda size: row(build("csr"), 0, size))(3)
