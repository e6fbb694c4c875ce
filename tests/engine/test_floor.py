"""Where elimination would fill in, coloured columns are swept. The route changes no answer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from engine.checks import assert_close, check_hessian, summed
from jax import lax
from platforms import FUSED, needs_cpu

import simjac as sj
from benchmarks import cliff_programs
from simjac._engine import cache, tuning
from simjac._engine.passes.sweep import colouring, local
from simjac._engine.passes.sweep.floor import Floor

normal = cliff_programs.normal


@pytest.fixture
def route(request, monkeypatch):
    """Plans made meanwhile take this route, whatever it costs."""

    def swept(floor):
        reverse = request.param == "rows"
        floor._routes = {reverse: floor._routes[reverse]}
        return floor._swept()

    eliminated = lambda floor: floor._graph.jacobians(request.param)
    is_swept = request.param in ("columns", "rows")
    monkeypatch.setattr(Floor, "jacobians", swept if is_swept else eliminated)
    monkeypatch.setattr(tuning, "CHUNK_COLUMNS", (8, 8))
    context = cache.context
    monkeypatch.setattr(cache, "context", lambda: (context(), request.param))
    return request.param


def stepped(step, steps=20):
    return lambda x: lax.scan(lambda c, _: (step(c), None), x, length=steps)[0]


def diffuse(u):
    return u + 0.2 * jnp.sin(jnp.roll(u, 1) - u)


def forced(x):
    """A constant, a carry, inputs and outputs that all move, run backwards."""
    step = lambda c, y: (jnp.tanh(c * x[:5] + y), c[::2] ** 2)
    return lax.scan(step, x[5:10], x[10:].reshape(-1, 5), reverse=True)[1]


def switched(u):
    return lax.cond(u[0] > 0, stepped(diffuse), lambda u: u[::-1] ** 2, u)


def convolved(x):
    h = lax.conv(x.reshape(1, 1, 16, 10), normal(20, 1, 2, 3), (2, 1), "SAME")
    return lax.conv(jnp.tanh(h), normal(1, 20, 3, 3), (1, 1), "VALID")


LOOPS = {
    "band": stepped(diffuse),
    "fori_loop": lambda x: lax.fori_loop(0, 30, lambda i, u: diffuse(u) + 0.01 * i * u, x),
    "nested": stepped(lambda u: jnp.roll(stepped(jnp.sin, 17)(u), 1), 17),
    "periodic_pattern": stepped(lambda u: jnp.roll(u + 1e-4 * jnp.sin(u), 32), 1003),
    "recurrence": lambda x: lax.scan(lambda c, y: (0.9 * c + y * y,) * 2, 0.0, x)[1],
    "forced": forced,
    "switched": switched,
    "convolved": convolved,
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_pattern_inside_a_call_is_kept(name):
    f, x = LOOPS[name], jnp.asarray(1 + 0.1 * normal(160))
    found = sj.jacobian(f, sparse=True)(x)
    expected = jax.jit(jax.jacfwd(f))(x).reshape(found.shape)
    assert_close(summed(found), expected)
    spare = 160 * (name == "switched")  # for the branch that is not taken
    assert found.nse <= np.count_nonzero(expected) + spare


@pytest.mark.parametrize("backend", [FUSED, "xla"])
def test_a_hessian_through_a_scan_is_banded(backend):
    energy = lambda x: jnp.sum(stepped(diffuse)(x) ** 3)
    x = jnp.asarray(normal(160))
    check_hessian(energy, x, backend=backend)
    assert sj.explain(energy, x, derivative="hessian", backend=backend).nnz == 160 * 41


def test_a_hessian_through_a_scan_follows_the_code_of_a_rule():
    """The rule gives a diagonal, but its value is differentiated too, and reads a neighbour."""
    lagged = jax.custom_jvp(diffuse)
    lagged.defjvp(lambda values, changes: (diffuse(*values), changes[0]))
    check_hessian(lambda x: jnp.sum(stepped(lagged)(x) ** 3), jnp.asarray(normal(160)))


@pytest.mark.parametrize("route", ["columns", "rows"], indirect=True)
def test_a_large_scan_is_swept_either_way_with_its_masks(route):
    def f(root, x):
        speed, u, kicks = x[:130], x[130:260], x[260:]

        def step(fields, kick):
            after = diffuse(fields[1]) - 0.1 * root(speed) * fields[0] + kick**2
            return (fields[1], after, after), after[::50]

        last, seen = lax.scan(step, (u, 0 * u, u), kicks, reverse=True)
        return jnp.concatenate([seen[::4].ravel(), last[0][:3], last[1][:3], last[2][:3] ** 2])

    x, masked_root = jnp.asarray(normal(279)), lambda x: jnp.where(x > 0, jnp.sqrt(x), 0.0)
    found = sj.jacobian(functools.partial(f, masked_root))(x)
    assert_close(found, jax.jit(jax.jacrev(functools.partial(f, safe_root)))(x))


@needs_cpu
@pytest.mark.parametrize("route", ["rows"], indirect=True)
def test_a_reverse_sweep_holds_its_result_once(route):
    f, x = lambda x: jnp.sin(x * jnp.sum(x**2) / 400), jnp.asarray(normal(400))
    compiled = jax.jit(sj.jacobian(f)).lower(x).compile()
    assert_close(compiled(x), jax.jit(jax.jacfwd(f))(x))
    assert compiled.memory_analysis().temp_size_in_bytes < x.size * x.nbytes / 2


def test_a_swept_matrix_can_be_differentiated_and_mapped():
    f, x = stepped(diffuse), jnp.asarray(normal(2, 130))
    ours = jax.value_and_grad(lambda x: jnp.sum(sj.jacobian(f, sparse=True)(x).data ** 2))
    theirs = jax.value_and_grad(lambda x: jnp.sum(jax.jacfwd(f)(x) ** 2))
    jax.tree.map(assert_close, *(jax.jit(jax.vmap(own))(x) for own in (ours, theirs)))


def test_several_arguments_in_single_precision():
    f = lambda u, k: stepped(lambda u: diffuse(u) * k)(u)
    args = jnp.float32(normal(130)), jnp.float32(0.99)
    found = sj.jacobian(f, (0, 1), sparse=True)(*args)
    assert [(own.nse, own.dtype) for own in found] == [(130 * 21, "float32"), (130, "float32")]
    for own, expected in zip(found, jax.jit(jax.jacfwd(f, (0, 1)))(*args)):
        assert_close(summed(own), expected.reshape(own.shape), 1e-5)


def test_unrolled_steps_plan_in_proportion():
    sizes = []
    for steps in (12, 24):
        f, x, _ = cliff_programs.stepper(200, steps, scan=False)
        plan = sj.explain(f, x)
        assert plan.nnz == 200 * (2 * steps + 1)
        sizes.append(len(plan.vertices))
    assert sizes[1] < 2.5 * sizes[0]


def test_a_sweep_of_rows_is_priced_while_elimination_runs():
    def f(p):
        z = p[:, 0]
        for factor in jnp.unstack(p, axis=1):
            z = jnp.abs(jnp.fft.fft(z * factor + 1j))
        return z.sum(1)

    x = normal(2000, 4, 4)
    expected = jax.jit(jax.grad(lambda x: f(x).sum()))(x)
    assert_close(sj.jacobian(f, sparse=True)(x).data, expected.ravel())


def test_a_sum_over_waves_is_two_matrix_products():
    f, x, _ = cliff_programs.ewald(30)
    check_hessian(f, x)
    plan = sj.explain(f, x, derivative="hessian")
    assert not plan.fallbacks and not plan.colours


def passing(root, x, w):
    """Two layers on a ring whose atoms are numbered at random, with a weight on either side."""
    ring = np.random.default_rng(0).permutation(len(x))
    i, j = np.tile(ring, 2), np.r_[np.roll(ring, 1), np.roll(ring, -1)]
    h = root(x[:, None] * np.linspace(1, 2, 18))
    h = jnp.tanh(jax.ops.segment_sum(h[j] * jnp.cos(x[i])[:, None], i, len(x)) @ w)
    h = jnp.sin(normal(21, 68) / 8 @ h.T).T
    return jax.ops.segment_sum(h[j], i, len(x))[:, :2] + x[:, None]


@pytest.fixture
def clusters(monkeypatch):
    """Plans made meanwhile sweep clusters of columns."""
    calls, sweep = [], local.clusters.sweep
    monkeypatch.setattr(tuning, "LEAST_CLUSTERED_NS", 0)
    monkeypatch.setattr(tuning, "CLUSTER_ENTRY_TIME", 0)
    monkeypatch.setattr(local.clusters, "sweep", lambda *a: calls.append(a) or sweep(*a))
    yield
    assert calls


@pytest.mark.parametrize("route", ["columns"], indirect=True)
@needs_cpu
def test_clusters_keep_masks_and_infinities_apart(route, clusters):
    x, w = jnp.linspace(-0.2, 1, 50), normal(18, 68) / 4
    masked_root = lambda x: jnp.where(x > 0, jnp.sqrt(x), 0.0)
    expected = jax.jit(jax.jacfwd(lambda x: passing(safe_root, x, w)))(x).reshape(100, 50)
    assert_close(
        summed(sj.jacobian(lambda x: passing(masked_root, x, w), sparse=True)(x)), expected
    )

    # The last atom's slope is infinite, and its value is as before.
    steep = lambda y: masked_root(y).at[-1].add(jnp.sqrt(y[-1] - np.linspace(1, 2, 18)))
    found = summed(sj.jacobian(lambda x: passing(steep, x, w), sparse=True)(x))
    assert_close(found[:, :-1], expected[:, :-1])
    assert not np.isfinite(found[:, -1]).all()


@pytest.mark.parametrize("route", ["columns"], indirect=True)
@needs_cpu
def test_clusters_of_two_arguments_can_be_differentiated(route, clusters):
    args, w = tuple(jnp.float32(normal(2, 40))), np.float32(normal(18, 68) / 4)
    g = lambda a, b: passing(jnp.sin, a * b, w)
    ours = lambda *a: sum(jnp.sum(m.data**2) for m in sj.jacobian(g, (0, 1), sparse=True)(*a))
    theirs = lambda *a: sum(jnp.sum(m**2) for m in jax.jacfwd(g, (0, 1))(*a))
    found, expected = (jax.jit(jax.value_and_grad(own))(*args) for own in (ours, theirs))
    jax.tree.map(functools.partial(assert_close, tolerance=1e-4), found, expected)


def test_a_hessian_by_the_weights_of_a_wide_network_uses_matrix_products():
    inputs, layer = normal(20, 9), lambda h, w: jnp.tanh(h @ w.reshape(-1, 12))
    f = lambda w: jnp.sum(layer(layer(inputs, w[:108]), w[108:]) ** 2)
    check_hessian(f, x := jnp.asarray(normal(252) / 3))
    assert sj.explain(f, x, derivative="hessian").fallbacks


def test_a_hessian_by_the_filters_of_a_convolution_keeps_it_whole():
    layer = lambda h, w: jnp.tanh(lax.conv(h, w.reshape(2, 2, 3, 3), (1, 1), "SAME"))
    f = lambda w: jnp.sum(layer(layer(normal(1, 2, 5, 5), w[:36]), w[36:]) ** 2)
    check_hessian(f, x := jnp.asarray(normal(72) / 3))
    assert sj.explain(f, x, derivative="hessian").flops < 1e7


def test_a_surface_of_splines_does_not_give_each_point_all_the_coefficients():
    basis = np.maximum(1 - np.abs(np.linspace(0, 11, 40)[:, None] - np.arange(12)) / 2, 0)
    f = lambda c: jnp.sum(jnp.sqrt(1 + (basis @ c @ basis.T) ** 2))
    check_hessian(f, x := jnp.asarray(normal(12, 12)))
    plan = sj.explain(f, x, derivative="hessian")
    assert plan.flops < 40**2 * x.size**2 and plan.edge_products < 40**2 * x.size


def test_only_the_chosen_polynomial_of_a_large_matrix_is_computed():
    branches = [lambda a: a @ a, lambda a: a @ a @ a - a]
    f = lambda a: lax.switch((a[0, 0] > 0).astype(int), branches, a)
    a = jnp.asarray(normal(14, 14))
    assert "cond" in str(sj.explain(f, a).fallbacks)
    for x in (a, -a):
        assert_close(sj.jacobian(f)(x), jax.jacfwd(f)(x))


@pytest.mark.parametrize("route", ["columns"], indirect=True)
def test_a_sweep_of_transforms_keeps_a_masked_batch_element_out(route):
    def f(root, x):
        spectra = jnp.abs(jnp.fft.fft(root(x.reshape(4, 6)) + 1))
        return jnp.where(x[::6, None] > 0, spectra, 0)

    x = jnp.linspace(-0.3, 1, 24).at[:6].set(0)
    found = sj.jacobian(functools.partial(f, jnp.sqrt))(x)
    assert_close(found, jax.jit(jax.jacfwd(functools.partial(f, safe_root)))(x))


def test_a_network_on_descriptors():
    f, x, _ = cliff_programs.descriptors(5)
    assert np.count_nonzero(check_hessian(f, x)) == sj.explain(f, x, derivative="hessian").nnz


@pytest.mark.parametrize("density", [0.002, 0.03, 0.3])
def test_no_row_has_a_colour_twice(density):
    table = scipy.sparse.random_array((300, 400), density=density, rng=0).tocsr().astype(bool)
    colours = colouring.colours(table)
    for row in np.split(table.indices, table.indptr[1:-1]):
        assert len(set(colours[row]) - {-1}) == len(row)


ROUTES = ["forward", "reverse", "columns", "rows"]
ALIVE = np.arange(24) % 4 > 0


def safe_root(x):
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1.0)), 0.0)


@jax.custom_jvp
def ruled(x):
    return jnp.round(x)


ruled.defjvps(lambda t, _, x: t * jnp.cos(x))


def kinks(root, x):
    """Masks on both sides of a sum, a tie, a read out of range and a rule."""
    pool = lambda y: jax.ops.segment_sum(y, np.arange(24) % 4, 4).repeat(6)
    after = jnp.where(pool(x) > 0, pool(root(x)), 0.0)
    before = root(pool(jnp.where(x > 0, x**2, 0.0)))
    read = (x * before).at[(x * 30).astype(int)].get(mode="clip")
    return after + read + jnp.maximum(x, x[::-1] * ALIVE[::-1] * ALIVE) + ruled(after * x)


@pytest.mark.parametrize("backend", [FUSED, "xla"])
@pytest.mark.parametrize("route", ROUTES, indirect=True)
def test_masks_ties_reads_and_rules(route, backend):
    x = jnp.where(ALIVE, jnp.linspace(0.3, 1, 24), 0)
    found = sj.jacobian(lambda x: kinks(jnp.sqrt, x), sparse=True, backend=backend)(x)
    assert_close(summed(found), jax.jit(jax.jacfwd(lambda x: kinks(safe_root, x)))(x))


@pytest.mark.parametrize("route", ["auto", "columns", "rows"], indirect=True)
def test_an_infinity_stays_in_its_own_entries(route):
    f = lambda x: jnp.cumsum(jnp.sqrt(x).reshape(-1, 3), 1).ravel()
    x = jnp.ones(30).at[27].set(0)
    expected = np.kron(np.eye(10), np.tri(3)) / 2
    expected[27:, 27] = np.inf
    np.testing.assert_array_equal(sj.jacobian(f)(x), expected)


def layers(root, mask, x, w):
    """Rows of NaN or of infinite slope go through two wide products, and are then masked."""
    features = root(x[:, None] * np.linspace(1, 2, 18))
    return mask(x, jnp.tanh(jnp.tanh(features @ w) @ normal(18, 70) / 4)).sum(1)


MASKS = {
    "where": lambda x, y: jnp.where(x[:, None] > 0, y, 0),
    "constant": lambda x, y: y[ALIVE],
}


@functools.cache
def masked_derivative(mask, order, route=None):
    """With no route, JAX's own, of the function with a second `where`."""
    args = jnp.where(ALIVE, jnp.linspace(0.3, 1, 24), -(np.arange(24) % 8.0)), normal(18, 18) / 4
    f = functools.partial(layers, jnp.sqrt if route else safe_root, MASKS[mask])
    derive = (sj.jacobian, sj.hessian) if route else (jax.jacrev, jax.hessian)
    return jax.jit(derive[order - 1](f if order == 1 else lambda *a: f(*a).sum(), (0, 1)))(*args)


