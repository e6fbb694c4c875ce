"""Each way of computing a sparse Jacobian or Hessian. A peer yields its settings worth trying."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from benchmarks.elements import take_apart
from benchmarks.fields import Problem


class Job(NamedTuple):
    """`call` is what is timed. `answer` turns its result into what is verified."""

    call: Callable[[], Any]
    answer: Callable[[Any], Any] = lambda result: result
    setting: str = ""


def jitted(function: Callable, problem: Problem) -> Callable[[], Any]:
    return partial(jax.jit(function), problem.x, *problem.args)


def _bcoo_job(derivative: Callable, problem: Problem, setting: str = "") -> Job:
    def matrix(data):
        indices = np.asarray(jitted(lambda *a: derivative(*a).indices, problem)())
        rows = problem.x.size if problem.order == 2 else np.size(jitted(problem.f, problem)())
        inside = indices[:, 0] < rows
        entries = (np.asarray(data)[inside], tuple(indices[inside].T))
        return scipy.sparse.coo_array(entries, shape=(rows, problem.x.size))

    return Job(jitted(lambda *a: derivative(*a).data, problem), matrix, setting)


def simjac(name: str, problem: Problem, backend: str) -> Iterator[Job]:
    import simjac as sj

    derive = sj.jacobian if problem.order == 1 else sj.hessian
    yield _bcoo_job(derive(problem.f, sparse=True, backend=backend), problem)


def simjac_reusing(name: str, problem: Problem) -> Iterator[Job]:
    """A large result then takes the memory of the one before it."""
    os.environ["SIMJAC_MALLOC"] = "reuse"
    return simjac(name, problem, "auto")


def asdex(name: str, problem: Problem) -> Iterator[Job]:
    """Flat in and out, as its reshape of a BCOO overflows int32."""
    import asdex

    def f(x):
        y = problem.f(x.reshape(problem.x.shape))
        return y.ravel() if problem.order == 1 else y

    flat, kind = (
        Problem(f, problem.x.ravel(), problem.order),
        ("jacobian", "hessian")[problem.order - 1],
    )
    colouring = getattr(asdex, f"{kind}_coloring")(f, flat.x)
    # The smaller first, because peak memory only grows.
    for chunk in (16, None):
        derivative = getattr(asdex, f"{kind}_from_coloring")(f, colouring, chunk_size=chunk)
        yield _bcoo_job(derivative, flat, f"chunk_size={chunk}")


def vmap(name: str, problem: Problem) -> Iterator[Job]:
    """vmap(jacrev) or vmap(hessian) of the element, added into a sorted pattern made beforehand."""
    elements = take_apart(name, np.asarray(problem.x))
    rows, columns = elements.coordinates()
    keys, places = np.unique(rows * problem.x.size + columns, return_inverse=True)

    def element(unknowns, parameters):
        results = elements.function(jnp, list(unknowns), list(parameters))
        return jnp.stack(results) if problem.order == 1 else results[0]

    def data(x):
        derive = jax.jacrev if problem.order == 1 else jax.hessian
        blocks = jax.vmap(derive(element))(x.ravel()[elements.columns], elements.parameters).ravel()
        if np.array_equal(places, np.arange(len(places))):
            return blocks
        signed = jnp.concatenate([sign * blocks for sign, _ in elements.placements])
        return jnp.zeros(len(keys)).at[places.astype(np.int32)].add(signed)

    matrix = lambda data: scipy.sparse.coo_array((data, np.divmod(keys, problem.x.size)))
    yield Job(jitted(data, problem), matrix)


def casadi(name: str, problem: Problem) -> Iterator[Job]:
    """The element's derivative (one triangle of a Hessian), compiled to C and mapped.

    Neither gathering the unknowns nor assembling the blocks is timed.
    """
    import casadi as ca

    elements = take_apart(name, np.asarray(problem.x))
    inputs = [np.asarray(problem.x).ravel()[elements.columns], elements.parameters]
    x, parameters = (ca.SX.sym(label, a.shape[1]) for label, a in zip("xp", inputs))
    y = ca.vertcat(*elements.function(ca, ca.vertsplit(x), ca.vertsplit(parameters)))
    block = ca.jacobian(y, x) if problem.order == 1 else ca.triu(ca.hessian(y, x)[0])
    function = ca.Function("element", [x, parameters], [block], {"cse": True})
    with tempfile.TemporaryDirectory() as folder:
        generator = ca.CodeGenerator("element.c")
        generator.add(function)
        source, library = generator.generate(folder + os.sep), str(Path(folder, "element.so"))
        flags = ["-O3", "-march=native", "-fno-math-errno", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", library, "-lm"], check=True)
        compiled = ca.external("element", library)

    count = len(elements.columns)
    inputs = [np.ascontiguousarray(array).ravel() for array in inputs]
    result = np.zeros((count, block.nnz()))

    def matrix(_):
        blocks = np.zeros((count, *block.shape))
        blocks[:, *block.sparsity().get_triplet()] = result
        return elements.assemble(blocks + np.triu(blocks, 1).mT if problem.order == 2 else blocks)

    for setting in (("serial",), ("thread", os.cpu_count())):
        mapped = compiled.map(count, *setting)
        buffer, call = mapped.buffer()
        for k, array in enumerate(inputs):
            if array.size:
                buffer.set_arg(k, memoryview(array))
        buffer.set_res(0, memoryview(result.ravel()))
        # The call holds only pointers, so the job keeps what they point to alive.
        yield Job(lambda call=call, alive=(buffer, inputs): call(), matrix, setting[0])


PEERS = {
    "simjac": partial(simjac, backend="auto"),
    "simjac-xla": partial(simjac, backend="xla"),
    "simjac-reuse": simjac_reusing,
    "asdex": asdex,
    "casadi": casadi,
    "vmap": vmap,
}
