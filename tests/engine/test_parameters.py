"""No rule ignores a parameter, or a part of the range of floats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.programs import PROGRAMS, X
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from numpy.testing import assert_allclose, assert_array_equal
from platforms import FUSED

import simjac as sj
from simjac._engine.jaxpr import jaxprs, parameters

each_backend = pytest.mark.parametrize("backend", [FUSED, "xla"])
W, HIGHEST = np.array([4.0, 5, 6]), lax.AccuracyMode.HIGHEST


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("fun, first", [(jnp.ones_like, 1), (lambda w: w, 4), (jnp.square, 16)])
def test_apply_at_an_index(fun, first, is_constant):
    f = lambda x, w: jnp.sum(x * jnp.asarray(W if is_constant else w).at[0].apply(fun))
    assert_array_equal(sj.grad(f)(np.ones(3), jnp.asarray(W)), [first, 5, 6])


def test_apply_has_no_derivative():
    with pytest.raises(TypeError, match="Cannot differentiate 'scatter'"):
        sj.grad(lambda x: x.at[0].apply(lambda x: x).sum())(W)


def test_product_with_another_type():
    wider = lambda x: x * lax.mul(np.int8(100), np.int8(100), out_dtype=np.int32)
    assert sj.grad(wider)(1.0) == 10_000
    x = np.float32([1e30, 3])
    square = lambda x: lax.mul(x, x, out_dtype=np.float64).sum()
    value, slopes = sj.value_and_grad(square)(x)
    assert_allclose([value, *slopes], [1e60, 2e30, 6], 1e-6)
    assert_array_equal(sj.hessian(square, sparse=True)(x).data, [2, 2])


@pytest.mark.parametrize("fun, slope", [(lax.tanh, 4 * np.exp(-80)), (lax.logistic, np.exp(-40))])
def test_accuracy(fun, slope):
    f = lambda x: fun(x, accuracy=HIGHEST)
    assert_allclose([sj.grad(f)(40.0), jax.grad(f)(40.0)], slope, 1e-12)
    assert_allclose(sj.hessian(f)(40.0), jax.hessian(f)(40.0), 1e-12)


def test_a_dot_algorithm_is_left_to_jax():
    x = np.float32([1.001, 2.003])
    f = lambda x: jnp.dot(x, x, precision=lax.DotAlgorithmPreset.F32_F32_F32)
    assert sj.explain(f, x).fallbacks == ("dot_general",)
    assert_allclose(sj.grad(f)(x), 2 * x, 1e-6)
    assert not sj.explain(lambda x: jnp.dot(x, x, precision="highest"), x).fallbacks


@pytest.mark.parametrize("name", ["neg", "square", "stop_gradient", "cumsum"])
def test_a_parameter_from_a_later_jax(name):
    """A primitive with a familiar name, whose new parameter changes what it does."""
    later, fun = Primitive(name), lambda x, shift: jnp.roll(x, shift)
    later.def_impl(fun)
    later.def_abstract_eval(lambda x, shift: x)
    mlir.register_lowering(later, mlir.lower_fun(fun, multiple_results=False))
    ad.defjvp(later, lambda change, x, shift: fun(change, shift))
    f = lambda x: later.bind(x, shift=1) * later.bind(W, shift=1)
    assert_array_equal(sj.jacobian(f)(W), np.roll(np.diag(W), 1, 0))


def test_this_jax_has_no_parameter_that_is_new():
    """One would cost speed and sparsity, until `parameters.py` lists it."""
    for f in PROGRAMS.values():
        for eqn in jaxprs.all_equations(jax.make_jaxpr(f)(X).jaxpr):
            assert not parameters.has_new_names(eqn), (eqn.primitive, list(eqn.params))


@each_backend
def test_slopes_far_from_one(backend):
    f = lambda x: jnp.arcsinh(x[0]) + jnp.expm1(x[1]) + jnp.arctan2(x[2], x[3])
    slopes = sj.grad(f, backend=backend)(np.array([1e200, -40, 1e-200, 2e-200]))
    assert_allclose(slopes, [1e-200, np.exp(-40), 4e199, -2e199], 1e-14)


def test_curvatures_near_zero_under_an_outer_gradient():
    f = lambda x: jnp.arcsin(x[0]) + jnp.arccos(x[1]) + jnp.tanh(x[2]) + jnp.arctanh(x[3])
    curvatures = jax.grad(lambda x: sj.grad(f)(x).sum())(jnp.full(4, 1e-30))
    assert_allclose(curvatures, [1e-30, -1e-30, -2e-30, 2e-30], 1e-14)


@each_backend
@pytest.mark.skipif(not hasattr(lax, "fma"), reason="this JAX has no fma")
def test_fma_rounds_once(backend):
    a = np.full(9, 1 + 2.0**-30)
    f = lambda x, a, square: jnp.sum(x * lax.fma(a, a, -square))
    assert_array_equal(sj.grad(f, backend=backend)(a, a, a * a), 2.0**-60)
    assert_array_equal(sj.grad(lambda x: f(x, a, a * a), backend=backend)(a), 2.0**-60)


PRODUCTS = {
    "left": lambda mask, y: mask * y,
    "right": lambda mask, y: y * mask,
    "converted first": lambda mask, y: jax.jit(lax.mul)(mask.astype("f4").astype(y.dtype), y),
    "moved": lambda mask, y: mask.astype(y.dtype).reshape(3, 1) * y[:, None],
    "complex": lambda mask, y: (mask * (y + 0j)).real,
    "dot": lambda mask, y: mask @ y,
    "times one": lambda mask, y: (1.0 * mask + 0) * y,
    "einsum": lambda mask, y: jnp.einsum("ij,j->ij", mask[None], y),
}


@each_backend
@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_boolean_times_infinity(product, is_constant, backend):
    def f(x, m):
        m = jnp.arange(3.0) if is_constant else m
        return jnp.sum(product(m != 0, x**2 / m)) + jnp.sum(product(m != 0, 1 / m)) * x[0]

    args = jnp.ones(3), jnp.arange(3.0)
    value, slopes = sj.value_and_grad(f, backend=backend)(*args)
    assert_allclose([value, *slopes], [3, 1.5, 2, 1])
    assert_allclose(sj.hessian(f, backend=backend)(*args), np.diag([0, 2, 1]))


@pytest.mark.parametrize("spec", ["bi,jb->bij", "ij,ji->", "ij,kl->ijkl", "bi,ib->b"])
def test_a_dot_with_a_boolean_keeps_its_axes(spec):
    mask, y = np.array([[1, 0, 1], [1, 1, 0]]) > 0, np.arange(6.0).reshape(3, 2)
    value, _ = sj.value_and_jacobian(lambda y, mask: jnp.einsum(spec, mask, y))(y, mask)
    assert_array_equal(value, np.einsum(spec, mask, y))


def test_boolean_over_a_constant_zero():
    f = lambda x: jnp.sum((x > 0) / np.arange(3.0) * x)
    assert_allclose(sj.grad(f)(np.array([-1.0, 1, 1])), [0, 1, 0.5])
