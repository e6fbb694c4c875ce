"""Finds the lanes of a node that constants alone make zero, or make constant.

As in a sparse matrix, a constant zero is no entry, whatever it is multiplied or divided by.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from simjac._engine.ir.builder import Builder
from simjac._engine.ir.nodes import BOOL, Buffer, Node, unpaired
from simjac._engine.ir.program import Stage, Sum

_MAX_DEPTH, _MAX_SHIFTS = 24, 4  # of the operations that are looked through
_KEEPS_ZERO = frozenset("abs convert expm1 log1p neg sin sqrt stop tanh".split())


class Zeros:
    """Each answer is a static mask. It looks through the buffers that `producer` has.

    Attributes:
        has_shut_out: whether it has met exp(-∞), as in a softmax with masked scores.
    """

    def __init__(self, nodes: Builder, producer: Mapping[Buffer, Stage] | None = None) -> None:
        self.nodes, self._producer = nodes, {} if producer is None else producer
        self._all, self._none = (nodes.const(value, BOOL) for value in (True, False))
        self._apply = functools.cache(nodes.apply)
        self._nonzero: dict[Node, Node] = {}
        self._varying: dict[Node, Node] = {}
        self._moving: dict[Node, Node] = {}
        self._written: dict[tuple[Buffer, Callable[..., Node]], np.ndarray | None] = {}
        self.has_shut_out = False

    def both(self, a: Node, b: Node) -> Node:
        return b if a is self._all else a if b is self._all else self._apply("and", a, b)

    def either(self, find: Callable[[Node], Node], operands: Sequence[Node]) -> Node:
        found = self._none
        for operand in operands:
            if (own := find(operand)) is self._all:
                return own
            found = self._apply("or", found, own)
        return found

    def _selected(self, find: Callable[[Node], Node], select: Node) -> Node:
        which, *branches = select.args
        return self._apply("select", which, *map(find, branches))

    def nonzero(self, node: Node, depth: int = _MAX_DEPTH) -> Node:
        """Where it may be other than zero, or False."""
        if node not in self._nonzero:
            self._nonzero[node] = self._find_nonzero(unpaired(node), depth)
        return self._nonzero[node]

    def _find_nonzero(self, node: Node, depth: int) -> Node:
        op, args, below = node.op, node.args, functools.partial(self.nonzero, depth=depth - 1)
        if node.is_static:
            return node if node.dtype == BOOL else self.nodes.table(np.asarray(node.data != 0))
        if not depth:
            return self._all
        if op == "load":
            return self._of_load(node, self.nonzero, depth - 1)
        is_quotient = op == "div" and node.dtype.kind == "f"
        if op in _KEEPS_ZERO or is_quotient or op == "integer_pow" and node.data > 0:
            return below(args[0])
        if op == "exp":
            shut_out = self._shut_out(args[0])
            self.has_shut_out |= shut_out is not self._none
            return self._apply("not", shut_out)
        if op in ("mul", "and"):
            return self.both(*map(below, args))
        if op == "select":
            return (
                self._selected(below, node) if args[0].is_static else self.either(below, args[1:])
            )
        return self.either(below, args) if op in ("add", "sub", "or") else self._all

    def _shut_out(self, node: Node, depth: int = _MAX_SHIFTS) -> Node:
        """Where it is a constant -∞, shifted by anything."""
        below = functools.partial(self._shut_out, depth=depth - 1)
        if node.is_static:
            return self.nodes.table(np.asarray(node.data == -np.inf))
        if depth and node.op in ("add", "sub"):
            return self.either(below, node.args[: 2 if node.op == "add" else 1])
        is_chosen = depth and node.op == "select" and node.args[0].is_static
        return self._selected(below, node) if is_chosen else self._none

    def _of_load(self, load: Node, find: Callable[..., Node], depth: int) -> Node:
        (buffer, offset), (index,) = load.data, load.args
        if not index.is_static or buffer not in self._producer:
            return self._all
        if (buffer, find) not in self._written:
            self._written[buffer, find] = self._find_written(self._producer[buffer], find, depth)
        if (written := self._written[buffer, find]) is None:
            return self._all
        return self.nodes.table(written.take(index.data + offset, mode="clip"))

    def _find_written(
        self, stage: Stage, find: Callable[..., Node], depth: int
    ) -> np.ndarray | None:
        if not isinstance(stage, Sum) or stage.base or stage.fill:
            return None
        if not all(term.index.is_static for term in stage.terms):
            return None
        written = np.zeros(stage.output.size, bool)
        for index, offset, value, lanes, _ in stage.terms:
            at = np.broadcast_to(index.data, lanes)
            written[at[(at >= 0) & find(value, depth).data] + offset] = True
        return None if written.all() else written

    def varying(self, node: Node, depth: int = _MAX_DEPTH) -> Node:
        """Where it may depend on anything that is read at run time."""
        if node not in self._varying:
            self._varying[node] = self._find_varying(unpaired(node), depth)
        return self._varying[node]

    def _find_varying(self, node: Node, depth: int) -> Node:
        below = functools.partial(self.varying, depth=depth - 1)
        if node.is_static:
            return self._none
        if not depth or node.op == "load":
            return self.nonzero(node, depth)
        is_chosen = node.op == "select" and node.args[0].is_static
        found = self._selected(below, node) if is_chosen else self.either(below, node.args)
        return self.both(found, self.nonzero(node))

    def moving(self, node: Node, depth: int = _MAX_DEPTH) -> Node:
        """Where it may have a derivative."""
        if node not in self._moving:
            found = self._find_moving(unpaired(node), depth) if node.active else self._none
            self._moving[node] = self.both(found, self.nonzero(node))
        return self._moving[node]

    def _find_moving(self, node: Node, depth: int) -> Node:
        below = functools.partial(self.moving, depth=depth - 1)
        if not depth or node.op in ("carry", "ruled", "tangent"):
            return self._all
        if node.op == "load":
            return self._of_load(node, self.moving, depth - 1)
        is_chosen = node.op == "select" and node.args[0].is_static
        return self._selected(below, node) if is_chosen else self.either(below, node.args)
