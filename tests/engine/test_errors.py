"""Bad input is refused with its cause and remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive

import simjac as sj
from simjac._engine.jaxpr import differentials

X = jnp.array([0.2, 0.9, 0.4])


@pytest.mark.parametrize(
    "attempt, error, message",
    [
        (lambda: sj.grad(jnp.sum)(jnp.arange(3)), TypeError, "int64.*jnp.asarray"),
        (lambda: sj.jacobian(jnp.sin)({"a": "text"}), TypeError, "str"),
        (lambda: sj.grad(jnp.sin)(X), TypeError, r"scalar.*\(3,\).*sj.jacobian"),
        (lambda: sj.jacobian(jnp.argsort)(X), TypeError, "int.*has_aux"),
        (lambda: sj.grad(jnp.sum, 1)(X), TypeError, "argnums.*1 positional"),
        (lambda: sj.grad(jnp.sum, 0.5), TypeError, "argnums"),
        (lambda: sj.grad(jnp.sum, (0, -1))(X), ValueError, "twice"),
        (lambda: sj.grad(jnp.sum, has_aux=True)(X), TypeError, "pair"),
        (lambda: sj.grad(X), TypeError, "function"),
        (lambda: sj.grad(jnp.sum, order="best"), ValueError, "'best'.*'markowitz'"),
        (lambda: sj.grad(jnp.sum, order=3), ValueError, "permutation"),
        (lambda: sj.jacobian(jnp.sin, order=[0, 0, 7])(X), ValueError, r"unknown: \[7\]; repeated"),
        (lambda: sj.grad(jnp.sum, backend="opencl"), ValueError, "'opencl'.*'native'"),
        (lambda: sj.grad(jnp.sum, memory_limit="lots"), ValueError, "bytes"),
        (lambda: sj.explain(jnp.sum, X, derivative="curl"), ValueError, "'curl'"),
        (lambda: sj.jacobian(jnp.sin)(X + 1j), TypeError, "complex"),
    ],
)
def test_bad_calls(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@pytest.mark.parametrize("derivative", [sj.grad, sj.jacobian, sj.hessian])
def test_a_primitive_with_no_rule_is_named_and_never_zero(derivative):
    mystery = Primitive("mystery")
    mystery.def_abstract_eval(lambda x: x)
    with pytest.raises(TypeError, match=r"(?s)'mystery' at .*test_errors.py.*defelemental"):
        derivative(lambda x: jnp.sum(mystery.bind(x)))(X)


def test_a_callback_needs_no_rule_off_the_derivatives_path():
    outside = lambda x: jax.pure_callback(np.exp, X, x)
    f = lambda x: (jnp.sum(x * outside(jax.lax.stop_gradient(x))), outside(x))
    for found in sj.grad(f, has_aux=True)(X):
        np.testing.assert_allclose(found, np.exp(X))


def test_a_jvp_that_is_not_linear_is_refused():
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda p, t: (p[0], t[0] * t[0]))
    with pytest.raises(TypeError, match="linear"):
        sj.jacobian(f)(X)


MILLION = jax.ShapeDtypeStruct((10**6,), float)


def test_a_huge_dense_result_is_refused():
    with pytest.raises(MemoryError, match="1,000,000 x 1,000,000.*8 TB.*sparse=True.*memory_limit"):
        sj.jacobian(jnp.sin)(jnp.zeros(10**6))


@pytest.mark.parametrize(
    "f, derivative",
    [
        (lambda x: x / jnp.sum(x**2), "jacobian"),
        (jnp.cumsum, "jacobian"),
        (lambda x: jax.lax.while_loop(lambda c: c[0] > 1, jnp.sqrt, x).sum(), "grad"),
        (lambda x: jnp.sum(x**2) ** 2, "hessian"),
        (lambda x: jnp.sum(jnp.sin(x[:, None] * x)), "grad"),
        (
            lambda x: x.reshape(10, -1) / jnp.sum(x.reshape(10, -1) ** 2, 1, keepdims=True),
            "jacobian",
        ),
    ],
)
def test_fill_in_is_refused(f, derivative):
    with pytest.raises(sj.TooLargeError, match="[GT]B.*memory_limit"):
        sj.explain(f, MILLION, derivative=derivative)


def test_the_limit_can_be_moved(monkeypatch):
    monkeypatch.setenv("SIMJAC_MEMORY_LIMIT", "1e3")
    x = jnp.ones(20)
    with pytest.raises(sj.TooLargeError):
        sj.jacobian(jnp.sin)(x)
    assert sj.jacobian(jnp.sin, memory_limit=1e4)(x).shape == (20, 20)


def test_indices_never_overflow():
    with pytest.raises(sj.TooLargeError, match="int32"):
        sj.jacobian(jnp.sin, memory_limit=1e15)(jnp.zeros(50_000))
    with pytest.raises(sj.TooLargeError, match="int32"):
        sj.explain(jnp.sin, jax.ShapeDtypeStruct((2**31,), float), memory_limit=1e15)
    # Here row * columns passes int32, although no index does.
    found = sj.jacobian(lambda x: x[::-1] ** 2, sparse=True)(jnp.ones(100_000))
    assert (found.indices.sum(1) == 99_999).all() and (found.data == 2).all()


@pytest.mark.parametrize("derivative", [sj.grad, sj.hessian])
@pytest.mark.parametrize("f", [lambda x: jnp.cbrt(x).sum(), lambda x: jax.nn.relu(x).sum()])
def test_a_fault_of_the_engine_is_not_taken_for_a_missing_rule(f, derivative, monkeypatch):
    # The engine's own call of it then raises a TypeError, as JAX does for some missing rules.
    monkeypatch.setattr(differentials, "restricted", lambda: None)
    with pytest.raises(TypeError, match="^test_a_fault.*takes 0 positional") as caught:
        derivative(f)(X)
    assert "linearized" in [entry.name for entry in caught.traceback]
