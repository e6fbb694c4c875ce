import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from matplotlib.figure import Figure
from matplotlib.image import imread
from numpy.testing import assert_allclose

import simjac as sj

PATTERN = np.array([[1.0, 0, 0], [0, 2, 3]])


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize("convert", [np.asarray, BCOO.fromdense, scipy.sparse.csr_array])
def test_sparsity_shows_the_entries(convert, ax):
    assert (sj.plot.sparsity(convert(PATTERN), ax=ax).images[0].get_array() == (PATTERN != 0)).all()


def test_sparsity_leaves_out_padding_and_never_makes_a_large_matrix_dense(tmp_path):
    n = 10**7
    matrix = BCOO((jnp.ones(3), jnp.array([[0, 0], [n - 1, 0], [n, n]], "int32")), shape=(n, n))
    pixels = sj.plot.sparsity(matrix, path=tmp_path / "new" / "a.png").images[0].get_array()
    assert np.argwhere(pixels).tolist() == [[0, 0], [511, 0]]
    assert imread(tmp_path / "new" / "a.png").std() > 0


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_spectrum_counts_multiplicities_at_any_scale(scale, ax):
    values = scale * np.array([3, 1, 1 + 1e-10, 2, 3, 3, 2.01])
    x, y = sj.plot.spectrum(values, ax=ax).containers[0].markerline.get_data()
    assert_allclose(x, scale * np.array([1, 2, 2.01, 3]))
    assert list(y) == [2, 1, 1, 3]


def test_a_dense_spectrum_does_not_chain_into_one_line(ax):
    lines = sj.plot.spectrum(np.arange(11.0), rtol=0.15, ax=ax).containers[0].markerline
    assert list(lines.get_ydata()) == [2, 2, 2, 2, 2, 1]


def test_a_label_stays_text(tmp_path):
    ax = sj.plot.spectrum([1.0], label=r"$\nothing$", path=tmp_path / "a.svg")
    assert ax.get_xlabel() == r"$\nothing$"


def test_energy_drift_is_relative(ax):
    line = sj.plot.energy_drift([-2, -2.2, -1.9], [0, 5, 10], ax=ax).lines[0]
    assert_allclose(line.get_xydata(), [[0, 0], [5, -0.1], [10, 0.05]])


def test_graph_draws_every_vertex_with_its_turn_and_edges_downwards(tmp_path):
    plan = sj.explain(lambda x, y: jnp.sin(x * y) * jnp.exp(x * y), 1.0, 2.0, argnums=(0, 1))
    ax = sj.plot.graph(plan, path=tmp_path / "a.png")
    labels = [text.get_text() for text in ax.texts if text.get_text()]
    arrows = [text for text in ax.texts if not text.get_text()]
    assert len(labels) == len(plan.graphs[0].names) and any("sin" in text for text in labels)
    turns = sorted(int(text.split("#")[1]) for text in labels if "#" in text)
    assert turns == list(range(1, len(plan.order) + 1))
    assert len(arrows) == len(plan.graphs[0].edges)
    assert all(arrow.xy[1] < arrow.xyann[1] for arrow in arrows)


def long_chain(x):
    for _ in range(200):
        x = jnp.sin(x)
    return x


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: sj.plot.sparsity(np.ones(3)), r"\(3,\)"),
        (lambda: sj.plot.spectrum([]), "non-empty"),
        (lambda: sj.plot.spectrum([1, np.nan]), "NaN"),
        (lambda: sj.plot.energy_drift([1, 2], [0]), "1 times for 2"),
        (lambda: sj.plot.graph(sj.explain(long_chain, 1.0)), "smaller part"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
