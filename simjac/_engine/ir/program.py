"""A program: buffers, and the stages that produce them."""

import copy
import functools
import graphlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from simjac._engine.ir.builder import Builder
from simjac._engine.ir.nodes import Buffer, Node, reachable


class Term(NamedTuple):
    """Adds `value` at `index + offset` in each lane. An index is in range, or negative for none."""

    index: Node  # type: ignore[assignment]
    offset: int
    value: Node
    lanes: int
    # In a gradient, (sweep, leaf): which reverse sweep made the term, as the adjoint of which load.
    origin: tuple[int, Node] | None = None


@dataclass(eq=False)
class Sum:
    """A buffer that is `fill` plus its terms. It becomes part of a kernel."""

    output: Buffer
    terms: list[Term]
    fill: float
    # Gets a kernel to itself, so that XLA can drop it where the caller does not use it.
    apart: bool = False
    # An earlier sum to complete; see `Kernel.bases`. The engine never differentiates through it.
    base: Buffer | None = None

    @property
    def inputs(self) -> list[Buffer]:
        nodes = reachable(node for term in self.terms for node in (term.index, term.value))
        return [node.data[0] for node in nodes if node.op == "load"] + [*filter(None, [self.base])]


class Layout(NamedTuple):
    """The shape of a flat buffer, and the axes along which a call acts independently."""

    shape: tuple[int, ...]
    batch_axes: tuple[int, ...]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.batch_axes)

    def by_batch(self) -> np.ndarray:
        """Flat positions, one row for each batch element."""
        flat = np.arange(math.prod(self.shape), dtype=np.int32).reshape(self.shape)
        moved = np.moveaxis(flat, self.batch_axes, range(len(self.batch_axes)))
        return moved.reshape(math.prod(self.batch_shape), -1)

    def elements(self) -> np.ndarray:
        """The batch element of each flat position."""
        rows = self.by_batch()
        found = np.empty(rows.size, np.int32)
        found[rows] = np.arange(len(rows))[:, None]
        return found


class Equation(NamedTuple):
    """What a call runs. Each operand is a constant or one input.

    Attributes:
        ends: for each input of the call, then each output, its number among the equation's
            operands and results.
        is_pulled: whether the call runs JAX's reverse mode of it instead: the pullback, or the
            forward pass with each rule's own code.
        has_masks: whether the cotangents of a pullback keep theirs.
    """

    eqn: Any
    constants: list[Any]
    moving: list[int]
    ends: tuple[list[int], list[int]]
    is_pulled: bool = False
    has_masks: bool = False

    @property
    def is_layer(self) -> bool:
        """Whether it is a product with a matrix that does not move."""
        return self.eqn.primitive.name == "dot_general" and len(self.moving) == 1


@dataclass(eq=False)
class Call:
    """JAX code from flat arrays to flat arrays: what cannot be scalarised, or is best left whole.

    Attributes:
        layouts: finds the `Layout` of each input, then each output. Only Jacobians ask.
        origin: the primitive and the user's source line, for messages.
        needs_cotangents: its transpose must see the true cotangents; see `registry.Rule`.
        fusable: the code is elementwise over a batch, and can itself be compiled to kernels.
        has_rules: the code holds a `custom_jvp` or a `custom_vjp`.
        decides: the code may compare its inputs, or make indices of them; see `emit.strict`.
        factors: for a product of its two inputs, the layouts of each and of the output, along the
            axes that the two share.
        forward: set for the pullback of another call, whose residuals it can then reuse.
        equation: set where a sweep can look inside it; see `sweep.reach`.
        work: roughly the nanoseconds that one run takes, with all the steps of a loop.
        native: the same as `fun`, with native kernels.
        scratch: the bytes that it holds while it runs.
        is_linear: in the inputs that move, so its pullback does not read them.
        ignored: inputs whose values make no difference.
        is_one_operation: it holds no code of its own, as a loop does.
        is_collective: it exchanges floats with other members of a mapped axis.
        has_fine_masks: its derivatives keep a mask for each entry, and not for each batch element.
        selects: its own code may mask something.
        hasty: the same without fine masks, which is right wherever the plan's results are finite.
        backward: of a pullback, what it makes of JAX's and the cotangents.
        point: of a call that gives tangents, the inputs that any values beside them read.
    """

    fun: Callable[..., Sequence[Any]]
    inputs: list[Buffer]
    outputs: list[Buffer]
    flops: int = 0
    layouts: Callable[[], list[Layout]] | None = None
    origin: str = ""
    needs_cotangents: bool = False
    fusable: bool = False
    has_effects: bool = False
    has_rules: bool = False
    decides: bool = False
    factors: Sequence[tuple[Layout, Layout]] = ()
    forward: "Linearisation | None" = None
    equation: Equation | None = None
    work: float = 0.0
    native: Callable[..., Sequence[Any]] | None = None
    scratch: int = 0
    is_linear: bool = False
    ignored: Sequence[int] = ()
    is_one_operation: bool = False
    is_collective: bool = False
    has_fine_masks: bool = False
    selects: bool = False
    hasty: "Call | None" = None
    backward: Callable[[Any, Sequence[Any]], Sequence[Any]] | None = None
    point: Sequence[Buffer] | None = None

    @functools.cached_property
    def directions(self) -> dict[Any, tuple[bool, bool]]:
        """What `join.calls.directions` has found, since that takes two traces."""
        return {}

    def differentiated_inputs(self) -> list[int]:
        """A call on differentials is linear in them, and its other inputs are coefficients."""
        linear = [i for i, buffer in enumerate(self.inputs) if buffer.linear]
        candidates = linear or range(len(self.inputs))
        return [i for i in candidates if self.inputs[i].active and i not in self.ignored]


