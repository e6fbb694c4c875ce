"""Takes a traced function through the stages, up to a program that computes its derivative."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from simjac._engine import limits
from simjac._engine.backends import runtime
from simjac._engine.ir import verify
from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Program, Term
from simjac._engine.jaxpr import jaxprs
from simjac._engine.passes.eliminate.eliminator import Eliminator, Order, TooBroad
from simjac._engine.passes.eliminate.labels import Algebra
from simjac._engine.passes.join import assembly, symmetry
from simjac._engine.passes.join.adjoint import Adjoints
from simjac._engine.passes.join.coarse import CoarseGraph
from simjac._engine.passes.join.storage import Storage
from simjac._engine.passes.join.tangent import Tangents
from simjac._engine.passes.lanes import values
from simjac._engine.passes.lanes.interpreter import VALUES_ONLY, Interpreter
from simjac._engine.passes.lanes.scalariser import Budget, Scalariser
from simjac._engine.passes.schedule import Step

Kind = Literal["value", "jvp", "grad", "jacobian", "hessian"]

# A value that is stored, or made by an opaque call, costs a gradient only a vector of adjoints.
# It costs a matrix a sparse product.
_BUDGETS = {
    "value": Budget(inlined=12),
    "jvp": Budget(inlined=12),
    "grad": Budget(inlined=12),
    "jacobian": Budget(inlined=1500, product=1536),
    "hessian": Budget(inlined=500, product=1536),
}
# Fused graphs broader than this would compile for too long, so the function is cut up finely.
# XLA copies an expression into each of its users, and so reaches that point far sooner.
_MAX_BREADTH, _MAX_BREADTH_ON_XLA = 30_000, 3_500
_MAX_HIDDEN = 64  # of Budget.hidden, on the native back end
_FINE = Budget(inlined=40, positions=4, summed=100, product=1536, batched_loops=False)


class Request(NamedTuple):
    """What to compute. `arguments` holds, for each of argnums, which operands are its leaves.

    The first `outputs` results of the function are differentiated, and those in `passed` returned.
    For a "jvp" the last operands are the tangents of those in `arguments`.
    """

    kind: Kind
    arguments: tuple[tuple[int, ...], ...]
    outputs: int
    passed: tuple[int, ...]
    sparse: bool
    order: Order
    backend: str
    memory_limit: float

    @property
    def differentiations(self) -> int:
        return {"value": 0, "hessian": 2}.get(self.kind, 1)

    def for_values(self, function: jaxprs.Closed) -> "Request":
        """The results of `function` as they are, with the same back end and limit."""
        passed = tuple(range(len(function.jaxpr.outvars)))
        return Request("value", (), 0, passed, False, "reverse", self.backend, self.memory_limit)


class Result(NamedTuple):
    """An array that the plan returns, and how it is made from the contents of some buffers."""

    aval: jax.ShapeDtypeStruct
    buffers: Sequence[Buffer]
    build: Callable[[Sequence[Any]], Any]


class Pattern(NamedTuple):
    """Of a sparse result: its shape, its constant indices, and whether traced ones follow."""

    shape: tuple[int, int]
    constant: np.ndarray
    is_traced: bool


def _assembled(aval: Any, signs: Sequence[int], flats: Sequence[Any]) -> Any:
    return values.unflatten([x if sign > 0 else -x for x, sign in zip(flats, signs)], aval)


def _constant(value: Any, flats: Sequence[Any]) -> Any:
    return values.as_array(value)


def _result(aval: Any, buffers: Sequence[Buffer], signs: Sequence[int] = (1, 1)) -> Result:
    spec = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    return Result(spec, buffers, functools.partial(_assembled, spec, signs))


class Ends(NamedTuple):
    """The buffers of each operand, and the results."""

    inputs: list[list[Buffer]]
    results: list[Result]

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for result in self.results for buffer in result.buffers]

    def run(self, steps: Sequence[Step], compiled: Any, args: Sequence[Any]) -> list[Any]:
        """The results at `args`, by a schedule of the program; see `runtime.run`."""
        inputs = {
            buffer: flat
            for own, arg in zip(self.inputs, args)
            for buffer, flat in zip(own, values.flatten(arg))
        }
        flats = iter(runtime.run(steps, inputs, self.buffers, compiled))
        return [result.build([next(flats) for _ in result.buffers]) for result in self.results]


class Planner:
    """`results` has the passed values, then the derivative, leaf by leaf.

    A sparse derivative has its data for each argument, each followed by any traced indices.
    """

    def __init__(
        self, function: jaxprs.Closed, request: Request, budget: Budget, breadth: float
    ) -> None:
        self.request, self.program = request, Program(request.memory_limit)
        self._operands = [var.aval for var in function.jaxpr.invars]
        self._outputs = [var.aval for var in function.jaxpr.outvars]
        self._leaves = [i for argument in request.arguments for i in argument]
        self.patterns: list[Pattern] = []
        self.nnz = 0
        self._refuse_a_large_dense_result()
        self._s = Scalariser(self.program, budget)
        self.inputs = [
            values.new_buffers(a, i in self._leaves) for i, a in enumerate(self._operands)
        ]
        args = [values.of_buffers(self._s, *pair) for pair in zip(self.inputs, self._operands)]
        interpreter = Interpreter(self._s, 2 if request.kind == "hessian" else 1)
        outputs = interpreter.run(function, args, VALUES_ONLY if request.kind == "value" else 1)
        self._refuse_a_matrix_across_devices()
        algebra = Algebra(self.program.nodes, self.program.nodes.widest_active_dtype)
        self.eliminator = Eliminator(algebra, request.order, breadth)
        self._storage = Storage(self.program, algebra)
        self.results = [self._passed(outputs[i], self._outputs[i]) for i in request.passed]
        if request.kind == "jvp":
            self._push(outputs)
        elif request.kind != "value":
            self._differentiate(outputs[: request.outputs])

    def _rows(self) -> list[Any]:
        if self.request.kind == "hessian":
            return [self._operands[i] for i in self._leaves]
        return self._outputs[: self.request.outputs]

    def _refuse_a_large_dense_result(self) -> None:
        request, leaves = self.request, [self._operands[i] for i in self._leaves]
        if request.kind in ("jacobian", "hessian") and leaves:
            rows, columns = (sum(aval.size for aval in own) for own in (self._rows(), leaves))
            what = f"The dense {rows:,} x {columns:,} {request.kind.capitalize()}"
            size = max(aval.dtype.itemsize for aval in leaves)
            if not request.sparse:
                limits.check(what, rows * columns, size, request.memory_limit, "Use sparse=True")
            remedy = "Differentiate it in pieces"
            limits.check("The flattened input or output", max(rows, columns), 0, 1, remedy)

    def _refuse_a_matrix_across_devices(self) -> None:
        if self.program.collective and self.request.kind in ("jacobian", "hessian"):
            raise jaxprs.Unplannable(
                f"No matrix can be planned through {self.program.collective}, which reads other "
                "members of a mapped axis. Compute it outside the function, or differentiate "
                "outside the shard_map, pmap or vmap."
            )

    def _passed(self, value: values.Value, aval: Any) -> Result:
        if values.is_constant(value):
            return _result(aval, [])._replace(build=functools.partial(_constant, value))
        return _result(aval, values.to_buffers(self._s, value))

    def _sink(self, pieces: Sequence[tuple[int, Sequence[Term]]]) -> Buffer:
        """The pieces, each a size and its terms, end to end."""
        nodes, dtype = self.program.nodes, self._storage.algebra.dtype
        starts = list(itertools.accumulate((size for size, _ in pieces), initial=0))
        terms = [
            term._replace(offset=start + term.offset, value=nodes.convert(term.value, dtype))
            for start, (_, own) in zip(starts, pieces)
            for term in own
            if term.value.active
        ]
        return (
            self.program.add_sum(starts[-1], dtype, terms) if terms else Buffer(starts[-1], dtype)
        )

    def _push(self, outputs: Sequence[values.Value]) -> None:
        program, given = self.program, self.inputs[-len(self._leaves) :]
        seeds = dict(zip(sum((self.inputs[i] for i in self._leaves), []), sum(given, [])))
        stored = [[self._s.materialise(g) for g in values.parts(self._s, y)] for y in outputs]
        whole = lambda b: Term(program.nodes.iota(b.size), 0, program.whole(b), b.size)
        sink = self._sink([(b.size, [whole(b)]) for own in stored for b in own])
        tangents = Tangents(program, self._storage.algebra, seeds, sink)
        for aval, own in zip(self._outputs, stored):
            self.results.append(_result(aval, list(map(tangents.buffer, own))))

    def _differentiate(self, outputs: Sequence[values.Value]) -> None:
        kind = self.request.kind
        grids = [grid for output in outputs for grid in values.parts(self._s, output) if grid.size]
        sink = self._sink([(grid.size, list(self._s.terms(grid))) for grid in grids])
        verify.after("lanes", self.program.stages)
        if kind != "jacobian":
            first = (
                self.eliminator if kind == "grad" else Eliminator(self._storage.algebra, "reverse")
            )
            adjoints = Adjoints(self.program, first, sink)
            if kind == "grad":
                for i in self._leaves:
                    gradient = [adjoints.buffer(buffer) for buffer in self.inputs[i]]
                    self.results.append(_result(self._operands[i], gradient, (1, -1)))
                    self.nnz += self._operands[i].size
                verify.after("adjoints", self.program.stages)
                return
            self.eliminator.edge_products += first.edge_products
            sink = self._sink(
                [(b.size, adjoints.terms(b)) for i in self._leaves for b in self.inputs[i]]
            )
            verify.after("adjoints", self.program.stages)
        arguments = [
            [b for i in argument for b in self.inputs[i]] for argument in self.request.arguments
        ]
        graph = CoarseGraph(
            self._storage, self.eliminator, arguments, sink, 2 if kind == "hessian" else 1
        )
        # A call may hide a rule that is not the true derivative.
        is_symmetric = kind == "hessian" and self.program.exact and not graph.calls
        for argument, matrix in zip(self.request.arguments, graph.jacobians(self.request.order)):
            if is_symmetric and len(arguments) == 1:
                matrix = symmetry.from_upper_triangle(self._storage.algebra, matrix)
            leaves = [self._operands[i] for i in argument]
            (self._sparse if self.request.sparse else self._dense)(matrix, leaves)
        verify.after("join", self.program.stages)

    def _sparse(self, matrix: assembly.Matrix, leaves: Sequence[Any]) -> None:
        dtype = jnp.result_type(*[leaf.dtype for leaf in leaves] or [float])
        data, constant, traced = assembly.sparse(
            self._storage, matrix, values.lane_dtype(dtype) or dtype
        )
        count = data.size if data else 0
        self.nnz += count
        self.patterns.append(Pattern(matrix.shape, constant, traced is not None))
        self.results.append(_result(jax.ShapeDtypeStruct((count,), dtype), [data] if data else []))
        if traced is not None:
            aval = jax.ShapeDtypeStruct((traced.size // 2, 2), traced.dtype)
            self.results.append(_result(aval, [traced]))

    def _dense(self, matrix: assembly.Matrix, leaves: Sequence[Any]) -> None:
        """Blocks go by argument, then by row leaf, then by column leaf."""
        self.nnz += matrix.shape[0] * matrix.shape[1]
        rows, columns = (
            [[b.size for b in values.new_buffers(aval, False)] for aval in own]
            for own in (self._rows(), leaves)
        )
        blocks = iter(assembly.blocks(self._storage, matrix, sum(rows, []), sum(columns, [])))
        for row, heights in zip(self._rows(), rows):
            strips = [iter(next(blocks)) for _ in heights]
            for leaf, widths in zip(leaves, columns):
                # As in JAX: a Hessian has the type of its rows, a Jacobian that of its columns.
                like_row = self.request.kind == "hessian" or values.is_complex(row)
                aval = jax.ShapeDtypeStruct(
                    row.shape + leaf.shape, (row if like_row else leaf).dtype
                )
                buffers = [next(strip) for strip in strips for _ in widths]
                self.results.append(_result(aval, buffers, (1, 1 if like_row else -1)))


def _fine_plan(function: jaxprs.Closed, request: Request, is_native: bool) -> Planner:
    return Planner(function, request, _FINE._replace(copies_functions=not is_native), math.inf)


def plan(function: jaxprs.Closed, request: Request, is_native: bool) -> Planner:
    """A permutation may come from a fused plan or a fine one, and goes with the one it fits."""
    named = isinstance(request.order, str)
    breadth = _MAX_BREADTH_ON_XLA if named and not is_native else _MAX_BREADTH
    budget = _BUDGETS[request.kind]._replace(solves=is_native, copies_functions=not is_native)
    if is_native and request.kind in ("jacobian", "hessian"):
        budget = budget._replace(hidden=_MAX_HIDDEN)
    try:
        fused = Planner(function, request, budget, breadth)
    except TooBroad:
        return _fine_plan(function, request, is_native)
    if named or len(fused.eliminator.order) == len(request.order):
        return fused
    fine = _fine_plan(function, request, is_native)
    return fine if len(fine.eliminator.order) == len(request.order) else fused
