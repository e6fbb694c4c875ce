"""The passes from a traced function to a program that computes its derivative.

Each takes a `Planned` and returns another. It adds stages to a fork of the program, so what it was
given stays as it was; only the store of interned nodes, which never change, is shared.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from simjac._engine import limits, masks
from simjac._engine.ir import verify
from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Program, Term
from simjac._engine.ir.zeros import Zeros
from simjac._engine.jaxpr import jaxprs
from simjac._engine.passes.eliminate.eliminator import Eliminator
from simjac._engine.passes.eliminate.labels import Algebra
from simjac._engine.passes.join import assembly, blame, buckets, symmetry
from simjac._engine.passes.join.adjoint import Adjoints
from simjac._engine.passes.join.coarse import CoarseGraph
from simjac._engine.passes.join.storage import Storage
from simjac._engine.passes.join.tangent import Tangents
from simjac._engine.passes.join.waves import waves
from simjac._engine.passes.lanes import values
from simjac._engine.passes.lanes.interpreter import VALUES_ONLY, Interpreter
from simjac._engine.passes.lanes.scalariser import Scalariser
from simjac._engine.passes.sweep.floor import Floor
from simjac._engine.request import Ends, Kind, Pattern, Request, Result, constant_result, result
from simjac._engine.tuning import Budget


@dataclass(frozen=True)
class Planned:
    """A program on its way to a derivative.

    Attributes:
        inputs: the buffers of each operand.
        outputs: for a "jvp", those of each output of the function.
        sink: what the next pass differentiates, end to end.
        values: the buffers that the function itself makes, and not its derivatives.
        results: the passed values, then the derivative, leaf by leaf. A sparse derivative has its
            data for each argument, each followed by any traced indices.
        eliminator: the last that was used, with its record of graphs and orders.
        storage: that of a matrix, which can say where it fills in.
        time: of a matrix, roughly the nanoseconds that its products or sweeps take.
        is_spare: whether it is only a stand-by for JAX's products; see `sweep.plain`.
    """

    function: jaxprs.Closed
    request: Request
    budget: Budget
    program: Program
    inputs: Sequence[list[Buffer]] = ()
    outputs: Sequence[list[Buffer]] = ()
    sink: Buffer = Buffer(0, jnp.dtype(float))
    values: frozenset[Buffer] = frozenset()
    results: Sequence[Result] = ()
    patterns: Sequence[Pattern] = ()
    nnz: int = 0
    eliminator: Eliminator | None = None
    storage: Storage | None = None
    time: float = 0.0
    is_spare: bool = False

    @property
    def ends(self) -> Ends:
        return Ends(list(self.inputs), list(self.results))

    def operands(self, numbers: Sequence[int]) -> list[Any]:
        return [self.function.jaxpr.invars[i].aval for i in numbers]

    def buffers(self, numbers: Sequence[int]) -> list[Buffer]:
        return [buffer for i in numbers for buffer in self.inputs[i]]

    @property
    def rows(self) -> list[Any]:
        """The arrays whose entries number the rows of a matrix."""
        if self.request.kind == "hessian":
            return self.operands(self.request.leaves)
        return [var.aval for var in self.function.jaxpr.outvars[: self.request.outputs]]


def _algebra(program: Program) -> Algebra:
    nodes = program.nodes
    return Algebra(nodes, nodes.widest_active_dtype, Zeros(nodes, program.producer))


def _sink(program: Program, pieces: Sequence[tuple[int, Sequence[Term]]]) -> Buffer:
    """The pieces, each a size and its terms, end to end."""
    nodes, dtype = program.nodes, program.nodes.widest_active_dtype
    starts = list(itertools.accumulate((size for size, _ in pieces), initial=0))
    terms = [
        term._replace(offset=start + term.offset, value=nodes.convert(term.value, dtype))
        for start, (_, own) in zip(starts, pieces)
        for term in own
        if term.value.active
    ]
    return program.add_sum(starts[-1], dtype, terms) if terms else Buffer(starts[-1], dtype)


def _refuse_a_large_dense_result(p: Planned) -> None:
    request, leaves = p.request, p.operands(p.request.leaves)
    if request.is_matrix and leaves:
        rows, columns = (sum(aval.size for aval in own) for own in (p.rows, leaves))
        what = f"The dense {rows:,} x {columns:,} {request.kind.capitalize()}"
        size = max(aval.dtype.itemsize for aval in leaves)
        if not request.sparse:
            limits.check(what, rows * columns, size, request.memory_limit, "Use sparse=True")
        remedy = "Differentiate it in pieces"
        limits.check("The flattened input or output", max(rows, columns), 0, 1, remedy)


def lanes(p: Planned) -> Planned:
    """The function itself, as loops of scalar nodes between opaque calls."""
    _refuse_a_large_dense_result(p)
    request, jaxpr, program = p.request, p.function.jaxpr, p.program.forked()
    s, leaves = Scalariser(program, p.budget), set(request.leaves)
    inputs = [values.new_buffers(var.aval, i in leaves) for i, var in enumerate(jaxpr.invars)]
    args = [values.of_buffers(s, own, var.aval) for own, var in zip(inputs, jaxpr.invars)]
    interpreter = Interpreter(s, max(request.differentiations, 1))
    # A loop inside a call must know which of its results are never read.
    hides_gauges = request.sparse and jaxprs.contains(jaxpr, {"while"})
    function = jaxprs.pruned(p.function) if hides_gauges else p.function
    outputs = interpreter.run(function, args, VALUES_ONLY if request.kind == "value" else 1)
    if program.collective and request.is_matrix:
        raise jaxprs.Unplannable(
            f"No matrix can be planned through {program.collective}, which reads other "
            "members of a mapped axis. Compute it outside the function, or differentiate "
            "outside the shard_map, pmap or vmap."
        )
    results = [
        constant_result(aval, y) if values.is_constant(y) else result(aval, values.to_buffers(s, y))
        for y, aval in ((outputs[i], jaxpr.outvars[i].aval) for i in request.passed)
    ]
    p = replace(p, program=program, inputs=inputs, results=results)
    if request.kind == "jvp":
        stored = [[s.materialise(grid) for grid in values.parts(s, y)] for y in outputs]
        whole = lambda b: Term(program.nodes.iota(b.size), 0, program.whole(b), b.size)
        pieces = [(b.size, [whole(b)]) for own in stored for b in own]
        return replace(p, outputs=stored, sink=_sink(program, pieces))
    grids = [grid for y in outputs[: request.outputs] for grid in values.parts(s, y) if grid.size]
    sink = _sink(program, [(grid.size, list(s.terms(grid))) for grid in grids])
    return replace(p, sink=sink, values=frozenset(program.producer))


def tangents(p: Planned) -> Planned:
    """One forward sweep, from the tangents among the operands."""
    program, leaves = p.program.forked(), p.request.leaves
    seeds = dict(zip(p.buffers(leaves), p.buffers(range(-len(leaves), 0))))
    swept = Tangents(program, _algebra(program), seeds, waves(program, [p.sink], 1)[1:])
    pushed = [result(aval, list(map(swept.buffer, own))) for aval, own in zip(p.rows, p.outputs)]
    return replace(p, program=program, results=[*p.results, *pushed])


def gradient(p: Planned) -> Planned:
    """One reverse sweep, as a result."""
    program, leaves = p.program.forked(), p.request.leaves
    eliminator = Eliminator(_algebra(program), p.request.order, p.budget)
    swept = Adjoints(program, eliminator, p.sink)
    pulled = [
        result(aval, list(map(swept.buffer, p.inputs[i])), (1, -1))
        for i, aval in zip(leaves, p.operands(leaves))
    ]
    nnz = sum(own.aval.size for own in pulled)
    results = [*p.results, *pulled]
    return replace(p, program=program, results=results, nnz=nnz, eliminator=eliminator)


def adjoints(p: Planned) -> Planned:
    """One reverse sweep, as the function whose Jacobian is wanted."""
    program = p.program.forked()
    eliminator = Eliminator(_algebra(program), "reverse")
    swept = Adjoints(program, eliminator, p.sink)
    sink = _sink(program, [(b.size, swept.terms(b)) for b in p.buffers(p.request.leaves)])
    return replace(p, program=program, sink=sink, eliminator=eliminator)


def join(p: Planned) -> Planned:
    """The Jacobian of the sink by each argument, assembled."""
    request, program = p.request, p.program.forked()
    algebra = p.eliminator.algebra if p.eliminator else _algebra(p.program)
    storage = Storage(program, algebra, request.sparse)
    eliminator = Eliminator(storage.algebra, request.order, p.budget)
    eliminator.edge_products = p.eliminator.edge_products if p.eliminator else 0
    arguments = list(map(p.buffers, request.arguments))
    graph = CoarseGraph(storage, eliminator, arguments, p.sink, request.differentiations, p.values)
    # A call may hide a rule that is not the true derivative.
    is_symmetric = request.kind == "hessian" and program.exact and not graph.calls
    p = replace(p, program=program, eliminator=eliminator, storage=storage)
    storage.culprit = functools.partial(blame.culprit, graph)
    floor = Floor(graph, request, p.budget.is_native)
    for argument, matrix in zip(request.arguments, floor.jacobians()):
        if is_symmetric and len(arguments) == 1:
            matrix = symmetry.from_upper_triangle(storage.algebra, matrix)
        p = (_sparse if request.sparse else _dense)(p, storage, matrix, p.operands(argument))
    passed = len(request.passed)
    guarded = [buckets.nan_on_overflow(program, own) for own in p.results[passed:]]
    return replace(p, results=[*p.results[:passed], *guarded], time=floor.time)


def _sparse(p: Planned, storage: Storage, matrix: assembly.Matrix, leaves: list[Any]) -> Planned:
    dtype = jnp.result_type(*[leaf.dtype for leaf in leaves] or [float])
    data, constant, traced = assembly.sparse(storage, matrix, values.lane_dtype(dtype) or dtype)
    count = data.size if data else 0
    results = [*p.results, result(jax.ShapeDtypeStruct((count,), dtype), [data] if data else [])]
    if traced is not None:
        results.append(result(jax.ShapeDtypeStruct((traced.size // 2, 2), traced.dtype), [traced]))
    patterns = [*p.patterns, Pattern(matrix.shape, constant, traced is not None)]
    return replace(p, results=results, patterns=patterns, nnz=p.nnz + count)


def _dense(p: Planned, storage: Storage, matrix: assembly.Matrix, leaves: list[Any]) -> Planned:
    """Blocks go by argument, then by row leaf, then by column leaf."""
    rows, columns = (
        [[b.size for b in values.new_buffers(aval, False)] for aval in own]
        for own in (p.rows, leaves)
    )
    blocks = iter(assembly.blocks(storage, matrix, sum(rows, []), sum(columns, [])))
    results = list(p.results)
    for row, heights in zip(p.rows, rows):
        strips = [iter(next(blocks)) for _ in heights]
        for leaf, widths in zip(leaves, columns):
            # As in JAX: a Hessian has the type of its rows, a Jacobian that of its columns.
            like_row = p.request.kind == "hessian" or values.is_complex(row)
            aval = jax.ShapeDtypeStruct(row.shape + leaf.shape, (row if like_row else leaf).dtype)
            buffers = [next(strip) for strip in strips for _ in widths]
            results.append(result(aval, buffers, (1, 1 if like_row else -1)))
    return replace(p, results=results, nnz=p.nnz + math.prod(matrix.shape))


PASSES: dict[Kind, Sequence[Callable[[Planned], Planned]]] = {
    "value": (lanes,),
    "jvp": (lanes, tangents),
    "grad": (lanes, gradient),
    "jacobian": (lanes, join),
    "hessian": (lanes, adjoints, join),
}


def through(planned: Planned, passes: Sequence[Callable[[Planned], Planned]]) -> Planned:
    for step in passes:
        planned = step(planned)
        verify.after(step.__name__, planned.program.stages)
    return planned


def in_lanes(function: jaxprs.Closed, request: Request, budget: Budget) -> Planned:
    """Through the first pass."""
    selects = functools.cache(lambda: masks.selects(function.jaxpr))
    program = Program(request.memory_limit, request.max_degree, selects)
    return through(Planned(function, request, budget, program), [lanes])


def through_passes(function: jaxprs.Closed, request: Request, budget: Budget) -> Planned:
    return through(in_lanes(function, request, budget), PASSES[request.kind][1:])
