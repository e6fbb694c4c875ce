"""A call means what it does under `jax.grad`, compiles seldom, and leaves nothing behind."""

import gc
import math
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close
from jax import lax
from platforms import needs_cpu

import simjac as sj
from simjac._engine import cache, compiled

X = jnp.linspace(0.3, 1.4, 4)


@pytest.fixture
def plans(monkeypatch):
    made, planner = [], compiled.plan

    def plan(*args):
        found = planner(*args)
        made.append(weakref.ref(found))
        return found

    monkeypatch.setattr(compiled, "plan", plan)
    return made


@pytest.mark.parametrize(
    ("factor", "args"),
    [
        (lambda t0, t1: t1 - t0, (1e9, 1e9 + 1)),
        (lambda s, r: s**6 / r**6, (3.4e-10, 3.8e-10)),
        (lambda seconds: seconds * 1000 / 7, (3_000_000,)),
        (lambda t: t[1] - t[0], (np.array([1.7e9, 1.7e9 + 30]),)),
        (
            lambda t: t["to"] / 7 - t["from"] / 7,
            ({"from": np.int32(2e9), "to": np.int32(2e9 + 7)},),
        ),
    ],
)
def test_python_and_numpy_keep_their_arithmetic(factor, args):
    with jax.enable_x64(False):
        assert_close(sj.grad(lambda x, *a: x * factor(*a))(1.0, *args), factor(*args), 1e-6)


def test_a_numpy_argument_may_be_used_as_a_jax_array():
    f = lambda x, k: x[0] * k[jnp.argmax(x)] + x[1] * k.at[0].set(7)[0]
    assert sj.grad(f)(X, np.arange(4.0)).tolist() == [3, 7, 0, 0]


def test_what_is_closed_over_is_read_on_each_call():
    k, settings = np.ones(4), {"power": 2, "scale": 1.0}
    slope = sj.grad(lambda x: settings["scale"] * jnp.sum(k * x ** settings["power"]))
    for k[0], settings["power"], settings["scale"] in [(1, 2, 1.0), (5, 2, 1.0), (5, 3, 0.5)]:
        power = settings["power"]
        assert_close(slope(X), settings["scale"] * k * power * X ** (power - 1))


