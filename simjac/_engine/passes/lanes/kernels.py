"""A kernel of one plan as an operation in another, which can then differentiate it or map it.

Its nodes are copied as they are, so its masks, clamped loads and signs of zeros are kept.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._common.primitives import define
from simjac._engine import tuning
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import BOOL, DROP, FINAL, INDEX, Buffer, Node
from simjac._engine.ir.program import Term, constant_buffer
from simjac._engine.passes.lanes import values
from simjac._engine.passes.lanes.grid import Grid, rearranged
from simjac._engine.passes.lanes.scalariser import Scalariser


def bind(kernel: Kernel, args: Sequence[Any]) -> list[Any]:
    operands = [arg for arg, buffer in zip(args, kernel.inputs) if buffer.constant is None]
    return kernel_p.bind(*operands, kernel=lambda: kernel, members=1)


def _abstract(*avals: Any, kernel: Callable[[], Kernel], members: int) -> list[Any]:
    return [jax.core.ShapedArray((members * b.size,), b.dtype) for b in kernel().outputs]


def _batch(args: Any, dims: Any, *, kernel: Callable[[], Kernel], members: int) -> tuple[Any, Any]:
    size = next(arg.shape[dim] for arg, dim in zip(args, dims) if dim is not None)

    def operand(arg: Any, dim: int | None, buffer: Buffer) -> Any:
        if dim is None and arg.size == buffer.size:
            return arg
        rows = arg[None] if dim is None else jnp.moveaxis(arg, dim, 0)
        each = rows.reshape(len(rows), rows.shape[1] // buffer.size, buffer.size)
        return jnp.broadcast_to(each, (size, members, buffer.size)).reshape(-1)

    buffers = [buffer for buffer in kernel().inputs if buffer.constant is None]
    results = kernel_p.bind(
        *map(operand, args, dims, buffers), kernel=kernel, members=size * members
    )
    shapes = [(size, members * buffer.size) for buffer in kernel().outputs]
    return list(map(jnp.reshape, results, shapes)), [0] * len(results)


# Each operand holds one buffer for all members of a batch, or one for each, end to end.
# The kernel comes in a function, which JAX's caches hold only weakly. It is only ever planned.
kernel_p = define("simjac_kernel", None, _abstract, batch=_batch)


class _Splicer:
    """Copies a kernel into the program, with its lanes repeated for each member.

    A small one is written out lane by lane, and so fuses with what comes before and after it.
    """

    def __init__(
        self, s: Scalariser, kernel: Kernel, members: int, args: Sequence[Any], is_final: bool
    ) -> None:
        self._is_final = is_final
        self._s, self._nodes, self._kernel, self._members = s, s.nodes, kernel, members
        self._given = dict(zip((b for b in kernel.inputs if b.constant is None), args))
        self._stored = functools.cache(self._store)
        self._entry = functools.cache(self._inlined)
        work = sum(loop.lanes * len(loop.nodes) for loop in kernel.loops)
        self._is_small = work <= tuning.MAX_WRITTEN_OUT_KERNEL and all(
            loop.lanes <= tuning.SHORT for loop in kernel.loops
        )

    def _store(self, old: Buffer) -> Buffer:
        if old not in self._given:
            return old
        arg = self._given[old]
        return constant_buffer(arg) if values.is_constant(arg) else self._s.materialise(arg)

    def _inlined(self, old: Buffer, at: int) -> Node:
        column = rearranged(self._given[old], lambda flat: flat.reshape(-1, old.size)[:, at])
        return self._s.align(column, column.shape, ())[0]

    def _load(self, old: Buffer, index: Node, offset: int, member: Node) -> Node:
        nodes, const = self._nodes, lambda value: self._nodes.const(value, INDEX)
        if self._is_small and index.op == "const" and isinstance(self._given.get(old), Grid):
            return self._entry(old, min(max(int(index.data) + offset, 0), old.size - 1))
        new = self._stored(old)
        if new.size == old.size:
            return nodes.load(new, index, offset)
        at = nodes.apply("max", index, const(-offset))
        at = nodes.apply("add", nodes.apply("min", at, const(old.size - 1 - offset)), const(offset))
        return nodes.load(new, nodes.apply("add", at, nodes.apply("mul", member, const(old.size))))

    def _copies(self, loop: Loop, lanes: np.ndarray, member: Node) -> dict[Node, Node]:
        nodes, copies = self._nodes, dict[Node, Node]()
        for node in loop.nodes:
            args = [copies[arg] for arg in node.args]
            if node.is_static:
                own = np.tile(node.data[lanes], self._members) if node.lanes else node.data
                copies[node] = nodes.table(own)
            elif node.op == "load":
                copies[node] = self._load(node.data[0], args[0], node.data[1], member)
            elif node.data is FINAL:
                copies[node] = args[not self._is_final]
            elif node.op == "is_masked" and args[0].linear:
                # A differential has no value to look at. Its own edges have masks.
                copies[node] = nodes.const(False, BOOL)
            else:
                copies[node] = nodes.rebuild(node, args)
        return copies

    def results(self) -> list[Grid]:
        kernel, nodes, members = self._kernel, self._nodes, self._members
        # Each term is placed within one member, and goes with the node that numbers its members.
        terms: dict[Buffer, list[tuple[Term, Node]]] = {buffer: [] for buffer in kernel.outputs}
        for loop in [*kernel.loops, *(_copying(*pair) for pair in kernel.bases.items())]:
            is_split = self._is_small and loop in kernel.loops
            for lanes in np.arange(loop.lanes).reshape((-1, 1) if is_split else (1, -1)):
                member = nodes.table(np.arange(members, dtype=INDEX).repeat(len(lanes)))
                copies = self._copies(loop, lanes, member)
                for buffer, index, offset, value in loop.stores:
                    term = Term(copies[index], offset, copies[value], members * len(lanes))
                    terms[buffer].append((term, member))
        return [self._sum(b, fill, terms[b]) for b, fill in zip(kernel.outputs, kernel.fills)]

    def _sum(self, buffer: Buffer, fill: float, terms: Sequence[tuple[Term, Node]]) -> Grid:
        nodes, size = self._nodes, self._members * buffer.size
        is_known = all(t.index.op == "const" and t.lanes == self._members for t, _ in terms)
        is_small = self._is_small and buffer.size <= tuning.MAX_WRITTEN_OUT_KERNEL
        if is_small and is_known and not buffer.is_computed_once:
            entries: dict[int, Node] = {}
            for (index, offset, value, *_), _ in terms:
                at, op = int(index.data) + offset, "or" if value.dtype == BOOL else "add"
                entries[at] = nodes.apply(op, entries[at], value) if at in entries else value
            empty = nodes.const(fill, buffer.dtype)
            row = [entries.get(at, empty) for at in range(buffer.size)]
            return rearranged(self._s.of_columns(row, self._members), np.ravel)

        def placed(term: Term, member: Node) -> Term:
            if self._members == 1:
                return term
            start = nodes.apply("mul", member, nodes.const(buffer.size, INDEX))
            is_kept = nodes.apply("ge", term.index, nodes.const(0, INDEX))
            at = nodes.apply("add", term.index, start)
            return term._replace(index=nodes.apply("select", is_kept, at, nodes.const(DROP, INDEX)))

        total = self._s.program.add_sum(size, buffer.dtype, itertools.starmap(placed, terms), fill)
        total.is_computed_once |= buffer.is_computed_once
        return self._s.of_buffer(total, [size])


def _copying(output: Buffer, base: Buffer) -> Loop:
    nodes = Builder()
    everywhere = nodes.iota(base.size)
    return Loop(base.size, [Store(output, everywhere, 0, nodes.load(base, everywhere))])


def splice(s: Scalariser, eqn: Any, args: Sequence[Any], is_final: bool) -> list[Grid]:
    """`is_final` says that only its values are wanted."""
    s.program.holds_derivative = True
    return _Splicer(s, eqn.params["kernel"](), eqn.params["members"], args, is_final).results()
