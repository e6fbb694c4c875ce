"""Constant factors move to where they cost least, and no value changes."""

import numpy as np
import pytest
from native.random_kernels import interpret

from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import FREE, Buffer
from simjac._engine.passes import scales

LANES, FLOAT = 8, np.dtype(float)


def leaves(build, count):
    source = Buffer(LANES + count, FLOAT)
    return source, [build.load(source, build.iota(LANES), k) for k in range(count)]


def before_and_after(build, values, strict=()):
    outputs = [Buffer(LANES, FLOAT) for _ in values]
    loop = Loop(LANES, [Store(b, build.iota(LANES), 0, v) for b, v in zip(outputs, values)])
    new = scales.moved(build, loop, strict)
    after = Loop(LANES, [store._replace(value=new[store.value]) for store in loop.stores])
    return [Kernel(outputs, [0.0] * len(outputs), [own]) for own in (loop, after)]


def random_graph(seed):
    """The kernel before and after, and its inputs."""
    rng, build = np.random.default_rng(seed), Builder()
    pick = lambda choices: choices[rng.integers(len(choices))]
    number = lambda: build.const(pick([1, -1, 2, -2, 3, 0.5, 6, -48]), FLOAT)
    scaled = lambda x: build.apply("mul", number(), x, data=FREE)
    source, nodes = leaves(build, 3)
    nodes.append(build.load(source, build.const(0, np.dtype(np.int32))))
    for _ in range(12):
        a, b = scaled(pick(nodes)), pick([pick(nodes[:6]), scaled(pick(nodes[:6])), number()])
        op, data = pick(["add", "sub", "mul", "mul", "max"]), pick([FREE] * 4 + [None])
        nodes.append(build.apply(op, a, b, data=None if op == "max" else data))
    kernels = before_and_after(build, [pick([x, scaled(x)]) for x in nodes[-6:]])
    return kernels, {source: rng.integers(-2, 3, source.size).astype(float)}


def test_random_graphs_of_whole_numbers_keep_their_values_exactly():
    for seed in range(400):
        kernels, arrays = random_graph(seed)
        expected, found = (interpret(own, arrays) for own in kernels)
        is_exact = np.abs(expected).max() < 2**30
        np.testing.assert_allclose(found, expected, 0 if is_exact else 1e-12, 0, err_msg=str(seed))


@pytest.mark.parametrize(
    ("scale", "data", "is_strict", "count"),
    [(48, FREE, False, 1), (48, None, False, 6), (48, FREE, True, 6), (1e20, FREE, False, 6)],
)
def test_an_outer_product_shares_its_scale_unless_that_must_stay(scale, data, is_strict, count):
    build = Builder()
    _, (w, *d) = leaves(build, 4)
    mul = lambda a, b: build.apply("mul", a, b, data=data)
    products = [mul(d[i], mul(d[j], w)) for i in range(3) for j in range(i + 1)]
    values = [mul(build.const(scale, FLOAT), own) for own in products]
    _, after = before_and_after(build, values, values if is_strict else ())
    nodes = after.loops[0].nodes
    assert sum(node.op == "mul" and node.args[0].op == "const" for node in nodes) == count
