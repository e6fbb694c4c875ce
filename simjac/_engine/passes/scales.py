"""Moves the constant factors that elimination leaves in a loop to where they cost least.

Six entries 48 · (x · w) take one multiplication by 48 if it is applied to w. Only `FREE` nodes are
touched, so the user's own arithmetic stays as it was written. No sum changes its order.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Loop
from simjac._engine.ir.nodes import FREE, Node

_MOST_SCALE = 2.0**16  # a larger constant stays where it is, so that products stay in range
_SHORT_BITS = 12


@dataclass(eq=False, slots=True)
class _Term:
    """`scale` times at most two factors."""

    scale: float
    factors: tuple["_Sum", ...]
    cost: float = 0.0  # its share of the multiplication by its scale
    is_alone: bool = False


@dataclass(eq=False, slots=True)
class _Sum:
    """Of one term or two. With none it is `node` as it stands."""

    node: Node
    terms: list[_Term]


_Scaled = tuple[float, _Sum | None]  # None stands for 1


def _is_moderate(scale: float) -> bool:
    return 1 / _MOST_SCALE <= abs(scale) <= _MOST_SCALE


def _divides(part: float, whole: float) -> bool:
    """With a short quotient, so that whole numbers stay whole."""
    quotient = whole / part
    return _is_moderate(quotient) and (math.frexp(quotient)[0] * 2**_SHORT_BITS).is_integer()


class _Graph:
    """Each node as a multiple of a sum. No two sums differ only in scale."""

    def __init__(self, nodes: Sequence[Node], strict: Container[Node]) -> None:
        self.sums: list[_Sum] = []  # operands first
        self.values: dict[Node, _Scaled] = {}
        self.fixed: dict[Node, _Sum] = {}
        self._known: dict[object, _Sum] = {}
        for node in nodes:
            value = self._read(node) if node.data is FREE and node not in strict else None
            if value is None or not _is_moderate(value[0]):
                self.sums.append(own := _Sum(node, []))
                is_number = node.op == "const" and _is_moderate(float(node.data))
                self.fixed[node], value = own, (float(node.data), None) if is_number else (1, own)
            self.values[node] = value

    def _shared(self, node: Node, *terms: tuple[float, tuple[_Sum, ...]]) -> _Sum:
        if terms not in self._known:
            self.sums.append(_Sum(node, [_Term(*term) for term in terms]))
            self._known[terms] = self.sums[-1]
        return self._known[terms]

    def _read(self, node: Node) -> _Scaled:
        if node.op == "neg":
            scale, x = self.values[node.args[0]]
            return -scale, x
        (a, x), (b, y) = map(self.values.__getitem__, node.args)
        b = -b if node.op == "sub" else b
        if x is None or y and y.node.serial < x.node.serial:
            a, x, b, y = b, y, a, x
        if node.op == "mul":
            return a * b, self._shared(node, (1, (x, y))) if x and y else x
        if x is y or x is None:
            return a + b, x
        least, most = sorted((abs(a), abs(b)))
        common = math.copysign(least if _divides(least, most) else 1, a)
        return common, self._shared(node, (a / common, (x,)), (b / common, (y,) if y else ()))

    def needed(self, ends: Iterable[_Sum]) -> list[_Sum]:
        """Users first. A product that only one sum reads becomes a term of it, to be fused."""
        uses = Counter([*self.fixed.values(), *ends])
        for own in reversed(self.sums):
            if own in uses:
                uses.update(factor for term in own.terms for factor in term.factors)
        for term in (term for own in self.sums if own in uses for term in own.terms):
            if len(term.factors) == 1 and uses[inner := term.factors[0]] == 1:
                if len(inner.terms) == 1:
                    term.factors = inner.terms[0].factors
                    del uses[inner]
        return [own for own in reversed(self.sums) if own in uses]


def _absorb(own: _Sum, uses: list[_Term], scale: float) -> None:
    for term in own.terms:
        term.scale *= scale
    for term in uses:
        term.scale /= scale ** term.factors.count(own)


def _take_scales(own: _Sum, uses: list[_Term]) -> None:
    """Moves into `own`, or into copies of it, the scales that its users would each pay for."""
    if own.terms and sum(math.copysign(1, term.scale) for term in uses if term.is_alone) < 0:
        _absorb(own, uses, -1)
    gains: dict[float, float] = defaultdict(float)
    for term in uses:
        gains[abs(term.scale)] += term.cost * (abs(term.scale) != 1)
    best = max(gains, key=gains.__getitem__)
    if not gains[best]:
        return

    def is_content(term: _Term) -> bool:
        if not term.cost:
            return _divides(best, term.scale)
        return abs(term.scale) == best and term.factors.count(own) == 1

    fits = own.terms and all(_is_moderate(best * term.scale) for term in own.terms)
    if fits and gains[best] >= 1 and all(map(is_content, uses)):
        return _absorb(own, uses, best)
    # A copy takes one multiplication, and none if it is the same in every lane.
    worth = [scale for scale, gain in gains.items() if gain > bool(own.node.lanes)]
    copies = {scale: _Sum(own.node, [_Term(scale, (own,))]) for scale in worth}
    for term in uses:
        if term.cost and (copy := copies.get(abs(term.scale))):
            at = term.factors.index(own)
            term.factors = (*term.factors[:at], copy, *term.factors[at + 1 :])
            term.scale = math.copysign(1, term.scale)


def _move_scales(ends: Iterable[_Term], sums: Sequence[_Sum]) -> None:
    uses: dict[_Sum, list[_Term]] = defaultdict(list)

    def price(terms: Sequence[_Term]) -> None:
        """Two products can share a scale, and a multiply-add has room for that of one factor."""
        alike = [abs(term.scale) for term in terms if len(term.factors) == 2]
        for term in terms:
            term.is_alone = len(terms) == 1
            term.cost = (
                1 / alike.count(abs(term.scale)) if len(term.factors) == 2 else term.is_alone
            )
            for factor in dict.fromkeys(term.factors):
                uses[factor].append(term)

    for term in ends:
        price([term])
    for own in sums:
        if own in uses:
            _take_scales(own, uses[own])
        price(own.terms)


def _written(nodes: Builder, made: dict[_Sum, Node], terms: Sequence[_Term], like: Node) -> Node:
    const = lambda scale: nodes.const(scale, like.dtype)
    apply = functools.partial(nodes.apply, data=FREE)
    totals: dict[float, Node] = {}
    for term in terms:
        factors = [made.get(f) or _written(nodes, made, f.terms, like) for f in term.factors]
        if len(factors) == 2:
            size, value = abs(term.scale), apply("mul", *factors)
        else:
            size, value = 1, apply("mul", const(abs(term.scale)), *factors or [const(1)])
        value = value if term.scale > 0 else apply("neg", value)
        totals[size] = apply("add", totals[size], value) if size in totals else value
    parts = [apply("mul", const(size), total) for size, total in totals.items()]
    return apply("add", *parts) if parts[1:] else parts[0]


def moved(nodes: Builder, loop: Loop, strict: Container[Node]) -> dict[Node, Node]:
    """The new form of each index and value of the stores, and of each node that is not free."""
    graph = _Graph(loop.nodes, strict)
    # Of two results that differ in sign, the one for the larger buffer needs no negation.
    results = [store.value for store in sorted(loop.stores, key=lambda s: -s.buffer.size)]
    ends: dict[_Sum | None, dict[float, tuple[_Term, float]]] = defaultdict(dict)
    readers: dict[_Sum | None, list[Node]] = defaultdict(list)
    for node in dict.fromkeys([*results, *(arg for user in graph.fixed for arg in user.args)]):
        if node not in graph.fixed:
            scale, own = graph.values[node]
            ends[own].setdefault(abs(scale), (_Term(scale, (own,) if own else ()), scale))
            readers[own].append(node)
    sums = graph.needed(own for own in ends if own)
    _move_scales((term for own in ends.values() for term, _ in own.values()), sums)

    new: dict[Node, Node] = {}
    made: dict[_Sum, Node] = {}
    for own in (None, *reversed(sums)):
        if own and own.terms:
            made[own] = _written(nodes, made, own.terms, own.node)
        elif own:
            old, args = own.node, tuple(new[arg] for arg in own.node.args)
            made[own] = new[old] = old if args == old.args else nodes.rebuild(old, args)
        # Results are made as soon as they can be, since a back end stores them in that order.
        for node in readers[own]:
            scale = graph.values[node][0]
            term, first = ends[own][abs(scale)]
            value = _written(nodes, made, [term], node)
            new[node] = value if scale == first else nodes.apply("neg", value, data=FREE)
    return new
