"""The scalariser alone: the program that a jaxpr becomes, and its value by the XLA emitter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from simjac._engine.backends import xla
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import Buffer, reachable
from simjac._engine.ir.program import Call, Program, Sum
from simjac._engine.ir.verify import verify
from simjac._engine.jaxpr import jaxprs
from simjac._engine.passes.lanes.interpreter import VALUES_ONLY, Interpreter
from simjac._engine.passes.lanes.scalariser import Scalariser
from simjac._engine.tuning import Budget

X = np.random.default_rng(0).uniform(1, 2, (70, 3))


def scalarised(f, inlined=12):
    """The stages, and the operations of the result. Its value is checked on the way."""
    s, source = Scalariser(Program(1e9), Budget(inlined)), Buffer(X.size, X.dtype, active=True)
    function = jaxprs.trace(f, [jax.typeof(X)])
    (grid,) = Interpreter(s, 0).run(function, [s.of_buffer(source, X.shape)], VALUES_ONLY)
    result, known = s.materialise(grid), {source: jnp.ravel(X)}
    verify(s.program.stages)
    for step in s.program.stages:
        if isinstance(step, Sum):
            loops = [Loop(t.lanes, [Store(step.output, *t[:3])]) for t in step.terms]
            step = Kernel([step.output], [step.fill], loops)
        args = [known.get(buffer, buffer.constant) for buffer in step.inputs]
        outputs = step.fun(*args) if isinstance(step, Call) else xla.compile_kernel(step)(args)
        known.update(zip(step.outputs, outputs))
    assert_allclose(known[result], np.ravel(f(jnp.asarray(X))), 1e-13)
    nodes = reachable(s.distinct(grid))
    return s.program.stages, sorted(n.op for n in nodes if not n.is_static)


def test_moving_data_makes_no_operation():
    stages, ops = scalarised(lambda x: jnp.roll(x.T[::-1], 5, 1).reshape(-1)[::2])
    assert len(stages) == 1 and ops == ["load"]


def test_a_move_and_its_inverse_leave_the_input():
    assert scalarised(lambda x: x[::-1].T.T[::-1])[0] == []


def test_equal_expressions_share_nodes():
    assert scalarised(lambda x: jnp.sin(x) + jnp.sin(x.T).T)[1] == ["add", "load", "sin"]


def test_a_short_sum_is_written_out_and_a_long_one_ends_a_kernel():
    stages, ops = scalarised(lambda x: x.sum(1))
    assert len(stages) == 1 and ops == ["add"] * 2 + ["load"] * 3
    stages, ops = scalarised(lambda x: jnp.exp(x.sum(0)))
    assert [stage.output.size for stage in stages] == [3, 3] and ops == ["exp", "load"]


@pytest.mark.parametrize("inlined, sines", [(2, 0), (3, 3)])
def test_a_producer_that_is_read_often_is_stored_past_the_budget(inlined, sines):
    reads = np.arange(700) % 70
    f = lambda x: -jnp.sin(jnp.sin(jnp.sin(x[:, 0])))[reads]
    stages, ops = scalarised(f, inlined)
    assert ops.count("sin") == sines and len(stages) == (1 if sines else 2)


def test_a_traced_index_needs_no_call():
    stages, _ = scalarised(lambda x: x[(40 * x[:, 0]).astype(int)] * x)
    assert not any(isinstance(stage, Call) for stage in stages)


def test_what_has_no_handler_is_one_call():
    stages, ops = scalarised(lambda x: lax.lgamma(2 * x) + x)
    assert [type(stage) for stage in stages] == [Sum, Call, Sum] and ops == ["add", "load", "load"]


def test_constants_are_folded():
    assert scalarised(lambda x: x * lax.lgamma(jnp.arange(3.0, 6)))[1] == ["load", "mul"]


@pytest.mark.parametrize("has_velocity", [False, True])
def test_each_step_of_a_stencil_is_computed_only_a_few_times(has_velocity):
    def f(u):
        v = 0.0
        for _ in range(20):
            v = has_velocity * v + jnp.sin(jnp.roll(u, 1, 0) - 2 * u + jnp.roll(u, -1, 0)) / 9
            u = u + v
        return u

    stages, _ = scalarised(f)
    sines = [[n.op for n in reachable(t.value for t in s.terms)].count("sin") for s in stages]
    assert sum(sines) <= 4 * 20


def test_small_complex_algebra_needs_no_call():
    def f(x):
        z = jnp.exp(1j * x - x)[:, :2, None] * (x[:, None, 1:] + 2j)
        return ((z @ z.mT) ** 3 @ x[:, :2, None]).imag

    assert all(isinstance(stage, Sum) for stage in scalarised(f)[0])
