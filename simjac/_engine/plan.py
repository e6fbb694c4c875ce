"""What `explain` returns."""

from dataclasses import dataclass, field

from simjac._engine.compiled import Compiled
from simjac._engine.ir.kernel import Kernel
from simjac._engine.passes.eliminate.eliminator import Graph

_MAX_LISTED = 12


@dataclass(frozen=True)
class Plan:
    """How a derivative is computed, and what one call costs.

    Attributes:
        flops: floating-point operations, the function's own included. An opaque call counts one
            for each element of its results, except that a matrix product is counted exactly.
        edge_products: multiplications of two edge labels, neither being 1 or -1, in all lanes.
        nnz: the entries that the sparse result stores.
        backend: "native", "xla" or "cuda".
        vertices: the intermediate vertices. Any permutation of them is a valid `order`.
        order: the vertices in the order in which they were eliminated.
        rules: the registered rules that were used.
        fallbacks: the primitives that were left to JAX's own derivative.
        colours: the columns or rows that are swept where elimination would fill in, or 0.
        fills_in: the operation and line that most fills the matrix in, if any does.
        graphs: each loop's graph before elimination, for drawing.
    """

    flops: int
    edge_products: int
    nnz: int
    backend: str
    vertices: tuple[int, ...]
    order: tuple[int, ...]
    rules: tuple[str, ...]
    fallbacks: tuple[str, ...]
    colours: int
    fills_in: str
    graphs: tuple[Graph, ...] = field(repr=False)
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def describe(compiled: Compiled) -> Plan:
    planned, request = compiled.planned, compiled.request
    program, eliminator = planned.program, planned.eliminator
    assert eliminator
    kernels = [step for step in compiled.steps if isinstance(step, Kernel) and step.loops]
    loops = [loop for kernel in kernels for loop in kernel.loops]
    shapes = ", ".join(f"{p.shape[0]:,} x {p.shape[1]:,}" for p in planned.patterns)
    title = "Gradient" if request.kind == "grad" else f"{request.kind.capitalize()}, {shapes}"
    order = request.order if isinstance(request.order, str) else "as given"
    fills_in = planned.storage.culprit() if planned.storage else ""
    sweeps = [f"{n:,} {'rows' if reverse else 'columns'}" for n, reverse in program.sweeps]
    lines = [
        f"{title}, with {planned.nnz:,} entries, on the {compiled.backend} back end",
        f"  operations     {compiled.summary.flops:,}",
        f"  edge products  {eliminator.edge_products:,}",
        f"  vertices       {len(eliminator.order):,}, in order {order}",
        f"  kernels        {len(kernels)}",
        *(
            f"    {loop.lanes:,} lanes of {len(loop.nodes):,} nodes and {len(loop.stores):,} stores"
            for loop in loops[:_MAX_LISTED]
        ),
        *([f"    and {len(loops) - _MAX_LISTED} more loops"] if len(loops) > _MAX_LISTED else []),
        *([f"  swept          {' and '.join(sweeps)}"] if sweeps else []),
        *([f"  fills in       at {fills_in}"] if fills_in else []),
        f"  rules          {', '.join(program.rules) or 'none'}",
        f"  fallbacks      {len(program.fallbacks) or 'none'}",
        *(f"    {name} at {line or 'an unknown line'}" for name, line in program.fallbacks),
    ]
    return Plan(
        compiled.summary.flops,
        eliminator.edge_products,
        planned.nnz,
        compiled.backend,
        tuple(range(len(eliminator.order))),
        tuple(eliminator.order),
        tuple(program.rules),
        tuple(dict.fromkeys(name for name, _ in program.fallbacks)),
        sum(colours for colours, _ in program.sweeps),
        fills_in,
        tuple(eliminator.graphs),
        "\n".join(lines),
    )
