"""simjac's sparse Jacobians inside lineax, optimistix, diffrax and SciPy."""

import runpy
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest
from numpy.testing import assert_allclose

import simjac as sj

SOLVER = sj.sparse.lineax_solver()


def test_complex_pytrees_and_their_transposes():
    def product(x):
        return jnp.append(x["u"] * 3 + 1j * jnp.roll(x["u"], 1), (2 - 1j) * x["v"] + x["u"][0])

    like = {"u": jnp.zeros(4, complex), "v": jnp.zeros((), complex)}
    operator = lx.FunctionLinearOperator(product, jax.eval_shape(lambda: like))
    b = jnp.arange(5) + 2j
    matrix, state = np.asarray(operator.as_matrix()), SOLVER.init(operator, {})
    assert len(state.entries[0]) < 40
    x = SOLVER.compute(state, b, {})[0]
    assert_allclose(np.append(x["u"], x["v"]), np.linalg.solve(matrix, b))
    transposed = SOLVER.transpose(state, {})[0]
    for state, a in (transposed, matrix.T), (SOLVER.conj(transposed, {})[0], matrix.T.conj()):
        found = SOLVER.compute(state, {"u": b[:4], "v": b[4]}, {})[0]
        assert_allclose(found, np.linalg.solve(a, b))


def test_singular_and_oblong_operators():
    free = lx.FunctionLinearOperator(
        lambda x: x - jnp.roll(x, 1), jax.ShapeDtypeStruct((5,), float)
    )
    assert lx.linear_solve(free, jnp.ones(5), SOLVER, throw=False).result == lx.RESULTS.singular
    with pytest.raises(ValueError, match="square.*lineax.Normal"):
        SOLVER.init(lx.MatrixLinearOperator(jnp.ones((3, 2))), {})


def test_a_root_by_optimistix_and_its_gradient():
    """The root is x = c, so the gradient of Σ x² is 2c. A dense Jacobian would take 80 GB."""
    c = jnp.linspace(1, 2, 100_000)
    flux = lambda x: x**3 + 0.5 * jnp.append(x[1:], 0)
    newton, adjoint = optx.Newton(1e-10, 1e-10, linear_solver=SOLVER), optx.ImplicitAdjoint(SOLVER)

    def loss(c):
        residual = lambda x, c: flux(x) - flux(c)
        return jnp.sum(optx.root_find(residual, newton, 1.1 * c, c, adjoint=adjoint).value ** 2)

    assert_allclose(jax.jit(jax.grad(loss))(c), 2 * c)


def test_a_stiff_equation_by_diffrax():
    n, rate = 200, 1e3
    wave = jnp.sin(2 * jnp.pi * jnp.arange(n) / n)
    left, right = (np.roll(np.arange(n), shift) for shift in (1, -1))
    heat = diffrax.ODETerm(lambda t, u, args: rate * (u[left] - 2 * u + u[right]))
    stepper = diffrax.Kvaerno3(root_finder=diffrax.VeryChord(1e-9, 1e-9, linear_solver=SOLVER))
    u = diffrax.diffeqsolve(heat, stepper, 0, 1, 0.05, wave).ys[0]
    assert_allclose(u, wave * np.exp(-4 * rate * np.sin(np.pi / n) ** 2), atol=1e-5)


def test_the_example_that_feeds_scipy():
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/scipy_solvers.py"))
    # The kink of Allen and Cahn's equation is a tanh.
    kink = np.tanh(names["grid"] / (np.sqrt(2) * names["WIDTH"]))
    assert_allclose(names["minimum"].x, kink, atol=1e-4)
    assert_allclose(names["flow"].y[:, -1], kink, atol=1e-4)
