"""Edge labels, and their sums and products.

A label carries a mask, so that an unselected branch contributes nothing, where a product would
give 0 x inf. In a buffer the mask travels inside the value: masked entries are -0.0 and all other
zeros are +0.0. IEEE addition then gives -0.0 exactly where every contribution was masked.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.builder import Builder, equals
from simjac._engine.ir.nodes import FREE, Node
from simjac._engine.ir.zeros import Zeros


class Label(NamedTuple):
    """`scale * node` where `mask` holds, and no edge elsewhere. None is 1, or everywhere.

    The constant is kept apart so that signs and factors fold, and opposite paths cancel.
    """

    scale: float
    node: Node | None = None
    mask: Node | None = None
    # The node is already zero outside the mask, so needs no select.
    zeroed: bool = False

    @property
    def is_unit(self) -> bool:
        return self.node is None and abs(self.scale) == 1


ONE = Label(1.0)


def is_masked(stored: Any) -> Any:
    """At run time: the `is_masked` operation, in JAX."""
    return (stored == 0) & jnp.signbit(stored)


def unsigned(x: Any) -> Any:
    return x - jnp.where(is_masked(x), -0.0, 0.0).astype(x.dtype)


def encoded(x: Any, live: Any) -> Any:
    """At run time: masked where `live` is False, and nowhere if it is None."""
    return unsigned(x) if live is None else jnp.where(live, unsigned(x), -0.0)


class Algebra:
    """Arithmetic on labels in one float type. A result of None is a structural zero."""

    def __init__(self, nodes: Builder, dtype: np.dtype, zeros: Zeros | None = None) -> None:
        self.nodes = nodes
        self.dtype = dtype
        self._zeros = zeros or Zeros(nodes)
        self._most_scale = float(np.finfo(dtype).max) ** 0.2

    def _free(self, op: str, a: Node, b: Node) -> Node:
        return self.nodes.apply(op, a, b, data=FREE)

    def _is_moderate(self, node: Node) -> bool:
        """Whether it is a constant that can be moved in a product without leaving the range."""
        size = abs(float(node.data)) if node.op == "const" else np.inf
        return size == 0 or 1 / self._most_scale < size < self._most_scale

    def of(self, node: Node | None, scale: float = 1.0, mask: Node | None = None) -> Label | None:
        if mask is not None and mask.op == "const":
            if not mask.data:
                return None
            mask = None
        if node is not None:
            node = self.nodes.convert(node, self.dtype)
            if node.op == "neg":
                node, scale = node.args[0], -scale
            if node.op == "mul" and self._is_moderate(node.args[0]):
                node, scale = node.args[1], scale * float(node.args[0].data)
            if self._is_moderate(node):
                scale, node = scale * float(node.data), None
        return Label(scale, node, mask) if scale else None

    def multiply(self, a: Label, b: Label) -> Label | None:
        mask = a.mask or b.mask
        if a.mask and b.mask:
            mask = self.nodes.apply("and", a.mask, b.mask)
            if equals(mask, False):
                return None
        node = self._free("mul", a.node, b.node) if a.node and b.node else a.node or b.node
        zeroed = any(x.zeroed and x.node is node and x.mask is mask for x in (a, b))
        return Label(a.scale * b.scale, node, mask, zeroed)

    def add(self, a: Label, b: Label) -> Label | None:
        if a.mask is not b.mask:
            either = a.mask and b.mask and self.nodes.apply("or", a.mask, b.mask)
            overlap = a.mask and b.mask and self.nodes.apply("and", a.mask, b.mask)
            if a.mask and either and overlap and equals(either, True) and equals(overlap, False):
                chosen = self.nodes.apply("select", a.mask, self.unmasked(a), self.unmasked(b))
                return self.of(chosen)
            both = self.of(self._free("add", self.value(a), self.value(b)), mask=either)
            return both and both._replace(zeroed=True)
        if a.node is b.node:
            total = a.scale + b.scale
            return a._replace(scale=total) if total else None
        # Factor out one scale, so that the other costs at most a fused multiply-add.
        if abs(b.scale) == 1 or a.node is None:
            a, b = b, a
        scale = a.scale if abs(a.scale) == abs(b.scale) or abs(a.scale) == 1 else 1.0
        left, right = (self.unmasked(Label(x.scale / scale, x.node)) for x in (a, b))
        return Label(scale, self._free("add", left, right), a.mask, a.zeroed and b.zeroed)

    def unmasked(self, label: Label) -> Node:
        if label.node and label.scale == 1:
            return label.node
        scale = self.nodes.const(label.scale, self.dtype)
        return scale if label.node is None else self._free("mul", scale, label.node)

    def value(self, label: Label) -> Node:
        if label.mask is None or label.zeroed:
            return self.unmasked(label)
        zero = self.nodes.const(0, self.dtype)
        return self.nodes.apply("select", label.mask, self.unmasked(label), zero)

    def encode(self, label: Label) -> Node:
        """The value to store in a buffer that keeps masks."""
        apply, value = self.nodes.apply, self.unmasked(label)
        minus, plus = (self.nodes.const(zero, self.dtype) for zero in (-0.0, 0.0))
        # Clears the sign of a zero in a way that XLA cannot simplify and JAX can differentiate.
        if value.op != "const":
            value = apply("sub", value, apply("select", apply("is_masked", value), minus, plus))
        return value if label.mask is None else apply("select", label.mask, value, minus)

    def decode(self, load: Node, masked: bool) -> Label | None:
        if not masked:
            return self.of(load)
        if load.is_static:
            return self.of(load, mask=self.nodes.table(np.asarray(load.data != 0)))
        return self.of(load, mask=self.nodes.apply("not", self.nodes.apply("is_masked", load)))

    def restrict(self, label: Label, mask: Node | None) -> Label | None:
        only = self.of(None, mask=mask)
        return only and self.multiply(label, only)

    def remap(self, label: Label, lane: Node) -> Label | None:
        node, mask = (n and self.nodes.remap(n, lane) for n in (label.node, label.mask))
        return self.of(node, label.scale, mask)

    def support(self, label: Label) -> np.ndarray | None:
        """The lanes in which constants alone do not rule the label out, or None for all."""
        masks = [self._zeros.nonzero(node) for node in (label.node, label.mask) if node]
        lanes = self._zeros.both(masks[0], masks[-1]).data if masks else None
        return None if lanes is None or lanes.all() else lanes

    def where_moving(self, label: Label, load: Node) -> Label | None:
        """An edge from `load`, cut down to the entries that have a derivative, if those are few."""
        if load.lanes < tuning.LEAST_THIN_EDGE:
            return label
        moving = self._zeros.moving(load)
        return self.restrict(label, moving) if moving.data.mean() <= tuning.THIN_SHARE else label

    def in_range(self, index: Node) -> Node | None:
        """Where an index is not dropped, or None if it never is."""
        if index.is_static and index.data.min() >= 0:
            return None
        return self.nodes.apply("ge", index, self.nodes.const(0, index.dtype))
