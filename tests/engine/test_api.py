"""Structure, types and options of the public functions, against JAX's own."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, summed
from jax.experimental import sparse
from jax.flatten_util import ravel_pytree
from platforms import FUSED

import simjac as sj
from simjac._engine import compiled

TREE = {"a": jnp.array([0.3, 0.5, 0.7]), "b": (jnp.array([[1.0, 2.0], [0.5, 0.1]]), 0.4)}
Y = jnp.array([0.2, 0.9])
BACKENDS = (FUSED, "xla")


def fields(tree, y, scale=1.0):
    matrix, number = tree["b"]
    return {
        "u": scale * jnp.sin(tree["a"]) * number,
        "v": [matrix @ y**2, jnp.sum(tree["a"] * y[0])],
    }


def energy(tree, y):
    return jnp.sum(ravel_pytree(fields(tree, y))[0] ** 3)


def assert_same_tree(found, expected, tolerance=1e-10):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert a.dtype == b.dtype
        assert_close(np.asarray(a, complex), np.asarray(b, complex), tolerance)


@pytest.fixture
def plans(monkeypatch):
    made, planner = [], compiled.plan
    monkeypatch.setattr(compiled, "plan", lambda *args: made.append(1) or planner(*args))
    return made


@pytest.mark.parametrize("argnums", [0, 1, -1, (0,), (1, 0)])
@pytest.mark.parametrize(
    "ours, theirs, f",
    [
        (sj.jacobian, jax.jacrev, fields),
        (sj.grad, jax.grad, energy),
        (sj.value_and_grad, jax.value_and_grad, energy),
        (sj.hessian, jax.hessian, energy),
    ],
)
def test_pytrees_and_argnums(ours, theirs, f, argnums):
    assert_same_tree(ours(f, argnums)(TREE, Y), jax.jit(theirs(f, argnums))(TREE, Y))


def test_hessian_of_several_outputs():
    assert_same_tree(sj.hessian(fields)(TREE, Y), jax.jit(jax.hessian(fields))(TREE, Y))


def test_sparse_results_are_flattened_as_ravel_pytree_does():
    flat, unravel = ravel_pytree(TREE)
    whole = lambda x, y: ravel_pytree(fields(unravel(x), y))[0]
    found = sj.jacobian(fields, (0, 1), sparse=True)(TREE, Y)
    for matrix, expected in zip(found, jax.jacrev(whole, (0, 1))(flat, Y), strict=True):
        assert_close(summed(matrix), expected)
        assert matrix.nse == np.count_nonzero(expected)
    both = jax.hessian(lambda z: energy(unravel(z[:-2]), z[-2:]))(jnp.concatenate([flat, Y]))
    assert_close(np.hstack([*map(summed, sj.hessian(energy, (0, 1), sparse=True)(TREE, Y))]), both)


def test_aux_and_values():
    f = lambda y: (jnp.sum(y**3), {"count": jnp.sum(y > 0.5), "twice": 2 * y, "name": "text"})
    (value, aux), gradient = sj.value_and_grad(f, has_aux=True)(Y)
    assert_close(value, 0.737)
    assert_close(gradient, 3 * Y**2)
    assert aux["count"] == 1 and aux["name"] == "text" and (aux["twice"] == 2 * Y).all()
    hessian, aux = sj.hessian(f, has_aux=True, sparse=True)(Y)
    assert_close(summed(hessian), np.diag(6 * Y))
    assert aux["count"] == 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "dtype, tolerance", [("float32", 1e-5), ("bfloat16", 3e-2), ("float16", 4e-3)]
)
def test_types_are_kept(dtype, tolerance, backend):
    f = lambda x: jnp.sum(jnp.exp(x[1:] * x[:-1]))
    x = jnp.linspace(0.1, 1, 9).astype(dtype)
    for ours, theirs in [(sj.grad, jax.grad), (sj.jacobian, jax.jacrev), (sj.hessian, jax.hessian)]:
        assert_same_tree(ours(f, backend=backend)(x), jax.jit(theirs(f))(x), tolerance)
    assert sj.hessian(f, sparse=True, backend=backend)(x).dtype == dtype


def test_mixed_precision():
    f = lambda a, b: jnp.sin(a * b).astype("float32") * a
    args = Y.astype("float32"), Y
    assert_same_tree(sj.jacobian(f, (0, 1))(*args), jax.jacrev(f, (0, 1))(*args), 1e-6)


def test_complex_inputs_or_outputs():
    z = Y + 1j * Y[::-1]
    loss = lambda z: jnp.sum(jnp.abs(z * z[0] + 1))
    assert_same_tree(sj.grad(loss)(z), jax.grad(loss)(z))
    assert_same_tree(sj.jacobian(jnp.angle)(z), jax.jacrev(jnp.angle)(z))
    wave = lambda x: jnp.exp(1j * x)
    assert_same_tree(sj.jacobian(wave)(Y), jax.jacfwd(wave)(Y))


@pytest.mark.parametrize("format", [sparse.BCOO, sparse.BCSR])
def test_the_gradient_of_a_sparse_matrix_has_its_pattern(format):
    dense = jnp.array([[1.0, 0], [2, 3]])
    gradient = sj.grad(lambda a: jnp.sum((a @ Y) ** 2))(format.fromdense(dense))
    assert isinstance(gradient, format)
    assert_close(gradient.todense(), 2 * np.outer(dense @ Y, Y) * (dense != 0))


def test_other_arguments_may_be_anything():
    def f(x, steps, activation, label, axis=0, *, power):
        for _ in range(steps):
            x = activation(x)
        return jnp.sum(x**power, axis) * len(label)

    gradient = sj.grad(f)
    for steps in (1, 2):
        args = (Y, steps, jnp.tanh, "abc", 0)
        assert_close(gradient(*args, power=2.5), jax.grad(f)(*args, power=2.5))


def test_python_control_flow_falls_back_to_jax_with_a_warning():
    with pytest.warns(UserWarning, match="jnp.where"):
        assert_close(sj.grad(lambda x: x**2 if x > 0 else -x)(3.0), 6.0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_constant_and_unused(backend):
    f = lambda x, unused, empty: (jnp.ones(2), x[:0], jnp.concatenate([empty, x]), jnp.sum(empty))
    args = Y, Y, jnp.zeros(0)
    assert_same_tree(
        sj.jacobian(f, (0, 1, 2), backend=backend)(*args), jax.jacrev(f, (0, 1, 2))(*args)
    )
    found = sj.jacobian(f, (0, 1, 2), sparse=True, backend=backend)(*args)
    assert [(m.shape, m.nse) for m in found] == [((5, 2), 2), ((5, 2), 0), ((5, 0), 0)]
    assert_close(sj.grad(lambda x: 3.0, backend=backend)(Y), np.zeros(2))
    assert sj.hessian(jnp.sum, sparse=True, backend=backend)(Y).nse == 0
    assert sj.hessian(jnp.sum, backend=backend)(jnp.zeros((0, 3))).shape == (0, 3, 0, 3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_nan_in_gives_nan_out(backend):
    x = jnp.array([1.0, jnp.nan, 2.0, 3.0])
    found = sj.grad(lambda x: jnp.sum(jnp.sin(x[1:] * x[:-1])), backend=backend)(x)
    assert np.isnan(found).tolist() == [True, True, True, False]


def test_plans_once_for_each_shape(plans):
    traces = []
    gradient = sj.grad(jax.jit(lambda x, k: traces.append(1) or jnp.sum(jnp.sinh(x) * k) / 7))
    for k in (1.0, 2.0):
        assert_close(gradient(Y, k), np.cosh(Y) * k / 7)
        assert_close(jax.jit(gradient)(Y, k), np.cosh(Y) * k / 7)
    assert len(plans) == len(traces) == 1
    gradient(jnp.ones(3), 1.0)
    assert len(plans) == 2


def test_an_integer_too_large_to_trace_is_static():
    gradient = sj.grad(lambda x, n: jnp.sum(x**2) * float(n))
    for n in (2**70, 2**71, 2**70):
        assert_close(gradient(Y, n) / float(n), 2 * Y)


def test_threads(plans):
    hessian = sj.hessian(lambda x: jnp.sum(jnp.cos(x) * 11), sparse=True)
    points = [jnp.linspace(0, k, 50 + k % 2) for k in range(16)]
    with ThreadPoolExecutor(8) as pool:
        for x, found in zip(points, pool.map(hessian, points)):
            assert_close(found.data, -11 * np.cos(x))
    assert len(plans) == 2


def test_a_print_runs_once(capsys):
    f = lambda x: jax.debug.print("at {}", x[0]) or jnp.sum(x**2)
    assert_close(sj.grad(f)(Y), 2 * Y)
    jax.effects_barrier()
    assert capsys.readouterr().out == "at 0.2\n"


def test_import_changes_nothing_and_float32_works():
    script = """
import sys, jax, jax.numpy as jnp, numpy as np
before = dict(jax.config.values)
import simjac as sj
assert all(jax.config.values[key] == value for key, value in before.items())
assert not {"jax_md", "ase", "lineax", "matplotlib", "tqdm"} & set(sys.modules)
f = lambda x, i: jnp.sum(jnp.sin(x[i] * x[0]))
x, i = np.linspace(0, 1, 20), np.arange(5, 20)
for backend in sys.argv[1:]:
    found = sj.hessian(f, sparse=True, backend=backend)(x, i)
    assert found.dtype == "float32"
    np.testing.assert_allclose(found.todense(), jax.hessian(f)(x, i), atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", script, *BACKENDS], check=True)
