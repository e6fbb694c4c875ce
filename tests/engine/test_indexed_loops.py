"""A loop over elements, which reads and writes by index, has the pattern of the array code.

To try new seeds for some minutes: PYTHONPATH=.:tests python -m engine.test_indexed_loops 20
"""

import math
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close, check_exact_pattern, summed
from fuzzing import fuzz
from jax import lax

import simjac as sj
from simjac._engine import loops, tuning
from simjac._engine.jaxpr import jaxprs

N = 24
X = np.random.default_rng(0).uniform(0.5, 1, N)
PAIRS = np.random.default_rng(1).permutation(2 * N).reshape(N, 2) % N


def energy(x):
    return lax.fori_loop(0, N - 1, lambda i, e: e + (x[i + 1] - x[i] ** 2) ** 2, 0.0)


def assembled(x):
    add = lambda r, at: (r.at[at].add(jnp.sin(x[at] * x[at[::-1]])), None)
    return lax.scan(add, jnp.zeros(N), PAIRS)[0]


def nested(x):
    u = jnp.outer(x[:20], jnp.ones(2))
    cell = lambda i, j, r: r.at[i, j % 2].set(u[i - 1, j % 2] * x[j] * u[i, 0])
    row = lambda i, r: lax.fori_loop(0, 18, lambda j, r: cell(i, j, r), r)
    return lax.fori_loop(1, 19, row, u).ravel()


def collisions(x):
    def collide(v, at):
        change = jnp.tanh(v[at[0]] - 2 * v[at[1]])
        return v.at[at[0]].add(-change).at[at[1]].add(change), None

    return lax.scan(collide, x, PAIRS, reverse=True)[0]


def branched(x):
    step = lambda i, r: lax.cond(x[i] > 0, lambda: r.at[i].add(jnp.log(x[i])), lambda: r)
    return lax.fori_loop(0, N, step, x[::-1] ** 2)


def recorded(x):
    """A true recurrence, with its input and its record indexed by the counter."""

    def step(t, state):
        u = jnp.sin(state[0] + x[t])
        return u, state[1].at[t].set(u)

    return lax.fori_loop(0, N, step, (0.0, jnp.zeros(N)))[1]


def counted(x):
    step = lambda state: (state[0] - 1, state[1].at[state[0]].multiply(state[1][state[0] - 1]))
    return lax.while_loop(lambda state: 2 * state[0] > 5, step, (N - 1, x))[1]


def reread(x):
    def step(i, r):
        r = r.at[i].set(x[i] * x[i - 1]).at[i + 1].add(x[0])
        return r.at[i].set(jnp.sin(r[i]))

    return lax.fori_loop(0, N - 1, step, x)


