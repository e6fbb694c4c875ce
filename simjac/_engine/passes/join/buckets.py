"""Finds which lanes of two groups meet, where the inner index of both is traced.

At run time the lanes of one group are sorted into a bucket for each inner index. `max_degree`
bounds the buckets, so each lane of the other group has a fixed number of places for partners.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from simjac._engine.ir.builder import Builder
from simjac._engine.ir.nodes import BOOL, DROP, INDEX, Buffer, Node, reachable
from simjac._engine.ir.program import Program, Term
from simjac._engine.passes.eliminate.labels import Label
from simjac._engine.passes.join.matrix import Entry, Group, Matrix, collect
from simjac._engine.passes.join.storage import Storage
from simjac._engine.request import Result


class Meeting(NamedTuple):
    """The lanes of the two groups that meet; see `products._products`."""

    lanes: int
    a_lane: Node
    b_lane: Node
    shift: int
    valid: Node


def _stride(index: Node) -> int:
    """A divisor of every value that is not dropped."""
    found: dict[Node, int] = {}
    for node in reachable([index], lambda n: () if n.op == "load" else n.args):
        known = (
            node.data if node.is_static else node.data[0].constant if node.op == "load" else None
        )
        below = [found.get(arg, 1) for arg in node.args]
        if node.dtype.kind != "i":
            found[node] = 1
        elif known is not None:
            found[node] = int(np.gcd.reduce(np.ravel(known)[np.ravel(known) != DROP], initial=0))
        elif node.op in ("add", "sub", "max", "min", "convert", "select"):
            found[node] = math.gcd(*below[node.op == "select" :])
        else:
            found[node] = math.prod(below) if node.op == "mul" else 1
    return found[index]


def _conditions(label: Label) -> set[Node]:
    """Those of its mask that indices and flags decide, as for padding."""
    masks = reachable([label.mask] if label.mask else [], lambda n: n.args * (n.op == "and"))
    has_floats = lambda mask: any(node.dtype.kind == "f" for node in reachable([mask]))
    return {mask for mask in masks if mask.op != "and" and not has_floats(mask)}


class Buckets:
    """The lanes of `a` by their column, for the lanes of `b` to look up by their row."""

    def __init__(self, storage: Storage, a: Group, b: Group, inner: int) -> None:
        self._storage, self._nodes, self._program = storage, storage.nodes, storage.program
        self._a, self._b, self._inner = a, b, inner
        self._copies = self._repeats()
        self._capacity = min(self._program.max_degree * self._copies, a.lanes)
        stride = math.gcd(_stride(a.columns), _stride(b.rows)) or 1
        shifts = [row - column for (_, column), (row, _) in itertools.product(a.cells, b.cells)]
        self._shifts = sorted({shift for shift in shifts if shift % stride == 0})
        self.lanes = b.lanes * self._capacity
        self.size = self.lanes * sum(shift % stride == 0 for shift in shifts)

    def _repeats(self) -> int:
        """How many lanes take their column from one entry of an index array."""
        under, marks = reachable([self._a.columns]), np.zeros(self._a.lanes, np.int64)
        for node in under:
            if node.op == "table":
                marks = marks * (2**31 + 11) + node.data.astype(np.int64)
        joined = {n.data[0] for n in under if n.op == "load"} & self._program.capacities.keys()
        same = int(np.unique(marks, return_counts=True)[1].max())
        return same * math.prod(self._program.capacities[buffer] for buffer in joined)

    @functools.cached_property
    def _keys(self) -> Buffer:
        """The column of each lane, or the number of columns if it is dropped."""
        nodes, a, key = self._nodes, self._a, self._a.columns
        shared = set.intersection(*map(_conditions, a.cells.values()))
        for kept in filter(None, [*map(self._storage.algebra.in_range, a[1:3]), *shared]):
            key = nodes.apply("select", kept, key, nodes.const(self._inner, INDEX))
        return self._program.add_sum(a.lanes, INDEX, [Term(nodes.iota(a.lanes), 0, key, a.lanes)])

    def record_degree(self) -> None:
        """The least `max_degree` that would do, for the plan and its caller to check."""
        program, inner, copies = self._program, self._inner, self._copies
        if self._keys not in program.degrees:
            most = lambda keys: -(-jnp.bincount(keys, length=inner).max() // copies)
            program.degrees[self._keys] = program.compute(most, [self._keys], 1, INDEX)

    def meetings(self) -> Iterator[Meeting]:
        nodes, inner, capacity = self._nodes, self._inner, self._capacity
        apply, const = nodes.apply, lambda value: nodes.const(value, INDEX)

        def filled(keys: Any) -> Any:
            order, counts = jnp.argsort(keys), jnp.bincount(keys, length=inner)
            slot = jnp.arange(capacity)
            found = order.take((jnp.cumsum(counts) - counts)[:, None] + slot, mode="clip")
            return jnp.where(slot < counts[:, None], found, -1)

        partners = self._program.compute(filled, [self._keys], inner * capacity, INDEX)
        self._program.capacities[partners] = capacity
        b_lane, slot = map(nodes.table, np.divmod(np.arange(self.lanes, dtype=INDEX), capacity))
        rows = nodes.remap(self._b.rows, b_lane)
        for shift in self._shifts:
            key = apply("add", apply("max", rows, const(0)), const(shift))
            valid = apply("ge", rows, const(max(-shift, 0)))
            valid = apply("and", valid, apply("lt", key, const(inner))) if shift > 0 else valid
            at = apply("mul", apply("max", key, const(0)), const(capacity))
            partner = nodes.load(partners, apply("add", at, slot))
            valid = apply("and", valid, apply("ge", partner, const(0)))
            yield Meeting(self.lanes, apply("max", partner, const(0)), b_lane, shift, valid)


def _guarded(build: Callable[..., Any], count: int, most: int, flats: Sequence[Any]) -> Any:
    array = build(flats[count:])
    return array * jnp.where(jnp.stack(flats[:count]).max() > most, np.nan, 1).astype(array.dtype)


def nan_on_overflow(program: Program, result: Result) -> Result:
    """A product, so that further derivatives are NaN too."""
    degrees = list(program.degrees.values())
    if not degrees or result.aval.dtype == INDEX:
        return result
    build = functools.partial(_guarded, result.build, len(degrees), program.max_degree)
    return Result(result.aval, [*degrees, *result.buffers], build)


def _down_to(last: Node, roots: Sequence[Node]) -> list[Node]:
    return reachable(roots, lambda node: () if node is last else node.args)


def _replaced(nodes: Builder, root: Node, old: Node, new: Node) -> Node:
    done = {old: new}
    for node in _down_to(old, [root]):
        if node not in done:
            done[node] = nodes.rebuild(node, [done[a] for a in node.args]) if node.args else node
    return done[root]


def _scattered_by(nodes: Builder, group: Group) -> tuple[Node, Node, int] | None:
    """(is in range, index, its range), if a group is placed by one index that drops its lane."""
    for test in reachable([group.rows, group.columns]):
        if test.op != "eq" or test.args[0].dtype.kind != "i":
            continue
        index, clamped = sorted(test.args, key=lambda node: node.serial)
        if clamped.op != "min" or clamped.args[1].op != "const":
            continue
        if clamped.args[0] is not nodes.apply("max", index, nodes.const(0, index.dtype)):
            continue
        others = _down_to(index, [group.rows, group.columns])
        if any(node.op in ("table", "load") and node is not index for node in others):
            continue
        outside = (_replaced(nodes, own, test, nodes.const(False, BOOL)) for own in group[1:3])
        if any(own.op == "const" and own.data < 0 for own in outside):
            return test, index, int(clamped.args[1].data) + 1
    return None


def summed_by_index(storage: Storage, matrix: Matrix) -> Matrix:
    """The same matrix, with a constant pattern for entries such as d density[i] / d x[i].

    One traced index gives both their row and their column, so they can be summed for each value.
    """
    nodes, algebra, entries = storage.nodes, storage.algebra, list[Entry]()
    for group in matrix.groups:
        if not group.is_static and (found := _scattered_by(nodes, group)):
            test, index, size = found
            every = nodes.convert(nodes.iota(size), index.dtype)
            rows, columns = (_replaced(nodes, own, index, every) for own in group[1:3])
            width = nodes.const(len(group.cells), INDEX)
            at = nodes.apply("mul", nodes.convert(index, INDEX), width)
            at = nodes.apply("select", test, at, nodes.const(DROP, INDEX))
            stored = enumerate(map(algebra.encode, group.cells.values()))
            terms = [Term(at, k, value, group.lanes) for k, value in stored]
            sums = storage.program.add_sum(size * len(terms), algebra.dtype, terms, -0.0)
            starts = nodes.apply("mul", nodes.iota(size), width)
            loads = [nodes.load(sums, starts, k) for k in range(len(terms))]
            labels = zip(group.cells, (algebra.decode(load, True) for load in loads))
            if rows.is_static and columns.is_static:
                group = Group(size, rows, columns, {cell: own for cell, own in labels if own})
        entries += [
            Entry(group.lanes, group.rows, row, group.columns, column, label)
            for (row, column), label in group.cells.items()
        ]
    return collect(algebra, matrix.shape, entries)
