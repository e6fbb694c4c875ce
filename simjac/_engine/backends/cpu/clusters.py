"""A kernel that takes clusters of columns through a chain of sparse matrices.

It holds only the rows that a cluster has reached, so its work does not grow with the rest of the
problem. Each worker takes one cluster at a time through the whole chain, in stores of its own.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from simjac._engine.backends.cpu import dispatch, runtime
from simjac._engine.backends.cpu.sparse_rows import plus_product
from simjac._engine.backends.llvm import frames, host
from simjac._engine.backends.llvm.ir import Function, Module, Value, stored
from simjac._engine.backends.llvm.memory import Words, words

_COUNTER_WORDS = 16  # a cache line for the number of the next cluster
_RESULT, _INTEGERS, _FLOATS = range(3)
_GROUPS = 4, 3


def _word(pointer: Value, at: Value | int = 0) -> Value:
    return pointer.at(at, "i32").load("i32").long()


class Link(NamedTuple):
    """Adds a matrix times one store to another, which is emptied first if it `is_new`.

    The matrix is held by columns. It takes (blocks, depth, after) to (blocks, height, after).
    """

    starts: np.ndarray
    rows: np.ndarray
    values: Any
    height: int
    after: int
    source: int
    target: int
    is_new: bool

    @property
    def group(self) -> int:
        """How many columns at a time have the same rows."""
        lengths = np.diff(self.starts)
        for size in _GROUPS:
            if len(lengths) % size == 0 and (lengths == lengths[::size].repeat(size)).all():
                back = (np.arange(len(lengths)) % size * lengths).repeat(lengths)
                if (self.rows == self.rows[np.arange(len(back)) - back]).all():
                    return size
        return 1


class Room(NamedTuple):
    """Each store holds up to `capacity` of the `rows` of a vertex."""

    workers: int
    stores: int
    rows: int
    capacity: int

    def arrays(self, width: int, dtype: Any) -> list[jax.ShapeDtypeStruct]:
        count = self.workers * self.stores
        integers = _COUNTER_WORDS + count * (1 + self.rows + self.capacity)
        floats = count * self.capacity * width
        return [jax.ShapeDtypeStruct((integers,), np.int32), jax.ShapeDtypeStruct((floats,), dtype)]


class _Store(NamedTuple):
    """The rows reached so far. `slots` has for each row 0, or 1 more than its place in the rest."""

    count: Value  # type: ignore[assignment]
    slots: Value
    rows: Value
    data: Value
    capacity: Value
    zero: Value

    def _at(self, slot: Value) -> Value:
        return self.data.at(slot * self.zero.width, self.zero.scalar)

    def slot(self, row: Value) -> Value:
        """-1 if it has none."""
        return _word(self.slots, row) - 1

    def values(self, slot: Value) -> Value:
        found = self._at(slot.intrinsic("smax", 0)).load(self.zero.scalar, self.zero.width)
        return (slot < 0).select(self.zero, found)

    def clear(self) -> None:
        none = self.count.code.constant(0, "i32")
        with none.code.count(0, _word(self.count)) as slot:
            self.slots.at(_word(self.rows, slot), "i32").store(none)
        self.count.store(none)

    def place(self, row: Value) -> Value:
        """Where the values of a row lie. A new one starts at zero."""
        own = self.slots.at(row, "i32")
        known = _word(own)

        def new() -> list[Value]:
            count = (_word(self.count) + 1).intrinsic("smin", self.capacity)
            for pointer, number in (self.count, count), (own, count):
                pointer.store(number.cast("trunc", "i32"))
            self.rows.at(count - 1, "i32").store(row.cast("trunc", "i32"))
            self._at(count - 1).store(self.zero)
            return [count]

        return self._at(row.code.rarely(known.compare("eq", 0), new, lambda: [known])[0] - 1)


def _follow(
    frame: Value, link: Value, source: _Store, target: _Store, group: int, is_careful: bool
) -> None:
    """A `group` of columns with the same rows goes together, in the turn of the first reached."""
    code, scalar, width = frame.code, source.zero.scalar, source.zero.width
    first, depth, height, after = words(link, 4)
    starts, rows, values = (frames.operand(frame, first + k) for k in range(3))
    with code.count(0, _word(source.count)) as turn:
        row = _word(source.rows, turn)
        along = row / after
        block = along / depth
        member = along.binary("urem", group)
        slots = [source.slot(row + (k - member) * after) for k in range(group)]
        with code.when(functools.reduce(Value.__and__, [s.compare("uge", turn) for s in slots])):
            xs = list(map(source.values, slots))
            base = (block * height - along) * after + row
            begin, end = words(starts.at(along - block * depth - member, "i32"), 2)
            with code.count(begin, end) as entry:
                place = target.place(base + _word(rows, entry))
                total = place.load(scalar, width)
                for k, x in enumerate(xs):
                    factor = values.at(entry + (end - begin) * k, scalar).load(scalar)
                    total = plus_product(total, factor, x, is_careful)
                place.store(total)


@functools.lru_cache(8)
def _code(scalar: str, width: int, target: host.Target) -> dispatch.Code:
    module = Module()
    code = Function(module, "sweep", runtime.STEP_PARAMETERS, linkage="internal")
    frame, worker, clusters, arguments = code.parameters
    _, stores, size, capacity, links, end = words(arguments, 6)
    columns, starts, wanted = (frames.operand(frame, k) for k in range(3))
    output, counter, floats = (frames.result(frame, k) for k in (_RESULT, _INTEGERS, _FLOATS))
    length = size + capacity + 1
    integers = counter.at(worker * stores * length + _COUNTER_WORDS, "i32")

    def run(cluster: Value, is_careful: bool) -> Value:
        """Returns the sum of what it writes."""
        zero = code.constant(-0.0 if is_careful else 0.0, scalar, width)

        def store(number: Value) -> _Store:
            count = integers.at(number * length, "i32")
            data = floats.at((worker * stores + number) * capacity * width, scalar)
            return _Store(
                count, count.at(1, "i32"), count.at(size + 1, "i32"), data, capacity, zero
            )

        (seeds := store(stores.like(0))).clear()
        with code.count(0, width) as lane:
            column = _word(columns, cluster * width + lane)
            with code.when(column >= 0):
                seeds.place(column).at(lane, scalar).store(code.constant(1, scalar))
        with code.count(0, links) as number:
            link = arguments.at(number * 8 + 6, "i32")
            source, target, is_new, group = words(link.at(4, "i32"), 4)
            with code.when(is_new > 0):
                store(target).clear()
            for own in (1,) if is_careful else (1, *_GROUPS):
                with code.when(group.compare("eq", own) | is_careful):
                    _follow(frame, link, store(source), store(target), own, is_careful)

        def write(total: Value, k: Value) -> Value:
            row, place = words(wanted.at(k * 2, "i32"), 2)
            found = store(end).place(row).load(scalar, width)
            output.at(place * width, scalar).store(found)
            return total + found

        return code.fold(_word(starts, cluster), _word(starts, cluster + 1), zero, write)

    cluster, is_ready = code.allocate("i32", 1), code.allocate("i8", 1)
    is_ready.store(code.constant(0, "i8"))

    def claim() -> Value:
        cluster.store(code.effect(f"atomicrmw add {counter}, i32 1 monotonic", "i32"))
        return _word(cluster) < clusters

    with code.repeat(claim):
        # A worker that comes too late never touches its pages.
        with code.when(is_ready.load("i8") < 1), code.count(0, stores * length) as at:
            integers.at(at, "i32").store(code.constant(0, "i32"))
        is_ready.store(code.constant(1, "i8"))
        total = run(_word(cluster), False)
        with code.when((total - total).compare("ne", 0).any()):
            run(_word(cluster), True)
    code.finish()
    runtime.write_handler(module, ["sweep"])
    return dispatch.load(dispatch.pack(module.source()))


def _program(links: Sequence[Link], end: int, room: Room, clusters: int, size: int) -> np.ndarray:
    program, header = Words(), np.zeros(runtime.HEADER_WORDS, np.int32)
    program.add(header)
    add = lambda *numbers: program.add(np.array(numbers, np.int32))
    listed = [(3 + 3 * k, len(own.starts) - 1, *own[3:], own.group) for k, own in enumerate(links)]
    arguments = add(*room, len(links), end, *np.ravel(listed))
    reset = runtime.number_of("fill", np.int32), 0, 1, add(_INTEGERS, 0, 0, 1)
    tasks = [0, add(*reset, runtime.ADVISE, _RESULT, size >> 20, 0), 1 + runtime.wants_advice(size)]
    for worker in range(room.workers):
        tasks += [1, add(runtime.FIRST_LOOP, worker, clusters, arguments), 1]
    header[:] = 1 + room.workers, add(*tasks), room.workers
    return program.pack()


def sweep(links: Sequence[Link], end: int, room: Room, columns: np.ndarray, wanted: Any) -> Any:
    """Store 0 starts as the unit vectors of a row of `columns`, where a negative one is none.

    `wanted` is a SciPy matrix, with a column for each cluster and sorted rows. For each of its
    entries in turn, the result has that row of the store `end`. Masks hold, as in `sparse_rows`.
    The machine code trusts all rows to be less than `room.rows`.
    """
    (clusters, width), dtype = columns.shape, links[0].values.dtype
    places = type(wanted)((np.arange(wanted.nnz), wanted.indices, wanted.indptr), wanted.shape)
    places = places.tocsc()
    tables = [columns, places.indptr, np.stack([places.indices, places.data], 1)]
    operands = [table.astype(np.int32) for table in tables]
    for own in links:
        assert own.values.dtype == dtype and own.values.shape == own.rows.shape
        operands += [
            own.starts.astype(np.int32),
            (own.rows * own.after).astype(np.int32),
            own.values,
        ]
    result = jax.ShapeDtypeStruct((wanted.nnz * width,), dtype)
    program = _program(links, end, room, clusters, result.size * dtype.itemsize)
    results = [result, *room.arrays(width, dtype)]
    handler = jax.ffi.ffi_call(dispatch.TARGET, results, vmap_method="sequential")
    return handler(*operands, _code(stored(dtype), width, host.target()).operand, program)[0]
