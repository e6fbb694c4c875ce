"""A race seldom shows in a result, so these follow each task's writes entry by entry."""

import numpy as np
import pytest

from simjac._engine.backends.cpu.runs import lay_out
from simjac._engine.backends.cpu.slabs import Blocks, Slabs
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Loop, Store
from simjac._engine.ir.nodes import INDEX, Buffer

ROWS = 5003
ROW = np.arange(ROWS)
FEW = np.random.default_rng(0).random(ROWS) < 0.001
# The arguments of `loops_of`.
MESHES = {
    "banded": (3, [[ROW, np.minimum(ROW + 200, ROWS - 1)]]),
    "periodic": (3, [[ROW, (ROW + 200) % ROWS]]),
    "reversed": (2, [[ROW[::-1], ROW[::-1] - 30]]),
    "long links": (3, [[ROW, np.where(FEW, ROW * 7919 % ROWS, ROW - 1)]]),
    "two loops": (5, [[ROW[:-1], ROW[1:]], [ROW[:-70], ROW[70:]]]),
    "two fields": (2, [[ROW // 3, ROW // 3 + 9, 1700 + ROW // 2, 1705 + ROW // 2]]),
    "over the ends": (7, [[ROW, ROW - 1]], 5),
    "half unused": (3, [[ROW // 2, ROW // 2 + 1]]),
    "half dropped": (3, [[np.where(ROW % 100 < 50, ROW, -9)]]),
}


def loops_of(width, meshes, step=None):
    """Loops that add `width` entries at each of some rows, which are `step` apart."""
    build, dtype = Builder(), np.dtype(np.float64)
    result, step = Buffer(ROWS * (step or width), dtype), step or width
    stores = lambda rows: [
        Store(result, build.table((own * step).astype(INDEX)), k, build.const(1, dtype))
        for own in rows
        for k in range(width)
    ]
    return result, [Loop(len(rows[0]), stores(rows)) for rows in meshes]


def follow(result, layouts, slabs, padding=0):
    """Checks the fills and the races, and returns the share of the work on the critical path."""
    fills, path = np.zeros(result.size, int), 0
    runs = [np.zeros(layout.blocks, int) for layout in layouts]
    for phase in slabs.phases():
        writers = np.zeros(result.size, int)
        for task in phase:
            written = np.zeros(result.size, bool)
            for item in task:
                if isinstance(item, Blocks):
                    layout = layouts[item.loop]
                    runs[item.loop][item.begin : item.end] += 1
                    lanes = slice(item.begin * layout.width, item.end * layout.width)
                    starts = np.concatenate(
                        [s.index.data[lanes] + s.offset for s in layout.loop.stores]
                    )
                    at = starts[:, None] + np.arange(padding + 1)
                    at = at[(at >= 0) & (at < result.size)]
                    assert fills[at].all()
                else:
                    at = np.concatenate([np.arange(*span) for span in item.spans])
                    fills[at] += 1
                written[at] = True
            writers += written
        assert writers.max() <= 1
        path += max(sum(i.end - i.begin for i in task if isinstance(i, Blocks)) for task in phase)
    assert (fills == 1).all()
    assert (np.concatenate(runs) == 1).all()
    return path / sum(map(len, runs))


@pytest.mark.parametrize("vector_bytes", [32, 64])
@pytest.mark.parametrize("name", MESHES)
def test_tasks_that_run_together_never_meet(name, vector_bytes):
    result, loops = loops_of(*MESHES[name])
    layouts = [lay_out(loop, vector_bytes) for loop in loops]
    assert follow(result, layouts, Slabs(layouts, [1] * len(loops), [result], 64)) < 0.3


@pytest.mark.parametrize("band", [5, 300, 313])
def test_the_padding_of_columns_counts_as_written(band):
    result, loops = loops_of(2, [[ROW, ROW + band]], step=1)
    layouts = [lay_out(loop, 64) for loop in loops]
    # Two columns of 8 lanes reach 9 entries, and are added as 16.
    follow(result, layouts, Slabs(layouts, [1], [result], 64), padding=7)


def test_random_rows_are_left_to_one_thread():
    result, loops = loops_of(3, [[ROW, np.random.default_rng(0).permutation(ROW)]])
    layouts = [lay_out(loop, 64) for loop in loops]
    assert follow(result, layouts, Slabs(layouts, [1], [result], 64)) > 0.9
