"""Makes nodes: interned by content, and simplified only in ways that keep every value exact."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from simjac._engine.ir.nodes import (
    BOOL,
    DROP,
    FREE,
    INDEX,
    NARROW,
    PREDICATES,
    Buffer,
    Node,
    reachable,
)

_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq", "ne"})
# NumPy gives exactly what XLA does for these.
NUMPY_OPERATIONS: dict[str, Callable[..., Any]] = {
    "neg": np.negative, "abs": np.abs, "add": np.add, "sub": np.subtract, "mul": np.multiply,
    "max": np.maximum, "min": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "not": np.invert, "eq": np.equal, "ne": np.not_equal, "lt": np.less,
    "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "select": np.where,
}  # fmt: skip


def equals(node: Node, value: float) -> bool:
    return node.op == "const" and bool(node.data == value)


def _leaves_range(a: Node, b: Node) -> bool:
    """Whether their product does, as constants. Of partials, a kernel can hold it more widely."""
    if a.dtype != NARROW:
        return False
    with np.errstate(invalid="ignore"):
        sizes = np.abs(np.multiply(a.data, b.data, dtype=float))
    info = np.finfo(a.dtype)
    return bool(((sizes > 0) & (sizes < info.tiny) | (sizes > info.max) & (sizes < np.inf)).any())


class Builder:
    """Owns the nodes of one plan."""

    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}
        self._tables: dict[Any, list[Node]] = {}
        self._splits: dict[Node, tuple[Node, int]] = {}
        self._table_buffers: dict[Node, Buffer] = {}
        self._iotas: dict[int, Node] = {}
        self._remaps: dict[Node, dict[Node, Node]] = {}
        self._serial = 0
        self.table_bytes = 0
        self.widest_active_dtype = np.dtype(np.float32)

    def __len__(self) -> int:
        return len(self._nodes)

    def _new(self, op: str, args: tuple[Node, ...], dtype: np.dtype, data: Any) -> Node:
        lanes, active, linear = 0, False, op == "tangent"
        for arg in args:
            lanes = arg.lanes or lanes
            active = active or arg.active
            linear = linear or arg.linear
        if op == "carry":
            linear = args[0].linear
        elif op == "load":
            active, linear = data[0].active, data[0].linear
        elif op == "table":
            lanes = len(data)
        active = active and dtype.kind == "f" and op != "stop"
        if active and dtype.itemsize == 8:
            self.widest_active_dtype = dtype
        self._serial += 1
        return Node(op, args, dtype, lanes, data, self._serial, active, linear)

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """Forgets the operations made inside, so that trying many orders takes no memory."""
        kept = len(self._nodes)
        try:
            yield
        finally:
            while len(self._nodes) > kept:
                self._nodes.popitem()

    def raw(self, op: str, args: tuple[Node, ...], dtype: np.dtype, data: Any = None) -> Node:
        """The node as written, with no simplification."""
        serials = [arg.serial for arg in args]
        key = (op, dtype.num, data, *serials)
        node = self._nodes.get(key)
        if node is None and data is FREE:
            node = self._nodes.get((op, dtype.num, None, *serials))
        if node is None:
            node = self._nodes[key] = self._new(op, args, dtype, data)
        return node

    def const(self, value: Any, dtype: np.dtype) -> Node:
        scalar = dtype.type(value)
        key = (dtype.num, scalar.tobytes())
        node = self._nodes.get(key)
        if node is None:
            node = self._nodes[key] = self._new("const", (), dtype, scalar)
        return node

    def table(self, values: np.ndarray) -> Node:
        """A node with these values in its lanes; a constant if they are all the same."""
        values = np.ascontiguousarray(values).reshape(-1)
        bits = values.view(f"u{values.itemsize}")
        if bits[0] == bits[-1] and (bits == bits[0]).all():
            return self.const(values[0], values.dtype)
        bucket = self._tables.setdefault((values.dtype.num, len(values), zlib.crc32(bits.data)), [])
        for node in bucket:
            if np.array_equal(node.data.view(bits.dtype), bits):
                return node
        self.table_bytes += values.nbytes
        values = values.view()
        values.flags.writeable = False
        bucket.append(self._new("table", (), values.dtype, values))
        return bucket[-1]

    def positions(self, values: np.ndarray) -> tuple[Node, int]:
        """(index, offset) for static positions, where a negative position means none.

        The least position becomes the offset, so that neighbouring components share a table.
        """
        least = int(values.min())
        if least >= 0:
            return self.table((values - least).astype(INDEX, copy=False)), least
        valid = values >= 0
        least = int(values[valid].min()) if valid.any() else 0
        return self.table(np.where(valid, values - least, DROP).astype(INDEX, copy=False)), least

    def split_offset(self, index: Node) -> tuple[Node, int]:
        """(base, offset) that add up to `index`, with the base shared as widely as possible."""
        if index.op == "const":
            return (self.const(0, INDEX), int(index.data)) if index.data >= 0 else (index, 0)
        if index.op == "table":
            if index not in self._splits:
                self._splits[index] = self.positions(index.data)
            return self._splits[index]
        if index.op == "add":
            for base, offset in (index.args, index.args[::-1]):
                if offset.op == "const" and offset.data > 0:
                    inner, more = self.split_offset(base)
                    return inner, more + int(offset.data)
        return index, 0

    def load(self, buffer: Buffer, index: Node, offset: int = 0) -> Node:
        if buffer.constant is not None and index.is_static:
            at = np.asarray(index.data, np.int64) + offset
            return self.table(buffer.constant.take(at, mode="clip"))
        if buffer.constant is not None and buffer.constant[0] == buffer.constant[-1]:
            if (uniform := self.table(buffer.constant)).op == "const":
                return uniform
        index, more = self.split_offset(index)
        return self.raw("load", (index,), buffer.dtype, (buffer, offset + more))

    def look_up(self, table: Node, lane: Node) -> Node:
        """The entry of `table` that the index node `lane`, which is in range, names."""
        if table.op == "const":
            return table
        if lane.is_static:
            return self.table(table.data.take(lane.data, mode="clip"))
        if table.dtype == INDEX:
            first, step = int(table.data[0]), int(table.data[1]) - int(table.data[0])
            # Only rising: the base that `split_offset` leaves must not be negative.
            if first >= 0 and step > 0 and (np.diff(table.data.astype(np.int64)) == step).all():
                scaled = self.apply("mul", lane, self.const(step, INDEX))
                return self.apply("add", scaled, self.const(first, INDEX))
        if table not in self._table_buffers:
            self._table_buffers[table] = Buffer(table.lanes, table.dtype, table.data)
        return self.load(self._table_buffers[table], lane)

    def iota(self, lanes: int) -> Node:
        if lanes not in self._iotas:
            self._iotas[lanes] = self.table(np.arange(lanes, dtype=INDEX))
        return self._iotas[lanes]

    def remap(self, node: Node, lane: Node) -> Node:
        """A node whose lane l is lane `lane[l]` of `node`: the map is pushed down to the leaves."""
        if not node.lanes or lane is self._iotas.get(node.lanes):
            return node
        done = self._remaps.setdefault(lane, {})
        if node not in done:
            for old in reachable(
                [node], lambda n: [a for a in n.args if a.lanes and a not in done]
            ):
                if old.op == "table":
                    done[old] = self.look_up(old, lane)
                else:
                    done[old] = self.rebuild(old, [done[a] if a.lanes else a for a in old.args])
        return done[node]

    def convert(self, node: Node, dtype: np.dtype) -> Node:
        if node.dtype == dtype:
            return node
        if node.is_static and (dtype.kind != "i" or node.dtype.kind != "f"):
            with np.errstate(all="ignore"):
                return self.table(np.asarray(node.data).astype(dtype))
        return self.raw("convert", (node,), dtype)

    def apply(self, op: str, *args: Node, data: Any = None) -> Node:
        """An operation on nodes."""
        dtype = BOOL if op in PREDICATES else args[-1].dtype
        if args[0].is_static and all(arg.is_static for arg in args):
            fold = np.divide if op == "div" and dtype.kind == "f" else NUMPY_OPERATIONS.get(op)
            if fold is not None and not (data is FREE and op == "mul" and _leaves_range(*args)):
                with np.errstate(all="ignore"):
                    return self.table(np.asarray(fold(*[arg.data for arg in args]), dtype))
            if op == "stop":
                return args[0]
        if op in _COMMUTATIVE:
            a, b = args
            if (a.op != "const", a.serial) > (b.op != "const", b.serial):
                args = (b, a)
        return self._simplified(op, args, dtype, data) or self.raw(op, args, dtype, data)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        """The operation of `node`, on other operands."""
        if node.op == "load":
            return self.load(node.data[0], args[0], node.data[1])
        if node.op == "convert":
            return self.convert(args[0], node.dtype)
        if node.op in ("carry", "tangent", "ruled"):
            return self.raw(node.op, tuple(args), node.dtype, node.data)
        return self.apply(node.op, *args, data=node.data)

    def _simplified(
        self, op: str, args: tuple[Node, ...], dtype: np.dtype, data: Any
    ) -> Node | None:
        # A commutative operation has its constant first.
        a, b = args[0], args[-1]
        if op == "mul":
            if a.op == "const" and abs(a.data) == 1:
                return b if a.data == 1 else self.apply("neg", b, data=data)
            if dtype.kind == "i" and equals(a, 0):
                return a
        elif op == "add":
            if equals(a, 0) and (dtype.kind == "i" or np.signbit(a.data)):
                return b
            if b.op == "neg":
                return self.apply("sub", a, b.args[0], data=data)
            if a.op == "neg":
                return self.apply("sub", b, a.args[0], data=data)
        elif op == "sub":
            if equals(b, 0) and not np.signbit(b.data):
                return a
            if b.op == "neg":
                return self.apply("add", a, b.args[0], data=data)
        elif op == "div":
            return a if equals(b, 1) else None
        elif op == "neg" or op == "not":
            return a.args[0] if a.op == op else None
        elif op == "ne":
            if equals(a, 0) and b.op == "convert" and b.args[0].dtype == BOOL:
                return b.args[0]
        elif op == "select":
            if a.op == "const" or args[1] is b:
                return args[1] if a.op != "const" or a.data else b
            if a.op == "not":
                return self.apply("select", a.args[0], b, args[1])
        elif (op == "and" or op == "or") and dtype == BOOL:
            absorbing = op == "or"
            if a.op == "const":
                return a if a.data == absorbing else b
            if a is b or (b.op == op and a in b.args):
                return b
            if b.op == "not" and b.args[0] is a:
                return self.const(absorbing, BOOL)
        return None
