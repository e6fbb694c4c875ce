"""The printer, and the verifier on programs that are broken on purpose."""

import jax.numpy as jnp
import numpy as np
import pytest

import simjac as sj
from simjac._engine import pipeline, tuning
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import INDEX, Buffer
from simjac._engine.ir.program import Program, Sum, Term
from simjac._engine.ir.text import show
from simjac._engine.ir.verify import Malformed, verify
from simjac._engine.jaxpr import jaxprs
from simjac._engine.request import Request

FLOAT, NODES = np.dtype(float), Builder()
SOURCE, TARGET, LANE = Buffer(4, FLOAT, active=True), Buffer(4, FLOAT), NODES.iota(4)
X = NODES.load(SOURCE, LANE)
SQUARE = NODES.apply("mul", X, X)


def total(value, offset=0, into=TARGET):
    return Sum(into, [Term(LANE, offset, value, 4)], 0.0)


def kernel(value, strict=()):
    loop = Loop(4, [Store(TARGET, LANE, 0, value)])
    return Kernel([TARGET], [0.0], [loop], strict=frozenset(strict))


def test_text():
    steps = [kernel(NODES.apply("add", SQUARE, NODES.const(2, FLOAT)), [X, SQUARE])]
    verify(steps)
    assert show(steps).splitlines() == [
        "kernel b0: float64[4]",
        " loop of 4",
        "  %0: int32[4] = table [0 1 2 3]",
        "  %1: float64[4] = b1[%0]  strict",
        "  %2: float64[4] = mul %1 %1  strict",
        "  %3: float64[4] = add 2.0 %2",
        "  b0[%0] += %3",
    ]


BROKEN = {
    "no known operation": [total(NODES.raw("sin", (X, X), FLOAT))],
    "wrong type": [total(NODES.raw("add", (X, LANE), FLOAT))],
    "other lanes": [total(NODES.raw("add", (X, NODES.load(SOURCE, NODES.iota(3))), FLOAT))],
    "in a loop of 4": [total(NODES.load(SOURCE, NODES.iota(3)))],
    "stored as float64": [total(NODES.const(1, INDEX))],
    "past its sum": [total(X, offset=1)],
    "used already": [total(X), total(NODES.const(1, FLOAT), into=SOURCE)],
    "reached a back end": [kernel(NODES.raw("carry", (X, X), FLOAT, 1))],
    "an operand is not": [kernel(SQUARE, [SQUARE])],
}


@pytest.mark.parametrize("fault", BROKEN)
def test_faults_are_found(fault):
    with pytest.raises(Malformed, match=fault):
        verify(BROKEN[fault])


def test_a_pass_leaves_what_it_was_given():
    function = jaxprs.trace(lambda x: jnp.sum(jnp.sin(x[1:] * x[:-1])), [np.ones(40)])
    request = Request("hessian", ((0,),), 1, (), True, "auto", "xla", 2**30)
    seen = [pipeline.Planned(function, request, tuning.BUDGETS["hessian"], Program(2**30))]
    texts = [show(seen[0].program.stages)]
    for step in pipeline.PASSES["hessian"]:
        seen.append(step(seen[-1]))
        texts.append(show(seen[-1].program.stages))
    assert [show(planned.program.stages) for planned in seen] == texts
    assert len(set(texts)) == len(texts)


def test_each_pass_is_printed(monkeypatch, capsys):
    monkeypatch.setenv("SIMJAC_IR", "print")
    sj.explain(lambda x: jnp.sum(jnp.cbrt(x)), np.ones(4), derivative="hessian")
    lines = capsys.readouterr().err.splitlines()
    passes = [line.split()[-1] for line in lines if line.startswith("==")]
    assert passes == ["lanes", "adjoints", "join", "schedule"]
    assert {"sum", "call", "kernel"} <= {line.split()[0] for line in lines}
