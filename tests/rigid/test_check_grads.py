import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simjac as sj

X = np.array([0.3, -1.2, 2.0])
CAUSES = ("wrong rule", "jump", "kink", "does not exist")
BOTH = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def cause(f, *args, **options):
    with pytest.raises(AssertionError) as failure:
        sj.check_grads(f, args, **options)
    (found,) = [c for c in CAUSES if c in str(failure.value)]
    return found


def sine_with_slope(slope):
    return sj.elemental(jnp.sin, lambda x: (slope(x),))


SMOOTH = {
    "vector": (lambda x: jnp.sin(x) * jnp.sum(x**2), X),
    "stationary": (lambda x: jnp.sum(jnp.cos(x)), 0 * X),
    "constant": (lambda x: jnp.sum(jnp.sin(x) ** 2 + jnp.cos(x) ** 2) - 3, X),
    "exactly zero": (lambda x: jnp.exp(x) * x - x * jnp.exp(x), X),
    "tiny scale": (lambda x: x / jnp.linalg.norm(x), 1e-9 * X),
    "large scale": (lambda x: jnp.sum(jnp.log(x**2)), 1e9 * X),
    "nearly zero": (lambda x: jnp.exp(1 + x), 1e-17 * X),
    "rapid": (lambda x: jnp.sin(200 * x), X),
    "near a kink": (jnp.abs, np.array([0.01, 1.0])),
    "near the edge": (jnp.sqrt, np.array([0.01, 1.0])),
    "mixed sizes": (jnp.log, np.array([1e-3, 1, 1e2])),
    "only rounding": (lambda x: (jnp.linalg.inv(jnp.vander(x)) @ jnp.vander(x))[0, 1:], X),
    "between steps": (lambda x: jnp.floor(x + 0.5), X),
    "at a cutoff": (lambda x: jnp.sum(jnp.maximum(x, 0) ** 2 + x), 0 * X),
}


@BOTH
@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.filterwarnings("error")
def test_smooth_functions_pass(name, dtype):
    f, x = SMOOTH[name]
    sj.check_grads(f, (x.astype(dtype),), modes=("rev", "fwd"))


BROKEN = {
    "sign": (jnp.sign, 0 * X, "jump"),
    "small step": (lambda x: jnp.sum(x) + 0.05 * (x[0] > 0), 0 * X, "jump"),
    "hashed sign": (lambda x: jnp.sign(jnp.sin(1e30 * jnp.sum(x))), X, "jump"),
    "abs": (jnp.abs, 0 * X, "kink"),
    "slight kink": (lambda x: jnp.sum(jnp.exp(x)) + 0.05 * jnp.abs(x[2] - 2), X, "kink"),
    "norm": (jnp.linalg.norm, 0 * X, "kink"),
    "lowest of a pair": (lambda a: jnp.linalg.eigvalsh(a)[0], np.eye(2), "kink"),
    "cube root": (jnp.cbrt, 0 * X, "does not exist"),
    "x log x": (lambda x: jax.scipy.special.xlogy(x, jnp.abs(x)), 0 * X, "does not exist"),
    "tiny flips": (lambda x: 1e-25 * jnp.sign(jnp.sin(1e30 * jnp.sum(x))), X, "jump"),
    "edge": (jnp.sqrt, 0 * X, "does not exist"),
    "pole": (lambda x: 1 / x, 0 * X, "does not exist"),
    "median of a tie": (lambda a: jnp.linalg.eigvalsh(a)[1], np.eye(3), "does not exist"),
    "one in a hundred": (sine_with_slope(lambda x: 1.01 * jnp.cos(x)), X, "wrong rule"),
    "stop_gradient": (lambda x: jnp.sum(x * jax.lax.stop_gradient(x)), X, "wrong rule"),
    "needless NaN": (lambda x: jnp.linalg.norm(x) ** 2, 0 * X, "wrong rule"),
    "zero at tiny scale": (lambda x: jax.lax.stop_gradient(x / x[0]), 1e-9 * X, "wrong rule"),
}


