"""Every built-in rule against JAX, over the whole range of floats, up to second derivatives."""

import functools
import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from engine import swept
from jax import lax
from platforms import FUSED, by_cpu

import simjac as sj
from simjac._engine.jaxpr import jaxprs, parameters, rewrites
from simjac._engine.passes.lanes import primitives, small_algebra

GROUPS = {"one": (1, swept.ONE), "two": (2, swept.TWO), "three": (3, swept.THREE)}
GROUPS["solves"] = (2, swept.SOLVES)


def points(group, dtype):
    """One row for each argument. The powers lie on both sides of where a square or cube ends."""
    info, arity = np.finfo(dtype), GROUPS[group][0]
    powers = {1: [0.03, 0.1, 0.2, 0.3, 0.4, 0.48, 0.52, 0.65, 0.9], 2: [0.2, 0.4, 0.65], 3: [0.65]}
    sizes = [float(info.max) ** (sign * p) for p in powers[arity] for sign in (1, -1)]
    if group == "solves":
        # These are made of other rules, whose partials may be multiplied in any order.
        return np.array([(s, s * r) for s in [1, *sizes[:4]] for r in range(-9, 10, 2)], dtype).T
    sizes += [0, 0.3, 1, 2, np.inf]
    if arity < 3:
        sizes += [4 * info.tiny, info.max / 8, 2.5]
    if arity == 1:
        sizes += [info.tiny, info.max, 1 - info.eps, 1 + info.eps, 0.5, 0.999, 1.5, 5, 9, 20, 40]
        sizes += [np.log(info.max) + shift for shift in (-3, 0.3, 3)]
    line = [*sizes, *np.negative(sizes), np.nan]
    return np.array(list(itertools.product(line, repeat=arity)), dtype).T


def orders(arity):
    """How often each argument is differentiated: for the value, the slopes, and the curvatures."""
    unit = np.eye(arity, dtype=int)
    return [0 * unit[0], *unit, *(a + b for a in unit for b in unit)]


def by_jax(fun, x):
    slopes = jax.grad(lambda x: jnp.sum(fun(*x)))
    units = [jnp.zeros_like(x).at[i].set(1) for i in range(len(x))]
    return jnp.vstack([fun(*x), slopes(x), *(jax.jvp(slopes, (x,), (u,))[1] for u in units)])


@functools.cache
def expected(group, dtype):
    rules = GROUPS[group][1].values()
    return np.array(by_cpu(lambda x: [by_jax(fun, x) for fun, *_ in rules], points(group, dtype)))


def found(group, dtype, backend):
    (arity, rules), x = GROUPS[group], points(group, dtype)

    def total(xs):
        ys = [fun(*x) for (fun, *_), x in zip(rules.values(), xs)]
        return sum(map(jnp.sum, ys)), ys

    xs = [list(x)] * len(rules)
    slopes, ys = sj.grad(total, has_aux=True, backend=backend)(xs)
    hessian = sj.hessian(lambda xs: total(xs)[0], sparse=True, backend=backend)(xs)
    shape = (len(rules), *x.shape)
    (rule, i, lane), (other_rule, j, other_lane) = (
        np.unravel_index(own, shape) for own in np.asarray(hessian.indices).T
    )
    curvatures = np.zeros((len(rules), arity * arity, x.shape[1]), dtype)
    own = (rule == other_rule) & (lane == other_lane)
    with np.errstate(all="ignore"):
        np.add.at(curvatures, (rule[own], (j * arity + i)[own], lane[own]), hessian.data[own])
    return np.concatenate([np.array(ys)[:, None], np.array(slopes), curvatures], axis=1)


def close(a, b, dtype):
    """A constant factor may decide whether a number at an end of the range is still in it."""
    info = np.finfo(dtype)
    with np.errstate(all="ignore"):
        a, b = (np.clip(own, info.min / 16, info.max / 16) for own in (a, b))
        return np.isclose(a, b, rtol=400 * info.eps, atol=16 * info.tiny, equal_nan=True)


def exactly(fun, x, order, dtype):
    """NaN where there is no real derivative, or none that a difference can find."""
    if not np.isfinite(x).all():
        return np.nan
    with mp.workprec(4500), np.errstate(over="ignore"):
        try:
            value = mp.diff(fun, list(map(mp.mpf, x.tolist())), order.tolist(), direction=1)
        except (ZeroDivisionError, OverflowError):
            return np.nan
        # Outside its domain a function is complex, but its derivative may be real.
        is_real = abs(mp.im(value)) <= mp.mpf(2) ** -1100 * abs(value)
        return dtype(float(mp.re(value))) if is_real else np.nan


@pytest.mark.parametrize("backend", [FUSED, "xla"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("group", GROUPS)
def test_rules(group, dtype, backend):
    """A result is JAX's, or as near to the true one. A mask may give a number for JAX's NaN."""
    (arity, rules), x = GROUPS[group], points(group, dtype)
    faults = []
    for name, ours, theirs in zip(rules, found(group, dtype, backend), expected(group, dtype)):
        for row, lane in zip(*np.nonzero(~close(ours, theirs, dtype))):
            at, order, pair = x[:, lane], orders(arity)[row], (ours[row, lane], theirs[row, lane])
            is_undefined = np.isnan(pair[1]) or np.isnan([ours[0, lane], pair[0]]).all()
            overflows = order.sum() == 2 and not np.isfinite(pair).any()
            if row and is_undefined or overflows:
                continue
            truth = exactly(rules[name][1], at, order, dtype) if rules[name][1:] else np.nan
            with np.errstate(all="ignore"):
                errors = np.abs(np.subtract(pair, truth))
            is_as_near = errors[0] <= 8 * errors[1] < np.inf
            if np.isnan(truth) or not (is_as_near or close(pair[0], truth, dtype)):
                faults.append(f"{name}, order {order} at {at}: {pair[0]}, JAX {pair[1]}, {truth}")
    assert not faults, "\n".join(faults)


def test_every_rule_is_swept():
    tables = [primitives.HANDLERS, rewrites.REWRITES, rewrites.COMPLEX_REWRITES]
    tables += [small_algebra.HANDLERS]
    # It has no arithmetic of its own, and JAX has no reverse mode to compare.
    reached = {"reduce_window"}
    for group, (_, rules) in GROUPS.items():
        for fun, *_ in rules.values():
            jaxpr = jax.make_jaxpr(fun)(*points(group, np.float64)).jaxpr
            for eqn in jaxprs.all_equations(jaxpr):
                if parameters.are_understood(eqn):
                    reached.add(eqn.primitive.name)
    recent = "fma", "fmuladd", "log2", "one_minus_square", "polynomial"
    too_new = {name for name in recent if not hasattr(lax, name)}
    assert set().union(*tables) - reached == too_new
