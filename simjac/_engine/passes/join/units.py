"""Measures a stored float32 value in units of its own size, where that is huge or tiny.

The second derivative of log(S) by a sum S of 10²² is below the range of float32, though the Hessian
that it leads to is not. A kernel can hold such a factor more widely, but a buffer cannot. The
derivatives by S / u, for a constant u of the size of S, stay in range. For ordinary values u is 1.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Sequence

from simjac._engine.ir.nodes import (
    FINAL,
    FREE,
    HARMLESS,
    LARGE,
    NARROW,
    UNIT,
    Buffer,
    Node,
    reachable,
    scaling_parameter,
)
from simjac._engine.ir.program import Program, Stage, Sum
from simjac._engine.passes.eliminate import partials
from simjac._engine.passes.eliminate.labels import Algebra, Label
from simjac._engine.passes.join.probe import Probe
from simjac._engine.passes.join.waves import differentiated_terms

_LARGEST_UNIT = 2.0**120  # whose reciprocal is not subnormal
_TINY, _SMALLEST_UNIT = 2.0**-40, 2.0**-100  # the first is also the unit of a flat zero
_SLIGHT = 16  # constant factors up to this change no scale
_MOST_SHARING = 8  # buffers with one unit, each of which costs a load
_DIVIDE_IN_THEIR_SLOPE = frozenset({"log", "log1p", "pow", "rsqrt", "sqrt"})
_SUMS = frozenset({"add", "sub"})
_KEEP_THE_SIZE = _SUMS | frozenset("abs carry div max min mul neg ruled select tangent".split())


def _is_narrow(value: Node | Buffer) -> bool:
    return value.active and value.dtype == NARROW


def _divisor(node: Node) -> Node | None:
    if node.op == "div":
        return node.args[1]
    is_reciprocal = node.op == "integer_pow" and node.data < 0
    return node.args[0] if is_reciprocal or node.op in _DIVIDE_IN_THEIR_SLOPE else None


def _may_scale(node: Node) -> bool:
    """A few constants in a row may do so too. Where two factors move, either may be extreme."""
    if node.op not in ("mul", "div"):
        return False
    constants = [abs(float(arg.data)) for arg in node.args if arg.op == "const"]
    return not any(1 / _SLIGHT <= size <= _SLIGHT for size in constants)


def _is_linear(node: Node) -> bool:
    if node.op in ("mul", "div"):
        return not (node.args[1].active and (node.op == "div" or node.args[0].active))
    return node.op in _SUMS or node.op in ("carry", "convert", "load", "neg", "ruled", "select")


def _in_proportion(node: Node) -> Sequence[Node]:
    """What is squared needs no unit: its square is in range, and so is the inverse of that."""
    is_square = node.op == "mul" and node.args[0] is node.args[1]
    return [arg for arg in node.args if arg.active and node.op in _KEEP_THE_SIZE and not is_square]


def _place(load: Node) -> tuple[Node, int, int]:
    buffer, offset = load.data
    return load.args[0], offset, buffer.size


def _differentials(roots: Sequence[Node]) -> Iterator[tuple[Buffer, Buffer]]:
    """Those that the roots are in proportion to, as of a maximum, each with its stored value."""
    for carry in (node for node in reachable(roots, _in_proportion) if node.op == "carry"):
        value = carry
        while value.op in ("carry", "ruled"):
            value = value.args[0]
        for node in reachable(carry.args[1:], _in_proportion) if value.op == "load" else ():
            if node.op == "load" and node.linear and _place(node) == _place(value):
                yield node.data[0], value.data[0]


def _added_together(roots: Sequence[Node]) -> Iterator[list[Buffer]]:
    """The buffers that the roots are in proportion to, in lists that are summed entry by entry."""
    others = (node for node in reachable(roots, _in_proportion) if node.op not in _SUMS)
    for total in {*roots, *(arg for node in others for arg in _in_proportion(node))}:
        by_place = defaultdict(list)
        for node in reachable([total], lambda n: n.args if n.op in _SUMS else ()):
            if node.op == "load" and node.active:
                by_place[_place(node)].append(node.data[0])
        yield from by_place.values()


class Units:
    """Of the stored divisors in some waves, and of the stored values that those are made of.

    A value that a parameter reduces may be as large. It counts if a nonlinear step follows. In a
    matrix any factor counts as a parameter, since the edges on both sides of that step hold it;
    and a second factor counts as such a step, as in the gradient of a quadratic.
    Buffers that are only ever added together share their units, so that their adjoints stay equal.
    """

    def __init__(
        self,
        program: Program,
        algebra: Algebra,
        waves: Iterable[Sequence[Stage]],
        differentiation: int,
        is_matrix: bool = False,
    ) -> None:
        reduces = _may_scale if is_matrix else lambda node: scaling_parameter(node, 1 / LARGE)
        is_own = lambda node: node.data is not FREE or is_matrix and program.holds_derivative
        self._algebra, self._sharers = algebra, dict[Buffer, list[Buffer]]()
        self._changes = dict[Buffer, Buffer]()
        before_nonlinear = set[Buffer]()
        for wave in waves if any(map(_is_narrow, program.producer)) else ():
            sums = [stage for stage in wave if isinstance(stage, Sum)]
            terms = [(own.output, term.value) for own in sums for term in differentiated_terms(own)]
            nodes = partials.under((value for _, value in terms), differentiation)
            tops = [node for node in nodes if not _is_linear(node)]
            tops += [value for buffer, value in terms if buffer in before_nonlinear]
            if is_matrix:
                tops += [arg for node in filter(reduces, nodes) for arg in node.args if arg.active]
            curved = partials.under(tops, differentiation)
            before_nonlinear.update(node.data[0] for node in curved if node.op == "load")
            roots = [node for node in curved if is_own(node) and reduces(node)]
            roots += [*filter(None, map(_divisor, nodes)), *(y for b, y in terms if b in self)]
            roots = list(filter(_is_narrow, roots))
            for buffers in _added_together(roots):
                self._add([b for b in buffers if b in program.producer and not b.linear])
            self._sharers |= {own: [value] for own, value in _differentials(roots)}

    def _add(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            now = buffers if len(buffers) <= _MOST_SHARING else [buffer]
            self._sharers[buffer] = [b for b in self._sharers.get(buffer, now) if b in now]

    def __contains__(self, buffer: Buffer) -> bool:
        return buffer in self._sharers

    def __iter__(self) -> Iterator[Buffer]:
        return iter(self._sharers)

    def probe(
        self, program: Program, inputs: Collection[Buffer], values: Container[Buffer]
    ) -> None:
        """Counts the slopes of `values` too, which tell a tiny scale from a chance zero."""
        own = (b for buffer, sharers in self._sharers.items() for b in (buffer, *sharers))
        if wanted := [buffer for buffer in dict.fromkeys(own) if buffer in values]:
            probe = Probe(program, self._algebra, inputs, wanted)
            self._changes = {b: change for b in wanted if (change := probe.change(b))}

    def _size(self, buffers: Iterable[Buffer], index: Node, offset: int) -> Node:
        nodes, sizes = self._algebra.nodes, []
        for buffer in buffers:
            buffer.is_computed_once = True
            load = nodes.apply("stop", nodes.load(buffer, index, offset))
            sizes.append(nodes.apply("abs", nodes.convert(load, NARROW)))
        return functools.reduce(functools.partial(nodes.apply, "add"), sizes)

    def _unit(self, buffer: Buffer, index: Node, offset: int) -> Node:
        apply, sharers = self._algebra.nodes.apply, self._sharers[buffer]
        const = functools.partial(self._algebra.nodes.const, dtype=NARROW)
        size, usual = self._size(sharers, index, offset), const(1)
        if changes := dict.fromkeys(filter(None, map(self._changes.get, [buffer, *sharers]))):
            change = self._size(changes, index, offset)
            size = apply("add", size, apply("select", apply("is_finite", change), change, usual))
            is_tiny = apply("lt", size, const(_TINY), data=HARMLESS)
            # A flat zero may have a curvature, whose terms a further derivative must not lose.
            flat = self._algebra.nodes.raw("ruled", (const(_TINY), usual), NARROW, FINAL)
            is_flat = apply("eq", size, const(0), data=HARMLESS)
            tiny = apply("select", is_flat, flat, apply("max", size, const(_SMALLEST_UNIT)))
            usual = apply("select", is_tiny, tiny, usual)
        is_large = apply("gt", size, const(LARGE), data=HARMLESS)
        return apply("select", is_large, apply("min", size, const(_LARGEST_UNIT)), usual, data=UNIT)

    def _product(self, label: Label, factor: Node) -> Label:
        converted = self._algebra.nodes.convert(factor, self._algebra.dtype)
        return self._algebra.multiply(label, Label(1.0, converted)) or label

    def times(self, label: Label, buffer: Buffer, index: Node, offset: int) -> Label:
        """The label, times the unit of that entry of the buffer."""
        return self._product(label, self._unit(buffer, index, offset))

    def over(self, label: Label, buffer: Buffer, index: Node, offset: int) -> Label:
        nodes, unit = self._algebra.nodes, self._unit(buffer, index, offset)
        return self._product(label, nodes.apply("div", nodes.const(1, NARROW), unit, data=HARMLESS))
