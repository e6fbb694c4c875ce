"""Groups the stores of a loop into runs: values that each lane writes side by side."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from simjac._engine.backends.cpu import costs, stages
from simjac._engine.backends.cpu.tables import is_contiguous, share_in_segments
from simjac._engine.ir.kernel import Loop
from simjac._engine.ir.nodes import DROP, Buffer, Node

# Runs are joined if they are adjacent in all but this share of the lanes.
_IRREGULAR_SHARE = 1 / 8
_SAMPLES = 7
_WIDEST_SEGMENT = 32  # entries; a longer row outlasts the wait for the one before it
# Stores. Each column or segment has branches of its own, which LLVM compiles in quadratic time.
_MOST_COLUMNS, _MOST_SEGMENTS = 1500, 400
_FEW_STORES, _LANES_FOR_A_STORE = 64, 4  # with more stores, so many lanes repay that
# The most stack that a loop may need if every value is spilled.
_STACK_BYTES = 2**20
_SPILLED_BYTES = 8  # for float32 too; see `underflow`
_WIDEST_BYTES = 64

Terms = tuple[Node, ...]


@dataclass(eq=False)
class Run:
    """Each lane adds the sum of `values[k]` at `index + offset + k`.

    A static run has its index in `table`. There the entry DROP + 1 + r marks an irregular lane,
    whose positions are row r of `exceptions`.
    """

    buffer: Buffer
    index: Node | None
    table: np.ndarray | None
    offset: int
    values: list[Terms]
    exceptions: np.ndarray | None = None
    # From one lane's index to the next, mostly: 1 for `columns`, 0 for `segments`, None for `rows`.
    step: int | None = None
    # Nothing else in the kernel touches its positions, so it stores and need not add.
    exclusive: bool = False

    @property
    def width(self) -> int:
        return len(self.values)

    def starts(self) -> np.ndarray:
        """The first position in each lane of a static run; far below zero if it has none."""
        assert self.table is not None
        return np.add(self.table, self.offset, dtype=np.int64)


@dataclass(eq=False)
class Layout:
    """How a loop runs: `width` lanes at a time. `sums` are its stores to fixed positions."""

    loop: Loop
    width: int
    stages: stages.Stages
    runs: list[Run] = field(default_factory=list)
    sums: dict[Buffer, dict[int, Terms]] = field(default_factory=dict)

    @property
    def blocks(self) -> int:
        return -(-self.loop.lanes // self.width)

    def reach(self, run: Run) -> int:
        """The entries that a lane may touch. Several columns are added as two padded vectors."""
        return self.width + 1 if run.step and run.width > 1 else run.width


def lay_out(loop: Loop, vector_bytes: int) -> Layout:
    cut = stages.cut(loop)
    layout = Layout(loop, _width(loop, vector_bytes, bool(cut.heads)), cut)
    groups: dict[tuple[Buffer, Node], dict[int, Terms]] = defaultdict(dict)
    for buffer, index, offset, value in loop.stores:
        if index.op == "const":
            offset += int(index.data)
            if not 0 <= offset < buffer.size:
                continue
            group = layout.sums.setdefault(buffer, {})
        else:
            group = groups[buffer, index]
        group[offset] = (*group.get(offset, ()), value)

    static: dict[Buffer, list[Run]] = defaultdict(list)
    stores, repaid = len(loop.stores), max(_FEW_STORES, loop.lanes // _LANES_FOR_A_STORE)
    for (buffer, index), group in groups.items():
        table = index.data if index.op == "table" else None
        is_column = table is not None and is_contiguous(table, layout.width)
        step = 1 if is_column and stores <= min(repaid, _MOST_COLUMNS) else None
        is_few = stores <= min(repaid, _MOST_SEGMENTS) and len(group) <= _WIDEST_SEGMENT
        if is_few and _has_segments(layout, buffer, index, len(group)):
            step = 0
        runs = static[buffer] if table is not None and step is None else layout.runs
        for offset in sorted(group):
            if offset - 1 not in group or (step == 1 and runs[-1].width == layout.width):
                runs.append(Run(buffer, index, table, offset, [], step=step))
            runs[-1].values.append(group[offset])
    for runs in static.values():
        layout.runs += map(_join, _chains(runs, loop.lanes))
    return layout


def _has_segments(layout: Layout, buffer: Buffer, index: Node, entries: int) -> bool:
    """A traced index may have them, if it must name each place many times."""
    if layout.width == 1 or layout.blocks < 4:
        return False
    if index.is_static:
        is_dropped = 4 * np.count_nonzero(index.data == DROP) > index.lanes
        return not is_dropped and share_in_segments(index.data, layout.width, 2) > 3 / 4
    return index.lanes * entries >= 2 * layout.width * buffer.size


def _width(loop: Loop, vector_bytes: int, is_cut: bool) -> int:
    """A power of 2, at most the number of lanes: the last vector overlaps the one before it."""
    sizes = {node.dtype.itemsize for node in loop.nodes if node.dtype.kind == "f"}
    itemsize = max(sizes, default=4)
    is_chain = costs.latency(loop) > 1.3 * (costs.work(loop) + len(loop.stores))
    if is_chain and not is_cut:
        # Two registers to a vector hide each other's waits.
        vector_bytes = min(2 * vector_bytes, _WIDEST_BYTES)
    affordable = _STACK_BYTES // (_SPILLED_BYTES * (len(loop.nodes) + len(loop.stores) + 1))
    return 1 << max(min(vector_bytes // itemsize, loop.lanes, affordable), 1).bit_length() - 1


def _chains(runs: list[Run], lanes: int) -> list[list[Run]]:
    """Sequences of runs that follow each other in nearly every lane.

    The rows of a stencil's Jacobian are such: only at the boundary do their entries change places.
    """
    samples = np.random.default_rng(0).integers(lanes, size=_SAMPLES)
    starts = [
        (run.table[samples].astype(np.int64) + run.offset).tolist()
        for run in runs
        if run.table is not None
    ]
    starting: dict[tuple[int, int], int] = {}
    for number, positions in enumerate(starts):
        starting.update({(k, at): number for k, at in enumerate(positions) if at >= 0})

    successors: dict[int, int] = {}
    followers: set[int] = set()
    for number, (run, positions) in enumerate(zip(runs, starts)):
        votes = [starting.get((k, at + run.width)) for k, at in enumerate(positions)]
        best = max(votes, key=votes.count)
        if best is not None and best not in followers and 2 * votes.count(best) > _SAMPLES:
            apart = np.count_nonzero(run.starts() + run.width != runs[best].starts())
            if apart <= _IRREGULAR_SHARE * lanes:
                successors[number] = best
                followers.add(best)

    chains, left = [], dict.fromkeys(range(len(runs)))
    for head in sorted(left, key=followers.__contains__):
        chain, link = [], head
        while link in left:
            del left[link]
            chain.append(runs[link])
            link = successors.get(link, head)
        chains += [chain] if chain else []
    return chains


def _join(chain: list[Run]) -> Run:
    head = chain[0]
    if len(chain) == 1:
        return head
    values = [terms for run in chain for terms in run.values]
    first, size = head.starts(), head.buffer.size
    irregular, column = (first < 0) | (first + len(values) > size), 0
    for run in chain:
        irregular |= run.starts() != first + column
        column += run.width
    lanes = np.flatnonzero(irregular)
    first[lanes] = DROP + 1 + np.arange(len(lanes))
    positions = np.hstack([run.starts()[lanes, None] + np.arange(run.width) for run in chain])
    exceptions = np.where((positions >= 0) & (positions < size), positions, -1).astype(np.int32)
    table = first.astype(np.int32)
    return Run(head.buffer, None, table, 0, values, exceptions if len(lanes) else None)