class Linearisation(NamedTuple):
    """A call, as a function from the inputs numbered `moving` to the outputs numbered `kept`."""

    call: Call
    moving: list[int]
    kept: list[int]

    @property
    def hasty(self) -> "Linearisation":
        return self._replace(call=self.call.hasty or replace(self.call, has_fine_masks=False))


Stage = Sum | Call


@dataclass(eq=False)
class Program:
    """Each pass adds stages to a fork of it; only what the results need is ever run."""

    memory_limit: float
    max_degree: int = 0
    selects: Callable[[], bool] = lambda: True  # whether the function may mask anything
    nodes: Builder = field(default_factory=Builder)
    stages: list[Stage] = field(default_factory=list)
    producer: dict[Buffer, Stage] = field(default_factory=dict)
    # Whether every rule that was inlined is the true derivative of its function.
    exact: bool = True
    has_copies: bool = False  # whether a long expression is computed again by each of many readers
    has_scans: bool = False  # in its calls
    holds_derivative: bool = False  # whether the function's own values include another plan's
    may_underflow: bool = False  # in a call; see `jaxpr.extremes`
    collective: str = ""  # where differentiated values cross an outer mapped axis, if they do
    # What a further differentiation sees of a call with rules; see `join.calls.restate`.
    restated: dict[Call, Call] = field(default_factory=dict)
    # See `join.buckets`: for each buffer of keys its degree, and for each of partners its capacity.
    degrees: dict[Buffer, Buffer] = field(default_factory=dict)
    capacities: dict[Buffer, int] = field(default_factory=dict)
    # Insertion-ordered sets, for `explain`.
    rules: dict[str, None] = field(default_factory=dict)
    fallbacks: dict[tuple[str, str], None] = field(default_factory=dict)
    sweeps: list[tuple[int, bool]] = field(default_factory=list)  # their colours, and if in reverse
    # The equation that is being read, inside those that call it; and the one that made each buffer.
    at: tuple[Any, ...] = ()
    origins: dict[Buffer, tuple[Any, ...]] = field(default_factory=dict)
    _sums: dict[Any, Buffer] = field(default_factory=dict)

    def forked(self) -> "Program":
        """A program to add to, which leaves this one as it is."""
        fork = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, list | dict):
                setattr(fork, name, value.copy())
        return fork

    def add_sum(
        self,
        size: int,
        dtype: Any,
        terms: Iterable[Term],
        fill: float = 0.0,
        apart: bool = False,
        base: Buffer | None = None,
    ) -> Buffer:
        """Equal sums share a buffer. It is a constant if the terms are, unless mostly fill."""
        terms = list(terms)
        known = all(term.index.is_static and term.value.is_static for term in terms)
        if known and not base and size <= 4 * sum(term.lanes for term in terms):
            return constant_buffer(_add_up(np.full(size + 1, fill).astype(dtype), terms))
        key = (size, np.dtype(dtype), np.signbit(fill), apart, base, *(term[:4] for term in terms))
        if key in self._sums:
            return self._sums[key]
        output = self._sums[key] = Buffer(
            size,
            np.dtype(dtype),
            active=any(term.value.active for term in terms),
            linear=any(term.value.linear for term in terms),
        )
        stage = self.producer[output] = Sum(output, terms, fill, apart, base)
        self.stages.append(stage)
        self.origins[output] = self.at
        return output

    def add_call(self, call: Call) -> list[Buffer]:
        self.stages.append(call)
        self.producer.update(dict.fromkeys(call.outputs, call))
        self.origins.update(dict.fromkeys(call.outputs, self.at))
        return call.outputs

    def reorder(self) -> None:
        """After later calls have taken over the outputs of earlier ones, which then go."""
        kept = [s for s in self.stages if isinstance(s, Sum) or self._is_current(s)]
        if len(kept) < len(self.stages):
            needs = {s: filter(None, map(self.producer.get, s.inputs)) for s in kept}
            self.stages = list(graphlib.TopologicalSorter(needs).static_order())

    def _is_current(self, call: Call) -> bool:
        return all(self.producer[buffer] is call for buffer in call.outputs)

    def compute(
        self,
        fun: Callable[..., Any],
        inputs: Sequence[Buffer],
        size: int,
        dtype: Any,
        flops: int = 0,
    ) -> Buffer:
        """A call with one result, which the engine will not differentiate."""
        flat = lambda *args: [fun(*args).astype(dtype).reshape(-1)]
        return self.add_call(Call(flat, list(inputs), [Buffer(size, np.dtype(dtype))], flops))[0]

    def whole(self, buffer: Buffer) -> Node:
        """The node whose lanes are the entries of `buffer`."""
        return self.nodes.load(buffer, self.nodes.iota(buffer.size))


def _add_up(total: np.ndarray, terms: Sequence[Term]) -> np.ndarray:
    """The last entry of `total` takes what is dropped."""
    for index, offset, value, lanes, _ in terms:
        at = np.broadcast_to(np.where(index.data < 0, -1, index.data + offset), lanes)
        with np.errstate(all="ignore"):
            np.add.at(total, at, value.data)
    return total[:-1]


def constant_buffer(values: np.ndarray) -> Buffer:
    return Buffer(values.size, values.dtype, values.reshape(-1))