@pytest.mark.parametrize(
    "mask, order, route",
    [
        *(("where", 1, route) for route in ROUTES),
        *(("where", 2, route) for route in ("forward", "columns")),
        *(("constant", 1, route) for route in ("reverse", "rows")),
        ("constant", 2, "reverse"),
    ],
    indirect=["route"],
)
def test_masked_rows_of_a_large_product(mask, order, route):
    found, expected = masked_derivative(mask, order, route), masked_derivative(mask, order)
    jax.tree.map(assert_close, found, expected)


@pytest.mark.parametrize("route", ["reverse", "columns"], indirect=True)
def test_data_with_gaps_spoils_only_the_rows_that_use_it(route):
    data = np.where(ALIVE[:, None], normal(24, 200), np.nan)
    f = lambda w: jnp.where(jnp.arange(24)[:, None] > 0 * w[0, 0], data @ w, 0).sum(1)
    expected = data.repeat(2, 1)
    expected[0] = 0
    found = sj.jacobian(f)(jnp.ones((200, 2))).reshape(24, -1)
    np.testing.assert_allclose(found, expected)
    total = sj.grad(lambda w: (data @ w)[ALIVE].sum())(jnp.ones((200, 2)))
    assert_close(total[:, 0], data[ALIVE].sum(0))


