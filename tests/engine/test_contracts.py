"""What the engine assumes of JAX and XLA, and of its own layout."""

import ast
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import simjac
from simjac._engine import masks
from simjac._engine.jaxpr import jaxprs

X = jnp.arange(3.0)


def only_equation(f, *args):
    (eqn,) = jax.make_jaxpr(f)(*args).eqns
    return eqn


def test_xla_keeps_the_sign_of_zero_in_scatters_and_sums_of_two():
    values, at = jnp.array([-0.0, -0.0, -0.0, 0.0, 1.0, -1.0]), jnp.array([0, 0, 1, 1, 2, 2])
    total = jax.jit(lambda v, i: jnp.full(4, -0.0).at[i].add(v))(values, at)
    assert np.signbit(total).tolist() == [True, False, False, True]
    cleared = jax.jit(lambda v: v - jnp.where((v == 0) & jnp.signbit(v), -0.0, 0.0))(values)
    assert not np.signbit(cleared[:5]).any()


def test_xla_clamps_a_gather_drops_a_scatter_and_keeps_the_last_write():
    assert X[jnp.array([7])] == 2
    assert (X.at[jnp.array([7])].add(1.0, mode="promise_in_bounds") == X).all()
    assert X.at[jnp.array([1, 1])].set(jnp.array([5.0, 6.0]))[1] == 6


def test_gather_and_scatter_dimension_numbers_correspond():
    pairs = zip(
        lax.GatherDimensionNumbers._fields, lax.ScatterDimensionNumbers._fields, strict=True
    )
    assert list(pairs) == [
        ("offset_dims", "update_window_dims"),
        ("collapsed_slice_dims", "inserted_window_dims"),
        ("start_index_map", "scatter_dims_to_operand_dims"),
        ("operand_batching_dims", "operand_batching_dims"),
        ("start_indices_batching_dims", "scatter_indices_batching_dims"),
    ]


def test_ties_and_kinks():
    assert jax.grad(jnp.abs)(0.0) == 1
    assert jax.grad(jnp.maximum)(1.0, 1.0) == 0.5
    assert np.allclose(jax.grad(jnp.max)(jnp.ones(3)), 1 / 3)


def test_calls_and_scans_can_be_read():
    for wrap in (jax.jit, jax.checkpoint):
        assert (jaxprs.call_body(only_equation(wrap(lax.sin), X))(X)[0] == jnp.sin(X)).all()
    scan = lambda k, c, xs: lax.scan(lambda c, x: ((c[0] * k, c[1] + x), x), (c, c), xs)
    assert jaxprs.scan_groups(only_equation(scan, X, X, X)) == (1, 2)


def test_a_custom_vjp_linearises_to_custom_lin():
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (f(x), x), lambda x, g: (g * x,))
    assert jaxprs.contains(jax.make_jaxpr(jax.linearize(f, X)[1])(X).jaxpr, {"custom_lin"})


def test_a_custom_vjp_names_its_arguments_after_it_is_bound_again():
    f = jax.custom_vjp(lambda k, pair, n: pair[0] * np.ones(3), nondiff_argnums=(0,))
    f.defvjp(lambda *args: (f(*args), None), lambda k, _, g: ((g, g), None))
    call = only_equation(lambda x: f("static", (x, x), 3), X)
    again = only_equation(lambda *args: jaxprs.bind(call, *args), X, X, X, 3)
    assert jaxprs.ruled_operands(call) == jaxprs.ruled_operands(again) == [1, 2]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way():
    root = Path(simjac.__file__).parent
    stages = ["ir", "jaxpr", "lanes", "eliminate", "join", "strict", "schedule", "backends"]
    stage = lambda parts: [stages.index(part) for part in parts if part in stages][:1]
    for path in root.rglob("*.py"):
        place = path.relative_to(root).with_suffix("").parts
        for name in imports(path):
            parts = name.split(".")
            assert parts[:2] != ["jax", "_src"], path
            if parts[0] != "simjac" or place == ("__init__",):
                continue
            assert place[0] != "_common" or parts[1] in ("_common", "_engine"), (path, name)
            if place[0] != "_engine":
                assert parts[1] != "_engine" or parts[2] == "extend", (path, name)
                continue
            assert parts[1] in ("_engine", "_common"), (path, name)
            assert not stage(place) or stage(parts) <= stage(place), (path, name)


def test_jaxs_smooth_functions_are_known_by_name():
    """Each holds a select or a custom rule. A new name would only double the time to set up."""
    matrix = lambda fun: lambda x: fun(jnp.outer(x, x) + 1)
    vector = jax.nn.softplus, jnp.diag, lambda x: jnp.logaddexp(x, 1), jax.nn.logsumexp
    solve = lambda a: jnp.linalg.solve(a, X)
    for fun in (*vector, *map(matrix, (jnp.trace, jnp.linalg.cholesky, solve))):
        assert not masks.selects(jax.make_jaxpr(fun)(X).jaxpr), fun
    assert masks.selects(jax.make_jaxpr(jax.nn.relu)(X).jaxpr)
