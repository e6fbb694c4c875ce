"""Divides a kernel into tasks for XLA's threads.

No position is added to by two tasks that may run together, and the division does not depend on the
number of threads, so results repeat bit for bit. Each output is kept safe in one of three ways:

- Nothing adds into it, so tasks share it freely.
- Each task adds into a private copy of its own `windows`, and the copies are summed in order.
- It is too large to copy, and tasks that run together write to different `slabs` of it.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simjac._engine.backends.cpu import costs, runtime
from simjac._engine.backends.cpu.coverage import mark_exclusive
from simjac._engine.backends.cpu.runs import Layout
from simjac._engine.backends.cpu.slabs import Blocks, Fill, Slabs, Task
from simjac._engine.backends.cpu.windows import Windows, cuts
from simjac._engine.backends.llvm.memory import Words
from simjac._engine.ir.kernel import Kernel
from simjac._engine.ir.nodes import Buffer

# Costs are rough numbers of cycles. A task must be worth waking a thread for.
_TASK_COST = 100_000
_COPY_COST = 2
_MOST_TASKS = 128  # two for each of 64 cores
_ENOUGH_TASKS = 32
_MOST_COPIES = 7  # in all, counted as whole ones
_MOST_COPIED_ENTRIES = 2**25
_MOST_ROUNDINGS = 100
# XLA lays copies end to end. These spare entries keep those of a round size in other cache sets.
_STAGGER = 16


class Step(NamedTuple):
    """A call of function number `function` on a range; `arguments` is an offset in the program."""

    function: int
    begin: int
    end: int
    arguments: int


class Schedule(NamedTuple):
    """`program` is what the runtime interprets. `scratch` are extra results, for private copies."""

    program: np.ndarray
    scratch: list[Buffer]


def schedule(kernel: Kernel, layouts: Sequence[Layout]) -> Schedule:
    block_costs = list(map(_block_cost, layouts))
    work = sum(layout.blocks * cost for layout, cost in zip(layouts, block_costs))
    most = _power_of_two(min(work / _TASK_COST, _MOST_TASKS))
    planner = _Planner(kernel, layouts, most)
    if most == 1:
        return planner.by_lanes(1)

    copy_cost = _COPY_COST * sum(buffer.size for buffer in planner.shared)
    nearly_free = planner.parts_within(work / 100)
    most = min(most, _ENOUGH_TASKS)
    if nearly_free >= most:
        return planner.by_lanes(nearly_free)
    if copy_cost <= work / 10:
        cheap = planner.parts_within(min(work / 10, _MOST_COPIES * copy_cost))
        return planner.by_lanes(min(most, cheap))

    can_halve = copy_cost <= work / 2
    large = [buffer for buffer in planner.shared if _COPY_COST * buffer.size * most > work / 100]
    runs = [run for layout in layouts for run in layout.runs if run.buffer in large]
    if large and all(run.table is not None for run in runs):
        slabs = Slabs(layouts, block_costs, large, 2 * most)
        if slabs.time <= ((work + copy_cost) / 2 if can_halve else 0.8 * work):
            if _keeps_digits(phases := slabs.phases(), layouts):
                return planner.by_slabs(phases, large)
    return planner.by_lanes(min(2, planner.parts_within(copy_cost)) if can_halve else 1)


def _keeps_digits(phases: list[list[Task]], layouts: Sequence[Layout]) -> bool:
    """A float32 sum is held in float64 during a step, and rounded at the end of each."""
    summed = [buffer.dtype for layout in layouts for buffer in layout.sums]
    longest = max(sum(isinstance(s, Blocks) for s in task) for phase in phases for task in phase)
    return np.float32 not in summed or longest <= _MOST_ROUNDINGS


def _power_of_two(limit: float) -> int:
    return 1 << max(int(limit), 1).bit_length() - 1


def _block_cost(layout: Layout) -> float:
    stores = sum(run.width * (layout.width if run.step is None else 3) for run in layout.runs)
    return costs.work(layout.loop) + costs.loads(layout.loop, layout.width) + stores


class _Copies(NamedTuple):
    """Of one output, end to end in the result `slot`: the (begin, end) that each one holds."""

    slot: int
    spans: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        """Of each copy, and then the end of the last."""
        return np.append(0, np.diff(self.spans).cumsum())

    def origin(self, number: int) -> int:
        """Where entry 0 of the output would be in a copy."""
        return int(self.starts[number] - self.spans[number, 0])


class _Planner:
    def __init__(self, kernel: Kernel, layouts: Sequence[Layout], most: int) -> None:
        self.layouts, self.most = layouts, most
        self.outputs = kernel.outputs
        self.slots = {buffer: slot for slot, buffer in enumerate(kernel.outputs)}
        self.fills, self.bases = dict(zip(kernel.outputs, kernel.fills)), kernel.bases
        # By columns, so that each can be searched without a copy.
        self.gaps = {b: np.asfortranarray(mark_exclusive(b, layouts)) for b in kernel.outputs}
        added = {run.buffer for layout in layouts for run in layout.runs if not run.exclusive}
        added.update(buffer for layout in layouts for buffer in layout.sums)
        self.shared = [buffer for buffer in kernel.outputs if buffer in added]
        self.windows = {b: Windows(b, layouts, most) for b in self.shared if most > 1}
        self.words = Words()
        self.header = np.zeros(runtime.HEADER_WORDS, np.int32)
        self.words.add(self.header)

    def parts_within(self, cost: float) -> int:
        """The most whose copies cost no more than this."""
        parts, room = self.most, min(cost / _COPY_COST, _MOST_COPIED_ENTRIES)
        while sum(np.diff(own.spans(parts)).sum() for own in self.windows.values()) > room:
            parts //= 2
        return parts

    def by_lanes(self, parts: int) -> Schedule:
        ends = [cuts(layout.blocks, parts).tolist() for layout in self.layouts]
        # Neighbouring parts share a huge page, which two threads at once would each have cleared.
        apart = np.array([k // 2 + k % 2 * parts // 2 for k in range(parts)])
        tasks: list[Task] = [
            [Blocks(loop, *own[part : part + 2]) for loop, own in enumerate(ends)] for part in apart
        ]
        spans = {b: own.spans(parts)[apart[1:] - 1] for b, own in self.windows.items() if parts > 1}
        return self._of_phases([tasks], spans, ())

    def by_slabs(self, phases: list[list[Task]], slabbed: Sequence[Buffer]) -> Schedule:
        others = sum(map(len, phases)) - 1
        spans = {b: np.tile([0, b.size], (others, 1)) for b in self.shared if b not in slabbed}
        return self._of_phases(phases, spans, slabbed)

    def _of_phases(
        self, phases: list[list[Task]], spans: dict[Buffer, np.ndarray], slabbed: Sequence[Buffer]
    ) -> Schedule:
        """The first task adds into the outputs themselves, and the others into copies of spans."""
        parts = sum(map(len, phases))
        copies = {b: _Copies(k, spans[b]) for k, b in enumerate(spans, len(self.outputs))}
        plain = [buffer for buffer in self.outputs if buffer not in (*copies, *slabbed)]
        before = [
            [step for b in plain for step in self._fill_gaps(b, [cuts(b.size, parts)[part:][:2]])]
            for part in range(parts)
        ]
        numbers = itertools.count()
        during = [
            [list(self._steps(task, next(numbers), copies)) for task in phase] for phase in phases
        ]
        scratch = [Buffer(int(own.starts[-1]) + _STAGGER, b.dtype) for b, own in copies.items()]
        return Schedule(self._program([before, *during, self._merges(copies, parts)]), scratch)

    def _steps(self, task: Task, part: int, copies: dict[Buffer, _Copies]) -> Iterator[Step]:
        views = {buffer: (slot, 0) for buffer, slot in self.slots.items()}
        for buffer, own in copies.items():
            if part:
                views[buffer] = own.slot, own.origin(part - 1)
            # A copy is filled whole, since even its exclusive runs may fall to another part.
            span = own.starts[part - 1 : part + 1] if part else [0, buffer.size]
            yield from self._fill(buffer, views[buffer][0], np.array([span]))
        arguments = self._add(list(views.values()))
        for item in task:
            if isinstance(item, Fill):
                yield from self._fill_gaps(item.buffer, item.spans)
            elif item.begin < item.end:
                lanes, width = self.layouts[item.loop].loop.lanes, self.layouts[item.loop].width
                end = min(item.end * width, lanes)
                yield Step(runtime.FIRST_LOOP + item.loop, item.begin * width, end, arguments)

    def _merges(self, copies: dict[Buffer, _Copies], parts: int) -> list[list[Step]]:
        adders = min(parts, 1 + int(sum(own.starts[-1] for own in copies.values())) // _TASK_COST)
        tasks: list[list[Step]] = [[] for _ in range(adders)]
        for buffer, own in copies.items():
            merge, ends = runtime.number_of("merge", buffer.dtype), cuts(buffer.size, adders)
            for number, span in enumerate(own.spans):
                arguments = self._add([self.slots[buffer], own.slot, own.origin(number)])
                shares = itertools.pairwise(ends.clip(*span).tolist())
                for steps, (begin, end) in zip(tasks, shares):
                    steps += [Step(merge, begin, end, arguments)] if begin < end else []
        return tasks

    def _add(self, numbers: object) -> int:
        return self.words.add(np.asarray(numbers, np.int32))

    def _fill_gaps(self, buffer: Buffer, within: Iterable[np.ndarray]) -> Iterator[Step]:
        """Fills what no exclusive run writes, inside some (begin, end) spans."""
        gaps, found = self.gaps[buffer], []
        for begin, end in within:
            first, stop = gaps[:, 1].searchsorted(begin, "right"), gaps[:, 0].searchsorted(end)
            found.append(gaps[first:stop].clip(begin, end))
        return self._fill(buffer, self.slots[buffer], np.concatenate(found))

    def _fill(self, buffer: Buffer, slot: int, spans: np.ndarray) -> Iterator[Step]:
        has_base = buffer in self.bases and slot == self.slots[buffer]
        if len(spans) and not has_base:
            arguments = np.append([slot, np.signbit(self.fills[buffer])], spans)
            yield Step(runtime.number_of("fill", buffer.dtype), 0, len(spans), self._add(arguments))

    def _program(self, phases: list[list[list[Step]]]) -> np.ndarray:
        """Each phase is a list of tasks, which start once the phase before it has finished."""
        sizes = enumerate(buffer.size * buffer.dtype.itemsize for buffer in self.outputs)
        large = [(slot, size >> 20) for slot, size in sizes if runtime.wants_advice(size)]
        phases = [[[Step(runtime.ADVISE, slot, size, 0) for slot, size in large]], *phases]
        tasks: list[tuple[int, int, int]] = []
        for phase in phases:
            earlier = len(tasks)
            tasks += [(earlier, self._add(steps), len(steps)) for steps in phase if steps]
        widest = max(sum(map(bool, phase)) for phase in phases)
        self.header[:] = len(tasks), self._add(tasks), widest
        return self.words.pack()