def normalised(x):
    y = jnp.sin(x)
    total = jnp.sum(y**2)
    return y / total


def test_the_line_that_fills_in_is_named():
    line = rf"'reduce_sum' at .*test_floor.py:{normalised.__code__.co_firstlineno + 2}\b"
    with pytest.raises(sj.TooLargeError, match=line):
        sj.explain(normalised, jax.ShapeDtypeStruct((10**5,), float))
    plan = sj.explain(normalised, jnp.ones(100))
    assert "reduce_sum" in plan.fills_in and plan.fills_in in str(plan)
    assert not sj.explain(diffuse, jnp.ones(100)).fills_in


def test_the_guard_adds_up_what_is_alive():
    """Neither the entries nor the indices pass the limit alone."""
    energy, x = lambda x: jnp.sum(x**2) ** 2, jnp.ones(1000)
    with pytest.raises(sj.TooLargeError, match="all else that is held"):
        sj.hessian(energy, sparse=True, memory_limit=2e7)(x)
    assert sj.hessian(energy, sparse=True, memory_limit=4e7)(x).nse == 10**6


def test_a_history_that_does_not_fit_is_not_kept():
    """Reverse mode would keep 4.8 MB, and forward mode keeps nothing."""
    f = lambda k: stepped(lambda u: diffuse(u) + 1e-3 * k.repeat(100), 2000)(jnp.zeros(300))[:1]
    x = jnp.asarray(normal(3))
    assert sj.explain(f, x, memory_limit=2e6).colours == 3
    assert_close(sj.jacobian(f, memory_limit=2e6)(x), jax.jacfwd(f)(x))