def scaled(x):
    z = (x + 1j * x[::-1]).at[3].multiply(x[7]).at[PAIRS[:3].ravel() // 9].multiply(2 + 3j)
    return z.real


@pytest.mark.parametrize(
    "f",
    [jax.grad(energy), assembled, nested, collisions, branched, recorded, counted, reread, scaled],
)
def test_the_pattern_is_the_true_one(f):
    check_exact_pattern(f, X)


def carried(f, x):
    """The sizes of the carries that are left of its one loop."""
    function, known = jaxprs.trace(f, [jax.typeof(x)]), [None]
    for _ in range(2):  # a nest is first flattened
        (loop,) = (e for e in function.jaxpr.eqns if e.primitive.name == "scan")
        known = dict(
            zip(function.jaxpr.constvars + function.jaxpr.invars, [*function.consts, *known])
        )
        known = [var.val if hasattr(var, "val") else known.get(var) for var in loop.invars]
        function = loops.restated(loop, known, [], True, math.inf) or function
    (loop,) = (e for e in function.jaxpr.eqns if e.primitive.name == "scan")
    return [var.aval.size for var in loop.outvars[: jaxprs.scan_groups(loop)[1]]]


def test_an_integrator_that_fills_its_arrays_carries_one_row():
    steps, h = 2000, 2.0**-10

    def end(start):
        def step(i, state):
            x, v = state
            v = v.at[i + 1].set(v[i] - h * x[i])
            return x.at[i + 1].set(x[i] + h * v[i + 1]), v

        empty = jnp.zeros((steps + 1, 2))
        return lax.fori_loop(0, steps, step, (empty.at[0].set(start), empty))[0][-1].sum()

    assert carried(end, X[:2]) == [2, 2]
    expected = np.linalg.matrix_power([[1 - h * h, h], [-h, 1]], steps)[0, 0]
    assert_close(sj.grad(end)(X[:2]), [expected] * 2)


def test_a_recurrence_in_place_is_triangular():
    step = lambda i, u: u.at[i].add(jnp.tanh(u[i - 2]))
    check_exact_pattern(lambda u: lax.fori_loop(2, 3 * N, step, u), np.tile(X - 2, 3))


def test_nested_loops_that_fill_a_table_carry_one_row():
    def paths(x):
        def row(table, i):
            cell = lambda j, t: t.at[i, j].set(x[0] * t[i + 1, j] + x[1] * t[i, j - 1])
            return lax.fori_loop(1, 41, cell, table), None

        corner = jnp.zeros((41, 41)).at[40, 1].set(1.0)
        return lax.scan(row, corner, np.arange(40), reverse=True)[0][0, 40]

    assert carried(paths, X[:2]) == [40]
    expected = math.comb(78, 39) * X[0] ** 40 * X[1] ** 39 * np.array([40, 39]) / X[:2]
    assert_close(sj.grad(paths)(X[:2]), expected)


def test_a_sum_over_a_counter():
    found = sj.hessian(energy, sparse=True)(X)
    assert found.nse == 3 * N - 2
    assert_close(summed(found), jax.jit(jax.hessian(energy))(X))


def test_a_hessian_over_a_traced_list():
    f = lambda x, pairs: lax.scan(lambda e, at: (e + jnp.sin(x[at].prod()), None), 0.0, pairs)[0]
    found = jax.jit(sj.hessian(f, sparse=True))(X, PAIRS)
    assert found.nse <= 4 * N
    assert_close(summed(found), jax.jit(jax.hessian(f))(X, PAIRS))


def test_an_index_that_the_loop_has_changed():
    def step(i, state):
        order, u = state
        return order.at[i + 1].set(order[i]), u.at[i].set(u[i] * u[order[i]])

    f = lambda x: lax.fori_loop(0, N - 1, step, (jnp.arange(N), x))[1]
    assert_close(sj.jacobian(f)(X), jax.jit(jax.jacfwd(f))(X))


def test_a_branch_reads_a_long_array():
    n = 5000
    term = lambda x, i: lax.cond(x[i] > 0, lambda: jnp.log(x[i]), lambda: x[i] ** 2)
    f, x = lambda x: lax.fori_loop(0, n, lambda i, e: e + term(x, i), 0.0), np.linspace(-1, 1, n)
    assert_close(sj.hessian(f, sparse=True)(x).data, np.where(x > 0, -1 / x**2, 2))


def test_a_long_loop_that_rewrites_its_whole_state_is_not_written_out():
    at = np.arange(10**5)[::-1]
    f = lambda p: lax.fori_loop(0, 10**6, lambda _, u: u.at[at].set(p * u[at]), jnp.ones(len(at)))
    assert jax.eval_shape(sj.jacobian(f), 1.0).shape == at.shape


def test_a_counted_while_with_a_large_state_keeps_no_history():
    step, start = jax.jit(lambda u, p: jnp.sin(p * u)), (0, jnp.ones(10**4))
    advance = lambda p, state: (state[0] + 1, step(state[1], p))
    f = lambda p: lax.while_loop(lambda s: s[0] < 10**5, partial(advance, p), start)[1].sum()
    assert jax.jit(sj.grad(f)).lower(1.0).compile().memory_analysis().temp_size_in_bytes < 10**7


def test_an_unselected_step_may_be_nan():
    x = X * np.resize([1, -1], N)
    expected = np.diag(np.where(x > 0, 1 / x, 0)) + np.diag(2 * x)[::-1]
    assert_close(sj.jacobian(branched)(x), expected)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_nest(seed, x):
    """Two loops, in either direction, whose steps read near where they write."""
    rng = np.random.default_rng(seed)
    shifts, (*backwards, adds) = rng.integers(-2, 3, (3, 2)), (rng.random(3) < 0.5).tolist()

    def cell(i, state, j):
        table, count = state
        a, b, c = (table.at[i + p, j + q] for p, q in shifts)
        y = jnp.sin(a.get() * x[count % N]) + b.get(mode="fill", fill_value=2) / 2
        return (c.add(y) if adds else c.set(y), count + 3), None

    def row(table, i):
        steps = np.arange(17)
        return lax.scan(partial(cell, i), (table, 2 * i), steps, reverse=backwards[0])[0][0], None

    return lax.scan(row, jnp.outer(x[:18], x[6:]), np.arange(18), reverse=backwards[1])[0].ravel()


class RandomLoop:
    """Statements on two arrays and two numbers. Indices repeat, wrap and leave their range."""

    def __init__(self, seed):
        self.seed, rng = seed, np.random.default_rng(seed)
        self.table = rng.integers(-N - 2, N + 2, size=(18, 3))
        self.reads_arrays, self.is_chain = rng.random(2) < [0.6, 0.35]
        self.is_reversed = bool(rng.random() < 0.3)

    def nested(self, rng, x, state, i, row, y):
        seeds = rng.integers(99, size=2)

        def inner(k, j, state):
            return self.statements(np.random.default_rng(seeds[k]), x, state, j, row[::-1], 7)[0]

        if rng.random() < 0.5:
            return lax.cond(y > 0.4, partial(inner, 0, i), partial(inner, 1, i + 1), state)
        return lax.fori_loop(1, 3, lambda j, state: inner(0, i * j, state), state)

    def statements(self, rng, x, state, i, row, kinds=9):
        a, b, total, last = state
        indices = [i, 3 - i, row[0], row[1], 2] + [(x[i] * 9).astype(int)] * (self.seed % 4 == 0)
        sources = [x] + [a, b.ravel() if self.seed % 5 == 0 else a] * int(self.reads_arrays)
        index, source = (partial(pick, rng, own) for own in (indices, sources))
        values = [jnp.sin(source()[index()] * x[index()]) for _ in range(2)]
        if self.is_chain:
            values[0] = last = jnp.cos(last + values[0])
        for kind in rng.integers(kinds, size=1 + rng.integers(3)):
            y, mode = values[rng.integers(2)], rng.choice([None, "clip", "drop"])
            if self.reads_arrays and rng.random() < 0.4:
                y = y * jnp.cos(pick(rng, [a, b]).at[index()].get(mode=mode, fill_value=1).sum())
            if kind == 0:
                a = a.at[index()].set(y, mode=mode)
            elif kind == 1:
                a = a.at[row].add(y * x[row], mode=mode)
            elif kind == 2:
                b = lax.dynamic_update_slice(b, y * jnp.ones((2, 1)), (index(), i % 2))
            elif kind == 3:
                b = b.at[index()].subtract(y * x[:2], mode=mode)
            elif kind == 4:
                total = total - y
            elif kind == 5:
                total = jnp.where(y > 0.4, y * y + total, total)
            elif kind == 6:
                a = jnp.where(x > 0.7, a.at[index()].set(y), a) if rng.random() < 0.7 else a + y
            else:
                a, b, total, last = self.nested(rng, x, (a, b, total, last), i, row, y)
        return (a, b, total, last), values[1]

    def __call__(self, x):
        def step(carry, row):
            state, y = self.statements(np.random.default_rng(self.seed), x, carry[0], carry[1], row)
            return (state, carry[1] + 1 + self.seed % 2), y

        start = x**2, jnp.outer(x, x[:2]), x[0], x[1]
        (state, count), ys = lax.scan(step, (start, -1), self.table, reverse=self.is_reversed)
        return jnp.hstack([*map(jnp.ravel, state), ys * count])


# Then more of these short loops carry only their last writes.
@mock.patch.multiple(tuning, MAX_LEVELS=6, MAX_RECENT_SHARE=9)
def check(seed):
    f = partial(random_nest, seed) if seed % 6 == 3 else RandomLoop(seed)
    value, expected = jax.jit(lambda x: (f(x), jax.jacfwd(f)(x)))(X)
    found = sj.value_and_jacobian(f, sparse=True, max_degree=200)(X)
    assert_close(found[0], value)
    assert_close(summed(found[1]), expected)
    assert_close(sj.grad(lambda x: jnp.sin(f(x)).sum())(X), np.cos(value) @ expected)


@pytest.mark.parametrize("seed", [0, 3, 5, 7])
def test_random_loops(seed):
    check(seed)


if __name__ == "__main__":
    fuzz(check)