BODIES = {
    "plain": lambda x, k: x * (k * k),
    "scan": lambda x, k: lax.scan(lambda c, _: (c + x * (k * k / 20), None), 0 * x, length=20)[0],
    "while": lambda x, k: lax.while_loop(
        lambda c: c[0] < 1 + (c[1][0] > 99), lambda c: (c[0] + 1, c[1] * (k * k)), (0, x)
    )[1],
    "cond": lambda x, k: lax.cond(x[0] > 0, lambda: x * (k * k), lambda: x),
    "checkpoint": lambda x, k: jax.checkpoint(lambda x: x * (k * k))(x),
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_new_float_needs_no_new_plan(body, plans):
    slope = sj.grad(lambda x, k: jnp.sum(jnp.sinh(body(x, k))))
    for k in (0.7, 1.0, 0.0, 1.3):
        assert_close(slope(X, k), k * k * np.cosh(k * k * X))
    assert len(plans) == 1


def test_a_closed_over_float_becomes_an_operand_once_it_changes(plans):
    for i, k in enumerate((0.7, 0.8, 0.9, 1.0, 1.1)):
        found = sj.hessian(lambda x, k=k: jnp.sum(jnp.cosh(k * x)), sparse=True)(X)
        assert_close(found.data, k * k * np.cosh(k * X))
        if i == 1:
            plans.clear()
    assert not plans


def test_a_closed_over_matrix_keeps_its_zeros_when_it_changes():
    matrix = np.eye(40)
    jacobian = sj.jacobian(lambda x: matrix @ x, sparse=True)
    for scale in (1, 2, 3):
        matrix[:] = scale * np.eye(40)
        assert jacobian(jnp.ones(40)).data.tolist() == [scale] * 40


def test_a_numpy_list_of_pairs_is_traced_and_a_closed_over_one_is_not(plans):
    bonds = np.array([0, 1])
    f = lambda x, pairs: jnp.concatenate([x[bonds] ** 2,
                                          x[pairs] ** 3])  # fmt: skip
    jacobian = sj.jacobian(f, sparse=True)
    for pairs in ([0, 1], [3, 2]):
        assert_close(jacobian(X, np.array(pairs)).todense(), jax.jacfwd(f)(X, np.array(pairs)))
    assert len(plans) == 1 and len(plans[0]().patterns[0].constant) == 2


def test_old_plans_are_freed(plans, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_HOLDERS", 4)
    cut = []
    slope = sj.grad(lambda x: jnp.sum(jnp.cosh(x[np.array(cut[-1])])))
    for n in range(8):
        cut.append([n % 4] * (n + 2))
        jax.jvp(slope, (X,), (X,))
    gc.collect()
    assert len(plans) == 16 and sum(plan() is not None for plan in plans) <= 4


@pytest.mark.parametrize("size", [3, 50_000])
def test_donating_one_result_leaves_the_others(size):
    hessian, x = sj.hessian(lambda x: jnp.sum(x**3), sparse=True), jnp.ones(size)
    first = hessian(x)
    jax.jit(lambda a: jax.tree.map(lambda v: v + 1, a), donate_argnums=0)(hessian(x))
    for found in (first, hessian(x)):
        assert (found.indices == np.arange(size)[:, None]).all() and (found.data == 6).all()


def cubes(x):
    return jnp.sum(x**3)


def test_a_derivative_pickles_and_can_be_a_method():
    hessian = sj.hessian(cubes, sparse=True)
    hessian(X)
    assert_close(pickle.loads(pickle.dumps(hessian))(X).data, 6 * X)

    class Spring:
        stiffness = 3.0
        slope = sj.grad(lambda self, x: self.stiffness * x**2, 1)

    assert Spring().slope(1.0) == 6


def test_strict_promotion():
    f = lambda x: jnp.sum(jnp.where(x > 0.5, jnp.cumsum(jnp.tile(x, 5))[:4] ** 3, jnp.sort(x)))
    stack = lambda m: jax.jit(jax.jacrev(jax.vmap(m.hessian(f))))(X[None].astype("float32"))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(stack(sj), stack(jax), 1e-5)


def test_our_own_primitives_under_strict_promotion():
    matrices = np.array([np.diag([1.0, 2, 4, 7]) + shift for shift in (0.1, 0.3)])
    slope = lambda eigh: jax.grad(lambda a: jnp.sum(eigh(a)[1][:, 0] ** 4))(matrices)
    expected = slope(jnp.linalg.eigh)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(slope(sj.linalg.eigh), expected)


@needs_cpu
def test_the_back_end_follows_the_platform_that_is_lowered_for(monkeypatch):
    def text(f, platform, **options):
        traced = jax.jit(sj.grad(f, **options)).trace(X)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    assert "@simjac" not in text(cubes, "cuda")
    with pytest.raises(ValueError, match="needs a CPU"):
        text(cubes, "cuda", backend="native")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "custom_call @simjac" in text(lambda x: jnp.sum(x**7), "cpu")


def test_direct_calls_of_a_jitted_function_follow_shapes_and_static_arguments():
    x = jnp.linspace(0.3, 1.4, 7)
    cubes = sj.grad(jax.jit(lambda x: jnp.sum(x**3)))
    for size in [*range(1, 8), 2]:  # more shapes than JAX's dispatch is given
        np.testing.assert_allclose(cubes(x[:size]), 3 * x[:size] ** 2)
    powers = sj.grad(jax.jit(lambda x, n: jnp.sum(math.prod([x] * n)), static_argnums=1))
    for n in (2, 3):
        np.testing.assert_allclose(powers(x, n), n * x ** (n - 1))
