"""Divides a kernel into tasks for XLA's threads.

No position is added to by two tasks that may run together, and the division does not depend on the
number of threads, so results repeat bit for bit. Each output is kept safe in one of three ways:

- Nothing adds into it, so tasks share it freely.
- Each task adds into a private copy, and the copies are summed in order.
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
from simjac._engine.backends.llvm.memory import Words
from simjac._engine.ir.kernel import Kernel
from simjac._engine.ir.nodes import Buffer

# Costs are rough numbers of cycles. A task must be worth waking a thread for.
_TASK_COST = 100_000
_COPY_COST = 2
_MOST_TASKS = 128  # two for each of 64 cores
_ENOUGH_TASKS = 32
_MOST_COPIES = 8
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
    planner = _Planner(kernel, layouts)
    block_costs = list(map(_block_cost, layouts))
    work = sum(layout.blocks * cost for layout, cost in zip(layouts, block_costs))
    most = _power_of_two(min(work / _TASK_COST, _MOST_TASKS))
    if most == 1:
        return planner.by_lanes(1)

    copy_cost = _COPY_COST * sum(buffer.size for buffer in planner.shared)
    nearly_free = _power_of_two(min(most, work / 100 / max(copy_cost, 1)))
    most = min(most, _ENOUGH_TASKS)
    if nearly_free >= most:
        return planner.by_lanes(nearly_free)
    if copy_cost <= work / 10:
        return planner.by_lanes(_power_of_two(min(most, _MOST_COPIES, 1 + work / 10 / copy_cost)))

    can_halve = copy_cost <= work / 2
    large = [buffer for buffer in planner.shared if _COPY_COST * buffer.size * most > work / 100]
    runs = [run for layout in layouts for run in layout.runs if run.buffer in large]
    if large and all(run.table is not None for run in runs):
        slabs = Slabs(layouts, block_costs, large, 2 * most)
        if slabs.time <= ((work + copy_cost) / 2 if can_halve else 0.8 * work):
            if _keeps_digits(phases := slabs.phases(), layouts):
                return planner.of_phases(phases, large)
    return planner.by_lanes(2 if can_halve else 1)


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


def _cuts(size: int, parts: int) -> np.ndarray:
    return np.arange(parts + 1) * size // parts


class _Planner:
    def __init__(self, kernel: Kernel, layouts: Sequence[Layout]) -> None:
        self.layouts = layouts
        self.outputs = kernel.outputs
        self.slots = {buffer: slot for slot, buffer in enumerate(kernel.outputs)}
        self.fills, self.bases = dict(zip(kernel.outputs, kernel.fills)), kernel.bases
        # By columns, so that each can be searched without a copy.
        self.gaps = {b: np.asfortranarray(mark_exclusive(b, layouts)) for b in kernel.outputs}
        added = {run.buffer for layout in layouts for run in layout.runs if not run.exclusive}
        added.update(buffer for layout in layouts for buffer in layout.sums)
        self.shared = [buffer for buffer in kernel.outputs if buffer in added]
        self.words = Words()
        self.header = np.zeros(runtime.HEADER_WORDS, np.int32)
        self.words.add(self.header)

    def by_lanes(self, parts: int) -> Schedule:
        entries = sum(buffer.size for buffer in self.shared)
        parts = min(parts, _power_of_two(1 + _MOST_COPIED_ENTRIES / max(entries, 1)))
        cuts = [_cuts(layout.blocks, parts).tolist() for layout in self.layouts]
        # Neighbouring parts share a huge page, which two threads at once would each have cleared.
        apart = [k // 2 + k % 2 * parts // 2 for k in range(parts)]
        tasks: list[Task] = [
            [Blocks(loop, *own[part : part + 2]) for loop, own in enumerate(cuts)] for part in apart
        ]
        return self.of_phases([tasks], ())

    def of_phases(self, phases: list[list[Task]], slabbed: Sequence[Buffer]) -> Schedule:
        """The first task adds into the outputs themselves, and the others into copies."""
        parts = sum(map(len, phases))
        copied = [buffer for buffer in self.shared if buffer not in slabbed and parts > 1]
        scratch = {buffer: len(self.outputs) + k for k, buffer in enumerate(copied)}
        plain = [buffer for buffer in self.outputs if buffer not in (*scratch, *slabbed)]
        before = [
            [step for b in plain for step in self._fill_gaps(b, [_cuts(b.size, parts)[part:][:2]])]
            for part in range(parts)
        ]
        numbers = itertools.count()
        during = [
            [list(self._steps(task, next(numbers), scratch)) for task in phase] for phase in phases
        ]
        copies = [Buffer((parts - 1) * b.size + _STAGGER, b.dtype) for b in copied]
        program = self._program([before, *during, self._merges(scratch, parts)])
        return Schedule(program, copies)

    def _steps(self, task: Task, part: int, scratch: dict[Buffer, int]) -> Iterator[Step]:
        views = {buffer: (slot, 0) for buffer, slot in self.slots.items()}
        for buffer, copy in scratch.items():
            if part:
                views[buffer] = copy, (part - 1) * buffer.size
            slot, base = views[buffer]
            # A copy is filled whole, since even its exclusive runs may fall to another part.
            yield from self._fill(buffer, slot, np.array([[base, base + buffer.size]]))
        arguments = self._add(list(views.values()))
        for item in task:
            if isinstance(item, Fill):
                yield from self._fill_gaps(item.buffer, item.spans)
            elif item.begin < item.end:
                lanes, width = self.layouts[item.loop].loop.lanes, self.layouts[item.loop].width
                end = min(item.end * width, lanes)
                yield Step(runtime.FIRST_LOOP + item.loop, item.begin * width, end, arguments)

    def _merges(self, scratch: dict[Buffer, int], parts: int) -> list[list[Step]]:
        adders = min(parts, 1 + parts * sum(buffer.size for buffer in scratch) // _TASK_COST)
        return [
            [
                Step(
                    runtime.number_of("merge", buffer.dtype),
                    buffer.size * part // adders,
                    buffer.size * (part + 1) // adders,
                    self._add([self.slots[buffer], slot, buffer.size, parts - 1]),
                )
                for buffer, slot in scratch.items()
            ]
            for part in range(adders)
        ]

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
