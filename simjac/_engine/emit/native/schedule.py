"""Divides a kernel into tasks for XLA's threads.

No position is added to by two tasks that may run together, and the order of its additions does
not depend on the number of threads, so results repeat bit for bit. There are two ways:

- By lanes. Outputs written once are shared. Each task adds into a private copy of the others, and
  the copies are summed in order.
- By owner. Each task owns a range of each output, and runs every block of lanes that touches it.
  Blocks that touch two ranges run twice. The additions are in the order of a single thread.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from simjac._engine.emit.native import runtime
from simjac._engine.emit.native.coverage import mark_exclusive
from simjac._engine.emit.native.runs import Layout
from simjac._engine.emit.native.tables import Words
from simjac._engine.graph.kernel import Kernel
from simjac._engine.graph.nodes import FLOAT_FUNCTIONS, Buffer

# Costs are rough numbers of cycles. A task must be worth waking a thread for.
_TASK_COST = 100_000
_FUNCTION_COST = 12
_COPY_COST = 2
_MOST_TASKS = 32
_MOST_COPIES = 8
_MOST_COPIED_ENTRIES = 2**25
# A result this large is often fresh memory, whose small pages cost more to fault in than to write.
_HUGE_MEBIBYTES = 4


class Step(NamedTuple):
    """A call of function number `function` on a range; `arguments` is an offset in the program."""

    function: int
    begin: int
    end: int
    arguments: int


@dataclass
class Schedule:
    """`program` is what the runtime interprets. `scratch` are extra results, for private copies."""

    program: np.ndarray
    scratch: list[Buffer] = field(default_factory=list)
    # Whether tasks write only a range of an output, so that every store must be checked.
    windowed: bool = False


def schedule(kernel: Kernel, layouts: Sequence[Layout]) -> Schedule:
    planner = _Planner(kernel, layouts)
    work = sum(layout.blocks * _block_cost(layout) for layout in layouts)
    most = _power_of_two(min(work / _TASK_COST, _MOST_TASKS))
    if most == 1:
        return planner.by_lanes(1)

    copy_cost = _COPY_COST * sum(buffer.size for buffer in planner.shared)
    if copy_cost * most <= work / 100:
        return planner.by_lanes(most)
    if copy_cost <= work / 10:
        return planner.by_lanes(_power_of_two(min(most, _MOST_COPIES, 1 + work / 10 / copy_cost)))

    if all(run.table is not None for layout in layouts for run in layout.runs):
        touched = [_ranges_touched(layout) for layout in layouts]
        if _work_by_owner(layouts, touched, 2) <= min(1.5 * work, work + copy_cost):
            # Only sums in registers would feel the number of owners.
            cores = 4 if any(layout.sums for layout in layouts) else usable_cores()
            counts = [2**k for k in range(1, most.bit_length())]
            times = [_work_by_owner(layouts, touched, n) / min(n, cores) for n in counts]
            good = [n for n, time in zip(counts, times) if time <= 1.04 * min(times)]
            return planner.by_owner(touched, good[-1])
    return planner.by_lanes(2 if copy_cost <= work / 2 else 1)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _power_of_two(limit: float) -> int:
    return 1 << max(int(limit), 1).bit_length() - 1


def _block_cost(layout: Layout) -> float:
    nodes = layout.loop.nodes
    functions = sum(node.op in FLOAT_FUNCTIONS for node in nodes)
    loads = sum(node.op == "load" for node in nodes) * layout.width / 2
    stores = sum(run.width * (layout.width if run.step is None else 3) for run in layout.runs)
    return len(nodes) / 2 + _FUNCTION_COST * functions + loads + stores


def _cuts(size: int, parts: int) -> np.ndarray:
    return np.arange(parts + 1) * size // parts


def _ranges_touched(layout: Layout) -> np.ndarray:
    """For each block of lanes, a bit for each of _MOST_TASKS ranges that it may write to."""
    touched = np.zeros(layout.blocks, np.int64)
    firsts = np.arange(0, layout.loop.lanes, layout.width)

    def range_of(buffer: Buffer, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(_cuts(buffer.size, _MOST_TASKS)[1:-1], positions, side="right")

    for run in layout.runs:
        starts, size = run.starts(), run.buffer.size
        least = np.minimum.reduceat(np.where(starts > -run.width, starts, size), firsts)
        most = np.maximum.reduceat(starts, firsts) + run.width - 1
        bits = (2 << range_of(run.buffer, most)) - (1 << range_of(run.buffer, least))
        touched |= np.where(most >= 0, bits, 0)
        if run.exceptions is not None:
            bits = np.where(run.exceptions >= 0, 1 << range_of(run.buffer, run.exceptions), 0)
            blocks = np.flatnonzero(starts < 0) // layout.width
            np.bitwise_or.at(touched, blocks, np.bitwise_or.reduce(bits, axis=1))
    for buffer, sums in layout.sums.items():
        touched |= np.bitwise_or.reduce(1 << range_of(buffer, np.array(list(sums))))
    return touched


def _blocks_of(touched: np.ndarray, owner: int, owners: int) -> np.ndarray:
    ranges = _MOST_TASKS // owners
    return touched & (1 << ranges) - 1 << ranges * owner != 0


def _work_by_owner(layouts: Sequence[Layout], touched: list[np.ndarray], owners: int) -> float:
    return sum(
        _block_cost(layout)
        * sum(int(np.count_nonzero(_blocks_of(bits, k, owners))) for k in range(owners))
        for layout, bits in zip(layouts, touched)
    )


class _Planner:
    def __init__(self, kernel: Kernel, layouts: Sequence[Layout]) -> None:
        self.layouts = layouts
        self.outputs = kernel.outputs
        self.slots = {buffer: slot for slot, buffer in enumerate(kernel.outputs)}
        self.fills = dict(zip(kernel.outputs, kernel.fills))
        self.spans = {buffer: mark_exclusive(buffer, layouts) for buffer in kernel.outputs}
        added = {run.buffer for layout in layouts for run in layout.runs if not run.exclusive}
        added.update(buffer for layout in layouts for buffer in layout.sums)
        self.shared = [buffer for buffer in kernel.outputs if buffer in added]
        self.words = Words()
        self.header = np.zeros(runtime.HEADER_WORDS, np.int32)
        self.words.add(self.header)

    def by_lanes(self, parts: int) -> Schedule:
        """The first part adds into the outputs themselves, and the others into copies."""
        entries = sum(buffer.size for buffer in self.shared)
        parts = min(parts, _power_of_two(1 + _MOST_COPIED_ENTRIES / max(entries, 1)))
        copied = self.shared if parts > 1 else []
        scratch = {buffer: len(self.outputs) + k for k, buffer in enumerate(copied)}
        before: list[list[Step]] = []
        during: list[list[Step]] = []
        for part in range(parts):
            before.append([])
            during.append([])
            views = []
            for buffer, slot in self.slots.items():
                if buffer not in scratch:
                    before[-1] += self._fill_range(buffer, part, parts)
                    views.append((slot, 0, 0, buffer.size))
                    continue
                # A copy is filled whole, since even its exclusive runs may fall to another part.
                copy, base = (scratch[buffer], (part - 1) * buffer.size) if part else (slot, 0)
                during[-1] += self._fill(buffer, copy, np.array([[base, base + buffer.size]]))
                views.append((copy, base, 0, buffer.size))
            arguments = self._add(views)
            for number, layout in enumerate(self.layouts):
                begin, end = _cuts(layout.blocks, parts)[part : part + 2]
                during[-1] += self._run(number, [(begin, end)], arguments)

        # Neighbouring parts share a huge page, which two threads at once would each have cleared.
        during = [during[k // 2 + k % 2 * parts // 2] for k in range(parts)]
        adders = min(parts, 1 + parts * entries // _TASK_COST)
        after = [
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
        copies = [Buffer((parts - 1) * buffer.size, buffer.dtype) for buffer in copied]
        return Schedule(self._program([before, during, after]), copies)

    def by_owner(self, touched: list[np.ndarray], owners: int) -> Schedule:
        tasks = [list(self._owned(touched, owner, owners)) for owner in range(owners)]
        return Schedule(self._program([tasks]), windowed=True)

    def _owned(self, touched: list[np.ndarray], owner: int, owners: int) -> Iterator[Step]:
        """Each range is filled whole just before its first use. That brings it into the cache in
        order, which is quicker than leaving it to the scattered stores."""
        views = self._add([
            (slot, 0, *_cuts(buffer.size, owners)[owner : owner + 2])
            for buffer, slot in self.slots.items()
        ])  # fmt: skip
        unfilled = list(range(*_cuts(_MOST_TASKS, owners)[owner : owner + 2]))

        def fill(part: int) -> Iterator[Step]:
            unfilled.remove(part)
            for buffer, slot in self.slots.items():
                span = _cuts(buffer.size, _MOST_TASKS)[None, part : part + 2]
                yield from self._fill(buffer, slot, span)

        for number, bits in enumerate(touched):
            edges = np.diff(_blocks_of(bits, owner, owners), prepend=False, append=False)
            spans, done = np.flatnonzero(edges).reshape(-1, 2), 0
            uses = [(bits & 1 << part != 0, part) for part in unfilled]
            for first, part in sorted((int(use.argmax()), part) for use, part in uses if use.any()):
                yield from self._run(number, spans.clip(done, first).tolist(), views)
                yield from fill(part)
                done = first
            yield from self._run(number, spans.clip(done).tolist(), views)
        while unfilled:
            yield from fill(unfilled[0])

    def _add(self, numbers: object) -> int:
        return self.words.add(np.asarray(numbers, np.int32))

    def _run(self, number: int, blocks: Sequence[Sequence[int]], views: int) -> Iterator[Step]:
        lanes, width = self.layouts[number].loop.lanes, self.layouts[number].width
        for begin, end in blocks:
            if begin < end:
                yield Step(
                    runtime.FIRST_LOOP + number, begin * width, min(end * width, lanes), views
                )

    def _fill_range(self, buffer: Buffer, part: int, parts: int) -> Iterator[Step]:
        spans = self.spans[buffer].clip(*_cuts(buffer.size, parts)[part : part + 2])
        return self._fill(buffer, self.slots[buffer], spans[spans[:, 0] < spans[:, 1]])

    def _fill(self, buffer: Buffer, slot: int, spans: np.ndarray) -> Iterator[Step]:
        if len(spans):
            arguments = np.append([slot, np.signbit(self.fills[buffer])], spans)
            yield Step(runtime.number_of("fill", buffer.dtype), 0, len(spans), self._add(arguments))

    def _program(self, phases: list[list[list[Step]]]) -> np.ndarray:
        """Each phase is a list of tasks, which start once the phase before it has finished."""
        mebibytes = [buffer.size * buffer.dtype.itemsize >> 20 for buffer in self.outputs]
        if sys.platform == "linux":
            large = [(slot, size) for slot, size in enumerate(mebibytes) if size >= _HUGE_MEBIBYTES]
            phases = [[[Step(runtime.ADVISE, slot, size, 0) for slot, size in large]], *phases]
        tasks: list[tuple[int, int, int]] = []
        for phase in phases:
            earlier = len(tasks)
            tasks += [(earlier, self._add(steps), len(steps)) for steps in phase if steps]
        widest = max(sum(map(bool, phase)) for phase in phases)
        self.header[:] = len(tasks), self._add(tasks), widest
        return self.words.pack()