@BOTH
@pytest.mark.parametrize("name", BROKEN)
def test_each_failure_names_its_one_cause(name, dtype):
    f, x, expected = BROKEN[name]
    assert cause(f, x.astype(dtype)) == expected


def test_float64_finds_an_error_of_one_in_a_million():
    assert cause(sine_with_slope(lambda x: 1.000001 * jnp.cos(x)), X) == "wrong rule"


def test_a_constant_output_does_not_hide_a_wrong_one():
    wrong = sine_with_slope(lambda x: 1.001 * jnp.cos(x))
    assert cause(lambda x: (jnp.ones(50), wrong(x)), X, modes=("rev",)) == "wrong rule"


def test_second_order():
    frozen = sine_with_slope(lambda x: jax.lax.stop_gradient(jnp.cos(x)))
    sj.check_grads(frozen, (X,))
    assert cause(frozen, X, order=2) == "wrong rule"
    assert cause(lambda x: x * jnp.abs(x), 0.0, order=2) == "kink"
    sj.check_grads(sine_with_slope(jnp.cos), (X,), order=3)


def test_the_message_names_the_argument_and_both_slopes():
    def f(n, params):
        return 1e6 * params["big"] ** n + jax.lax.stop_gradient(params["small"])

    with pytest.raises(AssertionError, match=r"args\[1\]\['small'\]"):
        sj.check_grads(f, (2, {"big": 1.0, "small": 1.0}))
    with pytest.raises(AssertionError, match=r"slope 6 .* gives 3\."):
        sj.check_grads(lambda x: x * jax.lax.stop_gradient(x), (3.0,))


@pytest.mark.parametrize("factor, passes", [(2, True), (3, False)])
def test_a_custom_vjp_is_checked_in_reverse(factor, passes):
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (factor * x * g,))
    if passes:
        sj.check_grads(square, (X,), order=2)
    else:
        assert cause(square, X) == "wrong rule"


def test_loops_python_branches_complex_values_and_inner_rounding():
    def doubled(x):
        return jax.lax.while_loop(lambda y: y < 10, lambda y: y * y, x)

    sj.check_grads(doubled, (1.5,), order=2)
    sj.check_grads(lambda x: x**3 if x > 0 else -x, (2.0,), order=2)
    sj.check_grads(lambda z: (jnp.abs(z), z * jnp.conj(z) ** 2), (X + 1j,))
    sj.check_grads(lambda x: jnp.sin(x.astype(np.float32)).astype(float), (X,))


def test_a_check_that_rounding_blunts_says_so():
    with pytest.warns(UserWarning, match="float64"):
        sj.check_grads(lambda x: 3e4 + x, (np.float32(1),))


@pytest.mark.parametrize(
    "args, options, error, message",
    [
        (X, {}, TypeError, r"\(x,\)"),
        ((1,), {}, TypeError, "no floating-point argument"),
        ((np.nan,), {}, ValueError, "finite point"),
        ((X,), {"order": 0}, ValueError, "positive integer"),
        ((X,), {"modes": ("back",)}, ValueError, "modes"),
    ],
)
def test_bad_input(args, options, error, message):
    with pytest.raises(error, match=message):
        sj.check_grads(jnp.sin, args, **options)


def test_a_lost_gradient_under_coarse_rounding_does_not_pass_in_silence():
    lost = lambda x: 1e5 + jnp.sin(jax.lax.stop_gradient(x)).sum()
    with pytest.warns(UserWarning, match="Rounding hides"):
        sj.check_grads(lost, (jnp.array([2, 3], "f4"),), modes=("rev",))


def test_a_large_entry_hides_no_wrong_rule_of_a_small_one():
    wrong = jax.custom_gradient(lambda x: (jnp.sin(x), lambda g: -g * jnp.cos(x)))
    with pytest.raises(AssertionError, match="wrong rule"):
        sj.check_grads(lambda x: jnp.stack([1e-9 * wrong(x[0]), x[1]]), (jnp.array([2.0, 3]),))
